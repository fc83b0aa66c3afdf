// SPDX-License-Identifier: GPL-2.0

//! The SA's old answers that work in the background goes on using.
//!
//! A connection keeps its path past the expiry, and a dial to a dead peer keeps the SA's "no such
//! path". Neither asks the SA. Their keys wait here for the port's budget instead, so the load on
//! the SA does not grow with the number of peers.

use super::{Engine, NEVER};
use crate::{
    os::{
        index::{Index, Slot},
        time::now_ms,
    },
    path::Service,
    proto::path::{
        key::Key,
        life::{self, Age},
    },
    settings,
};
use kernel::{prelude::*, rbtree::RBTree, sync::rcu};

/// Keys need no serial number in the index.
const ONLY: u64 = 1;

struct Times {
    used: u64,
    /// [`NEVER`] from a renewal until the next use.
    due: u64,
}

/// One for each station. Each key is in both collections, and its entry is kept in the cache.
#[derive(Default)]
pub(super) struct Overdue {
    keys: RBTree<Key, Times>,
    by_time: Index<(u64, Key)>,
}

impl Overdue {
    pub(super) fn has(&self, key: &Key) -> bool {
        self.keys.get(key).is_some()
    }

    fn note(&mut self, key: &Key, due: u64, now: u64) -> Result {
        if !self.has(key) {
            let slot = Slot::new(GFP_KERNEL)?;
            self.keys
                .try_create_and_insert(*key, Times { used: now, due }, GFP_KERNEL)?;
            self.by_time.insert((due, *key), ONLY, slot);
        }
        self.reschedule(key, due);
        self.keys
            .get_mut(key)
            .map(|times| times.used = now)
            .ok_or(ENOENT)
    }

    pub(super) fn reschedule(&mut self, key: &Key, due: u64) {
        if let Some(times) = self.keys.get_mut(key) {
            let old = core::mem::replace(&mut times.due, due);
            self.by_time.rekey(ONLY, (old, *key), (due, *key));
        }
    }

    /// The key that has been due for longest, or will be first.
    pub(super) fn first(&self) -> Option<(u64, Key)> {
        self.by_time
            .first()
            .map(|(first, _)| first)
            .filter(|&(due, _)| due != NEVER)
    }

    /// Forgets the keys that are used no more. Dials and followers come back well within the limit.
    pub(super) fn prune(&mut self, now: u64) {
        const UNUSED_MS: u64 = 600_000;
        let limit = UNUSED_MS.max(u64::from(settings::PATH_TTL_MS.get() / 4));
        let mut next = self.keys.keys().next().copied();
        while let Some(cursor) = next.and_then(|key| self.keys.cursor_lower_bound(&key)) {
            let (&key, &Times { used, due }) = cursor.current();
            next = cursor.peek_next().map(|(key, _)| *key);
            if used + limit <= now {
                self.keys.remove(&key);
                self.by_time.remove((due, key), ONLY);
            }
        }
    }
}

/// When the cached answer for `key` should be asked for again, if only the background uses it.
pub(super) fn due_time(service: &Service, key: &Key) -> u64 {
    let (readable, guard) = (&service.readable.0, rcu::read_lock());
    let Some(entry) = readable.cache.get(key, &guard).map(|node| &node.value) else {
        return NEVER;
    };
    let (view, asked) = (readable.view.read(&guard), entry.asked);
    let port = key.sa_port().and_then(|serial| view.port(serial));
    match readable.age(view, key, entry) {
        Age::Void => NEVER,
        _ if !port.is_some_and(|port| port.ledger.trusts(None, asked)) => asked.time(),
        _ if entry.error().is_ok() => entry.expires,
        _ => life::retry_time(
            asked.time(),
            entry.denials,
            settings::PATH_TTL_MS.get().into(),
        )
        .max(entry.expires),
    }
}

impl Engine {
    /// A walk in the background has used the entry for `key`.
    pub(super) fn note_overdue(&mut self, service: &Service, key: &Key) {
        let due = due_time(service, key);
        if let Some(station) = key.sa_port().and_then(|serial| self.station(serial)) {
            // Without memory the entry is swept out, and then asked for like any other miss.
            let _ = station.overdue.note(key, due, now_ms());
        }
        self.alarm.set(due);
    }
}
