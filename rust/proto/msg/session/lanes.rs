// SPDX-License-Identifier: GPL-2.0

//! Lanes as they come and go.
//!
//! Either end may dial at any time. Each lane gets a [`Rank`] from the end that accepts it, and of
//! those between one pair of ports, both ends keep the highest.

use super::{Handle, Session, Traffic};
use crate::proto::msg::frame::{Down, Goodbye, Writer, ASK, LANE};
use crate::proto::msg::hello::{Hello, Terms};
use crate::proto::msg::lane::Lane;
use crate::proto::msg::lane_set::{LaneSet, LANES_MAX};
use crate::proto::msg::plan::{Pair, Prospect};
use crate::proto::msg::{Error, Time};
use core::cmp::Ordering;

/// The order of lanes that compete. Both ends come to the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    epoch: u32,
    /// Decides between two lanes that were dialled at once.
    acceptor_is_greater: bool,
    name: u64,
}

/// What was said as a lane was set up.
#[derive(Clone, Copy, Debug)]
pub struct Handshake {
    /// By this end.
    pub own: Hello,
    /// By the peer.
    pub terms: Terms,
    /// Whether this end dialled.
    pub dialled: bool,
    /// What both ends call the lane.
    pub name: u64,
    /// Its ports.
    pub pair: Pair,
    /// The numbers of this end's and the peer's physical port, or 0.
    pub physical: [u8; 2],
    /// A send completes only when the peer's device has it, as it does not on iWARP.
    pub acknowledges: bool,
}

impl Handshake {
    fn rank(&self) -> Rank {
        let (acceptor, dialler) = match self.dialled {
            true => (&self.terms.peer, &self.own),
            false => (&self.own, &self.terms.peer),
        };
        Rank {
            epoch: acceptor.epoch,
            acceptor_is_greater: acceptor.identity > dialler.identity,
            name: self.name,
        }
    }
}

/// Names a lane from [`Session::offer_lane`] until [`Session::lane_down`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId(u8);

impl LaneId {
    /// Its place in a [`LaneSet`].
    pub fn index(self) -> usize {
        usize::from(self.0) % LANES_MAX
    }
}

/// What a lane is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Carry traffic, for the first time.
    Start,
    /// Carry traffic.
    Run,
    /// Destroy the queue pair, and then call [`Session::lane_down`].
    Stop(Stop),
}

/// Why a session has no more use for a lane.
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
    /// What went wrong, unless the lane was meant to stop.
    pub fn error(self) -> Option<Error> {
        match self {
            Self::Silent | Self::Mute | Self::Overdue => Some(Error::TimedOut),
            Self::Dropped => Some(Error::Reset),
            Self::Failed(error) => Some(error),
            Self::Replaced | Self::Parted | Self::Disabled | Self::Asked => None,
        }
    }
}

/// A pair of ports as the admin sees it.
#[derive(Clone, Copy)]
pub struct LaneStatus {
    /// Its record.
    pub prospect: Prospect,
    /// What its lane has carried, if it has one.
    pub traffic: Option<Traffic>,
    /// The channels whose streams this end sends on it.
    pub channels: u32,
}

/// What a lane has to tell the peer of the session as a whole.
#[derive(Default)]
pub(super) struct Due {
    pub(super) ports: bool,
    pub(super) goodbye: Option<Goodbye>,
    /// One that is lost here is asked for again, if it matters.
    downs: [Down; LANES_MAX],
    down_count: usize,
}

impl Due {
    pub(super) fn is_any(&self) -> bool {
        self.ports || self.goodbye.is_some() || self.down_count > 0
    }

    fn add_down(&mut self, down: Down) {
        if self.down_count < LANES_MAX && !self.downs[..self.down_count].contains(&down) {
            self.downs[self.down_count] = down;
            self.down_count += 1;
        }
    }

    pub(super) fn transmit_downs(&mut self, frame: &mut Writer<'_>) -> Option<()> {
        while let Some(down) = self.downs[..self.down_count].last() {
            frame.put(0, down)?;
            self.down_count -= 1;
        }
        Some(())
    }
}

pub(super) struct Slot {
    pub(super) lane: Lane,
    pub(super) pair: Pair,
    pub(super) due: Due,
    pub(super) trusted_at: Time,
    /// It has been heard, and has served any probation.
    pub(super) trusted: bool,
    /// Ticks since the peer was asked to take it down, for the admin.
    pub(super) draining: Option<u8>,
    physical: [u8; 2],
    rank: Rank,
    dialled: bool,
    stop: Option<Stop>,
    /// The peer has said that its end is destroyed.
    peer_dropped: bool,
}

