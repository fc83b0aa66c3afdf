// SPDX-License-Identifier: GPL-2.0

//! Working out when the engine has to run next. Times are monotonic milliseconds.

use crate::os::time::now_ms;

pub(crate) const NEVER: u64 = u64::MAX;
/// How long to wait before trying an allocation again.
pub(crate) const RETRY_MS: u64 = 50;

/// The earliest of the times that it has been given.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(u64);

impl Default for Deadline {
    fn default() -> Self {
        Self(NEVER)
    }
}

impl Deadline {
    pub(crate) fn time(self) -> u64 {
        self.0
    }

    /// Brings the deadline forward to `time`, if that is earlier.
    pub(crate) fn lower_to(&mut self, time: u64) {
        self.0 = self.0.min(time);
    }

    /// For work that has failed for lack of memory.
    pub(crate) fn retry_soon(&mut self) {
        self.lower_to(now_ms() + RETRY_MS);
    }
}
