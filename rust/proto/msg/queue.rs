// SPDX-License-Identifier: GPL-2.0

//! A queue: one queue pair of a lane, and the channels that are bound to it.
//!
//! A queue packs its channels' chunks into frames, and passes received chunks to their channels. A
//! message does not need the session. The host drives a queue in two roles:
//!
//! - A *sender* passes on a channel's [`ScheduleRequest`], and then calls [`Queue::poll_transmit`]
//!   for as long as [`Queue::has_frame`] holds.
//! - A *poller* passes on completions between [`Queue::start_polling`] and [`Queue::end_polling`],
//!   makes the callbacks that do not sleep, and then transmits as a sender does. Meanwhile senders
//!   leave their frames to the poller.
//!
//! A queue cannot call its session, whose lock is a mutex and comes first in the lock order. It
//! asks the host to do so from a thread, by [`ReceiveAction::CallSession`] or by
//! [`Queue::has_report`].

mod credits;
mod liveness;
mod meter;
mod receive;
mod standalone;
mod transmit;

pub(crate) use liveness::PROBE_TICKS;
pub(crate) use meter::SpeedSample;
pub use receive::{DirectDelivery, FrameCursor, ReceiveAction};
pub(crate) use standalone::StandaloneChunk;
pub use transmit::{OutgoingFrame, SendContext};

use self::credits::Credits;
use self::liveness::Liveness;
use self::meter::{Meter, MeteredDevice};
use self::standalone::StandaloneChunks;
use super::blocks::{BlockArray, IndexList, Linked, ListLink};
use super::channel::{Channel, ChannelHandle, ScheduleRequest, Urgency};
use super::device::{DeviceRefusal, QueueDevice};
use super::handshake::Handshake;
use super::hello::{INVALIDATES, QUEUES};
use super::{channel_index_of, Error, Host, CHANNELS_MAX};
use core::mem::take;

/// Most channels of a session with a peer that lacks [`QUEUES`].
pub(crate) const CHANNELS_MAX_WITHOUT_QUEUES: usize = 256;

type MemoryOf<C> = <<C as ChannelHandle>::Host as Host>::Memory;

/// The host's shared reference to a queue, which the session keeps.
pub trait QueueHandle: Clone {
    /// The host's reference to a channel.
    type Channel: ChannelHandle;

    /// Calls `f` under the queue's lock, and then transmits and does any other work that is due.
    fn with<R>(&self, f: impl FnOnce(&mut Queue<Self::Channel>) -> R) -> R;

    /// Makes a reference to the queue for a channel to keep.
    fn queue_ref(&self) -> <<Self::Channel as ChannelHandle>::Host as Host>::QueueRef;

    /// The completion vector of the queue's device that suits a CPU.
    fn vector_for(&self, cpu: u32) -> u32;

    /// Makes the queue poll only on the CPU of its vector, for a channel that is pinned there.
    fn pin_to_cpu(&self) {}
}

/// Why a queue stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// Another lane or queue takes its place, or the session has no place for it.
    Replaced,
    /// No frame has arrived on the queue for too long.
    Silent,
    /// The queue has stopped responding, while another lane responds.
    Unresponsive,
    /// The peer or the device has kept a client's memory for too long.
    MemoryOverdue,
    /// The peer has destroyed its end.
    PeerDown,
    /// One end has sent `Goodbye` for the queue or the session.
    Goodbye,
    /// The admin at either end has drained the lane.
    Disabled,
    /// A client has asked for a new lane, or the host has terminated the session.
    Requested,
    /// The queue has failed with this error.
    Failed(Error),
}

impl StopReason {
    /// What went wrong, unless the queue was meant to stop.
    pub fn error(self) -> Option<Error> {
        match self {
            Self::Silent | Self::Unresponsive | Self::MemoryOverdue => Some(Error::TimedOut),
            Self::PeerDown => Some(Error::Reset),
            Self::Failed(error) => Some(error),
            Self::Replaced | Self::Goodbye | Self::Disabled | Self::Requested => None,
        }
    }
}

/// What a queue has carried.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Frames sent.
    pub sent: u64,
    /// Frames received.
    pub received: u64,
    /// Bytes that this end has read or written.
    pub bulk_bytes: u64,
}

