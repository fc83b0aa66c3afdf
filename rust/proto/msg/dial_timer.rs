// SPDX-License-Identifier: GPL-2.0

//! When to dial a peer, or one pair of ports, again.

use super::Time;
use crate::proto::backoff;

/// The delay after the second failure. The first failure is retried at once.
const FIRST_MS: Time = 20;
/// The failures in a row after which the next dial is expected to fail too.
const FAILING_AFTER: u8 = 3;

/// The time of the next dial, which backs off with each failure.
///
/// A session has one for its peer, and one for each pair of ports, all under the session's lock.
/// Make it with [`Self::new`]: the default value is only a placeholder, and has no jitter.
#[derive(Clone, Copy, Default)]
pub(super) struct DialTimer {
    pub(super) due: Time,
    /// The last delay. The limit differs from call to call, so the next grows from this one.
    delay_ms: u32,
    /// The state of the generator of jitter. It is seeded, so that simulated runs repeat.
    random: u32,
    failures: u8,
}

impl DialTimer {
    pub(super) fn new(due: Time, seed: u32) -> Self {
        Self {
            due,
            delay_ms: 0,
            random: seed | 1,
            failures: 0,
        }
    }

    /// Forgets the failures, as when a lane has lasted.
    pub(super) fn reset(&mut self) {
        self.delay_ms = 0;
        self.failures = 0;
    }

    /// Whether several dials in a row have failed.
    pub(super) fn is_failing(&self) -> bool {
        self.failures >= FAILING_AFTER
    }

    /// Counts a failure, and sets the next dial to between a half and a whole delay after `from`.
    pub(super) fn back_off(&mut self, from: Time, longest_ms: Time) {
        // Marsaglia's xorshift32.
        self.random ^= self.random << 13;
        self.random ^= self.random >> 17;
        self.random ^= self.random << 5;
        if self.failures > 0 {
            let last_ms = Time::from(self.delay_ms).max(FIRST_MS / 2);
            self.delay_ms = backoff::delay_ms(last_ms, 1, longest_ms) as u32;
        }
        self.failures = self.failures.saturating_add(1);
        let half_ms = Time::from(self.delay_ms / 2);
        self.due = from + half_ms + backoff::jitter_ms(half_ms, self.random);
    }
}
