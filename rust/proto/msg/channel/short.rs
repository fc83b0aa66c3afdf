// SPDX-License-Identifier: GPL-2.0

//! The short way for small messages.
//!
//! After most changes a channel works out afresh what it needs of its queues and its client, which
//! costs more than a small message does. So it remembers whether it is *calm*: open, with nothing
//! for any queue but its stream and its `Ack`. A step that cannot change that, and gives the client
//! no news, marks itself as *short*, and [`Channel::poll_wakes`] then has nothing to work out.
//!
//! A short step has to be the only one since the last [`Channel::poll_wakes`]. Whatever does not fit
//! here takes the long way, which also finds any violation.

use super::stream::Record;
use super::{Callbacks, Channel, Incoming, Phase, Verdict};
use crate::proto::msg::frame::LoneData;
use crate::proto::msg::Host;

/// What has become of a message that has taken the short way.
pub(crate) enum Arrival<H: Host> {
    /// The client has been woken for it, or is awake.
    Stored,
    /// The host is to deliver it from its frame.
    Deliver(Callbacks<H>),
}

impl<H: Host> Channel<H> {
    #[inline(always)]
    pub(super) fn check_calm(&self) -> bool {
        let has_control = self.due.accept | self.due.rewind | self.signals.has_output();
        let has_loans = !(self.commands() | self.loan_output() | self.blocked).is_empty();
        self.phase == Phase::Open && self.peer_is_open && !has_control && !has_loans
    }

    /// Takes a frame's only message, of `len` copied bytes, and the `Ack` before it.
    #[inline(always)]
    pub(crate) fn receive_short(
        &mut self,
        queue: usize,
        data: &LoneData<'_>,
    ) -> Option<Arrival<H>> {
        debug_assert!(!self.is_calm || self.check_calm());
        let is_next = data.offset == self.inbound.received() && self.inbound.waiting() == 0;
        // With neither operations nor counts, an `Ack` only frees room in the window.
        let is_plain = self.ops.len() == 0 && !self.config.confirm && self.is_plainly_open();
        if !(self.is_calm && self.route.home.has(queue) && is_next && is_plain)
            || self.client.stalled
        {
            return None;
        }
        if let Some(taken) = data.taken {
            self.outbound.acknowledge_plain(taken).ok()?;
        }
        let arrival = match self.start_callbacks(true) {
            Some(callbacks) => {
                self.client.start_receiving(0);
                Arrival::Deliver(callbacks)
            }
            None => {
                self.inbound.store_record(data.bytes)?;
                self.wakes.client |= self.client.wake();
                Arrival::Stored
            }
        };
        self.is_short = true;
        Some(arrival)
    }

    /// Answers the delivery of a message from its frame, where `bytes` were its record.
    #[inline(always)]
    pub(crate) fn delivered(
        &mut self,
        verdict: Verdict<()>,
        (message, bytes): (&Incoming, &[u8]),
        callbacks: Callbacks<H>,
    ) {
        let is_plain = verdict == Verdict::Take(()) && Record::plain_len(bytes).is_some();
        self.end_callbacks(callbacks);
        if !is_plain || self.inbound.waiting() != 0 {
            return self.took_direct(verdict, bytes);
        }
        (self.client.receiving, self.received) = (None, self.received + 1);
        self.consume(&Record::plain(message.len));
        self.is_short = self.is_calm && !self.has_event();
    }
}
