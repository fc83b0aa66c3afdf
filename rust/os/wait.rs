// SPDX-License-Identifier: GPL-2.0

//! Waiting for a condition, on the kernel's shared wait queues.
//!
//! Waiter and waker agree on an address, which is never dereferenced. The condition is evaluated
//! with the task about to sleep, so it may take spinlocks but no mutex.

use crate::bindings;
use kernel::{
    prelude::*,
    sync::{atomic::Full, barrier},
};

/// # Safety
///
/// `condition` must point to an `F` that nothing else is using.
unsafe extern "C" fn evaluate<F: FnMut() -> bool>(condition: *mut c_void) -> bool {
    // SAFETY: By the safety requirement.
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

/// Sleeps until `done` holds or `ms` have passed, and tells whether it holds.
pub(crate) fn at_most<T, F: FnMut() -> bool>(address: *const T, ms: u32, mut done: F) -> bool {
    let data = (&raw mut done).cast();
    // SAFETY: The helper passes `done` to `evaluate` only, and only before it returns.
    unsafe { bindings::wait_var_event_timeout(key(address), Some(evaluate::<F>), data, ms) != 0 }
}

/// Sleeps until `done` holds or `ms` have passed, or fails with `EINTR` on a fatal signal.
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

/// Makes those who wait on `address` look again. Any context.
pub(crate) fn wake<T>(address: *const T) {
    // The change has to be visible before the queue is seen to be empty.
    barrier::smp_mb(Full);
    // SAFETY: The address is only hashed and compared.
    unsafe { bindings::wake_up_var(key(address)) }
}
