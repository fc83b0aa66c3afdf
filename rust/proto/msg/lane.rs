// SPDX-License-Identifier: GPL-2.0

//! A lane's credits, pacing and heartbeat.
//!
//! A credit is a receive buffer that the peer has posted. The last one is only spent on a frame
//! that returns credits, so the two ends can never both be without. Credits get a frame of their
//! own only once half are owed, so such frames do not beget each other.

use super::frame::{Header, Writer, PROBE};
use super::pulse::Pulse;
use super::session::Handshake;
use super::{require, Violation};
use core::mem::take;

/// Frames sent with no sign of progress, after which small messages wait to be packed.
const BURST: u32 = 2;

/// A frame that is ready to be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outgoing {
    /// Its length.
    pub len: usize,
    /// The session must be told when the send completes.
    pub confirm: bool,
}

/// What a lane has carried.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Frames sent.
    pub sent: u64,
    /// Frames received.
    pub received: u64,
    /// Bytes that this end has read or written.
    pub bulk_bytes: u64,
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
    pub(super) traffic: Traffic,
    burst: u32,
    beat_due: bool,
    spoke: bool,
    pub(super) silent_ticks: u32,
    pub(super) pulse: Pulse,
    /// See [`Handshake::acknowledges`].
    acknowledges: bool,
    /// The next frame is to be confirmed, and to be answered.
    confirm_due: bool,
    probe_due: bool,
    /// A frame has not been confirmed, or answered, yet.
    unconfirmed: bool,
    unanswered: bool,
}

impl Lane {
    pub(super) fn new(handshake: &Handshake) -> Self {
        let Handshake { own, terms, .. } = handshake;
        Self {
            version: terms.version,
            frame_size: own.frame_size.min(terms.peer.frame_size).into(),
            peer_buffers: terms.peer.credits,
            credits: terms.peer.credits,
            buffers: own.credits,
            owed: 0,
            traffic: Traffic::default(),
            burst: 0,
            // The accepting end waits for a first frame.
            beat_due: true,
            spoke: false,
            silent_ticks: 0,
            pulse: Pulse::default(),
            acknowledges: handshake.acknowledges,
            confirm_due: false,
            probe_due: false,
            unconfirmed: false,
            unanswered: false,
        }
    }

    pub(super) fn receive(&mut self, header: &Header) -> Result<(), Violation> {
        require(header.version == self.version, "frame of another version")?;
        let in_sequence = header.sequence == self.traffic.received as u16;
        require(in_sequence, "frame out of sequence")?;
        require(self.owed < self.buffers, "frame without a credit")?;
        let spent = self.peer_buffers - self.credits;
        require(header.credits.get() <= spent, "too many credits")?;
        self.credits += header.credits.get();
        self.traffic.received += 1;
        self.owed += 1;
        self.beat_due |= header.flags & PROBE != 0;
        (self.burst, self.silent_ticks, self.unanswered) = (0, 0, false);
        self.pulse.hear();
        Ok(())
    }

    /// A send has completed, and with it `all` that were to be confirmed.
    pub(super) fn sent(&mut self, all: bool) {
        if self.acknowledges {
            self.pulse.hear();
        }
        if all {
            (self.burst, self.unconfirmed) = (0, false);
        }
    }

    /// A read or write has completed.
    pub(super) fn moved(&mut self, len: u32) {
        self.traffic.bulk_bytes += u64::from(len);
        self.pulse.hear();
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
        let probe = take(&mut self.probe_due);
        let len = frame.finish(Header {
            version: self.version,
            flags: u8::from(probe) * PROBE,
            credits: take(&mut self.owed).into(),
            len: 0.into(),
            sequence: (self.traffic.sent as u16).into(),
        });
        self.traffic.sent += 1;
        self.credits -= 1;
        self.burst = self.burst.saturating_add(1);
        (self.beat_due, self.spoke) = (false, true);
        // Without credits there can be no probe, so the last frame has to serve as one.
        let confirm = take(&mut self.confirm_due) || self.burst == BURST || !self.may_send();
        self.unconfirmed |= confirm;
        self.unanswered |= probe;
        Outgoing { len, confirm }
    }

    /// Asks the peer's node for a frame.
    pub(super) fn probe(&mut self) {
        (self.beat_due, self.probe_due) = (true, true);
    }

    /// Lets a pulse pass, in which another lane may have shown that the peer is there.
    pub(super) fn beat(&mut self, another_is_fine: bool) {
        let is_asked = match self.acknowledges {
            true => self.unconfirmed,
            false => self.unanswered || !self.may_send(),
        };
        match self.pulse.beat(is_asked && another_is_fine) {
            true if self.acknowledges => (self.beat_due, self.confirm_due) = (true, true),
            true => self.probe(),
            false => {}
        }
    }

    /// Returns for how many ticks the peer has been silent.
    pub(super) fn tick(&mut self) -> u32 {
        self.beat_due |= !take(&mut self.spoke);
        self.silent_ticks = self.silent_ticks.saturating_add(1);
        self.silent_ticks
    }
}
