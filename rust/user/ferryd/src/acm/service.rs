// SPDX-License-Identifier: GPL-2.0

//! Answers the requests of ibacm's clients.
//!
//! A resolve request becomes a query to the kernel, through the client's [`Caller`]. This code runs
//! in the task of the client's connection.

use std::net::IpAddr;

use ferry_netlink::{
    nonzero, uapi::FERRY_SOURCE_CACHE, Answer, Destination, Errno, Error, Freshness, Gid, Hints,
    Path, PathRecord, Port, Query, Resolution, Target, Transport,
};

use super::{
    counters::{AcmCounter, CounterValues},
    endpoints,
    message::{AcmAddress, AcmMessage, AcmRequest, AcmStatus, Resolve},
    source::resolve_from,
};
use crate::{
    caller::{Caller, OnMiss},
    interfaces::{self, Location},
    listeners::ClientKind,
    lock,
};

impl From<Error> for AcmStatus {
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

/// Serves one request. A failure becomes a reply with an error status.
pub async fn reply(caller: &Caller, client_kind: ClientKind, message: &AcmMessage) -> AcmMessage {
    let reply = match message.request() {
        Ok(AcmRequest::Resolve(request)) => resolve_and_count(caller, client_kind, &request)
            .await
            .map(|(record, source)| message.path_reply(&record, source)),
        Ok(AcmRequest::Counters { source, index }) => {
            counters(caller, source, index).map(|row| message.counters_reply(&row))
        }
        Ok(AcmRequest::Endpoint { index, port }) => {
            let (setup, ports) = (caller.daemon.setup(), caller.daemon.kernel.ports());
            let endpoint = endpoints::nth(&ports, index, port).ok_or(AcmStatus::Invalid);
            let endpoint =
                endpoint.map(|(port, pkey)| endpoints::describe(&setup, &ports, port, pkey));
            endpoint.map(|endpoint| message.endpoint_reply(&endpoint))
        }
        Err(status) => {
            lock(&caller.daemon.acm_counters).count(&[AcmCounter::Error], None);
            Err(status)
        }
    };
    reply.unwrap_or_else(|status| message.error_reply(status))
}

/// The counters of the endpoint with this address or index; with neither, the totals.
fn counters(
    caller: &Caller,
    source: Option<AcmAddress>,
    index: u8,
) -> Result<CounterValues, AcmStatus> {
    let (setup, ports) = (caller.daemon.setup(), caller.daemon.kernel.ports());
    let (port, pkey) = match (source, index) {
        (None, 0) => return Ok(lock(&caller.daemon.acm_counters).total),
        (None, index) => endpoints::nth(&ports, index, 0),
        (Some(source), _) => endpoints::locate(&setup, &ports, &source).and_then(|location| {
            let first = location.port.pkeys.first().copied();
            Some((location.port, location.pkey.or(first)?))
        }),
    }
    .ok_or(AcmStatus::SourceAddress)?;
    Ok(lock(&caller.daemon.acm_counters).of(port, pkey))
}

async fn resolve_and_count(
    caller: &Caller,
    client_kind: ClientKind,
    request: &Resolve,
) -> Result<(PathRecord, Option<IpAddr>), AcmStatus> {
    let outcome = resolve(caller, client_kind, request).await;
    caller.debug(format_args!("{request:?}: {outcome:?}"));

    let mut counters = vec![AcmCounter::Resolve];
    match &outcome {
        Ok(Found { path, at_once, .. }) => {
            match (&request.destination, at_once) {
                (None, _) => {}
                (Some(_), true) => counters.push(AcmCounter::AddressCache),
                (Some(_), false) => counters.push(AcmCounter::AddressQuery),
            }
            counters.push(match path.source {
                FERRY_SOURCE_CACHE => AcmCounter::RouteCache,
                _ => AcmCounter::RouteQuery,
            });
        }
        Err(AcmStatus::NoData) => counters.push(AcmCounter::NoData),
        Err(_) => counters.push(AcmCounter::Error),
    }
    let ports = caller.daemon.kernel.ports();
    let endpoint = outcome.as_ref().ok().and_then(|Found { path, .. }| {
        let port = ports.iter().find(|port| path.is_from(port))?;
        Some((port, path.record.pkey))
    });
    lock(&caller.daemon.acm_counters).count(&counters, endpoint);
    outcome.map(|found| (found.path.record, found.chosen_source))
}

/// The result of a resolve request. The debug log prints it.
#[derive(Debug)]
struct Found {
    path: Path,
    /// The kernel's cache had the whole answer.
    at_once: bool,
    /// The source address that the routing table chose, if the request gave none.
    chosen_source: Option<IpAddr>,
}

async fn resolve(
    caller: &Caller,
    client_kind: ClientKind,
    request: &Resolve,
) -> Result<Found, AcmStatus> {
    caller.check(request.query_sa)?;
    let ports = caller.daemon.kernel.ports();
    let wanted = request.path.unwrap_or_default();

    // As ibacm does, let the routing table choose the source for an address.
    let sgid = wanted.sgid.specified();
    let routed = match (&request.source, &request.destination, sgid) {
        (None, Some(AcmAddress::Ip(destination)), None) => interfaces::source_for(*destination)
            .and_then(|source| Some((source, interfaces::locate(source, &ports)?))),
        _ => None,
    };
    let source = match routed {
        Some((_, location)) => Some(location),
        None => locate_source(caller, client_kind, request, &ports).await?,
    };
    let chosen_source = routed.map(|(address, _)| address);

    if client_kind == ClientKind::Librdmacm {
        // On RoCE, rdma_cm makes a better record than the protocol can carry: its record has the
        // connection's ToS and flow label, and tracks changes of the neighbour.
        let is_roce = source.is_some_and(|source| !source.port.is_infiniband());
        // Given a path to an address but no source address, librdmacm crashes.
        let lacks_source =
            request.destination.is_some() && request.source.is_none() && routed.is_none();
        if is_roce || lacks_source || !caller.daemon.setup().serve_librdmacm {
            return Err(AcmStatus::NoData);
        }
    }

    let on_miss = if request.no_delay {
        OnMiss::Prefetch
    } else {
        OnMiss::Wait
    };
    let query = query(request, client_kind, source)?;
    let served = match source.filter(|source| source.port.is_infiniband()) {
        Some(source) => resolve_from(caller, source, &ports, query, on_miss).await?,
        None => caller.resolve(query, on_miss).await?,
    };
    match served.resolution {
        Resolution::Path(path)
            if suits(&path, client_kind) && (!request.query_sa || fits(&path.record, &wanted)) =>
        {
            Ok(Found {
                path,
                at_once: served.cache_hit,
                chosen_source,
            })
        }
        _ => Err(AcmStatus::NoData),
    }
}

/// Whether this kind of client can use a path on that transport.
fn suits(path: &Path, client_kind: ClientKind) -> bool {
    path.wire == Transport::Infiniband
        || path.wire == Transport::Roce && client_kind != ClientKind::Librdmacm
}

/// Whether `found` has each field that `wanted` sets. `ib_acme -v` sends back a whole record, which
/// the SA would match field by field.
fn fits(found: &PathRecord, wanted: &PathRecord) -> bool {
    let fields = |record: &PathRecord| {
        let [sl, mtu, rate] = [record.sl, record.mtu, record.rate].map(u16::from);
        [record.dlid, record.slid, sl, mtu, rate]
    };
    let mut pairs = fields(wanted).into_iter().zip(fields(found));
    pairs.all(|(wanted, found)| wanted == 0 || wanted == found)
}

/// Finds the local port that the request names as its source. `None` leaves the choice to the
/// kernel.
async fn locate_source<'a>(
    caller: &Caller,
    client_kind: ClientKind,
    request: &Resolve,
    ports: &'a [Port],
) -> Result<Option<Location<'a>>, AcmStatus> {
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
            (None, AcmAddress::Name(name)) if endpoints::is_hostname(name) => return Ok(None),
            // librdmacm only sends addresses of interfaces, so this interface is on no RDMA port.
            (None, _) if client_kind == ClientKind::Librdmacm => None,
            // A provider may know the name or address as that of a local port.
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
    location.map(Some).ok_or(AcmStatus::SourceAddress)
}

