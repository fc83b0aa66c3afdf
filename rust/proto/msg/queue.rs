// SPDX-License-Identifier: GPL-2.0

//! One queue pair of a lane, and the channels that use it.
//!
//! A queue has a lock of its own, which with its channels' is all that a message takes. The host
//! drives it in two ways:
//!
//! - A *sender* passes on a channel's [`Request`], and then calls [`Queue::transmit`] for as long as
//!   [`Queue::has_frame`] holds.
//! - A *poller* hands it completions between [`Queue::start_polling`] and [`Queue::end_polling`],
//!   makes the callbacks that do not sleep, and then transmits likewise. Meanwhile senders leave
//!   their frames to the poller.
//!
//! Whatever concerns the session is left to a thread: see [`Step::Session`] and [`Queue::has_news`].

mod credits;
mod liveness;
mod meter;
mod notices;
mod receive;
mod transmit;

pub(crate) use liveness::PULSES;
pub(crate) use meter::Sample;
pub(crate) use notices::Notice;
pub use receive::{Cursor, Direct, Step};
pub use transmit::{Outgoing, Receipt};

use self::credits::Credits;
use self::liveness::Liveness;
use self::meter::{Meter, Metered};
use self::notices::Notices;
use super::blocks::{Blocks, Link, Linked, List};
use super::channel::{Channel, ChannelHandle, Request, Urgency};
use super::device::{Device, Refusal};
use super::frame::{Goodbye, Speed};
use super::handshake::Handshake;
use super::hello::{INVALIDATES, QUEUES};
use super::ports::Announcement;
use super::{place_of, Error, Host, CHANNELS_MAX};
use core::mem::take;

/// Most channels of a session with a peer that lacks [`QUEUES`].
pub(crate) const CHANNELS_FEW: usize = 256;

type MemoryOf<C> = <<C as ChannelHandle>::Host as Host>::Memory;

/// A shared reference to a queue, as its session has it.
pub trait QueueHandle: Clone {
    /// A reference to one of its channels.
    type Channel: ChannelHandle;

    /// Calls `f` under the queue's lock, and then has the queue do whatever that has given it.
    fn with<R>(&self, f: impl FnOnce(&mut Queue<Self::Channel>) -> R) -> R;

    /// A reference for a channel to keep.
    fn reference(&self) -> <<Self::Channel as ChannelHandle>::Host as Host>::QueueRef;

    /// The completion vector of its device that suits a CPU.
    fn vector_for(&self, cpu: u32) -> u32;

    /// A channel has asked for the CPU of this queue's vector, so the queue is to poll on no other.
    fn keep_cpu(&self) {}
}

/// Why a session has no more use for a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// A newer lane takes over, or there is no room for another.
    Replaced,
    /// The peer has sent nothing on it for too long.
    Silent,
    /// It has stopped answering, while another lane does.
    Mute,
    /// The peer has kept memory for too long.
    Overdue,
    /// The peer has destroyed its end.
    Dropped,
    /// One end has said goodbye, or there has been no channel for long.
    Parted,
    /// The admin has drained it.
    Disabled,
    /// The host asked.
    Asked,
    /// The host has seen it fail.
    Failed(Error),
}

