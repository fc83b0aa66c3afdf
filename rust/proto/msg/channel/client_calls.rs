// SPDX-License-Identifier: GPL-2.0

//! What a channel's client calls, and the loop that turns the channel's state into its events.

use super::bulk::LoanKind;
use super::callbacks::ChannelCallbacks;
use super::delivery::MatchedReply;
use super::events::{ChannelEvent, DueEvent, IncomingMessage, Verdict};
use super::lifecycle::ChannelPhase;
use super::operations::{reply_room, OpAction, OpKind, OpStage, PendingOp};
use super::resize::ChannelBuffers;
use super::sizes::BufferSizes;
use super::stream::{Record, RecordKind, PROMPT};
use super::Channel;
use crate::proto::msg::device::Access;
use crate::proto::msg::{Buffer as _, Error, Host, Memory as _, Operation as _, Time, INLINE_MAX};
use core::ops::Range;

/// The client's calls.
impl<H: Host> Channel<H> {
    /// Sends a plain message, whose outcome is counted in an [`ChannelEvent::Sent`].
    pub fn send(&mut self, data: &[u8]) -> Result<(), Error> {
        if data.len() > INLINE_MAX {
            return Err(Error::TooBig);
        }
        self.check_connected()?;
        let record = Record {
            flags: if self.config.confirm { PROMPT } else { 0 },
            ..Record::plain(data.len())
        };
        self.check_stream_room(record.size())?;
        self.outbound.push_message(&record, data);
        self.activity.count_sent();
        self.add_load(&record);
        self.took_fast_path = true;
        Ok(())
    }

    /// Starts an operation, which an [`ChannelEvent::Done`] gives back.
    pub fn submit(&mut self, action: OpAction, op: H::Op, deadline: Time) -> Result<(), Error> {
        let kind = OpKind::of(action);
        let record = kind.record(&op);
        match action {
            OpAction::Reply { request: 0 } => return Err(Error::Invalid),
            _ if kind.is_region_access() && record.bulk_len == 0 => return Err(Error::Invalid),
            _ if record.len > INLINE_MAX => return Err(Error::TooBig),
            OpAction::Reply { request } if record.bulk_len > reply_room(request) => {
                return Err(Error::TooBig);
            }
            _ => {}
        }
        self.check_connected()?;
        if record.bulk_len > 0 || op.reply_bulk().size() > 0 {
            self.check_bulk_tables()?;
        }
        self.check_operation_room(kind == OpKind::Reply)?;
        let enters_stream = kind.first_stage() == OpStage::AwaitingEager;
        if enters_stream {
            self.check_stream_room(record.size())?;
        }

        let index = self
            .operations
            .insert(action, op, deadline)
            .ok_or(Error::Again)?;
        if let OpAction::Reply { request } = action {
            self.delivery.on_reply_submitted(request);
        }
        if enters_stream {
            self.append_record(index);
        }
        if !kind.is_region_access() {
            self.activity.count_sent();
        }
        self.add_load(&record);
        self.arm_timer(deadline);
        self.advance();
        Ok(())
    }

    /// Cancels the operation that `is_selected` picks. Returns false if there is none, or if it has
    /// already completed.
    pub fn cancel(&mut self, is_selected: impl Fn(&H::Op) -> bool) -> bool {
        let is_match =
            |op: &PendingOp<H::Op>| op.stage() != OpStage::Completed && is_selected(&op.payload);
        let mut indices = self.operations.indices();
        let found = indices.find(|&index| self.operations.get(index).is_some_and(is_match));
        let Some(index) = found else {
            return false;
        };
        self.fail_operation(index, Error::Cancelled);
        self.advance();
        true
    }

    /// Exports `memory` as a region, under a key that has never been used.
    pub fn export(&mut self, key: u64, memory: H::Memory, access: Access) -> Result<(), Error> {
        if memory.size() == 0 || access.0 == 0 || !Access::BOTH.allows(access) {
            return Err(Error::Invalid);
        }
        self.check_connected()?;
        self.check_bulk_tables()?;
        self.bulk.regions.insert(key, memory, access)
    }

    /// Ends a region. Whatever the result, the peer can access the region while [`Self::is_lent`].
    pub fn revoke(&mut self, key: u64) -> Result<(), Error> {
        self.bulk.lender.recall(LoanKind::Region, key);
        self.request_ticks();
        self.bulk.regions.remove(key)
    }

