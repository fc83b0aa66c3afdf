// SPDX-License-Identifier: GPL-2.0

//! Whether the peer is there, what the two nodes say of themselves, and when to dial.

use super::addresses::Search;
use super::clock::SILENT_TICKS_MIN;
use super::Session;
use crate::proto::gid::Gid;
use crate::proto::msg::channel::ChannelHandle as _;
use crate::proto::msg::dial_timer::DialTimer;
use crate::proto::msg::frame::{Goodbye, IDLE, LANE, QUEUE};
use crate::proto::msg::handshake::Handshake;
use crate::proto::msg::hello::CHECKS_ADDRESS;
use crate::proto::msg::lane::{Demand, Lane, QueueId};
use crate::proto::msg::ports::Announcement;
use crate::proto::msg::ports::Pair;
use crate::proto::msg::queue::{QueueHandle, Stop};
use crate::proto::msg::set::LaneSet;
use crate::proto::msg::{Error, Time, NEVER};

/// The longest between dials of the destination that a client gave.
const RETRY_MS: Time = 1000;
/// While no channel waits, that grows to this part of the time for which the peer has been away.
const ABSENCE_PART: Time = 8;
const RETRY_IDLE_MS: Time = 30_000;
/// How long that dial waits for one that is more likely to be made.
const COURTESY_MS: Time = 1000;
/// Refusals with no reason mean that nobody listens once they have gone on for this long.
const UNEXPLAINED_MS: Time = 1000;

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
pub enum Dial {
    /// To wherever clients have found the peer, from any port.
    Anywhere,
    /// Between these ports, to this port number.
    Between(Pair, u16),
    /// A further queue for the lane that has this name, to this port number.
    Queue(QueueId, u64, u16),
}

/// A goodbye that waits for the peer to take the lanes down.
#[derive(Clone, Copy)]
pub(super) struct Parting {
    flags: u32,
    pub(super) ticks: u8,
}

pub(super) struct Contact {
    pub(super) presence: Presence,
    /// The host has not taken it yet.
    news: bool,
    pub(super) watches: u32,
    /// The peer is this node, for which one lane is enough.
    pub(super) is_self: bool,
    pub(super) own: Announcement,
    pub(super) peer: Announcement,
    /// The pairs have yet to follow those two.
    pub(super) changed: bool,
    /// The host should choose again which of its addresses to announce.
    pub(super) ports_are_old: bool,
    pub(super) search: Search,
    /// What both nodes have, once they have met.
    pub(super) features: Option<u64>,
    /// This end's identity is the greater.
    pub(super) is_greater: bool,
    /// This end dialled the lane that came first.
    pub(super) leads: bool,
    pub(super) parting: Option<Parting>,
    pub(super) silent_ticks: u32,
    /// Someone else has claimed to be the peer's successor, and the peer has not been heard since.
    pub(super) doubted: bool,
    /// The peer has been asked for a frame, which will be news.
    queried: bool,
    /// Why the latest dial has failed, unless a lane has been heard since.
    pub(super) error: Option<Error>,
    /// When the latest run of [`Error::Unexplained`] began.
    refused_since: Option<Time>,
    pub(super) down_since: Time,
    pub(super) dial_timer: DialTimer,
    dialling: bool,
}

impl Contact {
    pub(super) fn new(now: Time, seed: u32) -> Self {
        Self {
            presence: Presence::Unknown,
            news: false,
            watches: 0,
            is_self: false,
            own: Announcement::default(),
            peer: Announcement::default(),
            changed: false,
            ports_are_old: false,
            search: Search::default(),
            features: None,
            is_greater: false,
            leads: false,
            parting: None,
            silent_ticks: 0,
            doubted: false,
            queried: false,
            refused_since: None,
            error: None,
            down_since: now,
            dial_timer: DialTimer::new(now, seed),
            dialling: false,
        }
    }

