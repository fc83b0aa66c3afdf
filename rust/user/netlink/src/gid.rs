// SPDX-License-Identifier: GPL-2.0

//! GIDs, in every spelling that the InfiniBand tools use.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use serde::{de, Deserialize, Deserializer, Serialize, Serializer};

use crate::text::in_brackets;

/// A port's global identifier. It prints in canonical IPv6 notation.
#[derive(Clone, Copy, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    pub fn new(prefix: u64, guid: u64) -> Self {
        Self(((u128::from(prefix) << 64) | u128::from(guid)).to_be_bytes())
    }

    pub fn prefix(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    pub fn guid(self) -> u64 {
        u128::from_be_bytes(self.0) as u64
    }

    pub fn is_multicast(self) -> bool {
        self.0[0] == 0xff
    }

    /// `None` for the zero GID, which stands for "any" in a request.
    pub fn specified(self) -> Option<Self> {
        (self != Self::default()).then_some(self)
    }

    /// The address that the GID of a RoCE or iWARP port stands for.
    pub fn address(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self(address.to_ipv6_mapped().octets()),
            IpAddr::V6(address) => Self(address.octets()),
        }
    }
}

fn hex_digits(text: &str) -> Option<&str> {
    let bare = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let digits = bare.unwrap_or(text);
    let is_hex = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_hex.then_some(digits)
}

/// Reads `bits` bits of hex digits, either in one piece or in equally long groups between colons.
fn grouped_hex(text: &str, bits: usize) -> Option<u128> {
    let groups: Vec<&str> = text.split(':').map(hex_digits).collect::<Option<_>>()?;
    let digits = groups.concat();
    let has_right_length = |group: &&str| group.len() * groups.len() == bits / 4;
    let even = groups.iter().all(has_right_length);
    even.then(|| u128::from_str_radix(&digits, 16).ok())?
}

/// Reads OpenSM's `0xPREFIX:0xGUID`, whose halves may lack their leading zeros.
fn halves(text: &str) -> Option<Gid> {
    let half = |text: &str| {
        let digits = hex_digits(text).filter(|digits| digits.len() < text.len())?;
        u64::from_str_radix(digits, 16).ok()
    };
    let (prefix, guid) = text.split_once(':')?;
    Some(Gid::new(half(prefix)?, half(guid)?))
}

impl FromStr for Gid {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(address) = in_brackets(text).unwrap_or(text).parse::<Ipv6Addr>() {
            Ok(Self(address.octets()))
        } else if let Some(bits) = grouped_hex(text, 128) {
            Ok(Self(bits.to_be_bytes()))
        } else if let Some(gid) = halves(text) {
            Ok(gid)
        } else if grouped_hex(text, 64).is_some() {
            Err("it is a GUID; a GID also has the subnet prefix, as in fe80::2:c903:1:2345")
        } else if text.parse::<Ipv4Addr>().is_ok() {
            Err("it is an IPv4 address; as a RoCE GID, write ::ffff: before it")
        } else {
            Err("a GID has 128 bits, as in fe80::2:c903:1:2345")
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(formatter)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl Serialize for Gid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Gid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(de::Error::custom)
    }
}
