// SPDX-License-Identifier: GPL-2.0

//! Generic netlink: a family, its requests and its messages.

mod deferred;

pub(crate) use self::deferred::{Deferred, DEFERRED};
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

const HEADERS: usize = size_of::<bindings::nlmsghdr>() + size_of::<bindings::genlmsghdr>();

/// A family's description.
///
/// # Invariants
///
/// The pointer is to a static.
#[derive(Clone, Copy)]
pub(crate) struct Family(*mut genl_family);

// SAFETY: Generic netlink does its own locking.
unsafe impl Send for Family {}
// SAFETY: As above.
unsafe impl Sync for Family {}

impl Family {
    /// # Safety
    ///
    /// `family` must be a static that describes a valid family.
    pub(crate) unsafe fn new(family: *mut genl_family) -> Self {
        Self(family)
    }

    /// # Safety
    ///
    /// Its handlers must be safe to call until the result is dropped. It must not be registered.
    pub(crate) unsafe fn register(self) -> Result<Registration> {
        // SAFETY: By the invariant and the contract.
        to_result(unsafe { bindings::genl_register_family(self.0) }).map(|()| Registration(self))
    }

    fn build(
        self,
        port_id: u32,
        sequence: u32,
        command: u8,
        fill: impl FnOnce(&mut Message) -> Result,
    ) -> Result<*mut sk_buff> {
        // SAFETY: No requirements.
        let skb = unsafe { bindings::genl_message_new(MESSAGE_BYTES) };
        let skb = NonNull::new(skb).ok_or(ENOMEM)?;
        // SAFETY: The buffer is ours alone.
        let built = unsafe { Message::append(skb, self, (port_id, sequence, 0), command, fill) };
        // SAFETY: As above.
        built.inspect_err(|_| unsafe { bindings::genl_message_free(skb.as_ptr()) })?;
        Ok(skb.as_ptr())
    }

    /// Sends a notification to one socket, without waiting for room in it.
    pub(crate) fn unicast(
        self,
        (net, port_id): (&Net, u32),
        command: u8,
        fill: impl FnOnce(&mut Message) -> Result,
    ) -> Result {
        let skb = self.build(0, 0, command, fill)?;
        // SAFETY: The namespace is alive, and the call takes the buffer.
        to_result(unsafe { bindings::genl_unicast(net.as_ptr(), skb, port_id) })
    }
}

/// Keeps a family registered. Dropping it waits for the handlers.
pub(crate) struct Registration(Family);

impl Registration {
    /// Sends a notification to a group, in one namespace or in all.
    pub(crate) fn multicast(
        &self,
        (net, group): (Option<&Net>, u32),
        command: u8,
        fill: impl FnOnce(&mut Message) -> Result,
    ) -> Result {
        let skb = self.0.build(0, 0, command, fill)?;
        let net = net.map_or(core::ptr::null_mut(), Net::as_ptr);
        // SAFETY: The family is registered, any namespace is alive, and the call takes the buffer.
        to_result(unsafe { bindings::genl_multicast(self.0 .0, net, skb, group) })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: It was registered when this was made.
        unsafe { bindings::genl_unregister_family(self.0 .0) };
    }
}

/// A message that is being built. Putting fails with `EMSGSIZE` if there is no room.
///
/// # Invariants
///
/// Nothing else uses the buffer.
pub(crate) struct Message(NonNull<sk_buff>);

impl Message {
    /// Adds a whole message to `skb`, or nothing.
    ///
    /// # Safety
    ///
    /// `skb` must be valid, and the caller's alone.
    unsafe fn append(
        skb: NonNull<sk_buff>,
        family: Family,
        (port_id, sequence, flags): (u32, u32, u32),
        command: u8,
        fill: impl FnOnce(&mut Self) -> Result,
    ) -> Result {
        let raw = skb.as_ptr();
        // SAFETY: By the contract, and the family is valid.
        let header = unsafe {
            bindings::genlmsg_put(raw, port_id, sequence, family.0, flags as c_int, command)
        };
        if header.is_null() {
            return Err(EMSGSIZE);
        }
        // INVARIANT: By the contract.
        let filled = fill(&mut Self(skb));
        // SAFETY: The header is that of the last message in the buffer.
        unsafe {
            match filled {
                Ok(()) => bindings::genl_message_end(raw, header),
                Err(_) => bindings::genl_message_cancel(raw, header),
            }
        }
        filled
    }

