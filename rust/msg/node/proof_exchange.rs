// SPDX-License-Identifier: GPL-2.0

//! What the ends of a new connection say and prove before it becomes a queue.

use super::Node;
use crate::proto::msg::hello::FITS_MTU;
use crate::{
    msg::{
        connection::ConnectionEnds, credentials::KernelCrypto, error::to_proto_error,
        policy::PeerProofs,
    },
    os::{crypto::Secret, host, random},
    proto::msg::{
        handshake::Handshake,
        hello::{Hello, Terms},
        ports::{Endpoint, TransportCode},
        proof::{self, PaddedHostName, Party, Transcript},
        queue::{OutgoingFrame, SendContext},
        Error as ProtoError,
    },
    rdma::{self, qp::QueuePair, Gid},
};
use kernel::prelude::*;

pub(super) struct ProofExchange {
    pub(super) handshake: Handshake,
    pub(super) proofs: PeerProofs,
    /// The peer's, once its proof has come.
    pub(super) host_name: PaddedHostName,
    transcript: Transcript,
    /// Once the peer's challenge has come.
    shared_secret: Option<Secret>,
}

/// An address as both ends see it. They may know an InfiniBand subnet by different prefixes.
fn canonical_address(endpoint: &Endpoint) -> Gid {
    let mut address = endpoint.address;
    if endpoint.transport == TransportCode::INFINIBAND {
        address.0[..8].fill(0);
    }
    address
}

/// Sends `parts`, and zeros up to `len`. A failure to post shows as a fault of the receiver.
fn send_message(qp: &mut QueuePair, parts: &[&[u8]], len: usize) -> Result<(), ProtoError> {
    let buffer = qp
        .sender
        .next_frame()
        .and_then(|(buffer, _)| buffer.get_mut(..len));
    let mut rest = buffer.ok_or(ProtoError::Reset)?;
    for part in parts {
        let room;
        (room, rest) = rest
            .split_at_mut_checked(part.len())
            .ok_or(ProtoError::Reset)?;
        room.copy_from_slice(part);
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
        dialled: bool,
    ) -> Result<KBox<Self>, ProtoError> {
        let (port, physical) = node.ports.lock().endpoint_of(ends);
        let mut pair = ends.pair;
        pair.own = port;
        let proof_exchange = Self {
            handshake: Handshake {
                own,
                terms,
                is_dialler: dialled,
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
        let (address, public) = (
            canonical_address(&ends.pair.own),
            node.credentials.public_key,
        );
        *this.party(dialled) = Party::own(own.encode(), address, public, nonce, &port, physical);
        Ok(this)
    }

    fn party(&mut self, dialler: bool) -> &mut Party {
        match dialler {
            true => &mut self.transcript.dialler,
            false => &mut self.transcript.acceptor,
        }
    }

    pub(super) fn send_challenge(&mut self, qp: &mut QueuePair) -> Result<(), ProtoError> {
        let challenge = self.party(self.handshake.is_dialler).challenge();
        send_message(qp, &[challenge], challenge.len())
    }

    pub(super) fn send_proof(&mut self, node: &Node, qp: &mut QueuePair) -> Result<(), ProtoError> {
        let shared = self
            .shared_secret
            .as_ref()
            .ok_or(ProtoError::Protocol)?
            .expose();
        let (dialled, policy) = (self.handshake.is_dialler, node.context.policy.lock());
        let proof = self
            .transcript
            .prove::<KernelCrypto>(dialled, shared, policy.keys());
        drop(policy);
        let Handshake { own, terms, .. } = &self.handshake;
        if own.queue != 0 {
            return send_message(qp, &[proof.as_bytes()], size_of_val(&proof));
        }
        // A whole frame shows that packets of the full size get through, before any channel needs that.
        // But a dialler that cannot lower its MTU would then get no lane at all.
        let len = match dialled || terms.peer.features & FITS_MTU != 0 {
            true => own.frame_size.min(terms.peer.frame_size).into(),
            false => size_of_val(&proof) + size_of::<PaddedHostName>(),
        };
        send_message(
            qp,
            &[
                proof.as_bytes(),
                &host::name()[..size_of::<PaddedHostName>()],
            ],
            len,
        )
    }

    pub(super) fn send_refusal(qp: &mut QueuePair, why: ProtoError) -> Result<(), ProtoError> {
        let refusal = proof::refusal(why);
        send_message(qp, &[refusal.as_bytes()], size_of_val(&refusal))
    }

    /// Takes the peer's next message. Returns whether that was its proof, and not its challenge.
    pub(super) fn handle_message(
        &mut self,
        node: &Node,
        ends: &ConnectionEnds,
        message: &[u8],
    ) -> Result<bool, ProtoError> {
        let Handshake {
            terms,
            is_dialler: dialled,
            ..
        } = self.handshake;
        let Some(shared) = &self.shared_secret else {
            let address = canonical_address(&ends.pair.peer);
            let peer = Party::peer::<KernelCrypto>(
                terms.peer_bytes,
                terms.peer.identity,
                address,
                message,
            )?;
            let shared = node.credentials.secret.agree(peer.public_key());
            self.shared_secret = Some(shared.map_err(|error| match error == EINVAL {
                true => ProtoError::Impostor,
                false => to_proto_error(error),
            })?);
            let (port, physical) = peer.port();
            (
                self.handshake.pair.peer.address,
                self.handshake.physical_ports[1],
            ) = (port.address, physical);
            *self.party(!dialled) = peer;
            self.handshake.queue_name = self.transcript.queue_name();
            return Ok(false);
        };
        let policy = node.context.policy.lock();
        let proved = self.transcript.verify::<KernelCrypto>(
            !dialled,
            shared.expose(),
            policy.keys(),
            message,
        )?;
        self.host_name = proof::parse_host_name(message);
        policy.record_proofs(&mut self.proofs, proved);
        policy.check(&self.proofs).map(|()| true)
    }
}
