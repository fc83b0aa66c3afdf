// SPDX-License-Identifier: GPL-2.0

//! Destinations, as users name them.

use crate::proto::gid::Gid;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Bytes in the longest name.
pub const NAME_MAX: usize = 255;

/// The most addresses and GIDs that a name stands for.
pub const ADDRESSES_MAX: usize = 8;

/// A name for the resolver, in lower case.
#[derive(Clone, PartialEq, Eq)]
pub struct HostName {
    len: u8,
    bytes: [u8; NAME_MAX],
}

impl HostName {
    /// Whether `text` can be a name: not empty, not too long, with no space or control character.
    pub fn allows(text: &[u8]) -> bool {
        let printable = |byte: &u8| *byte > b' ' && !byte.is_ascii_control();
        (1..=NAME_MAX).contains(&text.len()) && text.iter().all(printable)
    }

    /// Copies `text` in lower case. `None` unless [`Self::allows`] accepts `text`.
    pub fn new(text: &[u8]) -> Option<Self> {
        let mut name = Self {
            len: Self::allows(text).then_some(text.len() as u8)?,
            bytes: [0; NAME_MAX],
        };
        for (to, from) in name.bytes.iter_mut().zip(text) {
            *to = from.to_ascii_lowercase();
        }
        Some(name)
    }

    /// The name, without a NUL.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}

/// The destination of a query or a connection.
#[derive(Clone, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "there is no allocator")]
pub enum Dest {
    /// A port on InfiniBand, or an IP address in the form of a GID.
    Gid(Gid),
    /// An address on RoCE, iWARP or IPoIB, or one that the resolver knows.
    Ip(IpAddr),
    /// A link-local IPv6 address, and the index of the interface on whose link it is.
    LinkLocal(Gid, u32),
    /// A name that the resolver knows.
    Name(HostName),
}

/// Splits text such as `fe80::1%eth0` into a link-local address and its zone, which names an
/// interface.
///
/// [`Dest::parse`] leaves such text as a name, because only the module can look the interface up.
pub fn split_zone(text: &[u8]) -> Option<(Gid, &[u8])> {
    let (address, zone) = text.split_at(text.iter().position(|&byte| byte == b'%')?);
    let address = core::str::from_utf8(address).ok()?;
    let address = Gid(address.parse::<Ipv6Addr>().ok()?.octets());
    address.is_link_local().then_some((address, zone.get(1..)?))
}

impl Dest {
    /// The destination for an IP address in the form of a GID. `ifindex` is kept only if the
    /// address is link-local.
    pub fn ip(address: Gid, ifindex: u32) -> Self {
        if address.is_link_local() && ifindex != 0 {
            Self::LinkLocal(address, ifindex)
        } else {
            Self::Ip(address.to_ip())
        }
    }

    /// The destination's GID or IP address, or `None` for a name.
    pub fn address(&self) -> Option<Gid> {
        match self {
            Self::Gid(gid) | Self::LinkLocal(gid, _) => Some(*gid),
            Self::Ip(ip) => Some(Gid::from(*ip)),
            Self::Name(_) => None,
        }
    }

    /// The interface of a link-local address, or 0 for any other destination.
    pub fn zone(&self) -> u32 {
        match self {
            Self::LinkLocal(_, ifindex) => *ifindex,
            _ => 0,
        }
    }

    /// Parses an IPv4 address, a GID or a name. An IPv6 address looks like a GID, and is taken as
    /// one.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let as_str = core::str::from_utf8(text).unwrap_or_default();
        if let Ok(address) = as_str.parse::<Ipv4Addr>() {
            Some(Self::Ip(address.into()))
        } else if let Ok(gid) = as_str.parse::<Ipv6Addr>() {
            Some(Self::Gid(Gid(gid.octets())))
        } else {
            HostName::new(text).map(Self::Name)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_is_told_from_the_others() {
        assert!(Dest::parse(b"10.0.0.2") == Some(Dest::Ip([10, 0, 0, 2].into())));
        let gid = Gid(((0xfe80 << 112) | 0x201_u128).to_be_bytes());
        assert!(Dest::parse(b"FE80::0201") == Some(Dest::Gid(gid)));
        assert!(Dest::parse(b"Node-1") == HostName::new(b"node-1").map(Dest::Name));
    }

    #[test]
    fn a_name_is_short_and_printable() {
        assert!(Dest::parse(&[b'a'; NAME_MAX]).is_some());
        for text in [&b""[..], b"a b", b"a\n", b"a\x7f", &[b'a'; NAME_MAX + 1]] {
            assert!(Dest::parse(text).is_none(), "{text:?}");
        }
    }
}
