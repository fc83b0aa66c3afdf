// SPDX-License-Identifier: GPL-2.0

//! A coarse clock that is cheap enough for every cache lookup.
//!
//! `kernel::time::Instant` is not used because it reads the clock source, where this reads one
//! word.

use crate::bindings;

/// Monotonic milliseconds, in steps of one jiffy. Never 0, because jiffies start at
/// `INITIAL_JIFFIES`.
pub(crate) fn now_ms() -> u64 {
    // SAFETY: `jiffies_64` is a static. On a 64-bit machine it is the same word as `jiffies`, which
    // C declares `volatile` and reads in just this way.
    let jiffies = unsafe { (&raw const bindings::jiffies_64).read_volatile() };
    jiffies.wrapping_mul(1000) / u64::from(bindings::CONFIG_HZ)
}
