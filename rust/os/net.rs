// SPDX-License-Identifier: GPL-2.0

//! Network namespaces.

use crate::bindings;
use core::ptr::NonNull;

/// A namespace's cookie, which identifies the namespace without keeping it alive. The kernel never
/// reuses a cookie.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NetId(pub(crate) u64);

impl NetId {
    /// The ID of the initial namespace.
    pub(crate) fn initial() -> Self {
        // SAFETY: `of` accepts null, for the initial namespace.
        unsafe { Self::of(core::ptr::null()) }
    }

    /// # Safety
    ///
    /// `net` must point to a namespace that has not been freed, or be null for the initial one.
    pub(crate) unsafe fn of(net: *const bindings::net) -> Self {
        // SAFETY: The caller guarantees that `net` has not been freed, and `init_net` is static.
        // The cookie does not change once the namespace has been set up.
        Self(unsafe { bindings::net_cookie(or_initial(net.cast_mut()).as_ptr()) })
    }
}

fn or_initial(net: *mut bindings::net) -> NonNull<bindings::net> {
    // SAFETY: The address of a static is not null.
    NonNull::new(net).unwrap_or(unsafe { NonNull::new_unchecked(&raw mut bindings::init_net) })
}

/// A reference to a namespace. It may be cloned and dropped in any context.
///
/// # Invariants
///
/// It owns one reference from `get_net()` or `maybe_get_net()`.
pub(crate) struct Net(NonNull<bindings::net>);

// SAFETY: Any thread may call `put_net()`.
unsafe impl Send for Net {}
// SAFETY: The methods that take `&self` only read fields that never change, or use atomic
// refcounts.
unsafe impl Sync for Net {}

impl Net {
    pub(crate) fn initial() -> Self {
        // SAFETY: `from_raw` accepts null, for the initial namespace.
        unsafe { Self::from_raw(core::ptr::null_mut()) }
    }

    /// Takes a new reference.
    ///
    /// # Safety
    ///
    /// The caller must hold a reference to `net`, or pass null for the initial namespace.
    pub(crate) unsafe fn from_raw(net: *mut bindings::net) -> Self {
        let net = or_initial(net);
        // SAFETY: The refcount is not 0, because the caller holds a reference or this is
        // `init_net`.
        unsafe { bindings::get_net(net.as_ptr()) };
        // INVARIANT: `get_net()` has just taken the reference.
        Self(net)
    }

    /// Takes a new reference, unless the namespace is being dismantled or gone.
    pub(crate) fn find(id: NetId) -> Option<Self> {
        // SAFETY: The helper takes any cookie, and searches the list of namespaces under RCU.
        // INVARIANT: The helper returns a namespace only if it has taken a reference.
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

    /// Whether no process, file descriptor or mount refers to the namespace any more, so that only
    /// references inside the kernel keep it alive.
    pub(crate) fn is_deleted(&self) -> bool {
        // SAFETY: The namespace is alive by the type invariant.
        !unsafe { bindings::net_is_active(self.as_ptr()) }
    }

    /// Whether the namespace belongs to the initial user namespace, and so was made by the
    /// machine's admin and not by an unprivileged user.
    pub(crate) fn is_trusted(&self) -> bool {
        // SAFETY: The namespace is alive by the type invariant, and its owner never changes.
        unsafe { bindings::net_has_initial_owner(self.as_ptr()) }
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
        // SAFETY: This drops the reference that `self` owns by the type invariant.
        unsafe { bindings::put_net(self.as_ptr()) }
    }
}
