// SPDX-License-Identifier: GPL-2.0

//! What changes of a namespace's routes do to the cache.

use super::{realm::Realm, Service};
use crate::{
    os::{
        net::Net,
        route,
        route_watch::RouteListener,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    proto::path::routes::{Change, Prefix},
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed, Release},
        Arc, ArcBorrow,
    },
};

impl Realm {
    /// Whether its routes may be looked at yet. If not, they soon may. Only the engine calls it.
    pub(super) fn follow_routes(self: &Arc<Self>, service: &Arc<Service>) -> Result<bool> {
        if !self.routes_wanted.load(Relaxed) {
            let changes = RouteChanges::new(service, self, false)?;
            self.routes_wanted.store(true, Relaxed);
            changes.kick();
        }
        Ok(self.routed.load(Acquire))
    }

    /// Marks a change that was of no interest when it was announced.
    pub(super) fn catch_up(self: &Arc<Self>, service: &Arc<Service>, prefix: Prefix) -> Result {
        RouteChanges::new(service, self, true).map(|it| it.as_arc_borrow().mark([prefix]))
    }
}

/// The kernel may announce a route change before it makes it. So this marks it at once, and again
/// when it is visible, which voids what was looked up in between.
#[pin_data]
struct RouteChanges {
    service: Arc<Service>,
    realm: Arc<Realm>,
    has_started: Atomic<bool>,
    has_lost: Atomic<bool>,
    #[pin]
    work: Work<Self>,
}

impl RouteChanges {
    fn new(service: &Arc<Service>, realm: &Arc<Realm>, has_started: bool) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            service: service.clone(),
            realm: realm.clone(),
            has_started: Atomic::new(has_started),
            has_lost: Atomic::new(false),
            work <- new_work!(&service.queue),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    fn mark(self: ArcBorrow<'_, Self>, prefixes: impl IntoIterator<Item = Prefix>) {
        for Prefix { start, bits } in prefixes {
            self.realm
                .ledger
                .change_route(&start, bits, self.service.stamp());
            self.kick();
        }
    }
}

impl RouteListener for RouteChanges {
    fn routes_change(self: ArcBorrow<'_, Self>, change: Change) {
        let concerned = self.realm.interests.lock().concerned_by(change, now_ms());
        self.mark(concerned.into_iter().flatten());
    }

    fn messages_lost(self: ArcBorrow<'_, Self>) {
        self.has_lost.store(true, Release);
        self.mark(Prefix::ALL);
    }
}

impl Task for RouteChanges {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let (service, realm) = (&this.service, &this.realm);
        if !this.has_started.xchg(true, Relaxed) {
            let net = Net::find(realm.net).ok_or(ENODEV);
            let is_watched = net
                .and_then(|net| service.routes.watch(&net, this.clone()))
                .is_ok();
            // A change may have been announced just before. The engine must not wait for the RTNL.
            route::synchronize();
            realm.routed.store(is_watched, Release);
            realm.routes_wanted.store(is_watched, Relaxed);
            return;
        }
        if this.has_lost.xchg(false, Full) {
            service.routes.resume(realm.net);
            this.as_arc_borrow().mark(Prefix::ALL);
        }
        let announced = service.stamp();
        route::synchronize();
        realm.ledger.settle(announced, service.stamp());
        service.spread_news_in(realm, None);
    }
}
