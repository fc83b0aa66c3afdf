// SPDX-License-Identifier: GPL-2.0

//! What the cache holds.

use super::{Place, Source};
use crate::{
    os::{random, rcu_map, time::now_ms},
    proto::path::{
        key::Key,
        ledger::{Hop, Stamp},
        life,
    },
    rdma::{Gid, PathDetails},
    settings,
};
use kernel::prelude::*;

pub(super) type Node = rcu_map::Node<Key, Entry>;

// With its share of the table, an entry then costs less than 256 bytes.
static_assert!(size_of::<Node>() <= 192);

/// A node's flag: it has been hit since it was installed, or last spared from eviction.
pub(super) const HOT: u32 = 1;
/// A node's flag: a stock ULP has been given this path.
pub(super) const GIVEN_TO_STOCK: u32 = 2;
/// A node's flag: the destination did not answer the last request to confirm this path.
pub(super) const UNCONFIRMED: u32 = 4;
/// The rest of a node's flags: the low bits of the time at which [`GIVEN_TO_STOCK`] was set.
pub(super) const GIVEN_AT: u32 = !7;

/// The GID that a name or an address stands for. What is 0 is left open.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Alias {
    pub(super) dgid: Gid,
    pub(super) sgid: Gid,
    /// The serial number of the device.
    pub(super) device: u32,
    pub(super) port: u32,
    pub(super) pkey: u16,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Finding {
    InfiniBand(PathDetails),
    /// A path on RoCE or iWARP, from the port with this serial number.
    Ip {
        port: u32,
        sgid: Gid,
        details: PathDetails,
    },
    Gid(Alias),
    Address(Gid),
    /// The peer that had this node ID was also found at `next`.
    Sibling {
        node: u64,
        next: Place,
    },
    /// So many paths were in the SA's table.
    Table(u32),
    Absent(Error),
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    /// When the question went out.
    pub(super) asked: Stamp,
    pub(super) expires: u64,
    pub(super) source: Source,
    /// For a name: how many more addresses it has, each in an entry of its own.
    pub(super) others: u8,
    /// For the lack of a path: how often the answer before was the same.
    pub(super) denials: u8,
    pub(super) finding: Finding,
    /// Counts if the source is the neighbour or routing table.
    pub(super) hop: Hop,
}

impl Entry {
    /// An entry with the usual life for its kind.
    pub(super) fn new(finding: Finding, source: Source, asked: Stamp) -> Self {
        let (ttl, jitter) = match finding {
            Finding::Absent(_) => (settings::PATH_NEGATIVE_TTL_MS.get(), random::u32()),
            // It speaks for its paths, so it must not outlive any.
            Finding::Table(_) => (settings::PATH_TTL_MS.get() / 8 * 7, 0),
            _ => (settings::PATH_TTL_MS.get(), random::u32()),
        };
        Self {
            asked,
            expires: life::expiry(now_ms(), ttl.into(), jitter),
            source,
            others: 0,
            denials: 0,
            finding,
            hop: Hop::default(),
        }
    }

    /// A failure that says nothing about the destination, and so is never cached.
    pub(super) fn mishap(error: Error, asked: Stamp) -> Self {
        Self::new(Finding::Absent(error), Source::Cache, asked).lasting(Some(0))
    }

    /// Shortens its life.
    pub(super) fn lasting(self, ms: Option<u32>) -> Self {
        let limit = ms.map_or(u64::MAX, |ms| now_ms() + u64::from(ms));
        Self {
            expires: self.expires.min(limit),
            ..self
        }
    }

    pub(super) fn error(&self) -> Result {
        match self.finding {
            Finding::Absent(error) => Err(error),
            _ => Ok(()),
        }
    }

    /// How long past its expiry it is kept, in case the SA is silent.
    pub(super) fn grace(&self) -> u64 {
        match self.finding {
            Finding::InfiniBand(_) => settings::PATH_GRACE_MS.get().into(),
            _ => 0,
        }
    }
}
