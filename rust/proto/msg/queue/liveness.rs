// SPDX-License-Identifier: GPL-2.0

//! Finding a dead lane. Nothing else does that, unless the device reports an error.
//!
//! Each queue counts how long the peer has been silent on it, and is *suspect* beyond either of two
//! limits:
//!
//! - The long one is in ticks, and always runs. Only a frame ends that silence.
//! - The short one is in pulses, which run while several lanes carry traffic. Time alone cannot tell
//!   a dead lane from a busy or paused machine, so a pulse counts against a queue only if it left a
//!   question unanswered while another lane answered.
//!
//! A suspect queue is dead once the host has found no completion waiting, which rules out this
//! node's own CPU. Its lane dies with it.

use super::Stop;
use core::mem::take;

/// Pulses for which a queue has to be mute.
pub(crate) const PULSES: u8 = 8;
/// Those of them for which it has to be to blame.
const BLAMED_PULSES: u8 = 6;
/// An idle queue is asked after one mute pulse, and gets another to answer in.
const FINE_PULSES: u8 = 2;

#[derive(Default)]
pub(super) struct Liveness {
    /// A completed send shows that the peer's device has the frame.
    acknowledges: bool,
    pub(super) silent_ticks: u32,
    is_overdue: bool,
    /// Since the last pulse.
    heard: bool,
    mute: u8,
    blamed: u8,
    /// A frame has left since the last tick.
    spoke: bool,
    /// A frame has to leave, even an empty one.
    pub(super) beat_due: bool,
    /// The next frame is to be confirmed, and to be answered.
    pub(super) confirm_due: bool,
    probe_due: bool,
    /// Frames that have not been confirmed, and whether one has not been answered.
    unconfirmed: u16,
    unanswered: bool,
}

impl Liveness {
    pub(super) fn new(acknowledges: bool) -> Self {
        Self {
            acknowledges,
            // The accepting end waits for a first frame.
            beat_due: true,
            ..Self::default()
        }
    }

    /// The far end has shown that the queue works.
    pub(super) fn hear(&mut self) {
        (self.heard, self.mute, self.blamed) = (true, 0, 0);
    }

    pub(super) fn frame_received(&mut self, is_probe: bool) {
        self.hear();
        self.beat_due |= is_probe;
        (self.silent_ticks, self.is_overdue, self.unanswered) = (0, false, false);
    }

    /// Returns whether the frame is to be a probe.
    pub(super) fn frame_sent(&mut self, is_confirmed: bool) -> bool {
        (self.beat_due, self.confirm_due, self.spoke) = (false, false, true);
        self.unconfirmed += u16::from(is_confirmed);
        self.unanswered |= self.probe_due;
        take(&mut self.probe_due)
    }

    /// A send has completed. Returns whether none that was to be confirmed is left.
    pub(super) fn send_completed(&mut self, was_to_be_confirmed: bool) -> bool {
        if self.acknowledges {
            self.hear();
        }
        self.unconfirmed = self.unconfirmed.saturating_sub(was_to_be_confirmed.into());
        self.unconfirmed == 0
    }

    /// Asks the peer's node for a frame.
    pub(super) fn probe(&mut self) {
        (self.beat_due, self.probe_due) = (true, true);
    }

    pub(super) fn is_fine(&self) -> bool {
        self.mute <= FINE_PULSES
    }

    pub(super) fn tick(&mut self, limit: u32) {
        self.beat_due |= !take(&mut self.spoke);
        self.silent_ticks = self.silent_ticks.saturating_add(1);
        self.is_overdue = self.silent_ticks > limit;
    }

    /// Lets a pulse pass. Without credits, the queue cannot ask, and its last frame is the question.
    pub(super) fn pulse(&mut self, another_is_fine: bool, has_credits: bool) {
        if take(&mut self.heard) {
            return;
        }
        let has_asked = match self.acknowledges {
            true => self.unconfirmed > 0,
            false => self.unanswered || !has_credits,
        };
        self.mute = self.mute.saturating_add(1);
        self.blamed = self
            .blamed
            .saturating_add((has_asked && another_is_fine).into());
        // Repeated questions make the peer's device report a lost packet.
        match self.mute % 2 == 1 && self.mute < PULSES {
            true if self.acknowledges => (self.beat_due, self.confirm_due) = (true, true),
            true => self.probe(),
            false => {}
        }
    }

    pub(super) fn stop_pulses(&mut self) {
        (self.heard, self.mute, self.blamed) = (false, 0, 0);
    }

    pub(super) fn suspicion(&self) -> Option<Stop> {
        match self.mute >= PULSES && self.blamed >= BLAMED_PULSES {
            _ if self.is_overdue => Some(Stop::Silent),
            is_mute => is_mute.then_some(Stop::Mute),
        }
    }
}