    pub(crate) fn put<T: Immutable + IntoBytes + ?Sized>(
        &mut self,
        kind: u32,
        value: &T,
    ) -> Result {
        let bytes = value.as_bytes();
        let len = u16::try_from(bytes.len()).map_err(|_| EMSGSIZE)?.into();
        // SAFETY: By the invariant. It checks for room, and copies the bytes.
        to_result(unsafe {
            bindings::nla_put(self.0.as_ptr(), kind as c_int, len, bytes.as_ptr().cast())
        })
    }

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

    /// Puts a string of up to 255 bytes, and its NUL.
    pub(crate) fn put_text(&mut self, kind: u32, text: impl IntoIterator<Item = u8>) -> Result {
        let (mut bytes, mut len) = ([0; 256], 0);
        for byte in text {
            *bytes[..255].get_mut(len).ok_or(EMSGSIZE)? = byte;
            len += 1;
        }
        self.put(kind, &bytes[..=len])
    }
}

/// A request, during the call of its handler.
pub(crate) struct Request<'a> {
    info: &'a genl_info,
    /// The buffer in which it came.
    skb: *const sk_buff,
    /// `None` on the sender's own task, which can be asked.
    is_from_host_admin: Option<bool>,
    pub(crate) net: Net,
    pub(crate) attributes: Attributes<'a>,
}

impl Request<'_> {
    /// # Safety
    ///
    /// The arguments must be those of a handler. What they point to, but for the parsed attributes,
    /// must outlast the result, as must the sender's socket and its namespace.
    pub(crate) unsafe fn new(skb: *const sk_buff, info: *const genl_info) -> Self {
        // SAFETY: By the contract. The message is as long as its header says, and does not change.
        unsafe {
            let header = (*info).nlhdr;
            let message = core::slice::from_raw_parts(header.cast(), (*header).nlmsg_len as usize);
            Self {
                info: &*info,
                skb,
                is_from_host_admin: None,
                net: Net::from_raw(bindings::genl_info_net(info)),
                attributes: Attributes(message.get(HEADERS..).unwrap_or_default()),
            }
        }
    }

    /// The sender's socket.
    pub(crate) fn port_id(&self) -> u32 {
        self.info.snd_portid
    }

    /// Whether the sender has `CAP_NET_ADMIN` over the initial namespace.
    pub(crate) fn is_from_host_admin(&self) -> bool {
        self.is_from_host_admin.unwrap_or_else(|| {
            // SAFETY: The buffer is the request's.
            unsafe { bindings::netlink_capable(self.skb, bindings::CAP_NET_ADMIN as c_int) }
        })
    }

    /// Gives the sender a reason, and returns `error`.
    pub(crate) fn refuse(&self, error: Error, reason: &'static CStr) -> Error {
        if !self.info.extack.is_null() {
            // SAFETY: The handler may write to it, and the string outlives the acknowledgement.
            unsafe { bindings::genl_set_reason(self.info, reason.as_char_ptr()) };
        }
        error
    }

    fn family_and_command(&self) -> (Family, u8) {
        // SAFETY: The header is part of the request.
        (Family(self.info.family.cast_mut()), unsafe {
            (*self.info.genlhdr).cmd
        })
    }

    pub(crate) fn reply(&self, fill: impl FnOnce(&mut Message) -> Result) -> Result {
        let (family, command) = self.family_and_command();
        let skb = family.build(self.port_id(), self.info.snd_seq, command, |message| {
            fill(message)?;
            // As late as can be, since the reply goes to whoever has the port ID.
            (!self.is_abandoned()).then_some(()).ok_or(ECONNREFUSED)
        })?;
        // SAFETY: The namespace is alive, and the call takes the buffer.
        to_result(unsafe { bindings::genl_unicast(self.net.as_ptr(), skb, self.port_id()) })
    }
}

