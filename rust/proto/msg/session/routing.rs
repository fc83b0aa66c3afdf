// SPDX-License-Identifier: GPL-2.0

//! Which channel uses which queue.
//!
//! The end that opened a channel chooses its queue, and the other follows, so that answers carry
//! the credits and acknowledgements. Nothing depends on the two agreeing.
//!
//! Lanes take channels in proportion to their weights, which follow their speeds. Within its lane a
//! channel uses the first queue until it is busy, and from then on the queue of its CPU.

use super::Session;
use crate::proto::msg::channel::{ChannelHandle as _, QueueAssignment};
use crate::proto::msg::hello::QUEUES;
use crate::proto::msg::lane::{queue_number_for, Lane, QueueId, FULL_WEIGHT};
use crate::proto::msg::queue::{QueueHandle, StopReason};
use crate::proto::msg::set::{LaneSet, QueueSet};
use crate::proto::msg::Error;

/// The least weight with which an equal strip of a read takes no longer than two on the fastest lane.
const STRIPE_WEIGHT: u32 = 2;
/// Ticks for which a channel counts as busy, and for which it tries a lane that is not measured.
const BUSY_TICKS: u8 = 4;
const TRIAL_TICKS: u8 = 120;

impl<Q: QueueHandle> Session<Q> {
    /// Makes the channel in a place a member of a queue. [`Self::reroute`] must follow.
    pub(super) fn bind(&self, channel_index: usize, id: QueueId) -> Result<(), Error> {
        let (Some(channel), Some(entry)) = (self.table.channel(channel_index), self.lane_queue(id))
        else {
            return Ok(());
        };
        if id.number != 0 && self.table.info(channel_index).is_pinned {
            entry.handle.pin_to_cpu();
        }
        let features = self.peer.features.unwrap_or(0);
        channel.with(|it| it.bind(id.index(), entry.handle.queue_ref(), features));
        let bound = self.with_queue(id, |queue| {
            queue.bind(self.table.info(channel_index).id, channel)
        });
        bound.unwrap_or(Ok(()))
    }

    /// Gives a channel the number of its further queues, and binds it to those that there are.
    pub(super) fn set_queue_number(&mut self, channel_index: usize, number: u8) {
        self.table
            .update_info(channel_index, |it| it.queue_number = number);
        for id in self
            .running
            .into_iter()
            .map(|lane| QueueId::new(lane, number))
        {
            if self.is_running(id) && self.bind(channel_index, id).is_err() {
                // Its members go back to the first queue, which needs no memory.
                self.stop_further(id, StopReason::Failed(Error::NoMemory));
            }
        }
    }

    /// Follows a change in which lanes work or are trusted.
    pub(super) fn on_lanes_changed(&mut self) {
        let trusted = self.lanes_where(self.running, |it| it.is_trusted);
        let preferred = self.lanes_where(trusted, |it| !it.is_standby);
        self.usable = [preferred, trusted]
            .into_iter()
            .find(|it| !it.is_empty())
            .unwrap_or(self.running);
        self.update_weights();
        self.arm_traffic_reports();
        for channel_index in self.table.indices() {
            self.reroute(channel_index);
            self.request_awaited_down(channel_index);
        }
        self.balance();
    }

    /// Follows a change in what either node says of its ports.
    pub(super) fn update_standby(&mut self) {
        let (own, peer, mut has_changed) = (&self.peer.own_ports, &self.peer.peer_ports, false);
        for lane in self.lanes.iter_mut().flatten() {
            let ports = [own.find(&lane.pair.own), peer.find(&lane.pair.peer)];
            let is_standby = ports.into_iter().flatten().any(|it| it.standby);
            has_changed |= core::mem::replace(&mut lane.is_standby, is_standby) != is_standby;
        }
        if has_changed {
            self.on_lanes_changed();
        }
    }

