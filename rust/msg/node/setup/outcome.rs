// SPDX-License-Identifier: GPL-2.0

//! The end of a setup: its connection joins a session, or its owner learns why not.

use super::{retry::UNFREED_DIALS_MAX, search::AddressSearch, DialRequest, QueueSetup, SetupStage};
use crate::{
    msg::{
        connection::ConnectionEnds,
        error::to_proto_error,
        info::PeerInfo,
        node::attachment::QueueAttachment,
        peers::{AnsweredDial, Peers, SessionKey},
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
    /// The session of whoever has turned out to be at the other end.
    fn session_of(
        &self,
        peers: &mut Peers,
        handshake: &Handshake,
        ends: &ConnectionEnds,
    ) -> Result<Arc<Session>, ProtoError> {
        let (node, dial_request) = (&self.node, self.dial_request.as_ref());
        let key = SessionKey::new(node, &handshake.terms, handshake.is_dialler);
        match dial_request.map(|it| (it, it.kind)) {
            _ if node.is_stopping() => Err(ProtoError::Cancelled),
            // The session checks that it has the lane, and that the ports are that lane's.
            _ if self.queue_number != 0 => peers.find(key).ok_or(ProtoError::NoNode),
            Some((_, DialKind::Pair(pair, _))) if pair != handshake.pair => Err(ProtoError::NoNode),
            Some((it, dial)) => {
                let former = self
                    .search
                    .as_ref()
                    .and_then(AddressSearch::former_location);
                let answered = AnsweredDial {
                    kind: dial,
                    target: &it.target,
                    former,
                };
                let found = peers.on_dial_answered(node, &it.session, answered, ends, key);
                found.map_err(to_proto_error)
            }
            None => peers.session_for_peer(node, key).map_err(to_proto_error),
        }
    }

    /// Makes the connection a queue of its session.
    pub(super) fn join_session(&mut self, connector: &Waker) -> Result<(), ProtoError> {
        let (Some(connection), Some(proof_exchange)) = (&self.connection, &self.proof_exchange)
        else {
            return Err(ProtoError::Cancelled);
        };
        let (node, handshake, ends) = (&self.node, &proof_exchange.handshake, &connection.ends);
        // The policy may have changed while the peer took its time.
        let policy = node.context.policy.lock();
        policy.check(&proof_exchange.proofs)?;
        let peer = (self.queue_number == 0).then(|| PeerInfo {
            identity: handshake.terms.peer.identity,
            version: handshake.terms.version,
            has_key: policy.has_cluster_key(&proof_exchange.proofs),
            addr: ends.peer_addr(),
            device: ends.device,
            features: handshake.terms.peer.features,
            host_name: proof_exchange.host_name,
            port: ends.port,
            transport: ends.transport,
        });
        drop(policy);
        let room = KBox::new_uninit(GFP_KERNEL).map_err(|_| ProtoError::NoMemory)?;
        let mut peers = node.peers.lock();
        let session = self.session_of(&mut peers, handshake, ends)?;
        let prepared = Queue::prepare(&node.context.queues, &session.info, connection, handshake);
        let prepared = prepared.map_err(to_proto_error)?;
        let id = session.add_queue(&prepared.queue, handshake, peer);
        let id = id.map_err(|why| match why {
            StopReason::Disabled => ProtoError::Disabled,
            _ => ProtoError::Cancelled,
        })?;
        if self.queue_number == 0 {
            let dialled = self.dial_request.as_ref().map(|it| it.target.port);
            peers.on_lane_connected(&session, dialled.unwrap_or(handshake.terms.peer.port), ends);
        }
        drop(peers);
        let attachment = room.write(QueueAttachment {
            node: node.clone(),
            session,
            id,
            peer: handshake.terms.peer.identity,
            proofs: proof_exchange.proofs,
        });
        attachment.report_start(ends, connection.qp.has_mrs());
        self.notify_owner(connector, None);
        if let Some(connection) = self.connection.take() {
            prepared.start(connection, attachment);
        }
        Ok(())
    }

    fn notify_owner(&self, connector: &Waker, why: Option<ProtoError>) {
        match &self.dial_request {
            Some(it) => it.session.handle_dial_ended(
                connector,
                it.kind,
                &it.target,
                !it.is_speculative,
                why,
            ),
            None => self.node.end_accept(connector),
        }
    }

    /// Records a failure without waiting for the CM, and returns its true reason.
    ///
    /// A dial to a client's destination is reported at once, since the next may take another port.
    /// Other connections are reported by [`Self::free`]. So a pair of ports is not dialled again
    /// while its CM is stuck, and dead connections cannot pile up.
    pub(in crate::msg::node) fn fail(&mut self, connector: &Waker, why: ProtoError) -> ProtoError {
        let why = match self.stage {
            SetupStage::Refusing(why) => why,
            _ => why,
        };
        if let Some(ends) = self.connection.as_ref().map(|it| &it.ends) {
            let peer = ends.pair.peer.address.to_ip();
            match why {
                ProtoError::TimedOut => self.report_timeout(why),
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
        let session = self.dial_request.as_ref().map_or(0, |it| it.session.serial);
        trace::lane(session, 0, c"not connected", Err(why.into()));
        let counter = match self.queue_number {
            0 => stats::LANES_NOT_CONNECTED,
            _ => stats::QUEUES_NOT_CONNECTED,
        };
        self.node
            .account
            .add(counter, (why != ProtoError::Cancelled).into());

        let is_urgent =
            |it: &DialRequest| it.kind == DialKind::Destination || self.connection.is_none();
        let unfreed = &self.node.unfreed_dials;
        if self.dial_request.as_ref().is_some_and(is_urgent)
            && unfreed.load(Relaxed) < UNFREED_DIALS_MAX
        {
            unfreed.add(1, Relaxed);
            self.is_reported = true;
            self.notify_owner(connector, Some(why));
        }
        why
    }

    /// Follows [`Self::fail`], and may wait for the CM.
    pub(in crate::msg::node) fn free(&mut self, connector: &Waker, why: ProtoError) {
        if let Some(request) = self.request.take() {
            // What has failed here is no reason for the peer to stop trying.
            request.reject(match why {
                ProtoError::NoMemory | ProtoError::TooManyPeers => why,
                _ => ProtoError::Reset,
            });
        }
        (self.resolver, self.connection) = (None, None);
        match self.is_reported {
            true => _ = self.node.unfreed_dials.fetch_sub(1, Relaxed),
            false => self.notify_owner(connector, Some(why)),
        }
    }
}
