// SPDX-License-Identifier: GPL-2.0

//! A node's ports, as it tells its peers of them.

mod choice;

pub use choice::AnnouncementInputs;

use super::frame::{FrameWriter, Port, Ports, ACTIVE, STANDBY, WATCHING};
use super::{require, Violation};
use crate::proto::gid::Gid;
use zerocopy::{FromBytes as _, IntoBytes as _};

/// Most addresses that a node announces.
pub const PORTS_MAX: usize = 8;

/// What a port speaks. Later versions may add codes, which pair with nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TransportCode(pub u8);

impl TransportCode {
    /// Its address is a GID.
    pub const INFINIBAND: Self = Self(1);
    /// Its address is an IP address.
    pub const ROCE: Self = Self(2);
    /// Likewise.
    pub const IWARP: Self = Self(3);
}

/// Names a port of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Endpoint {
    /// What it speaks.
    pub transport: TransportCode,
    /// Where to dial it.
    pub address: Gid,
}

impl Endpoint {
    /// Whether its address is an IP address that needs an interface.
    pub fn is_scoped(&self) -> bool {
        self.transport != TransportCode::INFINIBAND && self.address.is_link_local()
    }

    pub(super) fn may_reach(&self, other: &Self) -> bool {
        let is_ipv4 = |it: &Self| it.address.to_ip().is_ipv4();
        self.transport == other.transport
            && is_ipv4(self) == is_ipv4(other)
            && self.is_scoped() == other.is_scoped()
    }

    pub(super) fn encode(&self, flags: u8, physical: u8) -> Port {
        Port {
            address: self.address.0,
            transport: self.transport.0,
            flags,
            physical,
            reserved: [0; 5],
        }
    }

    pub(super) fn decode(port: &Port) -> Self {
        Self {
            transport: TransportCode(port.transport),
            address: Gid(port.address),
        }
    }
}

/// The two ends of a lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortPair {
    /// This node's.
    pub own: Endpoint,
    /// The peer's.
    pub peer: Endpoint,
}

/// One address of a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortAddress {
    /// Where to dial it.
    pub endpoint: Endpoint,
    /// The port's link is up.
    pub active: bool,
    /// Its lanes are to carry traffic only while no other works.
    pub standby: bool,
    /// Numbers the node's physical ports from 1. With 0, the address counts as a port of its own.
    pub physical_port: u8,
    /// The length of its subnet's prefix, out of 128. The peer is not told.
    pub prefix_bits: u8,
}

impl PortAddress {
    /// Whether one of the peer's addresses is in the subnet of this one, which is this node's.
    pub(super) fn is_on_link(&self, peer: &Endpoint) -> bool {
        let number = |it: &Endpoint| u128::from_be_bytes(it.address.0);
        let common = (number(&self.endpoint) ^ number(peer)).leading_zeros();
        self.endpoint.may_reach(peer) && common >= self.prefix_bits.into()
    }

    pub(super) fn shares_port(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint
            || (self.physical_port != 0 && self.physical_port == other.physical_port)
    }
}

/// What a node tells a peer of itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Announcement {
    /// The port number on which it listens, or 0.
    pub listens_on: u16,
    /// It wants the session kept, even with no channel.
    pub(super) is_watching: bool,
    /// The node has more addresses than these. The peer is not told.
    pub(super) is_partial: bool,
    ports: [PortAddress; PORTS_MAX],
    len: u8,
}

impl Announcement {
    /// Adds an address, unless it is there or there is no room.
    pub fn push(&mut self, address: PortAddress) {
        let is_new = self.find(&address.endpoint).is_none();
        if let Some(free) = self.ports.get_mut(usize::from(self.len)).filter(|_| is_new) {
            (*free, self.len) = (address, self.len + 1);
        }
    }

    pub(super) fn ports(&self) -> &[PortAddress] {
        &self.ports[..self.len.into()]
    }

    pub(super) fn find(&self, endpoint: &Endpoint) -> Option<&PortAddress> {
        self.ports().iter().find(|it| it.endpoint == *endpoint)
    }

    pub(super) fn transmit(&self, frame: &mut FrameWriter<'_>) -> Option<()> {
        let head = Ports {
            listens_on: self.listens_on.into(),
            count: self.len,
            flags: u8::from(self.is_watching) * WATCHING,
            reserved: 0.into(),
        };
        let room = frame.put_with(0, &head, self.ports().len() * size_of::<Port>())?;
        for (to, address) in room.chunks_exact_mut(size_of::<Port>()).zip(self.ports()) {
            let flags = (u8::from(address.active) * ACTIVE) | (u8::from(address.standby) * STANDBY);
            let port = address.endpoint.encode(flags, address.physical_port);
            to.copy_from_slice(port.as_bytes());
        }
        Some(())
    }

    pub(super) fn parse(head: &Ports, rest: &[u8]) -> Result<Self, Violation> {
        let count = usize::from(head.count);
        require(count * size_of::<Port>() <= rest.len(), "truncated ports")?;
        let mut this = Self {
            listens_on: head.listens_on.get(),
            is_watching: head.flags & WATCHING != 0,
            ..Self::default()
        };
        let entries = rest.chunks_exact(size_of::<Port>()).take(count);
        for port in entries.filter_map(|bytes| Port::read_from_bytes(bytes).ok()) {
            this.push(PortAddress {
                endpoint: Endpoint::decode(&port),
                active: port.flags & ACTIVE != 0,
                standby: port.flags & STANDBY != 0,
                physical_port: port.physical,
                prefix_bits: 0,
            });
        }
        Ok(this)
    }
}
