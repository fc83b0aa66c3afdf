// SPDX-License-Identifier: GPL-2.0

//! Invalidation without a lock or a sweep.
//!
//! Questions and events take their [`Stamp`]s from one [`Clock`]. An event leaves its stamp as a
//! mark on what it affects, and an answer stands while the stamp of its question is later than
//! every mark that concerns it. So an answer that is still on its way is void too. Narrow marks
//! share a table by hash: a collision costs a question, and never keeps a wrong answer.

use crate::proto::gid::Gid;
use core::ops::Deref;

#[cfg(test)]
mod tests;

/// An atomic number that starts at 0. Loads acquire, and updates are fully ordered.
pub trait Word: Default {
    /// Its value.
    fn get(&self) -> u64;

    /// Changes it, and returns the new value.
    fn update(&self, change: impl Fn(u64) -> u64) -> u64;
}

/// A point in the order of questions and events, which also tells the time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(u64);

/// Stamps are even. This bit is on the mark of a route change that may not be visible yet.
const UNSETTLED: u64 = 1;

impl Stamp {
    /// Before every event.
    pub const ANCIENT: Self = Self(2);

    /// Before every stamp that is taken at this time.
    pub fn at(time: u64) -> Self {
        Self::ANCIENT.max(Self(time << 16))
    }

    /// When it was taken.
    pub fn time(self) -> u64 {
        self.0 >> 16
    }
}

/// The source of stamps.
#[derive(Default)]
pub struct Clock<W>(W);

impl<W: Word> Clock<W> {
    /// A stamp that is later than all before it.
    pub fn next(&self, now: u64) -> Stamp {
        Stamp(self.0.update(|last| last.max(Stamp::at(now).0) + 2))
    }
}

/// The stamp of the latest event of some kind.
#[derive(Default)]
pub struct Mark<W>(W);

impl<W: Word> Mark<W> {
    /// Records an event.
    pub fn raise(&self, stamp: Stamp) {
        self.0.update(|mark| mark.max(stamp.0));
    }

    /// Whether there has been an event since `stamp`.
    #[inline]
    pub fn is_after(&self, stamp: Stamp) -> bool {
        self.0.get() > stamp.0
    }
}

/// What events have made of an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// None concerns it.
    Current,
    /// The SM has changed.
    Doubted,
    /// It must not be served.
    Void,
}

fn hash(gid: &Gid, salt: u64) -> u64 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(GOLDEN);
    let bits = u128::from_be_bytes(gid.0);
    [salt, (bits >> 64) as u64, bits as u64]
        .into_iter()
        .fold(1, mix)
}

/// `len` must not be 0.
fn index(hash: u64, len: usize) -> usize {
    (((hash >> 32) * len as u64) >> 32) as usize
}

/// The events of one port. `S` holds at least one mark.
pub struct PortLedger<W, S> {
    latest: Mark<W>,
    void: Mark<W>,
    doubt: Mark<W>,
    distrust: Mark<W>,
    gids: S,
}

impl<W: Word, S: Deref<Target = [Mark<W>]>> PortLedger<W, S> {
    /// A ledger that keeps its marks on GIDs in `gids`.
    pub fn new(gids: S) -> Self {
        Self {
            latest: Mark::default(),
            void: Mark::default(),
            doubt: Mark::default(),
            distrust: Mark::default(),
            gids,
        }
    }

    fn mark_of(&self, gid: &Gid) -> &Mark<W> {
        &self.gids[index(hash(gid, 0), self.gids.len())]
    }

    /// Voids everything, with no word against preloaded data.
    pub fn flush(&self, stamp: Stamp) {
        self.void.raise(stamp);
        self.latest.raise(stamp);
    }

    /// The port has changed.
    pub fn change(&self, stamp: Stamp) {
        self.distrust.raise(stamp);
        self.flush(stamp);
    }

    /// The SM has changed.
    pub fn doubt(&self, stamp: Stamp) {
        self.distrust.raise(stamp);
        self.doubt.raise(stamp);
        self.latest.raise(stamp);
    }

    /// What is at one end of some paths has changed.
    pub fn change_at(&self, gid: &Gid, stamp: Stamp) {
        self.mark_of(gid).raise(stamp);
        self.latest.raise(stamp);
    }

    /// Whether nothing at all has happened since `asked`.
    #[inline]
    pub fn is_quiet_since(&self, asked: Stamp) -> bool {
        !self.latest.is_after(asked)
    }

