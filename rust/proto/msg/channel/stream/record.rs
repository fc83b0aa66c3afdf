// SPDX-License-Identifier: GPL-2.0

//! The layout of a record in a stream.
//!
//! A record is a header, a request ID if it is a request or a reply, and its inline part, padded
//! to a multiple of 8. Its bulk data travels outside the stream.

use super::ring::ByteRing;
use crate::proto::msg::frame::{RecordHeader, ALIGN};
use crate::proto::msg::{require, Host, Violation, BULK_MAX, INLINE_MAX};
use zerocopy::{FromBytes as _, IntoBytes as _};

pub(super) const HEADER_SIZE: u64 = size_of::<RecordHeader>() as u64;
const REQUEST_ID_SIZE: u64 = size_of::<u64>() as u64;

/// Flag: the receiver is to acknowledge the record as soon as its client has taken it.
pub(crate) const PROMPT: u8 = 0x01;
/// Flag: the receiver is to skip the record.
const VOID: u8 = 0x02;
/// Flag: the record is not a plain message, whose outcome would be counted. Most such records
/// belong to operations. Only the sender reads this flag.
pub(crate) const OPERATION: u8 = 0x80;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RecordKind {
    Message = 1,
    Request = 2,
    Reply = 3,
}

/// A record's header, with its kind and lengths known to be valid.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub(crate) kind: RecordKind,
    pub(crate) flags: u8,
    /// The length of the inline part.
    pub(crate) len: usize,
    pub(crate) bulk_len: u32,
}

impl Record {
    /// A record that the peer skips, and then acknowledges with all earlier records.
    pub(crate) const ACK_REQUEST: Self = Self {
        kind: RecordKind::Message,
        flags: VOID | PROMPT | OPERATION,
        len: 0,
        bulk_len: 0,
    };

    /// The header of a message that has an inline part of `len` bytes, no flags and no bulk data.
    pub(crate) fn plain(len: usize) -> Self {
        Self {
            kind: RecordKind::Message,
            flags: 0,
            len,
            bulk_len: 0,
        }
    }

    /// If `bytes` are exactly one record with a [`Self::plain`] header, returns its `len`.
    pub(crate) fn plain_len(bytes: &[u8]) -> Option<usize> {
        // Bits 16 to 31 are `len`. One comparison of the other bits checks the rest of the header.
        let header = u64::from_le_bytes(*bytes.first_chunk()?);
        let len = usize::from((header >> 16) as u16);
        let is_plain = header & !0xffff_0000 == RecordKind::Message as u64 && len <= INLINE_MAX;
        (is_plain && Self::plain(len).size() == bytes.len() as u64).then_some(len)
    }

    fn from_header(header: &RecordHeader) -> Result<Self, Violation> {
        let record = Self {
            kind: match header.kind {
                1 => RecordKind::Message,
                2 => RecordKind::Request,
                3 => RecordKind::Reply,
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

    /// If `bytes` are exactly one record, returns its header and its request ID, which is 0 for a
    /// message.
    pub(crate) fn parse(bytes: &[u8]) -> Option<(Self, u64)> {
        let (header, rest) = RecordHeader::read_from_prefix(bytes).ok()?;
        let record = Self::from_header(&header).ok()?;
        let request = match record.kind {
            RecordKind::Message => 0,
            RecordKind::Request | RecordKind::Reply => u64::from_le_bytes(*rest.first_chunk()?),
        };
        (record.size() == bytes.len() as u64).then_some((record, request))
    }

    pub(crate) fn is_void(&self) -> bool {
        self.flags & VOID != 0
    }

    /// Whether the record is for the receiver's client: a message or request that is not void.
    pub(crate) fn is_message(&self) -> bool {
        self.kind != RecordKind::Reply && !self.is_void()
    }

    /// Where the inline part starts, counted from the start of the record.
    pub(super) fn data_start(&self) -> u64 {
        match self.kind {
            RecordKind::Message => HEADER_SIZE,
            RecordKind::Request | RecordKind::Reply => HEADER_SIZE + REQUEST_ID_SIZE,
        }
    }

    /// The bytes that the record takes in the stream.
    pub(crate) fn size(&self) -> u64 {
        self.data_start() + ((u64::from(self.len as u16) + ALIGN as u64 - 1) & !(ALIGN as u64 - 1))
    }
}

/// Access to the records in a ring. `offset` is always the start of a record.
impl<H: Host> ByteRing<H> {
    /// Reads and checks a record's header.
    pub(super) fn read_record(&self, offset: u64) -> Result<Record, Violation> {
        Record::from_header(&zerocopy::transmute!(self.word(offset)))
    }

    /// Writes a whole record. `id` is its request ID, and `data` is its inline part.
    pub(super) fn write_record(&mut self, offset: u64, record: &Record, id: u64, data: &[u8]) {
        let header = RecordHeader {
            kind: record.kind as u8,
            flags: record.flags,
            len: (record.len as u16).into(),
            bulk_len: record.bulk_len.into(),
        };
        // Zero the last word first. What the writes below leave of it is the padding.
        self.set_word(offset + record.size() - ALIGN as u64, &[0; ALIGN]);
        self.set_word(offset, header.as_bytes());
        if record.kind != RecordKind::Message {
            self.set_word(offset + HEADER_SIZE, &id.to_le_bytes());
        }
        self.write(offset + record.data_start(), data);
    }

    /// Sets a record's `VOID` flag.
    pub(super) fn make_void(&mut self, offset: u64) {
        let mut header: RecordHeader = zerocopy::transmute!(self.word(offset));
        header.flags |= VOID;
        self.set_word(offset, header.as_bytes());
    }
}
