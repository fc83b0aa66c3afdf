// SPDX-License-Identifier: GPL-2.0

//! What the cache holds.
//!
//! An [`Entry`] never changes: a refresh replaces the whole node. Only the node's flags change.

use crate::{
    os::{random, rcu_map, time::now_ms},
    path::{location::PeerLocation, query::Source},
    proto::path::{
        expiry::{self, EntryState},
        invalidation::{Hop, Stamp, Validity},
        key::Key,
    },
    rdma::{Gid, PathDetails, PathRecord},
    settings,
};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// An entry in the hash table, with its key and its flags.
pub(crate) type Node = rcu_map::Node<Key, Entry>;

// With its share of the table, an entry then costs less than 256 bytes.
static_assert!(size_of::<Node>() <= 192);

/// The flags of a [`Node`].
///
/// They are changed by a plain load and store, from any context. A race can lose a change, which at
/// worst causes an early eviction or one SA request more or less.
#[derive(Clone, Copy, Default)]
pub(crate) struct NodeFlags(pub(super) u32);

impl NodeFlags {
    /// The entry has had a hit since it was installed, or since eviction last spared it.
    pub(crate) const REFERENCED: u32 = 1;
    /// A stock ULP has been given this path.
    pub(crate) const GIVEN_TO_STOCK: u32 = 2;
    /// The destination did not answer the last request to confirm this path.
    pub(crate) const UNCONFIRMED: u32 = 4;
    /// The remaining bits: the time, cut to 32 bits, at which `GIVEN_TO_STOCK` was set.
    pub(crate) const GIVEN_AT: u32 = !7;

    pub(crate) fn of(node: &Node) -> Self {
        Self(node.flags.load(Relaxed))
    }

    pub(crate) fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    pub(crate) fn given_at(self) -> u32 {
        self.0 & Self::GIVEN_AT
    }

    /// Sets or clears a flag. It stores only a change, so that hits do not dirty the cache line.
    #[inline(always)]
    pub(crate) fn assign(node: &Node, flag: u32, is_set: bool) {
        let flags = Self::of(node);
        if flags.has(flag) != is_set {
            node.flags.store(flags.0 ^ flag, Relaxed);
        }
    }

    /// Notes the first time at which a stock ULP gets the path in `node`.
    pub(crate) fn note_given_to_stock(node: &Node) {
        let flags = Self::of(node);
        if !flags.has(Self::GIVEN_TO_STOCK) {
            let given = Self::GIVEN_TO_STOCK | now_ms() as u32 & Self::GIVEN_AT;
            node.flags.store(flags.0 | given, Relaxed);
        }
    }
}

/// The InfiniBand GID that a name or an address stands for, and from where to reach that GID.
/// The walk chooses whatever is 0.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct GidMapping {
    pub(crate) dgid: Gid,
    pub(crate) sgid: Gid,
    /// The serial number of the local device.
    pub(crate) device: u32,
    /// The number of the port on that device.
    pub(crate) port: u32,
    pub(crate) pkey: u16,
}

/// What an entry says about its key.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Value {
    InfiniBandPath(PathDetails),
    /// A path on RoCE or iWARP, from the port with this serial number and from this source GID.
    IpPath(u32, Gid, PathDetails),
    /// The name or the address stands for a GID.
    Gid(GidMapping),
    /// The name stands for an IP address.
    Address(Gid),
    /// The peer with this node ID, which was at the key's address, had another port at `next`.
    PeerPort {
        node: u64,
        next: PeerLocation,
    },
    /// The SA's whole table has been fetched, and has put this many paths into the cache.
    Table(u32),
    /// There is no such path, name or address, and queries fail with this error.
    Negative(Error),
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// When the fetch asked. An event with a later stamp may invalidate the entry.
    pub(crate) asked: Stamp,
    pub(crate) expires: u64,
    pub(crate) source: Source,
    /// For a name: how many more addresses the name has, each in an entry of its own.
    pub(crate) other_addresses: u8,
    /// For a negative entry: how many negative entries in a row it has replaced.
    pub(crate) denials: u8,
    /// For a path: the resolver follows the fabric, and will say when the path changes.
    pub(crate) is_followed: bool,
    pub(crate) value: Value,
    /// The next hop, if the source is the neighbour table or the routing table.
    pub(crate) hop: Hop,
}

impl Entry {
    /// An entry with the usual lifetime for its kind of value.
    pub(crate) fn new(value: Value, source: Source, asked: Stamp) -> Self {
        let (ttl, jitter) = match value {
            Value::Negative(_) => (settings::PATH_NEGATIVE_TTL_MS.get(), random::u32()),
            // A table vouches that its paths are all cached, so it expires before any of them.
            Value::Table(_) => (settings::PATH_TTL_MS.get() / 8 * 7, 0),
            _ => (settings::PATH_TTL_MS.get(), random::u32()),
        };
        Self {
            asked,
            expires: expiry::expiry(now_ms(), ttl.into(), jitter),
            source,
            other_addresses: 0,
            denials: 0,
            is_followed: false,
            value,
            hop: Hop::default(),
        }
    }

    /// Has the entry expire within `ms`, if that is given and is sooner.
    pub(crate) fn with_lifetime(mut self, ms: Option<u32>) -> Self {
        let limit = ms.map_or(u64::MAX, |ms| now_ms() + u64::from(ms));
        self.expires = self.expires.min(limit);
        self
    }

    /// The error of a negative entry.
    pub(crate) fn result(&self) -> Result {
        match self.value {
            Value::Negative(error) => Err(error),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_negative(&self) -> bool {
        self.result().is_err()
    }

    /// The error for a query that finds this entry where it needs a path.
    pub(crate) fn error(&self) -> Error {
        self.result().err().unwrap_or(EIO)
    }

    /// Whether the entry can answer a query for a reversible path. A negative entry can, since
    /// where there is no path there is no reversible path either.
    pub(super) fn is_reversible(&self) -> bool {
        match self.value {
            Value::InfiniBandPath(details) => {
                PathRecord::from_parts(Gid::ZERO, Gid::ZERO, details).reversible != 0
            }
            _ => true,
        }
    }

    #[inline(always)]
    pub(super) fn state(&self, validity: Validity) -> EntryState {
        // Only the SA can fall silent, so only its kind of path is kept past its expiry.
        let grace = || match self.value {
            Value::InfiniBandPath(_) => settings::PATH_GRACE_MS.get().into(),
            _ => 0,
        };
        EntryState::of(validity, self.expires, grace, now_ms())
    }
}
