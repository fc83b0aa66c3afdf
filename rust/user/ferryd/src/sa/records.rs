// SPDX-License-Identifier: GPL-2.0

//! The SA's records, as far as the daemon needs their fields (InfiniBand Architecture, volume 1,
//! sections 14.2.5 and 15.2.5).

use ferry_netlink::{partition, PathRecord};

use super::{message::field, Request};

/// A kind of record that the SA has.
pub trait Record {
    const NAME: &'static str;
    const ATTRIBUTE: u16;
    /// The length of the part that [`Self::parse`] reads.
    const BYTES: usize;

    fn parse(bytes: &[u8]) -> Self;
}

fn u8_at(bytes: &[u8], offset: usize) -> u8 {
    u8::from_be_bytes(field(bytes, offset))
}

fn u16_at(bytes: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes(field(bytes, offset))
}

fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_be_bytes(field(bytes, offset))
}

fn u64_at(bytes: &[u8], offset: usize) -> u64 {
    u64::from_be_bytes(field(bytes, offset))
}

/// Asks for the records of the port or the switch at `lid`, which each kind here has first.
pub fn at_lid<R: Record>(lid: u16) -> Request {
    Request::table::<R>().matching(1, 0, &lid.to_be_bytes())
}

impl Record for PathRecord {
    const NAME: &'static str = "PathRecord";
    const ATTRIBUTE: u16 = 0x35;
    const BYTES: usize = Self::LENGTH;

    fn parse(bytes: &[u8]) -> Self {
        Self::from_bytes(&field(bytes, 0))
    }
}

pub struct ClassPortInfo {
    pub has_qos: bool,
}

impl Record for ClassPortInfo {
    const NAME: &'static str = "ClassPortInfo";
    const ATTRIBUTE: u16 = 0x01;
    const BYTES: usize = 8;

    fn parse(bytes: &[u8]) -> Self {
        Self {
            has_qos: u32_at(bytes, 4) & (1 << 6) != 0,
        }
    }
}

/// A switch, or one port of an adapter or a router.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeRecord {
    pub lid: u16,
    pub is_adapter: bool,
    pub system_guid: u64,
    pub node_guid: u64,
    pub port_guid: u64,
    pub device_id: u16,
    pub port_number: u8,
    /// Whatever the node has chosen, up to its first NUL.
    pub description: String,
}

impl NodeRecord {
    pub fn of_port(guid: u64) -> Request {
        Request::table::<Self>().matching(1 << 8, 24, &guid.to_be_bytes())
    }
}

impl Record for NodeRecord {
    const NAME: &'static str = "NodeRecord";
    const ATTRIBUTE: u16 = 0x11;
    const BYTES: usize = 108;

    fn parse(bytes: &[u8]) -> Self {
        let description: [u8; 64] = field(bytes, 44);
        let text = description
            .split(|&byte| byte == 0)
            .next()
            .unwrap_or_default();
        Self {
            lid: u16_at(bytes, 0),
            is_adapter: u8_at(bytes, 6) == 1,
            system_guid: u64_at(bytes, 8),
            node_guid: u64_at(bytes, 16),
            port_guid: u64_at(bytes, 24),
            device_id: u16_at(bytes, 34),
            port_number: u8_at(bytes, 40),
            description: String::from_utf8_lossy(text).into(),
        }
    }
}

/// All that one end of a link contributes to the MTU, rate and SL of a path, in the wire's codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkEnd {
    width: u8,
    speed: u8,
    extended_speed: u8,
    mtu: u8,
    vls: u8,
    /// The capabilities that decide how the SA may express the rate.
    capabilities: (bool, u16),
}

pub struct PortInfoRecord {
    pub lid: u16,
    pub number: u8,
    pub is_active: bool,
    pub lmc: u8,
    pub link: LinkEnd,
}

impl PortInfoRecord {
    pub fn of_port(lid: u16, number: u8) -> Request {
        at_lid::<Self>(lid).matching(1 << 1, 2, &[number])
    }
}

impl Record for PortInfoRecord {
    const NAME: &'static str = "PortInfoRecord";
    const ATTRIBUTE: u16 = 0x12;
    const BYTES: usize = 68;

    fn parse(bytes: &[u8]) -> Self {
        const HAS_EXTENDED_SPEEDS: u32 = 1 << 14;
        const ACTIVE: u8 = 4;
        let info: [u8; 64] = field(bytes, 4);
        Self {
            lid: u16_at(bytes, 0),
            number: u8_at(bytes, 2),
            is_active: info[32] & 0xf == ACTIVE,
            lmc: info[34] & 7,
            link: LinkEnd {
                width: info[31],
                speed: info[35] >> 4,
                extended_speed: info[62] >> 4,
                mtu: info[41] & 0xf,
                vls: info[43] >> 4,
                capabilities: (
                    u32_at(&info, 20) & HAS_EXTENDED_SPEEDS != 0,
                    u16_at(&info, 60),
                ),
            },
        }
    }
}

/// One direction of a cable. Each end is a LID and a port number.
pub struct LinkRecord {
    pub from: (u16, u8),
    pub to: (u16, u8),
}

impl Record for LinkRecord {
    const NAME: &'static str = "LinkRecord";
    const ATTRIBUTE: u16 = 0x20;
    const BYTES: usize = 6;

    fn parse(bytes: &[u8]) -> Self {
        Self {
            from: (u16_at(bytes, 0), u8_at(bytes, 2)),
            to: (u16_at(bytes, 4), u8_at(bytes, 3)),
        }
    }
}

/// One block of a port's P_Key table. The SA gives it only for a trusted request.
pub struct PkeyTableRecord {
    pub lid: u16,
    pub port_number: u8,
    /// The valid entries.
    pub pkeys: Vec<u16>,
}

impl Record for PkeyTableRecord {
    const NAME: &'static str = "P_KeyTableRecord";
    const ATTRIBUTE: u16 = 0x33;
    const BYTES: usize = 72;

    fn parse(bytes: &[u8]) -> Self {
        let entries = (0..32).map(|index| u16_at(bytes, 8 + 2 * index));
        Self {
            lid: u16_at(bytes, 0),
            port_number: u8_at(bytes, 4),
            pkeys: entries.filter(|&pkey| partition(pkey) != 0).collect(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct SmInfoRecord {
    pub guid: u64,
    /// A counter that the SM advances as it works. OpenSM counts the SMPs that it has sent.
    pub activity: u32,
}

impl Record for SmInfoRecord {
    const NAME: &'static str = "SMInfoRecord";
    const ATTRIBUTE: u16 = 0x18;
    const BYTES: usize = 25;

    fn parse(bytes: &[u8]) -> Self {
        Self {
            guid: u64_at(bytes, 4),
            activity: u32_at(bytes, 20),
        }
    }
}
