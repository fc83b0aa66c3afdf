// SPDX-License-Identifier: GPL-2.0

//! Changing the cache, and keeping it within its limits.
//!
//! Each entry belongs to one store: that of the InfiniBand paths, or that of one namespace's names
//! and addresses. A store has its own mutex and its own limit, and evicts only its own entries, so
//! one namespace can neither hold up nor crowd out another.

use super::{
    entry::{Entry, Node, NodeFlags, Value},
    Cache,
};
use crate::{
    account::{Account, Resource},
    os::{
        rcu_map::{Map, Writer},
        task::{cond_resched, NoIo},
    },
    proto::path::key::{Key, Kind},
    settings, stats,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{atomic::Atomic, Arc, Mutex, MutexGuard},
};

/// A namespace other than the initial one may have `path_max_entries` divided by this.
const NAMESPACE_DIVISOR: u32 = 16;
/// The entries that such a namespace may have even when others have used up the shared limit.
const NAMESPACE_RESERVE: u32 = 64;

/// The writer of one part of the cache. Process context only.
#[pin_data]
pub(crate) struct Store {
    #[pin]
    entries: Mutex<Entries>,
    /// An event may have invalidated many entries. Any context sets this, and the engine clears it.
    pub(crate) needs_sweep: Atomic<bool>,
    /// When the store was last swept, and is to be next. These two are under the engine's mutex.
    pub(crate) last_sweep: Atomic<u64>,
    pub(crate) next_sweep: Atomic<u64>,
}

impl Store {
    pub(super) fn new(
        map: &Arc<Map<Key, Entry>>,
        account: &Arc<Account>,
        has_infiniband_paths: bool,
    ) -> impl PinInit<Self> {
        let entries = Entries {
            map: Writer::new(map),
            clock_hand: 0,
            account: account.clone(),
            has_infiniband_paths,
        };
        pin_init!(Self {
            entries <- new_mutex!(entries),
            needs_sweep: Atomic::new(false),
            last_sweep: Atomic::new(0),
            next_sweep: Atomic::new(u64::MAX),
        })
    }

    /// Calls `f` under the mutex. Storage may need a path to write pages back, so allocations under
    /// the mutex must not wait for I/O.
    pub(crate) fn with<R>(&self, f: impl FnOnce(&mut Entries) -> R) -> R {
        let _no_io = NoIo::enter();
        f(&mut self.entries.lock())
    }

    /// For the shrinker, which an allocation under the mutex may have called.
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, Entries>> {
        self.entries.try_lock()
    }
}

/// A store's entries, under its mutex.
pub(crate) struct Entries {
    map: Writer<Key, Entry>,
    /// Eviction looks next at the position below this. Removing a node moves the last one into its
    /// position, so by going down the hand meets no node twice in a round.
    clock_hand: usize,
    pub(crate) account: Arc<Account>,
    has_infiniband_paths: bool,
}

/// What installing an entry has done.
#[derive(PartialEq)]
pub(crate) enum InstallResult {
    New,
    /// It has replaced an entry with the same value.
    Refreshed,
    /// It has replaced an entry with another value.
    Changed,
    /// Nothing, since the cached entry was asked for later.
    Outdated,
}

