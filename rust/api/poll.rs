// SPDX-License-Identifier: GPL-2.0

//! Waiting for a channel's data by polling.

use crate::{bindings, ChannelRef, Handler};
use core::ptr;
use kernel::{
    prelude::*,
    sync::{Arc, ArcBorrow},
};

/// Polls a channel. It is apart from the channel's owner, which a client usually keeps under a lock
/// that the callbacks take, and it may outlive the channel.
pub struct Poller<H>(Arc<ChannelRef<H>>);

/// # Safety
///
/// `done` must point to an `F` that nothing else is using.
unsafe extern "C" fn evaluate<F: FnMut() -> bool>(done: *mut c_void) -> bool {
    // SAFETY: The caller guarantees that `done` points to an `F` that nothing else is using.
    unsafe { (*done.cast::<F>())() }
}

impl<H: Handler> Poller<H> {
    /// Makes the atomic callbacks in this thread until `done` holds, for at most `max_us`, as
    /// `ferry_poll()` does. Returns whether `done` holds. `done` must not sleep.
    pub fn poll<F: FnMut() -> bool>(&self, max_us: u32, mut done: F) -> bool {
        // If the lock is held, another thread polls already, or the channel is busy with a revoke.
        let Some(_open) = self.0.is_closed.try_lock().filter(|is_closed| !**is_closed) else {
            return false;
        };
        let done = (&raw mut done).cast();
        // SAFETY: The `closed` callback has not returned, and cannot while the lock is held. Ferry
        // passes `done` only to `evaluate`, before it returns.
        unsafe { bindings::ferry_poll(self.0.raw(), max_us, Some(evaluate::<F>), done) }
    }
}

impl<H: Handler> ChannelRef<H> {
    /// Any context.
    pub fn poller(&self) -> Poller<H> {
        // SAFETY: A `ChannelRef` is in an `Arc` by its invariant, which is alive while borrowed.
        Poller(unsafe { ArcBorrow::from_raw(ptr::from_ref(self)) }.into())
    }
}
