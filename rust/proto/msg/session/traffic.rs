// SPDX-License-Identifier: GPL-2.0

//! A session's frames and device work. A lane that has been told to stop gets none.

use super::{Handle, LaneId, Outgoing, Session};
use crate::proto::gid::Gid;
use crate::proto::msg::channel::Offer;
use crate::proto::msg::dma::{Command, Done};
use crate::proto::msg::frame::{Chunk, Open, Parsed, Reader, Writer, RESERVE};
use crate::proto::msg::lane_set::LaneSet;
use crate::proto::msg::ports::Announcement;
use crate::proto::msg::table::{place_of, Occupant};
use crate::proto::msg::{require, Error, Host, Name, Violation, WINDOW_MAX, WINDOW_MIN};

/// One of the windows of one channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The channel's place in its session, a small number. It is not reused while a window is busy.
    pub place: u16,
    /// Below [`WINDOWS`](crate::proto::msg::dma::WINDOWS).
    pub index: u8,
}

/// What a session has for a lane, as flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted(pub u32);

impl Wanted {
    /// Call [`Session::transmit`].
    pub const FRAME: u32 = 1;
    /// Call [`Session::command`].
    pub const COMMAND: u32 = 2;
    /// Call [`Session::drained`] if that holds, and [`Session::standing`].
    pub const STANDING: u32 = 4;

    /// Whether it has that flag.
    pub fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }
}

impl<C: Handle> Session<C> {
    /// Handles a frame, whose buffer must be posted again before the lane's next frame is sent.
    ///
    /// A violation ends the lane.
    pub fn receive(&mut self, id: LaneId, frame: &[u8]) -> Result<(), Violation> {
        let lane = id.index();
        let Some(slot) = self.slots[lane].as_mut().filter(|_| self.running.has(lane)) else {
            return Ok(());
        };
        let (header, mut chunks) = Reader::new(frame)?;
        slot.lane.receive(&header)?;
        if slot.lane.traffic.received == 1 {
            self.lane_heard(lane);
        }
        self.hear();
        while let Some(parsed) = chunks.chunk()?.filter(|_| self.running.has(lane)) {
            self.note_traffic();
            self.dispatch(lane, &parsed, &mut chunks)?;
        }
        require(!self.notices.is_full(), "too many unknown channels")
    }

    /// Handles a chunk, and under the same lock any data for its channel that follows.
    #[inline(always)]
    fn dispatch(
        &mut self,
        lane: usize,
        parsed: &Parsed<'_>,
        more: &mut Reader<'_>,
    ) -> Result<(), Violation> {
        let place = match &parsed.chunk {
            Chunk::Ports(_) | Chunk::Down(_) | Chunk::Goodbye(_) => return self.heed(lane, parsed),
            Chunk::Open(open) => return self.offered(lane, parsed, open),
            Chunk::Reset(_) => self.table.find_remote(parsed.channel),
            _ => self.table.find(parsed.channel),
        };
        let Some(place) = place else {
            let is_answered = !matches!(parsed.chunk, Chunk::Reset(_));
            let lanes = LaneSet::of(lane).when(is_answered);
            self.notices.forgotten(parsed.channel, lanes);
            return Ok(());
        };
        match parsed.chunk {
            Chunk::Data(_) | Chunk::Ack(_) => self.follow(place, lane),
            Chunk::Close(close) => self.has_misdirected |= close.status == Error::Moved.code(),
            _ => {}
        }
        let result = self.at(place, |channel| {
            channel.receive(lane, &parsed.chunk, parsed.rest)?;
            let data = matches!(parsed.chunk, Chunk::Ack(_)).then(|| more.data_for(parsed.channel));
            data.flatten()
                .map_or(Ok(()), |it| channel.receive(lane, &it.chunk, it.rest))
        });
        // The peer has given up an offer.
        if self.table.offer(place).is_some() {
            self.table.remove(place);
        }
        result.unwrap_or(Ok(()))
    }

    /// Handles a chunk that is for the session itself.
    #[cold]
    fn heed(&mut self, lane: usize, parsed: &Parsed<'_>) -> Result<(), Violation> {
        match &parsed.chunk {
            Chunk::Ports(head) => self.peer_announced(Announcement::parse(head, parsed.rest)?),
            Chunk::Down(down) => self.peer_dropped(down),
            Chunk::Goodbye(goodbye) => self.peer_parted(lane, goodbye),
            _ => {}
        }
        Ok(())
    }

    #[cold]
    fn offered(&mut self, lane: usize, parsed: &Parsed<'_>, open: &Open) -> Result<(), Violation> {
        let (from, address) = (parsed.channel, parsed.rest.first_chunk().copied().map(Gid));
        let offer = Offer {
            service: Name::from_padded(&open.service).ok_or(Violation("bad service name"))?,
            address: address.filter(|it| !it.is_zero()),
            from,
            window: open.window.get(),
            reserve: open.flags.get() & RESERVE != 0,
        };
        require(from != 0, "channel without an ID")?;
        let in_range = (WINDOW_MIN..=WINDOW_MAX).contains(&offer.window);
        require(in_range, "window out of range")?;
        let place = self.table.find_remote(from).or_else(|| {
            let place = place_of(self.table.allot()?);
            self.table.replace(place, Occupant::Offered(offer));
            self.table.notes(place).remote = from;
            Some(place)
        });
        match place {
            Some(place) if self.table.offer(place).is_none() => {}
            Some(place) => self.table.notes(place).home.set(lane, true),
            None => self
                .notices
                .refused(from, Error::TooManyChannels, LaneSet::of(lane)),
        }
        Ok(())
    }

