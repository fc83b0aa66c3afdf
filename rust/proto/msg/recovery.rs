// SPDX-License-Identifier: GPL-2.0

//! When a session without a lane dials, and when it gives its peer up.

use super::Time;

const BACKOFF_MIN_MS: Time = 20;
const BACKOFF_MAX_MS: Time = 1000;
/// The end that accepted the last lane lets the other end dial first.
const ACCEPTOR_DELAY_MS: Time = 1000;

pub(super) struct Recovery {
    patience_ms: Time,
    down_since: Time,
    next_dial: Time,
    backoff_ms: Time,
    random: u32,
}

impl Recovery {
    pub(super) fn new(now: Time, patience_ms: Time, seed: u32) -> Self {
        Self {
            patience_ms,
            down_since: now,
            next_dial: now,
            backoff_ms: 0,
            random: seed | 1,
        }
    }

    pub(super) fn next_dial(&self) -> Time {
        self.next_dial
    }

    pub(super) fn is_hopeless(&self, now: Time) -> bool {
        now.saturating_sub(self.down_since) >= self.patience_ms
    }

    /// The lane has lasted until a tick, so its successor need not be held back.
    pub(super) fn stable(&mut self) {
        self.backoff_ms = 0;
    }

    pub(super) fn lane_down(&mut self, now: Time, dialled: bool) {
        self.down_since = now;
        self.back_off(if dialled {
            now
        } else {
            now + ACCEPTOR_DELAY_MS
        });
    }

    /// Puts the next dial off by a jittered time that grows with each failure.
    pub(super) fn back_off(&mut self, from: Time) {
        // Marsaglia's xorshift32.
        self.random ^= self.random << 13;
        self.random ^= self.random >> 17;
        self.random ^= self.random << 5;
        let half = self.backoff_ms / 2;
        self.next_dial = from + half + Time::from(self.random) % (half + 1);
        self.backoff_ms = (2 * self.backoff_ms).clamp(BACKOFF_MIN_MS, BACKOFF_MAX_MS);
    }
}
