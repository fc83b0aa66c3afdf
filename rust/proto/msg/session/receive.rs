// SPDX-License-Identifier: GPL-2.0

//! The chunks that a queue cannot handle alone: those for the session itself, those that open and
//! end channels, and those for channels that are not bound to the queue.

use super::Session;
use crate::proto::gid::Gid;
use crate::proto::msg::channel::{ConnectData, Offer};
use crate::proto::msg::frame::{Chunk, FrameReader, Open, OpenData, ParsedChunk};
use crate::proto::msg::frame::{HAS_DATA, RESERVE, WATCH};
use crate::proto::msg::hello::{KEYS, OPEN_OPTIONS, QUEUES, SHUTDOWN};
use crate::proto::msg::lane::QueueId;
use crate::proto::msg::ports::Announcement;
use crate::proto::msg::queue::{FrameCursor, QueueHandle, StandaloneChunk};
use crate::proto::msg::set::QueueSet;
use crate::proto::msg::{require, Error, Name, Violation, WINDOW_MAX, WINDOW_MIN};
use zerocopy::FromBytes as _;

/// The data in an `Open` that has the flag [`HAS_DATA`]. `rest` follows the fixed members.
fn connect_data(rest: &[u8]) -> Option<&[u8]> {
    let (head, bytes) = OpenData::read_from_prefix(rest).ok()?;
    bytes.get(..head.len.get() as usize)
}

