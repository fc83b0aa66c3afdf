// SPDX-License-Identifier: GPL-2.0

//! The chunks that a queue leaves to its session: those of the session itself, those that open and
//! end channels, and those for channels that the queue does not have.

use super::Session;
use crate::proto::gid::Gid;
use crate::proto::msg::channel::Offer;
use crate::proto::msg::frame::{is_for_session, Chunk, Open, Parsed, Reader, RESERVE};
use crate::proto::msg::hello::{KEYS, QUEUES};
use crate::proto::msg::lane::QueueId;
use crate::proto::msg::ports::Announcement;
use crate::proto::msg::queue::{Cursor, Notice, QueueHandle};
use crate::proto::msg::set::QueueSet;
use crate::proto::msg::{require, Error, Name, Violation, WINDOW_MAX, WINDOW_MIN};

impl<Q: QueueHandle> Session<Q> {
    /// Goes on with a frame at which a queue has stopped, until the queue can have it back.
    ///
    /// A violation ends the lane.
    pub fn receive(
        &mut self,
        id: QueueId,
        frame: &[u8],
        cursor: &mut Cursor,
    ) -> Result<(), Violation> {
        self.poll_queue(id);
        let mut chunks = Reader::resume(frame, cursor.left.unwrap_or(0));
        while self.is_running(id) {
            let for_channel = chunks.peek().filter(|&(kind, _)| !is_for_session(kind));
            if let Some(place) = for_channel.and_then(|(_, channel)| self.table.find(channel)) {
                if self.admit(place, id)? {
                    break;
                }
                chunks.chunk()?;
            } else if let Some(parsed) = chunks.chunk()? {
                self.dispatch(id, &parsed)?;
            } else {
                break;
            }
        }
        cursor.left = Some(chunks.left());
        Ok(())
    }

    /// A chunk for a channel has come on a queue. Returns whether the queue has that channel now.
    fn admit(&mut self, place: usize, id: QueueId) -> Result<bool, Violation> {
        let notes = self.table.notes(place);
        if id.number != 0 && id.number != notes.number {
            require(
                notes.number == 0 && !notes.opener,
                "channel on another's queue",
            )?;
            self.set_number(place, id.number);
            self.reroute(place);
        }
        // A queue that had no memory for the channel has been stopped.
        Ok(self.with_queue(id, |queue| queue.has(notes.id)) == Some(true))
    }

    fn dispatch(&mut self, id: QueueId, parsed: &Parsed<'_>) -> Result<(), Violation> {
        let features = self.contact.features.unwrap_or(0);
        let place = match &parsed.chunk {
            Chunk::Ports(head) => {
                self.peer_announced(Announcement::parse(head, parsed.rest)?);
                return Ok(());
            }
            Chunk::Down(down) => {
                self.peer_dropped(down);
                return Ok(());
            }
            Chunk::Goodbye(goodbye) => {
                self.peer_parted(id, goodbye);
                return Ok(());
            }
            Chunk::Speed(speed) => {
                require(features & QUEUES != 0, "unknown kind of chunk")?;
                if let Some(lane) = self.lane_mut(id.lane.into()) {
                    (lane.speed.peer, lane.speed.age) = (speed.bytes_per_ms.get(), 0);
                }
                return Ok(());
            }
            Chunk::Open(open) => return self.offered(id, parsed, open),
            Chunk::Reset(_) => self.table.find_remote(parsed.channel),
            _ => self.table.find(parsed.channel),
        };
        match place {
            Some(place) => self.receive_control(place, id, &parsed.chunk),
            None if matches!(parsed.chunk, Chunk::Reset(_)) => Ok(()),
            None => self.notify(id, Notice::Reset(parsed.channel)),
        }
    }

    /// A lack of memory fails the queue, but is not the peer's fault.
    fn notify(&self, id: QueueId, notice: Notice) -> Result<(), Violation> {
        let noted = self.with_queue(id, |queue| queue.notify(notice));
        require(
            noted != Some(Err(Error::Protocol)),
            "too many unknown channels",
        )
    }

    fn receive_control(
        &mut self,
        place: usize,
        id: QueueId,
        chunk: &Chunk,
    ) -> Result<(), Violation> {
        let is_own = id.number == 0 || id.number == self.table.notes(place).number;
        let queue = QueueSet::of(id.index()).when(is_own);
        let handled = self.at(place, |channel| {
            let result = channel.receive_control(queue, chunk);
            (result, channel.remote(), channel.misdirected().is_some())
        });
        let Some((result, remote, is_misdirected)) = handled else {
            // The peer has given up an offer.
            self.table.remove(place);
            return Ok(());
        };
        self.table.set_remote(place, remote);
        if is_misdirected {
            self.table.add_chore(place);
        }
        // It may have been waiting to open, in order to move to its CPU's queue.
        if matches!(chunk, Chunk::Accept(_)) && self.table.notes(place).number != 0 {
            self.reroute(place);
        }
        result
    }

    fn offered(&mut self, id: QueueId, parsed: &Parsed<'_>, open: &Open) -> Result<(), Violation> {
        let (from, address) = (parsed.channel, parsed.rest.first_chunk().copied().map(Gid));
        let offer = Offer {
            service: Name::from_padded(&open.service).ok_or(Violation("bad service name"))?,
            address: address.filter(|it| !it.is_zero()),
            from,
            window: open.window.get(),
            reserve: open.flags.get() & RESERVE != 0,
            rewinds: self.contact.features.is_some_and(|it| it & KEYS != 0),
        };
        require(from != 0, "channel without an ID")?;
        let in_range = (WINDOW_MIN..=WINDOW_MAX).contains(&offer.window);
        require(in_range, "window out of range")?;
        let place = match self.table.find_remote(from) {
            Some(place) => Ok(place),
            None => self.check_room().and_then(|()| self.table.add_offer(offer)),
        };
        match place.map(|place| self.table.pending(place)) {
            Ok(Some(pending)) => pending.queues[usize::from(id.lane)] = Some(id.number),
            Ok(None) => {}
            Err(why) => self.notify(id, Notice::Refusal(from, why.code()))?,
        }
        Ok(())
    }
}
