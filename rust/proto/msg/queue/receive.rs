// SPDX-License-Identifier: GPL-2.0

//! A queue's completions: frames, and the end of its device's work.

use super::{MemoryOf, Queue, SendContext, StandaloneChunk};
use crate::proto::msg::channel::{
    Channel, ChannelCallbacks, ChannelHandle, ChunkAction, FastReceive, IncomingMessage, Record,
    Verdict,
};
use crate::proto::msg::device::{QueueDevice, WorkResult, WorkToken};
use crate::proto::msg::frame::{
    is_for_session, Ack, Bulk, Chunk, Data, FrameReader, ParsedChunk, PROBE,
};
use crate::proto::msg::{channel_index_of, require, Host, Violation};

/// How far a frame has been handled.
#[derive(Clone, Copy, Default)]
pub struct FrameCursor {
    /// Its bytes that are left, once its header has been read.
    pub(crate) remaining: Option<usize>,
}

impl FrameCursor {
    /// Whether nothing is left of the frame.
    pub fn is_at_end(&self) -> bool {
        self.remaining == Some(0)
    }
}

/// A message for an atomic channel, which is delivered from the receive buffer.
///
/// The host calls the client, and answers with [`Queue::answer_direct`].
pub struct DirectDelivery<'a, C: ChannelHandle> {
    /// Whose it is.
    pub channel: C,
    /// The right to call the client.
    pub callbacks: ChannelCallbacks<C::Host>,
    /// What it is.
    pub message: IncomingMessage,
    /// The bytes of its record.
    pub record: &'a [u8],
}

/// What the host has to do, with no lock held, before it goes on with a frame.
pub enum ReceiveAction<'a, C: ChannelHandle> {
    /// Nothing: the frame's buffer can be posted again.
    Done,
    /// Deliver a message.
    Deliver(DirectDelivery<'a, C>),
    /// Call [`Session::handle_frame`](crate::proto::msg::session::Session::handle_frame), from a thread.
    CallSession,
}

/// Gives a channel the next chunk and any more that follow for it. Returns the last one's bytes too.
fn receive_run<'a, H: Host>(
    channel: &mut Channel<H>,
    index: usize,
    device: &mut impl QueueDevice<H::Memory>,
    chunks: &mut FrameReader<'a>,
) -> Result<(ChunkAction<H>, &'a [u8]), Violation> {
    let id = channel.local_id();
    loop {
        // The common kinds are spared the detour through `Chunk`.
        let (sequel, rest) = if let Some((_, ack, _, next)) = chunks.next_if::<Ack>() {
            *chunks = next;
            (
                channel.handle_chunk(index, device, &Chunk::Ack(ack), &[])?,
                &[][..],
            )
        } else if let Some((_, data, rest, next)) = chunks.next_if::<Data>() {
            *chunks = next;
            (
                channel.handle_chunk(index, device, &Chunk::Data(data), rest)?,
                rest,
            )
        } else if let Some((_, bulk, rest, next)) = chunks.next_if::<Bulk>() {
            *chunks = next;
            (
                channel.handle_chunk(index, device, &Chunk::Bulk(bulk), rest)?,
                rest,
            )
        } else {
            (receive_other(channel, index, device, chunks)?, &[][..])
        };
        let is_next = |(kind, to)| to == id && !is_for_session(kind);
        if !matches!(sequel, ChunkAction::None) || !chunks.peek().is_some_and(is_next) {
            channel.finish_chunks(index, device);
            return Ok((sequel, rest));
        }
    }
}

fn receive_other<H: Host>(
    channel: &mut Channel<H>,
    index: usize,
    device: &mut impl QueueDevice<H::Memory>,
    chunks: &mut FrameReader<'_>,
) -> Result<ChunkAction<H>, Violation> {
    let receive = |it: ParsedChunk<'_>| channel.handle_chunk(index, device, &it.chunk, it.rest);
    chunks.next_chunk()?.map_or(Ok(ChunkAction::None), receive)
}

impl<C: ChannelHandle> Queue<C> {
    /// A poller is at work, and will transmit when it has finished.
    pub fn start_polling(&mut self) {
        self.is_polling = true;
    }

    /// The poller has finished, and has posted so many receive buffers again.
    pub fn end_polling(&mut self, reposted: u16) {
        self.is_polling = false;
        self.credits.on_reposted(reposted);
    }

