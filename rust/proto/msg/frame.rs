// SPDX-License-Identifier: GPL-2.0

//! The wire format of frames: a header, then chunks, each for one channel or for the session.
//!
//! Everything is little-endian and a multiple of 8 bytes long. Reserved fields are sent as 0 and
//! ignored. Documentation/protocol.rst has the rules for each chunk. In this file, "the sender" is
//! the end that sends the structure.

use super::{require, Violation, SERVICE_MAX};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::FromBytes;

/// The length of every structure is a multiple of this.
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

    /// Asks for a channel. An address that the receiver must have may follow, or an `OpenData`.
    Open {
        window: U32,
        /// [`RESERVE`], [`HAS_DATA`] and [`WATCH`].
        flags: U32,
        service: [u8; SERVICE_MAX],
    }

    /// Follows an `Open` that has [`HAS_DATA`]. The data follows in turn.
    OpenData {
        /// An address that the receiver must have, or zeros.
        address: [u8; 16],
        /// The number of bytes, without padding.
        len: U32,
        reserved: U32,
    }

    /// Grants a channel.
    Accept {
        /// The sender's ID for the channel.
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

    /// May follow the `Close` with which a service refuses a channel.
    Refusal {
        /// The service's own code.
        reason: U32,
        reserved: U32,
    }

    /// Says that the sender has no channel with that ID, and no longer accesses the memory that was
    /// lent on the channel.
    Reset {
        reserved: U64,
    }

    /// Carries the bytes of the channel's stream from `offset` on. The bytes follow.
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

    /// Asks for a loan, and returns the slot's previous loan.
    Borrow {
        /// In slots 0 and 8, the offset of a record with bulk data. In the others, a region's key.
        key: U64,
        offset: U32,
        slot: U32,
    }

    /// Answers a `Borrow` with a range that starts at the `Borrow`'s offset, or refuses it.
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
        /// The port number on which the sender listens, or 0.
        listens_on: U16,
        count: u8,
        /// [`WATCHING`] or 0.
        flags: u8,
        reserved: U32,
    }

    /// One address of one of a node's ports.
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

    /// Gives the speed that the sender has measured on the lane that carries this chunk.
    Speed {
        /// 0 if the sender no longer knows.
        bytes_per_ms: U32,
        reserved: U32,
    }

    /// Lends a record's bulk data, or the buffer for its reply. It is sent ahead of the record.
    Key {
        /// The record's offset.
        record: U64,
        /// The record's request ID if this is the buffer for the reply, and else 0.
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

    /// Asks for the return of all the channel's eager keys on this queue.
    RecallKeys {
        reserved: U64,
    }

    /// Answers `RecallKeys`.
    ReturnKeys {
        reserved: U64,
    }

    /// Carries a copy of some of a record's bulk data, ahead of the record. The bytes follow.
    Bulk {
        /// The record's offset.
        record: U64,
        /// The record's request ID if it is a reply, and else 0.
        request: U64,
        /// Where in the bulk data the bytes belong.
        offset: U32,
        /// The number of bytes, without padding.
        len: U32,
    }

    /// Asks for the stream again from `offset`, since the sender had no room for it.
    Rewind {
        offset: U64,
    }

    /// Ends the sender's messages and requests.
    Shutdown {
        /// Only replies follow this offset of the sender's stream.
        end: U64,
    }

    /// Says that the sender is closing gracefully.
    Discard {
        /// As in `Ack`. The sender discards the messages and requests from this offset on.
        taken: U64,
        /// The sender's stream does not go beyond this offset.
        end: U64,
    }

    /// An end's first message in the proof exchange.
    Challenge {
        /// The X25519 public key of the sender's node.
        public: [u8; 32],
        nonce: [u8; 16],
        /// The port at the sender's end of the queue.
        port: Port,
    }

    /// An end's second message in the proof exchange.
    Proof {
        /// 0, or why the acceptor refuses.
        status: U16,
        reserved: [u8; 6],
        /// The MAC that is keyed with the two nodes' shared X25519 secret.
        identity: [u8; 32],
        /// The MACs that are keyed with the sender's cluster keys, or zeros.
        keys: [[u8; 32]; 2],
    }

    /// The start of a record in a channel's stream.
    RecordHeader {
        kind: u8,
        flags: u8,
        /// Bytes in the inline part.
        len: U16,
        bulk_len: U32,
    }
}

/// In `Open` and `Accept`: both ends set aside the memory and MRs that bulk data needs.
pub const RESERVE: u32 = 1;
/// In `Open`: an [`OpenData`] follows.
pub const HAS_DATA: u32 = 2;
/// In `Open`: the channel only watches its service, which is not told.
pub const WATCH: u32 = 4;
/// In `Close`: the sender has received the receiver's `Close`, or needs none.
pub const SEEN: u16 = 1;
/// In a frame's header: the receiver has to send a frame at once.
pub const PROBE: u8 = 1;
/// In `Ports`: the sender wants the session kept, even with no channel.
pub const WATCHING: u8 = 1;
/// In `Port`: the port's link is up.
pub const ACTIVE: u8 = 1;
/// In `Port`: the port's lanes carry traffic only while no other lane works.
pub const STANDBY: u8 = 2;
/// In `Down`: the receiver has to answer with a `Down` for the same queue.
pub const ASK: u32 = 1;
/// In `Goodbye`: the session is unused, and the sender's node keeps running.
pub const IDLE: u32 = 1;
/// In `Goodbye`: only the lane that carries the chunk ends, because it is being drained.
pub const LANE: u32 = 2;
/// In `Goodbye`: only the queue that carries the chunk ends, because it is idle.
pub const QUEUE: u32 = 4;

