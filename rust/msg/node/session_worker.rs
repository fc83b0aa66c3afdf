// SPDX-License-Identifier: GPL-2.0

//! A session's work that may wait for memory or for the node's mutexes: making the channels that
//! the peer opens, dialling, and removing the finished session.

use super::{connector::Connector, setup::DialRequest, Node};
use crate::{
    msg::{
        connection::PeerTarget,
        error::to_proto_error,
        session::{Session, DIALS_MAX},
    },
    os::{
        task::NoIo,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    path::Dest,
    proto::msg::{
        channel::Offer,
        ports::{PortPair, TransportCode},
        session::{DialKind, HostTask},
        Error as ProtoError,
    },
};
use kernel::{prelude::*, sync::Arc};

/// The most tasks in one run, so that a peer that keeps opening channels cannot starve other work.
const BUDGET: usize = 16;

/// A session's second work item, which runs on the control workqueue. The session and its worker
/// hold each other until the worker removes the session.
#[pin_data]
pub(super) struct SessionWorker {
    node: Arc<Node>,
    session: Arc<Session>,
    #[pin]
    work: Work<Self>,
}

impl SessionWorker {
    pub(super) fn new(node: &Arc<Node>, session: &Arc<Session>) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            node: node.clone(),
            session: session.clone(),
            work <- new_work!(&node.context.control),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Answers the peer's request to open a channel.
    #[inline(never)] // Limits the stack.
    fn handle_offer(&self, offer: &Offer) {
        let listeners = &self.node.listeners;
        let channel = match offer.address {
            Some(address) if !self.node.has_address(address) => Err(ProtoError::Moved),
            _ => listeners.new_channel_for(offer).map_err(to_proto_error),
        };
        self.session.answer_offer(offer, channel);
    }

    /// Starts the dials that are due.
    fn start_due_dials(&self) {
        let session = &self.session;
        let now = now_ms();
        for _ in 0..DIALS_MAX {
            let Ok(kind) = session.with(|proto| proto.poll_dial(now)) else {
                return;
            };
            if let Err(error) = self.dial(kind).map_err(to_proto_error) {
                session.with(|proto| proto.handle_dial_ended(kind, now, Some(error)));
            }
            // Have the session set its timer, since the next dial may be due before the next tick.
            session.kick();
        }
    }

    #[inline(never)] // Limits the stack.
    fn dial(&self, kind: DialKind) -> Result {
        let Self { node, session, .. } = self;
        let target = match kind {
            DialKind::Destination => node.peers.lock().next_target(session).ok_or(EHOSTUNREACH)?,
            DialKind::Pair(pair, port) if pair.peer.transport == TransportCode::INFINIBAND => {
                PeerTarget::new(Dest::Gid(pair.peer.address), port, session.class)
            }
            DialKind::Pair(PortPair { own, peer }, port) => {
                // A VLAN has the link-local address of its parent, so the local port does not
                // determine the interface. Prefer the interface on which the peer was found.
                let zone = node.peers.lock().zone_of(session, peer.address);
                let zone =
                    zone.unwrap_or_else(|| node.find_port(&own).map_or(0, |own| own.ifindex));
                PeerTarget::new(Dest::ip(peer.address, zone), port, session.class)
            }
            DialKind::FurtherQueue(id, _, port) => {
                let ends = session.lane_ends(id.lane.into()).ok_or(ECANCELED)?;
                PeerTarget::new(ends.peer_addr(), port, session.class)
            }
        };
        let mut prepared = Connector::prepare(node)?;
        session.add_dial(prepared.waker())?;
        prepared.setup.dial(DialRequest {
            session: session.clone(),
            kind,
            target,
            is_speculative: session.with(|proto| proto.is_speculative(kind)),
        });
        prepared.start();
        Ok(())
    }
}

impl Task for SessionWorker {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let Self { node, session, .. } = &**this;
        for _ in 0..BUDGET {
            match session.poll_host_task() {
                Some(HostTask::Offer(offer)) => this.handle_offer(&offer),
                Some(HostTask::Misdirected(channel)) => node.redirect(session, &channel),
                None => break,
            }
        }
        let due = session.take_due_work();
        if due.presence_changed {
            node.peers.lock().on_presence_changed(node, session);
        }
        if due.announce {
            node.announce_to(session);
        }
        if !node.is_stopping() {
            this.start_due_dials();
        }
        // The first test only saves taking the lock. `remove_if_finished` repeats it.
        if session.is_finished() && node.peers.lock().remove_if_finished(node, session) {
            this.work.stop();
            session.close();
        }
    }
}
