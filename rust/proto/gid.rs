// SPDX-License-Identifier: GPL-2.0

//! Global identifiers.

use core::{
    fmt,
    net::{IpAddr, Ipv6Addr},
};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A GID, or an IP address in the form that RoCE gives it.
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
    /// Stands for no GID in particular.
    pub const ZERO: Self = Self([0; 16]);

    /// Whether this is [`Self::ZERO`].
    pub fn is_zero(&self) -> bool {
        u128::from_ne_bytes(self.0) == 0
    }

    /// The subnet prefix.
    pub fn prefix(&self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// Whether it names a group, as an MGID or as an IP address.
    pub fn is_multicast(&self) -> bool {
        self.to_ip().is_multicast()
    }

    /// Whether, as an IP address, it means something only together with an interface.
    pub fn is_link_local(&self) -> bool {
        Ipv6Addr::from(self.0).is_unicast_link_local()
    }

    /// The lowest and the highest address that start with its first `bits`.
    pub fn range(&self, bits: u8) -> (Self, Self) {
        let (number, rest) = (
            u128::from_be_bytes(self.0),
            u128::MAX.checked_shr(bits.into()).unwrap_or(0),
        );
        (
            Self((number & !rest).to_be_bytes()),
            Self((number | rest).to_be_bytes()),
        )
    }

    /// The IP address that it is on RoCE.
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
