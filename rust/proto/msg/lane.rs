// SPDX-License-Identifier: GPL-2.0

//! A lane's credits, pacing and pulse.
//!
//! A credit is a receive buffer that the peer has posted. The last one is only spent on a frame
//! that returns credits, so the two ends can never both be without. Credits get a frame of their
//! own only once half are owed, so such frames do not beget each other.

use super::frame::{Header, Writer};
use super::hello::{Hello, Terms};
use super::{require, Violation};

/// Frames sent with no sign of progress, after which small messages wait to be packed.
const BURST: u32 = 2;
/// Ticks without a frame after which a lane is dead.
const SILENT_TICKS: u8 = 10;

/// A frame that is ready to be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outgoing {
    /// Its length.
    pub len: usize,
    /// The session must be told when the send completes.
    pub confirm: bool,
}

pub(super) struct Lane {
    version: u8,
    frame_size: usize,
    /// Receive buffers at the peer, and how many of them this end may fill.
    peer_buffers: u16,
    credits: u16,
    /// Receive buffers at this end, and how many of them the peer has filled and not got back.
    buffers: u16,
    owed: u16,
    sent: u16,
    received: u16,
    burst: u32,
    beat_due: bool,
    spoke: bool,
    silent_ticks: u8,
}

impl Lane {
    pub(super) fn new(own: &Hello, terms: &Terms) -> Self {
        Self {
            version: terms.version,
            frame_size: own.frame_size.min(terms.peer.frame_size).into(),
            peer_buffers: terms.peer.credits,
            credits: terms.peer.credits,
            buffers: own.credits,
            owed: 0,
            sent: 0,
            received: 0,
            burst: 0,
            // The accepting end waits for a first frame.
            beat_due: true,
            spoke: false,
            silent_ticks: 0,
        }
    }

    pub(super) fn credits(&self) -> u16 {
        self.credits
    }

    pub(super) fn receive(&mut self, header: &Header) -> Result<(), Violation> {
        require(header.version == self.version, "frame of another version")?;
        require(header.sequence == self.received, "frame out of sequence")?;
        require(self.owed < self.buffers, "frame without a credit")?;
        let spent = self.peer_buffers - self.credits;
        require(header.credits.get() <= spent, "too many credits")?;
        self.credits += header.credits.get();
        self.received = self.received.wrapping_add(1);
        self.owed += 1;
        (self.burst, self.silent_ticks) = (0, 0);
        Ok(())
    }

    /// A frame that was to be confirmed has been sent.
    pub(super) fn confirmed(&mut self) {
        self.burst = 0;
    }

    /// Whether a frame must go even if it is empty.
    pub(super) fn must_send(&self) -> bool {
        self.beat_due || self.owed >= self.buffers / 2
    }

    /// Whether to send now, rather than wait for more than `backlog` bytes.
    pub(super) fn is_worth_sending(&self, backlog: usize) -> bool {
        self.burst < BURST || backlog >= self.frame_size / 2
    }

    /// Whether there is a credit for a frame.
    pub(super) fn may_send(&self) -> bool {
        self.credits > 1 || (self.credits == 1 && self.owed > 0)
    }

    pub(super) fn start<'a>(&self, buffer: &'a mut [u8]) -> Writer<'a> {
        let size = buffer.len().min(self.frame_size);
        Writer::new(&mut buffer[..size])
    }

    /// Spends a credit on a frame.
    pub(super) fn finish(&mut self, frame: Writer<'_>) -> Outgoing {
        let len = frame.finish(self.version, self.owed, self.sent);
        self.sent = self.sent.wrapping_add(1);
        self.credits -= 1;
        self.owed = 0;
        self.burst = self.burst.saturating_add(1);
        (self.beat_due, self.spoke) = (false, true);
        Outgoing {
            len,
            confirm: self.burst == BURST,
        }
    }

    /// Returns whether the peer has been silent for too long.
    pub(super) fn tick(&mut self) -> bool {
        self.beat_due |= !core::mem::take(&mut self.spoke);
        self.silent_ticks = self.silent_ticks.saturating_add(1);
        self.silent_ticks > SILENT_TICKS
    }
}
