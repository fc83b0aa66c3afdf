// SPDX-License-Identifier: GPL-2.0

//! Random numbers, in any context.

use crate::bindings;

pub(crate) fn u32() -> u32 {
    // SAFETY: No requirements.
    unsafe { bindings::get_random_u32() }
}

pub(crate) fn u64() -> u64 {
    // SAFETY: No requirements.
    unsafe { bindings::get_random_u64() }
}
