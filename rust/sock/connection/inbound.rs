// SPDX-License-Identifier: GPL-2.0

//! The buffers that the channel's callbacks fill, and `recv()` empties.
//!
//! Ferry's own window cannot be the socket's buffer, because `poll()`, `FIONREAD` and `MSG_PEEK`
//! need to see data that has not been taken. When the buffer is full, the channel is stalled.

use super::{Connection, Phase, State, BUFFER_DEFAULT};
use crate::{
    fifo::{Fifo, Linked},
    os::{constants::*, Wake},
    socket::Kind,
    users::{Buffered, Payer},
};
use core::{mem::take, num::Wrapping};
use ferry::{Buffer, INLINE_MAX};
use kernel::{alloc::Flags, prelude::*};

/// Bytes of a stream, or one packet.
pub(super) type Arrival = Buffer<ArrivalTag>;

#[derive(Default)]
pub(crate) struct ArrivalTag(Option<KBox<Arrival>>);

impl Linked for Arrival {
    fn link(&mut self) -> &mut Option<KBox<Self>> {
        &mut self.tag.0
    }
}

/// The least capacity of a buffer. One such buffer is kept, so a conversation allocates nothing.
pub(super) const SMALL: usize = 256;

/// The memory that a buffer takes. The allocator rounds up, which a peer could exploit.
pub(super) fn cost(capacity: usize) -> usize {
    capacity.next_power_of_two() + size_of::<Arrival>()
}

/// The channel waits for `resume()`.
#[derive(Clone, Copy)]
struct Stall {
    /// The cost of the buffers when the stall began.
    used: usize,
    /// The stalled message is the next to be delivered. Otherwise earlier bulk data still arrives.
    is_next: bool,
}

/// The part of receiving that is under the connection's spinlock.
pub(super) struct Inbound {
    /// What has arrived since the reader last looked.
    arrived: Fifo<Arrival>,
    /// The bytes here and with the reader.
    unread: usize,
    total_read: Wrapping<u32>,
    /// The cost of the buffers here, with the reader, and lent to the channel.
    buffered: Buffered,
    /// The number of buffers that the channel is filling.
    lent: usize,
    stall: Option<Stall>,
    /// The size of a buffer that a callback could not get, and that `recv()` has to allocate.
    wanted: Option<usize>,
    /// That buffer, or a small one that has been read. It is not counted.
    spare: Option<KBox<Arrival>>,
}

impl Inbound {
    pub(super) fn new(payer: &Payer) -> Self {
        Self {
            arrived: Fifo::default(),
            unread: 0,
            total_read: Wrapping(0),
            buffered: Buffered::new(payer),
            lent: 0,
            stall: None,
            wanted: None,
            spare: None,
        }
    }

    pub(super) fn unread(&self) -> usize {
        self.unread
    }

    pub(super) fn total_read(&self) -> Wrapping<u32> {
        self.total_read
    }

    /// Whether nothing more arrives until the program reads.
    pub(super) fn is_full(&self) -> bool {
        self.stall
            .is_some_and(|stall| stall.is_next || self.lent == 0)
    }

    /// Whether a buffer is waiting to be allocated by `recv()`.
    pub(super) fn wanted(&self) -> Option<usize> {
        self.wanted
    }

    /// A full buffer needs a `recv()`, whatever `low_water` asks for.
    pub(super) fn is_readable(&self, low_water: usize) -> bool {
        self.unread >= low_water.max(1)
            || self.wanted.is_some()
            || (self.unread > 0 && self.is_full())
    }

    /// Hands what has arrived to the reader.
    pub(super) fn take_arrived(&mut self) -> Fifo<Arrival> {
        take(&mut self.arrived)
    }

    /// The reader has consumed `bytes`, and freed buffers of that `cost`.
    pub(super) fn handle_read(&mut self, bytes: usize, cost: usize) {
        self.unread -= bytes;
        self.total_read += bytes as u32;
        self.buffered.remove(cost);
    }

    pub(super) fn recycle(&mut self, mut buffer: KBox<Arrival>) {
        buffer.bytes.clear();
        self.spare.get_or_insert(buffer);
    }

    /// Takes a buffer back from the channel.
    pub(super) fn end_loan(&mut self) {
        self.lent -= 1;
    }

    pub(super) fn free(&mut self, buffer: KBox<Arrival>) {
        self.buffered.remove(cost(buffer.bytes.capacity()));
    }
}

impl State {
    /// Whether the program will never read what arrives.
    fn discards_input(&self) -> bool {
        self.orphan_ticks.is_some() || self.phase != Phase::Open
    }

    /// Data for a socket that is shut down both ways resets the connection.
    fn check_input(&mut self) {
        if self.has_stopped_reading && !self.may_send() && !self.discards_input() {
            self.send_reset();
            self.fail(ECONNRESET);
        }
    }

    fn stall(&mut self, is_next: bool) -> Error {
        let used = self.inbound.buffered.used();
        self.inbound.stall = Some(Stall { used, is_next });
        self.check_reset();
        self.wake(Wake::Readers);
        EAGAIN
    }

    fn resume(&mut self) {
        if let Some(channel) = &self.channel {
            channel.resume();
            self.inbound.stall = None;
        }
    }