/// The fixed part of a chunk.
pub trait ChunkBody: zerocopy::IntoBytes + zerocopy::Immutable {
    /// The value of [`ChunkHeader::kind`].
    const KIND: u8;
}

/// Gives each chunk its kind, and declares [`Chunk`].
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
    23 => Shutdown,
    24 => Discard,
}

/// Splits a structure off the start of `bytes`.
fn take<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8]), Violation> {
    T::read_from_prefix(bytes).map_err(|_| Violation("truncated frame or chunk"))
}

/// A received chunk, of any kind or of the kind `B`.
pub struct ParsedChunk<'a, B = Chunk> {
    /// See [`ChunkHeader::channel`].
    pub channel: u32,
    /// The fixed part.
    pub chunk: B,
    /// The rest of the body: the payload of `Data` and `Bulk`, the ports of `Ports`, the address
    /// and data of `Open`, the `Refusal` of `Close`, or fields of a later version.
    pub rest: &'a [u8],
}

/// A `Data` chunk that ends its frame; see [`FrameReader::lone_data`].
pub(crate) struct LoneData<'a> {
    pub(super) channel: u32,
    /// The value of the `Ack` before the `Data`, if there is one.
    pub(super) taken: Option<u64>,
    pub(super) offset: u64,
    pub(super) bytes: &'a [u8],
}

/// Reads the chunks of a frame. It holds the bytes that have not been read.
#[derive(Clone, Copy)]
pub struct FrameReader<'a>(&'a [u8]);

impl<'a> FrameReader<'a> {
    /// Reads a frame's header, and returns it with a reader for the chunks.
    pub fn new(frame: &'a [u8]) -> Result<(Header, Self), Violation> {
        let (header, chunks) = take::<Header>(frame)?;
        let whole = usize::from(header.len.get()) == frame.len();
        require(whole, "frame of the wrong length")?;
        Ok((header, Self(chunks)))
    }

    /// Continues with the last `remaining` bytes of a frame.
    pub fn resume(frame: &'a [u8], remaining: usize) -> Self {
        Self(&frame[frame.len().saturating_sub(remaining)..])
    }

    /// The number of bytes that have not been read.
    pub fn remaining(&self) -> usize {
        self.0.len()
    }

    /// The channel of the next chunk, if a queue may pass that chunk straight to its channel. The
    /// session's own chunks, and those that open and end channels, give `None`.
    pub(super) fn peek_channel(&self) -> Option<u32> {
        let (header, _) = take::<ChunkHeader>(self.0).ok()?;
        match header.kind {
            Open::KIND..=Reset::KIND | Ports::KIND..=Speed::KIND => None,
            _ => Some(header.channel.get()),
        }
    }

    /// Reads the next chunk if it is a well-formed `B`, and else reads nothing.
    pub(super) fn next_if<B: ChunkBody + FromBytes>(&mut self) -> Option<ParsedChunk<'a, B>> {
        let (header, tail) = take::<ChunkHeader>(self.0).ok()?;
        let len = usize::from(header.len.get());
        let (body, tail) = tail.split_at_checked(len)?;
        if header.kind != B::KIND || len % ALIGN != 0 {
            return None;
        }
        let (chunk, rest) = take(body).ok()?;
        self.0 = tail;
        Some(ParsedChunk {
            channel: header.channel.get(),
            chunk,
            rest,
        })
    }

    /// The rest of the frame, if that is one `Data`, perhaps after an `Ack` for the same channel.
    pub(super) fn lone_data(mut self) -> Option<LoneData<'a>> {
        let ack = self.next_if::<Ack>();
        let data = self.next_if::<Data>()?;
        let is_one_channel = ack.as_ref().is_none_or(|ack| ack.channel == data.channel);
        (self.0.is_empty() && is_one_channel).then_some(LoneData {
            channel: data.channel,
            taken: ack.map(|ack| ack.chunk.taken.get()),
            offset: data.chunk.offset.get(),
            bytes: data.rest,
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

/// Builds a frame in a send buffer.
pub struct FrameWriter<'a> {
    /// `None` if the buffer is too short even for a header.
    header: Option<&'a mut [u8; size_of::<Header>()]>,
    /// The unused end of the frame's `size` bytes.
    room: &'a mut [u8],
    size: usize,
    /// The peer's device can invalidate an rkey as the frame arrives.
    pub(super) may_invalidate: bool,
    /// The rkey that the frame invalidates.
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

    /// The frame's length so far, including the header.
    pub fn len(&self) -> usize {
        self.size.wrapping_sub(self.room.len())
    }

    /// Whether there is no chunk yet.
    pub fn is_empty(&self) -> bool {
        self.len() <= size_of::<Header>()
    }

    /// The number of bytes that could follow the fixed part of a `B`, if that part fits.
    pub(super) fn room<B: ChunkBody>(&self) -> Option<usize> {
        self.room
            .len()
            .checked_sub(size_of::<ChunkHeader>() + size_of::<B>())
    }

    /// Adds a chunk. Returns `None` if it does not fit.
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

    /// Adds a `Data` chunk of up to `max_len` bytes, and returns those bytes to be filled in.
    pub fn put_data(&mut self, channel: u32, offset: u64, max_len: usize) -> Option<&mut [u8]> {
        let len = self.room::<Data>().filter(|&room| room > 0)?.min(max_len);
        let offset = offset.into();
        self.put_with(channel, &Data { offset }, len)
    }

    /// Writes the header with the frame's length filled in, and returns that length.
    pub fn finish(self, mut header: Header) -> usize {
        let len = self.len();
        header.len = U16::new(len as u16);
        if let Some(room) = self.header {
            *room = zerocopy::transmute!(header);
        }
        len
    }
}
