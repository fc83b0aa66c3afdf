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

/// The prefix of an InfiniBand subnet.
const SUBNET_BITS: u8 = 64;

/// One address of a port.
#[derive(Clone, Copy)]
pub(crate) struct LocalPort {
    pub(crate) address: PortAddress,
    pub(crate) device: DeviceId,
    pub(crate) number: u32,
    /// 0 on InfiniBand.
    pub(crate) ifindex: u32,
    pub(crate) role: PortRole,
}

#[derive(Default)]
pub(super) struct LocalPorts {
    list: KVec<LocalPort>,
    /// Absent before the node starts, and once it stops.
    pub(super) listener: Option<PortListener>,
    /// The list may change with no event to tell of it.
    pub(super) is_incomplete: bool,
    /// The node was given its addresses, so even link-local ones are meant.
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
        let (device, number) = (port.device.id(), port.number);
        let role = self
            .rules
            .role_with_addresses(self.net, self.addresses, port, address, ifindex);
        let physical = match self.list.last() {
            Some(last) if (last.device, last.number) == (device, number) => {
                last.address.physical_port
            }
            last => last.map_or(1, |it| it.address.physical_port.wrapping_add(1)),
        };
        let local = self
            .addresses
            .iter()
            .find(|it| (it.address, it.ifindex) == (address, ifindex));
        let address = PortAddress {
            endpoint: Endpoint {
                transport: transport_code(port.transport),
                address,
            },
            active: port.state.active,
            standby: role == PortRole::Standby,
            physical_port: physical,
            prefix_bits: local.map_or(SUBNET_BITS, |it| it.prefix_bits),
        };
        Ok(self.list.push(
            LocalPort {
                address,
                device,
                number,
                ifindex,
                role,
            },
            GFP_KERNEL,
        )?)
    }

    /// Adds the IP addresses that `is_own` accepts: those of IPv4 first, and link-local ones last.
    fn add_ip(&mut self, port: &PortView, is_own: impl Fn(&LocalAddress) -> bool) -> Result {
        let rank = |it: &Gid| u8::from(it.to_ip().is_ipv6()) + u8::from(it.is_link_local());
        for wanted in 0..=2 {
            for local in self
                .addresses
                .iter()
                .filter(|it| rank(&it.address) == wanted && is_own(it))
            {
                self.add(port, local.address, local.ifindex)?;
            }
        }
        Ok(())
    }

    /// Only in the initial namespace can a node listen for a GID, or on every iWARP address.
    fn add_any(&mut self, port: &PortView) -> Result {
        let (net, is_initial) = (self.net.id(), self.net.is_initial());
        match (
            port.transport,
            port.state.interface,
            port.state.gids.first(),
        ) {
            (Transport::InfiniBand, _, Some(&gid)) if is_initial => self.add(port, gid, 0),
            (Transport::Iwarp, Some(own), _) if is_initial && own.net == net => {
                let net = self.net;
                self.add_ip(port, |it| interface::is_on(net, it.ifindex, own.index))
            }
            (Transport::Roce, ..) => {
                let mut gids = KVec::new();
                for (gid, on) in roce_gids(&port.device, port.number).filter(|it| it.1.net == net) {
                    gids.push((gid, on.index), GFP_KERNEL)?;
                }
                self.add_ip(port, |it| gids.contains(&(it.address, it.ifindex)))
            }
            _ => Ok(()),
        }
    }

    fn add_named(&mut self, port: &PortView, addr: &Dest) -> Result {
        let (Some(address), net) = (addr.address(), self.net) else {
            return Ok(());
        };
        let is_in_zone = |ifindex| [0, ifindex].contains(&addr.zone());
        let ifindex = match port.transport {
            Transport::InfiniBand => {
                (addr.zone() == 0 && port.state.gids.contains(&address)).then_some(0)
            }
            Transport::Roce if !port.state.gids.contains(&address) => None,
            Transport::Roce => roce_gids(&port.device, port.number)
                .find(|(gid, it)| *gid == address && it.net == net.id() && is_in_zone(it.index))
                .map(|(_, it)| it.index),
            Transport::Iwarp => {
                let is_on_port = |ifindex: &u32| {
                    let found = cm::local_port(
                        (net, *ifindex),
                        &Address::from_gid(address, 0, *ifindex),
                        Transport::Iwarp,
                    );
                    found.is_ok_and(|(device, number)| {
                        (device.id(), number) == (port.device.id(), port.number)
                    })
                };
                let local = self
                    .addresses
                    .iter()
                    .filter(|it| it.address == address && is_in_zone(it.ifindex));
                local.map(|it| it.ifindex).find(is_on_port)
            }
        };
        ifindex.map_or(Ok(()), |ifindex| self.add(port, address, ifindex))
    }
}