fn destination(address: &AcmAddress) -> Destination {
    match address {
        AcmAddress::Name(name) => Destination::Name(name.clone()),
        AcmAddress::Ip(address) => Destination::Address(*address),
    }
}

/// Turns a resolve request into a query for the kernel. In a request, a zero field means "any".
fn query(
    request: &Resolve,
    client_kind: ClientKind,
    source: Option<Location>,
) -> Result<Query, AcmStatus> {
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
    let (dgid, dlid) = (wanted.dgid.specified(), nonzero(wanted.dlid));
    let destination = match (&request.destination, dgid, dlid) {
        (Some(address), ..) => destination(address),
        (None, Some(dgid), _) if is_address(dgid) => Destination::Address(dgid.address()),
        (None, Some(dgid), _) => Destination::Gid(dgid),
        (None, None, Some(dlid)) => Destination::Lid(dlid),
        (None, None, None) => return Err(AcmStatus::DestinationAddress),
    };
    Ok(Query {
        from: source.map(|source| source.port.into()).unwrap_or_default(),
        sgid: source.map(|source| source.sgid),
        hints: Hints {
            pkey: nonzero(wanted.pkey)
                .or(source.and_then(|source| source.pkey))
                .filter(|_| !is_ethernet),
            service_id: nonzero(wanted.service_id),
            qos_class: nonzero(wanted.qos_class),
            traffic_class: nonzero(wanted.traffic_class),
        },
        freshness: match client_kind {
            _ if request.query_sa => Freshness::Fresh,
            // librdmacm is about to connect, and will not report a path that fails.
            ClientKind::Librdmacm => Freshness::Confirmed,
            _ => Freshness::Any,
        },
        ..Query::new(destination)
    })
}
