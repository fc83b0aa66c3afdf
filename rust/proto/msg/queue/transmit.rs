// SPDX-License-Identifier: GPL-2.0

//! Filling a queue's frames, and trying again what its device has refused.

use super::{MemoryOf, Queue};
use crate::proto::msg::channel::{ChannelHandle, Urgency};
use crate::proto::msg::device::{Device, Refusal};
use crate::proto::msg::frame::{Header, Writer, PROBE};
use core::mem::take;

/// Frames of plain messages that leave with no sign of progress. Further ones wait to be packed.
const BURST: u32 = 2;
/// The least of a frame that is timed, which costs it a completion.
const TIMED_MIN: usize = 2048;

/// What [`Queue::sent`] needs to know of a frame whose send has completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The queue waits for that completion, so the send has to have one.
    pub confirm: bool,
    /// Counts the bytes of timed frames, up to and with this one.
    pub timed: u32,
}

/// A frame that is ready to be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outgoing {
    /// Its length.
    pub len: usize,
    /// A key that the peer's device is to invalidate.
    pub invalidate: Option<u32>,
    /// For its completion.
    pub receipt: Receipt,
}

impl<C: ChannelHandle> Queue<C> {
    /// Whether [`Self::transmit`] is worth calling.
    pub fn has_frame(&self) -> bool {
        let is_wanted = match self.urgency {
            Urgency::Now => true,
            Urgency::Packed if self.burst < BURST => true,
            _ => self.must_send() || self.notices.is_any(),
        };
        is_wanted && self.is_running && !self.is_polling && self.credits.may_send()
    }

    /// Whether the host is sure to find nothing to send, to retry or to wake.
    pub fn is_idle(&self) -> bool {
        let has_work = self.may_retry | self.has_news | self.notices.is_any();
        self.urgency == Urgency::None && !has_work && !self.must_send() && self.attention.is_empty()
    }

    fn must_send(&self) -> bool {
        self.liveness.beat_due || self.credits.are_due()
    }

    /// Whether the host is to call [`Self::hurry`] in a few milliseconds.
    pub fn has_lazy_frame(&self) -> bool {
        self.urgency == Urgency::Lazy
    }

    /// Nothing has come to take lazy chunks along.
    pub fn hurry(&mut self) {
        if self.has_lazy_frame() {
            self.urgency = Urgency::Packed;
        }
    }

    /// Whether [`Self::retry`] has anything to do.
    pub fn has_retry(&self) -> bool {
        self.may_retry && (self.to_unreserve > 0 || !self.full.is_empty() || !self.short.is_empty())
    }

    /// Gives the device what it has refused, if there is a reason to. Precedes [`Self::transmit`].
    pub fn retry<D: Device<MemoryOf<C>>>(&mut self, device: &mut D) {
        if self.may_retry && !self.is_polling {
            if self.has_retry() {
                self.retry_now(device);
            }
            self.may_retry = false;
        }
    }

    fn retry_now<D: Device<MemoryOf<C>>>(&mut self, device: &mut D) {
        for _ in 0..take(&mut self.to_unreserve) {
            device.unreserve();
        }
        self.is_retrying = true;
        // All in a list want the same thing, so the first to be refused again ends its turn.
        for waited_for in [Refusal::Full, Refusal::Short] {
            while let Some(place) = self.next_refused(waited_for) {
                let visited = self.visit(place, device, |it, index, device| it.work(index, device));
                let Some(((), urgency, refusal)) = visited else {
                    continue;
                };
                self.schedule(place, urgency);
                if refusal == Some(waited_for) {
                    break;
                }
            }
        }
        self.is_retrying = false;
    }

    fn next_refused(&mut self, waited_for: Refusal) -> Option<usize> {
        match waited_for {
            _ if !self.is_running => None,
            Refusal::Full => self.full.pop(&mut self.members),
            _ => self.short.pop(&mut self.members),
        }
    }

    /// Fills the next frame, unless that would be empty. Channels take turns at going first.
    pub fn transmit<D: Device<MemoryOf<C>>>(
        &mut self,
        buffer: &mut [u8],
        device: &mut D,
    ) -> Option<Outgoing> {
        let size = buffer.len().min(self.frame_size);
        let mut frame = Writer::new(&mut buffer[..size]);
        frame.may_invalidate = self.may_invalidate;
        let urgency = self.urgency;
        if !self.notices.is_any() || self.notices.transmit(&mut frame).is_some() {
            self.give_turns(&mut frame, device);
        }
        if !frame.is_empty() {
            self.note_traffic();
        } else if !self.must_send() {
            return None;
        }
        Some(self.finish(frame, urgency, device))
    }

    fn give_turns<D: Device<MemoryOf<C>>>(&mut self, frame: &mut Writer<'_>, device: &mut D) {
        let (last, urgency) = (self.ready.last(), take(&mut self.urgency));
        while let Some(place) = self.ready.pop(&mut self.members) {
            let before = frame.len();
            let visited = self.visit(place, device, |it, index, device| {
                it.transmit(index, device, frame)
            });
            let (has_room, wants) =
                visited.map_or((true, Urgency::None), |it| (it.0.is_some(), it.1));
            // A channel that has found the frame full goes first in the next.
            if !has_room && frame.len() == before {
                self.ready.push_front(&mut self.members, place);
            }
            self.schedule(place, wants);
            if Some(place) == last {
                return;
            }
            if !has_room {
                self.urgency = self.urgency.max(urgency);
                return;
            }
        }
    }

    /// Spends a credit on a frame.
    fn finish<D: Device<MemoryOf<C>>>(
        &mut self,
        frame: Writer<'_>,
        urgency: Urgency,
        device: &D,
    ) -> Outgoing {
        let (len, invalidate) = (frame.len(), frame.invalidate);
        let credits = self.credits.spend();
        let is_packed = urgency == Urgency::Packed;
        self.burst = self.burst.saturating_add(is_packed.into());
        let is_timed = self.meter.limit != 0 && len >= TIMED_MIN;
        if is_timed {
            self.timed[0] = self.timed[0].wrapping_add(len as u32);
            self.meter.start(len as u32, device);
        }
        // Without credits there can be no probe, so the last frame has to serve as one.
        let is_awaited = (is_packed && self.burst == BURST) || !self.credits.may_send();
        let confirm = self.liveness.confirm_due || is_awaited || is_timed;
        frame.finish(Header {
            version: self.version,
            flags: u8::from(self.liveness.frame_sent(confirm)) * PROBE,
            credits: credits.into(),
            len: 0.into(),
            sequence: (self.traffic.sent as u16).into(),
        });
        self.traffic.sent += 1;
        let timed = self.timed[0];
        Outgoing {
            len,
            invalidate,
            receipt: Receipt { confirm, timed },
        }
    }
}
