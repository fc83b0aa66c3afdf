// SPDX-License-Identifier: GPL-2.0

//! Answers ibacm's clients, by asking the kernel like any other user.

use std::net::IpAddr;

use ferry_netlink::{
    path::{Destination, Freshness, Hints, Path, Query, Resolution},
    port::{Port, Wire},
    resolver::{Answer, Target},
    uapi::FERRY_SOURCE_CACHE,
    Errno, Error, Gid, PathRecord,
};

use super::{
    counters::{Counter, Row},
    endpoints,
    source::resolve_from,
    wire::{Address, Message, Request, Resolve, Status},
};
use crate::{
    caller::{Caller, Patience},
    interfaces::{self, Location},
    listeners::Door,
    lock, logging,
};

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error.errno() {
            Errno::EINVAL => Self::Invalid,
            Errno::ENOMEM | Errno::EBUSY | Errno::EDQUOT => Self::NoMemory,
            Errno::ETIMEDOUT => Self::TimedOut,
            Errno::EADDRNOTAVAIL | Errno::ENODEV => Self::SourceAddress,
            Errno::EACCES | Errno::ENETDOWN | Error::NO_MODULE => Self::NotConnected,
            _ => Self::NoData,
        }
    }
}

pub async fn reply(caller: &Caller, door: Door, message: &Message) -> Message {
    let reply = match message.request() {
        Ok(Request::Resolve(request)) => resolve_and_count(caller, door, &request)
            .await
            .map(|(record, source)| message.path_reply(&record, source)),
        Ok(Request::Counters { source, index }) => {
            counters(caller, source, index).map(|row| message.counters_reply(&row))
        }
        Ok(Request::Endpoint { index, port }) => {
            let (setup, ports) = (caller.daemon.setup(), caller.daemon.kernel.ports());
            let endpoint = endpoints::nth(&ports, index, port).ok_or(Status::Invalid);
            let endpoint =
                endpoint.map(|(port, pkey)| endpoints::describe(&setup, &ports, port, pkey));
            endpoint.map(|endpoint| message.endpoint_reply(&endpoint))
        }
        Err(status) => {
            lock(&caller.daemon.acm_counters).count(&[Counter::Error], None);
            Err(status)
        }
    };
    reply.unwrap_or_else(|status| message.error_reply(status))
}

fn counters(caller: &Caller, source: Option<Address>, index: u8) -> Result<Row, Status> {
    let (setup, ports) = (caller.daemon.setup(), caller.daemon.kernel.ports());
    let (port, pkey) = match (source, index) {
        (None, 0) => return Ok(lock(&caller.daemon.acm_counters).total),
        (None, index) => endpoints::nth(&ports, index, 0),
        (Some(source), _) => endpoints::locate(&setup, &ports, &source)
            .and_then(|at| Some((at.port, at.pkey.or(at.port.pkeys.first().copied())?))),
    }
    .ok_or(Status::SourceAddress)?;
    Ok(lock(&caller.daemon.acm_counters).of(port, pkey))
}

async fn resolve_and_count(
    caller: &Caller,
    door: Door,
    request: &Resolve,
) -> Result<(PathRecord, Option<IpAddr>), Status> {
    let outcome = resolve(caller, door, request).await;
    let uid = caller.peer.uid;
    logging::debug_for(
        caller.account,
        format_args!("user {uid}: {request:?}: {outcome:?}"),
    );

    let mut counters = vec![Counter::Resolve];
    match &outcome {
        Ok(Found { path, at_once, .. }) => {
            let address = if *at_once {
                Counter::AddressCache
            } else {
                Counter::AddressQuery
            };
            counters.extend(request.destination.as_ref().map(|_| address));
            counters.push(match path.source {
                FERRY_SOURCE_CACHE => Counter::RouteCache,
                _ => Counter::RouteQuery,
            });
        }
        Err(Status::NoData) => counters.push(Counter::NoData),
        Err(_) => counters.push(Counter::Error),
    }
    let ports = caller.daemon.kernel.ports();
    let endpoint = outcome.as_ref().ok().and_then(|Found { path, .. }| {
        let port = ports.iter().find(|port| path.is_from(port))?;
        Some((port, path.record.pkey))
    });
    lock(&caller.daemon.acm_counters).count(&counters, endpoint);
    outcome.map(|found| (found.path.record, found.chosen_source))
}

#[derive(Debug)]
struct Found {
    path: Path,
    at_once: bool,
    chosen_source: Option<IpAddr>,
}

