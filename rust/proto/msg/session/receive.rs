// SPDX-License-Identifier: GPL-2.0

//! The chunks that a queue leaves to its session: those of the session itself, those that open and
//! end channels, and those for channels that the queue does not have.

use super::Session;
use crate::proto::gid::Gid;
use crate::proto::msg::channel::Offer;
use crate::proto::msg::frame::{is_for_session, Chunk, FrameReader, Open, ParsedChunk, RESERVE};
use crate::proto::msg::hello::{KEYS, QUEUES};
use crate::proto::msg::lane::QueueId;
use crate::proto::msg::ports::Announcement;
use crate::proto::msg::queue::{FrameCursor, QueueHandle, StandaloneChunk};
use crate::proto::msg::set::QueueSet;
use crate::proto::msg::{require, Error, Name, Violation, WINDOW_MAX, WINDOW_MIN};

impl<Q: QueueHandle> Session<Q> {
    /// Goes on with a frame at which a queue has stopped, until the queue can have it back.
    ///
    /// A violation ends the lane.
    pub fn handle_frame(
        &mut self,
        id: QueueId,
        frame: &[u8],
        cursor: &mut FrameCursor,
    ) -> Result<(), Violation> {
        self.collect_report(id);
        let mut chunks = FrameReader::resume(frame, cursor.remaining.unwrap_or(0));
        while self.is_running(id) {
            let for_channel = chunks.peek().filter(|&(kind, _)| !is_for_session(kind));
            if let Some(channel_index) =
                for_channel.and_then(|(_, channel)| self.table.find(channel))
            {
                if self.bind_on_chunk(channel_index, id)? {
                    break;
                }
                chunks.next_chunk()?;
            } else if let Some(parsed) = chunks.next_chunk()? {
                self.dispatch(id, &parsed)?;
            } else {
                break;
            }
        }
        cursor.remaining = Some(chunks.remaining());
        Ok(())
    }

    /// A chunk for a channel has come on a queue. Returns whether the queue has that channel now.
    fn bind_on_chunk(&mut self, channel_index: usize, id: QueueId) -> Result<bool, Violation> {
        let notes = self.table.info(channel_index);
        if id.number != 0 && id.number != notes.queue_number {
            require(
                notes.queue_number == 0 && !notes.is_opener,
                "channel on another's queue",
            )?;
            self.set_queue_number(channel_index, id.number);
            self.reroute(channel_index);
        }
        // A queue that had no memory for the channel has been stopped.
        Ok(self.with_queue(id, |queue| queue.is_bound(notes.id)) == Some(true))
    }

    fn dispatch(&mut self, id: QueueId, parsed: &ParsedChunk<'_>) -> Result<(), Violation> {
        let features = self.peer.features.unwrap_or(0);
        let channel_index = match &parsed.chunk {
            Chunk::Ports(head) => {
                self.handle_peer_ports(Announcement::parse(head, parsed.rest)?);
                return Ok(());
            }
            Chunk::Down(down) => {
                self.handle_peer_down(down);
                return Ok(());
            }
            Chunk::Goodbye(goodbye) => {
                self.handle_goodbye(id, goodbye);
                return Ok(());
            }
            Chunk::Speed(speed) => {
                require(features & QUEUES != 0, "unknown kind of chunk")?;
                if let Some(lane) = self.lane_mut(id.lane.into()) {
                    (lane.speed.peer_speed, lane.speed.age_ticks) = (speed.bytes_per_ms.get(), 0);
                }
                return Ok(());
            }
            Chunk::Open(open) => return self.handle_open(id, parsed, open),
            Chunk::Reset(_) => self.table.find_by_remote_id(parsed.channel),
            _ => self.table.find(parsed.channel),
        };
        match channel_index {
            Some(channel_index) => self.handle_control_chunk(channel_index, id, &parsed.chunk),
            None if matches!(parsed.chunk, Chunk::Reset(_)) => Ok(()),
            None => self.push_standalone(id, StandaloneChunk::Reset(parsed.channel)),
        }
    }

    /// A lack of memory fails the queue, but is not the peer's fault.
    fn push_standalone(&self, id: QueueId, notice: StandaloneChunk) -> Result<(), Violation> {
        let noted = self.with_queue(id, |queue| queue.push_standalone(notice));
        require(
            noted != Some(Err(Error::Protocol)),
            "too many unknown channels",
        )
    }

    fn handle_control_chunk(
        &mut self,
        channel_index: usize,
        id: QueueId,
        chunk: &Chunk,
    ) -> Result<(), Violation> {
        let is_own = id.number == 0 || id.number == self.table.info(channel_index).queue_number;
        let queue = QueueSet::of(id.index()).only_if(is_own);
        let handled = self.with_channel(channel_index, |channel| {
            let result = channel.handle_control_chunk(queue, chunk);
            (
                result,
                channel.remote_id(),
                channel.misdirected_address().is_some(),
            )
        });
        let Some((result, remote, is_misdirected)) = handled else {
            // The peer has given up an offer.
            self.table.remove(channel_index);
            return Ok(());
        };
        self.table.set_remote_id(channel_index, remote);
        if is_misdirected {
            self.table.push_host_task(channel_index);
        }
        // It may have been waiting to open, in order to move to its CPU's queue.
        if matches!(chunk, Chunk::Accept(_)) && self.table.info(channel_index).queue_number != 0 {
            self.reroute(channel_index);
        }
        result
    }

    fn handle_open(
        &mut self,
        id: QueueId,
        parsed: &ParsedChunk<'_>,
        open: &Open,
    ) -> Result<(), Violation> {
        let (from, address) = (parsed.channel, parsed.rest.first_chunk().copied().map(Gid));
        let offer = Offer {
            service: Name::from_padded(&open.service).ok_or(Violation("bad service name"))?,
            address: address.filter(|it| !it.is_zero()),
            remote_id: from,
            window: open.window.get(),
            reserve: open.flags.get() & RESERVE != 0,
            supports_rewind: self.peer.features.is_some_and(|it| it & KEYS != 0),
        };
        require(from != 0, "channel without an ID")?;
        let in_range = (WINDOW_MIN..=WINDOW_MAX).contains(&offer.window);
        require(in_range, "window out of range")?;
        let channel_index = match self.table.find_by_remote_id(from) {
            Some(channel_index) => Ok(channel_index),
            None => self.check_room().and_then(|()| self.table.add_offer(offer)),
        };
        match channel_index.map(|channel_index| self.table.pending_offer(channel_index)) {
            Ok(Some(pending)) => pending.queues[usize::from(id.lane)] = Some(id.number),
            Ok(None) => {}
            Err(why) => self.push_standalone(id, StandaloneChunk::RefuseOpen(from, why.code()))?,
        }
        Ok(())
    }
}
