// SPDX-License-Identifier: GPL-2.0

//! Statics for the state of C callbacks that are passed no context pointer.
//!
//! `kernel::sync::SetOnce` is not used because a static one never drops its value, and the module
//! has to drop these values as it unloads.

use core::{marker::PhantomData, ptr};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full, Release},
};

/// A static that points to a `T` while that `T` is installed.
///
/// # Invariants
///
/// The pointer is null, or points to the value of the one [`Installed`] for this static.
pub(crate) struct Global<T: Sync>(Atomic<*mut c_void>, PhantomData<fn() -> T>);

impl<T: Sync> Global<T> {
    pub(crate) const fn new() -> Self {
        Self(Atomic::new(ptr::null_mut()), PhantomData)
    }

    /// Installs `value` until the result is dropped. Fails with `EBUSY` if a value is installed
    /// already.
    pub(crate) fn install(&'static self, value: T) -> Result<Installed<T>> {
        let value = Pin::from(KBox::new(value, GFP_KERNEL)?);
        let raw = ptr::from_ref::<T>(&value).cast_mut().cast();
        // INVARIANT: The result keeps the value pinned, and clears the pointer before it frees the
        // value.
        self.0
            .cmpxchg(ptr::null_mut(), raw, Full)
            .map_err(|_| EBUSY)?;
        Ok(Installed(self, value))
    }

    /// # Safety
    ///
    /// [`Self::install`] must have completed before this call, and its result must not be dropped
    /// for as long as the returned reference is used.
    pub(crate) unsafe fn get(&self) -> &T {
        // SAFETY: The pointer is written only when a value is installed or dropped. The caller
        // guarantees that this call comes between the two, so a plain read cannot race, and by the
        // type invariant it yields the installed value.
        unsafe { &*self.0.as_ptr().read().cast() }
    }
}

/// Owns the value of a [`Global`], and uninstalls it when dropped.
pub(crate) struct Installed<T: Sync + 'static>(&'static Global<T>, Pin<KBox<T>>);

impl<T: Sync> core::ops::Deref for Installed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.1
    }
}

impl<T: Sync> Drop for Installed<T> {
    fn drop(&mut self) {
        self.0 .0.store(ptr::null_mut(), Release);
    }
}
