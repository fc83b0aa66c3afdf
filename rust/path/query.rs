// SPDX-License-Identifier: GPL-2.0

//! What the path service is asked, and what it answers.
//!
//! A [`Query`] is plain data, and is all that a walk through the cache needs. A query that misses
//! has to outlive its caller's arguments, and so becomes an [`OwnedQuery`]. [`AsyncQuery`] says
//! what the engine is to do with it.

use crate::{
    bindings,
    os::{
        crypto, interface,
        net::{Net, NetId},
    },
    proto::path::{
        dest::{split_zone, Dest, HostName},
        key::{Hints, Key},
        sa::Pattern,
    },
    rdma::{DeviceId, Gid, PathRecord, Transport},
};
use kernel::prelude::*;

/// How long a query waits for its answer, unless its caller says otherwise.
pub(super) const DEFAULT_TIMEOUT_MS: u32 = 10_000;

/// A [`Dest`] in the form that cache keys have. A name is replaced by its digest.
#[derive(Clone, Copy, PartialEq)]
// A wide tag aligns the GIDs, so that they are copied and compared as words.
#[repr(u64)]
pub(crate) enum CompactDest {
    Gid(Gid),
    Address(Gid),
    /// The name's SHA-256, in two halves.
    Name([Gid; 2]),
}

impl CompactDest {
    pub(crate) fn of(dest: &Dest) -> Self {
        match dest {
            Dest::Gid(gid) => Self::Gid(*gid),
            Dest::Ip(address) => Self::Address((*address).into()),
            Dest::LinkLocal(address, _) => Self::Address(*address),
            Dest::Name(name) => Self::Name(zerocopy::transmute!(crypto::sha256(name.as_bytes()))),
        }
    }

    /// The 16 bytes that go into [`Key::dest`], and by which events name the destination.
    pub(super) fn as_gid(&self) -> &Gid {
        let (Self::Gid(gid) | Self::Address(gid) | Self::Name([gid, _])) = self;
        gid
    }
}

/// Which cached entries may answer a query.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Freshness {
    /// For a ULP that reports failures. It gets a stale path after a change of SM, and an expired
    /// one while the SA is silent.
    Any,
    /// For a stock ULP, which never reports a failure. It gets a cached path only after the
    /// destination has confirmed the path, and a stale path only while the SA is away.
    Stock,
    /// As `Stock`, for one connection of a program. The program names no service ID, as IPoIB does
    /// not, but unlike IPoIB it does not keep the path.
    Connection,
    /// No cached or preloaded path will do, although a cached name will.
    Fabric,
    /// For work that nobody waits for. The SA's last answer is used, however old, until an event
    /// invalidates it, and is refreshed only as the port's budget allows. A neighbour is solicited
    /// with low priority.
    Background,
}

impl Freshness {
    pub(crate) fn needs_confirmation(self) -> bool {
        matches!(self, Self::Stock | Self::Connection)
    }
}

/// A question about one path. The service chooses whatever is 0 or `None`.
#[derive(Clone, Copy)]
pub(crate) struct Query {
    pub(crate) dest: CompactDest,
    pub(crate) net: NetId,
    pub(crate) device: Option<DeviceId>,
    pub(crate) port: u32,
    /// The interface of a link-local address.
    pub(crate) ifindex: u32,
    pub(crate) sgid: Gid,
    pub(crate) pkey: u16,
    pub(crate) hints: Hints,
    pub(crate) reversible: bool,
    /// Whether the caller may use InfiniBand ports.
    pub(crate) infiniband: bool,
    pub(crate) freshness: Freshness,
}

