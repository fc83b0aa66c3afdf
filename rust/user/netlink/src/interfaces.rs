// SPDX-License-Identifier: GPL-2.0

//! The addresses of the network interfaces in this namespace.

use std::{fs, net::IpAddr};

use nix::{ifaddrs::getifaddrs, sys::socket::SockaddrStorage};

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The IP address in a socket address; `None` for another family.
pub fn ip(socket: SockaddrStorage) -> Option<IpAddr> {
    let v4 = socket.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
    v4.or(socket.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

/// Each local IP address, with the name of its interface.
pub fn addresses() -> nix::Result<impl Iterator<Item = (String, IpAddr)>> {
    Ok(getifaddrs()?.filter_map(|entry| {
        // An alias such as ib0:1 is a label on ib0.
        let interface = entry.interface_name.split(':').next()?.to_owned();
        Some((interface, ip(entry.address?)?))
    }))
}

/// Reads the sysfs `file`, `address` or `broadcast`, of an IPoIB interface: 4 bytes of flags and QP
/// number, then a GID. `None` for another kind of interface.
pub fn ipoib_link_address(interface: &str, file: &str) -> Option<[u8; 20]> {
    let text = fs::read_to_string(format!("/sys/class/net/{interface}/{file}")).ok()?;
    let octets = text.trim().split(':');
    let bytes = octets.map(|octet| u8::from_str_radix(octet, 16).ok());
    bytes.collect::<Option<Vec<_>>>()?.try_into().ok()
}