    /// The standing of a path with `gid` at one end, or with `None` of the port as a whole.
    #[inline]
    pub fn standing(&self, gid: Option<&Gid>, asked: Stamp) -> Standing {
        if self.is_quiet_since(asked) {
            Standing::Current
        } else if self.void.is_after(asked)
            || gid.is_some_and(|gid| self.mark_of(gid).is_after(asked))
        {
            Standing::Void
        } else if self.doubt.is_after(asked) {
            Standing::Doubted
        } else {
            Standing::Current
        }
    }

    /// Whether preloaded data that was `produced` then may be believed.
    pub fn trusts(&self, gid: Option<&Gid>, produced: Stamp) -> bool {
        !self.distrust.is_after(produced)
            && gid.is_none_or(|gid| !self.mark_of(gid).is_after(produced))
    }
}

/// The first step on the way to an IP address, and what was known of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hop {
    /// The interface, or 0 if there is no route.
    pub ifindex: u32,
    slot: u32,
    /// Tells neighbours and their link addresses apart; 0 if no neighbour matters.
    fingerprint: u64,
}

impl Hop {
    /// A route that depends on no neighbour.
    pub fn interface(ifindex: u32) -> Self {
        Self {
            ifindex,
            ..Self::default()
        }
    }

    /// The place of its neighbour in a ledger. Several neighbours may share one.
    pub fn slot(&self) -> u32 {
        self.slot
    }

    /// The neighbour `address`, with its link address: a MAC address, a GID, or empty for none.
    pub fn neighbour(ifindex: u32, address: &Gid, link: &[u8]) -> Self {
        let identity = hash(address, ifindex.into());
        let mut padded = Gid::ZERO;
        padded
            .0
            .iter_mut()
            .zip(link)
            .for_each(|(to, from)| *to = *from);
        Self {
            ifindex,
            slot: index(identity, SECTION) as u32,
            fingerprint: hash(&padded, identity).max(1),
        }
    }
}

/// Marks in each section of a [`NetLedger`].
const SECTION: usize = 256;

#[derive(Clone, Copy)]
enum Section {
    RoutesV4,
    RoutesV6,
    Interfaces,
    Subjects,
    /// The far ends of InfiniBand paths, of which a name must not take any by its hash.
    Paths,
    Neighbours,
    Fingerprints,
}

/// The marks that a [`NetLedger`] needs.
pub const NET_MARKS: usize = (Section::Fingerprints as usize + 1) * SECTION;

/// The events of one network namespace and its resolver. `S` holds [`NET_MARKS`] marks.
pub struct NetLedger<W, S> {
    void: Mark<W>,
    withdrawn: Mark<W>,
    /// The latest withdrawal of anything.
    withdrawal: Mark<W>,
    marks: S,
}

/// A route's mark is on its prefix, cut to one of these lengths.
fn route_levels(address: &Gid) -> (Section, [u8; 5]) {
    match address.to_ip().is_ipv4() {
        true => (Section::RoutesV4, [128, 120, 112, 104, 96]),
        false => (Section::RoutesV6, [128, 64, 48, 16, 0]),
    }
}

impl<W: Word, S: Deref<Target = [Mark<W>]>> NetLedger<W, S> {
    /// A ledger that keeps its narrow marks in `marks`.
    pub fn new(marks: S) -> Self {
        Self {
            void: Mark::default(),
            withdrawn: Mark::default(),
            withdrawal: Mark::default(),
            marks,
        }
    }

    fn slot(&self, section: Section, slot: usize) -> &Mark<W> {
        &self.marks[section as usize * SECTION + slot % SECTION]
    }

    fn subject(&self, subject: &Gid) -> &Mark<W> {
        self.slot(Section::Subjects, index(hash(subject, 0), SECTION))
    }

    fn paths(&self, dgid: &Gid) -> &Mark<W> {
        self.slot(Section::Paths, index(hash(dgid, 0), SECTION))
    }

    fn route(&self, section: Section, address: &Gid, bits: u8) -> &Mark<W> {
        let (prefix, _) = address.range(bits);
        self.slot(section, index(hash(&prefix, bits.into()), SECTION))
    }

    /// Voids every name and address.
    pub fn flush(&self, stamp: Stamp) {
        self.void.raise(stamp);
    }

