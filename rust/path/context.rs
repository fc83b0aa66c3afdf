// SPDX-License-Identifier: GPL-2.0

//! What the layers of the path service share, and how they tell the engine of changes.

use super::{
    cache::{Cache, ChangeSet, Changed, Netns, Store},
    listeners::Listeners,
};
use crate::{
    events::{Audience, Event, EventLog},
    os::{net_events::Routes, work::Workqueue},
    rdma::{Gid, Waker},
};
use core::ops::Deref;
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed, Release},
        rcu, Arc, SpinLockIrq,
    },
};

/// The state of the path service that is not under the engine's mutex. There is one.
#[pin_data]
pub(super) struct Shared {
    pub(super) cache: Cache,
    pub(super) listeners: Arc<Listeners>,
    events: Arc<EventLog>,
    /// Any answer may have changed. Any context sets this and the next two flags, and the engine
    /// clears them.
    everything_changed: Atomic<bool>,
    /// Some namespace's [`ChangeSet`] is not empty.
    netns_changed: Atomic<bool>,
    /// Some store's `needs_sweep` is set.
    sweep_wanted: Atomic<bool>,
    /// The changes that concern the waiters of all namespaces.
    #[pin]
    changes: SpinLockIrq<ChangeSet>,
    /// The sockets on which each namespace's route changes arrive.
    pub(super) routes: Arc<Routes>,
    /// For all work but the engine's, so that the engine never waits behind a ULP or for the RTNL.
    pub(super) workqueue: Workqueue,
}

impl Shared {
    pub(super) fn new(events: &Arc<EventLog>, workqueue: Workqueue) -> Result<Arc<Self>> {
        let (cache, listeners, routes) = (Cache::new()?, Listeners::new()?, Routes::new()?);
        let init = pin_init!(Self {
            cache,
            listeners,
            events: events.clone(),
            everything_changed: Atomic::new(false),
            netns_changed: Atomic::new(false),
            sweep_wanted: Atomic::new(false),
            changes <- new_spinlock_irq!(ChangeSet::default()),
            routes,
            workqueue,
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Logs an event for the admin, against the quota of the namespace that it is for. Any context.
    pub(super) fn publish(&self, event: Event) {
        let guard = rcu::read_lock();
        let account = match event.audience {
            Audience::All => &self.cache.initial_netns.account,
            Audience::Net(net) => self.cache.account(self.cache.view_rcu(&guard), net),
        };
        self.events.publish(event, account);
    }

    /// Has a store swept soon, because an event may have invalidated many of its entries. The
    /// caller has to wake the engine, as reporting a change does. Any context.
    pub(super) fn request_sweep(&self, store: &Store) {
        store.needs_sweep.store(true, Relaxed);
        // Pairs with `take_sweep_wanted`, after which the engine reads the store's flag.
        self.sweep_wanted.store(true, Release);
    }

    pub(super) fn take_sweep_wanted(&self) -> bool {
        self.sweep_wanted.xchg(false, Full)
    }

    pub(super) fn take_everything_changed(&self) -> bool {
        self.everything_changed.xchg(false, Full)
    }

    pub(super) fn take_netns_changed(&self) -> bool {
        self.netns_changed.xchg(false, Full)
    }

    pub(super) fn take_changes(&self) -> ChangeSet {
        core::mem::take(&mut self.changes.lock())
    }
}

/// The [`Shared`] state, and the means to wake the engine.
///
/// The layers below the service are given this in place of the service. It keeps the service alive.
///
/// The `report_*` methods have the waiters that a change concerns walk again. They suit any
/// context. The caller records the change in the cache first, so that those walks see the change.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) shared: Arc<Shared>,
    pub(super) engine: Waker,
}

impl Deref for Context {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}

impl Context {
    pub(super) fn wake_engine(&self) {
        self.engine.as_arc_borrow().wake();
    }

    /// Any answer may have changed.
    pub(super) fn report_everything(&self) {
        if !self.everything_changed.xchg(true, Full) {
            self.wake_engine();
        }
    }

    /// One thing has changed, for the waiters of all namespaces.
    pub(super) fn report(&self, change: Changed) {
        self.changes.lock().add(Some(change));
        self.wake_engine();
    }

    /// One thing, or with `None` everything, has changed for the waiters of one namespace only.
    pub(super) fn report_in(&self, netns: &Netns, change: Option<Changed>) {
        netns.changes.lock().add(change);
        if !self.netns_changed.xchg(true, Full) {
            self.wake_engine();
        }
    }

    /// The paths with `gid` at one end have changed, on the port with this serial number.
    pub(super) fn report_gid(&self, port: u32, gid: Gid) {
        let change = Changed::dest(gid);
        let guard = rcu::read_lock();
        let port = self.cache.view_rcu(&guard).port(port);
        let mut own_gids = port.iter().flat_map(|port| &port.state.gids);
        // Waiters are indexed by their destination only, so a change of a source concerns them all.
        if own_gids.any(|own| Changed::dest(*own) == change) {
            self.report_everything();
        } else {
            self.report(change);
        }
    }

    /// Many entries of any kind may have been invalidated.
    pub(super) fn report_all_invalidated(&self) {
        self.request_sweep(&self.cache.paths);
        self.report_addresses_invalidated();
    }

    /// Many names and addresses, in any namespace, may have been invalidated.
    pub(super) fn report_addresses_invalidated(&self) {
        let guard = rcu::read_lock();
        for netns in self.cache.view_rcu(&guard).namespaces() {
            self.request_sweep(&netns.store);
        }
        self.report_everything();
    }
}
