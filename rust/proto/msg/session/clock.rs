// SPDX-License-Identifier: GPL-2.0

//! What time does to a session.
//!
//! It passes in ticks and, while several lanes carry traffic, in quicker pulses. Both are counted,
//! so that a pause of this node is not held against its peer.

use super::{Handle, LaneId, Presence, Session, Stop};
use crate::proto::msg::frame::IDLE;
use crate::proto::msg::lane_set::LaneSet;
use crate::proto::msg::pulse::{Pulse, PULSES};
use crate::proto::msg::{Error, Time, NEVER, TICK_MS};

/// Ticks for which a session that nobody uses keeps its lanes.
const IDLE_TICKS: u32 = 60;
/// Ticks for which a goodbye waits.
const PARTING_TICKS: u8 = 2;
/// The least silence that is held against a peer, which sends on every other tick.
pub(super) const SILENT_TICKS_MIN: u32 = 3;
/// Pulses that follow the last traffic.
const QUIET_PULSES: u8 = 4;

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

pub(super) struct Clock {
    next_tick: Time,
    next_pulse: Time,
    /// [`Session::tick`] is wanted now.
    pub(super) hurried: bool,
    pub(super) idle_ticks: u32,
    /// Pulses since the last traffic.
    quiet_pulses: u8,
}

impl Clock {
    pub(super) fn new(now: Time) -> Self {
        Self {
            next_tick: now + TICK_MS,
            next_pulse: NEVER,
            hurried: false,
            idle_ticks: 0,
            quiet_pulses: QUIET_PULSES,
        }
    }
}

impl<C: Handle> Session<C> {
    /// There has been more than heartbeats.
    pub(super) fn note_traffic(&mut self) {
        self.clock.quiet_pulses = 0;
        self.clock.hurried |= self.clock.next_pulse == NEVER && self.running.len() > 1;
    }

    /// Lets time pass, and returns when to call again.
    pub fn tick(&mut self, now: Time, timing: &Timing) -> Time {
        if core::mem::take(&mut self.contact.changed) && !self.contact.is_self {
            let ends = [&self.contact.own, &self.contact.peer];
            self.plan.pair_up(ends, self.contact.leads, now);
        }
        if now >= self.clock.next_tick {
            // Timers are late more often than not, which must not add up.
            self.clock.next_tick = (self.clock.next_tick + TICK_MS).max(now + TICK_MS / 2);
            self.tick_channels(now, timing);
            self.tick_lanes(now, timing);
            self.tick_contact(timing);
            self.tick_ports();
        }
        self.trust(now);
        self.pulse(now, timing);
        self.clock.hurried = false;
        self.clock.next_tick.min(self.clock.next_pulse)
    }

    fn tick_channels(&mut self, now: Time, timing: &Timing) {
        // A lane that has been stopped does not count, however long its device takes to let it go.
        if !self
            .lanes_where(self.running, |it| it.lane.traffic.received > 0)
            .is_empty()
        {
            self.contact.down_since = now;
        }
        let down_for = now.saturating_sub(self.contact.down_since);
        let hopeless = self.unstopped().is_empty() && down_for >= timing.peer_ms;
        let (mut overdue, mut is_fenced) = (LaneSet::NONE, false);
        self.each(|channel| {
            overdue = overdue | channel.tick();
            is_fenced |= channel.fence().is_some();
            if hopeless && !channel.is_opening() {
                channel.lose(Error::TimedOut);
            }
        });
        self.stop_lanes(overdue, Stop::Overdue);
        if is_fenced {
            self.ask_about_fences();
        }
        self.balance();
    }

    fn tick_lanes(&mut self, now: Time, timing: &Timing) {
        let mut silent = LaneSet::NONE;
        for lane in self.running {
            let Some(slot) = &mut self.slots[lane] else {
                continue;
            };
            slot.draining = slot.draining.map(|ticks| ticks.saturating_add(1));
            let is_unanswered = slot.draining.is_some_and(|ticks| ticks > PARTING_TICKS);
            silent.set(
                lane,
                slot.lane.tick() > silent_ticks(timing) || is_unanswered,
            );
            if slot.lane.traffic.received > 0 {
                self.plan.lane_lasts(&slot.pair, now);
                self.contact.backoff.forgive();
            }
        }
        self.stop_lanes(silent, Stop::Silent);
    }

    fn tick_contact(&mut self, timing: &Timing) {
        let contact = &mut self.contact;
        contact.silent_ticks = contact.silent_ticks.saturating_add(1);
        let most = match contact.doubted {
            true => SILENT_TICKS_MIN,
            false => silent_ticks(timing),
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
        let mut is_any = false;
        self.each_running(|slot| {
            if !slot.trusted && slot.lane.traffic.received > 0 && now >= slot.trusted_at {
                (slot.trusted, is_any) = (true, true);
            }
        });
        if is_any {
            self.spread();
        }
    }

    fn pulse(&mut self, now: Time, timing: &Timing) {
        let period = (timing.lane_ms / Time::from(PULSES)).max(1);
        if self.clock.next_pulse == NEVER {
            if self.clock.quiet_pulses == 0 && self.running.len() > 1 {
                self.clock.next_pulse = now + period;
            }
            return;
        }
        if now < self.clock.next_pulse {
            return;
        }
        let fine = self.lanes_where(self.running, |it| it.lane.pulse.is_fine());
        let is_calm = self.clock.quiet_pulses >= QUIET_PULSES && fine == self.running;
        if is_calm || self.running.len() < 2 {
            self.clock.next_pulse = NEVER;
            return self.each_running(|slot| slot.lane.pulse = Pulse::default());
        }
        self.clock.quiet_pulses = self.clock.quiet_pulses.saturating_add(1);
        self.clock.next_pulse = now + period;
        for lane in self.running {
            let another_is_fine = !(fine - LaneSet::of(lane)).is_empty();
            if let Some(slot) = self.slot(lane) {
                slot.lane.beat(another_is_fine);
            }
        }
    }

    /// A lane has no completion waiting, so its silence is not the fault of this node's CPU.
    pub fn drained(&mut self, id: LaneId) {
        if self
            .slot(id.index())
            .is_some_and(|it| it.lane.pulse.has_stopped())
        {
            self.stop_lane(id, Stop::Mute);
        }
    }
}

fn silent_ticks(timing: &Timing) -> u32 {
    u32::try_from(timing.silence_ms / TICK_MS)
        .unwrap_or(u32::MAX)
        .max(SILENT_TICKS_MIN)
}
