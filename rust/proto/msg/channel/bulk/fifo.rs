// SPDX-License-Identifier: GPL-2.0

//! A first-in, first-out list of fixed capacity.

use crate::proto::msg::{Error, Host};

/// Holds items in the order of their arrival.
///
/// Each item has a *position*: a wrapping count of the items pushed before it. An item keeps its
/// position while earlier items are popped, so a device's completion can name the item by it.
pub(super) struct ArrayFifo<H: Host, T> {
    /// The length is 0 or a power of two.
    items: H::Array<Option<T>>,
    head: u16,
    tail: u16,
}

impl_default!(ArrayFifo<H, T>: items, head, tail);

impl<H: Host, T> ArrayFifo<H, T> {
    /// Allocates room for at least `capacity` items.
    pub(super) fn new(capacity: usize) -> Result<Self, Error> {
        Ok(Self {
            items: H::alloc_array(capacity.next_power_of_two(), || None)?,
            ..Self::default()
        })
    }

    pub(super) fn len(&self) -> u16 {
        self.tail.wrapping_sub(self.head)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// The position of the oldest item.
    pub(super) fn head(&self) -> u16 {
        self.head
    }

    /// The position that the next item will have.
    pub(super) fn tail(&self) -> u16 {
        self.tail
    }

    fn index(&self, position: u16) -> usize {
        usize::from(position) & self.items.len().wrapping_sub(1)
    }

    pub(super) fn get(&self, position: u16) -> Option<&T> {
        self.items.get(self.index(position))?.as_ref()
    }

    pub(super) fn get_mut(&mut self, position: u16) -> Option<&mut T> {
        let index = self.index(position);
        self.items.get_mut(index)?.as_mut()
    }

    pub(super) fn front(&self) -> Option<&T> {
        self.get(self.head)
    }

    pub(super) fn back_mut(&mut self) -> Option<&mut T> {
        self.get_mut(self.tail.wrapping_sub(1))
    }

    pub(super) fn unordered(&self) -> impl Iterator<Item = &T> {
        self.items.iter().flatten()
    }

    pub(super) fn unordered_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.items.iter_mut().flatten()
    }

    /// Adds an item, or drops it and returns `None` if the list is full.
    pub(super) fn push(&mut self, item: T) -> Option<&mut T> {
        let index = self.index(self.tail);
        let free = self.items.get_mut(index).filter(|item| item.is_none())?;
        self.tail = self.tail.wrapping_add(1);
        Some(free.insert(item))
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let index = self.index(self.head);
        let item = self.items.get_mut(index)?.take()?;
        self.head = self.head.wrapping_add(1);
        Some(item)
    }
}
