// SPDX-License-Identifier: GPL-2.0

//! Lanes and their queues as they come and go.
//!
//! Either end may dial at any time. Each lane gets a [`Rank`] from the end that accepts it, and of
//! those between one pair of ports, both ends keep the highest.

use super::{Presence, Session};
use crate::proto::msg::channel::ChannelHandle as _;
use crate::proto::msg::frame::{Down, ASK, LANE};
use crate::proto::msg::handshake::Handshake;
use crate::proto::msg::hello::QUEUES;
use crate::proto::msg::lane::{Entry, Lane, QueueId, Rank};
use crate::proto::msg::plan::Prospect;
use crate::proto::msg::ports::Pair;
use crate::proto::msg::queue::{Notice, Queue, QueueHandle, Report, Stop, Traffic, CHANNELS_FEW};
use crate::proto::msg::set::LaneSet;
use crate::proto::msg::{Error, Time};
use core::cmp::Ordering;

/// A pair of ports as the admin sees it.
#[derive(Clone, Copy)]
pub struct LaneStatus {
    /// Its record.
    pub prospect: Prospect,
    /// The index of its lane, if it has one.
    pub lane: Option<usize>,
    /// An admin at either end keeps that lane in reserve.
    pub is_standby: bool,
    /// What its lane has carried, if it has one.
    pub traffic: Option<Traffic>,
    /// The channels whose streams this end sends on it.
    pub channels: u32,
    /// Its queues that work.
    pub queues: u32,
    /// Its speed in bytes a millisecond, if that has been measured.
    pub speed: Option<u32>,
}

/// A `Down` chunk costs a walk of the channels, so a peer gets only so many in a tick. The unit is
/// one channel that is locked, and the walk itself counts for several.
const DOWN_BUDGET: u32 = 1 << 19;
const WALK_COST: u32 = 256;

impl<Q: QueueHandle> Session<Q> {
    pub(super) fn lane(&self, lane: usize) -> Option<&Lane<Q>> {
        self.lanes.get(lane)?.as_ref()
    }

    pub(super) fn lane_mut(&mut self, lane: usize) -> Option<&mut Lane<Q>> {
        self.lanes.get_mut(lane)?.as_mut()
    }

    pub(super) fn lanes_where(&self, among: LaneSet, holds: impl Fn(&Lane<Q>) -> bool) -> LaneSet {
        among.that(|lane| self.lane(lane).is_some_and(&holds))
    }

    pub(super) fn entry(&self, id: QueueId) -> Option<&Entry<Q>> {
        self.lane(id.lane.into())?.queue(id.number)
    }

    pub(super) fn entry_mut(&mut self, id: QueueId) -> Option<&mut Entry<Q>> {
        self.lane_mut(id.lane.into())?.queue_mut(id.number)
    }

    pub(super) fn is_running(&self, id: QueueId) -> bool {
        self.entry(id).is_some_and(|it| it.stop.is_none())
    }

    /// The queues that a lane may have.
    pub(super) fn ids(&self, lane: usize) -> impl Iterator<Item = QueueId> + use<Q> {
        let end = self.lane(lane).map_or(0, |it| it.numbers().count());
        (0..end).map(move |number| QueueId::new(lane, number as u8))
    }

    /// Those of a lane that a channel with this number may use.
    pub(super) fn queues_of(lane: usize, number: u8) -> impl Iterator<Item = QueueId> + Clone {
        let numbers = [0, number].into_iter().take(1 + usize::from(number != 0));
        numbers.map(move |number| QueueId::new(lane, number))
    }

    pub(super) fn with_queue<R>(
        &self,
        id: QueueId,
        f: impl FnOnce(&mut Queue<Q::Channel>) -> R,
    ) -> Option<R> {
        let (mut f, mut result) = (Some(f), None);
        self.with_queue_dyn(id, &mut |queue| result = f.take().map(|f| f(queue)));
        result
    }

    /// One copy serves all these rare events.
    fn with_queue_dyn(&self, id: QueueId, f: &mut dyn FnMut(&mut Queue<Q::Channel>)) {
        if let Some(entry) = self.entry(id) {
            entry.handle.with(f);
        }
    }

