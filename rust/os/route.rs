// SPDX-License-Identifier: GPL-2.0

//! Looking up IP routes and local addresses.
//!
//! Every address is a [`Gid`], in which an IPv4 address is mapped into IPv6.

use super::net::Net;
use crate::{
    bindings::{self, in6_addr},
    proto::gid::Gid,
};
use core::mem::transmute;
use kernel::{error::to_result, prelude::*, sync::rcu};

pub(super) fn to_in6(gid: Gid) -> in6_addr {
    // SAFETY: Both types are 16 bytes with no padding, and any bytes are a valid `in6_addr`.
    unsafe { transmute(gid) }
}

pub(super) fn from_in6(address: in6_addr) -> Gid {
    // SAFETY: Each member of the union in `in6_addr` fills its 16 bytes, and any bytes are a valid
    // `Gid`.
    unsafe { transmute(address) }
}

/// The result of one lookup in the routing table.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub(crate) source: Gid,
    pub(crate) ifindex: u32,
    /// `None` if the destination is an address of this machine.
    pub(crate) next_hop: Option<Gid>,
    /// The next hop's link address is known or is not needed, so no ARP or neighbour solicitation
    /// has to be sent.
    pub(crate) is_resolved: bool,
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
            if dest.to_ip().is_ipv4() {
                bindings::route_v4(net.as_ptr(), &mut route)
            } else {
                bindings::route_v6(net.as_ptr(), &mut route)
            }
        })?;
        Ok(Self {
            source: from_in6(route.source),
            ifindex: route.ifindex as u32,
            next_hop: (!route.local).then(|| from_in6(route.next_hop)),
            is_resolved: route.resolved,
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
    /// The GID of the port under an IPoIB interface, or zero for any other interface.
    pub(crate) port_gid: Gid,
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
        // Twice the room, so that addresses which are being added seldom force a third pass.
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
            port_gid: from_in6(found.port_gid),
        };
        all.push(address, GFP_KERNEL)?;
    }
    Ok(all)
}

/// Waits until every route change that rtnetlink has announced is visible to lookups.
///
/// IPv4 announces and makes a change within one hold of the RTNL, so this takes the RTNL once.
pub(crate) fn synchronize() {
    // SAFETY: `rtnl_unlock()` is called by the task that has just taken the lock.
    unsafe {
        bindings::rtnl_lock();
        bindings::rtnl_unlock();
    }
    // IPv6 changes its routes under a spinlock instead, and a grace period outlasts its holder.
    rcu::synchronize_rcu();
}
