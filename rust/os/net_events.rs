// SPDX-License-Identifier: GPL-2.0

//! News of namespaces, interfaces and neighbours.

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
    /// Passes `f` the link address as it is now, which is empty if there is no valid one.
    pub(crate) fn with_link_address<R>(&self, f: impl FnOnce(&[u8]) -> R) -> R {
        let mut bytes = [0; bindings::MAX_ADDR_LEN as usize];
        // SAFETY: The neighbour is valid, and there is room for any address.
        let len = unsafe { bindings::neigh_link_address(self.raw.get(), bytes.as_mut_ptr()) };
        f(bytes.get(..len).unwrap_or_default())
    }
}

pub(crate) trait NetListener: Send + Sync {
    /// It has come, gone, or changed its state, MTU or address. The RTNL is held.
    fn interface_changed(&self, net: NetId, ifindex: u32);

    /// An interface's carrier may have changed the routes. The RTNL is held.
    fn carrier_reroutes(&self, net: NetId);

    /// An interface has another name. The RTNL is held.
    fn interface_renamed(&self);

    /// Something about it may have changed. It must not sleep.
    fn neighbour_updated(&self, neighbour: &Neighbour<'_>);

    /// The namespace is being dismantled, or the [`NetWatch`] is.
    fn net_exits(&self, net: NetId);
}

struct Interfaces(Arc<dyn NetListener>);

// SAFETY: The chain is called and changed under the RTNL.
unsafe impl Chain for Interfaces {
    unsafe fn register(&self, block: *mut notifier_block) -> c_int {
        // SAFETY: By the contract.
        unsafe { bindings::register_netdevice_notifier(block) }
    }

    unsafe fn unregister(&self, block: *mut notifier_block) {
        // SAFETY: By the contract.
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
            // SAFETY: The chain passes a `netdev_notifier_info` with a valid interface.
            let (ifindex, steers_routes) = unsafe {
                let interface = bindings::netdev_notifier_info_to_dev(data);
                (
                    bindings::netdev_identify(interface, &mut net),
                    bindings::netdev_steers_routes(interface),
                )
            };
            self.0.interface_changed(NetId(net), ifindex as u32);
            if steers_routes {
                self.0.carrier_reroutes(NetId(net));
            }
        }
    }
}

struct Neighbours(Arc<dyn NetListener>);

// SAFETY: Unregistering from an atomic chain waits for a grace period.
unsafe impl Chain for Neighbours {
    unsafe fn register(&self, block: *mut notifier_block) -> c_int {
        // SAFETY: By the contract.
        unsafe { bindings::register_netevent_notifier(block) }
    }

    unsafe fn unregister(&self, block: *mut notifier_block) {
        // SAFETY: By the contract.
        unsafe { bindings::unregister_netevent_notifier(block) };
    }

    unsafe fn notify(&self, action: c_ulong, data: *mut c_void) {
        if action != bindings::NETEVENT_NEIGH_UPDATE as c_ulong {
            return;
        }
        let (mut net, mut address) = Default::default();
        // SAFETY: This event passes a neighbour, which is valid during the call.
        let raw = unsafe { &*data.cast::<Opaque<bindings::neighbour>>() };
        // SAFETY: As above.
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

type Watch = (NetId, RouteWatch);

/// The watches on routes, which end with their namespaces.
#[pin_data]
pub(crate) struct Routes {
    /// `None` unless a [`NetWatch`] is there to end them.
    #[pin]
    watches: Mutex<Option<KVec<Watch>>>,
}

impl Routes {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(pin_init!(Self { watches <- new_mutex!(None) }), GFP_KERNEL)
    }

    /// Tells `listener` of the routes in `net` from now on.
    pub(crate) fn watch(&self, net: &Net, listener: Arc<dyn RouteListener>) -> Result {
        let mut watches = self.watches.lock();
        let watches = (*watches).as_mut().ok_or(ESHUTDOWN)?;
        // SAFETY: The namespace is alive, so `on_net_exit` is yet to run for it and drop the watch.
        // It runs before the exit of any subsystem that was there before this module.
        let watch = unsafe { RouteWatch::new(net, listener) }?;
        Ok(watches.push((net.id(), watch), GFP_KERNEL)?)
    }

    /// Follows [`RouteListener::messages_lost`].
    pub(crate) fn resume(&self, net: NetId) {
        let watches = self.watches.lock();
        for (_, watch) in watches.iter().flatten().filter(|it| it.0 == net) {
            watch.resume();
        }
    }
}

struct Exits {
    listener: Arc<dyn NetListener>,
    routes: Arc<Routes>,
    operations: Opaque<bindings::pernet_operations>,
}

// SAFETY: Only the kernel touches `operations`, under its own lock.
unsafe impl Sync for Exits {}
// SAFETY: As above.
unsafe impl Send for Exits {}

static EXITS: Global<Exits> = Global::new();

/// # Safety
///
/// Only for the kernel to call, through the operations in [`EXITS`].
unsafe extern "C" fn on_net_exit(net: *mut bindings::net) {
    // SAFETY: The operations are unregistered before they are uninstalled, and `net` is valid.
    let (exits, net) = unsafe { (EXITS.get(), NetId::of(net)) };
    if let Some(watches) = &mut *exits.routes.watches.lock() {
        watches.retain(|(watched, _)| *watched != net);
    }
    exits.listener.net_exits(net);
}

/// Follows every namespace. There can be only one.
///
/// # Invariants
///
/// The operations in `exits` are registered.
pub(crate) struct NetWatch {
    _interfaces: Notifier<Interfaces>,
    _neighbours: Notifier<Neighbours>,
    exits: Installed<Exits>,
}

impl NetWatch {
    pub(crate) fn new(listener: Arc<dyn NetListener>, routes: Arc<Routes>) -> Result<Self> {
        let interfaces = Notifier::new(Interfaces(listener.clone()))?;
        let neighbours = Notifier::new(Neighbours(listener.clone()))?;
        let operations = Opaque::new(bindings::pernet_operations {
            exit: Some(on_net_exit),
            ..Default::default()
        });
        let exits = EXITS.install(Exits {
            listener,
            routes,
            operations,
        })?;
        // SAFETY: The operations stay where they are until they have been unregistered.
        to_result(unsafe { bindings::register_pernet_subsys(exits.operations.get()) })?;
        *exits.routes.watches.lock() = Some(KVec::new());
        // INVARIANT: They have just been registered.
        Ok(Self {
            _interfaces: interfaces,
            _neighbours: neighbours,
            exits,
        })
    }
}

impl Drop for NetWatch {
    fn drop(&mut self) {
        let mut watches = self.exits.routes.watches.lock();
        // Under the lock, which holds back the exit of any namespace that is being watched.
        *watches = None;
        drop(watches);
        // SAFETY: By the invariant.
        unsafe { bindings::unregister_pernet_subsys(self.exits.operations.get()) };
    }
}
