// SPDX-License-Identifier: GPL-2.0

//! Requests that are answered after their handler has returned.
//!
//! A handler holds generic netlink's lock for reading. If it waited, the next family to come or go
//! would wait for it, and every request of every family for that one.

use super::Request;
use crate::{
    bindings::{self, genl_info, netlink_ext_ack, sk_buff},
    os::net::Net,
};
use core::ptr;
use kernel::prelude::*;

/// What a handler returns once it has deferred its request. Netlink then sends no acknowledgement.
pub(crate) const DEFERRED: Error = EINTR;

/// A request that is yet to be answered.
///
/// # Invariants
///
/// It owns a count on `skb`, which holds the message of `info`, and one on the sender's socket.
/// Of what `info` points to, only that message, the family and the namespace are valid.
pub(crate) struct Deferred {
    info: genl_info,
    skb: *mut sk_buff,
    /// Only the sender's own task can tell this.
    is_from_host_admin: bool,
    /// It keeps the kernel's socket, which owns `skb`.
    _net: Net,
}

// SAFETY: The counts may be given up on any thread, and the message does not change.
unsafe impl Send for Deferred {}

impl Request<'_> {
    /// Keeps the request for [`Deferred::answer`].
    pub(crate) fn defer(&self) -> Deferred {
        let skb = self.skb.cast_mut();
        // SAFETY: The buffer is the request's, and its socket is held while the request exists.
        unsafe { bindings::netlink_request_get(skb) };
        // INVARIANT: The counts were just taken.
        Deferred {
            info: genl_info {
                attrs: ptr::null_mut(),
                extack: ptr::null_mut(),
                ..*self.info
            },
            skb,
            is_from_host_admin: self.is_from_host_admin(),
            _net: self.net.clone(),
        }
    }

    /// Whether the sender has closed its socket, so that its port ID may be another's.
    pub(crate) fn is_abandoned(&self) -> bool {
        // SAFETY: The buffer is the request's, and its socket is held while the request exists.
        unsafe { bindings::netlink_sender_is_gone(self.skb) }
    }
}

impl Deferred {
    /// Runs `handler`, and acknowledges its result as netlink would have. It may sleep.
    pub(crate) fn answer(self, handler: impl FnOnce(&Request<'_>) -> Result) {
        let mut reason = netlink_ext_ack::default();
        let info = genl_info {
            extack: &raw mut reason,
            ..self.info
        };
        let request = Request {
            is_from_host_admin: Some(self.is_from_host_admin),
            // SAFETY: By the invariant, the message, the buffer, the sender's socket and the
            // namespace outlast the request, as does `reason`.
            ..unsafe { Request::new(self.skb, &info) }
        };
        let code = handler(&request).map_or_else(Error::to_errno, |()| 0);
        // SAFETY: By the invariant.
        let wants_ack = u32::from(unsafe { (*info.nlhdr).nlmsg_flags }) & bindings::NLM_F_ACK != 0;
        if (code != 0 || wants_ack) && !request.is_abandoned() {
            // SAFETY: By the invariant. It only reads the message and the reason.
            unsafe { bindings::netlink_ack(self.skb, info.nlhdr.cast_mut(), code, info.extack) };
        }
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        // SAFETY: This gives up the counts of the invariant, while the namespace is still held.
        unsafe { bindings::netlink_request_put(self.skb) }
    }
}
