// SPDX-License-Identifier: GPL-2.0

//! The path service: the machine's one cache of paths, and the machinery that fills it.
//!
//! A [`Query`] is answered by a *walk* through the cache, under RCU and in any context: from a name
//! to an address, from an address to a GID, and from a GID to a path. If the walk misses an entry,
//! the query becomes a *waiter* in the engine. The engine is a single work item. It runs one
//! *fetch* for each missing entry, however many waiters need the entry, and has the waiters walk
//! again when the fetch completes.
//!
//! Invalidation never waits for the engine. An event records a stamp in the port or namespace that
//! it affects, and every walk compares what it finds with those stamps: see
//! [`crate::proto::path::invalidation`].
//!
//! A module imports nothing from a higher row of this table.
//!
//! | module | holds |
//! |---|---|
//! | [`hooks`] | the RDMA client, network notifiers and shrinker, by which the kernel calls in |
//! | [`ulp`] | callbacks, notices, multicast, and the responder for stock ULPs |
//! | [`service`] | [`Service`], which the rest of the module calls |
//! | [`engine`] | the order of work in one run of the work item |
//! | [`sources`] | where fetches get answers: the resolver, the SA, routes and neighbours |
//! | [`pending`] | waiters, fetches, and the refresh of entries that are in use |
//! | [`invalidation`] | what each event does to the cache |
//! | [`context`] | what those layers share, and their way to wake the engine |
//! | [`cache`], [`listeners`] | entries, ports, namespaces and the walk; who is told of port events |
//! | [`location`], [`query`], [`resolver`] | plain types |
//!
//! Locks nest in this order. Mutexes: the list of multicast memberships, a membership's, the
//! engine's, and then a store's or a namespace's `resolver`. The spinlocks are short, and are taken
//! with interrupts off. The engine never waits for the RTNL, because a ULP may hold the RTNL while
//! it waits for a path.

mod cache;
mod context;
mod engine;
mod hooks;
mod invalidation;
mod listeners;
mod location;
mod pending;
mod query;
mod resolver;
mod service;
mod sources;
mod ulp;

pub(crate) use self::{
    cache::{PortView, View},
    listeners::{NoticesLost, PortListener},
    location::{PeerLocation, RememberedPorts},
    pending::QueryHandle,
    query::{dest_named, AsyncQuery, CompactDest, Freshness, OwnedQuery, Path, Query},
    resolver::{Resolver, ResolverAnswer, ResolverQuery, Topic},
    service::{PortSelection, Service},
    ulp::{Callbacks, Groups, Membership, Notice, PathCallback, Responder, Subscriber},
};
pub(crate) use crate::proto::path::{dest::Dest, key::Hints};

use self::hooks::Hooks;
use crate::{
    events::EventLog,
    os::work::{Workqueue, WorkqueueOwner},
};
use kernel::{prelude::*, sync::Arc};

/// Stops the engine when dropped.
struct EngineOwner(Arc<Service>);

impl Drop for EngineOwner {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// The path service, from the module's loading to its unloading.
///
/// The fields are dropped in order: first whatever can give the engine work, then the engine, and
/// last the workqueues, whose owners wait for every reference to the service to go.
pub(crate) struct Running {
    _hooks: Hooks,
    pub(crate) callbacks: Arc<Callbacks>,
    pub(crate) groups: Arc<Groups>,
    engine: EngineOwner,
    _workqueues: [WorkqueueOwner; 2],
}

impl Running {
    pub(crate) fn start(events: &Arc<EventLog>) -> Result<Self> {
        let (engine_owner, engine_workqueue) = Workqueue::unbound(c"ferry_paths")?;
        let (callback_owner, callback_workqueue) = Workqueue::unbound(c"ferry_path_calls")?;
        let workqueues = [engine_owner, callback_owner];
        // Declared again, so that on failure the handles drop before the owners that wait for them.
        let (engine_workqueue, callback_workqueue) = (engine_workqueue, callback_workqueue);
        let engine = EngineOwner(Service::new(events, &engine_workqueue, callback_workqueue)?);
        let callbacks = Callbacks::new(&engine.0)?;
        let groups = Groups::new(&engine.0)?;
        Ok(Self {
            _hooks: Hooks::register(&engine.0, &groups)?,
            callbacks,
            groups,
            engine,
            _workqueues: workqueues,
        })
    }

    pub(crate) fn service(&self) -> &Arc<Service> {
        &self.engine.0
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.service().unsubscribe();
    }
}
