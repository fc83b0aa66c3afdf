// SPDX-License-Identifier: GPL-2.0

//! What the rest of the module calls: lookups and queries here, and rarer operations in the
//! submodules.

mod admin;
mod peers;
mod resolver;
mod sa_compat;

pub(crate) use self::admin::PortSelection;
use super::{
    cache::{Cache, CacheAligned, PortView, Subscription, View, Walk, WalkLog},
    context::{Context, Shared},
    engine::Engine,
    listeners::PortListener,
    pending::{Inbox, QueryHandle, Quota},
    query::{Answer, AsyncQuery, OwnedQuery, Path, Query},
};
use crate::{
    account::Account,
    events::{EventKind, EventLog},
    os::{
        net::{Net, NetId},
        task::NoIo,
        time::now_ms,
        wait,
        work::{new_work, Kick, Task, Work, Workqueue},
    },
    rdma::{DeviceId, Gid, PathRecord, Waker},
};
use core::mem::MaybeUninit;
use kernel::{
    alloc::Flags,
    new_mutex,
    prelude::*,
    sync::{rcu, Arc, Mutex},
};

/// The path service. There is one, which [`Running`](super::Running) owns.
///
/// Methods need process context unless they say otherwise.
#[pin_data]
pub(crate) struct Service {
    /// Every hit reads this pointer, and every miss writes the reference count that comes before
    /// it.
    shared: CacheAligned<Arc<Shared>>,
    inbox: Arc<Inbox>,
    #[pin]
    engine: Mutex<Engine>,
    /// Runs the engine, on the workqueue `ferry_paths`.
    #[pin]
    work: Work<Self>,
}

impl Task for Service {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        // Storage may need a path to write pages back, so the engine must not wait for I/O.
        let _no_io = NoIo::enter();
        let next = this.engine.lock().run(&this.context(), &this.inbox);
        this.kick_in(next.saturating_sub(now_ms()));
    }
}

