// SPDX-License-Identifier: GPL-2.0

//! The message protocol, without I/O.
//!
//! A [`Channel`](channel::Channel) is a stream of records each way, kept by the sender until the
//! peer's client has taken them. A [`Queue`](queue::Queue) cuts the streams of its channels into
//! frames for one queue pair. A lane is the queues between one pair of ports, and a
//! [`Session`](session::Session) is the lanes and channels to one peer. A stream keeps to one queue
//! at a time, but can move at any moment, since its receiver drops what it has seen. A loan of
//! memory belongs to one queue, and ends with that queue.
//!
//! The host keeps each session, queue and channel under a lock of its own, and takes them in that
//! order. A message needs only the last two. Imports point the same way.

pub mod admission;
mod blocks;
pub mod channel;
pub mod device;
mod dial_timer;
pub mod frame;
pub mod handshake;
pub mod hello;
pub mod lane;
pub mod pair_table;
pub mod ports;
pub mod proof;
pub mod queue;
pub mod roles;
pub mod session;
pub mod set;

use core::ops::DerefMut;

/// Longest service name, with its NUL.
pub const SERVICE_MAX: usize = 32;
/// Most copied bytes of a message.
pub const INLINE_MAX: usize = 4096;
/// Most bulk bytes of an operation or a region.
pub const BULK_MAX: u32 = 16 << 20;
/// Smallest window: room for the largest record, whatever is not yet acknowledged lazily.
pub const WINDOW_MIN: u32 = 8 << 10;
/// Largest window.
pub const WINDOW_MAX: u32 = 1 << 20;
/// Most operations that one end of a channel has outstanding, replies aside.
pub const DEPTH_MAX: u32 = 1024;
/// Most regions that one end of a channel exports.
pub const REGIONS_MAX: usize = 64;
/// Most channels of a session.
pub const CHANNELS_MAX: usize = 16384;

/// Milliseconds on the host's monotonic clock.
pub type Time = u64;
/// A time that never comes.
pub const NEVER: Time = Time::MAX;

/// Handshakes are timed in ticks, so that a pause of this node is not held against its peer.
pub const TICK_MS: Time = 500;
/// Ticks that a peer has to confirm a close or to give memory back.
const PEER_RESPONSE_TICKS: u8 = 10;

/// The types that the host lends to the protocol.
pub trait Host {
    /// Storage of a fixed length.
    type Array<T>: DerefMut<Target = [T]> + Default;
    /// The same, of a page or two, which can be made and dropped under any lock.
    type Block<T>: DerefMut<Target = [T]> + Default;
    /// A client's memory for bulk data.
    type Memory: Memory;
    /// A client's operation.
    type Op: Operation<Memory = Self::Memory>;
    /// What a client gives to receive a message's bulk data.
    type Buffer: Buffer<Memory = Self::Memory>;
    /// A client's callbacks for one channel.
    type Handler;
    /// Where a channel's [`ScheduleRequest`](channel::ScheduleRequest) for a queue goes.
    type QueueRef: Clone;

    /// Makes a block without waiting for memory.
    fn alloc_block<T>(len: usize, fill: impl FnMut() -> T) -> Result<Self::Block<T>, Error>;

    /// Makes storage, and may wait for memory. No lock is held.
    fn alloc_array<T>(len: usize, fill: impl FnMut() -> T) -> Result<Self::Array<T>, Error>;

    /// Makes storage for a stream.
    fn alloc_bytes(len: usize) -> Result<Self::Array<u8>, Error> {
        Self::alloc_array(len, || 0)
    }
}

/// A handle to a client's memory.
pub trait Memory: Clone {
    /// The least of it that repays the round trip of a loan on a further lane.
    const STRIPE_MIN: u32 = 128 << 10;
    /// The most bulk data that travels in frames, where two copies cost less than a registration.
    const COPIED_MAX: u32 = 16 << 10;
    /// The most that one loan covers. Up to this length, a key is sent before it is asked for.
    const LOAN_MAX: u32 = 1 << 20;

    /// Its length in bytes, at most [`BULK_MAX`].
    fn size(&self) -> u32;
    /// Whether the CPU may read and write it, which is not so for another device's memory.
    fn is_copyable(&self) -> bool;
    /// Copies out the bytes from `offset` on, as far as it has them.
    fn read(&self, offset: u32, to: &mut [u8]);
    /// Copies bytes in from `offset` on, as far as it has room.
    fn write(&self, offset: u32, from: &[u8]);
}

/// Memory that a client gives for one message, with whatever else the client wants back.
pub trait Buffer: Clone {
    /// The same as [`Host::Memory`].
    type Memory;

    /// Where the bulk data goes.
    fn memory(&self) -> &Self::Memory;
}

/// What a client hands over with an operation.
pub trait Operation {
    /// The same as [`Host::Memory`].
    type Memory;
    /// What the client gets back.
    type Cookie;

