// SPDX-License-Identifier: GPL-2.0

//! From a destination, through the path service and rdma_cm, to a connection that is ready to be made.

use kernel::{prelude::*, sync::Arc};

use super::{error_of, Connection, ConnectionWaker, PeerTarget, QueueRole};
use crate::{
    msg::{error::excluded_error, port_rules::LocalEnd},
    os::{self, net::Net},
    path::{self, Dest, Freshness, OwnedQuery, Path, QueryHandle},
    proto::path::key::PARTITION,
    rdma::{
        self,
        cm::{Address, CmEvent, CmId},
        DeviceId, Gid, NodeBudget,
    },
    settings,
};

/// For each of rdma_cm's two steps. The path service has just warmed the tables that they use.
const RESOLVE_TIMEOUT_MS: u32 = 2000;

/// The path that a connection was given, and a watch on it.
pub(super) struct WatchedPath {
    paths: Arc<path::Service>,
    watch: QueryHandle,
    path: Path,
}

impl WatchedPath {
    fn report_failure(&self) {
        self.paths
            .report_failure(self.path.device, self.path.port, &self.path.record.dgid);
    }

    /// Fails once the path has gone, or has changed in a way that the connection cannot survive.
    /// A silent SA or resolver says nothing about the path.
    pub(super) fn check(&self) -> Result {
        const GONE: [Error; 5] = [EHOSTUNREACH, ENETUNREACH, ENETDOWN, ENODEV, EADDRNOTAVAIL];
        match self.watch.take_path() {
            Some(Ok(path)) if !self.path.survives(&path) => Err(ENETRESET),
            Some(Err(error)) if GONE.contains(&error) => Err(error),
            _ => Ok(()),
        }
    }
}

enum ResolveStep {
    Asking(QueryHandle),
    Resolving(CmId, WatchedPath),
    Done,
}

/// One attempt to find the way to a peer. It has no deadline: drop it to give up.
pub(crate) struct RouteResolver {
    paths: Arc<path::Service>,
    net: Net,
    owned_query: OwnedQuery,
    port: u16,
    tos: u8,
    /// The local addresses that have not been tried, last first.
    sources: KVec<Gid>,
    /// Those to try if the rules exclude the port that the path service chooses.
    spare_sources: KVec<Gid>,
    is_excluded: bool,
    /// The code of the largest MTU to use on RoCE.
    mtu: u8,
    /// The partitions to choose from, if the choice is Ferry's and the rules limit it.
    partitions: KVec<u16>,
    /// How many of them have been tried from the present source.
    partitions_tried: usize,
    waker: Arc<ConnectionWaker>,
    step: ResolveStep,
}

impl RouteResolver {
    /// Prepares an attempt whose progress wakes `waker`.
    pub(crate) fn new(
        paths: &Arc<path::Service>,
        net: &Net,
        target: &PeerTarget,
        waker: &Arc<ConnectionWaker>,
    ) -> Self {
        Self {
            paths: paths.clone(),
            net: net.clone(),
            owned_query: target.path_query(net),
            port: target.port,
            tos: target.traffic_class,
            sources: KVec::new(),
            spare_sources: KVec::new(),
            is_excluded: false,
            mtu: u8::MAX,
            partitions: KVec::new(),
            partitions_tried: 0,
            waker: waker.clone(),
            step: ResolveStep::Done,
        }
    }

    /// Keeps to the address at this position, if the target is a name.
    pub(crate) fn set_address_index(&mut self, position: u8) {
        self.owned_query.address_index = Some(position);
    }

    /// Nobody waits for this attempt.
    pub(crate) fn keep_in_background(&mut self) {
        self.owned_query.query.freshness = Freshness::Background;
    }

    pub(crate) fn limit_mtu(&mut self, code: u8) {
        self.mtu = code;
    }

    pub(crate) fn add_spare_source(&mut self, source: Gid) -> Result {
        Ok(self.spare_sources.push(source, GFP_KERNEL)?)
    }

    /// The first address of a target that is a name, and how many it has, once that is known.
    pub(crate) fn addresses(&self) -> Option<(Dest, u8)> {
        self.paths.addresses_of_name(&self.owned_query.query)
    }

