// SPDX-License-Identifier: GPL-2.0

//! The steps that take an incoming record to the client, or a reply to its request.

use super::bulk::LoanKind;
use super::delivery::MatchedReply;
use super::ending::CloseMode;
use super::events::{ChannelEvent, IncomingMessage, Verdict};
use super::operations::{KeyRole, OpResult};
use super::stream::{Record, RecordKind};
use super::Channel;
use crate::proto::msg::{Buffer as _, Error, Host, Memory as _, Operation as _, Outcome};
use core::{mem::take, ops::Range};

impl<H: Host> Channel<H> {
    /// Takes the next step for the head of the inbound stream.
    #[inline(always)]
    pub(super) fn advance_head(&mut self, scratch: &mut [u8]) -> ChannelEvent<H> {
        let Some(head) = self.inbound.head() else {
            return ChannelEvent::Progress;
        };
        let request = self.inbound.request_id(self.inbound.taken(), &head);
        match head.kind {
            _ if head.is_void() => self.consume_head(&head),
            RecordKind::Reply => self.advance_reply(&head, request),
            RecordKind::Request if request == 0 => self.close_with_error(Error::Protocol),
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
            Some(Err(Error::Device)) => self.close_with_error(Error::Device),
            Some(Err(_)) => self.close_with_error(Error::Aborted),
        }
        ChannelEvent::Progress
    }

    /// Takes the next step for a message or request that the client, which is closing, will not be
    /// given. A transfer into the client's buffer runs to its end, and the buffer is then returned.
    #[cold]
    pub(super) fn discard_head(&mut self, scratch: &mut [u8]) -> ChannelEvent<H> {
        let Some(head) = self.inbound.head() else {
            return ChannelEvent::Progress;
        };
        if !self.bulk.reads.is_first_for(self.inbound.taken()) {
            self.consume_head(&head);
            return ChannelEvent::Progress;
        }
        match self.advance_bulk_message(&head, scratch) {
            ChannelEvent::Receive(message, Some(buffer)) => {
                self.delivery.finish();
                self.bulk.reads.pop();
                self.consume_head(&head);
                ChannelEvent::PutBuffer(message, buffer)
            }
            event => event,
        }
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
            Some(Err(Error::Device)) => self.close_with_error(Error::Device),
            Some(Err(_)) => self.close_with_error(Error::Aborted),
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
    pub(super) fn look_ahead(&mut self, scratch: &mut [u8]) -> ChannelEvent<H> {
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
            self.close_with_error(Error::Aborted);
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
            // A graceful close that starts during the callback makes the client's reply fail. That
            // must not end the close, which discards the message.
            Verdict::Fail(error) if self.ending.mode != CloseMode::Graceful => {
                self.close_with_error(*error);
            }
            Verdict::Stall | Verdict::Fail(_) => {
                self.delivery.stall();
                self.inbound.flush_ack();
            }
        }
    }

    #[inline(always)]
    pub(super) fn add_load(&mut self, record: &Record) {
        let len = record.len as u32 + record.bulk_len;
        self.activity
            .add_load(len, self.lifecycle.is_opener, &mut self.wakes);
    }
}
