// SPDX-License-Identifier: GPL-2.0

//! A queue in which network namespaces take turns.

use super::net::NetId;
use kernel::{prelude::*, rbtree::RBTree};

/// A namespace's items keep their order, and it gets one turn in each round however many it has.
pub(crate) struct FairQueue<T> {
    /// By namespace, and then by the order of their arrival.
    items: RBTree<(u64, u64), T>,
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

    /// Passes the turn on, and returns the place of that namespace's oldest item.
    fn next_turn(&mut self) -> Option<(u64, u64)> {
        let later = self
            .items
            .cursor_lower_bound(&(self.served.wrapping_add(1), 0));
        let oldest = *later.or_else(|| self.items.cursor_front())?.current().0;
        self.served = oldest.0;
        Some(oldest)
    }

    /// The oldest item of the next namespace.
    pub(crate) fn pop(&mut self) -> Option<T> {
        let oldest = self.next_turn()?;
        self.items.remove(&oldest)
    }

    /// The newest item of the next namespace.
    pub(crate) fn pop_newest(&mut self) -> Option<T> {
        let (net, _) = self.next_turn()?;
        let newest = match self.items.cursor_lower_bound(&(net, u64::MAX)) {
            Some(beyond) => *beyond.peek_prev()?.0,
            None => *self.items.cursor_back()?.current().0,
        };
        self.items.remove(&newest)
    }
}