    fn handle_header<'a>(&mut self, frame: &'a [u8]) -> Result<FrameReader<'a>, Violation> {
        let (header, chunks) = FrameReader::new(frame)?;
        require(header.version == self.version, "frame of another version")?;
        let in_sequence = header.sequence == self.traffic.received as u16;
        require(in_sequence, "frame out of sequence")?;
        self.credits.handle_header(&header)?;
        self.traffic.received += 1;
        self.liveness.on_frame_received(header.flags & PROBE != 0);
        (self.burst, self.report.has_frames) = (0, true);
        self.has_report |= self.reports_next_frame;
        Ok(chunks)
    }

    /// Handles a frame from `cursor` on, as far as it can. A violation ends the lane.
    pub fn handle_frame<'a, D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        frame: &'a [u8],
        cursor: &mut FrameCursor,
        device: &mut D,
    ) -> Result<ReceiveAction<'a, C>, Violation> {
        let chunks = match cursor.remaining {
            _ if !self.is_running => return Ok(ReceiveAction::Done),
            None => self.handle_header(frame)?,
            Some(left) => FrameReader::resume(frame, left),
        };
        match self.handle_lone_message(&chunks) {
            Some(step) => {
                cursor.remaining = Some(0);
                Ok(step)
            }
            None => self.handle_chunks(chunks, cursor, device),
        }
    }

    /// Takes what is left of a frame, if that is one plain message and its channel is calm.
    fn handle_lone_message<'a>(
        &mut self,
        chunks: &FrameReader<'a>,
    ) -> Option<ReceiveAction<'a, C>> {
        let data = chunks.lone_data()?;
        let len = Record::plain_len(data.bytes)?;
        let member = self.channels.get(channel_index_of(data.channel))?;
        let channel = member
            .channel
            .as_ref()
            .filter(|_| member.id == data.channel)?;
        let step = match channel.with(|it| it.handle_lone_message(self.index, &data))? {
            FastReceive::Stored => ReceiveAction::Done,
            FastReceive::Deliver(callbacks) => ReceiveAction::Deliver(DirectDelivery {
                channel: channel.clone(),
                callbacks,
                message: IncomingMessage {
                    len,
                    bulk_len: 0,
                    request: 0,
                    reply_room: 0,
                },
                record: data.bytes,
            }),
        };
        self.note_traffic();
        Some(step)
    }

    /// Answers [`ReceiveAction::Deliver`]. Returns the channel if it needs attention, as from
    /// [`Self::next_needing_host`].
    pub fn answer_direct(
        &mut self,
        direct: DirectDelivery<'_, C>,
        verdict: Verdict<()>,
    ) -> Option<C> {
        let (id, needs) = direct.channel.with(|channel| {
            channel.answer_direct(verdict, &direct.message, direct.record, direct.callbacks);
            (
                channel.local_id(),
                channel.poll_queue_needs(self.index, true),
            )
        });
        // The channel may have left during the callback.
        if let Some(channel_index) = self.find(id) {
            self.schedule(channel_index, needs.urgency);
        }
        needs.needs_host.then_some(direct.channel)
    }

    fn handle_chunks<'a, D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        mut chunks: FrameReader<'a>,
        cursor: &mut FrameCursor,
        device: &mut D,
    ) -> Result<ReceiveAction<'a, C>, Violation> {
        while chunks.remaining() > 0 {
            self.note_traffic();
            let next = chunks.peek().filter(|&(kind, _)| !is_for_session(kind));
            let Some(channel_index) = next.and_then(|(_, id)| self.find(id)) else {
                cursor.remaining = Some(chunks.remaining());
                return Ok(ReceiveAction::CallSession);
            };
            let visited = self.with_channel(channel_index, device, |channel, index, device| {
                receive_run(channel, index, device, &mut chunks)
            });
            let Some((result, urgency, _)) = visited else {
                break;
            };
            self.schedule(channel_index, urgency);
            match result? {
                (ChunkAction::None, _) => {}
                (ChunkAction::RefuseBorrow(to, lend), _) => {
                    let noted = self.push_standalone(StandaloneChunk::RefuseBorrow(
                        to,
                        lend.slot,
                        lend.status.get(),
                    ));
                    require(noted.is_ok(), "too many requests for loans")?;
                }
                (ChunkAction::Deliver(callbacks, message), record) => {
                    cursor.remaining = Some(chunks.remaining());
                    let channel = self
                        .channels
                        .get(channel_index)
                        .and_then(|it| it.channel.clone());
                    return Ok(channel.map_or(ReceiveAction::Done, |channel| {
                        ReceiveAction::Deliver(DirectDelivery {
                            channel,
                            callbacks,
                            message,
                            record,
                        })
                    }));
                }
            }
        }
        Ok(ReceiveAction::Done)
    }

    /// A send has completed, and with it all before it.
    pub fn handle_send_completion<D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        receipt: SendContext,
        device: &D,
    ) {
        if self.liveness.on_send_completed(receipt.needs_completion) {
            self.burst = 0;
        }
        let before = core::mem::replace(&mut self.timed_bytes[1], receipt.timed_bytes);
        if before != receipt.timed_bytes {
            self.meter
                .on_completed(receipt.timed_bytes.wrapping_sub(before), device);
        }
        self.may_retry = true;
    }

    /// Work that a channel gave the device has ended.
    pub fn handle_completion<D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        token: WorkToken,
        done: WorkResult,
        device: &mut D,
    ) {
        if let WorkResult::Transferred(len) = done {
            self.traffic.bulk_bytes += u64::from(len);
            self.liveness.on_peer_activity();
            self.meter.on_completed(len, device);
            self.note_traffic();
        }
        let (channel_index, is_running) = (token.channel_index.into(), self.is_running);
        let visited = self.with_channel(channel_index, device, |channel, index, device| {
            channel.handle_completion(index, token.job, done);
            if is_running {
                channel.post_pending_work(index, device);
            }
        });
        self.schedule(channel_index, visited.map(|it| it.1).unwrap_or_default());
        self.may_retry = true;
    }

    /// The device has more room or more MRs, with no completion that says so.
    pub fn on_device_room(&mut self) {
        self.may_retry = true;
    }
}
