// SPDX-License-Identifier: GPL-2.0

//! Wire formats and state machines, with no clock, lock or allocator.
//!
//! The host compiles these files too, as the crate `ferry-proto`, to test and fuzz them.

pub mod attributes;
pub mod backoff;
pub mod gid;
pub mod msg;
pub mod path;
pub mod share;
