// SPDX-License-Identifier: GPL-2.0

//! The two ends of a connection, as the connection manager has them.

use crate::{
    path::{Dest, Path},
    proto::msg::{
        admission::Origin,
        ports::Pair,
        ports::{Endpoint, Medium},
    },
    rdma::{
        cm::{Address, CmId},
        DeviceId, Gid, Name, PathRecord, Wire,
    },
};
use kernel::prelude::*;

pub(crate) fn medium_of(wire: Wire) -> Medium {
    match wire {
        Wire::InfiniBand => Medium::INFINIBAND,
        Wire::Roce => Medium::ROCE,
        Wire::Iwarp => Medium::IWARP,
    }
}

pub(crate) fn wire_of(medium: Medium) -> Option<Wire> {
    let mut wires = [Wire::InfiniBand, Wire::Roce, Wire::Iwarp].into_iter();
    wires.find(|&wire| medium_of(wire) == medium)
}

/// The far end of a path or a connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Place {
    /// An IP address, unless the port is reached by its InfiniBand GID alone.
    pub(crate) address: Gid,
    pub(crate) is_ip: bool,
    /// Where packets go first: a MAC address or a LID. On iWARP, zeros.
    link: [u8; 6],
}

impl Place {
    fn new(ip: Option<Gid>, gid: Gid, record: Option<&PathRecord>) -> Self {
        let link = record.map(|record| {
            let [high, low] = record.dlid().to_be_bytes();
            record.dmac().unwrap_or([0, 0, 0, 0, high, low])
        });
        Self {
            address: ip.unwrap_or(gid),
            is_ip: ip.is_some(),
            link: link.unwrap_or_default(),
        }
    }

    pub(crate) fn of_path(path: &Path) -> Self {
        let (gid, record) = (path.record.dgid, Some(&path.record));
        match path.wire {
            Wire::InfiniBand => Self::new(path.ipoib.map(|(ip, _)| ip), gid, record),
            Wire::Roce => Self::new(Some(gid), gid, record),
            Wire::Iwarp => Self::new(Some(gid), gid, None),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Ends {
    /// The local device and its port.
    pub(crate) device: DeviceId,
    pub(crate) name: Name,
    pub(crate) port: u32,
    pub(crate) wire: Wire,
    /// GIDs on InfiniBand, even if the connection was made by IP address.
    pub(crate) pair: Pair,
    /// The local address, of the kind by which the connection was made.
    pub(crate) source: Gid,
    pub(crate) origin: Origin,
    pub(crate) place: Place,
}

impl Ends {
    /// For an id that has its route.
    pub(super) fn of(id: &CmId) -> Result<Self> {
        let binding = id.binding().ok_or(ENOTCONN)?;
        let ip = |address| match address {
            Address::Ip(ip) => Some(Gid::from(ip.ip())),
            Address::Ib { .. } => None,
        };
        // On RoCE the path's GID is where packets go. The IP address in a request is only a claim.
        let gids = id.path().map(|path| (path.sgid, path.dgid));
        let path = id.path().filter(|_| binding.wire == Wire::InfiniBand);
        let ips = ip(binding.source).zip(ip(binding.destination));
        let (own, peer) = gids.or(ips).ok_or(ENOTCONN)?;
        let medium = medium_of(binding.wire);
        let endpoint = |address| Endpoint { medium, address };
        let peer_ip = path.map_or(Some(peer), |_| ip(binding.destination));
        Ok(Self {
            place: Place::new(peer_ip, peer, id.path().as_ref()),
            device: binding.device.id(),
            name: binding.device.name(),
            port: binding.port,
            wire: binding.wire,
            pair: Pair {
                own: endpoint(own),
                peer: endpoint(peer),
            },
            source: path.and(ip(binding.source)).unwrap_or(own),
            origin: Origin {
                ip: peer_ip,
                infiniband: path.map(|path| (path.dgid, path.pkey())),
            },
        })
    }

    /// The address by which the peer was dialled, or would be dialled back.
    pub(crate) fn peer_addr(&self) -> Dest {
        match self.origin.ip {
            Some(ip) => Dest::Ip(ip.to_ip()),
            None => Dest::Gid(self.pair.peer.address),
        }
    }
}
