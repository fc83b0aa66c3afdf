// SPDX-License-Identifier: GPL-2.0

//! A queue of boxes that link to each other, so that queueing never allocates.

use core::mem::take;
use kernel::prelude::*;

/// An item with room for a link to another.
pub(crate) trait Linked: Sized {
    fn link(&mut self) -> &mut Option<KBox<Self>>;
}

/// Two stacks, so that each operation takes constant time on average.
pub(crate) struct Fifo<T: Linked> {
    /// The items to be popped next, starting with the oldest.
    front: Option<KBox<T>>,
    /// The items that were pushed since `front` was last filled, starting with the newest.
    back: Option<KBox<T>>,
}

impl<T: Linked> Default for Fifo<T> {
    fn default() -> Self {
        Self {
            front: None,
            back: None,
        }
    }
}

fn push_onto<T: Linked>(stack: &mut Option<KBox<T>>, mut item: KBox<T>) {
    *item.link() = stack.take();
    *stack = Some(item);
}

fn pop_from<T: Linked>(stack: &mut Option<KBox<T>>) -> Option<KBox<T>> {
    let mut item = stack.take()?;
    *stack = item.link().take();
    Some(item)
}

impl<T: Linked> Fifo<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.front.is_none() && self.back.is_none()
    }

    pub(crate) fn push(&mut self, item: KBox<T>) {
        push_onto(&mut self.back, item);
    }

    /// Undoes a [`Self::pop`].
    pub(crate) fn unpop(&mut self, item: KBox<T>) {
        push_onto(&mut self.front, item);
    }

    pub(crate) fn pop(&mut self) -> Option<KBox<T>> {
        if self.front.is_none() {
            while let Some(item) = pop_from(&mut self.back) {
                push_onto(&mut self.front, item);
            }
        }
        pop_from(&mut self.front)
    }

    /// The item that was pushed last. A `pop` since then may hide it.
    pub(crate) fn newest(&mut self) -> Option<&mut T> {
        self.back.as_deref_mut()
    }

    /// Calls `visit` with each item, oldest first, until that returns false.
    pub(crate) fn visit(&mut self, mut visit: impl FnMut(&T) -> bool) {
        let mut seen = None;
        while let Some(item) = self.pop() {
            let goes_on = visit(&item);
            push_onto(&mut seen, item);
            if !goes_on {
                break;
            }
        }
        while let Some(item) = pop_from(&mut seen) {
            self.unpop(item);
        }
    }

    /// Moves all of `other` behind this queue's items.
    pub(crate) fn append(&mut self, other: &mut Self) {
        if self.is_empty() {
            *self = take(other);
        }
        while let Some(item) = other.pop() {
            self.push(item);
        }
    }
}

impl<T: Linked> Drop for Fifo<T> {
    /// The items' own drop would recurse once for each.
    fn drop(&mut self) {
        while pop_from(&mut self.front)
            .or_else(|| pop_from(&mut self.back))
            .is_some()
        {}
    }
}
