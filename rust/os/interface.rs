// SPDX-License-Identifier: GPL-2.0

//! A namespace's network interfaces, by their indexes.
//!
//! Each function looks the interface up under RCU, and may be called in any context.

use super::{net::Net, route::to_in6};
use crate::{bindings, proto::gid::Gid};

/// An interface's name, padded with NULs.
pub(crate) type InterfaceName = [u8; bindings::IFNAMSIZ as usize];

pub(crate) fn name(net: &Net, index: u32) -> Option<InterfaceName> {
    let mut name = InterfaceName::default();
    // SAFETY: `net` holds a reference to the namespace, and `name` has the `IFNAMSIZ` bytes that
    // the helper writes.
    unsafe { bindings::netdev_name_of(net.as_ptr(), index as i32, name.as_mut_ptr()) }
        .then_some(name)
}

/// The index of the interface whose name is `text` or, failing that, whose index `text` spells.
pub(crate) fn find(net: &Net, text: &[u8]) -> Option<u32> {
    let mut padded = InterfaceName::default();
    let (_nul, room) = padded.split_last_mut()?;
    room.get_mut(..text.len())?.copy_from_slice(text);
    // SAFETY: `net` holds a reference to the namespace. `padded` is a C string, because the copy
    // has left its last byte 0.
    match unsafe { bindings::netdev_index(net.as_ptr(), padded.as_ptr()) } {
        0 => {
            let index = core::str::from_utf8(text).ok()?.parse().ok()?;
            name(net, index).map(|_| index)
        }
        index => Some(index as u32),
    }
}

pub(crate) fn has_address(net: &Net, index: u32, address: Gid) -> bool {
    // SAFETY: The namespace is alive, and the helper reads the address only during the call.
    unsafe { bindings::netdev_has_address(net.as_ptr(), index as i32, &to_in6(address)) }
}

/// Whether `upper` is `lower`, or a VLAN, bond or the like at any height above it.
pub(crate) fn is_on(net: &Net, upper: u32, lower: u32) -> bool {
    // SAFETY: `net` holds a reference to the namespace, and the helper accepts any indexes.
    upper == lower || unsafe { bindings::netdev_is_above(net.as_ptr(), upper as i32, lower as i32) }
}

/// The largest RoCE MTU that fits the interface, as an `enum ib_mtu`.
pub(crate) fn roce_mtu(net: &Net, index: u32) -> Option<u8> {
    // SAFETY: `net` holds a reference to the namespace, and the helper accepts any index.
    Some(unsafe { bindings::netdev_roce_mtu(net.as_ptr(), index as i32) } as u8)
        .filter(|&mtu| mtu != 0)
}
