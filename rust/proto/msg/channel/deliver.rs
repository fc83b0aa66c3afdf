// SPDX-License-Identifier: GPL-2.0

//! Taking records from the stream: buffers for their bulk data, delivery, and replies.

use super::fetch::Fetch;
use super::leases::Track;
use super::ops::{reply_room, Completion};
use super::stream::{Kind, Record, PROMPT, VOID};
use super::transfer::{Place, Transfer};
use super::{Callbacks, Channel, Event, Incoming, Phase, Urgency, Verdict};
use crate::proto::msg::device::Access;
use crate::proto::msg::{Buffer as _, Error, Host, Memory as _, Operation as _, Outcome};
use core::mem::take;

fn incoming(record: &Record, request: u64) -> Incoming {
    Incoming {
        len: record.len,
        bulk_len: record.bulk_len,
        request,
        reply_room: reply_room(request),
    }
}

impl<H: Host> Channel<H> {
    /// Whether the next record, which has arrived, waits for its bulk data or for memory.
    #[inline(always)]
    pub(super) fn head_waits(&self) -> bool {
        if self.client.reply_waits || self.client.buffer_waits {
            return true;
        }
        if !self.bulk.borrower.has_transfer() && self.bulk.fetches.is_empty() {
            return false;
        }
        match self
            .bulk
            .borrower
            .transfer(Track::Bulk)
            .map(Transfer::finished)
        {
            // A peer that is closing must not see the record acknowledged. Its `Close` follows.
            Some(None | Some(Err(Error::Ended))) => true,
            Some(_) => false,
            None => self
                .bulk
                .fetches
                .of(self.inbound.taken())
                .is_some_and(Fetch::is_reading),
        }
    }

    #[inline(always)]
    pub(super) fn deliver(&mut self, scratch: &mut [u8]) -> Event<H> {
        let at = self.inbound.taken();
        let Some(head) = self.inbound.record(at) else {
            return Event::Progress;
        };
        let request = self.inbound.request(at, &head);
        match head.kind {
            _ if head.flags & VOID != 0 => self.consume(&head),
            Kind::Reply => self.take_reply(&head, request),
            Kind::Request if request == 0 => self.abort(Error::Protocol),
            _ if head.bulk_len > 0 => return self.deliver_bulk(&head, request, scratch),
            _ => {
                self.inbound.copy(at, &head, scratch);
                self.client.start_receiving(request);
                return Event::Receive(incoming(&head, request), None);
            }
        }
        Event::Progress
    }

    /// The result of the transfer that has borrowed the next record's bulk data, if there was one.
    fn borrowed(&self) -> Option<Result<(), Error>> {
        self.bulk.borrower.transfer(Track::Bulk)?.finished()
    }

    #[inline(never)]
    fn deliver_bulk(&mut self, head: &Record, request: u64, scratch: &mut [u8]) -> Event<H> {
        let at = self.inbound.taken();
        let Some(fetch) = self.bulk.fetches.of(at) else {
            return self.ask_for_buffer(at, head, scratch);
        };
        let (buffer, placed) = (fetch.buffer.clone(), fetch.placed);
        if let Some(key) = self.bulk.fetches.take_key() {
            self.bulk.keys.spend(key);
        }
        match self.borrowed() {
            None if placed < head.bulk_len => {
                self.borrow(buffer.memory().clone(), placed..head.bulk_len, None);
            }
            // The sender has given the record up.
            Some(Err(Error::NoKey)) => {
                self.bulk.fetches.pop();
                self.consume(head);
                return Event::PutBuffer(incoming(head, request), buffer);
            }
            Some(Err(Error::Device)) => self.abort(Error::Device),
            Some(Err(_)) => self.abort(Error::Aborted),
            None | Some(Ok(())) => {
                self.inbound.copy(at, head, scratch);
                self.client.start_receiving(request);
                return Event::Receive(incoming(head, request), Some(buffer));
            }
        }
        Event::Progress
    }

    fn ask_for_buffer(&mut self, at: u64, record: &Record, scratch: &mut [u8]) -> Event<H> {
        if !self.bulk.exists() {
            self.grow_bulk();
            self.client.buffer_waits = true;
            return Event::Progress;
        }
        self.inbound.copy(at, record, scratch);
        (self.client.asked_for, self.client.resumed) = (at, false);
        Event::GetBuffer(incoming(record, self.inbound.request(at, record)))
    }

