// SPDX-License-Identifier: GPL-2.0

//! Resolving from an InfiniBand port to a destination that may be an IP address.
//!
//! For ibacm's clients a source is a port, whether they name it by an address, a GID, a LID or a
//! name. The kernel needs one of two forms of that source: the port's GID if a provider knows the
//! destination address, and an IPoIB address of the port if the neighbour table has to be asked.

use std::net::IpAddr;

use ferry_netlink::{
    interfaces::is_link_local, partition, Destination, Errno, Gid, Port, Query, Resolution, Result,
    Topic,
};

use crate::{
    caller::{Caller, OnMiss, Served},
    interfaces::{self, Location},
};

/// Resolves `query`, whose SGID is that of `source`, trying each form of the source in turn.
pub async fn resolve_from(
    caller: &Caller,
    source: Location<'_>,
    ports: &[Port],
    mut query: Query,
    on_miss: OnMiss,
) -> Result<Served> {
    if matches!(query.destination, Destination::Name(_)) && query.sgid == source.port.gid() {
        // The port implies its first GID. With no SGID, the kernel can go on to resolve an IP
        // address that the name stands for.
        let from_port = Query {
            sgid: None,
            ..query.clone()
        };
        let served = caller.resolve(from_port, on_miss).await?;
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
        return caller.resolve(query, on_miss).await;
    };

    if caller.daemon.setup().topics().contains(&Topic::Addresses) {
        match caller.resolve(query.clone(), on_miss).await {
            // No provider knows the address, or none has been asked yet.
            Err(error) if [Errno::EADDRNOTAVAIL, Errno::EAGAIN].contains(&error.errno()) => {}
            outcome => return outcome,
        }
    }
    query.sgid = Some(Gid::from(own));
    caller.resolve(query, on_miss).await
}

/// The IPoIB address from which to reach `destination`: the client's own choice, or else the
/// routing table's, or else any of the right kind that the port has.
fn address_for(
    destination: IpAddr,
    source: Location,
    query: &Query,
    ports: &[Port],
) -> Option<IpAddr> {
    let destination = destination.to_canonical();
    // A source address reaches only a destination of its own kind: IPv4, IPv6 or link-local.
    let kind = |address: IpAddr| (address.is_ipv4(), is_link_local(address));
    let is_same_kind = |own: &IpAddr| kind(*own) == kind(destination);
    source.ipoib.filter(is_same_kind).or_else(|| {
        let wanted = query.hints.pkey.map(partition);
        let mut addresses = interfaces::ipoib_addresses(ports);
        addresses.retain(|(own, location)| {
            is_same_kind(own)
                && location.sgid == source.sgid
                && wanted.is_none_or(|wanted| location.pkey.map(partition) == Some(wanted))
        });
        let routed = interfaces::source_for(destination);
        let preferred = addresses.iter().find(|(own, _)| Some(*own) == routed);
        preferred.or(addresses.first()).map(|(own, _)| *own)
    })
}
