// SPDX-License-Identifier: GPL-2.0

//! An `Atomic` that also holds pointers and has `fetch_sub`. Other methods are reached by `Deref`.

use core::{
    marker::PhantomData,
    mem,
    ops::{Deref, DerefMut},
    ptr,
};
use linux::sync::atomic::{
    self,
    ordering::{AcquireOrRelaxed, Ordering, ReleaseOrRelaxed},
    AtomicType,
};

/// A type that an [`Atomic`] can hold.
///
/// # Safety
///
/// The bytes of any `Self` must be a valid `Stored` of the same size.
pub unsafe trait Value: Copy {
    type Stored: AtomicType;
}

#[repr(transparent)]
pub struct Atomic<T: Value>(atomic::Atomic<T::Stored>, PhantomData<fn(T) -> T>);

impl<T: Value> Atomic<T> {
    #[inline]
    pub const fn new(value: T) -> Self {
        // SAFETY: `Value` promises that the bytes are a `Stored`. A cast cannot be generic.
        let stored = unsafe { mem::transmute_copy(&value) };
        Self(atomic::Atomic::new(stored), PhantomData)
    }

    /// # Safety
    ///
    /// `place` must be valid and aligned for `'a`, and be accessed only atomically meanwhile.
    #[inline]
    pub unsafe fn from_ptr<'a>(place: *mut T) -> &'a Self {
        // SAFETY: `Self` has the layout of a `T`, and the caller promises the rest.
        unsafe { &*place.cast() }
    }
}

impl<T: Value<Stored = T> + AtomicType> Deref for Atomic<T> {
    type Target = atomic::Atomic<T>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T: Value<Stored = T> + AtomicType> DerefMut for Atomic<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

macro_rules! plain_values {
    ($($type:ty),*) => {$(
        // SAFETY: The two types are the same.
        unsafe impl Value for $type {
            type Stored = Self;
        }
    )*};
}

plain_values!(bool, i8, i16, i32, i64, isize, u32, u64, usize);

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Atomic<$type> {
            #[inline]
            pub fn fetch_sub(&self, amount: $type, order: impl Ordering) -> $type {
                self.0.fetch_add(amount.wrapping_neg(), order)
            }
        }
    )*};
}

integers!(i32, i64, isize, u32, u64, usize);

// SAFETY: A pointer to a sized type is one word, and any word is a `usize`.
unsafe impl<T> Value for *mut T {
    type Stored = usize;
}

impl<T> Atomic<*mut T> {
    #[inline]
    pub const fn as_ptr(&self) -> *mut *mut T {
        self.0.as_ptr().cast()
    }

    #[inline]
    pub fn get_mut(&mut self) -> &mut *mut T {
        // SAFETY: The word holds a pointer, and `&mut self` excludes every other access.
        unsafe { &mut *self.as_ptr() }
    }

    #[inline]
    pub fn load(&self, order: impl AcquireOrRelaxed) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0.load(order))
    }

    #[inline]
    pub fn store(&self, new: *mut T, order: impl ReleaseOrRelaxed) {
        self.0.store(new.expose_provenance(), order);
    }

    #[inline]
    pub fn xchg(&self, new: *mut T, order: impl Ordering) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0.xchg(new.expose_provenance(), order))
    }

    #[inline]
    pub fn cmpxchg(
        &self,
        old: *mut T,
        new: *mut T,
        order: impl Ordering,
    ) -> Result<*mut T, *mut T> {
        self.0
            .cmpxchg(old.addr(), new.expose_provenance(), order)
            .map(ptr::with_exposed_provenance_mut)
            .map_err(ptr::with_exposed_provenance_mut)
    }
}

/// # Safety
///
/// `place` must be valid and aligned, and whatever writes it meanwhile must do so atomically.
#[inline]
pub unsafe fn atomic_load<T>(place: *mut *mut T, order: impl AcquireOrRelaxed) -> *mut T {
    // SAFETY: The caller promises what `from_ptr` needs.
    unsafe { Atomic::from_ptr(place) }.load(order)
}
