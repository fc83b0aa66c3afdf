// SPDX-License-Identifier: GPL-2.0

//! Applying the admin's port rules, which give each address of a port a [`PortRole`].

use crate::{
    os::{
        interface,
        net::Net,
        route::{self, LocalAddress},
    },
    path::{PortView, View},
    proto::msg::roles::{self, NamePattern, PortRole, Selector},
    rdma::{DeviceId, Gid, Transport},
};
use kernel::{prelude::*, sync::Arc};

/// The local end of a path or a lane.
#[derive(Clone, Copy)]
pub(crate) struct LocalEnd {
    pub(crate) device: DeviceId,
    pub(crate) port: u32,
    /// A GID on InfiniBand, and otherwise an IP address.
    pub(crate) address: Gid,
    pub(crate) ifindex: u32,
}

/// The text of the rules, which has passed [`roles::check`]. It never changes and clones share it,
/// so a clone can be used without the policy's lock.
#[derive(Clone)]
pub(crate) struct PortRules(Arc<KVec<u8>>);

impl PortRules {
    pub(crate) fn new(mut bytes: impl Iterator<Item = u8>) -> Result<Self> {
        let mut text = KVec::new();
        bytes.try_for_each(|byte| text.push(byte, GFP_KERNEL))?;
        Ok(Self(Arc::new(text, GFP_KERNEL)?))
    }

    pub(crate) fn text(&self) -> &str {
        core::str::from_utf8(&self.0).unwrap_or_default()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The role of `address` on `port`. `addresses` are the namespace's IP addresses. A rule also
    /// matches an InfiniBand port by the IPoIB interfaces and addresses among them.
    pub(super) fn role_with_addresses(
        &self,
        net: &Net,
        addresses: &[LocalAddress],
        port: &PortView,
        address: Gid,
        ifindex: u32,
    ) -> PortRole {
        if !port.device.has_kernel_rc() {
            return PortRole::Never;
        }
        let is_named = |pattern: &NamePattern<'_>, index| {
            interface::name(net, index).is_some_and(|name| {
                pattern.matches(name.split(|&byte| byte == 0).next().unwrap_or_default())
            })
        };
        let is_ipoib = |ip: &&LocalAddress| {
            port.transport == Transport::InfiniBand && port.state.gids.contains(&ip.port_gid)
        };
        let ipoib = || addresses.iter().filter(is_ipoib);
        // A rule for the port's own interface also covers the VLANs and the bond above it.
        let own_ifindex = match port.state.interface {
            Some(own) if own.net == net.id() => own.index,
            _ => 0,
        };
        roles::role_by(self.text(), |selector| match selector {
            Selector::All => true,
            Selector::Device(name, number) => {
                name.matches(port.device.name().as_bytes())
                    && number.is_none_or(|wanted| wanted == port.number)
            }
            Selector::Interface(name) => {
                is_named(name, ifindex)
                    || is_named(name, own_ifindex)
                    || ipoib().any(|ip| is_named(name, ip.ifindex))
            }
            Selector::Subnet(first, last) => {
                let subnet = *first..=*last;
                subnet.contains(&address) || ipoib().any(|ip| subnet.contains(&ip.address))
            }
        })
    }

    /// The role of the local end of a path or a lane. It may sleep.
    pub(super) fn role_of(&self, net: &Net, view: &View, end: &LocalEnd) -> Result<PortRole> {
        let port = view.port_at(end.device, end.port).ok_or(ENODEV)?;
        let is_infiniband = port.transport == Transport::InfiniBand;
        let mut addresses = KVVec::new();
        if is_infiniband && !self.is_empty() {
            addresses = route::local_addresses(net)?;
        }
        // An InfiniBand port has the role of its first GID, which is the GID that it announces.
        let (address, ifindex) = match port.state.gids.first() {
            Some(&gid) if is_infiniband => (gid, 0),
            _ => (end.address, end.ifindex),
        };
        Ok(self.role_with_addresses(net, &addresses, port, address, ifindex))
    }
}
