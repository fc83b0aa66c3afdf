// SPDX-License-Identifier: GPL-2.0

//! Rate-limited logging, for conditions that a peer or an unprivileged user can cause at will.
//!
//! The `kernel` crate has no `pr_warn_ratelimited!`.

/// Whether the module's one rate limit lets another line through.
pub(crate) fn allowed() -> bool {
    // SAFETY: The helper uses only its own static state, which `___ratelimit()` locks.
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
