// SPDX-License-Identifier: GPL-2.0

//! Choosing CPUs, noticing contention for the current CPU, fine clocks, and disabling softirqs.

use crate::bindings;
use kernel::{cpu::CpuId, types::NotThreadSafe};

/// What else is waiting for the current CPU. Code that polls uses this to decide when to stop.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contention {
    None,
    /// Another of the module's work items, which can run only when the calling item returns.
    Work,
    /// Another task, which may be the very task that has to produce what the caller polls for.
    Task,
}

/// For a work item on a per-CPU workqueue, which passes its own
/// [`Work::position`](super::work::Work::position). The answer is only a hint.
pub(crate) fn contention(position: u32) -> Contention {
    // SAFETY: The helper only compares `position`. It reads per-CPU state with the raw accessors,
    // so preemption may be enabled.
    match unsafe { bindings::cpu_contention(position) } {
        bindings::FERRY_CONTENTION_NONE => Contention::None,
        bindings::FERRY_CONTENTION_WORK => Contention::Work,
        _ => Contention::Task,
    }
}

/// Whether another task waits for the current CPU. The answer is only a hint.
pub(crate) fn is_wanted() -> bool {
    // SAFETY: The helper reads per-CPU state with the raw accessors, so preemption may be enabled.
    unsafe { bindings::cpu_is_wanted() }
}

/// `local_clock()`: nanoseconds that are cheap to read, but may differ a little between CPUs.
pub(crate) fn clock_ns() -> u64 {
    // SAFETY: `local_clock()` takes no argument, and may be called in any context.
    unsafe { bindings::local_clock() }
}

/// The online CPU at `index`, modulo the number of CPUs, in the order of distance from a NUMA node.
/// If that CPU is isolated, the next CPU that is not isolated is returned.
pub(crate) fn near(node: i32, index: u32) -> u32 {
    // SAFETY: The helper checks `node`, and `cpumask_local_spread()` wraps any index.
    unsafe { bindings::cpu_near(node, index) }
}

/// The first index below `count` for which `cpumask_local_spread()` gives `cpu`. Drivers spread
/// their interrupts by that function, so this is likely to be the CPU's completion vector.
pub(crate) fn spread_index_of(cpu: u32, node: i32, count: u32) -> Option<u32> {
    // SAFETY: The helper checks `node`, and `cpumask_local_spread()` wraps any index.
    (0..count).find(|&index| unsafe { bindings::cpu_spread(node, index) } == cpu)
}

/// `ktime_get_ns()`: nanoseconds on which all CPUs agree. `kernel::time::Instant` reads the same
/// clock, but does not give its value as a number.
pub(crate) fn monotonic_ns() -> u64 {
    // SAFETY: `ktime_get_ns()` may be called in any context but an NMI, in which the module never
    // runs.
    unsafe { bindings::ktime_get_ns() }
}

/// The caller's CPU, which may change at any moment.
pub(crate) fn current() -> u32 {
    CpuId::current().as_u32()
}

/// Whether `cpu` is a possible CPU: one that is present, or could be plugged in.
pub(crate) fn exists(cpu: u32) -> bool {
    // SAFETY: The helper compares the number with `nr_cpu_ids` before it uses it as an index.
    unsafe { bindings::cpu_exists(cpu) }
}

/// Whether the caller is in an interrupt or has softirqs disabled. A softirq that is raised there
/// runs on the way out, with no need to wake `ksoftirqd`.
pub(crate) fn is_in_interrupt() -> bool {
    // SAFETY: `irq_count()` only reads the current context's counts, which is allowed anywhere.
    unsafe { bindings::in_interrupt() }
}

/// Disables softirqs on the current CPU until dropped. The task must not sleep meanwhile.
pub(crate) struct NoSoftirq(NotThreadSafe);

impl NoSoftirq {
    /// Process context. Interrupts must be enabled, both here and at the drop.
    pub(crate) fn enter() -> Self {
        // SAFETY: `local_bh_disable()` may be nested, and the drop makes the matching call.
        unsafe { bindings::local_bh_disable() };
        Self(NotThreadSafe)
    }
}

impl Drop for NoSoftirq {
    fn drop(&mut self) {
        // SAFETY: This matches the `local_bh_disable()` in `enter`. The type is not `Send`, so this
        // is the same task, which could not leave its CPU meanwhile.
        unsafe { bindings::local_bh_enable() };
    }
}
