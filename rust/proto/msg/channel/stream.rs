// SPDX-License-Identifier: GPL-2.0

//! A channel's two streams of records, each in a ring.
//!
//! A record is a header, a request ID unless it is a plain message, and its copied bytes, padded
//! to 8. Offsets count a stream's bytes from the start of the channel, and are its sequence
//! numbers.

use super::ring::Ring;
use crate::proto::msg::frame::{RecordHeader, Writer, ALIGN};
use crate::proto::msg::{require, Host, Violation, BULK_MAX, INLINE_MAX};
use zerocopy::{FromBytes as _, IntoBytes as _};

const HEADER: u64 = size_of::<RecordHeader>() as u64;
const REQUEST_ID: u64 = size_of::<u64>() as u64;
/// Records that are searched for bulk data, under the channel's lock.
const LOOKAHEAD: usize = 8;

/// The sender waits to hear that the record was taken.
pub(super) const PROMPT: u8 = 0x01;
/// The record was cancelled before it left, and is to be skipped.
pub(super) const VOID: u8 = 0x02;
/// The sender's own note, which a receiver ignores: the record belongs to an operation.
pub(super) const TRACKED: u8 = 0x80;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Message = 1,
    Request = 2,
    Reply = 3,
}

/// A checked record header.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub(super) kind: Kind,
    pub(super) flags: u8,
    pub(super) len: usize,
    pub(super) bulk_len: u32,
}

impl Record {
    #[inline(always)]
    fn check(header: &RecordHeader) -> Result<Self, Violation> {
        let record = Self {
            kind: match header.kind {
                1 => Kind::Message,
                2 => Kind::Request,
                3 => Kind::Reply,
                _ => return Err(Violation("unknown kind of record")),
            },
            flags: header.flags,
            len: header.len.get().into(),
            bulk_len: header.bulk_len.get(),
        };
        let fits = record.len <= INLINE_MAX && record.bulk_len <= BULK_MAX;
        require(fits, "oversized record")?;
        Ok(record)
    }

    /// Reads `bytes` as exactly one record, and returns it with its request ID and copied bytes.
    #[inline(always)]
    pub(super) fn parse(bytes: &[u8]) -> Option<(Self, u64, &[u8])> {
        let (header, rest) = RecordHeader::read_from_prefix(bytes).ok()?;
        let record = Self::check(&header).ok()?;
        let (request, data) = match record.kind {
            Kind::Message => (0, rest),
            _ => {
                let (request, data) = rest.split_first_chunk()?;
                (u64::from_le_bytes(*request), data)
            }
        };
        (record.size() == bytes.len() as u64).then_some((record, request, data.get(..record.len)?))
    }

    /// A message of `len` copied bytes, with no flag and no bulk data.
    #[inline(always)]
    pub(super) fn plain(len: usize) -> Self {
        Self {
            kind: Kind::Message,
            flags: 0,
            len,
            bulk_len: 0,
        }
    }

    /// The copied bytes of such a message, if `bytes` are exactly one.
    #[inline(always)]
    pub(crate) fn plain_len(bytes: &[u8]) -> Option<usize> {
        let header = u64::from_le_bytes(*bytes.first_chunk()?);
        let len = usize::from((header >> 16) as u16);
        let is_plain = header & !0xffff_0000 == Kind::Message as u64 && len <= INLINE_MAX;
        (is_plain && Self::plain(len).size() == bytes.len() as u64).then_some(len)
    }

    #[inline(always)]
    fn data_start(&self) -> u64 {
        match self.kind {
            Kind::Message => HEADER,
            Kind::Request | Kind::Reply => HEADER + REQUEST_ID,
        }
    }

    /// Bytes that it takes of the stream.
    #[inline(always)]
    pub(super) fn size(&self) -> u64 {
        self.data_start() + ((u64::from(self.len as u16) + ALIGN as u64 - 1) & !(ALIGN as u64 - 1))
    }
}

#[inline(always)]
fn header_at<H: Host>(ring: &Ring<H>, offset: u64) -> RecordHeader {
    zerocopy::transmute!(ring.word(offset))
}

#[inline(always)]
fn record_at<H: Host>(ring: &Ring<H>, offset: u64) -> Result<Record, Violation> {
    Record::check(&header_at(ring, offset))
}

fn make_void<H: Host>(ring: &mut Ring<H>, offset: u64) {
    let mut header = header_at(ring, offset);
    header.flags |= VOID;
    ring.set_word(offset, header.as_bytes());
}