impl Query {
    pub(crate) fn new(dest: CompactDest, net: NetId) -> Self {
        Self {
            dest,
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

    /// Whether the caller may keep the path for good, as IPoIB does. Stock ULPs that ask anew for
    /// each connection, as SRP and rdma_cm do, can be told apart because they name a service ID.
    pub(super) fn caller_keeps_path(&self) -> bool {
        self.freshness == Freshness::Stock && self.hints.service_id.is_none()
    }
}

/// A [`Query`], with what a fetch needs besides: the text of a name, and a hold on the namespace.
#[derive(Clone)]
pub(crate) struct OwnedQuery {
    pub(crate) query: Query,
    pub(super) name: Option<HostName>,
    /// For a name, asks for the path to the address with this index, and then keeps to that
    /// address. With `None`, any of the name's addresses that has a path will do.
    pub(crate) address_index: Option<u8>,
    pub(super) net: Net,
}

impl OwnedQuery {
    pub(crate) fn new(dest: Dest, net: Net) -> Self {
        Self {
            query: Query {
                ifindex: dest.zone(),
                ..Query::new(CompactDest::of(&dest), net.id())
            },
            address_index: None,
            name: match dest {
                Dest::Name(name) => Some(name),
                _ => None,
            },
            net,
        }
    }

    /// For a stock ULP's query about a GID, which needs no name and no namespace's routes.
    pub(super) fn of_stock_ulp(query: Query) -> Self {
        Self {
            query,
            name: None,
            address_index: None,
            net: Net::initial(),
        }
    }
}

/// A query that the engine answers later.
pub(crate) enum AsyncQuery {
    /// Asks for one answer.
    Path(OwnedQuery),
    /// Asks for the first answer, and for each later one that differs from the last.
    Watch(OwnedQuery),
    /// Asks the SA of the port with this serial number for its first record that matches. No cache
    /// key can express the pattern, so the answer is not cached.
    Verbatim(u32, Pattern),
    /// Asks for one key to be fetched, with no walk: a table of paths, or the GID of an address.
    Key(Key),
}

impl AsyncQuery {
    /// The query that is walked through the cache, if any is.
    pub(super) fn walked(&self) -> Option<&OwnedQuery> {
        match self {
            Self::Path(owned) | Self::Watch(owned) => Some(owned),
            Self::Verbatim(..) | Self::Key(_) => None,
        }
    }

    pub(super) fn is_watch(&self) -> bool {
        matches!(self, Self::Watch(_))
    }

    /// The namespace that asks.
    pub(super) fn net(&self) -> NetId {
        self.walked()
            .map_or_else(NetId::initial, |owned| owned.query.net)
    }
}

/// The answer to an [`AsyncQuery`].
#[derive(Clone, Copy)]
pub(crate) enum Answer {
    Path(Path),
    /// The number of paths that a table has put into the cache.
    PathCount(u32),
    Gid(Gid),
}

impl Answer {
    pub(super) fn into_path(self) -> Result<Path> {
        match self {
            Self::Path(path) => Ok(path),
            Self::PathCount(_) | Self::Gid(_) => Err(EINVAL),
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

/// A path record, and the local port to use it from.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) record: PathRecord,
    pub(crate) device: DeviceId,
    pub(crate) port: u32,
    /// 0 on InfiniBand.
    pub(crate) ifindex: u32,
    /// The destination's IP address and the interface, if IPoIB found the GID in this partition.
    pub(crate) ipoib: Option<(Gid, u32)>,
    pub(crate) transport: Transport,
    pub(crate) source: Source,
    pub(crate) stale: bool,
    pub(crate) expires: u64,
}

impl Path {
    fn has_port_of(&self, other: &Self) -> bool {
        (self.device, self.port, self.ifindex) == (other.device, other.port, other.ifindex)
    }

    /// Whether packets would go the same way on both paths.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.has_port_of(other) && self.record == other.record
    }

    /// Whether a connection that was made with this path still works now that the path is `new`.
    pub(crate) fn survives(&self, new: &Self) -> bool {
        self.has_port_of(new) && self.record.survives(&new.record)
    }
}

/// Parses a name, or a link-local address with an interface of `net` after its `%`. Any context.
pub(crate) fn dest_named(text: &[u8], net: impl FnOnce() -> Net) -> Result<Dest> {
    let Some((address, zone)) = split_zone(text) else {
        return HostName::new(text).map(Dest::Name).ok_or(EINVAL);
    };
    let ifindex = interface::find(&net(), zone).ok_or(ENODEV)?;
    Ok(Dest::LinkLocal(address, ifindex))
}