/// Finds the ports that have `addrs`, or with none all that have an address in `net`.
pub(super) fn scan_ports(
    view: &View,
    net: &Net,
    addrs: &[Dest],
    rules: &PortRules,
) -> Result<KVec<LocalPort>> {
    let addresses = route::local_addresses(net)?;
    let mut survey = PortScan {
        net,
        addresses: &addresses,
        rules,
        list: KVec::new(),
    };
    for port in view.ports().filter(|port| port.is_visible_in(net.id())) {
        match addrs {
            [] => survey.add_any(port),
            _ => addrs
                .iter()
                .try_for_each(|addr| survey.add_named(port, addr)),
        }?;
    }
    Ok(survey.list)
}

impl LocalPorts {
    /// Takes the events that have come. Returns whether it is worth looking at the ports again.
    pub(super) fn take_changed(&mut self) -> bool {
        self.listener
            .as_mut()
            .is_some_and(PortListener::take_change)
    }

    /// Makes the list anew. Returns whether peers have to be told.
    pub(super) fn rescan(
        &mut self,
        view: &View,
        net: &Net,
        addrs: &[Dest],
        rules: &PortRules,
    ) -> bool {
        let Ok(list) = scan_ports(view, net, addrs, rules) else {
            self.is_incomplete = true;
            return false;
        };
        // An iWARP port has no GID table, whose events would tell of a new address.
        let may_gain = list.len() < addrs.len() || (addrs.is_empty() && net.is_initial());
        // Nor does any event tell of an address on IPoIB, which may decide its port's role.
        let is_in_flux = |port: &PortView| match port.transport {
            Transport::InfiniBand => !rules.is_empty(),
            Transport::Roce => false,
            Transport::Iwarp => may_gain,
        };
        (self.is_incomplete, self.has_explicit_addrs) =
            (view.ports().any(is_in_flux), !addrs.is_empty());
        let old = core::mem::replace(&mut self.list, list);
        let essence = |it: &LocalPort| (it.address, it.role);
        !self.list.iter().map(essence).eq(old.iter().map(essence))
    }

    fn usable(&self) -> impl Iterator<Item = &LocalPort> + Clone {
        self.list.iter().filter(|it| it.role != PortRole::Never)
    }

    /// The GIDs of the InfiniBand ports that may have lanes.
    pub(super) fn usable_gids(&self) -> impl Iterator<Item = Gid> + '_ {
        let endpoints = self.usable().map(|it| it.address.endpoint);
        endpoints
            .filter(|it| it.transport == TransportCode::INFINIBAND)
            .map(|it| it.address)
    }

    /// What to tell the peer of a session. Only InfiniBand has partitions.
    pub(super) fn announcement(&self, class: Class, inputs: &AnnouncementInputs) -> Announcement {
        let is_default = [0, PARTITION].contains(&(class.pkey & PARTITION));
        let suits = move |it: &&PortAddress| {
            is_default || it.endpoint.transport == TransportCode::INFINIBAND
        };
        // Every interface has a link-local address, whether or not it is meant for RDMA.
        let wants_scoped =
            self.has_explicit_addrs || inputs.lanes.iter().flatten().any(|it| it.own.is_scoped());
        let addresses = self
            .usable()
            .map(|it| &it.address)
            .filter(move |it| wants_scoped || !it.endpoint.is_scoped());
        Announcement::choose(addresses.filter(suits), inputs)
    }

    pub(super) fn find(&self, endpoint: &Endpoint) -> Option<LocalPort> {
        self.list
            .iter()
            .find(|it| it.address.endpoint == *endpoint)
            .copied()
    }

    /// Whether several physical ports have an address, so that the route has to choose among them.
    pub(super) fn is_shared(&self, port: &LocalPort) -> bool {
        let (own, mut others) = (port.address, self.list.iter().map(|it| it.address));
        !own.endpoint.is_scoped()
            && others.any(|it| it.endpoint == own.endpoint && it.physical_port != own.physical_port)
    }

    /// The name of the port at this end of a connection, and its number among the physical ports.
    pub(super) fn endpoint_of(&self, ends: &ConnectionEnds) -> (Endpoint, u8) {
        let is_same = |port: &&LocalPort| (port.device, port.number) == (ends.device, ends.port);
        let same = self.list.iter().filter(is_same).map(|port| port.address);
        same.filter(|it| it.endpoint == ends.pair.own || !it.endpoint.is_scoped())
            .min_by_key(|it| it.endpoint != ends.pair.own)
            .map_or((ends.pair.own, 0), |it| (it.endpoint, it.physical_port))
    }
}
