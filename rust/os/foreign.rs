// SPDX-License-Identifier: GPL-2.0

//! Bytes that another module lends for longer than a call.

use core::{
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
};
use kernel::prelude::*;

/// Bytes to be read.
///
/// # Invariants
///
/// The slice can be read for as long as this exists.
pub(crate) struct Foreign(NonNull<[u8]>);

// SAFETY: The bytes belong to no thread.
unsafe impl Send for Foreign {}

impl Foreign {
    pub(crate) fn empty() -> Self {
        // INVARIANT: An empty slice needs no memory.
        Self(NonNull::slice_from_raw_parts(NonNull::dangling(), 0))
    }

    /// Fails with `EINVAL` if there are bytes at null.
    ///
    /// # Safety
    ///
    /// Unless `start` is null, `len` bytes there must stay readable until the result is dropped,
    /// and must not change while they are borrowed from it.
    pub(crate) unsafe fn new(start: *const c_void, len: usize) -> Result<Self> {
        let start = match len {
            0 => NonNull::dangling().as_ptr(),
            _ => start.cast_mut().cast(),
        };
        // INVARIANT: The caller vouches for it, and an empty slice needs no memory.
        let slice = NonNull::new(ptr::slice_from_raw_parts_mut(start, len));
        slice.map(Self).ok_or(EINVAL)
    }
}

impl Deref for Foreign {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: By the invariant.
        unsafe { self.0.as_ref() }
    }
}

/// Bytes to be written.
///
/// # Invariants
///
/// The slice can also be written, and nothing else uses it while it is borrowed from here.
pub(crate) struct ForeignMut(Foreign);

impl ForeignMut {
    pub(crate) fn empty() -> Self {
        // INVARIANT: There is nothing to write.
        Self(Foreign::empty())
    }

    /// Fails with `EINVAL` if there are bytes at null.
    ///
    /// # Safety
    ///
    /// Unless `start` is null, `len` bytes there must stay writable until the result is dropped,
    /// and nothing else may use them while they are borrowed from it.
    pub(crate) unsafe fn new(start: *mut c_void, len: usize) -> Result<Self> {
        // INVARIANT: The caller vouches for it.
        // SAFETY: Likewise, and the inner value is only reached through this one.
        unsafe { Foreign::new(start, len) }.map(Self)
    }
}

impl Deref for ForeignMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for ForeignMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: By the invariant.
        unsafe { self.0 .0.as_mut() }
    }
}
