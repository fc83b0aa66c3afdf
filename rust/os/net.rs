// SPDX-License-Identifier: GPL-2.0

//! Network namespaces.

use crate::bindings;
use core::ptr::NonNull;

/// Names a namespace without keeping it alive. Never used for another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NetId(pub(crate) u64);

impl NetId {
    /// The initial namespace's.
    pub(crate) fn initial() -> Self {
        // SAFETY: Null stands for the initial namespace.
        unsafe { Self::of(core::ptr::null()) }
    }

    /// # Safety
    ///
    /// `net` must point to a namespace that has not been freed, or be null for the initial one.
    pub(crate) unsafe fn of(net: *const bindings::net) -> Self {
        // SAFETY: The namespace is valid, and its cookie never changes.
        Self(unsafe { (*or_initial(net.cast_mut()).as_ptr()).net_cookie })
    }
}

fn or_initial(net: *mut bindings::net) -> NonNull<bindings::net> {
    // SAFETY: The address of a static is not null.
    NonNull::new(net).unwrap_or(unsafe { NonNull::new_unchecked(&raw mut bindings::init_net) })
}

/// A reference to a namespace. Cloning and dropping it suit any context.
///
/// # Invariants
///
/// It owns one count on the namespace.
pub(crate) struct Net(NonNull<bindings::net>);

// SAFETY: The count may be given up on any thread.
unsafe impl Send for Net {}
// SAFETY: Shared access only reads what never changes, or counts atomically.
unsafe impl Sync for Net {}

impl Net {
    pub(crate) fn initial() -> Self {
        // SAFETY: Null stands for the initial namespace.
        unsafe { Self::from_raw(core::ptr::null_mut()) }
    }

    /// Takes a new reference.
    ///
    /// # Safety
    ///
    /// The caller must hold a reference to `net`, or pass null for the initial namespace.
    pub(crate) unsafe fn from_raw(net: *mut bindings::net) -> Self {
        let net = or_initial(net);
        // SAFETY: The count is not 0, by the safety requirement.
        unsafe { bindings::get_net(net.as_ptr()) };
        // INVARIANT: The count was just taken.
        Self(net)
    }

    /// Takes a new reference, unless the namespace is being dismantled or gone.
    pub(crate) fn find(id: NetId) -> Option<Self> {
        // SAFETY: No requirements.
        // INVARIANT: It returns a namespace only if it has taken a count.
        NonNull::new(unsafe { bindings::get_net_by_cookie(id.0) }).map(Self)
    }

    pub(crate) fn as_ptr(&self) -> *mut bindings::net {
        self.0.as_ptr()
    }

    pub(crate) fn id(&self) -> NetId {
        // SAFETY: The namespace is alive by the type invariant.
        unsafe { NetId::of(self.as_ptr()) }
    }

    pub(crate) fn is_initial(&self) -> bool {
        self.0 == or_initial(core::ptr::null_mut())
    }

    /// Whether no process, descriptor or mount leads to it any more, so that it would go if the
    /// kernel's own users let go.
    pub(crate) fn is_deleted(&self) -> bool {
        // SAFETY: The namespace is alive by the type invariant.
        !unsafe { bindings::net_is_active(self.as_ptr()) }
    }

    /// Whether the machine's admin owns it, rather than a user who made a user namespace.
    pub(crate) fn is_trusted(&self) -> bool {
        // SAFETY: The namespace is alive by the type invariant, and its owner never changes.
        let owner = unsafe { (*self.as_ptr()).user_ns };
        owner == &raw mut bindings::init_user_ns
    }
}

impl Clone for Net {
    fn clone(&self) -> Self {
        // SAFETY: `self` holds a reference.
        unsafe { Self::from_raw(self.as_ptr()) }
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        // SAFETY: This gives up the count of the type invariant.
        unsafe { bindings::put_net(self.as_ptr()) }
    }
}
