// SPDX-License-Identifier: GPL-2.0

//! ibacm's client protocol (ACM), which librdmacm and `ib_acme` speak.
//!
//! `message` is the wire format, and `service` answers a request with the help of the other
//! modules. The external provider speaks the same protocol as a client.

pub mod counters;
mod endpoints;
pub mod message;
pub mod service;
mod source;
