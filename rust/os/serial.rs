// SPDX-License-Identifier: GPL-2.0

//! Serial numbers, by which objects are named in indexes, in dumps and to user space.

use kernel::sync::atomic::{Atomic, Relaxed};

/// Returns a number that is never 0, and higher than every number returned before. Any context.
pub(crate) fn serial() -> u64 {
    static LAST: Atomic<u64> = Atomic::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}
