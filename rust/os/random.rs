// SPDX-License-Identifier: GPL-2.0

//! Random numbers, in any context.

use crate::bindings;

pub(crate) fn u32() -> u32 {
    // SAFETY: `get_random_u32()` takes no argument, and may be called in any context.
    unsafe { bindings::get_random_u32() }
}

pub(crate) fn u64() -> u64 {
    // SAFETY: `get_random_u64()` takes no argument, and may be called in any context.
    unsafe { bindings::get_random_u64() }
}
