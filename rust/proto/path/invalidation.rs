// SPDX-License-Identifier: GPL-2.0

//! Invalidating cache entries without a lock, and without visiting them.
//!
//! Fetches and events take their [`Stamp`]s from one [`StampClock`], which puts them in one order.
//! An entry keeps the stamp at which its fetch asked. An event writes its stamp into an
//! [`EventStamp`] for whatever the event affects: a port, a GID, a route or a neighbour. A reader
//! compares the two: an entry is valid while it was asked for after every event that affects it.
//! An answer that is still on its way when the event happens fails the same comparison.
//!
//! Events about one GID, route or neighbour share a table of stamps by hash. A collision can
//! invalidate a good entry, which costs a fetch, and can never keep a wrong one.

use crate::proto::gid::Gid;
use core::ops::Deref;

#[cfg(test)]
mod tests;

/// The atomic integer that this module is built on: the kernel's, or a plain cell in host tests.
pub trait AtomicU64 {
    /// An integer that is 0.
    fn zero() -> Self;

    /// Reads the value, with acquire ordering.
    fn load_acquire(&self) -> u64;

    /// Applies `change` atomically and fully ordered, and returns the new value.
    fn update(&self, change: impl Fn(u64) -> u64) -> u64;
}

/// A point in the order of fetches and events: milliseconds, above a 16-bit counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(u64);

/// Stamps are even, which frees this bit to flag a route change that lookups may not see yet.
const UNSETTLED: u64 = 1;

impl Stamp {
    /// A stamp before every event.
    pub const OLDEST: Self = Self(2);

    /// A stamp before every one that the clock gives at `time`.
    pub fn at(time: u64) -> Self {
        Self::OLDEST.max(Self(time << 16))
    }

    /// The time at which the stamp was taken.
    pub fn time(self) -> u64 {
        self.0 >> 16
    }
}

/// The source of stamps. The cache has one.
pub struct StampClock<A>(A);

impl<A: AtomicU64> Default for StampClock<A> {
    fn default() -> Self {
        Self(A::zero())
    }
}

impl<A: AtomicU64> StampClock<A> {
    /// A stamp that is later than every stamp before it, even within one millisecond.
    pub fn next(&self, now: u64) -> Stamp {
        Stamp(self.0.update(|last| last.max(Stamp::at(now).0) + 2))
    }
}

/// The stamp of the latest event of some kind.
pub struct EventStamp<A>(A);

impl<A: AtomicU64> Default for EventStamp<A> {
    fn default() -> Self {
        Self(A::zero())
    }
}

impl<A: AtomicU64> EventStamp<A> {
    /// Records an event. Of two events that race, the later stamp stays.
    pub fn record(&self, stamp: Stamp) {
        self.0.update(|latest| latest.max(stamp.0));
    }

    /// Whether there has been an event since `stamp`.
    pub fn is_after(&self, stamp: Stamp) -> bool {
        self.0.load_acquire() > stamp.0
    }
}

/// What events have made of an entry, whatever its age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Validity {
    /// No event affects the entry.
    Valid,
    /// The SM has changed, and the new one may or may not have changed the path.
    SmChanged,
    /// The entry must not be served.
    Invalid,
}

fn hash(gid: &Gid, salt: u64) -> u64 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(GOLDEN);
    let bits = u128::from_be_bytes(gid.0);
    [salt, (bits >> 64) as u64, bits as u64]
        .into_iter()
        .fold(1, mix)
}

/// Scales a hash to an index below `len`, which must not be 0.
fn index(hash: u64, len: usize) -> usize {
    (((hash >> 32) * len as u64) >> 32) as usize
}

/// The stamps of one port's events. Any context may read and write them.
pub struct PortInvalidations<A, S> {
    /// The latest event of any kind, so that a hit usually needs only one load.
    any: EventStamp<A>,
    /// The latest event that has invalidated all of the port's paths.
    all_paths: EventStamp<A>,
    sm: EventStamp<A>,
    /// The latest change of the fabric. A flush is none, and does not outdate preloaded data.
    fabric: EventStamp<A>,
    /// Events about one GID, by its hash.
    gids: S,
    /// Flushes of the paths to one GID, by its hash.
    flushed_gids: S,
}

