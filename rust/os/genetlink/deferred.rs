// SPDX-License-Identifier: GPL-2.0

//! Netlink requests that are answered after their handler has returned.
//!
//! A handler runs with generic netlink's `cb_lock` held for reading. If the handler waited for
//! long, the next family to register or unregister would wait for the lock as a writer, and every
//! later request of every family would wait behind that writer.

use super::Request;
use crate::{
    bindings::{self, genl_info, netlink_ext_ack, sk_buff},
    os::net::Net,
};
use core::ptr;
use kernel::prelude::*;

/// What a handler returns once it has deferred its request. `netlink_rcv_skb()` sends no
/// acknowledgement for this error.
pub(crate) const DEFERRED: Error = EINTR;

/// A netlink request that is yet to be answered.
///
/// # Invariants
///
/// - It owns a reference to `skb`, which holds the message of `info`, and one to the sender's
///   socket.
/// - Of the pointers in `info`, only those to the message, the family and the namespace are used.
pub(crate) struct DeferredRequest {
    info: genl_info,
    skb: *mut sk_buff,
    /// Checked before the request was deferred, because the check needs the sender's task.
    is_from_host_admin: bool,
    /// Keeps the namespace's generic netlink socket alive, to which `skb` is charged.
    _net: Net,
}

// SAFETY: The references may be dropped on any thread, and nothing changes the message.
unsafe impl Send for DeferredRequest {}

fn copy_of(info: &genl_info) -> genl_info {
    // SAFETY: The structure holds only numbers and raw pointers, whether or not bindgen could
    // derive `Copy` for it.
    unsafe { ptr::read(info) }
}

impl Request<'_> {
    /// Keeps the request for [`DeferredRequest::answer`].
    pub(crate) fn defer(&self) -> DeferredRequest {
        let skb = self.skb.cast_mut();
        // SAFETY: The buffer and the sender's socket are valid by the invariant of `Request`.
        unsafe { bindings::netlink_request_get(skb) };
        // INVARIANT: The helper has taken both references. The pointers that die with the handler
        // are cleared.
        DeferredRequest {
            info: genl_info {
                attrs: ptr::null_mut(),
                extack: ptr::null_mut(),
                ..copy_of(self.info)
            },
            skb,
            is_from_host_admin: self.is_from_host_admin(),
            _net: self.net.clone(),
        }
    }

    /// Whether the sender has closed its socket, so that another socket may have its port ID.
    pub(crate) fn is_abandoned(&self) -> bool {
        // SAFETY: The buffer and the sender's socket are valid by the invariant of `Request`.
        unsafe { bindings::netlink_sender_is_gone(self.skb) }
    }
}

impl DeferredRequest {
    /// Runs `handler`, and acknowledges its result as netlink would have. Process context.
    pub(crate) fn answer(self, handler: impl FnOnce(&Request<'_>) -> Result) {
        let mut reason = netlink_ext_ack::default();
        let info = genl_info {
            extack: &raw mut reason,
            ..copy_of(&self.info)
        };
        let request = Request {
            is_from_host_admin: Some(self.is_from_host_admin),
            // SAFETY: By the type invariant, `self` keeps the message, the buffer, the sender's
            // socket and the namespace. `self`, `info` and `reason` all outlive `request`.
            ..unsafe { Request::new(self.skb, &info) }
        };
        let code = handler(&request).map_or_else(Error::to_errno, |()| 0);
        // SAFETY: `nlhdr` points into `skb`, to which `self` holds a reference.
        let wants_ack = u32::from(unsafe { (*info.nlhdr).nlmsg_flags }) & bindings::NLM_F_ACK != 0;
        if (code != 0 || wants_ack) && !request.is_abandoned() {
            // SAFETY: `self` holds the buffer, the sender's socket and the namespace, and `extack`
            // points to `reason`. `netlink_ack()` does not write to the message.
            unsafe { bindings::netlink_ack(self.skb, info.nlhdr.cast_mut(), code, info.extack) };
        }
    }
}

impl Drop for DeferredRequest {
    fn drop(&mut self) {
        // SAFETY: This drops the two references of the type invariant. `_net` is dropped
        // afterwards, so the socket to which the buffer is charged still exists.
        unsafe { bindings::netlink_request_put(self.skb) }
    }
}
