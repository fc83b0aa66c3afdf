// SPDX-License-Identifier: GPL-2.0

//! The C declarations: those of `kernel::bindings`, and those that bindgen generates from
//! `bindings/helpers.c` for whatever the `kernel` crate lacks.
//!
//! Only `os`, `rdma` and `capi` call these functions. The other layers use only the constants.

#![allow(
    clippy::all,
    clippy::as_underscore,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

pub use kernel::bindings::*;
use kernel::ffi;

include!(env!("FERRY_BINDINGS"));
