// SPDX-License-Identifier: GPL-2.0

//! A queue's completions: of received frames, of sends, and of its channels' work on the device.
//!
//! The queue may have to stop in the middle of a frame, so that the host can drop the queue's lock
//! and call a client or the session. A [`FrameCursor`] records where to continue.

use super::{MemoryOf, Queue, SendContext, StandaloneChunk};
use crate::proto::msg::channel::{
    Channel, ChannelCallbacks, ChannelHandle, ChunkAction, FastReceive, IncomingMessage, Record,
    Verdict,
};
use crate::proto::msg::device::{QueueDevice, WorkResult, WorkToken};
use crate::proto::msg::frame::{Chunk, FrameReader, PROBE};
use crate::proto::msg::{channel_index_of, require, Host, Violation};

/// How far a frame has been handled.
#[derive(Clone, Copy, Default)]
pub struct FrameCursor {
    /// The number of bytes that are left, or `None` until the header has been read.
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
    /// The channel that the message is for.
    pub channel: C,
    /// The right to call the client.
    pub callbacks: ChannelCallbacks<C::Host>,
    /// The message's lengths and request ID.
    pub message: IncomingMessage,
    /// The bytes of the message's record.
    pub record: &'a [u8],
}

/// What the host has to do, without the queue's lock, before it continues with a frame.
pub enum ReceiveAction<'a, C: ChannelHandle> {
    /// Nothing: the frame's buffer can be posted again.
    Done,
    /// Deliver a message.
    Deliver(DirectDelivery<'a, C>),
    /// Call [`Session::handle_frame`] from a thread.
    ///
    /// [`Session::handle_frame`]: crate::proto::msg::session::Session::handle_frame
    CallSession,
}

/// Gives a channel its consecutive chunks in one hold of its lock, until a chunk needs an action.
/// Returns that action, and the payload of the last chunk.
fn receive_run<'a, H: Host>(
    channel: &mut Channel<H>,
    index: usize,
    device: &mut impl QueueDevice<H::Memory>,
    chunks: &mut FrameReader<'a>,
) -> Result<(ChunkAction<H>, &'a [u8]), Violation> {
    let id = channel.local_id();
    loop {
        let mut payload: &[u8] = &[];
        // The common kinds bypass the general parser.
        let action = if let Some(ack) = chunks.next_if() {
            channel.handle_chunk(index, device, &Chunk::Ack(ack.chunk), &[])?
        } else if let Some(data) = chunks.next_if() {
            payload = data.rest;
            channel.handle_chunk(index, device, &Chunk::Data(data.chunk), payload)?
        } else if let Some(bulk) = chunks.next_if() {
            payload = bulk.rest;
            channel.handle_chunk(index, device, &Chunk::Bulk(bulk.chunk), payload)?
        } else {
            receive_other(channel, index, device, chunks)?
        };
        if !matches!(action, ChunkAction::None) || chunks.peek_channel() != Some(id) {
            channel.finish_chunks(index, device);
            return Ok((action, payload));
        }
    }
}

/// Gives a channel one chunk of any kind.
#[inline(never)]
fn receive_other<H: Host>(
    channel: &mut Channel<H>,
    index: usize,
    device: &mut impl QueueDevice<H::Memory>,
    chunks: &mut FrameReader<'_>,
) -> Result<ChunkAction<H>, Violation> {
    match chunks.next_chunk()? {
        Some(parsed) => channel.handle_chunk(index, device, &parsed.chunk, parsed.rest),
        None => Ok(ChunkAction::None),
    }
}

impl<C: ChannelHandle> Queue<C> {
    /// Holds frames back until [`Self::end_polling`], after which the poller transmits them.
    pub fn start_polling(&mut self) {
        self.is_polling = true;
    }

    /// Ends polling. The poller has posted `reposted` receive buffers again.
    pub fn end_polling(&mut self, reposted: u16) {
        self.is_polling = false;
        self.credits.handle_reposted(reposted);
    }

