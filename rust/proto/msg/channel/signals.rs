// SPDX-License-Identifier: GPL-2.0

//! Signals: bits that one client raises at the other, outside the stream and its window.
//!
//! One `Signal` chunk is unacknowledged at a time, and bits that are raised meanwhile are merged
//! into the next. A signal tells the peer that earlier writes to its regions have ended, so bits
//! are deferred until those writes have completed or failed.

use super::context::ChunkWriter;
use crate::proto::msg::frame::{Signal, SignalAck};
use crate::proto::msg::{require, Violation};
use core::mem::take;

/// Bits that wait for a write to complete.
#[derive(Clone, Copy, Default)]
struct DeferredBits {
    bits: u64,
    /// The serial number of that write. Earlier reads and writes complete before it.
    after: u64,
}

/// The signals of a channel, in both directions.
#[derive(Default)]
pub(super) struct Signals {
    /// New bits are merged only into the second element. The first therefore keeps its `after`,
    /// and a steady flow of writes cannot defer it for ever.
    deferred: [DeferredBits; 2],
    /// Bits for the next `Signal`.
    ready: u64,
    /// The bits of the latest `Signal`, until that is acknowledged.
    in_flight: u64,
    /// The sequence number of the latest `Signal` that this end has sent.
    sent: u64,
    signal_due: bool,
    /// The sequence number of the latest `Signal` that has arrived.
    received: u64,
    ack_due: bool,
    /// Bits that have arrived and that the client has not been given.
    pub(super) raised: u64,
}

impl Signals {
    /// Defers `bits` until the operation with the serial number `after` has completed.
    pub(super) fn defer(&mut self, bits: u64, after: u64) {
        let deferred = &mut self.deferred[usize::from(self.has_deferred())];
        deferred.bits |= bits;
        deferred.after = after;
    }

    pub(super) fn has_deferred(&self) -> bool {
        self.deferred[0].bits != 0
    }

    /// Makes deferred bits ready, given that every read and write with a serial number below
    /// `oldest_pending` has completed.
    pub(super) fn release_deferred(&mut self, oldest_pending: u64) {
        while self.has_deferred() && self.deferred[0].after < oldest_pending {
            self.ready |= self.deferred[0].bits;
            self.deferred[0] = take(&mut self.deferred[1]);
        }
    }

    /// Whether the peer has acknowledged every bit that this end has raised.
    pub(super) fn is_idle(&self) -> bool {
        !self.has_deferred() && self.ready == 0 && self.in_flight == 0
    }

    /// Schedules the unacknowledged `Signal` and the latest `SignalAck` again.
    pub(super) fn retransmit(&mut self) {
        self.signal_due = self.in_flight != 0;
        self.ack_due = self.received != 0;
    }

    pub(super) fn has_chunks(&self) -> bool {
        self.ack_due || self.signal_due || (self.in_flight == 0 && self.ready != 0)
    }

    pub(super) fn transmit(&mut self, out: &mut ChunkWriter<'_, '_>) -> Option<()> {
        if self.ack_due {
            let sequence = self.received.into();
            out.put(&SignalAck { sequence })?;
            self.ack_due = false;
        }
        if self.in_flight == 0 && self.ready != 0 {
            self.in_flight = take(&mut self.ready);
            self.sent += 1;
            self.signal_due = true;
        }
        if self.signal_due {
            let sequence = self.sent.into();
            let bits = self.in_flight.into();
            out.put(&Signal { sequence, bits })?;
            self.signal_due = false;
        }
        Some(())
    }

    pub(super) fn handle_signal(&mut self, signal: &Signal) -> Result<(), Violation> {
        let sequence = signal.sequence.get();
        require(sequence <= self.received + 1, "gap in signals")?;
        if sequence > self.received {
            self.received = sequence;
            self.raised |= signal.bits.get();
        }
        // A repeat is acknowledged too, since the first `SignalAck` may have been lost.
        self.ack_due = true;
        Ok(())
    }

    pub(super) fn handle_ack(&mut self, ack: &SignalAck) -> Result<(), Violation> {
        let sequence = ack.sequence.get();
        require(sequence <= self.sent, "acknowledgement of no signal")?;
        if sequence == self.sent {
            self.in_flight = 0;
            self.signal_due = false;
        }
        Ok(())
    }
}
