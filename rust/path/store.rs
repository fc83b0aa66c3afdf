// SPDX-License-Identifier: GPL-2.0

//! Changing the cache, and keeping it within its limits.
//!
//! All entries are in one table, so that a reader needs nothing else. Each belongs to one store:
//! that of the paths on InfiniBand, or that of a namespace's names and addresses. A store has its
//! own lock and limit, and evicts and sweeps only its own entries.

use super::{
    entry::{Entry, Finding, Node, HOT},
    Service,
};
use crate::{
    account::{Account, Resource},
    os::{
        rcu_map::{Map, Writer},
        shrinker::Shrink,
        task::{cond_resched, NoIo},
    },
    proto::path::key::{Key, Kind},
    settings, stats,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
};

/// The part of `path_max_entries` that a namespace other than the initial one may have.
const NAMESPACE_PART: u32 = 16;
/// What it may have however full the others are.
const NAMESPACE_RESERVE: u32 = 64;

#[pin_data]
pub(super) struct Store {
    #[pin]
    entries: Mutex<Entries>,
    pub(super) has_litter: Atomic<bool>,
    /// When it was last scanned, and is to be next. Only the engine uses these two.
    pub(super) last_scan: Atomic<u64>,
    pub(super) next_scan: Atomic<u64>,
}

impl Store {
    pub(super) fn of_paths(map: &Arc<Map<Key, Entry>>, host: &Arc<Account>) -> impl PinInit<Self> {
        Self::new(Entries {
            map: Writer::new(map),
            hand: 0,
            account: host.clone(),
            has_paths: true,
        })
    }

    pub(super) fn of_namespace(
        map: &Arc<Map<Key, Entry>>,
        account: &Arc<Account>,
    ) -> impl PinInit<Self> {
        Self::new(Entries {
            map: Writer::new(map),
            hand: 0,
            account: account.clone(),
            has_paths: false,
        })
    }

    fn new(entries: Entries) -> impl PinInit<Self> {
        pin_init!(Self {
            entries <- new_mutex!(entries),
            has_litter: Atomic::new(false),
            last_scan: Atomic::new(0),
            next_scan: Atomic::new(u64::MAX),
        })
    }

    pub(super) fn with<R>(&self, f: impl FnOnce(&mut Entries) -> R) -> R {
        let _no_io = NoIo::enter();
        f(&mut self.entries.lock())
    }
}

/// A store's entries, under its lock.
pub(super) struct Entries {
    map: Writer<Key, Entry>,
    /// The position below which eviction looks next. Going down, it passes no node twice.
    hand: usize,
    pub(super) account: Arc<Account>,
    has_paths: bool,
}

/// What installing an entry did.
#[derive(PartialEq)]
pub(super) enum Installed {
    New,
    Renewed,
    Changed,
    /// A later answer was there.
    Outranked,
}

impl Entries {
    /// Counts an entry that has `come`, or has gone.
    fn count(&self, key: &Key, entry: &Entry, come: bool) {
        self.account.hold(Resource::Entries, come);
        let gauge = match (key.kind, entry.finding) {
            (Kind::Path, Finding::InfiniBand(_)) => stats::PATH_ENTRIES,
            (_, Finding::Absent(_) | Finding::Table(_) | Finding::Sibling { .. }) => return,
            _ => stats::ADDRESS_ENTRIES,
        };
        match come {
            true => self.account.inc(gauge),
            false => self.account.dec(gauge),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.map.len()
    }

    pub(super) fn at(&self, position: usize) -> Option<&Node> {
        self.map.at(position)
    }

    pub(super) fn get(&self, key: &Key) -> Option<&Entry> {
        self.map.get(key).map(|node| &node.value)
    }

    /// It is never 0.
    fn limit(&self) -> usize {
        let most = settings::PATH_MAX_ENTRIES.get();
        let part = || {
            self.account
                .allowance(Resource::Entries, most / NAMESPACE_PART)
        };
        match self.account.is_host() {
            true => most as usize,
            false => part().max(NAMESPACE_RESERVE).min(most) as usize,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.len() >= self.limit()
    }

    /// An entry has been lost for want of room or memory.
    fn note_loss(&self, service: &Service) {
        if self.has_paths {
            service.evicted.raise(service.stamp());
        }
    }

    pub(super) fn install(
        &mut self,
        service: &Service,
        key: &Key,
        mut entry: Entry,
    ) -> Result<Installed> {
        let old = self
            .map
            .get(key)
            .map(|it| (it.value, it.flags.load(Relaxed)));
        match old {
            Some((old, _)) if old.asked > entry.asked => return Ok(Installed::Outranked),
            Some((old, _)) if old.error().is_err() => entry.denials = old.denials.saturating_add(1),
            Some(_) => {}
            None => self.make_room(service, 1),
        }
        let same = old.filter(|(old, _)| old.finding == entry.finding);
        let flags = same.map_or(0, |(_, flags)| flags & !HOT);
        let paying = self.account.pay();
        let inserted = self
            .map
            .insert(key, entry, flags, self.account.flags_under_shared_lock());
        drop(paying);
        if let Err(error) = inserted {
            self.note_loss(service);
            // What it was to replace is known to be out of date.
            self.remove(key);
            return Err(error);
        }
        self.count(key, &entry, true);
        let Some((old, _)) = old else {
            return Ok(Installed::New);
        };
        self.count(key, &old, false);
        Ok(match old.finding == entry.finding {
            true => Installed::Renewed,
            false => Installed::Changed,
        })
    }

    pub(super) fn remove(&mut self, key: &Key) {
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

    /// Evicts until `more` entries, which is 0 or 1, would be within the limit.
    pub(super) fn make_room(&mut self, service: &Service, more: usize) {
        // Hits may heat entries as fast as they are cooled, so mercy ends after one round.
        let mut mercy = self.len();
        while self.len() + more > self.limit() {
            self.evict_next(service, mercy > 0);
            mercy = mercy.saturating_sub(1);
            cond_resched();
        }
    }

    /// One step of the CLOCK algorithm. Returns whether it has evicted.
    fn evict_next(&mut self, service: &Service, spare_hot: bool) -> bool {
        let below = self.hand.min(self.len()).checked_sub(1);
        self.hand = below.unwrap_or(self.len().saturating_sub(1));
        let Some(node) = self.map.at(self.hand) else {
            return false;
        };
        let flags = node.flags.load(Relaxed);
        if spare_hot && flags & HOT != 0 {
            node.flags.store(flags & !HOT, Relaxed);
            return false;
        }
        self.note_loss(service);
        self.account.inc(stats::PATH_EVICTED);
        self.remove_at(self.hand);
        true
    }

    /// Keeps the entries for which `keep` holds.
    pub(super) fn retain(&mut self, mut keep: impl FnMut(&Node) -> bool) {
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

impl Service {
    /// The stores of other namespaces are small, and their cgroups pay for them.
    fn host_entries(&self) -> impl Iterator<Item = kernel::sync::MutexGuard<'_, Entries>> {
        let stores = [&self.store, &self.readable.0.root.store];
        stores
            .into_iter()
            .filter_map(|store| store.entries.try_lock())
    }
}

impl Shrink for Service {
    fn count(&self) -> usize {
        self.host_entries().map(|entries| entries.len()).sum()
    }

    fn shrink(&self, count: usize) -> Option<usize> {
        let mut entries = self.host_entries().max_by_key(|entries| entries.len())?;
        Some(
            (0..count)
                .filter(|_| entries.evict_next(self, true))
                .count(),
        )
    }
}
