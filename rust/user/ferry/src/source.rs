// SPDX-License-Identifier: GPL-2.0

//! `--source`: the local address to start from.

use std::net::IpAddr;

use anyhow::Context;
use ferry_netlink::{interfaces::is_link_local, Address, Client, Destination, Gid};

use crate::{
    interfaces::{self, common_bits},
    query::parse_address,
};

/// Reads an IP address or a GID, or finds an address of an interface or of `DEV[/PORT]`.
pub fn find(client: &mut Client, text: &str, destination: &Destination) -> anyhow::Result<Gid> {
    if let Some(gid) = parse_address(text) {
        return Ok(gid);
    }
    let failure = || format!("cannot find the addresses of {text}");
    let mut addresses = client.addresses().with_context(failure)?;
    addresses.retain(|local| {
        let is_named = local.device == text
            || local.port_name() == text
            || interfaces::name(local.ifindex).is_some_and(|name| name == text);
        local.node.is_none() && is_named
    });
    anyhow::ensure!(
        !addresses.is_empty(),
        "the source {text} is no IP address or GID, and no interface or RDMA port that has one"
    );
    best(&addresses, destination.gid().map(Gid::address))
        .map(Gid::from)
        .with_context(|| format!("{text} has no address of the IP version of {destination}"))
}

/// The address that shares the longest prefix with the destination, preferring active ports. For a
/// name, whose address is not known yet, it is the first address of the widest scope.
fn best(addresses: &[Address], destination: Option<IpAddr>) -> Option<IpAddr> {
    let fits =
        |local: &&Address| destination.is_none_or(|to| to.is_ipv4() == local.address.is_ipv4());
    let chosen = addresses.iter().filter(fits).rev().max_by_key(|local| {
        let closeness = destination.map(|to| common_bits(to, local.address));
        let scope = (!is_link_local(local.address), local.address.is_ipv4());
        (local.active, closeness, scope)
    });
    chosen.map(|local| local.address)
}

#[cfg(test)]
mod tests {
    use ferry_netlink::Transport;

    use super::*;

    fn best_of(addresses: &[&str], destination: Option<&str>) -> Option<String> {
        let address = |text: &&str| Address {
            node: None,
            device: "rxe0".into(),
            port: 1,
            transport: Transport::Roce,
            address: text.parse().unwrap(),
            ifindex: None,
            active: true,
            role: "use",
        };
        let addresses: Vec<_> = addresses.iter().map(address).collect();
        let chosen = best(&addresses, destination.map(|text| text.parse().unwrap()));
        chosen.map(|address| address.to_string())
    }

    #[test]
    fn a_port_starts_from_the_address_that_is_closest_to_the_destination() {
        let all = ["fe80::1", "2001:db8::1", "10.0.0.1", "10.0.7.1"];
        assert_eq!(best_of(&all, Some("10.0.7.2")).unwrap(), "10.0.7.1");
        assert_eq!(best_of(&all, Some("2001:db8::2")).unwrap(), "2001:db8::1");
        assert_eq!(best_of(&all, Some("fe80::2")).unwrap(), "fe80::1");
        assert_eq!(best_of(&all, None).unwrap(), "10.0.0.1");
        assert_eq!(best_of(&all[..2], Some("10.0.0.2")), None);
    }
}
