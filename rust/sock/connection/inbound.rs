// SPDX-License-Identifier: GPL-2.0

//! Receiving: the buffers that the channel's callbacks fill, and `recv()`, which empties them.
//!
//! Ferry's own window cannot be the socket's buffer, because `poll()`, `FIONREAD` and `MSG_PEEK`
//! need to see data that has not been taken. When the buffer is full, the channel is stalled.

use super::{CallFlags, Connection, Phase, State, BUFFER_DEFAULT};
use crate::{
    fifo::{Fifo, Linked},
    os::{constants::*, OpenSocket, Sock, Timeout, Wake},
    socket::Kind,
    users::{Buffered, Payer},
};
use core::mem::take;
use ferry::{Buffer, INLINE_MAX};
use kernel::{alloc::Flags, iov::IovIterDest, prelude::*};

/// Bytes of a stream, or one packet.
pub(super) type Arrival = Buffer<ArrivalTag>;

#[derive(Default)]
pub(crate) struct ArrivalTag(Option<KBox<Arrival>>);

impl Linked for Arrival {
    fn link(&mut self) -> &mut Option<KBox<Self>> {
        &mut self.tag.0
    }
}

/// The memory that a buffer takes. The allocator rounds up, which a peer could exploit.
fn cost(capacity: usize) -> usize {
    capacity.next_power_of_two() + size_of::<Arrival>()
}

/// The part of receiving that is under the connection's spinlock.
pub(super) struct Inbound {
    /// What has arrived since the reader last looked.
    arrived: Fifo<Arrival>,
    /// The bytes here and with the reader.
    unread: usize,
    /// The cost of the buffers here, with the reader, and lent to the channel.
    buffered: Buffered,
    /// While the channel is stalled: the cost at which it is resumed.
    resume_at: Option<usize>,
    /// The size of a buffer that a callback could not get, and that `recv()` has to allocate.
    wanted: Option<usize>,
    /// That buffer.
    spare: Option<KBox<Arrival>>,
}

impl Inbound {
    pub(super) fn new(payer: &Payer) -> Self {
        Self {
            arrived: Fifo::default(),
            unread: 0,
            buffered: Buffered::new(payer),
            resume_at: None,
            wanted: None,
            spare: None,
        }
    }

    pub(super) fn unread(&self) -> usize {
        self.unread
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.resume_at.is_some()
    }

    /// A stalled channel needs a `recv()`, whatever `low_water` asks for.
    pub(super) fn is_readable(&self, low_water: usize) -> bool {
        self.unread >= low_water.max(1)
            || self.wanted.is_some()
            || (self.unread > 0 && self.is_stalled())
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

    fn stall(&mut self) -> Error {
        self.inbound.resume_at = Some(self.inbound.buffered.used() / 2);
        self.check_reset();
        self.wake(Wake::Readers);
        EAGAIN
    }

    pub(super) fn resume_if_due(&mut self) {
        let inbound = &self.inbound;
        let is_due = |cost| inbound.buffered.used() <= cost || inbound.unread == 0;
        let is_due = inbound.resume_at.is_some_and(is_due) && inbound.wanted.is_none();
        if is_due || (inbound.is_stalled() && self.discards_input()) {
            if let Some(channel) = &self.channel {
                channel.resume();
                self.inbound.resume_at = None;
            }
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
            self.wake(Wake::Readers);
        }
    }
}

/// The part of receiving that is under the reader's mutex, so that a copy may fault.
#[derive(Default)]
pub(super) struct Reader {
    taken: Fifo<Arrival>,
    /// The bytes of the oldest buffer that have been read.
    offset: usize,
}

/// What one pass of a reader has done.
#[derive(Default)]
struct Progress {
    /// The bytes for the result of the call.
    copied: usize,
    /// The bytes that are no longer unread.
    consumed: usize,
    /// The cost of the buffers that were freed.
    freed: usize,
    has_faulted: bool,
    is_cut: bool,
}

impl Reader {
    /// Copies up to `room` bytes of a stream without taking them, after the first `skip`.
    fn peek(&mut self, skip: usize, room: usize, mut copy: impl FnMut(&[u8]) -> bool) -> Progress {
        let mut progress = Progress::default();
        let mut skip = self.offset + skip;
        self.taken.visit(|buffer| {
            let rest = buffer.bytes.get(skip..).unwrap_or_default();
            skip = skip.saturating_sub(buffer.bytes.len());
            let piece = rest.get(..room - progress.copied).unwrap_or(rest);
            progress.has_faulted = !copy(piece);
            if !progress.has_faulted {
                progress.copied += piece.len();
            }
            !progress.has_faulted && progress.copied < room
        });
        progress
    }

