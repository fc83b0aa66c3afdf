// SPDX-License-Identifier: GPL-2.0

//! Whether the peer is there, what the two nodes say of themselves, and when to dial.

use super::addresses::AddressRotation;
use super::timers::SILENT_TICKS_MIN;
use super::Session;
use crate::proto::gid::Gid;
use crate::proto::msg::channel::ChannelHandle as _;
use crate::proto::msg::dial_timer::DialTimer;
use crate::proto::msg::frame::{Goodbye, IDLE, LANE, QUEUE};
use crate::proto::msg::handshake::Handshake;
use crate::proto::msg::hello::CHECKS_ADDRESS;
use crate::proto::msg::lane::{DialState, Lane, QueueId};
use crate::proto::msg::ports::Announcement;
use crate::proto::msg::ports::PortPair;
use crate::proto::msg::queue::{QueueHandle, StopReason};
use crate::proto::msg::set::LaneSet;
use crate::proto::msg::{Error, Time, NEVER};

/// The longest between dials of the destination that a client gave.
const RETRY_MS: Time = 1000;
/// While no channel waits, that grows to this part of the time for which the peer has been away.
const ABSENCE_PART: Time = 8;
const RETRY_IDLE_MS: Time = 30_000;
/// How long that dial waits for one that is more likely to be made.
const DIAL_DEFER_MS: Time = 1000;
/// Refusals with no reason mean that nobody listens once they have gone on for this long.
const REJECTED_WITHOUT_REASON_MS: Time = 1000;

/// How long a lane goes without further queues after one could not be had.
const QUEUE_RETRY_MS: Time = 10_000;

/// What a session knows of its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It has not answered yet, or the session has lapsed.
    Unknown,
    /// It has been heard lately.
    Alive,
    /// It has been silent for too long.
    Dead,
    /// It has stopped, and said so.
    Left,
}

/// A connection to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DialKind {
    /// To wherever clients have found the peer, from any port.
    Destination,
    /// Between these ports, to this port number.
    Pair(PortPair, u16),
    /// A further queue for the lane that has this name, to this port number.
    FurtherQueue(QueueId, u64, u16),
}

/// A goodbye that waits for the peer to take the lanes down.
#[derive(Clone, Copy)]
pub(super) struct PendingGoodbye {
    flags: u32,
    pub(super) ticks: u8,
}

pub(super) struct PeerState {
    pub(super) presence: Presence,
    /// The host has not taken it yet.
    has_presence_changed: bool,
    pub(super) watches: u32,
    /// The peer is this node, for which one lane is enough.
    pub(super) is_self: bool,
    pub(super) own_ports: Announcement,
    pub(super) peer_ports: Announcement,
    /// The pairs have yet to follow those two.
    pub(super) are_pairs_stale: bool,
    /// The host should choose again which of its addresses to announce.
    pub(super) is_announcement_stale: bool,
    pub(super) rotation: AddressRotation,
    /// What both nodes have, once they have met.
    pub(super) features: Option<u64>,
    /// This end's identity is the greater.
    pub(super) is_greater: bool,
    /// This end dialled the lane that came first.
    pub(super) dials_first: bool,
    pub(super) goodbye: Option<PendingGoodbye>,
    pub(super) silent_ticks: u32,
    /// Someone else has claimed to be the peer's successor, and the peer has not been heard since.
    pub(super) awaits_urgent_probe: bool,
    /// The peer has been asked for a frame, which will be news.
    awaits_probe: bool,
    /// Why the latest dial has failed, unless a lane has been heard since.
    pub(super) error: Option<Error>,
    /// When the latest run of [`Error::RejectedWithoutReason`] began.
    refused_since: Option<Time>,
    pub(super) down_since: Time,
    pub(super) dial_timer: DialTimer,
    is_dialling: bool,
}

impl PeerState {
    pub(super) fn new(now: Time, seed: u32) -> Self {
        Self {
            presence: Presence::Unknown,
            has_presence_changed: false,
            watches: 0,
            is_self: false,
            own_ports: Announcement::default(),
            peer_ports: Announcement::default(),
            are_pairs_stale: false,
            is_announcement_stale: false,
            rotation: AddressRotation::default(),
            features: None,
            is_greater: false,
            dials_first: false,
            goodbye: None,
            silent_ticks: 0,
            awaits_urgent_probe: false,
            awaits_probe: false,
            refused_since: None,
            error: None,
            down_since: now,
            dial_timer: DialTimer::new(now, seed),
            is_dialling: false,
        }
    }

