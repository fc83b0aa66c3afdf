// SPDX-License-Identifier: GPL-2.0

//! A queue's completions: frames, and the end of its device's work.

use super::{MemoryOf, Notice, Queue, Receipt};
use crate::proto::msg::channel::{
    Arrival, Callbacks, Channel, ChannelHandle, Incoming, Record, Sequel, Verdict,
};
use crate::proto::msg::device::{Device, Done, Token};
use crate::proto::msg::frame::{is_for_session, Ack, Bulk, Chunk, Data, Parsed, Reader, PROBE};
use crate::proto::msg::{place_of, require, Host, Violation};

/// How far a frame has been handled.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    /// Its bytes that are left, once its header has been read.
    pub(crate) left: Option<usize>,
}

impl Cursor {
    /// Whether nothing is left of the frame.
    pub fn is_at_end(&self) -> bool {
        self.left == Some(0)
    }
}

/// A message for an atomic channel, which is delivered from the receive buffer.
///
/// The host calls the client, and answers with [`Queue::delivered`].
pub struct Direct<'a, C: ChannelHandle> {
    /// Whose it is.
    pub channel: C,
    /// The right to call the client.
    pub callbacks: Callbacks<C::Host>,
    /// What it is.
    pub message: Incoming,
    /// The bytes of its record.
    pub record: &'a [u8],
}

/// What the host has to do, with no lock held, before it goes on with a frame.
pub enum Step<'a, C: ChannelHandle> {
    /// Nothing: the frame's buffer can be posted again.
    Done,
    /// Deliver a message.
    Deliver(Direct<'a, C>),
    /// Call [`Session::receive`](crate::proto::msg::session::Session::receive), from a thread.
    Session,
}

/// Gives a channel the next chunk and any more that follow for it. Returns the last one's bytes too.
fn receive_run<'a, H: Host>(
    channel: &mut Channel<H>,
    index: usize,
    device: &mut impl Device<H::Memory>,
    chunks: &mut Reader<'a>,
) -> Result<(Sequel<H>, &'a [u8]), Violation> {
    let id = channel.id();
    loop {
        // The common kinds are spared the detour through `Chunk`.
        let (sequel, rest) = if let Some((_, ack, _, next)) = chunks.next_if::<Ack>() {
            *chunks = next;
            (
                channel.receive(index, device, &Chunk::Ack(ack), &[])?,
                &[][..],
            )
        } else if let Some((_, data, rest, next)) = chunks.next_if::<Data>() {
            *chunks = next;
            (
                channel.receive(index, device, &Chunk::Data(data), rest)?,
                rest,
            )
        } else if let Some((_, bulk, rest, next)) = chunks.next_if::<Bulk>() {
            *chunks = next;
            (
                channel.receive(index, device, &Chunk::Bulk(bulk), rest)?,
                rest,
            )
        } else {
            (receive_other(channel, index, device, chunks)?, &[][..])
        };
        let is_next = |(kind, to)| to == id && !is_for_session(kind);
        if !matches!(sequel, Sequel::None) || !chunks.peek().is_some_and(is_next) {
            channel.received(index, device);
            return Ok((sequel, rest));
        }
    }
}

fn receive_other<H: Host>(
    channel: &mut Channel<H>,
    index: usize,
    device: &mut impl Device<H::Memory>,
    chunks: &mut Reader<'_>,
) -> Result<Sequel<H>, Violation> {
    let receive = |it: Parsed<'_>| channel.receive(index, device, &it.chunk, it.rest);
    chunks.chunk()?.map_or(Ok(Sequel::None), receive)
}

impl<C: ChannelHandle> Queue<C> {
    /// A poller is at work, and will transmit when it has finished.
    pub fn start_polling(&mut self) {
        self.is_polling = true;
    }

    /// The poller has finished, and has posted so many receive buffers again.
    pub fn end_polling(&mut self, reposted: u16) {
        self.is_polling = false;
        self.credits.reposted(reposted);
    }