    /// Whether a device can access any part of a region.
    pub fn is_lent(&self, key: u64) -> bool {
        self.bulk.lender.is_lent(LoanKind::Region, key)
    }

    /// Raises bits at the peer's client, once the writes that were submitted earlier have ended.
    pub fn signal(&mut self, bits: u64) -> Result<(), Error> {
        if bits == 0 {
            return Err(Error::Invalid);
        }
        self.check_connected()?;
        self.signals
            .defer(bits, self.operations.last_write_serial());
        self.advance();
        Ok(())
    }

    /// Ends a stall, or cancels the stall that a running callback is about to ask for.
    pub fn resume(&mut self) {
        self.delivery.resume();
    }

    /// Asks the session to replace the lane on which the channel sends.
    pub fn reconnect(&mut self) {
        if !self.is_opening() {
            self.activity.request_reconnect(&mut self.wakes);
        }
    }

    /// Starts to close the channel. The last event will be [`ChannelEvent::Closed`].
    pub fn close(&mut self) {
        self.client.on_client_close();
        // The peer is told that there is no such service if the service never saw the channel.
        let has_seen_channel = self.client.is_owned() || self.client.is_accepting();
        self.start_close(if has_seen_channel {
            Error::Closed
        } else {
            Error::NoService
        });
    }

    fn check_connected(&self) -> Result<(), Error> {
        match self.lifecycle.phase() {
            ChannelPhase::Open if self.client.is_connected_reported() => Ok(()),
            ChannelPhase::Opening | ChannelPhase::Offered | ChannelPhase::Open => {
                Err(Error::NotConnected)
            }
            ChannelPhase::Closing | ChannelPhase::Gone => Err(Error::Ended),
        }
    }

    /// Whether the window has room for a new record. Replies that wait for room have priority.
    fn has_window_room(&self, size: u64) -> bool {
        self.outbound.fits_window(size, self.config.window)
            && !self.operations.has_any(OpStage::AwaitingWindow)
    }

    fn check_stream_room(&mut self, size: u64) -> Result<(), Error> {
        if self.has_window_room(size) && self.outbound.fits_ring(size) {
            return Ok(());
        }
        self.await_stream_room(size);
        Err(Error::Again)
    }

    #[cold]
    fn await_stream_room(&mut self, size: u64) {
        if self.has_window_room(size) {
            let needed = self.outbound.unacknowledged() + size;
            self.resizer.grow_outbound(needed, &self.config);
        }
        self.client.await_stream_room(size);
    }

    fn check_operation_room(&mut self, is_reply: bool) -> Result<(), Error> {
        if self.operations.has_room(is_reply) {
            return Ok(());
        }
        if self.operations.is_within_depth(is_reply) {
            self.resizer
                .grow_operations(self.operations.capacity(), &self.config);
        }
        self.client.await_operation_room(is_reply);
        Err(Error::Again)
    }

    fn check_bulk_tables(&mut self) -> Result<(), Error> {
        if self.bulk.has_tables() {
            return Ok(());
        }
        self.resizer.request_bulk_tables();
        self.client.await_bulk_tables();
        Err(Error::Again)
    }
}

/// The event loop.
impl<H: Host> Channel<H> {
    /// Takes the right to make callbacks, unless another caller has it. A caller that `is_atomic`
    /// cannot sleep. It gets the right only for an atomic channel, and only events of traffic.
    pub fn start_callbacks(&mut self, is_atomic: bool) -> Option<ChannelCallbacks<H>> {
        if is_atomic && !self.config.atomic {
            return None;
        }
        self.client.acquire(is_atomic)
    }

    /// Gives back the right to make callbacks. If an event is left, the host is woken again.
    pub fn end_callbacks(&mut self, callbacks: ChannelCallbacks<H>) {
        self.client.release(callbacks);
    }

