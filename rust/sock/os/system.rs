// SPDX-License-Identifier: GPL-2.0

//! What the sockets need from other subsystems: namespaces, cgroups, eventfds, users and waits.

use super::{
    bindings,
    sock::{evaluate, to_raw},
};
use core::{net::SocketAddr, ptr};
use ferry::{ChannelRef, Handler, Net};
use kernel::{
    error::{from_err_ptr, to_result},
    iov::IovIterSource,
    prelude::*,
};

pub(crate) fn parameters() -> bindings::ferry_sock_parameters {
    let mut parameters = Default::default();
    // SAFETY: The pointer is to a local.
    unsafe { bindings::ferry_glue_parameters(&mut parameters) };
    parameters
}

/// The user whose limits apply to the current task. The host's root has none.
pub(crate) fn limited_user() -> Option<u32> {
    // SAFETY: The helper only reads the current task's credentials.
    unsafe { bindings::ferry_glue_limited_user() }
        .try_into()
        .ok()
}

/// Appends `len` bytes from a program to the spare capacity of `bytes`, without zeroing that first.
pub(crate) fn append_from(
    bytes: &mut KVVec<u8>,
    data: &mut IovIterSource<'_>,
    len: usize,
) -> Result {
    let room = bytes.spare_capacity_mut().get_mut(..len).ok_or(EINVAL)?;
    let copied = data.copy_from_iter_raw(room).len();
    if copied < len {
        // SAFETY: The copy has just advanced the iterator by this much.
        unsafe { data.revert(copied) };
        return Err(EFAULT);
    }
    // SAFETY: The copy has initialised `len` bytes of the spare capacity.
    unsafe { bytes.inc_len(len) };
    Ok(())
}

/// Fills `bytes` from a program, and passes them to `take`. Unless both succeed, this returns false
/// and puts the bytes back into `data`.
pub(crate) fn try_copy_from(
    bytes: &mut [u8],
    data: &mut IovIterSource<'_>,
    take: impl FnOnce(&[u8]) -> bool,
) -> bool {
    let copied = data.copy_from_iter(bytes);
    let is_taken = copied == bytes.len() && take(bytes);
    if !is_taken {
        // SAFETY: The copy has just advanced the iterator by this much.
        unsafe { data.revert(copied) };
    }
    is_taken
}

/// Sleeps until `done` holds, which must not sleep itself. Only a fatal signal is an error.
pub(crate) fn wait_killable<T, F: FnMut() -> bool>(key: &T, mut done: F) -> Result {
    let (key, data) = (ptr::from_ref(key).cast_mut().cast(), (&raw mut done).cast());
    // SAFETY: The helper only hashes `key`. It passes `done` only to `evaluate`, before it returns.
    to_result(unsafe { bindings::ferry_glue_wait_killable(key, Some(evaluate::<F>), data) })
}

/// Wakes those who are in [`wait_killable`] for `key`. Any context.
pub(crate) fn wake_killable<T>(key: &T) {
    // SAFETY: The helper only hashes `key`.
    unsafe { bindings::ferry_glue_wake_killable(ptr::from_ref(key).cast_mut().cast()) }
}

/// A network namespace.
///
/// # Invariants
///
/// The value owns a reference to the namespace.
pub(crate) struct NetRef(pub(super) *mut bindings::net);

// SAFETY: Any thread may drop the reference.
unsafe impl Send for NetRef {}
// SAFETY: The methods call only functions that lock for themselves.
unsafe impl Sync for NetRef {}

impl NetRef {
    /// # Safety
    ///
    /// The caller must hold a reference to `net`.
    pub(super) unsafe fn new(net: *mut bindings::net) -> Self {
        // SAFETY: The caller's reference keeps the count above 0.
        unsafe { bindings::ferry_glue_net_get(net) };
        Self(net)
    }

