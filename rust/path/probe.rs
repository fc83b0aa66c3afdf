// SPDX-License-Identifier: GPL-2.0

//! Finding the way to an IP address.
//!
//! The routing table gives the source and the interface, and rdma_cm the port that has them.
//! On iWARP that is
//! all. Elsewhere rdma_cm goes on to the neighbour, and on RoCE makes the record, so that it is the
//! one that a connection would get.

use super::{
    entry::{Alias, Entry, Finding},
    view::View,
    PortView, Service, Source,
};
use crate::{
    os::{net::Net, route::Route},
    proto::path::{
        key::{Key, PARTITION},
        ledger::{Hop, Stamp},
    },
    rdma::{
        cm::{self, Address, Binding, CmEvent, CmId},
        port::roce_gids,
        Device, Gid, PathRecord, Wire,
    },
};

use kernel::{prelude::*, sync::Arc};

/// The kernel solicits a neighbour three times, a second apart.
const TIMEOUT_MS: u32 = 3000;

pub(super) struct Probe {
    id: CmId,
    /// The serial number of the port that the id is bound to.
    pub(super) port: u32,
    net: Net,
    route: Route,
    asked: Stamp,
}

pub(super) enum Progress {
    Running(Probe),
    /// The next hop is not known, and the probe was not to solicit it.
    MustSolicit,
    Done(Entry),
}

/// Whether the question in `key` allows `port`.
fn allows(key: &Key, port: &PortView) -> bool {
    key.scope().is_some_and(|scope| {
        [0, port.device_serial].contains(&scope.device) && [0, port.number].contains(&scope.port)
    })
}

fn find_port<'a>(view: &'a View, key: &Key, device: &Device, number: u32) -> Option<&'a PortView> {
    view.port_at(device.id(), number)
        .filter(|port| allows(key, port))
}

/// The interfaces to try: the one that the question names; or 0 for any,
/// and then those of the ports that the question has chosen.
fn interfaces<'a>(view: &'a View, key: &'a Key, net: &'a Net) -> impl Iterator<Item = u32> + 'a {
    let zone = key.scope().map_or(0, |it| it.ifindex);
    let is_scoped = key.subject.is_link_local() || key.source.is_link_local();
    let is_narrowed = is_scoped || key.scope().is_some_and(|it| it.device != 0 || it.port != 0);
    let chosen = view
        .ports()
        .filter(move |port| zone == 0 && is_narrowed && allows(key, port));
    let own = chosen.filter_map(|port| match key.source {
        Gid::ZERO => port.state.interface,
        _ if port.wire == Wire::Iwarp => port.state.interface,
        source => roce_gids(&port.device, port.number)
            .find(|(gid, _)| *gid == source)
            .map(|it| it.1),
    });
    let own = own.filter(|it| it.net == net.id()).map(|it| it.index);
    Iterator::chain((zone != 0 || !is_scoped).then_some(zone).into_iter(), own)
}

/// Passes on what says nothing about the question.
fn unless_out_of_memory<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error == ENOMEM || error == ENOBUFS => Err(ENOMEM),
        result => Ok(result.ok()),
    }
}

/// The allowed port that has the address `source`. RoCE comes before iWARP.
fn port_with<'a>(
    view: &'a View,
    key: &Key,
    on: (&Net, u32),
    source: &Address,
) -> Result<Option<&'a PortView>> {
    for wire in [Wire::Roce, Wire::Iwarp] {
        let local = unless_out_of_memory(cm::local_port(on, source, wire))?;
        if let Some(port) = local.and_then(|(device, port)| find_port(view, key, &device, port)) {
            return Ok(Some(port));
        }
    }
    Ok(None)
}

/// The route, whose changes are followed from before it is looked up.
fn find_route(
    service: &Arc<Service>,
    net: &Net,
    (dest, source): (Gid, Gid),
    ifindex: u32,
) -> Result<Option<Route>> {
    let realm = service.view().realm(net.id()).ok_or(ENODEV)?.clone();
    realm.take_interest(service, dest)?;
    let Some(mut route) = unless_out_of_memory(Route::find(net, dest, source, ifindex))? else {
        return Ok(None);
    };
    realm.take_interest(service, route.source)?;
    // A connection has its source, and rules may route that differently.
    if source.is_zero() {
        route =
            unless_out_of_memory(Route::find(net, dest, route.source, ifindex))?.unwrap_or(route);
    }
    route
        .next_hop
        .map_or(Ok(()), |next| realm.take_interest(service, next))?;
    Ok(Some(route))
}

fn entry(finding: Finding, source: Source, hop: Hop, asked: Stamp) -> Entry {
    Entry {
        hop,
        ..Entry::new(finding, source, asked)
    }
}

/// The hop of `route`, whose neighbour has the address `link`.
fn hop_of(route: &Route, ifindex: u32, link: &[u8]) -> Hop {
    route.next_hop.map_or(Hop::interface(ifindex), |next| {
        Hop::neighbour(ifindex, &next, link)
    })
}

