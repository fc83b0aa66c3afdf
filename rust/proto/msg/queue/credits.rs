// SPDX-License-Identifier: GPL-2.0

//! A queue's credits.
//!
//! A credit is a receive buffer that the peer has posted. The last one is only spent on a frame
//! that returns credits, so the two ends can never both be without. Credits get a frame of their
//! own only once half are owed, so such frames do not beget each other.

use crate::proto::msg::frame::Header;
use crate::proto::msg::handshake::Handshake;
use crate::proto::msg::{require, Violation};

pub(super) struct Credits {
    /// Receive buffers at the peer, and how many of them this end may fill.
    peer_buffers: u16,
    left: u16,
    /// Receive buffers at this end, and how many of them the peer has filled and not got back.
    buffers: u16,
    filled: u16,
    /// Those of them that are posted again.
    owed: u16,
}

impl Credits {
    pub(super) fn new(handshake: &Handshake) -> Self {
        Self {
            peer_buffers: handshake.terms.peer.credits,
            left: handshake.terms.peer.credits,
            buffers: handshake.own.credits,
            filled: 0,
            owed: 0,
        }
    }

    pub(super) fn handle_header(&mut self, header: &Header) -> Result<(), Violation> {
        require(self.filled < self.buffers, "frame without a credit")?;
        let spent = self.peer_buffers - self.left;
        require(header.credits.get() <= spent, "too many credits")?;
        self.left += header.credits.get();
        self.filled += 1;
        Ok(())
    }

    pub(super) fn on_reposted(&mut self, count: u16) {
        self.owed = self.owed.saturating_add(count).min(self.filled);
    }

    /// Whether a frame must go even if it is empty.
    pub(super) fn are_due(&self) -> bool {
        self.owed >= self.buffers / 2
    }

    pub(super) fn may_send(&self) -> bool {
        self.left > 1 || (self.left == 1 && self.owed > 0)
    }

    /// Spends one on a frame, and returns the number that the frame gives back.
    pub(super) fn spend(&mut self) -> u16 {
        self.left -= 1;
        self.filled -= self.owed;
        core::mem::take(&mut self.owed)
    }
}
