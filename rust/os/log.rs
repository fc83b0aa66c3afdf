// SPDX-License-Identifier: GPL-2.0

//! Logging of what others can cause at will.

/// Whether the module's one rate limit lets another line through.
pub(crate) fn allowed() -> bool {
    // SAFETY: No requirements.
    unsafe { crate::bindings::log_allowed() }
}

/// `pr_warn!`, rate-limited.
macro_rules! warn_limited {
    ($($argument:tt)*) => {
        if $crate::os::log::allowed() {
            ::kernel::pr_warn!($($argument)*);
        }
    };
}
pub(crate) use warn_limited;
