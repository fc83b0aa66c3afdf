// SPDX-License-Identifier: GPL-2.0

//! Endpoints, which is what ibacm calls a port in one of its partitions.

use ferry_netlink::{
    port::{Port, Wire},
    Gid,
};

use super::wire::{Address, EndpointReply};
use crate::{
    formats::{
        hosts::{canonical_address, canonical_name},
        ibacm::Endpoint,
    },
    interfaces::{self, Location},
    setup::Setup,
};

/// The endpoint that a request counts to, from 1, on ports with that number or on all.
pub fn nth(ports: &[Port], index: u8, port_number: u8) -> Option<(&Port, u16)> {
    let ports = ports
        .iter()
        .filter(|port| port.active && port.wire != Wire::Iwarp);
    let ports = ports.filter(|port| port_number == 0 || port.number == u32::from(port_number));
    let mut endpoints = ports.flat_map(|port| {
        let best = port
            .pkeys
            .iter()
            .filter(|&&pkey| port.membership(pkey) == Some(pkey));
        best.map(move |&pkey| (port, pkey))
    });
    endpoints.nth(usize::from(index).checked_sub(1)?)
}

pub fn describe(setup: &Setup, ports: &[Port], port: &Port, pkey: u16) -> EndpointReply {
    let configured = setup
        .endpoints
        .iter()
        .filter(|it| it.pkey_on(port) == Some(pkey));
    let mut names: Vec<_> = configured.map(|endpoint| endpoint.name.clone()).collect();
    if port.is_infiniband() {
        let here = |(_, at): &(_, Location)| at.port == port && at.pkey == Some(pkey);
        let addresses = interfaces::ipoib_addresses(ports).into_iter().filter(here);
        names.extend(addresses.map(|(address, _)| address.to_string()));
    } else {
        names.extend(port.gids.iter().map(|gid| gid.address().to_string()));
    }

    EndpointReply {
        node_guid: port.node_guid,
        port: port.number.try_into().unwrap_or(u8::MAX),
        port_count: port.port_count.try_into().unwrap_or(u8::MAX),
        pkey,
        provider: "ferry".into(),
        names,
    }
}

/// The endpoint that has this address on an interface, or this name in `ibacm_addr.cfg`.
pub fn locate<'a>(setup: &Setup, ports: &'a [Port], address: &Address) -> Option<Location<'a>> {
    let (name, on_interface) = match address {
        Address::Name(name) => (canonical_name(name), None),
        Address::Ip(ip) => (canonical_address(*ip), interfaces::locate(*ip, ports)),
    };
    on_interface.or_else(|| {
        let &(endpoint, port) = Endpoint::named(&setup.endpoints, &name, ports).first()?;
        Some(Location {
            port,
            sgid: port.gid()?,
            pkey: endpoint.pkey_on(port),
            ipoib: None,
        })
    })
}

pub fn locate_gid(ports: &[Port], sgid: Gid) -> Option<Location<'_>> {
    let port = ports.iter().find(|port| port.gids.contains(&sgid))?;
    Some(Location {
        port,
        sgid,
        pkey: None,
        ipoib: None,
    })
}

pub fn locate_lid(ports: &[Port], slid: u16) -> Option<Location<'_>> {
    let has_lid =
        |port: &&Port| port.is_infiniband() && port.lid >> port.lmc == u32::from(slid) >> port.lmc;
    let port = ports.iter().find(has_lid)?;
    Some(Location {
        port,
        sgid: port.gid()?,
        pkey: None,
        ipoib: None,
    })
}

/// Whether a name is this node's, with or without its domain.
pub fn is_hostname(name: &str) -> bool {
    let own = nix::unistd::gethostname().unwrap_or_default();
    let own = canonical_name(&own.to_string_lossy());
    [Some(own.as_str()), own.split('.').next()].contains(&Some(&canonical_name(name)))
}
