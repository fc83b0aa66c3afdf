// SPDX-License-Identifier: GPL-2.0

//! The SA's old answers that work in the background goes on using.
//!
//! A connection keeps its path past the path's expiry, and a dial to a dead peer keeps the SA's "no
//! such path". Neither asks the SA. Their keys wait here for the port's budget instead, so that the
//! load on the SA does not grow with the number of peers.

use crate::{
    os::index::{Index, Slot},
    path::{
        cache::Cache,
        pending::{deadline::NEVER, fetches::NO_SERIAL},
    },
    proto::path::{
        expiry::{self, EntryState},
        key::Key,
    },
    settings,
};
use kernel::{prelude::*, rbtree::RBTree};

struct Times {
    last_used: u64,
    /// When to ask the SA again. It is [`NEVER`] from a refresh until the entry's next use.
    due: u64,
}

/// One port's overdue keys. Sweeps keep the entries of these keys even after they have expired.
#[derive(Default)]
pub(super) struct Overdue {
    by_key: RBTree<Key, Times>,
    /// The same keys, by when they are due.
    by_time: Index<(u64, Key)>,
}

impl Overdue {
    pub(super) fn has(&self, key: &Key) -> bool {
        self.by_key.get(key).is_some()
    }

    pub(super) fn add(&mut self, key: &Key, due: u64, last_used: u64) -> Result {
        if let Some(times) = self.by_key.get_mut(key) {
            times.last_used = last_used;
            self.reschedule(key, due);
            return Ok(());
        }
        let slot = Slot::new(GFP_KERNEL)?;
        let times = Times { last_used, due };
        self.by_key.try_create_and_insert(*key, times, GFP_KERNEL)?;
        self.by_time.insert((due, *key), NO_SERIAL, slot);
        Ok(())
    }

    pub(super) fn reschedule(&mut self, key: &Key, due: u64) {
        if let Some(times) = self.by_key.get_mut(key) {
            let old = core::mem::replace(&mut times.due, due);
            self.by_time.rekey(NO_SERIAL, (old, *key), (due, *key));
        }
    }

    /// The key that is due earliest, and when.
    pub(super) fn first(&self) -> Option<(u64, Key)> {
        let (first, _) = self.by_time.first()?;
        Some(first).filter(|&(due, _)| due != NEVER)
    }

    /// Forgets the keys that are no longer used. Dials and watches come back well within the limit.
    pub(super) fn prune(&mut self, now: u64) {
        const UNUSED_MS: u64 = 600_000;
        let limit = UNUSED_MS.max(u64::from(settings::PATH_TTL_MS.get() / 4));
        let mut next = self.by_key.keys().next().copied();
        while let Some(cursor) = next.and_then(|key| self.by_key.cursor_lower_bound(&key)) {
            let (&key, &Times { last_used, due }) = cursor.current();
            next = cursor.peek_next().map(|(key, _)| *key);
            if last_used + limit <= now {
                self.by_key.remove(&key);
                self.by_time.remove((due, key), NO_SERIAL);
            }
        }
    }
}

/// When the SA should be asked again about `key`, if only the background uses its entry.
pub(super) fn due_time(cache: &Cache, key: &Key) -> u64 {
    let Some(entry) = cache.with_node(key, |node| node.value) else {
        return NEVER;
    };
    let view = cache.view();
    let port = key.sa_port().and_then(|serial| view.port(serial));
    if cache.state(&view, key, &entry) == EntryState::Invalid {
        // The next walk misses, and fetches the entry in the usual way.
        NEVER
    } else if !port.is_some_and(|port| port.invalidations.trusts_preload(None, entry.asked)) {
        // The SM has changed, so the entry is due now, and older entries before newer ones.
        entry.asked.time()
    } else if entry.is_negative() {
        let ttl = settings::PATH_TTL_MS.get().into();
        expiry::retry_time(entry.asked.time(), entry.denials, ttl).max(entry.expires)
    } else {
        entry.expires
    }
}