impl Service {
    pub(super) fn new(
        events: &Arc<EventLog>,
        for_engine: &Workqueue,
        for_others: Workqueue,
    ) -> Result<Arc<Self>> {
        let (shared, inbox) = (Shared::new(events, for_others)?, Inbox::new()?);
        let init = pin_init!(Self {
            shared: CacheAligned(shared),
            inbox,
            engine <- new_mutex!(Engine::default()),
            work <- new_work!(for_engine),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.shared.0
    }

    pub(super) fn cache(&self) -> &Cache {
        &self.shared().cache
    }

    /// Any context.
    pub(super) fn context(self: &Arc<Self>) -> Context {
        Context {
            shared: self.shared.0.clone(),
            engine: self.clone(),
        }
    }

    /// Calls `f` under the engine's mutex, and then has the engine run to deal with the
    /// consequences.
    pub(super) fn with_engine<R>(
        self: &Arc<Self>,
        f: impl FnOnce(&mut Engine, &Context) -> R,
    ) -> R {
        let _no_io = NoIo::enter();
        let result = f(&mut self.engine.lock(), &self.context());
        self.kick();
        result
    }

    /// The ports as last published. After a port's event the view lags for a moment.
    pub(crate) fn view(&self) -> Arc<View> {
        self.cache().view()
    }

    /// A view that shows every port event so far, unless memory is short.
    pub(crate) fn settled_view(self: &Arc<Self>) -> Arc<View> {
        if !self.view().is_settled() {
            self.try_settle();
        }
        self.view()
    }

    /// Brings the view up to date. Returns false if the view still lags, as it does when memory is
    /// short. The caller then has to try again, because no event tells when the view has caught up.
    pub(crate) fn try_settle(self: &Arc<Self>) -> bool {
        self.with_engine(|engine, cx| {
            let _ = engine.update_ports(cx);
            engine.topology.is_settled()
        })
    }

    /// Has `waker` woken for each event of a port.
    pub(crate) fn listen_to_ports(&self, waker: Waker) -> Result<PortListener> {
        self.shared().listeners.listen_to_ports(waker)
    }

    /// Has every [`PortListener`] look at the ports again, although they have had no event. Any
    /// context.
    pub(crate) fn notify_port_listeners(&self) {
        self.shared().listeners.ports_changed();
    }

    /// The account of a namespace, which is made on first use and lasts as long as the namespace.
    pub(crate) fn account(self: &Arc<Self>, net: &Net) -> Result<Arc<Account>> {
        let known = self.view().netns(net.id()).cloned();
        let make = || self.with_engine(|engine, cx| engine.topology.ensure_netns(cx, net.id()));
        let netns = known.map_or_else(make, Ok)?;
        netns.account.find_cgroup(net);
        Ok(netns.account.clone())
    }

    /// The account of a namespace, if it has one already. Any context.
    pub(crate) fn known_account(&self, net: NetId) -> Option<Arc<Account>> {
        let guard = rcu::read_lock();
        Some(self.cache().view_rcu(&guard).netns(net)?.account.clone())
    }

    /// Answers from the cache. Fails with `EAGAIN` on a miss, and also on a hit if the query needs
    /// a confirmation. Any context.
    pub(crate) fn lookup(&self, query: &Query) -> Result<Path> {
        self.cache().lookup(query)
    }

    /// See [`Cache::lookup_first_step`].
    #[inline(always)]
    pub(crate) fn lookup_first_step(
        &self,
        query: &Query,
        record: &mut MaybeUninit<PathRecord>,
    ) -> Option<Path> {
        self.cache().lookup_first_step(query, record)
    }

    /// Whether the cache has a path that a stock ULP could get even if the SA turned out to be
    /// away.
    pub(super) fn has_cached_path(&self, query: &Query) -> bool {
        let (guard, log) = (rcu::read_lock(), WalkLog::default());
        let walk = Walk::new(self.cache(), &guard, Some(&log));
        walk.path(query).is_ok() || log.met_stale_path.get()
    }

    /// Hands a query to the engine, in any context that `gfp` suits.
    ///
    /// A `timeout_ms` of 0 stands for the default. Each answer wakes `waker`, if there is one.
    pub(crate) fn submit(
        self: &Arc<Self>,
        query: AsyncQuery,
        timeout_ms: u32,
        waker: Option<Waker>,
        gfp: Flags,
    ) -> Result<QueryHandle> {
        let quota = if query.is_watch() {
            Quota::Watches
        } else {
            Quota::Queries
        };
        let cx = self.context();
        QueryHandle::submit(cx, &self.inbox, query, quota, timeout_ms, waker, gfp)
    }

    /// As [`Self::submit`], but if the cache can answer, the handle has the answer at once, and
    /// `waker` is not woken.
    pub(super) fn lookup_or_submit(
        self: &Arc<Self>,
        query: AsyncQuery,
        timeout_ms: u32,
        waker: Option<Waker>,
        gfp: Flags,
    ) -> Result<QueryHandle> {
        if let AsyncQuery::Path(owned) = &query {
            match self.lookup(&owned.query) {
                Err(error) if error == EAGAIN => {}
                answer => return QueryHandle::answered(answer.map(Answer::Path), gfp),
            }
        }
        self.submit(query, timeout_ms, waker, gfp)
    }

    /// Sleeps until there is a path, or an error.
    pub(crate) fn resolve(self: &Arc<Self>, owned: OwnedQuery, timeout_ms: u32) -> Result<Path> {
        match self.lookup(&owned.query) {
            Err(error) if error == EAGAIN => self
                .submit(AsyncQuery::Path(owned), timeout_ms, None, GFP_KERNEL)?
                .wait()?
                .into_path(),
            answer => answer,
        }
    }

    /// Watches the path of one of the message service's connections. `waker` is woken for the first
    /// answer and for each change. The watch does not count against `path_max_waiting`.
    pub(crate) fn watch_for_connection(
        self: &Arc<Self>,
        owned: OwnedQuery,
        waker: Waker,
    ) -> Result<QueryHandle> {
        let query = AsyncQuery::Watch(owned);
        let (cx, quota) = (self.context(), Quota::Unlimited);
        QueryHandle::submit(cx, &self.inbox, query, quota, 0, Some(waker), GFP_KERNEL)
    }

    /// Invalidates the paths from a port to `dgid`, one of which a ULP has seen fail. Any context.
    pub(crate) fn report_failure(self: &Arc<Self>, device: DeviceId, port: u32, dgid: &Gid) {
        let (cx, guard) = (self.context(), rcu::read_lock());
        if let Some(port) = cx.cache.view_rcu(&guard).port_at(device, port) {
            port.invalidations
                .gid_changed(&port.key_form_of(*dgid), cx.cache.stamp());
            cx.report_gid(port.serial, *dgid);
            cx.publish(port.event_about(EventKind::PathFailed, *dgid));
        }
    }

    /// The first step of unloading: fails every query with `ENODEV`, and accepts no more.
    pub(crate) fn close(self: &Arc<Self>) {
        self.inbox.close();
        self.with_engine(|engine, _| engine.pending.fail_all_waiters(&self.inbox));
    }

    /// The second step: ends the ports' subscriptions, and waits a while for the SAs to reply.
    pub(super) fn unsubscribe(self: &Arc<Self>) {
        use Subscription::{Active, Pending};
        /// If an SA is slower than this, its later Reports to the port merely go unanswered.
        const WAIT_MS: u32 = 2000;
        self.with_engine(|engine, _| engine.sources.sa.unsubscribe());
        let view = self.view();
        let is_subscribed = |port: &PortView| matches!(port.subscription(), Pending | Active);
        wait::at_most(self.shared(), WAIT_MS, || !view.ports().any(is_subscribed));
    }

    /// The last step, once nothing can give the engine work: stops the engine, and drops all that
    /// it holds, much of which refers back to the service.
    pub(super) fn stop(&self) {
        self.work.stop();
        *self.engine.lock() = Engine::default();
        self.inbox.clear();
    }
}
