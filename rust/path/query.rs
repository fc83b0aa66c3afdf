// SPDX-License-Identifier: GPL-2.0

//! Questions and answers.

use super::{Dest, Hints};
use crate::{
    bindings,
    os::{
        crypto, interface,
        net::{Net, NetId},
    },
    proto::path::dest::{split_zone, HostName},
    rdma::{DeviceId, Gid, PathRecord, Wire},
};
use kernel::prelude::*;

/// A destination, in little space.
#[derive(Clone, Copy, PartialEq)]
// A wide tag aligns the GIDs, so that they move as words.
#[repr(u64)]
pub(crate) enum Subject {
    Gid(Gid),
    Address(Gid),
    /// Its SHA-256.
    Name([Gid; 2]),
}

impl Subject {
    pub(crate) fn of(dest: &Dest) -> Self {
        match dest {
            Dest::Gid(gid) => Self::Gid(*gid),
            Dest::Ip(address) => Self::Address((*address).into()),
            Dest::LinkLocal(address, _) => Self::Address(*address),
            Dest::Name(name) => Self::Name(zerocopy::transmute!(crypto::sha256(name.as_bytes()))),
        }
    }

    /// What the ledgers know it by.
    pub(super) fn mark(&self) -> &Gid {
        let (Self::Gid(gid) | Self::Address(gid) | Self::Name([gid, _])) = self;
        gid
    }
}

/// Which entries of the cache will do.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Freshness {
    Any,
    /// For a ULP that never reports a failure. It gets a cached path only from the engine, once the
    /// destination has confirmed it, and a stale one only while the SA is away.
    Stock,
    /// The same, for one connection of a program, which names no service but does not keep the path.
    Connection,
    /// No path that is cached or preloaded, though names may be.
    Fabric,
    /// For work that nobody waits for. The SA's last word stands until an event voids it, however
    /// old that is, and is renewed only as the port's budget allows. A neighbour is solicited last.
    Background,
}

impl Freshness {
    pub(crate) fn needs_confirmation(self) -> bool {
        matches!(self, Self::Stock | Self::Connection)
    }
}

/// A question. What is 0 or `None` is left to the service.
#[derive(Clone, Copy)]
pub(crate) struct Query {
    pub(crate) subject: Subject,
    pub(crate) net: NetId,
    pub(crate) device: Option<DeviceId>,
    pub(crate) port: u32,
    /// The interface of a link-local address.
    pub(crate) ifindex: u32,
    pub(crate) sgid: Gid,
    pub(crate) pkey: u16,
    pub(crate) hints: Hints,
    pub(crate) reversible: bool,
    /// Whether the asker may use InfiniBand ports.
    pub(crate) infiniband: bool,
    pub(crate) freshness: Freshness,
}

impl Query {
    #[inline]
    pub(crate) fn new(subject: Subject, net: NetId) -> Self {
        Self {
            subject,
            net,
            device: None,
            port: 0,
            ifindex: 0,
            sgid: Gid::ZERO,
            pkey: 0,
            hints: Hints::default(),
            reversible: false,
            infiniband: true,
            freshness: Freshness::Any,
        }
    }

    pub(crate) fn to(dest: &Dest, net: NetId) -> Self {
        Self {
            ifindex: dest.zone(),
            ..Self::new(Subject::of(dest), net)
        }
    }

    /// Whether a stock ULP may keep the answer for good, as IPoIB does. Those that ask anew for
    /// each connection, as SRP and rdma_cm do, name its service.
    pub(super) fn is_kept(&self) -> bool {
        self.freshness == Freshness::Stock && self.hints.service_id.is_none()
    }
}

/// A query, with what it takes to ask others.
#[derive(Clone)]
pub(crate) struct Question {
    pub(crate) query: Query,
    pub(super) name: Option<HostName>,
    /// Asks for the path to the name's address at this position, and then keeps to that address.
    /// Otherwise any address that has a path will do.
    pub(crate) choice: Option<u8>,
    pub(super) net: Net,
}

impl Question {
    pub(crate) fn new(dest: Dest, net: Net) -> Self {
        Self {
            query: Query::to(&dest, net.id()),
            choice: None,
            name: match dest {
                Dest::Name(name) => Some(name),
                _ => None,
            },
            net,
        }
    }
}

/// Who gave an answer.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(crate) enum Source {
    Cache = bindings::FERRY_SOURCE_CACHE as u8,
    Resolver = bindings::FERRY_SOURCE_RESOLVER as u8,
    Sa = bindings::FERRY_SOURCE_SA as u8,
    Neighbour = bindings::FERRY_SOURCE_NEIGHBOUR as u8,
    Route = bindings::FERRY_SOURCE_ROUTE as u8,
}

#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) record: PathRecord,
    pub(crate) device: DeviceId,
    pub(crate) port: u32,
    /// 0 on InfiniBand.
    pub(crate) ifindex: u32,
    /// The destination's IP address and the interface, if IPoIB found it in this partition.
    pub(crate) ipoib: Option<(Gid, u32)>,
    pub(crate) wire: Wire,
    pub(crate) source: Source,
    pub(crate) stale: bool,
    pub(crate) expires: u64,
}

impl Path {
    /// Whether packets would go the same way.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let essence = |path: &Self| (path.device, path.port, path.ifindex, path.record);
        essence(self) == essence(other)
    }

    /// Whether a connection that was made with this path still works now that the path is `new`.
    pub(crate) fn survives(&self, new: &Self) -> bool {
        let port = |path: &Self| (path.device, path.port, path.ifindex);
        port(self) == port(new) && self.record.survives(&new.record)
    }
}

/// Reads a name, or a link-local address with its interface in `net`. Any context.
pub(crate) fn dest_named(text: &[u8], net: impl FnOnce() -> Net) -> Result<Dest> {
    match split_zone(text) {
        Some((address, zone)) => Ok(Dest::LinkLocal(
            address,
            interface::find(&net(), zone).ok_or(ENODEV)?,
        )),
        None => HostName::new(text).map(Dest::Name).ok_or(EINVAL),
    }
}