    fn receive_header<'a>(&mut self, frame: &'a [u8]) -> Result<Reader<'a>, Violation> {
        let (header, chunks) = Reader::new(frame)?;
        require(header.version == self.version, "frame of another version")?;
        let in_sequence = header.sequence == self.traffic.received as u16;
        require(in_sequence, "frame out of sequence")?;
        self.credits.receive(&header)?;
        self.traffic.received += 1;
        self.liveness.frame_received(header.flags & PROBE != 0);
        (self.burst, self.report.has_frames) = (0, true);
        self.has_news |= self.wants_frame;
        Ok(chunks)
    }

    /// Handles a frame from `cursor` on, as far as it can. A violation ends the lane.
    pub fn receive<'a, D: Device<MemoryOf<C>>>(
        &mut self,
        frame: &'a [u8],
        cursor: &mut Cursor,
        device: &mut D,
    ) -> Result<Step<'a, C>, Violation> {
        let chunks = match cursor.left {
            _ if !self.is_running => return Ok(Step::Done),
            None => self.receive_header(frame)?,
            Some(left) => Reader::resume(frame, left),
        };
        match self.receive_short(&chunks) {
            Some(step) => {
                cursor.left = Some(0);
                Ok(step)
            }
            None => self.receive_chunks(chunks, cursor, device),
        }
    }

    /// Takes what is left of a frame, if that is one plain message and its channel is calm.
    fn receive_short<'a>(&mut self, chunks: &Reader<'a>) -> Option<Step<'a, C>> {
        let data = chunks.lone_data()?;
        let len = Record::plain_len(data.bytes)?;
        let member = self.members.get(place_of(data.channel))?;
        let channel = member
            .channel
            .as_ref()
            .filter(|_| member.id == data.channel)?;
        let step = match channel.with(|it| it.receive_short(self.index, &data))? {
            Arrival::Stored => Step::Done,
            Arrival::Deliver(callbacks) => Step::Deliver(Direct {
                channel: channel.clone(),
                callbacks,
                message: Incoming {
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

    /// Answers [`Step::Deliver`]. Returns the channel if it needs attention, as from
    /// [`Self::next_attention`].
    pub fn delivered(&mut self, direct: Direct<'_, C>, verdict: Verdict<()>) -> Option<C> {
        let (id, needs) = direct.channel.with(|channel| {
            channel.delivered(verdict, &direct.message, direct.record, direct.callbacks);
            (channel.id(), channel.report(self.index, true))
        });
        // The channel may have left during the callback.
        if let Some(place) = self.find(id) {
            self.schedule(place, needs.urgency);
        }
        needs.attention.then_some(direct.channel)
    }

    fn receive_chunks<'a, D: Device<MemoryOf<C>>>(
        &mut self,
        mut chunks: Reader<'a>,
        cursor: &mut Cursor,
        device: &mut D,
    ) -> Result<Step<'a, C>, Violation> {
        while chunks.left() > 0 {
            self.note_traffic();
            let next = chunks.peek().filter(|&(kind, _)| !is_for_session(kind));
            let Some(place) = next.and_then(|(_, id)| self.find(id)) else {
                cursor.left = Some(chunks.left());
                return Ok(Step::Session);
            };
            let visited = self.visit(place, device, |channel, index, device| {
                receive_run(channel, index, device, &mut chunks)
            });
            let Some((result, urgency, _)) = visited else {
                break;
            };
            self.schedule(place, urgency);
            match result? {
                (Sequel::None, _) => {}
                (Sequel::Answer(to, lend), _) => {
                    let noted = self.notify(Notice::NoLoan(to, lend.slot, lend.status.get()));
                    require(noted.is_ok(), "too many requests for loans")?;
                }
                (Sequel::Deliver(callbacks, message), record) => {
                    cursor.left = Some(chunks.left());
                    let channel = self.members.get(place).and_then(|it| it.channel.clone());
                    return Ok(channel.map_or(Step::Done, |channel| {
                        Step::Deliver(Direct {
                            channel,
                            callbacks,
                            message,
                            record,
                        })
                    }));
                }
            }
        }
        Ok(Step::Done)
    }

    /// A send has completed, and with it all before it.
    pub fn sent<D: Device<MemoryOf<C>>>(&mut self, receipt: Receipt, device: &D) {
        if self.liveness.send_completed(receipt.confirm) {
            self.burst = 0;
        }
        let before = core::mem::replace(&mut self.timed[1], receipt.timed);
        if before != receipt.timed {
            self.meter.end(receipt.timed.wrapping_sub(before), device);
        }
        self.may_retry = true;
    }

    /// Work that a channel gave the device has ended.
    pub fn completed<D: Device<MemoryOf<C>>>(&mut self, token: Token, done: Done, device: &mut D) {
        if let Done::Moved(len) = done {
            self.traffic.bulk_bytes += u64::from(len);
            self.liveness.hear();
            self.meter.end(len, device);
            self.note_traffic();
        }
        let (place, is_running) = (token.place.into(), self.is_running);
        let visited = self.visit(place, device, |channel, index, device| {
            channel.completed(index, token.job, done);
            if is_running {
                channel.work(index, device);
            }
        });
        self.schedule(place, visited.map(|it| it.1).unwrap_or_default());
        self.may_retry = true;
    }

    /// The device has more room or more MRs, with no completion that says so.
    pub fn device_freed(&mut self) {
        self.may_retry = true;
    }
}