    /// A send has completed, and with it `all` of the lane's frames that were to be confirmed.
    pub fn sent(&mut self, id: LaneId, all: bool) {
        if let Some(slot) = self.slot(id.index()) {
            slot.lane.sent(all);
        }
    }

    #[inline(always)]
    fn has_frame(&self, index: usize) -> bool {
        let Some(slot) = self.slots[index]
            .as_ref()
            .filter(|_| self.running.has(index))
        else {
            return false;
        };
        let lane = &slot.lane;
        if !lane.may_send() {
            return false;
        }
        if lane.must_send() || slot.due.is_any() || self.notices.lanes.has(index) {
            return true;
        }
        !self.queues[index].output.waiting.is_empty()
            && (lane.is_worth_sending(0) || lane.is_worth_sending(self.next_backlog(index)))
    }

    /// The bytes that the channel whose turn it is has for a lane.
    #[inline(never)]
    fn next_backlog(&self, lane: usize) -> usize {
        let next = self.queues[lane].output.next();
        let channel = next.and_then(|place| self.table.channel(place));
        channel.map_or(0, |channel| channel.with(|it| it.backlog()))
    }

    /// The lanes that have been offered and are not down.
    pub fn lanes(&self) -> LaneSet {
        self.standing
    }

    /// What one of them has to do, other than for a completion.
    #[inline]
    pub fn wanted(&self, lane: usize) -> Wanted {
        let Some(slot) = self.slots[lane].as_ref().filter(|_| self.running.has(lane)) else {
            return Wanted(u32::from(self.standing.has(lane)) * Wanted::STANDING);
        };
        Wanted(
            (u32::from(self.has_frame(lane)) * Wanted::FRAME)
                | (u32::from(!self.queues[lane].commands.waiting.is_empty()) * Wanted::COMMAND)
                | (u32::from(slot.lane.pulse.has_stopped()) * Wanted::STANDING),
        )
    }

    /// Fills a lane's next frame, if one is to go now. Channels take turns at going first.
    pub fn transmit(&mut self, id: LaneId, buffer: &mut [u8]) -> Option<Outgoing> {
        let lane = id.index();
        if !self.has_frame(lane) {
            return None;
        }
        let mut frame = self.slot(lane)?.lane.start(buffer);
        let mut has_room = self.transmit_own(lane, &mut frame).is_some();
        let mut turns = self.queues[lane].output.waiting;
        let mut last = self.queues[lane].output.last;
        let first = turns.after(last);
        while let Some(place) = turns.after(last).filter(|_| has_room) {
            turns.set(place, false);
            last = place;
            has_room = self.at(place, |it| it.transmit(lane, &mut frame)) != Some(None);
        }
        self.queues[lane].output.last = first.unwrap_or(last);
        if !frame.is_empty() {
            self.note_traffic();
        }
        let lane = &mut self.slot(lane)?.lane;
        (!frame.is_empty() || lane.must_send()).then(|| lane.finish(frame))
    }

    /// Adds the chunks that come from no channel. `None` means that the frame is full.
    fn transmit_own(&mut self, lane: usize, frame: &mut Writer<'_>) -> Option<()> {
        self.notices.transmit(lane, frame)?;
        let due = &mut self.slots[lane].as_mut()?.due;
        if !due.is_any() {
            return Some(());
        }
        due.transmit_downs(frame)?;
        if due.ports {
            self.contact.own.transmit(frame)?;
            due.ports = false;
        }
        if let Some(goodbye) = due.goodbye {
            frame.put(0, &goodbye)?;
            due.goodbye = None;
        }
        Some(())
    }

    /// The next work for a lane's device. Report its end with [`Self::command_done`]: at once for
    /// `Reserve` and `Lend`, and for anything that could not be started.
    pub fn command(&mut self, id: LaneId) -> Option<(Window, Command<<C::Host as Host>::Memory>)> {
        let lane = Some(id.index()).filter(|&lane| self.running.has(lane))?;
        while let Some(place) = self.queues[lane].commands.next() {
            self.queues[lane].commands.last = place;
            if let Some((index, command)) = self.at(place, |it| it.command(lane))? {
                self.note_traffic();
                let (place, index) = (place as u16, index as u8);
                return Some((Window { place, index }, command));
            }
        }
        None
    }

    /// A command has ended.
    pub fn command_done(&mut self, id: LaneId, window: Window, done: Done) {
        if let (Done::Moved(len), Some(slot)) = (done, self.slot(id.index())) {
            slot.lane.moved(len);
        }
        self.at(window.place.into(), |channel| {
            channel.command_done(id.index(), window.index.into(), done);
        });
    }
}