    /// Starts to borrow and read a part of the next record's bulk data, up to its end.
    fn borrow(&mut self, memory: H::Memory, part: core::ops::Range<u32>, op: Option<u16>) {
        let place = Place {
            key: self.inbound.taken(),
            offset: 0,
        };
        let transfer = Transfer::new(memory, place, part.end, Access::READ, op);
        self.bulk
            .borrower
            .start(Track::Bulk, transfer.after(part.start));
        self.borrow_ahead();
        self.want_ticks();
    }

    /// The request that the reply at `at` is for, and the reply's bulk bytes that it still lacks.
    fn requester(
        &self,
        at: u64,
        reply: &Record,
        request: u64,
    ) -> Option<(u16, core::ops::Range<u32>)> {
        let index = self.ops.requester(request)?;
        let entry = self.ops.get(index)?;
        let placed = entry.eager.placed.filter(|&(record, _)| record == at);
        let wanted = reply.bulk_len.min(entry.op.reply_bulk().size());
        Some((index, placed.map_or(0, |(_, len)| len)..wanted))
    }

    #[inline(never)]
    fn take_reply(&mut self, head: &Record, request: u64) {
        let at = self.inbound.taken();
        let Some((index, lacking)) = self.requester(at, head, request) else {
            return self.consume(head);
        };
        match self.borrowed() {
            None if !lacking.is_empty() => {
                self.client.reply_waits = !self.free_reply_room(index);
                if let Some(entry) = self.ops.get(index).filter(|_| !self.client.reply_waits) {
                    self.borrow(entry.op.reply_bulk().clone(), lacking, Some(index));
                }
            }
            Some(Err(Error::NoKey)) => self.consume(head),
            Some(Err(Error::Device)) => self.abort(Error::Device),
            Some(Err(_)) => self.abort(Error::Aborted),
            None | Some(Ok(())) => {
                let result = self.read_reply(at, head, index, lacking.end);
                // With no other request at the replier, nothing there waits for this reply's buffer.
                self.client.is_ack_lazy = self.ops.own() == 1;
                self.consume(head);
                self.settle(index, result);
            }
        }
    }

    /// Copies a reply to its request, which has its bulk data already.
    fn read_reply(&mut self, at: u64, reply: &Record, index: u16, bulk_len: u32) -> Completion {
        let room = self.ops.get_mut(index).map(|entry| entry.op.reply());
        let len = self.inbound.copy(at, reply, room.unwrap_or_default());
        let is_whole = len == reply.len && bulk_len == reply.bulk_len;
        self.received += 1;
        Completion {
            status: is_whole.then_some(()).ok_or(Error::Overflow),
            outcome: Outcome::Delivered,
            reply_len: len as u32,
            reply_bulk_len: bulk_len,
        }
    }

    /// The record to deal with while the next one waits, and its offset.
    pub(super) fn record_ahead(&self) -> Option<(u64, Record)> {
        let (taken, client) = (self.inbound.taken(), &self.client);
        let at = client.ahead.max(taken + self.inbound.record(taken)?.size());
        let may_go_on = !client.is_stalled_ahead && !client.buffer_waits;
        let record = self.inbound.record(at).filter(|_| may_go_on)?;
        let needs_buffer = record.kind != Kind::Reply && record.bulk_len > 0;
        (!needs_buffer || self.bulk.fetches.has_room()).then_some((at, record))
    }

    /// Gets a buffer ahead of its turn, or completes a reply that only other replies precede.
    #[inline(never)]
    pub(super) fn look_ahead(&mut self, scratch: &mut [u8]) -> Event<H> {
        let Some((at, record)) = self.record_ahead() else {
            return Event::Progress;
        };
        let (taken, end) = (self.inbound.taken(), at + record.size());
        let follows_replies = self.client.messages_end <= taken
            && self
                .inbound
                .record(taken)
                .is_some_and(|it| it.kind == Kind::Reply);
        match record.kind {
            _ if record.flags & VOID != 0 => {}
            Kind::Reply => {
                let found = self.requester(at, &record, self.inbound.request(at, &record));
                if let Some((index, lacking)) =
                    found.filter(|it| follows_replies && it.1.is_empty())
                {
                    let result = self.read_reply(at, &record, index, lacking.end);
                    self.inbound.void(at);
                    self.settle(index, result);
                    self.advance();
                }
            }
            _ if record.bulk_len > 0 => return self.ask_for_buffer(at, &record, scratch),
            _ => self.client.messages_end = end,
        }
        self.client.ahead = end;
        Event::Progress
    }

