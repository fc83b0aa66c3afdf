// SPDX-License-Identifier: GPL-2.0

//! Sending: `send()`, and the queue that holds its data until the channel takes it.
//!
//! The queue hides that the channel's window is small, and that an elastic channel takes nothing
//! while it grows. A chunk of up to [`INLINE_MAX`] bytes is copied into the channel and freed. A
//! larger one is bulk data, which the peer fetches.

use super::{segments::Transfer, CallFlags, Connection, State, BUFFER_DEFAULT, ORPHAN_SECONDS};
use crate::{
    fifo::{Fifo, Linked},
    os::{append_from, constants::*, try_copy_from, OpenSocket, Timeout, Wake},
    socket::Kind,
    users::{Buffered, Payer},
    wire,
};
use core::{mem::take, num::Wrapping};
use ferry::{Operation, INLINE_MAX};
use kernel::{iov::IovIterSource, prelude::*, sizes::SZ_64K, sync::Arc};

/// The most bytes of a stream in one message.
const CHUNK_MAX: usize = SZ_64K;
/// The most bytes that are sent from a buffer on the stack.
const AT_ONCE_MAX: usize = 256;

/// Bytes of a stream, one packet, or a transfer to or from a segment. The bytes are its `bulk`.
pub(super) type Chunk = Operation<ChunkTag>;

#[derive(Default)]
pub(crate) struct ChunkTag {
    next: Option<KBox<Chunk>>,
    /// Set if an ioctl waits for this operation.
    pub(super) transfer: Option<Arc<Transfer>>,
}

impl Linked for Chunk {
    fn link(&mut self) -> &mut Option<KBox<Self>> {
        &mut self.tag.next
    }
}

/// The memory that a chunk takes.
fn cost(capacity: usize) -> usize {
    capacity.next_power_of_two() + size_of::<Chunk>()
}

/// What follows the last byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Eof,
    Reset,
}

/// The part of sending that is under the connection's spinlock.
pub(super) struct Outbound {
    queue: Fifo<Chunk>,
    /// All bytes that `send()` has taken.
    total_sent: Wrapping<u32>,
    /// The bytes in `queue`.
    unsent: usize,
    /// The bytes of the chunks that the channel has, and the peer has not taken yet.
    in_flight: usize,
    /// The cost of all those chunks, and of the one that `send()` is filling.
    buffered: Buffered,
    /// While the buffer counts as full: the cost at which the socket is writable again.
    writable_at: Option<usize>,
    /// Set once the program can send no more.
    pub(super) ending: Option<Ending>,
    is_ending_sent: bool,
    /// The signals that the channel has not taken yet.
    signals: u64,
    /// The channel has been connected.
    has_started: bool,
}

impl Outbound {
    pub(super) fn new(payer: &Payer) -> Self {
        Self {
            queue: Fifo::default(),
            total_sent: Wrapping(0),
            unsent: 0,
            in_flight: 0,
            buffered: Buffered::new(payer),
            writable_at: None,
            ending: None,
            is_ending_sent: false,
            signals: 0,
            has_started: false,
        }
    }

    pub(super) fn start(&mut self) {
        self.has_started = true;
    }

    pub(super) fn has_started(&self) -> bool {
        self.has_started
    }

    pub(super) fn is_writable(&self) -> bool {
        self.writable_at.is_none()
    }

    pub(super) fn total_sent(&self) -> Wrapping<u32> {
        self.total_sent
    }

    pub(super) fn unsent(&self) -> usize {
        self.unsent
    }

    /// Whether the channel has all data and the ending, or will never take them.
    pub(super) fn is_flushed(&self) -> bool {
        self.is_ending_sent && self.unsent + self.in_flight == 0
    }

    /// A reset replaces an end of file that has not been sent.
    pub(super) fn end(&mut self, ending: Ending) {
        if self.ending != Some(Ending::Reset) {
            self.ending = Some(ending);
        }
    }

    pub(super) fn signal(&mut self, bits: u64) {
        self.signals |= bits;
    }

    /// The channel has ended. Chunks that it has still come back.
    pub(super) fn discard(&mut self) {
        while let Some(chunk) = self.queue.pop() {
            self.buffered.remove(cost(chunk.bulk.capacity()));
        }
        self.unsent = 0;
        self.is_ending_sent = true;
    }
}

