// SPDX-License-Identifier: GPL-2.0

//! Reading the kinds of argument that the whole C API shares: sized structures and GFP flags.
//!
//! A sized structure starts with a `size_t` that holds its size. So a ULP that was built with an
//! older or newer header can call this module.

use crate::{bindings, os::task::NoIo};
use kernel::{
    alloc::{flags::__GFP_NOWARN, Flags},
    prelude::*,
};

/// No structure will ever grow by more than this, so a larger size is the caller's mistake.
const EXTRA_BYTES_MAX: usize = 4096;

/// Returns the size of a sized structure. Fails with `EINVAL` if `raw` is null, or if the size is
/// less than that of `T`.
///
/// # Safety
///
/// `raw` must be null, or point to a structure that starts with a `size_t`.
pub(super) unsafe fn checked_size<T>(raw: *const T) -> Result<usize> {
    // SAFETY: The caller passes null, which `as_ref` handles, or a pointer to a readable `size_t`.
    match unsafe { raw.cast::<usize>().as_ref() } {
        Some(&size) if size >= size_of::<T>() => Ok(size),
        _ => Err(EINVAL),
    }
}

/// Borrows a sized structure. A newer caller's structure may be larger than `T`. This fails with
/// `E2BIG` unless the extra bytes are zero.
///
/// # Safety
///
/// `raw` must be null, or point to a sized structure that has as many bytes as it says and does not
/// change during `'a`. `T` must be a C structure that is valid with any bytes and needs no drop.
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
/// The requirements of [`borrow_sized`] must hold for the duration of the call.
pub(super) unsafe fn read_sized<T>(raw: *const T) -> Result<T> {
    // SAFETY: The caller meets the requirements of `borrow_sized`, and the borrow ends in this
    // call. `T` needs no drop, so a bitwise copy is harmless.
    unsafe { borrow_sized(raw).map(|value| core::ptr::read(value)) }
}

/// As [`read_sized`], for a structure that had only `least` bytes in an earlier release. The
/// members that an older caller lacks are zero in the result.
///
/// # Safety
///
/// The requirements of [`borrow_sized`] must hold for the duration of the call.
pub(super) unsafe fn read_grown<T>(raw: *const T, least: usize) -> Result<T> {
    // SAFETY: `raw` is null or starts with its size. The copy reads only that many bytes, which is
    // fewer than `value` has. `T` is valid with any bytes, and so with zeros in the rest. The
    // caller meets the requirements of `read_sized`.
    unsafe {
        match raw.cast::<usize>().as_ref() {
            Some(&size) if (least..size_of::<T>()).contains(&size) => {
                let mut value = core::mem::MaybeUninit::<T>::zeroed();
                let bytes = value.as_mut_ptr().cast::<u8>();
                bytes.copy_from_nonoverlapping(raw.cast(), size);
                Ok(value.assume_init())
            }
            _ => read_sized(raw),
        }
    }
}

/// Fails with `E2BIG` unless the `len` bytes at `start` are all zero.
///
/// # Safety
///
/// If `len` is at most [`EXTRA_BYTES_MAX`], `len` bytes must be readable at `start`.
#[cold]
unsafe fn check_unused(start: *const u8, len: usize) -> Result {
    if len > EXTRA_BYTES_MAX {
        return Err(E2BIG);
    }
    // SAFETY: `len` is within the limit, so the caller guarantees that the bytes are readable.
    let bytes = unsafe { core::slice::from_raw_parts(start, len) };
    if bytes.iter().any(|&byte| byte != 0) {
        return Err(E2BIG);
    }
    Ok(())
}

/// Calls `f` with allocation flags that are safe in the context that a ULP's `gfp` describes.
///
/// The `kernel` crate cannot make [`Flags`] from a raw `gfp_t`. So any `gfp` that may block becomes
/// `GFP_KERNEL` in a [`NoIo`] scope, which suits `GFP_NOFS` and `GFP_NOIO` too, and any other
/// becomes `GFP_ATOMIC`.
pub(super) fn with_gfp<R>(gfp: bindings::gfp_t, f: impl FnOnce(Flags) -> R) -> R {
    // SAFETY: `gfpflags_allow_blocking()` only tests a bit, and takes any value.
    if unsafe { bindings::gfpflags_allow_blocking(gfp) } {
        let _no_io = NoIo::enter();
        f(GFP_KERNEL)
    } else {
        f(GFP_ATOMIC | __GFP_NOWARN)
    }
}
