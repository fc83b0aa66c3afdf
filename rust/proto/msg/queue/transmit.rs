// SPDX-License-Identifier: GPL-2.0

//! Filling a queue's frames, and trying again what its device has refused.

use super::{MemoryOf, Queue};
use crate::proto::msg::channel::{ChannelHandle, Urgency};
use crate::proto::msg::device::{DeviceRefusal, QueueDevice};
use crate::proto::msg::frame::{FrameWriter, Header, PROBE};
use core::mem::take;

/// Frames of plain messages that leave with no sign of progress. Further ones wait to be packed.
const BURST: u32 = 2;
/// The least of a frame that is timed, which costs it a completion.
const TIMED_MIN: usize = 2048;

/// What [`Queue::handle_send_completion`] needs to know of a frame whose send has completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendContext {
    /// The queue waits for that completion, so the send has to have one.
    pub needs_completion: bool,
    /// Counts the bytes of timed frames, up to and with this one.
    pub timed_bytes: u32,
}

/// A frame that is ready to be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutgoingFrame {
    /// Its length.
    pub len: usize,
    /// A key that the peer's device is to invalidate.
    pub invalidate: Option<u32>,
    /// For its completion.
    pub context: SendContext,
}

impl<C: ChannelHandle> Queue<C> {
    /// Whether [`Self::poll_transmit`] is worth calling.
    pub fn has_frame(&self) -> bool {
        let is_wanted = match self.urgency {
            Urgency::Now => true,
            Urgency::Packed if self.burst < BURST => true,
            _ => self.must_send() || self.standalone.has_pending(),
        };
        is_wanted && self.is_running && !self.is_polling && self.credits.may_send()
    }

    /// Whether the host is sure to find nothing to send, to retry or to wake.
    pub fn is_idle(&self) -> bool {
        let has_work = self.may_retry | self.has_report | self.standalone.has_pending();
        self.urgency == Urgency::None
            && !has_work
            && !self.must_send()
            && self.needing_host.is_empty()
    }

    fn must_send(&self) -> bool {
        self.liveness.keepalive_due || self.credits.are_due()
    }

    /// Whether the host is to call [`Self::flush_lazy`] in a few milliseconds.
    pub fn has_lazy_frame(&self) -> bool {
        self.urgency == Urgency::Lazy
    }

    /// Nothing has come to take lazy chunks along.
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

    /// Gives the device what it has refused, if there is a reason to. Precedes [`Self::poll_transmit`].
    pub fn retry_refused<D: QueueDevice<MemoryOf<C>>>(&mut self, device: &mut D) {
        if self.may_retry && !self.is_polling {
            if self.has_retry() {
                self.retry_now(device);
            }
            self.may_retry = false;
        }
    }

    fn retry_now<D: QueueDevice<MemoryOf<C>>>(&mut self, device: &mut D) {
        for _ in 0..take(&mut self.to_unreserve) {
            device.unreserve();
        }
        self.is_retrying = true;
        // All in a list want the same thing, so the first to be refused again ends its turn.
        for waited_for in [DeviceRefusal::SendQueueFull, DeviceRefusal::NoResources] {
            while let Some(channel_index) = self.next_refused(waited_for) {
                let visited = self.with_channel(channel_index, device, |it, index, device| {
                    it.post_pending_work(index, device)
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

    /// Fills the next frame, unless that would be empty. Channels take turns at going first.
    pub fn poll_transmit<D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        buffer: &mut [u8],
        device: &mut D,
    ) -> Option<OutgoingFrame> {
        let size = buffer.len().min(self.frame_size);
        let mut frame = FrameWriter::new(&mut buffer[..size]);
        frame.may_invalidate = self.may_invalidate;
        let urgency = self.urgency;
        if !self.standalone.has_pending() || self.standalone.transmit(&mut frame).is_some() {
            self.give_turns(&mut frame, device);
        }
        if !frame.is_empty() {
            self.note_traffic();
        } else if !self.must_send() {
            return None;
        }
        Some(self.finish(frame, urgency, device))
    }

    fn give_turns<D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        frame: &mut FrameWriter<'_>,
        device: &mut D,
    ) {
        let (last, urgency) = (self.ready.last(), take(&mut self.urgency));
        while let Some(channel_index) = self.ready.pop(&mut self.channels) {
            let before = frame.len();
            let visited = self.with_channel(channel_index, device, |it, index, device| {
                it.transmit(index, device, frame)
            });
            let (has_room, wants) =
                visited.map_or((true, Urgency::None), |it| (it.0.is_some(), it.1));
            // A channel that has found the frame full goes first in the next.
            if !has_room && frame.len() == before {
                self.ready.push_front(&mut self.channels, channel_index);
            }
            self.schedule(channel_index, wants);
            if Some(channel_index) == last {
                return;
            }
            if !has_room {
                self.urgency = self.urgency.max(urgency);
                return;
            }
        }
    }

    /// Spends a credit on a frame.
    fn finish<D: QueueDevice<MemoryOf<C>>>(
        &mut self,
        frame: FrameWriter<'_>,
        urgency: Urgency,
        device: &D,
    ) -> OutgoingFrame {
        let (len, invalidate) = (frame.len(), frame.invalidate);
        let credits = self.credits.spend();
        let is_packed = urgency == Urgency::Packed;
        self.burst = self.burst.saturating_add(is_packed.into());
        let is_timed = self.meter.in_flight_limit != 0 && len >= TIMED_MIN;
        if is_timed {
            self.timed_bytes[0] = self.timed_bytes[0].wrapping_add(len as u32);
            self.meter.on_posted(len as u32, device);
        }
        // Without credits there can be no probe, so the last frame has to serve as one.
        let is_awaited = (is_packed && self.burst == BURST) || !self.credits.may_send();
        let confirm = self.liveness.confirm_due || is_awaited || is_timed;
        frame.finish(Header {
            version: self.version,
            flags: u8::from(self.liveness.on_frame_sent(confirm)) * PROBE,
            credits: credits.into(),
            len: 0.into(),
            sequence: (self.traffic.sent as u16).into(),
        });
        self.traffic.sent += 1;
        let timed = self.timed_bytes[0];
        OutgoingFrame {
            len,
            invalidate,
            context: SendContext {
                needs_completion: confirm,
                timed_bytes: timed,
            },
        }
    }
}
