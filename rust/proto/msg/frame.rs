// SPDX-License-Identifier: GPL-2.0

//! Frames: a header, then chunks, each for one channel or for the session.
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
        /// [`PROBE`] or 0.
        flags: u8,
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
        /// The receiver's ID for the channel. In `Open` and `Reset`, the sender's. 0 for none.
        channel: U32,
    }

    /// Asks for a channel. The IP address whose owner it is meant for may follow.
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

    /// Announces the sender's ports, which follow.
    Ports {
        /// The port number on which it listens, or 0.
        listens_on: U16,
        count: u8,
        /// [`WATCHING`] or 0.
        flags: u8,
        reserved: U32,
    }

    /// One of a node's ports.
    Port {
        address: [u8; 16],
        /// See [`super::ports::Medium`].
        medium: u8,
        /// [`ACTIVE`] or 0.
        flags: u8,
        /// The same for all addresses of one physical port, or 0.
        physical: u8,
        reserved: [u8; 5],
    }

    /// Says that the sender has no queue pair for a lane.
    Down {
        /// The lane's name.
        lane: U64,
        /// [`ASK`] or 0.
        flags: U32,
        reserved: U32,
    }

    /// Ends the session, or one lane of it.
    Goodbye {
        /// [`IDLE`], [`LANE`] or 0.
        flags: U32,
        reserved: U32,
    }

    /// An end's first message on a lane.
    Challenge {
        /// Its node's X25519 key.
        public: [u8; 32],
        nonce: [u8; 16],
        /// The port by which it knows its end.
        port: Port,
    }

    /// Its second.
    Proof {
        /// 0, or why the acceptor refuses.
        status: U16,
        reserved: [u8; 6],
        /// By what the two nodes' keys agree on.
        identity: [u8; 32],
        /// By each cluster key.
        keys: [[u8; 32]; 2],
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
/// The receiver is to send a frame at once.
pub const PROBE: u8 = 1;
/// The sender wants the session kept, even with no channel.
pub const WATCHING: u8 = 1;
/// The port's link is up.
pub const ACTIVE: u8 = 1;
/// The sender waits for the receiver to say the same of the lane.
pub const ASK: u32 = 1;
/// The sender's node goes on, and only has no more use for the session.
pub const IDLE: u32 = 1;
/// Only the lane that brings it is to end, and not because it has failed.
pub const LANE: u32 = 2;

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
    13 => Ports,
    14 => Down,
    15 => Goodbye,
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
    /// What follows: stream bytes after `Data`, ports after `Ports`, or room for later versions.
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

    /// Reads the next chunk if it is sound `Data` for this channel.
    #[inline(always)]
    pub fn data_for(&mut self, channel: u32) -> Option<Parsed<'a>> {
        let mut ahead = Self(self.0);
        let is_meant =
            |it: &Parsed<'_>| it.channel == channel && matches!(it.chunk, Chunk::Data(_));
        let parsed = ahead.chunk().ok()?.filter(is_meant)?;
        *self = ahead;
        Some(parsed)
    }

    /// Reads the next chunk, if there is one.
    #[inline(always)]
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

    /// Adds a chunk, and returns the `len` bytes after its fixed part to be filled in.
    pub fn put_with<B: Body>(&mut self, channel: u32, body: &B, len: usize) -> Option<&mut [u8]> {
        self.room::<B>().filter(|&room| room >= len)?;
        self.start(channel, body, len);
        self.len += len;
        Some(&mut self.buffer[self.len - len..self.len])
    }

    /// Adds a `Data` chunk of up to `most` bytes, and returns them to be filled in.
    pub fn data(&mut self, channel: u32, offset: u64, most: usize) -> Option<&mut [u8]> {
        let len = self.room::<Data>().filter(|&room| room > 0)?.min(most);
        let offset = offset.into();
        self.put_with(channel, &Data { offset }, len)
    }

    /// Writes the header, with the frame's length, and returns that.
    pub fn finish(mut self, mut header: Header) -> usize {
        let len = core::mem::take(&mut self.len);
        header.len = U16::new(len as u16);
        self.append(&header);
        len
    }
}
