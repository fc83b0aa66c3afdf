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
    pub use kernel::bindings::{
        TCP_CLOSE, TCP_CLOSE_WAIT, TCP_CLOSING, TCP_ESTABLISHED, TCP_FIN_WAIT1, TCP_FIN_WAIT2,
        TCP_LAST_ACK, TCP_LISTEN, TCP_SYN_RECV, TCP_SYN_SENT, TCP_TIME_WAIT,
    };
    use kernel::{bindings::*, ffi};

    include!(env!("FERRY_SOCK_BINDINGS"));
}

pub use constants::*;
