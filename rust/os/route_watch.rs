// SPDX-License-Identifier: GPL-2.0

//! News of a namespace's routes, rules and next hops.
//!
//! It comes from rtnetlink's broadcasts. A FIB notifier would be shown the whole table first, and
//! cannot be registered at all while a large table keeps changing. Each message is handled in its
//! sender's context, so a change is known by the time that `ip route` returns.

use super::{net::Net, socket::Socket};
use crate::{bindings, proto::path::routes};
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{Arc, ArcBorrow},
};

/// Messages leave the queue as they arrive, so it only has to hold one from each CPU.
const QUEUE_BYTES: i32 = 16 << 20;

/// Neither call may sleep.
pub(crate) trait RouteListener: Send + Sync {
    /// Routes have changed, or are about to.
    fn routes_change(self: ArcBorrow<'_, Self>, change: routes::Change);

    /// Messages have been lost. No more come until [`RouteWatch::resume`].
    fn messages_lost(self: ArcBorrow<'_, Self>);
}

/// Follows the routes of one namespace, without keeping it alive.
///
/// # Invariants
///
/// The socket's user data is the listener, which is dropped after it. The socket is connected to
/// the kernel, so only broadcasts reach it, and closing it waits for those.
pub(super) struct RouteWatch {
    socket: Socket,
    _listener: Pin<KBox<Arc<dyn RouteListener>>>,
}

impl RouteWatch {
    /// # Safety
    ///
    /// The result must be dropped before the namespace's own subsystems exit.
    pub(super) unsafe fn new(net: &Net, listener: Arc<dyn RouteListener>) -> Result<Self> {
        let listener = Pin::from(KBox::new(listener, GFP_KERNEL)?);
        let context = ptr::from_ref::<Arc<dyn RouteListener>>(&listener)
            .cast_mut()
            .cast();
        let socket = Socket::new(net.clone(), bindings::AF_NETLINK, bindings::NETLINK_ROUTE)?;
        // SAFETY: The caller drops the watch, and with it the socket, in time.
        let socket = unsafe { socket.without_namespace() };
        let this = Self {
            socket,
            _listener: listener,
        };
        let raw = this.socket.as_ptr();
        // INVARIANT: This sets the user data, and connects.
        // SAFETY: It is a valid netlink socket, which nothing else uses until it joins the groups.
        unsafe {
            to_result(bindings::netlink_prepare(
                raw,
                Some(Self::ready),
                context,
                QUEUE_BYTES,
            ))?;
            bindings::netlink_on_loss(raw, Some(Self::lost));
            to_result(bindings::netlink_set_groups(raw, routes::GROUPS))?;
        }
        Ok(this)
    }

    /// Ends the congestion that follows a loss, which takes an empty queue. That may cost more messages.
    pub(super) fn resume(&self) {
        /// The error, and a message from each CPU that is sending just now.
        const TRIES: usize = 8192;
        let (mut byte, mut sender) = (0u8, 0);
        for _ in 0..TRIES {
            // SAFETY: It is a valid netlink socket, and at most one byte is written.
            let received = unsafe {
                bindings::netlink_receive(
                    self.socket.as_ptr(),
                    (&raw mut byte).cast(),
                    1,
                    &mut sender,
                )
            };
            if received == EAGAIN.to_errno() {
                return;
            }
        }
    }

    /// # Safety
    ///
    /// `sk` must be the socket of a `Self`, in a call that closing the socket waits for.
    unsafe fn listener<'a>(sk: *mut bindings::sock) -> ArcBorrow<'a, dyn RouteListener> {
        // SAFETY: By the invariant, the user data is the listener and outlives the call.
        unsafe { &*bindings::sock_user_data(sk).cast::<Arc<dyn RouteListener>>() }.as_arc_borrow()
    }

    /// # Safety
    ///
    /// Only for the kernel to call, with the socket of a `Self`.
    unsafe extern "C" fn ready(sk: *mut bindings::sock) {
        // SAFETY: The socket is valid during the call, and the helper passes it on.
        unsafe { bindings::netlink_drain(sk, Some(Self::hear)) }
    }

    /// # Safety
    ///
    /// Only for the helper in [`Self::ready`] to call.
    unsafe extern "C" fn hear(sk: *mut bindings::sock, data: *const u8, len: usize) {
        // SAFETY: The helper passes our socket, and a message that it holds during the call.
        let (listener, message) =
            unsafe { (Self::listener(sk), core::slice::from_raw_parts(data, len)) };
        listener.routes_change(routes::Change::of(message));
    }

    /// # Safety
    ///
    /// Only for the kernel to call, with the socket of a `Self`.
    unsafe extern "C" fn lost(sk: *mut bindings::sock) {
        // SAFETY: Netlink reports a loss under the lock of its table, which closing takes.
        unsafe { Self::listener(sk) }.messages_lost();
    }
}
