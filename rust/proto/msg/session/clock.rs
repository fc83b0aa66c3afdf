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
use crate::proto::msg::queue::{Queue, QueueHandle, Sample, Stop, PULSES};
use crate::proto::msg::set::LaneSet;
use crate::proto::msg::{Error, Time, NEVER, TICK_MS};

/// Ticks for which a session that nobody uses keeps its lanes, and a further queue stays idle.
const IDLE_TICKS: u32 = 60;
/// Ticks for which a goodbye waits.
const PARTING_TICKS: u8 = 2;
/// The least silence that is held against a peer, which sends on every other tick.
pub(super) const SILENT_TICKS_MIN: u32 = 3;
/// Pulses that follow the last traffic.
const QUIET_PULSES: u8 = 4;
/// Ticks after which a slow lane that has had no load is measured again.
const SPEED_TICKS: u32 = 120;

/// How patient a session is.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// With a lane that does not answer while another does.
    pub lane_ms: Time,
    /// With a lane or a peer from which no frame comes.
    pub silence_ms: Time,
    /// With no lane, before its channels end.
    pub peer_ms: Time,
}

impl Timing {
    fn pulse_ms(&self) -> Time {
        (self.lane_ms / Time::from(PULSES)).max(1)
    }

    fn silent_ticks(&self) -> u32 {
        let ticks = u32::try_from(self.silence_ms / TICK_MS);
        ticks.unwrap_or(u32::MAX).max(SILENT_TICKS_MIN)
    }
}

pub(super) struct Clock {
    next_tick: Time,
    next_pulse: Time,
    /// [`Session::tick`] is wanted now.
    pub(super) hurried: bool,
    pub(super) idle_ticks: u32,
    /// What the peer's `Down` chunks have cost since the last tick.
    pub(super) down_cost: u32,
    /// Pulses since the last traffic.
    quiet_pulses: u8,
}

/// A tick that comes late must not bring the next one too close.
fn tick_after(now: Time) -> Time {
    (now + TICK_MS / 2).next_multiple_of(TICK_MS)
}

impl Clock {
    pub(super) fn new(now: Time) -> Self {
        Self {
            next_tick: (now + TICK_MS).next_multiple_of(TICK_MS),
            next_pulse: NEVER,
            hurried: false,
            idle_ticks: 0,
            down_cost: 0,
            quiet_pulses: QUIET_PULSES,
        }
    }
}

impl<Q: QueueHandle> Session<Q> {
    /// There has been more than heartbeats.
    pub(super) fn note_traffic(&mut self) {
        self.clock.quiet_pulses = 0;
        self.clock.hurried |= self.clock.next_pulse == NEVER && self.running.len() > 1;
    }

    /// Has the queues report their next traffic, if that is to start the pulses.
    pub(super) fn watch_traffic(&mut self) {
        let has_several = self.running.len() > 1;
        let is_news = has_several && self.clock.next_pulse == NEVER;
        for index in self.running {
            let limit = self
                .lane(index)
                .map_or(0, |it| it.limit * u32::from(has_several));
            for id in self.ids(index) {
                self.with_queue(id, |queue| {
                    queue.await_traffic(is_news);
                    queue.set_limit(limit);
                });
            }
        }
    }

    /// When the next tick is due.
    pub fn next_tick(&self) -> Time {
        self.clock.next_tick
    }

    /// Lets time pass. Returns when to call again, if that is not just for [`Self::next_tick`].
    pub fn tick(&mut self, now: Time, timing: &Timing) -> Time {
        if now >= self.clock.next_tick {
            self.clock.next_tick = tick_after(now);
            self.tick_lanes(now, timing);
            self.catch_up_with_downs();
            self.tick_channels(now, timing);
            self.tick_contact(timing);
            self.tick_ports();
        }
        if core::mem::take(&mut self.contact.changed) && !self.contact.is_self {
            let ends = [&self.contact.own, &self.contact.peer];
            self.plan.pair_up(ends, self.contact.leads, now);
            self.review_standby();
        }
        self.trust(now);
        self.pulse(now, timing);
        self.clock.hurried = false;
        self.clock.next_pulse
    }

