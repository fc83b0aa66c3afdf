// SPDX-License-Identifier: GPL-2.0

//! The exchange of Challenges and Proofs, which is step 4 of [`setup`](super::setup).

use super::Node;
use crate::{
    msg::{
        connection::ConnectionEnds, credentials::KernelCrypto, error::to_proto_error,
        policy::PeerProofs,
    },
    os::{crypto::Secret, host, random},
    proto::msg::{
        handshake::Handshake,
        hello::{Hello, Terms, FITS_MTU},
        ports::{Endpoint, TransportCode},
        proof::{self, PaddedHostName, Party, Transcript},
        queue::{OutgoingFrame, SendContext},
        Error as ProtoError,
    },
    rdma::{self, qp::QueuePair, Gid},
};
use kernel::prelude::*;

/// The part that this end has in a connection.
#[derive(PartialEq)]
pub(super) enum Side {
    Dialler,
    Acceptor,
}

/// The kind of a valid message from the peer.
#[derive(PartialEq)]
pub(super) enum PeerMessage {
    Challenge,
    Proof,
}

/// One end's state in the exchange. It is part of a queue's setup, and its methods may sleep.
pub(super) struct ProofExchange {
    pub(super) handshake: Handshake,
    pub(super) proofs: PeerProofs,
    /// The peer's host name, once its Proof has arrived.
    pub(super) host_name: PaddedHostName,
    transcript: Transcript,
    /// The X25519 secret of the two nodes, once the peer's Challenge has arrived.
    shared_secret: Option<Secret>,
}

/// An address in the form on which both ends agree. The prefix of an InfiniBand GID is zeroed,
/// because the ends may know their subnet by different prefixes.
fn canonical_address(endpoint: &Endpoint) -> Gid {
    let mut address = endpoint.address;
    if endpoint.transport == TransportCode::INFINIBAND {
        address.0[..8].fill(0);
    }
    address
}

/// Sends `parts`, padded with zeros to `len` bytes. A failure to post is reported when the receiver
/// is next polled.
fn send_message(qp: &mut QueuePair, parts: &[&[u8]], len: usize) -> Result<(), ProtoError> {
    let (buffer, _) = qp.sender.next_frame().ok_or(ProtoError::Reset)?;
    let mut rest = buffer.get_mut(..len).ok_or(ProtoError::Reset)?;
    for part in parts {
        let split = rest.split_at_mut_checked(part.len());
        let (head, tail) = split.ok_or(ProtoError::Reset)?;
        head.copy_from_slice(part);
        rest = tail;
    }
    rest.fill(0);
    qp.sender.send(OutgoingFrame {
        len,
        invalidate: None,
        context: SendContext::default(),
    });
    qp.sender.flush();
    Ok(())
}

impl ProofExchange {
    pub(super) fn new(
        node: &Node,
        ends: &ConnectionEnds,
        own: Hello,
        terms: Terms,
        side: Side,
    ) -> Result<KBox<Self>, ProtoError> {
        let is_dialler = side == Side::Dialler;
        let (port, physical) = node.ports.lock().endpoint_of(ends);
        let mut pair = ends.pair;
        pair.own = port;
        let proof_exchange = Self {
            handshake: Handshake {
                own,
                terms,
                is_dialler,
                queue_name: 0,
                pair,
                physical_ports: [physical, 0],
                has_transport_acks: ends.transport != rdma::Transport::Iwarp,
            },
            proofs: PeerProofs::new(ends.remote_end),
            host_name: [0; size_of::<PaddedHostName>()],
            transcript: Transcript::default(),
            shared_secret: None,
        };
        let mut this = KBox::new(proof_exchange, GFP_KERNEL).map_err(|_| ProtoError::NoMemory)?;
        let nonce = zerocopy::transmute!([random::u64(), random::u64()]);
        let address = canonical_address(&ends.pair.own);
        let key = node.credentials.public_key;
        *this.party(is_dialler) = Party::own(own.encode(), address, key, nonce, &port, physical);
        Ok(this)
    }

    /// The dialler's or the acceptor's part of the transcript.
    fn party(&mut self, is_dialler: bool) -> &mut Party {
        if is_dialler {
            &mut self.transcript.dialler
        } else {
            &mut self.transcript.acceptor
        }
    }

    pub(super) fn send_challenge(&mut self, qp: &mut QueuePair) -> Result<(), ProtoError> {
        let challenge = self.party(self.handshake.is_dialler).challenge();
        send_message(qp, &[challenge], challenge.len())
    }

    pub(super) fn send_proof(&mut self, node: &Node, qp: &mut QueuePair) -> Result<(), ProtoError> {
        let Handshake { own, terms, .. } = &self.handshake;
        let is_dialler = self.handshake.is_dialler;
        let secret = self.shared_secret.as_ref().ok_or(ProtoError::Protocol)?;
        let policy = node.context.policy.lock();
        let proof =
            self.transcript
                .prove::<KernelCrypto>(is_dialler, secret.expose(), policy.keys());
        drop(policy);
        if own.queue != 0 {
            return send_message(qp, &[proof.as_bytes()], size_of_val(&proof));
        }
        // Padding to a whole frame tests that full-size packets get through, before a channel needs
        // them. A dialler that cannot lower its MTU is spared the test, or it might get no lane.
        let len = if is_dialler || terms.peer.features & FITS_MTU != 0 {
            own.frame_size.min(terms.peer.frame_size).into()
        } else {
            size_of_val(&proof) + size_of::<PaddedHostName>()
        };
        let host_name = &host::name()[..size_of::<PaddedHostName>()];
        send_message(qp, &[proof.as_bytes(), host_name], len)
    }

    pub(super) fn send_refusal(qp: &mut QueuePair, error: ProtoError) -> Result<(), ProtoError> {
        let refusal = proof::refusal(error);
        send_message(qp, &[refusal.as_bytes()], size_of_val(&refusal))
    }

    /// Checks the peer's next message: first its Challenge, and then its Proof. A Proof must also
    /// satisfy the admission policy.
    pub(super) fn handle_message(
        &mut self,
        node: &Node,
        ends: &ConnectionEnds,
        message: &[u8],
    ) -> Result<PeerMessage, ProtoError> {
        let peer_is_dialler = !self.handshake.is_dialler;
        let Some(secret) = &self.shared_secret else {
            let terms = &self.handshake.terms;
            let identity = terms.peer.identity;
            let address = canonical_address(&ends.pair.peer);
            let peer = Party::peer::<KernelCrypto>(terms.peer_bytes, identity, address, message)?;
            self.shared_secret = match node.credentials.secret.agree(peer.public_key()) {
                Ok(secret) => Some(secret),
                Err(error) if error == EINVAL => return Err(ProtoError::Impostor),
                Err(error) => return Err(to_proto_error(error)),
            };
            let (port, physical) = peer.port();
            self.handshake.pair.peer.address = port.address;
            self.handshake.physical_ports[1] = physical;
            *self.party(peer_is_dialler) = peer;
            self.handshake.queue_name = self.transcript.queue_name();
            return Ok(PeerMessage::Challenge);
        };
        let policy = node.context.policy.lock();
        let proved = self.transcript.verify::<KernelCrypto>(
            peer_is_dialler,
            secret.expose(),
            policy.keys(),
            message,
        )?;
        self.host_name = proof::parse_host_name(message);
        policy.record_proofs(&mut self.proofs, proved);
        policy.check(&self.proofs)?;
        Ok(PeerMessage::Proof)
    }
}
