// SPDX-License-Identifier: GPL-2.0

//! Generic netlink: a family, its requests and dumps, and the messages that it sends.
//!
//! `kernel::net::netlink` is not used because it supports only multicast groups. It has no
//! commands, policies, dumps or unicast, and cannot use a family that was generated from a YAML
//! spec.
//!
//! C header: [`include/net/genetlink.h`](srctree/include/net/genetlink.h)

mod deferred;

pub(crate) use self::deferred::{DeferredRequest, DEFERRED};
use super::{
    net::{Net, NetId},
    notifier::{Chain, Notifier},
};
use crate::{
    bindings::{self, genl_family, genl_info, notifier_block, sk_buff},
    proto::attributes::Attributes,
};
use core::ptr::NonNull;
use kernel::{error::to_result, prelude::*, sync::Arc};
use zerocopy::{Immutable, IntoBytes};

/// Room for the attributes of any message that is not part of a dump.
const MESSAGE_BYTES: usize = 3072;

const HEADERS_LEN: usize = size_of::<bindings::nlmsghdr>() + size_of::<bindings::genlmsghdr>();

/// A generic netlink family, which need not be registered.
///
/// # Invariants
///
/// The pointer is to a static that describes a valid family.
#[derive(Clone, Copy)]
pub(crate) struct Family(*mut genl_family);

// SAFETY: The pointer is to a static, which is valid on every thread.
unsafe impl Send for Family {}
// SAFETY: Only generic netlink changes the family, under its own locks, as the family is registered
// and unregistered.
unsafe impl Sync for Family {}

impl Family {
    /// # Safety
    ///
    /// `family` must be a static that describes a valid family.
    pub(crate) unsafe fn new(family: *mut genl_family) -> Self {
        Self(family)
    }

    /// Registers the family, so that its handlers can be called.
    ///
    /// # Safety
    ///
    /// The family must not be registered already, and its handlers must be safe to call until the
    /// result is dropped.
    pub(crate) unsafe fn register(self) -> Result<RegisteredFamily> {
        // SAFETY: The family is valid and static by the type invariant. The caller guarantees that
        // it is not registered, and that its handlers can be called.
        to_result(unsafe { bindings::genl_register_family(self.0) })
            .map(|()| RegisteredFamily(self))
    }

    /// Allocates a buffer with one message, which `fill` completes. The caller owns the buffer.
    fn build(
        self,
        port_id: u32,
        sequence: u32,
        command: u8,
        fill: impl FnOnce(&mut Message) -> Result,
    ) -> Result<*mut sk_buff> {
        // SAFETY: The helper only allocates, and takes any size.
        let skb = unsafe { bindings::genl_message_new(MESSAGE_BYTES) };
        let skb = NonNull::new(skb).ok_or(ENOMEM)?;
        let header = MessageHeader {
            family: self,
            command,
            port_id,
            sequence,
            flags: 0,
        };
        // SAFETY: The buffer has just been allocated, so nothing else uses it.
        let built = unsafe { Message::append(skb, header, fill) };
        // SAFETY: This function still owns the buffer, and does not return it after an error.
        built.inspect_err(|_| unsafe { bindings::genl_message_free(skb.as_ptr()) })?;
        Ok(skb.as_ptr())
    }

    /// Sends a notification to one socket, without waiting for room in it.
    pub(crate) fn unicast(
        self,
        net: &Net,
        port_id: u32,
        command: u8,
        fill: impl FnOnce(&mut Message) -> Result,
    ) -> Result {
        let skb = self.build(0, 0, command, fill)?;
        // SAFETY: `net` holds a reference to the namespace. `build` has handed over the buffer,
        // which the call consumes even if it fails.
        to_result(unsafe { bindings::genl_unicast(net.as_ptr(), skb, port_id) })
    }
}

/// Keeps a family registered. Dropping it waits for the handlers that are running.
///
/// # Invariants
///
/// The family is registered.
pub(crate) struct RegisteredFamily(Family);

impl RegisteredFamily {
    /// Sends a notification to a multicast group, in one namespace or, with `None`, in all.
    pub(crate) fn multicast(
        &self,
        net: Option<&Net>,
        group: u32,
        command: u8,
        fill: impl FnOnce(&mut Message) -> Result,
    ) -> Result {
        let skb = self.0.build(0, 0, command, fill)?;
        let net = net.map_or(core::ptr::null_mut(), Net::as_ptr);
        // SAFETY: The family is registered by the type invariant. `net` is null or is held by the
        // caller. The call checks `group`, and consumes the buffer that `build` has handed over.
        to_result(unsafe { bindings::genl_multicast(self.0 .0, net, skb, group) })
    }
}

