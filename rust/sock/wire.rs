// SPDX-License-Identifier: GPL-2.0

//! What sockets say to each other on a channel. `Documentation/sockets.rst` specifies it.

use crate::{os::constants::*, socket::Kind};
use core::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    num::Wrapping,
};
use ferry::{Flags, Options};
use kernel::prelude::*;

/// The one service that sockets connect to, so that no program can reach another.
pub(crate) const SERVICE: &CStr = c"sockets";

/// The signal for the peer's eventfd.
pub(crate) const SIGNAL_PROGRAM: u64 = 1 << 0;
/// The signal that the sender's socket is closed, and reads no more.
const SIGNAL_CLOSED: u64 = 1 << 1;
/// The signal that the sender has reset the connection. It reaches a peer that has stalled.
pub(crate) const SIGNAL_RESET: u64 = 1 << 2;
/// The message that ends the data of a connection that was reset.
pub(crate) const RESET: &[u8] = &[];

/// The signal for a socket that has closed after it had read `received` bytes. The peer can then
/// tell whether anything that it has sent was lost.
pub(crate) fn closed_signal(received: Wrapping<u32>) -> u64 {
    SIGNAL_CLOSED | (u64::from(received.0) << 32)
}

/// The inverse of [`closed_signal`], or `None` if `bits` are other signals.
pub(crate) fn received_by_closed(bits: u64) -> Option<Wrapping<u32>> {
    (bits & SIGNAL_CLOSED != 0).then_some(Wrapping((bits >> 32) as u32))
}

/// The options of both ends of a socket's channel.
pub(crate) fn channel_options(timeout_ms: u32) -> Options {
    Options {
        flags: Flags::ATOMIC | Flags::ELASTIC | Flags::PIPELINE,
        timeout_ms,
        ..Options::default()
    }
}

/// Why a stream uses TCP, as in `enum ferry_socket_reason`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Reason {
    Loopback = FERRY_REASON_LOOPBACK,
    NoPath = FERRY_REASON_NO_PATH,
    NoAnswer = FERRY_REASON_NO_ANSWER,
    NoFerry = FERRY_REASON_NO_FERRY,
    NotAdmitted = FERRY_REASON_NOT_ADMITTED,
    NoListener = FERRY_REASON_NO_LISTENER,
    Option = FERRY_REASON_OPTION,
    Limit = FERRY_REASON_LIMIT,
    Source = FERRY_REASON_SOURCE,
    Peer = FERRY_REASON_PEER,
    Error = FERRY_REASON_ERROR,
}

impl Reason {
    /// The reason for an error of Ferry other than a refusal.
    pub(crate) fn of(error: Error) -> Self {
        match error {
            ENETUNREACH | ENETDOWN | ENODEV | EADDRNOTAVAIL | ENONET => Self::NoPath,
            ETIMEDOUT | EHOSTUNREACH | EMSGSIZE => Self::NoAnswer,
            ECONNREFUSED | ENOENT | EPROTONOSUPPORT | EOPNOTSUPP => Self::NoFerry,
            EPERM | EKEYREJECTED => Self::NotAdmitted,
            ENOMEM | ENOBUFS | EMFILE | EUSERS | EBUSY => Self::Limit,
            _ => Self::Error,
        }
    }
}

/// Why the service refuses a channel.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Refusal {
    /// No socket of that type listens there. This is also the answer to a probe.
    NoListener = 1,
    /// The listener's queue is full, and the peer should try again.
    Busy,
    /// The listener has an option that only TCP can honour.
    Option,
    /// The listener's user is at a limit, or memory is short.
    Limit,
    /// The source address is not known to be the peer's.
    Source,
}

impl Refusal {
    /// `None` for a reason that this version does not know.
    pub(crate) fn from_wire(reason: u32) -> Option<Self> {
        let all = [
            Self::NoListener,
            Self::Busy,
            Self::Option,
            Self::Limit,
            Self::Source,
        ];
        all.into_iter().find(|&refusal| refusal as u32 == reason)
    }
}

/// The data of a connect. A probe has none.
#[derive(Clone, Copy)]
pub(crate) struct ConnectData {
    pub(crate) kind: Kind,
    /// Both addresses are unspecified if the peer was given by GID or name.
    pub(crate) from: SocketAddr,
    pub(crate) to: SocketAddr,
}

const VERSION: u8 = 1;

/// [`ConnectData`] on the wire. Numbers are big-endian, and IPv4 addresses are mapped into IPv6.
#[derive(FromBytes, IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
pub(crate) struct EncodedConnectData {
    version: u8,
    is_packet: u8,
    reserved: [u8; 2],
    from_port: [u8; 2],
    to_port: [u8; 2],
    from: [u8; 16],
    to: [u8; 16],
}

pub(crate) fn mapped(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

impl ConnectData {
    pub(crate) fn encode(&self) -> EncodedConnectData {
        EncodedConnectData {
            version: VERSION,
            is_packet: (self.kind == Kind::Packet).into(),
            reserved: [0; 2],
            from_port: self.from.port().to_be_bytes(),
            to_port: self.to.port().to_be_bytes(),
            from: mapped(self.from.ip()).octets(),
            to: mapped(self.to.ip()).octets(),
        }
    }

    /// Ignores further bytes, which a later version may add.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (raw, _) = EncodedConnectData::read_from_prefix(bytes).ok()?;
        let kind = match (raw.version, raw.is_packet) {
            (VERSION, 0) => Kind::Stream,
            (VERSION, 1) => Kind::Packet,
            _ => return None,
        };
        let endpoint = |ip: [u8; 16], port| {
            SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), u16::from_be_bytes(port))
        };
        Some(Self {
            kind,
            from: endpoint(raw.from, raw.from_port),
            to: endpoint(raw.to, raw.to_port),
        })
    }
}
