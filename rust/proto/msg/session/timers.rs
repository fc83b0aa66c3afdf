// SPDX-License-Identifier: GPL-2.0

//! A session's two timers.
//!
//! The *tick* always runs. It drives keepalives, the limit on silence, the channels' timeouts, and
//! the closing of idle queues and sessions. The ticks of all sessions fall on the same multiples of
//! [`TICK_MS`], so one timer of the host serves any number of idle sessions.
//!
//! The *probe tick* is much shorter, and finds a dead lane quickly by comparing it with the others;
//! see `queue/liveness.rs`. It therefore runs only while the session has several lanes. It starts
//! when a queue reports traffic, and stops when the traffic has ended and all queues respond.
//!
//! Ticks of both kinds are counted, and missed ticks are not made up for. A pause of this node thus
//! counts as one tick, and is not taken for the peer's silence.

use super::{Presence, Session};
use crate::proto::msg::frame::{IDLE, QUEUE};
use crate::proto::msg::hello::QUEUES;
use crate::proto::msg::lane::{QueueId, FULL_WEIGHT};
use crate::proto::msg::queue::{Queue, QueueHandle, SpeedSample, StopReason, PROBE_TICKS};
use crate::proto::msg::set::{lane_of, LaneSet};
use crate::proto::msg::{Error, Time, NEVER, TICK_MS};
use core::mem::{replace, take};

/// Ticks after which an unused session, or an idle further queue, is closed.
const IDLE_TICKS: u32 = 60;
/// Ticks that the peer gets to act on a `Goodbye`, before this end stops the queues itself.
const GOODBYE_TICKS: u8 = 2;
/// The lowest limit on silence. An idle peer sends a keepalive only at every other tick.
pub(super) const SILENT_TICKS_MIN: u32 = 3;
/// Probe ticks that run after the last traffic.
const QUIET_PROBE_TICKS: u8 = 4;
/// Ticks without a sample after which a slow lane's speed is forgotten, and so measured again.
const SPEED_TICKS: u32 = 120;

/// The admin's settings for a session's timeouts.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// How long a lane may fail to respond while another lane responds.
    pub lane_ms: Time,
    /// How long a queue, or the peer as a whole, may send no frame.
    pub silence_ms: Time,
    /// How long open channels survive without a lane.
    pub peer_ms: Time,
}

impl Timeouts {
    fn probe_tick_ms(&self) -> Time {
        (self.lane_ms / Time::from(PROBE_TICKS)).max(1)
    }

    fn silent_ticks(&self) -> u32 {
        let ticks = u32::try_from(self.silence_ms / TICK_MS);
        ticks.unwrap_or(u32::MAX).max(SILENT_TICKS_MIN)
    }
}

pub(super) struct Timers {
    next_tick: Time,
    /// [`NEVER`] while probe ticks do not run.
    next_probe_tick: Time,
    /// See [`Session::is_timeout_due`].
    pub(super) is_due_now: bool,
    /// Ticks for which the session has had no channel, and no watch at either end.
    pub(super) idle_ticks: u32,
    /// What the peer's `Down` chunks have cost since the last tick.
    pub(super) down_cost: u32,
    /// Probe ticks since the last traffic.
    quiet_probe_ticks: u8,
}

/// The time of the next tick, which is at least half a tick away even if this tick came late.
fn tick_after(now: Time) -> Time {
    (now + TICK_MS / 2).next_multiple_of(TICK_MS)
}

impl Timers {
    pub(super) fn new(now: Time) -> Self {
        Self {
            next_tick: (now + TICK_MS).next_multiple_of(TICK_MS),
            next_probe_tick: NEVER,
            is_due_now: false,
            idle_ticks: 0,
            down_cost: 0,
            quiet_probe_ticks: QUIET_PROBE_TICKS,
        }
    }
}

