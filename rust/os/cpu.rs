// SPDX-License-Identifier: GPL-2.0

//! CPUs: which there are, who else wants this one, and their clocks.

use crate::bindings;
use kernel::types::NotThreadSafe;

/// Who else wants the CPU.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contention {
    None,
    /// One of the module's work items, which runs when the caller returns.
    Work,
    /// A task, which may be the one that is to produce what is polled for.
    Task,
}

/// `position` is the calling item's [`Work::position`](super::work::Work::position).
pub(crate) fn contention(position: u32) -> Contention {
    // SAFETY: It only looks at the current CPU.
    match unsafe { bindings::cpu_contention(position) } {
        bindings::FERRY_CONTENTION_NONE => Contention::None,
        bindings::FERRY_CONTENTION_WORK => Contention::Work,
        _ => Contention::Task,
    }
}

/// Nanoseconds, which are cheap to read but may differ a little between CPUs.
pub(crate) fn clock_ns() -> u64 {
    // SAFETY: No requirements.
    unsafe { bindings::local_clock() }
}

/// The CPU with this place, modulo their number, when they are sorted by distance from a NUMA node.
/// Isolated ones are passed over.
pub(crate) fn near(node: i32, place: u32) -> u32 {
    // SAFETY: No requirements. The helper checks the node.
    unsafe { bindings::cpu_near(node, place) }
}

/// The first of `count` places that has this CPU, by the rule with which drivers spread their
/// interrupts from a NUMA node.
pub(crate) fn place_of(cpu: u32, node: i32, count: u32) -> Option<u32> {
    // SAFETY: The helper checks the node, and takes any place.
    (0..count).find(|&place| unsafe { bindings::cpu_spread(node, place) } == cpu)
}

/// Nanoseconds, on which all CPUs agree.
pub(crate) fn monotonic_ns() -> u64 {
    // SAFETY: It suits any context but an NMI.
    unsafe { bindings::ktime_get_ns() }
}

/// The caller's CPU, which may change at any moment.
pub(crate) fn current() -> u32 {
    // SAFETY: The helper does not insist that preemption is off.
    unsafe { bindings::cpu_current() }
}

/// Whether a CPU is there, or could come.
pub(crate) fn exists(cpu: u32) -> bool {
    // SAFETY: The helper checks the number.
    unsafe { bindings::cpu_exists(cpu) }
}

/// Whether a softirq that is raised here runs without a thread being woken for it.
pub(crate) fn is_in_interrupt() -> bool {
    // SAFETY: It only reads the current CPU's preemption count.
    unsafe { bindings::in_interrupt() }
}

/// While this lives, no softirq runs on the CPU, and the task must not sleep.
pub(crate) struct NoSoftirq(NotThreadSafe);

impl NoSoftirq {
    /// For process context, with interrupts on both here and at the drop.
    pub(crate) fn enter() -> Self {
        // SAFETY: It only raises a count, which the drop lowers on the same CPU.
        unsafe { bindings::local_bh_disable() };
        Self(NotThreadSafe)
    }
}

impl Drop for NoSoftirq {
    fn drop(&mut self) {
        // SAFETY: This is the task that raised the count, as the type is not `Send`.
        unsafe { bindings::local_bh_enable() };
    }
}