/// What a queue has seen since its session last took a report.
#[derive(Clone, Copy, Default)]
pub(crate) struct QueueReport {
    /// A frame has arrived.
    pub(crate) has_frames: bool,
    /// The queue has sent or received a chunk, or has completed a transfer.
    pub(crate) has_traffic: bool,
    /// The queue has failed, and asks to be stopped.
    pub(crate) stop_reason: Option<StopReason>,
    /// Ticks since the last frame arrived.
    pub(crate) silent_ticks: u32,
    /// The peer has responded within the last few probe ticks.
    pub(crate) is_responsive: bool,
    pub(crate) sample: SpeedSample,
}

/// The lists in which bound channels wait: for a frame, for room in the send queue, for an MR or
/// DMA addresses, and for [`Queue::poll_needing_host`].
const READY: usize = 0;
const AWAITING_SEND_QUEUE: usize = 1;
const AWAITING_RESOURCES: usize = 2;
const NEEDING_HOST: usize = 3;

struct BoundChannel<C> {
    channel: Option<C>,
    id: u32,
    links: [ListLink; 4],
}

impl<C> Default for BoundChannel<C> {
    fn default() -> Self {
        Self {
            channel: None,
            id: 0,
            links: Default::default(),
        }
    }
}

impl<C> Linked for BoundChannel<C> {
    fn link(&mut self, list: usize) -> &mut ListLink {
        &mut self.links[list]
    }
}

/// The protocol's half of a queue. There is one for each queue pair.
///
/// The host keeps it under a spinlock that disables interrupts, and calls it in any context. No
/// method sleeps. The methods take the locks of the bound channels, one at a time.
pub struct Queue<C: ChannelHandle> {
    /// The index by which channels know the queue.
    index: usize,
    /// The session has started the queue, and has not stopped it.
    is_running: bool,
    stop_reason: Option<StopReason>,
    version: u8,
    frame_size: usize,
    /// Both ends have [`INVALIDATES`].
    may_invalidate: bool,
    credits: Credits,
    liveness: Liveness,
    meter: Meter,
    pub(crate) standalone: StandaloneChunks<C::Host>,
    pub(crate) traffic: Traffic,

    /// The bound channels, each at its index in the session's table.
    channels: BlockArray<C::Host, BoundChannel<C>>,
    ready: IndexList<READY>,
    awaiting_send_queue: IndexList<AWAITING_SEND_QUEUE>,
    awaiting_resources: IndexList<AWAITING_RESOURCES>,
    needing_host: IndexList<NEEDING_HOST>,
    /// At least the urgency of the most urgent channel in `ready`.
    urgency: Urgency,
    /// Frames of [`Urgency::Packed`] that have been sent since a frame arrived, or since the sends
    /// that the queue waited for completed.
    burst: u32,
    /// Wrapping totals of the bytes in the frames that the meter times.
    timed_bytes_sent: u32,
    timed_bytes_completed: u32,
    is_polling: bool,
    /// The device may now accept work that it has refused.
    may_retry: bool,
    /// The channels whose work was refused are having their turn.
    is_retrying: bool,
    /// The number of channels that have left, and whose MRs the device still sets aside.
    to_unreserve: u32,

    report: QueueReport,
    /// The next frame that arrives sets `has_report`.
    reports_next_frame: bool,
    /// The next traffic sets `has_report`.
    reports_next_traffic: bool,
    /// The report must not wait for the session's next tick.
    has_report: bool,
}

impl<C: ChannelHandle> Queue<C> {
    /// Makes a queue, which does nothing until a session has added it.
    pub fn new(handshake: &Handshake) -> Self {
        let channels = match handshake.features() & QUEUES {
            0 => CHANNELS_MAX_WITHOUT_QUEUES,
            _ => CHANNELS_MAX,
        };
        let peer = &handshake.terms.peer;
        Self {
            index: 0,
            is_running: false,
            stop_reason: None,
            version: handshake.terms.version,
            frame_size: handshake.own.frame_size.min(peer.frame_size).into(),
            may_invalidate: handshake.features() & INVALIDATES != 0,
            credits: Credits::new(handshake),
            liveness: Liveness::new(handshake.has_transport_acks),
            meter: Meter::default(),
            // Enough for a chunk for every channel of both ends, and for the `Down` chunks.
            standalone: StandaloneChunks::new(2 * channels + 128),
            traffic: Traffic::default(),
            channels: BlockArray::default(),
            ready: IndexList::default(),
            awaiting_send_queue: IndexList::default(),
            awaiting_resources: IndexList::default(),
            needing_host: IndexList::default(),
            urgency: Urgency::None,
            burst: 0,
            timed_bytes_sent: 0,
            timed_bytes_completed: 0,
            is_polling: false,
            may_retry: false,
            is_retrying: false,
            to_unreserve: 0,
            report: QueueReport::default(),
            reports_next_frame: true,
            reports_next_traffic: false,
            has_report: false,
        }
    }

