// SPDX-License-Identifier: GPL-2.0

//! The two ends of a connection, as the connection manager has them.

use crate::{
    msg::port_rules::LocalEnd,
    path::{Dest, PeerLocation},
    proto::msg::{
        admission::RemoteEnd,
        ports::{Endpoint, PortPair, TransportCode},
    },
    rdma::{
        cm::{Address, CmId},
        DeviceId, DeviceName, Gid, Transport,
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

/// A copy of a connection's addresses, taken when the connection is made.
#[derive(Clone, Copy)]
pub(crate) struct ConnectionEnds {
    /// The local device.
    pub(crate) device: DeviceId,
    /// The device's name when the connection was made.
    pub(crate) device_name: DeviceName,
    pub(crate) port: u32,
    pub(crate) transport: Transport,
    /// The index of the local interface, or 0.
    pub(crate) ifindex: u32,
    /// InfiniBand's code for the MTU, or 0 on iWARP.
    pub(crate) mtu: u8,
    /// The two addresses. On InfiniBand they are GIDs, even if the dial was to an IP address.
    pub(crate) pair: PortPair,
    /// The local address as rdma_cm has it: an IP address on IPoIB, and otherwise that in `pair`.
    pub(crate) source: Gid,
    /// The far end, as the admission rules see it.
    pub(crate) remote_end: RemoteEnd,
    /// The far end, as a later channel compares it with the end of its path.
    pub(crate) peer_location: PeerLocation,
}

impl ConnectionEnds {
    /// Reads the ends from `id`, whose route must be resolved.
    pub(super) fn of(id: &CmId) -> Result<Self> {
        let binding = id.binding().ok_or(ENOTCONN)?;
        let ip = |address| match address {
            Address::Ip(ip) => Some(Gid::from(ip.ip())),
            Address::Ib { .. } => None,
        };
        let path = id.path();
        // On RoCE the path's GID is where packets go. The IP address in a request is only a claim.
        let (own, peer) = match (&path, ip(binding.source), ip(binding.destination)) {
            (Some(path), ..) => (path.sgid, path.dgid),
            (None, Some(own), Some(peer)) => (own, peer),
            _ => return Err(ENOTCONN),
        };
        let mut source = own;
        let mut remote_end = RemoteEnd {
            ip: Some(peer),
            infiniband: None,
        };
        if let (Some(path), Transport::InfiniBand) = (&path, binding.transport) {
            source = ip(binding.source).unwrap_or(own);
            remote_end.ip = ip(binding.destination);
            remote_end.infiniband = Some((path.dgid, path.pkey()));
        }
        let peer_ip = remote_end.ip.map(|ip| (ip, binding.ifindex));
        let transport = transport_code(binding.transport);
        let endpoint = |address| Endpoint { transport, address };
        Ok(Self {
            device: binding.device.id(),
            device_name: binding.device.name(),
            port: binding.port,
            transport: binding.transport,
            ifindex: binding.ifindex,
            mtu: path.map_or(0, |path| path.mtu),
            pair: PortPair {
                own: endpoint(own),
                peer: endpoint(peer),
            },
            source,
            remote_end,
            peer_location: PeerLocation::new(peer_ip, peer, path.as_ref()),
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
