// SPDX-License-Identifier: GPL-2.0

//! The two ends of a connection, as the connection manager has them.

use crate::{
    msg::port_rules::LocalEnd,
    path::{Dest, PeerLocation},
    proto::msg::{
        admission::RemoteEnd,
        ports::PortPair,
        ports::{Endpoint, TransportCode},
    },
    rdma::{
        cm::{Address, CmId},
        DeviceId, Gid, Name, Transport,
    },
};
use kernel::prelude::*;

pub(crate) fn transport_code(transport: Transport) -> TransportCode {
    match transport {
        Transport::InfiniBand => TransportCode::INFINIBAND,
        Transport::Roce => TransportCode::ROCE,
        Transport::Iwarp => TransportCode::IWARP,
    }
}

pub(crate) fn transport_of(code: TransportCode) -> Option<Transport> {
    let mut transports = [Transport::InfiniBand, Transport::Roce, Transport::Iwarp].into_iter();
    transports.find(|&transport| transport_code(transport) == code)
}

#[derive(Clone, Copy)]
pub(crate) struct ConnectionEnds {
    /// The local device, its name when the connection was made, and its port.
    pub(crate) device: DeviceId,
    pub(crate) device_name: Name,
    pub(crate) port: u32,
    pub(crate) transport: Transport,
    /// The interface, or 0.
    pub(crate) ifindex: u32,
    /// InfiniBand's code for the MTU, or 0 on iWARP.
    pub(crate) mtu: u8,
    /// GIDs on InfiniBand, even if the connection was made by IP address.
    pub(crate) pair: PortPair,
    /// The local address, of the kind by which the connection was made.
    pub(crate) source: Gid,
    pub(crate) remote_end: RemoteEnd,
    pub(crate) peer_location: PeerLocation,
}

impl ConnectionEnds {
    /// For an id that has its route.
    pub(super) fn of(id: &CmId) -> Result<Self> {
        let binding = id.binding().ok_or(ENOTCONN)?;
        let ip = |address| match address {
            Address::Ip(ip) => Some(Gid::from(ip.ip())),
            Address::Ib { .. } => None,
        };
        // On RoCE the path's GID is where packets go. The IP address in a request is only a claim.
        let gids = id.path().map(|path| (path.sgid, path.dgid));
        let path = id
            .path()
            .filter(|_| binding.transport == Transport::InfiniBand);
        let ips = ip(binding.source).zip(ip(binding.destination));
        let (own, peer) = gids.or(ips).ok_or(ENOTCONN)?;
        let transport = transport_code(binding.transport);
        let endpoint = |address| Endpoint { transport, address };
        let peer_ip = path.map_or(Some(peer), |_| ip(binding.destination));
        Ok(Self {
            peer_location: PeerLocation::new(
                peer_ip.map(|ip| (ip, binding.ifindex)),
                peer,
                id.path().as_ref(),
            ),
            ifindex: binding.ifindex,
            mtu: id.path().map_or(0, |it| it.mtu),
            device: binding.device.id(),
            device_name: binding.device.name(),
            port: binding.port,
            transport: binding.transport,
            pair: PortPair {
                own: endpoint(own),
                peer: endpoint(peer),
            },
            source: path.and(ip(binding.source)).unwrap_or(own),
            remote_end: RemoteEnd {
                ip: peer_ip,
                infiniband: path.map(|path| (path.dgid, path.pkey())),
            },
        })
    }

    /// The address by which the peer was dialled, or would be dialled back.
    pub(crate) fn peer_addr(&self) -> Dest {
        self.peer_location.dest()
    }

    pub(crate) fn local(&self) -> LocalEnd {
        LocalEnd {
            device: self.device,
            port: self.port,
            address: self.pair.own.address,
            ifindex: self.ifindex,
        }
    }
}
