// SPDX-License-Identifier: GPL-2.0

//! Which channel uses which queue.
//!
//! The end that opened a channel chooses its queue, and the other follows, so that answers carry
//! the credits and acknowledgements. Nothing depends on the two agreeing.
//!
//! Lanes take channels in proportion to their weights, which follow their speeds. Within its lane a
//! channel uses the first queue until it is busy, and from then on the queue of its CPU.

use super::Session;
use crate::proto::msg::channel::{ChannelHandle as _, Route};
use crate::proto::msg::hello::QUEUES;
use crate::proto::msg::lane::{number_for, Lane, QueueId, FULL_WEIGHT};
use crate::proto::msg::queue::{QueueHandle, Stop};
use crate::proto::msg::set::{LaneSet, QueueSet};
use crate::proto::msg::Error;

/// The least weight with which an equal strip of a read takes no longer than two on the fastest lane.
const STRIPE_WEIGHT: u32 = 2;
/// Ticks for which a channel counts as busy, and for which it tries a lane that is not measured.
const BUSY_TICKS: u8 = 4;
const TRIAL_TICKS: u8 = 120;

impl<Q: QueueHandle> Session<Q> {
    /// Makes the channel in a place a member of a queue. [`Self::reroute`] must follow.
    pub(super) fn bind(&self, place: usize, id: QueueId) -> Result<(), Error> {
        let (Some(channel), Some(entry)) = (self.table.channel(place), self.entry(id)) else {
            return Ok(());
        };
        if id.number != 0 && self.table.notes(place).is_pinned {
            entry.handle.keep_cpu();
        }
        let features = self.contact.features.unwrap_or(0);
        channel.with(|it| it.bind(id.index(), entry.handle.reference(), features));
        let bound = self.with_queue(id, |queue| queue.bind(self.table.notes(place).id, channel));
        bound.unwrap_or(Ok(()))
    }

    /// Gives a channel the number of its further queues, and binds it to those that there are.
    pub(super) fn set_number(&mut self, place: usize, number: u8) {
        self.table.change(place, |it| it.number = number);
        for id in self
            .running
            .into_iter()
            .map(|lane| QueueId::new(lane, number))
        {
            if self.is_running(id) && self.bind(place, id).is_err() {
                // Its members go back to the first queue, which needs no memory.
                self.stop_further(id, Stop::Failed(Error::NoMemory));
            }
        }
    }

    /// Follows a change in which lanes work or are trusted.
    pub(super) fn lanes_changed(&mut self) {
        let trusted = self.lanes_where(self.running, |it| it.trusted);
        let preferred = self.lanes_where(trusted, |it| !it.is_standby);
        self.usable = [preferred, trusted]
            .into_iter()
            .find(|it| !it.is_empty())
            .unwrap_or(self.running);
        self.weigh();
        self.watch_traffic();
        for place in self.table.places() {
            self.reroute(place);
            self.ask_about_fence(place);
        }
        self.balance();
    }

    /// Follows a change in what either node says of its ports.
    pub(super) fn review_standby(&mut self) {
        let (own, peer, mut has_changed) = (&self.contact.own, &self.contact.peer, false);
        for lane in self.lanes.iter_mut().flatten() {
            let ports = [own.find(&lane.pair.own), peer.find(&lane.pair.peer)];
            let is_standby = ports.into_iter().flatten().any(|it| it.standby);
            has_changed |= core::mem::replace(&mut lane.is_standby, is_standby) != is_standby;
        }
        if has_changed {
            self.lanes_changed();
        }
    }

