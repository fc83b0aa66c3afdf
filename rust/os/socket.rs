// SPDX-License-Identifier: GPL-2.0

//! Kernel sockets, for IP multicast memberships and for netlink. Process context.

use super::{net::Net, route::to_in6, work::Wake};
use crate::{bindings, proto::gid::Gid};
use core::ptr::{self, NonNull};
use kernel::{error::to_result, prelude::*, sync::Arc};

/// A datagram socket from `sock_create_kern()`, which is released when dropped.
///
/// # Invariants
///
/// The socket is valid, and its namespace has not been torn down. A kernel socket does not ensure
/// the latter by itself, so either `net` does or the caller of [`Self::without_namespace`] does.
pub(super) struct Socket {
    raw: NonNull<bindings::socket>,
    net: Option<Net>,
}

// SAFETY: A socket is not tied to a thread, and any thread may release it.
unsafe impl Send for Socket {}
// SAFETY: Socket operations take the socket's own locks, and may run concurrently.
unsafe impl Sync for Socket {}

impl Socket {
    pub(super) fn new(net: Net, family: u32, protocol: u32) -> Result<Self> {
        let (mut raw, kind) = (ptr::null_mut(), bindings::sock_type_SOCK_DGRAM as c_int);
        let (family, protocol) = (family as c_int, protocol as c_int);
        // SAFETY: `net` holds a reference to the namespace, and `raw` is writable.
        to_result(unsafe {
            bindings::sock_create_kern(net.as_ptr(), family, kind, protocol, &mut raw)
        })?;
        // INVARIANT: The socket has just been created in `net`, which is kept.
        Ok(Self {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            net: Some(net),
        })
    }

    /// Drops the reference to the namespace, so that the socket does not keep the namespace alive.
    ///
    /// # Safety
    ///
    /// The result must be dropped before the namespace's state for the socket's protocol is torn
    /// down.
    pub(super) unsafe fn without_namespace(mut self) -> Self {
        self.net = None;
        self
    }

    pub(super) fn as_ptr(&self) -> *mut bindings::socket {
        self.raw.as_ptr()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: The socket and its namespace are valid by the type invariant, and only this call
        // releases the socket. `net` is dropped afterwards.
        unsafe { bindings::sock_release(self.as_ptr()) }
    }
}

/// Keeps an interface in an IP multicast group, by IGMP or MLD, until dropped.
pub(crate) struct IpMembership {
    _socket: Socket,
}

impl IpMembership {
    pub(crate) fn new(net: Net, ifindex: u32, group: Gid) -> Result<Self> {
        let family = if group.to_ip().is_ipv4() {
            bindings::AF_INET
        } else {
            bindings::AF_INET6
        };
        let socket = Socket::new(net, family, 0)?;
        // SAFETY: The socket is valid and of the group's family, and the address is copied.
        to_result(unsafe {
            bindings::join_ip_group(socket.as_ptr(), ifindex as c_int, &to_in6(group))
        })?;
        Ok(Self { _socket: socket })
    }
}

/// A netlink socket in the initial namespace, by which the module talks to another part of the
/// kernel as a process would.
///
/// # Invariants
///
/// - The socket's user data points to `_waker`, which is dropped after the socket.
/// - The socket is connected to the kernel, so it gets only broadcasts, and acknowledgements during
///   [`Self::send`]. `netlink_release()` waits for the broadcasts in progress, so no callback
///   outlasts the socket.
pub(crate) struct NetlinkSocket {
    socket: Socket,
    _waker: Pin<KBox<Arc<dyn Wake>>>,
}

impl NetlinkSocket {
    /// `waker` is called when a message arrives, with the sender's locks held.
    pub(crate) fn new(protocol: u32, queue_bytes: i32, waker: Arc<dyn Wake>) -> Result<Self> {
        let waker = Pin::from(KBox::new(waker, GFP_KERNEL)?);
        let socket = Socket::new(Net::initial(), bindings::AF_NETLINK, protocol)?;
        let context = ptr::from_ref::<Arc<dyn Wake>>(&waker).cast_mut().cast();
        let raw = socket.as_ptr();
        // INVARIANT: `netlink_prepare` sets the user data, and connects the socket.
        // SAFETY: The socket is a new netlink socket, which nothing else uses. `context` stays
        // valid until the socket has been released, also on failure, when `socket` is dropped
        // first.
        to_result(unsafe {
            bindings::netlink_prepare(raw, Some(Self::on_data_ready), context, queue_bytes)
        })?;
        Ok(Self {
            socket,
            _waker: waker,
        })
    }

    /// # Safety
    ///
    /// Only netlink may call this, as the `sk_data_ready` of a `NetlinkSocket`.
    unsafe extern "C" fn on_data_ready(sk: *mut bindings::sock) {
        // SAFETY: By the type invariant, the user data points to the waker, which outlives every
        // callback of the socket.
        let waker = unsafe { &*bindings::sock_user_data(sk).cast::<Arc<dyn Wake>>() };
        waker.as_arc_borrow().wake();
    }

    /// Joins the multicast groups in `mask`, leaves all others, and waits for the broadcasts in
    /// progress.
    pub(crate) fn set_groups(&self, mask: u32) -> Result {
        // SAFETY: `self.socket` is a valid socket, and `new` has made it a netlink socket.
        to_result(unsafe { bindings::netlink_set_groups(self.socket.as_ptr(), mask) })
    }

    /// Sends a message to the kernel, whose handler runs inside this call.
    pub(crate) fn send(&self, message: &[u8]) -> Result {
        let (data, len) = (message.as_ptr().cast(), message.len());
        // SAFETY: `self.socket` is a valid netlink socket. The helper only reads the `len` bytes of
        // `message`.
        to_result(unsafe { bindings::netlink_send_to_kernel(self.socket.as_ptr(), data, len) })
    }

    /// Takes the next message, truncated to fit `buffer`, or returns `None` if none is queued.
    ///
    /// An empty slice stands for a message that was lost, or that did not come from the kernel.
    pub(crate) fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let (data, mut sender) = (buffer.as_mut_ptr().cast(), 0);
        // SAFETY: `self.socket` is a valid netlink socket. The helper writes at most `buffer.len()`
        // bytes to `buffer`, and `sender` is writable.
        let len = unsafe {
            bindings::netlink_receive(self.socket.as_ptr(), data, buffer.len(), &mut sender)
        };
        match usize::try_from(len) {
            Ok(len) if sender == 0 => buffer.get(..len),
            Ok(_) => Some(&[]),
            Err(_) => (len == ENOBUFS.to_errno()).then_some(&[]),
        }
    }
}
