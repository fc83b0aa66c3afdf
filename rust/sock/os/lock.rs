// SPDX-License-Identifier: GPL-2.0

//! A spinlock that turns softirqs off, which the kernel crate lacks.
//!
//! `SpinLockIrq` would also exclude a channel's callbacks, but memory from `vmalloc()` can be freed
//! only under this kind of lock.

use super::bindings;
use kernel::{
    prelude::*,
    sync::lock::{spinlock::SpinLockBackend, Backend, Guard, Lock},
};

pub(crate) type BhLock<T> = Lock<T, BhBackend>;
pub(crate) type BhGuard<'a, T> = Guard<'a, T, BhBackend>;

macro_rules! new_bh_lock {
    ($value:expr) => {
        $crate::os::BhLock::new(
            $value,
            ::kernel::optional_name!(),
            ::kernel::static_lock_class!(),
        )
    };
}
pub(crate) use new_bh_lock;

pub(crate) struct BhBackend;

// SAFETY: `spin_lock_bh()` gives mutual exclusion.
unsafe impl Backend for BhBackend {
    type State = bindings::spinlock_t;
    type GuardState = ();

    unsafe fn init(
        lock: *mut Self::State,
        name: *const c_char,
        key: *mut bindings::lock_class_key,
    ) {
        // SAFETY: The two backends have the same state, and the same requirements.
        unsafe { SpinLockBackend::init(lock, name, key) }
    }

    unsafe fn lock(lock: *mut Self::State) {
        // SAFETY: The caller passes an initialised lock.
        unsafe { bindings::ferry_glue_spin_lock_bh(lock) }
    }

    unsafe fn try_lock(lock: *mut Self::State) -> Option<()> {
        // SAFETY: The caller passes an initialised lock.
        unsafe { bindings::ferry_glue_spin_trylock_bh(lock) }.then_some(())
    }

    unsafe fn unlock(lock: *mut Self::State, (): &()) {
        // SAFETY: The caller holds the lock.
        unsafe { bindings::ferry_glue_spin_unlock_bh(lock) }
    }

    unsafe fn assert_is_held(lock: *mut Self::State) {
        // SAFETY: The two backends have the same state, and the same requirements.
        unsafe { SpinLockBackend::assert_is_held(lock) }
    }
}