    /// The index of the bound channel that has this ID.
    pub(crate) fn find(&self, id: u32) -> Option<usize> {
        let bound = self.channels.get(channel_index_of(id))?;
        (bound.id == id && bound.channel.is_some()).then_some(channel_index_of(id))
    }

    /// Calls `f` under a bound channel's lock, with this queue's index and device. Then puts the
    /// channel into the lists that it needs, except for `ready`.
    ///
    /// Returns the result of `f`, the urgency to [`Self::schedule`], and any refusal by the device.
    fn with_channel<D: QueueDevice<MemoryOf<C>>, R>(
        &mut self,
        channel_index: usize,
        device: &mut D,
        f: impl FnOnce(&mut Channel<C::Host>, usize, &mut MeteredDevice<'_, D>) -> R,
    ) -> Option<(R, Urgency, Option<DeviceRefusal>)> {
        let handle = self.channels.get(channel_index)?.channel.as_ref()?;
        let mut device = MeteredDevice {
            device,
            meter: &mut self.meter,
            must_wait: !self.awaiting_send_queue.is_empty() && !self.is_retrying,
        };
        let (result, needs) = handle.with(|channel| {
            let result = f(channel, self.index, &mut device);
            (
                result,
                channel.poll_queue_needs(self.index, self.is_polling),
            )
        });
        let channels = &mut self.channels;
        match needs.refusal {
            None => {}
            Some(DeviceRefusal::SendQueueFull) => {
                self.awaiting_send_queue.push(channels, channel_index)
            }
            Some(_) => self.awaiting_resources.push(channels, channel_index),
        }
        if needs.needs_host {
            self.needing_host.push(channels, channel_index);
        }
        Some((result, needs.urgency, needs.refusal))
    }

    /// Lists a channel for a turn at the next frame, unless it has nothing to send.
    fn schedule(&mut self, channel_index: usize, urgency: Urgency) {
        if urgency != Urgency::None {
            self.ready.push(&mut self.channels, channel_index);
            self.urgency = self.urgency.max(urgency);
        }
    }

    /// Schedules a channel at its request. A request that is out of date only costs an empty turn.
    pub fn handle_schedule_request(&mut self, request: ScheduleRequest) {
        if let Some(channel_index) = self.find(request.id) {
            self.schedule(channel_index, request.urgency);
        }
    }

    /// Takes the next channel that has atomic callbacks to make, or requests for other queues.
    pub fn poll_needing_host(&mut self) -> Option<C> {
        loop {
            let channel_index = self.needing_host.pop(&mut self.channels)?;
            if let Some(channel) = &self.channels.get(channel_index)?.channel {
                return Some(channel.clone());
            }
        }
    }

    /// Whether a thread has to collect the report, or to serve [`Self::poll_needing_host`].
    pub fn needs_thread(&self) -> bool {
        self.has_report || (!self.is_polling && !self.needing_host.is_empty())
    }

    /// Whether the host has to call [`Session::collect_report`].
    ///
    /// [`Session::collect_report`]: super::session::Session::collect_report
    pub fn has_report(&self) -> bool {
        self.has_report
    }

    /// Why the session has stopped the queue, if it has. The host must then destroy the queue pair.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.stop_reason
    }

    /// Whether the peer has been silent on the queue for too long. The host must then poll the CQ
    /// until it is empty, and call [`Self::handle_cq_drained`].
    pub fn is_suspect(&self) -> bool {
        self.liveness.suspected_failure().is_some()
    }

    /// Fails the queue if it is still suspect, although its CQ has just been found empty.
    pub fn handle_cq_drained(&mut self) {
        if let Some(reason) = self.liveness.suspected_failure() {
            self.fail(reason);
        }
    }

