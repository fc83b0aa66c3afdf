// SPDX-License-Identifier: GPL-2.0

//! Watching the routes, rules and next hops of a namespace.
//!
//! The changes come from rtnetlink's broadcasts. A FIB notifier is not used because it would be
//! shown the whole table first, and cannot be registered at all while a large table keeps changing.
//! Each message is handled in its sender's context, so a change is known by the time that `ip
//! route` returns.

use super::{net::Net, socket::Socket};
use crate::{bindings, proto::path::routes};
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{Arc, ArcBorrow},
};

/// The limit of the socket's receive queue. Messages leave the queue as they arrive, so it only has
/// to hold one message from each CPU.
const QUEUE_BYTES: i32 = 16 << 20;

/// What a [`RouteWatch`] calls, in the context of whoever changed the routes. Neither method may
/// sleep.
pub(crate) trait RouteListener: Send + Sync {
    /// Routes have changed, or are about to.
    fn routes_change(self: ArcBorrow<'_, Self>, change: routes::Change);

    /// Messages have been lost. No more come until [`RouteWatch::resume`] is called.
    fn messages_lost(self: ArcBorrow<'_, Self>);
}

/// Watches the routes of one namespace, without keeping the namespace alive.
/// [`Routes`](super::net_events::Routes) owns every watch.
///
/// # Invariants
///
/// - The socket's user data points to `_listener`, which is dropped after the socket.
/// - The socket is connected to the kernel and sends nothing, so only broadcasts reach it.
///   `netlink_release()` waits for the broadcasts in progress, so no callback outlasts the socket.
pub(super) struct RouteWatch {
    socket: Socket,
    _listener: Pin<KBox<Arc<dyn RouteListener>>>,
}

impl RouteWatch {
    /// # Safety
    ///
    /// The result must be dropped before the namespace's netlink state is torn down, which is to
    /// say no later than in this module's pernet `exit`.
    pub(super) unsafe fn new(net: &Net, listener: Arc<dyn RouteListener>) -> Result<Self> {
        let listener = Pin::from(KBox::new(listener, GFP_KERNEL)?);
        let context = ptr::from_ref::<Arc<dyn RouteListener>>(&listener).cast_mut();
        let socket = Socket::new(net.clone(), bindings::AF_NETLINK, bindings::NETLINK_ROUTE)?;
        // SAFETY: The watch owns the socket, and the caller guarantees to drop the watch in time.
        let socket = unsafe { socket.without_namespace() };
        let this = Self {
            socket,
            _listener: listener,
        };
        let raw = this.socket.as_ptr();
        // INVARIANT: `netlink_prepare` sets the user data, and connects the socket.
        // SAFETY: `raw` is a new netlink socket, which no broadcast reaches until it joins the
        // groups in the last step. `context` stays valid until the socket has been released.
        unsafe {
            let on_data = Self::on_data_ready;
            let status = bindings::netlink_prepare(raw, Some(on_data), context.cast(), QUEUE_BYTES);
            to_result(status)?;
            bindings::netlink_on_loss(raw, Some(Self::on_loss));
            to_result(bindings::netlink_set_groups(raw, routes::GROUPS))?;
        }
        Ok(this)
    }

    /// Makes broadcasts arrive again after a loss. Process context.
    ///
    /// Netlink marks a socket as congested when it drops a message, and clears the mark only when a
    /// receive call finds the queue empty. Any message that this call receives is discarded, so the
    /// caller must assume that more messages were lost.
    pub(super) fn resume(&self) {
        /// Enough for the pending error, and for a message from each CPU that is sending just now.
        const TRIES: usize = 8192;
        let (socket, mut byte, mut sender) = (self.socket.as_ptr(), 0u8, 0);
        for _ in 0..TRIES {
            // SAFETY: `self.socket` is a valid netlink socket. `byte` has room for the one byte
            // that is asked for, and `sender` is writable.
            let received = unsafe {
                bindings::netlink_receive(socket, (&raw mut byte).cast(), 1, &mut sender)
            };
            if received == EAGAIN.to_errno() {
                return;
            }
        }
    }

    /// # Safety
    ///
    /// `sk` must be the socket of a `RouteWatch`, and the result must be used only during the
    /// socket callback that was given `sk`.
    unsafe fn listener<'a>(sk: *mut bindings::sock) -> ArcBorrow<'a, dyn RouteListener> {
        // SAFETY: By the type invariant, the user data points to the listener, which outlives every
        // callback of the socket.
        unsafe { &*bindings::sock_user_data(sk).cast::<Arc<dyn RouteListener>>() }.as_arc_borrow()
    }

    /// # Safety
    ///
    /// Only netlink may call this, as the `sk_data_ready` of a `RouteWatch`'s socket.
    unsafe extern "C" fn on_data_ready(sk: *mut bindings::sock) {
        // SAFETY: The broadcast holds `sk` during this call, and the helper passes `sk` to
        // `on_message` before it returns.
        unsafe { bindings::netlink_drain(sk, Some(Self::on_message)) }
    }

    /// # Safety
    ///
    /// Only `netlink_drain` may call this, on behalf of [`Self::on_data_ready`].
    unsafe extern "C" fn on_message(sk: *mut bindings::sock, data: *const u8, len: usize) {
        // SAFETY: This runs inside the socket's `sk_data_ready`. `data` is the `len` bytes of a
        // buffer that the helper frees only after this call.
        let (listener, message) =
            unsafe { (Self::listener(sk), core::slice::from_raw_parts(data, len)) };
        listener.routes_change(routes::Change::of(message));
    }

    /// # Safety
    ///
    /// Only netlink may call this, as the `sk_error_report` of a `RouteWatch`'s socket.
    unsafe extern "C" fn on_loss(sk: *mut bindings::sock) {
        // SAFETY: This is a callback of the socket. Netlink reports a loss during a broadcast or
        // under `nl_table_lock`, and `netlink_release()` waits for both.
        unsafe { Self::listener(sk) }.messages_lost();
    }
}
