// SPDX-License-Identifier: GPL-2.0

//! One queue pair of a lane, and the channels that use it.
//!
//! A queue has a lock of its own, which with its channels' is all that a message takes. The host
//! drives it in two ways:
//!
//! - A *sender* passes on a channel's [`ScheduleRequest`], and then calls [`Queue::poll_transmit`] for as long as
//!   [`Queue::has_frame`] holds.
//! - A *poller* hands it completions between [`Queue::start_polling`] and [`Queue::end_polling`],
//!   makes the callbacks that do not sleep, and then transmits likewise. Meanwhile senders leave
//!   their frames to the poller.
//!
//! Whatever concerns the session is left to a thread: see [`ReceiveAction::CallSession`] and [`Queue::has_report`].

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
use super::frame::{Goodbye, Speed};
use super::handshake::Handshake;
use super::hello::{INVALIDATES, QUEUES};
use super::ports::Announcement;
use super::{channel_index_of, Error, Host, CHANNELS_MAX};
use core::mem::take;

/// Most channels of a session with a peer that lacks [`QUEUES`].
pub(crate) const CHANNELS_MAX_WITHOUT_QUEUES: usize = 256;

type MemoryOf<C> = <<C as ChannelHandle>::Host as Host>::Memory;

/// A shared reference to a queue, as its session has it.
pub trait QueueHandle: Clone {
    /// A reference to one of its channels.
    type Channel: ChannelHandle;

    /// Calls `f` under the queue's lock, and then has the queue do whatever that has given it.
    fn with<R>(&self, f: impl FnOnce(&mut Queue<Self::Channel>) -> R) -> R;

    /// A reference for a channel to keep.
    fn queue_ref(&self) -> <<Self::Channel as ChannelHandle>::Host as Host>::QueueRef;

    /// The completion vector of its device that suits a CPU.
    fn vector_for(&self, cpu: u32) -> u32;

    /// A channel has asked for the CPU of this queue's vector, so the queue is to poll on no other.
    fn pin_to_cpu(&self) {}
}

/// Why a session has no more use for a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// A newer lane takes over, or there is no room for another.
    Replaced,
    /// The peer has sent nothing on it for too long.
    Silent,
    /// It has stopped answering, while another lane does.
    Unresponsive,
    /// The peer has kept memory for too long.
    MemoryOverdue,
    /// The peer has destroyed its end.
    PeerDown,
    /// One end has said goodbye, or there has been no channel for long.
    Goodbye,
    /// The admin has drained it.
    Disabled,
    /// The host asked.
    Requested,
    /// The host has seen it fail.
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

/// What a queue has seen since its session last asked.
#[derive(Clone, Copy, Default)]
pub(crate) struct QueueReport {
    pub(crate) has_frames: bool,
    /// There has been more than heartbeats.
    pub(crate) has_traffic: bool,
    /// It has found that it cannot go on.
    pub(crate) stop_reason: Option<StopReason>,
    pub(crate) silent_ticks: u32,
    /// It has answered within the last few pulses.
    pub(crate) is_responsive: bool,
    pub(crate) sample: SpeedSample,
}

/// The lists in which members wait: for a frame, for room in the send queue, for an MR, and for the
/// host's attention.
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

/// One queue pair of a lane.
pub struct Queue<C: ChannelHandle> {
    /// Its index in its channels.
    index: usize,
    is_running: bool,
    stop_reason: Option<StopReason>,
    version: u8,
    frame_size: usize,
    may_invalidate: bool,
    credits: Credits,
    liveness: Liveness,
    meter: Meter,
    standalone: StandaloneChunks<C::Host>,
    traffic: Traffic,

    /// By their place in the session.
    channels: BlockArray<C::Host, BoundChannel<C>>,
    ready: IndexList<READY>,
    awaiting_send_queue: IndexList<AWAITING_SEND_QUEUE>,
    awaiting_resources: IndexList<AWAITING_RESOURCES>,
    needing_host: IndexList<NEEDING_HOST>,
    /// That of the most urgent member in `ready`, or more.
    urgency: Urgency,
    /// Frames of packed messages that have left with no sign of progress.
    burst: u32,
    /// Counts the bytes of the frames that the meter times, up to the last sent and completed.
    timed_bytes: [u32; 2],
    is_polling: bool,
    /// The device may now take what it has refused.
    may_retry: bool,
    is_retrying: bool,
    /// Members have left whose MRs the device still sets aside.
    to_unreserve: u32,

    report: QueueReport,
    /// The session is to hear at once of the next frame, and of the next that has a chunk.
    reports_next_frame: bool,
    reports_next_traffic: bool,
    has_report: bool,
}

