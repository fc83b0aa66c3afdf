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

/// A structure of zeros, whose `size` member is set as the header requires.
macro_rules! sized {
    ($type:ident { $($member:ident $(: $value:expr)?),* $(,)? }) => {
        $crate::bindings::$type {
            size: size_of::<$crate::bindings::$type>(),
            $($member $(: $value)?,)*
            ..Default::default()
        }
    };
}
pub(crate) use sized;
