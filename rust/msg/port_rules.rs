// SPDX-License-Identifier: GPL-2.0

//! What the admin's rules make of one address of a port.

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
    /// A GID on InfiniBand.
    pub(crate) address: Gid,
    pub(crate) ifindex: u32,
}

/// The text of the rules, which has passed [`roles::check`]. A clone shares it.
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

    /// An InfiniBand port has the interfaces and addresses of IPoIB that are among `addresses`.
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
                pattern.matches(name.split(|&it| it == 0).next().unwrap_or_default())
            })
        };
        let ipoib = || {
            addresses.iter().filter(|it| {
                port.transport == Transport::InfiniBand && port.state.gids.contains(&it.port_gid)
            })
        };
        // The port's own interface stands for the VLANs and the bond above it.
        let own = port
            .state
            .interface
            .filter(|it| it.net == net.id())
            .map_or(0, |it| it.index);
        roles::role_by(self.text(), |selector| match selector {
            Selector::All => true,
            Selector::Device(name, number) => {
                name.matches(port.device.name().as_bytes())
                    && number.is_none_or(|it| it == port.number)
            }
            Selector::Interface(name) => {
                is_named(name, ifindex)
                    || is_named(name, own)
                    || ipoib().any(|it| is_named(name, it.ifindex))
            }
            Selector::Subnet(first, last) => {
                let subnet = *first..=*last;
                subnet.contains(&address) || ipoib().any(|it| subnet.contains(&it.address))
            }
        })
    }

    pub(super) fn role_of(&self, net: &Net, view: &View, end: &LocalEnd) -> Result<PortRole> {
        let port = view.port_at(end.device, end.port).ok_or(ENODEV)?;
        let addresses = match port.transport == Transport::InfiniBand && !self.is_empty() {
            true => route::local_addresses(net)?,
            false => KVVec::new(),
        };
        // The role of an InfiniBand port is that of the GID which it announces.
        let first = port
            .state
            .gids
            .first()
            .filter(|_| port.transport == Transport::InfiniBand);
        let (address, ifindex) = first.map_or((end.address, end.ifindex), |&gid| (gid, 0));
        Ok(self.role_with_addresses(net, &addresses, port, address, ifindex))
    }
}