impl Drop for RegisteredFamily {
    fn drop(&mut self) {
        // SAFETY: The family is registered by the type invariant, and only this call unregisters
        // it.
        unsafe { bindings::genl_unregister_family(self.0 .0) };
    }
}

/// What goes into the netlink and generic netlink headers of a message.
struct MessageHeader {
    family: Family,
    command: u8,
    port_id: u32,
    sequence: u32,
    flags: c_int,
}

/// A message that is being built. The `put` methods fail with `EMSGSIZE` if there is no room.
///
/// # Invariants
///
/// The buffer is valid, and nothing else uses it.
pub(crate) struct Message(NonNull<sk_buff>);

impl Message {
    /// Appends one message to `skb`. If `fill` fails, `skb` is left as it was.
    ///
    /// # Safety
    ///
    /// `skb` must be valid, and nothing else may use it during the call.
    unsafe fn append(
        skb: NonNull<sk_buff>,
        header: MessageHeader,
        fill: impl FnOnce(&mut Self) -> Result,
    ) -> Result {
        let raw = skb.as_ptr();
        // SAFETY: The caller has exclusive use of the buffer, and a `Family` is always valid.
        let start = unsafe {
            bindings::genlmsg_put(
                raw,
                header.port_id,
                header.sequence,
                header.family.0,
                header.flags,
                header.command,
            )
        };
        if start.is_null() {
            return Err(EMSGSIZE);
        }
        // INVARIANT: The caller has exclusive use of the buffer, and `fill` cannot keep the
        // message.
        let filled = fill(&mut Self(skb));
        // SAFETY: `start` is what `genlmsg_put()` returned for the last message in the buffer,
        // since `fill` can only add attributes.
        unsafe {
            match filled {
                Ok(()) => bindings::genl_message_end(raw, start),
                Err(_) => bindings::genl_message_cancel(raw, start),
            }
        }
        filled
    }

    /// Adds an attribute whose payload is the bytes of `value`.
    pub(crate) fn put<T: Immutable + IntoBytes + ?Sized>(
        &mut self,
        kind: u32,
        value: &T,
    ) -> Result {
        let bytes = value.as_bytes();
        let len = u16::try_from(bytes.len()).map_err(|_| EMSGSIZE)?.into();
        // SAFETY: By the type invariant, the buffer is valid and has no other user. `nla_put()`
        // checks for room, and reads `len` bytes, which is the length of `bytes`.
        to_result(unsafe {
            bindings::nla_put(self.0.as_ptr(), kind as c_int, len, bytes.as_ptr().cast())
        })
    }

    /// Adds an attribute, unless `value` is `None`.
    pub(crate) fn put_some<T: Immutable + IntoBytes>(
        &mut self,
        kind: u32,
        value: Option<T>,
    ) -> Result {
        value.map_or(Ok(()), |value| self.put(kind, &value))
    }

    pub(crate) fn put_flag(&mut self, kind: u32, is_set: bool) -> Result {
        self.put_some(kind, is_set.then_some(()))
    }

    /// Adds a string of up to 255 bytes, and its NUL.
    pub(crate) fn put_text(&mut self, kind: u32, text: impl IntoIterator<Item = u8>) -> Result {
        let (mut bytes, mut len) = ([0; 256], 0);
        for byte in text {
            *bytes[..255].get_mut(len).ok_or(EMSGSIZE)? = byte;
            len += 1;
        }
        self.put(kind, &bytes[..=len])
    }
}

/// A netlink request, during the call of its handler or of [`DeferredRequest::answer`].
///
/// # Invariants
///
/// `info` and `skb` belong to the same request. They, the message and the sender's socket stay
/// valid for as long as this exists.
pub(crate) struct Request<'a> {
    info: &'a genl_info,
    /// The buffer that holds the request.
    skb: *const sk_buff,
    /// Set for a deferred request. Otherwise the sender is the current task, whose capabilities are
    /// checked on demand.
    is_from_host_admin: Option<bool>,
    pub(crate) net: Net,
    pub(crate) attributes: Attributes<'a>,
}

