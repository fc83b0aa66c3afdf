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
pub(crate) struct Relay {
    /// There may be news of the connection, its path or the policy, which traffic does not look for.
    has_news: Atomic<bool>,
    #[pin]
    owner: SpinLockIrq<Option<Waker>>,
}

impl Relay {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let init =
            pin_init!(Self { has_news: Atomic::new(false), owner <- new_spinlock_irq!(None) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(crate) fn redirect(&self, owner: Option<Waker>) {
        let _previous = core::mem::replace(&mut *self.owner.lock(), owner);
    }

    pub(crate) fn alert(&self) {
        self.has_news.store(true, Release);
        if let Some(owner) = &*self.owner.lock() {
            owner.as_arc_borrow().wake();
        }
    }

    pub(crate) fn take_news(&self) -> bool {
        self.has_news.load(Relaxed) && self.has_news.xchg(false, Full)
    }
}

impl Wake for Relay {
    fn wake(self: ArcBorrow<'_, Self>) {
        self.alert();
    }
}
