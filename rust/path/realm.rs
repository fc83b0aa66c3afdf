// SPDX-License-Identifier: GPL-2.0

//! A network namespace in which questions have been asked, and what its events do to the cache.

use super::{new_marks, news::NewsSubject, resolver::Attached, Mark, Service};
use crate::{
    os::{
        net::{Net, NetId},
        net_events::{Neighbour, NetListener},
        route::{self, RouteListener},
        word::Word,
        work::{new_work, Kick, Task, Work},
    },
    proto::path::ledger::{Hop, NetLedger, NET_MARKS},
    rdma::Gid,
};
use kernel::{
    new_mutex, new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        rcu, Arc, Mutex, SpinLockIrq,
    },
};

/// It does not keep its namespace alive.
#[pin_data]
pub(super) struct Realm {
    pub(super) net: NetId,
    pub(super) ledger: NetLedger<Word, KVVec<Mark>>,
    pub(super) removed: Atomic<bool>,
    /// Its routes are being followed.
    routed: Atomic<bool>,
    /// They are, or are about to be.
    routes_wanted: Atomic<bool>,
    /// What its resolver is asked about; 0 without one.
    pub(super) topics: Atomic<u32>,
    #[pin]
    pub(super) resolver: Mutex<Option<Attached>>,
    /// Held while a neighbour is read and recorded.
    #[pin]
    turn: SpinLockIrq<()>,
}

impl Realm {
    pub(super) fn new(net: NetId) -> Result<Arc<Self>> {
        let marks = new_marks(NET_MARKS)?;
        let init = pin_init!(Self {
            net,
            ledger: NetLedger::new(marks),
            removed: Atomic::new(false),
            routed: Atomic::new(false),
            routes_wanted: Atomic::new(false),
            topics: Atomic::new(0),
            resolver <- new_mutex!(None),
            turn <- new_spinlock_irq!(()),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Whether its routes may be looked at yet. If not, they soon may. Only the engine calls it.
    pub(super) fn follow_routes(self: &Arc<Self>, service: &Arc<Service>) -> Result<bool> {
        if !self.routes_wanted.load(Relaxed) {
            let init = pin_init!(RouteChanges {
                service: service.clone(),
                realm: self.clone(),
                has_started: Atomic::new(false),
                work <- new_work!(&service.queue),
            });
            let changes = Arc::pin_init(init, GFP_KERNEL)?;
            self.routes_wanted.store(true, Relaxed);
            changes.kick();
        }
        Ok(self.routed.load(Acquire))
    }
}

/// The kernel announces a route change before it makes it. So this marks it at once, and again
/// when it is visible, which voids what was looked up in between.
#[pin_data]
struct RouteChanges {
    service: Arc<Service>,
    realm: Arc<Realm>,
    has_started: Atomic<bool>,
    #[pin]
    work: Work<Self>,
}

impl RouteListener for RouteChanges {
    fn route_changes(this: &Arc<Self>, prefix: &Gid, bits: u8) {
        this.realm
            .ledger
            .change_route(prefix, bits, this.service.stamp());
        this.kick();
    }
}

impl Task for RouteChanges {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let realm = &this.realm;
        // Starting takes the RTNL, for which the engine must not wait.
        if !this.has_started.xchg(true, Relaxed) {
            let net = Net::find(realm.net).ok_or(ENODEV);
            let is_watched = net
                .and_then(|net| this.service.routes.watch(&net, this))
                .is_ok();
            realm.routed.store(is_watched, Release);
            realm.routes_wanted.store(is_watched, Relaxed);
            return;
        }
        let announced = this.service.stamp();
        route::synchronize();
        this.realm.ledger.settle(announced, this.service.stamp());
        this.service.spread_news();
    }
}

/// The part of a neighbour's link address that a path depends on: all of a MAC address, and the
/// GID that ends an IPoIB one.
fn significant(link: &[u8]) -> &[u8] {
    &link[link.len().saturating_sub(size_of::<Gid>())..]
}

struct NetChanges(Arc<Service>);

pub(super) fn listener(service: &Arc<Service>) -> Result<Arc<dyn NetListener>> {
    Ok(Arc::new(NetChanges(service.clone()), GFP_KERNEL)?)
}

impl NetChanges {
    fn with_realm(&self, net: NetId, change: impl FnOnce(&Realm)) {
        let guard = rcu::read_lock();
        if let Some(realm) = self.0.readable.0.view.read(&guard).realm(net) {
            change(realm);
        }
    }
}

impl NetListener for NetChanges {
    fn interface_changed(&self, net: NetId, ifindex: u32) {
        self.with_realm(net, |realm| {
            realm.ledger.change_interface(ifindex, self.0.stamp());
            if realm.routed.load(Relaxed) {
                self.0.spread_news();
            }
        });
    }

    fn neighbour_updated(&self, neighbour: &Neighbour<'_>) {
        self.with_realm(neighbour.net, |realm| {
            let turn = realm.turn.lock();
            let hop =
                |link: &_| Hop::neighbour(neighbour.ifindex, &neighbour.address, significant(link));
            let hop = neighbour.with_link_address(hop);
            let is_news = realm.ledger.see_neighbour(&hop, self.0.stamp());
            drop(turn);
            if is_news && realm.routed.load(Relaxed) {
                self.0.spread_news_of(NewsSubject::neighbour(&hop));
            }
        });
    }

    fn net_exits(&self, net: NetId) {
        if let Some(realm) = self.0.view().realm(net) {
            self.0
                .with_engine(|engine| engine.remove_realm(&self.0, realm));
        }
    }
}
