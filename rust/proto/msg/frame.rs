// SPDX-License-Identifier: GPL-2.0

//! Frames: a header, then chunks, each for one channel.
//!
//! Everything is little-endian and a multiple of 8 bytes long. Reserved fields are sent as 0 and
//! ignored.

use super::{require, Violation, SERVICE_MAX};
use zerocopy::little_endian::{U16, U32, U64};

/// Every structure is a multiple of this.
pub(super) const ALIGN: usize = 8;

/// Declares wire structures.
macro_rules! wire {
    ($($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
        #[derive(zerocopy_derive::Immutable)]
        #[repr(C)]
        pub struct $name { $($(#[$about])* pub $field: $type,)* }
    )*};
}

wire! {
    /// The start of a frame.
    Header {
        /// The version that the lane settled on.
        version: u8,
        reserved: u8,
        /// Receive buffers posted since the last frame.
        credits: U16,
        /// Bytes in the frame, with this header.
        len: U16,
        /// Counts the lane's frames in this direction from 0, and wraps.
        sequence: U16,
    }

    /// The start of a chunk.
    ChunkHeader {
        kind: u8,
        reserved: u8,
        /// Bytes that follow.
        len: U16,
        /// The receiver's ID for the channel. In `Open` and `Reset`, the sender's.
        channel: U32,
    }

    /// Asks for a channel.
    Open {
        window: U32,
        /// [`RESERVE`] or 0.
        flags: U32,
        service: [u8; SERVICE_MAX],
    }

    /// Grants a channel.
    Accept {
        /// The sender's ID for it.
        from: U32,
        window: U32,
        /// [`RESERVE`] or 0.
        flags: U32,
        reserved: U32,
    }

    /// Refuses or ends a channel.
    Close {
        /// As in `Ack`, and final.
        taken: U64,
        /// The sender's ID for the channel, or 0 if it never had one.
        from: U32,
        status: U16,
        /// [`SEEN`] or 0.
        flags: U16,
    }

    /// Says that the sender has no channel of that ID, and touches none of its memory.
    Reset {
        reserved: U64,
    }

    /// Precedes a piece of the channel's stream.
    Data {
        offset: U64,
    }

    /// Acknowledges records, which also opens the window.
    Ack {
        /// The sender's client has taken all records before this offset.
        taken: U64,
    }

    /// Raises signal bits.
    Signal {
        /// Counts the channel's signals from 1.
        sequence: U64,
        bits: U64,
    }

    /// Acknowledges a `Signal`.
    SignalAck {
        sequence: U64,
    }

    /// Asks for access to memory, and gives back what the slot held.
    Borrow {
        /// In slot 0 the offset of a record with bulk data; in the others a region's key.
        key: U64,
        offset: U32,
        slot: U32,
    }

    /// Answers a `Borrow` with an extent that starts at its offset.
    Lend {
        addr: U64,
        rkey: U32,
        len: U32,
        /// Bytes in the whole region or bulk data.
        size: U32,
        slot: u8,
        /// See [`super::dma::Access`].
        access: u8,
        status: U16,
    }

    /// Asks for a loan back.
    Recall {
        slot: U32,
        reserved: U32,
    }

    /// Gives a loan back.
    Return {
        slot: U32,
        reserved: U32,
    }

    /// The start of a record in a channel's stream.
    RecordHeader {
        kind: u8,
        flags: u8,
        /// Copied bytes.
        len: U16,
        bulk_len: U32,
    }
}

/// Both ends set aside what bulk data needs.
pub const RESERVE: u32 = 1;
/// The sender has the receiver's `Close`, or needs none.
pub const SEEN: u16 = 1;

/// The fixed part of a chunk.
pub trait Body: zerocopy::IntoBytes + zerocopy::Immutable {
    /// Its [`ChunkHeader::kind`].
    const KIND: u8;
}

macro_rules! chunks {
    ($($kind:literal => $name:ident,)*) => {
        /// The fixed part of any chunk.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Chunk { $($name($name),)* }

        $(impl Body for $name { const KIND: u8 = $kind; })*

        impl Chunk {
            fn parse(kind: u8, body: &[u8]) -> Result<(Self, &[u8]), Violation> {
                match kind {
                    $($kind => take(body).map(|(fixed, rest)| (Self::$name(fixed), rest)),)*
                    _ => Err(Violation("unknown kind of chunk")),
                }
            }
        }
    };
}

chunks! {
    1 => Open,
    2 => Accept,
    3 => Close,
    4 => Reset,
    5 => Data,
    6 => Ack,
    7 => Signal,
    8 => SignalAck,
    9 => Borrow,
    10 => Lend,
    11 => Recall,
    12 => Return,
}

fn take<T: zerocopy::FromBytes>(bytes: &[u8]) -> Result<(T, &[u8]), Violation> {
    T::read_from_prefix(bytes).map_err(|_| Violation("truncated frame or chunk"))
}

/// A chunk as it arrived.
pub struct Parsed<'a> {
    /// See [`ChunkHeader::channel`].
    pub channel: u32,
    /// Its fixed part.
    pub chunk: Chunk,
    /// What follows: stream bytes after `Data`, and otherwise room for later versions.
    pub rest: &'a [u8],
}

/// Takes a frame apart.
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Reads the header.
    pub fn new(frame: &'a [u8]) -> Result<(Header, Self), Violation> {
        let (header, chunks) = take::<Header>(frame)?;
        let whole = usize::from(header.len.get()) == frame.len();
        require(whole, "frame of the wrong length")?;
        Ok((header, Self(chunks)))
    }

    /// Reads the next chunk, if there is one.
    pub fn chunk(&mut self) -> Result<Option<Parsed<'a>>, Violation> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let (header, tail) = take::<ChunkHeader>(self.0)?;
        let len = usize::from(header.len.get());
        require(len % ALIGN == 0, "misaligned chunk")?;
        let (body, tail) = tail
            .split_at_checked(len)
            .ok_or(Violation("chunk longer than its frame"))?;
        self.0 = tail;
        let (chunk, rest) = Chunk::parse(header.kind, body)?;
        Ok(Some(Parsed {
            channel: header.channel.get(),
            chunk,
            rest,
        }))
    }
}

