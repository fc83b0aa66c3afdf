// SPDX-License-Identifier: GPL-2.0

//! What two ends have agreed by the time that their queue can carry frames.

use super::hello::{Hello, Terms};
use super::ports::PortPair;

/// What was said as a queue was set up.
#[derive(Clone, Copy, Debug)]
pub struct Handshake {
    /// By this end.
    pub own: Hello,
    /// By the peer.
    pub terms: Terms,
    /// Whether this end dialled.
    pub is_dialler: bool,
    /// What both ends call the queue. A lane has the name of its first queue.
    pub queue_name: u64,
    /// Its ports.
    pub pair: PortPair,
    /// The numbers of this end's and the peer's physical port, or 0.
    pub physical_ports: [u8; 2],
    /// A send completes only when the peer's device has it, as it does not on iWARP.
    pub has_transport_acks: bool,
}

impl Handshake {
    /// The features that both ends have.
    pub fn features(&self) -> u64 {
        self.own.features & self.terms.peer.features
    }

    pub(super) fn dialler(&self) -> &Hello {
        match self.is_dialler {
            true => &self.own,
            false => &self.terms.peer,
        }
    }

    pub(super) fn acceptor(&self) -> &Hello {
        match self.is_dialler {
            true => &self.terms.peer,
            false => &self.own,
        }
    }
}
