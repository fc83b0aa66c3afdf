// SPDX-License-Identifier: GPL-2.0

//! Whether a reader that has to wait polls first, or sleeps at once.
//!
//! Polling saves a wake-up, and costs the CPU for the whole wait. The rules are those of Ferry's
//! own queues: poll only if the last wait was short compared with a measured wake-up, and back off
//! after polling in vain.

use kernel::time::{Instant, Monotonic};

/// The longest poll, as a multiple of the time of a wake-up.
const WAKE_UPS_PER_POLL: u32 = 16;
/// The most waits to sleep through after a poll that found nothing.
const BACKOFF_MAX: u8 = 63;

fn micros_since(start: Instant<Monotonic>) -> u32 {
    start
        .elapsed()
        .as_micros_ceil()
        .try_into()
        .unwrap_or(u32::MAX)
}

/// One connection's history of waits, under its spinlock.
#[derive(Default)]
pub(super) struct SpinPolicy {
    /// A moving average of the time from waking a reader until it runs.
    wake_up_us: u32,
    /// Set while a reader sleeps. It has the time of the wake-up once there has been one.
    sleeper: Option<Option<Instant<Monotonic>>>,
    was_short: bool,
    waits_to_skip: u8,
    backoff: u8,
}

impl SpinPolicy {
    fn poll_us(&self) -> u32 {
        self.wake_up_us.saturating_mul(WAKE_UPS_PER_POLL)
    }

    /// A wait begins. Returns how long to poll.
    pub(super) fn start_wait(&mut self) -> Option<u32> {
        let should_poll = self.was_short && self.waits_to_skip == 0;
        self.waits_to_skip = self.waits_to_skip.saturating_sub(1);
        should_poll.then(|| self.poll_us())
    }

    /// Polling has ended a wait that began at `start`.
    pub(super) fn handle_hit(&mut self, start: Instant<Monotonic>) {
        // The thread may have given its CPU away for long, and a sleep would have been quicker.
        if micros_since(start) > self.poll_us() {
            return self.handle_miss();
        }
        self.backoff /= 2;
    }

    pub(super) fn handle_miss(&mut self) {
        self.waits_to_skip = self.backoff;
        self.backoff = (2 * self.backoff + 1).min(BACKOFF_MAX);
    }

    pub(super) fn start_sleep(&mut self) {
        self.sleeper = Some(None);
    }

    /// Data has arrived. The clock is read only if a reader sleeps.
    pub(super) fn handle_data(&mut self) {
        if let Some(woken @ None) = &mut self.sleeper {
            *woken = Some(Instant::now());
        }
    }

    /// A sleep has ended a wait that began at `start`.
    pub(super) fn end_sleep(&mut self, start: Instant<Monotonic>) {
        if let Some(Some(woken)) = self.sleeper.take() {
            // One long delay, as on a busy CPU, must not make long polls look worthwhile.
            let sample = micros_since(woken);
            self.wake_up_us = match self.wake_up_us {
                0 => sample,
                mean if sample < mean => mean - (mean - sample) / 2,
                mean => mean.saturating_add((sample - mean).min(mean).div_ceil(8)),
            };
        }
        self.was_short = micros_since(start) <= self.poll_us();
    }
}
