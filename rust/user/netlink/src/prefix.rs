// SPDX-License-Identifier: GPL-2.0

//! Ranges of GIDs and IP addresses.

use std::{fmt, net::IpAddr};

use serde::{Serialize, Serializer};

use crate::{attributes::Payload, Gid};

const GID_BITS: u8 = 128;
const IPV4_BITS: u8 = 32;

/// The leading bits of a GID or IP address, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    start: Gid,
    bits: u8,
}

impl Prefix {
    /// Reads `ADDRESS[/BITS]`, of IPv4 or IPv6.
    pub fn parse_subnet(text: &str) -> Result<Self, String> {
        let (address, bits) = split(text);
        let expected = "a subnet is an IP address and a length, as in 192.0.2.0/24";
        let address: IpAddr = address.parse().map_err(|_| expected)?;
        let width = match address {
            IpAddr::V4(_) => IPV4_BITS,
            IpAddr::V6(_) => GID_BITS,
        };
        Self::new(address.into(), bits, width)
    }

    /// Reads `GID[/BITS]`.
    pub fn parse_gid(text: &str) -> Result<Self, String> {
        let (gid, bits) = split(text);
        Self::new(gid.parse()?, bits, GID_BITS)
    }

    /// `length` is the text after the slash. It counts within the last `width` bits of `start`.
    fn new(start: Gid, length: Option<&str>, width: u8) -> Result<Self, String> {
        let length = length.map_or(Some(width), |text| text.parse().ok());
        let spare = length
            .and_then(|length| width.checked_sub(length))
            .ok_or_else(|| format!("the length after the slash is a number from 0 to {width}"))?;
        let mask = u128::MAX.checked_shl(spare.into()).unwrap_or(0);
        let prefix = Self {
            start: Gid((u128::from_be_bytes(start.0) & mask).to_be_bytes()),
            bits: GID_BITS - spare,
        };
        // Clearing the extra bits could admit a whole subnet where one node was meant.
        if prefix.start != start {
            return Err(format!(
                "bits are set beyond the length: write {prefix} for the range, \
                 or no length for the one address"
            ));
        }
        Ok(prefix)
    }
}

fn split(text: &str) -> (&str, Option<&str>) {
    text.split_once('/')
        .map_or((text, None), |(start, bits)| (start, Some(bits)))
}

impl Payload for Prefix {
    fn encode(&self) -> Vec<u8> {
        [&self.start.0[..], &[self.bits]].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (&bits, start) = bytes.split_last()?;
        Gid::decode(start).map(|start| Self { start, bits })
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ipv4_bits = self.bits.checked_sub(GID_BITS - IPV4_BITS);
        match (self.start.address(), ipv4_bits) {
            (IpAddr::V4(address), Some(bits)) => write!(out, "{address}/{bits}"),
            _ => write!(out, "{}/{}", self.start, self.bits),
        }
    }
}

impl Serialize for Prefix {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_of_ipv4_is_mapped() {
        let prefix = Prefix::parse_subnet("192.0.2.0/24").unwrap();
        assert_eq!(prefix.encode()[10..], [0xff, 0xff, 192, 0, 2, 0, 120]);
        assert_eq!(Prefix::decode(&prefix.encode()), Some(prefix));
        assert_eq!(Prefix::parse_gid("::ffff:192.0.2.0/120"), Ok(prefix));
    }

    #[test]
    fn prefixes_print_as_they_are_read() {
        for text in ["0.0.0.0/0", "192.0.2.7/32", "::/0", "fd00::/8"] {
            assert_eq!(Prefix::parse_subnet(text).unwrap().to_string(), text);
        }
        let port = Prefix::parse_gid("fe80:0000:0000:0000:0002:c903:0001:2345").unwrap();
        assert_eq!(port.to_string(), "fe80::2:c903:1:2345/128");
    }

    #[test]
    fn what_is_unclear_is_refused() {
        let cause = |text| Prefix::parse_subnet(text).unwrap_err();
        assert!(cause("192.0.2.7/24").contains("write 192.0.2.0/24"));
        assert!(cause("192.0.2.0/33").contains("0 to 32"));
        assert!(cause("192.0.2.0/").contains("0 to 32"));
        assert!(cause("192.0.2/24").contains("as in"));
        assert!(Prefix::parse_gid("fe80::/129").is_err());
    }
}
