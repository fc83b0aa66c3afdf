// SPDX-License-Identifier: GPL-2.0

//! Per-CPU counters, which cost no shared cache line.

use crate::bindings;
use core::num::NonZeroUsize;
use kernel::prelude::*;

/// One of a fixed set of counters, all 0 when the module loads.
///
/// # Invariants
///
/// The index is below `FERRY_COUNTERS`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Counter(usize);

impl Counter {
    /// The counter with this index. One that does not exist fails the build.
    pub(crate) const fn at<const INDEX: usize>() -> Self {
        const { assert!(INDEX < bindings::FERRY_COUNTERS as usize) };
        // INVARIANT: Just checked.
        Self(INDEX)
    }

    /// The counter so many places on, if there is one.
    pub(crate) fn following(self, places: usize) -> Option<Self> {
        // INVARIANT: The filter checks the index.
        self.0
            .checked_add(places)
            .filter(|&it| it < bindings::FERRY_COUNTERS as usize)
            .map(Self)
    }

    /// Counts one, in any context.
    pub(crate) fn inc(self) {
        self.add(1);
    }

    /// Counts `amount`, in any context.
    pub(crate) fn add(self, amount: u64) {
        // SAFETY: The index is in bounds by the type invariant.
        unsafe { bindings::counter_add(self.0, amount) }
    }

    /// The total, of the machine or of one set. A level that is read while it changes may seem to be
    /// below 0, and reads as 0.
    pub(crate) fn sum(self, set: Option<&CounterSet>) -> u64 {
        let set = set.map_or(0, |it| it.0.get());
        // SAFETY: The index is in bounds, and any set is allocated, by the type invariants.
        let sum = unsafe { bindings::counters_sum(set, self.0) };
        (sum as i64).max(0) as u64
    }
}

/// A further value for each [`Counter`]. It may be dropped in any context.
///
/// # Invariants
///
/// The number is from `counters_new`, and nothing else frees it.
pub(crate) struct CounterSet(NonZeroUsize);

impl CounterSet {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: The helper only allocates.
        NonZeroUsize::new(unsafe { bindings::counters_new() })
            .map(Self)
            .ok_or(ENOMEM)
    }

    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        // SAFETY: The set is allocated and the index in bounds, by the type invariants.
        unsafe { bindings::counters_add(self.0.get(), counter.0, amount) }
    }
}

impl Drop for CounterSet {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the memory is this set's to free.
        unsafe { bindings::counters_free(self.0.get()) }
    }
}