    fn consume(&mut self, progress: &mut Progress, len: usize) {
        progress.consumed = len;
        self.offset += len;
        while let Some(buffer) = self.taken.pop() {
            if self.offset < buffer.bytes.len() {
                return self.taken.unpop(buffer);
            }
            self.offset -= buffer.bytes.len();
            progress.freed += cost(buffer.bytes.capacity());
        }
    }

    /// `done` bytes of the call's `len` have been read in earlier passes.
    fn read_stream(
        &mut self,
        out: &mut IovIterDest<'_>,
        flags: CallFlags,
        done: usize,
        len: usize,
    ) -> Progress {
        // On a stream, `MSG_TRUNC` discards the data.
        let copy =
            |piece: &[u8]| flags.has(FERRY_SOCK_TRUNC) || out.copy_to_iter(piece) == piece.len();
        if flags.has(FERRY_SOCK_PEEK) {
            return self.peek(done, len - done, copy);
        }
        let mut progress = self.peek(0, len - done, copy);
        let copied = progress.copied;
        self.consume(&mut progress, copied);
        progress
    }

    /// `None` if there is no packet.
    fn read_packet(&mut self, out: &mut IovIterDest<'_>, flags: CallFlags) -> Option<Progress> {
        let packet = self.taken.pop()?;
        let len = packet.bytes.len();
        let fitting = len.min(out.len());
        let mut progress = Progress {
            copied: if flags.has(FERRY_SOCK_TRUNC) {
                len
            } else {
                fitting
            },
            has_faulted: out.copy_to_iter(&packet.bytes) != fitting,
            is_cut: fitting < len,
            ..Progress::default()
        };
        self.taken.unpop(packet);
        if !flags.has(FERRY_SOCK_PEEK) && !progress.has_faulted {
            self.consume(&mut progress, len);
        }
        Some(progress)
    }
}

impl Connection {
    fn new_buffer(&self, capacity: usize, flags: Flags) -> Result<KBox<Arrival>> {
        let flags = flags | __GFP_NOWARN | (GFP_KERNEL_ACCOUNT & !GFP_KERNEL);
        self.cgroup
            .charging(|| Arrival::new(capacity, ArrivalTag::default(), flags))
    }

    /// Gets and counts a buffer, or stalls the channel.
    fn take_buffer(&self, state: &mut State, capacity: usize) -> Result<KBox<Arrival>> {
        let limit = match state.options().recv_buffer {
            0 => BUFFER_DEFAULT,
            bytes => bytes as usize,
        };
        let inbound = &mut state.inbound;
        // With nothing to read, no `recv()` would ever make room. Bulk data that is on its way
        // will be there to read, but may be behind a small message.
        let is_needed =
            inbound.unread == 0 && (capacity <= INLINE_MAX || inbound.buffered.used() == 0);
        let spare = inbound
            .spare
            .take()
            .filter(|spare| spare.bytes.capacity() == capacity);
        if is_needed {
            inbound.buffered.force_add(cost(capacity));
        } else if !inbound.buffered.try_add(cost(capacity), limit) {
            return Err(state.stall());
        }
        // `GFP_ATOMIC` may take a full cgroup past its limit, as TCP does for an empty socket.
        let flags = if is_needed { GFP_ATOMIC } else { GFP_NOWAIT };
        spare
            .map_or_else(|| self.new_buffer(capacity, flags), Ok)
            .map_err(|_| {
                state.inbound.buffered.remove(cost(capacity));
                state.inbound.wanted = is_needed.then_some(capacity);
                state.stall()
            })
    }

    /// Takes a small message.
    pub(super) fn handle_data(&self, data: &[u8]) -> Result {
        let mut state = self.lock();
        state.check_input();
        if state.discards_input() {
            return Ok(());
        }
        let inbound = &mut state.inbound;
        let mut capacity = data.len();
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
        let mut buffer = self.take_buffer(&mut state, capacity)?;
        buffer.bytes.extend_from_slice(data, GFP_NOWAIT)?;
        state.handle_arrival(buffer);
        Ok(())
    }

    /// Gives the channel a buffer for a message's bulk data.
    pub(super) fn lend_buffer(&self, len: usize) -> Result<KBox<Arrival>> {
        if len > FERRY_PACKET_MAX as usize {
            return Err(EMSGSIZE);
        }
        self.take_buffer(&mut self.lock(), len)
    }

