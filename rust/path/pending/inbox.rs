// SPDX-License-Identifier: GPL-2.0

//! Passing new waiters and cancellations to the engine, from any context.

use super::waiter::{Charge, Quota, Waiter};
use crate::{
    account::Account,
    os::index::{Index, Slot},
};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, SpinLockIrq},
};

#[derive(Default)]
struct InboxLists {
    /// By their IDs, and so oldest first. The engine moves each node into its own tree, and thus
    /// needs no memory to admit a waiter.
    waiters: RBTree<u64, Waiter>,
    /// The IDs of waiters whose handles have been dropped.
    cancelled: Index<()>,
    /// The module is being unloaded.
    is_closed: bool,
}

/// The path service has one. Callers cannot take the engine's mutex, so they take this spinlock.
#[pin_data]
pub(crate) struct Inbox {
    #[pin]
    lists: SpinLockIrq<InboxLists>,
}

impl Inbox {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let init = pin_init!(Self { lists <- new_spinlock_irq!(InboxLists::default()) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Charges a new waiter to its namespace, or fails with `EBUSY`.
    pub(super) fn charge(&self, account: Arc<Account>, quota: Quota) -> Result<Charge> {
        // An account checks its limit and then counts, so those who charge it must share a lock.
        let _lists = self.lists.lock();
        Charge::new(account, quota)
    }

    pub(super) fn add(&self, waiter: RBTreeNode<u64, Waiter>) -> Result {
        let mut lists = self.lists.lock();
        if lists.is_closed {
            return Err(ENODEV);
        }
        lists.waiters.insert(waiter);
        Ok(())
    }

    pub(super) fn cancel(&self, id: u64, memory: Slot<()>) {
        self.lists.lock().cancelled.insert((), id, memory);
    }

    pub(super) fn take_waiter(&self) -> Option<(u64, RBTreeNode<u64, Waiter>)> {
        let mut lists = self.lists.lock();
        let cursor = lists.waiters.cursor_front_mut()?;
        Some((*cursor.current().0, cursor.remove_current().1))
    }

    pub(super) fn take_cancelled(&self) -> Option<u64> {
        let mut lists = self.lists.lock();
        let ((), id) = lists.cancelled.first()?;
        lists.cancelled.remove((), id);
        Some(id)
    }

    /// Has every later query fail with `ENODEV`.
    pub(crate) fn close(&self) {
        self.lists.lock().is_closed = true;
    }

    /// Drops what the engine has not taken. A waiter's waker may refer to the service.
    pub(crate) fn clear(&self) {
        let _lists = core::mem::take(&mut *self.lists.lock());
    }
}
