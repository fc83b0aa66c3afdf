// SPDX-License-Identifier: GPL-2.0

//! Notifications about namespaces, interfaces and neighbours, and the owner of the route watches.

use super::{
    global::{Global, Installed},
    net::{Net, NetId},
    notifier::{Chain, Notifier},
    route::from_in6,
    route_watch::{RouteListener, RouteWatch},
};
use crate::{
    bindings::{self, notifier_block},
    proto::gid::Gid,
};
use kernel::{
    error::to_result,
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    types::Opaque,
};

/// An IP neighbour, during a notification about it.
pub(crate) struct Neighbour<'a> {
    raw: &'a Opaque<bindings::neighbour>,
    pub(crate) net: NetId,
    pub(crate) ifindex: u32,
    pub(crate) address: Gid,
}

impl Neighbour<'_> {
    /// Calls `f` with a copy of the neighbour's link address, which is empty if the neighbour has
    /// no valid address.
    pub(crate) fn with_link_address<R>(&self, f: impl FnOnce(&[u8]) -> R) -> R {
        let mut bytes = [0; bindings::MAX_ADDR_LEN as usize];
        // SAFETY: `raw` borrows a valid neighbour, and `bytes` has the `MAX_ADDR_LEN` bytes that
        // the helper may write.
        let len = unsafe { bindings::neigh_link_address(self.raw.get(), bytes.as_mut_ptr()) };
        f(bytes.get(..len).unwrap_or_default())
    }
}

/// What a [`NetWatch`] calls, for the events of all namespaces.
pub(crate) trait NetListener: Send + Sync {
    /// An interface has gone up or down, is being unregistered, has changed its carrier, MTU or
    /// link address, or is a bond that has failed over. The RTNL is held.
    fn interface_changed(&self, net: NetId, ifindex: u32);

    /// An interface whose carrier decides which routes are used has changed. rtnetlink sends no
    /// message about those routes. The RTNL is held.
    fn carrier_reroutes(&self, net: NetId);

    /// An interface has been renamed. The RTNL is held.
    fn interface_renamed(&self);

    /// A neighbour's state or link address may have changed. This method must not sleep.
    fn neighbour_updated(&self, neighbour: &Neighbour<'_>);

    /// The namespace is being torn down. When the [`NetWatch`] is dropped, this is called for every
    /// namespace.
    fn net_exits(&self, net: NetId);
}

struct NetdevChain(Arc<dyn NetListener>);

// SAFETY: The chain is called under the RTNL, which `unregister_netdevice_notifier()` takes to
// remove the block.
unsafe impl Chain for NetdevChain {
    unsafe fn register(&self, block: *mut notifier_block) -> c_int {
        // SAFETY: The caller passes a block that is in no chain, and keeps it valid.
        unsafe { bindings::register_netdevice_notifier(block) }
    }

    unsafe fn unregister(&self, block: *mut notifier_block) {
        // SAFETY: The caller passes a block that `register` has added to this chain.
        unsafe { bindings::unregister_netdevice_notifier(block) };
    }

    unsafe fn notify(&self, action: c_ulong, data: *mut c_void) {
        if action as u32 == bindings::NETDEV_CHANGENAME {
            self.0.interface_renamed();
        }
        if let bindings::NETDEV_UP
        | bindings::NETDEV_DOWN
        | bindings::NETDEV_CHANGE
        | bindings::NETDEV_CHANGEMTU
        | bindings::NETDEV_CHANGEADDR
        | bindings::NETDEV_BONDING_FAILOVER
        | bindings::NETDEV_UNREGISTER = action as u32
        {
            let mut net = 0;
            // SAFETY: For every event, this chain passes a `netdev_notifier_info` whose interface
            // is valid during the call. `net` is writable.
            let (ifindex, steers_routes) = unsafe {
                let interface = bindings::netdev_notifier_info_to_dev(data);
                let ifindex = bindings::netdev_identify(interface, &mut net);
                (ifindex, bindings::netdev_steers_routes(interface))
            };
            self.0.interface_changed(NetId(net), ifindex as u32);
            if steers_routes {
                self.0.carrier_reroutes(NetId(net));
            }
        }
    }
}

struct NeteventChain(Arc<dyn NetListener>);

// SAFETY: This is an atomic chain. It is called under RCU, and unregistering waits for a grace
// period.
unsafe impl Chain for NeteventChain {
    unsafe fn register(&self, block: *mut notifier_block) -> c_int {
        // SAFETY: The caller passes a block that is in no chain, and keeps it valid.
        unsafe { bindings::register_netevent_notifier(block) }
    }

    unsafe fn unregister(&self, block: *mut notifier_block) {
        // SAFETY: The caller passes a block that `register` has added to this chain.
        unsafe { bindings::unregister_netevent_notifier(block) };
    }

