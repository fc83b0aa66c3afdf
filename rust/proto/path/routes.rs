// SPDX-License-Identifier: GPL-2.0

//! What a broadcast of rtnetlink says about the routes.

use crate::proto::{attributes::Attributes, gid::Gid};
use core::net::IpAddr;

/// The groups for the routes and the rules of IPv4 and IPv6, and for next hops, as a mask.
pub const GROUPS: u32 = group(7) | group(8) | group(11) | group(19) | group(32);

const fn group(number: u32) -> u32 {
    1 << (number - 1)
}

const NEW_ROUTE: u16 = 24;
const DELETE_ROUTE: u16 = 25;
const INET: u8 = 2;
const INET6: u8 = 10;
const DESTINATION: u16 = 1;
/// The bytes of `struct nlmsghdr`, and of `struct rtmsg`.
const HEADER_LEN: usize = 16;
const ROUTE_LEN: usize = 12;

/// Routes within a prefix. Those of IPv4 are mapped into IPv6, and so have at least 96 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// Its first address.
    pub start: Gid,
    /// Its length.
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
    /// These have changed.
    Made(Prefix),
    /// These are about to: IPv4 announces a deletion first. It makes one change at a time.
    Announced(Prefix),
    /// A rule or a next hop may change any.
    Any,
}

impl Change {
    /// What is not understood may be any change.
    pub fn of(message: &[u8]) -> Self {
        Self::of_route(message).unwrap_or(Self::Any)
    }

    fn of_route(message: &[u8]) -> Option<Self> {
        let (header, body) = message.split_first_chunk::<HEADER_LEN>()?;
        let (&[family, bits, ..], attributes) = body.split_first_chunk::<ROUTE_LEN>()?;
        let (kind, attributes) = (
            u16::from_ne_bytes([header[4], header[5]]),
            Attributes(attributes),
        );
        // A default route has no destination.
        let (start, bits) = match family {
            INET => (
                IpAddr::from(attributes.value::<[u8; 4]>(DESTINATION).unwrap_or_default()).into(),
                bits.checked_add(96)?,
            ),
            INET6 => (attributes.value(DESTINATION).unwrap_or_default(), bits),
            _ => return None,
        };
        let prefix = (bits <= 128).then_some(Prefix { start, bits })?;
        match (kind, family) {
            (DELETE_ROUTE, INET) => Some(Self::Announced(prefix)),
            (NEW_ROUTE | DELETE_ROUTE, _) => Some(Self::Made(prefix)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(kind: u16, family: u8, bits: u8, destination: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; HEADER_LEN + ROUTE_LEN];
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        (bytes[HEADER_LEN], bytes[HEADER_LEN + 1]) = (family, bits);
        if !destination.is_empty() {
            bytes.extend((4 + destination.len() as u16).to_ne_bytes());
            bytes.extend(DESTINATION.to_ne_bytes());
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
        const NEW_RULE: u16 = 32;
        for bytes in [
            message(NEW_RULE, 2, 8, &[10, 0, 0, 0]),
            message(24, 2, 33, &[]),
            vec![0; 20],
        ] {
            assert_eq!(Change::of(&bytes), Change::Any);
        }
    }
}
