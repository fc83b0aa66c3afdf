// SPDX-License-Identifier: GPL-2.0

//! Per-CPU counters, which cost no shared cache line.

use crate::bindings;

/// One of a fixed set of counters, all 0 when the module loads.
///
/// # Invariants
///
/// The index is below `FERRY_COUNTERS`.
#[derive(Clone, Copy)]
pub(crate) struct Counter(usize);

impl Counter {
    /// The counter with this index. One that does not exist fails the build.
    pub(crate) const fn at<const INDEX: usize>() -> Self {
        const { assert!(INDEX < bindings::FERRY_COUNTERS as usize) };
        // INVARIANT: Just checked.
        Self(INDEX)
    }

    /// Counts one, in any context.
    #[inline]
    pub(crate) fn inc(self) {
        self.add(1);
    }

    /// Takes one off a counter that is a level.
    #[inline]
    pub(crate) fn dec(self) {
        self.add(u64::MAX);
    }

    /// Counts `amount`, in any context.
    #[inline]
    pub(crate) fn add(self, amount: u64) {
        // SAFETY: The index is in bounds by the type invariant.
        unsafe { bindings::counter_add(self.0, amount) }
    }

    /// The total. A level that is read while it changes may seem to be below 0, and reads as 0.
    pub(crate) fn sum(self) -> u64 {
        // SAFETY: The index is in bounds by the type invariant.
        let sum = unsafe { bindings::counter_sum(self.0) };
        (sum as i64).max(0) as u64
    }
}
