// SPDX-License-Identifier: GPL-2.0

//! A channel as its session sees it: chunks in and out, work for the device, and the lane's fate.

use super::{Channel, Needs, Phase, Reservation};
use crate::proto::msg::dma::{Access, Command, Done, SLOTS};
use crate::proto::msg::frame::{Accept, Ack, Chunk, Close, Open, Writer, RESERVE, SEEN};
use crate::proto::msg::lender::Lender;
use crate::proto::msg::ops::Stage;
use crate::proto::msg::{
    require, Error, Host, Operation as _, Violation, HANDSHAKE_TICKS, WINDOW_MIN,
};

impl<H: Host> Channel<H> {
    /// Takes a place in a session.
    pub(crate) fn join(&mut self, id: u32) {
        self.local = id;
        self.due.open = self.phase == Phase::Opening;
    }

    /// Gives that place up. Returns the ID that the peer must be told is no more, if any.
    pub(crate) fn leave(&mut self) -> Option<u32> {
        let id = core::mem::take(&mut self.local);
        (self.phase == Phase::Gone && !self.ending.peer_forgot).then_some(id)
    }

    /// The peer's ID for the channel, or 0.
    pub(crate) fn remote(&self) -> u32 {
        self.remote
    }

    pub(crate) fn is_opening(&self) -> bool {
        self.phase == Phase::Opening
    }

    /// Whether what was to be reserved before the channel connects has been.
    pub(super) fn is_provided(&self) -> bool {
        !self.config.reserve || self.was_reserved || self.phase != Phase::Open
    }

    fn flags(&self) -> u32 {
        u32::from(self.config.reserve) * RESERVE
    }

    /// Says again on a new lane whatever may have been lost. Returns the bytes to be repeated.
    pub(crate) fn lane_up(&mut self) -> u64 {
        self.due.open = self.phase == Phase::Opening;
        self.due.accept = !self.opener && self.client.owns();
        // If the peer has forgotten the channel, this draws a `Reset`.
        self.due.ack = true;
        self.due.close = self.phase == Phase::Closing;
        self.signals.lane_up();
        self.outbound.rewind()
    }

    /// The lane's queue pair is dead, and its windows are gone.
    pub(crate) fn lane_down(&mut self) {
        self.wakes.revokers |= !self.lender.is_quiet();
        self.lender = Lender::default();
        self.borrower.lane_down();
        (self.reservation, self.postponed) = (Reservation::Missing, false);
        self.advance();
    }

    /// Returns whether the lane must be reset to get memory back.
    pub(crate) fn tick(&mut self) -> bool {
        self.postponed = false;
        if self.phase == Phase::Closing {
            self.ending.ticks += 1;
            if self.ending.ticks > HANDSHAKE_TICKS {
                self.lose(Error::TimedOut);
            }
        }
        self.lender.tick() | self.borrower.tick()
    }

    /// Handles a chunk. One that breaks the protocol ends the channel.
    pub(crate) fn receive(&mut self, chunk: &Chunk, rest: &[u8]) -> Result<(), Violation> {
        let result = self.dispatch(chunk, rest);
        if result.is_err() {
            self.lose(Error::Protocol);
        }
        self.advance();
        result
    }

