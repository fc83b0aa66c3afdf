// SPDX-License-Identifier: GPL-2.0

//! The IP addresses on which a namespace's cached answers depend.
//!
//! A router's table has a million routes, and a busy host thousands of neighbours. The ledger's
//! marks are shared by hash, so marking each of their changes would keep voiding every answer. Only
//! a change that concerns one of these addresses is marked.

use crate::{
    proto::path::{
        ledger::Hop,
        routes::{Change, Prefix},
    },
    rdma::Gid,
};
use kernel::rbtree::{RBTree, RBTreeNodeReservation};

struct Interest {
    /// By then every answer that depends on the address has expired.
    until: u64,
    /// The neighbour with this address, as its last event showed it.
    seen: Hop,
}

/// The memory of one more address.
pub(super) struct Room(RBTreeNodeReservation<Gid, Interest>);

impl Room {
    pub(super) fn new(flags: kernel::alloc::Flags) -> Option<Self> {
        RBTreeNodeReservation::new(flags).ok().map(Self)
    }
}

/// One for each realm, under a spinlock. A probe adds an address before it looks at it.
#[derive(Default)]
pub(super) struct Interests {
    addresses: RBTree<Gid, Interest>,
    len: usize,
    /// Until then some address is missing, for want of room, and so every change counts.
    incomplete_until: u64,
    /// The last deletion that was ignored, which may not have taken place yet.
    ignored: Option<Prefix>,
}

impl Interests {
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns a route change that concerns the new address after all.
    pub(super) fn add(
        &mut self,
        address: Gid,
        until: u64,
        (room, limit): (Option<Room>, usize),
    ) -> Option<Prefix> {
        match (self.addresses.get_mut(&address), room) {
            (Some(known), _) => known.until = known.until.max(until),
            (None, Some(Room(room))) if self.len < limit => {
                self.addresses.insert(room.into_node(
                    address,
                    Interest {
                        until,
                        seen: Hop::default(),
                    },
                ));
                self.len += 1;
            }
            _ => self.incomplete_until = self.incomplete_until.max(until),
        }
        self.ignored
            .take_if(|it| it.start.range(it.bits) == address.range(it.bits))
    }

    pub(super) fn has_any_in(&self, prefix: &Prefix, now: u64) -> bool {
        let (first, last) = prefix.start.range(prefix.bits);
        let next = self.addresses.cursor_lower_bound(&first);
        now < self.incomplete_until || next.is_some_and(|it| *it.current().0 <= last)
    }

    /// The routes that have to be marked for a change.
    pub(super) fn concerned_by(&mut self, change: Change, now: u64) -> [Option<Prefix>; 2] {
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

    /// Whether it is news to any answer that the neighbour with `address` is now as `hop` says.
    pub(super) fn see_neighbour(&mut self, address: &Gid, hop: Hop, now: u64) -> bool {
        match self.addresses.get_mut(address) {
            Some(known) => core::mem::replace(&mut known.seen, hop) != hop,
            None => now < self.incomplete_until,
        }
    }

    /// Drops some lapsed addresses from `start` on. Returns where to go on, unless that was all.
    pub(super) fn prune(&mut self, start: Gid, now: u64) -> Option<Gid> {
        /// Interrupts are off meanwhile.
        const BATCH: usize = 64;
        let mut cursor = self.addresses.cursor_lower_bound_mut(&start)?;
        for _ in 0..BATCH {
            cursor = match cursor.current().1.until > now {
                true => cursor.move_next()?,
                false => {
                    // After the last node, removing would move the cursor back.
                    let is_last = cursor.peek_next().is_none();
                    self.len -= 1;
                    cursor.remove_current().0.filter(|_| !is_last)?
                }
            };
        }
        Some(*cursor.current().0)
    }
}