    /// Allocates the buffer that a callback could not get.
    fn provide_spare(&self, capacity: usize) -> Result {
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

    /// Frees what a closed socket has not read.
    pub(super) fn discard_input(&self) {
        let mut reader = self.reader.lock();
        let mut state = self.lock();
        reader.taken.append(&mut state.inbound.arrived);
        while let Some(buffer) = reader.taken.pop() {
            state.inbound.free(buffer);
        }
        reader.offset = 0;
        state.inbound.unread = 0;
    }

    /// Lets `read` see all that has arrived. Also returns whether no more was to come by then.
    fn read_pass(
        &self,
        read: impl FnOnce(&mut Reader) -> Option<Progress>,
    ) -> Result<(Option<Progress>, bool)> {
        let mut reader = self.reader.lock();
        let mut state = self.lock();
        let mut arrived = take(&mut state.inbound.arrived);
        let (is_shut, wanted) = (state.is_read_shut(), state.inbound.wanted);
        drop(state);
        reader.taken.append(&mut arrived);
        let progress = read(&mut reader);
        if let Some(progress) = progress.as_ref().filter(|progress| progress.consumed > 0) {
            let mut state = self.lock();
            state.inbound.unread -= progress.consumed;
            state.inbound.buffered.remove(progress.freed);
            state.resume_if_due();
        } else if let Some(capacity) = wanted {
            self.provide_spare(capacity)?;
        }
        Ok((progress, is_shut))
    }

    /// Waits until there are more than `seen` bytes, or no more will come. Returns false if no more
    /// can come until some are taken.
    fn wait_for_input(
        &self,
        open: OpenSocket<'_>,
        timeout: &mut Timeout,
        seen: usize,
    ) -> Result<bool> {
        let mut is_full = false;
        open.wait(timeout, || {
            let state = self.lock();
            let inbound = &state.inbound;
            is_full = seen > 0 && inbound.unread <= seen && inbound.is_stalled();
            inbound.unread > seen || inbound.wanted.is_some() || state.is_read_shut() || is_full
        })?;
        Ok(!is_full)
    }

    /// The result of a `recv()` that finds no data, and no more to come.
    fn end_of_input(&self, sock: &Sock) -> Result<usize> {
        if !self.lock().has_eof {
            sock.take_error()?;
        }
        Ok(0)
    }

    fn recv_packet(
        &self,
        open: OpenSocket<'_>,
        sock: &Sock,
        out: &mut IovIterDest<'_>,
        flags: CallFlags,
        mut timeout: Timeout,
        is_cut: &mut bool,
    ) -> Result<usize> {
        loop {
            match self.read_pass(|reader| reader.read_packet(out, flags))? {
                (Some(progress), _) if progress.has_faulted => return Err(EFAULT),
                (Some(progress), _) => {
                    *is_cut = progress.is_cut;
                    return Ok(progress.copied);
                }
                (None, true) => return self.end_of_input(sock),
                (None, false) => self.wait_for_input(open, &mut timeout, 0)?,
            };
        }
    }

    /// Counts the bytes in `done`, which are the result even if the call then fails.
    fn recv_stream(
        &self,
        open: OpenSocket<'_>,
        sock: &Sock,
        out: &mut IovIterDest<'_>,
        flags: CallFlags,
        mut timeout: Timeout,
        done: &mut usize,
    ) -> Result<usize> {
        let len = out.len();
        let enough = if flags.has(FERRY_SOCK_WAITALL) {
            len
        } else {
            len.min(sock.options().recv_low_water as usize)
        };
        loop {
            let read = |reader: &mut Reader| {
                (!reader.taken.is_empty()).then(|| reader.read_stream(out, flags, *done, len))
            };
            let (progress, is_shut) = self.read_pass(read)?;
            match progress {
                Some(progress) => {
                    *done += progress.copied;
                    if progress.has_faulted {
                        return Err(EFAULT);
                    }
                    if *done >= enough || is_shut {
                        return Ok(0);
                    }
                }
                None if is_shut && *done > 0 => return Ok(0),
                None if is_shut => return self.end_of_input(sock),
                None => {}
            }
            let seen = if flags.has(FERRY_SOCK_PEEK) { *done } else { 0 };
            let has_waited = timeout != Timeout::NONE;
            match self.wait_for_input(open, &mut timeout, seen) {
                Ok(true) => {}
                // TCP ends a call for no bytes after any wait.
                Err(_) if len == 0 && has_waited => return Ok(0),
                result => return result.map(|_| 0),
            }
        }
    }

    pub(crate) fn recv(
        &self,
        open: OpenSocket<'_>,
        sock: &Sock,
        out: &mut IovIterDest<'_>,
        flags: CallFlags,
        timeout: Timeout,
        is_cut: &mut bool,
    ) -> Result<usize> {
        // This is TCP's answer when there is no urgent data.
        if flags.has(FERRY_SOCK_OOB) {
            return Err(EINVAL);
        }
        if self.kind == Kind::Packet {
            return self.recv_packet(open, sock, out, flags, timeout, is_cut);
        }
        let mut done = 0;
        let result = self.recv_stream(open, sock, out, flags, timeout, &mut done);
        if done > 0 {
            return Ok(done);
        }
        result
    }
}
