// SPDX-License-Identifier: GPL-2.0

//! Per-CPU counters, which can be updated in any context without sharing a cache line.
//!
//! The `kernel` crate has no per-CPU variables, so the memory is in `rust/bindings/helpers/os.c`.

use crate::bindings;
use core::num::NonZeroUsize;
use kernel::prelude::*;

/// The index of a counter. It selects one of the machine's counters, which are all 0 when the
/// module loads, and one value in each [`CounterSet`].
///
/// # Invariants
///
/// The index is below `FERRY_COUNTERS`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Counter(usize);

impl Counter {
    /// The counter with this index. An index that is out of range fails the build.
    pub(crate) const fn at<const INDEX: usize>() -> Self {
        const { assert!(INDEX < bindings::FERRY_COUNTERS as usize) };
        // INVARIANT: The assertion has checked the index.
        Self(INDEX)
    }

    /// The counter whose index is higher by `distance`, if there is such a counter.
    pub(crate) fn offset(self, distance: usize) -> Option<Self> {
        // INVARIANT: The index is checked against the number of counters.
        let index = self.0.checked_add(distance)?;
        (index < bindings::FERRY_COUNTERS as usize).then_some(Self(index))
    }

    /// Adds 1 to the machine's counter.
    pub(crate) fn inc(self) {
        self.add(1);
    }

    /// Adds `amount` to the machine's counter. The sum wraps, so `u64::MAX` subtracts 1.
    pub(crate) fn add(self, amount: u64) {
        // SAFETY: The index is in bounds by the type invariant.
        unsafe { bindings::counter_add(self.0, amount) }
    }

    /// The sum over all CPUs, in `set` or, with `None`, for the machine.
    ///
    /// The CPUs are read one after another, so a counter that goes both up and down may seem to be
    /// negative. Such a sum is returned as 0.
    pub(crate) fn sum(self, set: Option<&CounterSet>) -> u64 {
        let set = set.map_or(0, |set| set.0.get());
        // SAFETY: By the two type invariants, the index is in bounds, and `set` is an allocated set
        // or 0, which the helper takes for the machine's counters.
        let sum = unsafe { bindings::counters_sum(set, self.0) };
        (sum as i64).max(0) as u64
    }
}

/// A second value for each [`Counter`], which a namespace's account uses. It may be dropped in any
/// context.
///
/// # Invariants
///
/// The number is a per-CPU pointer from `counters_new`, and nothing else frees it.
pub(crate) struct CounterSet(NonZeroUsize);

impl CounterSet {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: The helper takes no argument, and only allocates.
        // INVARIANT: The result is a new allocation, unless it is 0.
        let address = unsafe { bindings::counters_new() };
        NonZeroUsize::new(address).map(Self).ok_or(ENOMEM)
    }

    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        // SAFETY: The set is allocated and the index in bounds, by the type invariants.
        unsafe { bindings::counters_add(self.0.get(), counter.0, amount) }
    }
}

impl Drop for CounterSet {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, the pointer is from `counters_new` and only this call
        // frees it.
        unsafe { bindings::counters_free(self.0.get()) }
    }
}