impl State {
    fn free_chunk(&mut self, capacity: usize) {
        let outbound = &mut self.outbound;
        outbound.buffered.remove(cost(capacity));
        if outbound
            .writable_at
            .is_some_and(|cost| outbound.buffered.used() <= cost)
        {
            outbound.writable_at = None;
            self.wake(Wake::Writers);
        }
        self.orphan_ticks = self.orphan_ticks.and(Some(0));
    }

    /// Gives the channel the oldest chunk.
    fn transmit_chunk(&mut self, chunk: KBox<Chunk>) -> Result<(), KBox<Chunk>> {
        let Some(channel) = &self.channel else {
            return Err(chunk);
        };
        let len = chunk.bulk.len();
        if len > INLINE_MAX {
            channel
                .send_bulk(chunk)
                .map_err(|rejected| rejected.operation)?;
            self.outbound.in_flight += len;
        } else if channel.send(&chunk.bulk).is_ok() {
            self.free_chunk(chunk.bulk.capacity());
        } else {
            return Err(chunk);
        }
        self.outbound.unsent -= len;
        Ok(())
    }

    /// Gives the channel all that it takes. After a refusal the channel becomes writable, which
    /// calls this again, or is disconnected.
    pub(super) fn transmit(&mut self) {
        let Some(channel) = self.channel.as_ref().filter(|_| self.outbound.has_started) else {
            return;
        };
        if self.outbound.signals != 0 {
            _ = channel.signal(take(&mut self.outbound.signals));
        }
        while let Some(chunk) = self.outbound.queue.pop() {
            if let Err(chunk) = self.transmit_chunk(chunk) {
                return self.outbound.queue.unpop(chunk);
            }
        }
        if let (Some(channel), false) = (&self.channel, self.outbound.is_ending_sent) {
            self.outbound.is_ending_sent = match self.outbound.ending {
                None => false,
                // The graceful close below ends the data too, and in the same frame.
                Some(Ending::Eof)
                    if self.orphan_ticks.is_some() && self.outbound.in_flight == 0 =>
                {
                    true
                }
                Some(Ending::Eof) => channel.shutdown().is_ok(),
                Some(Ending::Reset) => channel.send(wire::RESET).is_ok(),
            };
        }
        if self.orphan_ticks.is_some() && self.outbound.is_flushed() {
            if let Some(channel) = self.channel.take() {
                channel.close_graceful(ORPHAN_SECONDS * 1000);
            }
        }
    }

    /// An operation has completed. If it has failed, the peer has closed or the channel is ending.
    pub(super) fn handle_done(&mut self, mut chunk: KBox<Chunk>) {
        if let Some(transfer) = chunk.tag.transfer.take() {
            return transfer.complete(chunk);
        }
        // A peer that has closed has said exactly what it has read.
        self.is_reset_due |= chunk.status().is_err() && !self.is_peer_closed;
        self.outbound.in_flight -= chunk.bulk.len();
        self.free_chunk(chunk.bulk.capacity());
        self.transmit();
    }

    /// The glue turns `EPIPE` into the socket's error, or raises `SIGPIPE`.
    fn check_sendable(&self) -> Result {
        if self.may_send() {
            Ok(())
        } else {
            Err(EPIPE)
        }
    }

    /// Counts a chunk for `len` bytes, and returns its capacity. Fails with `EAGAIN` if the buffer
    /// is full.
    fn reserve_chunk(&mut self, kind: Kind, len: usize) -> Result<usize> {
        self.check_sendable()?;
        let limit = match self.options().send_buffer {
            0 => BUFFER_DEFAULT,
            bytes => bytes as usize,
        };
        let outbound = &mut self.outbound;
        // While the channel is behind, later writes are likely to join this one.
        let is_joinable = kind == Kind::Stream && !outbound.queue.is_empty();
        let capacity = if is_joinable {
            len.max(INLINE_MAX)
        } else {
            len
        };
        let fits = if outbound.buffered.used() == 0 {
            outbound.buffered.force_add(cost(capacity));
            true
        } else {
            outbound.buffered.try_add(cost(capacity), limit)
        };
        let used = outbound.buffered.used();
        if !fits || used >= limit {
            outbound.writable_at.get_or_insert(used / 2);
        }
        if fits {
            Ok(capacity)
        } else {
            Err(EAGAIN)
        }
    }

