// SPDX-License-Identifier: GPL-2.0

//! A channel as its session sees it: chunks in and out, work for devices, and the fate of lanes.

use super::{Channel, Needs, Phase, Route};
use crate::proto::msg::dma::{Access, Command, Done, SLOTS};
use crate::proto::msg::frame::{Accept, Ack, Chunk, Close, Open, Writer, RESERVE, SEEN};
use crate::proto::msg::lane_set::LaneSet;
use crate::proto::msg::leases::Track;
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

    /// Gives that place up. Returns its ID, and the lanes on which to say that it is no more.
    pub(crate) fn leave(&mut self) -> (u32, LaneSet) {
        let lanes = self.route.home | self.borrower.lanes();
        self.set_route(Route::default());
        let is_news = self.phase == Phase::Gone && !self.ending.peer_forgot;
        (core::mem::take(&mut self.local), lanes.when(is_news))
    }

    /// The peer's ID for the channel, or 0.
    pub(crate) fn remote(&self) -> u32 {
        self.remote
    }

    pub(crate) fn is_opening(&self) -> bool {
        self.phase == Phase::Opening
    }

    pub(crate) fn is_opener(&self) -> bool {
        self.opener
    }

    /// Whether its stream may leave a lane that works. A signal must follow its writes.
    pub(crate) fn may_move(&self) -> bool {
        let transfer = self.borrower.transfer(Track::Region);
        self.phase == Phase::Open && transfer.is_none_or(|it| it.access == Access::READ)
    }

    /// Whether what was to be reserved before the channel connects has been.
    pub(super) fn is_provided(&self) -> bool {
        !self.config.reserve || self.reservation.was_made || self.phase != Phase::Open
    }

    fn flags(&self) -> u32 {
        u32::from(self.config.reserve) * RESERVE
    }

    /// Takes the lanes that it may use. Returns the bytes to be repeated.
    pub(crate) fn set_route(&mut self, route: Route) -> u64 {
        let has_moved = route.home != self.route.home && !route.home.is_empty();
        self.route = route;
        self.route_loans();
        self.advance();
        if !has_moved {
            return 0;
        }
        self.due.open = self.phase == Phase::Opening;
        self.due.accept = !self.opener && self.client.owns();
        self.poke();
        self.signals.repeat();
        self.outbound.rewind()
    }

    fn route_loans(&mut self) {
        let mut route = self.route;
        route.stripes = route.stripes.when(self.peer_is_open);
        self.borrower.set_route(route);
    }

    /// Names the channel to the peer. If that has forgotten it, this draws a `Reset`.
    pub(crate) fn poke(&mut self) {
        self.due.ack |= self.phase != Phase::Offered;
        self.due.close = self.phase == Phase::Closing;
    }

    /// A lane's queue pair is dead, and its windows are gone. With a `name`, the peer's may not be.
    pub(crate) fn lane_down(&mut self, lane: usize, name: Option<u64>) {
        self.wakes.revokers |= self.lender.lane_down(lane);
        let is_lost = self.phase == Phase::Gone && !self.ending.peer_closed;
        self.borrower.lane_down(lane, name.filter(|_| !is_lost));
        self.reservation.made.set(lane, false);
        self.reservation.asked.set(lane, false);
        self.postponed = false;
        self.poke();
        self.advance();
    }

    /// The name of the lane that the peer has to destroy before a write can be repeated.
    pub(crate) fn fence(&self) -> Option<u64> {
        self.borrower.fence()
    }

    /// The peer has destroyed a lane, and may have lost a `Reset` with it.
    pub(crate) fn peer_dropped(&mut self, name: u64) {
        if self.fence() == Some(name) {
            self.borrower.lift_fence();
        }
        self.poke();
        self.advance();
    }

    /// Returns the lanes that must be reset to get memory back.
    pub(crate) fn tick(&mut self) -> LaneSet {
        self.postponed = false;
        if self.phase == Phase::Closing {
            self.ending.ticks += 1;
            if self.ending.ticks > HANDSHAKE_TICKS {
                self.lose(Error::TimedOut);
            }
        }
        let overdue = self.lender.tick() | self.borrower.tick();
        self.advance();
        overdue
    }

    /// Handles a chunk. One that breaks the protocol ends the channel.
    pub(crate) fn receive(
        &mut self,
        lane: usize,
        chunk: &Chunk,
        rest: &[u8],
    ) -> Result<(), Violation> {
        let result = self.dispatch(lane, chunk, rest);
        if result.is_err() {
            self.lose(Error::Protocol);
        } else if !self.peer_is_open && self.phase == Phase::Open {
            self.peer_is_open = true;
            self.route_loans();
        }
        self.advance();
        result
    }

    fn dispatch(&mut self, lane: usize, chunk: &Chunk, rest: &[u8]) -> Result<(), Violation> {
        match chunk {
            // Its `Reset` has overtaken this on another lane.
            _ if self.ending.peer_forgot => {}
            Chunk::Reset(_) => self.reset(),
            Chunk::Close(close) => self.closed_by_peer(close)?,
            Chunk::Accept(accept) => self.accepted_by_peer(accept)?,
            _ if self.phase < Phase::Open => return Err(Violation("channel is not open")),
            Chunk::Data(data) if self.phase == Phase::Open => {
                let window = self.config.window;
                self.inbound.store(data.offset.get(), rest, window)?;
            }
            Chunk::Ack(ack) => self.acknowledge(ack.taken.get())?,
            Chunk::Signal(signal) => self.signals.receive(signal)?,
            Chunk::SignalAck(ack) => self.signals.acknowledge(ack)?,
            Chunk::Borrow(borrow) => self.lender.borrow(lane, borrow)?,
            Chunk::Return(back) => self.lender.on(lane).take_back(back.slot.get())?,
            Chunk::Lend(lend) => self.borrower.lend(lane, lend)?,
            Chunk::Recall(recall) => {
                let slot = recall.slot.get() as usize;
                require(slot < SLOTS, "no such slot")?;
                self.borrower.recall(LaneSet::of(lane), slot..slot + 1);
            }
            _ => {}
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
            // A late `Open` has made a second end, so the peer has forgotten the first.
            if from != self.remote {
                self.lose(Error::Reset);
            }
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
            if self.address.is_some() && close.status.get() == Error::Moved.code() {
                self.misdirected = true;
                return Ok(());
            }
            self.remote = close.from.get();
        } else if self.opener && close.from == 0 && close.flags.get() & SEEN != 0 {
            // It refuses a copy of an `Open` that was accepted on another lane.
            return Ok(());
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

    /// The lanes for whose frames it has anything.
    #[inline(always)]
    fn output(&self) -> LaneSet {
        let Route { home, running, .. } = self.route;
        if self.remote == 0 {
            return home.when(self.due.open);
        }
        if self.due.accept {
            return home.when(self.is_provided());
        }
        let streaming = self.due.ack || self.outbound.backlog() > 0 || self.signals.has_output();
        let loans = (self.lender.output() | self.borrower.output()) & running;
        loans | home.when((streaming && self.phase == Phase::Open) || self.has_close())
    }

    /// Bytes of the stream that wait for the lane.
    pub(crate) fn backlog(&self) -> usize {
        self.outbound.backlog()
    }

    /// What it needs now, which the session is taken to know from here on.
    #[inline(always)]
    pub(crate) fn schedule(&mut self) -> Needs {
        let finished = self.phase == Phase::Gone && self.is_quiet();
        self.scheduled = Needs {
            output: self.output().when(!finished),
            commands: self.commands().when(!finished),
            finished,
        };
        self.scheduled
    }

    /// Adds what it can to a frame. `None` means that the frame is full.
    pub(crate) fn transmit(&mut self, lane: usize, frame: &mut Writer<'_>) -> Option<()> {
        if !self.output().has(lane) {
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
            let address = self.address.as_ref().map_or(&[][..], |it| &it.0);
            frame
                .put_with(self.local, &open, address.len())?
                .copy_from_slice(address);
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
        self.borrower.transmit(lane, to, frame)?;
        self.lender.on(lane).transmit(to, frame)?;
        if !self.route.home.has(lane) {
            return Some(());
        }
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

    /// The lanes that have yet to set aside what bulk data needs.
    fn unreserved(&self) -> LaneSet {
        let missing = self.route.running - self.reservation.made - self.reservation.asked;
        missing.when(self.config.reserve && self.phase == Phase::Open)
    }

    /// The lanes for whose devices it has anything.
    #[inline(always)]
    fn commands(&self) -> LaneSet {
        let mapping = (self.unreserved() | self.borrower.commands()).when(!self.postponed);
        (mapping | self.lender.commands(!self.postponed)) & self.route.running
    }

    /// The next work for a lane's device, and its window.
    pub(crate) fn command(&mut self, lane: usize) -> Option<(usize, Command<H::Memory>)> {
        if !self.postponed && self.unreserved().has(lane) {
            self.reservation.asked.set(lane, true);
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
        match self.lender.on(lane).command(!self.postponed, find) {
            None if !self.postponed => {
                let (transfer, command) = self.borrower.command(lane)?;
                Some((SLOTS + transfer, command))
            }
            found => found,
        }
    }

    /// A command has ended. A `Reserve` ends before the next one is asked for.
    pub(crate) fn command_done(&mut self, lane: usize, window: usize, done: Done) {
        self.postponed |= done == Done::Postponed;
        if self.reservation.asked.has(lane) {
            self.reservation.asked.set(lane, false);
            self.reservation.made.set(lane, done == Done::Reserved);
            self.reservation.was_made |= done == Done::Reserved;
            self.postponed |= done != Done::Reserved;
        } else if let Some(transfer) = window.checked_sub(SLOTS) {
            self.borrower.done(lane, transfer, done);
        } else {
            self.lender.on(lane).done(window, done);
            self.wakes.revokers = true;
        }
        self.advance();
    }
}
