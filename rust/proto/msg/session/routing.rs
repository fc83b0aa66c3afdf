// SPDX-License-Identifier: GPL-2.0

//! Which channel uses which queue.
//!
//! A channel is *bound* to the first queue of every lane, and to the further queues that have its
//! queue number. It accepts chunks from all of them, and sends its stream on one, its *home*.
//! *Routing* a channel chooses its home. A failover is no special case: the failed lane stops being
//! usable, and every channel is routed again.
//!
//! The opener chooses the home. The acceptor moves to the queue on which the opener sends, so that
//! its answers carry the credits and acknowledgements. Nothing depends on the two ends agreeing.
//!
//! Lanes take channels in proportion to their weights, which depend on their speeds. Within its
//! lane a channel uses the first queue. Once it is busy, or if it is pinned to a CPU, it asks for
//! the further queue of its CPU, and moves there when that queue has received a frame.

use super::Session;
use crate::proto::msg::channel::{ChannelHandle as _, QueueAssignment};
use crate::proto::msg::hello::QUEUES;
use crate::proto::msg::lane::{queue_number_for, Lane, QueueId, FULL_WEIGHT};
use crate::proto::msg::queue::{QueueHandle, StopReason};
use crate::proto::msg::set::{lane_of, queues_of, LaneSet, QueueSet};
use crate::proto::msg::Error;
use core::mem::replace;

/// The least weight of a lane over which reads are striped. Such a lane has half the speed of the
/// fastest, so its stripe takes no longer than two stripes would on the fastest.
const STRIPE_WEIGHT: u32 = 2;
/// A multiple of every weight, which keeps [`Session::weighted_load`] a whole number.
const WEIGHT_MULTIPLE: u32 = 6;
/// Ticks for which a channel counts as busy after it has said so.
const BUSY_TICKS: u8 = 4;
/// Ticks between two trials of a lane whose speed is not known.
const TRIAL_TICKS: u8 = 120;

impl<Q: QueueHandle> Session<Q> {
    /// Binds a channel to a queue, if both exist. Call [`Self::reroute`] afterwards.
    pub(super) fn bind(&self, channel_index: usize, id: QueueId) -> Result<(), Error> {
        let (Some(channel), Some(entry)) = (self.table.channel(channel_index), self.lane_queue(id))
        else {
            return Ok(());
        };
        let info = self.table.info(channel_index);
        if id.number != 0 && info.is_pinned {
            entry.handle.pin_to_cpu();
        }
        let features = self.peer.features.unwrap_or(0);
        channel.with(|channel| channel.bind(id.index(), entry.handle.queue_ref(), features));
        let bound = self.with_queue(id, |queue| queue.bind(info.id, channel));
        bound.unwrap_or(Ok(()))
    }

    /// Sets the number of a channel's further queues, and binds the channel to those that exist.
    pub(super) fn set_queue_number(&mut self, channel_index: usize, number: u8) {
        self.table
            .update_info(channel_index, |info| info.queue_number = number);
        for lane in self.running {
            let id = QueueId::new(lane, number);
            if self.is_running(id) && self.bind(channel_index, id).is_err() {
                // The queue's channels go back to the first queue, to which they are already bound.
                self.stop_further_queue(id, StopReason::Failed(Error::NoMemory));
            }
        }
    }

    /// Chooses the usable lanes, and routes every channel again. Call after a lane has started or
    /// stopped, ended its probation, or changed its standby state.
    ///
    /// Standby lanes are used only if no other lane is trusted, and lanes that are not trusted yet
    /// only as a last resort.
    pub(super) fn update_usable_lanes(&mut self) {
        let trusted = self.lanes_where(self.running, |lane| lane.is_trusted);
        let preferred = self.lanes_where(trusted, |lane| !lane.is_standby);
        let best = [preferred, trusted].into_iter().find(|set| !set.is_empty());
        self.usable = best.unwrap_or(self.running);
        self.update_weights();
        self.configure_queues();
        for channel_index in self.table.indices() {
            self.reroute(channel_index);
            // An earlier request may have been lost with a lane, or have found no lane to go on.
            self.request_awaited_down(channel_index);
        }
        self.balance();
    }

