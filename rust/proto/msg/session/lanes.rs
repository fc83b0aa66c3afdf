// SPDX-License-Identifier: GPL-2.0

//! Lanes and their queues as they come and go.
//!
//! Either end may dial at any time. Each lane gets a [`LaneRank`] from the end that accepts it, and of
//! those between one pair of ports, both ends keep the highest.

use super::{Presence, Session};
use crate::proto::msg::channel::ChannelHandle as _;
use crate::proto::msg::frame::{Down, ASK, LANE};
use crate::proto::msg::handshake::Handshake;
use crate::proto::msg::hello::QUEUES;
use crate::proto::msg::lane::{Lane, LaneQueue, LaneRank, QueueId};
use crate::proto::msg::pair_table::PairState;
use crate::proto::msg::ports::PortPair;
use crate::proto::msg::queue::{
    Queue, QueueHandle, QueueReport, StandaloneChunk, StopReason, Traffic,
    CHANNELS_MAX_WITHOUT_QUEUES,
};
use crate::proto::msg::set::LaneSet;
use crate::proto::msg::{Error, Time};
use core::cmp::Ordering;

/// A pair of ports as the admin sees it.
#[derive(Clone, Copy)]
pub struct LaneStatus {
    /// Its record.
    pub pair_state: PairState,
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
        among.filter(|lane| self.lane(lane).is_some_and(&holds))
    }

    pub(super) fn lane_queue(&self, id: QueueId) -> Option<&LaneQueue<Q>> {
        self.lane(id.lane.into())?.queue(id.number)
    }

    pub(super) fn lane_queue_mut(&mut self, id: QueueId) -> Option<&mut LaneQueue<Q>> {
        self.lane_mut(id.lane.into())?.queue_mut(id.number)
    }

    pub(super) fn is_running(&self, id: QueueId) -> bool {
        self.lane_queue(id)
            .is_some_and(|it| it.stop_reason.is_none())
    }

    /// The queues that a lane may have.
    pub(super) fn queue_ids(&self, lane: usize) -> impl Iterator<Item = QueueId> + use<Q> {
        let end = self.lane(lane).map_or(0, |it| it.queue_numbers().count());
        (0..end).map(move |number| QueueId::new(lane, number as u8))
    }

    /// Those of a lane that a channel with this number may use.
    pub(super) fn channel_queue_ids(
        lane: usize,
        number: u8,
    ) -> impl Iterator<Item = QueueId> + Clone {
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
        if let Some(entry) = self.lane_queue(id) {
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
    pub fn is_disabled(&self, pair: &PortPair) -> bool {
        self.pairs.is_disabled(pair)
    }

    /// The lane whose name has this low half, as a request for a further queue gives it.
    pub fn find_lane_by_name(&self, name: u32) -> Option<usize> {
        self.lanes_where(self.running, |it| it.rank.name as u32 == name)
            .first()
    }

    /// Offers a queue: by its dialler once it is connected, by its acceptor on the first frame.
    ///
    /// If it is taken, it works from now until [`Queue::stop_reason`], and [`Self::handle_queue_down`] must follow.
    pub fn add_queue(
        &mut self,
        queue: &Q,
        handshake: &Handshake,
        now: Time,
    ) -> Result<QueueId, StopReason> {
        let id = match handshake.dialler().queue {
            0 => self.add_lane(queue, handshake, now)?,
            number => self.add_further(queue, handshake, number)?,
        };
        let own = self.peer.own_ports;
        self.with_queue(id, |queue| {
            queue.start(id.index());
            if id.number == 0 {
                queue.send_ports(own);
            }
        });
        for channel_index in self.table.indices() {
            let is_member =
                id.number == 0 || self.table.info(channel_index).queue_number == id.number;
            if is_member && self.bind(channel_index, id).is_err() {
                self.stop_queue(id, StopReason::Failed(Error::NoMemory));
                return Ok(id);
            }
        }
        self.arm_traffic_reports();
        match id.number {
            0 => self.on_lanes_changed(),
            number => self.reroute_for_queue_number(number),
        }
        Ok(id)
    }

    fn add_lane(
        &mut self,
        queue: &Q,
        handshake: &Handshake,
        now: Time,
    ) -> Result<QueueId, StopReason> {
        let (rank, pair) = (LaneRank::of(handshake), handshake.pair);
        self.epoch = self.epoch.max(rank.epoch);
        if self.is_disabled(&pair) {
            return Err(StopReason::Disabled);
        }
        let competing = self.lanes_where(self.running, |it| {
            it.connects_ports(&pair, handshake.physical_ports)
        });
        if !self.lanes_where(competing, |it| it.rank >= rank).is_empty() {
            return Err(StopReason::Replaced);
        }
        let index = self.lanes.iter().position(Option::is_none);
        let index = index.ok_or(StopReason::Replaced)?;
        // The acceptor would take it for a failure, until it has heard the new lane.
        self.stop_lanes(
            competing.only_if(!handshake.is_dialler),
            StopReason::Replaced,
        );
        if self.peer.presence != Presence::Alive {
            self.pairs.reset_back_offs(now);
        }
        let trusted_at = self.pairs.on_lane_up(&pair, now, handshake.is_dialler);
        self.lanes[index] = Some(Lane::new(
            queue.clone(),
            handshake,
            trusted_at.ok_or(StopReason::Replaced)?,
        ));
        if self.peer.features.is_none() && handshake.features() & QUEUES == 0 {
            for channel_index in self.table.indices().skip(CHANNELS_MAX_WITHOUT_QUEUES) {
                self.with_channel(channel_index, |channel| {
                    channel.terminate(Error::TooManyChannels)
                });
            }
        }
        self.peer.on_lane_added(handshake, self.existing.is_empty());
        self.existing.set(index, true);
        self.running.set(index, true);
        self.lanes_started += 1;
        // The lane's own addresses have to be announced, whichever they are.
        (self.peer.are_pairs_stale, self.peer.is_announcement_stale) = (true, true);
        self.timers.is_due_now = true;
        Ok(QueueId::new(index, 0))
    }

    fn add_further(
        &mut self,
        queue: &Q,
        handshake: &Handshake,
        number: u8,
    ) -> Result<QueueId, StopReason> {
        let index = self
            .find_lane_by_name(handshake.dialler().epoch)
            .ok_or(StopReason::Replaced)?;
        let id = QueueId::new(index, number);
        if self.lane_queue(id).is_some() {
            // Its dialler has given the earlier one up, and will try again.
            self.stop_further(id, StopReason::Replaced);
            return Err(StopReason::Replaced);
        }
        let lane = self.lane_mut(index);
        let lane = lane.filter(|it| it.connects_ports(&handshake.pair, handshake.physical_ports));
        let added = lane
            .ok_or(StopReason::Replaced)?
            .add_queue(number, LaneQueue::new(queue.clone(), handshake));
        added.map(|()| id).map_err(StopReason::Failed)
    }

    /// Takes what a queue has seen, as [`Queue::has_report`] asks.
    pub fn collect_report(&mut self, id: QueueId) {
        if let Some(report) = self.with_queue(id, Queue::take_report) {
            if let Some(lane) = self.lane_mut(id.lane.into()) {
                lane.speed.add_sample(report.sample);
            }
            self.handle_report(id, &report);
        }
    }

    /// Acts on a queue's report, but for its sample.
    pub(super) fn handle_report(&mut self, id: QueueId, report: &QueueReport) {
        let Some(entry) = self
            .lane_queue_mut(id)
            .filter(|it| it.stop_reason.is_none())
        else {
            return;
        };
        let is_first_frame = report.has_frames && !entry.has_received;
        entry.has_received |= report.has_frames;
        entry.silent_ticks = report.silent_ticks;
        if report.has_traffic {
            entry.idle_ticks = 0;
            self.on_traffic();
        }
        if report.has_frames {
            self.on_frame_received();
        }
        match id.number {
            _ if !is_first_frame => {}
            0 => self.on_first_frame(id.lane.into()),
            number => self.reroute_for_queue_number(number),
        }
        if let Some(why) = report.stop_reason {
            self.stop_queue(id, why);
        }
    }

    fn on_first_frame(&mut self, lane: usize) {
        if let Some(lane) = self.lane_mut(lane) {
            lane.has_received = true;
        }
        self.stop_lanes(
            self.competing_lanes(lane, Ordering::Less),
            StopReason::Replaced,
        );
        let heard = self.lanes_where(self.running, |it| it.has_received).len();
        (self.lanes_peak, self.peer.error) = (self.lanes_peak.max(heard), None);
        self.timers.is_due_now = true;
    }

    /// Stops a queue that has failed, and moves its streams at once. Returns why it stops, which may
    /// be earlier news.
    ///
    /// Its whole lane stops, unless it is a further queue that has not worked yet or was to end.
    pub fn stop_queue(&mut self, id: QueueId, why: StopReason) -> StopReason {
        match self.lane_queue(id) {
            Some(entry) if entry.stop_reason.is_some() => {}
            Some(entry) if entry.goodbye_ticks.is_some() => {
                self.stop_further(id, StopReason::Goodbye)
            }
            Some(entry) if id.number != 0 && !entry.has_received => self.stop_further(id, why),
            _ => self.stop_lanes(LaneSet::of(id.lane.into()), why),
        }
        self.lane_queue(id)
            .and_then(|it| it.stop_reason)
            .unwrap_or(why)
    }

    fn mark_stopped(&mut self, id: QueueId, why: StopReason) {
        if let Some(entry) = self.lane_queue_mut(id) {
            entry.stop_reason.get_or_insert(why);
        }
        self.with_queue(id, |queue| queue.stop(why));
    }

    pub(super) fn stop_further(&mut self, id: QueueId, why: StopReason) {
        if self.is_running(id) {
            self.mark_stopped(id, why);
            self.reroute_for_queue_number(id.number);
        }
    }

    /// The lanes that go on between the same ports as this one, and rank so against it.
    fn competing_lanes(&self, lane: usize, order: Ordering) -> LaneSet {
        self.lane(lane).map_or(LaneSet::NONE, |own| {
            let is_competing =
                |it: &Lane<Q>| it.competes_with(own) && it.rank.cmp(&own.rank) == order;
            self.lanes_where(self.running, is_competing)
        })
    }

    pub(super) fn stop_lanes(&mut self, lanes: LaneSet, why: StopReason) {
        let lanes = lanes & self.running;
        for index in lanes {
            let is_replaced =
                why.error().is_some() && !self.competing_lanes(index, Ordering::Greater).is_empty();
            let why = match self.lane(index).and_then(|lane| lane.drain_ticks) {
                Some(_) => StopReason::Disabled,
                None if is_replaced => StopReason::Replaced,
                // The peer answers a goodbye by destroying its queues.
                None if why.error().is_some() && self.peer.goodbye.is_some() => StopReason::Goodbye,
                None => why,
            };
            if let Some(lane) = self.lane_mut(index) {
                lane.stop_reason = Some(why);
            }
            self.queue_ids(index)
                .for_each(|id| self.mark_stopped(id, why));
        }
        if !lanes.is_empty() {
            self.running = self.running - lanes;
            self.on_lanes_changed();
        }
    }

    /// A queue that was taken is no more: no device touches any memory for it.
    pub fn handle_queue_down(&mut self, id: QueueId, now: Time) {
        self.stop_queue(id, StopReason::Failed(Error::Reset));
        self.with_queue(id, Queue::on_destroyed);
        let index = usize::from(id.lane);
        let Some(entry) = self
            .lane_mut(index)
            .and_then(|it| it.remove_queue(id.number))
        else {
            return;
        };
        let unconfirmed = Some(entry.name).filter(|_| !entry.is_peer_down);
        for channel_index in self.table.indices() {
            if let Some(pending) = self.table.pending_offer(channel_index) {
                pending.queues[index].take_if(|number| *number == id.number);
                if pending.queue_ids().next().is_none() {
                    self.table.remove(channel_index);
                }
            } else if id.number == 0 || self.table.info(channel_index).queue_number == id.number {
                self.with_channel(channel_index, |channel| {
                    channel.handle_queue_down(id.index(), unconfirmed)
                });
            }
        }
        self.send_down(entry.name, id.number, !entry.is_peer_down);
        if let Some(lane) = self.lanes[index].take_if(|lane| lane.is_empty()) {
            self.on_lane_down(index, &lane, now);
        }
    }

    fn on_lane_down(&mut self, index: usize, lane: &Lane<Q>, now: Time) {
        self.existing.set(index, false);
        if lane.has_received {
            self.peer.down_since = now;
        }
        // This end still shows a lane that its own admin has drained, but no other that was meant to go.
        if lane.stop_reason == Some(StopReason::Disabled)
            && lane.has_received
            && !self.pairs.is_disabled(&lane.pair)
        {
            self.lanes_peak = self.lanes_peak.saturating_sub(1);
        }
        let asked = lane.stop_reason == Some(StopReason::Requested);
        self.pairs.on_lane_down(
            &lane.pair,
            now,
            lane.stop_reason.and_then(StopReason::error),
            asked,
        );
        if self.existing.is_empty() {
            let dials_first = (lane.is_dialler || asked) && !self.pairs.has_pair_to_redial();
            self.peer.on_last_lane_down(now, dials_first);
        }
        let own = self.peer.own_ports;
        self.each_first_queue(|queue| queue.send_ports(own));
        self.timers.is_due_now = true;
    }

    pub(super) fn send_down(&self, name: u64, number: u8, ask: bool) {
        // A queue that has no room for it fails.
        self.each_first_queue(|queue| {
            _ = queue.push_standalone(StandaloneChunk::Down { name, number, ask })
        });
    }

    /// Asks the peer to destroy the queue that a channel's write is waiting for.
    pub(super) fn request_awaited_down(&self, channel_index: usize) {
        let fence = self
            .table
            .channel(channel_index)
            .and_then(|it| it.with(|it| it.awaited_down()));
        if let Some(name) = fence {
            self.send_down(name, 0, true);
        }
    }

    /// The peer has destroyed its end of a queue.
    pub(super) fn handle_peer_down(&mut self, down: &Down) {
        let (name, number) = (down.name.get(), down.number.get() as u8);
        let mut all = self
            .existing
            .into_iter()
            .flat_map(|lane| self.queue_ids(lane));
        let found = all.find(|&id| self.lane_queue(id).is_some_and(|it| it.name == name));
        drop(all);
        match found {
            // The answer goes when the queue is down.
            Some(id) => {
                if let Some(entry) = self.lane_queue_mut(id) {
                    entry.is_peer_down = true;
                }
                self.stop_queue(id, StopReason::PeerDown);
            }
            None if down.flags.get() & ASK != 0 => self.send_down(name, number, false),
            None => {}
        }
        self.timers.down_cost = self.timers.down_cost.saturating_add(WALK_COST);
        if self.timers.down_cost > DOWN_BUDGET {
            return;
        }
        let mut locked = 0;
        for channel_index in self.table.indices() {
            if number == 0 || self.table.info(channel_index).queue_number == number {
                self.with_channel(channel_index, |channel| {
                    channel.handle_peer_down(Some(name))
                });
                locked += 1;
            }
        }
        // Only a `Down` that has been skipped may take the cost beyond the budget.
        self.timers.down_cost = (self.timers.down_cost + locked).min(DOWN_BUDGET);
    }

    /// At a tick, makes up in one walk for the `Down` chunks that were beyond the budget.
    pub(super) fn handle_skipped_downs(&mut self) {
        if core::mem::take(&mut self.timers.down_cost) > DOWN_BUDGET {
            for channel_index in self.table.indices() {
                self.with_channel(channel_index, |channel| channel.handle_peer_down(None));
                self.request_awaited_down(channel_index);
            }
        }
    }

    /// The pair with the lowest number from `queue_number` on.
    pub fn lane_status(&self, number: u32) -> Option<LaneStatus> {
        let rest = self.pairs.visible().filter(|it| it.number >= number);
        let state = *rest.min_by_key(|it| it.number)?;
        let index = self
            .lanes_where(self.running, |it| it.pair == state.pair)
            .first();
        let lane = index.and_then(|index| self.lane(index));
        let channels = self
            .table
            .indices()
            .filter_map(|channel_index| self.table.channel(channel_index));
        let homes = channels.filter_map(|channel| channel.with(|it| it.home().first()));
        Some(LaneStatus {
            pair_state: state,
            lane: index,
            is_standby: lane.is_some_and(|it| it.is_standby),
            traffic: lane.map(Lane::traffic),
            channels: index.map_or(0, |index| {
                homes.filter(|home| home / 2 == index).count() as u32
            }),
            queues: lane.map_or(0, |lane| lane.running_queues().count() as u32),
            speed: lane.and_then(|lane| lane.speed.estimate()),
        })
    }

    /// The lanes that work and are not being drained.
    pub fn lanes_in_service(&self) -> u32 {
        self.lanes_where(self.running, |it| it.drain_ticks.is_none())
            .len()
    }

    /// The handle of each lane's first queue.
    pub fn first_queues(&self) -> impl Iterator<Item = (usize, &Q)> {
        let first = |lane| Some((lane, &self.lane_queue(QueueId::new(lane, 0))?.handle));
        self.running.into_iter().filter_map(first)
    }

    /// Drains a pair of ports and keeps it down, or lets it connect again.
    pub fn set_disabled(&mut self, pair: &PortPair, disabled: bool, now: Time) {
        self.pairs.set_disabled(pair, disabled, now);
        for lane in self.lanes_where(self.running.only_if(disabled), |it| it.pair == *pair) {
            self.drain(lane);
        }
        self.timers.is_due_now = true;
    }

    /// Ends the lane with this index in a way that neither end takes for a failure.
    pub fn drain(&mut self, index: usize) {
        if let Some(lane) = self.lane_mut(index).filter(|it| it.drain_ticks.is_none()) {
            lane.drain_ticks = Some(0);
            self.with_queue(QueueId::new(index, 0), |queue| queue.send_goodbye(LANE));
        }
    }

    /// The [`PairState::number`] of the lane with this index.
    pub fn pair_number(&self, index: usize) -> Option<u32> {
        self.pairs.number_of(&self.lane(index)?.pair)
    }
}
