// SPDX-License-Identifier: GPL-2.0

//! The path service.
//!
//! A question is answered by a [`walk`] through the cache, which takes no lock: from a name to an
//! address, to a GID, to a path. Where the walk lacks an entry, the question goes to the
//! [`engine`], a single work item that has one flight for each missing key and walks again when it
//! lands. Events never wait for the engine. They leave marks in the ledgers of a [`port`] or a
//! [`realm`], against which every walk checks what it finds.
//!
//! Mutexes nest in this order: the engine's, then a store's or a realm's resolver's. The engine
//! never waits for the RTNL, which a ULP that waits for a path may hold.

mod admin;
mod call;
mod engine;
mod entry;
mod events;
mod hit;
mod interests;
mod multicast;
mod news;
mod place;
mod port;
mod port_view;
mod probe;
mod query;
mod realm;
mod resolver;
mod route_changes;
mod sa_query;
mod standing;
mod store;
mod ticket;
mod view;
mod walk;

pub(crate) use self::{
    admin::Selection,
    call::{Notice, Receiver, Subscriber},
    events::{Audience, Event, EventKind, Lost, Origin, Outbox, PeerNote, PortChanges},
    multicast::Membership,
    place::{OtherPorts, Place},
    port::Subscription,
    port_view::PortView,
    query::{dest_named, Freshness, Path, Query, Question, Source, Subject},
    resolver::{Inquiry, Resolver, Topic, Verdict},
    ticket::{Answer, Asked, Errand},
    view::View,
};
pub(crate) use crate::proto::path::{dest::Dest, key::Hints};

use self::{
    call::Calls,
    engine::Engine,
    entry::Entry,
    events::Log,
    realm::Realm,
    store::{Entries, Store},
    ticket::Inbox,
    walk::{Stop, Walk},
};
use crate::{
    account::Account,
    os::{
        net::{Net, NetId},
        net_events::{NetWatch, Routes},
        rcu_cell::RcuCell,
        rcu_map::Map,
        shrinker::Shrinker,
        task::NoIo,
        time::now_ms,
        wait,
        word::Word,
        work::{new_work, Kick, Task, Work, Workqueue, WorkqueueOwner},
    },
    proto::path::{
        key::Key,
        ledger::{self, Clock, Stamp},
    },
    rdma::{client, DeviceId, Gid},
    stats,
};
use kernel::{
    new_mutex, new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed, Release},
        rcu, Arc, Mutex, SpinLockIrq,
    },
};

type Mark = ledger::Mark<Word>;

fn new_marks(count: usize) -> Result<KVVec<Mark>> {
    let mut marks = KVVec::with_capacity(count, GFP_KERNEL)?;
    (0..count).try_for_each(|_| marks.push(Mark::default(), GFP_KERNEL))?;
    Ok(marks)
}

