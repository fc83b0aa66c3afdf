// SPDX-License-Identifier: GPL-2.0

//! Shrinkers, by which the kernel reclaims a cache's memory.
//!
//! C header: [`include/linux/shrinker.h`](srctree/include/linux/shrinker.h)

use crate::bindings;
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{prelude::*, sync::Arc};

/// A cache of objects that can be rebuilt. Reclaim calls both methods, possibly inside an
/// allocation that the cache itself makes, so they must not wait for a lock.
pub(crate) trait Shrink: Send + Sync {
    /// The number of objects that could be freed.
    fn count(&self) -> usize;

    /// Scans `count` objects, and returns how many were freed, or `None` if the cache is busy.
    fn shrink(&self, count: usize) -> Option<usize>;
}

/// Keeps a `T` registered as a shrinker until dropped. Making and dropping it may sleep.
///
/// # Invariants
///
/// The shrinker is registered, and its private data is a reference from [`Arc::into_raw`].
pub(crate) struct Shrinker<T: Shrink>(NonNull<bindings::shrinker>, PhantomData<Arc<T>>);

// SAFETY: Any thread may call `shrinker_free()`, and `Shrink` requires `Send` and `Sync` of `T`.
unsafe impl<T: Shrink> Send for Shrinker<T> {}
// SAFETY: The type has no method that takes `&self`.
unsafe impl<T: Shrink> Sync for Shrinker<T> {}

impl<T: Shrink> Shrinker<T> {
    pub(crate) fn new(name: &CStr, owner: Arc<T>) -> Result<Self> {
        // SAFETY: The format takes one C string, and `name` is one.
        let raw = unsafe { bindings::shrinker_alloc(0, c"%s".as_char_ptr(), name.as_char_ptr()) };
        let shrinker = NonNull::new(raw).ok_or(ENOMEM)?;
        // SAFETY: `raw` is a new shrinker, which nothing else uses until it is registered. Both
        // callbacks and their data are set before that.
        unsafe {
            (*raw).count_objects = Some(Self::count);
            (*raw).scan_objects = Some(Self::scan);
            (*raw).private_data = Arc::into_raw(owner).cast_mut().cast();
            bindings::shrinker_register(raw);
        }
        // INVARIANT: The private data has been set, and the shrinker registered.
        Ok(Self(shrinker, PhantomData))
    }

    /// # Safety
    ///
    /// Only the kernel may call this, as the `count_objects` of a `Shrinker<T>`.
    unsafe extern "C" fn count(
        shrinker: *mut bindings::shrinker,
        _control: *mut bindings::shrink_control,
    ) -> c_ulong {
        // SAFETY: By the type invariant the private data is a reference to a `T`, which is dropped
        // only after `shrinker_free()` has waited for this call.
        unsafe { &*(*shrinker).private_data.cast::<T>() }.count()
    }

    /// # Safety
    ///
    /// Only the kernel may call this, as the `scan_objects` of a `Shrinker<T>`.
    unsafe extern "C" fn scan(
        shrinker: *mut bindings::shrinker,
        control: *mut bindings::shrink_control,
    ) -> c_ulong {
        const SHRINK_STOP: c_ulong = !0;
        // SAFETY: By the type invariant the private data is a reference to a `T`, which is dropped
        // only after `shrinker_free()` has waited for this call. The kernel passes a valid
        // `control`.
        let (owner, count) = unsafe {
            let owner = &*(*shrinker).private_data.cast::<T>();
            (owner, (*control).nr_to_scan)
        };
        owner.shrink(count).unwrap_or(SHRINK_STOP)
    }
}

impl<T: Shrink> Drop for Shrinker<T> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, the shrinker is valid and owns a reference from
        // `Arc::into_raw`. `shrinker_free()` waits for the callbacks, so none uses the reference
        // afterwards.
        unsafe {
            let owner = (*self.0.as_ptr()).private_data;
            bindings::shrinker_free(self.0.as_ptr());
            drop(Arc::<T>::from_raw(owner.cast()));
        }
    }
}
