// SPDX-License-Identifier: GPL-2.0

//! The rules for ports, and the ports of this namespace that each of them matches.

use std::net::IpAddr;

use ferry_netlink::{node::Address, Client};
use ferry_proto::proto::msg::roles::{self, Selector};
use serde::Serialize;

use crate::interfaces::{self, Ipoib};

#[derive(Serialize)]
pub struct Rule {
    pub role: String,
    pub selector: String,
    /// The ports with an address for which this is the first rule that matches.
    pub ports: Vec<String>,
    /// It matches a port, even if an earlier rule decides for that.
    #[serde(skip)]
    pub has_match: bool,
}

impl Rule {
    /// A selector that only a newer module knows selects nothing.
    fn selects(&self, is_meant: impl Fn(Selector<'_>) -> bool) -> bool {
        let text = format!("{}:{}", self.role, self.selector);
        let mut parsed = roles::rules(&text).flatten();
        parsed.any(|(_, selector)| is_meant(selector))
    }

    pub fn is_for_all(&self) -> bool {
        self.selects(|it| it == Selector::All)
    }
}

/// What a selector is compared with: an address of a port, or a port that has none.
struct Candidate {
    device: String,
    port: u32,
    /// The address's interface, the port's own beneath it, and those of IPoIB.
    interfaces: Vec<String>,
    /// The address, and on InfiniBand those of IPoIB.
    addresses: Vec<IpAddr>,
}

/// Valid rules without the spaces and empty rules that the module ignores.
pub fn compact(text: &str) -> String {
    let rules = text
        .split(',')
        .map(|rule| rule.split_whitespace().collect());
    let rules: Vec<String> = rules.filter(|rule: &String| !rule.is_empty()).collect();
    rules.join(",")
}

/// The rules of the module parameter's text, with no ports.
pub fn split(text: &str) -> Vec<Rule> {
    let text = compact(text);
    let parts = text.split(',').filter_map(|rule| rule.split_once(':'));
    let rule = |(role, selector): (&str, &str)| Rule {
        role: role.to_lowercase(),
        selector: selector.into(),
        ports: Vec::new(),
        has_match: false,
    };
    parts.map(rule).collect()
}

/// Fills in the ports. That takes their addresses, which only an admin may list.
pub fn find_ports(client: &mut Client, rules: &mut [Rule]) -> ferry_netlink::Result<()> {
    let (addresses, ipoib) = (client.addresses()?, interfaces::ipoib()?);
    let mut candidates = Vec::new();
    for port in client.ports()? {
        let is_above = |it: &&Ipoib| {
            port.is_infiniband() && port.gid().is_some_and(|gid| gid.guid() == it.guid)
        };
        let above = ipoib.iter().filter(is_above);
        let candidate = |address: Option<&Address>| Candidate {
            device: port.device.clone(),
            port: port.number,
            interfaces: [address.and_then(|it| it.ifindex), port.ifindex]
                .into_iter()
                .filter_map(interfaces::name)
                .chain(above.clone().map(|it| it.interface.clone()))
                .collect(),
            addresses: (above.clone().map(|it| it.address))
                .chain(address.map(|it| it.address))
                .collect(),
        };
        let own = addresses
            .iter()
            .filter(|it| port.matches(Some(&it.device), Some(it.port)));
        let own: Vec<_> = own.map(Some).map(candidate).collect();
        // The rules are the whole machine's, so another namespace's port counts too, by its device.
        if own.is_empty() {
            candidates.push(candidate(None));
        }
        candidates.extend(own);
    }
    assign(rules, &candidates);
    Ok(())
}

fn assign(rules: &mut [Rule], candidates: &[Candidate]) {
    for candidate in candidates {
        let name = format!("{}/{}", candidate.device, candidate.port);
        let matching = rules
            .iter_mut()
            .filter(|it| it.selects(|selector| candidate.matches(selector)));
        for (rank, rule) in matching.enumerate() {
            rule.has_match = true;
            if rank == 0 && !rule.ports.contains(&name) {
                rule.ports.push(name.clone());
            }
        }
    }
}

impl Candidate {
    fn matches(&self, selector: Selector<'_>) -> bool {
        match selector {
            Selector::All => true,
            Selector::Device(name, port) => {
                name.matches(self.device.as_bytes()) && port.is_none_or(|it| it == self.port)
            }
            Selector::Interface(name) => {
                self.interfaces.iter().any(|it| name.matches(it.as_bytes()))
            }
            Selector::Subnet(first, last) => self
                .addresses
                .iter()
                .any(|&it| (first..=last).contains(&it.into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rule's ports, or `!` if it matches none.
    fn ports_by(text: &str) -> Vec<String> {
        let candidate = |device: &str, port, interface: &str, address: &str| Candidate {
            device: device.into(),
            port,
            interfaces: vec![interface.into()],
            addresses: address.parse().into_iter().collect(),
        };
        let candidates = [
            candidate("mlx5_0", 1, "eth0", "10.0.0.1"),
            candidate("mlx5_0", 1, "eth0.7", "fd00::1"),
            candidate("mlx5_0", 2, "eth1", "10.0.1.1"),
            candidate("rxe0", 1, "eno1", ""),
        ];
        let mut rules = split(text);
        assign(&mut rules, &candidates);
        let ports = |rule: &Rule| match rule.has_match {
            true => rule.ports.join(" "),
            false => "!".into(),
        };
        rules.iter().map(ports).collect()
    }

    #[test]
    fn the_first_rule_that_matches_an_address_has_its_port() {
        assert_eq!(
            ports_by(
                "use:device=mlx5*/2,standby:interface=eth0*,Use : device = mlx5_0,, never:all"
            ),
            ["mlx5_0/2", "mlx5_0/1", "", "rxe0/1"]
        );
        assert_eq!(
            ports_by(
                "use:subnet=10.0.1.0/24,use:subnet=fd00::/8,use:subnet=10.0.0.2,use:device=mlx5"
            ),
            ["mlx5_0/2", "mlx5_0/1", "!", "!"]
        );
        assert!(ports_by("").is_empty());
    }
}
