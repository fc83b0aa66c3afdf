// SPDX-License-Identifier: GPL-2.0

//! The network interfaces of this namespace.

use std::net::IpAddr;

use ferry_netlink::{
    interfaces::{addresses, ip, ipoib_link_address, is_link_local},
    Gid,
};
use nix::{ifaddrs::getifaddrs, net::if_::if_indextoname};

/// The interface's name; `None` once the interface is gone.
pub fn name(ifindex: Option<u32>) -> Option<String> {
    let name = if_indextoname(ifindex?).ok()?;
    Some(name.to_string_lossy().into_owned()).filter(|name| !name.is_empty())
}

/// An address as a command would take it: with its interface if it is link-local.
pub fn scoped(address: IpAddr, ifindex: Option<u32>) -> String {
    match name(ifindex.filter(|_| is_link_local(address))) {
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

/// An IP address of an IPoIB interface.
pub struct Ipoib {
    /// The GUID of the InfiniBand port under the interface.
    pub guid: u64,
    pub interface: String,
    pub address: IpAddr,
}

/// The addresses of all IPoIB interfaces.
pub fn ipoib() -> nix::Result<Vec<Ipoib>> {
    let found = addresses()?.filter_map(|(interface, address)| {
        let gid = Gid(*ipoib_link_address(&interface, "address")?.last_chunk()?);
        Some(Ipoib {
            guid: gid.guid(),
            interface,
            address,
        })
    });
    Ok(found.collect())
}

/// The local addresses, each with the length of its prefix out of 128.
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

    /// Whether `remote` is in the subnet of `local`. Every link has the link-local prefix, so
    /// sharing that prefix does not count.
    pub fn joins(&self, local: IpAddr, remote: IpAddr) -> bool {
        let has_both =
            |&(own, length): &(IpAddr, u32)| own == local && common_bits(local, remote) >= length;
        !is_link_local(local) && self.0.iter().any(has_both)
    }
}