    /// Marks the lanes that have a standby port. Call after either node's ports have changed.
    pub(super) fn update_standby(&mut self) {
        let mut has_changed = false;
        for lane in self.lanes.iter_mut().flatten() {
            let own = self.peer.own_ports.find(&lane.pair.own);
            let peer = self.peer.peer_ports.find(&lane.pair.peer);
            let is_standby = own.into_iter().chain(peer).any(|port| port.standby);
            has_changed |= replace(&mut lane.is_standby, is_standby) != is_standby;
        }
        if has_changed {
            self.update_usable_lanes();
        }
    }

    /// Weighs each lane against the fastest usable lane. Returns whether any weight has changed.
    pub(super) fn update_weights(&mut self) -> bool {
        let speed_of = |index| self.lane(index)?.speed.estimate();
        let fastest = self.usable.into_iter().filter_map(speed_of).max();
        let mut has_changed = false;
        for lane in self.lanes.iter_mut().flatten() {
            let weight = lane.speed.weight(fastest.unwrap_or(0));
            has_changed |= replace(&mut lane.weight, weight) != weight;
        }
        has_changed
    }

    /// A lane's channels for each unit of its weight, if it had `extra` more channels. A lane of
    /// weight 0 has the highest possible load.
    fn weighted_load(&self, index: usize, extra: u32) -> u32 {
        let load = |lane: &Lane<Q>| {
            (WEIGHT_MULTIPLE * (lane.channel_count + extra)).checked_div(lane.weight)
        };
        self.lane(index).and_then(load).unwrap_or(u32::MAX)
    }

    /// The usable lane that is the best for one more channel.
    fn least_loaded_lane(&self) -> Option<usize> {
        let lanes = self.usable.into_iter();
        lanes.min_by_key(|&lane| self.weighted_load(lane, 1))
    }

    /// Counts a channel in the load of the lane with this index, in place of its previous lane.
    pub(super) fn set_lane(&mut self, channel_index: usize, index: Option<usize>) {
        let old_index = self.table.info(channel_index).lane;
        if let Some(old) = old_index.and_then(|index| self.lane_mut(index.into())) {
            old.channel_count = old.channel_count.saturating_sub(1);
        }
        if let Some(new) = index.and_then(|index| self.lane_mut(index)) {
            new.channel_count += 1;
        }
        let lane = index.map(|index| index as u8);
        self.table
            .update_info(channel_index, |info| info.lane = lane);
    }

    /// Tells a channel which queues it may use, and moves it if its lane is no longer usable.
    pub(super) fn reroute(&mut self, channel_index: usize) {
        self.route(channel_index, None);
    }

    /// Reroutes the channels whose further queues have this number.
    pub(super) fn reroute_for_queue_number(&mut self, number: u8) {
        for channel_index in self.table.indices() {
            if self.table.info(channel_index).queue_number == number {
                self.reroute(channel_index);
            }
        }
    }

    /// The queues for a channel that has this queue number. The home is left empty.
    fn assignment_for(&self, number: u8) -> QueueAssignment {
        let mut route = QueueAssignment::default();
        for index in self.running {
            let Some(lane) = self.lane(index) else {
                continue;
            };
            let [first, further] = queues_of(index).map(QueueSet::of);
            let mut best = first;
            let entry = lane.queue(number);
            if let Some(entry) = entry.filter(|entry| number != 0 && entry.is_running()) {
                route.running = route.running | further;
                // Until a frame has arrived, the peer may not have added the queue.
                if entry.has_received && entry.goodbye_ticks.is_none() {
                    best = further;
                }
            }
            route.running = route.running | first;
            if self.usable.contains(index) {
                route.usable = route.usable | first | best;
                route.stripes = route.stripes | best.only_if(lane.weight >= STRIPE_WEIGHT);
            }
        }
        route
    }