    /// A lane has been offered, which may be the only one.
    pub(super) fn on_lane_added(&mut self, handshake: &Handshake, is_first: bool) {
        self.features = Some(handshake.features());
        self.is_greater = handshake.own.identity > handshake.terms.peer.identity;
        self.is_self = handshake.terms.peer.identity == handshake.own.identity;
        if is_first {
            self.dials_first = handshake.is_dialler;
        }
    }

    /// The last lane is down.
    pub(super) fn on_last_lane_down(&mut self, now: Time, dials_first: bool) {
        let defer_ms = if dials_first { 0 } else { DIAL_DEFER_MS };
        self.dial_timer.back_off(now + defer_ms, RETRY_MS);
        self.peer_ports.is_watching = false;
        if self.goodbye.take().is_some() {
            self.reset_presence();
        }
    }

    /// Stops caring whether the peer is alive.
    pub(super) fn reset_presence(&mut self) {
        if self.presence == Presence::Alive {
            (self.presence, self.silent_ticks) = (Presence::Unknown, 0);
        }
        self.awaits_urgent_probe = false;
    }
}

impl<Q: QueueHandle> Session<Q> {
    pub(super) fn set_presence(&mut self, presence: Presence) {
        self.peer.presence = presence;
        (self.peer.awaits_urgent_probe, self.peer.awaits_probe) = (false, false);
        (self.peer.has_presence_changed, self.timers.is_due_now) = (true, true);
        if presence != Presence::Alive {
            self.each_first_queue(|queue| queue.report_next_frame());
        }
    }

    /// A frame has arrived.
    pub(super) fn on_frame_received(&mut self) {
        self.peer.silent_ticks = 0;
        if self.peer.presence != Presence::Alive
            || self.peer.awaits_urgent_probe
            || self.peer.awaits_probe
        {
            self.set_presence(Presence::Alive);
        }
    }

    /// Whether the peer's presence has changed, or a doubt has ended, since the last call.
    pub fn take_presence_changed(&mut self) -> bool {
        core::mem::take(&mut self.peer.has_presence_changed)
    }

    /// Returns whether the peer has yet to answer a doubt, which with `raise` starts now.
    ///
    /// It is for when someone claims to be its next incarnation: it has to answer soon, or be dead.
    pub fn check_alive_urgently(&mut self, raise: bool) -> bool {
        if raise && !self.peer.awaits_urgent_probe {
            self.probe();
            (self.peer.awaits_urgent_probe, self.peer.silent_ticks) = (true, 0);
        }
        self.peer.awaits_urgent_probe
    }

    /// As [`Self::check_alive_urgently`], but the peer has as long to answer as ever.
    pub fn check_alive(&mut self, raise: bool) -> bool {
        if raise && !self.peer.awaits_probe {
            self.probe();
            self.peer.awaits_probe = true;
        }
        self.peer.awaits_probe
    }

    fn probe(&mut self) {
        // Frames that came before the question are no answer to it.
        self.collect_all_reports();
        self.each_first_queue(|queue| queue.probe());
    }

    pub(super) fn is_responsive(&self) -> bool {
        // A lane that is new has had no time to be heard.
        let is_lively = |it: &Lane<Q>| {
            it.running_queues()
                .any(|it| it.silent_ticks <= SILENT_TICKS_MIN)
        };
        !self.lanes_where(self.running, is_lively).is_empty()
    }

    /// Whether the peer can be asked if it has an address, by [`Channel::expect_address`].
    ///
    /// [`Channel::expect_address`]: crate::proto::msg::channel::Channel::expect_address
    pub fn peer_checks_address(&self) -> bool {
        self.peer
            .features
            .is_some_and(|it| it & CHECKS_ADDRESS != 0)
    }

    /// Whether an address is among the peer's ports.
    pub fn peer_announces(&self, address: &Gid) -> bool {
        let mut ports = self.peer.peer_ports.ports().iter();
        ports.any(|it| it.endpoint.address == *address)
    }

    /// Whether the peer has an active port at any other address.
    pub fn peer_announces_other(&self, address: &Gid) -> bool {
        let mut ports = self.peer.peer_ports.ports().iter();
        ports.any(|it| it.active && it.endpoint.address != *address)
    }

