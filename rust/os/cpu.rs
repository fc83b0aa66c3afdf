// SPDX-License-Identifier: GPL-2.0

//! What a work item that polls has to know of its CPU.

use crate::bindings;

/// Who else wants the CPU.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rival {
    None,
    /// One of the module's work items, which runs when the caller returns.
    Work,
    /// A task, which may be the one that is to produce what is polled for.
    Task,
}

/// `ticket` is the calling item's [`Work::ticket`](super::work::Work::ticket).
#[inline]
pub(crate) fn rival(ticket: u32) -> Rival {
    // SAFETY: It only looks at the current CPU.
    match unsafe { bindings::cpu_rival(ticket) } {
        bindings::FERRY_RIVAL_NONE => Rival::None,
        bindings::FERRY_RIVAL_WORK => Rival::Work,
        _ => Rival::Task,
    }
}

/// Nanoseconds, which are cheap to read but may differ a little between CPUs.
#[inline]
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
