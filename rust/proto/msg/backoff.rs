// SPDX-License-Identifier: GPL-2.0

//! When to dial again.

use super::Time;

const FIRST_MS: Time = 20;
/// A peer or a port that is back soon is found at full speed.
const EAGER_TRIES: u8 = 3;

/// A jittered delay that grows with each failure.
#[derive(Clone, Copy)]
pub(super) struct Backoff {
    pub(super) due: Time,
    delay_ms: u32,
    random: u32,
    tries: u8,
}

impl Backoff {
    pub(super) fn new(due: Time, seed: u32) -> Self {
        Self {
            due,
            delay_ms: 0,
            random: seed | 1,
            tries: 0,
        }
    }

    /// A lane has lasted, so its successor need not be held back.
    pub(super) fn forgive(&mut self) {
        (self.delay_ms, self.tries) = (0, 0);
    }

    /// Whether so many dials have failed that the next is likely to.
    pub(super) fn is_weary(&self) -> bool {
        self.tries >= EAGER_TRIES
    }

    /// Puts the next dial off, from this time on.
    pub(super) fn put_off(&mut self, from: Time, longest_ms: Time) {
        // Marsaglia's xorshift32.
        self.random ^= self.random << 13;
        self.random ^= self.random >> 17;
        self.random ^= self.random << 5;
        self.tries = self.tries.saturating_add(1);
        let delay_ms = Time::from(self.delay_ms).min(longest_ms);
        let half = delay_ms / 2;
        self.due = from + half + Time::from(self.random) % (half + 1);
        self.delay_ms = (2 * delay_ms).max(FIRST_MS) as u32;
    }
}
