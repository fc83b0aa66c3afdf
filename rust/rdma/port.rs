// SPDX-License-Identifier: GPL-2.0

//! The state of a port.

use super::{Device, Gid, Registered, Transport};
use crate::{bindings, os::net::NetId};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
};

/// A network interface.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Interface {
    pub(crate) net: NetId,
    pub(crate) index: u32,
    /// InfiniBand's code for the largest MTU that fits.
    pub(crate) mtu: u8,
}

impl Interface {
    fn new(raw: bindings::ferry_interface) -> Option<Self> {
        (raw.ifindex != 0).then_some(Self {
            net: NetId(raw.net),
            index: raw.ifindex as u32,
            mtu: raw.mtu as u8,
        })
    }
}

/// How to reach the subnet administrator.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct SaAddress {
    pub(crate) lid: u16,
    pub(super) sl: u8,
    pub(super) pkey_index: u16,
    pub(super) prefix: u64,
}

/// A port at one moment.
#[derive(Default)]
pub(crate) struct PortState {
    pub(crate) active: bool,
    /// In the order of the table, without repeats.
    pub(crate) gids: KVec<Gid>,
    /// On RoCE and iWARP.
    pub(crate) interface: Option<Interface>,
    /// On InfiniBand, like all that follows. In the order of the table.
    pub(crate) pkeys: KVec<u16>,
    pub(crate) lid: u16,
    pub(crate) lmc: u8,
    pub(crate) subnet_timeout: u8,
    pub(crate) sa: SaAddress,
}

impl PortState {
    pub(crate) fn read(device: &Registered<'_>, port: u32) -> Result<Self> {
        let transport = device.transport(port).ok_or(ENODEV)?;
        let mut this = Self::default();
        // SAFETY: The device is registered and has this port.
        for index in 0..unsafe { bindings::ib_port_gid_count(device.as_ptr(), port) } {
            let gid = gid_at(device, port, index).map(|(gid, _)| gid);
            // A slot to which the SM has given no GUID holds the bare prefix.
            let gid = gid.filter(|gid| transport != Transport::InfiniBand || gid.0[8..] != [0; 8]);
            if let Some(gid) =
                gid.filter(|gid| transport != Transport::Iwarp && !this.gids.contains(gid))
            {
                this.gids.push(gid, GFP_KERNEL)?;
            }
        }
        if transport == Transport::InfiniBand {
            this.read_subnet(device, port)?;
            return Ok(this);
        }
        let (mut state, mut interface) = Default::default();
        // A full query would take the RTNL.
        // SAFETY: The device is registered and has this port, and the results can be written.
        unsafe {
            to_result(bindings::ib_get_cached_port_state(
                device.as_ptr(),
                port,
                &mut state,
            ))?;
            bindings::ib_port_interface(device.as_ptr(), port, &mut interface);
        }
        this.active = state == bindings::IB_PORT_ACTIVE;
        this.interface = Interface::new(interface);
        Ok(this)
    }

    fn read_subnet(&mut self, device: &Registered<'_>, port: u32) -> Result {
        const DEFAULT_PKEY: u16 = 0xffff;
        let (raw, mut attr) = (device.as_ptr(), bindings::ib_port_attr::default());
        // SAFETY: The device is registered and has this port, and `attr` can be written.
        to_result(unsafe { bindings::ib_query_port(raw, port, &mut attr) })?;
        self.active = attr.state == bindings::IB_PORT_ACTIVE;
        (self.lid, self.lmc) = (attr.lid as u16, attr.lmc);
        self.subnet_timeout = attr.subnet_timeout;
        self.sa = SaAddress {
            lid: attr.sm_lid as u16,
            sl: attr.sm_sl,
            pkey_index: 0,
            prefix: attr.subnet_prefix,
        };
        // SAFETY: As above. On failure the index stays 0, which is what ib_sa would use.
        unsafe { bindings::ib_find_cached_pkey(raw, port, DEFAULT_PKEY, &mut self.sa.pkey_index) };
        for index in 0..attr.pkey_tbl_len.into() {
            let mut pkey = 0;
            // SAFETY: As above. It checks the index, and on failure leaves the P_Key invalid.
            unsafe { bindings::ib_get_cached_pkey(raw, port, index, &mut pkey) };
            if pkey & 0x7fff != 0 && !self.pkeys.contains(&pkey) {
                self.pkeys.push(pkey, GFP_KERNEL)?;
            }
        }
        Ok(())
    }
}

/// The port must exist.
fn gid_at(device: &Device, port: u32, index: c_int) -> Option<(Gid, Option<Interface>)> {
    let mut interface = bindings::ferry_interface::default();
    let _registered = device.registered()?;
    // SAFETY: The table is cleaned up only once the device is unregistered, and so after the entry
    // is put. The call checks its arguments, and the entry is constant until then.
    let gid = unsafe {
        let attr =
            from_err_ptr(bindings::rdma_get_gid_attr(device.as_ptr(), port, index).cast_mut())
                .ok()?;
        let gid = (&raw const (*attr).gid).cast::<Gid>().read();
        bindings::ib_gid_interface(attr, &mut interface);
        bindings::rdma_put_gid_attr(attr);
        gid
    };
    Some((gid, Interface::new(interface)))
}

/// The GIDs of a RoCE port, each with the interface that it belongs to.
pub(crate) fn roce_gids(device: &Device, port: u32) -> impl Iterator<Item = (Gid, Interface)> + '_ {
    let count = match device.transport(port) {
        // SAFETY: The device is valid, and has this port.
        Some(Transport::Roce) => unsafe { bindings::ib_port_gid_count(device.as_ptr(), port) },
        _ => 0,
    };
    (0..count).filter_map(move |index| {
        let (gid, interface) = gid_at(device, port, index)?;
        Some((gid, interface?))
    })
}