    /// Chooses a channel's home, and tells the channel which queues it may use.
    ///
    /// The channel goes to the `preferred` lane, or without one stays in its lane. If that lane is
    /// not usable, the channel goes to the least loaded lane.
    pub(super) fn route(&mut self, channel_index: usize, preferred: Option<usize>) {
        let Some(channel) = self.table.channel(channel_index).cloned() else {
            return;
        };
        let info = self.table.info(channel_index);
        let lane = preferred
            .or_else(|| channel.with(|channel| channel.home().first()).map(lane_of))
            .filter(|&lane| self.usable.contains(lane))
            .or_else(|| self.least_loaded_lane());
        if info.is_pinned || info.busy_ticks > 0 {
            if let Some(lane) = lane {
                self.request_further_queue(channel_index, lane);
            }
        }
        // That request may just have set the queue number.
        let mut route = self.assignment_for(self.table.info(channel_index).queue_number);
        self.with_channel(channel_index, |channel| {
            let candidates = channel.prefer_reserved(route.usable);
            // The session moves only an opener off a usable queue. The acceptor then follows.
            let may_choose = info.is_opener && channel.may_move();
            let wanted = match lane.map(queues_of) {
                Some([_, further]) if may_choose && candidates.contains(further) => Some(further),
                Some([first, _]) if candidates.contains(first) => Some(first),
                _ => None,
            };
            route.home = channel.home();
            if (route.home & route.usable).is_empty() || (may_choose && wanted.is_some()) {
                let home = wanted.or(candidates.first());
                route.home = home.map_or(QueueSet::NONE, QueueSet::of);
            }
            route.stripes = route.stripes & candidates;
            channel.set_route(route);
        });
        if info.is_opener {
            self.set_lane(channel_index, route.home.first().map(lane_of));
        }
    }

    /// Has a lane dial the further queue of a channel. Chooses the channel's queue number from its
    /// CPU, if it has none yet.
    fn request_further_queue(&mut self, channel_index: usize, index: usize) {
        let first = self.lane_queue(QueueId::new(index, 0));
        let (Some(channel), Some(first)) = (self.table.channel(channel_index), first) else {
            return;
        };
        if !self.peer.has_feature(QUEUES) {
            return;
        }
        if self.table.info(channel_index).queue_number == 0 {
            let vector = first.handle.vector_for(channel.cpu());
            let number = queue_number_for(vector, self.peer.is_greater);
            // A failed bind would stop a queue that other channels use, so allocate beforehand.
            for lane in self.running {
                let id = QueueId::new(lane, number);
                if self.with_queue(id, |queue| queue.prepare_bind(channel_index)) == Some(false) {
                    return;
                }
            }
            self.set_queue_number(channel_index, number);
        }
        let number = self.table.info(channel_index).queue_number;
        if let Some(lane) = self.lane_mut(index) {
            self.timers.is_due_now |= lane.request_queue(number);
        }
    }

    /// Marks a channel that this end has opened as busy, so that it gets a further queue.
    ///
    /// Only load shows a lane's speed. So once the speed of its own lane is known, the channel
    /// moves to a lane that has not been measured. This is that lane's *trial*.
    pub(super) fn handle_channel_busy(&mut self, channel_index: usize) {
        self.table
            .update_info(channel_index, |info| info.busy_ticks = BUSY_TICKS);
        let is_measured = |lane: &Lane<Q>| lane.speed.estimate().is_some();
        let own = self.table.info(channel_index).lane;
        let mut trial = None;
        if own.is_some_and(|index| self.lane(index.into()).is_some_and(is_measured)) {
            let needs_trial = |lane: &Lane<Q>| !is_measured(lane) && lane.trial_ticks == 0;
            trial = self.lanes_where(self.usable, needs_trial).first();
        }
        if let Some(lane) = trial.and_then(|index| self.lane_mut(index)) {
            lane.trial_ticks = TRIAL_TICKS;
        }
        self.route(channel_index, trial);
    }

    /// The lanes that have more than their share of channels, and the lane to move a channel to.
    fn imbalance(&self) -> Option<(LaneSet, usize)> {
        let to = self.least_loaded_lane()?;
        let loaded = self.lanes_where(self.usable, |lane| lane.channel_count > 0);
        let from = loaded.filter(|lane| self.weighted_load(lane, 0) > self.weighted_load(to, 1));
        (!from.is_empty()).then_some((from, to))
    }

    /// Spreads the channels that this end has opened over the usable lanes, by weight.
    ///
    /// The first pass moves busy channels off slow lanes, but only idle channels off lanes of full
    /// weight, so that a trial goes on. The second pass moves any channel.
    pub(super) fn balance(&mut self) {
        for moves_any in [false, true] {
            for channel_index in self.table.indices() {
                let Some((from, to)) = self.imbalance() else {
                    return;
                };
                let info = self.table.info(channel_index);
                let index = info.lane.filter(|&index| from.contains(index.into()));
                let Some(lane) = index.and_then(|index| self.lane(index.into())) else {
                    continue;
                };
                if moves_any || (info.busy_ticks > 0) == (lane.weight < FULL_WEIGHT) {
                    self.route(channel_index, Some(to));
                }
            }
        }
    }
}
