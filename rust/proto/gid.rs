// SPDX-License-Identifier: GPL-2.0

//! Global identifiers (GIDs), which the module also uses to hold IP addresses.

use core::{
    fmt,
    net::{IpAddr, Ipv6Addr},
};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A GID, or an IP address in the form of a RoCE GID: IPv6 as it is, and IPv4 mapped into IPv6.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    FromBytes,
    Immutable,
    IntoBytes,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// Means that no GID is given, or that any will do.
    pub const ZERO: Self = Self([0; 16]);

    /// Whether this is [`Self::ZERO`].
    pub fn is_zero(&self) -> bool {
        u128::from_ne_bytes(self.0) == 0
    }

    /// The subnet prefix.
    pub fn prefix(&self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// Whether this is a multicast group, as an MGID or as an IP address.
    pub fn is_multicast(&self) -> bool {
        self.to_ip().is_multicast()
    }

    /// Whether this is a link-local IPv6 address, which is ambiguous without an interface.
    pub fn is_link_local(&self) -> bool {
        Ipv6Addr::from(self.0).is_unicast_link_local()
    }

    /// The lowest and the highest address that share their first `bits` bits with this address.
    pub fn range(&self, bits: u8) -> (Self, Self) {
        let number = u128::from_be_bytes(self.0);
        let host_mask = u128::MAX.checked_shr(bits.into()).unwrap_or(0);
        (
            Self((number & !host_mask).to_be_bytes()),
            Self((number | host_mask).to_be_bytes()),
        )
    }

    /// The IP address that this GID stands for on RoCE. A mapped address becomes IPv4.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_ip().fmt(f)
    }
}
