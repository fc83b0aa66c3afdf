// SPDX-License-Identifier: GPL-2.0

//! The path service's formats and decisions. Times are monotonic milliseconds.

pub mod confirm;
pub mod dest;
pub mod key;
pub mod ledger;
pub mod life;
pub mod ls;
pub mod notices;
pub mod pace;
pub mod routes;
pub mod sa;
