// SPDX-License-Identifier: GPL-2.0

//! IP routes, and news of their changes. Addresses are in the form of GIDs.

use super::{
    net::Net,
    notifier::{Chain, Notifier},
};
use crate::{
    bindings::{self, in6_addr, notifier_block},
    proto::gid::Gid,
};
use core::{mem::transmute, net::Ipv4Addr, ptr};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        rcu, Arc,
    },
};

pub(super) fn to_in6(gid: Gid) -> in6_addr {
    // SAFETY: Both are 16 bytes of integers.
    unsafe { transmute(gid) }
}

pub(super) fn from_in6(address: in6_addr) -> Gid {
    // SAFETY: Both are 16 bytes of integers.
    unsafe { transmute(address) }
}

#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub(crate) source: Gid,
    pub(crate) ifindex: u32,
    /// `None` if the destination is this node's own.
    pub(crate) next_hop: Option<Gid>,
}

impl Route {
    /// A `source` or `ifindex` of zero leaves the choice to the routing table.
    pub(crate) fn find(net: &Net, dest: Gid, source: Gid, ifindex: u32) -> Result<Self> {
        let mut route = bindings::ferry_route {
            dest: to_in6(dest),
            source: to_in6(source),
            ifindex: ifindex as c_int,
            ..Default::default()
        };
        // SAFETY: The namespace is alive, and the helpers use `route` only during the call.
        to_result(unsafe {
            match dest.to_ip().is_ipv4() {
                true => bindings::route_v4(net.as_ptr(), &mut route),
                false => bindings::route_v6(net.as_ptr(), &mut route),
            }
        })?;
        Ok(Self {
            source: from_in6(route.source),
            ifindex: route.ifindex as u32,
            next_hop: (!route.local).then(|| from_in6(route.next_hop)),
        })
    }
}

/// Whether one of the namespace's interfaces has the address.
pub(crate) fn is_local(net: &Net, address: Gid) -> bool {
    // SAFETY: The namespace is alive, and the helper reads the address only during the call.
    unsafe { bindings::net_has_address(net.as_ptr(), &to_in6(address)) }
}

/// An address of one of a namespace's interfaces.
#[derive(Clone, Copy)]
pub(crate) struct LocalAddress {
    pub(crate) address: Gid,
    pub(crate) prefix_bits: u8,
    pub(crate) ifindex: u32,
    /// The interface below a VLAN, and else the same.
    pub(crate) real_ifindex: u32,
}

/// The addresses of a namespace, by interface. Each interface's primary address comes first.
pub(crate) fn local_addresses(net: &Net) -> Result<KVVec<LocalAddress>> {
    let mut raw = KVVec::<bindings::ferry_address>::new();
    loop {
        // SAFETY: The namespace is alive, and the helper writes at most `raw.len()` elements.
        let count = unsafe { bindings::net_addresses(net.as_ptr(), raw.as_mut_ptr(), raw.len()) };
        if count <= raw.len() {
            raw.truncate(count);
            break;
        }
        // With some to spare, for addresses that are being added.
        while raw.len() < count.saturating_mul(2) {
            raw.push(Default::default(), GFP_KERNEL)?;
        }
    }
    let mut all = KVVec::with_capacity(raw.len(), GFP_KERNEL)?;
    for found in &raw {
        let address = LocalAddress {
            address: from_in6(found.address),
            prefix_bits: found.prefix_bits as u8,
            ifindex: found.ifindex as u32,
            real_ifindex: found.real_ifindex as u32,
        };
        all.push(address, GFP_KERNEL)?;
    }
    Ok(all)
}

/// Waits until every route change that has been announced is visible. It takes the RTNL.
pub(crate) fn synchronize() {
    // SAFETY: The lock is released by the task that took it.
    unsafe {
        bindings::rtnl_lock();
        bindings::rtnl_unlock();
    }
    // IPv6 changes its routes under a spinlock instead.
    rcu::synchronize_rcu();
}

pub(crate) trait RouteListener: Send + Sync + Sized {
    /// Routes within the prefix are about to change. It must not sleep.
    fn route_changes(this: &Arc<Self>, prefix: &Gid, bits: u8);
}

