// SPDX-License-Identifier: GPL-2.0

//! Sweeping the cache, and starting the fetches that nobody waits for.
//!
//! A sweep visits each entry of one store. It frees those that are invalid or have expired, and
//! picks for refreshing those that are in use and near their expiry. Addresses are refreshed at
//! once. InfiniBand paths cost the SA a request, so they wait in their port's [`RefreshQueue`].

mod overdue;
mod queue;

pub(super) use self::queue::may_be_rechecked;
use self::queue::RefreshQueue;
use super::{
    deadline::{Deadline, NEVER},
    fetches::{Fetch, Fetches},
};
use crate::{
    os::{net::Net, time::now_ms},
    path::{
        cache::{Cache, Netns, Node, NodeFlags, Store},
        context::Context,
        resolver::Topic,
    },
    proto::path::{
        expiry::{self, EntryState},
        key::{Key, Kind},
    },
    settings, stats,
};
use kernel::{
    prelude::*,
    sync::atomic::{Full, Relaxed},
};

/// The least time between two sweeps of a store that events have asked for.
const SWEEP_PAUSE_MS: u64 = 1000;
/// The most paths of one port, or addresses of one namespace, that a sweep picks for refreshing.
const PICKS_MAX: usize = 256;

fn ttl() -> u64 {
    settings::PATH_TTL_MS.get().into()
}

/// What one sweep has picked, besides single paths. Running out of memory here only costs
/// refreshes.
#[derive(Default)]
struct Picks {
    addresses: KVec<Key>,
    /// Tables, each with the number of its paths that will soon be due.
    tables: KVec<(Key, u32)>,
}

/// Decides when stores are swept and entries are refreshed. [`Pending`](super::Pending) has one.
#[derive(Default)]
pub(crate) struct Refresher {
    /// One for each InfiniBand port.
    queues: KVec<RefreshQueue>,
    /// The earliest `next_sweep` of any store, so that a run need not look at each namespace.
    next_sweep: Deadline,
    /// When some queue may next have something to refresh, and the budget for it.
    next_refresh: Deadline,
}

impl Refresher {
    pub(super) fn next_due(&self) -> u64 {
        self.next_sweep.time().min(self.next_refresh.time())
    }

    pub(crate) fn add_port(&mut self, serial: u32) -> Result {
        Ok(self.queues.push(RefreshQueue::new(serial), GFP_KERNEL)?)
    }

    pub(crate) fn remove_port(&mut self, serial: u32) {
        self.queues.retain(|queue| queue.port != serial);
    }

    /// The queue of the port with this serial number.
    pub(crate) fn queue(&mut self, serial: u32) -> Option<&mut RefreshQueue> {
        self.queues.iter_mut().find(|queue| queue.port == serial)
    }

    fn queue_for(&mut self, key: &Key) -> Option<&mut RefreshQueue> {
        self.queue(key.sa_port()?)
    }

    /// A walk in the background has used the stale or negative entry for `key`.
    pub(super) fn add_overdue(&mut self, cache: &Cache, key: &Key) {
        let due = overdue::due_time(cache, key);
        if let Some(queue) = self.queue_for(key) {
            // Without memory the entry is swept out, and is then fetched like any other miss.
            let _ = queue.overdue.add(key, due, now_ms());
        }
        self.next_refresh.lower_to(due);
    }

    /// Has the SA recheck a path as soon as the port's budget allows.
    pub(super) fn recheck(&mut self, cache: &Cache, fetches: &mut Fetches, key: &Key) {
        if let Some(queue) = self.queue_for(key) {
            queue.recheck = Some(*key);
            let next = queue.start_fetches(cache, fetches);
            self.next_refresh.lower_to(next);
        }
    }

    /// Makes sure that a store which has gained entries is swept within the usual interval.
    pub(crate) fn plan_sweep(&mut self, store: &Store) {
        self.sweep_by(store, now_ms() + expiry::sweep_interval(ttl()));
    }

    fn sweep_by(&mut self, store: &Store, time: u64) {
        let earliest = store.next_sweep.load(Relaxed).min(time);
        store.next_sweep.store(earliest, Relaxed);
        self.next_sweep.lower_to(time);
    }

    /// Sweeps the stores that are due, and starts what refreshes the ports' budgets allow.
    pub(crate) fn run(&mut self, cx: &Context, fetches: &mut Fetches) {
        if cx.take_sweep_wanted() || self.next_sweep.time() <= now_ms() {
            self.sweep_stores(&cx.cache, fetches, false);
        }
        self.next_refresh = Deadline::default();
        for queue in &mut self.queues {
            self.next_refresh
                .lower_to(queue.start_fetches(&cx.cache, fetches));
        }
    }

