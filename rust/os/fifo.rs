// SPDX-License-Identifier: GPL-2.0

//! A first-in, first-out list. The `kernel` crate has no `VecDeque`.

use kernel::prelude::*;

/// Two stacks, so that each operation takes constant time on average. Process context.
pub(crate) struct Fifo<T> {
    /// The items to be popped next, with the oldest last.
    front: KVVec<T>,
    /// The items that were pushed since `front` was last filled, with the oldest first.
    back: KVVec<T>,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self {
            front: KVVec::new(),
            back: KVVec::new(),
        }
    }
}

impl<T> Fifo<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.front.is_empty() && self.back.is_empty()
    }

    pub(crate) fn push(&mut self, item: T) -> Result {
        Ok(self.back.push(item, GFP_KERNEL)?)
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        if self.front.is_empty() {
            self.front = core::mem::take(&mut self.back);
            self.front.reverse();
        }
        self.front.pop()
    }
}