    pub(crate) fn borrow(&self) -> Net<'_> {
        // SAFETY: The result borrows the reference that `self` owns.
        unsafe { Net::from_raw(self.0) }
    }

    /// Whether only the kernel itself still refers to the namespace.
    pub(crate) fn is_deleted(&self) -> bool {
        // SAFETY: The namespace is alive by the type invariant.
        !unsafe { bindings::ferry_glue_net_is_active(self.0) }
    }

    pub(crate) fn has_address(&self, endpoint: SocketAddr) -> bool {
        // SAFETY: The namespace is alive by the type invariant.
        unsafe { bindings::ferry_glue_is_local(self.0, &to_raw(endpoint)) }
    }

    /// Has `Namespace::tick` called each second, until that returns false.
    pub(crate) fn start_ticks(&self) {
        // SAFETY: The namespace is alive by the type invariant. Its work item is freed only when
        // the namespace exits or the module is unloaded, and the callers have an open socket.
        unsafe { bindings::ferry_glue_start_ticks(self.0) }
    }
}

impl Drop for NetRef {
    fn drop(&mut self) {
        // SAFETY: This drops the reference that `self` owns.
        unsafe { bindings::ferry_glue_net_put(self.0) }
    }
}

/// A memory cgroup.
///
/// # Invariants
///
/// The pointer is null, or the value owns a reference to that cgroup.
pub(crate) struct Cgroup(*mut c_void);

// SAFETY: Any thread may drop the reference.
unsafe impl Send for Cgroup {}
// SAFETY: The methods only pass the pointer to the memory controller, which locks for itself.
unsafe impl Sync for Cgroup {}

impl Cgroup {
    pub(crate) fn current() -> Self {
        // SAFETY: The helper only reads the current task.
        // INVARIANT: It returns null or a new reference.
        Self(unsafe { bindings::ferry_glue_memcg_get() })
    }

    /// Charges the accounted allocations of `f` to this cgroup. Any context.
    pub(crate) fn charging<R>(&self, f: impl FnOnce() -> R) -> R {
        // SAFETY: `self` keeps the cgroup until the previous one is restored below.
        let previous = unsafe { bindings::ferry_glue_memcg_swap(self.0) };
        let result = f();
        // SAFETY: Whoever set the previous cgroup is further up this stack, and still holds it.
        unsafe { bindings::ferry_glue_memcg_swap(previous) };
        result
    }

    /// Makes this cgroup pay for the buffers inside a channel.
    pub(crate) fn pay_for<H: Handler>(&self, channel: &ChannelRef<H>) {
        // SAFETY: The pointer is null or has a reference by the type invariant.
        unsafe { channel.charge(self.0) }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // SAFETY: The helper accepts null, and otherwise this drops the reference that `self` owns.
        unsafe { bindings::ferry_glue_memcg_put(self.0) }
    }
}

/// An eventfd. It may be signalled and dropped in any context.
///
/// # Invariants
///
/// The value owns a reference to the eventfd's context.
pub(crate) struct EventFd(*mut bindings::eventfd_ctx);

// SAFETY: Any thread may signal an eventfd, and drop the reference.
unsafe impl Send for EventFd {}

impl EventFd {
    pub(crate) fn from_fd(fd: i32) -> Result<Self> {
        // SAFETY: The helper checks the descriptor.
        // INVARIANT: It returns an error or a new reference.
        from_err_ptr(unsafe { bindings::ferry_glue_eventfd_get(fd) }).map(Self)
    }

    pub(crate) fn signal(&self) {
        // SAFETY: The context is alive by the type invariant.
        unsafe { bindings::ferry_glue_eventfd_signal(self.0) }
    }
}

impl Drop for EventFd {
    fn drop(&mut self) {
        // SAFETY: This drops the reference that `self` owns.
        unsafe { bindings::ferry_glue_eventfd_put(self.0) }
    }
}

/// Keeps the module loaded.
///
/// The last reference may be dropped in a channel's callback or in a tick. The module's code goes
/// on running then, but unloading waits for both.
pub(crate) struct ModuleRef(());

impl ModuleRef {
    /// Call this only while a socket or another `ModuleRef` has a reference.
    pub(crate) fn new() -> Self {
        // SAFETY: The module's structure is valid while its code runs.
        unsafe { bindings::ferry_glue_module_get() };
        Self(())
    }
}

impl Drop for ModuleRef {
    fn drop(&mut self) {
        // SAFETY: This drops the reference that `new` took.
        unsafe { bindings::ferry_glue_module_put() }
    }
}
