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

use super::StopReason;
use core::mem::take;

/// Pulses for which a queue has to be mute.
pub(crate) const PROBE_TICKS: u8 = 8;
/// Those of them for which it has to be to blame.
const UNANSWERED_PROBE_TICKS: u8 = 6;
/// An idle queue is asked after one mute pulse, and gets another to answer in.
const RESPONSIVE_PROBE_TICKS: u8 = 2;

#[derive(Default)]
pub(super) struct Liveness {
    /// A completed send shows that the peer's device has the frame.
    has_transport_acks: bool,
    pub(super) silent_ticks: u32,
    is_overdue: bool,
    /// Since the last pulse.
    has_peer_activity: bool,
    silent_probe_ticks: u8,
    unanswered_probe_ticks: u8,
    /// A frame has left since the last tick.
    has_sent: bool,
    /// A frame has to leave, even an empty one.
    pub(super) keepalive_due: bool,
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
            has_transport_acks: acknowledges,
            // The accepting end waits for a first frame.
            keepalive_due: true,
            ..Self::default()
        }
    }

    /// The far end has shown that the queue works.
    pub(super) fn on_peer_activity(&mut self) {
        (
            self.has_peer_activity,
            self.silent_probe_ticks,
            self.unanswered_probe_ticks,
        ) = (true, 0, 0);
    }

    pub(super) fn on_frame_received(&mut self, is_probe: bool) {
        self.on_peer_activity();
        self.keepalive_due |= is_probe;
        (self.silent_ticks, self.is_overdue, self.unanswered) = (0, false, false);
    }

    /// Returns whether the frame is to be a probe.
    pub(super) fn on_frame_sent(&mut self, is_confirmed: bool) -> bool {
        (self.keepalive_due, self.confirm_due, self.has_sent) = (false, false, true);
        self.unconfirmed += u16::from(is_confirmed);
        self.unanswered |= self.probe_due;
        take(&mut self.probe_due)
    }

    /// A send has completed. Returns whether none that was to be confirmed is left.
    pub(super) fn on_send_completed(&mut self, was_to_be_confirmed: bool) -> bool {
        if self.has_transport_acks {
            self.on_peer_activity();
        }
        self.unconfirmed = self.unconfirmed.saturating_sub(was_to_be_confirmed.into());
        self.unconfirmed == 0
    }

    /// Asks the peer's node for a frame.
    pub(super) fn probe(&mut self) {
        (self.keepalive_due, self.probe_due) = (true, true);
    }

    pub(super) fn is_responsive(&self) -> bool {
        self.silent_probe_ticks <= RESPONSIVE_PROBE_TICKS
    }

    pub(super) fn on_tick(&mut self, limit: u32) {
        self.keepalive_due |= !take(&mut self.has_sent);
        self.silent_ticks = self.silent_ticks.saturating_add(1);
        self.is_overdue = self.silent_ticks > limit;
    }

    /// Lets a pulse pass. Without credits, the queue cannot ask, and its last frame is the question.
    pub(super) fn on_probe_tick(&mut self, another_is_fine: bool, has_credits: bool) {
        if take(&mut self.has_peer_activity) {
            return;
        }
        let has_asked = match self.has_transport_acks {
            true => self.unconfirmed > 0,
            false => self.unanswered || !has_credits,
        };
        self.silent_probe_ticks = self.silent_probe_ticks.saturating_add(1);
        self.unanswered_probe_ticks = self
            .unanswered_probe_ticks
            .saturating_add((has_asked && another_is_fine).into());
        // Repeated questions make the peer's device report a lost packet.
        match self.silent_probe_ticks % 2 == 1 && self.silent_probe_ticks < PROBE_TICKS {
            true if self.has_transport_acks => {
                (self.keepalive_due, self.confirm_due) = (true, true)
            }
            true => self.probe(),
            false => {}
        }
    }

    pub(super) fn stop_probe_ticks(&mut self) {
        (
            self.has_peer_activity,
            self.silent_probe_ticks,
            self.unanswered_probe_ticks,
        ) = (false, 0, 0);
    }

    pub(super) fn suspected_failure(&self) -> Option<StopReason> {
        match self.silent_probe_ticks >= PROBE_TICKS
            && self.unanswered_probe_ticks >= UNANSWERED_PROBE_TICKS
        {
            _ if self.is_overdue => Some(StopReason::Silent),
            is_mute => is_mute.then_some(StopReason::Unresponsive),
        }
    }
}
