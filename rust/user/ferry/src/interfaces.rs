// SPDX-License-Identifier: GPL-2.0

//! The network interfaces of this namespace.

use std::{fs, net::IpAddr};

use ferry_netlink::Gid;
use nix::{ifaddrs::getifaddrs, net::if_::if_indextoname, sys::socket::SockaddrStorage};

/// `None` once the interface is gone.
pub fn name(ifindex: Option<u32>) -> Option<String> {
    let name = if_indextoname(ifindex?).ok()?;
    Some(name.to_string_lossy().into_owned()).filter(|name| !name.is_empty())
}

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// An address as a command would take it: with its interface if it is link-local.
pub fn scoped(address: IpAddr, ifindex: Option<u32>) -> String {
    match ifindex
        .filter(|_| is_link_local(address))
        .and_then(|it| name(Some(it)))
    {
        Some(interface) => format!("{address}%{interface}"),
        None => address.to_string(),
    }
}

/// How many leading bits two addresses share, with IPv4 mapped into IPv6.
pub fn common_bits(one: IpAddr, other: IpAddr) -> u32 {
    (bits(one) ^ bits(other)).leading_zeros()
}

fn bits(address: IpAddr) -> u128 {
    u128::from_be_bytes(Gid::from(address).0)
}

fn ip(socket: SockaddrStorage) -> Option<IpAddr> {
    let v4 = socket.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
    v4.or(socket.as_sockaddr_in6().map(|it| it.ip().into()))
}

/// An IP address of an IPoIB interface.
pub struct Ipoib {
    /// That of the InfiniBand port beneath.
    pub guid: u64,
    pub interface: String,
    pub address: IpAddr,
}

pub fn ipoib() -> nix::Result<Vec<Ipoib>> {
    let found = getifaddrs()?.filter_map(|entry| {
        let address = ip(entry.address?)?;
        // An address may have a label, as in ib0:1.
        let interface = entry.interface_name.split(':').next()?.to_owned();
        // A link address of IPoIB has 4 bytes of flags and queue pair, and then the port's GID.
        let link = fs::read_to_string(format!("/sys/class/net/{interface}/address")).ok()?;
        let gid: Gid = link.trim_end().splitn(5, ':').last()?.parse().ok()?;
        Some(Ipoib {
            guid: gid.guid(),
            interface,
            address,
        })
    });
    Ok(found.collect())
}

/// The local addresses, each with the length of its prefix out of 128.
#[derive(Default)]
pub struct Subnets(pub Vec<(IpAddr, u32)>);

impl Subnets {
    pub fn read() -> nix::Result<Self> {
        let subnets = getifaddrs()?.filter_map(|entry| {
            let host_bits = bits(ip(entry.netmask?)?).trailing_zeros();
            let address = ip(entry.address?)?;
            Some((address, 128 - host_bits))
        });
        Ok(Self(subnets.collect()))
    }

    /// Whether `remote` is in the subnet of `local`. Every link has the link-local prefix, so that
    /// one proves nothing.
    pub fn joins(&self, local: IpAddr, remote: IpAddr) -> bool {
        let has_both =
            |&(own, length): &(IpAddr, u32)| own == local && common_bits(local, remote) >= length;
        !is_link_local(local) && self.0.iter().any(has_both)
    }
}