    /// Returns the next event. The caller has handled the previous event, and has answered it if
    /// it needs an answer.
    pub fn next_event(&mut self, callbacks: &mut ChannelCallbacks<H>) -> Option<ChannelEvent<H>> {
        let due = self.due_event()?;
        if !due.is_traffic() && self.client.is_in_atomic_context() {
            return None;
        }
        Some(match due {
            DueEvent::Head => self.advance_head(&mut callbacks.scratch),
            DueEvent::LookAhead => self.look_ahead(&mut callbacks.scratch),
            DueEvent::Done(index) => {
                self.operations
                    .remove(index)
                    .map_or(ChannelEvent::Progress, |op| {
                        let result = op.result();
                        ChannelEvent::Done(op.payload.into_cookie(), result)
                    })
            }
            DueEvent::PutBuffer => match self.bulk.reads.pop() {
                Some((message, buffer)) => ChannelEvent::PutBuffer(message, buffer),
                None => ChannelEvent::Progress,
            },
            DueEvent::Sent => self.client.report_outcomes(),
            DueEvent::Signal => ChannelEvent::Signal(self.signals.take_raised()),
            DueEvent::Writable => {
                // The client may have stalled because it had no room to send its answer.
                self.delivery.end_stall();
                self.client.report_writable()
            }
            DueEvent::Resize => ChannelEvent::Resize(self.resizer.take_due()),
            DueEvent::Accept => self.client.report_accept(),
            DueEvent::Connected => self.client.report_connected(),
            DueEvent::Disconnected => self.client.report_disconnected(self.lifecycle.error()),
            DueEvent::Closed => self.client.report_closed(),
        })
    }

    /// Whether the channel is open, and only records and completed operations can cause an event.
    pub(super) fn is_steady(&self) -> bool {
        let has_other_events =
            self.client.has_pending() | self.resizer.is_due() | self.signals.has_raised();
        self.lifecycle.is_open() && !has_other_events
    }

    /// A cheap test that is true whenever [`Self::due_event`] has an event.
    pub(super) fn may_have_event(&self) -> bool {
        !self.is_steady() || self.operations.has_any(OpStage::Completed) || self.inbound.has_head()
    }

    pub(super) fn due_event(&self) -> Option<DueEvent> {
        if !self.is_steady() {
            return self.due_event_of_any_kind();
        }
        self.due_completion().or_else(|| self.due_record())
    }

