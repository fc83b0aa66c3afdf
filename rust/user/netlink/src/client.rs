// SPDX-License-Identifier: GPL-2.0

//! A generic netlink socket: requests, dumps and notifications.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, BorrowedFd},
};

use netlink_packet_core::{
    DefaultMessage, Emitable, ExtendedAckAttribute, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST,
};
use netlink_sys::{protocols::NETLINK_GENERIC, Socket, SocketAddr};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt},
};

use crate::{uapi, Attributes, Errno, Error, Result};

const CONTROL: u16 = libc::GENL_ID_CTRL as u16;
const FAMILY_NAME: u16 = libc::CTRL_ATTR_FAMILY_NAME as u16;
const GENL_HEADER_LENGTH: usize = 4;
/// Twice the largest datagram that the kernel makes for a dump.
const DATAGRAM_MAX: usize = 64 << 10;
/// The `recv` flag for a reply that the kernel has queued by the time that `send` returns. A socket
/// that is full of notifications may have dropped the reply, and would then wait for ever.
const NO_WAIT: libc::c_int = libc::MSG_DONTWAIT;

/// A generic netlink message from the kernel.
#[derive(Debug)]
pub struct Message {
    family: u16,
    pub command: u8,
    pub attributes: Attributes,
}

impl Message {
    fn parse(message: &DefaultMessage) -> Result<Self> {
        let ([command, ..], attributes) = message
            .payload()
            .split_first_chunk::<GENL_HEADER_LENGTH>()
            .ok_or_else(|| Error::malformed("no generic netlink header"))?;
        Ok(Self {
            family: message.message_type(),
            command: *command,
            attributes: Attributes::parse(attributes)?,
        })
    }

    /// Whether this announces that the `ferry` family has come or gone.
    pub fn is_module_change(&self) -> bool {
        let name = self.attributes.get::<String>(FAMILY_NAME);
        self.family == CONTROL
            && [libc::CTRL_CMD_NEWFAMILY, libc::CTRL_CMD_DELFAMILY].contains(&self.command.into())
            && name.is_ok_and(|name| name.as_deref() == Some(uapi::FERRY_FAMILY_NAME))
    }

    /// Whether this is the `ferry` family's `command`.
    pub(crate) fn is(&self, command: u8) -> bool {
        self.family != CONTROL && self.command == command
    }
}

/// A generic netlink socket that talks to one load of the module.
///
/// It runs one netlink request at a time, which blocks the calling thread. `ferry` opens one client
/// for a command. `ferryd` has one each for questions and events, and a pool for queries. This
/// crate's other modules add a method for each netlink command.
pub struct Client {
    socket: Socket,
    /// The family's ID, which changes each time that the module is loaded.
    family: u16,
    sequence: u32,
    datagram: Vec<u8>,
    /// Messages of the last datagram that have not been handled yet.
    unread: VecDeque<NetlinkMessage<DefaultMessage>>,
    /// Notifications that came while a request waited for its reply.
    notifications: VecDeque<Message>,
}

impl Client {
    pub fn open() -> Result<Self> {
        let mut client = Self::open_control()?;
        client.family = client.family_id()?;
        Ok(client)
    }

    /// Opens a socket that only reports [module changes](Message::is_module_change).
    pub fn open_module_watch() -> Result<Self> {
        let mut client = Self::open_control()?;
        client.watch_module()?;
        Ok(client)
    }

    /// Opens a socket that talks only to the generic netlink controller.
    fn open_control() -> Result<Self> {
        let mut socket = Socket::new(NETLINK_GENERIC)?;
        socket.bind_auto()?;
        // Once connected, the socket takes messages from the kernel only.
        socket.connect(&SocketAddr::new(0, 0))?;
        socket.set_ext_ack(true)?;
        socket.set_cap_ack(true)?;
        Ok(Self {
            socket,
            family: CONTROL,
            sequence: 0,
            datagram: Vec::with_capacity(DATAGRAM_MAX),
            unread: VecDeque::new(),
            notifications: VecDeque::new(),
        })
    }