struct Source<T> {
    net: *mut bindings::net,
    listener: Arc<T>,
    /// Registering replays what exists, which is no news.
    armed: Atomic<bool>,
}

// SAFETY: The namespace may be used from any thread.
unsafe impl<T: RouteListener> Send for Source<T> {}
// SAFETY: As above.
unsafe impl<T: RouteListener> Sync for Source<T> {}

impl<T: RouteListener> Source<T> {
    fn tell(&self, prefix: &Gid, bits: c_int) {
        if self.armed.load(Acquire) {
            T::route_changes(&self.listener, prefix, bits as u8);
        }
    }

    fn tell_all(&self) {
        self.tell(&Gid(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped().octets()), 96);
        self.tell(&Gid::ZERO, 0);
    }
}

struct Fib<T>(Source<T>);

// SAFETY: Unregistering from an atomic chain waits for a grace period.
unsafe impl<T: RouteListener> Chain for Fib<T> {
    unsafe fn register(&self, block: *mut notifier_block) -> c_int {
        // SAFETY: By the contracts of this function and of `RouteWatch::new`.
        unsafe { bindings::register_fib_notifier(self.0.net, block, None, ptr::null_mut()) }
    }

    unsafe fn unregister(&self, block: *mut notifier_block) {
        // SAFETY: By the contracts of this function and of `RouteWatch::new`.
        unsafe { bindings::unregister_fib_notifier(self.0.net, block) };
    }

    unsafe fn notify(&self, action: c_ulong, data: *mut c_void) {
        let info = data.cast::<bindings::fib_notifier_info>();
        let mut prefix = in6_addr::default();
        let is_entry = action <= bindings::FIB_EVENT_ENTRY_DEL as c_ulong;
        // SAFETY: The chain passes a `fib_notifier_info`, which for an entry is inside the
        // structure of its family.
        let bits = unsafe {
            match ((*info).family as u32, is_entry) {
                (bindings::AF_INET, true) => bindings::fib4_entry_prefix(info, &mut prefix),
                (bindings::AF_INET6, true) => bindings::fib6_entry_prefix(info, &mut prefix),
                (bindings::AF_INET | bindings::AF_INET6, false) => return self.0.tell_all(),
                _ => return,
            }
        };
        self.0.tell(&from_in6(prefix), bits);
    }
}

struct NextHops<T>(Source<T>);

// SAFETY: Unregistering from a blocking chain waits for its callers.
unsafe impl<T: RouteListener> Chain for NextHops<T> {
    unsafe fn register(&self, block: *mut notifier_block) -> c_int {
        // SAFETY: By the contracts of this function and of `RouteWatch::new`.
        unsafe { bindings::register_nexthop_notifier(self.0.net, block, ptr::null_mut()) }
    }

    unsafe fn unregister(&self, block: *mut notifier_block) {
        self.0.armed.store(false, Release);
        // SAFETY: By the contracts of this function and of `RouteWatch::new`.
        unsafe { bindings::unregister_nexthop_notifier(self.0.net, block) };
    }

    unsafe fn notify(&self, _action: c_ulong, _data: *mut c_void) {
        self.0.tell_all();
    }
}

/// Follows the routes of one namespace, without keeping it alive.
pub(crate) struct RouteWatch<T: RouteListener> {
    _fib: Notifier<Fib<T>>,
    _next_hops: Notifier<NextHops<T>>,
}

impl<T: RouteListener> RouteWatch<T> {
    /// It takes the RTNL, as does dropping it.
    ///
    /// # Safety
    ///
    /// The result must be dropped before the namespace's own subsystems exit.
    pub(super) unsafe fn new(net: &Net, listener: &Arc<T>) -> Result<Self> {
        let source = || Source {
            net: net.as_ptr(),
            listener: listener.clone(),
            armed: Atomic::new(false),
        };
        let fib = Notifier::new(Fib(source()))?;
        fib.listener().0.armed.store(true, Release);
        // This also waits for a change whose announcement has just been ignored.
        let next_hops = Notifier::new(NextHops(source()))?;
        next_hops.listener().0.armed.store(true, Release);
        Ok(Self {
            _fib: fib,
            _next_hops: next_hops,
        })
    }
}
