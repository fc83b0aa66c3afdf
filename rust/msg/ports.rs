// SPDX-License-Identifier: GPL-2.0

//! The ports of a node, each with the address by which peers are to dial it.

use super::wire::{medium_of, Ends};
use crate::{
    os::{net::Net, route},
    path::{Dest, EventKind, Feed, PortView, View},
    proto::{
        msg::{
            hello::Class,
            ports::{Announcement, Endpoint, Medium},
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

#[derive(Clone, Copy)]
pub(crate) struct Port {
    pub(super) endpoint: Endpoint,
    pub(super) device: DeviceId,
    pub(crate) name: Name,
    pub(crate) number: u32,
    active: bool,
    /// Of a RoCE port's interfaces, each of which is announced. Otherwise 0.
    ifindex: u32,
}

impl Port {
    fn new(port: &PortView, address: Gid, ifindex: u32) -> Self {
        let medium = medium_of(port.wire);
        Self {
            endpoint: Endpoint { medium, address },
            device: port.device.id(),
            name: port.device.name(),
            number: port.number,
            active: port.state.active,
            ifindex,
        }
    }
}

#[derive(Default)]
pub(super) struct Ports {
    list: KVec<Port>,
    /// Absent before the node starts, and once it stops.
    pub(super) feed: Option<Feed>,
    /// The list may lack something of which no event will tell.
    pub(super) is_incomplete: bool,
}

impl Ports {
    /// Takes the events that have come. Returns whether it is worth looking at the ports again.
    pub(super) fn have_changed(&mut self) -> bool {
        use EventKind::{GidChanged, PortActive, PortAdded, PortDown, PortRemoved};
        let matters = |kind| {
            matches!(
                kind,
                PortAdded | PortRemoved | PortActive | PortDown | GidChanged
            )
        };
        let events = self.feed.iter_mut().flatten();
        events.fold(false, |any, event| {
            any | event.map_or(true, |it| matters(it.kind))
        })
    }

    /// Finds the ports that have `addrs`, or with none all that have an address in `net`.
    pub(super) fn survey(&mut self, view: &View, net: &Net, addrs: &[Dest]) {
        let mut found = Self::default();
        let mut ports = view.ports().filter(|port| port.is_visible_in(net.id()));
        let result = ports.try_for_each(|port| match addrs {
            [] => found.add_any(port, net),
            _ => addrs
                .iter()
                .try_for_each(|addr| found.add_named(port, net, addr)),
        });
        // An iWARP port has no GID table, whose events would tell of a new address.
        let is_lacking =
            found.list.len() < addrs.len() && view.ports().any(|it| it.wire == Wire::Iwarp);
        self.is_incomplete = found.is_incomplete || is_lacking || result.is_err();
        if result.is_ok() {
            self.list = found.list;
        }
    }

    fn add(&mut self, port: Port) -> Result {
        Ok(self.list.push(port, GFP_KERNEL)?)
    }

    /// Only in the initial namespace can a node listen for a GID, or on every iWARP address.
    fn add_any(&mut self, port: &PortView, net: &Net) -> Result {
        let address = match (port.wire, port.state.interface) {
            (Wire::Roce, _) => return self.add_interfaces(port, net),
            (Wire::InfiniBand, _) if net.is_initial() => port.state.gids.first().copied(),
            (Wire::Iwarp, Some(interface)) if net.is_initial() && interface.net == net.id() => {
                let address = route::interface_address(net, interface.index);
                self.is_incomplete |= address.is_none();
                address
            }
            _ => None,
        };
        address.map_or(Ok(()), |address| self.add(Port::new(port, address, 0)))
    }

    /// One address for each interface of a RoCE port: the first of IPv4, or else of IPv6.
    fn add_interfaces(&mut self, port: &PortView, net: &Net) -> Result {
        let start = self.list.len();
        for (gid, interface) in roce_gids(&port.device, port.number) {
            let is_scoped = matches!(gid.to_ip(), IpAddr::V6(ip) if ip.is_unicast_link_local());
            if interface.net != net.id() || is_scoped {
                continue;
            }
            let mut added = self.list.iter_mut().skip(start);
            match added.find(|it| it.ifindex == interface.index) {
                Some(it) if it.endpoint.address.to_ip().is_ipv4() || gid.to_ip().is_ipv6() => {}
                Some(it) => it.endpoint.address = gid,
                None => self.add(Port::new(port, gid, interface.index))?,
            }
        }
        Ok(())
    }

    fn add_named(&mut self, port: &PortView, net: &Net, addr: &Dest) -> Result {
        let address = match addr {
            Dest::Gid(gid) => *gid,
            Dest::Ip(ip) => Gid::from(*ip),
            Dest::Name(_) => return Ok(()),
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
            true => self.add(Port::new(port, address, 0)),
            false => Ok(()),
        }
    }

    /// What to tell the peer of a session. Only InfiniBand has partitions.
    pub(super) fn announcement(&self, class: Class, listens_on: u16) -> Announcement {
        let is_default = [0, PARTITION].contains(&(class.pkey & PARTITION));
        let suits = |port: &&Port| is_default || port.endpoint.medium == Medium::INFINIBAND;
        let mut announcement = Announcement::default();
        announcement.listens_on = listens_on;
        // If there is no room for all, those that work come first.
        for active in [true, false] {
            for port in self
                .list
                .iter()
                .filter(suits)
                .filter(|it| it.active == active)
            {
                announcement.add(port.endpoint, active);
            }
        }
        announcement
    }

    pub(super) fn find(&self, endpoint: &Endpoint) -> Option<Port> {
        self.list
            .iter()
            .find(|it| it.endpoint == *endpoint)
            .copied()
    }

    /// The name of the port at this end of a connection, whichever of its addresses that has.
    pub(super) fn endpoint_of(&self, ends: &Ends) -> Endpoint {
        let is_same = |port: &&Port| (port.device, port.number) == (ends.device, ends.port);
        let same = self.list.iter().filter(is_same).map(|port| port.endpoint);
        same.min_by_key(|it| *it != ends.pair.own)
            .unwrap_or(ends.pair.own)
    }
}
