// SPDX-License-Identifier: GPL-2.0

//! Waiting for a condition with `wait_var_event()`, on the kernel's shared wait queues.
//!
//! The waiter and the waker agree on an address, which is never dereferenced. The condition is
//! evaluated when the task is about to sleep, so it may take spinlocks but no mutex.
//!
//! `CondVar` is not used because it needs a lock around the condition, and a wait queue in each
//! object. Many conditions here are atomics.
//!
//! C header: [`include/linux/wait_bit.h`](srctree/include/linux/wait_bit.h)

use crate::bindings;
use kernel::{
    prelude::*,
    sync::{atomic::Full, barrier},
};

/// # Safety
///
/// `condition` must point to an `F` that nothing else is using.
unsafe extern "C" fn evaluate<F: FnMut() -> bool>(condition: *mut c_void) -> bool {
    // SAFETY: The caller guarantees that `condition` points to an `F` that nothing else is using.
    unsafe { (*condition.cast::<F>())() }
}

fn key<T>(address: *const T) -> *mut c_void {
    address.cast_mut().cast()
}

/// Sleeps until `done` holds.
pub(crate) fn until<T, F: FnMut() -> bool>(address: *const T, mut done: F) {
    // SAFETY: The helper passes `done` to `evaluate` only, and only before it returns.
    unsafe { bindings::wait_var_event(key(address), Some(evaluate::<F>), (&raw mut done).cast()) }
}

/// Sleeps until `done` holds or `ms` have passed, and returns whether `done` holds.
pub(crate) fn at_most<T, F: FnMut() -> bool>(address: *const T, ms: u32, mut done: F) -> bool {
    let data = (&raw mut done).cast();
    // SAFETY: The helper passes `done` to `evaluate` only, and only before it returns.
    unsafe { bindings::wait_var_event_timeout(key(address), Some(evaluate::<F>), data, ms) != 0 }
}

/// Sleeps until `done` holds or `ms` have passed. Only a fatal signal is an error: `EINTR`.
pub(crate) fn at_most_until_killed<T, F: FnMut() -> bool>(
    address: *const T,
    ms: u32,
    mut done: F,
) -> Result {
    let data = (&raw mut done).cast();
    // SAFETY: The helper passes `done` to `evaluate` only, and only before it returns.
    let left = unsafe {
        bindings::wait_var_event_killable_timeout(key(address), Some(evaluate::<F>), data, ms)
    };
    (left >= 0).then_some(()).ok_or(EINTR)
}

/// Sleeps until `done` holds, a signal comes, or a jiffy or two have passed.
pub(crate) fn briefly<T, F: FnMut() -> bool>(address: *const T, mut done: F) {
    let data = (&raw mut done).cast();
    // SAFETY: The helper passes `done` to `evaluate` only, and only before it returns.
    unsafe { bindings::wait_var_event_briefly(key(address), Some(evaluate::<F>), data) }
}

/// Makes the tasks that wait on `address` evaluate their conditions again. Any context.
pub(crate) fn wake<T>(address: *const T) {
    // `wake_up_var()` checks for waiters without a lock, so the caller's change to the condition
    // has to be visible first. Pairs with the barrier in `prepare_to_wait_event()`.
    barrier::smp_mb(Full);
    // SAFETY: `wake_up_var()` only hashes and compares the address, which need not be valid.
    unsafe { bindings::wake_up_var(key(address)) }
}
