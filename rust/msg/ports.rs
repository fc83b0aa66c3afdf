// SPDX-License-Identifier: GPL-2.0

//! The ports of a node, with the addresses by which peers can dial them.

use super::transport::{address_of, medium_of, Ends};
use crate::{
    os::{
        net::Net,
        route::{self, LocalAddress},
    },
    path::{Dest, PortChanges, PortView, View},
    proto::{
        msg::{
            hello::Class,
            ports::{Announcement, Endpoint, Grounds, Medium, PortAddress},
        },
        path::key::PARTITION,
    },
    rdma::{
        cm::{self, Address},
        port::roce_gids,
        DeviceId, Gid, Name, Wire,
    },
};
use core::net::IpAddr;
use kernel::prelude::*;

/// The prefix of an InfiniBand subnet.
const SUBNET_BITS: u8 = 64;

/// One address of a port.
#[derive(Clone, Copy)]
pub(crate) struct Port {
    address: PortAddress,
    pub(super) device: DeviceId,
    pub(crate) name: Name,
    pub(crate) number: u32,
}

#[derive(Default)]
pub(super) struct Ports {
    list: KVec<Port>,
    /// Absent before the node starts, and once it stops.
    pub(super) changes: Option<PortChanges>,
    /// The list may change with no event to tell of it.
    pub(super) is_incomplete: bool,
}

/// Collects a new list for [`Ports`].
struct Survey<'a> {
    net: &'a Net,
    addresses: &'a [LocalAddress],
    list: KVec<Port>,
}

impl Survey<'_> {
    fn add(&mut self, port: &PortView, address: Gid) -> Result {
        let (device, number) = (port.device.id(), port.number);
        let physical = match self.list.last() {
            Some(last) if (last.device, last.number) == (device, number) => last.address.physical,
            last => last.map_or(1, |it| it.address.physical.wrapping_add(1)),
        };
        let local = self.addresses.iter().find(|it| it.address == address);
        let address = PortAddress {
            endpoint: Endpoint {
                medium: medium_of(port.wire),
                address,
            },
            active: port.state.active,
            physical,
            prefix_bits: local.map_or(SUBNET_BITS, |it| it.prefix_bits),
        };
        let name = port.device.name();
        Ok(self.list.push(
            Port {
                address,
                device,
                name,
                number,
            },
            GFP_KERNEL,
        )?)
    }

    /// Adds the IP addresses that `is_own` accepts, those of IPv4 first.
    fn add_ip(&mut self, port: &PortView, is_own: impl Fn(&LocalAddress) -> bool) -> Result {
        for wants_ipv4 in [true, false] {
            for local in self.addresses {
                let ip = local.address.to_ip();
                let is_scoped = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
                if ip.is_ipv4() == wants_ipv4 && !is_scoped && is_own(local) {
                    self.add(port, local.address)?;
                }
            }
        }
        Ok(())
    }

    /// Only in the initial namespace can a node listen for a GID, or on every iWARP address.
    fn add_any(&mut self, port: &PortView) -> Result {
        let (net, is_initial) = (self.net.id(), self.net.is_initial());
        match (port.wire, port.state.interface, port.state.gids.first()) {
            (Wire::InfiniBand, _, Some(&gid)) if is_initial => self.add(port, gid),
            (Wire::Iwarp, Some(own), _) if is_initial && own.net == net => self
                .add_ip(port, |it| {
                    [it.ifindex, it.real_ifindex].contains(&own.index)
                }),
            (Wire::Roce, ..) => {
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
        let (Some(address), net) = (address_of(addr), self.net) else {
            return Ok(());
        };
        let has_it = match port.wire {
            Wire::InfiniBand => port.state.gids.contains(&address),
            Wire::Roce => {
                let mut gids = roce_gids(&port.device, port.number);
                port.state.gids.contains(&address)
                    && gids.any(|(gid, it)| gid == address && it.net == net.id())
            }
            Wire::Iwarp => {
                let found = cm::local_port(net, &Address::from_gid(address, 0, 0), Wire::Iwarp);
                found.is_ok_and(|(device, number)| {
                    (device.id(), number) == (port.device.id(), port.number)
                })
            }
        };
        match has_it {
            true => self.add(port, address),
            false => Ok(()),
        }
    }
}

impl Ports {
    /// Takes the events that have come. Returns whether it is worth looking at the ports again.
    pub(super) fn have_changed(&mut self) -> bool {
        self.changes.as_mut().is_some_and(PortChanges::take)
    }

    /// Finds the ports that have `addrs`, or with none all that have an address in `net`. Returns
    /// whether peers have to be told.
    pub(super) fn survey(&mut self, view: &View, net: &Net, addrs: &[Dest]) -> bool {
        let mut ports = view.ports().filter(|port| port.is_visible_in(net.id()));
        let found = route::local_addresses(net).and_then(|addresses| {
            let mut survey = Survey {
                net,
                addresses: &addresses,
                list: KVec::new(),
            };
            ports.try_for_each(|port| match addrs {
                [] => survey.add_any(port),
                _ => addrs
                    .iter()
                    .try_for_each(|addr| survey.add_named(port, addr)),
            })?;
            Ok(survey.list)
        });
        let Ok(list) = found else {
            self.is_incomplete = true;
            return false;
        };
        // An iWARP port has no GID table, whose events would tell of a new address.
        let may_gain = list.len() < addrs.len() || (addrs.is_empty() && net.is_initial());
        self.is_incomplete = may_gain && view.ports().any(|it| it.wire == Wire::Iwarp);
        let old = core::mem::replace(&mut self.list, list);
        !self.addresses().eq(old.iter().map(|it| &it.address))
    }

    fn addresses(&self) -> impl Iterator<Item = &PortAddress> + Clone {
        self.list.iter().map(|it| &it.address)
    }

    /// What to tell the peer of a session. Only InfiniBand has partitions.
    pub(super) fn announcement(&self, class: Class, grounds: &Grounds) -> Announcement {
        let is_default = [0, PARTITION].contains(&(class.pkey & PARTITION));
        let suits = move |it: &&PortAddress| is_default || it.endpoint.medium == Medium::INFINIBAND;
        Announcement::choose(self.addresses().filter(suits), grounds)
    }

    pub(super) fn find(&self, endpoint: &Endpoint) -> Option<Port> {
        self.list
            .iter()
            .find(|it| it.address.endpoint == *endpoint)
            .copied()
    }

    /// The name of the port at this end of a connection, and its number among the physical ports.
    pub(super) fn endpoint_of(&self, ends: &Ends) -> (Endpoint, u8) {
        let is_same = |port: &&Port| (port.device, port.number) == (ends.device, ends.port);
        let same = self.list.iter().filter(is_same).map(|port| port.address);
        same.min_by_key(|it| it.endpoint != ends.pair.own)
            .map_or((ends.pair.own, 0), |it| (it.endpoint, it.physical))
    }
}
