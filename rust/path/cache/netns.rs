// SPDX-License-Identifier: GPL-2.0

//! What the path service keeps for one network namespace.

use super::{
    changes::ChangeSet,
    dependencies::Dependencies,
    entry::Entry,
    stamps::{self, NetnsInvalidations},
    store::Store,
};
use crate::{
    account::Account,
    os::{net::NetId, rcu_map::Map, task::cond_resched, time::now_ms},
    path::resolver::{Resolver, ResolverQuery, Topic},
    proto::path::{invalidation::NETNS_SLOTS, key::Key},
    rdma::Gid,
};
use kernel::{
    new_mutex, new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex, SpinLockIrq,
    },
};

struct AttachedResolver {
    /// The netlink port ID of the resolver's socket.
    id: u32,
    resolver: KBox<dyn Resolver>,
}

/// There is one for each namespace that has asked about a name or an address, or used netlink.
///
/// The [`View`](super::View) owns it until the namespace exits. It does not keep the namespace
/// alive.
#[pin_data]
pub(crate) struct Netns {
    pub(crate) net: NetId,
    pub(crate) account: Arc<Account>,
    /// The namespace's names and addresses.
    #[pin]
    pub(crate) store: Store,
    pub(crate) invalidations: NetnsInvalidations,
    /// The namespace has exited. Readers skip it until a view without it has been published.
    pub(crate) removed: Atomic<bool>,
    /// Changes of its routes are being tracked, so its routes may be looked up and cached.
    pub(crate) routes_tracked: Atomic<bool>,
    /// They are being tracked, or a work item is about to start that.
    pub(crate) route_tracking_started: Atomic<bool>,
    /// The set of [`Topic`]s that its resolver answers, for walks to read; 0 without a resolver.
    resolver_topics: Atomic<u32>,
    #[pin]
    resolver: Mutex<Option<AttachedResolver>>,
    /// The lock also orders the updates of neighbours in `invalidations`.
    #[pin]
    pub(crate) dependencies: SpinLockIrq<Dependencies>,
    #[pin]
    pub(crate) changes: SpinLockIrq<ChangeSet>,
}

impl Netns {
    pub(super) fn new(net: NetId, map: &Arc<Map<Key, Entry>>) -> Result<Arc<Self>> {
        let slots = stamps::new_table(NETNS_SLOTS)?;
        let account = Account::new(net)?;
        let store = Store::new(map, &account, false);
        let init = pin_init!(Self {
            net,
            account,
            store <- store,
            invalidations: NetnsInvalidations::new(slots),
            removed: Atomic::new(false),
            routes_tracked: Atomic::new(false),
            route_tracking_started: Atomic::new(false),
            resolver_topics: Atomic::new(0),
            resolver <- new_mutex!(None),
            dependencies <- new_spinlock_irq!(Dependencies::default()),
            changes <- new_spinlock_irq!(ChangeSet::default()),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Forgets the addresses that no entry depends on any more. Returns whether any is left.
    pub(crate) fn prune_dependencies(&self) -> bool {
        let prune = |start: &Gid| self.dependencies.lock().prune(*start, now_ms());
        core::iter::successors(Some(Gid::ZERO), prune).for_each(|_| cond_resched());
        !self.dependencies.lock().is_empty()
    }

    /// Fails with `EBUSY` if a resolver with another ID is attached.
    pub(crate) fn attach_resolver(
        &self,
        id: u32,
        topics: u32,
        resolver: KBox<dyn Resolver>,
    ) -> Result {
        let mut attached = self.resolver.lock();
        if (*attached).as_ref().is_some_and(|other| other.id != id) {
            return Err(EBUSY);
        }
        *attached = Some(AttachedResolver { id, resolver });
        self.resolver_topics.store(topics, Relaxed);
        Ok(())
    }

    /// Returns whether `id` was the attached resolver.
    pub(crate) fn detach_resolver(&self, id: u32) -> bool {
        let mut attached = self.resolver.lock();
        let was_attached = attached.take_if(|attached| attached.id == id).is_some();
        if was_attached {
            self.resolver_topics.store(0, Relaxed);
        }
        was_attached
    }

    /// The ID and the topics of the attached resolver.
    pub(crate) fn resolver(&self) -> Option<(u32, u32)> {
        let id = (*self.resolver.lock()).as_ref()?.id;
        Some((id, self.resolver_topics.load(Relaxed)))
    }

    /// Any context.
    pub(crate) fn resolver_answers(&self, topic: Topic) -> bool {
        self.resolver_topics.load(Relaxed) & (1 << topic as u32) != 0
    }

    pub(crate) fn ask_resolver(&self, query: &ResolverQuery<'_>) -> Result {
        let attached = self.resolver.lock();
        (*attached).as_ref().ok_or(ESRCH)?.resolver.ask(query)
    }
}
