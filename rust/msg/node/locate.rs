// SPDX-License-Identifier: GPL-2.0

//! Finding the session for a new channel: that of whoever has its destination now.
//!
//! A dial always finds the owner, but costs a handshake, and fails while the destination's own port
//! is down. So a session that has found its peer at the destination before is used again, with three
//! checks:
//!
//! - The path must still end at the same link address. That catches a name that has been given to
//!   another host, and an address that a neighbour has taken over.
//! - The peer must still have the IP address, which it checks as the channel opens. That catches a
//!   move behind a router, or one that the neighbour table has yet to learn of.
//! - The peer must answer. Otherwise its session dials the destination.

use super::Node;
use crate::{
    msg::{
        channel::Channel, connection::PeerTarget, error::to_proto_error, peers::TargetLocation,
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
    rdma::Gid,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// How long a channel waits for a path that only serves to check a session that is there.
const CHECK_MS: u32 = 1000;

/// A channel that waits for the path to its destination, and is in no session yet.
#[pin_data]
struct Locator {
    node: Arc<Node>,
    channel: Arc<Channel>,
    target: PeerTarget,
    owned_query: OwnedQuery,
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
        let left = this.deadline.saturating_sub(now_ms());
        if answer.is_none() && left > 0 {
            return this.kick_in(left);
        }
        this.work.stop();
        *this.handle.lock() = None;
        let found =
            this.node
                .location_of(&this.target, &this.owned_query, answer.and_then(Result::ok));
        this.node.attach_at(&this.channel, &this.target, found);
    }
}

impl Node {
    /// Puts a channel that this end opens in a session, now or soon, or fails the channel.
    pub(in crate::msg) fn attach(self: &Arc<Self>, channel: &Arc<Channel>, target: &PeerTarget) {
        let Some(owned_query) = self.confirming_query(target) else {
            return self.attach_at(channel, target, None);
        };
        match self.context.paths.lookup(&owned_query.query) {
            Err(error) if error == EAGAIN => {
                if let Err(error) = self.locate(channel, target, owned_query) {
                    channel.as_arc_borrow().fail(to_proto_error(error));
                }
            }
            path => self.attach_at(
                channel,
                target,
                self.location_of(target, &owned_query, path.ok()),
            ),
        }
    }

    /// Where a destination is, as far as the cache of paths knows.
    pub(in crate::msg) fn cached_location(&self, target: &PeerTarget) -> Option<TargetLocation> {
        let owned_query = self.confirming_query(target)?;
        self.location_of(
            target,
            &owned_query,
            self.context.paths.lookup(&owned_query.query).ok(),
        )
    }

    /// The question whose answer can confirm a session for `target`, unless there is no candidate.
    fn confirming_query(&self, target: &PeerTarget) -> Option<OwnedQuery> {
        let source = self.peers.lock().source_towards(target)?;
        let mut owned_query = target.path_query(&self.net);
        // A node with addresses of its own does not leave the source to the routing table.
        if !self.addrs.is_empty() && target.source.is_zero() {
            owned_query.query.sgid = source;
        }
        Some(owned_query)
    }

    fn locate(
        self: &Arc<Self>,
        channel: &Arc<Channel>,
        target: &PeerTarget,
        owned_query: OwnedQuery,
    ) -> Result {
        let init = pin_init!(Locator {
            node: self.clone(),
            channel: channel.clone(),
            target: target.clone(),
            owned_query,
            deadline: now_ms() + u64::from(CHECK_MS),
            handle <- new_mutex!(None),
            work <- new_work!(&self.context.control),
        });
        let locator = Arc::pin_init(init, GFP_KERNEL)?;
        let mut asked = locator.handle.lock();
        let query = AsyncQuery::Path(locator.owned_query.clone());
        // If the path service is too busy to ask, the deadline passes as for a silent SA.
        *asked = self
            .context
            .paths
            .submit(query, 0, Some(locator.clone()), GFP_KERNEL)
            .ok();
        locator.kick();
        // Its timeout starts to run.
        channel.kick();
        Ok(())
    }

    /// With no path, the port towards the destination may be down while other lanes work.
    fn location_of(
        &self,
        target: &PeerTarget,
        owned_query: &OwnedQuery,
        path: Option<Path>,
    ) -> Option<TargetLocation> {
        let (paths, query) = (&self.context.paths, &owned_query.query);
        let of_name = || paths.ip_address_of_name(query);
        // A search may have passed over a name's first addresses, although they have paths.
        let count = paths.addresses_of_name(query).map_or(0, |(_, count)| count);
        let mut members =
            (0..count).filter_map(|position| paths.path_to_nth_address(query, position));
        let is_known = |it: &Path| {
            self.peers
                .lock()
                .has_location(target, &PeerLocation::of_path(it))
        };
        match members.find(is_known).or(path) {
            Some(path) => Some(TargetLocation::PathEnd(PeerLocation::of_path(&path))),
            None => target
                .dest
                .address()
                .or_else(of_name)
                .map(TargetLocation::AddressOnly),
        }
    }

    fn attach_at(
        self: &Arc<Self>,
        channel: &Arc<Channel>,
        target: &PeerTarget,
        found: Option<TargetLocation>,
    ) {
        let mut peers = self.peers.lock();
        // The client may have given up while the path was awaited, and its node may have stopped.
        if !channel.is_opening() {
            return;
        }
        let attached = peers
            .session_for_target(self, target, found, true)
            .map_err(to_proto_error);
        let attached = attached.and_then(|(session, address)| {
            channel.expect_address(address);
            session.attach(channel)
        });
        if let Err(why) = attached {
            channel.as_arc_borrow().fail(why);
        }
    }

    /// The peer of `session` has refused a channel, as it no longer has the channel's address.
    pub(in crate::msg) fn redirect(
        self: &Arc<Self>,
        session: &Arc<Session>,
        channel: &Arc<Channel>,
    ) {
        if let Some((address, target)) =
            channel.misdirected_address().zip(channel.target.as_deref())
        {
            self.peers.lock().forget_address(session, target, &address);
            self.context
                .paths
                .forget_ports(self.net.id(), &Dest::ip(address, target.dest.zone()));
            self.attach_at(channel, target, None);
        }
    }

    /// Whether an IP address is one of this node's namespace, or a GID that of one of its ports.
    pub(in crate::msg) fn has_address(&self, address: Gid) -> bool {
        let as_gid = Endpoint {
            transport: TransportCode::INFINIBAND,
            address,
        };
        route::is_local(&self.net, address) || self.find_port(&as_gid).is_some()
    }
}