    /// A lane has been offered, which may be the only one.
    pub(super) fn meet(&mut self, handshake: &Handshake, is_first: bool) {
        self.features = Some(handshake.features());
        self.is_greater = handshake.own.identity > handshake.terms.peer.identity;
        self.is_self = handshake.terms.peer.identity == handshake.own.identity;
        if is_first {
            self.leads = handshake.dialled;
        }
    }

    /// The last lane is down.
    pub(super) fn lose(&mut self, now: Time, dials_first: bool) {
        let courtesy = if dials_first { 0 } else { COURTESY_MS };
        self.dial_timer.back_off(now + courtesy, RETRY_MS);
        self.peer.watching = false;
        if self.parting.take().is_some() {
            self.forget();
        }
    }

    /// Stops caring whether the peer is alive.
    pub(super) fn forget(&mut self) {
        if self.presence == Presence::Alive {
            (self.presence, self.silent_ticks) = (Presence::Unknown, 0);
        }
        self.doubted = false;
    }
}

impl<Q: QueueHandle> Session<Q> {
    pub(super) fn set_presence(&mut self, presence: Presence) {
        self.contact.presence = presence;
        (self.contact.doubted, self.contact.queried) = (false, false);
        (self.contact.news, self.clock.hurried) = (true, true);
        if presence != Presence::Alive {
            self.each_first_queue(|queue| queue.await_frame());
        }
    }

    /// A frame has arrived.
    pub(super) fn hear(&mut self) {
        self.contact.silent_ticks = 0;
        if self.contact.presence != Presence::Alive || self.contact.doubted || self.contact.queried
        {
            self.set_presence(Presence::Alive);
        }
    }

    /// Whether the peer's presence has changed, or a doubt has ended, since the last call.
    pub fn take_news(&mut self) -> bool {
        core::mem::take(&mut self.contact.news)
    }

    /// Returns whether the peer has yet to answer a doubt, which with `raise` starts now.
    ///
    /// It is for when someone claims to be its next incarnation: it has to answer soon, or be dead.
    pub fn doubt(&mut self, raise: bool) -> bool {
        if raise && !self.contact.doubted {
            self.probe();
            (self.contact.doubted, self.contact.silent_ticks) = (true, 0);
        }
        self.contact.doubted
    }

    /// As [`Self::doubt`], but the peer has as long to answer as ever.
    pub fn query(&mut self, raise: bool) -> bool {
        if raise && !self.contact.queried {
            self.probe();
            self.contact.queried = true;
        }
        self.contact.queried
    }

    fn probe(&mut self) {
        // Frames that came before the question are no answer to it.
        self.poll_queues();
        self.each_first_queue(|queue| queue.probe());
    }

    pub(super) fn is_responsive(&self) -> bool {
        // A lane that is new has had no time to be heard.
        let is_lively = |it: &Lane<Q>| {
            it.all_running()
                .any(|it| it.silent_ticks <= SILENT_TICKS_MIN)
        };
        !self.lanes_where(self.running, is_lively).is_empty()
    }

    /// Whether the peer can be asked if it has an address, by [`Channel::expect_address`].
    ///
    /// [`Channel::expect_address`]: crate::proto::msg::channel::Channel::expect_address
    pub fn peer_checks_address(&self) -> bool {
        self.contact
            .features
            .is_some_and(|it| it & CHECKS_ADDRESS != 0)
    }

    /// Whether an address is among the peer's ports.
    pub fn peer_announces(&self, address: &Gid) -> bool {
        let mut ports = self.contact.peer.ports().iter();
        ports.any(|it| it.endpoint.address == *address)
    }

    /// Whether the peer has an active port at any other address.
    pub fn peer_announces_other(&self, address: &Gid) -> bool {
        let mut ports = self.contact.peer.ports().iter();
        ports.any(|it| it.active && it.endpoint.address != *address)
    }

    /// Takes this node's ports.
    pub fn announce(&mut self, mut own: Announcement) {
        own.watching = self.contact.watches > 0;
        if core::mem::replace(&mut self.contact.own, own) != own {
            self.each_first_queue(|queue| queue.announce(own));
            (self.contact.changed, self.clock.hurried) = (true, true);
        }
    }

