// SPDX-License-Identifier: GPL-2.0

//! The end of a setup: its connection joins a session, or its owner learns why not.

use super::{retry::UNFREED_DIALS_MAX, search::Search, Purpose, Setup, Stage};
use crate::{
    msg::{
        error::failure,
        info::Peer,
        node::attachment::Attachment,
        peers::{Key, Peers},
        queue::Queue,
        session::Session,
        transport::Ends,
    },
    os::{log::warn_limited, trace_msg as trace},
    proto::msg::{handshake::Handshake, queue::Stop, session::Dial, Error as Failure},
    rdma::Waker,
    stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

impl Setup {
    /// The session of whoever has turned out to be at the other end.
    fn session_of(
        &self,
        peers: &mut Peers,
        handshake: &Handshake,
        ends: &Ends,
    ) -> Result<Arc<Session>, Failure> {
        let (node, purpose) = (&self.node, self.purpose.as_ref());
        let key = Key::new(node, &handshake.terms, handshake.dialled);
        match purpose.map(|it| (it, it.dial)) {
            _ if node.is_stopping() => Err(Failure::Cancelled),
            // The session checks that it has the lane, and that the ports are that lane's.
            _ if self.number != 0 => peers.find(key).ok_or(Failure::NoNode),
            Some((_, Dial::Between(pair, _))) if pair != handshake.pair => Err(Failure::NoNode),
            Some((it, dial)) => {
                let former = self.search.as_ref().and_then(Search::former_place);
                let found = peers.answered(node, &it.session, dial, &it.target, former, ends, key);
                found.map_err(failure)
            }
            None => peers.for_peer(node, key).map_err(failure),
        }
    }

    /// Makes the connection a queue of its session.
    pub(super) fn join(&mut self, connector: &Waker) -> Result<(), Failure> {
        let (Some(connection), Some(greeting)) = (&self.connection, &self.greeting) else {
            return Err(Failure::Cancelled);
        };
        let (node, handshake, ends) = (&self.node, &greeting.handshake, &connection.ends);
        // The policy may have changed while the peer took its time.
        let policy = node.shared.policy.lock();
        policy.check(&greeting.pass)?;
        let peer = (self.number == 0).then(|| Peer {
            identity: handshake.terms.peer.identity,
            version: handshake.terms.version,
            has_key: policy.has_cluster_key(&greeting.pass),
            addr: ends.peer_addr(),
            device: ends.device,
            features: handshake.terms.peer.features,
            host_name: greeting.host_name,
            port: ends.port,
            transport: ends.transport,
        });
        drop(policy);
        let room = KBox::new_uninit(GFP_KERNEL).map_err(|_| Failure::NoMemory)?;
        let mut peers = node.peers.lock();
        let session = self.session_of(&mut peers, handshake, ends)?;
        let prepared = Queue::prepare(&node.shared.queues, &session.info, connection, handshake);
        let prepared = prepared.map_err(failure)?;
        let id = session.offer_queue(&prepared.queue, handshake, peer);
        let id = id.map_err(|why| match why {
            Stop::Disabled => Failure::Disabled,
            _ => Failure::Cancelled,
        })?;
        if self.number == 0 {
            let dialled = self.purpose.as_ref().map(|it| it.target.port);
            peers.arrived(&session, dialled.unwrap_or(handshake.terms.peer.port), ends);
        }
        drop(peers);
        let attachment = room.write(Attachment {
            node: node.clone(),
            session,
            id,
            peer: handshake.terms.peer.identity,
            pass: greeting.pass,
        });
        attachment.report_start(ends, connection.qp.has_mrs());
        self.let_go(connector, None);
        if let Some(connection) = self.connection.take() {
            prepared.start(connection, attachment);
        }
        Ok(())
    }

    fn let_go(&self, connector: &Waker, why: Option<Failure>) {
        match &self.purpose {
            Some(it) => {
                it.session
                    .dial_ended(connector, it.dial, &it.target, !it.is_speculative, why)
            }
            None => self.node.end_accept(connector),
        }
    }

    /// Records a failure without waiting for the CM, and returns its true reason.
    ///
    /// A dial to a client's destination is reported at once, since the next may take another port.
    /// Other connections are reported by [`Self::free`]. So a pair of ports is not dialled again
    /// while its CM is stuck, and dead connections cannot pile up.
    pub(in crate::msg::node) fn fail(&mut self, connector: &Waker, why: Failure) -> Failure {
        let why = match self.stage {
            Stage::Refusing(why) => why,
            _ => why,
        };
        if let Some(ends) = self.connection.as_ref().map(|it| &it.ends) {
            let peer = ends.pair.peer.address.to_ip();
            match why {
                Failure::TimedOut => self.report_timeout(why),
                Failure::Mtu => warn_limited!(
                    "large packets to {:?} are lost: check the MTUs on the way\n",
                    peer
                ),
                Failure::NotAdmitted if self.node.shared.policy.lock().is_closed() => {
                    warn_limited!(
                        "{:?} is refused: only this machine is admitted until 'ferry key load' \
                         or 'ferry admit set' is run\n",
                        peer
                    )
                }
                Failure::NotAdmitted => warn_limited!(
                    "no lane with {:?} is admitted: see 'ferry admit' at both ends\n",
                    peer
                ),
                Failure::WrongKey => warn_limited!("no cluster key is shared with {:?}\n", peer),
                Failure::Impostor => {
                    warn_limited!("identity not proved on a lane with {:?}\n", peer)
                }
                _ => {}
            }
        }
        let session = self.purpose.as_ref().map_or(0, |it| it.session.serial);
        trace::lane(session, 0, c"not connected", Err(why.into()));
        let counter = match self.number {
            0 => stats::LANES_NOT_CONNECTED,
            _ => stats::QUEUES_NOT_CONNECTED,
        };
        self.node
            .account
            .add(counter, (why != Failure::Cancelled).into());

        let is_urgent = |it: &Purpose| it.dial == Dial::Anywhere || self.connection.is_none();
        let unfreed = &self.node.unfreed_dials;
        if self.purpose.as_ref().is_some_and(is_urgent) && unfreed.load(Relaxed) < UNFREED_DIALS_MAX
        {
            unfreed.add(1, Relaxed);
            self.is_reported = true;
            self.let_go(connector, Some(why));
        }
        why
    }

    /// Follows [`Self::fail`], and may wait for the CM.
    pub(in crate::msg::node) fn free(&mut self, connector: &Waker, why: Failure) {
        if let Some(request) = self.request.take() {
            // What has failed here is no reason for the peer to stop trying.
            request.reject(match why {
                Failure::NoMemory | Failure::TooManyPeers => why,
                _ => Failure::Reset,
            });
        }
        (self.route, self.connection) = (None, None);
        match self.is_reported {
            true => _ = self.node.unfreed_dials.fetch_sub(1, Relaxed),
            false => self.let_go(connector, Some(why)),
        }
    }
}
