// SPDX-License-Identifier: GPL-2.0

//! A network namespace in which questions have been asked, and what its events do to the cache.

use super::{
    entry::Entry,
    interests::{Interests, Room},
    new_marks,
    news::{News, NewsSubject},
    resolver::Attached,
    store::Store,
    Mark, Service,
};
use crate::{
    account::Account,
    os::{
        net::NetId,
        net_events::{Neighbour, NetListener},
        rcu_map::Map,
        task::cond_resched,
        time::now_ms,
        word::Word,
    },
    proto::path::{
        key::Key,
        ledger::{Hop, NetLedger, NET_MARKS},
    },
    rdma::Gid,
    settings,
};
use kernel::{
    new_mutex, new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        rcu, Arc, Mutex, SpinLockIrq,
    },
};

/// Addresses of interest in the initial namespace, and in any other.
const INTERESTS_MAX: [usize; 2] = [1 << 17, 1 << 13];
/// Longer than any probe takes.
const PROBE_MS: u64 = 60_000;

/// It does not keep its namespace alive.
#[pin_data]
pub(super) struct Realm {
    pub(super) net: NetId,
    pub(super) account: Arc<Account>,
    /// Its names and addresses.
    #[pin]
    pub(super) store: Store,
    pub(super) ledger: NetLedger<Word, KVVec<Mark>>,
    pub(super) removed: Atomic<bool>,
    /// Its routes are being followed.
    pub(super) routed: Atomic<bool>,
    /// They are, or are about to be.
    pub(super) routes_wanted: Atomic<bool>,
    /// What its resolver is asked about; 0 without one.
    pub(super) topics: Atomic<u32>,
    #[pin]
    pub(super) resolver: Mutex<Option<Attached>>,
    /// Also held while a neighbour is read and recorded.
    #[pin]
    pub(super) interests: SpinLockIrq<Interests>,
    #[pin]
    pub(super) news: SpinLockIrq<News>,
}

impl Realm {
    pub(super) fn new(net: NetId, cache: &Arc<Map<Key, Entry>>) -> Result<Arc<Self>> {
        let (marks, account) = (new_marks(NET_MARKS)?, Account::new(net)?);
        let store = Store::of_namespace(cache, &account);
        let init = pin_init!(Self {
            net,
            account,
            store <- store,
            ledger: NetLedger::new(marks),
            removed: Atomic::new(false),
            routed: Atomic::new(false),
            routes_wanted: Atomic::new(false),
            topics: Atomic::new(0),
            resolver <- new_mutex!(None),
            interests <- new_spinlock_irq!(Interests::default()),
            news <- new_spinlock_irq!(News::default()),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// An answer is about to depend on the route to `address`, or on it as a neighbour.
    pub(super) fn take_interest(self: &Arc<Self>, service: &Arc<Service>, address: Gid) -> Result {
        let until = now_ms()
            + u64::from(
                settings::PATH_TTL_MS
                    .get()
                    .max(settings::PATH_NEGATIVE_TTL_MS.get()),
            )
            + PROBE_MS;
        let paying = self.account.pay();
        let room = Room::new(self.account.flags_under_shared_lock());
        drop(paying);
        let limit = INTERESTS_MAX[usize::from(!self.account.is_host())];
        let missed = self.interests.lock().add(address, until, (room, limit));
        missed.map_or(Ok(()), |prefix| self.catch_up(service, prefix))
    }

    /// Forgets the addresses on which no answer depends any more. Returns whether any is left.
    pub(super) fn prune_interests(&self) -> bool {
        let prune = |start: &Gid| self.interests.lock().prune(*start, now_ms());
        core::iter::successors(Some(Gid::ZERO), prune).for_each(|_| cond_resched());
        !self.interests.lock().is_empty()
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
                self.0.spread_news_in(realm, None);
            }
        });
    }

    fn carrier_reroutes(&self, net: NetId) {
        self.with_realm(net, |realm| {
            realm.ledger.change_all_routes(self.0.stamp());
            self.0.spread_news_in(realm, None);
        });
    }

    fn interface_renamed(&self) {
        self.0.review_ports();
    }

    fn neighbour_updated(&self, neighbour: &Neighbour<'_>) {
        self.with_realm(neighbour.net, |realm| {
            let mut interests = realm.interests.lock();
            let hop =
                |link: &_| Hop::neighbour(neighbour.ifindex, &neighbour.address, significant(link));
            let hop = neighbour.with_link_address(hop);
            let is_news = interests.see_neighbour(&neighbour.address, hop, now_ms())
                && realm.ledger.see_neighbour(&hop, self.0.stamp());
            drop(interests);
            if is_news && realm.routed.load(Relaxed) {
                self.0
                    .spread_news_in(realm, Some(NewsSubject::neighbour(neighbour.net, &hop)));
            }
        });
    }

    fn net_exits(&self, net: NetId) {
        if let Some(realm) = self.0.view().realm(net) {
            self.0.with_engine(|engine| engine.remove_realm(realm));
            realm.store.with(|entries| entries.retain(|_| false));
        }
    }
}
