// SPDX-License-Identifier: GPL-2.0

//! A clock that is cheap enough for every lookup.

use crate::bindings;

/// Monotonic milliseconds, in steps of one jiffy. Never 0.
pub(crate) fn now_ms() -> u64 {
    // SAFETY: The static is always valid, and on 64 bits a volatile read of it is how C reads it.
    let jiffies = unsafe { (&raw const bindings::jiffies_64).read_volatile() };
    jiffies.wrapping_mul(1000) / u64::from(bindings::CONFIG_HZ)
}