impl<C: ChannelHandle> Queue<C> {
    /// Makes a queue that does nothing until a session has taken it.
    pub fn new(handshake: &Handshake) -> Self {
        let channels = match handshake.features() & QUEUES {
            0 => CHANNELS_MAX_WITHOUT_QUEUES,
            _ => CHANNELS_MAX,
        };
        Self {
            index: 0,
            is_running: false,
            stop_reason: None,
            version: handshake.terms.version,
            frame_size: handshake
                .own
                .frame_size
                .min(handshake.terms.peer.frame_size)
                .into(),
            may_invalidate: handshake.features() & INVALIDATES != 0,
            credits: Credits::new(handshake),
            liveness: Liveness::new(handshake.has_transport_acks),
            meter: Meter::default(),
            // Enough for every channel of both ends, and for lanes that come and go.
            standalone: StandaloneChunks::new(2 * channels + 128),
            traffic: Traffic::default(),
            channels: BlockArray::default(),
            ready: IndexList::default(),
            awaiting_send_queue: IndexList::default(),
            awaiting_resources: IndexList::default(),
            needing_host: IndexList::default(),
            urgency: Urgency::None,
            burst: 0,
            timed_bytes: [0; 2],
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

    /// The place of the member that has this ID.
    fn find(&self, id: u32) -> Option<usize> {
        let member = self.channels.get(channel_index_of(id))?;
        (member.id == id && member.channel.is_some()).then_some(channel_index_of(id))
    }

    /// Calls `f` on a member, with this queue's index and device, and notes what it then needs.
    fn with_channel<D: QueueDevice<MemoryOf<C>>, R>(
        &mut self,
        channel_index: usize,
        device: &mut D,
        f: impl FnOnce(&mut Channel<C::Host>, usize, &mut MeteredDevice<'_, D>) -> R,
    ) -> Option<(R, Urgency, Option<DeviceRefusal>)> {
        let (index, is_polling, meter) = (self.index, self.is_polling, &mut self.meter);
        let must_wait = !self.awaiting_send_queue.is_empty() && !self.is_retrying;
        let (result, needs) = self
            .channels
            .get(channel_index)?
            .channel
            .as_ref()?
            .with(|channel| {
                let result = f(
                    channel,
                    index,
                    &mut MeteredDevice {
                        device,
                        meter,
                        must_wait,
                    },
                );
                (result, channel.poll_queue_needs(index, is_polling))
            });
        match needs.refusal {
            None => {}
            Some(DeviceRefusal::SendQueueFull) => self
                .awaiting_send_queue
                .push(&mut self.channels, channel_index),
            Some(_) => self
                .awaiting_resources
                .push(&mut self.channels, channel_index),
        }
        if needs.needs_host {
            self.needing_host.push(&mut self.channels, channel_index);
        }
        Some((result, needs.urgency, needs.refusal))
    }

    fn schedule(&mut self, channel_index: usize, urgency: Urgency) {
        if urgency != Urgency::None {
            self.ready.push(&mut self.channels, channel_index);
            self.urgency = self.urgency.max(urgency);
        }
    }

    /// Notes what a channel has asked for. That may no longer hold, which its next turn shows.
    pub fn handle_schedule_request(&mut self, request: ScheduleRequest) {
        if let Some(channel_index) = self.find(request.id) {
            self.schedule(channel_index, request.urgency);
        }
    }

    /// A channel that has callbacks to make, or requests for other queues.
    pub fn next_needing_host(&mut self) -> Option<C> {
        loop {
            let channel_index = self.needing_host.pop(&mut self.channels)?;
            if let Some(channel) = &self.channels.get(channel_index)?.channel {
                return Some(channel.clone());
            }
        }
    }

    /// Whether the host has to poll the queue, or to see its session, from a thread.
    pub fn needs_thread(&self) -> bool {
        self.has_report || (!self.is_polling && !self.needing_host.is_empty())
    }

    /// Whether the host is to call [`Session::collect_report`](super::session::Session::collect_report).
    pub fn has_report(&self) -> bool {
        self.has_report
    }

    /// Why the host is to destroy the queue pair, and then tell the session.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.stop_reason
    }

    /// Whether the host has to poll, and then to call [`Self::on_cq_drained`].
    pub fn is_suspect(&self) -> bool {
        self.liveness.suspected_failure().is_some()
    }

    /// The queue pair has no completion waiting.
    pub fn on_cq_drained(&mut self) {
        if let Some(why) = self.liveness.suspected_failure() {
            self.fail(why);
        }
    }

    fn fail(&mut self, why: StopReason) {
        self.report.stop_reason.get_or_insert(why);
        self.has_report |= self.is_running;
    }

    fn note_traffic(&mut self) {
        self.report.has_traffic = true;
        self.has_report |= self.reports_next_traffic;
    }

    // The rest is for its session.

    pub(crate) fn start(&mut self, index: usize) {
        (self.index, self.is_running) = (index, true);
    }

    /// Has the queue send and take no more frames.
    pub(crate) fn stop(&mut self, why: StopReason) {
        self.is_running = false;
        self.stop_reason.get_or_insert(why);
    }

    /// Its queue pair has been destroyed.
    pub(crate) fn on_destroyed(&mut self) {
        self.channels = BlockArray::default();
        (
            self.ready,
            self.awaiting_send_queue,
            self.awaiting_resources,
            self.needing_host,
        ) = Default::default();
    }

    /// Returns whether [`Self::bind`] is sure to succeed for a place.
    pub(crate) fn prepare_bind(&mut self, channel_index: usize) -> bool {
        self.channels.get_or_alloc(channel_index).is_ok()
    }

    /// Makes a channel a member.
    pub(crate) fn bind(&mut self, id: u32, channel: &C) -> Result<(), Error> {
        let member = self.channels.get_or_alloc(channel_index_of(id))?;
        (member.id, member.channel) = (id, Some(channel.clone()));
        Ok(())
    }

    pub(crate) fn is_bound(&self, id: u32) -> bool {
        self.find(id).is_some()
    }

    pub(crate) fn unbind(&mut self, id: u32) {
        if let Some(member) = self.find(id).and_then(|it| self.channels.get_mut(it)) {
            member.channel = None;
        }
    }

    /// A channel that had MRs set aside has left.
    pub(crate) fn unreserve(&mut self) {
        (self.to_unreserve, self.may_retry) = (self.to_unreserve + 1, true);
    }

    pub(crate) fn push_standalone(&mut self, chunk: StandaloneChunk) -> Result<(), Error> {
        let pushed = self.standalone.push(chunk);
        pushed.inspect_err(|&error| self.fail(StopReason::Failed(error)))
    }

    pub(crate) fn send_ports(&mut self, ports: Announcement) {
        self.standalone.set_ports(ports);
    }

    pub(crate) fn send_speed(&mut self, bytes_per_ms: u32) {
        self.standalone.set_speed(Speed {
            bytes_per_ms: bytes_per_ms.into(),
            reserved: 0.into(),
        });
    }

    pub(crate) fn send_goodbye(&mut self, flags: u32) {
        self.standalone.set_goodbye(Goodbye {
            flags: flags.into(),
            reserved: 0.into(),
        });
    }

    /// Asks the peer's node for a frame, which will be news.
    pub(crate) fn probe(&mut self) {
        self.liveness.probe();
        self.reports_next_frame = true;
    }

    /// Has the next frame be news.
    pub(crate) fn report_next_frame(&mut self) {
        self.reports_next_frame = true;
    }

    pub(crate) fn stop_probe_ticks(&mut self) {
        self.liveness.stop_probe_ticks();
    }

    /// Whether the next traffic is news.
    pub(crate) fn report_next_traffic(&mut self, is_news: bool) {
        self.reports_next_traffic = is_news;
        self.has_report |= is_news && self.report.has_traffic;
    }

    /// Times its traffic, and lets so many bytes of transfers be in flight; or with 0 does neither.
    pub(crate) fn set_in_flight_limit(&mut self, bytes: u32) {
        self.may_retry |= bytes != self.meter.in_flight_limit;
        self.meter.in_flight_limit = bytes;
    }

    pub(crate) fn on_tick(&mut self, silent_ticks: u32) {
        self.liveness.on_tick(silent_ticks);
        // Nothing tells when DMA addresses are to be had again.
        self.may_retry = true;
    }

    pub(crate) fn on_probe_tick(&mut self, another_is_fine: bool) {
        self.liveness
            .on_probe_tick(another_is_fine, self.credits.may_send());
    }

    pub(crate) fn take_report(&mut self) -> QueueReport {
        let mut report = take(&mut self.report);
        (report.silent_ticks, report.is_responsive) =
            (self.liveness.silent_ticks, self.liveness.is_responsive());
        report.sample = take(&mut self.meter.sample);
        self.reports_next_traffic &= !report.has_traffic;
        self.reports_next_frame &= !report.has_frames;
        self.has_report = false;
        report
    }

    pub(crate) fn traffic(&self) -> Traffic {
        self.traffic
    }
}
