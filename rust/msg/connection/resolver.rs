// SPDX-License-Identifier: GPL-2.0

//! Finding a dial's path and route, through the path service and rdma_cm.

use super::{error_of, Connection, ConnectionWaker, PeerTarget, QueueRole};
use crate::{
    msg::{error::excluded_error, port_rules::LocalEnd},
    os::{self, net::Net},
    path::{self, Dest, Freshness, OwnedQuery, Path, QueryHandle},
    proto::path::key::PARTITION,
    rdma::{
        cm::{Address, CmEvent, CmId},
        DeviceId, Gid, NodeBudget, Transport,
    },
    settings,
};
use kernel::{prelude::*, sync::Arc};

/// The timeout for each of rdma_cm's two steps. It can be short, because the path service has just
/// filled the tables that they use.
const RESOLVE_TIMEOUT_MS: u32 = 2000;

/// The path that a connection uses, and a watch for its changes.
pub(super) struct WatchedPath {
    watch: QueryHandle,
    path: Path,
}

impl WatchedPath {
    /// Fails once the path has gone, or has changed in a way that the connection cannot survive.
    /// Other errors, such as a silent SA or resolver, do not show that the path is bad.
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
    /// Waiting for the path service.
    Querying(QueryHandle),
    /// Waiting for rdma_cm to resolve the address and the route.
    Resolving(CmId, WatchedPath),
    /// Not started, or ended.
    Idle,
}

