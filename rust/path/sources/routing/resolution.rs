// SPDX-License-Identifier: GPL-2.0

//! Resolving one IP address to a port and a path.
//!
//! The routing table gives the source address and the interface, and rdma_cm the port that has
//! them. On iWARP that is all. On RoCE and IPoIB rdma_cm goes on to resolve the neighbour. On RoCE
//! it also makes the path record, so that the record is the one that a connection would get.

use crate::{
    os::{net::Net, route::Route},
    path::{
        cache::{Entry, GidMapping, PortView, Value, View},
        context::Context,
        invalidation::routes::add_dependency,
        query::Source,
    },
    proto::path::{
        invalidation::{Hop, Stamp},
        key::{Key, PARTITION},
    },
    rdma::{
        cm::{self, Address, Binding, CmEvent, CmId},
        port::roce_gids,
        Device, Gid, PathRecord, Transport,
    },
};
use kernel::prelude::*;

/// The kernel solicits a neighbour three times, a second apart.
const TIMEOUT_MS: u32 = 3000;

/// A resolution that waits for rdma_cm. Its events wake the engine.
pub(super) struct Resolution {
    id: CmId,
    /// The serial number of the port that the ID is bound to.
    pub(super) port: u32,
    net: Net,
    route: Route,
    asked: Stamp,
}

pub(super) enum Progress {
    Outstanding(Resolution),
    /// The next hop's link address is not known, and the resolution was not allowed to solicit it.
    MustSolicit,
    Done(Entry),
}

/// Whether the scope of `key` allows `port`.
fn allows(key: &Key, port: &PortView) -> bool {
    key.scope().is_some_and(|scope| {
        [0, port.device_serial].contains(&scope.device) && [0, port.number].contains(&scope.port)
    })
}

fn find_port<'a>(view: &'a View, key: &Key, device: &Device, number: u32) -> Option<&'a PortView> {
    view.port_at(device.id(), number)
        .filter(|port| allows(key, port))
}

/// The interfaces to look a route up on, in order.
///
/// If the key names an interface, that is the only one. Otherwise the first is 0, which lets the
/// routing table choose, unless an address is link-local. If the key is link-local or has chosen
/// ports, those ports' own interfaces come next.
fn interfaces<'a>(view: &'a View, key: &'a Key, net: &'a Net) -> impl Iterator<Item = u32> + 'a {
    let scope = key.scope().unwrap_or_default();
    let zone = scope.ifindex;
    let is_link_local = key.dest.is_link_local() || key.source.is_link_local();
    let tries_ports = zone == 0 && (is_link_local || scope.device != 0 || scope.port != 0);
    let ports = view
        .ports()
        .filter(move |port| tries_ports && allows(key, port));
    let of_ports = ports.filter_map(|port| match key.source {
        Gid::ZERO => port.state.interface,
        _ if port.transport == Transport::Iwarp => port.state.interface,
        // The source address may be on a VLAN above the port's own interface.
        source => roce_gids(&port.device, port.number)
            .find(|(gid, _)| *gid == source)
            .map(|(_, interface)| interface),
    });
    let of_ports = of_ports
        .filter(|interface| interface.net == net.id())
        .map(|interface| interface.index);
    let first = (zone != 0 || !is_link_local).then_some(zone);
    Iterator::chain(first.into_iter(), of_ports)
}

/// Turns an error into `None`, to be cached as "no route", unless the error is a lack of memory.
fn unless_out_of_memory<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error == ENOMEM || error == ENOBUFS => Err(ENOMEM),
        result => Ok(result.ok()),
    }
}

/// The allowed port that has the address `source` on an interface. RoCE comes before iWARP.
fn port_with<'a>(
    view: &'a View,
    key: &Key,
    net: &Net,
    ifindex: u32,
    source: &Address,
) -> Result<Option<&'a PortView>> {
    for transport in [Transport::Roce, Transport::Iwarp] {
        let local = unless_out_of_memory(cm::local_port(net, ifindex, source, transport))?;
        if let Some(port) = local.and_then(|(device, port)| find_port(view, key, &device, port)) {
            return Ok(Some(port));
        }
    }
    Ok(None)
}

/// Looks a route up. Each address is made a dependency before anything is looked up by it, so that
/// no change in between is missed.
fn find_route(
    cx: &Context,
    net: &Net,
    dest: Gid,
    source: Gid,
    ifindex: u32,
) -> Result<Option<Route>> {
    let netns = cx.cache.view().netns(net.id()).ok_or(ENODEV)?.clone();
    add_dependency(cx, &netns, dest)?;
    let Some(mut route) = unless_out_of_memory(Route::find(net, dest, source, ifindex))? else {
        return Ok(None);
    };
    add_dependency(cx, &netns, route.source)?;
    // A connection's packets have a source address, and policy rules may route those differently.
    if source.is_zero() {
        route =
            unless_out_of_memory(Route::find(net, dest, route.source, ifindex))?.unwrap_or(route);
    }
    if let Some(next_hop) = route.next_hop {
        add_dependency(cx, &netns, next_hop)?;
    }
    Ok(Some(route))
}

fn entry(value: Value, source: Source, hop: Hop, asked: Stamp) -> Entry {
    Entry {
        hop,
        ..Entry::new(value, source, asked)
    }
}

/// The first hop of `route`, whose neighbour has the link address `link`.
fn hop_of(route: &Route, ifindex: u32, link: &[u8]) -> Hop {
    route.next_hop.map_or(Hop::interface(ifindex), |next| {
        Hop::neighbour(ifindex, &next, link)
    })
}

