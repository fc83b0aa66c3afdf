// SPDX-License-Identifier: GPL-2.0

//! The addresses of a node's ports, and the `Ports` chunk that announces them to a peer.

mod choice;

pub use choice::AnnouncementInputs;

use super::frame::{FrameWriter, Port, Ports, ACTIVE, STANDBY, WATCHING};
use super::{require, Violation};
use crate::proto::gid::Gid;
use zerocopy::{FromBytes as _, IntoBytes as _};

/// The most addresses that a node announces.
pub const PORTS_MAX: usize = 8;

/// A transport's code on the wire. Later versions may add codes, which pair with nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TransportCode(pub u8);

impl TransportCode {
    /// InfiniBand, whose addresses are GIDs.
    pub const INFINIBAND: Self = Self(1);
    /// RoCE, whose addresses are IP addresses.
    pub const ROCE: Self = Self(2);
    /// iWARP, whose addresses are IP addresses.
    pub const IWARP: Self = Self(3);
}

/// One end of a lane: a port, named by one of its addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Endpoint {
    /// The port's transport.
    pub transport: TransportCode,
    /// A GID, or an IP address with IPv4 mapped into IPv6.
    pub address: Gid,
}

impl Endpoint {
    /// Whether the address is a link-local IP address, which is valid only with an interface.
    pub fn is_scoped(&self) -> bool {
        self.transport != TransportCode::INFINIBAND && self.address.is_link_local()
    }

    /// Whether two endpoints have the same transport, IP version and scope, as a lane requires.
    pub(super) fn may_reach(&self, other: &Self) -> bool {
        let is_ipv4 = |endpoint: &Self| endpoint.address.to_ip().is_ipv4();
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
    /// This node's end.
    pub own: Endpoint,
    /// The peer's end.
    pub peer: Endpoint,
}

/// One address of a port, with the port's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortAddress {
    /// The transport and the address.
    pub endpoint: Endpoint,
    /// The port's link is up.
    pub active: bool,
    /// The port's lanes carry traffic only while no other lane works.
    pub standby: bool,
    /// The number of the physical port, from 1. With 0, the address counts as a port of its own.
    pub physical_port: u8,
    /// The length of the subnet's prefix, out of 128. It is not sent, and so is 0 for the peer.
    pub prefix_bits: u8,
}

impl PortAddress {
    /// Whether one of the peer's addresses is in the subnet of this address of this node.
    pub(super) fn is_on_link(&self, peer: &Endpoint) -> bool {
        let bits = |endpoint: &Endpoint| u128::from_be_bytes(endpoint.address.0);
        let common_bits = (bits(&self.endpoint) ^ bits(peer)).leading_zeros();
        self.endpoint.may_reach(peer) && common_bits >= self.prefix_bits.into()
    }

    /// Whether two addresses of one node belong to the same physical port.
    pub(super) fn shares_port(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint
            || (self.physical_port != 0 && self.physical_port == other.physical_port)
    }
}

/// The contents of a `Ports` chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Announcement {
    /// The port number on which the node listens, or 0.
    pub listens_on: u16,
    /// The node watches its peer, and so wants the session kept even with no channel.
    pub(super) is_watching: bool,
    /// The node has more addresses than these. This is not sent.
    pub(super) is_partial: bool,
    ports: [PortAddress; PORTS_MAX],
    len: u8,
}

impl Announcement {
    /// Adds an address, unless it is already there or the announcement is full.
    pub fn push(&mut self, address: PortAddress) {
        if self.find(&address.endpoint).is_some() {
            return;
        }
        if let Some(free) = self.ports.get_mut(usize::from(self.len)) {
            *free = address;
            self.len += 1;
        }
    }

    pub(super) fn ports(&self) -> &[PortAddress] {
        &self.ports[..self.len.into()]
    }

    pub(super) fn find(&self, endpoint: &Endpoint) -> Option<&PortAddress> {
        self.ports().iter().find(|port| port.endpoint == *endpoint)
    }

    /// Adds the `Ports` chunk to a frame. Returns `None` if the frame is full.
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

    /// Reads a `Ports` chunk. Addresses beyond [`PORTS_MAX`] are ignored.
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
