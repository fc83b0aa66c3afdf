// SPDX-License-Identifier: GPL-2.0

//! The loop that turns a channel's state into its client's events.

use super::events::{ChannelEvent, DueEvent, EndingStep};
use super::operations::OpStage;
use super::{BufferSizes, Channel, ChannelBuffers, ChannelCallbacks, ChannelPhase};
use crate::proto::msg::{Error, Host, Operation as _};
use core::mem::take;

impl<H: Host> Channel<H> {
    /// Takes the right to make callbacks, unless another caller has it. A caller that `is_atomic`
    /// cannot sleep. It gets the right only for an atomic channel, and only events of traffic.
    pub fn start_callbacks(&mut self, is_atomic: bool) -> Option<ChannelCallbacks<H>> {
        if is_atomic && !self.config.atomic {
            return None;
        }
        self.callbacks.acquire(is_atomic)
    }

    /// Gives back the right to make callbacks. If an event is left, the host is woken again.
    pub fn end_callbacks(&mut self, callbacks: ChannelCallbacks<H>) {
        self.callbacks.release(callbacks);
    }

    /// Returns the next event. The caller has handled the previous event, and has answered it if
    /// it needs an answer.
    #[inline(always)]
    pub fn next_event(&mut self, callbacks: &mut ChannelCallbacks<H>) -> Option<ChannelEvent<H>> {
        let due = self.due_event()?;
        if !due.is_traffic() && self.callbacks.is_in_atomic_context() {
            return None;
        }
        Some(match due {
            DueEvent::Head => self.advance_head(&mut callbacks.scratch),
            DueEvent::LookAhead => self.look_ahead(&mut callbacks.scratch),
            DueEvent::Done(index) => match self.operations.remove(index) {
                Some(op) => ChannelEvent::Done(op.payload.into_cookie(), op.result),
                None => ChannelEvent::Progress,
            },
            DueEvent::PutBuffer => match self.bulk.reads.pop() {
                Some((message, buffer)) => ChannelEvent::PutBuffer(message, buffer),
                None => ChannelEvent::Progress,
            },
            DueEvent::Sent => self.client.take_outcomes(),
            DueEvent::Signal => ChannelEvent::Signal(take(&mut self.signals.raised)),
            DueEvent::Writable => {
                // The client may have stalled because it had no room to send its answer.
                self.delivery.end_stall();
                self.client.shortage = None;
                ChannelEvent::Writable
            }
            DueEvent::Ending(step) => self.take_ending_step(step, &mut callbacks.scratch),
            DueEvent::Resize => ChannelEvent::Resize(self.resizer.take_due()),
            DueEvent::Accept => {
                self.client.is_accepting = true;
                ChannelEvent::Accept
            }
            DueEvent::Connected => {
                self.client.on_connected_reported();
                ChannelEvent::Connected
            }
            DueEvent::Disconnected => {
                self.client.is_disconnected_reported = true;
                ChannelEvent::Disconnected(self.client.error.unwrap_or(Error::Reset))
            }
            DueEvent::Closed => {
                self.client.is_closed_reported = true;
                let owned = self.client.is_owned;
                ChannelEvent::Closed { owned }
            }
        })
    }

    /// Whether the channel is open, and only records and completed operations can cause an event.
    pub(super) fn is_steady(&self) -> bool {
        let has_other_events =
            self.client.has_pending() | self.resizer.is_due() | (self.signals.raised != 0);
        self.lifecycle.is_open() && !has_other_events
    }

    /// A cheap test that is true whenever [`Self::due_event`] has an event.
    pub(super) fn may_have_event(&self) -> bool {
        !self.is_steady() || self.operations.has_any(OpStage::Completed) || self.inbound.has_head()
    }

    #[inline(always)]
    pub(super) fn due_event(&self) -> Option<DueEvent> {
        if !self.is_steady() {
            return self.due_event_of_any_kind();
        }
        self.due_completion().or_else(|| self.due_record())
    }

    /// The order of the tests is the order in which the client gets events.
    #[inline(never)]
    fn due_event_of_any_kind(&self) -> Option<DueEvent> {
        let phase = self.lifecycle.phase();
        if phase == ChannelPhase::Offered {
            return (self.lifecycle.local_id != 0).then_some(DueEvent::Accept);
        }
        if self.resizer.is_due() && phase <= ChannelPhase::Open {
            return Some(DueEvent::Resize);
        }
        if self.client.is_connected_due() && !self.client.has_closed {
            return self.is_provisioned().then_some(DueEvent::Connected);
        }
        if self.client.has_outcomes() {
            return Some(DueEvent::Sent);
        }
        if let Some(done) = self.due_completion() {
            return Some(done);
        }
        if phase > ChannelPhase::Open && self.bulk.has_quiescent_buffer() {
            return Some(DueEvent::PutBuffer);
        }
        if self.signals.raised != 0 && self.client.takes_signals() {
            return Some(DueEvent::Signal);
        }
        if self.ending.is_eof_due(self.inbound.taken()) && self.client.takes_signals() {
            return Some(DueEvent::Ending(EndingStep::Eof));
        }
        if phase == ChannelPhase::Open {
            if self.is_writable() {
                return Some(DueEvent::Writable);
            }
            if self.client.is_ending() {
                return self.due_while_ending();
            }
            return self.due_record();
        }
        let event = self.client.final_event()?;
        let has_returned_all = self.operations.is_empty() && self.bulk.reads.is_empty();
        (self.are_outcomes_final && has_returned_all && self.bulk.is_quiescent(&self.operations))
            .then_some(event)
    }

