// SPDX-License-Identifier: GPL-2.0

//! Carries what a callback has seen to the case that waits for it.

use kernel::{
    new_condvar, new_spinlock,
    prelude::*,
    sync::{Arc, CondVar, CondVarTimeoutResult, SpinLock},
    time::msecs_to_jiffies,
};

const TIMEOUT_MS: u32 = 30_000;

/// Items in the order of their arrival. Process context.
#[pin_data]
pub(crate) struct Mailbox<T> {
    #[pin]
    items: SpinLock<KVec<T>>,
    #[pin]
    has_changed: CondVar,
}

impl<T> Mailbox<T> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let items = KVec::with_capacity(64, GFP_KERNEL)?;
        let init = pin_init!(Self { items <- new_spinlock!(items), has_changed <- new_condvar!() });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// An item for which there is no room is lost, and the case that waits for it fails.
    pub(crate) fn put(&self, item: T) {
        let _lost = self.items.lock().push_within_capacity(item);
        self.has_changed.notify_all();
    }

    /// Does not wait.
    pub(crate) fn has(&self, is_wanted: impl Fn(&T) -> bool) -> bool {
        self.items.lock().iter().any(is_wanted)
    }

    /// Waits for the oldest item that is wanted. `None` after a timeout or a signal.
    pub(crate) fn take(&self, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let mut items = self.items.lock();
        let mut left = msecs_to_jiffies(TIMEOUT_MS);
        loop {
            if let Some(index) = items.iter().position(&is_wanted) {
                return items.remove(index).ok();
            }
            match self
                .has_changed
                .wait_interruptible_timeout(&mut items, left)
            {
                CondVarTimeoutResult::Woken { jiffies } => left = jiffies,
                _ => return None,
            }
        }
    }
}
