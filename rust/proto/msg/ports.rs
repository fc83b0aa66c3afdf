// SPDX-License-Identifier: GPL-2.0

//! A node's ports, as it tells its peers of them.

use super::frame::{Port, Ports, Writer, ACTIVE, WATCHING};
use super::{require, Violation};
use crate::proto::gid::Gid;
use zerocopy::{FromBytes as _, IntoBytes as _};

/// Most ports that a node announces.
pub const PORTS_MAX: usize = 8;

/// What a port speaks. Later versions may add codes, which pair with nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Medium(pub u8);

impl Medium {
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
    pub medium: Medium,
    /// Where to dial it.
    pub address: Gid,
}

impl Endpoint {
    pub(super) fn may_reach(&self, other: &Self) -> bool {
        let is_ipv4 = |it: &Self| it.address.to_ip().is_ipv4();
        self.medium == other.medium && is_ipv4(self) == is_ipv4(other)
    }

    pub(super) fn encode(&self, flags: u8) -> Port {
        Port {
            address: self.address.0,
            medium: self.medium.0,
            flags,
            reserved: [0; 6],
        }
    }

    pub(super) fn decode(port: &Port) -> Self {
        Self {
            medium: Medium(port.medium),
            address: Gid(port.address),
        }
    }
}

/// What a node tells a peer of itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Announcement {
    /// The port number on which it listens, or 0.
    pub listens_on: u16,
    /// It wants the session kept, even with no channel.
    pub(super) watching: bool,
    /// With whether each is active.
    ports: [(Endpoint, bool); PORTS_MAX],
    len: u8,
}

impl Announcement {
    /// Adds a port, unless it is there or there is no room.
    pub fn add(&mut self, endpoint: Endpoint, active: bool) {
        let is_new = self.ports().iter().all(|(known, _)| *known != endpoint);
        if let Some(free) = self.ports.get_mut(usize::from(self.len)).filter(|_| is_new) {
            (*free, self.len) = ((endpoint, active), self.len + 1);
        }
    }

    pub(super) fn ports(&self) -> &[(Endpoint, bool)] {
        &self.ports[..self.len.into()]
    }

    pub(super) fn transmit(&self, frame: &mut Writer<'_>) -> Option<()> {
        let head = Ports {
            listens_on: self.listens_on.into(),
            count: self.len,
            flags: u8::from(self.watching) * WATCHING,
            reserved: 0.into(),
        };
        let room = frame.put_with(0, &head, self.ports().len() * size_of::<Port>())?;
        for (to, (endpoint, active)) in room.chunks_exact_mut(size_of::<Port>()).zip(self.ports()) {
            to.copy_from_slice(endpoint.encode(u8::from(*active) * ACTIVE).as_bytes());
        }
        Some(())
    }

    pub(super) fn parse(head: &Ports, rest: &[u8]) -> Result<Self, Violation> {
        let count = usize::from(head.count);
        require(count * size_of::<Port>() <= rest.len(), "truncated ports")?;
        let mut this = Self {
            listens_on: head.listens_on.get(),
            watching: head.flags & WATCHING != 0,
            ..Self::default()
        };
        let entries = rest.chunks_exact(size_of::<Port>()).take(count);
        for port in entries.filter_map(|bytes| Port::read_from_bytes(bytes).ok()) {
            this.add(Endpoint::decode(&port), port.flags & ACTIVE != 0);
        }
        Ok(this)
    }
}
