// SPDX-License-Identifier: GPL-2.0

//! Which RDMA port has which of this node's IP addresses.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
};

use ferry_netlink::{port::Port, Gid};
use nix::ifaddrs::getifaddrs;

/// Where an address is: on InfiniBand, in the partition of its IPoIB interface.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub port: &'a Port,
    pub sgid: Gid,
    pub pkey: Option<u16>,
    /// The address, if it is one of IPoIB's. On Ethernet that is the GID.
    pub ipoib: Option<IpAddr>,
}

pub fn locate(address: IpAddr, ports: &[Port]) -> Option<Location<'_>> {
    let sgid = Gid::from(address);
    if let Some(port) = ports
        .iter()
        .find(|port| !port.is_infiniband() && port.gids.contains(&sgid))
    {
        return Some(Location {
            port,
            sgid,
            pkey: None,
            ipoib: None,
        });
    }
    let address = address.to_canonical();
    let (interface, _) = addresses().find(|(_, own)| *own == address)?;
    locate_ipoib(&interface, address, ports)
}

/// The addresses of the IPoIB interfaces.
pub fn ipoib_addresses(ports: &[Port]) -> Vec<(IpAddr, Location<'_>)> {
    let located = |(interface, address): (String, _)| {
        Some((address, locate_ipoib(&interface, address, ports)?))
    };
    addresses().filter_map(located).collect()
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

fn addresses() -> impl Iterator<Item = (String, IpAddr)> {
    getifaddrs().into_iter().flatten().filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
        let address = v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))?;
        // An alias such as ib0:1 is a label on ib0.
        Some((entry.interface_name.split(':').next()?.to_owned(), address))
    })
}

/// An IPoIB link address has 20 bytes and ends in the port's GID; the broadcast
/// address holds the P_Key (RFC 4391). A bond shows those of its active member.
fn locate_ipoib<'a>(interface: &str, address: IpAddr, ports: &'a [Port]) -> Option<Location<'a>> {
    let link_address = |file: &str| -> Option<[u8; 20]> {
        let text = fs::read_to_string(format!("/sys/class/net/{interface}/{file}")).ok()?;
        let bytes = text
            .trim()
            .split(':')
            .map(|byte| u8::from_str_radix(byte, 16).ok());
        bytes.collect::<Option<Vec<_>>>()?.try_into().ok()
    };
    let sgid = Gid(*link_address("address")?.last_chunk()?);
    let broadcast = link_address("broadcast")?;
    let port = ports
        .iter()
        .find(|port| port.is_infiniband() && port.gids.contains(&sgid))?;
    let pkey = port.membership(u16::from_be_bytes([broadcast[8], broadcast[9]]))?;
    Some(Location {
        port,
        sgid,
        pkey: Some(pkey),
        ipoib: Some(address),
    })
}