    /// Moves past the next record.
    #[inline(always)]
    pub(super) fn consume(&mut self, head: &Record) {
        let at = self.inbound.taken();
        self.inbound.pop(head);
        if head.bulk_len > 0 {
            self.bulk.borrower.pass(at);
            self.bulk.keys.pass(at + 1);
        }
        self.note_traffic(head.len as u32 + head.bulk_len);
        // With three quarters of the smallest window free, the largest record still fits.
        let is_filling = self.inbound.taken() - self.told >= u64::from(self.config.window / 4);
        let urgency = match (head.flags & PROMPT != 0, take(&mut self.client.is_ack_lazy)) {
            _ if is_filling => Urgency::Packed,
            (true, false) => Urgency::Packed,
            (true, true) => Urgency::Lazy,
            (false, _) => Urgency::None,
        };
        self.due.ack = self.due.ack.max(urgency);
    }

    #[cold]
    fn refuse<T>(&mut self, verdict: &Verdict<T>) {
        self.client.is_ack_lazy = false;
        match verdict {
            Verdict::Take(_) => {}
            Verdict::Stall => {
                self.client.stalled = !take(&mut self.client.resumed);
                self.hurry_ack();
            }
            Verdict::Fail(error) => self.abort(*error),
        }
    }

    /// Answers [`Event::GetBuffer`], with room for all of the bulk data.
    pub fn got_buffer(&mut self, verdict: Verdict<H::Buffer>) {
        let at = self.client.asked_for;
        let buffer = match verdict {
            Verdict::Take(buffer) => buffer,
            Verdict::Stall if at > self.inbound.taken() => {
                self.client.is_stalled_ahead = !take(&mut self.client.resumed);
                return;
            }
            _ => return self.refuse(&verdict),
        };
        let Some(record) = self.inbound.record(at) else {
            return;
        };
        let end = at + record.size();
        (self.client.ahead, self.client.messages_end) = (end, end);
        self.client.is_stalled_ahead = false;
        if buffer.memory().size() < record.bulk_len {
            self.abort(Error::Aborted);
        }
        let early = match self.phase {
            Phase::Open => self.bulk.keys.take(at, record.bulk_len, buffer.memory()),
            _ => (0, None),
        };
        let message = incoming(&record, self.inbound.request(at, &record));
        self.bulk
            .fetches
            .push(Fetch::new(at, message, buffer, early));
    }

    /// Answers [`Event::Receive`].
    #[inline(always)]
    pub fn took(&mut self, verdict: Verdict<()>) {
        self.client.receiving = None;
        match self.inbound.record(self.inbound.taken()) {
            Some(head) if verdict == Verdict::Take(()) => {
                if head.bulk_len > 0 {
                    self.bulk.fetches.pop();
                }
                self.received += 1;
                self.consume(&head);
            }
            _ => self.refuse(&verdict),
        }
    }

    /// Starts an atomic channel's callbacks, if `bytes` at `at` are exactly the next message.
    #[inline(always)]
    pub(super) fn start_delivery(
        &mut self,
        at: u64,
        bytes: &[u8],
    ) -> Option<(Callbacks<H>, Incoming)> {
        let is_next = at == self.inbound.taken() && at == self.inbound.received();
        if !is_next || !self.is_client_idle() {
            return None;
        }
        let (record, request, _) = Record::parse(bytes)?;
        let is_plain = record.bulk_len == 0 && record.flags & VOID == 0;
        if !is_plain || record.kind == Kind::Reply || (record.kind == Kind::Request && request == 0)
        {
            return None;
        }
        let callbacks = self.start_callbacks(true)?;
        self.client.start_receiving(request);
        Some((callbacks, incoming(&record, request)))
    }

    /// The long way of [`Self::delivered`].
    #[inline(never)]
    pub(super) fn took_direct(&mut self, verdict: Verdict<()>, bytes: &[u8]) {
        self.client.receiving = None;
        match Record::parse(bytes) {
            Some((record, ..)) if verdict == Verdict::Take(()) => {
                // Another queue may have brought the record again during the callback. One of
                // another size would leave the stream's next offset inside a record.
                let again = self.inbound.record(self.inbound.taken());
                if again.is_some_and(|it| it.size() != record.size()) {
                    self.lose(Error::Protocol);
                }
                self.received += 1;
                self.consume(&record);
            }
            _ => {
                // One record always fits the window.
                let _ = self.store(self.inbound.taken(), bytes);
                self.refuse(&verdict);
            }
        }
    }
}

/// The copied part of a message that is delivered from the bytes of its record.
#[inline(always)]
pub fn direct_data<'a>(message: &Incoming, record: &'a [u8]) -> &'a [u8] {
    let data = record.get(if message.request == 0 { 8 } else { 16 }..);
    data.and_then(|it| it.get(..message.len))
        .unwrap_or_default()
}