    /// Takes the report of each queue of a lane, and in the same turn calls `f` on the queue.
    fn poll_lane(&mut self, index: usize, f: impl Fn(&mut Queue<Q::Channel>)) {
        let (mut sample, mut is_fine, mut answers) = (Sample::default(), true, false);
        for id in self.ids(index) {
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
            (is_fine, answers) = (is_fine && report.is_fine, answers || report.is_fine);
            self.heed(id, &report);
        }
        if let Some(lane) = self.lane_mut(index) {
            lane.speed.add(sample);
            (lane.is_fine, lane.answers) = (is_fine, answers);
        }
    }

    pub(super) fn poll_queues(&mut self) {
        for index in self.running {
            self.poll_lane(index, |_| ());
        }
    }

    fn tick_channels(&mut self, now: Time, timing: &Timing) {
        // A lane that has been stopped does not count, however long its device takes to let it go.
        if !self.lanes_where(self.running, |it| it.is_heard).is_empty() {
            self.contact.down_since = now;
        }
        if self.running.is_empty() && now.saturating_sub(self.contact.down_since) >= timing.peer_ms
        {
            let why = self
                .contact
                .error
                .filter(|&it| it == Error::Mtu)
                .unwrap_or(Error::TimedOut);
            self.each(|channel| {
                if !channel.is_opening() {
                    channel.lose(why);
                }
            });
        }
        let (mut ticking, mut overdue) = (self.table.take_ticking(), LaneSet::NONE);
        while let Some(place) = self.table.next_ticking(&mut ticking) {
            let Some(tick) = self.at(place, |channel| channel.tick()) else {
                continue;
            };
            tick.overdue
                .into_iter()
                .for_each(|queue| overdue.set(queue / 2, true));
            self.ask_about_fence(place);
            self.table
                .change(place, |it| it.busy_ticks = it.busy_ticks.saturating_sub(1));
            if tick.wants_another || self.table.notes(place).busy_ticks > 0 {
                self.table.start_ticks(place);
            }
        }
        self.stop_lanes(overdue, Stop::Overdue);
        if self.usable.len() > 1 {
            self.balance();
        }
    }

    fn tick_lanes(&mut self, now: Time, timing: &Timing) {
        let limit = timing.silent_ticks();
        for index in self.running {
            self.poll_lane(index, |queue| queue.tick(limit));
            self.ids(index).skip(1).for_each(|id| self.tick_further(id));
            let Some(lane) = &mut self.lanes[index] else {
                continue;
            };
            lane.trial_ticks = lane.trial_ticks.saturating_sub(1);
            lane.speed.age += u32::from(lane.weight < FULL_WEIGHT);
            if lane.speed.age > SPEED_TICKS {
                lane.speed.forget();
            }
            if lane.is_heard {
                self.plan.lane_lasts(&lane.pair, now);
                self.contact.dial_timer.reset();
            }
            lane.draining = lane.draining.map(|ticks| ticks.saturating_add(1));
            if lane.draining.is_some_and(|ticks| ticks > PARTING_TICKS) {
                self.stop_lanes(LaneSet::of(index), Stop::Disabled);
            }
        }
        if self.running.len() > 1 {
            self.follow_speeds(timing);
        }
    }

    /// Closes a further queue that this end opened, once it has been idle for long.
    fn tick_further(&mut self, id: QueueId) {
        let Some(entry) = self
            .entry_mut(id)
            .filter(|it| it.dialled && it.stop.is_none())
        else {
            return;
        };
        entry.idle_ticks += 1;
        entry.parting = entry.parting.map(|ticks| ticks.saturating_add(1));
        match entry.parting {
            Some(ticks) if ticks > PARTING_TICKS => self.stop_further(id, Stop::Parted),
            None if entry.idle_ticks > IDLE_TICKS => {
                entry.idle_ticks = 0;
                let notes = |place| self.table.channel(place).map(|_| self.table.notes(place));
                let mut channels = self.table.places().filter_map(notes);
                if !channels
                    .any(|it| it.is_pinned && (it.number, it.lane) == (id.number, Some(id.lane)))
                {
                    if let Some(entry) = self.entry_mut(id) {
                        entry.parting = Some(0);
                    }
                    self.reroute_number(id.number);
                    self.with_queue(id, |queue| queue.say_goodbye(QUEUE));
                }
            }
            _ => {}
        }
    }

