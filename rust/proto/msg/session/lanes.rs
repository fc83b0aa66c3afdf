// SPDX-License-Identifier: GPL-2.0

//! Adding, stopping and removing lanes and their queues.
//!
//! A queue goes through four steps:
//!
//! 1. [`Session::add_queue`] starts it. A first queue starts a new lane.
//! 2. Its first frame shows that the peer has added it too.
//! 3. It is *stopped*, usually with its whole lane. Its channels move to other queues at once, but
//!    its device may still access the memory that was lent or borrowed on it.
//! 4. The host destroys the queue pair, and calls [`Session::handle_queue_down`]. Only then do its
//!    loans end. The peer is sent a `Down`, destroys its own end, and answers with a `Down`. An
//!    interrupted RDMA write waits for that answer, so that it cannot land after its repetition.
//!
//! Either end may dial at any time, so two lanes may *compete* for one pair of ports. Both ends
//! keep the lane with the higher [`LaneRank`].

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
use crate::proto::msg::set::{lane_of, LaneSet};
use crate::proto::msg::{Error, Time};
use core::cmp::Ordering;

/// A snapshot of a pair of ports and its running lane, for the admin.
#[derive(Clone, Copy)]
pub struct LaneStatus {
    /// The pair's entry in the pair table.
    pub pair_state: PairState,
    /// The index of the lane, if the pair has one.
    pub lane: Option<usize>,
    /// The lane has a standby port at either end.
    pub is_standby: bool,
    /// What the lane has carried, if the pair has one.
    pub traffic: Option<Traffic>,
    /// The number of channels whose home is in the lane.
    pub channels: u32,
    /// The number of the lane's running queues.
    pub queues: u32,
    /// The lane's speed in bytes a millisecond, if it has been measured.
    pub speed: Option<u32>,
}