/// Overwrites the attributes of a request that held a secret, since an error would echo them.
///
/// # Safety
///
/// `info` must be the argument of the calling `doit` handler, and no [`Request`] may exist for it.
pub(crate) unsafe fn wipe_request(info: *const genl_info) {
    // SAFETY: By the contract. The message is the kernel's own copy, as long as its header says.
    unsafe {
        let header = (*info).nlhdr.cast_mut();
        let len = ((*header).nlmsg_len as usize).saturating_sub(HEADERS);
        bindings::memzero_explicit(header.byte_add(HEADERS).cast(), len);
    }
}

/// One round of a dump.
pub(crate) struct Dump<'a> {
    pub(crate) request: Request<'a>,
    /// Where the dump has got to. 0 at first.
    pub(crate) cursor: &'a mut u64,
    skb: NonNull<sk_buff>,
}

impl Dump<'_> {
    /// # Safety
    ///
    /// The arguments must be those of a `dumpit` handler, which outlasts the result.
    pub(crate) unsafe fn new(skb: *mut sk_buff, callback: *mut bindings::netlink_callback) -> Self {
        // SAFETY: By the contract. The context is the handler's, zeroed, and 48 aligned bytes.
        unsafe {
            Self {
                request: Request::new((*callback).skb, bindings::genl_info_dump(callback)),
                cursor: &mut *(&raw mut (*callback).__bindgen_anon_1).cast(),
                skb: NonNull::new_unchecked(skb),
            }
        }
    }

    /// Adds an entry. Pass `EMSGSIZE` on to the kernel, which then calls for another round.
    pub(crate) fn entry(&mut self, fill: impl FnOnce(&mut Message) -> Result) -> Result {
        let (family, command) = self.request.family_and_command();
        let (port_id, sequence) = (self.request.port_id(), self.request.info.snd_seq);
        let header = (port_id, sequence, bindings::NLM_F_MULTI);
        // SAFETY: The buffer is the handler's.
        unsafe { Message::append(self.skb, family, header, command, fill) }
    }

    /// Adds the entry with this number, unless an earlier round has. Numbers must ascend.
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

pub(crate) trait CloseListener: Send + Sync {
    /// A generic netlink socket has been closed. It may sleep.
    fn socket_closed(&self, net: NetId, port_id: u32);
}

struct Closes(Arc<dyn CloseListener>);

// SAFETY: Unregistering from a blocking chain waits for its callers.
unsafe impl Chain for Closes {
    unsafe fn register(&self, block: *mut notifier_block) -> c_int {
        // SAFETY: By the contract.
        unsafe { bindings::netlink_register_notifier(block) }
    }

    unsafe fn unregister(&self, block: *mut notifier_block) {
        // SAFETY: By the contract.
        unsafe { bindings::netlink_unregister_notifier(block) };
    }

    unsafe fn notify(&self, action: c_ulong, data: *mut c_void) {
        // SAFETY: The chain passes a `netlink_notify`.
        let closed = unsafe { &*data.cast::<bindings::netlink_notify>() };
        if action as u32 == bindings::NETLINK_URELEASE
            && closed.protocol as u32 == bindings::NETLINK_GENERIC
        {
            // SAFETY: The socket keeps its namespace from being freed.
            let net = unsafe { NetId::of(closed.net) };
            self.0.socket_closed(net, closed.portid);
        }
    }
}

/// Follows the closing of sockets.
pub(crate) struct CloseWatch {
    _notifier: Notifier<Closes>,
}

impl CloseWatch {
    pub(crate) fn new(listener: Arc<dyn CloseListener>) -> Result<Self> {
        Notifier::new(Closes(listener)).map(|_notifier| Self { _notifier })
    }
}