    /// Asks the session to stop the queue.
    fn fail(&mut self, reason: StopReason) {
        self.report.stop_reason.get_or_insert(reason);
        self.has_report |= self.is_running;
    }

    fn note_traffic(&mut self) {
        self.report.has_traffic = true;
        self.has_report |= self.reports_next_traffic;
    }
}

/// The methods that the session calls.
impl<C: ChannelHandle> Queue<C> {
    /// Lets the queue send and receive. Its channels know it by `index`.
    pub(crate) fn start(&mut self, index: usize) {
        self.index = index;
        self.is_running = true;
    }

    /// Makes the queue send no more frames, and drop those that arrive.
    pub(crate) fn stop(&mut self, reason: StopReason) {
        self.is_running = false;
        self.stop_reason.get_or_insert(reason);
    }

    /// Unbinds all channels. Call after the queue pair has been destroyed.
    pub(crate) fn handle_destroyed(&mut self) {
        self.channels = BlockArray::default();
        self.ready = IndexList::default();
        self.awaiting_send_queue = IndexList::default();
        self.awaiting_resources = IndexList::default();
        self.needing_host = IndexList::default();
    }

    /// Allocates a channel's entry. Returns whether [`Self::bind`] is then sure to succeed.
    pub(crate) fn prepare_bind(&mut self, channel_index: usize) -> bool {
        self.channels.get_or_alloc(channel_index).is_ok()
    }

    pub(crate) fn bind(&mut self, id: u32, channel: &C) -> Result<(), Error> {
        let bound = self.channels.get_or_alloc(channel_index_of(id))?;
        bound.id = id;
        bound.channel = Some(channel.clone());
        Ok(())
    }

    pub(crate) fn unbind(&mut self, id: u32) {
        if let Some(bound) = self.find(id).and_then(|index| self.channels.get_mut(index)) {
            bound.channel = None;
        }
    }

    /// Has the next [`Self::retry_refused`] release the MRs of a channel that has left. The session
    /// has no access to the device.
    pub(crate) fn unreserve(&mut self) {
        self.to_unreserve += 1;
        self.may_retry = true;
    }

    /// Adds a chunk to the next frames. The queue fails if it cannot keep the chunk.
    pub(crate) fn push_standalone(&mut self, chunk: StandaloneChunk) -> Result<(), Error> {
        let pushed = self.standalone.push(chunk);
        pushed.inspect_err(|&error| self.fail(StopReason::Failed(error)))
    }

    /// Asks the peer for a frame, and reports the next frame at once.
    pub(crate) fn probe(&mut self) {
        self.liveness.probe();
        self.reports_next_frame = true;
    }

    pub(crate) fn report_next_frame(&mut self) {
        self.reports_next_frame = true;
    }

    /// Sets whether traffic is reported at once, including any since the last report.
    pub(crate) fn report_next_traffic(&mut self, enable: bool) {
        self.reports_next_traffic = enable;
        self.has_report |= enable && self.report.has_traffic;
    }

    /// Limits the bytes in flight, and times the traffic. 0 turns both off.
    pub(crate) fn set_in_flight_limit(&mut self, bytes: u32) {
        self.may_retry |= bytes != self.meter.in_flight_limit;
        self.meter.in_flight_limit = bytes;
    }

    pub(crate) fn handle_tick(&mut self, silent_ticks_max: u32) {
        self.liveness.handle_tick(silent_ticks_max);
        // No event says that DMA addresses are available again, so retry at every tick.
        self.may_retry = true;
    }

    pub(crate) fn handle_probe_tick(&mut self, other_lane_responds: bool) {
        self.liveness
            .handle_probe_tick(other_lane_responds, self.credits.may_send());
    }

    pub(crate) fn stop_probe_ticks(&mut self) {
        self.liveness.stop_probe_ticks();
    }

    pub(crate) fn take_report(&mut self) -> QueueReport {
        let mut report = take(&mut self.report);
        report.silent_ticks = self.liveness.silent_ticks;
        report.is_responsive = self.liveness.is_responsive();
        report.sample = take(&mut self.meter.sample);
        // A request to report at once holds for one event only.
        self.reports_next_traffic &= !report.has_traffic;
        self.reports_next_frame &= !report.has_frames;
        self.has_report = false;
        report
    }
}