impl<A: AtomicU64, S: Deref<Target = [EventStamp<A>]>> PortInvalidations<A, S> {
    /// The two tables hold stamps for single GIDs, and must not be empty.
    pub fn new(gids: S, flushed_gids: S) -> Self {
        Self {
            any: EventStamp::default(),
            all_paths: EventStamp::default(),
            sm: EventStamp::default(),
            fabric: EventStamp::default(),
            gids,
            flushed_gids,
        }
    }

    fn of_gid(&self, gid: &Gid) -> &EventStamp<A> {
        &self.gids[index(hash(gid, 0), self.gids.len())]
    }

    fn flush_of_gid(&self, gid: &Gid) -> &EventStamp<A> {
        &self.flushed_gids[index(hash(gid, 0), self.flushed_gids.len())]
    }

    /// Invalidates the paths to `gid`, but outdates no data of a resolver.
    pub fn flush_gid(&self, gid: &Gid, stamp: Stamp) {
        self.flush_of_gid(gid).record(stamp);
        self.any.record(stamp);
    }

    /// Invalidates every path, although the fabric has not changed.
    pub fn flush(&self, stamp: Stamp) {
        self.all_paths.record(stamp);
        self.any.record(stamp);
    }

    /// Invalidates every path, and all data for preloading that is older than `stamp`.
    pub fn port_changed(&self, stamp: Stamp) {
        self.fabric.record(stamp);
        self.flush(stamp);
    }

    /// Invalidates every path for good, even one that is asked for later.
    pub fn port_removed(&self) {
        self.port_changed(Stamp(u64::MAX));
    }

    /// Makes every path stale, and outdates all data for preloading that is older than `stamp`.
    pub fn sm_changed(&self, stamp: Stamp) {
        self.fabric.record(stamp);
        self.sm.record(stamp);
        self.any.record(stamp);
    }

    /// Invalidates the paths to `gid`, and on RoCE also those from `gid`.
    pub fn gid_changed(&self, gid: &Gid, stamp: Stamp) {
        self.of_gid(gid).record(stamp);
        self.any.record(stamp);
    }

    /// Whether the port has had no event at all since `asked`.
    pub fn is_quiet_since(&self, asked: Stamp) -> bool {
        !self.any.is_after(asked)
    }

    fn has_changed(&self, gid: &Gid, asked: Stamp) -> bool {
        self.of_gid(gid).is_after(asked) || self.flush_of_gid(gid).is_after(asked)
    }

    /// The validity of a path as far as its end `gid` goes, or with `None` of an entry about the
    /// port.
    #[inline(always)]
    pub fn validity(&self, gid: Option<&Gid>, asked: Stamp) -> Validity {
        if self.is_quiet_since(asked) {
            Validity::Valid
        } else if self.all_paths.is_after(asked)
            || gid.is_some_and(|gid| self.has_changed(gid, asked))
        {
            Validity::Invalid
        } else if self.sm.is_after(asked) {
            Validity::SmChanged
        } else {
            Validity::Valid
        }
    }

    /// Whether the fabric, and any `gid`, are unchanged since some data was `produced`.
    pub fn trusts_preload(&self, gid: Option<&Gid>, produced: Stamp) -> bool {
        !self.fabric.is_after(produced)
            && gid.is_none_or(|gid| !self.of_gid(gid).is_after(produced))
    }
}

/// The next hop towards an IP address, as it was when an entry was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hop {
    /// The interface, or 0 if there is no route.
    pub ifindex: u32,
    slot: u32,
    /// A hash of the neighbour and its link address; 0 if the route depends on no neighbour.
    fingerprint: u64,
}

impl Hop {
    /// A hop that depends on no neighbour.
    pub fn interface(ifindex: u32) -> Self {
        Self {
            ifindex,
            ..Self::default()
        }
    }

    /// The neighbour's slot in [`NetnsInvalidations`]. Several neighbours may share a slot.
    pub fn slot(&self) -> u32 {
        self.slot
    }

