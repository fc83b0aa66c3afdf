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
        /// The version that the two ends settled on.
        version: u8,
        /// [`PROBE`] or 0.
        flags: u8,
        /// Receive buffers posted since the last frame.
        credits: U16,
        /// Bytes in the frame, with this header.
        len: U16,
        /// Counts the queue's frames in this direction from 0, and wraps.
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
        /// See [`super::device::Access`].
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
        /// See [`super::ports::TransportCode`].
        transport: u8,
        /// [`ACTIVE`] and [`STANDBY`].
        flags: u8,
        /// The same for all addresses of one physical port, or 0.
        physical: u8,
        reserved: [u8; 5],
    }

    /// Says that the sender has destroyed its end of a queue.
    Down {
        /// The queue's name.
        name: U64,
        /// [`ASK`] or 0.
        flags: U32,
        /// The queue's number in its lane.
        number: U32,
    }

    /// Ends the session, or one lane or queue of it.
    Goodbye {
        /// [`IDLE`], [`LANE`], [`QUEUE`] or 0.
        flags: U32,
        reserved: U32,
    }

    /// Tells how fast the sender has found the lane that brings it.
    Speed {
        /// 0 if the sender no longer knows.
        bytes_per_ms: U32,
        reserved: U32,
    }

    /// Precedes a record, and lends its bulk data or the room for its reply.
    Key {
        /// The record's offset.
        record: U64,
        /// The record's request ID if this is room for the reply, and else 0.
        request: U64,
        addr: U64,
        rkey: U32,
        len: U32,
        /// The sender's choice, which `Release` repeats.
        handle: U32,
        reserved: U32,
    }

    /// Gives a `Key` back.
    Release {
        /// The offset of the reply whose bulk data has been written, or 0.
        record: U64,
        /// Bytes that have been written.
        written: U32,
        rkey: U32,
        handle: U32,
        reserved: U32,
    }

    /// Asks for all the keys that this queue has brought.
    RecallKeys {
        reserved: U64,
    }

    /// Answers `RecallKeys`.
    ReturnKeys {
        reserved: U64,
    }

    /// Precedes a record, and is followed by a copy of some of that record's bulk data.
    Bulk {
        /// The record's offset.
        record: U64,
        /// The record's request ID if it is a reply, and else 0.
        request: U64,
        /// Where in the bulk data the bytes belong.
        offset: U32,
        /// Their number, without padding.
        len: U32,
    }

    /// Asks for the stream again, since the sender had no room for it.
    Rewind {
        offset: U64,
    }

    /// An end's first message on a queue.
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
/// The port's lanes are to carry traffic only while no other works.
pub const STANDBY: u8 = 2;
/// The sender waits for the receiver to say the same of the lane.
pub const ASK: u32 = 1;
/// The sender's node goes on, and only has no more use for the session.
pub const IDLE: u32 = 1;
/// Only the lane that brings it is to end, and not because it has failed.
pub const LANE: u32 = 2;
/// Only the queue that brings it is to end, since it is idle.
pub const QUEUE: u32 = 4;

/// The fixed part of a chunk.
pub trait ChunkBody: zerocopy::IntoBytes + zerocopy::Immutable {
    /// Its [`ChunkHeader::kind`].
    const KIND: u8;
}

macro_rules! chunks {
    ($($kind:literal => $name:ident,)*) => {
        /// The fixed part of any chunk.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Chunk { $($name($name),)* }

        $(impl ChunkBody for $name { const KIND: u8 = $kind; })*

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
    16 => Speed,
    17 => Key,
    18 => Release,
    19 => RecallKeys,
    20 => ReturnKeys,
    21 => Bulk,
    22 => Rewind,
}

/// Whether a chunk of this kind changes the session, and not only one of its open channels.
pub(super) fn is_for_session(kind: u8) -> bool {
    matches!(kind, Open::KIND..=Reset::KIND | Ports::KIND..=Speed::KIND)
}

fn take<T: zerocopy::FromBytes>(bytes: &[u8]) -> Result<(T, &[u8]), Violation> {
    T::read_from_prefix(bytes).map_err(|_| Violation("truncated frame or chunk"))
}

/// A chunk as it arrived.
pub struct ParsedChunk<'a> {
    /// See [`ChunkHeader::channel`].
    pub channel: u32,
    /// Its fixed part.
    pub chunk: Chunk,
    /// What follows: bytes after `Data` and `Bulk`, ports after `Ports`, or room for later versions.
    pub rest: &'a [u8],
}

/// See [`FrameReader::lone_data`].
pub(crate) struct LoneData<'a> {
    pub(super) channel: u32,
    pub(super) taken: Option<u64>,
    pub(super) offset: u64,
    pub(super) bytes: &'a [u8],
}

/// Takes a frame apart.
#[derive(Clone, Copy)]
pub struct FrameReader<'a>(&'a [u8]);

impl<'a> FrameReader<'a> {
    /// Reads the header.
    pub fn new(frame: &'a [u8]) -> Result<(Header, Self), Violation> {
        let (header, chunks) = take::<Header>(frame)?;
        let whole = usize::from(header.len.get()) == frame.len();
        require(whole, "frame of the wrong length")?;
        Ok((header, Self(chunks)))
    }

