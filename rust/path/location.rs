// SPDX-License-Identifier: GPL-2.0

//! Where on a network a peer has been found. The message service compares locations to tell whether
//! an address still belongs to the same machine.

use super::query::Path;
use crate::{
    proto::path::dest::Dest,
    rdma::{Gid, PathRecord, Transport},
};
use kernel::prelude::*;

/// The far end of a path or a connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct PeerLocation {
    /// An IP address, unless the port is reached by its InfiniBand GID alone.
    pub(crate) address: Gid,
    pub(crate) is_ip: bool,
    /// The interface of a link-local address, or 0.
    pub(crate) zone: u32,
    /// The link address that packets are sent to: a MAC address or a LID. Zeros on iWARP.
    link: [u8; 6],
}

impl PeerLocation {
    /// `ip` is the peer's IP address, if that is known, and the interface by which it is reached.
    pub(crate) fn new(ip: Option<(Gid, u32)>, gid: Gid, record: Option<&PathRecord>) -> Self {
        let link = record.map(|record| {
            let [high, low] = record.dlid().to_be_bytes();
            record.dmac().unwrap_or([0, 0, 0, 0, high, low])
        });
        let link_local = ip.filter(|(ip, _)| ip.is_link_local());
        Self {
            address: ip.map_or(gid, |(ip, _)| ip),
            is_ip: ip.is_some(),
            zone: link_local.map_or(0, |(_, ifindex)| ifindex),
            link: link.unwrap_or_default(),
        }
    }

    pub(crate) fn of_path(path: &Path) -> Self {
        let (gid, record) = (path.record.dgid, Some(&path.record));
        match path.transport {
            Transport::InfiniBand => Self::new(path.ipoib, gid, record),
            Transport::Roce => Self::new(Some((gid, path.ifindex)), gid, record),
            Transport::Iwarp => Self::new(Some((gid, path.ifindex)), gid, None),
        }
    }

    /// The destination to dial, to get there.
    pub(crate) fn dest(&self) -> Dest {
        if self.is_ip {
            Dest::ip(self.address, self.zone)
        } else {
            Dest::Gid(self.address)
        }
    }
}

/// What the cache remembers of the peer that was last found at some address.
pub(crate) struct RememberedPorts {
    /// The peer's node ID.
    pub(crate) node: u64,
    /// The peer's location at that address.
    pub(crate) location: PeerLocation,
    /// The locations of the peer's other ports.
    pub(crate) others: KVec<PeerLocation>,
}