    /// The neighbour `address`, with its link address: a MAC address, a GID, or empty for none.
    pub fn neighbour(ifindex: u32, address: &Gid, link: &[u8]) -> Self {
        let identity = hash(address, ifindex.into());
        let mut padded = Gid::ZERO;
        for (to, from) in padded.0.iter_mut().zip(link) {
            *to = *from;
        }
        Self {
            ifindex,
            slot: index(identity, TABLE_SLOTS) as u32,
            fingerprint: hash(&padded, identity).max(1),
        }
    }
}

const TABLE_SLOTS: usize = 256;

/// The hash tables of a [`NetnsInvalidations`], in the order in which they share its slots.
#[derive(Clone, Copy)]
enum Table {
    RoutesV4,
    RoutesV6,
    Interfaces,
    /// Names and addresses that the resolver has withdrawn.
    Dests,
    /// The destinations of InfiniBand paths that the resolver has withdrawn. They have their own
    /// table, so that withdrawing a name cannot invalidate paths by a collision.
    Paths,
    Neighbours,
    /// Holds no stamps: each slot has the fingerprint of the neighbour that last changed there.
    Fingerprints,
}

/// The slots that a [`NetnsInvalidations`] needs.
pub const NETNS_SLOTS: usize = (Table::Fingerprints as usize + 1) * TABLE_SLOTS;

/// The stamps of the events of one network namespace, and of its resolver's withdrawals. Any
/// context may read and write them.
pub struct NetnsInvalidations<A, S> {
    flush: EventStamp<A>,
    /// The latest withdrawal of all that the resolver has said.
    all_withdrawn: EventStamp<A>,
    /// The latest withdrawal of any kind, so that a hit usually needs only one load.
    any_withdrawn: EventStamp<A>,
    slots: S,
}

/// The table for routes to `address`, and the prefix lengths by which routes are filed there. A
/// route is filed under the longest that is no longer than its own, so a reader checks five slots.
fn route_levels(address: &Gid) -> (Table, [u8; 5]) {
    if address.to_ip().is_ipv4() {
        (Table::RoutesV4, [128, 120, 112, 104, 96])
    } else {
        (Table::RoutesV6, [128, 64, 48, 16, 0])
    }
}

impl<A: AtomicU64, S: Deref<Target = [EventStamp<A>]>> NetnsInvalidations<A, S> {
    /// `slots` must have [`NETNS_SLOTS`] elements.
    pub fn new(slots: S) -> Self {
        Self {
            flush: EventStamp::default(),
            all_withdrawn: EventStamp::default(),
            any_withdrawn: EventStamp::default(),
            slots,
        }
    }

    fn slot(&self, table: Table, slot: usize) -> &EventStamp<A> {
        &self.slots[table as usize * TABLE_SLOTS + slot % TABLE_SLOTS]
    }

    fn of_gid(&self, table: Table, gid: &Gid) -> &EventStamp<A> {
        self.slot(table, index(hash(gid, 0), TABLE_SLOTS))
    }

    fn of_route(&self, table: Table, address: &Gid, bits: u8) -> &EventStamp<A> {
        let (prefix, _) = address.range(bits);
        self.slot(table, index(hash(&prefix, bits.into()), TABLE_SLOTS))
    }

    /// Invalidates every name and address.
    pub fn flush(&self, stamp: Stamp) {
        self.flush.record(stamp);
    }

    /// The resolver has withdrawn the name or address `dest`, or with `None` everything. That
    /// invalidates the entries for `dest`, whichever source they are from.
    pub fn withdraw(&self, dest: Option<&Gid>, stamp: Stamp) {
        dest.map_or(&self.all_withdrawn, |dest| self.of_gid(Table::Dests, dest))
            .record(stamp);
        self.any_withdrawn.record(stamp);
    }

    /// Invalidates the resolver's InfiniBand paths to `dgid`.
    pub fn withdraw_paths(&self, dgid: &Gid, stamp: Stamp) {
        self.of_gid(Table::Paths, dgid).record(stamp);
        self.any_withdrawn.record(stamp);
    }