    /// Asks the controller for a family's ID and multicast groups.
    fn describe(&mut self, family: &str) -> Result<Attributes> {
        let request = Attributes::new().put(FAMILY_NAME, &family.to_owned());
        self.call_family(CONTROL, libc::CTRL_CMD_GETFAMILY as u8, &request, NO_WAIT)
            .map_err(|error| match error.errno() {
                Errno::ENOENT => Error::no_module(),
                _ => error,
            })
    }

    fn family_id(&mut self) -> Result<u16> {
        let family = self.describe(uapi::FERRY_FAMILY_NAME)?;
        family.require(libc::CTRL_ATTR_FAMILY_ID as u16)
    }

    /// Joins a multicast group.
    pub(crate) fn join(&mut self, family: &str, group: &str) -> Result<()> {
        let description = self.describe(family)?;
        for groups in description.nests(libc::CTRL_ATTR_MCAST_GROUPS as u16)? {
            for known in groups.members()? {
                if known.require::<String>(libc::CTRL_ATTR_MCAST_GRP_NAME as u16)? == group {
                    let id = known.require(libc::CTRL_ATTR_MCAST_GRP_ID as u16)?;
                    return Ok(self.socket.add_membership(id)?);
                }
            }
        }
        Err(Error::malformed(format!("{family} has no group {group}")))
    }

    /// Adds [module changes](Message::is_module_change) to the notifications.
    pub fn watch_module(&mut self) -> Result<()> {
        self.join("nlctrl", "notify")
    }

    /// Enlarges the receive buffer for bursts of notifications. Without `CAP_NET_ADMIN` the kernel
    /// caps the size.
    pub(crate) fn enlarge_buffer(&self, bytes: usize) -> Result<()> {
        setsockopt(&self.socket, sockopt::RcvBufForce, &bytes)
            .or_else(|_| setsockopt(&self.socket, sockopt::RcvBuf, &bytes))
            .map_err(Error::from)
    }

    /// Sends a request. The result is empty for a command that has no reply.
    pub fn call(&mut self, command: u8, request: &Attributes) -> Result<Attributes> {
        self.call_family(self.family, command, request, NO_WAIT)
            .map_err(|error| self.detect_unload(error))
    }

    /// Like [`Self::call`], for a command that the kernel answers later. Do not use it on a socket
    /// that gets notifications, which could fill the buffer and make the kernel drop the reply.
    pub(crate) fn call_and_wait(
        &mut self,
        command: u8,
        request: &Attributes,
    ) -> Result<Attributes> {
        self.call_family(self.family, command, request, 0)
            .map_err(|error| self.detect_unload(error))
    }

    fn call_family(
        &mut self,
        family: u16,
        command: u8,
        request: &Attributes,
        flags: libc::c_int,
    ) -> Result<Attributes> {
        let mut reply = Attributes::new();
        self.send(family, command, NLM_F_ACK, request)?;
        while let Some(part) = self.next_reply(flags)? {
            reply = part;
        }
        Ok(reply)
    }

    /// Runs a dump, and decodes each of its entries.
    pub fn dump<T>(
        &mut self,
        command: u8,
        request: &Attributes,
        decode: impl Fn(&Attributes) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut entries = Vec::new();
        self.send(self.family, command, NLM_F_DUMP, request)?;
        while let Some(entry) = self
            .next_reply(0)
            .map_err(|error| self.detect_unload(error))?
        {
            entries.push(decode(&entry));
        }
        // Report a decoding error only after the whole dump has been read, since a socket runs one
        // dump at a time.
        entries.into_iter().collect()
    }

    /// Turns a bare ENOENT into [`Error::no_module`] if the module has been unloaded. A family that
    /// is gone gives that errno, but so do some of its commands.
    fn detect_unload(&mut self, error: Error) -> Error {
        if error != Errno::ENOENT.into() {
            return error;
        }
        match self.family_id() {
            Ok(id) if id == self.family => error,
            Ok(_) => Error::no_module(),
            Err(other) => other,
        }
    }