    /// With any watch, the session is kept and its peer is dialled for as long as that is away.
    pub fn set_watches(&mut self, watches: u32) {
        self.contact.watches = watches;
        self.clock.hurried = true;
        self.announce(self.contact.own);
    }

    pub(super) fn peer_announced(&mut self, peer: Announcement) {
        if core::mem::replace(&mut self.contact.peer, peer) != peer {
            self.contact.ports_are_old = true;
            (self.contact.changed, self.clock.hurried) = (true, true);
        }
    }

    /// This node stops. The session ends once the peer has been told, or cannot be.
    pub fn leave(&mut self) {
        match self.contact.parting {
            Some(parting) if parting.flags == 0 && !self.running.is_empty() => {}
            _ => self.part(0),
        }
    }

    pub(super) fn part(&mut self, flags: u32) {
        if self.running.is_empty() {
            self.stop_lanes(self.standing, Stop::Parted);
            return self.end(Error::Reset);
        }
        self.contact.parting = Some(Parting { flags, ticks: 0 });
        self.each_first_queue(|queue| queue.say_goodbye(flags));
    }

    pub(super) fn peer_parted(&mut self, id: QueueId, goodbye: &Goodbye) {
        if goodbye.flags.get() & QUEUE != 0 && id.number != 0 {
            return self.stop_further(id, Stop::Parted);
        }
        if goodbye.flags.get() & LANE != 0 {
            return self.stop_lanes(LaneSet::of(id.lane.into()), Stop::Disabled);
        }
        self.stop_lanes(self.standing, Stop::Parted);
        if goodbye.flags.get() & IDLE != 0 {
            return self.contact.forget();
        }
        self.end(Error::Reset);
        self.set_presence(Presence::Left);
    }

    /// Whether there is a reason to have a lane. One is to learn what has become of the peer.
    pub fn is_wanted(&self) -> bool {
        let contact = &self.contact;
        self.table.len() > 0 || contact.watches > 0 || contact.presence == Presence::Alive
    }

    /// When to dial a client's destination. With a peer that is not responsive, a channel that waits
    /// to open is reason enough: its address may be another node's by now.
    fn anywhere_due(&self) -> Time {
        let is_in_doubt = || !self.is_responsive() && self.opening().next().is_some();
        match !self.contact.dialling && (self.standing.is_empty() || is_in_doubt()) {
            true => self.contact.dial_timer.due,
            false => NEVER,
        }
    }

    /// When [`Self::next_dial`] will have a connection to make.
    pub fn dial_due(&self) -> Time {
        match self.is_wanted() && self.contact.parting.is_none() {
            true => {
                let queue_due = self.wanted_queue().map_or(NEVER, |(due, _)| due);
                self.plan.dial_due().min(self.anywhere_due()).min(queue_due)
            }
            false => NEVER,
        }
    }

    /// The next further queue to dial, and when. Each lane dials one at a time.
    fn wanted_queue(&self) -> Option<(Time, Dial)> {
        let port = Some(self.contact.peer.listens_on).filter(|&it| it != 0)?;
        let wanted = self.running.into_iter().filter_map(|index| {
            // Until the lane is heard, the peer may not have it and would refuse the queue.
            let lane = self.lane(index).filter(|it| it.is_heard)?;
            let number = lane.with_demand(Demand::Wanted)?;
            let dial = Dial::Queue(QueueId::new(index, number), lane.rank.name, port);
            lane.with_demand(Demand::Dialling)
                .is_none()
                .then_some((lane.dial_at, dial))
        });
        wanted.min_by_key(|&(due, _)| due)
    }

    /// The lane that a further queue is being dialled for, unless that has stopped.
    fn lane_to_join(&mut self, id: QueueId, name: u64) -> Option<&mut Lane<Q>> {
        self.lane_mut(id.lane.into())
            .filter(|it| it.rank.name == name && it.stop.is_none())
    }

