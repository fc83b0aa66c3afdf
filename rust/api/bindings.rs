// SPDX-License-Identifier: GPL-2.0

//! The declarations of `<rdma/ferry.h>`, from bindgen, and the kernel types that they name.

#![allow(
    clippy::all,
    clippy::as_underscore,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

pub use kernel::bindings::*;
use kernel::ffi;

include!(env!("FERRY_API_BINDINGS"));

/// The API passes devices on, and never looks inside.
#[repr(C)]
pub struct ib_device([u8; 0]);

/// Reads a member of a C union. bindgen's own form of a union depends on what else it binds.
///
/// # Safety
///
/// `U` must be a union that has a member of type `T`, and that member must be initialised.
pub(crate) unsafe fn read_member<T, U>(union: &U) -> T {
    // SAFETY: Each member starts at the union's address, and the caller vouches for this one.
    unsafe { core::ptr::from_ref(union).cast::<T>().read() }
}

/// # Safety
///
/// `U` must be a union that has a member of type `T`.
pub(crate) unsafe fn write_member<T: Copy, U>(union: &mut U, value: T) {
    // SAFETY: Each member starts at the union's address, and the caller vouches for this one.
    unsafe { core::ptr::from_mut(union).cast::<T>().write(value) }
}

/// A structure of zeros, whose `size` member is set as the header requires.
macro_rules! sized {
    ($type:ident { $($member:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(clippy::needless_update, reason = "a later header may add members")]
        let value = $crate::bindings::$type {
            size: size_of::<$crate::bindings::$type>(),
            $($member $(: $value)?,)*
            ..Default::default()
        };
        value
    }};
}
pub(crate) use sized;