impl Request<'_> {
    /// # Safety
    ///
    /// `skb` and `info` must be what generic netlink passed to a handler. They, the message, the
    /// sender's socket and its namespace must stay valid until the result is dropped, and the
    /// message must not change. `info.attrs` is not used, and need not be valid.
    pub(crate) unsafe fn new(skb: *const sk_buff, info: *const genl_info) -> Self {
        // SAFETY: The caller keeps `info`, the message and the namespace valid. `netlink_rcv_skb()`
        // has checked that the buffer holds the `nlmsg_len` bytes of the message.
        // INVARIANT: The caller guarantees the lifetimes.
        unsafe {
            let header = (*info).nlhdr;
            let message = core::slice::from_raw_parts(header.cast(), (*header).nlmsg_len as usize);
            Self {
                info: &*info,
                skb,
                is_from_host_admin: None,
                net: Net::from_raw(bindings::genl_info_net(info)),
                attributes: Attributes(message.get(HEADERS_LEN..).unwrap_or_default()),
            }
        }
    }

    /// The netlink port ID of the sender's socket.
    pub(crate) fn port_id(&self) -> u32 {
        self.info.snd_portid
    }

    /// Whether the sender has `CAP_NET_ADMIN` over the initial namespace.
    pub(crate) fn is_from_host_admin(&self) -> bool {
        self.is_from_host_admin.unwrap_or_else(|| {
            // SAFETY: The buffer and the sender's socket are valid by the type invariant. The
            // request has not been deferred, so the sender is in a system call that holds the
            // socket's file.
            unsafe { bindings::netlink_capable(self.skb, bindings::CAP_NET_ADMIN as c_int) }
        })
    }

    /// Sets the message of the extended acknowledgement to `reason`, and returns `error`.
    pub(crate) fn refuse(&self, error: Error, reason: &'static CStr) -> Error {
        if !self.info.extack.is_null() {
            // SAFETY: `extack` is not null, and belongs to this request until its handler returns.
            // The string is static, and the module outlives the acknowledgement.
            unsafe { bindings::genl_set_reason(self.info, reason.as_char_ptr()) };
        }
        error
    }

    fn family_and_command(&self) -> (Family, u8) {
        // SAFETY: `genlhdr` points into the message, which is valid by the type invariant.
        let command = unsafe { (*self.info.genlhdr).cmd };
        // INVARIANT: This is the family whose handler was called, and so was made by `Family::new`.
        (Family(self.info.family.cast_mut()), command)
    }

    /// Sends the reply. Fails with `ECONNREFUSED` if the sender has closed its socket.
    pub(crate) fn reply(&self, fill: impl FnOnce(&mut Message) -> Result) -> Result {
        let (family, command) = self.family_and_command();
        let skb = family.build(self.port_id(), self.info.snd_seq, command, |message| {
            fill(message)?;
            // Checked as late as possible, because the reply goes to whichever socket has the port
            // ID by then.
            (!self.is_abandoned()).then_some(()).ok_or(ECONNREFUSED)
        })?;
        // SAFETY: `self.net` holds a reference to the namespace. `build` has handed over the
        // buffer, which the call consumes even if it fails.
        to_result(unsafe { bindings::genl_unicast(self.net.as_ptr(), skb, self.port_id()) })
    }
}

/// Zeroes the attributes of a request that held a secret, because netlink echoes a request that
/// fails.
///
/// # Safety
///
/// `info` must be the argument of the calling `doit` handler, and no [`Request`] may exist for it.
pub(crate) unsafe fn wipe_request(info: *const genl_info) {
    // SAFETY: The message is valid during the handler, and no `Request` borrows it. It is the
    // kernel's own writable copy, and `netlink_rcv_skb()` has checked that it has `nlmsg_len`
    // bytes.
    unsafe {
        let header = (*info).nlhdr.cast_mut();
        let len = ((*header).nlmsg_len as usize).saturating_sub(HEADERS_LEN);
        bindings::memzero_explicit(header.byte_add(HEADERS_LEN).cast(), len);
    }
}

/// One call of a `dumpit` handler, which fills one buffer. Netlink repeats the call for as long as
/// the handler fills its buffer and fails with `EMSGSIZE`.
///
/// # Invariants
///
/// `skb` is valid, and nothing else uses it.
pub(crate) struct Dump<'a> {
    pub(crate) request: Request<'a>,
    /// The handler's position, which netlink keeps between the calls. It starts at 0.
    pub(crate) cursor: &'a mut u64,
    skb: NonNull<sk_buff>,
}