    /// The resolver takes back what it has said about `subject`, or everything.
    pub fn withdraw(&self, subject: Option<&Gid>, stamp: Stamp) {
        subject
            .map_or(&self.withdrawn, |it| self.subject(it))
            .raise(stamp);
        self.withdrawal.raise(stamp);
    }

    /// The resolver takes back its paths to `dgid`.
    pub fn withdraw_paths(&self, dgid: &Gid, stamp: Stamp) {
        self.paths(dgid).raise(stamp);
        self.withdrawal.raise(stamp);
    }

    /// A route is about to change. IPv4 prefixes are mapped, so they have at least 96 bits.
    /// [`Self::settle`] has to follow.
    pub fn change_route(&self, prefix: &Gid, bits: u8, stamp: Stamp) {
        let (section, levels) = route_levels(prefix);
        let level = levels.into_iter().find(|&level| level <= bits);
        let mark = self.route(section, prefix, level.unwrap_or(levels[4]));
        mark.0.update(|mark| mark.max(stamp.0) | UNSETTLED);
    }

    /// Any route may have changed, and that is visible.
    pub fn change_all_routes(&self, stamp: Stamp) {
        for (section, bits) in [(Section::RoutesV4, 96), (Section::RoutesV6, 0)] {
            let any = Gid::from(core::net::IpAddr::from([0; 4]));
            self.route(section, &any, bits)
                .0
                .update(|mark| mark.max(stamp.0) | (mark & UNSETTLED));
        }
    }

    /// Every route change that was announced before `announced` was visible by `stamp`.
    pub fn settle(&self, announced: Stamp, stamp: Stamp) {
        for mark in &self.marks[..Section::Interfaces as usize * SECTION] {
            mark.0.update(|mark| match mark & UNSETTLED {
                0 => mark,
                _ if mark < announced.0 => stamp.0,
                _ => mark.max(stamp.0) | UNSETTLED,
            });
        }
    }

    /// An interface has changed.
    pub fn change_interface(&self, ifindex: u32, stamp: Stamp) {
        self.slot(Section::Interfaces, ifindex as usize)
            .raise(stamp);
    }

    /// A neighbour is now as `hop` says. Returns whether that is news. Callers take turns, and read
    /// the neighbour when it is theirs.
    pub fn see_neighbour(&self, hop: &Hop, stamp: Stamp) -> bool {
        let seen = &self.slot(Section::Fingerprints, hop.slot as usize).0;
        let news = seen.get() != hop.fingerprint;
        seen.update(|_| hop.fingerprint);
        self.slot(Section::Neighbours, hop.slot as usize)
            .raise(stamp);
        news
    }

    /// Whether the resolver has taken nothing at all back since `asked`.
    #[inline]
    pub fn has_no_withdrawal_since(&self, asked: Stamp) -> bool {
        !self.withdrawal.is_after(asked)
    }

    /// Whether the resolver has taken back its paths to `dgid`.
    #[inline]
    pub fn is_path_withdrawn(&self, dgid: &Gid, asked: Stamp) -> bool {
        !self.has_no_withdrawal_since(asked)
            && (self.withdrawn.is_after(asked) || self.paths(dgid).is_after(asked))
    }

    /// Whether the admin has voided everything since `asked`.
    pub fn is_flushed(&self, asked: Stamp) -> bool {
        self.void.is_after(asked)
    }

    /// Whether an answer about a name or an address is void, whoever gave it.
    pub fn is_void(&self, subject: &Gid, asked: Stamp) -> bool {
        self.is_flushed(asked)
            || self.withdrawn.is_after(asked)
            || self.subject(subject).is_after(asked)
    }

    /// Whether the way to `address` may no longer be `hop`.
    pub fn is_rerouted(&self, address: &Gid, hop: &Hop, asked: Stamp) -> bool {
        let (section, levels) = route_levels(address);
        let slot = |section, slot: u32| self.slot(section, slot as usize);
        let moved = hop.fingerprint != 0
            && slot(Section::Neighbours, hop.slot).is_after(asked)
            && slot(Section::Fingerprints, hop.slot).0.get() != hop.fingerprint;
        let rerouted = |bits| self.route(section, address, bits).is_after(asked);
        moved
            || slot(Section::Interfaces, hop.ifindex).is_after(asked)
            || levels.into_iter().any(rerouted)
    }
}