impl<Q: QueueHandle> Session<Q> {
    /// Starts or prolongs the probe ticks. Keepalives do not count as traffic.
    pub(super) fn handle_traffic(&mut self) {
        self.timers.quiet_probe_ticks = 0;
        self.timers.is_due_now |= self.timers.next_probe_tick == NEVER && self.running.len() > 1;
    }

    /// Tells each queue its limit on bytes in flight, and whether to report its next traffic at
    /// once, which starts the probe ticks. A session with one lane needs neither.
    pub(super) fn configure_queues(&mut self) {
        let has_several = self.running.len() > 1;
        let awaits_traffic = has_several && self.timers.next_probe_tick == NEVER;
        for index in self.running {
            let limit = match self.lane(index) {
                Some(lane) if has_several => lane.in_flight_limit,
                _ => 0,
            };
            self.for_each_queue(index, |queue| {
                queue.report_next_traffic(awaits_traffic);
                queue.set_in_flight_limit(limit);
            });
        }
    }

    /// When the next tick is due.
    pub fn next_tick(&self) -> Time {
        self.timers.next_tick
    }

    /// Runs the timers that are due, and any deferred work. Returns the time of the next probe
    /// tick, or [`NEVER`]. Call again then, or at [`Self::next_tick`] if that is sooner.
    pub fn handle_timeout(&mut self, now: Time, timeouts: &Timeouts) -> Time {
        if now >= self.timers.next_tick {
            self.timers.next_tick = tick_after(now);
            self.tick_lanes(now, timeouts);
            self.handle_skipped_downs();
            self.tick_channels(now, timeouts);
            self.tick_peer(timeouts);
            self.tick_addresses();
        }
        let peer = &mut self.peer;
        if take(&mut peer.are_pairs_stale) && !peer.is_self {
            self.pairs
                .update_from_ports(&peer.own_ports, &peer.peer_ports, peer.dials_first, now);
            self.update_standby();
        }
        self.end_probations(now);
        self.run_probe_tick(now, timeouts);
        self.timers.is_due_now = false;
        self.timers.next_probe_tick
    }

    /// Collects the report of each queue of a lane. Calls `f` on each queue after taking its
    /// report, in the same hold of its lock.
    fn collect_lane_reports(&mut self, index: usize, f: impl Fn(&mut Queue<Q::Channel>)) {
        let mut sample = SpeedSample::default();
        let mut all_responsive = true;
        let mut any_responsive = false;
        for id in self.queue_ids(index) {
            let report = self.with_queue(id, |queue| {
                let report = queue.take_report();
                f(queue);
                report
            });
            let report = match report {
                Some(report) if self.is_running(id) => report,
                _ => continue,
            };
            // The queues were loaded at the same time, so their bytes add up but not their times.
            sample.bytes += report.sample.bytes;
            sample.ns = sample.ns.max(report.sample.ns);
            all_responsive &= report.is_responsive;
            any_responsive |= report.is_responsive;
            self.handle_report(id, &report);
        }
        if let Some(lane) = self.lane_mut(index) {
            lane.speed.add_sample(sample);
            lane.all_responsive = all_responsive;
            lane.any_responsive = any_responsive;
        }
    }

    pub(super) fn collect_all_reports(&mut self) {
        for index in self.running {
            self.collect_lane_reports(index, |_| ());
        }
    }