impl<Q: QueueHandle> Session<Q> {
    /// Handles a frame from `cursor` on, up to its end or to a chunk that the queue can handle.
    /// The host then gives the frame back to the queue. After a violation, the host ends the lane.
    pub fn handle_frame(
        &mut self,
        id: QueueId,
        frame: &[u8],
        cursor: &mut FrameCursor,
    ) -> Result<(), Violation> {
        // The report comes first, because this may be the first frame of the lane.
        self.collect_report(id);
        let mut chunks = FrameReader::resume(frame, cursor.remaining.unwrap_or(0));
        while self.is_running(id) {
            if let Some(channel_index) = chunks.peek_channel().and_then(|id| self.table.find(id)) {
                if self.bind_on_chunk(channel_index, id)? {
                    break;
                }
                // The queue had no memory for the channel, so the chunk is dropped.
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

    /// Binds a channel to the queue that has brought a chunk for it. This is how an acceptor learns
    /// the number of the channel's further queues. Returns whether the channel is bound.
    fn bind_on_chunk(&mut self, channel_index: usize, id: QueueId) -> Result<bool, Violation> {
        let info = self.table.info(channel_index);
        if !info.uses_queue(id.number) {
            let may_learn = info.queue_number == 0 && !info.is_opener;
            require(may_learn, "channel on another's queue")?;
            self.set_queue_number(channel_index, id.number);
            self.reroute(channel_index);
        }
        Ok(self.with_queue(id, |queue| queue.find(info.id).is_some()) == Some(true))
    }

    fn dispatch(&mut self, id: QueueId, parsed: &ParsedChunk<'_>) -> Result<(), Violation> {
        match &parsed.chunk {
            Chunk::Ports(head) => self.handle_peer_ports(Announcement::parse(head, parsed.rest)?),
            Chunk::Down(down) => self.handle_peer_down(down),
            Chunk::Goodbye(goodbye) => self.handle_goodbye(id, goodbye),
            Chunk::Speed(speed) => {
                require(self.peer.has_feature(QUEUES), "unknown kind of chunk")?;
                if let Some(lane) = self.lane_mut(id.lane.into()) {
                    lane.speed.peer_speed = speed.bytes_per_ms.get();
                    lane.speed.age_ticks = 0;
                }
            }
            Chunk::Open(open) => self.handle_open(id, parsed, open)?,
            // A `Reset` carries its sender's ID, and is never answered.
            Chunk::Reset(_) => {
                if let Some(channel_index) = self.table.find_by_remote_id(parsed.channel) {
                    self.handle_control_chunk(channel_index, id, parsed)?;
                }
            }
            _ => match self.table.find(parsed.channel) {
                Some(channel_index) => self.handle_control_chunk(channel_index, id, parsed)?,
                None => self.answer(id, StandaloneChunk::Reset(parsed.channel))?,
            },
        }
        Ok(())
    }

    /// Answers a chunk for which there is no channel. Too many unsent answers are a violation. A
    /// lack of memory fails the queue too, but is not the peer's fault.
    fn answer(&self, id: QueueId, answer: StandaloneChunk) -> Result<(), Violation> {
        let pushed = self.with_queue(id, |queue| queue.push_standalone(answer));
        let is_flooded = pushed == Some(Err(Error::Protocol));
        require(!is_flooded, "too many unknown channels")
    }

    /// Handles an `Accept`, a `Close` or a `Reset`.
    fn handle_control_chunk(
        &mut self,
        channel_index: usize,
        id: QueueId,
        parsed: &ParsedChunk<'_>,
    ) -> Result<(), Violation> {
        let chunk = &parsed.chunk;
        let info = self.table.info(channel_index);
        let queue = QueueSet::of(id.index()).only_if(info.uses_queue(id.number));
        let handled = self.with_channel(channel_index, |channel| {
            let result = channel.handle_control_chunk(queue, chunk, parsed.rest);
            (result, channel.remote_id(), channel.misdirected_address())
        });
        let Some((result, remote_id, misdirected_address)) = handled else {
            // The entry is an offer, which the peer has withdrawn by a `Reset`.
            self.table.remove(channel_index);
            return Ok(());
        };
        self.table.set_remote_id(channel_index, remote_id);
        if misdirected_address.is_some() {
            self.table.push_host_task(channel_index);
        }
        // Only an open channel may move to its further queue.
        if matches!(chunk, Chunk::Accept(_)) && info.queue_number != 0 {
            self.reroute(channel_index);
        }
        result
    }

    /// Records an offer for the host, or refuses it. The `Open` may be a retransmission.
    #[inline(never)] // Limits the stack.
    fn handle_open(
        &mut self,
        id: QueueId,
        parsed: &ParsedChunk<'_>,
        open: &Open,
    ) -> Result<(), Violation> {
        let remote_id = parsed.channel;
        let address = parsed.rest.first_chunk().copied().map(Gid);
        let has_option = |flag| open.flags.get() & flag != 0 && self.peer.has_feature(OPEN_OPTIONS);
        let mut data = &[][..];
        if has_option(HAS_DATA) {
            data = connect_data(parsed.rest).ok_or(Violation("truncated connect data"))?;
        }
        let offer = Offer {
            data: ConnectData::new(data).ok_or(Violation("oversized connect data"))?,
            is_watch: has_option(WATCH),
            service: Name::from_padded(&open.service).ok_or(Violation("bad service name"))?,
            address: address.filter(|address| !address.is_zero()),
            remote_id,
            window: open.window.get(),
            // The service is not asked about a watch, which must therefore cost little.
            reserve: open.flags.get() & RESERVE != 0 && !has_option(WATCH),
            supports_rewind: self.peer.has_feature(KEYS),
            supports_shutdown: self.peer.has_feature(SHUTDOWN),
        };
        require(remote_id != 0, "channel without an ID")?;
        let in_range = (WINDOW_MIN..=WINDOW_MAX).contains(&offer.window);
        require(in_range, "window out of range")?;
        let channel_index = match self.table.find_by_remote_id(remote_id) {
            Some(channel_index) => Ok(channel_index),
            None => self.check_room().and_then(|()| self.table.add_offer(offer)),
        };
        match channel_index.map(|channel_index| self.table.pending_offer(channel_index)) {
            Ok(Some(pending)) => pending.queues[usize::from(id.lane)] = Some(id.number),
            // The offer has already become a channel.
            Ok(None) => {}
            Err(error) => self.answer(id, StandaloneChunk::RefuseOpen(remote_id, error.code()))?,
        }
        Ok(())
    }
}
