// SPDX-License-Identifier: GPL-2.0

//! Endpoints, which is what ibacm calls a port in one of its partitions.

use ferry_netlink::{Gid, Port, Transport};

use super::message::{AcmAddress, EndpointReply};
use crate::{
    formats::{
        hosts::{canonical_address, canonical_name},
        ibacm::Endpoint,
    },
    interfaces::{self, Location},
    setup::Setup,
};

/// The endpoint with this `index`, as its port and P_Key. Indices start at 1, and run over the
/// ports that have `port_number`, or over all ports if that is 0.
pub fn nth(ports: &[Port], index: u8, port_number: u8) -> Option<(&Port, u16)> {
    let is_usable = |port: &&Port| port.active && port.transport != Transport::Iwarp;
    let has_number = |port: &&Port| port_number == 0 || port.number == u32::from(port_number);
    let ports = ports.iter().filter(is_usable).filter(has_number);
    let mut endpoints = ports.flat_map(|port| {
        // A port that is both a full and a limited member of a partition is one endpoint.
        let is_best = |&&pkey: &&u16| port.membership(pkey) == Some(pkey);
        let best = port.pkeys.iter().filter(is_best);
        best.map(move |&pkey| (port, pkey))
    });
    endpoints.nth(usize::from(index).checked_sub(1)?)
}

/// What `ib_acme -e` shows of an endpoint, with its names and addresses.
pub fn describe(setup: &Setup, ports: &[Port], port: &Port, pkey: u16) -> EndpointReply {
    let is_here = |endpoint: &&Endpoint| endpoint.pkey_on(port) == Some(pkey);
    let configured = setup.endpoints.iter().filter(is_here);
    let mut names: Vec<_> = configured.map(|endpoint| endpoint.name.clone()).collect();
    if port.is_infiniband() {
        let mut addresses = interfaces::ipoib_addresses(ports);
        addresses.retain(|(_, location)| location.port == port && location.pkey == Some(pkey));
        names.extend(addresses.iter().map(|(address, _)| address.to_string()));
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
pub fn locate<'a>(setup: &Setup, ports: &'a [Port], address: &AcmAddress) -> Option<Location<'a>> {
    let (name, on_interface) = match address {
        AcmAddress::Name(name) => (canonical_name(name), None),
        AcmAddress::Ip(ip) => (canonical_address(*ip), interfaces::locate(*ip, ports)),
    };
    on_interface.or_else(|| {
        let &(endpoint, port) = Endpoint::named(&setup.endpoints, &name, ports).first()?;
        Some(Location {
            pkey: endpoint.pkey_on(port),
            ..Location::new(port, port.gid()?)
        })
    })
}

pub fn locate_gid(ports: &[Port], sgid: Gid) -> Option<Location<'_>> {
    let port = ports.iter().find(|port| port.gids.contains(&sgid))?;
    Some(Location::new(port, sgid))
}

/// Finds the InfiniBand port that has `slid` among its 2^LMC LIDs.
pub fn locate_lid(ports: &[Port], slid: u16) -> Option<Location<'_>> {
    let has_lid =
        |port: &&Port| port.is_infiniband() && port.lid >> port.lmc == u32::from(slid) >> port.lmc;
    let port = ports.iter().find(has_lid)?;
    Some(Location::new(port, port.gid()?))
}

/// Whether a name is this node's, with or without its domain.
pub fn is_hostname(name: &str) -> bool {
    let own = nix::unistd::gethostname().unwrap_or_default();
    let own = canonical_name(&own.to_string_lossy());
    [Some(own.as_str()), own.split('.').next()].contains(&Some(&canonical_name(name)))
}
