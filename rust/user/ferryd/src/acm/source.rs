// SPDX-License-Identifier: GPL-2.0

//! Resolving from an InfiniBand port to what may be an IP address.
//!
//! For ibacm's clients a source is a port, whether they name it by an address, a GID, a LID or a
//! name. The kernel needs the port's GID for an address that a provider knows, and an address of
//! the port's for one that it has to ask the neighbour about.

use std::net::IpAddr;

use ferry_netlink::{
    path::{Destination, Query, Resolution},
    port::{partition, Port},
    resolver::Topic,
    Errno, Gid, Result,
};

use crate::{
    caller::{Caller, Patience, Served},
    interfaces::{self, Location},
};

/// `query` has the GID of `source`, which is on InfiniBand.
pub async fn resolve_from(
    caller: &Caller,
    (source, ports): (Location<'_>, &[Port]),
    mut query: Query,
    patience: Patience,
) -> Result<Served> {
    if matches!(query.destination, Destination::Name(_)) && query.sgid == source.port.gid() {
        // The port implies its first GID, and leaves the kernel free to follow a name's address.
        let from_port = Query {
            sgid: None,
            ..query.clone()
        };
        let served = caller.resolve(from_port, patience).await?;
        match served.resolution {
            // The routing table may only have preferred another port.
            Resolution::OffFabric(address) => query.destination = Destination::Address(address),
            Resolution::Path(_) => return Ok(served),
        }
    }
    let own = match query.destination {
        Destination::Address(destination) => address_for(destination, source, &query, ports),
        _ => None,
    };
    let Some(own) = own else {
        return caller.resolve(query, patience).await;
    };

    if caller.daemon.setup().topics().contains(&Topic::Addresses) {
        match caller.resolve(query.clone(), patience).await {
            // No provider knows the address, or none has been asked yet.
            Err(error) if [Errno::EADDRNOTAVAIL, Errno::EAGAIN].contains(&error.errno()) => {}
            outcome => return outcome,
        }
    }
    query.sgid = Some(Gid::from(own));
    caller.resolve(query, patience).await
}

/// The client's own choice, or else the routing table's, or else any that the port has.
fn address_for(
    destination: IpAddr,
    source: Location,
    query: &Query,
    ports: &[Port],
) -> Option<IpAddr> {
    let destination = destination.to_canonical();
    let is_same_kind = |own: &IpAddr| kind(*own) == kind(destination);
    source.ipoib.filter(is_same_kind).or_else(|| {
        let wanted = query.hints.pkey.map(partition);
        let mut addresses = interfaces::ipoib_addresses(ports);
        addresses.retain(|(own, at)| {
            is_same_kind(own)
                && at.sgid == source.sgid
                && wanted.is_none_or(|wanted| at.pkey.map(partition) == Some(wanted))
        });
        let routed = interfaces::source_for(destination);
        let preferred = addresses.iter().find(|(own, _)| Some(*own) == routed);
        preferred.or(addresses.first()).map(|(own, _)| *own)
    })
}

#[derive(PartialEq)]
enum Kind {
    V4,
    V6,
    LinkLocal,
}

fn kind(address: IpAddr) -> Kind {
    match address {
        IpAddr::V4(_) => Kind::V4,
        IpAddr::V6(address) if address.is_unicast_link_local() => Kind::LinkLocal,
        IpAddr::V6(_) => Kind::V6,
    }
}
