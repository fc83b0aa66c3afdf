// SPDX-License-Identifier: GPL-2.0

//! A place in one of the kernel's notifier chains.

use crate::bindings::{self, notifier_block};
use kernel::{error::to_result, prelude::*, types::Opaque};

/// One kind of chain, and who listens to it.
///
/// # Safety
///
/// Once `unregister` has returned, the chain must not use the block.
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
    /// The arguments must be those of a call from this chain, which is the caller.
    unsafe fn notify(&self, action: c_ulong, data: *mut c_void);
}

#[repr(C)]
struct Block<C> {
    raw: Opaque<notifier_block>,
    chain: C,
}

/// # Invariants
///
/// The block is registered with its chain.
pub(super) struct Notifier<C: Chain>(Pin<KBox<Block<C>>>);

// SAFETY: Any thread may unregister.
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
        // INVARIANT: It has just been registered.
        Ok(Self(block))
    }

    fn as_ptr(block: &Block<C>) -> *mut notifier_block {
        core::ptr::from_ref(block).cast_mut().cast()
    }

    /// # Safety
    ///
    /// Only for the chain to call, with the block of a `Self`.
    unsafe extern "C" fn call(
        raw: *mut notifier_block,
        action: c_ulong,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: The C structure is first in its `Block`, and the chain is calling.
        unsafe { (*raw.cast::<Block<C>>()).chain.notify(action, data) };
        bindings::NOTIFY_DONE as c_int
    }
}

impl<C: Chain> Drop for Notifier<C> {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { self.0.chain.unregister(Self::as_ptr(&self.0)) }
    }
}