    /// The connection to make now, or else when to ask again. [`Self::dial_ended`] must follow.
    pub fn next_dial(&mut self, now: Time) -> Result<Dial, Time> {
        let due = self.dial_due();
        if due > now {
            return Err(due);
        }
        if let Some(pair) = self.plan.next_dial(now) {
            return Ok(Dial::Between(pair, self.contact.peer.listens_on));
        }
        if let Some((_, dial @ Dial::Queue(id, name, _))) =
            self.wanted_queue().filter(|it| it.0 <= now)
        {
            if let Some(lane) = self.lane_to_join(id, name) {
                lane.set_demand(id.number, Demand::Dialling);
            }
            return Ok(dial);
        }
        self.contact.dialling = true;
        Ok(Dial::Anywhere)
    }

    /// Whether a dial should go on.
    pub fn wants_dial(&mut self, dial: Dial) -> bool {
        self.is_wanted()
            && match dial {
                Dial::Anywhere => true,
                Dial::Between(pair, _) => self.plan.lacks(&pair),
                Dial::Queue(id, name, _) => self.lane_to_join(id, name).is_some(),
            }
    }

    /// Whether a dial is a repeated one that no channel waits for, and so must cost others little.
    pub fn is_speculative(&self, dial: Dial) -> bool {
        match dial {
            Dial::Anywhere => self.table.len() == 0 && self.contact.dial_timer.is_failing(),
            Dial::Between(pair, _) => {
                (self.table.len() == 0 || !self.running.is_empty()) && self.plan.is_weary(&pair)
            }
            Dial::Queue(..) => false,
        }
    }

    /// The longest wait between dials to a peer that is only watched, or else 0.
    fn idle_ms(&self, now: Time) -> Time {
        let is_idle = self.table.len() == 0 && self.standing.is_empty();
        let absence = now.saturating_sub(self.contact.down_since) * Time::from(is_idle);
        (absence / ABSENCE_PART).min(RETRY_IDLE_MS)
    }

    /// A dial has failed, or has been offered to this session or another.
    pub fn dial_ended(&mut self, dial: Dial, now: Time, error: Option<Error>) {
        self.clock.hurried = true;
        let idle_ms = self.idle_ms(now);
        if self.running.is_empty() {
            self.contact.error = error.or(self.contact.error);
        }
        if let Dial::Between(pair, _) = dial {
            return self.plan.dial_ended(&pair, now, idle_ms, error);
        }
        if let Dial::Queue(id, name, _) = dial {
            if let Some(lane) = self.lane_to_join(id, name) {
                lane.set_demand(id.number, Demand::None);
                if lane.queue(id.number).is_none() {
                    lane.dial_at = now + QUEUE_RETRY_MS;
                }
            }
            return;
        }
        let contact = &mut self.contact;
        contact.dialling = false;
        contact.dial_timer.back_off(now, idle_ms.max(RETRY_MS));
        let since = contact.refused_since.unwrap_or(now);
        contact.refused_since = (error == Some(Error::Unexplained)).then_some(since);
    }

    /// Says with which error the channels that wait for a destination end, should they time out.
    pub fn blame(&self, error: Error, is_meant: impl Fn(&Q::Channel) -> bool) {
        for channel in self.opening().filter(|it| is_meant(it)) {
            channel.with(|it| it.blame(error));
        }
    }

    /// A destination cannot be reached, which fails the channels that wait for it.
    ///
    /// It follows [`Self::dial_ended`].
    pub fn unreachable(&mut self, now: Time, error: Error, is_meant: impl Fn(&Q::Channel) -> bool) {
        let may_pass = |since| now.saturating_sub(since) < UNEXPLAINED_MS;
        if self.contact.refused_since.is_some_and(may_pass) {
            return;
        }
        self.contact.refused_since = None;
        // A peer that is only slow may yet answer on the lanes that it has.
        if !self.running.is_empty() {
            return;
        }
        for place in self.table.places() {
            if self.table.channel(place).is_some_and(&is_meant) {
                self.at(place, |it| it.is_opening().then(|| it.lose(error)));
            }
        }
    }
}