    /// Tells the peer of the lanes' speeds, and fits their limits and loads to them.
    fn follow_speeds(&mut self, timing: &Timing) {
        let may_tell = self.contact.features.is_some_and(|it| it & QUEUES != 0);
        let mut has_new_limit = false;
        for index in self.running {
            let Some(lane) = self.lane_mut(index) else {
                continue;
            };
            let limit = lane
                .speed
                .limit(timing.pulse_ms(), lane.all_running().count());
            has_new_limit |= core::mem::replace(&mut lane.limit, limit) != limit;
            if let Some(speed) = lane.speed.take_news().filter(|_| may_tell) {
                self.with_queue(QueueId::new(index, 0), |queue| queue.tell_speed(speed));
            }
        }
        if has_new_limit {
            self.watch_traffic();
        }
        if self.weigh() {
            self.reweigh();
        }
    }

    fn tick_contact(&mut self, timing: &Timing) {
        let contact = &mut self.contact;
        contact.silent_ticks = contact.silent_ticks.saturating_add(1);
        let most = match contact.doubted {
            true => SILENT_TICKS_MIN,
            false => timing.silent_ticks(),
        };
        let is_expected = matches!(contact.presence, Presence::Unknown | Presence::Alive);
        if contact.silent_ticks > most && is_expected {
            self.set_presence(Presence::Dead);
        }
        let contact = &mut self.contact;
        let is_used = self.table.len() > 0 || contact.watches > 0 || contact.peer.watching;
        self.clock.idle_ticks = match is_used {
            true => 0,
            false => self.clock.idle_ticks.saturating_add(1),
        };
        match &mut contact.parting {
            Some(parting) if parting.ticks < PARTING_TICKS => parting.ticks += 1,
            Some(_) => self.stop_lanes(self.standing, Stop::Parted),
            None if self.clock.idle_ticks > IDLE_TICKS => self.part(IDLE),
            None => {}
        }
    }

    /// Starts to use the lanes that have been heard, and have served their probation.
    fn trust(&mut self, now: Time) {
        let is_due = self.lanes_where(self.running, |it| {
            !it.trusted && it.is_heard && now >= it.trusted_at
        });
        for lane in is_due {
            if let Some(lane) = self.lane_mut(lane) {
                lane.trusted = true;
            }
        }
        if !is_due.is_empty() {
            self.lanes_changed();
        }
    }

    fn pulse(&mut self, now: Time, timing: &Timing) {
        if self.clock.next_pulse == NEVER {
            if self.clock.quiet_pulses == 0 && self.running.len() > 1 {
                self.clock.next_pulse = now + timing.pulse_ms();
            }
            return;
        }
        if now < self.clock.next_pulse {
            return;
        }
        self.poll_queues();
        let is_fine = self.lanes_where(self.running, |it| it.is_fine) == self.running;
        if (self.clock.quiet_pulses >= QUIET_PULSES && is_fine) || self.running.len() < 2 {
            self.clock.next_pulse = NEVER;
            for id in self.running.into_iter().flat_map(|lane| self.ids(lane)) {
                self.with_queue(id, Queue::stop_pulses);
            }
            return self.watch_traffic();
        }
        self.clock.quiet_pulses = self.clock.quiet_pulses.saturating_add(1);
        self.clock.next_pulse = now + timing.pulse_ms();
        let answering = self.lanes_where(self.running, |it| it.answers);
        for lane in self.running {
            let another_is_fine = !(answering - LaneSet::of(lane)).is_empty();
            for id in self.ids(lane) {
                self.with_queue(id, |queue| queue.pulse(another_is_fine));
            }
        }
        self.follow_speeds(timing);
    }
}