impl Resolution {
    /// An error says nothing about the destination. A lack of route is a negative entry instead.
    pub(super) fn start(
        cx: &Context,
        key: &Key,
        net: Net,
        asked: Stamp,
        may_solicit: bool,
    ) -> Result<Progress> {
        let view = cx.cache.view();
        let negative = |error, ifindex| {
            let (value, hop) = (Value::Negative(error), Hop::interface(ifindex));
            Ok(Progress::Done(entry(value, Source::Route, hop, asked)))
        };

        let mut failure = ENETUNREACH;
        if !key.source.is_zero() {
            failure = EADDRNOTAVAIL;
            if key.source.to_ip().is_ipv4() != key.dest.to_ip().is_ipv4() {
                return negative(failure, 0);
            }
        }
        for ifindex in interfaces(&view, key, &net) {
            let route = find_route(cx, &net, key.dest, key.source, ifindex)?;
            let source = route.map_or(key.source, |route| route.source);
            if source.is_zero() {
                continue;
            }
            let source = Address::from_gid(source, 0, ifindex);
            // Several ports may have the source address, and the route's interface tells which.
            let remote_route = route.filter(|route| route.next_hop.is_some());
            let preferred = remote_route.map_or(0, |route| route.ifindex);
            let Some(port) = port_with(&view, key, &net, preferred, &source)? else {
                continue;
            };
            let Some(route) = route else {
                // The source address is fine after all, and only the route is missing.
                failure = ENETUNREACH;
                continue;
            };
            if !port.state.active {
                return negative(ENETDOWN, route.ifindex);
            }
            // Ethernet has only the default partition.
            if port.transport != Transport::InfiniBand
                && ![0, PARTITION].contains(&(key.pkey & PARTITION))
            {
                return negative(EADDRNOTAVAIL, route.ifindex);
            }
            if port.transport == Transport::Iwarp {
                let details = PathRecord::default().details();
                let value = Value::IpPath(port.serial, route.source, details);
                // The route to a local address leaves by the loopback interface, not by the port's.
                let own = port.state.interface.filter(|_| route.next_hop.is_none());
                let hop = Hop::interface(own.map_or(route.ifindex, |interface| interface.index));
                return Ok(Progress::Done(entry(value, Source::Route, hop, asked)));
            }
            if !route.is_resolved && !may_solicit {
                return Ok(Progress::MustSolicit);
            }
            let dest = Address::from_gid(key.dest, 0, ifindex);
            let resolve = || {
                let (transport, waker) = (port.transport, cx.engine.clone());
                CmId::resolve(
                    transport, &net, preferred, &source, &dest, TIMEOUT_MS, waker,
                )
            };
            let mut id = resolve();
            // The RDMA core solicits before it starts to listen for the reply. If the reply has
            // come in between, the core would sit out its whole timeout, so a second ID replaces
            // the first.
            let has_replied = || {
                Route::find(&net, key.dest, route.source, ifindex)
                    .is_ok_and(|route| route.is_resolved)
            };
            if !route.is_resolved && has_replied() {
                id = resolve();
            }
            return match unless_out_of_memory(id)? {
                Some(id) => Ok(Progress::Outstanding(Self {
                    id,
                    port: port.serial,
                    net: net.clone(),
                    route,
                    asked,
                })),
                None => negative(ENETUNREACH, route.ifindex),
            };
        }
        negative(failure, 0)
    }

    /// Takes rdma_cm's events, and returns the entry once it is known.
    pub(super) fn poll(&self, cx: &Context, key: &Key) -> Result<Option<Entry>> {
        let error = loop {
            let Some(event) = self.id.next_event() else {
                return Ok(None);
            };
            let outcome = match (event, self.id.binding()) {
                // On InfiniBand, resolving the route would ask the SA. The walk does that instead.
                (CmEvent::AddressResolved, Some(binding))
                    if binding.transport == Transport::Roce =>
                {
                    self.id.resolve_route(TIMEOUT_MS).map(|()| None)
                }
                (CmEvent::AddressResolved | CmEvent::RouteResolved, Some(binding)) => {
                    self.resolved_entry(cx, key, &binding).map(Some)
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
        // With an empty link address, the entry is invalidated as soon as the neighbour gets one.
        let hop = hop_of(&self.route, self.route.ifindex, &[]);
        let value = Value::Negative(error);
        Ok(Some(entry(value, Source::Neighbour, hop, self.asked)))
    }

    fn resolved_entry(&self, cx: &Context, key: &Key, binding: &Binding) -> Result<Entry> {
        let view = cx.cache.view();
        let port = find_port(&view, key, &binding.device, binding.port).ok_or(ENODEV)?;
        // rdma_cm leaves by the source's interface, which the routing table need not have chosen.
        let route = if self.route.next_hop.is_none() || self.route.ifindex == binding.ifindex {
            self.route
        } else {
            find_route(cx, &self.net, key.dest, self.route.source, binding.ifindex)?
                .ok_or(ENETUNREACH)?
        };
        let (value, hop) = if binding.transport == Transport::InfiniBand {
            let mapping = GidMapping {
                dgid: binding.ipoib.dgid,
                sgid: binding.ipoib.sgid,
                device: port.device_serial,
                port: port.number,
                pkey: binding.ipoib.pkey,
            };
            let hop = hop_of(&route, binding.ifindex, &mapping.dgid.0);
            (Value::Gid(mapping), hop)
        } else {
            let record = self.id.path().ok_or(ENETUNREACH)?.without_connection();
            let value = Value::IpPath(port.serial, record.sgid, record.details());
            let mac = record.dmac().unwrap_or_default();
            (value, hop_of(&route, binding.ifindex, &mac))
        };
        Ok(entry(value, Source::Neighbour, hop, self.asked))
    }
}
