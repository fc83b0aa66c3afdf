// SPDX-License-Identifier: GPL-2.0

//! The current task.

use crate::bindings;
use kernel::types::NotThreadSafe;

/// While this lives, the task's allocations start no I/O, which might itself be waiting for us.
pub(crate) struct NoIo(u32, NotThreadSafe);

impl NoIo {
    /// For process context.
    pub(crate) fn enter() -> Self {
        // SAFETY: It only sets a flag of the current task.
        Self(unsafe { bindings::memalloc_noio_save() }, NotThreadSafe)
    }
}

impl Drop for NoIo {
    fn drop(&mut self) {
        // SAFETY: This is the task that saved the value, as the type is not `Send`.
        unsafe { bindings::memalloc_noio_restore(self.0) }
    }
}

/// Lets other tasks run during a long loop that may sleep.
pub(crate) fn cond_resched() {
    // SAFETY: No requirements beyond those of any function that sleeps.
    unsafe { bindings::cond_resched() }
}
