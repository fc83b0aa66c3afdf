// SPDX-License-Identifier: GPL-2.0

//! The end of a setup: the connection joins a session, or the failure is reported and freed.

use super::{retry::UNFREED_DIALS_MAX, search::AddressSearch, QueueSetup, SetupStage};
use crate::{
    msg::{
        connection::{Connection, ConnectionEnds},
        error::to_proto_error,
        info::PeerInfo,
        node::attachment::QueueAttachment,
        peers::{AnsweredDial, Peers, SessionKey, SessionRequester},
        queue::Queue,
        session::Session,
    },
    os::{log::warn_limited, trace_msg as trace},
    proto::msg::{handshake::Handshake, queue::StopReason, session::DialKind, Error as ProtoError},
    rdma::Waker,
    stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

impl QueueSetup {
    /// Finds or makes the session of the peer that has proved its identity.
    fn session_of(
        &self,
        peers: &mut Peers,
        handshake: &Handshake,
        ends: &ConnectionEnds,
    ) -> Result<Arc<Session>, ProtoError> {
        let node = &self.node;
        if node.is_stopping() {
            return Err(ProtoError::Cancelled);
        }
        let key = match self.dial_request {
            Some(_) => SessionKey::for_dial(&handshake.terms),
            None => SessionKey::for_accept(node, &handshake.terms),
        };
        if self.queue_number != 0 {
            // The session checks that it has the lane, and that the ports are that lane's.
            return peers.find(key).ok_or(ProtoError::NoNode);
        }
        let Some(dial) = &self.dial_request else {
            let session = peers.session_for_key(node, key, SessionRequester::Peer);
            return session.map_err(to_proto_error);
        };
        if matches!(dial.kind, DialKind::Pair(pair, _) if pair != handshake.pair) {
            return Err(ProtoError::NoNode);
        }
        let search = self.search.as_ref();
        let answered = AnsweredDial {
            kind: dial.kind,
            target: &dial.target,
            former_location: search.and_then(AddressSearch::former_location),
        };
        let session = peers.on_dial_answered(node, &dial.session, answered, ends, key);
        session.map_err(to_proto_error)
    }

    /// Makes the connection a queue of its session.
    #[inline(never)] // Limits the stack.
    pub(super) fn join_session(&mut self, connector: &Waker) -> Result<(), ProtoError> {
        let node = &self.node;
        let connection = self.connection.as_ref().ok_or(ProtoError::Cancelled)?;
        let exchange = self.proof_exchange.as_ref().ok_or(ProtoError::Cancelled)?;
        let handshake = &exchange.handshake;
        let ends = &connection.ends;
        // The policy may have changed since the peer's Proof was checked.
        let policy = node.context.policy.lock();
        policy.check(&exchange.proofs)?;
        let peer = (self.queue_number == 0).then(|| PeerInfo {
            identity: handshake.terms.peer.identity,
            version: handshake.terms.version,
            has_key: policy.has_cluster_key(&exchange.proofs),
            addr: ends.peer_addr(),
            source: ends.pair.own.address,
            device: ends.device,
            features: handshake.terms.peer.features,
            host_name: exchange.host_name,
            port: ends.port,
            transport: ends.transport,
        });
        drop(policy);
        // Allocate first, because nothing may fail once the session has the queue.
        let memory = KBox::new_uninit(GFP_KERNEL).map_err(|_| ProtoError::NoMemory)?;
        let mut peers = node.peers.lock();
        let session = self.session_of(&mut peers, handshake, ends)?;
        let prepared = Queue::prepare(&node.context.queues, &session.info, connection, handshake);
        let prepared = prepared.map_err(to_proto_error)?;
        let id = session.add_queue(&prepared.queue, handshake, peer);
        let id = id.map_err(|reason| match reason {
            StopReason::Disabled => ProtoError::Disabled,
            _ => ProtoError::Cancelled,
        })?;
        if self.queue_number == 0 {
            let dialled_port = self.dial_request.as_ref().map(|dial| dial.target.port);
            let port = dialled_port.unwrap_or(handshake.terms.peer.port);
            peers.on_lane_connected(&session, port, ends);
        }
        drop(peers);
        let attachment = memory.write(QueueAttachment {
            node: node.clone(),
            session,
            id,
            peer: handshake.terms.peer.identity,
            proofs: exchange.proofs,
        });
        attachment.report_start(ends, connection.qp.has_mrs());
        self.notify_owner(connector, None);
        if let Some(connection) = self.connection.take() {
            prepared.start(connection, attachment);
        }
        Ok(())
    }

    /// Tells the session that dialled, or the node that accepted, that the setup has ended.
    fn notify_owner(&self, connector: &Waker, error: Option<ProtoError>) {
        let Some(dial) = &self.dial_request else {
            return self.node.accepts.lock().remove(connector);
        };
        dial.session.handle_dial_ended(
            connector,
            dial.kind,
            &dial.target,
            dial.is_speculative,
            error,
        );
    }

    /// Logs and counts a failure without waiting for the CM. Returns the error for [`Self::free`].
    ///
    /// The owner is told at once of a dial that has no connection to free, and of a dial to a
    /// client's destination, since the next dial may take another port. Otherwise [`Self::free`]
    /// tells the owner. So a pair of ports is not dialled again while its CM is stuck, and dead
    /// connections cannot pile up.
    pub(in crate::msg::node) fn fail(
        &mut self,
        connector: &Waker,
        error: ProtoError,
    ) -> ProtoError {
        // After a refusal, its reason matters more than how the connection then ended.
        let error = match self.stage {
            SetupStage::Refusing(refusal) => refusal,
            _ => error,
        };
        if let Some(Connection { ends, .. }) = &self.connection {
            let peer = ends.pair.peer.address.to_ip();
            match error {
                ProtoError::TimedOut => self.report_timeout(),
                ProtoError::Mtu => warn_limited!(
                    "large packets to {:?} are lost: check the MTUs on the way\n",
                    peer
                ),
                ProtoError::NotAdmitted if self.node.context.policy.lock().is_closed() => {
                    warn_limited!(
                        "{:?} is refused: only this machine is admitted until 'ferry key load' \
                         or 'ferry admit set' is run\n",
                        peer
                    )
                }
                ProtoError::NotAdmitted => warn_limited!(
                    "no lane with {:?} is admitted: see 'ferry admit' at both ends\n",
                    peer
                ),
                ProtoError::WrongKey => warn_limited!("no cluster key is shared with {:?}\n", peer),
                ProtoError::Impostor => {
                    warn_limited!("identity not proved on a lane with {:?}\n", peer)
                }
                _ => {}
            }
        }
        let dial = self.dial_request.as_ref();
        let serial = dial.map_or(0, |dial| dial.session.serial);
        trace::lane(serial, 0, c"not connected", Err(error.into()));
        let counter = match self.queue_number {
            0 => stats::LANES_NOT_CONNECTED,
            _ => stats::QUEUES_NOT_CONNECTED,
        };
        if error != ProtoError::Cancelled {
            self.node.account.inc(counter);
        }

        let is_urgent = dial
            .is_some_and(|dial| dial.kind == DialKind::Destination || self.connection.is_none());
        let unfreed = &self.node.unfreed_dials;
        if is_urgent && unfreed.load(Relaxed) < UNFREED_DIALS_MAX {
            unfreed.add(1, Relaxed);
            self.is_reported = true;
            self.notify_owner(connector, Some(error));
        }
        error
    }

    /// Call after [`Self::fail`], on the teardown workqueue. It may wait for the CM.
    pub(in crate::msg::node) fn free(&mut self, connector: &Waker, error: ProtoError) {
        if let Some(request) = self.request.take() {
            // A local failure must not make the peer stop trying, so most errors become `Reset`.
            request.reject(match error {
                ProtoError::NoMemory | ProtoError::TooManyPeers => error,
                _ => ProtoError::Reset,
            });
        }
        self.resolver = None;
        self.connection = None;
        if self.is_reported {
            self.node.unfreed_dials.fetch_sub(1, Relaxed);
        } else {
            self.notify_owner(connector, Some(error));
        }
    }
}
