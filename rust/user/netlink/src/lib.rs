// SPDX-License-Identifier: GPL-2.0

//! Client of the `ferry` generic netlink family, and the types that `ferry`
//! and `ferryd` share.

pub mod admission;
pub mod attributes;
pub mod bench;
mod client;
pub mod daemon;
mod error;
pub mod event;
mod gid;
pub mod lane;
pub mod node;
pub mod path;
pub mod peer;
pub mod port;
mod prefix;
mod record;
pub mod resolver;
#[path = "../../../settings.rs"]
pub mod settings;
pub mod text;
pub mod value;

pub use client::{Client, Message};
pub use error::{Errno, Error, Result};
pub use gid::Gid;
pub use prefix::Prefix;
pub use record::PathRecord;

/// The constants of `include/uapi/rdma/ferry_netlink.h`.
pub mod uapi {
    include!(concat!(env!("OUT_DIR"), "/uapi.rs"));

    /// The spec's name for a value of one of its enums.
    pub fn label(labels: &[(u32, &'static str)], value: u32) -> &'static str {
        let found = labels.iter().find(|(known, _)| *known == value);
        found.map_or("unknown", |(_, label)| label)
    }
}