    fn handle_header<'a>(&mut self, frame: &'a [u8]) -> Result<FrameReader<'a>, Violation> {
        let (header, chunks) = FrameReader::new(frame)?;
        require(header.version == self.version, "frame of another version")?;
        let in_sequence = header.sequence == self.traffic.received as u16;
        require(in_sequence, "frame out of sequence")?;
        self.credits.handle_header(&header)?;
        self.traffic.received += 1;
        self.liveness
            .handle_frame_received(header.flags & PROBE != 0);
        self.burst = 0;
        self.report.has_frames = true;
        self.has_report |= self.reports_next_frame;
        Ok(chunks)
    }

    /// Handles a frame from `cursor` on, until it ends or the host has to act. After a violation,
    /// the host ends the lane.
    pub fn handle_frame<'a, D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        frame: &'a [u8],
        cursor: &mut FrameCursor,
        device: &mut D,
    ) -> Result<ReceiveAction<'a, C>, Violation> {
        if !self.is_running {
            return Ok(ReceiveAction::Done);
        }
        let chunks = match cursor.remaining {
            None => self.handle_header(frame)?,
            Some(remaining) => FrameReader::resume(frame, remaining),
        };
        if let Some(action) = self.handle_lone_message(&chunks) {
            cursor.remaining = Some(0);
            return Ok(action);
        }
        self.handle_chunks(chunks, cursor, device)
    }

    /// The fast path, for when the rest of a frame is one plain message and perhaps an `Ack`.
    /// Returns `None` if the chunks have to take the general path.
    fn handle_lone_message<'a>(
        &mut self,
        chunks: &FrameReader<'a>,
    ) -> Option<ReceiveAction<'a, C>> {
        let data = chunks.lone_data()?;
        let len = Record::plain_len(data.bytes)?;
        let bound = self.channels.get(channel_index_of(data.channel))?;
        let channel = bound.channel.as_ref()?;
        if bound.id != data.channel {
            return None;
        }
        let received = channel.with(|channel| channel.handle_lone_message(self.index, &data))?;
        let action = match received {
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
        Some(action)
    }

    /// Answers [`ReceiveAction::Deliver`] with the client's verdict. Returns the channel if the
    /// host has to serve it, like a channel from [`Self::poll_needing_host`].
    pub fn answer_direct(
        &mut self,
        direct: DirectDelivery<'_, C>,
        verdict: Verdict<()>,
    ) -> Option<C> {
        let (id, needs) = direct.channel.with(|channel| {
            channel.answer_direct(verdict, &direct.message, direct.record, direct.callbacks);
            let id = channel.local_id();
            (id, channel.poll_queue_needs(self.index, true))
        });
        // The channel may have left during the callback.
        if let Some(channel_index) = self.find(id) {
            self.schedule(channel_index, needs.urgency);
        }
        needs.needs_host.then_some(direct.channel)
    }

    #[inline(never)]
    fn handle_chunks<'a, D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        mut chunks: FrameReader<'a>,
        cursor: &mut FrameCursor,
        device: &mut D,
    ) -> Result<ReceiveAction<'a, C>, Violation> {
        while chunks.remaining() > 0 {
            self.note_traffic();
            let Some(channel_index) = chunks.peek_channel().and_then(|id| self.find(id)) else {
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
                (ChunkAction::RefuseBorrow(remote_id, lend), _) => {
                    let status = lend.status.get();
                    let refusal = StandaloneChunk::RefuseBorrow(remote_id, lend.slot, status);
                    let pushed = self.push_standalone(refusal);
                    require(pushed.is_ok(), "too many requests for loans")?;
                }
                (ChunkAction::Deliver(callbacks, message), record) => {
                    cursor.remaining = Some(chunks.remaining());
                    let bound = self.channels.get(channel_index);
                    let Some(channel) = bound.and_then(|bound| bound.channel.clone()) else {
                        break;
                    };
                    return Ok(ReceiveAction::Deliver(DirectDelivery {
                        channel,
                        callbacks,
                        message,
                        record,
                    }));
                }
            }
        }
        Ok(ReceiveAction::Done)
    }

    /// Handles the completion of a send, which implies that of all earlier sends.
    pub fn handle_send_completion<D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        context: SendContext,
        device: &D,
    ) {
        if self
            .liveness
            .handle_send_completed(context.needs_completion)
        {
            self.burst = 0;
        }
        let timed_bytes = context.timed_bytes.wrapping_sub(self.timed_bytes_completed);
        self.timed_bytes_completed = context.timed_bytes;
        if timed_bytes != 0 {
            self.meter.handle_completed(timed_bytes, device);
        }
        self.may_retry = true;
    }

    /// Handles the end of work that a channel gave the device.
    pub fn handle_completion<D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        token: WorkToken,
        result: WorkResult,
        device: &mut D,
    ) {
        if let WorkResult::Transferred(len) = result {
            self.traffic.bulk_bytes += u64::from(len);
            self.liveness.handle_response();
            self.meter.handle_completed(len, device);
            self.note_traffic();
        }
        let channel_index = token.channel_index.into();
        let is_running = self.is_running;
        let visited = self.with_channel(channel_index, device, |channel, index, device| {
            channel.handle_completion(index, token.job, result);
            if is_running {
                channel.post_pending_work(index, device);
            }
        });
        if let Some(((), urgency, _)) = visited {
            self.schedule(channel_index, urgency);
        }
        self.may_retry = true;
    }

    /// Has refused work retried. Call when the device has gained room or MRs without a completion.
    pub fn handle_device_room(&mut self) {
        self.may_retry = true;
    }
}
