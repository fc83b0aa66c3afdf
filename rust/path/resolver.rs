// SPDX-License-Identifier: GPL-2.0

//! The interface to a resolver in user space, such as `ferryd`. A namespace has at most one.

use crate::{
    bindings,
    proto::path::{dest::HostName, key::Hints},
    rdma::{DeviceId, DeviceName, Gid, PathRecord},
};
use kernel::prelude::*;

/// What a resolver is asked about. The value is the topic's bit number in a set of topics.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(crate) enum Topic {
    Names = bindings::FERRY_TOPIC_NAMES,
    Addresses = bindings::FERRY_TOPIC_ADDRESSES,
    Paths = bindings::FERRY_TOPIC_PATHS,
    /// Paths, even after an event. The answers say how old they are.
    DatedPaths = bindings::FERRY_TOPIC_DATED_PATHS,
}

/// What a fetch sends to the resolver. The resolver chooses whatever is 0 or `None`.
pub(crate) struct ResolverQuery<'a> {
    /// The resolver's answer repeats this.
    pub(crate) id: u64,
    pub(crate) topic: Topic,
    pub(crate) name: Option<&'a HostName>,
    /// The IP address or the GID, unless the topic is names.
    pub(crate) dest: Gid,
    pub(crate) device: Option<DeviceName>,
    pub(crate) port: u32,
    pub(crate) sgid: Gid,
    pub(crate) pkey: u16,
    pub(crate) hints: Hints,
    pub(crate) timeout_ms: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum ResolverAnswer {
    /// A GID, and any device, port and partition by which the resolver says to reach the GID.
    Gid {
        dgid: Gid,
        device: Option<DeviceId>,
        port: u32,
        pkey: u16,
    },
    Address(Gid),
    /// A path and, from a resolver that follows the fabric, how many milliseconds ago it held.
    Record(PathRecord, Option<u64>),
    Declined(Error),
}

/// Sends queries to an attached resolver. The netlink family implements this.
pub(crate) trait Resolver: Send {
    /// The engine calls this. It may sleep for memory, but must not wait for the resolver.
    fn ask(&self, query: &ResolverQuery<'_>) -> Result;
}
