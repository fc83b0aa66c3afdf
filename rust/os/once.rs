// SPDX-License-Identifier: GPL-2.0

//! `READ_ONCE()` and `WRITE_ONCE()`, inline. The kernel crate's loads and stores call C, which
//! would double the cost of a hit.

use kernel::sync::atomic::{Atomic, AtomicType};

pub(crate) trait ReadOnce<T> {
    /// A relaxed load. Like `rcu_dereference()`, it orders the uses of a pointer that it loads.
    fn read_once(&self) -> T;
}

impl<T: AtomicType> ReadOnce<T> for Atomic<T> {
    #[inline(always)]
    fn read_once(&self) -> T {
        const { assert!(size_of::<T>() <= size_of::<usize>()) };
        // SAFETY: The value is valid and aligned. In the kernel's memory model a volatile read of
        // at most a word is atomic.
        unsafe { self.as_ptr().read_volatile() }
    }
}

pub(crate) trait WriteOnce<T> {
    /// A relaxed store.
    fn write_once(&self, value: T);
}

impl<T: AtomicType> WriteOnce<T> for Atomic<T> {
    #[inline(always)]
    fn write_once(&self, value: T) {
        const { assert!(size_of::<T>() <= size_of::<usize>()) };
        // SAFETY: The place is valid, aligned and mutable through a shared reference. In the
        // kernel's memory model a volatile write of at most a word is atomic.
        unsafe { self.as_ptr().write_volatile(value) }
    }
}
