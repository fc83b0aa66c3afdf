// SPDX-License-Identifier: GPL-2.0

//! What each network namespace uses: its part of the shared limits, its memory and its counters.
//!
//! The initial namespace has each limit to itself. All others draw on a second pool, by the rule in
//! [`share`]. So no container can take what the host needs, or all that another container needs.

use crate::{
    os::{
        cgroup::{Cgroup, Paying},
        counter::{Counter, CounterSet},
        net::{Net, NetId},
        time::now_ms,
    },
    proto::share,
    stats::Histogram,
};
use kernel::{
    alloc::{
        flags::{GFP_ATOMIC, GFP_KERNEL_ACCOUNT, __GFP_NOWARN},
        Flags,
    },
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// The least time between two searches for a namespace's cgroup.
const SEARCH_PAUSE_MS: u64 = 1000;

/// What namespaces compete for.
#[derive(Clone, Copy)]
pub(crate) enum Resource {
    /// Queries that wait for the path service.
    Queries,
    /// ULPs' watches on paths.
    Watches,
    /// The path service's fetches, whether or not any query still waits for them.
    Fetches,
    /// Names and addresses in the cache.
    Entries,
    /// Netlink requests that wait in a thread.
    Requests,
    /// Events that have yet to be sent to the listeners.
    Events,
}

impl Resource {
    /// What a namespace may hold when others, which need not give back, have drained the pool.
    fn floor(self) -> u32 {
        match self {
            // The ring that holds them has the pool's size.
            Self::Events => 0,
            _ => 8,
        }
    }
}

const RESOURCES: usize = Resource::Events as usize + 1;

/// What all namespaces but the initial one hold.
static POOLED: [Atomic<u32>; RESOURCES] = [const { Atomic::new(0) }; RESOURCES];

/// One for each namespace that Ferry has served. It does not keep the namespace alive, has no lock,
/// and may be used and dropped in any context.
pub(crate) struct Account {
    pub(crate) net: NetId,
    /// The initial namespace has none, since it sees the whole machine's.
    counters: Option<CounterSet>,
    cgroup: Cgroup,
    next_search: Atomic<u64>,
    held: [Atomic<u32>; RESOURCES],
    /// An event has been dropped, which its listeners have yet to hear of.
    pub(crate) has_lost_event: Atomic<bool>,
}

impl Account {
    pub(crate) fn new(net: NetId) -> Result<Arc<Self>> {
        let this = Self {
            net,
            counters: (net != NetId::initial())
                .then(CounterSet::new)
                .transpose()?,
            cgroup: Cgroup::none(),
            next_search: Atomic::new(0),
            held: [const { Atomic::new(0) }; RESOURCES],
            has_lost_event: Atomic::new(false),
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    pub(crate) fn is_host(&self) -> bool {
        self.counters.is_none()
    }

    /// Counts for the machine, and for the namespace.
    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        counter.add(amount);
        if let Some(own) = &self.counters {
            own.add(counter, amount);
        }
    }

    pub(crate) fn inc(&self, counter: Counter) {
        self.add(counter, 1);
    }

    pub(crate) fn dec(&self, level: Counter) {
        self.add(level, u64::MAX);
    }

    /// Adds a time to a histogram.
    pub(crate) fn observe(&self, histogram: &Histogram, ns: u64) {
        if let Some(bucket) = histogram.bucket_of(ns) {
            self.inc(bucket);
            self.add(histogram.sum, ns);
        }
    }

    /// A counter as the namespace sees it.
    pub(crate) fn read(&self, counter: Counter) -> u64 {
        counter.sum(self.counters.as_ref())
    }

    /// Looks for the cgroup of `net`, which is this account's namespace, unless that is known.
    pub(crate) fn find_cgroup(&self, net: &Net) {
        let now = now_ms();
        if !self.is_host() && !self.cgroup.is_known() && now >= self.next_search.load(Relaxed) {
            self.next_search.store(now + SEARCH_PAUSE_MS, Relaxed);
            self.cgroup.adopt(net);
        }
    }

    /// Has the namespace's cgroup, and never the calling task's, pay for `GFP_KERNEL_ACCOUNT`.
    pub(crate) fn pay(&self) -> Paying<'_> {
        self.cgroup.pay()
    }

    /// Flags for use with [`Self::pay`] under a lock that all namespaces need. Waiting for a full
    /// cgroup to make room would hold them all up, so the charge is forced, and its own tasks reclaim.
    pub(crate) fn flags_under_shared_lock(&self) -> Flags {
        match self.cgroup.is_known() {
            true => GFP_ATOMIC | __GFP_NOWARN | (GFP_KERNEL_ACCOUNT & !GFP_KERNEL),
            false => GFP_KERNEL,
        }
    }

    pub(crate) fn held(&self, resource: Resource) -> u32 {
        self.held[resource as usize].load(Relaxed)
    }

    /// The most that it may hold just now, where a namespace that is alone may hold `limit`.
    pub(crate) fn allowance(&self, resource: Resource, limit: u32) -> u32 {
        match self.is_host() {
            true => limit,
            false => share::allowance(
                limit.saturating_mul(2),
                POOLED[resource as usize].load(Relaxed),
            )
            .max(resource.floor().min(limit)),
        }
    }

    /// Notes that it holds one more, or one less.
    pub(crate) fn hold(&self, resource: Resource, is_more: bool) {
        let change = if is_more { 1 } else { u32::MAX };
        self.held[resource as usize].add(change, Relaxed);
        if !self.is_host() {
            POOLED[resource as usize].add(change, Relaxed);
        }
    }

    /// Takes one, if that is within its allowance. The callers for one resource share a lock.
    pub(crate) fn claim(self: &Arc<Self>, resource: Resource, limit: u32) -> Option<Claim> {
        (self.held(resource) < self.allowance(resource, limit)).then(|| {
            self.hold(resource, true);
            Claim {
                account: self.clone(),
                resource,
            }
        })
    }
}

/// One unit of a resource, until it is dropped.
pub(crate) struct Claim {
    pub(crate) account: Arc<Account>,
    resource: Resource,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.account.hold(self.resource, false);
    }
}
