// SPDX-License-Identifier: GPL-2.0

//! Registration with one of the kernel's notifier chains.
//!
//! C header: [`include/linux/notifier.h`](srctree/include/linux/notifier.h)

use crate::bindings::{self, notifier_block};
use kernel::{error::to_result, prelude::*, types::Opaque};

/// One of the kernel's notifier chains, together with the listener for its events.
///
/// # Safety
///
/// Once `unregister` has returned, the chain must have finished every call through the block, and
/// must not use the block again.
pub(super) unsafe trait Chain: Send + Sync {
    /// # Safety
    ///
    /// `block` must be in no chain, and stay valid until it is unregistered.
    unsafe fn register(&self, block: *mut notifier_block) -> c_int;

    /// # Safety
    ///
    /// `block` must have been registered through `self`.
    unsafe fn unregister(&self, block: *mut notifier_block);

    /// # Safety
    ///
    /// `action` and `data` must be what this chain has passed to the calling notifier function.
    unsafe fn notify(&self, action: c_ulong, data: *mut c_void);
}

/// `raw` comes first, so that a pointer to `raw` is also a pointer to the block.
#[repr(C)]
struct Block<C> {
    raw: Opaque<notifier_block>,
    chain: C,
}

/// Stays registered with a chain until dropped. Making and dropping it may sleep.
///
/// # Invariants
///
/// The block is registered with its chain.
pub(super) struct Notifier<C: Chain>(Pin<KBox<Block<C>>>);

// SAFETY: Any thread may unregister a `notifier_block`, and a `Chain` is `Send`.
unsafe impl<C: Chain> Send for Notifier<C> {}
// SAFETY: A shared reference only gives access to the chain, which is `Sync`.
unsafe impl<C: Chain> Sync for Notifier<C> {}

impl<C: Chain> Notifier<C> {
    pub(super) fn new(chain: C) -> Result<Self> {
        let raw = Opaque::new(notifier_block {
            notifier_call: Some(Self::call),
            ..Default::default()
        });
        let block = Pin::from(KBox::new(Block { raw, chain }, GFP_KERNEL)?);
        // SAFETY: The block is new and pinned, and is unregistered before it is freed.
        to_result(unsafe { block.chain.register(Self::as_ptr(&block)) })?;
        // INVARIANT: The registration has succeeded.
        Ok(Self(block))
    }

    fn as_ptr(block: &Block<C>) -> *mut notifier_block {
        core::ptr::from_ref(block).cast_mut().cast()
    }

    /// # Safety
    ///
    /// Only the chain may call this, with the block of a `Notifier<C>`.
    unsafe extern "C" fn call(
        raw: *mut notifier_block,
        action: c_ulong,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: `raw` is the first field of a `Block<C>`, which is not freed until the chain has
        // finished its calls. `action` and `data` are the chain's.
        unsafe { (*raw.cast::<Block<C>>()).chain.notify(action, data) };
        bindings::NOTIFY_DONE as c_int
    }
}

impl<C: Chain> Drop for Notifier<C> {
    fn drop(&mut self) {
        // SAFETY: The block is registered with this chain by the type invariant.
        unsafe { self.0.chain.unregister(Self::as_ptr(&self.0)) }
    }
}
