// SPDX-License-Identifier: GPL-2.0

//! The cache: its entries, the ports and namespaces that they belong to, and the walk that reads
//! them.
//!
//! Readers take only the RCU read lock, and may be in any context. Writers of entries take the
//! mutex of a [`Store`]. The [`View`] of ports and namespaces is replaced whole, under the engine's
//! mutex.

mod changes;
mod dependencies;
mod entry;
mod netns;
mod port;
mod port_view;
mod stamps;
mod store;
mod view;
mod walk;

pub(super) use self::{
    changes::{ChangeSet, Changed},
    dependencies::DependencyNode,
    entry::{Entry, GidMapping, Node, NodeFlags, Value},
    netns::Netns,
    port::{Port, SaFlag},
    store::{Entries, InstallResult, Store},
    walk::{CachedPath, Walk, WalkError, WalkLog},
};
pub(crate) use self::{port::Subscription, port_view::PortView, view::View};

use self::stamps::{EventStamp, StampClock};
use super::query::{Path, Query, Source};
use crate::{
    account::Account,
    os::{net::NetId, rcu_cell::RcuCell, rcu_map::Map, time::now_ms},
    proto::path::{
        expiry::EntryState,
        invalidation::{Stamp, Validity},
        key::{Key, Kind},
    },
    rdma::{PathRecord, Transport},
    stats,
};
use core::mem::MaybeUninit;
use kernel::{
    prelude::*,
    sync::{rcu, Arc},
};

/// Gives a value cache lines of its own, to keep what is written often apart from what a hit reads.
#[repr(align(128))]
pub(super) struct CacheAligned<T>(pub(super) T);

/// The machine's one cache, which the path service owns.
pub(super) struct Cache {
    view: RcuCell<View>,
    /// The entries of all stores, in one table, so that a reader needs nothing else.
    map: Arc<Map<Key, Entry>>,
    /// The initial namespace. Only its resolver may answer for InfiniBand.
    pub(super) initial_netns: Arc<Netns>,
    /// The InfiniBand paths, which all namespaces share. Names and addresses are in each [`Netns`].
    pub(super) paths: Pin<KBox<Store>>,
    /// When any port last came or went, or changed its state, GIDs or P_Keys.
    ports_changed: EventStamp,
    /// When an InfiniBand port last did. RoCE ports change with every IP address, so entries that
    /// do not depend on RoCE ports are compared with this stamp instead.
    infiniband_ports_changed: EventStamp,
    /// When an InfiniBand path was last lost for lack of room or memory.
    path_evicted: CacheAligned<EventStamp>,
    clock: CacheAligned<StampClock>,
}

impl Cache {
    pub(super) fn new() -> Result<Self> {
        let map = Map::new()?;
        let initial_netns = Netns::new(NetId::initial(), &map)?;
        Ok(Self {
            view: RcuCell::new(View::new([].into_iter(), [&initial_netns].into_iter())?),
            paths: KBox::pin_init(Store::new(&map, &initial_netns.account, true), GFP_KERNEL)?,
            map,
            initial_netns,
            ports_changed: EventStamp::default(),
            infiniband_ports_changed: EventStamp::default(),
            path_evicted: CacheAligned(EventStamp::default()),
            clock: CacheAligned(StampClock::default()),
        })
    }

    /// A stamp for a fetch that is about to ask, or for an event. Any context.
    pub(super) fn stamp(&self) -> Stamp {
        self.clock.0.next(now_ms())
    }

    /// The current view. Process context only, because dropping the last reference may sleep.
    pub(super) fn view(&self) -> Arc<View> {
        self.view.get()
    }

    /// The current view, in any context.
    pub(super) fn view_rcu<'a>(&'a self, guard: &'a rcu::Guard) -> &'a View {
        self.view.read(guard)
    }

    /// Sleeps until no reader can be using the old view under RCU.
    pub(super) fn replace_view(&self, view: Arc<View>) {
        self.view.replace(view);
    }

    pub(super) fn new_netns(&self, net: NetId) -> Result<Arc<Netns>> {
        Netns::new(net, &self.map)
    }

    /// The account of `net`, or else the host's. Only a ULP can ask in a namespace that has none.
    pub(super) fn account<'a>(&'a self, view: &'a View, net: NetId) -> &'a Arc<Account> {
        &view.netns(net).unwrap_or(&self.initial_netns).account
    }

    /// Calls `f` with the node for `key`, if there is one, whatever its state. Any context.
    pub(super) fn with_node<R>(&self, key: &Key, f: impl FnOnce(&Node) -> R) -> Option<R> {
        let guard = rcu::read_lock();
        self.map.get(key, &guard).map(f)
    }

    /// Answers a query from the cache and counts the hit, or fails with `EAGAIN`. Any context.
    pub(super) fn lookup(&self, query: &Query) -> Result<Path> {
        let guard = rcu::read_lock();
        let walk = Walk::new(self, &guard, None);
        match walk.path(query) {
            Ok(hit) => {
                let path = hit.path(&query.hints);
                self.count_hit(walk.view, query.net, &path);
                // Only the engine can have the destination confirm the path.
                if query.freshness.needs_confirmation() {
                    return Err(EAGAIN);
                }
                Ok(path)
            }
            // While the view lags behind an event, a port may be usable although the view denies
            // it.
            Err(WalkError::Failed(error)) if walk.view.is_settled() => Err(error),
            Err(_) => {
                self.account(walk.view, query.net).inc(stats::PATH_MISSES);
                Err(EAGAIN)
            }
        }
    }