    /// Ends the open channels if the session has had no lane for too long, and gives a tick to the
    /// channels that have asked for one.
    fn tick_channels(&mut self, now: Time, timeouts: &Timeouts) {
        // A stopped lane does not count, however long its device takes to destroy the queue pairs.
        if !self.established_lanes().is_empty() {
            self.peer.down_since = now;
        }
        if self.running.is_empty() && now.saturating_sub(self.peer.down_since) >= timeouts.peer_ms {
            let error = match self.peer.error {
                Some(Error::Mtu) => Error::Mtu,
                _ => Error::TimedOut,
            };
            // An opening channel has a timeout of its own.
            self.for_each_channel(|channel| {
                if !channel.is_opening() {
                    channel.terminate(error);
                }
            });
        }
        let mut ticking = self.table.take_tick_list();
        let mut overdue = LaneSet::NONE;
        while let Some(channel_index) = self.table.pop_tick_list(&mut ticking) {
            let Some(tick) = self.with_channel(channel_index, |channel| channel.tick()) else {
                continue;
            };
            for queue in tick.overdue {
                overdue.set(lane_of(queue), true);
            }
            self.request_awaited_down(channel_index);
            self.table.update_info(channel_index, |info| {
                info.busy_ticks = info.busy_ticks.saturating_sub(1)
            });
            if tick.wants_another || self.table.info(channel_index).busy_ticks > 0 {
                self.table.request_tick(channel_index);
            }
        }
        // Only destroying its queue pair gets back memory that the peer does not return.
        self.stop_lanes(overdue, StopReason::MemoryOverdue);
        if self.usable.len() > 1 {
            self.balance();
        }
    }

    fn tick_lanes(&mut self, now: Time, timeouts: &Timeouts) {
        let limit = timeouts.silent_ticks();
        for index in self.running {
            self.collect_lane_reports(index, |queue| queue.handle_tick(limit));
            for id in self.queue_ids(index).skip(1) {
                self.tick_further_queue(id);
            }
            let Some(lane) = &mut self.lanes[index] else {
                continue;
            };
            lane.trial_ticks = lane.trial_ticks.saturating_sub(1);
            // A slow lane may get no load, and then nothing would show that it has become faster.
            lane.speed.age_ticks += u32::from(lane.weight < FULL_WEIGHT);
            if lane.speed.age_ticks > SPEED_TICKS {
                lane.speed.reset();
            }
            if lane.has_received {
                self.pairs.handle_lane_survived_tick(&lane.pair, now);
                self.peer.dial_timer.reset();
            }
            lane.drain_ticks = lane.drain_ticks.map(|ticks| ticks.saturating_add(1));
            if lane.drain_ticks.is_some_and(|ticks| ticks > GOODBYE_TICKS) {
                self.stop_lanes(LaneSet::of(index), StopReason::Disabled);
            }
        }
        if self.running.len() > 1 {
            self.apply_speeds(timeouts);
        }
    }

    /// Closes a further queue that this end has dialled, once the queue has been idle for long.
    fn tick_further_queue(&mut self, id: QueueId) {
        let Some(entry) = self.running_queue_mut(id).filter(|entry| entry.is_dialler) else {
            return;
        };
        entry.idle_ticks += 1;
        entry.goodbye_ticks = entry.goodbye_ticks.map(|ticks| ticks.saturating_add(1));
        match entry.goodbye_ticks {
            Some(ticks) if ticks > GOODBYE_TICKS => {
                self.stop_further_queue(id, StopReason::Goodbye)
            }
            None if entry.idle_ticks > IDLE_TICKS => {
                entry.idle_ticks = 0;
                self.close_unless_pinned(id);
            }
            _ => {}
        }
    }

    /// Sends `Goodbye` for a further queue, unless a pinned channel keeps the queue open.
    fn close_unless_pinned(&mut self, id: QueueId) {
        let is_pinned = self.table.indices().any(|index| {
            let info = self.table.info(index);
            let is_here = info.queue_number == id.number && info.lane == Some(id.lane);
            self.table.channel(index).is_some() && info.is_pinned && is_here
        });
        if is_pinned {
            return;
        }
        if let Some(entry) = self.lane_queue_mut(id) {
            entry.goodbye_ticks = Some(0);
        }
        // The channels move to the first queue before the peer destroys this queue.
        self.reroute_for_queue_number(id.number);
        self.with_queue(id, |queue| queue.standalone.send_goodbye(QUEUE));
    }