impl Slot {
    /// Both ends have to agree on this, so it goes only by what they said in their Challenges.
    fn competes_for(&self, pair: &Pair, physical: [u8; 2]) -> bool {
        let is_same_physical = self.physical == physical && !physical.contains(&0);
        self.stop.is_none() && (self.pair == *pair || is_same_physical)
    }
}

impl<C: Handle> Session<C> {
    pub(super) fn slot(&mut self, lane: usize) -> Option<&mut Slot> {
        self.slots.get_mut(lane)?.as_mut()
    }

    pub(super) fn lanes_where(&self, among: LaneSet, holds: impl Fn(&Slot) -> bool) -> LaneSet {
        among.that(|lane| self.slots[lane].as_ref().is_some_and(&holds))
    }

    /// The lanes that work, or are about to.
    pub(super) fn unstopped(&self) -> LaneSet {
        self.lanes_where(self.standing, |it| it.stop.is_none())
    }

    pub(super) fn each_running(&mut self, mut f: impl FnMut(&mut Slot)) {
        for lane in self.running {
            self.slot(lane).map(&mut f);
        }
    }

    /// The epoch with which to accept a lane.
    pub fn next_epoch(&mut self) -> u32 {
        self.epoch = self.epoch.saturating_add(1);
        self.epoch
    }

    /// Whether the admin has drained a pair of ports.
    pub fn is_disabled(&self, pair: &Pair) -> bool {
        self.plan.is_disabled(pair)
    }

    /// Offers a lane: by its dialler once it is connected, by its acceptor on the first frame.
    ///
    /// From then on it obeys [`Self::standing`].
    pub fn offer_lane(&mut self, handshake: &Handshake, now: Time) -> Result<LaneId, Stop> {
        let (rank, pair) = (handshake.rank(), handshake.pair);
        self.epoch = self.epoch.max(rank.epoch);
        if self.is_disabled(&pair) {
            return Err(Stop::Disabled);
        }
        let competes = |it: &Slot| it.competes_for(&pair, handshake.physical);
        let rivals = self.lanes_where(self.standing, competes);
        if !self.lanes_where(rivals, |it| it.rank >= rank).is_empty() {
            return Err(Stop::Replaced);
        }
        // The acceptor would take it for a failure, until it has heard the new lane.
        self.stop_lanes(rivals.when(!handshake.dialled), Stop::Replaced);
        let lane = self.slots.iter().position(Option::is_none);
        let lane = lane.ok_or(Stop::Replaced)?;
        let trusted_at = self.plan.lane_up(&pair, now, handshake.dialled);
        self.slots[lane] = Some(Slot {
            lane: Lane::new(handshake),
            pair,
            due: Due::default(),
            trusted_at: trusted_at.ok_or(Stop::Replaced)?,
            trusted: false,
            draining: None,
            physical: handshake.physical,
            rank,
            dialled: handshake.dialled,
            stop: None,
            peer_dropped: false,
        });
        self.contact.meet(handshake, self.standing.is_empty());
        self.standing.set(lane, true);
        // The lane's own addresses have to be announced, whichever they are.
        (self.contact.changed, self.contact.ports_are_old) = (true, true);
        Ok(LaneId(lane as u8))
    }

    /// What a lane is to do now.
    pub fn standing(&mut self, id: LaneId) -> Standing {
        let lane = id.index();
        if self.running.has(lane) {
            return Standing::Run;
        }
        match self.slot(lane) {
            None => return Standing::Stop(Stop::Replaced),
            Some(Slot {
                stop: Some(why), ..
            }) => return Standing::Stop(*why),
            Some(slot) => slot.due.ports = true,
        }
        self.running.set(lane, true);
        self.lanes_started += 1;
        self.spread();
        self.ask_about_fences();
        Standing::Start
    }

    /// Stops a lane, and moves its streams at once. Returns why it stops, which may be earlier news.
    pub fn stop_lane(&mut self, id: LaneId, why: Stop) -> Stop {
        self.stop_lanes(LaneSet::of(id.index()), why);
        self.slot(id.index()).and_then(|it| it.stop).unwrap_or(why)
    }

    /// Stops the lane on which a channel sends.
    pub fn stop_lane_of(&mut self, channel: u32) {
        if let Some(place) = self.table.find(channel) {
            let home = self.table.notes(place).home;
            self.stop_lanes(home, Stop::Asked);
        }
    }

    /// The lanes that go on between the same ports as this one, and rank so against it.
    fn rivals(&self, lane: usize, order: Ordering) -> LaneSet {
        self.slots[lane].as_ref().map_or(LaneSet::NONE, |own| {
            self.lanes_where(self.standing, |it| {
                it.competes_for(&own.pair, own.physical) && it.rank.cmp(&own.rank) == order
            })
        })
    }

