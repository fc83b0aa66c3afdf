// SPDX-License-Identifier: GPL-2.0

//! ibacm's client protocol, which librdmacm and `ib_acme` speak.

pub mod counters;
mod endpoints;
pub mod service;
mod source;
pub mod wire;
