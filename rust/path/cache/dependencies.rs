// SPDX-License-Identifier: GPL-2.0

//! The IP addresses whose routes and neighbours a namespace's entries depend on.
//!
//! A router's table has a million routes, and a busy host has thousands of neighbours. The stamps
//! for routes and neighbours are shared by hash, so recording every change would keep invalidating
//! every entry. A change is therefore recorded only if it concerns one of these addresses.

use crate::{
    proto::path::{
        invalidation::Hop,
        routes::{Change, Prefix},
    },
    rdma::Gid,
};
use kernel::rbtree::{RBTree, RBTreeNodeReservation};

pub(crate) struct Dependency {
    /// By this time every entry that depends on the address has expired.
    until: u64,
    /// The neighbour with this address, as its last event showed it.
    neighbour: Hop,
}

/// The memory for one more address, which is allocated outside the spinlock.
pub(crate) type DependencyNode = RBTreeNodeReservation<Gid, Dependency>;

/// Each namespace has one, under a spinlock. A fetch adds an address before it looks the address
/// up.
#[derive(Default)]
pub(crate) struct Dependencies {
    addresses: RBTree<Gid, Dependency>,
    len: usize,
    /// Until this time some address is missing for lack of room, so every change counts.
    incomplete_until: u64,
    /// The last route deletion that concerned no address. The kernel announces a deletion before it
    /// makes it, so a fetch that adds an address now may still find the route.
    ignored: Option<Prefix>,
}

impl Dependencies {
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds an address, if there is a `node` for it and there are fewer than `limit`. Returns an
    /// ignored route change that concerns the address, which the caller has to record after all.
    pub(crate) fn add(
        &mut self,
        address: Gid,
        until: u64,
        node: Option<DependencyNode>,
        limit: usize,
    ) -> Option<Prefix> {
        match (self.addresses.get_mut(&address), node) {
            (Some(known), _) => known.until = known.until.max(until),
            (None, Some(node)) if self.len < limit => {
                let neighbour = Hop::default();
                self.addresses
                    .insert(node.into_node(address, Dependency { until, neighbour }));
                self.len += 1;
            }
            _ => self.incomplete_until = self.incomplete_until.max(until),
        }
        self.ignored
            .take_if(|prefix| prefix.start.range(prefix.bits) == address.range(prefix.bits))
    }

    pub(crate) fn has_any_in(&self, prefix: &Prefix, now: u64) -> bool {
        let (first, last) = prefix.start.range(prefix.bits);
        let next = self.addresses.cursor_lower_bound(&first);
        now < self.incomplete_until || next.is_some_and(|cursor| *cursor.current().0 <= last)
    }

    /// The prefixes that have to be invalidated for a change of the routes.
    pub(crate) fn on_route_change(&mut self, change: Change, now: u64) -> [Option<Prefix>; 2] {
        match change {
            Change::Any => Prefix::ALL.map(Some),
            Change::Made(prefix) | Change::Announced(prefix) if self.has_any_in(&prefix, now) => {
                [Some(prefix), None]
            }
            Change::Made(_) => [None; 2],
            Change::Announced(prefix) => {
                self.ignored = Some(prefix);
                [None; 2]
            }
        }
    }

    /// The neighbour with `address` is now as `hop` says. Returns whether an entry may be affected.
    pub(crate) fn on_neighbour_update(&mut self, address: &Gid, hop: Hop, now: u64) -> bool {
        match self.addresses.get_mut(address) {
            Some(known) => core::mem::replace(&mut known.neighbour, hop) != hop,
            None => now < self.incomplete_until,
        }
    }

    /// Looks at one batch of addresses from `start` on, and drops those that nothing depends on any
    /// more. Returns the start of the next batch, if there is one.
    pub(super) fn prune(&mut self, start: Gid, now: u64) -> Option<Gid> {
        /// Small, because interrupts are off.
        const BATCH: usize = 64;
        let mut cursor = self.addresses.cursor_lower_bound_mut(&start)?;
        for _ in 0..BATCH {
            cursor = if cursor.current().1.until > now {
                cursor.move_next()?
            } else {
                // Removing the last node would move the cursor back to the one before.
                let is_last = cursor.peek_next().is_none();
                self.len -= 1;
                cursor.remove_current().0.filter(|_| !is_last)?
            };
        }
        Some(*cursor.current().0)
    }
}
