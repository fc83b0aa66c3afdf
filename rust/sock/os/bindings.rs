// SPDX-License-Identifier: GPL-2.0

//! The declarations of `glue/glue.h`, from bindgen, and the kernel types that they name.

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

/// Also has the functions, which safe code cannot call.
pub mod constants {
    use kernel::{bindings::*, ffi};

    include!(env!("FERRY_SOCK_BINDINGS"));
}

pub use constants::*;