    /// Sweeps the stores that are due, or with `all` every store.
    pub(crate) fn sweep_stores(&mut self, cache: &Cache, fetches: &mut Fetches, all: bool) {
        self.next_sweep = Deadline::default();
        let view = cache.view();
        let namespaces = view.namespaces().map(|netns| Some(&**netns));
        for netns in Iterator::chain([None].into_iter(), namespaces) {
            let store = netns.map_or(&*cache.paths, |netns| &netns.store);
            if store.needs_sweep.xchg(false, Full) {
                self.sweep_by(store, store.last_sweep.load(Relaxed) + SWEEP_PAUSE_MS);
            }
            if all || store.next_sweep.load(Relaxed) <= now_ms() {
                self.sweep(cache, fetches, store, netns);
            }
            self.next_sweep.lower_to(store.next_sweep.load(Relaxed));
        }
    }

    /// Sweeps the `store` of `netns`, or with `None` that of the InfiniBand paths.
    fn sweep(
        &mut self,
        cache: &Cache,
        fetches: &mut Fetches,
        store: &Store,
        netns: Option<&Netns>,
    ) {
        let (view, now, mut picks) = (cache.view(), now_ms(), Picks::default());
        let account = &netns.unwrap_or(&cache.initial_netns).account;
        if netns.is_none() {
            for queue in &mut self.queues {
                queue.in_use.clear();
                queue.overdue.prune(now);
            }
        }
        let is_empty = store.with(|entries| {
            entries.retain(|node| {
                let (key, state) = (node.key(), cache.state(&view, node.key(), &node.value));
                let is_overdue = |queue: &mut RefreshQueue| queue.overdue.has(key);
                match state {
                    EntryState::Invalid => account.inc(stats::PATH_INVALIDATED),
                    EntryState::Expired if self.queue_for(key).is_some_and(is_overdue) => {
                        return true
                    }
                    EntryState::Expired => account.inc(stats::PATH_EXPIRED),
                    _ => _ = self.pick(node, state, now, &mut picks),
                }
                !matches!(state, EntryState::Invalid | EntryState::Expired)
            });
            // The limit may have been lowered.
            entries.make_room(cache, 0);
            entries.len() == 0
        });
        // A table comes from the SA, which a resolver that follows the fabric is there to spare.
        if !cache.initial_netns.resolver_answers(Topic::DatedPaths) {
            for queue in &mut self.queues {
                queue.prefer_tables(&picks.tables, now, ttl());
            }
        }
        let netns_with_picks = netns.filter(|_| !picks.addresses.is_empty());
        if let Some(net) = netns_with_picks.and_then(|netns| Net::find(netns.net)) {
            for key in &picks.addresses {
                let mut fetch = Fetch::new(key);
                fetch.net = Some(net.clone());
                if fetches.get(key).is_none() && fetches.start(key, fetch, account).is_ok() {
                    account.inc(stats::PATH_REFRESHED);
                }
            }
        }
        store.last_sweep.store(now_ms(), Relaxed);
        store.next_sweep.store(NEVER, Relaxed);
        // An idle store sets no timer.
        if netns.is_some_and(Netns::prune_dependencies) || !is_empty {
            self.plan_sweep(store);
        }
    }

    /// Picks the entry in `node` for refreshing, if it is in use and due.
    fn pick(&mut self, node: &Node, state: EntryState, now: u64, picks: &mut Picks) -> Result {
        let (key, entry) = (node.key(), &node.value);
        let is_due_at = |time| expiry::needs_refresh(state, entry.expires, ttl(), time);
        // Paths that came in one table fall due within the jitter of an eighth, so looking that far
        // ahead counts them all towards refreshing them by one table again.
        let is_in_use = NodeFlags::of(node).has(NodeFlags::REFERENCED);
        if !is_in_use || entry.is_negative() || !is_due_at(now + ttl() / 8) {
            return Ok(());
        }
        let list = match key.kind {
            Kind::Address => &mut picks.addresses,
            Kind::Path => &mut self.queue_for(key).ok_or(ENODEV)?.in_use,
            _ => return Ok(()),
        };
        if is_due_at(now) && list.len() < PICKS_MAX {
            list.push(*key, GFP_KERNEL)?;
        }
        // After a change of SM every node would ask for its table at once, so that uses no tables.
        let may_use_table = state != EntryState::SmChanged;
        if let Some(table) = key.containing_table().filter(|_| may_use_table) {
            match picks.tables.iter_mut().find(|(known, _)| *known == table) {
                Some((_, due)) => *due += 1,
                None => picks.tables.push((table, 1), GFP_KERNEL)?,
            }
        }
        Ok(())
    }
}
