// SPDX-License-Identifier: GPL-2.0

//! An ordered index from keys to the serial numbers of objects that are kept elsewhere.
//!
//! A key may have many serial numbers. The index has no lock of its own.

use kernel::{
    alloc::Flags,
    prelude::*,
    rbtree::{RBTree, RBTreeNode, RBTreeNodeReservation},
};

/// Memory for one pair of a key and a serial number, so that inserting the pair cannot fail.
pub(crate) struct Slot<K>(RBTreeNodeReservation<(K, u64), ()>);

impl<K> Slot<K> {
    pub(crate) fn new(flags: Flags) -> Result<Self> {
        RBTreeNodeReservation::new(flags).map(Self)
    }
}

/// A set of pairs, in the order of their keys and then of their serial numbers.
pub(crate) struct Index<K>(RBTree<(K, u64), ()>);

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self(RBTree::new())
    }
}

impl<K: Copy + Ord> Index<K> {
    pub(crate) fn insert(&mut self, key: K, serial: u64, slot: Slot<K>) {
        self.0.insert(slot.0.into_node((key, serial), ()));
    }

    pub(crate) fn try_insert(&mut self, key: K, serial: u64) -> Result {
        self.insert(key, serial, Slot::new(GFP_KERNEL)?);
        Ok(())
    }

    pub(crate) fn remove(&mut self, key: K, serial: u64) -> Option<Slot<K>> {
        let node = self.0.remove_node(&(key, serial));
        node.map(RBTreeNode::into_reservation).map(Slot)
    }

    /// Moves a serial number from one key to another, without allocating.
    pub(crate) fn rekey(&mut self, serial: u64, from: K, to: K) {
        if let Some(slot) = self.remove(from, serial) {
            self.insert(to, serial, slot);
        }
    }

    pub(crate) fn first(&self) -> Option<(K, u64)> {
        self.0.keys().next().copied()
    }

    /// The first pair that is not below `(key, serial)`.
    pub(crate) fn first_from(&self, key: K, serial: u64) -> Option<(K, u64)> {
        Some(*self.0.cursor_lower_bound(&(key, serial))?.current().0)
    }

    /// All pairs whose key is not below `key`, in order.
    pub(crate) fn pairs_from(&self, key: K) -> impl Iterator<Item = (K, u64)> + '_ {
        let next = |&(key, serial): &(K, u64)| self.first_from(key, serial + 1);
        core::iter::successors(self.first_from(key, 0), next)
    }

    /// The lowest serial number under `key` that is above `after`.
    ///
    /// Unlike an iterator, this lets a loop change the index between its steps.
    pub(crate) fn next(&self, key: K, after: u64) -> Option<u64> {
        let (found, serial) = self.first_from(key, after + 1)?;
        (found == key).then_some(serial)
    }

    /// The serial numbers under `key`, lowest first. No serial number is 0.
    pub(crate) fn serials(&self, key: K) -> impl Iterator<Item = u64> + '_ {
        core::iter::successors(self.next(key, 0), move |&after| self.next(key, after))
    }
}
