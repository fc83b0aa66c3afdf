// SPDX-License-Identifier: GPL-2.0

//! A session's work that may wait for memory or a mutex: making channels, dialling, and leaving.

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
        ports::PortPair,
        ports::TransportCode,
        session::{DialKind, HostTask},
        Error as ProtoError,
    },
};
use kernel::{prelude::*, sync::Arc};

/// Channels that are made in one run, so that a peer cannot keep the rest from being done.
const BUDGET: usize = 16;

/// The second work item of a session, which holds it until the session is removed.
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

    fn serve(&self, offer: &Offer) {
        let channel = match offer.address {
            Some(address) if !self.node.has_address(address) => Err(ProtoError::Moved),
            _ => self
                .node
                .listeners
                .new_channel_for(offer)
                .map_err(to_proto_error),
        };
        self.session.answer_offer(offer, channel);
    }

    /// Starts the dials that are due.
    fn dial_all(&self) {
        let (session, now) = (&self.session, now_ms());
        for _ in 0..DIALS_MAX {
            let Ok(dial) = session.with(|proto| proto.poll_dial(now)) else {
                return;
            };
            if let Err(error) = self.dial(dial) {
                session.with(|it| it.handle_dial_ended(dial, now, Some(to_proto_error(error))));
            }
            // The next dial may be due before the next tick.
            session.kick();
        }
    }

    fn dial(&self, dial: DialKind) -> Result {
        let (node, session) = (&self.node, &self.session);
        let target = match dial {
            DialKind::Destination => node.peers.lock().next_target(session).ok_or(EHOSTUNREACH)?,
            DialKind::Pair(PortPair { own, peer }, port) => {
                let dest = match peer.transport {
                    TransportCode::INFINIBAND => Dest::Gid(peer.address),
                    _ => {
                        // A VLAN has the link-local address of its parent.
                        let zone = node.peers.lock().zone_of(session, peer.address);
                        Dest::ip(
                            peer.address,
                            zone.or_else(|| Some(node.find_port(&own)?.ifindex))
                                .unwrap_or(0),
                        )
                    }
                };
                PeerTarget::new(dest, port, session.class)
            }
            DialKind::FurtherQueue(id, _, port) => {
                let ends = session.lane_ends(id.lane.into()).ok_or(ECANCELED)?;
                PeerTarget::new(ends.peer_addr(), port, session.class)
            }
        };
        let prepared = Connector::prepare(node)?;
        session.add_dial(prepared.waker())?;
        prepared.dial(DialRequest {
            session: session.clone(),
            kind: dial,
            target,
            is_speculative: session.with(|proto| proto.is_speculative(dial)),
        });
        Ok(())
    }
}

impl Task for SessionWorker {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let (_no_io, node, session) = (NoIo::enter(), &this.node, &this.session);
        for _ in 0..BUDGET {
            match session.poll_host_task() {
                Some(HostTask::Offer(offer)) => this.serve(&offer),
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
            this.dial_all();
        }
        if session.is_finished() && node.peers.lock().remove_if_finished(node, session) {
            this.work.stop();
            session.close();
        }
    }
}