/// One attempt to find the route to a peer, which ends with a [`Connection`] that is ready to
/// connect. A queue's setup owns it. It has no deadline: drop it to give up.
///
/// The public fields may be changed before the attempt is started.
pub(crate) struct RouteResolver {
    paths: Arc<path::Service>,
    net: Net,
    pub(crate) owned_query: OwnedQuery,
    port: u16,
    tos: u8,
    /// The local addresses that have yet to be tried. The next is at the end.
    sources: KVec<Gid>,
    /// The local addresses to try if the rules exclude the port that the path service chooses.
    pub(crate) spare_sources: KVec<Gid>,
    /// The port rules have excluded the port of some path.
    is_excluded: bool,
    /// The code of the largest MTU to use on RoCE.
    pub(crate) mtu: u8,
    /// The admitted partitions, if the target has no P_Key and the admission rules name partitions.
    partitions: KVec<u16>,
    /// How many of `partitions` have been tried from the present source.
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
            step: ResolveStep::Idle,
        }
    }

    /// Limits a target that has no P_Key to `partitions` on InfiniBand, unless the list is empty.
    pub(crate) fn limit_partitions(&mut self, partitions: &[u16]) -> Result {
        if self.owned_query.query.pkey == 0 {
            self.partitions.extend_from_slice(partitions, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Starts the attempt, from the first of `sources` that reaches the target. If `sources` is
    /// empty, any local address will do. A target that names a source is limited to that source.
    pub(crate) fn start_from_any(&mut self, sources: &[Dest]) -> Result {
        let wanted = self.owned_query.query.sgid;
        let addresses = sources.iter().rev().filter_map(Dest::address);
        for source in addresses.filter(|&source| wanted.is_zero() || source == wanted) {
            self.sources.push(source, GFP_KERNEL)?;
        }
        if self.sources.is_empty() {
            if !sources.is_empty() {
                return Err(EADDRNOTAVAIL);
            }
            self.sources.push(wanted, GFP_KERNEL)?;
        }
        self.step = self.query_next_source()?;
        Ok(())
    }

    /// Starts the attempt from `source` on `port`. With no `port`, the route chooses the port.
    pub(crate) fn start_from(&mut self, port: Option<(DeviceId, u32)>, source: Gid) -> Result {
        let (device, number) = port.unzip();
        self.owned_query.query.device = device;
        self.owned_query.query.port = number.unwrap_or(0);
        self.start_from_any(&[Dest::Gid(source)])
    }

    /// Takes all the steps that need no waiting. An error or a connection ends the attempt.
    pub(crate) fn poll(
        &mut self,
        budget: &NodeBudget,
        role: QueueRole,
        is_usable: impl Fn(&LocalEnd) -> Result<bool>,
    ) -> Result<Option<Connection>> {
        loop {
            self.step = match core::mem::replace(&mut self.step, ResolveStep::Idle) {
                ResolveStep::Querying(watch) => match watch.take_path() {
                    Some(Ok(path)) if !is_usable(&local_end(&path))? => self.query_other_port()?,
                    Some(Ok(path)) if self.is_in_partitions(&path) => self.resolve(watch, path)?,
                    Some(Ok(_)) => self.query_next_partition()?,
                    Some(Err(_)) if self.partitions_tried > 0 => self.query_next_partition()?,
                    Some(Err(error)) => self.query_next_source_or(error)?,
                    None => {
                        self.step = ResolveStep::Querying(watch);
                        return Ok(None);
                    }
                },
                ResolveStep::Resolving(id, watched) => {
                    if !self.poll_cm(&id, &watched.path)? {
                        self.step = ResolveStep::Resolving(id, watched);
                        return Ok(None);
                    }
                    id.set_ack_timeout(settings::LANE_TIMEOUT_MS.get());
                    id.limit_mtu(self.mtu);
                    let mut connection = Connection::new(&id, budget, role, &self.waker)?;
                    if let QueueRole::First { .. } = role {
                        connection.control.path = Some(watched);
                    }
                    return Ok(Some(connection));
                }
                ResolveStep::Idle => return Err(EALREADY),
            };
        }
    }

    fn is_in_partitions(&self, path: &Path) -> bool {
        let is_same = |pkey: &u16| (pkey ^ path.record.pkey()) & PARTITION == 0;
        let is_limited = path.transport == Transport::InfiniBand && !self.partitions.is_empty();
        !is_limited || self.partitions.iter().any(is_same)
    }

    /// Call if the SA has chosen a partition that is not admitted, or has no path in the partition
    /// that was tried last.
    fn query_next_partition(&mut self) -> Result<ResolveStep> {
        let Some(&partition) = self.partitions.get(self.partitions_tried) else {
            self.owned_query.query.pkey = 0;
            self.partitions_tried = 0;
            return self.query_next_source_or(EPERM);
        };
        // The path record repeats the query's P_Key, so use a P_Key that a port has. The highest is
        // that of a full member, if any port is one.
        let view = self.paths.view();
        let pkeys = view.ports().flat_map(|port| port.state.pkeys.iter());
        let own = pkeys.filter(|&pkey| (pkey ^ partition) & PARTITION == 0);
        self.owned_query.query.pkey = own.max().copied().unwrap_or(partition);
        self.partitions_tried += 1;
        self.watch_path()
    }

    /// Call if the port rules exclude the path's port. On InfiniBand another port may have a path
    /// too. On other transports the route decides the port.
    fn query_other_port(&mut self) -> Result<ResolveStep> {
        if self.sources.is_empty() {
            self.sources = core::mem::take(&mut self.spare_sources);
        }
        self.is_excluded = true;
        self.query_next_source_or(excluded_error())
    }

    /// Queries from the next source. If none is left, fails with `error`, or with the error for an
    /// excluded port if any port was excluded.
    fn query_next_source_or(&mut self, error: Error) -> Result<ResolveStep> {
        if !self.sources.is_empty() {
            self.query_next_source()
        } else if self.is_excluded {
            Err(excluded_error())
        } else {
            Err(error)
        }
    }

    fn query_next_source(&mut self) -> Result<ResolveStep> {
        self.owned_query.query.sgid = self.sources.pop().unwrap_or(Gid::ZERO);
        self.watch_path()
    }

    fn watch_path(&self) -> Result<ResolveStep> {
        self.paths
            .watch_for_connection(self.owned_query.clone(), self.waker.clone())
            .map(ResolveStep::Querying)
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
            &self.net,
            local_end(&path).ifindex,
            &source,
            &destination,
            RESOLVE_TIMEOUT_MS,
            self.waker.clone(),
        )?;
        Ok(ResolveStep::Resolving(id, WatchedPath { watch, path }))
    }

    /// Handles the events of `id`, and returns whether its route is resolved.
    fn poll_cm(&self, id: &CmId, path: &Path) -> Result<bool> {
        while let Some(event) = id.next_event() {
            match event {
                CmEvent::AddressResolved if path.transport == Transport::InfiniBand => {
                    // IPoIB may have moved to another port, on which the record is of no use.
                    let port = id.binding().map(|bound| (bound.device.id(), bound.port));
                    if port != Some((path.device, path.port)) {
                        return Err(ECONNRESET);
                    }
                    return id.set_ib_path(&path.record).map(|()| true);
                }
                CmEvent::AddressResolved => {
                    if self.tos != 0 {
                        id.set_tos(self.tos);
                    }
                    id.resolve_route(RESOLVE_TIMEOUT_MS)?;
                }
                CmEvent::RouteResolved => return Ok(true),
                event => {
                    if self.owned_query.query.freshness != Freshness::Background {
                        self.paths
                            .report_failure(path.device, path.port, &path.record.dgid);
                    }
                    return Err(error_of(&event));
                }
            }
        }
        Ok(false)
    }
}

/// The address by which rdma_cm knows `gid`, which is one end of `path`.
fn address_on(path: &Path, gid: Gid, port: u16) -> Address {
    if path.transport == Transport::InfiniBand {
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
