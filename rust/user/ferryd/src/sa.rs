// SPDX-License-Identifier: GPL-2.0

//! The daemon's own client of the subnet administrator (SA), and the proxy that shares the client.
//!
//! The kernel asks the SA for single paths. Everything else goes through here: the node records
//! for names, all that the collector fetches, and the queries of users who cannot open umad.

mod message;
pub mod proxy;
pub mod records;
mod umad;

pub use self::{
    message::{Reply, Request, MAD_BYTES},
    umad::Connection,
};
