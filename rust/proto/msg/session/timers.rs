// SPDX-License-Identifier: GPL-2.0

//! What time does to a session.
//!
//! It passes in ticks and, while several lanes carry traffic, in quicker pulses. Both are counted,
//! so that a pause of this node is not held against its peer. The ticks of all sessions fall on the
//! same multiples of [`TICK_MS`], so one timer serves any number of idle ones.

use super::{Presence, Session};
use crate::proto::msg::frame::{IDLE, QUEUE};
use crate::proto::msg::hello::QUEUES;
use crate::proto::msg::lane::{QueueId, FULL_WEIGHT};
use crate::proto::msg::queue::{Queue, QueueHandle, SpeedSample, StopReason, PROBE_TICKS};
use crate::proto::msg::set::LaneSet;
use crate::proto::msg::{Error, Time, NEVER, TICK_MS};

/// Ticks for which a session that nobody uses keeps its lanes, and a further queue stays idle.
const IDLE_TICKS: u32 = 60;
/// Ticks for which a goodbye waits.
const GOODBYE_TICKS: u8 = 2;
/// The least silence that is held against a peer, which sends on every other tick.
pub(super) const SILENT_TICKS_MIN: u32 = 3;
/// Pulses that follow the last traffic.
const QUIET_PROBE_TICKS: u8 = 4;
/// Ticks after which a slow lane that has had no load is measured again.
const SPEED_TICKS: u32 = 120;

/// How patient a session is.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// With a lane that does not answer while another does.
    pub lane_ms: Time,
    /// With a lane or a peer from which no frame comes.
    pub silence_ms: Time,
    /// With no lane, before its channels end.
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
    next_probe_tick: Time,
    /// [`Session::handle_timeout`] is wanted now.
    pub(super) is_due_now: bool,
    pub(super) idle_ticks: u32,
    /// What the peer's `Down` chunks have cost since the last tick.
    pub(super) down_cost: u32,
    /// Pulses since the last traffic.
    quiet_probe_ticks: u8,
}