    /// The order of the tests is the order in which the client gets events.
    fn due_event_of_any_kind(&self) -> Option<DueEvent> {
        let phase = self.lifecycle.phase();
        if phase == ChannelPhase::Offered {
            return (self.lifecycle.local_id() != 0).then_some(DueEvent::Accept);
        }
        if self.resizer.is_due() && phase <= ChannelPhase::Open {
            return Some(DueEvent::Resize);
        }
        if self.client.is_connected_due() {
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
        if self.signals.has_raised() && self.client.takes_signals() {
            return Some(DueEvent::Signal);
        }
        if phase == ChannelPhase::Open {
            if self.is_writable() {
                return Some(DueEvent::Writable);
            }
            return self.due_record();
        }
        self.client.final_event().filter(|_| {
            self.lifecycle.are_outcomes_final()
                && self.operations.is_empty()
                && self.bulk.reads.is_empty()
                && self.bulk.is_quiescent(&self.operations)
        })
    }

    fn due_record(&self) -> Option<DueEvent> {
        self.delivery
            .due_event(&self.inbound, &self.bulk, self.config.pipeline)
    }

    /// Finds the first completed operation whose memory no device can access.
    fn due_completion(&self) -> Option<DueEvent> {
        for (index, op) in self.operations.in_stage(OpStage::Completed) {
            if !self.bulk.uses_op(index, op) {
                return Some(DueEvent::Done(index));
            }
            // Successful operations are reported in order. A failed one may be overtaken.
            if op.result().status.is_ok() {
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
        let Some(shortage) = self.client.shortage() else {
            return false;
        };
        let may_retry = !self.resizer.is_pending();
        let has_stream_room =
            |size| self.has_window_room(size) && (may_retry || self.outbound.fits_ring(size));
        let has_operation_room = |is_reply| {
            self.operations.has_room(is_reply)
                || (may_retry && self.operations.is_within_depth(is_reply))
        };
        (shortage.record_size > 0 && has_stream_room(shortage.record_size.into()))
            || (shortage.operation && has_operation_room(false))
            || (shortage.reply && has_operation_room(true))
            || (shortage.bulk_tables && may_retry)
    }

    /// Answers [`ChannelEvent::Accept`].
    pub fn answer_accept(&mut self, answer: Result<(), Error>) {
        self.client.on_accept_answered(answer.is_ok());
        match answer {
            Ok(()) => self.lifecycle.accept(),
            Err(error) => self.start_close(error),
        }
    }

    /// Answers [`ChannelEvent::Resize`], which asked for the sizes `asked`. `buffers` is `None` if the
    /// allocation failed. Otherwise it is left holding the memory that the host has to free.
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
        self.swap_buffers(buffers, callbacks);
        self.delivery.on_resized();
        self.resizer.on_resized(asked, self.capacities());
        if asked.inbound.is_some() {
            self.inbound.request_rewind();
        }
        self.advance();
    }

    /// The channel's share of the most memory that it may have, on a scale from 1 to `parts`. Each
    /// allocation counts at its present size or at its size in `sizes`, whichever is larger.
    pub fn weight(&self, sizes: &BufferSizes, parts: u32) -> u32 {
        self.capacities()
            .weight(sizes, self.config.window as usize, parts)
    }
}

/// The delivery of records.
impl<H: Host> Channel<H> {
    /// Takes the next step for the head of the inbound stream.
    fn advance_head(&mut self, scratch: &mut [u8]) -> ChannelEvent<H> {
        let Some(head) = self.inbound.head() else {
            return ChannelEvent::Progress;
        };
        let request = self.inbound.request_id(self.inbound.taken(), &head);
        match head.kind {
            _ if head.is_void() => self.consume_head(&head),
            RecordKind::Reply => self.advance_reply(&head, request),
            RecordKind::Request if request == 0 => self.abort(Error::Protocol),
            _ if head.bulk_len > 0 => return self.advance_bulk_message(&head, request, scratch),
            _ => {
                return self
                    .delivery
                    .deliver(&self.inbound, &head, request, None, scratch)
            }
        }
        ChannelEvent::Progress
    }

    /// Takes the next step for a message or request with bulk data: gets a buffer, borrows what has
    /// not arrived eagerly, or delivers the record.
    fn advance_bulk_message(
        &mut self,
        head: &Record,
        request: u64,
        scratch: &mut [u8],
    ) -> ChannelEvent<H> {
        let offset = self.inbound.taken();
        let Some((buffer, filled)) = self.bulk.finish_reads(offset) else {
            return self.ask_for_buffer(offset, head, scratch);
        };
        match self.bulk.borrower.result(LoanKind::Bulk) {
            None if filled < head.bulk_len => {
                self.borrow_head(None, buffer.memory().clone(), filled..head.bulk_len);
            }
            None | Some(Ok(())) => {
                return self
                    .delivery
                    .deliver(&self.inbound, head, request, Some(buffer), scratch);
            }
            // The sender has cancelled the record.
            Some(Err(Error::NoKey)) => {
                self.bulk.reads.pop();
                self.consume_head(head);
                return ChannelEvent::PutBuffer(IncomingMessage::of_record(head, request), buffer);
            }
            Some(Err(Error::Device)) => self.abort(Error::Device),
            Some(Err(_)) => self.abort(Error::Aborted),
        }
        ChannelEvent::Progress
    }

    /// Takes the next step for a reply: borrows the bulk data that has not arrived eagerly, or
    /// completes the request.
    fn advance_reply(&mut self, head: &Record, request: u64) {
        let offset = self.inbound.taken();
        let Some(reply) = MatchedReply::find(&self.operations, request, offset, head) else {
            return self.consume_head(head);
        };
        match self.bulk.borrower.result(LoanKind::Bulk) {
            None if !reply.missing.is_empty() => self.borrow_reply(reply),
            None | Some(Ok(())) => {
                let result = reply.copy_to_request(&self.inbound, &mut self.operations);
                self.activity.count_received();
                // The `Ack` frees the replier's buffer. If this end has no other request there, no
                // other reply is waiting for that buffer.
                self.delivery.set_ack_lazy(self.operations.initiated() == 1);
                self.consume_head(head);
                self.complete_operation(reply.op_index, result);
            }
            // The replier has cancelled the reply.
            Some(Err(Error::NoKey)) => self.consume_head(head),
            Some(Err(Error::Device)) => self.abort(Error::Device),
            Some(Err(_)) => self.abort(Error::Aborted),
        }
    }

    fn borrow_reply(&mut self, reply: MatchedReply) {
        let Some(op) = self.operations.get(reply.op_index) else {
            return;
        };
        if self.bulk.recall_reply_key(op) {
            self.delivery.await_reply_key();
            self.request_ticks();
        } else {
            let buffer = op.payload.reply_bulk().clone();
            self.borrow_head(Some(reply.op_index), buffer, reply.missing);
        }
    }

    /// Starts to borrow `range` of the head's bulk data and to read it into `buffer`.
    fn borrow_head(&mut self, op_index: Option<u16>, buffer: H::Memory, range: Range<u32>) {
        let head = self.inbound.taken();
        self.bulk
            .borrower
            .start_bulk_transfer(op_index, buffer, head, range);
        self.borrow_ahead();
        self.request_ticks();
    }

    fn ask_for_buffer(
        &mut self,
        offset: u64,
        record: &Record,
        scratch: &mut [u8],
    ) -> ChannelEvent<H> {
        if !self.bulk.has_tables() {
            self.resizer.request_bulk_tables();
            self.delivery.await_bulk_tables();
            return ChannelEvent::Progress;
        }
        self.delivery
            .ask_for_buffer(&self.inbound, offset, record, scratch)
    }

    /// Takes a step for one record after the head, while the head waits.
    fn look_ahead(&mut self, scratch: &mut [u8]) -> ChannelEvent<H> {
        let Some((offset, record)) = self.delivery.next_ahead(&self.inbound, &self.bulk) else {
            return ChannelEvent::Progress;
        };
        let end = offset + record.size();
        match record.kind {
            _ if record.is_void() => self.delivery.pass_record(end),
            RecordKind::Reply => {
                self.complete_reply_early(offset, &record);
                self.delivery.pass_record(end);
            }
            _ if record.bulk_len > 0 => return self.ask_for_buffer(offset, &record, scratch),
            _ => self.delivery.pass_message(end),
        }
        ChannelEvent::Progress
    }

    /// Completes the request for a reply after the head, if the reply has all its bulk data.
    fn complete_reply_early(&mut self, offset: u64, record: &Record) {
        let request = self.inbound.request_id(offset, record);
        let Some(reply) = MatchedReply::find(&self.operations, request, offset, record) else {
            return;
        };
        if reply.missing.is_empty() && self.delivery.has_only_replies_ahead(&self.inbound) {
            let result = reply.copy_to_request(&self.inbound, &mut self.operations);
            self.activity.count_received();
            self.inbound.make_void(offset);
            self.complete_operation(reply.op_index, result);
            self.advance();
        }
    }

    /// Answers [`ChannelEvent::GetBuffer`]. The buffer has to have room for all of the bulk data.
    pub fn answer_get_buffer(&mut self, verdict: Verdict<H::Buffer>) {
        let offset = self.delivery.buffer_record();
        let buffer = match verdict {
            Verdict::Take(buffer) => buffer,
            Verdict::Stall if offset > self.inbound.taken() => {
                return self.delivery.stall_look_ahead();
            }
            _ => return self.handle_not_taken(&verdict),
        };
        let Some(record) = self.inbound.record(offset) else {
            return;
        };
        self.delivery.on_buffer_provided(offset + record.size());
        if buffer.memory().size() < record.bulk_len {
            self.abort(Error::Aborted);
        }
        // Even a closing channel keeps the buffer, in order to give it back by `PutBuffer`.
        let message = IncomingMessage::of_record(&record, self.inbound.request_id(offset, &record));
        self.bulk
            .add_buffer(offset, message, buffer, self.lifecycle.is_open());
    }

    /// Answers [`ChannelEvent::Receive`].
    pub fn answer_receive(&mut self, verdict: Verdict<()>) {
        self.delivery.finish();
        match self.inbound.head() {
            Some(head) if verdict == Verdict::Take(()) => {
                if head.bulk_len > 0 {
                    self.bulk.reads.pop();
                }
                self.activity.count_received();
                self.consume_head(&head);
            }
            _ => self.handle_not_taken(&verdict),
        }
    }

    /// Moves past the head, which the client has taken or which is skipped.
    pub(super) fn consume_head(&mut self, head: &Record) {
        if head.bulk_len > 0 {
            self.bulk.on_record_consumed(self.inbound.taken());
        }
        let is_ack_lazy = self.delivery.take_ack_lazy();
        self.inbound.pop(head, self.config.window, is_ack_lazy);
        self.add_load(head);
    }

    /// Handles a verdict that leaves the head in the stream.
    #[cold]
    pub(super) fn handle_not_taken<T>(&mut self, verdict: &Verdict<T>) {
        self.delivery.set_ack_lazy(false);
        match verdict {
            Verdict::Take(_) => {}
            Verdict::Stall => {
                self.delivery.stall();
                self.inbound.flush_ack();
            }
            Verdict::Fail(error) => self.abort(*error),
        }
    }

    fn add_load(&mut self, record: &Record) {
        let len = record.len as u32 + record.bulk_len;
        self.activity
            .add_load(len, self.lifecycle.is_opener(), &mut self.wakes);
    }
}