    fn send(&mut self, family: u16, command: u8, flags: u16, request: &Attributes) -> Result<()> {
        let too_long = |_| Error::from(Errno::EMSGSIZE);
        let mut payload = vec![command, uapi::FERRY_FAMILY_VERSION as u8, 0, 0];
        request.0.emit(&mut payload).map_err(too_long)?;

        // Notifications carry the sequence number 0.
        self.sequence = self.sequence.checked_add(1).unwrap_or(1);
        let header = NetlinkHeader::new(NLM_F_REQUEST | flags, self.sequence, 0);
        let mut datagram = Vec::new();
        let message = NetlinkMessage::new(header, DefaultMessage::new(family, payload).into());
        message.emit(&mut datagram).map_err(too_long)?;
        self.socket.send(&datagram, 0)?;
        Ok(())
    }

    /// The next part of the reply to the last request, or `None` at its end.
    fn next_reply(&mut self, flags: libc::c_int) -> Result<Option<Attributes>> {
        loop {
            let message = self.receive(flags).map_err(|error| match error.errno() {
                // The reply should have been there, so a full buffer has dropped it.
                Errno::EAGAIN => Errno::ENOBUFS.into(),
                _ => error,
            })?;
            let (header, payload) = message.into_parts();
            match payload {
                NetlinkPayload::InnerMessage(message) if is_notification(&header) => {
                    self.notifications.push_back(Message::parse(&message)?);
                }
                _ if header.sequence_number != self.sequence => {}
                NetlinkPayload::InnerMessage(message) => {
                    return Ok(Some(Message::parse(&message)?.attributes));
                }
                NetlinkPayload::Error(end) => return outcome(end.code, end.extended_ack),
                NetlinkPayload::Done(end) => {
                    return outcome(end.code.unwrap_or(0), end.extended_ack);
                }
                _ => {}
            }
        }
    }

    /// Waits for a notification. ENOBUFS means that some were lost.
    pub fn notification(&mut self) -> Result<Message> {
        self.next_notification(0)
    }

    /// As [`Self::notification`], but returns `None` rather than wait.
    pub fn try_notification(&mut self) -> Result<Option<Message>> {
        match self.next_notification(libc::MSG_DONTWAIT) {
            Err(error) if error.is(Errno::EAGAIN) => Ok(None),
            other => other.map(Some),
        }
    }

    fn next_notification(&mut self, flags: libc::c_int) -> Result<Message> {
        if let Some(message) = self.notifications.pop_front() {
            return Ok(message);
        }
        loop {
            match self.receive(flags)?.into_parts() {
                (header, NetlinkPayload::InnerMessage(message)) if is_notification(&header) => {
                    return Message::parse(&message);
                }
                _ => {}
            }
        }
    }

    fn receive(&mut self, flags: libc::c_int) -> Result<NetlinkMessage<DefaultMessage>> {
        loop {
            if let Some(message) = self.unread.pop_front() {
                return Ok(message);
            }
            self.datagram.clear();
            match self.socket.recv(&mut self.datagram, flags) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                other => other?,
            };
            let mut rest = self.datagram.as_slice();
            while !rest.is_empty() {
                let message = NetlinkMessage::deserialize(rest).map_err(Error::malformed)?;
                let length = (message.header.length as usize).next_multiple_of(4);
                rest = rest.get(length..).unwrap_or_default();
                self.unread.push_back(message);
            }
        }
    }
}

fn is_notification(header: &NetlinkHeader) -> bool {
    header.sequence_number == 0
}

/// The end of a reply: `None` for success, or the error with the kernel's extended ACK text.
fn outcome(code: i32, details: Vec<ExtendedAckAttribute>) -> Result<Option<Attributes>> {
    if code >= 0 {
        return Ok(None);
    }
    let errno = Errno::from_raw(code.saturating_neg());
    let explained = details.into_iter().find_map(|detail| match detail {
        ExtendedAckAttribute::Msg(message) => Some(Error::new(errno, message)),
        _ => None,
    });
    Err(explained.unwrap_or_else(|| errno.into()))
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