    /// Takes this node's ports.
    pub fn set_own_ports(&mut self, mut own: Announcement) {
        own.is_watching = self.peer.watches > 0;
        if core::mem::replace(&mut self.peer.own_ports, own) != own {
            self.each_first_queue(|queue| queue.send_ports(own));
            (self.peer.are_pairs_stale, self.timers.is_due_now) = (true, true);
        }
    }

    /// With any watch, the session is kept and its peer is dialled for as long as that is away.
    pub fn set_watches(&mut self, watches: u32) {
        self.peer.watches = watches;
        self.timers.is_due_now = true;
        self.set_own_ports(self.peer.own_ports);
    }

    pub(super) fn handle_peer_ports(&mut self, peer: Announcement) {
        if core::mem::replace(&mut self.peer.peer_ports, peer) != peer {
            self.peer.is_announcement_stale = true;
            (self.peer.are_pairs_stale, self.timers.is_due_now) = (true, true);
        }
    }

    /// This node stops. The session ends once the peer has been told, or cannot be.
    pub fn leave(&mut self) {
        match self.peer.goodbye {
            Some(parting) if parting.flags == 0 && !self.running.is_empty() => {}
            _ => self.send_goodbye(0),
        }
    }

    pub(super) fn send_goodbye(&mut self, flags: u32) {
        if self.running.is_empty() {
            self.stop_lanes(self.existing, StopReason::Goodbye);
            return self.terminate(Error::Reset);
        }
        self.peer.goodbye = Some(PendingGoodbye { flags, ticks: 0 });
        self.each_first_queue(|queue| queue.send_goodbye(flags));
    }

    pub(super) fn handle_goodbye(&mut self, id: QueueId, goodbye: &Goodbye) {
        if goodbye.flags.get() & QUEUE != 0 && id.number != 0 {
            return self.stop_further(id, StopReason::Goodbye);
        }
        if goodbye.flags.get() & LANE != 0 {
            return self.stop_lanes(LaneSet::of(id.lane.into()), StopReason::Disabled);
        }
        self.stop_lanes(self.existing, StopReason::Goodbye);
        if goodbye.flags.get() & IDLE != 0 {
            return self.peer.reset_presence();
        }
        self.terminate(Error::Reset);
        self.set_presence(Presence::Left);
    }

    /// Whether there is a reason to have a lane. One is to learn what has become of the peer.
    pub fn is_wanted(&self) -> bool {
        let peer_state = &self.peer;
        self.table.len() > 0 || peer_state.watches > 0 || peer_state.presence == Presence::Alive
    }

    /// When to dial a client's destination. With a peer that is not responsive, a channel that waits
    /// to open is reason enough: its address may be another node's by now.
    fn destination_dial_due(&self) -> Time {
        let is_in_doubt = || !self.is_responsive() && self.opening_channels().next().is_some();
        match !self.peer.is_dialling && (self.existing.is_empty() || is_in_doubt()) {
            true => self.peer.dial_timer.due,
            false => NEVER,
        }
    }

    /// When [`Self::poll_dial`] will have a connection to make.
    pub fn dial_due(&self) -> Time {
        match self.is_wanted() && self.peer.goodbye.is_none() {
            true => {
                let queue_due = self.wanted_queue().map_or(NEVER, |(due, _)| due);
                self.pairs
                    .dial_due()
                    .min(self.destination_dial_due())
                    .min(queue_due)
            }
            false => NEVER,
        }
    }

    /// The next further queue to dial, and when. Each lane dials one at a time.
    fn wanted_queue(&self) -> Option<(Time, DialKind)> {
        let port = Some(self.peer.peer_ports.listens_on).filter(|&it| it != 0)?;
        let wanted = self.running.into_iter().filter_map(|index| {
            // Until the lane is heard, the peer may not have it and would refuse the queue.
            let lane = self.lane(index).filter(|it| it.has_received)?;
            let number = lane.first_in_dial_state(DialState::Wanted)?;
            let dial = DialKind::FurtherQueue(QueueId::new(index, number), lane.rank.name, port);
            lane.first_in_dial_state(DialState::Dialling)
                .is_none()
                .then_some((lane.next_queue_dial, dial))
        });
        wanted.min_by_key(|&(due, _)| due)
    }

    /// The lane that a further queue is being dialled for, unless that has stopped.
    fn lane_to_join(&mut self, id: QueueId, name: u64) -> Option<&mut Lane<Q>> {
        self.lane_mut(id.lane.into())
            .filter(|it| it.rank.name == name && it.stop_reason.is_none())
    }

