// SPDX-License-Identifier: GPL-2.0

//! Parsing rtnetlink's broadcasts, to learn which routes have changed.

use crate::proto::{attributes::Attributes, gid::Gid};
use core::net::IpAddr;

/// The multicast groups to join, as a mask: `RTNLGRP_IPV4_ROUTE`, `RTNLGRP_IPV4_RULE`,
/// `RTNLGRP_IPV6_ROUTE`, `RTNLGRP_IPV6_RULE` and `RTNLGRP_NEXTHOP`.
pub const GROUPS: u32 = group(7) | group(8) | group(11) | group(19) | group(32);

const fn group(number: u32) -> u32 {
    1 << (number - 1)
}

const RTM_NEWROUTE: u16 = 24;
const RTM_DELROUTE: u16 = 25;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const RTA_DST: u16 = 1;
const NLMSGHDR_LEN: usize = 16;
const RTMSG_LEN: usize = 12;

/// The destination prefix of a route. An IPv4 prefix is mapped into IPv6, and so has at least 96
/// bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// The first address in the prefix.
    pub start: Gid,
    /// The length of the prefix.
    pub bits: u8,
}

impl Prefix {
    /// All of IPv4, and all of IPv6.
    pub const ALL: [Self; 2] = [
        Self {
            start: Gid(0xffff_0000_0000_u128.to_be_bytes()),
            bits: 96,
        },
        Self {
            start: Gid::ZERO,
            bits: 0,
        },
    ];
}

/// Which routes a message is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// The routes to this prefix have changed.
    Made(Prefix),
    /// The routes to this prefix are about to change: IPv4 announces a deletion before it makes it.
    /// IPv4 makes one change at a time, so only one such change can be outstanding.
    Announced(Prefix),
    /// Any route may have changed, as it may when a rule or a next hop changes.
    Any,
}

impl Change {
    /// Classifies a broadcast. A message that is not about one route, or is malformed, gives
    /// [`Self::Any`].
    pub fn of(message: &[u8]) -> Self {
        Self::of_route(message).unwrap_or(Self::Any)
    }

    fn of_route(message: &[u8]) -> Option<Self> {
        let (header, body) = message.split_first_chunk::<NLMSGHDR_LEN>()?;
        let (&[family, bits, ..], attributes) = body.split_first_chunk::<RTMSG_LEN>()?;
        let kind = u16::from_ne_bytes([header[4], header[5]]);
        let attributes = Attributes(attributes);
        // A default route has no destination.
        let (start, bits) = match family {
            AF_INET => (
                IpAddr::from(attributes.value::<[u8; 4]>(RTA_DST).unwrap_or_default()).into(),
                bits.checked_add(96)?,
            ),
            AF_INET6 => (attributes.value(RTA_DST).unwrap_or_default(), bits),
            _ => return None,
        };
        let prefix = (bits <= 128).then_some(Prefix { start, bits })?;
        match (kind, family) {
            (RTM_DELROUTE, AF_INET) => Some(Self::Announced(prefix)),
            (RTM_NEWROUTE | RTM_DELROUTE, _) => Some(Self::Made(prefix)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(kind: u16, family: u8, bits: u8, destination: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; NLMSGHDR_LEN + RTMSG_LEN];
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[NLMSGHDR_LEN] = family;
        bytes[NLMSGHDR_LEN + 1] = bits;
        if !destination.is_empty() {
            bytes.extend((4 + destination.len() as u16).to_ne_bytes());
            bytes.extend(RTA_DST.to_ne_bytes());
            bytes.extend(destination);
        }
        bytes
    }

    #[test]
    fn routes_name_their_prefix() {
        let start = IpAddr::from([10, 1, 0, 0]).into();
        let prefix = Prefix { start, bits: 112 };
        assert_eq!(
            Change::of(&message(24, 2, 16, &[10, 1, 0, 0])),
            Change::Made(prefix)
        );
        assert_eq!(
            Change::of(&message(25, 2, 16, &[10, 1, 0, 0])),
            Change::Announced(prefix)
        );
        assert_eq!(
            Change::of(&message(24, 2, 0, &[])),
            Change::Made(Prefix::ALL[0])
        );
        assert_eq!(
            Change::of(&message(25, 10, 0, &[])),
            Change::Made(Prefix::ALL[1])
        );
    }

    #[test]
    fn anything_else_may_change_every_route() {
        const RTM_NEWRULE: u16 = 32;
        for bytes in [
            message(RTM_NEWRULE, 2, 8, &[10, 0, 0, 0]),
            message(24, 2, 33, &[]),
            vec![0; 20],
        ] {
            assert_eq!(Change::of(&bytes), Change::Any);
        }
    }
}
