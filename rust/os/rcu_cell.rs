// SPDX-License-Identifier: GPL-2.0

//! A value that is read under RCU and seldom replaced.
//!
//! `kernel::sync::rcu` has the read lock, but no pointer that the lock protects.

use crate::bindings;
use core::marker::PhantomData;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        rcu, Arc, ArcBorrow,
    },
};

/// An `Arc<T>` that can be read without a lock while it is being replaced.
///
/// # Invariants
///
/// The pointer is from [`Arc::into_raw`]. Its reference is dropped only a grace period after the
/// pointer was replaced, or when the cell is dropped.
pub(crate) struct RcuCell<T>(Atomic<*mut c_void>, PhantomData<Arc<T>>);

impl<T> RcuCell<T> {
    pub(crate) fn new(value: Arc<T>) -> Self {
        // INVARIANT: The pointer is from `Arc::into_raw`.
        Self(
            Atomic::new(Arc::into_raw(value).cast_mut().cast()),
            PhantomData,
        )
    }

    /// Borrows the current value. Any context.
    pub(crate) fn read<'a>(&'a self, _guard: &'a rcu::Guard) -> &'a T {
        // The relaxed load is `rcu_dereference()`: the address dependency orders the later reads.
        // SAFETY: By the type invariant, the value is dropped only after a grace period, which the
        // guard holds off, or with the cell, which the result borrows.
        unsafe { &*self.0.load(Relaxed).cast() }
    }

    /// Takes a reference to the current value. After a [`Self::replace`] it may be the last, so the
    /// caller must drop it in a context where a `T` may be dropped.
    pub(crate) fn get(&self) -> Arc<T> {
        let _guard = rcu::read_lock();
        // SAFETY: By the type invariant, the pointer is from `Arc::into_raw`, and the cell's
        // reference lasts at least until the guard is dropped.
        unsafe { ArcBorrow::<T>::from_raw(self.0.load(Relaxed).cast()) }.into()
    }

    /// Publishes `value`, and sleeps until the readers of the old value have finished.
    pub(crate) fn replace(&self, value: Arc<T>) {
        let old = self.0.xchg(Arc::into_raw(value).cast_mut().cast(), Full);
        // SAFETY: By the type invariant `old` is from `Arc::into_raw`, and the exchange has passed
        // its reference to this call. After the grace period no reader still borrows it.
        unsafe {
            bindings::synchronize_rcu_expedited();
            drop(Arc::<T>::from_raw(old.cast()));
        }
    }
}

impl<T> Drop for RcuCell<T> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, the pointer is from `Arc::into_raw` and the cell owns its
        // reference. Readers borrow the cell, so none is left.
        drop(unsafe { Arc::<T>::from_raw(self.0.get_mut().cast()) });
    }
}