    /// Goes on with a frame whose header has been read, where so many bytes were left.
    pub fn resume(frame: &'a [u8], left: usize) -> Self {
        Self(&frame[frame.len().saturating_sub(left)..])
    }

    /// Bytes that have not been read.
    pub fn remaining(&self) -> usize {
        self.0.len()
    }

    /// The kind and channel of the next chunk, if there is one.
    pub fn peek(&self) -> Option<(u8, u32)> {
        let (header, _) = take::<ChunkHeader>(self.0).ok()?;
        Some((header.kind, header.channel.get()))
    }

    /// The next chunk, if it is a `B`: its channel, its fixed part, the rest of it, and what follows.
    pub(super) fn next_if<B: ChunkBody + zerocopy::FromBytes>(
        &self,
    ) -> Option<(u32, B, &'a [u8], Self)> {
        let (header, tail) = take::<ChunkHeader>(self.0).ok()?;
        let len = usize::from(header.len.get());
        let (body, tail) = tail
            .split_at_checked(len)
            .filter(|_| header.kind == B::KIND && len % ALIGN == 0)?;
        let (fixed, rest) = take(body).ok()?;
        Some((header.channel.get(), fixed, rest, Self(tail)))
    }

    /// All that is left, if that is one channel's `Data` and perhaps an `Ack` before it.
    pub(super) fn lone_data(&self) -> Option<LoneData<'a>> {
        let ack = self.next_if::<Ack>();
        let (channel, data, bytes, rest) = ack.map_or(*self, |it| it.3).next_if::<Data>()?;
        (rest.0.is_empty() && ack.is_none_or(|it| it.0 == channel)).then_some(LoneData {
            channel,
            taken: ack.map(|it| it.1.taken.get()),
            offset: data.offset.get(),
            bytes,
        })
    }

    /// Reads the next chunk, if there is one.
    pub fn next_chunk(&mut self) -> Result<Option<ParsedChunk<'a>>, Violation> {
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
        Ok(Some(ParsedChunk {
            channel: header.channel.get(),
            chunk,
            rest,
        }))
    }
}

/// Puts a frame together.
pub struct FrameWriter<'a> {
    header: Option<&'a mut [u8; size_of::<Header>()]>,
    /// What is left of the frame's `size` bytes.
    room: &'a mut [u8],
    size: usize,
    /// The peer's device can invalidate a key as the frame arrives.
    pub(super) may_invalidate: bool,
    /// That key.
    pub(super) invalidate: Option<u32>,
}

impl<'a> FrameWriter<'a> {
    /// Starts a frame in a buffer that has room for a header.
    pub fn new(buffer: &'a mut [u8]) -> Self {
        let size = buffer.len().min(u16::MAX.into()) / ALIGN * ALIGN;
        let (header, room) = buffer[..size].split_first_chunk_mut().unzip();
        Self {
            header,
            room: room.unwrap_or_default(),
            size,
            may_invalidate: false,
            invalidate: None,
        }
    }

    /// Bytes so far, with the header.
    pub fn len(&self) -> usize {
        self.size.wrapping_sub(self.room.len())
    }

    /// Whether there is no chunk yet.
    pub fn is_empty(&self) -> bool {
        self.len() <= size_of::<Header>()
    }

    /// Bytes that could follow the fixed part of a `B`, if that fits.
    pub(super) fn room<B: ChunkBody>(&self) -> Option<usize> {
        self.room
            .len()
            .checked_sub(size_of::<ChunkHeader>() + size_of::<B>())
    }

    /// Adds a chunk, unless the frame is full.
    pub fn put<B: ChunkBody>(&mut self, channel: u32, body: &B) -> Option<()> {
        self.put_with(channel, body, 0).map(drop)
    }

    /// Adds a chunk, and returns the `len` bytes after its fixed part to be filled in.
    pub fn put_with<B: ChunkBody>(
        &mut self,
        channel: u32,
        body: &B,
        len: usize,
    ) -> Option<&mut [u8]> {
        self.room::<B>().filter(|&room| room >= len)?;
        let header = ChunkHeader {
            kind: B::KIND,
            reserved: 0,
            len: U16::new(size_of::<B>().wrapping_add(len) as u16),
            channel: channel.into(),
        };
        let (first, rest) = core::mem::take(&mut self.room).split_first_chunk_mut::<ALIGN>()?;
        let (fixed, rest) = rest.split_at_mut_checked(size_of::<B>())?;
        let (bytes, rest) = rest.split_at_mut_checked(len)?;
        *first = zerocopy::transmute!(header);
        fixed.copy_from_slice(body.as_bytes());
        self.room = rest;
        Some(bytes)
    }

    /// Adds a `Data` chunk of up to `most` bytes, and returns them to be filled in.
    pub fn put_data(&mut self, channel: u32, offset: u64, most: usize) -> Option<&mut [u8]> {
        let len = self.room::<Data>().filter(|&room| room > 0)?.min(most);
        let offset = offset.into();
        self.put_with(channel, &Data { offset }, len)
    }

    /// Writes the header, with the frame's length, and returns that.
    pub fn finish(self, mut header: Header) -> usize {
        let len = self.len();
        header.len = U16::new(len as u16);
        if let Some(room) = self.header {
            *room = zerocopy::transmute!(header);
        }
        len
    }
}
