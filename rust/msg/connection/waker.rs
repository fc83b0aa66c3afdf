// SPDX-License-Identifier: GPL-2.0

//! Waking a connection's present owner: first its connector, and then its queue.

use crate::{os::work::Wake, rdma::Waker};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed, Release},
        Arc, ArcBorrow, SpinLockIrq,
    },
};

/// Forwards a connection's wake-ups to its owner. There is one for each connection, and it may be
/// notified in any context.
///
/// The waker and its owner hold each other, so the connection's queue must clear the owner when it
/// ends.
#[pin_data]
pub(crate) struct ConnectionWaker {
    /// The connection, its path or the policy may have an event. A queue that is busy with
    /// completions checks for such events only if this is set.
    is_pending: Atomic<bool>,
    #[pin]
    owner: SpinLockIrq<Option<Waker>>,
}

impl ConnectionWaker {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let init =
            pin_init!(Self { is_pending: Atomic::new(false), owner <- new_spinlock_irq!(None) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(crate) fn set_owner(&self, owner: Option<Waker>) {
        // The previous owner is dropped after the lock is released.
        let _previous = core::mem::replace(&mut *self.owner.lock(), owner);
    }

    pub(crate) fn notify(&self) {
        self.is_pending.store(true, Release);
        if let Some(owner) = &*self.owner.lock() {
            owner.as_arc_borrow().wake();
        }
    }

    /// Returns whether [`Self::notify`] was called since the last call.
    pub(crate) fn take_pending(&self) -> bool {
        self.is_pending.load(Relaxed) && self.is_pending.xchg(false, Full)
    }
}

impl Wake for ConnectionWaker {
    fn wake(self: ArcBorrow<'_, Self>) {
        self.notify();
    }
}
