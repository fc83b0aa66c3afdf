// SPDX-License-Identifier: GPL-2.0

//! Buffers that a ULP lends to the module for longer than one call.
//!
//! No Rust lifetime can express such a loan. The C API's rules say when it ends, and the caller of
//! `new` is responsible for dropping the wrapper by then.

use core::{
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
};
use kernel::prelude::*;

/// A ULP's buffer that the module reads.
///
/// # Invariants
///
/// The slice is valid for reads for as long as this exists, and does not change while it is
/// borrowed.
pub(crate) struct Foreign(NonNull<[u8]>);

// SAFETY: The buffer is kernel memory, which any thread may read.
unsafe impl Send for Foreign {}

impl Foreign {
    pub(crate) fn empty() -> Self {
        // INVARIANT: An empty slice needs no memory.
        Self(NonNull::slice_from_raw_parts(NonNull::dangling(), 0))
    }

    /// Fails with `EINVAL` if `start` is null and `len` is not 0.
    ///
    /// # Safety
    ///
    /// Unless `start` is null, `len` bytes there must stay readable until the result is dropped,
    /// and must not change while they are borrowed from the result.
    pub(crate) unsafe fn new(start: *const c_void, len: usize) -> Result<Self> {
        let start = match len {
            0 => NonNull::dangling().as_ptr(),
            _ => start.cast_mut().cast(),
        };
        // INVARIANT: The caller guarantees that the bytes stay readable. An empty slice needs no
        // memory.
        let slice = NonNull::new(ptr::slice_from_raw_parts_mut(start, len));
        slice.map(Self).ok_or(EINVAL)
    }
}

impl Deref for Foreign {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: By the type invariant, the slice is readable and does not change during the
        // borrow.
        unsafe { self.0.as_ref() }
    }
}

/// A ULP's buffer that the module writes.
///
/// # Invariants
///
/// The slice is also valid for writes, and nothing else uses it while it is borrowed.
pub(crate) struct ForeignMut(Foreign);

impl ForeignMut {
    pub(crate) fn empty() -> Self {
        // INVARIANT: There is nothing to write.
        Self(Foreign::empty())
    }

    /// Fails with `EINVAL` if `start` is null and `len` is not 0.
    ///
    /// # Safety
    ///
    /// Unless `start` is null, `len` bytes there must stay readable and writable until the result
    /// is dropped, and nothing else may use them while they are borrowed from the result.
    pub(crate) unsafe fn new(start: *mut c_void, len: usize) -> Result<Self> {
        // INVARIANT: The caller guarantees that the bytes are writable, and have no other user.
        // SAFETY: The caller keeps the bytes readable. They change only through `deref_mut`, which
        // cannot be called while the inner `Foreign` is borrowed.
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
        // SAFETY: By the type invariant, the slice is writable and has no other user. `&mut self`
        // rules out any other borrow through this wrapper.
        unsafe { self.0 .0.as_mut() }
    }
}
