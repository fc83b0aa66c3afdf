// SPDX-License-Identifier: GPL-2.0

//! A queue's credits.
//!
//! A credit is a receive buffer that the peer has posted. The last credit is spent only on a frame
//! that returns credits, so the two ends are never both out of credits. Credits get a frame of
//! their own only once half of them are owed, so such frames do not cause each other without end.

use crate::proto::msg::frame::Header;
use crate::proto::msg::handshake::Handshake;
use crate::proto::msg::{require, Violation};

pub(super) struct Credits {
    /// The number of receive buffers at the peer.
    peer_buffers: u16,
    /// The credits that this end has left.
    left: u16,
    /// The number of receive buffers at this end.
    buffers: u16,
    /// The credits that the peer has spent, and has not got back.
    filled: u16,
    /// Those of `filled` whose buffers have been posted again. The next frame returns them.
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

    /// Counts a received frame, and takes the credits that it returns.
    pub(super) fn handle_header(&mut self, header: &Header) -> Result<(), Violation> {
        require(self.filled < self.buffers, "frame without a credit")?;
        let spent = self.peer_buffers - self.left;
        require(header.credits.get() <= spent, "too many credits")?;
        self.left += header.credits.get();
        self.filled += 1;
        Ok(())
    }

    pub(super) fn handle_reposted(&mut self, count: u16) {
        self.owed = self.owed.saturating_add(count).min(self.filled);
    }

    /// Whether so many credits are owed that a frame must be sent, even an empty one.
    pub(super) fn are_due(&self) -> bool {
        self.owed >= self.buffers / 2
    }

    pub(super) fn may_send(&self) -> bool {
        self.left > 1 || (self.left == 1 && self.owed > 0)
    }

    /// Spends a credit on a frame, and returns the credits that the frame gives back.
    pub(super) fn spend(&mut self) -> u16 {
        self.left -= 1;
        self.filled -= self.owed;
        core::mem::take(&mut self.owed)
    }
}
