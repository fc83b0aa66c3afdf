// SPDX-License-Identifier: GPL-2.0

//! Sockets of the kernel's own.

use super::{net::Net, route::to_in6, work::Wake};
use crate::{bindings, proto::gid::Gid};
use core::ptr::{self, NonNull};
use kernel::{error::to_result, prelude::*, sync::Arc};

/// # Invariants
///
/// The socket is valid, and so is its namespace, which it does not keep alive by itself.
pub(super) struct Socket {
    raw: NonNull<bindings::socket>,
    net: Option<Net>,
}

// SAFETY: Sockets do their own locking.
unsafe impl Send for Socket {}
// SAFETY: As above.
unsafe impl Sync for Socket {}

impl Socket {
    pub(super) fn new(net: Net, family: u32, protocol: u32) -> Result<Self> {
        let (mut raw, kind) = (ptr::null_mut(), bindings::sock_type_SOCK_DGRAM as c_int);
        // SAFETY: The namespace is alive, and `raw` can be written.
        to_result(unsafe {
            bindings::sock_create_kern(
                net.as_ptr(),
                family as c_int,
                kind,
                protocol as c_int,
                &mut raw,
            )
        })?;
        // INVARIANT: It has just been made there.
        Ok(Self {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            net: Some(net),
        })
    }

    /// Lets the namespace be deleted.
    ///
    /// # Safety
    ///
    /// The result must be dropped before the namespace's own subsystems exit.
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
        // SAFETY: By the invariant. The namespace is dropped afterwards.
        unsafe { bindings::sock_release(self.as_ptr()) }
    }
}

/// Keeps an interface in an IP multicast group, by IGMP or MLD.
pub(crate) struct IpMembership {
    _socket: Socket,
}

impl IpMembership {
    pub(crate) fn new(net: Net, ifindex: u32, group: Gid) -> Result<Self> {
        let family = match group.to_ip().is_ipv4() {
            true => bindings::AF_INET,
            false => bindings::AF_INET6,
        };
        let socket = Socket::new(net, family, 0)?;
        // SAFETY: The socket is valid and of the group's family, and the address is copied.
        to_result(unsafe {
            bindings::join_ip_group(socket.as_ptr(), ifindex as c_int, &to_in6(group))
        })?;
        Ok(Self { _socket: socket })
    }
}

/// A netlink socket in the initial namespace that talks to the rest of the kernel.
///
/// # Invariants
///
/// The socket's user data is the waker, which is dropped after it. The socket is connected to the
/// kernel, so only broadcasts reach it, and closing it waits for those.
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
        // INVARIANT: This sets the user data, and connects.
        // SAFETY: The socket is not bound yet, so nothing else uses it.
        to_result(unsafe {
            bindings::netlink_prepare(socket.as_ptr(), Some(Self::ready), context, queue_bytes)
        })?;
        Ok(Self {
            socket,
            _waker: waker,
        })
    }

    /// # Safety
    ///
    /// Only for the kernel to call, with the socket of a `Self`.
    unsafe extern "C" fn ready(sk: *mut bindings::sock) {
        // SAFETY: By the invariant.
        let waker = unsafe { &*bindings::sock_user_data(sk).cast::<Arc<dyn Wake>>() };
        waker.as_arc_borrow().wake();
    }

    /// Joins the groups in the mask and leaves all others. It waits for broadcasts under way.
    pub(crate) fn set_groups(&self, mask: u32) -> Result {
        // SAFETY: It is a valid netlink socket.
        to_result(unsafe { bindings::netlink_set_groups(self.socket.as_ptr(), mask) })
    }

    /// The receiver runs in this call.
    pub(crate) fn send(&self, message: &[u8]) -> Result {
        let (data, len) = (message.as_ptr().cast(), message.len());
        // SAFETY: It is a valid netlink socket, and the message is copied.
        to_result(unsafe { bindings::netlink_send_to_kernel(self.socket.as_ptr(), data, len) })
    }

    /// The next message, cut to `buffer`, or `None` if there is none. One that is not the kernel's,
    /// or that was lost, is empty.
    pub(crate) fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let (data, mut sender) = (buffer.as_mut_ptr().cast(), 0);
        // SAFETY: It is a valid netlink socket, and at most the buffer's length is written.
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