/// A tick that comes late must not bring the next one too close.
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
    /// There has been more than heartbeats.
    pub(super) fn on_traffic(&mut self) {
        self.timers.quiet_probe_ticks = 0;
        self.timers.is_due_now |= self.timers.next_probe_tick == NEVER && self.running.len() > 1;
    }

    /// Has the queues report their next traffic, if that is to start the pulses.
    pub(super) fn arm_traffic_reports(&mut self) {
        let has_several = self.running.len() > 1;
        let is_news = has_several && self.timers.next_probe_tick == NEVER;
        for index in self.running {
            let limit = self
                .lane(index)
                .map_or(0, |it| it.in_flight_limit * u32::from(has_several));
            for id in self.queue_ids(index) {
                self.with_queue(id, |queue| {
                    queue.report_next_traffic(is_news);
                    queue.set_in_flight_limit(limit);
                });
            }
        }
    }

    /// When the next tick is due.
    pub fn next_tick(&self) -> Time {
        self.timers.next_tick
    }

    /// Lets time pass. Returns when to call again, if that is not just for [`Self::next_tick`].
    pub fn handle_timeout(&mut self, now: Time, timeouts: &Timeouts) -> Time {
        if now >= self.timers.next_tick {
            self.timers.next_tick = tick_after(now);
            self.tick_lanes(now, timeouts);
            self.handle_skipped_downs();
            self.tick_channels(now, timeouts);
            self.tick_peer(timeouts);
            self.tick_ports();
        }
        if core::mem::take(&mut self.peer.are_pairs_stale) && !self.peer.is_self {
            let ends = [&self.peer.own_ports, &self.peer.peer_ports];
            self.pairs
                .update_from_ports(ends, self.peer.dials_first, now);
            self.update_standby();
        }
        self.end_probations(now);
        self.run_probe_tick(now, timeouts);
        self.timers.is_due_now = false;
        self.timers.next_probe_tick
    }

    /// Takes the report of each queue of a lane, and in the same turn calls `f` on the queue.
    fn collect_lane_reports(&mut self, index: usize, f: impl Fn(&mut Queue<Q::Channel>)) {
        let (mut sample, mut is_fine, mut answers) = (SpeedSample::default(), true, false);
        for id in self.queue_ids(index) {
            let polled = self.with_queue(id, |queue| {
                let report = queue.take_report();
                f(queue);
                report
            });
            let Some(report) = polled.filter(|_| self.is_running(id)) else {
                continue;
            };
            // The queues were loaded side by side.
            (sample.bytes, sample.ns) = (
                sample.bytes + report.sample.bytes,
                sample.ns.max(report.sample.ns),
            );
            (is_fine, answers) = (
                is_fine && report.is_responsive,
                answers || report.is_responsive,
            );
            self.handle_report(id, &report);
        }
        if let Some(lane) = self.lane_mut(index) {
            lane.speed.add_sample(sample);
            (lane.all_responsive, lane.any_responsive) = (is_fine, answers);
        }
    }

    pub(super) fn collect_all_reports(&mut self) {
        for index in self.running {
            self.collect_lane_reports(index, |_| ());
        }
    }

    fn tick_channels(&mut self, now: Time, timeouts: &Timeouts) {
        // A lane that has been stopped does not count, however long its device takes to let it go.
        if !self
            .lanes_where(self.running, |it| it.has_received)
            .is_empty()
        {
            self.peer.down_since = now;
        }
        if self.running.is_empty() && now.saturating_sub(self.peer.down_since) >= timeouts.peer_ms {
            let why = self
                .peer
                .error
                .filter(|&it| it == Error::Mtu)
                .unwrap_or(Error::TimedOut);
            self.for_each_channel(|channel| {
                if !channel.is_opening() {
                    channel.terminate(why);
                }
            });
        }
        let (mut ticking, mut overdue) = (self.table.take_tick_list(), LaneSet::NONE);
        while let Some(channel_index) = self.table.pop_tick_list(&mut ticking) {
            let Some(tick) = self.with_channel(channel_index, |channel| channel.tick()) else {
                continue;
            };
            tick.overdue
                .into_iter()
                .for_each(|queue| overdue.set(queue / 2, true));
            self.request_awaited_down(channel_index);
            self.table.update_info(channel_index, |it| {
                it.busy_ticks = it.busy_ticks.saturating_sub(1)
            });
            if tick.wants_another || self.table.info(channel_index).busy_ticks > 0 {
                self.table.request_tick(channel_index);
            }
        }
        self.stop_lanes(overdue, StopReason::MemoryOverdue);
        if self.usable.len() > 1 {
            self.balance();
        }
    }

    fn tick_lanes(&mut self, now: Time, timeouts: &Timeouts) {
        let limit = timeouts.silent_ticks();
        for index in self.running {
            self.collect_lane_reports(index, |queue| queue.on_tick(limit));
            self.queue_ids(index)
                .skip(1)
                .for_each(|id| self.tick_further(id));
            let Some(lane) = &mut self.lanes[index] else {
                continue;
            };
            lane.trial_ticks = lane.trial_ticks.saturating_sub(1);
            lane.speed.age_ticks += u32::from(lane.weight < FULL_WEIGHT);
            if lane.speed.age_ticks > SPEED_TICKS {
                lane.speed.reset();
            }
            if lane.has_received {
                self.pairs.on_lane_survived_tick(&lane.pair, now);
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

    /// Closes a further queue that this end opened, once it has been idle for long.
    fn tick_further(&mut self, id: QueueId) {
        let Some(entry) = self
            .lane_queue_mut(id)
            .filter(|it| it.is_dialler && it.stop_reason.is_none())
        else {
            return;
        };
        entry.idle_ticks += 1;
        entry.goodbye_ticks = entry.goodbye_ticks.map(|ticks| ticks.saturating_add(1));
        match entry.goodbye_ticks {
            Some(ticks) if ticks > GOODBYE_TICKS => self.stop_further(id, StopReason::Goodbye),
            None if entry.idle_ticks > IDLE_TICKS => {
                entry.idle_ticks = 0;
                let notes = |channel_index| {
                    self.table
                        .channel(channel_index)
                        .map(|_| self.table.info(channel_index))
                };
                let mut channels = self.table.indices().filter_map(notes);
                if !channels.any(|it| {
                    it.is_pinned && (it.queue_number, it.lane) == (id.number, Some(id.lane))
                }) {
                    if let Some(entry) = self.lane_queue_mut(id) {
                        entry.goodbye_ticks = Some(0);
                    }
                    self.reroute_for_queue_number(id.number);
                    self.with_queue(id, |queue| queue.send_goodbye(QUEUE));
                }
            }
            _ => {}
        }
    }

    /// Tells the peer of the lanes' speeds, and fits their limits and loads to them.
    fn apply_speeds(&mut self, timeouts: &Timeouts) {
        let may_tell = self.peer.features.is_some_and(|it| it & QUEUES != 0);
        let mut has_new_limit = false;
        for index in self.running {
            let Some(lane) = self.lane_mut(index) else {
                continue;
            };
            let limit = lane
                .speed
                .in_flight_limit(timeouts.probe_tick_ms(), lane.running_queues().count());
            has_new_limit |= core::mem::replace(&mut lane.in_flight_limit, limit) != limit;
            if let Some(speed) = lane.speed.take_update().filter(|_| may_tell) {
                self.with_queue(QueueId::new(index, 0), |queue| queue.send_speed(speed));
            }
        }
        if has_new_limit {
            self.arm_traffic_reports();
        }
        if self.update_weights() {
            self.on_weights_changed();
        }
    }

    fn tick_peer(&mut self, timeouts: &Timeouts) {
        let peer_state = &mut self.peer;
        peer_state.silent_ticks = peer_state.silent_ticks.saturating_add(1);
        let most = match peer_state.awaits_urgent_probe {
            true => SILENT_TICKS_MIN,
            false => timeouts.silent_ticks(),
        };
        let is_expected = matches!(peer_state.presence, Presence::Unknown | Presence::Alive);
        if peer_state.silent_ticks > most && is_expected {
            self.set_presence(Presence::Dead);
        }
        let peer_state = &mut self.peer;
        let is_used =
            self.table.len() > 0 || peer_state.watches > 0 || peer_state.peer_ports.is_watching;
        self.timers.idle_ticks = match is_used {
            true => 0,
            false => self.timers.idle_ticks.saturating_add(1),
        };
        match &mut peer_state.goodbye {
            Some(goodbye) if goodbye.ticks < GOODBYE_TICKS => goodbye.ticks += 1,
            Some(_) => self.stop_lanes(self.existing, StopReason::Goodbye),
            None if self.timers.idle_ticks > IDLE_TICKS => self.send_goodbye(IDLE),
            None => {}
        }
    }

    /// Starts to use the lanes that have been heard, and have served their probation.
    fn end_probations(&mut self, now: Time) {
        let is_due = self.lanes_where(self.running, |it| {
            !it.is_trusted && it.has_received && now >= it.trusted_at
        });
        for lane in is_due {
            if let Some(lane) = self.lane_mut(lane) {
                lane.is_trusted = true;
            }
        }
        if !is_due.is_empty() {
            self.on_lanes_changed();
        }
    }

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
        let is_fine = self.lanes_where(self.running, |it| it.all_responsive) == self.running;
        if (self.timers.quiet_probe_ticks >= QUIET_PROBE_TICKS && is_fine) || self.running.len() < 2
        {
            self.timers.next_probe_tick = NEVER;
            for id in self
                .running
                .into_iter()
                .flat_map(|lane| self.queue_ids(lane))
            {
                self.with_queue(id, Queue::stop_probe_ticks);
            }
            return self.arm_traffic_reports();
        }
        self.timers.quiet_probe_ticks = self.timers.quiet_probe_ticks.saturating_add(1);
        self.timers.next_probe_tick = now + timeouts.probe_tick_ms();
        let answering = self.lanes_where(self.running, |it| it.any_responsive);
        for lane in self.running {
            let another_is_fine = !(answering - LaneSet::of(lane)).is_empty();
            for id in self.queue_ids(lane) {
                self.with_queue(id, |queue| queue.on_probe_tick(another_is_fine));
            }
        }
        self.apply_speeds(timeouts);
    }
}
