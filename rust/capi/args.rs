// SPDX-License-Identifier: GPL-2.0

//! Arguments that all of the C API shares.

use crate::{bindings, os::task::NoIo};
use kernel::{
    alloc::{flags::__GFP_NOWARN, Flags},
    prelude::*,
};

/// No structure will grow beyond this, so a larger size is a mistake.
const SIZE_MAX: usize = 4096;

/// Checks the size that starts a structure, and returns it.
///
/// # Safety
///
/// `raw` must be null, or point to a structure that starts with a `size_t`.
pub(super) unsafe fn checked_size<T>(raw: *const T) -> Result<usize> {
    // SAFETY: By the contract.
    match unsafe { raw.cast::<usize>().as_ref() } {
        Some(&size) if size >= size_of::<T>() => Ok(size),
        _ => Err(EINVAL),
    }
}

/// Borrows a structure that starts with its size. A newer caller may have made the structure larger,
/// and must then have left the new fields zero.
///
/// # Safety
///
/// `raw` must be null, or point to such a structure, with as many bytes as it says, which does not
/// change during `'a`. `T` must be plain data.
pub(super) unsafe fn borrow_sized<'a, T>(raw: *const T) -> Result<&'a T> {
    // SAFETY: The caller passes null or a structure that starts with its size. That size covers a
    // `T` and `extra` more bytes, so all of those may be read.
    unsafe {
        let extra = checked_size(raw)? - size_of::<T>();
        if extra != 0 {
            check_unused(raw.add(1).cast(), extra)?;
        }
        Ok(&*raw)
    }
}

/// As [`borrow_sized`], but returns a copy.
///
/// # Safety
///
/// As for [`borrow_sized`].
pub(super) unsafe fn read_sized<T>(raw: *const T) -> Result<T> {
    // SAFETY: The requirements are the same, and plain data may be copied.
    unsafe { borrow_sized(raw).map(|value| core::ptr::read(value)) }
}

/// As [`read_sized`], for a structure that has had only `least` bytes in an earlier release. What
/// such a caller lacks is zero.
///
/// # Safety
///
/// As for [`read_sized`], and all zeros must be a valid `T`.
pub(super) unsafe fn read_grown<T>(raw: *const T, least: usize) -> Result<T> {
    // SAFETY: By the contract, and each read is within the size.
    unsafe {
        match raw.cast::<usize>().as_ref() {
            Some(&size) if (least..size_of::<T>()).contains(&size) => {
                let mut value = core::mem::MaybeUninit::<T>::zeroed();
                value
                    .as_mut_ptr()
                    .cast::<u8>()
                    .copy_from_nonoverlapping(raw.cast(), size);
                Ok(value.assume_init())
            }
            _ => read_sized(raw),
        }
    }
}

/// # Safety
///
/// Unless `len` is absurd, so many bytes must be readable at `start`.
#[cold]
unsafe fn check_unused(start: *const u8, len: usize) -> Result {
    if len > SIZE_MAX {
        return Err(E2BIG);
    }
    // SAFETY: By the contract.
    let bytes = unsafe { core::slice::from_raw_parts(start, len) };
    bytes.iter().all(|&it| it == 0).then_some(()).ok_or(E2BIG)
}

/// Calls `f` with flags that allow no more than `gfp`, in anything that a ULP passes.
pub(super) fn with_gfp<R>(gfp: bindings::gfp_t, f: impl FnOnce(Flags) -> R) -> R {
    // SAFETY: It only tests a bit.
    if unsafe { bindings::gfpflags_allow_blocking(gfp) } {
        let _no_io = NoIo::enter();
        f(GFP_KERNEL)
    } else {
        f(GFP_ATOMIC | __GFP_NOWARN)
    }
}
