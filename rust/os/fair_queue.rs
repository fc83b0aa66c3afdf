// SPDX-License-Identifier: GPL-2.0

//! A waiting list that serves network namespaces in round-robin order.

use super::net::NetId;
use kernel::{prelude::*, rbtree::RBTree};

/// Each namespace gets one turn in each round, however many items it has. The list has no lock of
/// its own, and adding an item may sleep.
pub(crate) struct FairQueue<T> {
    /// The key is the namespace's ID and the item's arrival number.
    items: RBTree<(u64, u64), T>,
    /// The last arrival number that was given out.
    arrivals: u64,
    /// The namespace that had the last turn.
    served: u64,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self {
            items: RBTree::new(),
            arrivals: 0,
            served: 0,
        }
    }
}

impl<T> FairQueue<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(crate) fn push(&mut self, net: NetId, item: T) -> Result {
        self.arrivals += 1;
        self.items
            .try_create_and_insert((net.0, self.arrivals), item, GFP_KERNEL)
            .map(drop)
    }

    /// Gives the turn to the next namespace that has an item, and returns the key of its oldest
    /// item.
    fn next_turn(&mut self) -> Option<(u64, u64)> {
        let next_net = self.served.wrapping_add(1);
        let later = self.items.cursor_lower_bound(&(next_net, 0));
        let oldest = *later.or_else(|| self.items.cursor_front())?.current().0;
        self.served = oldest.0;
        Some(oldest)
    }

    /// Removes the oldest item of the namespace whose turn is next.
    pub(crate) fn pop(&mut self) -> Option<T> {
        let oldest = self.next_turn()?;
        self.items.remove(&oldest)
    }

    /// Removes the newest item of the namespace whose turn is next.
    pub(crate) fn pop_newest(&mut self) -> Option<T> {
        let (net, _) = self.next_turn()?;
        let newest = match self.items.cursor_lower_bound(&(net, u64::MAX)) {
            Some(beyond) => *beyond.peek_prev()?.0,
            None => *self.items.cursor_back()?.current().0,
        };
        self.items.remove(&newest)
    }
}
