// SPDX-License-Identifier: GPL-2.0

//! A value that is read under RCU and seldom replaced.

use crate::bindings;
use core::marker::PhantomData;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        rcu, Arc, ArcBorrow,
    },
};

/// # Invariants
///
/// The pointer is from [`Arc::into_raw`]. Its reference is given up only a grace period after it
/// was replaced, or when the cell is dropped.
pub(crate) struct RcuCell<T>(Atomic<*mut c_void>, PhantomData<Arc<T>>);

impl<T> RcuCell<T> {
    pub(crate) fn new(value: Arc<T>) -> Self {
        // INVARIANT: As it says.
        Self(
            Atomic::new(Arc::into_raw(value).cast_mut().cast()),
            PhantomData,
        )
    }

    /// Any context. The relaxed load is `rcu_dereference()`: the address dependency orders the reads.
    pub(crate) fn read<'a>(&'a self, _guard: &'a rcu::Guard) -> &'a T {
        // SAFETY: By the invariant, the value outlives both the guard and the borrow of the cell.
        unsafe { &*self.0.load(Relaxed).cast() }
    }

    /// A reference of the caller's own, which may turn out to be the last.
    pub(crate) fn get(&self) -> Arc<T> {
        let _guard = rcu::read_lock();
        // SAFETY: By the invariant, the cell's reference outlives the guard.
        unsafe { ArcBorrow::<T>::from_raw(self.0.load(Relaxed).cast()) }.into()
    }

    /// Waits for the readers of the old value.
    pub(crate) fn replace(&self, value: Arc<T>) {
        let old = self.0.xchg(Arc::into_raw(value).cast_mut().cast(), Full);
        // SAFETY: Waiting has no requirements. After it no reader has `old`, whose reference the
        // exchange has made ours.
        unsafe {
            bindings::synchronize_rcu_expedited();
            drop(Arc::<T>::from_raw(old.cast()));
        }
    }
}

impl<T> Drop for RcuCell<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant. Readers borrow the cell, so there are none.
        drop(unsafe { Arc::<T>::from_raw(self.0.get_mut().cast()) });
    }
}
