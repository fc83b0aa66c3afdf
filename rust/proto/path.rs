// SPDX-License-Identifier: GPL-2.0

//! The path service's message formats and decisions, with no clock, lock or allocator.
//!
//! `rust/path/` supplies those. All times here are monotonic milliseconds.

pub mod confirm;
pub mod dest;
pub mod expiry;
pub mod invalidation;
pub mod key;
pub mod ls;
pub mod notices;
pub mod routes;
pub mod sa;
pub mod sa_load;