    /// Lets go of the client's memory.
    fn into_cookie(self) -> Self::Cookie;
    /// The copied part.
    fn data(&self) -> &[u8];
    /// Bulk data to send or write, or room for what is read.
    fn bulk(&self) -> &Self::Memory;
    /// Room for the copied part of a reply.
    fn reply(&mut self) -> &mut [u8];
    /// Room for the bulk data of a reply.
    fn reply_bulk(&self) -> &Self::Memory;
}

/// What became of a message or an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The peer's client took it.
    Delivered,
    /// The peer's client has not taken it and never will.
    NotDelivered,
    /// It left, and then the peer was lost or the operation was given up.
    Unknown,
}

/// Why a call, an operation, a channel or a lane failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The window or the depth is used up.
    Again,
    /// Too long, or bulk data for an end that takes none.
    TooBig,
    /// An argument is out of range.
    Invalid,
    /// The channel is not connected yet.
    NotConnected,
    /// The channel is closing or has ended.
    Ended,
    /// Beyond [`REGIONS_MAX`].
    TooManyRegions,
    /// The session has all the channels that it takes.
    TooManyChannels,
    /// The node has all the sessions that it takes.
    TooManyPeers,
    /// No such region.
    NoKey,
    /// The region's direction or the service forbids it.
    Denied,
    /// Outside the region.
    Range,
    /// A device refused the access.
    Device,
    /// No answer in time.
    TimedOut,
    /// The client gave the operation up.
    Cancelled,
    /// The reply was cut.
    Overflow,
    /// The peer closed the channel.
    Closed,
    /// The peer no longer knows the channel.
    Reset,
    /// No node listens there.
    NoNode,
    /// A request for a lane was refused with no reason. The peer's kernel does that if nobody
    /// listens at that address while someone does at another, but also while it cannot take it.
    RejectedWithoutReason,
    /// The node has no such service.
    NoService,
    /// A callback returned an error.
    Aborted,
    /// The nodes share no version.
    Version,
    /// The peer broke the protocol.
    Protocol,
    /// Out of memory.
    NoMemory,
    /// A node's rules of admission refuse the other.
    NotAdmitted,
    /// The nodes share no cluster key.
    WrongKey,
    /// A node could not prove that it is who it says.
    Impostor,
    /// An admin has drained the lane.
    Disabled,
    /// The node does not have the address at which the channel was to find it.
    Moved,
    /// Small packets pass between two ports, but full ones do not.
    Mtu,
    /// An admin's rules keep a port from having lanes.
    Excluded,
    /// One of the host's own, which is never sent.
    Host(i32),
}

impl Error {
    /// The errors that can be sent. The code of each is its position, counted from 1.
    const SENT: [Self; 22] = [
        Self::Closed,
        Self::Aborted,
        Self::Protocol,
        Self::Version,
        Self::NoMemory,
        Self::TooManyPeers,
        Self::TooManyChannels,
        Self::NoService,
        Self::Denied,
        Self::TooBig,
        Self::NoKey,
        Self::Range,
        Self::Device,
        Self::Ended,
        Self::Reset,
        Self::NotAdmitted,
        Self::WrongKey,
        Self::Impostor,
        Self::Disabled,
        Self::Moved,
        Self::Mtu,
        Self::Excluded,
    ];

    /// The status code that stands for this error on the wire.
    pub fn code(self) -> u16 {
        let found = (1..).zip(Self::SENT).find(|&(_, error)| error == self);
        found.map_or_else(|| Self::Aborted.code(), |(code, _)| code)
    }

    /// The error that a status code stands for, if it is not 0. Later versions may add codes.
    pub fn from_code(code: u16) -> Option<Self> {
        let index = usize::from(code.checked_sub(1)?);
        Some(Self::SENT.get(index).copied().unwrap_or(Self::Aborted))
    }
}

/// The place in its session's table that a channel's ID stands for.
///
/// That is the ID's low 9 and top 6 bits. Those between count the IDs that have been given out.
fn channel_index_of(id: u32) -> usize {
    ((id & 0x1ff) | ((id >> 26) << 9)) as usize
}

/// The rule that a peer broke, in words for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

/// Fails with a [`Violation`] unless a condition on a peer's input holds.
fn require(holds: bool, otherwise: &'static str) -> Result<(), Violation> {
    holds.then_some(()).ok_or(Violation(otherwise))
}

/// The name of a node, client or service, padded with NULs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name([u8; SERVICE_MAX]);

impl Name {
    /// Takes 1 to 31 visible ASCII characters.
    pub fn new(text: &[u8]) -> Option<Self> {
        if !(1..SERVICE_MAX).contains(&text.len()) || !text.iter().all(u8::is_ascii_graphic) {
            return None;
        }
        let mut name = [0; SERVICE_MAX];
        name[..text.len()].copy_from_slice(text);
        Some(Self(name))
    }

    fn from_padded(padded: &[u8; SERVICE_MAX]) -> Option<Self> {
        Self::new(Self(*padded).as_bytes())
    }

    /// The name without its padding.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or(&[])
    }
}
