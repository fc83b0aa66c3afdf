// SPDX-License-Identifier: GPL-2.0

//! The progress of delivering the inbound stream's records to the client.
//!
//! Records are delivered in order, so only the head of the stream can be delivered. While the head
//! waits for its bulk data, a channel with [`pipeline`](super::ChannelConfig::pipeline) *looks
//! ahead*: it gets buffers for later messages so that their bulk reads can start, and completes the
//! requests whose replies have arrived whole.

use super::bulk::BulkData;
use super::stream::{Inbound, Record, RecordKind};
use crate::proto::msg::Host;
use core::mem::{replace, take};
use core::ops::Range;

/// What the client is doing with incoming records, and what delivery is waiting for.
#[derive(Default)]
pub(super) struct Delivery {
    /// While the client is being given a message, that message's request ID, or 0 if it has none.
    current_request: Option<u64>,
    /// The peer is not waiting for the `Ack` of the head, so that `Ack` can wait for other chunks.
    pub(super) is_ack_lazy: bool,
    /// The client has answered `Stall` for the head.
    is_stalled: bool,
    /// The client has answered `Stall` for a later record, which stops only the look-ahead.
    is_look_ahead_stalled: bool,
    /// The client has resumed since the current callback started. That cancels a `Stall` with which
    /// the callback may return, since the resumption would otherwise be lost.
    is_resumed: bool,
    /// The head is a reply that has to be read into a buffer that is still lent by an eager key.
    /// The channel clears this whenever a key or an operation ends, to try the reply again.
    pub(super) awaits_reply_key: bool,
    /// A record has bulk data, and the elastic channel has yet to get its bulk tables.
    pub(super) awaits_bulk_tables: bool,
    /// The offset of the record for which the client was last asked for a buffer.
    pub(super) buffer_record: u64,
    /// The look-ahead has passed all records before this offset.
    look_ahead_end: u64,
    /// The end of the last of those records that is not a reply.
    messages_end: u64,
}

impl Delivery {
    pub(super) fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// Whether the client is being given a message, and may yet take it.
    pub(super) fn is_delivering(&self) -> bool {
        self.current_request.is_some()
    }

    /// Records that the client is being given a message that has this request ID.
    pub(super) fn start(&mut self, request: u64) {
        self.current_request = Some(request);
        self.is_resumed = false;
    }

    /// Records that the client has answered for the current message.
    pub(super) fn finish(&mut self) {
        self.current_request = None;
    }

    /// Records that the client is being asked for a buffer for the record at `offset`.
    pub(super) fn start_get_buffer(&mut self, offset: u64) {
        self.buffer_record = offset;
        self.is_resumed = false;
    }

    /// Records that the client has provided a buffer for the record that ends at `end`.
    pub(super) fn on_buffer_provided(&mut self, end: u64) {
        self.pass_message(end);
        self.is_look_ahead_stalled = false;
    }

    /// Records that the client has submitted a reply. If the client is still being given that
    /// request, the request's `Ack` can share a frame with the reply.
    pub(super) fn on_reply_submitted(&mut self, request: u64) {
        self.is_ack_lazy |= self.current_request == Some(request);
    }

    pub(super) fn stall(&mut self) {
        self.is_stalled = !take(&mut self.is_resumed);
    }

    pub(super) fn stall_look_ahead(&mut self) {
        self.is_look_ahead_stalled = !take(&mut self.is_resumed);
    }

    /// Ends a stall, or cancels the stall that a running callback is about to ask for.
    pub(super) fn resume(&mut self) {
        self.is_look_ahead_stalled = false;
        self.is_resumed = !replace(&mut self.is_stalled, false);
    }

    /// Ends a stall. The caller is about to make a callback, so no other callback is running.
    pub(super) fn end_stall(&mut self) {
        self.is_stalled = false;
        self.is_look_ahead_stalled = false;
    }

    /// The next record for the look-ahead, with its offset, unless the look-ahead has to wait.
    pub(super) fn next_ahead<H: Host>(
        &self,
        inbound: &Inbound<H>,
        bulk: &BulkData<H>,
    ) -> Option<(u64, Record)> {
        if self.is_look_ahead_stalled || self.awaits_bulk_tables {
            return None;
        }
        let head_end = inbound.taken() + inbound.head()?.size();
        let offset = self.look_ahead_end.max(head_end);
        let record = inbound.record(offset)?;
        let needs_buffer = record.kind != RecordKind::Reply && record.bulk_len > 0;
        (!needs_buffer || bulk.reads.has_room()).then_some((offset, record))
    }

    /// Whether only replies precede the look-ahead's next record. A reply may overtake other
    /// replies, but never a message or a request.
    pub(super) fn has_only_replies_ahead<H: Host>(&self, inbound: &Inbound<H>) -> bool {
        let is_reply = |head: Record| head.kind == RecordKind::Reply;
        self.messages_end <= inbound.taken() && inbound.head().is_some_and(is_reply)
    }

    /// Moves the look-ahead past a reply or a void record that ends at `end`.
    pub(super) fn pass_record(&mut self, end: u64) {
        self.look_ahead_end = end;
    }

    /// Moves the look-ahead past a message or request that ends at `end`.
    pub(super) fn pass_message(&mut self, end: u64) {
        self.look_ahead_end = end;
        self.messages_end = end;
    }
}

/// A reply in the inbound stream, matched to the request that waits for it.
pub(super) struct MatchedReply {
    /// The offset of the reply's record.
    pub(super) offset: u64,
    pub(super) record: Record,
    /// The index of the request in the table of operations.
    pub(super) op_index: u16,
    /// The reply's bulk bytes that fit the request's buffer and have not arrived eagerly.
    pub(super) missing: Range<u32>,
}
