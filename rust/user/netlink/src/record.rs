// SPDX-License-Identifier: GPL-2.0

//! The SA's PathRecord (InfiniBand Architecture, volume 1, section 15.2.5.16).

use serde::{Deserialize, Serialize};

use crate::Gid;

/// The selector "exactly", in the top bits of the MTU, rate and lifetime.
const EXACTLY: u8 = 2 << 6;
const CODE: u8 = 0x3f;
const REVERSIBLE: u8 = 0x80;

/// A path. The MTU, rate and lifetime are InfiniBand's codes, without selectors.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub struct PathRecord {
    pub service_id: u64,
    pub dgid: Gid,
    pub sgid: Gid,
    pub dlid: u16,
    pub slid: u16,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub reversible: bool,
    pub pkey: u16,
    pub qos_class: u16,
    pub sl: u8,
    pub mtu: u8,
    pub rate: u8,
    pub packet_life: u8,
    pub preference: u8,
}

impl PathRecord {
    pub const LENGTH: usize = 64;

    pub fn from_bytes(bytes: &[u8; Self::LENGTH]) -> Self {
        fn at<const N: usize>(bytes: &[u8; PathRecord::LENGTH], offset: usize) -> [u8; N] {
            std::array::from_fn(|index| bytes[offset + index])
        }

        let qos_class_and_sl = u16::from_be_bytes(at(bytes, 52));
        Self {
            service_id: u64::from_be_bytes(at(bytes, 0)),
            dgid: Gid(at(bytes, 8)),
            sgid: Gid(at(bytes, 24)),
            dlid: u16::from_be_bytes(at(bytes, 40)),
            slid: u16::from_be_bytes(at(bytes, 42)),
            flow_label: (u32::from_be_bytes(at(bytes, 44)) >> 8) & 0xf_ffff,
            hop_limit: bytes[47],
            traffic_class: bytes[48],
            reversible: bytes[49] & REVERSIBLE != 0,
            pkey: u16::from_be_bytes(at(bytes, 50)),
            qos_class: qos_class_and_sl >> 4,
            sl: (qos_class_and_sl & 0xf) as u8,
            mtu: bytes[54] & CODE,
            rate: bytes[55] & CODE,
            packet_life: bytes[56] & CODE,
            preference: bytes[57],
        }
    }

    pub fn to_bytes(&self) -> [u8; Self::LENGTH] {
        let flow_label_and_hop_limit =
            ((self.flow_label & 0xf_ffff) << 8) | u32::from(self.hop_limit);
        let qos_class_and_sl = (self.qos_class << 4) | u16::from(self.sl & 0xf);
        let mut bytes = [0; Self::LENGTH];
        bytes[0..8].copy_from_slice(&self.service_id.to_be_bytes());
        bytes[8..24].copy_from_slice(&self.dgid.0);
        bytes[24..40].copy_from_slice(&self.sgid.0);
        bytes[40..42].copy_from_slice(&self.dlid.to_be_bytes());
        bytes[42..44].copy_from_slice(&self.slid.to_be_bytes());
        bytes[44..48].copy_from_slice(&flow_label_and_hop_limit.to_be_bytes());
        bytes[48] = self.traffic_class;
        bytes[49] = if self.reversible { REVERSIBLE } else { 0 };
        bytes[50..52].copy_from_slice(&self.pkey.to_be_bytes());
        bytes[52..54].copy_from_slice(&qos_class_and_sl.to_be_bytes());
        bytes[54] = EXACTLY | self.mtu & CODE;
        bytes[55] = EXACTLY | self.rate & CODE;
        bytes[56] = EXACTLY | self.packet_life & CODE;
        bytes[57] = self.preference;
        bytes
    }
}
