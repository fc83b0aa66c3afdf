// SPDX-License-Identifier: GPL-2.0

//! Filling a queue's frames, and retrying the work that its device has refused.
//!
//! An idle queue sends each message at once. After [`BURST`] frames, plain messages wait until a
//! frame arrives or the last send completes, and then share frames. A backlog of 2 KiB does not
//! wait.

use super::{MemoryOf, Queue};
use crate::proto::msg::channel::{ChannelHandle, Urgency};
use crate::proto::msg::device::{DeviceRefusal, QueueDevice};
use crate::proto::msg::frame::{FrameWriter, Header, PROBE};
use core::mem::take;

/// The frames of [`Urgency::Packed`] that are sent without waiting.
const BURST: u32 = 2;
/// The shortest frame that the meter times. Timing a frame costs a completion.
const TIMED_MIN: usize = 2048;

/// What the host keeps with a send, and passes to [`Queue::handle_send_completion`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendContext {
    /// The queue waits for the completion, so the send must be signalled.
    pub needs_completion: bool,
    /// The wrapping total of the bytes in timed frames, up to and including this frame.
    pub timed_bytes: u32,
}

/// A frame that is ready to be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutgoingFrame {
    /// The frame's length in bytes.
    pub len: usize,
    /// An rkey for the peer's device to invalidate, which makes this a SEND with invalidate.
    pub invalidate: Option<u32>,
    /// The context for the send's completion.
    pub context: SendContext,
}

impl<C: ChannelHandle> Queue<C> {
    /// Whether [`Self::poll_transmit`] is worth calling.
    pub fn has_frame(&self) -> bool {
        let is_wanted = match self.urgency {
            Urgency::Now => true,
            Urgency::Packed if self.burst < BURST => true,
            _ => self.must_send() || self.standalone.has_pending,
        };
        is_wanted && self.is_running && !self.is_polling && self.credits.may_send()
    }

    /// Whether the host is sure to find nothing to send, to retry or to wake.
    pub fn is_idle(&self) -> bool {
        let has_work = self.may_retry | self.has_report | self.standalone.has_pending;
        self.urgency == Urgency::None
            && !has_work
            && !self.must_send()
            && self.needing_host.is_empty()
    }

    /// Whether a frame has to be sent even if it is empty.
    fn must_send(&self) -> bool {
        self.liveness.keepalive_due || self.credits.are_due()
    }

    /// Whether only lazy chunks wait. The host must then call [`Self::flush_lazy`] after a delay.
    pub fn has_lazy_frame(&self) -> bool {
        self.urgency == Urgency::Lazy
    }

    /// Makes lazy chunks due, since no other chunk has come to share their frame.
    pub fn flush_lazy(&mut self) {
        if self.has_lazy_frame() {
            self.urgency = Urgency::Packed;
        }
    }

    /// Whether [`Self::retry_refused`] has anything to do.
    pub fn has_retry(&self) -> bool {
        self.may_retry
            && (self.to_unreserve > 0
                || !self.awaiting_send_queue.is_empty()
                || !self.awaiting_resources.is_empty())
    }

    /// Retries refused work, if the device may now accept it. Call before [`Self::poll_transmit`].
    pub fn retry_refused<D: QueueDevice<MemoryOf<C>>>(&mut self, device: &mut D) {
        if self.may_retry && !self.is_polling {
            if self.has_retry() {
                self.retry_now(device);
            }
            self.may_retry = false;
        }
    }

    #[inline(never)]
    fn retry_now<D: QueueDevice<MemoryOf<C>>>(&mut self, device: &mut D) {
        for _ in 0..take(&mut self.to_unreserve) {
            device.unreserve();
        }
        self.is_retrying = true;
        // The channels in a list all wait for the same thing, so one more refusal ends the list.
        for waited_for in [DeviceRefusal::SendQueueFull, DeviceRefusal::NoResources] {
            while let Some(channel_index) = self.next_refused(waited_for) {
                let visited = self.with_channel(channel_index, device, |channel, index, device| {
                    channel.post_pending_work(index, device)
                });
                let Some(((), urgency, refusal)) = visited else {
                    continue;
                };
                self.schedule(channel_index, urgency);
                if refusal == Some(waited_for) {
                    break;
                }
            }
        }
        self.is_retrying = false;
    }

