// SPDX-License-Identifier: GPL-2.0

//! `recv()`, for streams and for packets.

use super::{
    inbound::{cost, Arrival, SMALL},
    CallFlags, Connection,
};
use crate::{
    fifo::Fifo,
    os::{constants::*, OpenSocket, Sock, Timeout},
    socket::Kind,
};
use kernel::{
    iov::IovIterDest,
    prelude::*,
    time::{Instant, Monotonic},
};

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
    /// One of those buffers, to be used again.
    small: Option<KBox<Arrival>>,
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
            if buffer.bytes.capacity() == SMALL {
                progress.small = Some(buffer);
            }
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
    /// Frees what a closed socket has not read.
    pub(super) fn discard_input(&self) {
        let mut reader = self.reader.lock();
        let mut state = self.lock();
        reader.taken.append(&mut state.inbound.take_arrived());
        let unread = state.inbound.unread();
        let mut progress = Progress::default();
        reader.consume(&mut progress, unread);
        state.inbound.handle_read(unread, progress.freed);
    }

    /// Lets `read` see all that has arrived. Also returns whether no more was to come by then.
    fn read_pass(
        &self,
        read: impl FnOnce(&mut Reader) -> Option<Progress>,
    ) -> Result<(Option<Progress>, bool)> {
        let mut reader = self.reader.lock();
        let mut state = self.lock();
        let mut arrived = state.inbound.take_arrived();
        let (is_shut, wanted) = (state.is_read_shut(), state.inbound.wanted());
        drop(state);
        reader.taken.append(&mut arrived);
        let mut progress = read(&mut reader);
        if let Some(progress) = progress.as_mut().filter(|progress| progress.consumed > 0) {
            let mut state = self.lock();
            state.inbound.handle_read(progress.consumed, progress.freed);
            if let Some(buffer) = progress.small.take() {
                state.inbound.recycle(buffer);
            }
            state.resume_if_due();
        } else if let Some(capacity) = wanted {
            self.provide_spare(capacity)?;
        }
        Ok((progress, is_shut))
    }

    /// Polls for `is_over`, if that is worthwhile. Returns false if the reader has to sleep.
    fn spin(
        &self,
        open: OpenSocket<'_>,
        start: Instant<Monotonic>,
        mut is_over: impl FnMut() -> bool,
    ) -> bool {
        let mut state = self.lock();
        if let (Some(max_us), Some(channel)) = (state.spin.start_wait(), &state.channel) {
            let poller = channel.poller();
            drop(state);
            let is_hit = open.wakeable(|| poller.poll(max_us, &mut is_over));
            state = self.lock();
            if is_hit {
                state.spin.handle_hit(start);
                return true;
            }
            state.spin.handle_miss();
        }
        state.spin.start_sleep();
        false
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
        let mut is_over = || {
            let state = self.lock();
            let inbound = &state.inbound;
            is_full = seen > 0 && inbound.unread() <= seen && inbound.is_full();
            inbound.unread() > seen || inbound.wanted().is_some() || state.is_read_shut() || is_full
        };
        if *timeout == Timeout::NONE {
            return if is_over() { Ok(!is_full) } else { Err(EAGAIN) };
        }
        let start = Instant::now();
        if !self.spin(open, start, &mut is_over) {
            let result = open.wait(timeout, is_over);
            self.lock().spin.end_sleep(start);
            result?;
        }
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
                    if flags.has(FERRY_SOCK_PEEK) && *done < len {
                        self.lock().resume_for_peek();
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
