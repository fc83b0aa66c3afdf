// SPDX-License-Identifier: GPL-2.0

//! From a destination, through the path service and rdma_cm, to a wire that is ready to connect.

use kernel::{prelude::*, sync::Arc};

use super::{error_of, Waker, Wire};
use crate::{
    os::{self, net::Net},
    path::{self, Asked, Dest, Path, Question},
    proto::msg::hello::Class,
    rdma::{
        self,
        cm::{Address, CmEvent, CmId},
        DeviceId, Gid,
    },
    settings,
};

/// For each of rdma_cm's two steps. The path service has just warmed the tables that they use.
const RESOLVE_TIMEOUT_MS: u32 = 2000;

/// Where to connect, and in which class.
#[derive(Clone, PartialEq)]
pub(crate) struct Target {
    pub(crate) dest: Dest,
    pub(crate) port: u16,
    /// 0 leaves the choice to the path service.
    pub(crate) pkey: u16,
    pub(crate) traffic_class: u8,
}

impl Target {
    pub(crate) fn new(dest: Dest, port: u16, class: Class) -> Self {
        Self {
            dest,
            port,
            pkey: class.pkey,
            traffic_class: class.traffic_class,
        }
    }

    pub(crate) fn class(&self) -> Class {
        Class {
            pkey: self.pkey,
            traffic_class: self.traffic_class,
        }
    }

    pub(crate) fn with_default_port(mut self) -> Self {
        self.port = port_or_default(self.port);
        self
    }
}

pub(crate) fn port_or_default(port: u16) -> u16 {
    match port {
        0 => settings::PORT.get() as u16,
        port => port,
    }
}

/// The path that a connection was given, and a watch on it.
pub(super) struct Route {
    paths: Arc<path::Service>,
    watch: Asked,
    path: Path,
}

impl Route {
    fn report_failure(&self) {
        self.paths
            .failed(self.path.device, self.path.port, &self.path.record.dgid);
    }

    /// Fails once the path has changed or gone. A silent SA or resolver says nothing about it.
    pub(super) fn check(&self) -> Result {
        const GONE: [Error; 5] = [EHOSTUNREACH, ENETUNREACH, ENETDOWN, ENODEV, EADDRNOTAVAIL];
        match self.watch.take() {
            Some(Ok(path)) if !path.is_same(&self.path) => Err(ENETRESET),
            Some(Err(error)) if GONE.contains(&error) => Err(error),
            _ => Ok(()),
        }
    }
}

enum Step {
    Asking(Asked),
    Resolving(CmId, Route),
    Done,
}

/// One attempt to find the way to a peer. It has no deadline: drop it to give up.
pub(crate) struct Dial {
    paths: Arc<path::Service>,
    net: Net,
    question: Question,
    port: u16,
    tos: u8,
    /// The local addresses that have not been tried, last first.
    sources: KVec<Gid>,
    waker: Waker,
    step: Step,
}

impl Dial {
    /// Prepares an attempt whose progress wakes `waker`.
    pub(crate) fn new(
        paths: &Arc<path::Service>,
        net: &Net,
        target: &Target,
        waker: &Waker,
    ) -> Self {
        let mut question = Question::new(target.dest.clone(), net.clone());
        question.query.pkey = target.pkey;
        question.query.reversible = true;
        question.query.hints.traffic_class = Some(target.traffic_class).filter(|class| *class != 0);
        Self {
            paths: paths.clone(),
            net: net.clone(),
            question,
            port: target.port,
            tos: target.traffic_class,
            sources: KVec::new(),
            waker: waker.clone(),
            step: Step::Done,
        }
    }

    /// Starts from the first of `sources` that reaches the target, or with none from any port.
    pub(crate) fn start_from_any(&mut self, sources: &[Dest]) -> Result {
        for source in sources.iter().rev() {
            let gid = match source {
                Dest::Gid(gid) => *gid,
                Dest::Ip(ip) => Gid::from(*ip),
                Dest::Name(_) => return Err(EINVAL),
            };
            self.sources.push(gid, GFP_KERNEL)?;
        }
        self.step = self.ask()?;
        Ok(())
    }

