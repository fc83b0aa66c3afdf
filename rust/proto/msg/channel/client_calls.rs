// SPDX-License-Identifier: GPL-2.0

//! What a channel's client calls, and the loop that turns the channel's state into its events.

use super::bulk::{LoanKind, Region};
use super::delivery::MatchedReply;
use super::events::{ChannelEvent, DueEvent, IncomingMessage, Verdict};
use super::operations::{reply_room, KeyRole, OpAction, OpKind, OpResult, OpStage, PendingOp};
use super::stream::{Record, RecordKind, PROMPT};
use super::{BufferSizes, Channel, ChannelBuffers, ChannelCallbacks, ChannelPhase};
use crate::proto::msg::{device::Access, Error, Host, Outcome, Time, INLINE_MAX};
use crate::proto::msg::{Buffer as _, Memory as _, Operation as _};
use core::{mem::take, ops::Range};

/// The client's calls.
impl<H: Host> Channel<H> {
    /// Sends a plain message, whose outcome is counted in a [`ChannelEvent::Sent`].
    pub fn send(&mut self, data: &[u8]) -> Result<(), Error> {
        if data.len() > INLINE_MAX {
            return Err(Error::TooBig);
        }
        self.check_connected()?;
        let record = Record {
            flags: if self.config.reports_delivery {
                PROMPT
            } else {
                0
            },
            ..Record::plain(data.len())
        };
        self.check_stream_room(record.size())?;
        self.outbound.push(&record, 0, data);
        self.activity.sent += 1;
        self.add_load(&record);
        self.took_fast_path = true;
        Ok(())
    }

    /// Starts an operation, which a [`ChannelEvent::Done`] gives back.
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

        let index = self.operations.insert(action, op, deadline);
        let index = index.ok_or(Error::Again)?;
        if let OpAction::Reply { request } = action {
            self.delivery.on_reply_submitted(request);
        }
        if enters_stream {
            self.append_record(index);
        }
        if !kind.is_region_access() {
            self.activity.sent += 1;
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
            |op: &PendingOp<H>| op.stage() != OpStage::Completed && is_selected(&op.payload);
        let Some(&mut PendingOp { index, .. }) = self.operations.iter_mut().find(|op| is_match(op))
        else {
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
        self.bulk.regions.insert(Region {
            key,
            memory,
            access,
        })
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
            self.activity.wants_reconnect = true;
            self.wakes.session = true;
        }
    }

    /// Starts to close the channel. The last event will be [`ChannelEvent::Closed`].
    pub fn close(&mut self) {
        self.client.has_closed = true;
        // The peer is told that there is no such service if the service never saw the channel.
        if self.client.is_owned || self.client.is_accepting {
            self.start_close(Error::Closed);
        } else {
            self.start_close(Error::NoService);
        }
    }

    fn check_connected(&self) -> Result<(), Error> {
        match self.lifecycle.phase() {
            ChannelPhase::Open if self.client.is_connected_reported => Ok(()),
            ChannelPhase::Closing | ChannelPhase::Gone => Err(Error::Ended),
            _ => Err(Error::NotConnected),
        }
    }

    /// Whether the window has room for a new record. Replies that wait for room have priority.
    fn has_window_room(&self, size: u64) -> bool {
        self.outbound.fits_window(size, self.config.window)
            && !self.operations.has_any(OpStage::AwaitingWindow)
    }

