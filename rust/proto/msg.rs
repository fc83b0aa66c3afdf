// SPDX-License-Identifier: GPL-2.0

//! The message protocol, without I/O. Documentation/protocol.rst specifies it.
//!
//! A [`Channel`](channel::Channel) is a stream of records each way. The sender keeps each record
//! until the peer's client has taken it. A [`Queue`](queue::Queue) packs the streams of its
//! channels into frames for one queue pair. A lane is the queues between one pair of ports, and a
//! [`Session`](session::Session) is the lanes and channels to one peer. A stream uses one queue at
//! a time, but can move at any moment, since its receiver drops what it already has. A loan of
//! memory belongs to one queue, and ends with that queue.
//!
//! The *host* is the code that runs the protocol: the module's `msg`, or the simulator. It supplies
//! time, memory, locks and devices, through [`Host`] and the traits of the handles.
//!
//! The host keeps each session, queue and channel under a lock of its own, and takes the locks in
//! that order. A message needs only the last two. Imports follow the same order: a session knows
//! its queues and channels, and a queue knows its channels.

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

/// The longest service name, with its NUL.
pub const SERVICE_MAX: usize = 32;
/// The most bytes in the inline part of a message.
pub const INLINE_MAX: usize = 4096;
/// The most bytes that an `Open` carries for the service.
pub const CONNECT_DATA_MAX: usize = 128;
/// The most bytes of an operation's bulk data, or of a region.
pub const BULK_MAX: u32 = 16 << 20;
/// The smallest window. The largest record fits beside the bytes whose `Ack` is being delayed.
pub const WINDOW_MIN: u32 = 8 << 10;
/// The largest window.
pub const WINDOW_MAX: u32 = 1 << 20;
/// The most operations that one end of a channel has outstanding, replies aside.
pub const DEPTH_MAX: u32 = 1024;
/// The most regions that one end of a channel exports.
pub const REGIONS_MAX: usize = 64;
/// The most channels of a session.
pub const CHANNELS_MAX: usize = 16384;

/// Milliseconds on the host's monotonic clock.
pub type Time = u64;
/// A time that never comes.
pub const NEVER: Time = Time::MAX;

/// The length of a tick. Timeouts count ticks, so that a pause of this node is not taken for the
/// peer's silence.
pub const TICK_MS: Time = 500;
/// Ticks that a peer has to confirm a close or to give memory back.
const PEER_RESPONSE_TICKS: u8 = 10;

/// The types and the allocator that the host provides.
pub trait Host {
    /// An array of a fixed length.
    type Array<T>: DerefMut<Target = [T]> + Default;
    /// An array of at most a page or two, which can be allocated and dropped under any lock.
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

    /// Allocates a block without waiting for memory.
    fn alloc_block<T>(len: usize, fill: impl FnMut() -> T) -> Result<Self::Block<T>, Error>;

    /// Allocates an array, and may wait for memory. The caller holds no spinlock.
    fn alloc_array<T>(len: usize, fill: impl FnMut() -> T) -> Result<Self::Array<T>, Error>;

    /// Allocates the buffer of a stream, as [`Self::alloc_array`] does.
    fn alloc_bytes(len: usize) -> Result<Self::Array<u8>, Error> {
        Self::alloc_array(len, || 0)
    }
}

/// A handle to a client's memory.
pub trait Memory: Clone {
    /// The smallest stripe, which is just worth the round trip of a loan on another lane.
    const STRIPE_MIN: u32 = 128 << 10;
    /// The most bulk data that travels in frames, where two copies cost less than a registration.
    const COPIED_MAX: u32 = 16 << 10;
    /// The most bytes that one loan covers. Bulk data up to this length gets an eager key.
    const LOAN_MAX: u32 = 1 << 20;

    /// The length in bytes, at most [`BULK_MAX`].
    fn size(&self) -> u32;
    /// Whether the CPU may read and write the memory. It may not if the memory is a device's.
    fn is_copyable(&self) -> bool;
    /// Copies out the bytes from `offset` on, and stops at the end of the memory.
    fn read(&self, offset: u32, to: &mut [u8]);
    /// Copies bytes in from `offset` on, and stops at the end of the memory.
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

    /// Ends the operation's use of the client's memory.
    fn into_cookie(self) -> Self::Cookie;
    /// The inline part.
    fn data(&self) -> &[u8];
    /// Bulk data to send or write, or the buffer to read into.
    fn bulk(&self) -> &Self::Memory;
    /// The buffer for the inline part of a reply.
    fn reply(&mut self) -> &mut [u8];
    /// The buffer for the bulk data of a reply.
    fn reply_bulk(&self) -> &Self::Memory;
}

/// What became of a message or an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The peer's client has taken the record.
    Delivered,
    /// The peer's client has not taken the record, and never will.
    NotDelivered,
    /// The record was sent, and then the peer was lost or the operation was given up.
    Unknown,
}

/// Why a call, an operation, a channel or a lane failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The window or the depth is used up.
    Again,
    /// The data is too long, or is bulk data for an end that takes none.
    TooBig,
    /// An argument is out of range.
    Invalid,
    /// The channel is not connected yet.
    NotConnected,
    /// The channel is closing or has ended.
    Ended,
    /// The channel already exports [`REGIONS_MAX`] regions.
    TooManyRegions,
    /// The session or the node is at its limit of channels.
    TooManyChannels,
    /// The node is at its limit of sessions.
    TooManyPeers,
    /// No region or bulk data has that key.
    NoKey,
    /// The region forbids that access, or the service has refused the channel.
    Denied,
    /// The range is outside the region.
    Range,
    /// A device refused the access.
    Device,
    /// No answer came in time.
    TimedOut,
    /// The client gave the operation up.
    Cancelled,
    /// The reply was longer than its buffer, and was truncated.
    Overflow,
    /// The peer closed the channel.
    Closed,
    /// The peer no longer knows the channel.
    Reset,
    /// No node listens there.
    NoNode,
    /// A connection request was rejected with no reason. The peer's CM does that if a node listens
    /// only at other addresses, but also while the CM is short of memory.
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
    /// A node's admission rules refuse the other node.
    NotAdmitted,
    /// The nodes share no cluster key.
    WrongKey,
    /// A node could not prove its identity.
    Impostor,
    /// An admin has drained the lane.
    Disabled,
    /// The node does not have the address that the channel's `Open` named.
    Moved,
    /// Small packets pass between two ports, but full-size packets do not.
    Mtu,
    /// An admin's rules keep a port from having lanes.
    Excluded,
    /// The peer lacks a feature that the call needs.
    Unsupported,
    /// An error code of the host, which the peer sees as [`Self::Aborted`].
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

/// The index in its session's table of the channel that has this ID.
///
/// The index is the ID's low 9 bits and top 6 bits. The 17 bits between are a serial number.
fn channel_index_of(id: u32) -> usize {
    ((id & 0x1ff) | ((id >> 26) << 9)) as usize
}

/// The rule that a peer broke, in words for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

/// Fails with a [`Violation`] unless a condition on a peer's input holds.
fn require(holds: bool, rule: &'static str) -> Result<(), Violation> {
    if !holds {
        return Err(Violation(rule));
    }
    Ok(())
}

/// The name of a node, client or service, padded with NULs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name([u8; SERVICE_MAX]);

impl Name {
    /// Returns `None` unless `text` is 1 to 31 visible ASCII characters.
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
