// SPDX-License-Identifier: GPL-2.0

//! The TCP socket underneath each of Ferry's.

use super::{
    bindings::{self, ferry_sock_endpoint},
    NetRef,
};
use crate::socket::Socket;
use core::{
    marker::PhantomData,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    ptr,
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{Arc, ArcBorrow},
    types::ForeignOwnable,
};

pub(super) fn to_raw(endpoint: SocketAddr) -> ferry_sock_endpoint {
    let ip = match endpoint.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    ferry_sock_endpoint {
        address: ip.octets(),
        port: endpoint.port(),
    }
}

fn from_raw(raw: &ferry_sock_endpoint) -> SocketAddr {
    SocketAddr::new(Ipv6Addr::from(raw.address).to_canonical(), raw.port)
}

/// Whom a wake-up is for.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Wake {
    Readers = bindings::FERRY_SOCK_WAKE_READERS,
    Writers = bindings::FERRY_SOCK_WAKE_WRITERS,
    /// Those who wait in an ioctl or in `close()`. `poll()` does not notice.
    Ioctls = bindings::FERRY_SOCK_WAKE_IOCTLS,
    All = bindings::FERRY_SOCK_WAKE_ALL,
}

/// The jiffies for which a call may still sleep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Timeout(c_long);

impl Timeout {
    pub(crate) const NONE: Self = Self(0);
}

pub(crate) struct Route {
    pub(crate) source: IpAddr,
    pub(crate) has_gateway: bool,
}

/// What the TCP socket knows of itself. An IPv4 address is never mapped into IPv6.
pub(crate) struct Summary {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) state: u32,
    pub(crate) recv_queue: usize,
    pub(crate) send_queue: usize,
    pub(crate) uid: u32,
    pub(crate) inode: u64,
    pub(crate) is_ipv6: bool,
}

/// A TCP `struct sock`, which may have been closed. The methods that say so may sleep, and all
/// others are for any context but an interrupt handler.
///
/// # Invariants
///
/// The value owns a reference to the socket, which owns one to its namespace.
pub(crate) struct Sock(*mut bindings::sock);

// SAFETY: Any thread may drop the reference.
unsafe impl Send for Sock {}
// SAFETY: The helpers take the socket's lock, or read what the kernel reads without it.
unsafe impl Sync for Sock {}

impl Sock {
    /// # Safety
    ///
    /// The caller must hold a reference to `sk`, a TCP socket that holds its namespace.
    pub(super) unsafe fn new(sk: *mut bindings::sock) -> Self {
        // SAFETY: The caller's reference keeps the count above 0.
        unsafe { bindings::ferry_glue_sock_hold(sk) };
        Self(sk)
    }

    pub(crate) fn net(&self) -> NetRef {
        // SAFETY: The socket is alive, and holds its namespace.
        unsafe { NetRef::new(bindings::ferry_glue_sock_net(self.0)) }
    }

    /// Process context.
    pub(crate) fn summary(&self) -> Summary {
        let mut raw = Default::default();
        // SAFETY: The socket is alive, and the pointer is to a local.
        unsafe { bindings::ferry_glue_summarize(self.0, &mut raw) };
        Summary {
            local: from_raw(&raw.local),
            peer: from_raw(&raw.peer),
            state: raw.state,
            recv_queue: raw.recv_queue as usize,
            send_queue: raw.send_queue as usize,
            uid: raw.uid,
            inode: raw.inode,
            is_ipv6: raw.is_ipv6,
        }
    }

    pub(crate) fn options(&self) -> bindings::ferry_sock_options {
        let mut options = Default::default();
        // SAFETY: The socket is alive, and the pointer is to a local.
        unsafe { bindings::ferry_glue_options(self.0, &mut options) };
        options
    }

    /// Whether an option asks for a route, a filter or a protection that Ferry would bypass.
    pub(crate) fn needs_tcp(&self) -> bool {
        // SAFETY: The socket is alive.
        unsafe { bindings::ferry_glue_needs_tcp(self.0) }
    }

    fn timeout(&self, is_send: bool, may_block: bool) -> Timeout {
        if !may_block {
            return Timeout::NONE;
        }
        // SAFETY: The socket is alive.
        Timeout(unsafe { bindings::ferry_glue_timeout(self.0, is_send) })
    }

    pub(crate) fn send_timeout(&self, may_block: bool) -> Timeout {
        self.timeout(true, may_block)
    }

    pub(crate) fn recv_timeout(&self, may_block: bool) -> Timeout {
        self.timeout(false, may_block)
    }

    /// How long `close()` waits, if `SO_LINGER` applies. [`Timeout::NONE`] asks for a reset.
    pub(crate) fn linger(&self) -> Option<Timeout> {
        // SAFETY: The socket is alive.
        let jiffies = unsafe { bindings::ferry_glue_linger(self.0) };
        (jiffies >= 0).then_some(Timeout(jiffies))
    }

    /// Whether `SO_ERROR` has an error, or the error queue has a message.
    pub(crate) fn polls_error(&self) -> bool {
        // SAFETY: The socket is alive.
        unsafe { bindings::ferry_glue_has_error(self.0) }
    }