    fn next_refused(&mut self, waited_for: DeviceRefusal) -> Option<usize> {
        match waited_for {
            _ if !self.is_running => None,
            DeviceRefusal::SendQueueFull => self.awaiting_send_queue.pop(&mut self.channels),
            _ => self.awaiting_resources.pop(&mut self.channels),
        }
    }

    /// Builds the next frame in `buffer`, or returns `None` if there is nothing to send. Call only
    /// while [`Self::has_frame`] holds, which ensures that there is a credit.
    pub fn poll_transmit<D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        buffer: &mut [u8],
        device: &mut D,
    ) -> Option<OutgoingFrame> {
        let size = buffer.len().min(self.frame_size);
        let mut frame = FrameWriter::new(&mut buffer[..size]);
        frame.may_invalidate = self.may_invalidate;
        let urgency = self.urgency;
        if !self.standalone.has_pending || self.standalone.transmit(&mut frame).is_some() {
            self.give_turns(&mut frame, device);
        }
        if !frame.is_empty() {
            self.note_traffic();
        } else if !self.must_send() {
            return None;
        }
        Some(self.finish(frame, urgency, device))
    }

    /// Gives each ready channel at most one turn at the frame, round robin.
    fn give_turns<D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        frame: &mut FrameWriter<'_>,
        device: &mut D,
    ) {
        let last = self.ready.last();
        let old_urgency = take(&mut self.urgency);
        while let Some(channel_index) = self.ready.pop(&mut self.channels) {
            let old_len = frame.len();
            let visited = self.with_channel(channel_index, device, |channel, index, device| {
                channel.transmit(index, device, frame).is_some()
            });
            let (has_room, urgency, _) = visited.unwrap_or((true, Urgency::None, None));
            // A channel that found the frame already full goes first in the next frame.
            if !has_room && frame.len() == old_len {
                self.ready.push_front(&mut self.channels, channel_index);
            }
            self.schedule(channel_index, urgency);
            if Some(channel_index) == last {
                return;
            }
            if !has_room {
                // The channels that have had no turn may be as urgent as before.
                self.urgency = self.urgency.max(old_urgency);
                return;
            }
        }
    }

    /// Spends a credit on a frame, decides whether to await its completion, and writes its header.
    fn finish<D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        frame: FrameWriter<'_>,
        urgency: Urgency,
        device: &D,
    ) -> OutgoingFrame {
        let len = frame.len();
        let invalidate = frame.invalidate;
        let credits = self.credits.spend();
        let is_packed = urgency == Urgency::Packed;
        self.burst = self.burst.saturating_add(is_packed.into());
        let is_timed = self.meter.in_flight_limit != 0 && len >= TIMED_MIN;
        if is_timed {
            self.timed_bytes_sent = self.timed_bytes_sent.wrapping_add(len as u32);
            self.meter.handle_posted(len as u32, device);
        }
        // The completion of a burst's last frame lets the next burst start. And a queue without
        // credits cannot probe, so its last frame has to serve as the probe.
        let is_awaited = (is_packed && self.burst == BURST) || !self.credits.may_send();
        let needs_completion = self.liveness.signalled_send_due || is_awaited || is_timed;
        let is_probe = self.liveness.handle_frame_sent(needs_completion);
        frame.finish(Header {
            version: self.version,
            flags: if is_probe { PROBE } else { 0 },
            credits: credits.into(),
            len: 0.into(),
            sequence: (self.traffic.sent as u16).into(),
        });
        self.traffic.sent += 1;
        OutgoingFrame {
            len,
            invalidate,
            context: SendContext {
                needs_completion,
                timed_bytes: self.timed_bytes_sent,
            },
        }
    }
}
