// SPDX-License-Identifier: GPL-2.0

//! The admission rules: the addresses and partitions from which peers may have lanes.

use crate::proto::gid::Gid;
use crate::proto::path::key::PARTITION;

/// The most prefixes that an admin may list, and the most partitions.
pub const RULES_MAX: usize = 64;

/// A prefix of GIDs or IP addresses, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressPrefix {
    start: u128,
    bits: u8,
}

impl AddressPrefix {
    /// Reads 16 bytes of address, and one byte with the prefix's length in bits.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&address, &[bits @ 0..=128]) = bytes.split_first_chunk()? else {
            return None;
        };
        let start = u128::from_be_bytes(address) & Self::mask(bits);
        Some(Self { start, bits })
    }

    /// The inverse of [`Self::decode`].
    pub fn encode(&self) -> [u8; 17] {
        let mut bytes = [self.bits; 17];
        bytes[..16].copy_from_slice(&self.start.to_be_bytes());
        bytes
    }

    fn mask(bits: u8) -> u128 {
        !u128::MAX.checked_shr(bits.into()).unwrap_or(0)
    }

    fn contains(&self, address: &Gid) -> bool {
        u128::from_be_bytes(address.0) & Self::mask(self.bits) == self.start
    }
}

/// The addresses of a connection's far end.
#[derive(Clone, Copy, Debug, Default)]
pub struct RemoteEnd {
    /// The IP address, if the connection was made by one.
    pub ip: Option<Gid>,
    /// The GID and the P_Key, on InfiniBand.
    pub infiniband: Option<(Gid, u16)>,
}

impl RemoteEnd {
    /// Whether either address has a listed prefix, and on InfiniBand the partition is listed too.
    /// An empty list admits everyone.
    pub fn is_admitted(&self, prefixes: &[AddressPrefix], partitions: &[u16]) -> bool {
        let addresses = [self.ip, self.infiniband.map(|(gid, _)| gid)];
        let has_prefix = |address: &Gid| prefixes.iter().any(|prefix| prefix.contains(address));
        let is_listed = |pkey: u16| partitions.iter().any(|key| (key ^ pkey) & PARTITION == 0);
        (prefixes.is_empty() || addresses.iter().flatten().any(has_prefix))
            && (partitions.is_empty() || self.infiniband.is_none_or(|(_, pkey)| is_listed(pkey)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use core::net::IpAddr;

    fn gid(text: &str) -> Gid {
        text.parse::<IpAddr>().unwrap().into()
    }

    fn prefix(text: &str, bits: u8) -> Option<AddressPrefix> {
        let mut bytes = [bits; 17];
        bytes[..16].copy_from_slice(&gid(text).0);
        AddressPrefix::decode(&bytes)
    }

    #[test]
    fn a_prefix_ends_at_its_last_bit() {
        let subnet = prefix("10.0.3.9", 96 + 23).unwrap();
        let inside = ["10.0.1.255", "10.0.2.0", "10.0.3.255", "10.0.4.0"];
        assert_eq!(
            inside.map(|address| subnet.contains(&gid(address))),
            [false, true, true, false]
        );
        assert_eq!(
            AddressPrefix::decode(&subnet.encode()),
            prefix("10.0.2.0", 119)
        );
        assert!(prefix("::1", 0).unwrap().contains(&gid("fe80::2")));
        assert!(!prefix("::1", 128).unwrap().contains(&gid("::")));
        assert_eq!(
            (prefix("::", 129), AddressPrefix::decode(&[0; 16])),
            (None, None)
        );
    }

    #[test]
    fn ipoib_passes_by_either_address_and_needs_its_partition() {
        let origin = RemoteEnd {
            ip: Some(gid("10.0.0.1")),
            infiniband: Some((gid("fe80::1"), 0x8001)),
        };
        let admits =
            |text, partitions| origin.is_admitted(&[prefix(text, 128).unwrap()], partitions);
        assert!(admits("10.0.0.1", &[]) && admits("fe80::1", &[2, 1]));
        assert!(!admits("fe80::2", &[]) && !admits("fe80::1", &[0x8002]));
    }
}
