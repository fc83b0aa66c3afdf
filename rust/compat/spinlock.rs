// SPDX-License-Identifier: GPL-2.0

//! `SpinLockIrq`, over the functions in `spinlock_irq.c`. Only `rdma_ferry` links that file.

use linux::{
    bindings::{lock_class_key, spinlock_t},
    ffi::c_char,
    sync::lock::{spinlock::SpinLockBackend, Backend, Guard, Lock},
};

pub type SpinLockIrq<T> = Lock<T, SpinLockIrqBackend>;
pub type SpinLockIrqGuard<'a, T> = Guard<'a, T, SpinLockIrqBackend>;

#[macro_export]
macro_rules! new_spinlock_irq {
    ($inner:expr) => {
        $crate::sync::SpinLockIrq::new(
            $inner,
            $crate::optional_name!(),
            $crate::static_lock_class!(),
        )
    };
}

#[allow(
    improper_ctypes,
    reason = "without lockdep, a lock has members of no size"
)]
extern "C" {
    fn ferry_spin_lock_irq(lock: *mut spinlock_t);
    fn ferry_spin_trylock_irq(lock: *mut spinlock_t) -> bool;
    fn ferry_spin_unlock_irq(lock: *mut spinlock_t);
}

pub struct SpinLockIrqBackend;

// SAFETY: The C functions take and release a `spinlock_t`, which admits one owner at a time.
unsafe impl Backend for SpinLockIrqBackend {
    type State = spinlock_t;
    type GuardState = ();

    #[inline]
    unsafe fn init(lock: *mut spinlock_t, name: *const c_char, key: *mut lock_class_key) {
        // SAFETY: The two backends have the same state, and ask the same of the caller.
        unsafe { SpinLockBackend::init(lock, name, key) }
    }

    #[inline]
    unsafe fn lock(lock: *mut spinlock_t) {
        // SAFETY: The caller passes a lock that `init` has set up.
        unsafe { ferry_spin_lock_irq(lock) }
    }

    #[inline]
    unsafe fn try_lock(lock: *mut spinlock_t) -> Option<()> {
        // SAFETY: The caller passes a lock that `init` has set up.
        unsafe { ferry_spin_trylock_irq(lock) }.then_some(())
    }

    #[inline]
    unsafe fn unlock(lock: *mut spinlock_t, _: &()) {
        // SAFETY: The caller owns the lock, and a guard cannot leave the CPU that took it.
        unsafe { ferry_spin_unlock_irq(lock) }
    }

    #[inline]
    unsafe fn assert_is_held(lock: *mut spinlock_t) {
        // SAFETY: The two backends have the same state, and ask the same of the caller.
        unsafe { SpinLockBackend::assert_is_held(lock) }
    }
}
