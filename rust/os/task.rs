// SPDX-License-Identifier: GPL-2.0

//! Allocation scopes and rescheduling, for the current task.

use crate::bindings;
use kernel::types::NotThreadSafe;

/// A `memalloc_noio_save()` scope: until it is dropped, the task's allocations start no I/O.
///
/// A block device or file system may send its I/O through this module, so reclaim that started I/O
/// could wait for the very task that is allocating.
pub(crate) struct NoIo(u32, NotThreadSafe);

impl NoIo {
    /// Process context. Nested scopes must end in reverse order.
    pub(crate) fn enter() -> Self {
        // SAFETY: `memalloc_noio_save()` only sets a flag of the current task, which the drop
        // restores.
        Self(unsafe { bindings::memalloc_noio_save() }, NotThreadSafe)
    }
}

impl Drop for NoIo {
    fn drop(&mut self) {
        // SAFETY: The value is from `memalloc_noio_save()`. The type is not `Send`, so this is the
        // task that saved it.
        unsafe { bindings::memalloc_noio_restore(self.0) }
    }
}

/// Lets other tasks run during a long loop. The caller must be allowed to sleep.
///
/// `kernel::task::might_sleep` is not enough, because it yields only under voluntary preemption.
pub(crate) fn cond_resched() {
    // SAFETY: `cond_resched()` takes no argument. As for every function that sleeps, the calling
    // context is not checked by the type system.
    unsafe { bindings::cond_resched() }
}

pub(crate) fn has_signal() -> bool {
    kernel::current!().signal_pending()
}

/// Lets the other tasks that wait for this CPU run first. Process context.
pub(crate) fn yield_cpu() {
    // SAFETY: `yield()` takes no argument, and only needs a context that may sleep.
    unsafe { bindings::yield_cpu() }
}
