// SPDX-License-Identifier: GPL-2.0

//! Finding the session for a new channel: the session with the present owner of its destination.
//!
//! A dial always finds the owner, but costs a handshake, and fails while the destination's own port
//! is down. So a session that has found its peer at the destination before is reused, with three
//! checks:
//!
//! - The path must still end at the same link address. This catches a name that has been given to
//!   another host, and an address that a neighbour has taken over.
//! - The peer must still have the IP address, which the peer checks as the channel opens. This
//!   catches a move behind a router, and a move that the neighbour table does not show yet.
//! - The peer must answer. Otherwise the session dials the destination.

use super::Node;
use crate::{
    msg::{
        channel::Channel,
        connection::PeerTarget,
        error::to_proto_error,
        info::{PeerInfo, SessionInfo},
        peers::{SessionRequester, TargetLocation},
        session::Session,
    },
    os::{
        route,
        task::NoIo,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    path::{AsyncQuery, Dest, OwnedQuery, Path, PeerLocation, QueryHandle},
    proto::msg::ports::{Endpoint, TransportCode},
    rdma::{Gid, Transport},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// How long a channel waits for a path that only serves to check an existing session.
const CHECK_MS: u32 = 1000;

/// Holds a channel that is in no session yet, until the path to its destination is known.
///
/// There is one for each such channel. It runs on the control workqueue, and its path query and its
/// timer keep it alive.
#[pin_data]
struct Locator {
    node: Arc<Node>,
    channel: Arc<Channel>,
    target: PeerTarget,
    query: OwnedQuery,
    deadline: u64,
    #[pin]
    handle: Mutex<Option<QueryHandle>>,
    #[pin]
    work: Work<Self>,
}

impl Task for Locator {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let answer = this.handle.lock().as_ref().and_then(QueryHandle::take_path);
        let left_ms = this.deadline.saturating_sub(now_ms());
        if answer.is_none() && left_ms > 0 {
            return this.kick_in(left_ms);
        }
        this.work.stop();
        *this.handle.lock() = None;
        let path = answer.and_then(Result::ok);
        let location = this.node.location_of(&this.target, &this.query, path);
        this.node.attach_at(&this.channel, &this.target, location);
    }
}

impl Node {
    /// Attaches a channel that this end opens to a session, now or within [`CHECK_MS`]. Any error
    /// fails the channel.
    pub(in crate::msg) fn attach(self: &Arc<Self>, channel: &Arc<Channel>, target: &PeerTarget) {
        let Some(query) = self.confirming_query(target) else {
            return self.attach_at(channel, target, None);
        };
        let path = self.context.paths.lookup(&query.query);
        if !matches!(path, Err(error) if error == EAGAIN) {
            self.attach_at(channel, target, self.location_of(target, &query, path.ok()));
        } else if let Err(error) = self.start_locator(channel, target, query) {
            channel.as_arc_borrow().fail(to_proto_error(error));
        }
    }

    /// Where `target` is according to the path cache, if any session may match it.
    pub(in crate::msg) fn cached_location(&self, target: &PeerTarget) -> Option<TargetLocation> {
        let query = self.confirming_query(target)?;
        let path = self.context.paths.lookup(&query.query).ok();
        self.location_of(target, &query, path)
    }

    /// The path query that can confirm a session for `target`, or `None` if no session may match.
    fn confirming_query(&self, target: &PeerTarget) -> Option<OwnedQuery> {
        let source = self.peers.lock().source_towards(target)?;
        let mut query = target.path_query(&self.net);
        // A node with addresses of its own does not leave the source to the routing table.
        if !self.addrs.is_empty() && target.source.is_zero() {
            query.query.sgid = source;
        }
        Some(query)
    }

    fn start_locator(
        self: &Arc<Self>,
        channel: &Arc<Channel>,
        target: &PeerTarget,
        query: OwnedQuery,
    ) -> Result {
        let init = pin_init!(Locator {
            node: self.clone(),
            channel: channel.clone(),
            target: target.clone(),
            query,
            deadline: now_ms() + u64::from(CHECK_MS),
            handle <- new_mutex!(None),
            work <- new_work!(&self.context.control),
        });
        let locator = Arc::pin_init(init, GFP_KERNEL)?;
        // The lock keeps the locator from running before it has the handle.
        let mut handle = locator.handle.lock();
        let paths = &self.context.paths;
        let query = AsyncQuery::Path(locator.query.clone());
        // If the path service refuses the query, the locator times out as it does for a silent SA.
        *handle = paths
            .submit(query, 0, Some(locator.clone()), GFP_KERNEL)
            .ok();
        locator.kick();
        // This starts the channel's own timeout.
        channel.kick();
        Ok(())
    }

    /// Where `target` is now. Without a path its address is still of use, because the port towards
    /// the destination may be down while other lanes work.
    fn location_of(
        &self,
        target: &PeerTarget,
        owned_query: &OwnedQuery,
        path: Option<Path>,
    ) -> Option<TargetLocation> {
        let query = &owned_query.query;
        let paths = &self.context.paths;
        // A dial may have skipped a name's first addresses although they have paths, so prefer an
        // address at which a session has found its peer.
        let count = paths.addresses_of_name(query).map_or(0, |(_, count)| count);
        let known = (0..count)
            .filter_map(|index| paths.path_to_nth_address(query, index))
            .map(|path| PeerLocation::of_path(&path))
            .find(|location| self.peers.lock().has_location(target, location));
        if let Some(location) = known.or(path.as_ref().map(PeerLocation::of_path)) {
            return Some(TargetLocation::PathEnd(location));
        }
        let address = target.dest.address();
        let address = address.or_else(|| paths.ip_address_of_name(query))?;
        Some(TargetLocation::AddressOnly(address))
    }

    fn attach_at(
        self: &Arc<Self>,
        channel: &Arc<Channel>,
        target: &PeerTarget,
        location: Option<TargetLocation>,
    ) {
        let mut peers = self.peers.lock();
        // The client may have given up while the path was awaited, and its node may have stopped.
        if !channel.is_opening() {
            return;
        }
        let attached = peers
            .session_for_target(self, target, location, SessionRequester::Channel)
            .map_err(to_proto_error)
            .and_then(|(session, address)| {
                channel.expect_address(address);
                session.attach(channel)
            });
        if let Err(error) = attached {
            channel.as_arc_borrow().fail(error);
        }
    }

    /// Finds another session for a channel that the peer of `session` has refused, because the peer
    /// no longer has the channel's address.
    pub(super) fn redirect(self: &Arc<Self>, session: &Arc<Session>, channel: &Arc<Channel>) {
        let (Some(address), Some(target)) = (channel.misdirected_address(), &channel.target) else {
            return;
        };
        self.peers.lock().forget_address(session, target, &address);
        let dest = Dest::ip(address, target.dest.zone());
        self.context.paths.forget_ports(self.net.id(), &dest);
        self.attach_at(channel, target, None);
    }

    /// Whether `dest` is known to be an address of a session's peer, without the peer's word. May
    /// wait [`CHECK_MS`] for a path.
    pub(in crate::msg) fn peer_has(&self, session: &SessionInfo, dest: &Dest) -> bool {
        let Some(address) = dest.address() else {
            return false;
        };
        if session.has_reached(address) {
            return true;
        }
        let of_peer = |peer: &PeerInfo| (peer.identity, peer.source);
        let Some((identity, source)) = session.peer.lock().as_ref().map(of_peer) else {
            return false;
        };
        if identity == self.identity() {
            return !address.is_zero() && self.has_address(address);
        }
        // On InfiniBand a lane reaches a GID, so the path service has to say who has an IP address.
        // An entry is for one source, and this node's own queries name its port or none.
        let paths = &self.context.paths;
        let mut query = OwnedQuery::new(Dest::ip(address, dest.zone()), self.net.clone());
        let cached = [source, Gid::ZERO].into_iter().find_map(|sgid| {
            query.query.sgid = sgid;
            paths.lookup(&query.query).ok()
        });
        let _no_io = NoIo::enter();
        let path = cached.or_else(|| paths.resolve(query, CHECK_MS).ok());
        if let Some(path) = path.filter(|path| path.transport == Transport::InfiniBand) {
            if session.has_reached(path.record.dgid) {
                session.add_reached(address);
            }
        }
        session.has_reached(address)
    }

    /// Whether `address` is an IP address of the node's namespace, or the GID of one of its ports.
    pub(in crate::msg) fn has_address(&self, address: Gid) -> bool {
        let as_gid = Endpoint {
            transport: TransportCode::INFINIBAND,
            address,
        };
        route::is_local(&self.net, address) || self.find_port(&as_gid).is_some()
    }
}
