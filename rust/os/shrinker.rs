// SPDX-License-Identifier: GPL-2.0

//! Giving memory back under pressure.

use crate::bindings;
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{prelude::*, sync::Arc};

/// Objects that can be rebuilt. Both calls come from reclaim, so they must not wait for a lock.
pub(crate) trait Shrink: Send + Sync {
    /// How many could be freed.
    fn count(&self) -> usize;

    /// Looks at `count` of them, and tells how many it has freed; `None` if it cannot now.
    fn shrink(&self, count: usize) -> Option<usize>;
}

/// # Invariants
///
/// The shrinker is registered, and its private data is a reference from [`Arc::into_raw`].
pub(crate) struct Shrinker<T: Shrink>(NonNull<bindings::shrinker>, PhantomData<Arc<T>>);

// SAFETY: Any thread may free the shrinker.
unsafe impl<T: Shrink> Send for Shrinker<T> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: Shrink> Sync for Shrinker<T> {}

impl<T: Shrink> Shrinker<T> {
    pub(crate) fn new(name: &CStr, owner: Arc<T>) -> Result<Self> {
        // SAFETY: The format takes one string.
        let raw = unsafe { bindings::shrinker_alloc(0, c"%s".as_char_ptr(), name.as_char_ptr()) };
        let shrinker = NonNull::new(raw).ok_or(ENOMEM)?;
        // SAFETY: The shrinker is ours alone until it is registered.
        unsafe {
            (*raw).count_objects = Some(Self::count);
            (*raw).scan_objects = Some(Self::scan);
            (*raw).private_data = Arc::into_raw(owner).cast_mut().cast();
            bindings::shrinker_register(raw);
        }
        // INVARIANT: As just done.
        Ok(Self(shrinker, PhantomData))
    }

    /// # Safety
    ///
    /// Only for the kernel to call, with the shrinker of a `Self`.
    unsafe extern "C" fn count(
        shrinker: *mut bindings::shrinker,
        _control: *mut bindings::shrink_control,
    ) -> c_ulong {
        // SAFETY: By the invariant.
        unsafe { &*(*shrinker).private_data.cast::<T>() }.count()
    }

    /// # Safety
    ///
    /// As for [`Self::count`].
    unsafe extern "C" fn scan(
        shrinker: *mut bindings::shrinker,
        control: *mut bindings::shrink_control,
    ) -> c_ulong {
        const SHRINK_STOP: c_ulong = !0;
        // SAFETY: By the invariant, and the control is valid during the call.
        let (owner, count) = unsafe {
            (
                &*(*shrinker).private_data.cast::<T>(),
                (*control).nr_to_scan,
            )
        };
        owner.shrink(count).unwrap_or(SHRINK_STOP)
    }
}

impl<T: Shrink> Drop for Shrinker<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant. Freeing waits for the calls that use the reference.
        unsafe {
            let owner = (*self.0.as_ptr()).private_data;
            bindings::shrinker_free(self.0.as_ptr());
            drop(Arc::<T>::from_raw(owner.cast()));
        }
    }
}