    /// Gives each lane the weight that its speed earns. Returns whether any has changed.
    pub(super) fn update_weights(&mut self) -> bool {
        let speeds = self
            .usable
            .into_iter()
            .filter_map(|it| self.lane(it)?.speed.estimate());
        let (best, mut has_changed) = (speeds.max().unwrap_or(0), false);
        for lane in self.lanes.iter_mut().flatten() {
            let weight = lane.speed.weight(best);
            has_changed |= core::mem::replace(&mut lane.weight, weight) != weight;
        }
        has_changed
    }

    /// What a lane's share would be with `more` channels, as a multiple of any weight's.
    fn weighted_load(&self, lane: usize, more: u32) -> u32 {
        let burden = |it: &Lane<Q>| (6 * (it.channel_count + more)).checked_div(it.weight);
        self.lane(lane).and_then(burden).unwrap_or(u32::MAX)
    }

    fn lightest(&self) -> Option<usize> {
        self.usable
            .into_iter()
            .min_by_key(|&lane| self.weighted_load(lane, 1))
    }

    pub(super) fn set_lane(&mut self, channel_index: usize, lane: Option<usize>) {
        if let Some(old) = self
            .table
            .info(channel_index)
            .lane
            .and_then(|it| self.lane_mut(it.into()))
        {
            old.channel_count = old.channel_count.saturating_sub(1);
        }
        if let Some(new) = lane.and_then(|it| self.lane_mut(it)) {
            new.channel_count += 1;
        }
        self.table
            .update_info(channel_index, |it| it.lane = lane.map(|it| it as u8));
    }

    /// Tells a channel of its queues, and finds it another lane if its own is not to be used.
    pub(super) fn reroute(&mut self, channel_index: usize) {
        self.route(channel_index, None);
    }

    pub(super) fn reroute_for_queue_number(&mut self, number: u8) {
        for channel_index in self.table.indices() {
            if self.table.info(channel_index).queue_number == number {
                self.reroute(channel_index);
            }
        }
    }

    /// All that a channel with this number may use, but for its home.
    fn queues_for(&self, number: u8) -> QueueAssignment {
        let mut route = QueueAssignment::default();
        for index in self.running {
            let Some(lane) = self.lane(index) else {
                continue;
            };
            let further = lane.running_queue(number).filter(|_| number != 0);
            let is_ready = further.is_some_and(|it| it.has_received && it.goodbye_ticks.is_none());
            let [first, second] = [2 * index, 2 * index + 1].map(QueueSet::of);
            route.running = route.running | first | second.only_if(further.is_some());
            if self.usable.contains(index) {
                let best = if is_ready { second } else { first };
                route.usable = route.usable | first | best;
                route.stripes = route.stripes | best.only_if(lane.weight >= STRIPE_WEIGHT);
            }
        }
        route
    }

    /// As [`Self::reroute`], to this lane if it is to be used.
    pub(super) fn route(&mut self, channel_index: usize, wanted: Option<usize>) {
        let Some(channel) = self.table.channel(channel_index).cloned() else {
            return;
        };
        let notes = self.table.info(channel_index);
        let kept = || channel.with(|it| it.home().first()).map(|home| home / 2);
        let lane = wanted.or_else(kept).filter(|&it| self.usable.contains(it));
        let lane = lane.or_else(|| self.lightest());
        if let Some(lane) = lane.filter(|_| notes.is_pinned || notes.busy_ticks > 0) {
            self.want_queue(channel_index, lane);
        }
        let mut route = self.queues_for(self.table.info(channel_index).queue_number);
        let home = self.with_channel(channel_index, |channel| {
            let (first, old) = (lane.map(|lane| 2 * lane), channel.home());
            let ready = channel.prefer_reserved(route.usable);
            // An acceptor follows its opener, and a stream waits for its writes while its queue works.
            let may_choose = notes.is_opener && channel.may_move();
            let further = first.map(|it| it + 1).filter(|_| may_choose);
            let wished = further
                .into_iter()
                .chain(first)
                .find(|&it| ready.contains(it));
            let stays = !(old & route.usable).is_empty() && (!may_choose || wished.is_none());
            let chosen = wished
                .or(ready.first())
                .map_or(QueueSet::NONE, QueueSet::of);
            (route.home, route.stripes) = (if stays { old } else { chosen }, route.stripes & ready);
            channel.set_route(route);
            route.home.first()
        });
        if notes.is_opener {
            self.set_lane(channel_index, home.flatten().map(|home| home / 2));
        }
    }

