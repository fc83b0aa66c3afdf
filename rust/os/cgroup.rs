// SPDX-License-Identifier: GPL-2.0

//! Charging memory to a namespace's or a channel's cgroup, whichever task allocates it.

use super::net::Net;
use crate::bindings;
use core::{marker::PhantomData, ptr};
use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Full},
    types::NotThreadSafe,
};

/// A reference to the memory cgroup that pays for a namespace or a channel. Until that cgroup is
/// known, nobody is charged. It may be dropped in any context.
///
/// # Invariants
///
/// The pointer is null, or owns a reference to a `mem_cgroup` and never changes again.
pub(crate) struct Cgroup(Atomic<*mut c_void>);

impl Cgroup {
    pub(crate) fn none() -> Self {
        Self(Atomic::new(ptr::null_mut()))
    }

    pub(crate) fn is_known(&self) -> bool {
        !self.0.load(Acquire).is_null()
    }

    /// Takes the cgroup of the oldest process in `net` that is not in the root cgroup, unless a
    /// cgroup is known already. This scans every process of the machine.
    pub(crate) fn find_in(&self, net: &Net) {
        // SAFETY: The helper only compares the namespace's address.
        let found = unsafe { bindings::memcg_of_net(net.as_ptr()) };
        // INVARIANT: The helper has returned null, or has taken the reference.
        self.set_if_unknown(Self(Atomic::new(found)));
    }

    /// Takes a reference to a cgroup. Any context.
    ///
    /// # Safety
    ///
    /// `memcg` must be null, or a `mem_cgroup` to which the caller holds a reference.
    pub(crate) unsafe fn from_raw(memcg: *mut c_void) -> Self {
        // SAFETY: The helper accepts null, and the caller's reference keeps any other cgroup alive.
        unsafe { bindings::memcg_get(memcg) };
        // INVARIANT: The helper has taken the reference.
        Self(Atomic::new(memcg))
    }

    /// Takes the cgroup of `other`, unless a cgroup is known already. Any context.
    pub(crate) fn set_if_unknown(&self, mut other: Self) {
        let memcg = other.0.get_mut();
        // INVARIANT: Only a null pointer is replaced, and `other` gives its reference up.
        if self.0.cmpxchg(ptr::null_mut(), *memcg, Full).is_ok() {
            *memcg = ptr::null_mut();
        }
    }

    /// Charges the current task's `__GFP_ACCOUNT` allocations to this cgroup, until the result is
    /// dropped. Process context.
    pub(crate) fn charge_allocations(&self) -> ChargeScope<'_> {
        // SAFETY: The pointer is null, which the helper accepts, or is kept alive by `self`. The
        // result borrows `self`, and ends the task's use of the pointer when dropped.
        let previous = unsafe { bindings::memcg_enter(self.0.load(Acquire)) };
        ChargeScope(previous, PhantomData, NotThreadSafe)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // SAFETY: The pointer is null, which the helper accepts, or owns a reference by the type
        // invariant.
        unsafe { bindings::memcg_put(*self.0.get_mut()) }
    }
}

/// The scope of [`Cgroup::charge_allocations`]. It holds the task's previous active cgroup, which
/// its drop restores.
///
/// Keep it in a local variable and never leak it. Nested scopes must end in reverse order, or the
/// task is left with a pointer to a cgroup that may be freed.
pub(crate) struct ChargeScope<'a>(*mut c_void, PhantomData<&'a Cgroup>, NotThreadSafe);

impl Drop for ChargeScope<'_> {
    fn drop(&mut self) {
        // SAFETY: The type is not `Send`, so this is the task that called `charge_allocations`.
        // Scopes nest, so whoever set the previous cgroup still holds a reference to it.
        unsafe { bindings::memcg_leave(self.0) }
    }
}
