// SPDX-License-Identifier: GPL-2.0

//! Changing the cache, and keeping it within its limit.

use super::{
    entry::{Entry, Finding, Node, HOT},
    Service,
};
use crate::{
    os::{rcu_map::Writer, shrinker::Shrink, task::cond_resched},
    proto::path::key::{Key, Kind},
    settings, stats,
};
use kernel::{prelude::*, sync::atomic::Relaxed};

pub(super) struct Store {
    map: Writer<Key, Entry>,
    /// The position below which eviction looks next. Going down, it passes no node twice.
    hand: usize,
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

/// Counts an entry that has `come`, or has gone.
fn count(key: &Key, entry: &Entry, come: bool) {
    let gauge = match (key.kind, entry.finding) {
        (Kind::Path, Finding::InfiniBand(_)) => stats::PATH_ENTRIES,
        (_, Finding::Absent(_) | Finding::Table(_)) => return,
        _ => stats::ADDRESS_ENTRIES,
    };
    match come {
        true => gauge.inc(),
        false => gauge.dec(),
    }
}

impl Store {
    pub(super) fn new(map: Writer<Key, Entry>) -> Self {
        Self { map, hand: 0 }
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

    pub(super) fn is_full(&self) -> bool {
        self.len() >= settings::PATH_MAX_ENTRIES.get() as usize
    }

    pub(super) fn install(
        &mut self,
        service: &Service,
        key: &Key,
        entry: Entry,
    ) -> Result<Installed> {
        let old = self
            .map
            .get(key)
            .map(|it| (it.value, it.flags.load(Relaxed)));
        match old {
            Some((old, _)) if old.asked > entry.asked => return Ok(Installed::Outranked),
            Some(_) => {}
            None => self.make_room(service, 1),
        }
        let same = old.filter(|(old, _)| old.finding == entry.finding);
        let flags = same.map_or(0, |(_, flags)| flags & !HOT);
        if let Err(error) = self.map.insert(key, entry, flags) {
            service.evicted.raise(service.stamp());
            // What it was to replace is known to be out of date.
            self.map
                .position(key)
                .inspect(|&position| self.remove_at(position));
            return Err(error);
        }
        count(key, &entry, true);
        let Some((old, _)) = old else {
            return Ok(Installed::New);
        };
        count(key, &old, false);
        Ok(match old.finding == entry.finding {
            true => Installed::Renewed,
            false => Installed::Changed,
        })
    }

    fn remove_at(&mut self, position: usize) {
        if let Some(node) = self.map.at(position) {
            count(node.key(), &node.value, false);
            self.map.remove_at(position);
        }
    }

    /// Evicts until `more` entries would be within the limit.
    pub(super) fn make_room(&mut self, service: &Service, more: usize) {
        let limit = settings::PATH_MAX_ENTRIES.get() as usize;
        // Hits may heat entries as fast as they are cooled, so mercy ends after one round.
        let mut mercy = self.len();
        while self.len() + more > limit {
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
        service.evicted.raise(service.stamp());
        stats::PATH_EVICTED.inc();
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

impl Shrink for Service {
    fn count(&self) -> usize {
        self.store.try_lock().map_or(0, |store| store.len())
    }

    fn shrink(&self, count: usize) -> Option<usize> {
        let mut store = self.store.try_lock()?;
        Some((0..count).filter(|_| store.evict_next(self, true)).count())
    }
}
