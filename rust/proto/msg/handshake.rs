// SPDX-License-Identifier: GPL-2.0

//! What the two ends of a queue have agreed by the time that it can carry frames.

use super::hello::{Hello, Terms};
use super::ports::PortPair;

/// The result of a queue's Hellos and proof exchange, which the host gives to the session.
#[derive(Clone, Copy, Debug)]
pub struct Handshake {
    /// This end's Hello.
    pub own: Hello,
    /// The peer's Hello, and the version in use.
    pub terms: Terms,
    /// Whether this end dialled.
    pub is_dialler: bool,
    /// The name that both ends have for the queue. A lane has the name of its first queue.
    pub queue_name: u64,
    /// The ports at the two ends, as the Challenges gave them.
    pub pair: PortPair,
    /// The numbers of this end's and the peer's physical port, each 0 if it is not known.
    pub physical_ports: [u8; 2],
    /// A send completes only when the peer's device has acknowledged it. This is false on iWARP.
    pub has_transport_acks: bool,
}

impl Handshake {
    /// The features that both ends have.
    pub fn features(&self) -> u64 {
        self.own.features & self.terms.peer.features
    }

    pub(super) fn dialler(&self) -> &Hello {
        if self.is_dialler {
            &self.own
        } else {
            &self.terms.peer
        }
    }

    pub(super) fn acceptor(&self) -> &Hello {
        if self.is_dialler {
            &self.terms.peer
        } else {
            &self.own
        }
    }
}