    /// The chunks of the session itself go on these.
    pub(super) fn each_first_queue(&self, mut f: impl FnMut(&mut Queue<Q::Channel>)) {
        for lane in self.running {
            self.with_queue_dyn(QueueId::new(lane, 0), &mut f);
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

    /// The lane whose name has this low half, as a request for a further queue gives it.
    pub fn lane_named(&self, name: u32) -> Option<usize> {
        self.lanes_where(self.running, |it| it.rank.name as u32 == name)
            .first()
    }

    /// Offers a queue: by its dialler once it is connected, by its acceptor on the first frame.
    ///
    /// If it is taken, it works from now until [`Queue::stop`], and [`Self::queue_down`] must follow.
    pub fn offer_queue(
        &mut self,
        queue: &Q,
        handshake: &Handshake,
        now: Time,
    ) -> Result<QueueId, Stop> {
        let id = match handshake.dialler().queue {
            0 => self.add_lane(queue, handshake, now)?,
            number => self.add_further(queue, handshake, number)?,
        };
        let own = self.contact.own;
        self.with_queue(id, |queue| {
            queue.start(id.index());
            if id.number == 0 {
                queue.announce(own);
            }
        });
        for place in self.table.places() {
            let is_member = id.number == 0 || self.table.notes(place).number == id.number;
            if is_member && self.bind(place, id).is_err() {
                self.stop_queue(id, Stop::Failed(Error::NoMemory));
                return Ok(id);
            }
        }
        self.watch_traffic();
        match id.number {
            0 => self.lanes_changed(),
            number => self.reroute_number(number),
        }
        Ok(id)
    }

    fn add_lane(&mut self, queue: &Q, handshake: &Handshake, now: Time) -> Result<QueueId, Stop> {
        let (rank, pair) = (Rank::of(handshake), handshake.pair);
        self.epoch = self.epoch.max(rank.epoch);
        if self.is_disabled(&pair) {
            return Err(Stop::Disabled);
        }
        let rivals = self.lanes_where(self.running, |it| it.joins(&pair, handshake.physical));
        if !self.lanes_where(rivals, |it| it.rank >= rank).is_empty() {
            return Err(Stop::Replaced);
        }
        let index = self.lanes.iter().position(Option::is_none);
        let index = index.ok_or(Stop::Replaced)?;
        // The acceptor would take it for a failure, until it has heard the new lane.
        self.stop_lanes(rivals.when(!handshake.dialled), Stop::Replaced);
        if self.contact.presence != Presence::Alive {
            self.plan.hurry(now);
        }
        let trusted_at = self.plan.lane_up(&pair, now, handshake.dialled);
        self.lanes[index] = Some(Lane::new(
            queue.clone(),
            handshake,
            trusted_at.ok_or(Stop::Replaced)?,
        ));
        if self.contact.features.is_none() && handshake.features() & QUEUES == 0 {
            for place in self.table.places().skip(CHANNELS_FEW) {
                self.at(place, |channel| channel.lose(Error::TooManyChannels));
            }
        }
        self.contact.meet(handshake, self.standing.is_empty());
        self.standing.set(index, true);
        self.running.set(index, true);
        self.lanes_started += 1;
        // The lane's own addresses have to be announced, whichever they are.
        (self.contact.changed, self.contact.ports_are_old) = (true, true);
        self.clock.hurried = true;
        Ok(QueueId::new(index, 0))
    }

    fn add_further(
        &mut self,
        queue: &Q,
        handshake: &Handshake,
        number: u8,
    ) -> Result<QueueId, Stop> {
        let index = self
            .lane_named(handshake.dialler().epoch)
            .ok_or(Stop::Replaced)?;
        let id = QueueId::new(index, number);
        if self.entry(id).is_some() {
            // Its dialler has given the earlier one up, and will try again.
            self.stop_further(id, Stop::Replaced);
            return Err(Stop::Replaced);
        }
        let lane = self.lane_mut(index);
        let lane = lane.filter(|it| it.joins(&handshake.pair, handshake.physical));
        let added = lane
            .ok_or(Stop::Replaced)?
            .add(number, Entry::new(queue.clone(), handshake));
        added.map(|()| id).map_err(Stop::Failed)
    }

    /// Takes what a queue has seen, as [`Queue::has_news`] asks.
    pub fn poll_queue(&mut self, id: QueueId) {
        if let Some(report) = self.with_queue(id, Queue::take_report) {
            if let Some(lane) = self.lane_mut(id.lane.into()) {
                lane.speed.add(report.sample);
            }
            self.heed(id, &report);
        }
    }

    /// Acts on a queue's report, but for its sample.
    pub(super) fn heed(&mut self, id: QueueId, report: &Report) {
        let Some(entry) = self.entry_mut(id).filter(|it| it.stop.is_none()) else {
            return;
        };
        let is_first_frame = report.has_frames && !entry.is_heard;
        entry.is_heard |= report.has_frames;
        entry.silent_ticks = report.silent_ticks;
        if report.has_traffic {
            entry.idle_ticks = 0;
            self.note_traffic();
        }
        if report.has_frames {
            self.hear();
        }
        match id.number {
            _ if !is_first_frame => {}
            0 => self.lane_heard(id.lane.into()),
            number => self.reroute_number(number),
        }
        if let Some(why) = report.verdict {
            self.stop_queue(id, why);
        }
    }

    fn lane_heard(&mut self, lane: usize) {
        if let Some(lane) = self.lane_mut(lane) {
            lane.is_heard = true;
        }
        self.stop_lanes(self.rivals(lane, Ordering::Less), Stop::Replaced);
        let heard = self.lanes_where(self.running, |it| it.is_heard).len();
        (self.lanes_peak, self.contact.error) = (self.lanes_peak.max(heard), None);
        self.clock.hurried = true;
    }

    /// Stops a queue that has failed, and moves its streams at once. Returns why it stops, which may
    /// be earlier news.
    ///
    /// Its whole lane stops, unless it is a further queue that has not worked yet or was to end.
    pub fn stop_queue(&mut self, id: QueueId, why: Stop) -> Stop {
        match self.entry(id) {
            Some(entry) if entry.stop.is_some() => {}
            Some(entry) if entry.parting.is_some() => self.stop_further(id, Stop::Parted),
            Some(entry) if id.number != 0 && !entry.is_heard => self.stop_further(id, why),
            _ => self.stop_lanes(LaneSet::of(id.lane.into()), why),
        }
        self.entry(id).and_then(|it| it.stop).unwrap_or(why)
    }

    fn halt(&mut self, id: QueueId, why: Stop) {
        if let Some(entry) = self.entry_mut(id) {
            entry.stop.get_or_insert(why);
        }
        self.with_queue(id, |queue| queue.halt(why));
    }

    pub(super) fn stop_further(&mut self, id: QueueId, why: Stop) {
        if self.is_running(id) {
            self.halt(id, why);
            self.reroute_number(id.number);
        }
    }

    /// The lanes that go on between the same ports as this one, and rank so against it.
    fn rivals(&self, lane: usize, order: Ordering) -> LaneSet {
        self.lane(lane).map_or(LaneSet::NONE, |own| {
            let is_rival = |it: &Lane<Q>| it.competes_with(own) && it.rank.cmp(&own.rank) == order;
            self.lanes_where(self.running, is_rival)
        })
    }

    pub(super) fn stop_lanes(&mut self, lanes: LaneSet, why: Stop) {
        let lanes = lanes & self.running;
        for index in lanes {
            let is_replaced =
                why.error().is_some() && !self.rivals(index, Ordering::Greater).is_empty();
            let why = match self.lane(index).and_then(|lane| lane.draining) {
                Some(_) => Stop::Disabled,
                None if is_replaced => Stop::Replaced,
                // The peer answers a goodbye by destroying its queues.
                None if why.error().is_some() && self.contact.parting.is_some() => Stop::Parted,
                None => why,
            };
            if let Some(lane) = self.lane_mut(index) {
                lane.stop = Some(why);
            }
            self.ids(index).for_each(|id| self.halt(id, why));
        }
        if !lanes.is_empty() {
            self.running = self.running - lanes;
            self.lanes_changed();
        }
    }

    /// A queue that was taken is no more: no device touches any memory for it.
    pub fn queue_down(&mut self, id: QueueId, now: Time) {
        self.stop_queue(id, Stop::Failed(Error::Reset));
        self.with_queue(id, Queue::clear);
        let index = usize::from(id.lane);
        let Some(entry) = self.lane_mut(index).and_then(|it| it.remove(id.number)) else {
            return;
        };
        let unconfirmed = Some(entry.name).filter(|_| !entry.peer_dropped);
        for place in self.table.places() {
            if let Some(pending) = self.table.pending(place) {
                pending.queues[index].take_if(|number| *number == id.number);
                if pending.ids().next().is_none() {
                    self.table.remove(place);
                }
            } else if id.number == 0 || self.table.notes(place).number == id.number {
                self.at(place, |channel| channel.queue_down(id.index(), unconfirmed));
            }
        }
        self.tell_down(entry.name, id.number, !entry.peer_dropped);
        if let Some(lane) = self.lanes[index].take_if(|lane| lane.is_empty()) {
            self.lane_down(index, &lane, now);
        }
    }

    fn lane_down(&mut self, index: usize, lane: &Lane<Q>, now: Time) {
        self.standing.set(index, false);
        if lane.is_heard {
            self.contact.down_since = now;
        }
        // This end still shows a lane that its own admin has drained, but no other that was meant to go.
        if lane.stop == Some(Stop::Disabled) && lane.is_heard && !self.plan.is_disabled(&lane.pair)
        {
            self.lanes_peak = self.lanes_peak.saturating_sub(1);
        }
        let asked = lane.stop == Some(Stop::Asked);
        self.plan
            .lane_down(&lane.pair, now, lane.stop.and_then(Stop::error), asked);
        if self.standing.is_empty() {
            let dials_first = (lane.dialled || asked) && !self.plan.has_hope();
            self.contact.lose(now, dials_first);
        }
        let own = self.contact.own;
        self.each_first_queue(|queue| queue.announce(own));
        self.clock.hurried = true;
    }

    pub(super) fn tell_down(&self, name: u64, number: u8, ask: bool) {
        // A queue that has no room for it fails.
        self.each_first_queue(|queue| _ = queue.notify(Notice::Down { name, number, ask }));
    }

    /// Asks the peer to destroy the queue that a channel's write is waiting for.
    pub(super) fn ask_about_fence(&self, place: usize) {
        let fence = self
            .table
            .channel(place)
            .and_then(|it| it.with(|it| it.fence()));
        if let Some(name) = fence {
            self.tell_down(name, 0, true);
        }
    }

    /// The peer has destroyed its end of a queue.
    pub(super) fn peer_dropped(&mut self, down: &Down) {
        let (name, number) = (down.name.get(), down.number.get() as u8);
        let mut all = self.standing.into_iter().flat_map(|lane| self.ids(lane));
        let found = all.find(|&id| self.entry(id).is_some_and(|it| it.name == name));
        drop(all);
        match found {
            // The answer goes when the queue is down.
            Some(id) => {
                if let Some(entry) = self.entry_mut(id) {
                    entry.peer_dropped = true;
                }
                self.stop_queue(id, Stop::Dropped);
            }
            None if down.flags.get() & ASK != 0 => self.tell_down(name, number, false),
            None => {}
        }
        self.clock.down_cost = self.clock.down_cost.saturating_add(WALK_COST);
        if self.clock.down_cost > DOWN_BUDGET {
            return;
        }
        let mut locked = 0;
        for place in self.table.places() {
            if number == 0 || self.table.notes(place).number == number {
                self.at(place, |channel| channel.peer_dropped(Some(name)));
                locked += 1;
            }
        }
        // Only a `Down` that has been skipped may take the cost beyond the budget.
        self.clock.down_cost = (self.clock.down_cost + locked).min(DOWN_BUDGET);
    }

    /// At a tick, makes up in one walk for the `Down` chunks that were beyond the budget.
    pub(super) fn catch_up_with_downs(&mut self) {
        if core::mem::take(&mut self.clock.down_cost) > DOWN_BUDGET {
            for place in self.table.places() {
                self.at(place, |channel| channel.peer_dropped(None));
                self.ask_about_fence(place);
            }
        }
    }

    /// The pair with the lowest number from `number` on.
    pub fn lane_status(&self, number: u32) -> Option<LaneStatus> {
        let rest = self.plan.shown().filter(|it| it.number >= number);
        let prospect = *rest.min_by_key(|it| it.number)?;
        let index = self
            .lanes_where(self.running, |it| it.pair == prospect.pair)
            .first();
        let lane = index.and_then(|index| self.lane(index));
        let channels = self
            .table
            .places()
            .filter_map(|place| self.table.channel(place));
        let homes = channels.filter_map(|channel| channel.with(|it| it.home().first()));
        Some(LaneStatus {
            prospect,
            lane: index,
            is_standby: lane.is_some_and(|it| it.is_standby),
            traffic: lane.map(Lane::traffic),
            channels: index.map_or(0, |index| {
                homes.filter(|home| home / 2 == index).count() as u32
            }),
            queues: lane.map_or(0, |lane| lane.all_running().count() as u32),
            speed: lane.and_then(|lane| lane.speed.estimate()),
        })
    }

    /// The lanes that work and are not being drained.
    pub fn lanes_in_service(&self) -> u32 {
        self.lanes_where(self.running, |it| it.draining.is_none())
            .len()
    }

    /// The handle of each lane's first queue.
    pub fn first_queues(&self) -> impl Iterator<Item = (usize, &Q)> {
        let first = |lane| Some((lane, &self.entry(QueueId::new(lane, 0))?.handle));
        self.running.into_iter().filter_map(first)
    }

    /// Drains a pair of ports and keeps it down, or lets it connect again.
    pub fn set_disabled(&mut self, pair: &Pair, disabled: bool, now: Time) {
        self.plan.set_disabled(pair, disabled, now);
        for lane in self.lanes_where(self.running.when(disabled), |it| it.pair == *pair) {
            self.drain(lane);
        }
        self.clock.hurried = true;
    }

    /// Ends the lane with this index in a way that neither end takes for a failure.
    pub fn drain(&mut self, index: usize) {
        if let Some(lane) = self.lane_mut(index).filter(|it| it.draining.is_none()) {
            lane.draining = Some(0);
            self.with_queue(QueueId::new(index, 0), |queue| queue.say_goodbye(LANE));
        }
    }

    /// The [`Prospect::number`] of the lane with this index.
    pub fn pair_number(&self, index: usize) -> Option<u32> {
        self.plan.number_of(&self.lane(index)?.pair)
    }
}
