// SPDX-License-Identifier: GPL-2.0

//! Destinations, and what is known of a peer.

use crate::bindings::{self, ferry_dest, ferry_peer_info, read_member, write_member};
use core::net::IpAddr;
use kernel::{error::to_result, fmt, prelude::*};

/// A GID, in network order.
pub type Gid = [u8; 16];

/// A destination, as `enum ferry_dest_type` describes each kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dest<'a> {
    /// A port's GID.
    Gid(Gid),
    /// An address on RoCE, iWARP or IPoIB.
    Ip(IpAddr),
    /// A name that the resolver knows.
    Name(&'a CStr),
}

impl<'a> Dest<'a> {
    /// Parses an IPv4 address, a GID or IPv6 address, or a name. Any context.
    pub fn parse(text: &'a CStr) -> Result<Self> {
        let mut raw = ferry_dest::default();
        // SAFETY: `text` is a C string, and `raw` is writable.
        to_result(unsafe { bindings::ferry_dest_parse(text.as_char_ptr(), &mut raw) })?;
        Ok(Dest::address_of(&raw).unwrap_or(Self::Name(text)))
    }

    /// The result points into `self` if that is a name.
    pub(crate) fn to_raw(self) -> ferry_dest {
        let mut raw = ferry_dest::default();
        let value = &mut raw.__bindgen_anon_1;
        // SAFETY: The union has a member for each of these. An address is its bytes.
        raw.type_ = unsafe {
            match self {
                Self::Gid(gid) => {
                    write_member(value, gid);
                    bindings::FERRY_DEST_GID
                }
                Self::Ip(IpAddr::V4(ip)) => {
                    write_member(value, ip.octets());
                    bindings::FERRY_DEST_IPV4
                }
                Self::Ip(IpAddr::V6(ip)) => {
                    write_member(value, ip.octets());
                    bindings::FERRY_DEST_IPV6
                }
                Self::Name(name) => {
                    write_member(value, name.as_char_ptr());
                    bindings::FERRY_DEST_NAME
                }
            }
        };
        raw
    }
}

impl Dest<'static> {
    /// `None` for a name.
    fn address_of(raw: &ferry_dest) -> Option<Self> {
        let value = &raw.__bindgen_anon_1;
        // SAFETY: Each arm reads the bytes of the member that the type names.
        unsafe {
            match raw.type_ {
                bindings::FERRY_DEST_GID => Some(Self::Gid(read_member(value))),
                bindings::FERRY_DEST_IPV4 => {
                    Some(Self::Ip(read_member::<[u8; 4], _>(value).into()))
                }
                bindings::FERRY_DEST_IPV6 => {
                    Some(Self::Ip(read_member::<[u8; 16], _>(value).into()))
                }
                _ => None,
            }
        }
    }
}

impl fmt::Display for Dest<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = [0; crate::NAME_MAX + 1];
        // SAFETY: A name in the destination is borrowed from `self`, and `text` has that size.
        unsafe { bindings::ferry_dest_print(&self.to_raw(), text.as_mut_ptr(), text.len()) };
        let text = CStr::from_bytes_until_nul(&text).map_err(|_| fmt::Error)?;
        fmt::Display::fmt(text, out)
    }
}

/// The node at the other end, as in `struct ferry_peer_info`.
#[derive(Clone, Copy)]
pub struct Peer {
    /// The peer's ID, as the peer states it.
    pub node_id: u64,
    /// Changes each time that the peer starts.
    pub incarnation: u64,
    /// The peer's GID or IP address on the session's newest lane, if there has been a lane.
    pub address: Option<Dest<'static>>,
    /// The peer has proved that it has one of this machine's cluster keys.
    pub has_proved_key: bool,
}

impl Peer {
    pub(crate) fn from_raw(raw: &ferry_peer_info) -> Self {
        Self {
            node_id: raw.node_id,
            incarnation: raw.incarnation,
            address: Dest::address_of(&raw.addr),
            has_proved_key: raw.flags & u64::from(bindings::FERRY_PEER_KEY_PROVED) != 0,
        }
    }
}