/// The work that the peer's `Down` chunks may cause in one tick, since each needs a walk of the
/// channels. Locking one channel costs 1.
const DOWN_BUDGET: u32 = 1 << 19;
/// The cost of the walk itself.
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

    /// The running lanes whose first queue has received a frame.
    pub(super) fn established_lanes(&self) -> LaneSet {
        self.lanes_where(self.running, |lane| lane.has_received)
    }

    pub(super) fn lane_queue(&self, id: QueueId) -> Option<&LaneQueue<Q>> {
        self.lane(id.lane.into())?.queue(id.number)
    }

    pub(super) fn lane_queue_mut(&mut self, id: QueueId) -> Option<&mut LaneQueue<Q>> {
        self.lane_mut(id.lane.into())?.queue_mut(id.number)
    }

    pub(super) fn running_queue_mut(&mut self, id: QueueId) -> Option<&mut LaneQueue<Q>> {
        self.lane_queue_mut(id).filter(|entry| entry.is_running())
    }

    pub(super) fn is_running(&self, id: QueueId) -> bool {
        self.lane_queue(id).is_some_and(LaneQueue::is_running)
    }

    /// The IDs of a lane's queues, the first queue's first. Some of the IDs may have no queue.
    pub(super) fn queue_ids(&self, index: usize) -> impl Iterator<Item = QueueId> + use<Q> {
        let end = self.lane(index).map_or(0, |lane| lane.numbers_end);
        (0..end).map(move |number| QueueId::new(index, number as u8))
    }

    /// Calls `f` under a queue's lock, if the queue exists.
    pub(super) fn with_queue<R>(
        &self,
        id: QueueId,
        f: impl FnOnce(&mut Queue<Q::Channel>) -> R,
    ) -> Option<R> {
        let (mut f, mut result) = (Some(f), None);
        self.with_queue_dyn(id, &mut |queue| result = f.take().map(|f| f(queue)));
        result
    }

    /// Takes `dyn`, so that the locking code is not compiled again for each of the many callers.
    fn with_queue_dyn(&self, id: QueueId, f: &mut dyn FnMut(&mut Queue<Q::Channel>)) {
        if let Some(entry) = self.lane_queue(id) {
            entry.handle.with(f);
        }
    }

    pub(super) fn for_each_queue(&self, lane: usize, mut f: impl FnMut(&mut Queue<Q::Channel>)) {
        for id in self.queue_ids(lane) {
            self.with_queue_dyn(id, &mut f);
        }
    }

    /// Calls `f` on the first queue of each running lane. These carry the session's own chunks.
    pub(super) fn for_each_first_queue(&self, mut f: impl FnMut(&mut Queue<Q::Channel>)) {
        for lane in self.running {
            self.with_queue_dyn(QueueId::new(lane, 0), &mut f);
        }
    }

    /// Returns the epoch with which to accept a new lane, which is higher than any before.
    pub fn next_epoch(&mut self) -> u32 {
        self.epoch = self.epoch.saturating_add(1);
        self.epoch
    }

    /// Whether the admin has drained a pair of ports.
    pub fn is_disabled(&self, pair: &PortPair) -> bool {
        self.pairs.is_disabled(pair)
    }

    /// Finds a running lane by the low half of its name, which the Hello of a further queue gives.
    pub fn find_lane_by_name(&self, name: u32) -> Option<usize> {
        self.lanes_where(self.running, |lane| lane.rank.name as u32 == name)
            .first()
    }

    /// Adds a queue, or says why not. The dialler calls this after the proof exchange, and the
    /// acceptor when the first frame has arrived.
    ///
    /// An added queue runs until it has a [`Queue::stop_reason`], which may be at once. The host
    /// must then destroy its queue pair and call [`Self::handle_queue_down`].
    pub fn add_queue(
        &mut self,
        queue: &Q,
        handshake: &Handshake,
        now: Time,
    ) -> Result<QueueId, StopReason> {
        let id = match handshake.dialler().queue {
            0 => self.add_lane(queue, handshake, now)?,
            number => self.add_further_queue(queue, handshake, number)?,
        };
        self.with_queue(id, |queue| {
            queue.start(id.index());
            if id.number == 0 {
                queue.standalone.send_ports(self.peer.own_ports);
            }
        });
        for channel_index in self.table.indices() {
            let uses_queue = self.table.info(channel_index).uses_queue(id.number);
            if uses_queue && self.bind(channel_index, id).is_err() {
                self.stop_queue(id, StopReason::Failed(Error::NoMemory));
                return Ok(id);
            }
        }
        self.configure_queues();
        match id.number {
            0 => self.update_usable_lanes(),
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
        let rank = LaneRank::of(handshake);
        let pair = &handshake.pair;
        self.epoch = self.epoch.max(rank.epoch);
        if self.is_disabled(pair) {
            return Err(StopReason::Disabled);
        }
        let competing = self.lanes_where(self.running, |lane| {
            lane.connects_ports(pair, handshake.physical_ports)
        });
        let winners = self.lanes_where(competing, |lane| lane.rank >= rank);
        if !winners.is_empty() {
            return Err(StopReason::Replaced);
        }
        let index = self.lanes.iter().position(Option::is_none);
        let index = index.ok_or(StopReason::Replaced)?;
        // The dialler stops the losers only at the new lane's first frame. Until then the acceptor
        // may not have the new lane, and would take their loss for a failure.
        if !handshake.is_dialler {
            self.stop_lanes(competing, StopReason::Replaced);
        }
        // The peer is back, so its other ports are worth dialling soon.
        if self.peer.presence != Presence::Alive {
            self.pairs.reset_back_offs(now);
        }
        let trusted_at = self.pairs.handle_lane_up(pair, now, handshake.is_dialler);
        let trusted_at = trusted_at.ok_or(StopReason::Replaced)?;
        self.lanes[index] = Some(Lane::new(queue.clone(), handshake, trusted_at));
        // Channels that were added before the peer's features were known may be too many for it.
        if self.peer.features.is_none() && handshake.features() & QUEUES == 0 {
            for channel_index in self.table.indices().skip(CHANNELS_MAX_WITHOUT_QUEUES) {
                self.with_channel(channel_index, |channel| {
                    channel.terminate(Error::TooManyChannels)
                });
            }
        }
        self.peer
            .handle_lane_added(handshake, self.existing.is_empty());
        self.existing.set(index, true);
        self.running.set(index, true);
        self.lanes_started += 1;
        self.peer.are_pairs_stale = true;
        // The announcement has to include the address that the lane uses.
        self.peer.is_announcement_stale = true;
        self.timers.is_due_now = true;
        Ok(QueueId::new(index, 0))
    }

    fn add_further_queue(
        &mut self,
        queue: &Q,
        handshake: &Handshake,
        number: u8,
    ) -> Result<QueueId, StopReason> {
        // In the Hello of a further queue, `epoch` holds the low half of the lane's name.
        let index = self.find_lane_by_name(handshake.dialler().epoch);
        let id = QueueId::new(index.ok_or(StopReason::Replaced)?, number);
        if self.lane_queue(id).is_some() {
            // The dialler has given the earlier queue up. Both queues end, and it dials again.
            self.stop_further_queue(id, StopReason::Replaced);
            return Err(StopReason::Replaced);
        }
        self.lane_mut(id.lane.into())
            .filter(|lane| lane.connects_ports(&handshake.pair, handshake.physical_ports))
            .ok_or(StopReason::Replaced)?
            .add_queue(number, LaneQueue::new(queue.clone(), handshake))
            .map_err(StopReason::Failed)?;
        Ok(id)
    }

    /// Takes a queue's report and acts on it. Call when [`Queue::has_report`] holds.
    pub fn collect_report(&mut self, id: QueueId) {
        if let Some(report) = self.with_queue(id, Queue::take_report) {
            if let Some(lane) = self.lane_mut(id.lane.into()) {
                lane.speed.add_sample(report.sample);
            }
            self.handle_report(id, &report);
        }
    }

    /// Acts on a queue's report. The caller deals with the speed sample.
    pub(super) fn handle_report(&mut self, id: QueueId, report: &QueueReport) {
        let Some(entry) = self.running_queue_mut(id) else {
            return;
        };
        let is_first_frame = report.has_frames && !entry.has_received;
        entry.has_received |= report.has_frames;
        entry.silent_ticks = report.silent_ticks;
        if report.has_traffic {
            entry.idle_ticks = 0;
            self.handle_traffic();
        }
        if report.has_frames {
            self.handle_frame_received();
        }
        if is_first_frame {
            match id.number {
                0 => self.establish_lane(id.lane.into()),
                number => self.reroute_for_queue_number(number),
            }
        }
        if let Some(reason) = report.stop_reason {
            self.stop_queue(id, reason);
        }
    }

    /// Handles a lane's first frame, which shows that the peer has the lane too.
    fn establish_lane(&mut self, index: usize) {
        if let Some(lane) = self.lane_mut(index) {
            lane.has_received = true;
        }
        let losers = self.competing_lanes(index, Ordering::Less);
        self.stop_lanes(losers, StopReason::Replaced);
        self.lanes_peak = self.lanes_peak.max(self.established_lanes().len());
        self.peer.error = None;
        self.timers.is_due_now = true;
    }

    /// Stops a queue that has failed, and moves its channels at once. Returns the reason that the
    /// session records, which may be an earlier or a more precise one than `reason`.
    ///
    /// The whole lane stops, unless this is a further queue that has received no frame yet or is
    /// being closed.
    pub fn stop_queue(&mut self, id: QueueId, reason: StopReason) -> StopReason {
        match self.lane_queue(id) {
            Some(entry) if !entry.is_running() => {}
            Some(entry) if entry.goodbye_ticks.is_some() => {
                self.stop_further_queue(id, StopReason::Goodbye)
            }
            Some(entry) if id.number != 0 && !entry.has_received => {
                self.stop_further_queue(id, reason)
            }
            _ => self.stop_lanes(LaneSet::of(id.lane.into()), reason),
        }
        let recorded = self.lane_queue(id).and_then(|entry| entry.stop_reason);
        recorded.unwrap_or(reason)
    }

    fn mark_stopped(&mut self, id: QueueId, reason: StopReason) {
        if let Some(entry) = self.lane_queue_mut(id) {
            entry.stop_reason.get_or_insert(reason);
        }
        self.with_queue(id, |queue| queue.stop(reason));
    }

    /// Stops a further queue, and leaves its lane running.
    pub(super) fn stop_further_queue(&mut self, id: QueueId, reason: StopReason) {
        if self.is_running(id) {
            self.mark_stopped(id, reason);
            self.reroute_for_queue_number(id.number);
        }
    }

    /// The running lanes between the same ports as a lane, whose rank is less or greater than its.
    fn competing_lanes(&self, index: usize, order: Ordering) -> LaneSet {
        self.lane(index).map_or(LaneSet::NONE, |lane| {
            self.lanes_where(self.running, |other| {
                other.connects_ports(&lane.pair, lane.physical_ports)
                    && other.rank.cmp(&lane.rank) == order
            })
        })
    }

    /// Stops all queues of these lanes, and moves their channels to the lanes that are left.
    pub(super) fn stop_lanes(&mut self, lanes: LaneSet, reason: StopReason) {
        let lanes = lanes & self.running;
        let is_failure = reason.error().is_some();
        for index in lanes {
            // The peer destroys its queues when a lane is drained or replaced, and after a
            // `Goodbye`. That looks like a failure here, but must not put the ports on probation.
            let is_draining = self.lane(index).is_some_and(Lane::is_draining);
            let reason = if is_draining {
                StopReason::Disabled
            } else if is_failure && !self.competing_lanes(index, Ordering::Greater).is_empty() {
                StopReason::Replaced
            } else if is_failure && self.peer.goodbye.is_some() {
                StopReason::Goodbye
            } else {
                reason
            };
            if let Some(lane) = self.lane_mut(index) {
                lane.stop_reason = Some(reason);
            }
            for id in self.queue_ids(index) {
                self.mark_stopped(id, reason);
            }
        }
        if !lanes.is_empty() {
            self.running = self.running - lanes;
            self.update_usable_lanes();
        }
    }

    /// Removes a queue, and its lane with the lane's last queue. Call after the queue pair has been
    /// destroyed, when no device accesses any memory for it.
    pub fn handle_queue_down(&mut self, id: QueueId, now: Time) {
        self.stop_queue(id, StopReason::Failed(Error::Reset));
        self.with_queue(id, Queue::handle_destroyed);
        let index = usize::from(id.lane);
        let lane = self.lane_mut(index);
        let Some(entry) = lane.and_then(|lane| lane.remove_queue(id.number)) else {
            return;
        };
        // Until the peer's `Down` arrives, a write on this queue may still land.
        let awaited_down = (!entry.is_peer_down).then_some(entry.name);
        for channel_index in self.table.indices() {
            if let Some(pending) = self.table.pending_offer(channel_index) {
                // An offer ends with the last queue that brought it. The peer sends `Open` again.
                pending.queues[index].take_if(|number| *number == id.number);
                if pending.queue_ids().next().is_none() {
                    self.table.remove(channel_index);
                }
            } else if self.table.info(channel_index).uses_queue(id.number) {
                self.with_channel(channel_index, |channel| {
                    channel.handle_queue_down(id.index(), awaited_down)
                });
            }
        }
        self.send_down(entry.name, id.number, !entry.is_peer_down);
        if let Some(lane) = self.lanes[index].take_if(|lane| lane.is_empty()) {
            self.handle_lane_down(index, &lane, now);
        }
    }

    /// Records the end of a lane, and sets the times of the next dials.
    fn handle_lane_down(&mut self, index: usize, lane: &Lane<Q>, now: Time) {
        self.existing.set(index, false);
        if lane.has_received {
            self.peer.down_since = now;
        }
        // A lane that a port rule or the peer has drained must not count as missing. A pair that
        // this end's admin has drained is listed as such, and so stays in the count.
        let is_drained = lane.stop_reason == Some(StopReason::Disabled);
        if is_drained && lane.has_received && !self.pairs.is_disabled(&lane.pair) {
            self.lanes_peak = self.lanes_peak.saturating_sub(1);
        }
        let error = lane.stop_reason.and_then(StopReason::error);
        let is_requested = lane.stop_reason == Some(StopReason::Requested);
        self.pairs
            .handle_lane_down(&lane.pair, now, error, is_requested);
        if self.existing.is_empty() {
            self.schedule_destination_dial(now, lane.is_dialler || is_requested);
            self.peer.handle_last_lane_down();
        }
        // An older `Ports` may have arrived on the lost lane after the latest arrived on another.
        self.announce_ports();
        self.timers.is_due_now = true;
    }

    /// Sends `Down` on every lane. With `ask`, the peer has to answer with a `Down`.
    fn send_down(&self, name: u64, number: u8, ask: bool) {
        // A queue that has no room for the chunk fails by itself.
        self.for_each_first_queue(|queue| {
            _ = queue.push_standalone(StandaloneChunk::Down { name, number, ask })
        });
    }

    /// If a channel's write waits for the peer's `Down`, asks the peer for that `Down` again.
    pub(super) fn request_awaited_down(&self, channel_index: usize) {
        let Some(channel) = self.table.channel(channel_index) else {
            return;
        };
        if let Some(name) = channel.with(|channel| channel.awaited_down()) {
            self.send_down(name, 0, true);
        }
    }

    fn find_queue_by_name(&self, name: u64) -> Option<QueueId> {
        let lanes = self.existing.into_iter();
        let mut ids = lanes.flat_map(|lane| self.queue_ids(lane));
        ids.find(|&id| self.lane_queue(id).is_some_and(|entry| entry.name == name))
    }

    /// Handles a `Down`, which says that the peer has destroyed its end of a queue.
    pub(super) fn handle_peer_down(&mut self, down: &Down) {
        let name = down.name.get();
        let number = down.number.get() as u8;
        if let Some(id) = self.find_queue_by_name(name) {
            if let Some(entry) = self.lane_queue_mut(id) {
                entry.is_peer_down = true;
            }
            // `handle_queue_down` sends the answer, once this end's queue pair is destroyed.
            self.stop_queue(id, StopReason::PeerDown);
        } else if down.flags.get() & ASK != 0 {
            self.send_down(name, number, false);
        }
        self.timers.down_cost = self.timers.down_cost.saturating_add(WALK_COST);
        if self.timers.down_cost > DOWN_BUDGET {
            return;
        }
        let mut locked = 0;
        for channel_index in self.table.indices() {
            if self.table.info(channel_index).uses_queue(number) {
                self.with_channel(channel_index, |channel| {
                    channel.handle_peer_down(Some(name))
                });
                locked += 1;
            }
        }
        // A cost beyond the budget means that a walk was skipped, which this walk was not.
        self.timers.down_cost = (self.timers.down_cost + locked).min(DOWN_BUDGET);
    }

    /// Renews the budget at a tick, and makes up in one walk for all the walks that were skipped.
    pub(super) fn handle_skipped_downs(&mut self) {
        if core::mem::take(&mut self.timers.down_cost) > DOWN_BUDGET {
            for channel_index in self.table.indices() {
                self.with_channel(channel_index, |channel| channel.handle_peer_down(None));
                // The skipped names were not kept, so a write that waits for one has to ask again.
                self.request_awaited_down(channel_index);
            }
        }
    }

    /// The status of the pair of ports that has the lowest [`PairState::number`] from `number` on.
    pub fn lane_status(&self, number: u32) -> Option<LaneStatus> {
        let rest = self.pairs.visible().filter(|state| state.number >= number);
        let pair_state = *rest.min_by_key(|state| state.number)?;
        let lanes = self.lanes_where(self.running, |lane| lane.pair == pair_state.pair);
        let index = lanes.first();
        let lane = index.and_then(|index| self.lane(index));
        let channels = self.table.channels();
        let homes = channels.filter_map(|channel| channel.with(|channel| channel.home().first()));
        Some(LaneStatus {
            pair_state,
            lane: index,
            is_standby: lane.is_some_and(|lane| lane.is_standby),
            traffic: lane.map(Lane::traffic),
            channels: index.map_or(0, |index| {
                homes.filter(|&home| lane_of(home) == index).count() as u32
            }),
            queues: lane.map_or(0, |lane| lane.running_queues().count() as u32),
            speed: lane.and_then(|lane| lane.speed.estimate()),
        })
    }

    /// The number of running lanes that are not being drained.
    pub fn lanes_in_service(&self) -> u32 {
        (self.running - self.lanes_where(self.running, Lane::is_draining)).len()
    }

    /// The index of each running lane, and the handle of its first queue.
    pub fn first_queues(&self) -> impl Iterator<Item = (usize, &Q)> {
        let first = |lane| Some((lane, &self.lane_queue(QueueId::new(lane, 0))?.handle));
        self.running.into_iter().filter_map(first)
    }

    /// Drains a pair of ports and keeps it without a lane, or lets it connect again.
    pub fn set_disabled(&mut self, pair: &PortPair, disabled: bool, now: Time) {
        self.pairs.set_disabled(pair, disabled, now);
        if disabled {
            for index in self.lanes_where(self.running, |lane| lane.pair == *pair) {
                self.drain(index);
            }
        }
        self.timers.is_due_now = true;
    }

    /// Ends the lane with this index by a `Goodbye`, so that neither end counts a failure.
    pub fn drain(&mut self, index: usize) {
        if let Some(lane) = self.lane_mut(index).filter(|lane| !lane.is_draining()) {
            lane.drain_ticks = Some(0);
            let first = QueueId::new(index, 0);
            self.with_queue(first, |queue| queue.standalone.send_goodbye(LANE));
        }
    }

    /// The [`PairState::number`] of the lane with this index.
    pub fn pair_number(&self, index: usize) -> Option<u32> {
        Some(self.pairs.get(&self.lane(index)?.pair)?.number)
    }
}
