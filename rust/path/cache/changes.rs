// SPDX-License-Identifier: GPL-2.0

//! Which answers may have changed since the engine last ran.
//!
//! Invalidation alone keeps wrong entries from being served. These sets serve waiters and watches,
//! which have to walk again after a change. They name what has changed, so that only the waiters
//! that depend on it walk.

use crate::{os::net::NetId, proto::path::invalidation::Hop, rdma::Gid};

/// The changes that a set names singly. Beyond this, the set says that everything has changed.
const CHANGES_MAX: usize = 32;

/// Something that has changed, and on which only some answers depend.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Changed {
    /// The lower half of a GID or an IP address. A port has the same half under every prefix.
    Dest(u64),
    /// The slot of a next hop among its namespace's neighbours.
    Neighbour(NetId, u32),
}

impl Changed {
    pub(crate) fn dest(gid: Gid) -> Self {
        Self::Dest(u128::from_be_bytes(gid.0) as u64)
    }

    pub(crate) fn neighbour(net: NetId, hop: &Hop) -> Self {
        Self::Neighbour(net, hop.slot())
    }
}

/// There is one set for the ports, and one for each namespace. Each is under a spinlock of its own.
#[derive(Default)]
pub(crate) struct ChangeSet {
    changes: [Option<Changed>; CHANGES_MAX],
    /// Any answer that the set is responsible for may have changed.
    pub(crate) is_everything: bool,
}

impl ChangeSet {
    /// Adds one change, or with `None` everything.
    pub(crate) fn add(&mut self, change: Option<Changed>) {
        let mut slots = self.changes.iter_mut();
        match slots.find(|slot| slot.is_none() || **slot == change) {
            Some(slot) if change.is_some() => *slot = change,
            _ => self.is_everything = true,
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Changed> + '_ {
        self.changes.iter().map_while(|slot| *slot)
    }
}