    #[inline(always)]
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
        let shortage = self.client.shortage.get_or_insert_default();
        if shortage.record_size == 0 || (size as u32) < shortage.record_size {
            shortage.record_size = size as u32;
        }
    }

    fn check_operation_room(&mut self, is_reply: bool) -> Result<(), Error> {
        if self.operations.has_room(is_reply, self.config.depth) {
            return Ok(());
        }
        if self.operations.is_within_depth(is_reply, self.config.depth) {
            self.resizer
                .grow_operations(self.operations.capacity(), &self.config);
        }
        let shortage = self.client.shortage.get_or_insert_default();
        shortage.reply |= is_reply;
        shortage.operation |= !is_reply;
        Err(Error::Again)
    }

    fn check_bulk_tables(&mut self) -> Result<(), Error> {
        if self.bulk.has_tables() {
            return Ok(());
        }
        self.resizer.request_bulk_tables();
        self.client.shortage.get_or_insert_default().bulk_tables = true;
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
            DueEvent::Resize => ChannelEvent::Resize(self.resizer.take_due()),
            DueEvent::Accept => {
                self.client.is_accepting = true;
                ChannelEvent::Accept
            }
            DueEvent::Connected => {
                self.client.connected_due = false;
                self.client.is_connected_reported = true;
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
        if self.client.connected_due && !self.client.has_closed {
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
        if phase == ChannelPhase::Open {
            if self.is_writable() {
                return Some(DueEvent::Writable);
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
    fn due_record(&self) -> Option<DueEvent> {
        if !self.inbound.has_head() || self.delivery.is_stalled() {
            return None;
        }
        let is_head_waiting = self.delivery.awaits_reply_key
            || self.delivery.awaits_bulk_tables
            || self.bulk.is_receiving(self.inbound.taken());
        if !is_head_waiting {
            return Some(DueEvent::Head);
        }
        let next_ahead = || self.delivery.next_ahead(&self.inbound, &self.bulk);
        (self.config.pipeline && next_ahead().is_some()).then_some(DueEvent::LookAhead)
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

    /// Answers [`ChannelEvent::Accept`].
    pub fn answer_accept(&mut self, answer: Result<(), Error>) {
        self.client.is_accepting = false;
        if let Err(error) = answer {
            return self.start_close(error);
        }
        self.client.is_owned = true;
        self.client.connected_due = true;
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

/// The delivery of records.
impl<H: Host> Channel<H> {
    /// Takes the next step for the head of the inbound stream.
    #[inline(always)]
    fn advance_head(&mut self, scratch: &mut [u8]) -> ChannelEvent<H> {
        let Some(head) = self.inbound.head() else {
            return ChannelEvent::Progress;
        };
        let request = self.inbound.request_id(self.inbound.taken(), &head);
        match head.kind {
            _ if head.is_void() => self.consume_head(&head),
            RecordKind::Reply => self.advance_reply(&head, request),
            RecordKind::Request if request == 0 => self.abort(Error::Protocol),
            _ if head.bulk_len > 0 => return self.advance_bulk_message(&head, scratch),
            _ => return ChannelEvent::Receive(self.start_delivery(&head, request, scratch), None),
        }
        ChannelEvent::Progress
    }

    /// Copies the head's inline part to `to`, and returns the head's description for the client.
    #[inline(always)]
    fn start_delivery(&mut self, head: &Record, request: u64, to: &mut [u8]) -> IncomingMessage {
        self.inbound.copy_data(self.inbound.taken(), head, to);
        self.delivery.start(request);
        IncomingMessage::of_record(head, request)
    }

    /// Takes the next step for a message or request with bulk data: gets a buffer, borrows what has
    /// not arrived eagerly, or delivers the record.
    #[inline(never)]
    fn advance_bulk_message(&mut self, head: &Record, scratch: &mut [u8]) -> ChannelEvent<H> {
        let offset = self.inbound.taken();
        let request = self.inbound.request_id(offset, head);
        let Some((buffer, filled)) = self.bulk.finish_reads(offset) else {
            return self.ask_for_buffer(offset, head, scratch);
        };
        match self.bulk.borrower.result(LoanKind::Bulk) {
            None if filled < head.bulk_len => {
                self.borrow_head(None, buffer.memory().clone(), filled..head.bulk_len);
            }
            None | Some(Ok(())) => {
                let message = self.start_delivery(head, request, scratch);
                return ChannelEvent::Receive(message, Some(buffer));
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
    #[inline(never)]
    fn advance_reply(&mut self, head: &Record, request: u64) {
        let Some(reply) = self.match_reply(request, self.inbound.taken(), head) else {
            return self.consume_head(head);
        };
        match self.bulk.borrower.result(LoanKind::Bulk) {
            None if !reply.missing.is_empty() => self.borrow_reply(reply),
            None | Some(Ok(())) => {
                let result = self.take_reply(&reply);
                // The `Ack` frees the replier's buffer. If this end has no other request there, no
                // other reply is waiting for that buffer.
                self.delivery.is_ack_lazy = self.operations.initiated() == 1;
                self.consume_head(head);
                self.complete_operation(reply.op_index, result);
            }
            // The replier has cancelled the reply.
            Some(Err(Error::NoKey)) => self.consume_head(head),
            Some(Err(Error::Device)) => self.abort(Error::Device),
            Some(Err(_)) => self.abort(Error::Aborted),
        }
    }

    /// Finds the request for the reply at `offset`. Fails if that request has already completed.
    fn match_reply(&self, request: u64, offset: u64, record: &Record) -> Option<MatchedReply> {
        let op = self.operations.find_request(request)?;
        let bulk_len = record.bulk_len.min(op.payload.reply_bulk().size());
        Some(MatchedReply {
            offset,
            record: *record,
            op_index: op.index,
            missing: op.eager.reply_received(offset)..bulk_len,
        })
    }

    /// Copies a reply's inline part to its request, and returns the request's result. Call after
    /// the reply's bulk data has arrived.
    fn take_reply(&mut self, reply: &MatchedReply) -> OpResult {
        let op = self.operations.get_mut(reply.op_index);
        let buffer = op.map(|op| op.payload.reply()).unwrap_or_default();
        let len = self.inbound.copy_data(reply.offset, &reply.record, buffer);
        let is_cut = len != reply.record.len || reply.missing.end != reply.record.bulk_len;
        self.activity.received += 1;
        OpResult {
            status: if is_cut { Err(Error::Overflow) } else { Ok(()) },
            outcome: Outcome::Delivered,
            reply_len: len as u32,
            reply_bulk_len: reply.missing.end,
        }
    }

    /// Starts to borrow a reply's missing bulk data. If the request's buffer is still lent by an
    /// eager key, the key has to come back first.
    fn borrow_reply(&mut self, reply: MatchedReply) {
        let Some(op) = self.operations.get(reply.op_index) else {
            return;
        };
        if op.eager.has_key(KeyRole::Reply) {
            self.bulk.eager_sender.recall(op, KeyRole::Reply);
            self.delivery.awaits_reply_key = true;
            self.request_ticks();
        } else {
            let buffer = op.payload.reply_bulk().clone();
            self.borrow_head(Some(reply.op_index), buffer, reply.missing);
        }
    }

    /// Starts to borrow `range` of the head's bulk data and to read it into `buffer`.
    fn borrow_head(&mut self, op_index: Option<u16>, buffer: H::Memory, range: Range<u32>) {
        let head = self.inbound.taken();
        let borrower = &mut self.bulk.borrower;
        borrower.start_bulk_transfer(op_index, buffer, head, range);
        self.bulk.borrow_ahead(&self.inbound);
        self.request_ticks();
    }

    /// Copies the inline part of the record at `offset` to `to`, and returns the event that asks
    /// the client for the record's buffer.
    fn ask_for_buffer(&mut self, offset: u64, record: &Record, to: &mut [u8]) -> ChannelEvent<H> {
        if !self.bulk.has_tables() {
            self.resizer.request_bulk_tables();
            self.delivery.awaits_bulk_tables = true;
            return ChannelEvent::Progress;
        }
        self.inbound.copy_data(offset, record, to);
        self.delivery.start_get_buffer(offset);
        let request = self.inbound.request_id(offset, record);
        ChannelEvent::GetBuffer(IncomingMessage::of_record(record, request))
    }

    /// Takes a step for one record after the head, while the head waits.
    #[inline(never)]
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
        let Some(reply) = self.match_reply(request, offset, record) else {
            return;
        };
        if reply.missing.is_empty() && self.delivery.has_only_replies_ahead(&self.inbound) {
            let result = self.take_reply(&reply);
            self.inbound.make_void(offset);
            self.complete_operation(reply.op_index, result);
            self.advance();
        }
    }

    /// Answers [`ChannelEvent::GetBuffer`]. The buffer has to have room for all of the bulk data.
    pub fn answer_get_buffer(&mut self, verdict: Verdict<H::Buffer>) {
        let offset = self.delivery.buffer_record;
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
        self.bulk.add_buffer(offset, message, buffer);
    }

    /// Answers [`ChannelEvent::Receive`].
    pub fn answer_receive(&mut self, verdict: Verdict<()>) {
        self.delivery.finish();
        match self.inbound.head() {
            Some(head) if verdict == Verdict::Take(()) => {
                if head.bulk_len > 0 {
                    self.bulk.reads.pop();
                }
                self.activity.received += 1;
                self.consume_head(&head);
            }
            _ => self.handle_not_taken(&verdict),
        }
    }

    /// Moves past the head, which the client has taken or which is skipped.
    #[inline(always)]
    pub(super) fn consume_head(&mut self, head: &Record) {
        if head.bulk_len > 0 {
            self.bulk.on_record_consumed(self.inbound.taken());
        }
        let is_ack_lazy = take(&mut self.delivery.is_ack_lazy);
        self.inbound.pop(head, self.config.window, is_ack_lazy);
        self.add_load(head);
    }

    /// Handles a verdict that leaves the head in the stream.
    #[cold]
    pub(super) fn handle_not_taken<T>(&mut self, verdict: &Verdict<T>) {
        self.delivery.is_ack_lazy = false;
        match verdict {
            Verdict::Take(_) => {}
            Verdict::Stall => {
                self.delivery.stall();
                self.inbound.flush_ack();
            }
            Verdict::Fail(error) => self.abort(*error),
        }
    }

    #[inline(always)]
    fn add_load(&mut self, record: &Record) {
        let len = record.len as u32 + record.bulk_len;
        self.activity
            .add_load(len, self.lifecycle.is_opener, &mut self.wakes);
    }
}