impl Stop {
    /// What went wrong, unless the queue was meant to stop.
    pub fn error(self) -> Option<Error> {
        match self {
            Self::Silent | Self::Mute | Self::Overdue => Some(Error::TimedOut),
            Self::Dropped => Some(Error::Reset),
            Self::Failed(error) => Some(error),
            Self::Replaced | Self::Parted | Self::Disabled | Self::Asked => None,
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
pub(crate) struct Report {
    pub(crate) has_frames: bool,
    /// There has been more than heartbeats.
    pub(crate) has_traffic: bool,
    /// It has found that it cannot go on.
    pub(crate) verdict: Option<Stop>,
    pub(crate) silent_ticks: u32,
    /// It has answered within the last few pulses.
    pub(crate) is_fine: bool,
    pub(crate) sample: Sample,
}

/// The lists in which members wait: for a frame, for room in the send queue, for an MR, and for the
/// host's attention.
const READY: usize = 0;
const FULL: usize = 1;
const SHORT: usize = 2;
const ATTENTION: usize = 3;

struct Member<C> {
    channel: Option<C>,
    id: u32,
    links: [Link; 4],
}

impl<C> Default for Member<C> {
    fn default() -> Self {
        Self {
            channel: None,
            id: 0,
            links: Default::default(),
        }
    }
}

impl<C> Linked for Member<C> {
    fn link(&mut self, list: usize) -> &mut Link {
        &mut self.links[list]
    }
}

/// One queue pair of a lane.
pub struct Queue<C: ChannelHandle> {
    /// Its index in its channels.
    index: usize,
    is_running: bool,
    stop: Option<Stop>,
    version: u8,
    frame_size: usize,
    may_invalidate: bool,
    credits: Credits,
    liveness: Liveness,
    meter: Meter,
    notices: Notices<C::Host>,
    traffic: Traffic,

    /// By their place in the session.
    members: Blocks<C::Host, Member<C>>,
    ready: List<READY>,
    full: List<FULL>,
    short: List<SHORT>,
    attention: List<ATTENTION>,
    /// That of the most urgent member in `ready`, or more.
    urgency: Urgency,
    /// Frames of packed messages that have left with no sign of progress.
    burst: u32,
    /// Counts the bytes of the frames that the meter times, up to the last sent and completed.
    timed: [u32; 2],
    is_polling: bool,
    /// The device may now take what it has refused.
    may_retry: bool,
    is_retrying: bool,
    /// Members have left whose MRs the device still sets aside.
    to_unreserve: u32,

    report: Report,
    /// The session is to hear at once of the next frame, and of the next that has a chunk.
    wants_frame: bool,
    wants_traffic: bool,
    has_news: bool,
}

impl<C: ChannelHandle> Queue<C> {
    /// Makes a queue that does nothing until a session has taken it.
    pub fn new(handshake: &Handshake) -> Self {
        let channels = match handshake.features() & QUEUES {
            0 => CHANNELS_FEW,
            _ => CHANNELS_MAX,
        };
        Self {
            index: 0,
            is_running: false,
            stop: None,
            version: handshake.terms.version,
            frame_size: handshake
                .own
                .frame_size
                .min(handshake.terms.peer.frame_size)
                .into(),
            may_invalidate: handshake.features() & INVALIDATES != 0,
            credits: Credits::new(handshake),
            liveness: Liveness::new(handshake.acknowledges),
            meter: Meter::default(),
            // Enough for every channel of both ends, and for lanes that come and go.
            notices: Notices::new(2 * channels + 128),
            traffic: Traffic::default(),
            members: Blocks::default(),
            ready: List::default(),
            full: List::default(),
            short: List::default(),
            attention: List::default(),
            urgency: Urgency::None,
            burst: 0,
            timed: [0; 2],
            is_polling: false,
            may_retry: false,
            is_retrying: false,
            to_unreserve: 0,
            report: Report::default(),
            wants_frame: true,
            wants_traffic: false,
            has_news: false,
        }
    }

    /// The place of the member that has this ID.
    fn find(&self, id: u32) -> Option<usize> {
        let member = self.members.get(place_of(id))?;
        (member.id == id && member.channel.is_some()).then_some(place_of(id))
    }

    /// Calls `f` on a member, with this queue's index and device, and notes what it then needs.
    fn visit<D: Device<MemoryOf<C>>, R>(
        &mut self,
        place: usize,
        device: &mut D,
        f: impl FnOnce(&mut Channel<C::Host>, usize, &mut Metered<'_, D>) -> R,
    ) -> Option<(R, Urgency, Option<Refusal>)> {
        let (index, is_polling, meter) = (self.index, self.is_polling, &mut self.meter);
        let must_wait = !self.full.is_empty() && !self.is_retrying;
        let (result, needs) = self.members.get(place)?.channel.as_ref()?.with(|channel| {
            let result = f(
                channel,
                index,
                &mut Metered {
                    device,
                    meter,
                    must_wait,
                },
            );
            (result, channel.report(index, is_polling))
        });
        match needs.refusal {
            None => {}
            Some(Refusal::Full) => self.full.push(&mut self.members, place),
            Some(_) => self.short.push(&mut self.members, place),
        }
        if needs.attention {
            self.attention.push(&mut self.members, place);
        }
        Some((result, needs.urgency, needs.refusal))
    }

    fn schedule(&mut self, place: usize, urgency: Urgency) {
        if urgency != Urgency::None {
            self.ready.push(&mut self.members, place);
            self.urgency = self.urgency.max(urgency);
        }
    }

    /// Notes what a channel has asked for. That may no longer hold, which its next turn shows.
    pub fn request(&mut self, request: Request) {
        if let Some(place) = self.find(request.id) {
            self.schedule(place, request.urgency);
        }
    }

    /// A channel that has callbacks to make, or requests for other queues.
    pub fn next_attention(&mut self) -> Option<C> {
        loop {
            let place = self.attention.pop(&mut self.members)?;
            if let Some(channel) = &self.members.get(place)?.channel {
                return Some(channel.clone());
            }
        }
    }

    /// Whether the host has to poll the queue, or to see its session, from a thread.
    pub fn wants_thread(&self) -> bool {
        self.has_news || (!self.is_polling && !self.attention.is_empty())
    }

    /// Whether the host is to call [`Session::poll_queue`](super::session::Session::poll_queue).
    pub fn has_news(&self) -> bool {
        self.has_news
    }

    /// Why the host is to destroy the queue pair, and then tell the session.
    pub fn stop(&self) -> Option<Stop> {
        self.stop
    }

    /// Whether the host has to poll, and then to call [`Self::drained`].
    pub fn is_suspect(&self) -> bool {
        self.liveness.suspicion().is_some()
    }

    /// The queue pair has no completion waiting.
    pub fn drained(&mut self) {
        if let Some(why) = self.liveness.suspicion() {
            self.fail(why);
        }
    }

    fn fail(&mut self, why: Stop) {
        self.report.verdict.get_or_insert(why);
        self.has_news |= self.is_running;
    }

    fn note_traffic(&mut self) {
        self.report.has_traffic = true;
        self.has_news |= self.wants_traffic;
    }

    // The rest is for its session.

    pub(crate) fn start(&mut self, index: usize) {
        (self.index, self.is_running) = (index, true);
    }

    /// Has the queue send and take no more frames.
    pub(crate) fn halt(&mut self, why: Stop) {
        self.is_running = false;
        self.stop.get_or_insert(why);
    }

    /// Its queue pair has been destroyed.
    pub(crate) fn clear(&mut self) {
        self.members = Blocks::default();
        (self.ready, self.full, self.short, self.attention) = Default::default();
    }

    /// Returns whether [`Self::bind`] is sure to succeed for a place.
    pub(crate) fn make_room(&mut self, place: usize) -> bool {
        self.members.make(place).is_ok()
    }

    /// Makes a channel a member.
    pub(crate) fn bind(&mut self, id: u32, channel: &C) -> Result<(), Error> {
        let member = self.members.make(place_of(id))?;
        (member.id, member.channel) = (id, Some(channel.clone()));
        Ok(())
    }

    pub(crate) fn has(&self, id: u32) -> bool {
        self.find(id).is_some()
    }

    pub(crate) fn unbind(&mut self, id: u32) {
        if let Some(member) = self.find(id).and_then(|it| self.members.get_mut(it)) {
            member.channel = None;
        }
    }

    /// A channel that had MRs set aside has left.
    pub(crate) fn unreserve(&mut self) {
        (self.to_unreserve, self.may_retry) = (self.to_unreserve + 1, true);
    }

    pub(crate) fn notify(&mut self, notice: Notice) -> Result<(), Error> {
        let pushed = self.notices.push(notice);
        pushed.inspect_err(|&error| self.fail(Stop::Failed(error)))
    }

    pub(crate) fn announce(&mut self, ports: Announcement) {
        self.notices.set_ports(ports);
    }

    pub(crate) fn tell_speed(&mut self, bytes_per_ms: u32) {
        self.notices.set_speed(Speed {
            bytes_per_ms: bytes_per_ms.into(),
            reserved: 0.into(),
        });
    }

    pub(crate) fn say_goodbye(&mut self, flags: u32) {
        self.notices.set_goodbye(Goodbye {
            flags: flags.into(),
            reserved: 0.into(),
        });
    }

    /// Asks the peer's node for a frame, which will be news.
    pub(crate) fn probe(&mut self) {
        self.liveness.probe();
        self.wants_frame = true;
    }

    /// Has the next frame be news.
    pub(crate) fn await_frame(&mut self) {
        self.wants_frame = true;
    }

    pub(crate) fn stop_pulses(&mut self) {
        self.liveness.stop_pulses();
    }

    /// Whether the next traffic is news.
    pub(crate) fn await_traffic(&mut self, is_news: bool) {
        self.wants_traffic = is_news;
        self.has_news |= is_news && self.report.has_traffic;
    }

    /// Times its traffic, and lets so many bytes of transfers be in flight; or with 0 does neither.
    pub(crate) fn set_limit(&mut self, bytes: u32) {
        self.may_retry |= bytes != self.meter.limit;
        self.meter.limit = bytes;
    }

    pub(crate) fn tick(&mut self, silent_ticks: u32) {
        self.liveness.tick(silent_ticks);
        // Nothing tells when DMA addresses are to be had again.
        self.may_retry = true;
    }

    pub(crate) fn pulse(&mut self, another_is_fine: bool) {
        self.liveness
            .pulse(another_is_fine, self.credits.may_send());
    }

    pub(crate) fn take_report(&mut self) -> Report {
        let mut report = take(&mut self.report);
        (report.silent_ticks, report.is_fine) =
            (self.liveness.silent_ticks, self.liveness.is_fine());
        report.sample = take(&mut self.meter.sample);
        self.wants_traffic &= !report.has_traffic;
        self.wants_frame &= !report.has_frames;
        self.has_news = false;
        report
    }

    pub(crate) fn traffic(&self) -> Traffic {
        self.traffic
    }
}
