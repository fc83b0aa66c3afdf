// SPDX-License-Identifier: GPL-2.0

//! What the ends of a new connection say and prove before it becomes a queue.

use super::Node;
use crate::proto::msg::hello::FITS_MTU;
use crate::{
    msg::{credentials::Crypto, error::failure, policy::Pass, transport::Ends},
    os::{crypto::Secret, host, random},
    proto::msg::{
        handshake::Handshake,
        hello::{Hello, Terms},
        ports::{Endpoint, TransportCode},
        proof::{self, HostName, Party, Transcript},
        queue::{Outgoing, Receipt},
        Error as Failure,
    },
    rdma::{self, qp::QueuePair, Gid},
};
use kernel::prelude::*;

pub(super) struct Greeting {
    pub(super) handshake: Handshake,
    pub(super) pass: Pass,
    /// The peer's, once its proof has come.
    pub(super) host_name: HostName,
    transcript: Transcript,
    /// Once the peer's challenge has come.
    shared: Option<Secret>,
}

/// An address as both ends see it. They may know an InfiniBand subnet by different prefixes.
fn witnessed(endpoint: &Endpoint) -> Gid {
    let mut address = endpoint.address;
    if endpoint.transport == TransportCode::INFINIBAND {
        address.0[..8].fill(0);
    }
    address
}

/// Sends `parts`, and zeros up to `len`. A failure to post shows as a fault of the receiver.
fn say(qp: &mut QueuePair, parts: &[&[u8]], len: usize) -> Result<(), Failure> {
    let buffer = qp
        .sender
        .next_frame()
        .and_then(|(buffer, _)| buffer.get_mut(..len));
    let mut rest = buffer.ok_or(Failure::Reset)?;
    for part in parts {
        let room;
        (room, rest) = rest
            .split_at_mut_checked(part.len())
            .ok_or(Failure::Reset)?;
        room.copy_from_slice(part);
    }
    rest.fill(0);
    qp.sender.send(Outgoing {
        len,
        invalidate: None,
        receipt: Receipt::default(),
    });
    qp.sender.flush();
    Ok(())
}

impl Greeting {
    pub(super) fn new(
        node: &Node,
        ends: &Ends,
        own: Hello,
        terms: Terms,
        dialled: bool,
    ) -> Result<KBox<Self>, Failure> {
        let (port, physical) = node.ports.lock().endpoint_of(ends);
        let mut pair = ends.pair;
        pair.own = port;
        let greeting = Self {
            handshake: Handshake {
                own,
                terms,
                dialled,
                name: 0,
                pair,
                physical: [physical, 0],
                acknowledges: ends.transport != rdma::Transport::Iwarp,
            },
            pass: Pass::new(ends.origin),
            host_name: [0; size_of::<HostName>()],
            transcript: Transcript::default(),
            shared: None,
        };
        let mut this = KBox::new(greeting, GFP_KERNEL).map_err(|_| Failure::NoMemory)?;
        let nonce = zerocopy::transmute!([random::u64(), random::u64()]);
        let (address, public) = (witnessed(&ends.pair.own), node.credentials.public);
        *this.party(dialled) = Party::own(own.encode(), address, public, nonce, &port, physical);
        Ok(this)
    }

    fn party(&mut self, dialler: bool) -> &mut Party {
        match dialler {
            true => &mut self.transcript.dialler,
            false => &mut self.transcript.acceptor,
        }
    }

    pub(super) fn challenge(&mut self, qp: &mut QueuePair) -> Result<(), Failure> {
        let challenge = self.party(self.handshake.dialled).challenge();
        say(qp, &[challenge], challenge.len())
    }

    pub(super) fn prove(&mut self, node: &Node, qp: &mut QueuePair) -> Result<(), Failure> {
        let shared = self.shared.as_ref().ok_or(Failure::Protocol)?.expose();
        let (dialled, policy) = (self.handshake.dialled, node.shared.policy.lock());
        let proof = self
            .transcript
            .prove::<Crypto>(dialled, shared, policy.keys());
        drop(policy);
        let Handshake { own, terms, .. } = &self.handshake;
        if own.queue != 0 {
            return say(qp, &[proof.as_bytes()], size_of_val(&proof));
        }
        // A whole frame shows that packets of the full size get through, before any channel needs that.
        // But a dialler that cannot lower its MTU would then get no lane at all.
        let len = match dialled || terms.peer.features & FITS_MTU != 0 {
            true => own.frame_size.min(terms.peer.frame_size).into(),
            false => size_of_val(&proof) + size_of::<HostName>(),
        };
        say(
            qp,
            &[proof.as_bytes(), &host::name()[..size_of::<HostName>()]],
            len,
        )
    }

    pub(super) fn refuse(qp: &mut QueuePair, why: Failure) -> Result<(), Failure> {
        let refusal = proof::refusal(why);
        say(qp, &[refusal.as_bytes()], size_of_val(&refusal))
    }

    /// Takes the peer's next message. Returns whether that was its proof, and not its challenge.
    pub(super) fn hear(
        &mut self,
        node: &Node,
        ends: &Ends,
        message: &[u8],
    ) -> Result<bool, Failure> {
        let Handshake { terms, dialled, .. } = self.handshake;
        let Some(shared) = &self.shared else {
            let address = witnessed(&ends.pair.peer);
            let peer = Party::peer::<Crypto>(terms.said, terms.peer.identity, address, message)?;
            let shared = node.credentials.secret.agree(peer.public());
            self.shared = Some(shared.map_err(|error| match error == EINVAL {
                true => Failure::Impostor,
                false => failure(error),
            })?);
            let (port, physical) = peer.port();
            (self.handshake.pair.peer.address, self.handshake.physical[1]) =
                (port.address, physical);
            *self.party(!dialled) = peer;
            self.handshake.name = self.transcript.name();
            return Ok(false);
        };
        let policy = node.shared.policy.lock();
        let proved =
            self.transcript
                .verify::<Crypto>(!dialled, shared.expose(), policy.keys(), message)?;
        self.host_name = proof::host_name_in(message);
        policy.stamp(&mut self.pass, proved);
        policy.check(&self.pass).map(|()| true)
    }
}