    /// Reads and clears `SO_ERROR`.
    pub(crate) fn take_error(&self) -> Result {
        // SAFETY: The socket is alive.
        to_result(unsafe { bindings::ferry_glue_take_error(self.0) })
    }

    pub(crate) fn set_error(&self, error: Error) {
        // SAFETY: The socket is alive.
        unsafe { bindings::ferry_glue_set_error(self.0, error.to_errno()) }
    }

    pub(crate) fn wake(&self, whom: Wake) {
        // SAFETY: The socket is alive. The helper finds the wait queue under RCU.
        unsafe { bindings::ferry_glue_wake(self.0, whom as u32) }
    }

    /// Whether TCP has made the connection that it was last asked for.
    pub(crate) fn tcp_has_connected(&self) -> bool {
        // SAFETY: The socket is alive.
        unsafe { bindings::ferry_glue_tcp_has_connected(self.0) }
    }

    /// Whether TCP's `accept()` would return a connection or an error.
    pub(crate) fn tcp_may_accept(&self) -> bool {
        // SAFETY: The socket is alive.
        unsafe { bindings::ferry_glue_tcp_may_accept(self.0) }
    }

    /// The route that TCP would use. Fails with `EOPNOTSUPP` if IPsec protects it. May sleep.
    pub(crate) fn route(&self, from: SocketAddr, to: SocketAddr) -> Result<Route> {
        if from.is_ipv4() != to.is_ipv4() && !from.ip().is_unspecified() {
            return Err(ENETUNREACH);
        }
        let mut from = to_raw(from);
        let mut has_gateway = false;
        // SAFETY: The socket is alive, and the other pointers are to locals.
        to_result(unsafe {
            bindings::ferry_glue_route(self.0, &to_raw(to), &mut from, &mut has_gateway)
        })?;
        Ok(Route {
            source: from_raw(&from).ip(),
            has_gateway,
        })
    }

    /// Has TCP start to connect, or with an error, report that connecting has failed. May sleep.
    pub(crate) fn fall_back(&self, to: Result<SocketAddr>) {
        let raw = to.map(to_raw).unwrap_or_default();
        let error = to.err().map_or(0, Error::to_errno);
        // SAFETY: The socket is alive. The helper does nothing if the socket has been closed.
        unsafe { bindings::ferry_glue_fall_back(self.0, &raw, error) }
    }

    /// Undoes [`OpenSocket::reserve_port`], unless TCP has started to use the port. May sleep.
    pub(crate) fn release_port(&self) {
        // SAFETY: The socket is alive. The helper does nothing if the socket has been closed.
        unsafe { bindings::ferry_glue_release_port(self.0) }
    }
}

impl Clone for Sock {
    fn clone(&self) -> Self {
        // SAFETY: `self` holds a reference.
        unsafe { Self::new(self.0) }
    }
}

impl Drop for Sock {
    fn drop(&mut self) {
        // SAFETY: This drops the reference that `self` owns.
        unsafe { bindings::ferry_glue_sock_put(self.0) }
    }
}

/// The address that `connect()` was given, in kernel memory.
///
/// # Invariants
///
/// The pointer is valid for `len` bytes during `'a`.
#[derive(Clone, Copy)]
pub(crate) struct Address<'a> {
    pub(super) raw: *mut c_void,
    pub(super) len: c_int,
    pub(super) call: PhantomData<&'a ()>,
}

/// The `struct socket` of a system call that is running.
///
/// # Invariants
///
/// During `'a` the socket has this module's operations, and an open TCP socket `sk`.
#[derive(Clone, Copy)]
pub(crate) struct OpenSocket<'a>(
    pub(super) *mut bindings::socket,
    pub(super) PhantomData<&'a ()>,
);

/// # Safety
///
/// `condition` must point to an `F` that nothing else is using.
pub(super) unsafe extern "C" fn evaluate<F: FnMut() -> bool>(condition: *mut c_void) -> bool {
    // SAFETY: The caller guarantees that `condition` points to an `F` that nothing else is using.
    unsafe { (*condition.cast::<F>())() }
}