    unsafe fn notify(&self, action: c_ulong, data: *mut c_void) {
        if action != bindings::NETEVENT_NEIGH_UPDATE as c_ulong {
            return;
        }
        let (mut net, mut address) = Default::default();
        // SAFETY: `NETEVENT_NEIGH_UPDATE` passes a neighbour, which is valid during the call.
        // `Opaque` allows for C changing the neighbour meanwhile.
        let raw = unsafe { &*data.cast::<Opaque<bindings::neighbour>>() };
        // SAFETY: `raw` is a valid neighbour, and `net` and `address` are writable.
        let ifindex = unsafe { bindings::neigh_identify(raw.get(), &mut net, &mut address) };
        if ifindex != 0 {
            self.0.neighbour_updated(&Neighbour {
                raw,
                net: NetId(net),
                ifindex: ifindex as u32,
                address: from_in6(address),
            });
        }
    }
}

/// Owns the [`RouteWatch`] of each namespace, and drops the watch as its namespace exits. The path
/// service has one. Process context.
#[pin_data]
pub(crate) struct Routes {
    /// `None` while there is no [`NetWatch`], since nothing would then drop a watch in time.
    #[pin]
    watches: Mutex<Option<KVec<(NetId, RouteWatch)>>>,
}

impl Routes {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(pin_init!(Self { watches <- new_mutex!(None) }), GFP_KERNEL)
    }

    /// Starts to tell `listener` of the route changes in `net`.
    pub(crate) fn watch(&self, net: &Net, listener: Arc<dyn RouteListener>) -> Result {
        let mut watches = self.watches.lock();
        let watches = (*watches).as_mut().ok_or(ESHUTDOWN)?;
        // SAFETY: `net` holds a reference, so `on_net_exit` is yet to run for the namespace, and
        // will drop the watch. Pernet exits run in the reverse order of their registration, so that
        // comes before netlink's. If the `NetWatch` goes first, it drops the watch.
        let watch = unsafe { RouteWatch::new(net, listener) }?;
        Ok(watches.push((net.id(), watch), GFP_KERNEL)?)
    }

    /// Makes route changes arrive again, after [`RouteListener::messages_lost`] has been called for
    /// `net`. See [`RouteWatch::resume`].
    pub(crate) fn resume(&self, net: NetId) {
        let watches = self.watches.lock();
        let all = watches.iter().flatten();
        for (_, watch) in all.filter(|(watched, _)| *watched == net) {
            watch.resume();
        }
    }
}

/// The module's `pernet_operations`, and what their `exit` needs.
struct Pernet {
    listener: Arc<dyn NetListener>,
    routes: Arc<Routes>,
    operations: Opaque<bindings::pernet_operations>,
}

// SAFETY: Only the kernel accesses `operations`, under `pernet_ops_rwsem`. The other fields are
// `Sync`.
unsafe impl Sync for Pernet {}
// SAFETY: `operations` is not tied to a thread, and the other fields are `Send`.
unsafe impl Send for Pernet {}

static PERNET: Global<Pernet> = Global::new();

/// # Safety
///
/// Only the kernel may call this, as the `exit` of the operations in [`PERNET`].
unsafe extern "C" fn on_net_exit(net: *mut bindings::net) {
    // SAFETY: `NetWatch` keeps `PERNET` installed for as long as the operations are registered. The
    // kernel frees `net` only after all its exits have run.
    let (pernet, net) = unsafe { (PERNET.get(), NetId::of(net)) };
    if let Some(watches) = &mut *pernet.routes.watches.lock() {
        watches.retain(|(watched, _)| *watched != net);
    }
    pernet.listener.net_exits(net);
}

/// Tells a [`NetListener`] of the events of every namespace, until dropped. Only one can exist at a
/// time, because a pernet `exit` has no context and so needs a static.
///
/// # Invariants
///
/// The operations in `pernet` are registered.
pub(crate) struct NetWatch {
    _interfaces: Notifier<NetdevChain>,
    _neighbours: Notifier<NeteventChain>,
    pernet: Installed<Pernet>,
}

impl NetWatch {
    pub(crate) fn new(listener: Arc<dyn NetListener>, routes: Arc<Routes>) -> Result<Self> {
        let interfaces = Notifier::new(NetdevChain(listener.clone()))?;
        let neighbours = Notifier::new(NeteventChain(listener.clone()))?;
        let operations = Opaque::new(bindings::pernet_operations {
            exit: Some(on_net_exit),
            ..Default::default()
        });
        let pernet = PERNET.install(Pernet {
            listener,
            routes,
            operations,
        })?;
        // SAFETY: The operations are pinned in `pernet`, which the result keeps until its drop has
        // unregistered them.
        to_result(unsafe { bindings::register_pernet_subsys(pernet.operations.get()) })?;
        *pernet.routes.watches.lock() = Some(KVec::new());
        // INVARIANT: The operations have just been registered.
        Ok(Self {
            _interfaces: interfaces,
            _neighbours: neighbours,
            pernet,
        })
    }
}

impl Drop for NetWatch {
    fn drop(&mut self) {
        let mut watches = self.pernet.routes.watches.lock();
        // The watches are dropped under the lock, which `on_net_exit` needs too. So no namespace
        // can finish its exit while its watch is still being closed.
        *watches = None;
        drop(watches);
        // SAFETY: The operations are registered by the type invariant, and only this call
        // unregisters them.
        unsafe { bindings::unregister_pernet_subsys(self.pernet.operations.get()) };
    }
}