    /// Gives each lane the weight that its speed earns. Returns whether any has changed.
    pub(super) fn weigh(&mut self) -> bool {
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
    fn burden(&self, lane: usize, more: u32) -> u32 {
        let burden = |it: &Lane<Q>| (6 * (it.load + more)).checked_div(it.weight);
        self.lane(lane).and_then(burden).unwrap_or(u32::MAX)
    }

    fn lightest(&self) -> Option<usize> {
        self.usable
            .into_iter()
            .min_by_key(|&lane| self.burden(lane, 1))
    }

    pub(super) fn set_lane(&mut self, place: usize, lane: Option<usize>) {
        if let Some(old) = self
            .table
            .notes(place)
            .lane
            .and_then(|it| self.lane_mut(it.into()))
        {
            old.load = old.load.saturating_sub(1);
        }
        if let Some(new) = lane.and_then(|it| self.lane_mut(it)) {
            new.load += 1;
        }
        self.table
            .change(place, |it| it.lane = lane.map(|it| it as u8));
    }

    /// Tells a channel of its queues, and finds it another lane if its own is not to be used.
    pub(super) fn reroute(&mut self, place: usize) {
        self.route(place, None);
    }

    pub(super) fn reroute_number(&mut self, number: u8) {
        for place in self.table.places() {
            if self.table.notes(place).number == number {
                self.reroute(place);
            }
        }
    }

    /// All that a channel with this number may use, but for its home.
    fn queues_for(&self, number: u8) -> Route {
        let mut route = Route::default();
        for index in self.running {
            let Some(lane) = self.lane(index) else {
                continue;
            };
            let further = lane.running(number).filter(|_| number != 0);
            let is_ready = further.is_some_and(|it| it.is_heard && it.parting.is_none());
            let [first, second] = [2 * index, 2 * index + 1].map(QueueSet::of);
            route.running = route.running | first | second.when(further.is_some());
            if self.usable.has(index) {
                let best = if is_ready { second } else { first };
                route.usable = route.usable | first | best;
                route.stripes = route.stripes | best.when(lane.weight >= STRIPE_WEIGHT);
            }
        }
        route
    }

    /// As [`Self::reroute`], to this lane if it is to be used.
    pub(super) fn route(&mut self, place: usize, wanted: Option<usize>) {
        let Some(channel) = self.table.channel(place).cloned() else {
            return;
        };
        let notes = self.table.notes(place);
        let kept = || channel.with(|it| it.home().first()).map(|home| home / 2);
        let lane = wanted.or_else(kept).filter(|&it| self.usable.has(it));
        let lane = lane.or_else(|| self.lightest());
        if let Some(lane) = lane.filter(|_| notes.is_pinned || notes.busy_ticks > 0) {
            self.want_queue(place, lane);
        }
        let mut route = self.queues_for(self.table.notes(place).number);
        let home = self.at(place, |channel| {
            let (first, old) = (lane.map(|lane| 2 * lane), channel.home());
            let ready = channel.ready_among(route.usable);
            // An acceptor follows its opener, and a stream waits for its writes while its queue works.
            let may_choose = notes.opener && channel.may_move();
            let further = first.map(|it| it + 1).filter(|_| may_choose);
            let wished = further.into_iter().chain(first).find(|&it| ready.has(it));
            let stays = !(old & route.usable).is_empty() && (!may_choose || wished.is_none());
            let chosen = wished
                .or(ready.first())
                .map_or(QueueSet::NONE, QueueSet::of);
            (route.home, route.stripes) = (if stays { old } else { chosen }, route.stripes & ready);
            channel.set_route(route);
            route.home.first()
        });
        if notes.opener {
            self.set_lane(place, home.flatten().map(|home| home / 2));
        }
    }

    /// Has the queue of a channel's CPU opened in a lane.
    fn want_queue(&mut self, place: usize, lane: usize) {
        let has_queues = self.contact.features.is_some_and(|it| it & QUEUES != 0);
        let first = self.entry(QueueId::new(lane, 0)).filter(|_| has_queues);
        let (Some(channel), Some(first)) = (self.table.channel(place), first) else {
            return;
        };
        if self.table.notes(place).number == 0 {
            let vector = first.handle.vector_for(channel.cpu());
            let number = number_for(vector, self.contact.is_greater);
            let mut ids = self.running.into_iter().map(|it| QueueId::new(it, number));
            if ids.any(|id| self.with_queue(id, |queue| queue.make_room(place)) == Some(false)) {
                return;
            }
            self.set_number(place, number);
        }
        let number = self.table.notes(place).number;
        self.clock.hurried |= self.lane_mut(lane).is_some_and(|it| it.want(number));
    }

    /// A channel that this end has opened is busy.
    pub(super) fn serve_busy(&mut self, place: usize) {
        self.table.change(place, |it| it.busy_ticks = BUSY_TICKS);
        // Only load shows a lane's speed. Once its own is known, the channel measures another.
        let own = self
            .table
            .notes(place)
            .lane
            .and_then(|it| self.lane(it.into()));
        let is_measured = own.is_some_and(|it| it.speed.estimate().is_some());
        let is_untried = |it: &Lane<Q>| it.speed.estimate().is_none() && it.trial_ticks == 0;
        let untried = self
            .lanes_where(self.usable.when(is_measured), is_untried)
            .first();
        if let Some(lane) = untried.and_then(|it| self.lane_mut(it)) {
            lane.trial_ticks = TRIAL_TICKS;
        }
        self.route(place, untried);
    }

    /// Follows a change of weights.
    pub(super) fn reweigh(&mut self) {
        for place in self.table.places() {
            self.reroute(place);
        }
        self.balance();
    }

    /// The lanes that have more than their share, and the one that has least.
    fn imbalance(&self) -> Option<(LaneSet, usize)> {
        let to = self.lightest()?;
        let has_load = self.lanes_where(self.usable, |it| it.load > 0);
        let from = has_load.that(|lane| self.burden(lane, 0) > self.burden(to, 1));
        (!from.is_empty()).then_some((from, to))
    }

    /// Evens out the channels that this end has opened.
    ///
    /// Idle ones go first, which leaves a busy one to its trial. From a slower lane busy ones do.
    pub(super) fn balance(&mut self) {
        for is_last_pass in [false, true] {
            for place in self.table.places() {
                let Some((from, to)) = self.imbalance() else {
                    return;
                };
                let notes = self.table.notes(place);
                let lane = notes.lane.map(usize::from).filter(|&it| from.has(it));
                let Some(lane) = lane.and_then(|it| self.lane(it)) else {
                    continue;
                };
                if is_last_pass || (notes.busy_ticks > 0) == (lane.weight < FULL_WEIGHT) {
                    self.route(place, Some(to));
                }
            }
        }
    }
}
