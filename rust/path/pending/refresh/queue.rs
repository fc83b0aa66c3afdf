// SPDX-License-Identifier: GPL-2.0

//! The SA requests of one port that nobody waits for, and the budget that they share.

use super::overdue::{self, Overdue};
use crate::{
    os::time::now_ms,
    path::{
        cache::{Cache, Entry, PortView},
        pending::{
            deadline::NEVER,
            fetches::{Fetch, Fetches},
        },
        resolver::Topic,
    },
    proto::path::{
        expiry,
        key::{Key, Kind},
        sa_load::RequestBudget,
    },
    settings, stats,
};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// Whether an entry is old enough for a stock ULP's repeated query to send it back to the SA.
pub(crate) fn may_be_rechecked(cache: &Cache, entry: &Entry, now: u64) -> bool {
    let is_followed = entry.is_followed && cache.initial_netns.resolver_answers(Topic::DatedPaths);
    !is_followed && entry.asked.time() + u64::from(settings::PATH_RECHECK_MS.get()) <= now
}

fn rate() -> u32 {
    settings::PATH_REFRESH_PER_MINUTE.get()
}

/// Which of a queue's lists a key is from.
#[derive(Clone, Copy, PartialEq)]
enum RefreshReason {
    Recheck,
    InUse,
    Overdue,
}

/// There is one for each InfiniBand port, in the [`Refresher`](super::Refresher).
#[derive(Default)]
pub(crate) struct RefreshQueue {
    /// The port's serial number.
    pub(super) port: u32,
    budget: RequestBudget,
    /// The latest path that a stock ULP has asked for again. A newer one replaces it.
    pub(super) recheck: Option<Key>,
    /// The paths and tables that the last sweep has picked. They are taken from the end.
    pub(super) in_use: KVec<Key>,
    pub(super) overdue: Overdue,
    /// The last request was for `in_use`, so it is the turn of `overdue`.
    is_turn_of_overdue: bool,
    /// Until this time no more paths are refreshed by a table.
    next_table: u64,
    /// The number of paths in each table that has been fetched.
    table_sizes: KVec<(Key, u32)>,
}

impl RefreshQueue {
    pub(super) fn new(port: u32) -> Self {
        Self {
            port,
            ..Self::default()
        }
    }

    /// Charges the budget for requests that could not wait for it.
    pub(crate) fn charge(&mut self, requests: u32) {
        self.budget.overdraw(requests, rate(), now_ms());
    }

    /// Prevents a burst of refreshes, which after a change of SM would come from every node at
    /// once.
    pub(crate) fn exhaust_budget(&mut self) {
        self.budget.exhaust(rate(), now_ms());
    }

    /// Notes the size of a table that has come. A refresh has paid for one request so far, and now
    /// pays the rest of the table's cost.
    pub(crate) fn on_table(&mut self, table: &Key, size: u32, is_refresh: bool) {
        self.table_sizes.retain(|(known, _)| known != table);
        // Without its size, a table only seems dearer than it is.
        let _ = self.table_sizes.push((*table, size), GFP_KERNEL);
        if is_refresh {
            self.charge(expiry::table_cost(Some(size)) - 1);
        }
    }

    /// Replaces single paths by their table wherever that costs the SA less. `tables` has the
    /// number of paths that are due in each table of any port.
    pub(super) fn prefer_tables(&mut self, tables: &[(Key, u32)], now: u64, ttl: u64) {
        if self.next_table > now {
            return;
        }
        for (table, due) in tables {
            let size = self.table_sizes.iter().find(|(known, _)| known == table);
            if table.sa_port() == Some(self.port)
                && expiry::table_is_cheaper(*due, size.map(|&(_, size)| size))
            {
                self.in_use
                    .retain(|key| key.containing_table() != Some(*table));
                if self.in_use.push(*table, GFP_KERNEL).is_ok() {
                    self.next_table = now + ttl / 2;
                }
            }
        }
    }

    /// Starts as many fetches as the budget allows, and returns when there may be more to start.
    ///
    /// A recheck comes first. Entries that are in use then take turns with those that are overdue.
    pub(super) fn start_fetches(&mut self, cache: &Cache, fetches: &mut Fetches) -> u64 {
        let now = now_ms();
        loop {
            let (first_overdue, in_use) = (self.overdue.first(), self.in_use.last());
            let overdue = first_overdue
                .filter(|&(due, _)| due <= now && (in_use.is_none() || self.is_turn_of_overdue));
            let (key, reason) = match (self.recheck, overdue, in_use) {
                (Some(key), ..) => (key, RefreshReason::Recheck),
                (_, Some((_, key)), _) => (key, RefreshReason::Overdue),
                (.., Some(&key)) => (key, RefreshReason::InUse),
                _ => return first_overdue.map_or(NEVER, |(due, _)| due),
            };
            let is_needed = cache.view().port(self.port).is_some_and(PortView::has_sa)
                && fetches.get(&key).is_none()
                && is_still_due(cache, &key, reason, now);
            if is_needed {
                if let Err(time) = self.budget.spend(rate(), now) {
                    return time;
                }
                self.is_turn_of_overdue = reason == RefreshReason::InUse;
                let mut fetch = Fetch::new(&key);
                fetch.skips_resolver = reason == RefreshReason::Recheck;
                let account = &cache.initial_netns.account;
                if fetches.start(&key, fetch, account).is_ok() {
                    stats::PATH_REFRESHED.inc();
                }
            }
            match reason {
                RefreshReason::Recheck => self.recheck = None,
                RefreshReason::InUse => _ = self.in_use.pop(),
                RefreshReason::Overdue => self.overdue.reschedule(&key, NEVER),
            }
        }
    }
}

/// A key may have waited long for the budget, and its entry may have been replaced meanwhile.
fn is_still_due(cache: &Cache, key: &Key, reason: RefreshReason, now: u64) -> bool {
    let entry = || cache.paths.with(|entries| entries.get(key).copied());
    match reason {
        _ if key.kind == Kind::Table => true,
        RefreshReason::Recheck => entry().is_some_and(|entry| may_be_rechecked(cache, &entry, now)),
        RefreshReason::InUse => {
            entry().is_some_and(|entry| entry.asked.time() <= cache.paths.last_sweep.load(Relaxed))
        }
        RefreshReason::Overdue => overdue::due_time(cache, key) <= now,
    }
}