    /// A stall lasts until the buffer is half empty, so that the channel resumes with much to do.
    pub(super) fn resume_if_due(&mut self) {
        let Some(stall) = self.inbound.stall else {
            return;
        };
        let used = self.inbound.buffered.used();
        let is_short = self.inbound.unread < self.options().recv_low_water as usize;
        let is_due =
            used <= stall.used / 2 || self.inbound.unread == 0 || (is_short && used < stall.used);
        if self.discards_input() || (is_due && self.inbound.wanted.is_none()) {
            self.resume();
        }
    }

    /// Ends a stall as soon as there is any room, for a program that peeks for more than there is.
    pub(super) fn resume_for_peek(&mut self) {
        if self
            .inbound
            .stall
            .is_some_and(|stall| self.inbound.buffered.used() < stall.used)
        {
            self.resume();
        }
    }

    /// Queues a buffer that [`Connection::take_buffer`] gave.
    pub(super) fn handle_arrival(&mut self, buffer: KBox<Arrival>) {
        self.check_input();
        if self.discards_input() {
            self.inbound.free(buffer);
        } else {
            self.inbound.unread += buffer.bytes.len();
            self.inbound.arrived.push(buffer);
            self.spin.handle_data();
            self.wake(Wake::Readers);
            self.check_reset();
        }
    }
}

impl Connection {
    fn new_buffer(&self, capacity: usize, flags: Flags) -> Result<KBox<Arrival>> {
        let flags = flags | __GFP_NOWARN | (GFP_KERNEL_ACCOUNT & !GFP_KERNEL);
        self.cgroup
            .charging(|| Arrival::new(capacity, ArrivalTag::default(), flags))
    }

    /// Gets and counts a buffer, or stalls the channel. `is_next` is as in [`Stall`].
    fn take_buffer(
        &self,
        state: &mut State,
        capacity: usize,
        is_next: bool,
    ) -> Result<KBox<Arrival>> {
        let options = state.options();
        let limit = match options.recv_buffer {
            0 => BUFFER_DEFAULT.max(2 * options.recv_low_water as usize),
            bytes => bytes as usize,
        };
        let inbound = &mut state.inbound;
        // With nothing to read and nothing on its way, no `recv()` would ever make room.
        let is_needed = inbound.unread == 0 && (is_next || inbound.lent == 0);
        let spare = inbound
            .spare
            .take()
            .filter(|spare| spare.bytes.capacity() == capacity);
        if is_needed {
            inbound.buffered.force_add(cost(capacity));
        } else if !inbound.buffered.try_add(cost(capacity), limit) {
            return Err(state.stall(is_next));
        }
        // `GFP_ATOMIC` may take a full cgroup past its limit, as TCP does for an empty socket.
        let flags = if is_needed { GFP_ATOMIC } else { GFP_NOWAIT };
        let buffer = spare.map_or_else(|| self.new_buffer(capacity, flags), Ok);
        inbound.wanted = (is_needed && buffer.is_err()).then_some(capacity);
        if buffer.is_err() {
            inbound.buffered.remove(cost(capacity));
            return Err(state.stall(is_next));
        }
        // The channel also offers a stalled message again when it becomes writable.
        if let Some(stall) = &mut inbound.stall {
            stall.is_next = false;
        }
        buffer
    }

    /// Takes a small message.
    pub(super) fn handle_data(&self, data: &[u8]) -> Result {
        let mut state = self.lock();
        state.check_input();
        if state.discards_input() {
            return Ok(());
        }
        let inbound = &mut state.inbound;
        let mut capacity = data.len().max(SMALL);
        if let (Kind::Stream, Some(newest)) = (self.kind, inbound.arrived.newest()) {
            if newest.bytes.capacity() - newest.bytes.len() >= data.len() {
                newest.bytes.extend_from_slice(data, GFP_NOWAIT)?;
                inbound.unread += data.len();
                state.wake(Wake::Readers);
                return Ok(());
            }
            // The reader is behind, so more is likely to join this message.
            capacity = capacity.max(INLINE_MAX);
        }
        let mut buffer = self.take_buffer(&mut state, capacity, true)?;
        buffer.bytes.extend_from_slice(data, GFP_NOWAIT)?;
        state.handle_arrival(buffer);
        Ok(())
    }

    /// Gives the channel a buffer for a message's bulk data.
    pub(super) fn lend_buffer(&self, len: usize) -> Result<KBox<Arrival>> {
        if len > FERRY_PACKET_MAX as usize {
            return Err(EMSGSIZE);
        }
        let mut state = self.lock();
        let buffer = self.take_buffer(&mut state, len, false)?;
        state.inbound.lent += 1;
        Ok(buffer)
    }

    /// Allocates the buffer that a callback could not get.
    pub(super) fn provide_spare(&self, capacity: usize) -> Result {
        let spare = self.new_buffer(capacity, GFP_KERNEL)?;
        let mut state = self.lock();
        state.inbound.spare = Some(spare);
        state.inbound.wanted = None;
        state.resume_if_due();
        Ok(())
    }

    pub(crate) fn unread(&self) -> usize {
        self.lock().inbound.unread
    }
}
