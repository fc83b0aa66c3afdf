// SPDX-License-Identifier: GPL-2.0

//! Reading the state of a port: its link, GIDs, P_Keys and network interface.
//!
//! C header: [`include/rdma/ib_cache.h`](srctree/include/rdma/ib_cache.h)

use super::{Device, Gid, Registered, Transport};
use crate::{bindings, os::net::NetId};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
};

/// The network interface of a RoCE or iWARP port, or of one RoCE GID.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Interface {
    pub(crate) net: NetId,
    pub(crate) index: u32,
    /// The largest RoCE MTU that fits the interface, as an `enum ib_mtu`.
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

/// A snapshot of a port. Its holder reads a new one after each event of the port.
#[derive(Default)]
pub(crate) struct PortState {
    pub(crate) active: bool,
    /// In the order of the GID table, without repeats. Empty on iWARP.
    pub(crate) gids: KVec<Gid>,
    /// The port's own interface, on RoCE and iWARP.
    pub(crate) interface: Option<Interface>,
    /// The valid P_Keys, in the order of their table. This and the later fields are set only on
    /// InfiniBand.
    pub(crate) pkeys: KVec<u16>,
    pub(crate) lid: u16,
    pub(crate) lmc: u8,
    pub(crate) subnet_timeout: u8,
    pub(crate) sa: SaAddress,
}

impl PortState {
    /// Process context. Fails with `ENODEV` if the port has no supported [`Transport`].
    pub(crate) fn read(device: &Registered<'_>, port: u32) -> Result<Self> {
        let transport = device.transport(port).ok_or(ENODEV)?;
        let mut this = Self::default();
        // SAFETY: The device is registered, and `transport` has checked that it has this port.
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
        // The cached state is enough. On Ethernet, `ib_query_port()` may take the RTNL.
        // SAFETY: The device is registered and has this port, and `state` and `interface` are
        // writable.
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

    /// Reads what only an InfiniBand port has. The caller has checked that the port exists.
    fn read_subnet(&mut self, device: &Registered<'_>, port: u32) -> Result {
        const DEFAULT_PKEY: u16 = 0xffff;
        let (raw, mut attr) = (device.as_ptr(), bindings::ib_port_attr::default());
        // SAFETY: The device is registered and has this port, and `attr` can be written.
        to_result(unsafe { bindings::ib_query_port(raw, port, &mut attr) })?;
        self.active = attr.state == bindings::IB_PORT_ACTIVE;
        self.lid = attr.lid as u16;
        self.lmc = attr.lmc;
        self.subnet_timeout = attr.subnet_timeout;
        self.sa = SaAddress {
            lid: attr.sm_lid as u16,
            sl: attr.sm_sl,
            pkey_index: 0,
            prefix: attr.subnet_prefix,
        };
        let mut index = 0;
        // SAFETY: The device is registered and has this port, and `index` is writable.
        let found = unsafe { bindings::ib_find_cached_pkey(raw, port, DEFAULT_PKEY, &mut index) };
        // A port that is not in the default partition keeps the index 0, as it does in ib_sa.
        if found == 0 {
            self.sa.pkey_index = index;
        }
        for index in 0..attr.pkey_tbl_len.into() {
            let mut pkey = 0;
            // On failure `pkey` stays 0, which is not a valid P_Key and is skipped.
            // SAFETY: The device is registered, the call checks the port and the index, and `pkey`
            // is writable.
            unsafe { bindings::ib_get_cached_pkey(raw, port, index, &mut pkey) };
            if pkey & 0x7fff != 0 && !self.pkeys.contains(&pkey) {
                self.pkeys.push(pkey, GFP_KERNEL)?;
            }
        }
        Ok(())
    }
}

/// One entry of a port's GID table, with its interface if it has one. `None` if the entry is empty
/// or the device has been unregistered.
fn gid_at(device: &Device, port: u32, index: c_int) -> Option<(Gid, Option<Interface>)> {
    let mut interface = bindings::ferry_interface::default();
    let _registered = device.registered()?;
    // SAFETY: `_registered` keeps the GID table from being cleaned up. `rdma_get_gid_attr()` checks
    // the port and the index, and returns an entry that is valid and constant until it is put.
    // `union ib_gid` has the 16 bytes of a `Gid`.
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
        // SAFETY: `device` keeps the port data allocated, and `transport` has checked that the port
        // exists.
        Some(Transport::Roce) => unsafe { bindings::ib_port_gid_count(device.as_ptr(), port) },
        _ => 0,
    };
    (0..count).filter_map(move |index| {
        let (gid, interface) = gid_at(device, port, index)?;
        Some((gid, interface?))
    })
}