    fn dispatch(&mut self, chunk: &Chunk, rest: &[u8]) -> Result<(), Violation> {
        match chunk {
            Chunk::Reset(_) => self.reset(),
            Chunk::Close(close) => self.closed_by_peer(close)?,
            Chunk::Accept(accept) => self.accepted_by_peer(accept)?,
            _ if self.phase < Phase::Open => return Err(Violation("channel is not open")),
            Chunk::Data(data) if self.phase == Phase::Open => {
                let window = self.config.window;
                self.inbound.store(data.offset.get(), rest, window)?;
            }
            Chunk::Data(_) | Chunk::Open(_) => {}
            Chunk::Ack(ack) => self.acknowledge(ack.taken.get())?,
            Chunk::Signal(signal) => self.signals.receive(signal)?,
            Chunk::SignalAck(ack) => self.signals.acknowledge(ack)?,
            Chunk::Borrow(borrow) => self.lender.borrow(borrow)?,
            Chunk::Return(back) => self.lender.take_back(back.slot.get())?,
            Chunk::Lend(lend) => self.borrower.lend(lend)?,
            Chunk::Recall(recall) => {
                let slot = recall.slot.get() as usize;
                require(slot < SLOTS, "no such slot")?;
                self.borrower.recall(slot..slot + 1);
            }
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.lose(Error::Reset);
        self.ending.peer_forgot = true;
        self.lender.peer_gone();
    }

    fn accepted_by_peer(&mut self, accept: &Accept) -> Result<(), Violation> {
        let (from, window) = (accept.from.get(), accept.window.get());
        require(self.opener && from != 0, "acceptance of nothing")?;
        if self.phase != Phase::Opening {
            return Ok(());
        }
        let agreed = (WINDOW_MIN..=self.config.window).contains(&window);
        require(agreed, "window out of range")?;
        self.config.window = window;
        self.config.reserve |= accept.flags.get() & RESERVE != 0;
        (self.phase, self.remote, self.due.open) = (Phase::Open, from, false);
        self.client.connect();
        Ok(())
    }

    fn closed_by_peer(&mut self, close: &Close) -> Result<(), Violation> {
        if self.phase == Phase::Opening {
            self.remote = close.from.get();
        }
        self.acknowledge(close.taken.get())?;
        let error = Error::from_code(close.status.get()).unwrap_or(Error::Closed);
        self.ending.error.get_or_insert(error);
        self.ending.peer_closed = true;
        self.shut(Error::Closed);
        self.settle_all();
        match close.flags.get() & SEEN {
            0 => self.due.close = true,
            _ => self.phase = Phase::Gone,
        }
        Ok(())
    }

    fn has_close(&self) -> bool {
        self.due.close && self.phase == Phase::Closing && !self.client.is_deciding()
    }

    /// Whether there is anything for a frame.
    pub(crate) fn has_output(&self) -> bool {
        if self.remote == 0 {
            return self.due.open;
        }
        if self.due.accept {
            return self.is_provided();
        }
        let streaming = self.due.ack || self.outbound.backlog() > 0 || self.signals.has_output();
        (streaming && self.phase == Phase::Open)
            || self.has_close()
            || self.lender.has_output()
            || self.borrower.has_output()
    }

    /// Bytes of the stream that wait for the lane.
    pub(crate) fn backlog(&self) -> usize {
        self.outbound.backlog()
    }

    /// What it needs now, which the session is taken to know from here on.
    pub(crate) fn schedule(&mut self) -> Needs {
        let finished = self.phase == Phase::Gone && self.is_quiet();
        self.scheduled = Needs {
            output: !finished && self.has_output(),
            command: !finished && self.has_command(),
            finished,
        };
        self.scheduled
    }

    /// Adds what it can to a frame. `None` means that the frame is full.
    pub(crate) fn transmit(&mut self, frame: &mut Writer<'_>) -> Option<()> {
        if !self.has_output() {
            return Some(());
        }
        let (to, from) = (self.remote, self.local.into());
        let (window, flags) = (self.config.window.into(), self.flags().into());
        if self.due.open {
            let open = Open {
                window,
                flags,
                service: self.config.service.0,
            };
            frame.put(self.local, &open)?;
            self.due.open = false;
            return Some(());
        }
        if self.due.accept {
            let accept = Accept {
                from,
                window,
                flags,
                reserved: 0.into(),
            };
            frame.put(to, &accept)?;
            self.due.accept = false;
        }
        self.borrower.transmit(to, frame)?;
        self.lender.transmit(to, frame)?;
        let taken = self.inbound.taken();
        if self.has_close() {
            let close = Close {
                taken: taken.into(),
                from,
                status: self.ending.reason.unwrap_or(Error::Closed).code().into(),
                flags: (u16::from(self.ending.peer_closed) * SEEN).into(),
            };
            frame.put(to, &close)?;
            self.due.close = false;
        }
        if self.phase == Phase::Open {
            if self.due.ack || taken != self.told {
                frame.put(
                    to,
                    &Ack {
                        taken: taken.into(),
                    },
                )?;
                (self.due.ack, self.told) = (false, taken);
            }
            self.signals.transmit(to, frame)?;
            self.outbound.transmit(to, frame)?;
        }
        Some(())
    }

    fn needs_reservation(&self) -> bool {
        self.config.reserve && self.reservation == Reservation::Missing && self.phase == Phase::Open
    }

    /// Whether there is anything for the device.
    pub(super) fn has_command(&self) -> bool {
        self.lender.has_command(!self.postponed)
            || (!self.postponed && (self.needs_reservation() || self.borrower.has_command()))
    }

    /// The next work for the device, and its window.
    pub(crate) fn command(&mut self) -> Option<(usize, Command<H::Memory>)> {
        if !self.postponed && self.needs_reservation() {
            self.reservation = Reservation::Asked;
            return Some((0, Command::Reserve));
        }
        let find = |bulk, key| {
            if self.phase != Phase::Open {
                Err(Error::Ended)
            } else if bulk {
                let mut posted = self.ops.iter(Stage::Posted).map(|(_, entry)| entry);
                let entry = posted.find(|entry| entry.offset == Some(key));
                Ok((entry.ok_or(Error::NoKey)?.op.bulk().clone(), Access::READ))
            } else {
                let mut regions = self.regions.iter().flatten();
                let region = regions.find(|region| region.key == key);
                let region = region.ok_or(Error::NoKey)?;
                Ok((region.memory.clone(), region.access))
            }
        };
        match self.lender.command(!self.postponed, find) {
            None if !self.postponed => {
                let (transfer, command) = self.borrower.command()?;
                Some((SLOTS + transfer, command))
            }
            found => found,
        }
    }

    /// A command has ended. A `Reserve` ends before the next one is asked for.
    pub(crate) fn command_done(&mut self, window: usize, done: Done) {
        self.postponed |= done == Done::Postponed;
        if self.reservation == Reservation::Asked {
            self.was_reserved |= done == Done::Reserved;
            self.postponed |= done != Done::Reserved;
            self.reservation = match done {
                Done::Reserved => Reservation::Made,
                _ => Reservation::Missing,
            };
        } else if let Some(transfer) = window.checked_sub(SLOTS) {
            self.borrower.done(transfer, done);
        } else {
            self.lender.done(window, done);
            self.wakes.revokers = true;
        }
        self.advance();
    }
}
