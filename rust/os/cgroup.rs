// SPDX-License-Identifier: GPL-2.0

//! Charging memory to a namespace's cgroup, whichever task allocates it.

use super::net::Net;
use crate::bindings;
use core::{marker::PhantomData, ptr};
use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Full},
    types::NotThreadSafe,
};

/// A memory cgroup, or until one has been found nobody. It may be dropped in any context.
///
/// # Invariants
///
/// The pointer is null, or owns a reference and never changes again.
pub(crate) struct Cgroup(Atomic<*mut c_void>);

impl Cgroup {
    pub(crate) fn none() -> Self {
        Self(Atomic::new(ptr::null_mut()))
    }

    pub(crate) fn is_known(&self) -> bool {
        !self.0.load(Acquire).is_null()
    }

    /// Takes that of the oldest process in `net` that has one. It looks at every process.
    pub(crate) fn adopt(&self, net: &Net) {
        // SAFETY: The helper only compares the namespace's address.
        let found = unsafe { bindings::memcg_of_net(net.as_ptr()) };
        // INVARIANT: Only a null pointer is replaced, and the helper has taken the reference.
        if self.0.cmpxchg(ptr::null_mut(), found, Full).is_err() {
            // SAFETY: The pointer is null, or has a reference that nothing has kept.
            unsafe { bindings::memcg_put(found) };
        }
    }

    /// Pays for the task's accounted allocations until the result is dropped. For process context.
    pub(crate) fn pay(&self) -> Paying<'_> {
        // SAFETY: The result borrows `self`, whose reference keeps the cgroup.
        let previous = unsafe { bindings::memcg_enter(self.0.load(Acquire)) };
        Paying(previous, PhantomData, NotThreadSafe)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // SAFETY: This gives up the reference of the invariant, and the helper takes null.
        unsafe { bindings::memcg_put(*self.0.get_mut()) }
    }
}

/// See [`Cgroup::pay`]. Keep it in a local variable, so that nested ones end in order.
pub(crate) struct Paying<'a>(*mut c_void, PhantomData<&'a Cgroup>, NotThreadSafe);

impl Drop for Paying<'_> {
    fn drop(&mut self) {
        // SAFETY: This is the task that entered, and whoever set the previous cgroup still holds it.
        unsafe { bindings::memcg_leave(self.0) }
    }
}
