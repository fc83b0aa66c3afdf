// SPDX-License-Identifier: GPL-2.0

//! The ports of a node, with the addresses by which peers can dial them.

use super::{
    connection::{transport_code, ConnectionEnds},
    port_rules::PortRules,
};
use crate::{
    os::{
        interface,
        net::Net,
        route::{self, LocalAddress},
    },
    path::{Dest, PortListener, PortView, View},
    proto::{
        msg::{
            hello::Class,
            ports::{Announcement, AnnouncementInputs, Endpoint, PortAddress, TransportCode},
            roles::PortRole,
        },
        path::key::PARTITION,
    },
    rdma::{
        cm::{self, Address},
        port::roce_gids,
        DeviceId, Gid, Transport,
    },
};
use kernel::prelude::*;

/// The length of an InfiniBand subnet's prefix.
const SUBNET_BITS: u8 = 64;

/// One address of a port.
#[derive(Clone, Copy)]
pub(crate) struct LocalPort {
    pub(crate) address: PortAddress,
    pub(crate) device: DeviceId,
    pub(crate) number: u32,
    /// The interface that has the address, or 0 on InfiniBand.
    pub(crate) ifindex: u32,
    pub(crate) role: PortRole,
}

impl LocalPort {
    fn is_on(&self, device: DeviceId, number: u32) -> bool {
        self.device == device && self.number == number
    }
}

/// The addresses of one node's ports, under the node's `ports` mutex. A port's addresses are
/// adjacent in the list.
#[derive(Default)]
pub(super) struct LocalPorts {
    list: KVec<LocalPort>,
    /// The subscription to port events, between the node's start and its stop.
    pub(super) listener: Option<PortListener>,
    /// The list may be out of date, or may become so without an event.
    pub(super) needs_rescan: bool,
    /// The node was given its addresses, so even the link-local addresses are meant for use.
    has_explicit_addrs: bool,
}

/// Collects a new list for [`LocalPorts`].
struct PortScan<'a> {
    net: &'a Net,
    addresses: &'a [LocalAddress],
    rules: &'a PortRules,
    list: KVec<LocalPort>,
}

impl PortScan<'_> {
    fn add(&mut self, port: &PortView, address: Gid, ifindex: u32) -> Result {
        let device = port.device.id();
        let number = port.number;
        let role = self
            .rules
            .role_with_addresses(self.net, self.addresses, port, address, ifindex);
        // Physical ports are numbered from 1, in the order of the scan.
        let physical_port = match self.list.last() {
            Some(last) if last.is_on(device, number) => last.address.physical_port,
            Some(last) => last.address.physical_port.wrapping_add(1),
            None => 1,
        };
        let mut addresses = self.addresses.iter();
        let local = addresses.find(|local| local.address == address && local.ifindex == ifindex);
        let transport = transport_code(port.transport);
        let address = PortAddress {
            endpoint: Endpoint { transport, address },
            active: port.state.active,
            standby: role == PortRole::Standby,
            physical_port,
            prefix_bits: local.map_or(SUBNET_BITS, |local| local.prefix_bits),
        };
        let local_port = LocalPort {
            address,
            device,
            number,
            ifindex,
            role,
        };
        Ok(self.list.push(local_port, GFP_KERNEL)?)
    }

    /// Adds the IP addresses that `is_on_port` accepts: IPv4 first, and link-local IPv6 last.
    fn add_ip(&mut self, port: &PortView, is_on_port: impl Fn(&LocalAddress) -> bool) -> Result {
        let rank = |ip: &Gid| u8::from(ip.to_ip().is_ipv6()) + u8::from(ip.is_link_local());
        for wanted in 0..=2 {
            for local in self.addresses {
                if rank(&local.address) == wanted && is_on_port(local) {
                    self.add(port, local.address, local.ifindex)?;
                }
            }
        }
        Ok(())
    }

    /// Adds all of a port's addresses. Only in the initial namespace can a node listen for a GID,
    /// or on every iWARP address.
    fn add_all(&mut self, port: &PortView) -> Result {
        let net = self.net;
        let state = &port.state;
        match (port.transport, state.interface, state.gids.first()) {
            (Transport::InfiniBand, _, Some(&gid)) if net.is_initial() => self.add(port, gid, 0),
            (Transport::Iwarp, Some(own), _) if net.is_initial() && own.net == net.id() => {
                self.add_ip(port, |ip| interface::is_on(net, ip.ifindex, own.index))
            }
            (Transport::Roce, ..) => {
                let mut gids = KVec::new();
                for (gid, interface) in roce_gids(&port.device, port.number) {
                    if interface.net == net.id() {
                        gids.push((gid, interface.index), GFP_KERNEL)?;
                    }
                }
                self.add_ip(port, |ip| gids.contains(&(ip.address, ip.ifindex)))
            }
            _ => Ok(()),
        }
    }

    /// Adds `addr`, which the node was given, if it is an address of `port`.
    fn add_given(&mut self, port: &PortView, addr: &Dest) -> Result {
        let Some(address) = addr.address() else {
            return Ok(());
        };
        let net = self.net;
        let is_in_zone = |ifindex| [0, ifindex].contains(&addr.zone());
        let ifindex = match port.transport {
            Transport::InfiniBand | Transport::Roce if !port.state.gids.contains(&address) => None,
            Transport::InfiniBand => (addr.zone() == 0).then_some(0),
            Transport::Roce => roce_gids(&port.device, port.number)
                .filter(|(gid, interface)| *gid == address && interface.net == net.id())
                .map(|(_, interface)| interface.index)
                .find(|&ifindex| is_in_zone(ifindex)),
            Transport::Iwarp => {
                let is_on_port = |&ifindex: &u32| {
                    let source = Address::from_gid(address, 0, ifindex);
                    cm::local_port(net, ifindex, &source, Transport::Iwarp).is_ok_and(
                        |(device, number)| device.id() == port.device.id() && number == port.number,
                    )
                };
                let addresses = self.addresses.iter();
                let matching =
                    addresses.filter(|ip| ip.address == address && is_in_zone(ip.ifindex));
                matching.map(|ip| ip.ifindex).find(is_on_port)
            }
        };
        ifindex.map_or(Ok(()), |ifindex| self.add(port, address, ifindex))
    }
}