impl OpenSocket<'_> {
    fn wait_as<F: FnMut() -> bool>(
        self,
        is_exclusive: bool,
        timeout: &mut Timeout,
        mut done: F,
    ) -> Result {
        let data = (&raw mut done).cast();
        // SAFETY: The socket is open. The helper passes `done` only to `evaluate`, before it
        // returns.
        to_result(unsafe {
            bindings::ferry_glue_wait(
                self.0,
                &mut timeout.0,
                is_exclusive,
                Some(evaluate::<F>),
                data,
            )
        })
    }

    /// Sleeps until `done` holds, which must not sleep itself. Fails with `EAGAIN` when the time is
    /// up, and as TCP does on a signal.
    pub(crate) fn wait(self, timeout: &mut Timeout, done: impl FnMut() -> bool) -> Result {
        self.wait_as(false, timeout, done)
    }

    /// [`Self::wait`] with no timeout.
    pub(crate) fn wait_forever(self, done: impl FnMut() -> bool) -> Result {
        self.wait(&mut Timeout(c_long::MAX), done)
    }

    /// As [`Self::wait`], but [`Wake::Readers`] wakes only one of those who wait in this way.
    pub(crate) fn wait_in_turn(self, timeout: &mut Timeout, done: impl FnMut() -> bool) -> Result {
        self.wait_as(true, timeout, done)
    }

    /// Calls `f`, and meanwhile has the socket's wake-ups end any interruptible sleep.
    pub(crate) fn wakeable<F: FnMut() -> bool>(self, mut f: F) -> bool {
        // SAFETY: The socket is open. The helper passes `f` only to `evaluate`, before it returns.
        unsafe {
            bindings::ferry_glue_call_wakeable(self.0, Some(evaluate::<F>), (&raw mut f).cast())
        }
    }

    /// Whether TCP's `connect()` would start a connection.
    pub(crate) fn is_fresh(self) -> bool {
        // SAFETY: The socket is open.
        unsafe { bindings::ferry_glue_is_fresh(self.0) }
    }

    /// `None` for `AF_UNSPEC`, which asks to disconnect.
    pub(crate) fn parse(self, address: Address<'_>) -> Result<Option<SocketAddr>> {
        let mut raw = Default::default();
        // SAFETY: The socket is open, and the address is valid for its length.
        let status =
            unsafe { bindings::ferry_glue_parse((*self.0).sk, address.raw, address.len, &mut raw) };
        match to_result(status) {
            Err(ECONNRESET) => Ok(None),
            result => result.map(|()| Some(from_raw(&raw))),
        }
    }

    /// The socket's port, which TCP chooses and reserves unless the program has bound one.
    pub(crate) fn reserve_port(self) -> Result<u16> {
        // SAFETY: The socket is open.
        let port = unsafe { bindings::ferry_glue_reserve_port((*self.0).sk) };
        to_result(port).map(|()| port as u16)
    }

    /// Whether the `connect()` hooks of the socket's cgroup allow `address` as it is.
    pub(crate) fn hooks_allow(self, address: Address<'_>) -> bool {
        // SAFETY: The socket is open, and the address is valid for its length.
        unsafe { bindings::ferry_glue_hooks_allow(self.0, address.raw, address.len) }
    }

    pub(crate) fn tcp_connect(self, address: Address<'_>, may_block: bool) -> Result {
        // SAFETY: The socket is open, and the address is valid for its length.
        to_result(unsafe {
            bindings::ferry_glue_tcp_connect(self.0, address.raw, address.len, may_block)
        })
    }

    pub(crate) fn tcp_listen(self, backlog: i32) -> Result {
        // SAFETY: The socket is open.
        to_result(unsafe { bindings::ferry_glue_tcp_listen(self.0, backlog) })
    }

    pub(crate) fn tcp_shutdown(self, how: i32) -> Result {
        // SAFETY: The socket is open.
        to_result(unsafe { bindings::ferry_glue_tcp_shutdown(self.0, how) })
    }

    pub(crate) fn tcp_poll(self) -> u32 {
        // SAFETY: The socket is open.
        unsafe { bindings::ferry_glue_tcp_poll(self.0) }
    }
}

/// The socket that a running `accept()` returns.
///
/// # Invariants
///
/// During `'a`, `listener` is open, and `child` has this module's operations. `child` has no TCP
/// socket while `is_empty`.
pub(crate) struct Child<'a> {
    pub(super) listener: OpenSocket<'a>,
    pub(super) child: *mut bindings::socket,
    pub(super) is_empty: bool,
}

impl Child<'_> {
    /// Fills the child with a TCP socket from `make`, and gives that a state.
    fn fill(
        &mut self,
        make: unsafe extern "C" fn(*mut bindings::socket, *mut bindings::socket) -> c_int,
    ) -> Result<Arc<Socket>> {
        if !self.is_empty {
            return Err(EINVAL);
        }
        // SAFETY: Both callers pass a helper that takes an open listener and an empty child.
        to_result(unsafe { make(self.listener.0, self.child) })?;
        self.is_empty = false;
        let mut state = ptr::null_mut();
        // SAFETY: The child has a TCP socket with no state. On success, `state` is from
        // `ferry_sock_new`, and the child holds its reference.
        let socket: ArcBorrow<'_, Socket> = unsafe {
            to_result(bindings::ferry_glue_adopt(self.child, &mut state))?;
            <Arc<Socket> as ForeignOwnable>::borrow(state)
        };
        Ok(socket.into())
    }

    /// Takes a connection from TCP's queue, or fails with `EAGAIN`.
    pub(crate) fn accept_from_tcp(&mut self) -> Result<Arc<Socket>> {
        self.fill(bindings::ferry_glue_tcp_accept)
    }

    /// Makes a socket with the listener's options, for a connection that came over Ferry.
    pub(crate) fn make_closed(&mut self) -> Result<Arc<Socket>> {
        self.fill(bindings::ferry_glue_make_child)
    }
}
