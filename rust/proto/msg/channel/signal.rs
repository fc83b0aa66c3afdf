// SPDX-License-Identifier: GPL-2.0

//! Signals. One is on its way at a time, and those raised meanwhile merge.

use crate::proto::msg::frame::{Signal, SignalAck, Writer};
use crate::proto::msg::{require, Violation};
use core::mem::take;

/// Bits that wait for an operation, and for all before it.
#[derive(Clone, Copy, Default)]
struct Held {
    bits: u64,
    after: u64,
}

#[derive(Default)]
pub(super) struct Signals {
    /// Only the second takes later bits, so that a stream of writes cannot hold the first for ever.
    held: [Held; 2],
    ready: u64,
    /// The bits of signal number `sent`, until it is acknowledged.
    flying: u64,
    sent: u64,
    send_due: bool,
    received: u64,
    ack_due: bool,
    /// Bits for this end's client.
    raised: u64,
}

impl Signals {
    /// Holds `bits` until the operation with the serial number `after` is over.
    pub(super) fn raise(&mut self, bits: u64, after: u64) {
        let held = &mut self.held[usize::from(self.held[0].bits != 0)];
        held.bits |= bits;
        held.after = after;
    }

    pub(super) fn is_holding(&self) -> bool {
        self.held[0].bits != 0
    }

    /// Every read and write with a serial number below `oldest` is over.
    pub(super) fn release(&mut self, oldest: u64) {
        while self.is_holding() && self.held[0].after < oldest {
            self.ready |= self.held[0].bits;
            self.held[0] = take(&mut self.held[1]);
        }
    }

    /// Says again whatever may have been lost.
    pub(super) fn repeat(&mut self) {
        self.send_due = self.flying != 0;
        self.ack_due = self.received != 0;
    }

    pub(super) fn has_output(&self) -> bool {
        self.ack_due || self.send_due || (self.flying == 0 && self.ready != 0)
    }

    pub(super) fn transmit(&mut self, channel: u32, frame: &mut Writer<'_>) -> Option<()> {
        if self.ack_due {
            let sequence = self.received.into();
            frame.put(channel, &SignalAck { sequence })?;
            self.ack_due = false;
        }
        if self.flying == 0 && self.ready != 0 {
            self.flying = take(&mut self.ready);
            self.sent += 1;
            self.send_due = true;
        }
        if self.send_due {
            let (sequence, bits) = (self.sent.into(), self.flying.into());
            frame.put(channel, &Signal { sequence, bits })?;
            self.send_due = false;
        }
        Some(())
    }

    pub(super) fn receive(&mut self, signal: &Signal) -> Result<(), Violation> {
        let sequence = signal.sequence.get();
        require(sequence <= self.received + 1, "gap in signals")?;
        if sequence > self.received {
            self.received = sequence;
            self.raised |= signal.bits.get();
        }
        self.ack_due = true;
        Ok(())
    }

    pub(super) fn acknowledge(&mut self, ack: &SignalAck) -> Result<(), Violation> {
        let sequence = ack.sequence.get();
        require(sequence <= self.sent, "acknowledgement of no signal")?;
        if sequence == self.sent {
            (self.flying, self.send_due) = (0, false);
        }
        Ok(())
    }

    pub(super) fn is_raised(&self) -> bool {
        self.raised != 0
    }

    pub(super) fn take_raised(&mut self) -> u64 {
        take(&mut self.raised)
    }
}