impl Probe {
    /// An error says nothing about the destination.
    pub(super) fn start(
        service: &Arc<Service>,
        key: &Key,
        net: Net,
        asked: Stamp,
        may_solicit: bool,
    ) -> Result<Progress> {
        let view = service.view();

        let absent = |error, ifindex| {
            Ok(Progress::Done(entry(
                Finding::Absent(error),
                Source::Route,
                Hop::interface(ifindex),
                asked,
            )))
        };
        let has_source = !key.source.is_zero();
        let mut failure = if has_source {
            EADDRNOTAVAIL
        } else {
            ENETUNREACH
        };
        if has_source && key.source.to_ip().is_ipv4() != key.subject.to_ip().is_ipv4() {
            return absent(failure, 0);
        }
        for ifindex in interfaces(&view, key, &net) {
            let route = find_route(service, &net, (key.subject, key.source), ifindex)?;
            let source = route.map_or(key.source, |route| route.source);
            if source.is_zero() {
                continue;
            }
            let source = Address::from_gid(source, 0, ifindex);
            // Several ports may have the source address.
            let on = (
                &net,
                route
                    .filter(|it| it.next_hop.is_some())
                    .map_or(0, |it| it.ifindex),
            );
            let Some(port) = port_with(&view, key, on, &source)? else {
                continue;
            };
            let Some(route) = route else {
                failure = ENETUNREACH;
                continue;
            };
            if !port.state.active {
                return absent(ENETDOWN, route.ifindex);
            }
            if port.wire != Wire::InfiniBand && ![0, PARTITION].contains(&(key.pkey & PARTITION)) {
                return absent(EADDRNOTAVAIL, route.ifindex);
            }
            if port.wire == Wire::Iwarp {
                let finding = Finding::Ip {
                    port: port.serial,
                    sgid: route.source,
                    details: PathRecord::default().details(),
                };
                let own = port.state.interface.filter(|_| route.next_hop.is_none());
                let hop = Hop::interface(own.map_or(route.ifindex, |it| it.index));
                return Ok(Progress::Done(entry(finding, Source::Route, hop, asked)));
            }
            if !route.is_resolved && !may_solicit {
                return Ok(Progress::MustSolicit);
            }
            let dest = Address::from_gid(key.subject, 0, ifindex);
            let resolve =
                || CmId::resolve(port.wire, on, &source, &dest, TIMEOUT_MS, service.clone());
            let mut id = resolve();
            // The RDMA core solicits before it listens, and would sit out its timeout after a quick reply.
            let has_replied = || {
                Route::find(&net, key.subject, route.source, ifindex).is_ok_and(|it| it.is_resolved)
            };
            if !route.is_resolved && has_replied() {
                id = resolve();
            }
            return match unless_out_of_memory(id)? {
                Some(id) => Ok(Progress::Running(Self {
                    id,
                    port: port.serial,
                    net: net.clone(),
                    route,
                    asked,
                })),
                None => absent(ENETUNREACH, route.ifindex),
            };
        }
        absent(failure, 0)
    }

    /// The entry, once it is known.
    pub(super) fn poll(&self, service: &Arc<Service>, key: &Key) -> Result<Option<Entry>> {
        let error = loop {
            let Some(event) = self.id.next_event() else {
                return Ok(None);
            };
            let outcome = match (event, self.id.binding()) {
                (CmEvent::AddressResolved, Some(binding)) if binding.wire == Wire::Roce => {
                    self.id.resolve_route(TIMEOUT_MS).map(|()| None)
                }
                (CmEvent::AddressResolved | CmEvent::RouteResolved, Some(binding)) => {
                    self.found(service, key, &binding).map(Some)
                }
                (CmEvent::Failed(error), _) => Err(error),
                _ => Err(ENODEV),
            };
            match outcome {
                Ok(None) => {}
                Ok(entry) => return Ok(entry),
                Err(error) => break error,
            }
        };
        let error = match error {
            _ if error == ENOMEM || error == ENOBUFS => return Err(ENOMEM),
            _ if error == ENODEV => return Err(error),
            _ if error == ETIMEDOUT || error == EHOSTUNREACH => EHOSTUNREACH,
            _ => ENETUNREACH,
        };
        let hop = hop_of(&self.route, self.route.ifindex, &[]);
        Ok(Some(entry(
            Finding::Absent(error),
            Source::Neighbour,
            hop,
            self.asked,
        )))
    }

    fn found(&self, service: &Arc<Service>, key: &Key, binding: &Binding) -> Result<Entry> {
        let view = service.view();
        let port = find_port(&view, key, &binding.device, binding.port).ok_or(ENODEV)?;
        // rdma_cm leaves by the source's interface, which the routing table need not have chosen.
        let route = match self.route.next_hop.is_none() || self.route.ifindex == binding.ifindex {
            true => self.route,
            false => find_route(
                service,
                &self.net,
                (key.subject, self.route.source),
                binding.ifindex,
            )?
            .ok_or(ENETUNREACH)?,
        };
        let (finding, hop) = if binding.wire == Wire::InfiniBand {
            let alias = Alias {
                dgid: binding.ipoib.dgid,
                sgid: binding.ipoib.sgid,
                device: port.device_serial,
                port: port.number,
                pkey: binding.ipoib.pkey,
            };
            (
                Finding::Gid(alias),
                hop_of(&route, binding.ifindex, &alias.dgid.0),
            )
        } else {
            let record = self.id.path().ok_or(ENETUNREACH)?.without_connection();
            let finding = Finding::Ip {
                port: port.serial,
                sgid: record.sgid,
                details: record.details(),
            };
            (
                finding,
                hop_of(&route, binding.ifindex, &record.dmac().unwrap_or_default()),
            )
        };
        Ok(entry(finding, Source::Neighbour, hop, self.asked))
    }
}