/// Finds the ports that have `addrs`. If `addrs` is empty, finds every port's addresses in `net`.
pub(super) fn scan_ports(
    view: &View,
    net: &Net,
    addrs: &[Dest],
    rules: &PortRules,
) -> Result<KVec<LocalPort>> {
    let addresses = route::local_addresses(net)?;
    let mut scan = PortScan {
        net,
        addresses: &addresses,
        rules,
        list: KVec::new(),
    };
    for port in view.ports().filter(|port| port.is_visible_in(net.id())) {
        if addrs.is_empty() {
            scan.add_all(port)?;
        }
        for addr in addrs {
            scan.add_given(port, addr)?;
        }
    }
    Ok(scan.list)
}

impl LocalPorts {
    /// Returns whether a port event has arrived since the last call.
    pub(super) fn take_changed(&mut self) -> bool {
        self.listener
            .as_mut()
            .is_some_and(PortListener::take_change)
    }

    /// Rebuilds the list. Returns whether an address, its state or its role has changed.
    pub(super) fn rescan(
        &mut self,
        view: &View,
        net: &Net,
        addrs: &[Dest],
        rules: &PortRules,
    ) -> bool {
        let Ok(list) = scan_ports(view, net, addrs, rules) else {
            self.needs_rescan = true;
            return false;
        };
        // An iWARP port has no GID table, so no event reports its new addresses.
        let may_gain_address = list.len() < addrs.len() || (addrs.is_empty() && net.is_initial());
        // Nor does an event report an IPoIB address, which may decide the role of its port.
        let changes_silently = |port: &PortView| match port.transport {
            Transport::InfiniBand => !rules.is_empty(),
            Transport::Roce => false,
            Transport::Iwarp => may_gain_address,
        };
        self.needs_rescan = view.ports().any(changes_silently);
        self.has_explicit_addrs = !addrs.is_empty();
        let old = core::mem::replace(&mut self.list, list);
        let state = |port: &LocalPort| (port.address, port.role);
        !self.list.iter().map(state).eq(old.iter().map(state))
    }

    /// The addresses that the rules allow lanes on.
    fn usable(&self) -> impl Iterator<Item = &PortAddress> + Clone {
        let ports = self.list.iter().filter(|port| port.role != PortRole::Never);
        ports.map(|port| &port.address)
    }

    /// The GIDs of the InfiniBand ports that may have lanes.
    pub(super) fn usable_gids(&self) -> impl Iterator<Item = Gid> + '_ {
        self.usable()
            .filter(|port| port.endpoint.transport == TransportCode::INFINIBAND)
            .map(|port| port.endpoint.address)
    }

    /// Chooses the addresses to announce to the peer of a session in `class`.
    pub(super) fn announcement(&self, class: Class, inputs: &AnnouncementInputs) -> Announcement {
        // Only InfiniBand has other partitions than the default.
        let is_default_partition = [0, PARTITION].contains(&(class.pkey & PARTITION));
        // Every interface has a link-local address, whether or not it is meant for RDMA.
        let mut lanes = inputs.lanes.iter().flatten();
        let wants_scoped = self.has_explicit_addrs || lanes.any(|pair| pair.own.is_scoped());
        let addresses = self.usable().filter(move |port| {
            (wants_scoped || !port.endpoint.is_scoped())
                && (is_default_partition || port.endpoint.transport == TransportCode::INFINIBAND)
        });
        Announcement::choose(addresses, inputs)
    }

    pub(super) fn find(&self, endpoint: &Endpoint) -> Option<LocalPort> {
        let mut ports = self.list.iter().copied();
        ports.find(|port| port.address.endpoint == *endpoint)
    }

    /// Whether another physical port has the address of `port`, so that the route has to choose.
    pub(super) fn is_shared(&self, port: &LocalPort) -> bool {
        let own = port.address;
        let shares = |other: PortAddress| {
            other.endpoint == own.endpoint && other.physical_port != own.physical_port
        };
        !own.endpoint.is_scoped() && self.list.iter().any(|other| shares(other.address))
    }

    /// The address and the physical port's number for this end's Challenge.
    ///
    /// The address is the connection's own if the list has it, or else the port's first address
    /// that is not link-local. Failing both, it is the connection's own, with the number 0.
    pub(super) fn endpoint_of(&self, ends: &ConnectionEnds) -> (Endpoint, u8) {
        let own = ends.pair.own;
        self.list
            .iter()
            .filter(|port| port.is_on(ends.device, ends.port))
            .map(|port| port.address)
            .filter(|port| port.endpoint == own || !port.endpoint.is_scoped())
            .min_by_key(|port| port.endpoint != own)
            .map_or((own, 0), |port| (port.endpoint, port.physical_port))
    }
}