    /// Says which incoming record can make progress, if any can.
    #[inline(always)]
    pub(super) fn due_record(&self) -> Option<DueEvent> {
        if !self.inbound.has_head() || self.delivery.is_stalled() {
            return None;
        }
        if !self.is_head_waiting() {
            return Some(DueEvent::Head);
        }
        let next_ahead = || self.delivery.next_ahead(&self.inbound, &self.bulk);
        (self.config.pipeline && next_ahead().is_some()).then_some(DueEvent::LookAhead)
    }

    /// Whether the head of the inbound stream waits for its bulk data, or for memory.
    #[inline(always)]
    pub(super) fn is_head_waiting(&self) -> bool {
        self.delivery.awaits_reply_key
            || self.delivery.awaits_bulk_tables
            || self.bulk.is_receiving(self.inbound.taken())
    }

    /// Finds the first completed operation whose memory no device can access.
    #[inline(always)]
    fn due_completion(&self) -> Option<DueEvent> {
        for op in self.operations.in_stage(OpStage::Completed) {
            if !self.bulk.uses_op(op) {
                return Some(DueEvent::Done(op.index));
            }
            // Successful operations are reported in order. A failed one may be overtaken.
            if op.result.status.is_ok() {
                break;
            }
        }
        None
    }

    /// Whether a call that failed with [`Error::Again`] is worth making again.
    ///
    /// If only memory is lacking and no resize is pending, the answer is yes: the repeated call
    /// then asks for the memory that it needs.
    fn is_writable(&self) -> bool {
        let Some(shortage) = self.client.shortage else {
            return false;
        };
        let may_retry = !self.resizer.is_pending();
        let has_stream_room =
            |size| self.has_window_room(size) && (may_retry || self.outbound.fits_ring(size));
        let has_operation_room = |is_reply| {
            self.operations.has_room(is_reply, self.config.depth)
                || (may_retry && self.operations.is_within_depth(is_reply, self.config.depth))
        };
        (shortage.record_size > 0 && has_stream_room(shortage.record_size.into()))
            || (shortage.operation && has_operation_room(false))
            || (shortage.reply && has_operation_room(true))
            || (shortage.bulk_tables && may_retry)
    }

    /// Sets the reason that the peer is given if the service goes on to refuse the channel.
    pub fn set_refusal(&mut self, reason: u32) {
        if self.client.is_accepting {
            self.lifecycle.refusal = reason;
        }
    }

    /// The reason that the service gave for refusing the channel, or 0.
    pub fn refusal(&self) -> u32 {
        self.lifecycle.refusal
    }

    /// Answers [`ChannelEvent::Accept`].
    pub fn answer_accept(&mut self, answer: Result<(), Error>) {
        self.client.is_accepting = false;
        if let Err(error) = answer {
            return self.start_close(error);
        }
        self.lifecycle.refusal = 0;
        self.client.is_owned = true;
        self.client.set_connected_due();
        self.lifecycle.accept();
    }

    /// Answers [`ChannelEvent::Resize`], which asked for the sizes `asked`. `buffers` is `None` if
    /// the allocation failed. Otherwise it is left holding the memory that the host has to free.
    pub fn answer_resize(
        &mut self,
        asked: &BufferSizes,
        buffers: Option<&mut ChannelBuffers<H>>,
        callbacks: &mut ChannelCallbacks<H>,
    ) {
        // Ticks retry a failed allocation, and shrink the channel again once it is idle.
        self.request_ticks();
        let Some(buffers) = buffers else {
            return self.resizer.on_allocation_failed();
        };
        self.swap_buffers(buffers, &mut callbacks.scratch);
        self.delivery.awaits_bulk_tables = false;
        let has_grown = self.bulk.has_tables() || self.exceeds_minimum_size();
        self.resizer.on_resized(asked, has_grown);
        if asked.inbound.is_some() {
            self.inbound.request_rewind();
        }
        self.advance();
    }

    /// The channel's share of the most memory that it may have, on a scale from 1 to `parts`. Each
    /// allocation counts at its present size or at its size in `sizes`, whichever is larger.
    pub fn weight(&self, sizes: &BufferSizes, parts: u32) -> u32 {
        let window = self.config.window as usize;
        let ring_size = |size: Option<usize>| size.map_or(0, usize::next_power_of_two);
        let outbound = self.outbound.capacity().max(ring_size(sizes.outbound));
        let inbound = self.inbound.capacity().max(ring_size(sizes.inbound));
        // The bulk tables count as one window, so the most memory is three windows.
        let has_bulk_tables = self.bulk.has_tables() || sizes.bulk_tables == Some(true);
        let bytes = outbound + inbound + window * usize::from(has_bulk_tables);
        let share = (bytes * parts as usize).checked_div(3 * window);
        (share.unwrap_or(0) as u32 + 1).min(parts)
    }
}
