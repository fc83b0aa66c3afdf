// SPDX-License-Identifier: GPL-2.0

//! The rules for ports, and the ports of this namespace that each of them matches.

use std::net::IpAddr;

use ferry_netlink::{Address, Client};
use ferry_proto::proto::msg::roles::{self, Selector};
use serde::Serialize;

use crate::interfaces::{self, Ipoib};

/// One rule for ports, with the ports that it decides for.
#[derive(Serialize)]
pub struct Rule {
    pub role: String,
    pub selector: String,
    /// The ports with an address for which this is the first rule that matches.
    pub ports: Vec<String>,
    /// The rule matches some port, even if an earlier rule decides for that port.
    #[serde(skip)]
    pub has_match: bool,
}

impl Rule {
    /// Whether `is_meant` holds for the rule's selector. A selector that only a newer module knows
    /// selects nothing.
    fn selects(&self, is_meant: impl Fn(Selector<'_>) -> bool) -> bool {
        let text = format!("{}:{}", self.role, self.selector);
        let mut parsed = roles::rules(&text).flatten();
        parsed.any(|(_, selector)| is_meant(selector))
    }

    pub fn is_for_all(&self) -> bool {
        self.selects(|selector| selector == Selector::All)
    }
}

/// What a selector is compared with: an address of a port, or a port that has none.
struct Candidate {
    device: String,
    port: u32,
    /// The interfaces of the address and of the port, and the port's IPoIB interfaces.
    interfaces: Vec<String>,
    /// The address, and on InfiniBand the port's IPoIB addresses.
    addresses: Vec<IpAddr>,
}

/// Removes the spaces and empty rules, which the module ignores, from valid rules.
pub fn compact(text: &str) -> String {
    let without_spaces = |rule: &str| rule.split_whitespace().collect();
    let mut rules: Vec<String> = text.split(',').map(without_spaces).collect();
    rules.retain(|rule| !rule.is_empty());
    rules.join(",")
}

/// Splits the text of the module parameter into rules, whose `ports` are still empty.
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

/// Fills in each rule's ports. It needs the ports' addresses, which only an admin may list.
pub fn find_ports(client: &mut Client, rules: &mut [Rule]) -> ferry_netlink::Result<()> {
    let (addresses, ipoib) = (client.addresses()?, interfaces::ipoib()?);
    let mut candidates = Vec::new();
    for port in client.ports()? {
        let is_on_port = |ipoib: &&Ipoib| {
            port.is_infiniband() && port.gid().is_some_and(|gid| gid.guid() == ipoib.guid)
        };
        let port_ipoib = ipoib.iter().filter(is_on_port);
        let candidate = |address: Option<&Address>| Candidate {
            device: port.device.clone(),
            port: port.number,
            interfaces: [address.and_then(|address| address.ifindex), port.ifindex]
                .into_iter()
                .filter_map(interfaces::name)
                .chain(port_ipoib.clone().map(|ipoib| ipoib.interface.clone()))
                .collect(),
            addresses: (port_ipoib.clone().map(|ipoib| ipoib.address))
                .chain(address.map(|address| address.address))
                .collect(),
        };
        let own = addresses.iter().filter(|address| address.is_on(&port));
        let own: Vec<_> = own.map(Some).map(candidate).collect();
        // A port with no address in this namespace can still match by its device, since the rules
        // apply to the whole machine.
        if own.is_empty() {
            candidates.push(candidate(None));
        }
        candidates.extend(own);
    }
    assign(rules, &candidates);
    Ok(())
}

/// Gives each candidate's port to the first rule that matches it.
fn assign(rules: &mut [Rule], candidates: &[Candidate]) {
    for candidate in candidates {
        let name = format!("{}/{}", candidate.device, candidate.port);
        let matches = |rule: &&mut Rule| rule.selects(|selector| candidate.matches(selector));
        for (rank, rule) in rules.iter_mut().filter(matches).enumerate() {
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
                name.matches(self.device.as_bytes()) && port.is_none_or(|port| port == self.port)
            }
            Selector::Interface(name) => self
                .interfaces
                .iter()
                .any(|interface| name.matches(interface.as_bytes())),
            Selector::Subnet(first, last) => self
                .addresses
                .iter()
                .any(|&address| (first..=last).contains(&address.into())),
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
        let ports = |rule: &Rule| {
            if rule.has_match {
                rule.ports.join(" ")
            } else {
                "!".into()
            }
        };
        rules.iter().map(ports).collect()
    }

    #[test]
    fn the_first_rule_that_matches_an_address_has_its_port() {
        let names = "use:device=mlx5*/2,standby:interface=eth0*,Use : device = mlx5_0,, never:all";
        assert_eq!(ports_by(names), ["mlx5_0/2", "mlx5_0/1", "", "rxe0/1"]);
        let subnets =
            "use:subnet=10.0.1.0/24,use:subnet=fd00::/8,use:subnet=10.0.0.2,use:device=mlx5";
        assert_eq!(ports_by(subnets), ["mlx5_0/2", "mlx5_0/1", "!", "!"]);
        assert!(ports_by("").is_empty());
    }
}