    /// Sends the lanes' speeds to the peer, and fits the lanes' limits and weights to the speeds.
    fn apply_speeds(&mut self, timeouts: &Timeouts) {
        let mut has_new_limit = false;
        for index in self.running {
            let Some(lane) = self.lane_mut(index) else {
                continue;
            };
            // A probe is to wait for at most one probe tick behind the data in flight.
            let queues = lane.running_queues().count();
            let limit = lane.speed.in_flight_limit(timeouts.probe_tick_ms(), queues);
            has_new_limit |= replace(&mut lane.in_flight_limit, limit) != limit;
            let Some(speed) = lane.speed.take_update() else {
                continue;
            };
            if self.peer.has_feature(QUEUES) {
                let first = QueueId::new(index, 0);
                self.with_queue(first, |queue| queue.standalone.send_speed(speed));
            }
        }
        if has_new_limit {
            self.configure_queues();
        }
        if self.update_weights() {
            for channel_index in self.table.indices() {
                self.reroute(channel_index);
            }
            self.balance();
        }
    }

    /// Declares a silent peer dead, and closes an unused session.
    fn tick_peer(&mut self, timeouts: &Timeouts) {
        self.peer.silent_ticks = self.peer.silent_ticks.saturating_add(1);
        let limit = if self.peer.awaits_urgent_probe {
            SILENT_TICKS_MIN
        } else {
            timeouts.silent_ticks()
        };
        let may_be_alive = matches!(self.peer.presence, Presence::Unknown | Presence::Alive);
        if self.peer.silent_ticks > limit && may_be_alive {
            self.set_presence(Presence::Dead);
        }
        if self.table.len() > 0 || self.peer.watches > 0 || self.peer.peer_ports.is_watching {
            self.timers.idle_ticks = 0;
        } else {
            self.timers.idle_ticks = self.timers.idle_ticks.saturating_add(1);
        }
        match &mut self.peer.goodbye {
            Some(goodbye) if goodbye.ticks < GOODBYE_TICKS => goodbye.ticks += 1,
            Some(_) => self.stop_lanes(self.existing, StopReason::Goodbye),
            None if self.timers.idle_ticks > IDLE_TICKS => self.send_goodbye(IDLE),
            None => {}
        }
    }

    /// Trusts the lanes that have received a frame, and whose probation is over.
    fn end_probations(&mut self, now: Time) {
        let mut has_changed = false;
        for index in self.established_lanes() {
            if let Some(lane) = self.lane_mut(index).filter(|lane| now >= lane.trusted_at) {
                has_changed |= !replace(&mut lane.is_trusted, true);
            }
        }
        if has_changed {
            self.update_usable_lanes();
        }
    }

    /// Starts the probe ticks, runs one that is due, or stops them.
    fn run_probe_tick(&mut self, now: Time, timeouts: &Timeouts) {
        if self.timers.next_probe_tick == NEVER {
            if self.timers.quiet_probe_ticks == 0 && self.running.len() > 1 {
                self.timers.next_probe_tick = now + timeouts.probe_tick_ms();
            }
            return;
        }
        if now < self.timers.next_probe_tick {
            return;
        }
        self.collect_all_reports();
        // A lane that does not respond keeps the probe ticks running until it responds or dies.
        let all_respond =
            self.lanes_where(self.running, |lane| lane.all_responsive) == self.running;
        let is_quiet = self.timers.quiet_probe_ticks >= QUIET_PROBE_TICKS;
        if (is_quiet && all_respond) || self.running.len() < 2 {
            self.timers.next_probe_tick = NEVER;
            for lane in self.running {
                self.for_each_queue(lane, Queue::stop_probe_ticks);
            }
            return self.configure_queues();
        }
        self.timers.quiet_probe_ticks = self.timers.quiet_probe_ticks.saturating_add(1);
        self.timers.next_probe_tick = now + timeouts.probe_tick_ms();
        let responsive = self.lanes_where(self.running, |lane| lane.any_responsive);
        for lane in self.running {
            let other_lane_responds = !(responsive - LaneSet::of(lane)).is_empty();
            self.for_each_queue(lane, |queue| queue.handle_probe_tick(other_lane_responds));
        }
        self.apply_speeds(timeouts);
    }
}