/// A number that is never 0 and never given twice.
fn serial() -> u64 {
    static LAST: Atomic<u64> = Atomic::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

/// Keeps what is written often off the cache lines that a hit reads.
#[repr(align(128))]
struct Apart<T>(T);

/// All that a hit reads.
struct Readable {
    view: RcuCell<View>,
    cache: Arc<Map<Key, Entry>>,
    /// The initial namespace's, whose resolver speaks for InfiniBand.
    root: Arc<Realm>,
    /// A port has come, gone, or changed its state, GIDs or P_Keys.
    ports_changed: Mark,
    /// The same, but not for the everyday changes of RoCE and iWARP ports.
    subnets_changed: Mark,
}

#[pin_data]
pub(crate) struct Service {
    readable: Apart<Readable>,
    clock: Clock<Word>,
    /// A path has been lost from the cache for want of room.
    evicted: Mark,
    /// Answers may have changed, so those who follow them have to walk again.
    news: Atomic<bool>,
    /// Some realm has news of its own.
    realm_news: Atomic<bool>,
    /// Some store has entries that have become void, and should be swept out soon.
    litter: Atomic<bool>,
    #[pin]
    inbox: SpinLockIrq<Inbox>,
    #[pin]
    engine: Mutex<Engine>,
    /// The paths on InfiniBand. Each realm has its own for names and addresses.
    #[pin]
    store: Store,
    #[pin]
    log: SpinLockIrq<Log>,
    #[pin]
    calls: SpinLockIrq<Calls>,
    #[pin]
    memberships: Mutex<KVec<Arc<Membership>>>,
    routes: Arc<Routes>,
    /// For all work but the engine's, which so never waits for a ULP.
    queue: Workqueue,
    #[pin]
    work: Work<Self>,
}

impl Service {
    fn new(engine_queue: &Workqueue, queue: Workqueue) -> Result<Arc<Self>> {
        let cache = Map::new()?;
        let root = Realm::new(NetId::initial(), &cache)?;
        let store = Store::of_paths(&cache, &root.account);
        let readable = Readable {
            view: RcuCell::new(View::new(&root)?),
            cache,
            root,
            ports_changed: Mark::default(),
            subnets_changed: Mark::default(),
        };
        let (log, routes) = (Log::new()?, Routes::new()?);
        let init = pin_init!(Self {
            readable: Apart(readable),
            clock: Clock::default(),
            evicted: Mark::default(),
            news: Atomic::new(false),
            realm_news: Atomic::new(false), litter: Atomic::new(false),
            inbox <- new_spinlock_irq!(Inbox::default()),
            engine <- new_mutex!(Engine::new()),
            store <- store,
            log <- new_spinlock_irq!(log),
            calls <- new_spinlock_irq!(Calls::new()),
            memberships <- new_mutex!(KVec::new()),
            routes,
            queue,
            work <- new_work!(engine_queue),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    fn stamp(&self) -> Stamp {
        self.clock.next(now_ms())
    }

    /// For process context.
    pub(crate) fn view(&self) -> Arc<View> {
        self.readable.0.view.get()
    }

    /// A view that shows every event so far, unless memory is short.
    pub(crate) fn settled_view(self: &Arc<Self>) -> Arc<View> {
        if !self.view().is_settled() {
            self.with_engine(|engine| engine.follow_ports(self));
        }
        self.view()
    }

    /// Brings the view up to date. Returns false if it still lags, as it does when memory is short.
    /// No event tells of its catching up.
    pub(crate) fn try_settle(self: &Arc<Self>) -> bool {
        self.with_engine(|engine| {
            engine.follow_ports(self);
            !engine.is_behind()
        })
    }

    /// Follows a mark. Any context.
    fn spread_news(self: &Arc<Self>) {
        if !self.news.xchg(true, Full) {
            self.kick();
        }
    }

    /// Follows a mark that may have voided many entries of a store. Any context.
    fn litter(&self, store: &Store) {
        store.has_litter.store(true, Relaxed);
        self.litter.store(true, Release);
    }

    /// Follows a mark that may have voided many entries of any kind. Any context.
    fn invalidated(self: &Arc<Self>) {
        self.litter(&self.store);
        self.addresses_invalidated();
    }

    /// The same, if no path on InfiniBand can be among them.
    fn addresses_invalidated(self: &Arc<Self>) {
        let guard = rcu::read_lock();
        for realm in self.readable.0.view.read(&guard).realms() {
            self.litter(&realm.store);
        }
        self.spread_news();
    }

    /// The account of a namespace, which lasts as long as that does. For process context.
    pub(crate) fn account(self: &Arc<Self>, net: &Net) -> Result<Arc<Account>> {
        let known = self.view().realm(net.id()).cloned();
        let realm = known.map_or_else(
            || self.with_engine(|engine| engine.ensure_realm(self, net.id().0)),
            Ok,
        )?;
        realm.account.find_cgroup(net);
        Ok(realm.account.clone())
    }

    /// The account of a namespace that has been served before. Any context.
    pub(crate) fn known_account(&self, net: NetId) -> Option<Arc<Account>> {
        let guard = rcu::read_lock();
        Some(
            self.readable
                .0
                .view
                .read(&guard)
                .realm(net)?
                .account
                .clone(),
        )
    }

    /// The same, or else the host's. Only a ULP can ask in a namespace that has no account yet.
    fn account_in<'a>(&'a self, view: &'a View, net: NetId) -> &'a Arc<Account> {
        &view.realm(net).unwrap_or(&self.readable.0.root).account
    }

    fn with_engine<R>(self: &Arc<Self>, f: impl FnOnce(&mut Engine) -> R) -> R {
        let _no_io = NoIo::enter();
        let result = f(&mut self.engine.lock());
        self.kick();
        result
    }

    fn with_store<R>(&self, f: impl FnOnce(&mut Entries) -> R) -> R {
        self.store.with(f)
    }

    /// Puts an answer into the store that its key belongs to.
    fn install(&self, key: &Key, entry: Entry) -> Result<store::Installed> {
        let install = |entries: &mut Entries| entries.install(self, key, entry);
        match key.scope() {
            Some(scope) => self
                .view()
                .realm(NetId(scope.net))
                .ok_or(ENODEV)?
                .store
                .with(install),
            None => self.with_store(install),
        }
    }

    /// Answers from the cache, or fails with `EAGAIN`, as it does for every path of a stock ULP's.
    /// Any context.
    pub(crate) fn lookup(self: &Arc<Self>, query: &Query) -> Result<Path> {
        let guard = rcu::read_lock();
        let walk = Walk::new(self, &guard);
        let account = self.account_in(walk.view, query.net);
        match walk.path(query) {
            Ok(path) => {
                account.inc(stats::PATH_HITS);
                if path.stale {
                    account.inc(stats::PATH_STALE);
                }
                match query.freshness {
                    Freshness::Stock | Freshness::Connection => Err(EAGAIN),
                    Freshness::Any | Freshness::Fabric | Freshness::Background => Ok(path),
                }
            }
            Err(Stop::Failed(error)) if walk.view.is_settled() => Err(error),
            Err(_) => {
                account.inc(stats::PATH_MISSES);
                Err(EAGAIN)
            }
        }
    }

    /// Whether the cache has a path that might answer a stock ULP with no word from the SA.
    pub(crate) fn has_candidate(&self, query: &Query) -> bool {
        let guard = rcu::read_lock();
        let walk = Walk::new(self, &guard);
        walk.path(query).is_ok() || walk.has_reserve.get()
    }

    /// A ULP has seen the path from this port to `dgid` fail. Any context.
    pub(crate) fn failed(self: &Arc<Self>, device: DeviceId, port: u32, dgid: &Gid) {
        let guard = rcu::read_lock();
        if let Some(port) = self.readable.0.view.read(&guard).port_at(device, port) {
            port.ledger
                .change_at(&port.own_form_of(*dgid), self.stamp());
            self.spread_news_at(port.serial, *dgid);
            self.publish(Event::at_gid(EventKind::PathFailed, port, *dgid));
        }
    }
}

impl Task for Service {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let next = this.engine.lock().run(this);
        this.kick_in(next.saturating_sub(now_ms()));
    }
}

/// Stops the engine, once nothing can give it work.
struct Owner(Arc<Service>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.work.stop();
        self.0.engine.lock().clear();
        *self.0.inbox.lock() = Inbox::default();
    }
}

/// The service and its hooks in the kernel. Dropping it waits for every reference to the service.
pub(crate) struct Running {
    _devices: client::Registration,
    _nets: NetWatch,
    _shrinker: Shrinker<Service>,
    owner: Owner,
    _queues: [WorkqueueOwner; 2],
}

impl Running {
    pub(crate) fn start() -> Result<Self> {
        let (engine_owner, engine_queue) = Workqueue::unbound(c"ferry_paths")?;
        let (call_owner, call_queue) = Workqueue::unbound(c"ferry_path_calls")?;
        let queues = [engine_owner, call_owner];
        // On failure the handles must go before their owners, which wait for them.
        let (engine_queue, call_queue) = (engine_queue, call_queue);
        let owner = Owner(Service::new(&engine_queue, call_queue)?);
        let service = &owner.0;
        let shrinker = Shrinker::new(c"ferry-paths", service.clone())?;
        let nets = NetWatch::new(realm::listener(service)?, service.routes.clone())?;
        Ok(Self {
            _devices: client::Registration::new(c"rdma_ferry", service.clone())?,
            _nets: nets,
            _shrinker: shrinker,
            owner,
            _queues: queues,
        })
    }

    pub(crate) fn service(&self) -> &Arc<Service> {
        &self.owner.0
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        /// An SA that is slower than this finds out when its Reports go unanswered.
        const UNSUBSCRIBE_MS: u32 = 2000;
        let service = self.service();
        service.with_engine(|engine| engine.unsubscribe());
        let view = service.view();
        let subscribed = |port: &PortView| port.subscription().may_be_known_to_sa();
        wait::at_most(&**service, UNSUBSCRIBE_MS, || !view.ports().any(subscribed));
    }
}
