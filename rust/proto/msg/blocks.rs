// SPDX-License-Identifier: GPL-2.0

//! Arrays that can grow under a spinlock, and FIFO lists that are linked through their entries.
//!
//! Most sessions have a few channels, and some have thousands. An array therefore has only the
//! blocks that it has used, each small enough to be allocated without waiting for memory.

use super::{Error, Host};
use core::mem::{replace, take};

const BLOCK_BYTES: usize = 4096;
/// The first block starts with this many entries, and doubles until it has its full size.
const ENTRIES_MIN: usize = 4;

/// A sparse array of unlimited length, whose entries start with their default value.
pub(super) struct BlockArray<H: Host, T>(H::Block<H::Block<T>>);

impl<H: Host, T> Default for BlockArray<H, T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<H: Host, T: Default> BlockArray<H, T> {
    const PER_BLOCK: usize = 1 << (BLOCK_BYTES / size_of::<T>()).ilog2();

    /// Returns an entry, or `None` if it has not been allocated.
    pub(super) fn get(&self, index: usize) -> Option<&T> {
        let block = self.0.get(index / Self::PER_BLOCK)?;
        block.get(index % Self::PER_BLOCK)
    }

    pub(super) fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        let block = self.0.get_mut(index / Self::PER_BLOCK)?;
        block.get_mut(index % Self::PER_BLOCK)
    }

    /// Returns an entry, and allocates it if necessary. A failure leaves all entries as they were.
    pub(super) fn get_or_alloc(&mut self, index: usize) -> Result<&mut T, Error> {
        let number = index / Self::PER_BLOCK;
        if number >= self.0.len() {
            let mut old = self.0.iter_mut();
            let moved = || old.next().map(take).unwrap_or_default();
            self.0 = H::alloc_block((number + 1).next_power_of_two(), moved)?;
        }
        let block = &mut self.0[number];
        let within = index % Self::PER_BLOCK;
        if within >= block.len() {
            let len = match number {
                0 => (within + 1).next_power_of_two().max(ENTRIES_MIN),
                _ => Self::PER_BLOCK,
            };
            let mut old = block.iter_mut();
            let grown = H::alloc_block(len, move || old.next().map(take).unwrap_or_default())?;
            *block = grown;
        }
        Ok(&mut block[within])
    }
}

/// An entry's link in one [`IndexList`]: the index of the next entry, plus 1.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct ListLink(u16);

impl ListLink {
    /// In an entry, means that the entry is not in the list. In a list, means that it is empty.
    const NONE: Self = Self(0);
    /// The link of the last entry.
    const END: Self = Self(u16::MAX);

    fn to(index: usize) -> Self {
        Self(index as u16 + 1)
    }

    fn index(self) -> Option<usize> {
        usize::from(self.0).checked_sub(1)
    }
}

/// An entry that can be in several lists at once.
pub(super) trait Linked: Default {
    /// The entry's link for the list with this number.
    fn link(&mut self, list: usize) -> &mut ListLink;
}

/// A FIFO of entries of a [`BlockArray`], which uses each entry's link number `NUMBER`.
///
/// Pushing an entry that is already listed, or is not allocated, does nothing. An entry leaves only
/// from the front, so `pop` may return an entry that has been freed or reused since its push.
#[derive(Default)]
pub(super) struct IndexList<const NUMBER: usize> {
    first: ListLink,
    last: ListLink,
}

impl<const NUMBER: usize> IndexList<NUMBER> {
    pub(super) fn is_empty(&self) -> bool {
        self.first == ListLink::NONE
    }

    pub(super) fn first(&self) -> Option<usize> {
        self.first.index()
    }

    pub(super) fn last(&self) -> Option<usize> {
        self.last.index()
    }

    pub(super) fn push<H: Host, T: Linked>(&mut self, table: &mut BlockArray<H, T>, index: usize) {
        match table.get_mut(index).map(|entry| entry.link(NUMBER)) {
            Some(link) if *link == ListLink::NONE => *link = ListLink::END,
            _ => return,
        }
        let before = replace(&mut self.last, ListLink::to(index)).index();
        match before.and_then(|before| table.get_mut(before)) {
            Some(before) => *before.link(NUMBER) = self.last,
            None => self.first = self.last,
        }
    }

    pub(super) fn push_front<H: Host, T: Linked>(
        &mut self,
        table: &mut BlockArray<H, T>,
        index: usize,
    ) {
        if self.is_empty() {
            return self.push(table, index);
        }
        let link = table.get_mut(index).map(|entry| entry.link(NUMBER));
        if let Some(link) = link.filter(|link| **link == ListLink::NONE) {
            *link = replace(&mut self.first, ListLink::to(index));
        }
    }

    pub(super) fn pop<H: Host, T: Linked>(
        &mut self,
        table: &mut BlockArray<H, T>,
    ) -> Option<usize> {
        let index = self.first()?;
        self.first = take(table.get_mut(index)?.link(NUMBER));
        if self.first == ListLink::END {
            *self = Self::default();
        }
        Some(index)
    }
}

#[cfg(test)]
mod tests;