/// Puts a frame together.
pub struct Writer<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl<'a> Writer<'a> {
    /// Starts a frame in a buffer that has room for a header.
    pub fn new(buffer: &'a mut [u8]) -> Self {
        let size = buffer.len().min(u16::MAX.into()) / ALIGN * ALIGN;
        Self {
            buffer: &mut buffer[..size],
            len: size_of::<Header>(),
        }
    }

    /// Whether there is no chunk yet.
    pub fn is_empty(&self) -> bool {
        self.len == size_of::<Header>()
    }

    /// Bytes that could follow the fixed part of a `B`, if that fits.
    fn room<B: Body>(&self) -> Option<usize> {
        let fixed = size_of::<ChunkHeader>() + size_of::<B>();
        self.buffer.len().checked_sub(self.len + fixed)
    }

    fn append(&mut self, value: &(impl zerocopy::IntoBytes + zerocopy::Immutable)) {
        let bytes = value.as_bytes();
        self.buffer[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    fn start<B: Body>(&mut self, channel: u32, body: &B, rest: usize) {
        self.append(&ChunkHeader {
            kind: B::KIND,
            reserved: 0,
            len: U16::new((size_of::<B>() + rest) as u16),
            channel: channel.into(),
        });
        self.append(body);
    }

    /// Adds a chunk, unless the frame is full.
    pub fn put<B: Body>(&mut self, channel: u32, body: &B) -> Option<()> {
        self.room::<B>()?;
        self.start(channel, body, 0);
        Some(())
    }

    /// Adds a `Data` chunk of up to `most` bytes, and returns them to be filled in.
    pub fn data(&mut self, channel: u32, offset: u64, most: usize) -> Option<&mut [u8]> {
        let len = self.room::<Data>().filter(|&room| room > 0)?.min(most);
        let offset = offset.into();
        self.start(channel, &Data { offset }, len);
        self.len += len;
        Some(&mut self.buffer[self.len - len..self.len])
    }

    /// Writes the header, and returns the frame's length.
    pub fn finish(mut self, version: u8, credits: u16, sequence: u16) -> usize {
        let len = core::mem::take(&mut self.len);
        self.append(&Header {
            version,
            reserved: 0,
            credits: credits.into(),
            len: U16::new(len as u16),
            sequence: sequence.into(),
        });
        len
    }
}
