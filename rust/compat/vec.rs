// SPDX-License-Identifier: GPL-2.0

//! Methods of `Vec`, as traits for the prelude. A method that the kernel has takes precedence.

use linux::{
    alloc::{AllocError, Allocator, Flags},
    prelude::*,
};

pub trait Zeroed: Sized {
    fn zeroed(len: usize, flags: Flags) -> Result<Self, AllocError>;
}

impl<T: Zeroable, A: Allocator> Zeroed for Vec<T, A> {
    #[inline]
    fn zeroed(len: usize, flags: Flags) -> Result<Self, AllocError> {
        let mut vec = Self::with_capacity(len, flags | __GFP_ZERO)?;
        // SAFETY: The allocation has room for `len` values and is zeroed, which makes each a `T`.
        unsafe { vec.inc_len(len) };
        Ok(vec)
    }
}

pub trait Shrink {
    fn shrink_to(&mut self, capacity: usize, flags: Flags) -> Result<(), AllocError>;
}

impl<T> Shrink for KVVec<T> {
    #[inline]
    fn shrink_to(&mut self, capacity: usize, flags: Flags) -> Result<(), AllocError> {
        let mut smaller = Self::with_capacity(capacity.max(self.len()), flags)?;
        for value in self.drain_all() {
            // There is room for all.
            let _ = smaller.push_within_capacity(value);
        }
        *self = smaller;
        Ok(())
    }
}
