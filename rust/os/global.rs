// SPDX-License-Identifier: GPL-2.0

//! The context of C callbacks that are passed none.

use core::{marker::PhantomData, ptr};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full, Release},
};

/// A place for one `T`.
///
/// # Invariants
///
/// The pointer is null, or to the value of the one [`Installed`] for this place.
pub(crate) struct Global<T: Sync>(Atomic<*mut c_void>, PhantomData<fn() -> T>);

impl<T: Sync> Global<T> {
    pub(crate) const fn new() -> Self {
        Self(Atomic::new(ptr::null_mut()), PhantomData)
    }

    /// Fails with `EBUSY` if the place is taken.
    pub(crate) fn install(&'static self, value: T) -> Result<Installed<T>> {
        let value = Pin::from(KBox::new(value, GFP_KERNEL)?);
        let raw = ptr::from_ref::<T>(&value).cast_mut().cast();
        // INVARIANT: The result keeps the value where it is, and clears the pointer.
        self.0
            .cmpxchg(ptr::null_mut(), raw, Full)
            .map_err(|_| EBUSY)?;
        Ok(Installed(self, value))
    }

    /// # Safety
    ///
    /// A value must be installed for as long as the result is used.
    pub(crate) unsafe fn get(&self) -> &T {
        // SAFETY: The pointer is written only when a value is installed or dropped. The caller
        // vouches that neither happens now, so a plain read cannot race, and by the invariant it
        // yields the installed value.
        unsafe { &*self.0.as_ptr().read().cast() }
    }
}

/// Keeps a value in a [`Global`].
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