impl Dump<'_> {
    /// # Safety
    ///
    /// The arguments must be those of the calling `dumpit` handler, which must drop the result
    /// before it returns.
    pub(crate) unsafe fn new(skb: *mut sk_buff, callback: *mut bindings::netlink_callback) -> Self {
        // SAFETY: Netlink keeps the request and the sender's socket for the whole dump, and passes
        // a buffer that is not null. The callback's context is 48 bytes that are aligned for a
        // `long`, start as zeros, and are for the handler alone.
        // INVARIANT: Netlink does not touch `skb` until the handler returns.
        unsafe {
            Self {
                request: Request::new((*callback).skb, bindings::genl_info_dump(callback)),
                cursor: &mut *(&raw mut (*callback).__bindgen_anon_1).cast(),
                skb: NonNull::new_unchecked(skb),
            }
        }
    }

    /// Adds one message. If this fails with `EMSGSIZE`, the handler returns that error, and netlink
    /// calls the handler again with a new buffer.
    pub(crate) fn entry(&mut self, fill: impl FnOnce(&mut Message) -> Result) -> Result {
        let (family, command) = self.request.family_and_command();
        let header = MessageHeader {
            family,
            command,
            port_id: self.request.port_id(),
            sequence: self.request.info.snd_seq,
            flags: bindings::NLM_F_MULTI as c_int,
        };
        // SAFETY: By the type invariant, the buffer is valid and has no other user.
        unsafe { Message::append(self.skb, header, fill) }
    }

    /// Adds the entry with this number, unless an earlier call of the handler has added it. The
    /// numbers must ascend.
    pub(crate) fn numbered_entry(
        &mut self,
        number: u64,
        fill: impl FnOnce(&mut Message) -> Result,
    ) -> Result {
        if number >= *self.cursor {
            self.entry(fill)?;
            *self.cursor = number + 1;
        }
        Ok(())
    }

    /// Dumps a list that does not change, one entry for each item.
    pub(crate) fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        fill: impl Fn(&mut Message, T) -> Result,
    ) -> Result {
        (0..).zip(items).try_for_each(|(number, item)| {
            self.numbered_entry(number, |message| fill(message, item))
        })
    }
}

/// What a [`CloseWatch`] calls.
pub(crate) trait CloseListener: Send + Sync {
    /// A generic netlink socket has been closed. Process context.
    fn socket_closed(&self, net: NetId, port_id: u32);
}

/// Netlink's notifier chain, which reports the release of sockets.
struct ReleaseChain(Arc<dyn CloseListener>);

// SAFETY: This is a blocking chain. Unregistering takes its semaphore for writing, and so waits for
// the calls in progress.
unsafe impl Chain for ReleaseChain {
    unsafe fn register(&self, block: *mut notifier_block) -> c_int {
        // SAFETY: The caller passes a block that is in no chain, and keeps it valid.
        unsafe { bindings::netlink_register_notifier(block) }
    }

    unsafe fn unregister(&self, block: *mut notifier_block) {
        // SAFETY: The caller passes a block that `register` has added to this chain.
        unsafe { bindings::netlink_unregister_notifier(block) };
    }

    unsafe fn notify(&self, action: c_ulong, data: *mut c_void) {
        // SAFETY: `netlink_release()` is the chain's only caller, and passes a `netlink_notify`.
        let closed = unsafe { &*data.cast::<bindings::netlink_notify>() };
        if action as u32 == bindings::NETLINK_URELEASE
            && closed.protocol as u32 == bindings::NETLINK_GENERIC
        {
            // SAFETY: The socket that is being released keeps its namespace from being freed.
            let net = unsafe { NetId::of(closed.net) };
            self.0.socket_closed(net, closed.portid);
        }
    }
}

/// Tells a [`CloseListener`] of each generic netlink socket that closes, until dropped.
pub(crate) struct CloseWatch {
    _notifier: Notifier<ReleaseChain>,
}

impl CloseWatch {
    pub(crate) fn new(listener: Arc<dyn CloseListener>) -> Result<Self> {
        Notifier::new(ReleaseChain(listener)).map(|_notifier| Self { _notifier })
    }
}