    /// Queues a chunk that [`Self::reserve_chunk`] has counted.
    fn push_chunk(&mut self, kind: Kind, chunk: KBox<Chunk>) -> Result {
        let (len, capacity) = (chunk.bulk.len(), chunk.bulk.capacity());
        self.check_sendable()
            .inspect_err(|_| self.free_chunk(capacity))?;
        let has_room = |newest: &&mut Chunk| {
            kind == Kind::Stream && newest.bulk.capacity() - newest.bulk.len() >= len
        };
        if let Some(newest) = self.outbound.queue.newest().filter(has_room) {
            let joined = newest.bulk.extend_from_slice(&chunk.bulk, GFP_NOWAIT);
            self.free_chunk(capacity);
            joined?;
        } else {
            self.outbound.queue.push(chunk);
        }
        self.outbound.unsent += len;
        self.outbound.total_sent += len as u32;
        if self.is_peer_closed {
            self.is_reset_due = true;
            self.check_reset();
        }
        self.transmit();
        Ok(())
    }
}

/// Copies `len` bytes from the program.
fn fill_chunk(data: &mut IovIterSource<'_>, len: usize, capacity: usize) -> Result<KBox<Chunk>> {
    let mut chunk = Chunk::new(ChunkTag::default(), GFP_KERNEL_ACCOUNT)?;
    chunk.bulk = KVVec::with_capacity(capacity, GFP_KERNEL_ACCOUNT | __GFP_NOWARN)?;
    append_from(&mut chunk.bulk, data, len)?;
    Ok(chunk)
}

impl Connection {
    /// The bytes that the channel has not taken.
    pub(crate) fn unsent(&self) -> usize {
        self.lock().outbound.unsent
    }

    /// The bytes that the socket still holds for the peer.
    pub(crate) fn unconfirmed(&self) -> usize {
        let state = self.lock();
        state.outbound.unsent + state.outbound.in_flight
    }

    /// Sends a few bytes with no allocation, if nothing is queued and the channel takes them.
    /// Otherwise returns false, and leaves `data` as it was.
    fn send_at_once(&self, data: &mut IovIterSource<'_>) -> bool {
        let mut room = [0; AT_ONCE_MAX];
        let Some(bytes) = room.get_mut(..data.len()) else {
            return false;
        };
        try_copy_from(bytes, data, |bytes| {
            let mut state = self.lock();
            let is_clear =
                state.may_send() && state.outbound.queue.is_empty() && !state.is_peer_closed;
            let is_sent = is_clear
                && state
                    .channel
                    .as_ref()
                    .is_some_and(|channel| channel.send(bytes).is_ok());
            if is_sent {
                state.outbound.total_sent += bytes.len() as u32;
            }
            is_sent
        })
    }

    /// Queues all of `data`, or fails with `EAGAIN` once the buffer is full. Adds to `sent`.
    fn send_available(&self, data: &mut IovIterSource<'_>, sent: &mut usize) -> Result {
        let _sender = self.sender.lock();
        while !data.is_empty() {
            let len = match self.kind {
                Kind::Stream => data.len().min(CHUNK_MAX),
                Kind::Packet => data.len(),
            };
            let capacity = self.lock().reserve_chunk(self.kind, len)?;
            let chunk = fill_chunk(data, len, capacity);
            let mut state = self.lock();
            let chunk = chunk.inspect_err(|_| state.free_chunk(capacity))?;
            state.push_chunk(self.kind, chunk)?;
            *sent += len;
        }
        Ok(())
    }

    pub(crate) fn send(
        &self,
        open: OpenSocket<'_>,
        data: &mut IovIterSource<'_>,
        flags: CallFlags,
        mut timeout: Timeout,
    ) -> Result<usize> {
        if flags.has(FERRY_SOCK_OOB) {
            return Err(EOPNOTSUPP);
        }
        if self.kind == Kind::Packet && data.len() > FERRY_PACKET_MAX as usize {
            return Err(EMSGSIZE);
        }
        if data.is_empty() {
            return self.lock().check_sendable().map(|()| 0);
        }
        let may_go_on = || {
            let state = self.lock();
            state.outbound.is_writable() || !state.may_send()
        };
        let len = data.len();
        if self
            .sender
            .try_lock()
            .is_some_and(|_sender| self.send_at_once(data))
        {
            return Ok(len);
        }
        let mut sent = 0;
        loop {
            let result = match self.send_available(data, &mut sent) {
                Ok(()) => return Ok(sent),
                Err(EAGAIN) => open.wait(&mut timeout, may_go_on),
                Err(error) => Err(error),
            };
            if result.is_err() {
                return if sent > 0 {
                    Ok(sent)
                } else {
                    result.map(|()| 0)
                };
            }
        }
    }
}
