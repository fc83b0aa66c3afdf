// SPDX-License-Identifier: GPL-2.0

//! What the ends of a new connection say and prove before it becomes a queue.

use super::Node;
use crate::{
    msg::{credentials::Crypto, error::failure, policy::Pass, transport::Ends},
    os::{crypto::Secret, random},
    proto::msg::{
        handshake::Handshake,
        hello::{Hello, Terms},
        ports::{Endpoint, Medium},
        proof::{self, Party, Transcript},
        queue::{Outgoing, Receipt},
        Error as Failure,
    },
    rdma::{self, qp::QueuePair, Gid},
};
use kernel::prelude::*;

pub(super) struct Greeting {
    pub(super) handshake: Handshake,
    pub(super) pass: Pass,
    transcript: Transcript,
    /// Once the peer's challenge has come.
    shared: Option<Secret>,
}

/// An address as both ends see it. They may know an InfiniBand subnet by different prefixes.
fn witnessed(endpoint: &Endpoint) -> Gid {
    let mut address = endpoint.address;
    if endpoint.medium == Medium::INFINIBAND {
        address.0[..8].fill(0);
    }
    address
}

/// A failure to post shows as a fault of the receiver.
fn say(qp: &mut QueuePair, message: &[u8]) -> Result<(), Failure> {
    let (len, frame) = (message.len(), qp.sender.next_frame());
    let buffer = frame.and_then(|(buffer, _)| buffer.get_mut(..len));
    buffer.ok_or(Failure::Reset)?.copy_from_slice(message);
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
                acknowledges: ends.wire != rdma::Wire::Iwarp,
            },
            pass: Pass::new(ends.origin),
            transcript: Transcript::default(),
            shared: None,
        };
        let mut this = KBox::new(greeting, GFP_KERNEL).map_err(|_| Failure::NoMemory)?;
        let nonce = zerocopy::transmute!([random::u64(), random::u64()]);
        let (address, public) = (witnessed(&ends.pair.own), node.credentials.public);
        *this.party(dialled) = Party::own(own.encode(), address, public, nonce, (&port, physical));
        Ok(this)
    }

    fn party(&mut self, dialler: bool) -> &mut Party {
        match dialler {
            true => &mut self.transcript.dialler,
            false => &mut self.transcript.acceptor,
        }
    }

    pub(super) fn challenge(&mut self, qp: &mut QueuePair) -> Result<(), Failure> {
        say(qp, self.party(self.handshake.dialled).challenge())
    }

    pub(super) fn prove(&mut self, node: &Node, qp: &mut QueuePair) -> Result<(), Failure> {
        let shared = self.shared.as_ref().ok_or(Failure::Protocol)?.expose();
        let (dialled, policy) = (self.handshake.dialled, node.shared.policy.lock());
        let proof = self
            .transcript
            .prove::<Crypto>(dialled, shared, policy.keys());
        drop(policy);
        say(qp, proof.as_bytes())
    }

    pub(super) fn refuse(qp: &mut QueuePair, why: Failure) -> Result<(), Failure> {
        say(qp, proof::refusal(why).as_bytes())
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
        policy.stamp(&mut self.pass, proved);
        policy.check(&self.pass).map(|()| true)
    }
}