    /// The connection to make now, or else when to ask again. [`Self::handle_dial_ended`] must follow.
    pub fn poll_dial(&mut self, now: Time) -> Result<DialKind, Time> {
        let due = self.dial_due();
        if due > now {
            return Err(due);
        }
        if let Some(pair) = self.pairs.poll_dial(now) {
            return Ok(DialKind::Pair(pair, self.peer.peer_ports.listens_on));
        }
        if let Some((_, dial @ DialKind::FurtherQueue(id, name, _))) =
            self.wanted_queue().filter(|it| it.0 <= now)
        {
            if let Some(lane) = self.lane_to_join(id, name) {
                lane.set_dial_state(id.number, DialState::Dialling);
            }
            return Ok(dial);
        }
        self.peer.is_dialling = true;
        Ok(DialKind::Destination)
    }

    /// Whether a dial should go on.
    pub fn wants_dial(&mut self, dial: DialKind) -> bool {
        self.is_wanted()
            && match dial {
                DialKind::Destination => true,
                DialKind::Pair(pair, _) => self.pairs.needs_lane(&pair),
                DialKind::FurtherQueue(id, name, _) => self.lane_to_join(id, name).is_some(),
            }
    }

    /// Whether a dial is a repeated one that no channel waits for, and so must cost others little.
    pub fn is_speculative(&self, dial: DialKind) -> bool {
        match dial {
            DialKind::Destination => self.table.len() == 0 && self.peer.dial_timer.is_failing(),
            DialKind::Pair(pair, _) => {
                (self.table.len() == 0 || !self.running.is_empty()) && self.pairs.is_failing(&pair)
            }
            DialKind::FurtherQueue(..) => false,
        }
    }

    /// The longest wait between dials to a peer that is only watched, or else 0.
    fn idle_ms(&self, now: Time) -> Time {
        let is_idle = self.table.len() == 0 && self.existing.is_empty();
        let absence = now.saturating_sub(self.peer.down_since) * Time::from(is_idle);
        (absence / ABSENCE_PART).min(RETRY_IDLE_MS)
    }

    /// A dial has failed, or has been offered to this session or another.
    pub fn handle_dial_ended(&mut self, dial: DialKind, now: Time, error: Option<Error>) {
        self.timers.is_due_now = true;
        let idle_ms = self.idle_ms(now);
        if self.running.is_empty() {
            self.peer.error = error.or(self.peer.error);
        }
        if let DialKind::Pair(pair, _) = dial {
            return self.pairs.on_dial_ended(&pair, now, idle_ms, error);
        }
        if let DialKind::FurtherQueue(id, name, _) = dial {
            if let Some(lane) = self.lane_to_join(id, name) {
                lane.set_dial_state(id.number, DialState::Idle);
                if lane.queue(id.number).is_none() {
                    lane.next_queue_dial = now + QUEUE_RETRY_MS;
                }
            }
            return;
        }
        let peer_state = &mut self.peer;
        peer_state.is_dialling = false;
        peer_state.dial_timer.back_off(now, idle_ms.max(RETRY_MS));
        let since = peer_state.refused_since.unwrap_or(now);
        peer_state.refused_since = (error == Some(Error::RejectedWithoutReason)).then_some(since);
    }

    /// Says with which error the channels that wait for a destination end, should they time out.
    pub fn set_open_error(&self, error: Error, is_meant: impl Fn(&Q::Channel) -> bool) {
        for channel in self.opening_channels().filter(|it| is_meant(it)) {
            channel.with(|it| it.set_open_error(error));
        }
    }

    /// A destination cannot be reached, which fails the channels that wait for it.
    ///
    /// It follows [`Self::handle_dial_ended`].
    pub fn handle_unreachable(
        &mut self,
        now: Time,
        error: Error,
        is_meant: impl Fn(&Q::Channel) -> bool,
    ) {
        let may_pass = |since| now.saturating_sub(since) < REJECTED_WITHOUT_REASON_MS;
        if self.peer.refused_since.is_some_and(may_pass) {
            return;
        }
        self.peer.refused_since = None;
        // A peer that is only slow may yet answer on the lanes that it has.
        if !self.running.is_empty() {
            return;
        }
        for channel_index in self.table.indices() {
            if self.table.channel(channel_index).is_some_and(&is_meant) {
                self.with_channel(channel_index, |it| {
                    it.is_opening().then(|| it.terminate(error))
                });
            }
        }
    }
}
