// SPDX-License-Identifier: GPL-2.0

//! The local RDMA ports, as the module sees them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{uapi::*, Attributes, Client, Error, Gid, Result};

/// The bit of a P_Key that makes its holder a full member of the partition.
pub const FULL_MEMBER: u16 = 0x8000;

/// The partition that a P_Key names, whatever the membership.
pub fn partition(pkey: u16) -> u16 {
    pkey & !FULL_MEMBER
}

/// The kind of RDMA network that a port is on. The netlink family calls it `wire`.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    #[default]
    Infiniband,
    Roce,
    Iwarp,
}

impl Transport {
    pub(crate) fn from_code(code: u32) -> Result<Self> {
        match code {
            FERRY_WIRE_INFINIBAND => Ok(Self::Infiniband),
            FERRY_WIRE_ROCE => Ok(Self::Roce),
            FERRY_WIRE_IWARP => Ok(Self::Iwarp),
            _ => Err(Error::malformed(format_args!("unknown wire {code}"))),
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Infiniband => "infiniband",
            Self::Roce => "roce",
            Self::Iwarp => "iwarp",
        })
    }
}

/// A snapshot of a local port. The LIDs and the SA's fields mean something only on InfiniBand.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Port {
    pub device: String,
    pub number: u32,
    pub node_guid: u64,
    /// How many ports the device has.
    pub port_count: u32,
    pub transport: Transport,
    pub active: bool,
    pub gids: Vec<Gid>,
    /// The valid entries of the P_Key table, in its order.
    pub pkeys: Vec<u16>,
    pub lid: u32,
    pub lmc: u8,
    pub sm_lid: u32,
    pub subnet_timeout: u8,
    pub ifindex: Option<u32>,
    /// The state of the port's subscription to the SA's notices: one of `FERRY_SUBSCRIPTION_*`.
    pub subscription: u32,
    /// Whether the SA has a QoS policy, if that is known.
    pub qos: Option<bool>,
    /// The SA has stopped answering this port.
    pub sa_silent: bool,
}

impl Port {
    fn decode(port: &Attributes) -> Result<Self> {
        let mut pkeys = port.all(FERRY_A_PORT_PKEY)?;
        pkeys.retain(|&pkey| partition(pkey) != 0);
        Ok(Self {
            device: port.require(FERRY_A_PORT_DEVICE)?,
            number: port.require(FERRY_A_PORT_PORT)?,
            node_guid: port.get_or_default(FERRY_A_PORT_NODE_GUID)?,
            port_count: port.get_or_default(FERRY_A_PORT_PORT_COUNT)?,
            transport: Transport::from_code(port.require(FERRY_A_PORT_WIRE)?)?,
            active: port.flag(FERRY_A_PORT_ACTIVE),
            gids: port.all(FERRY_A_PORT_GID)?,
            pkeys,
            lid: port.get_or_default(FERRY_A_PORT_LID)?,
            lmc: port.get_or_default(FERRY_A_PORT_LMC)?,
            sm_lid: port.get_or_default(FERRY_A_PORT_SM_LID)?,
            subnet_timeout: port.get_or_default(FERRY_A_PORT_SUBNET_TIMEOUT)?,
            ifindex: port.get(FERRY_A_PORT_IFINDEX)?,
            subscription: port.get_or_default(FERRY_A_PORT_SUBSCRIPTION)?,
            qos: port.get::<u8>(FERRY_A_PORT_QOS)?.map(|qos| qos != 0),
            sa_silent: port.flag(FERRY_A_PORT_SA_SILENT),
        })
    }

    pub fn is_infiniband(&self) -> bool {
        self.transport == Transport::Infiniband
    }

    /// The first GID. On InfiniBand it holds the subnet prefix and the port's GUID.
    pub fn gid(&self) -> Option<Gid> {
        self.gids.first().copied()
    }

    /// The port's P_Key in the partition of `pkey`: as a full member if it is one, or else as a
    /// limited member. `None` if the port is not in the partition.
    pub fn membership(&self, pkey: u16) -> Option<u16> {
        let is_in_partition = |own: &u16| partition(*own) == partition(pkey);
        self.pkeys.iter().copied().filter(is_in_partition).max()
    }

    /// Like [`Self::membership`], where `None` stands for the port's first partition.
    pub fn membership_or_first(&self, pkey: Option<u16>) -> Option<u16> {
        self.membership(pkey.or(self.pkeys.first().copied())?)
    }

    /// Whether the port is among those that a device and number, each optional, select.
    pub fn matches(&self, device: Option<&str>, number: Option<u32>) -> bool {
        device.is_none_or(|device| device == self.device)
            && number.is_none_or(|number| number == self.number)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.device, self.number)
    }
}

impl Client {
    /// The ports, sorted by device name and number.
    pub fn ports(&mut self) -> Result<Vec<Port>> {
        let mut ports = self.dump(FERRY_CMD_PORT_GET, &Attributes::new(), Port::decode)?;
        ports.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
        Ok(ports)
    }
}
