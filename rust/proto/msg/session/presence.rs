// SPDX-License-Identifier: GPL-2.0

//! Whether the peer is there, what the two nodes say of themselves, and when to dial.

use super::{Handle, Handshake, Session, Stop};
use crate::proto::msg::backoff::Backoff;
use crate::proto::msg::frame::{Goodbye, IDLE, LANE};
use crate::proto::msg::lane_set::LaneSet;
use crate::proto::msg::plan::Pair;
use crate::proto::msg::ports::Announcement;
use crate::proto::msg::{Error, Time, NEVER};

/// The longest between dials of the destination that a client gave.
const RETRY_MS: Time = 1000;
/// How long that dial waits for one that is more likely to be made.
const COURTESY_MS: Time = 1000;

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
}

/// A goodbye that waits for the peer to take the lanes down.
#[derive(Clone, Copy)]
pub(super) struct Parting {
    pub(super) goodbye: Goodbye,
    pub(super) ticks: u8,
}

pub(super) struct Contact {
    pub(super) presence: Presence,
    /// The host has not taken it yet.
    news: bool,
    pub(super) watches: u32,
    /// The version has several lanes, and the chunks that go with them.
    pub(super) is_proven: bool,
    /// The peer is this node, for which one lane is enough.
    pub(super) is_self: bool,
    pub(super) own: Announcement,
    pub(super) peer: Announcement,
    /// The pairs have yet to follow those two.
    pub(super) changed: bool,
    /// This end dialled the lane that came first.
    pub(super) leads: bool,
    pub(super) parting: Option<Parting>,
    pub(super) silent_ticks: u32,
    /// Someone else has claimed to be the peer's successor, and the peer has not been heard since.
    pub(super) doubted: bool,
    pub(super) down_since: Time,
    pub(super) backoff: Backoff,
    dialling: bool,
}

impl Contact {
    pub(super) fn new(now: Time, seed: u32) -> Self {
        Self {
            presence: Presence::Unknown,
            news: false,
            watches: 0,
            is_proven: false,
            is_self: false,
            own: Announcement::default(),
            peer: Announcement::default(),
            changed: false,
            leads: false,
            parting: None,
            silent_ticks: 0,
            doubted: false,
            down_since: now,
            backoff: Backoff::new(now, seed),
            dialling: false,
        }
    }

    /// A lane has been offered, which may be the only one.
    pub(super) fn meet(&mut self, handshake: &Handshake, is_first: bool) {
        self.is_proven = handshake.terms.is_proven();
        self.is_self = handshake.terms.peer.identity == handshake.own.identity;
        if is_first {
            self.leads = handshake.dialled;
        }
    }

    /// The last lane is down.
    pub(super) fn lose(&mut self, now: Time, dials_first: bool) {
        let courtesy = if dials_first { 0 } else { COURTESY_MS };
        self.backoff.put_off(now + courtesy, RETRY_MS);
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

impl<C: Handle> Session<C> {
    pub(super) fn set_presence(&mut self, presence: Presence) {
        (self.contact.presence, self.contact.doubted) = (presence, false);
        (self.contact.news, self.clock.hurried) = (true, true);
    }

    /// A frame has arrived.
    pub(super) fn hear(&mut self) {
        self.contact.silent_ticks = 0;
        if self.contact.presence != Presence::Alive || self.contact.doubted {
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
        if raise && !core::mem::replace(&mut self.contact.doubted, true) {
            self.contact.silent_ticks = 0;
            self.each_running(|slot| slot.lane.probe());
        }
        self.contact.doubted
    }

    /// Takes this node's ports.
    pub fn announce(&mut self, mut own: Announcement) {
        own.watching = self.contact.watches > 0;
        if core::mem::replace(&mut self.contact.own, own) != own {
            let is_proven = self.contact.is_proven;
            self.each_running(|slot| slot.due.ports = is_proven);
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
            (self.contact.changed, self.clock.hurried) = (true, true);
        }
    }

    /// This node stops. The session ends once the peer has been told, or cannot be.
    pub fn leave(&mut self) {
        match self.contact.parting {
            Some(parting) if parting.goodbye.flags == 0 && !self.running.is_empty() => {}
            _ => self.part(0),
        }
    }

    pub(super) fn part(&mut self, flags: u32) {
        if self.running.is_empty() || !self.contact.is_proven {
            self.stop_lanes(self.standing, Stop::Parted);
            return self.end(Error::Reset);
        }
        let goodbye = Goodbye {
            flags: flags.into(),
            reserved: 0.into(),
        };
        self.contact.parting = Some(Parting { goodbye, ticks: 0 });
        self.each_running(|slot| slot.due.goodbye = Some(goodbye));
    }

    pub(super) fn peer_parted(&mut self, lane: usize, goodbye: &Goodbye) {
        if goodbye.flags.get() & LANE != 0 {
            return self.stop_lanes(LaneSet::of(lane), Stop::Disabled);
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
        self.table.len() > 0
            || contact.watches > 0
            || (contact.is_proven && contact.presence == Presence::Alive)
    }

    /// The connection to make now, or else when to ask again. [`Self::dial_ended`] must follow.
    pub fn next_dial(&mut self, now: Time) -> Result<Dial, Time> {
        if !self.is_wanted() || self.contact.parting.is_some() {
            return Err(NEVER);
        }
        let later = match self.plan.next_dial(now) {
            Ok(pair) => return Ok(Dial::Between(pair, self.contact.peer.listens_on)),
            Err(later) => later,
        };
        if !self.standing.is_empty() || self.contact.dialling {
            Err(later)
        } else if self.contact.backoff.due > now {
            Err(later.min(self.contact.backoff.due))
        } else {
            self.contact.dialling = true;
            Ok(Dial::Anywhere)
        }
    }

    /// Whether a dial should go on.
    pub fn wants_dial(&self, dial: Dial) -> bool {
        self.is_wanted() && !matches!(dial, Dial::Between(pair, _) if !self.plan.lacks(&pair))
    }

    /// A dial has failed, or has been offered to this session or another.
    ///
    /// If a failure is `conclusive`, the channels that wait for it fail too.
    pub fn dial_ended(&mut self, dial: Dial, now: Time, error: Option<Error>, conclusive: bool) {
        self.clock.hurried = true;
        if let Dial::Between(pair, _) = dial {
            return self.plan.dial_ended(&pair, now, error);
        }
        self.contact.dialling = false;
        self.contact.backoff.put_off(now, RETRY_MS);
        if let Some(error) = error.filter(|_| conclusive && self.standing.is_empty()) {
            self.each(|channel| {
                if channel.is_opening() {
                    channel.lose(error);
                }
            });
        }
    }
}