    /// Takes only the first step of [`Self::lookup`], and builds the path's record in `record`.
    /// Returns `None`, and counts nothing, if the walk has to go on. The query must not need a
    /// confirmation.
    ///
    /// All of this is inlined into `ferry_path_lookup()`, so that the query stays in registers. A
    /// hit then takes half the instructions that it takes through `lookup`.
    #[inline(always)]
    pub(super) fn lookup_first_step(
        &self,
        query: &Query,
        record: &mut MaybeUninit<PathRecord>,
    ) -> Option<Path> {
        let guard = rcu::read_lock();
        let walk = Walk::new(self, &guard, None);
        let path = walk
            .first_step(query)?
            .path_with_record_in(&query.hints, record);
        self.count_hit(walk.view, query.net, &path);
        Some(path)
    }

    #[inline(always)]
    fn count_hit(&self, view: &View, net: NetId, path: &Path) {
        // The host's account has no counters of its own, and misses keep dirtying its cache line.
        if net == NetId::initial() {
            stats::PATH_HITS.inc();
        } else {
            self.account(view, net).inc(stats::PATH_HITS);
        }
        if path.stale {
            self.account(view, net).inc(stats::PATH_STALE);
        }
    }

    /// Puts an entry into the store that its key belongs to. Process context.
    pub(super) fn install(&self, key: &Key, entry: Entry) -> Result<InstallResult> {
        let install = |entries: &mut Entries| entries.install(self, key, entry);
        let Some(scope) = key.scope() else {
            return self.paths.with(install);
        };
        let view = self.view();
        let netns = view.netns(NetId(scope.net)).ok_or(ENODEV)?;
        netns.store.with(install)
    }

    /// Invalidates the entries that depend on which ports there are, and on what they have.
    pub(super) fn invalidate_port_choices(&self, transport: Transport) {
        self.ports_changed.record(self.stamp());
        if transport == Transport::InfiniBand {
            self.infiniband_ports_changed.record(self.stamp());
        }
    }

    /// What time and events have made of an entry of any kind.
    pub(super) fn state(&self, view: &View, key: &Key, entry: &Entry) -> EntryState {
        entry.state(self.validity(view, key, entry))
    }

    /// Compares an entry of any kind with the stamps of the events that affect it.
    pub(super) fn validity(&self, view: &View, key: &Key, entry: &Entry) -> Validity {
        match key.sa_port().map(|serial| view.port(serial)) {
            Some(Some(port)) if key.kind == Kind::Path => self.path_validity(port, key, entry),
            Some(Some(port)) => port.invalidations.validity(None, entry.asked),
            None if self.is_valid_in_netns(view, key, entry) == Some(true) => Validity::Valid,
            // Here too are entries whose port or namespace has gone.
            _ => Validity::Invalid,
        }
    }

    #[inline(always)]
    fn path_validity(&self, port: &Port, key: &Key, entry: &Entry) -> Validity {
        if entry.source == Source::Resolver
            && self
                .initial_netns
                .invalidations
                .is_path_withdrawn(&key.dest, entry.asked)
        {
            return Validity::Invalid;
        }
        port.invalidations.validity(Some(&key.dest), entry.asked)
    }

    /// For the entry of a name or an address. `None` if its namespace or its port has gone.
    fn is_valid_in_netns(&self, view: &View, key: &Key, entry: &Entry) -> Option<bool> {
        let (dest, asked) = (&key.dest, entry.asked);
        let netns = &view.netns(NetId(key.scope()?.net))?.invalidations;
        if key.kind == Kind::PeerPort {
            return Some(!netns.is_flushed(asked));
        }
        let is_routed = matches!(entry.source, Source::Neighbour | Source::Route);
        if netns.is_flushed_or_withdrawn(dest, asked)
            || is_routed && netns.is_rerouted(dest, &entry.hop, asked)
        {
            return Some(false);
        }
        Some(match entry.value {
            // Removing a local address removes its local route, which is how that is noticed.
            Value::IpPath(_, sgid, _) if netns.is_rerouted(&sgid, &entry.hop, asked) => false,
            Value::IpPath(port, sgid, _) => {
                let port = &view.port(port)?.invalidations;
                let holds = |end| port.validity(Some(end), asked) != Validity::Invalid;
                holds(dest) && holds(&sgid)
            }
            Value::Address(_) => true,
            // A new address on a RoCE port, perhaps a container's, cannot revive a dead neighbour.
            Value::Negative(_) if entry.source == Source::Neighbour => {
                !self.infiniband_ports_changed.is_after(asked)
            }
            // A GID that names no local device or partition depends on no port.
            Value::Gid(mapping) if mapping.device == 0 && mapping.pkey == 0 => true,
            Value::Gid(_) => !self.infiniband_ports_changed.is_after(asked),
            _ => !self.ports_changed.is_after(asked),
        })
    }
}