/// The stream that this end sends.
///
/// # Invariants
///
/// `acked <= next <= high <= tail <= acked + window`, and `acked` and `tail` lie between records.
pub(super) struct Outbound<H: Host> {
    ring: Ring<H>,
    acked: u64,
    /// Where the stream's queue goes on.
    next: u64,
    /// Everything before this has left on some queue.
    high: u64,
    tail: u64,
}

impl<H: Host> Outbound<H> {
    /// Makes it with no ring.
    pub(super) fn new() -> Self {
        Self {
            ring: Ring::default(),
            acked: 0,
            next: 0,
            high: 0,
            tail: 0,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.ring.len()
    }

    pub(super) fn resize(&mut self, ring: &mut Ring<H>) {
        self.ring.exchange(ring, self.acked..self.tail);
    }

    /// The offset of the next byte to leave.
    pub(super) fn next(&self) -> u64 {
        self.next
    }

    /// The offset of the next record to be added.
    pub(super) fn tail(&self) -> u64 {
        self.tail
    }

    pub(super) fn acked(&self) -> u64 {
        self.acked
    }

    /// Bytes of the window in use.
    pub(super) fn used(&self) -> u64 {
        self.tail - self.acked
    }

    /// Adds a record for which there is room, and returns its offset.
    #[inline(always)]
    pub(super) fn push(&mut self, record: &Record, request: u64, data: &[u8]) -> u64 {
        let start = self.tail;
        let header = RecordHeader {
            kind: record.kind as u8,
            flags: record.flags,
            len: (record.len as u16).into(),
            bulk_len: record.bulk_len.into(),
        };
        self.tail += record.size();
        // The padding, before anything else that may share its word.
        self.ring.set_word(self.tail - ALIGN as u64, &[0; ALIGN]);
        self.ring.set_word(start, header.as_bytes());
        if record.kind != Kind::Message {
            self.ring.set_word(start + HEADER, &request.to_le_bytes());
        }
        self.ring.write(start + record.data_start(), data);
        start
    }

    /// Makes the peer skip the record at `start`, unless some of it has left.
    pub(super) fn void(&mut self, start: u64) -> bool {
        if start < self.high {
            return false;
        }
        make_void(&mut self.ring, start);
        true
    }

    /// Sends the bytes before `limit`. `None` means that the frame has no room for all of them.
    #[inline(always)]
    pub(super) fn transmit(&mut self, to: u32, limit: u64, frame: &mut Writer<'_>) -> Option<()> {
        if self.next < limit {
            let bytes = frame.data(to, self.next, (limit - self.next) as usize)?;
            self.ring.read(self.next, bytes);
            self.next += bytes.len() as u64;
            self.high = self.high.max(self.next);
        }
        (self.next >= limit).then_some(())
    }

    /// Goes back to `offset`, as far as that is not acknowledged. Returns the bytes to be repeated.
    pub(super) fn rewind(&mut self, offset: u64) -> u64 {
        let offset = (offset - offset % ALIGN as u64).max(self.acked);
        self.next = self.next.min(offset);
        self.high - self.next
    }

    /// Finds the last record boundary up to `limit`, and counts the plain messages before it.
    #[inline(always)]
    fn walk(&self, limit: u64) -> (u64, u64) {
        let (mut offset, mut plain) = (self.acked, 0);
        while offset < limit {
            match record_at(&self.ring, offset) {
                Ok(record) if offset + record.size() <= limit => {
                    offset += record.size();
                    plain += u64::from(record.flags & TRACKED == 0);
                }
                _ => break,
            }
        }
        (offset, plain)
    }

    /// Drops the records before `taken`, and returns how many were plain messages.
    pub(super) fn acknowledge(&mut self, taken: u64) -> Result<u64, Violation> {
        require(taken <= self.high, "acknowledgement of what was not sent")?;
        let (boundary, plain) = self.walk(taken);
        require(boundary >= taken, "acknowledgement of part of a record")?;
        self.acked = boundary;
        self.next = self.next.max(boundary);
        Ok(plain)
    }

    /// The same without the count, which spares the walk when all is taken.
    #[inline(always)]
    pub(super) fn acknowledge_plain(&mut self, taken: u64) -> Result<(), Violation> {
        if taken == self.tail && taken == self.next {
            self.acked = taken;
            return Ok(());
        }
        self.acknowledge(taken).map(drop)
    }

    /// The end of the last record that has left whole.
    pub(super) fn departed(&self) -> u64 {
        self.walk(self.high).0
    }

    /// Counts the plain messages that are not acknowledged and end by `offset`.
    pub(super) fn plain_before(&self, offset: u64) -> u64 {
        self.walk(offset.min(self.tail)).1
    }
}

/// The stream that this end receives.
///
/// # Invariants
///
/// `taken <= checked <= received <= taken + window`, and the records between `taken` and `checked`
/// are whole and valid.
pub(super) struct Inbound<H: Host> {
    ring: Ring<H>,
    taken: u64,
    checked: u64,
    received: u64,
    /// The end of the furthest bytes that found no room in an elastic channel's ring.
    missed: u64,
}

impl<H: Host> Inbound<H> {
    /// Makes it with no ring.
    pub(super) fn new() -> Self {
        Self {
            ring: Ring::default(),
            taken: 0,
            checked: 0,
            received: 0,
            missed: 0,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.ring.len()
    }

    pub(super) fn resize(&mut self, ring: &mut Ring<H>) {
        self.ring.exchange(ring, self.taken..self.received);
    }

    /// The offset of the first record that the client has not taken.
    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    /// The offset of the first byte that has not arrived.
    pub(super) fn received(&self) -> u64 {
        self.received
    }

    /// Bytes that wait for the client.
    pub(super) fn waiting(&self) -> u64 {
        self.received - self.taken
    }

    /// If the peer has to send bytes again, the size of a ring that would have held them.
    pub(super) fn lacking(&self) -> Option<u64> {
        (self.missed > self.received).then(|| self.missed - self.taken)
    }

    /// Keeps what is new of a piece of the stream. Returns false if the ring is too small for that.
    #[inline(always)]
    pub(super) fn store(&mut self, at: u64, bytes: &[u8], window: u32) -> Result<bool, Violation> {
        // What followed a dropped piece is still on its way.
        let in_order = at <= self.received;
        require(in_order || self.missed != 0, "gap in a stream")?;
        require(at % ALIGN as u64 == 0, "misaligned data")?;
        let end = at.saturating_add(bytes.len() as u64);
        let needed = end.saturating_sub(self.taken);
        require(needed <= window.into(), "data beyond the window")?;
        if !in_order || needed > self.ring.len() as u64 {
            self.missed = self.missed.max(end);
            return Ok(false);
        }
        let repeated = usize::try_from(self.received - at).unwrap_or(usize::MAX);
        let fresh = bytes.get(repeated..).unwrap_or(&[]);
        self.ring.write(self.received, fresh);
        self.received += fresh.len() as u64;
        while self.checked < self.received {
            let end = self.checked + record_at(&self.ring, self.checked)?.size();
            if end > self.received {
                break;
            }
            self.checked = end;
        }
        Ok(true)
    }

    /// Keeps one whole record that has been checked, if the ring is empty and large enough.
    #[inline(always)]
    pub(super) fn store_record(&mut self, bytes: &[u8]) -> Option<()> {
        (self.taken == self.received && bytes.len() <= self.ring.len()).then(|| {
            self.ring.write(self.received, bytes);
            self.received += bytes.len() as u64;
            self.checked = self.received;
        })
    }

    /// The record that starts at an offset from [`Self::taken`] on, once all of it is here.
    #[inline(always)]
    pub(super) fn record(&self, offset: u64) -> Option<Record> {
        (offset < self.checked).then(|| record_at(&self.ring, offset).ok())?
    }

    /// Whether the next record is here.
    pub(super) fn has_record(&self) -> bool {
        self.taken < self.checked
    }

    /// The offset and the bulk bytes of the first record that has some, shortly after the next.
    pub(super) fn next_bulk(&self) -> Option<(u64, u32)> {
        let mut offset = self.taken + self.record(self.taken)?.size();
        for _ in 0..LOOKAHEAD {
            let record = self.record(offset)?;
            if record.bulk_len > 0 && record.flags & VOID == 0 {
                return Some((offset, record.bulk_len));
            }
            offset += record.size();
        }
        None
    }

    /// The request ID of the record at `offset`; 0 for a plain message.
    pub(super) fn request(&self, offset: u64, record: &Record) -> u64 {
        match record.kind {
            Kind::Message => 0,
            Kind::Request | Kind::Reply => u64::from_le_bytes(self.ring.word(offset + HEADER)),
        }
    }

    /// Copies as much of a record's data as fits, and returns how much that is.
    #[inline(always)]
    pub(super) fn copy(&self, offset: u64, record: &Record, to: &mut [u8]) -> usize {
        let len = record.len.min(to.len());
        self.ring.read(offset + record.data_start(), &mut to[..len]);
        len
    }

    /// Has a record skipped when its turn comes.
    pub(super) fn void(&mut self, offset: u64) {
        make_void(&mut self.ring, offset);
    }

    /// Moves past the next record, which may have been delivered without passing through the ring.
    pub(super) fn pop(&mut self, head: &Record) {
        self.taken += head.size();
        if self.checked < self.taken {
            (self.checked, self.received) = (self.taken, self.taken);
        }
    }
}
