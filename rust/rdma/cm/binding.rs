// SPDX-License-Identifier: GPL-2.0

//! The port and addresses to which a CM ID is bound.

use core::ptr::NonNull;

use super::Address;
use crate::{
    bindings,
    rdma::{Device, Gid, Transport},
};

/// The GIDs and P_Key to which IPoIB has resolved a connection's two IP addresses.
#[derive(Clone, Copy)]
pub(crate) struct IpoibEnds {
    pub(crate) sgid: Gid,
    pub(crate) dgid: Gid,
    pub(crate) pkey: u16,
}

/// The local port and the two addresses of a connection.
#[derive(Clone)]
pub(crate) struct Binding {
    pub(crate) device: Device,
    pub(crate) port: u32,
    pub(crate) transport: Transport,
    pub(crate) source: Address,
    pub(crate) destination: Address,
    /// Meaningful only on IPoIB.
    pub(crate) ipoib: IpoibEnds,
    /// The network interface, or 0 if there is none.
    pub(crate) ifindex: u32,
    /// This end is the acceptor: the ID came from the peer's connection request.
    pub(crate) passive: bool,
}

impl Binding {
    /// Returns `None` if the ID is not on a port with a supported transport and address family.
    ///
    /// # Safety
    ///
    /// The caller must be the running handler of `id`.
    pub(super) unsafe fn of(id: *mut bindings::rdma_cm_id) -> Option<Self> {
        // SAFETY: While the ID's handler runs, the ID is valid and these members do not change.
        let (device, port, addr) = unsafe { ((*id).device, (*id).port_num, &(*id).route.addr) };
        // SAFETY: rdma_cm binds only to registered devices, whose removal waits for the ID.
        let device = unsafe { Device::from_raw(NonNull::new(device)?) };
        // An IPoIB link address is 4 bytes with a queue pair's number, and then a GID. The
        // broadcast address has the P_Key in its GID.
        let gid = |link: &[u8; 32]| Gid(core::array::from_fn(|index| link[4 + index]));
        let links = &addr.dev_addr;
        Some(Self {
            ipoib: IpoibEnds {
                sgid: gid(&links.src_dev_addr),
                dgid: gid(&links.dst_dev_addr),
                pkey: u16::from_be_bytes([links.broadcast[8], links.broadcast[9]]),
            },
            transport: device.transport(port)?,
            device,
            port,
            source: Address::from_sockaddr(&addr.src_addr)?,
            destination: Address::from_sockaddr(&addr.dst_addr)?,
            ifindex: addr.dev_addr.bound_dev_if as u32,
            passive: false,
        })
    }
}