    /// Keeps a target with no P_Key to these partitions on InfiniBand, unless there are none.
    pub(crate) fn prefer_partitions(&mut self, partitions: &[u16]) -> Result {
        if self.owned_query.query.pkey == 0 {
            self.partitions.extend_from_slice(partitions, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Starts from the first of `sources` that reaches the target, or with none from any port.
    pub(crate) fn start_from_any(&mut self, sources: &[Dest]) -> Result {
        let wanted = self.owned_query.query.sgid;
        let addresses = sources.iter().rev().filter_map(Dest::address);
        for source in addresses.filter(|&it| wanted.is_zero() || it == wanted) {
            self.sources.push(source, GFP_KERNEL)?;
        }
        if self.sources.is_empty() {
            sources.is_empty().then_some(()).ok_or(EADDRNOTAVAIL)?;
            self.sources.push(wanted, GFP_KERNEL)?;
        }
        self.step = self.ask()?;
        Ok(())
    }

    /// Starts from one address of one port, or with none of the port that the route chooses.
    pub(crate) fn start_from(&mut self, port: Option<(DeviceId, u32)>, source: Gid) -> Result {
        let (device, number) = port.unzip();
        (self.owned_query.query.device, self.owned_query.query.port) =
            (device, number.unwrap_or(0));
        self.start_from_any(&[Dest::Gid(source)])
    }

    /// Moves on as far as it can. An error ends the attempt, as does a connection.
    pub(crate) fn poll(
        &mut self,
        budget: &NodeBudget,
        role: QueueRole,
        is_usable: impl Fn(&LocalEnd) -> Result<bool>,
    ) -> Result<Option<Connection>> {
        loop {
            self.step = match core::mem::replace(&mut self.step, ResolveStep::Done) {
                ResolveStep::Asking(watch) => match watch.take_path() {
                    Some(Ok(path)) if !is_usable(&local_end(&path))? => {
                        self.ask_from_other_port()?
                    }
                    Some(Ok(path)) if self.is_in_partitions(&path) => self.resolve(watch, path)?,
                    Some(Ok(_)) => self.ask_in_next_partition()?,
                    Some(Err(_)) if self.partitions_tried > 0 => self.ask_in_next_partition()?,
                    Some(Err(error)) => self.ask_unless_last(error)?,
                    None => {
                        self.step = ResolveStep::Asking(watch);
                        return Ok(None);
                    }
                },
                ResolveStep::Resolving(id, route) => {
                    if self.is_routed(&id, &route)? {
                        id.set_ack_timeout(settings::LANE_TIMEOUT_MS.get());
                        id.limit_mtu(self.mtu);
                        let mut connection = Connection::new(&id, budget, role, &self.waker)?;
                        connection.control.path =
                            matches!(role, QueueRole::First { .. }).then_some(route);
                        return Ok(Some(connection));
                    }
                    self.step = ResolveStep::Resolving(id, route);
                    return Ok(None);
                }
                ResolveStep::Done => return Err(EALREADY),
            };
        }
    }

    fn is_in_partitions(&self, path: &Path) -> bool {
        let is_same = |it: &u16| (it ^ path.record.pkey()) & PARTITION == 0;
        let is_limited =
            path.transport == rdma::Transport::InfiniBand && !self.partitions.is_empty();
        !is_limited || self.partitions.iter().any(is_same)
    }

    /// The SA has chosen a partition that the rules refuse, or has no path in the last one tried.
    fn ask_in_next_partition(&mut self) -> Result<ResolveStep> {
        let Some(&partition) = self.partitions.get(self.partitions_tried) else {
            (self.owned_query.query.pkey, self.partitions_tried) = (0, 0);
            return self.ask_unless_last(EPERM);
        };
        // The path's record repeats this P_Key, so it has to be the one that the port has.
        let view = self.paths.view();
        let pkeys = view.ports().flat_map(|port| port.state.pkeys.iter());
        let own = pkeys.filter(|&it| (it ^ partition) & PARTITION == 0).max();
        self.owned_query.query.pkey = own.copied().unwrap_or(partition);
        self.partitions_tried += 1;
        self.watch_path()
    }

    /// On InfiniBand another port may have a path too. Elsewhere the route decides.
    fn ask_from_other_port(&mut self) -> Result<ResolveStep> {
        if self.sources.is_empty() {
            self.sources = core::mem::take(&mut self.spare_sources);
        }
        self.is_excluded = true;
        self.ask_unless_last(excluded_error())
    }

    fn ask_unless_last(&mut self, error: Error) -> Result<ResolveStep> {
        match self.sources.is_empty() {
            true if self.is_excluded => Err(excluded_error()),
            true => Err(error),
            false => self.ask(),
        }
    }

    /// Asks from the next source.
    fn ask(&mut self) -> Result<ResolveStep> {
        self.owned_query.query.sgid = self.sources.pop().unwrap_or(Gid::ZERO);
        self.watch_path()
    }

    fn watch_path(&self) -> Result<ResolveStep> {
        self.paths
            .watch_for_connection(self.owned_query.clone(), self.waker.clone())
            .map(ResolveStep::Asking)
    }

    /// The addresses by which rdma_cm knows the two ends of `path`.
    fn ends(&self, path: &Path) -> Result<(Address, Address)> {
        // Only a request that names an IP address reaches a listener on it, or in its namespace.
        if let Some((dest, ifindex)) = path.ipoib {
            let route =
                os::route::Route::find(&self.net, dest, self.owned_query.query.sgid, ifindex)?;
            let source = Address::from_gid(route.source, 0, ifindex);
            return Ok((source, Address::from_gid(dest, self.port, ifindex)));
        }
        let source = address_on(path, path.record.sgid, 0);
        Ok((source, address_on(path, path.record.dgid, self.port)))
    }

    fn resolve(&self, watch: QueryHandle, path: Path) -> Result<ResolveStep> {
        let (source, destination) = self.ends(&path)?;
        let id = CmId::resolve(
            path.transport,
            (&self.net, local_end(&path).ifindex),
            &source,
            &destination,
            RESOLVE_TIMEOUT_MS,
            self.waker.clone(),
        )?;
        let paths = self.paths.clone();
        Ok(ResolveStep::Resolving(
            id,
            WatchedPath { paths, watch, path },
        ))
    }

    fn is_routed(&self, id: &CmId, route: &WatchedPath) -> Result<bool> {
        while let Some(event) = id.next_event() {
            match event {
                CmEvent::AddressResolved if route.path.transport == rdma::Transport::InfiniBand => {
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
                    if self.owned_query.query.freshness != Freshness::Background {
                        route.report_failure();
                    }
                    return Err(error_of(&ending));
                }
            }
        }
        Ok(false)
    }
}

/// The address by which rdma_cm knows `gid`, which is one end of `path`.
fn address_on(path: &Path, gid: Gid, port: u16) -> Address {
    if path.transport == rdma::Transport::InfiniBand {
        let pkey = path.record.pkey();
        return Address::Ib { gid, pkey, port };
    }
    Address::from_gid(gid, port, path.ifindex)
}

fn local_end(path: &Path) -> LocalEnd {
    let ifindex = path.ipoib.map_or(path.ifindex, |(_, ifindex)| ifindex);
    LocalEnd {
        device: path.device,
        port: path.port,
        address: path.record.sgid,
        ifindex,
    }
}