impl Entries {
    /// Counts an entry that has been added, or removed.
    fn count(&self, key: &Key, entry: &Entry, is_added: bool) {
        self.account.hold(Resource::Entries, is_added);
        let gauge = match (key.kind, entry.value) {
            (Kind::Path, Value::InfiniBandPath(_)) => stats::PATH_ENTRIES,
            (_, Value::Negative(_) | Value::Table(_) | Value::PeerPort { .. }) => return,
            _ => stats::ADDRESS_ENTRIES,
        };
        if is_added {
            self.account.inc(gauge);
        } else {
            self.account.dec(gauge);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.map.len()
    }

    pub(crate) fn at(&self, position: usize) -> Option<&Node> {
        self.map.at(position)
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&Entry> {
        self.map.get(key).map(|node| &node.value)
    }

    /// The most entries that the store may have just now. It is never 0.
    fn limit(&self) -> usize {
        let most = settings::PATH_MAX_ENTRIES.get();
        if self.account.is_host() {
            return most as usize;
        }
        let fraction = most / NAMESPACE_DIVISOR;
        let share = self.account.allowance(Resource::Entries, fraction);
        share.max(NAMESPACE_RESERVE).min(most) as usize
    }

    pub(crate) fn is_full(&self) -> bool {
        self.len() >= self.limit()
    }

    /// After this, a path's absence from the cache no longer proves that a table lacked the path.
    fn note_eviction(&self, cache: &Cache) {
        if self.has_infiniband_paths {
            cache.path_evicted.0.record(cache.stamp());
        }
    }

    pub(crate) fn install(
        &mut self,
        cache: &Cache,
        key: &Key,
        mut entry: Entry,
    ) -> Result<InstallResult> {
        let node = self.map.get(key);
        let old = node.map(|node| (node.value, NodeFlags::of(node)));
        match old {
            Some((old, _)) if old.asked > entry.asked => return Ok(InstallResult::Outdated),
            Some((old, _)) if old.is_negative() => entry.denials = old.denials.saturating_add(1),
            Some(_) => {}
            None => self.make_room(cache, 1),
        }
        // What is known of an unchanged path carries over, but it has to earn its next refresh.
        let unchanged = old.filter(|(old, _)| old.value == entry.value);
        let flags = unchanged.map_or(0, |(_, flags)| flags.0 & !NodeFlags::REFERENCED);
        let charging = self.account.charge_allocations();
        let gfp = self.account.flags_under_shared_lock();
        let inserted = self.map.insert(key, entry, flags, gfp);
        drop(charging);
        if let Err(error) = inserted {
            self.note_eviction(cache);
            // The old entry is known to be out of date, so it must go even without a successor.
            self.remove(key);
            return Err(error);
        }
        self.count(key, &entry, true);
        let Some((old, _)) = old else {
            return Ok(InstallResult::New);
        };
        self.count(key, &old, false);
        Ok(unchanged.map_or(InstallResult::Changed, |_| InstallResult::Refreshed))
    }

    pub(crate) fn remove(&mut self, key: &Key) {
        if let Some(position) = self.map.position(key) {
            self.remove_at(position);
        }
    }

    fn remove_at(&mut self, position: usize) {
        if let Some(node) = self.map.at(position) {
            self.count(node.key(), &node.value, false);
            self.map.remove_at(position);
        }
    }

    /// Evicts until `more` entries, which is 0 or 1, could be added within the limit.
    pub(crate) fn make_room(&mut self, cache: &Cache, more: usize) {
        // Hits may set the flags as fast as they are cleared, so only the first round spares any.
        let mut steps_that_spare = self.len();
        while self.len() + more > self.limit() {
            self.evict_next(cache, steps_that_spare > 0);
            steps_that_spare = steps_that_spare.saturating_sub(1);
            cond_resched();
        }
    }

    /// Takes one step of the CLOCK algorithm, and returns whether that has evicted an entry.
    pub(crate) fn evict_next(&mut self, cache: &Cache, spare_referenced: bool) -> bool {
        let below = self.clock_hand.min(self.len()).checked_sub(1);
        self.clock_hand = below.unwrap_or(self.len().saturating_sub(1));
        let Some(node) = self.map.at(self.clock_hand) else {
            return false;
        };
        if spare_referenced && NodeFlags::of(node).has(NodeFlags::REFERENCED) {
            NodeFlags::assign(node, NodeFlags::REFERENCED, false);
            return false;
        }
        self.note_eviction(cache);
        self.account.inc(stats::PATH_EVICTED);
        self.remove_at(self.clock_hand);
        true
    }

    /// Removes the entries for which `keep` returns false.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&Node) -> bool) {
        for position in (0..self.len()).rev() {
            if !self.map.at(position).is_some_and(&mut keep) {
                self.remove_at(position);
            }
            if position % 256 == 0 {
                cond_resched();
            }
        }
        self.map.trim();
    }
}
