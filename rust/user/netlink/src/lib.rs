// SPDX-License-Identifier: GPL-2.0

//! Client of the `ferry` generic netlink family, and the types that `ferry` and `ferryd` share.
//!
//! [`Client`] is the socket. Each group of netlink commands has a module, which adds methods to
//! `Client` and defines the values that they return. Those values are plain snapshots, owned by the
//! caller. The crate's root exports the common ones.
//!
//! The family is specified in `Documentation/netlink/specs/ferry.yaml`.

mod admission;
pub mod attributes;
pub mod bench;
mod client;
pub mod daemon;
mod error;
mod event;
mod gid;
pub mod interfaces;
mod lane;
mod node;
pub mod path;
mod peer;
pub mod port;
mod prefix;
mod record;
mod resolver;
#[path = "../../../settings.rs"]
pub mod settings;
pub mod text;
mod value;

pub use self::{
    admission::{Admission, Key, Rules},
    attributes::Attributes,
    client::{Client, Message},
    error::{Errno, Error, Result},
    event::Event,
    gid::Gid,
    lane::Lane,
    node::{Address, Node, NodeClient, Service},
    path::{Destination, Freshness, Hints, Path, Query, Resolution, Selection},
    peer::{Channel, Peer, Ping},
    port::{partition, Port, Transport, FULL_MEMBER},
    prefix::Prefix,
    record::PathRecord,
    resolver::{Answer, Question, Target, Topic, PUSH_RECORDS_MAX},
    value::{Counter, Histogram, SettingValue},
};

/// `None` for 0, which many fields use for "not set".
pub fn nonzero<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// The constants of `include/uapi/rdma/ferry_netlink.h`.
pub mod uapi {
    include!(concat!(env!("OUT_DIR"), "/uapi.rs"));

    /// The spec's name for a value of one of its enums.
    pub fn label(labels: &[(u32, &'static str)], value: u32) -> &'static str {
        let found = labels.iter().find(|(known, _)| *known == value);
        found.map_or("unknown", |(_, label)| label)
    }
}
