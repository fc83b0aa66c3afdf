// SPDX-License-Identifier: GPL-2.0

//! Which RDMA port has which of this node's IP addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use ferry_netlink::{
    interfaces::{addresses, ipoib_link_address},
    Gid, Port,
};

/// A local source of paths: a port, one of its GIDs and, if the source implies one, a P_Key.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub port: &'a Port,
    pub sgid: Gid,
    pub pkey: Option<u16>,
    /// The IPoIB address by which the source was found. On Ethernet `sgid` holds the address.
    pub ipoib: Option<IpAddr>,
}

impl<'a> Location<'a> {
    pub fn new(port: &'a Port, sgid: Gid) -> Self {
        Self {
            port,
            sgid,
            pkey: None,
            ipoib: None,
        }
    }
}

/// Finds the port that has a local IP address: as a GID on Ethernet, or through IPoIB.
pub fn locate(address: IpAddr, ports: &[Port]) -> Option<Location<'_>> {
    let sgid = Gid::from(address);
    let has_address = |port: &&Port| !port.is_infiniband() && port.gids.contains(&sgid);
    if let Some(port) = ports.iter().find(has_address) {
        return Some(Location::new(port, sgid));
    }
    let address = address.to_canonical();
    let (interface, _) = addresses().ok()?.find(|(_, own)| *own == address)?;
    locate_ipoib(&interface, address, ports)
}

/// The addresses of the IPoIB interfaces.
pub fn ipoib_addresses(ports: &[Port]) -> Vec<(IpAddr, Location<'_>)> {
    let located = |(interface, address): (String, _)| {
        Some((address, locate_ipoib(&interface, address, ports)?))
    };
    let all = addresses().into_iter().flatten();
    all.filter_map(located).collect()
}

/// The address from which the routing table would send. Nothing is sent.
pub fn source_for(destination: IpAddr) -> Option<IpAddr> {
    let any: IpAddr = match destination {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((destination, 1)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// An IPoIB link address ends in the port's GID, and the broadcast address holds the P_Key (RFC
/// 4391). A bond shows the addresses of its active member.
fn locate_ipoib<'a>(interface: &str, address: IpAddr, ports: &'a [Port]) -> Option<Location<'a>> {
    let sgid = Gid(*ipoib_link_address(interface, "address")?.last_chunk()?);
    let broadcast = ipoib_link_address(interface, "broadcast")?;
    let has_gid = |port: &&Port| port.is_infiniband() && port.gids.contains(&sgid);
    let port = ports.iter().find(has_gid)?;
    let pkey = port.membership(u16::from_be_bytes([broadcast[8], broadcast[9]]))?;
    Some(Location {
        port,
        sgid,
        pkey: Some(pkey),
        ipoib: Some(address),
    })
}