async fn resolve(caller: &Caller, door: Door, request: &Resolve) -> Result<Found, Status> {
    caller.check(request.query_sa)?;
    let ports = caller.daemon.kernel.ports();
    let wanted = request.path.unwrap_or_default();

    // As ibacm does, let the routing table choose the source for an address.
    let routed = match (
        &request.source,
        &request.destination,
        wanted.sgid.specified(),
    ) {
        (None, Some(Address::Ip(destination)), None) => interfaces::source_for(*destination)
            .and_then(|source| Some((source, interfaces::locate(source, &ports)?))),
        _ => None,
    };
    let source = match routed {
        Some((_, location)) => Some(location),
        None => locate_source(caller, door, request, &ports).await?,
    };
    let chosen_source = routed.map(|(address, _)| address);

    if door == Door::Librdmacm {
        // On RoCE rdma_cm makes a better record than the protocol can carry: it
        // has the connection's ToS and flow label, and follows the neighbour.
        let is_roce = source.is_some_and(|source| !source.port.is_infiniband());
        // Given a path to an address but no source address, librdmacm crashes.
        let lacks_source =
            request.destination.is_some() && request.source.is_none() && routed.is_none();
        if is_roce || lacks_source || !caller.daemon.setup().serve_librdmacm {
            return Err(Status::NoData);
        }
    }

    let patience = if request.no_delay {
        Patience::Prefetch
    } else {
        Patience::Wait
    };
    let query = query(request, door, source)?;
    let served = match source.filter(|source| source.port.is_infiniband()) {
        Some(source) => resolve_from(caller, (source, &ports), query, patience).await?,
        None => caller.resolve(query, patience).await?,
    };
    match served.resolution {
        Resolution::Path(path)
            if suits(&path, door) && (!request.query_sa || fits(&path.record, &wanted)) =>
        {
            Ok(Found {
                path,
                at_once: served.at_once,
                chosen_source,
            })
        }
        _ => Err(Status::NoData),
    }
}

fn suits(path: &Path, door: Door) -> bool {
    path.wire == Wire::Infiniband || path.wire == Wire::Roce && door != Door::Librdmacm
}

/// `ib_acme -v` sends back a whole record, which the SA would match field by field.
fn fits(found: &PathRecord, wanted: &PathRecord) -> bool {
    let fields = |it: &PathRecord| {
        [
            it.dlid,
            it.slid,
            it.sl.into(),
            it.mtu.into(),
            it.rate.into(),
        ]
    };
    fields(wanted)
        .into_iter()
        .zip(fields(found))
        .all(|(wanted, found)| wanted == 0 || wanted == found)
}

/// `None` leaves the choice to the kernel.
async fn locate_source<'a>(
    caller: &Caller,
    door: Door,
    request: &Resolve,
    ports: &'a [Port],
) -> Result<Option<Location<'a>>, Status> {
    let setup = caller.daemon.setup();
    let wanted = request.path.unwrap_or_default();
    let location = match (&request.source, wanted.sgid.specified()) {
        (None, None) if wanted.slid == 0 => return Ok(None),
        (None, None) => endpoints::locate_lid(ports, wanted.slid),
        (None, Some(sgid)) => {
            endpoints::locate_gid(ports, sgid).or_else(|| interfaces::locate(sgid.address(), ports))
        }
        (Some(source), _) => match (endpoints::locate(&setup, ports, source), source) {
            (Some(location), _) => Some(location),
            (None, Address::Name(name)) if endpoints::is_hostname(name) => return Ok(None),
            // librdmacm's sources are on interfaces, so this one is not on RDMA.
            (None, _) if door == Door::Librdmacm => None,
            (None, _) => {
                caller.charge()?;
                let query = Query::new(destination(source));
                let answer = caller.ask_providers(&query).await.ok();
                let mut targets = answer.iter().flat_map(Answer::targets);
                targets.find_map(|target| match *target {
                    Target::Gid(gid) => endpoints::locate_gid(ports, gid),
                    Target::Address(address) => interfaces::locate(address, ports),
                    Target::Record(_) => None,
                })
            }
        },
    };
    location.map(Some).ok_or(Status::SourceAddress)
}

fn destination(address: &Address) -> Destination {
    match address {
        Address::Name(name) => Destination::Name(name.clone()),
        Address::Ip(address) => Destination::Address(*address),
    }
}

fn query(request: &Resolve, door: Door, source: Option<Location>) -> Result<Query, Status> {
    fn given<T: Default + PartialEq>(value: T) -> Option<T> {
        (value != T::default()).then_some(value)
    }

    let wanted = request.path.unwrap_or_default();
    let is_ethernet = match source {
        Some(source) => !source.port.is_infiniband(),
        None => wanted.dgid.address().is_ipv4(),
    };
    // As `ferry resolve` does, take an IP address that has the form of a GID for an address.
    let is_address = |dgid: Gid| {
        let subnet = source.map(|source| source.sgid.prefix());
        let is_from_ipoib = source.is_some_and(|source| source.ipoib.is_some());
        is_ethernet || dgid.address().is_ipv4() || is_from_ipoib && subnet != Some(dgid.prefix())
    };
    let destination = match (
        &request.destination,
        wanted.dgid.specified(),
        given(wanted.dlid),
    ) {
        (Some(address), ..) => destination(address),
        (None, Some(dgid), _) if is_address(dgid) => Destination::Address(dgid.address()),
        (None, Some(dgid), _) => Destination::Gid(dgid),
        (None, None, Some(dlid)) => Destination::Lid(dlid),
        (None, None, None) => return Err(Status::DestinationAddress),
    };
    Ok(Query {
        from: source.map(|source| source.port.into()).unwrap_or_default(),
        sgid: source.map(|source| source.sgid),
        hints: Hints {
            pkey: given(wanted.pkey)
                .or(source.and_then(|it| it.pkey))
                .filter(|_| !is_ethernet),
            service_id: given(wanted.service_id),
            qos_class: given(wanted.qos_class),
            traffic_class: given(wanted.traffic_class),
        },
        freshness: match door {
            _ if request.query_sa => Freshness::Fresh,
            // It is about to connect, and will not report a path that fails.
            Door::Librdmacm => Freshness::Confirmed,
            _ => Freshness::Any,
        },
        ..Query::new(destination)
    })
}
