// SPDX-License-Identifier: GPL-2.0

//! Telling within a fraction of a second that a lane has stopped working.
//!
//! Time alone cannot tell a dead lane from a busy or paused machine. So a lane is blamed only for
//! the pulses in which it left a question unanswered while another lane of its session answered.

/// Pulses for which a lane has to be mute.
pub(super) const PULSES: u8 = 8;
/// Those of them for which it has to be to blame.
const BLAMED_PULSES: u8 = 6;
/// An idle lane is asked after one mute pulse, and gets another to answer in.
const FINE_PULSES: u8 = 2;

#[derive(Default)]
pub(super) struct Pulse {
    heard: bool,
    mute: u8,
    blamed: u8,
}

impl Pulse {
    /// The far end has shown that the lane works.
    pub(super) fn hear(&mut self) {
        *self = Self {
            heard: true,
            mute: 0,
            blamed: 0,
        };
    }

    pub(super) fn is_fine(&self) -> bool {
        self.mute <= FINE_PULSES
    }

    /// Returns whether to send a probe. Repeated ones make the peer's device report a lost packet.
    pub(super) fn beat(&mut self, is_to_blame: bool) -> bool {
        if core::mem::take(&mut self.heard) {
            return false;
        }
        self.mute = self.mute.saturating_add(1);
        self.blamed = self.blamed.saturating_add(is_to_blame.into());
        self.mute % 2 == 1 && self.mute < PULSES
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.mute >= PULSES && self.blamed >= BLAMED_PULSES
    }
}
