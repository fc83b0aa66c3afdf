// SPDX-License-Identifier: GPL-2.0

//! The stream that this end sends.

use super::record::{Record, OPERATION};
use super::ring::ByteRing;
use crate::proto::msg::channel::wakes::Urgency;
use crate::proto::msg::frame::{FrameWriter, ALIGN};
use crate::proto::msg::{require, Host, Violation};

/// A backlog of this many bytes is worth a frame, however busy the queue is.
const URGENT_BACKLOG: u64 = 2048;

/// The records that this end has sent or will send, each kept until the peer acknowledges it.
///
/// # Invariants
///
/// `acked <= next <= sent <= tail <= acked + window`, and `acked` and `tail` are record boundaries.
pub(crate) struct Outbound<H: Host> {
    ring: ByteRing<H>,
    /// The peer's client has taken every record before this offset.
    acked: u64,
    /// The next byte to transmit. It is below `sent` during a retransmission.
    next: u64,
    /// Every byte before this offset has been transmitted at least once.
    sent: u64,
    /// Where the next record will be added.
    tail: u64,
    /// The end of the last record that belongs to an operation.
    operations_end: u64,
}

impl_default!(Outbound<H>: ring, acked, next, sent, tail, operations_end);

/// The result of [`Outbound::walk`].
struct WalkedRecords {
    /// The end of the last record.
    end: u64,
    /// The number of plain messages among the records.
    messages: u64,
}

impl<H: Host> Outbound<H> {
    /// The size of the ring, which in an elastic channel may be less than the window.
    pub(crate) fn capacity(&self) -> usize {
        self.ring.len()
    }

    /// Moves to `ring` if that can hold the unacknowledged bytes, and leaves the old ring there.
    pub(crate) fn swap_ring(&mut self, ring: &mut ByteRing<H>) {
        self.ring.swap_keeping(ring, self.acked..self.tail);
    }

    pub(crate) fn tail(&self) -> u64 {
        self.tail
    }

    pub(crate) fn acked(&self) -> u64 {
        self.acked
    }

    /// The bytes of the window that are in use.
    pub(crate) fn unacknowledged(&self) -> u64 {
        self.tail - self.acked
    }

    pub(crate) fn fits_window(&self, size: u64, window: u32) -> bool {
        self.unacknowledged() + size <= window.into()
    }

    pub(crate) fn fits_ring(&self, size: u64) -> bool {
        self.unacknowledged() + size <= self.ring.len() as u64
    }

    /// Adds a record, which has to fit both the window and the ring.
    #[inline(always)]
    pub(crate) fn push(&mut self, record: &Record, request: u64, data: &[u8]) {
        self.ring.write_record(self.tail, record, request, data);
        self.tail += record.size();
    }

    /// Adds an operation's record, which is sent with more urgency. Returns the record's offset.
    pub(crate) fn push_operation(&mut self, record: &Record, request: u64, data: &[u8]) -> u64 {
        let offset = self.tail;
        self.push(record, request, data);
        self.operations_end = self.tail;
        offset
    }

    /// Makes the peer skip the record at `offset`. Returns false if that is too late, because some
    /// of the record has been transmitted.
    pub(crate) fn cancel_record(&mut self, offset: u64) -> bool {
        if offset < self.sent {
            return false;
        }
        self.ring.make_void(offset);
        true
    }

    /// How urgently the bytes before `limit` need a frame, or `None` if they have all been sent.
    pub(crate) fn urgency(&self, limit: u64) -> Option<Urgency> {
        let backlog = limit.saturating_sub(self.next);
        if backlog == 0 {
            None
        } else if backlog >= URGENT_BACKLOG || self.next < self.operations_end {
            Some(Urgency::Now)
        } else {
            Some(Urgency::Packed)
        }
    }

    /// Puts the bytes from `next` up to `limit` in a `Data` chunk, as far as they fit.
    #[inline(always)]
    pub(crate) fn transmit(
        &mut self,
        remote_id: u32,
        limit: u64,
        frame: &mut FrameWriter<'_>,
    ) -> Option<()> {
        if self.next < limit {
            let bytes = frame.put_data(remote_id, self.next, (limit - self.next) as usize)?;
            self.ring.read(self.next, bytes);
            self.next += bytes.len() as u64;
            self.sent = self.sent.max(self.next);
        }
        (self.next >= limit).then_some(())
    }

    /// Makes [`Self::transmit`] go back to `offset`, or to the last acknowledged offset if that is
    /// later. Returns the number of bytes that will be retransmitted.
    pub(crate) fn rewind(&mut self, offset: u64) -> u64 {
        let offset = (offset - offset % ALIGN as u64).max(self.acked);
        self.next = self.next.min(offset);
        self.sent - self.next
    }

    /// Walks over the unacknowledged records that end by `limit`.
    #[inline(always)]
    fn walk(&self, limit: u64) -> WalkedRecords {
        let mut end = self.acked;
        let mut messages = 0;
        while end < limit {
            match self.ring.read_record(end) {
                Ok(record) if end + record.size() <= limit => {
                    end += record.size();
                    messages += u64::from(record.flags & OPERATION == 0);
                }
                _ => break,
            }
        }
        WalkedRecords { end, messages }
    }

    /// Drops the records before `taken`, and returns the number of plain messages among them.
    pub(crate) fn acknowledge_and_count(&mut self, taken: u64) -> Result<u64, Violation> {
        require(taken <= self.sent, "acknowledgement of what was not sent")?;
        let WalkedRecords { end, messages } = self.walk(taken);
        require(end >= taken, "acknowledgement of part of a record")?;
        self.acked = end;
        self.next = self.next.max(end);
        Ok(messages)
    }

    /// Drops the records before `taken`.
    #[inline(always)]
    pub(crate) fn acknowledge(&mut self, taken: u64) -> Result<(), Violation> {
        // The tail is known to be a record boundary, so this common case needs no walk.
        if taken == self.tail && taken == self.next {
            self.acked = taken;
            return Ok(());
        }
        self.acknowledge_and_count(taken).map(drop)
    }

    /// The end of the last record that has been transmitted whole.
    pub(crate) fn sent_records_end(&self) -> u64 {
        self.walk(self.sent).end
    }

    /// Counts the unacknowledged plain messages that end by `offset`.
    pub(crate) fn count_plain_messages(&self, offset: u64) -> u64 {
        self.walk(offset.min(self.tail)).messages
    }
}