    /// A lane has had its first frame.
    #[cold]
    pub(super) fn lane_heard(&mut self, lane: usize) {
        self.stop_lanes(self.rivals(lane, Ordering::Less), Stop::Replaced);
        self.clock.hurried = true;
    }

    pub(super) fn stop_lanes(&mut self, lanes: LaneSet, why: Stop) {
        for lane in lanes {
            let is_replaced =
                why.error().is_some() && !self.rivals(lane, Ordering::Greater).is_empty();
            let why = match self.slot(lane).and_then(|slot| slot.draining) {
                Some(_) => Stop::Disabled,
                None if is_replaced => Stop::Replaced,
                None => why,
            };
            self.slot(lane).map(|slot| slot.stop.get_or_insert(why));
            self.notices.lane_stops(lane);
        }
        if !(self.running & lanes).is_empty() {
            self.running = self.running - lanes;
            self.spread();
        }
    }

    /// A lane that was offered is no more: no device touches any memory for it.
    pub fn lane_down(&mut self, id: LaneId, now: Time) {
        let (lane, why) = (id.index(), self.stop_lane(id, Stop::Failed(Error::Reset)));
        let Some(slot) = self.slots[lane].take() else {
            return;
        };
        self.standing.set(lane, false);
        if slot.lane.traffic.received > 0 {
            self.contact.down_since = now;
        }
        let asked = why == Stop::Asked;
        self.plan.lane_down(&slot.pair, now, why.error(), asked);
        if self.standing.is_empty() {
            let dials_first = (slot.dialled || asked) && !self.plan.has_hope();
            self.contact.lose(now, dials_first);
        }
        for place in self.table.offered {
            let lanes = &mut self.table.notes(place).home;
            lanes.set(lane, false);
            if lanes.is_empty() {
                self.table.remove(place);
            }
        }
        let name = slot.rank.name;
        let unconfirmed = Some(name).filter(|_| !slot.peer_dropped);
        self.each(|channel| channel.lane_down(lane, unconfirmed));
        self.tell_down(name, !slot.peer_dropped);
        self.each_running(|it| it.due.ports = true);
    }

    fn tell_down(&mut self, name: u64, ask: bool) {
        self.each_running(|slot| {
            slot.due.add_down(Down {
                lane: name.into(),
                flags: (u32::from(ask) * ASK).into(),
                reserved: 0.into(),
            });
        });
    }

    /// Asks the peer to destroy the lanes that writes are waiting for.
    pub(super) fn ask_about_fences(&mut self) {
        for place in self.table.live {
            if let Some(name) = self.at(place, |channel| channel.fence()).flatten() {
                self.tell_down(name, true);
            }
        }
    }

    /// The peer has no queue pair for a lane.
    pub(super) fn peer_dropped(&mut self, down: &Down) {
        let name = down.lane.get();
        let lanes = self.lanes_where(self.standing, |it| it.rank.name == name);
        for lane in lanes {
            if let Some(slot) = self.slot(lane) {
                slot.peer_dropped = true;
            }
        }
        self.stop_lanes(lanes, Stop::Dropped);
        // Otherwise the answer goes when the lane is down.
        if lanes.is_empty() && down.flags.get() & ASK != 0 {
            self.tell_down(name, false);
        }
        self.each(|channel| channel.peer_dropped(name));
    }

    /// The pair with the lowest number from `number` on.
    pub fn lane_status(&self, number: u32) -> Option<LaneStatus> {
        let rest = self.plan.shown().filter(|it| it.number >= number);
        let prospect = *rest.min_by_key(|it| it.number)?;
        let lanes = self.lanes_where(self.running, |it| it.pair == prospect.pair);
        let lane = lanes.into_iter().next();
        let slot = lane.and_then(|lane| self.slots[lane].as_ref());
        Some(LaneStatus {
            prospect,
            traffic: slot.map(|it| it.lane.traffic),
            channels: lane.map_or(0, |lane| self.table.loads(|_| true)[lane]),
        })
    }

    /// The lanes that work and are not being drained.
    pub fn lanes_in_service(&self) -> u32 {
        self.lanes_where(self.running, |it| it.draining.is_none())
            .len()
    }

    /// Drains a pair of ports and keeps it down, or lets it connect again.
    pub fn set_disabled(&mut self, pair: &Pair, disabled: bool, now: Time) {
        self.plan.set_disabled(pair, disabled, now);
        let lanes = self.lanes_where(self.standing.when(disabled), |it| it.pair == *pair);
        let told = lanes & self.running;
        self.stop_lanes(lanes - told, Stop::Disabled);
        for lane in told {
            if let Some(slot) = self.slot(lane) {
                slot.draining.get_or_insert(0);
                slot.due.goodbye = Some(Goodbye {
                    flags: LANE.into(),
                    reserved: 0.into(),
                });
            }
        }
        self.clock.hurried = true;
    }
}