    /// Has the queue of a channel's CPU opened in a lane.
    fn want_queue(&mut self, channel_index: usize, lane: usize) {
        let has_queues = self.peer.features.is_some_and(|it| it & QUEUES != 0);
        let first = self
            .lane_queue(QueueId::new(lane, 0))
            .filter(|_| has_queues);
        let (Some(channel), Some(first)) = (self.table.channel(channel_index), first) else {
            return;
        };
        if self.table.info(channel_index).queue_number == 0 {
            let vector = first.handle.vector_for(channel.cpu());
            let number = queue_number_for(vector, self.peer.is_greater);
            let mut ids = self.running.into_iter().map(|it| QueueId::new(it, number));
            if ids.any(|id| {
                self.with_queue(id, |queue| queue.prepare_bind(channel_index)) == Some(false)
            }) {
                return;
            }
            self.set_queue_number(channel_index, number);
        }
        let number = self.table.info(channel_index).queue_number;
        self.timers.is_due_now |= self
            .lane_mut(lane)
            .is_some_and(|it| it.request_queue(number));
    }

    /// A channel that this end has opened is busy.
    pub(super) fn on_channel_busy(&mut self, channel_index: usize) {
        self.table
            .update_info(channel_index, |it| it.busy_ticks = BUSY_TICKS);
        // Only load shows a lane's speed. Once its own is known, the channel measures another.
        let own = self
            .table
            .info(channel_index)
            .lane
            .and_then(|it| self.lane(it.into()));
        let is_measured = own.is_some_and(|it| it.speed.estimate().is_some());
        let is_untried = |it: &Lane<Q>| it.speed.estimate().is_none() && it.trial_ticks == 0;
        let untried = self
            .lanes_where(self.usable.only_if(is_measured), is_untried)
            .first();
        if let Some(lane) = untried.and_then(|it| self.lane_mut(it)) {
            lane.trial_ticks = TRIAL_TICKS;
        }
        self.route(channel_index, untried);
    }

    /// Follows a change of weights.
    pub(super) fn on_weights_changed(&mut self) {
        for channel_index in self.table.indices() {
            self.reroute(channel_index);
        }
        self.balance();
    }

    /// The lanes that have more than their share, and the one that has least.
    fn imbalance(&self) -> Option<(LaneSet, usize)> {
        let to = self.lightest()?;
        let has_load = self.lanes_where(self.usable, |it| it.channel_count > 0);
        let from = has_load.filter(|lane| self.weighted_load(lane, 0) > self.weighted_load(to, 1));
        (!from.is_empty()).then_some((from, to))
    }

    /// Evens out the channels that this end has opened.
    ///
    /// Idle ones go first, which leaves a busy one to its trial. From a slower lane busy ones do.
    pub(super) fn balance(&mut self) {
        for is_last_pass in [false, true] {
            for channel_index in self.table.indices() {
                let Some((from, to)) = self.imbalance() else {
                    return;
                };
                let notes = self.table.info(channel_index);
                let lane = notes.lane.map(usize::from).filter(|&it| from.contains(it));
                let Some(lane) = lane.and_then(|it| self.lane(it)) else {
                    continue;
                };
                if is_last_pass || (notes.busy_ticks > 0) == (lane.weight < FULL_WEIGHT) {
                    self.route(channel_index, Some(to));
                }
            }
        }
    }
}
