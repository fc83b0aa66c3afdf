// SPDX-License-Identifier: GPL-2.0

//! A channel's two streams of records, each in a ring.
//!
//! A record is a header, a request ID unless it is a plain message, and its copied bytes, padded
//! to 8. Offsets count a stream's bytes from the start of the channel, and are its sequence
//! numbers.

use super::frame::{RecordHeader, Writer, ALIGN};
use super::{require, Error, Host, Violation, BULK_MAX, INLINE_MAX};
use zerocopy::IntoBytes as _;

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
pub(super) struct Record {
    pub(super) kind: Kind,
    pub(super) flags: u8,
    pub(super) len: usize,
    pub(super) bulk_len: u32,
}

impl Record {
    fn data_start(&self) -> u64 {
        match self.kind {
            Kind::Message => HEADER,
            Kind::Request | Kind::Reply => HEADER + REQUEST_ID,
        }
    }

    /// Bytes that it takes of the stream.
    pub(super) fn size(&self) -> u64 {
        self.data_start() + self.len.next_multiple_of(ALIGN) as u64
    }
}

/// The latest bytes of a stream. The length is a power of two.
struct Ring<H: Host>(H::Array<u8>);

impl<H: Host> Ring<H> {
    fn new(window: u32) -> Result<Self, Error> {
        H::bytes((window as usize).next_power_of_two()).map(Self)
    }

    fn index(&self, offset: u64) -> usize {
        offset as usize & (self.0.len() - 1)
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) {
        let index = self.index(offset);
        let (first, wrapped) = bytes.split_at(bytes.len().min(self.0.len() - index));
        self.0[index..][..first.len()].copy_from_slice(first);
        if !wrapped.is_empty() {
            self.0[..wrapped.len()].copy_from_slice(wrapped);
        }
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) {
        let index = self.index(offset);
        let (first, wrapped) = bytes.split_at_mut(bytes.len().min(self.0.len() - index));
        first.copy_from_slice(&self.0[index..][..first.len()]);
        if !wrapped.is_empty() {
            wrapped.copy_from_slice(&self.0[..wrapped.len()]);
        }
    }

    /// The 8 bytes at an aligned offset, which never wrap.
    fn word(&self, offset: u64) -> [u8; ALIGN] {
        let word = self.0[self.index(offset)..].first_chunk();
        word.copied().unwrap_or_default()
    }

    fn set_word(&mut self, offset: u64, value: &[u8]) {
        let index = self.index(offset);
        self.0[index..][..ALIGN].copy_from_slice(value);
    }

    fn header(&self, offset: u64) -> RecordHeader {
        zerocopy::transmute!(self.word(offset))
    }

    fn record(&self, offset: u64) -> Result<Record, Violation> {
        let header = self.header(offset);
        let record = Record {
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
}

/// The stream that this end sends.
///
/// # Invariants
///
/// `acked <= next <= high <= tail <= acked + window`, and `acked` and `tail` lie between records.
pub(super) struct Outbound<H: Host> {
    ring: Ring<H>,
    acked: u64,
    /// Where the stream's lane goes on.
    next: u64,
    /// Everything before this has left on some lane.
    high: u64,
    tail: u64,
}

impl<H: Host> Outbound<H> {
    pub(super) fn new(window: u32) -> Result<Self, Error> {
        Ok(Self {
            ring: Ring::new(window)?,
            acked: 0,
            next: 0,
            high: 0,
            tail: 0,
        })
    }

    pub(super) fn acked(&self) -> u64 {
        self.acked
    }

    /// Bytes of the window in use.
    pub(super) fn used(&self) -> u64 {
        self.tail - self.acked
    }

    /// Bytes that wait for the lane.
    pub(super) fn backlog(&self) -> usize {
        (self.tail - self.next) as usize
    }

    /// Adds a record for which there is room, and returns its offset.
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
        let mut header = self.ring.header(start);
        header.flags |= VOID;
        self.ring.set_word(start, header.as_bytes());
        true
    }

    /// Sends as much as fits in the frame.
    pub(super) fn transmit(&mut self, channel: u32, frame: &mut Writer<'_>) -> Option<()> {
        if self.backlog() > 0 {
            let bytes = frame.data(channel, self.next, self.backlog())?;
            self.ring.read(self.next, bytes);
            self.next += bytes.len() as u64;
            self.high = self.high.max(self.next);
        }
        Some(())
    }

    /// Goes back to the first record that is not acknowledged. Returns the bytes to be repeated.
    pub(super) fn rewind(&mut self) -> u64 {
        self.next = self.acked;
        self.high - self.acked
    }

    /// Finds the last record boundary up to `limit`, and counts the plain messages before it.
    fn walk(&self, limit: u64) -> (u64, u64) {
        let (mut offset, mut plain) = (self.acked, 0);
        while offset < limit {
            match self.ring.record(offset) {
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
}

impl<H: Host> Inbound<H> {
    pub(super) fn new(window: u32) -> Result<Self, Error> {
        Ok(Self {
            ring: Ring::new(window)?,
            taken: 0,
            checked: 0,
            received: 0,
        })
    }

    /// The offset of the first record that the client has not taken.
    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    /// Bytes that wait for the client.
    pub(super) fn waiting(&self) -> u64 {
        self.received - self.taken
    }

    /// Keeps what is new of a piece of the stream.
    pub(super) fn store(&mut self, at: u64, bytes: &[u8], window: u32) -> Result<(), Violation> {
        require(at <= self.received, "gap in a stream")?;
        require(at % ALIGN as u64 == 0, "misaligned data")?;
        let repeated = usize::try_from(self.received - at).unwrap_or(usize::MAX);
        let fresh = bytes.get(repeated..).unwrap_or(&[]);
        let fits = self.waiting() + fresh.len() as u64 <= window.into();
        require(fits, "data beyond the window")?;
        self.ring.write(self.received, fresh);
        self.received += fresh.len() as u64;
        while self.checked < self.received {
            let end = self.checked + self.ring.record(self.checked)?.size();
            if end > self.received {
                break;
            }
            self.checked = end;
        }
        Ok(())
    }

    /// The next record, once all of it is here.
    pub(super) fn head(&self) -> Option<Record> {
        if self.taken == self.checked {
            return None;
        }
        self.ring.record(self.taken).ok()
    }

    /// The offset and the bulk bytes of the first record that has some, shortly after the next.
    pub(super) fn next_bulk(&self) -> Option<(u64, u32)> {
        let mut offset = self.taken + self.head()?.size();
        for _ in 0..LOOKAHEAD {
            let record = (offset < self.checked)
                .then(|| self.ring.record(offset))?
                .ok()?;
            if record.bulk_len > 0 && record.flags & VOID == 0 {
                return Some((offset, record.bulk_len));
            }
            offset += record.size();
        }
        None
    }

    /// The request ID of the next record; 0 for a plain message.
    pub(super) fn request(&self, head: &Record) -> u64 {
        match head.kind {
            Kind::Message => 0,
            Kind::Request | Kind::Reply => u64::from_le_bytes(self.ring.word(self.taken + HEADER)),
        }
    }

    /// Copies as much of the next record's data as fits, and returns how much that is.
    pub(super) fn copy(&self, head: &Record, to: &mut [u8]) -> usize {
        let len = head.len.min(to.len());
        let start = self.taken + head.data_start();
        self.ring.read(start, &mut to[..len]);
        len
    }

    pub(super) fn pop(&mut self, head: &Record) {
        self.taken += head.size();
    }
}