    /// Starts from one address of one port.
    pub(crate) fn start_from(&mut self, device: DeviceId, port: u32, source: Gid) -> Result {
        (self.question.query.device, self.question.query.port) = (Some(device), port);
        self.start_from_any(&[Dest::Gid(source)])
    }

    /// Moves on as far as it can. An error ends the attempt, as does a wire, which wakes `waker`
    /// for its completions.
    pub(crate) fn poll(&mut self, waker: Waker) -> Result<Option<Wire>> {
        loop {
            self.step = match core::mem::replace(&mut self.step, Step::Done) {
                Step::Asking(watch) => match watch.take() {
                    Some(Ok(path)) => self.resolve(watch, path)?,
                    Some(Err(error)) if self.sources.is_empty() => return Err(error),
                    Some(Err(_)) => self.ask()?,
                    None => {
                        self.step = Step::Asking(watch);
                        return Ok(None);
                    }
                },
                Step::Resolving(id, route) => {
                    if self.is_routed(&id, &route)? {
                        let mut wire = Wire::new(&id, waker)?;
                        wire.route = Some(route);
                        return Ok(Some(wire));
                    }
                    self.step = Step::Resolving(id, route);
                    return Ok(None);
                }
                Step::Done => return Err(EALREADY),
            };
        }
    }

    fn ask(&mut self) -> Result<Step> {
        self.question.query.sgid = self.sources.pop().unwrap_or(Gid::ZERO);
        self.paths
            .follow(self.question.clone(), self.waker.clone())
            .map(Step::Asking)
    }

    /// The addresses by which rdma_cm knows the two ends of `path`.
    fn ends(&self, path: &Path) -> Result<(Address, Address)> {
        // Only a request that names an IP address reaches a listener on it, or in its namespace.
        if let Some((dest, ifindex)) = path.ipoib {
            let route = os::route::Route::find(&self.net, dest, self.question.query.sgid, ifindex)?;
            let source = Address::from_gid(route.source, 0, ifindex);
            return Ok((source, Address::from_gid(dest, self.port, ifindex)));
        }
        let source = address_on(path, path.record.sgid, 0);
        Ok((source, address_on(path, path.record.dgid, self.port)))
    }

    fn resolve(&self, watch: Asked, path: Path) -> Result<Step> {
        let (source, destination) = self.ends(&path)?;
        let id = CmId::resolve(
            path.wire,
            &self.net,
            &source,
            &destination,
            RESOLVE_TIMEOUT_MS,
            self.waker.clone(),
        )?;
        let paths = self.paths.clone();
        Ok(Step::Resolving(id, Route { paths, watch, path }))
    }

    fn is_routed(&self, id: &CmId, route: &Route) -> Result<bool> {
        while let Some(event) = id.next_event() {
            match event {
                CmEvent::AddressResolved if route.path.wire == rdma::Wire::InfiniBand => {
                    // The record is of no use on another port, should IPoIB have moved.
                    let port = id.binding().map(|it| (it.device.id(), it.port));
                    if port != Some((route.path.device, route.path.port)) {
                        return Err(ECONNRESET);
                    }
                    return id.set_ib_path(&route.path.record).map(|()| true);
                }
                CmEvent::AddressResolved => {
                    if self.tos != 0 {
                        id.set_tos(self.tos);
                    }
                    id.resolve_route(RESOLVE_TIMEOUT_MS)?;
                }
                CmEvent::RouteResolved => return Ok(true),
                ending => {
                    route.report_failure();
                    return Err(error_of(&ending));
                }
            }
        }
        Ok(false)
    }
}

/// The address by which rdma_cm knows `gid`, which is one end of `path`.
fn address_on(path: &Path, gid: Gid, port: u16) -> Address {
    if path.wire == rdma::Wire::InfiniBand {
        let pkey = path.record.pkey();
        return Address::Ib { gid, pkey, port };
    }
    Address::from_gid(gid, port, path.ifindex)
}
