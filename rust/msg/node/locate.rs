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
        channel::Channel, error::failure, peers::Whereabouts, session::Session, transport::Target,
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
    target: Target,
    question: OwnedQuery,
    deadline: u64,
    #[pin]
    asked: Mutex<Option<QueryHandle>>,
    #[pin]
    work: Work<Self>,
}

impl Task for Locator {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let answer = this.asked.lock().as_ref().and_then(QueryHandle::take_path);
        let left = this.deadline.saturating_sub(now_ms());
        if answer.is_none() && left > 0 {
            return this.kick_in(left);
        }
        this.work.stop();
        *this.asked.lock() = None;
        let found =
            this.node
                .whereabouts(&this.target, &this.question, answer.and_then(Result::ok));
        this.node.attach_at(&this.channel, &this.target, found);
    }
}

impl Node {
    /// Puts a channel that this end opens in a session, now or soon, or fails the channel.
    pub(in crate::msg) fn attach(self: &Arc<Self>, channel: &Arc<Channel>, target: &Target) {
        let Some(question) = self.question_about(target) else {
            return self.attach_at(channel, target, None);
        };
        match self.shared.paths.lookup(&question.query) {
            Err(error) if error == EAGAIN => {
                if let Err(error) = self.locate(channel, target, question) {
                    channel.as_arc_borrow().fail(failure(error));
                }
            }
            path => self.attach_at(
                channel,
                target,
                self.whereabouts(target, &question, path.ok()),
            ),
        }
    }

    /// Where a destination is, as far as the cache of paths knows.
    pub(in crate::msg) fn cached_whereabouts(&self, target: &Target) -> Option<Whereabouts> {
        let question = self.question_about(target)?;
        self.whereabouts(
            target,
            &question,
            self.shared.paths.lookup(&question.query).ok(),
        )
    }

    /// The question whose answer can confirm a session for `target`, unless there is no candidate.
    fn question_about(&self, target: &Target) -> Option<OwnedQuery> {
        let source = self.peers.lock().source_towards(target)?;
        let mut question = target.question(&self.net);
        // A node with addresses of its own does not leave the source to the routing table.
        if !self.addrs.is_empty() && target.source.is_zero() {
            question.query.sgid = source;
        }
        Some(question)
    }

    fn locate(
        self: &Arc<Self>,
        channel: &Arc<Channel>,
        target: &Target,
        question: OwnedQuery,
    ) -> Result {
        let init = pin_init!(Locator {
            node: self.clone(),
            channel: channel.clone(),
            target: target.clone(),
            question,
            deadline: now_ms() + u64::from(CHECK_MS),
            asked <- new_mutex!(None),
            work <- new_work!(&self.shared.control),
        });
        let locator = Arc::pin_init(init, GFP_KERNEL)?;
        let mut asked = locator.asked.lock();
        let query = AsyncQuery::Path(locator.question.clone());
        // If the path service is too busy to ask, the deadline passes as for a silent SA.
        *asked = self
            .shared
            .paths
            .submit(query, 0, Some(locator.clone()), GFP_KERNEL)
            .ok();
        locator.kick();
        // Its timeout starts to run.
        channel.kick();
        Ok(())
    }

    /// With no path, the port towards the destination may be down while other lanes work.
    fn whereabouts(
        &self,
        target: &Target,
        question: &OwnedQuery,
        path: Option<Path>,
    ) -> Option<Whereabouts> {
        let (paths, query) = (&self.shared.paths, &question.query);
        let of_name = || paths.ip_address_of_name(query);
        // A search may have passed over a name's first addresses, although they have paths.
        let count = paths.addresses_of_name(query).map_or(0, |(_, count)| count);
        let mut members =
            (0..count).filter_map(|position| paths.path_to_nth_address(query, position));
        let is_sighted = |it: &Path| {
            self.peers
                .lock()
                .has_seen(target, &PeerLocation::of_path(it))
        };
        match members.find(is_sighted).or(path) {
            Some(path) => Some(Whereabouts::At(PeerLocation::of_path(&path))),
            None => target
                .dest
                .address()
                .or_else(of_name)
                .map(Whereabouts::Named),
        }
    }

    fn attach_at(
        self: &Arc<Self>,
        channel: &Arc<Channel>,
        target: &Target,
        found: Option<Whereabouts>,
    ) {
        let mut peers = self.peers.lock();
        // The client may have given up while the path was awaited, and its node may have stopped.
        if !channel.is_opening() {
            return;
        }
        let attached = peers.for_target(self, target, found, true).map_err(failure);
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
        if let Some((address, target)) = channel.misdirected().zip(channel.target.as_deref()) {
            self.peers.lock().forget(session, target, &address);
            self.shared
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
        route::is_local(&self.net, address) || self.port(&as_gid).is_some()
    }
}
