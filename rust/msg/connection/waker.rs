// SPDX-License-Identifier: GPL-2.0

//! Waking whoever has a connection now: first what sets it up, and then its queue.

use crate::{os::work::Wake, rdma::Waker};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed, Release},
        Arc, ArcBorrow, SpinLockIrq,
    },
};

/// One for each connection. Its last owner has to redirect it to nobody.
#[pin_data]
pub(crate) struct ConnectionWaker {
    /// There may be news of the connection, its path or the policy, which traffic does not look for.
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
        let _previous = core::mem::replace(&mut *self.owner.lock(), owner);
    }

    pub(crate) fn notify(&self) {
        self.is_pending.store(true, Release);
        if let Some(owner) = &*self.owner.lock() {
            owner.as_arc_borrow().wake();
        }
    }

    pub(crate) fn take_pending(&self) -> bool {
        self.is_pending.load(Relaxed) && self.is_pending.xchg(false, Full)
    }
}

impl Wake for ConnectionWaker {
    fn wake(self: ArcBorrow<'_, Self>) {
        self.notify();
    }
}