    /// Invalidates the addresses under a route that the kernel has announced a change of. The
    /// change may not be visible yet, so the caller must call [`Self::routes_settled`] later.
    ///
    /// An IPv4 prefix is in its mapped form, and so has at least 96 `bits`.
    pub fn route_announced(&self, prefix: &Gid, bits: u8, stamp: Stamp) {
        let (table, levels) = route_levels(prefix);
        let level = levels.into_iter().find(|&level| level <= bits);
        let slot = self.of_route(table, prefix, level.unwrap_or(levels[4]));
        slot.0.update(|latest| latest.max(stamp.0) | UNSETTLED);
    }

    /// Invalidates every routed address, for a change that is visible already.
    pub fn all_routes_changed(&self, stamp: Stamp) {
        for (table, bits) in [(Table::RoutesV4, 96), (Table::RoutesV6, 0)] {
            let any = Gid::from(core::net::IpAddr::from([0; 4]));
            let slot = self.of_route(table, &any, bits);
            slot.0
                .update(|latest| latest.max(stamp.0) | (latest & UNSETTLED));
        }
    }

    /// Records that every route change announced before `announced` was visible by `stamp`. This
    /// invalidates whatever was looked up between the announcement and the change itself.
    pub fn routes_settled(&self, announced: Stamp, stamp: Stamp) {
        for slot in &self.slots[..Table::Interfaces as usize * TABLE_SLOTS] {
            slot.0.update(|latest| match latest & UNSETTLED {
                0 => latest,
                _ if latest < announced.0 => stamp.0,
                _ => latest.max(stamp.0) | UNSETTLED,
            });
        }
    }

    /// Invalidates the addresses that are routed through an interface.
    pub fn interface_changed(&self, ifindex: u32, stamp: Stamp) {
        self.slot(Table::Interfaces, ifindex as usize).record(stamp);
    }

    /// Records that a neighbour is now as `hop` says, and returns whether its slot said otherwise.
    ///
    /// Callers must share a lock, and read the neighbour under it, so that the last one wins.
    pub fn neighbour_updated(&self, hop: &Hop, stamp: Stamp) -> bool {
        let fingerprint = &self.slot(Table::Fingerprints, hop.slot as usize).0;
        let has_changed = fingerprint.load_acquire() != hop.fingerprint;
        fingerprint.update(|_| hop.fingerprint);
        self.slot(Table::Neighbours, hop.slot as usize)
            .record(stamp);
        has_changed
    }

    /// Whether the resolver has withdrawn its paths to `dgid` since `asked`.
    #[inline(always)]
    pub fn is_path_withdrawn(&self, dgid: &Gid, asked: Stamp) -> bool {
        self.any_withdrawn.is_after(asked)
            && (self.all_withdrawn.is_after(asked)
                || self.of_gid(Table::Paths, dgid).is_after(asked))
    }

    /// Whether the admin has flushed the namespace since `asked`.
    pub fn is_flushed(&self, asked: Stamp) -> bool {
        self.flush.is_after(asked)
    }

    /// Whether the name or address `dest` has been flushed or withdrawn since `asked`.
    pub fn is_flushed_or_withdrawn(&self, dest: &Gid, asked: Stamp) -> bool {
        self.is_flushed(asked)
            || self.all_withdrawn.is_after(asked)
            || self.of_gid(Table::Dests, dest).is_after(asked)
    }

    /// Whether the next hop to `address` may have ceased to be `hop` since `asked`.
    pub fn is_rerouted(&self, address: &Gid, hop: &Hop, asked: Stamp) -> bool {
        let (table, levels) = route_levels(address);
        let slot = |table, slot: u32| self.slot(table, slot as usize);
        // A neighbour has events that change nothing, as when it is confirmed to be reachable.
        let has_moved = hop.fingerprint != 0
            && slot(Table::Neighbours, hop.slot).is_after(asked)
            && slot(Table::Fingerprints, hop.slot).0.load_acquire() != hop.fingerprint;
        let has_new_route = |bits| self.of_route(table, address, bits).is_after(asked);
        has_moved
            || slot(Table::Interfaces, hop.ifindex).is_after(asked)
            || levels.into_iter().any(has_new_route)
    }
}
