// SPDX-License-Identifier: GPL-2.0

//! What each network namespace uses: its share of the limits, its memory and its counters.
//!
//! The initial namespace, the *host*, has each limit to itself. All other namespaces draw on a
//! second pool, by the rule in [`share`]. So no container can take what the host needs, or all that
//! another container needs.

use crate::{
    os::{
        cgroup::{Cgroup, ChargeScope},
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

/// The least time between two searches for a namespace's cgroup, each of which scans all processes.
const SEARCH_INTERVAL_MS: u64 = 1000;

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
    /// What a namespace may hold even if the pool is empty. Nothing forces the namespaces that have
    /// emptied the pool to give anything back.
    fn floor(self) -> u32 {
        match self {
            // The ring that holds the events has no room beyond the pool.
            Self::Events => 0,
            _ => 8,
        }
    }
}

const RESOURCES: usize = Resource::Events as usize + 1;

/// How much of each [`Resource`] all namespaces but the initial one hold together.
static POOLED: [Atomic<u32>; RESOURCES] = [const { Atomic::new(0) }; RESOURCES];

/// The usage of one namespace. There is one account for each namespace that the module has served,
/// shared by the objects that are charged to it.
///
/// An account does not keep its namespace alive, has no lock, and may be used and dropped in any
/// context.
pub(crate) struct Account {
    pub(crate) net: NetId,
    /// `None` for the initial namespace, which sees the counters of the whole machine.
    counters: Option<CounterSet>,
    cgroup: Cgroup,
    /// The earliest time, by [`now_ms`], of the next search for the cgroup.
    next_search: Atomic<u64>,
    /// How much of each [`Resource`] the namespace holds.
    held: [Atomic<u32>; RESOURCES],
    /// An event for this namespace has been dropped, and its listeners have not been told so yet.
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

    /// Whether this is the account of the initial namespace.
    pub(crate) fn is_host(&self) -> bool {
        self.counters.is_none()
    }

    /// Adds `amount` to the machine's counter and to the namespace's.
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

    /// Searches for the cgroup that pays for this account, unless the cgroup is known or the last
    /// search was recent. `net` must be this account's namespace.
    pub(crate) fn find_cgroup(&self, net: &Net) {
        let now = now_ms();
        if !self.is_host() && !self.cgroup.is_known() && now >= self.next_search.load(Relaxed) {
            self.next_search.store(now + SEARCH_INTERVAL_MS, Relaxed);
            self.cgroup.find_in(net);
        }
    }

    /// Charges the calling task's `GFP_KERNEL_ACCOUNT` allocations to the namespace's cgroup, until
    /// the result is dropped. If no cgroup is known, nobody is charged. Process context.
    pub(crate) fn charge_allocations(&self) -> ChargeScope<'_> {
        self.cgroup.charge_allocations()
    }

    /// Allocation flags for use with [`Self::charge_allocations`] under a lock that all namespaces
    /// need.
    ///
    /// Waiting for a full cgroup to make room would hold up every namespace. `GFP_ATOMIC` forces
    /// the charge through, and leaves the reclaim to the cgroup's own tasks.
    pub(crate) fn flags_under_shared_lock(&self) -> Flags {
        if self.cgroup.is_known() {
            // The last term is `__GFP_ACCOUNT`, which the `kernel` crate does not name.
            GFP_ATOMIC | __GFP_NOWARN | (GFP_KERNEL_ACCOUNT & !GFP_KERNEL)
        } else {
            GFP_KERNEL
        }
    }

    pub(crate) fn held(&self, resource: Resource) -> u32 {
        self.held[resource as usize].load(Relaxed)
    }

    /// The most of `resource` that the namespace may hold at this moment. `limit` is what the host
    /// may hold, and also what another namespace may hold if it is the pool's only user.
    pub(crate) fn allowance(&self, resource: Resource, limit: u32) -> u32 {
        if self.is_host() {
            return limit;
        }
        // A namespace that is alone gets half of the pool, so the pool is twice the limit.
        let pool = limit.saturating_mul(2);
        let used = POOLED[resource as usize].load(Relaxed);
        share::allowance(pool, used).max(resource.floor().min(limit))
    }

    /// Records that the namespace holds one more unit of `resource`, or one less. No limit is
    /// checked.
    pub(crate) fn hold(&self, resource: Resource, is_more: bool) {
        let change = if is_more { 1 } else { u32::MAX };
        self.held[resource as usize].add(change, Relaxed);
        if !self.is_host() {
            POOLED[resource as usize].add(change, Relaxed);
        }
    }

    /// Takes one unit of `resource`, if that is within the namespace's allowance.
    ///
    /// The check and the increment are separate steps, so all callers for one resource must hold
    /// the same lock.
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

/// One unit of a resource, which goes back to its account when dropped.
pub(crate) struct Claim {
    pub(crate) account: Arc<Account>,
    resource: Resource,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.account.hold(self.resource, false);
    }
}
