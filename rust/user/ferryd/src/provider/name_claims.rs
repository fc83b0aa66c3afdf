// SPDX-License-Identifier: GPL-2.0

//! Which ports a name stands for, given all the ports that have claimed it.
//!
//! The claim of a port that has left the fabric still counts. Otherwise a name that two machines
//! share would pass from one to the other whenever either reboots.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use ferry_netlink::Gid;

use super::{Ambiguous, LookupRequest};
use crate::{
    formats::node_records::{Claim, Nodes},
    lock,
};

/// The most claims that an error lists. A thousand nodes may have booted from one image.
const LISTED_MAX: usize = 8;
/// The most claims of absent ports that are kept for a name. It bounds the memory if new machines
/// keep claiming the name.
const ABSENT_MAX: usize = 256;

/// A claim, and the GID of the local port through which the SA has shown it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeenClaim {
    pub claim: Claim,
    pub local_gid: Gid,
}

impl SeenClaim {
    /// The GID of the claiming port, which is in the local port's subnet.
    fn gid(&self) -> Gid {
        Gid::new(self.local_gid.prefix(), self.claim.port_guid)
    }
}

/// Orders the GIDs: the first of each subnet, then the second of each, and so on. A list that is
/// cut short then still has every subnet.
fn by_preference(present: &[SeenClaim]) -> Vec<Gid> {
    let subnets = present.chunk_by(|a, b| a.local_gid == b.local_gid);
    let mut ranked = Vec::from_iter(subnets.flat_map(|subnet| subnet.iter().enumerate()));
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, seen)| seen.gid()).collect()
}

/// The claims to each name that one provider has been asked for. Only the main thread uses it.
#[derive(Default)]
pub struct ClaimHistory(Mutex<HashMap<String, NameClaims>>);

impl ClaimHistory {
    /// Notes the claims to `name` that `tables` show now, and returns their GIDs unless the claims
    /// conflict.
    pub fn choose(
        &self,
        name: String,
        present: &[SeenClaim],
        tables: &[Arc<Nodes>],
        request: &LookupRequest,
    ) -> Result<Vec<Gid>, Ambiguous> {
        let mut by_name = lock(&self.0);
        let mut claims = by_name.remove(&name).unwrap_or_default();
        claims.update(present, |guid| {
            tables.iter().any(|nodes| nodes.has_port(guid))
        });
        // A question that selects a port selects a subnet, so claims seen through other ports do
        // not count. Claims seen through a port that is merely down still do.
        let counts = |seen: &SeenClaim| {
            let mut ports = request.all_ports.iter();
            let local_port = ports.find(|port| port.gids.contains(&seen.local_gid));
            local_port.is_none_or(|port| request.query.allows(port))
        };
        let chosen = claims.choose(present, counts);
        if !claims.0.is_empty() {
            by_name.insert(name, claims);
        }
        chosen
    }
}

/// The claims to one name, by port GUID.
#[derive(Default)]
struct NameClaims(BTreeMap<u64, SeenClaim>);

impl NameClaims {
    /// Stores the claims that the fabric shows now. A port that `is_on_fabric` but is not in
    /// `present` has changed its description, and so has given the name up.
    fn update(&mut self, present: &[SeenClaim], is_on_fabric: impl Fn(u64) -> bool) {
        self.0.retain(|&guid, _| !is_on_fabric(guid));
        while self.0.len() > ABSENT_MAX {
            self.0.pop_last();
        }
        // Insert in reverse, so that the first claim of a port that is seen twice wins.
        let by_guid = |seen: &SeenClaim| (seen.claim.port_guid, seen.clone());
        self.0.extend(present.iter().rev().map(by_guid));
    }

    /// The GIDs of `present`, unless two of the claims for which `counts` is true conflict.
    fn choose(
        &self,
        present: &[SeenClaim],
        counts: impl Fn(&SeenClaim) -> bool,
    ) -> Result<Vec<Gid>, Ambiguous> {
        let mut all: Vec<_> = self.0.values().filter(|seen| counts(seen)).collect();
        all.sort_unstable();
        // Conflicting claims differ in the host or agree in the device. Sorting by host and device
        // makes such claims neighbours, so only neighbours are compared.
        let conflict = |two: &[&SeenClaim]| two[0].claim.conflicts_with(&two[1].claim);
        if !all.windows(2).any(conflict) {
            return Ok(by_preference(present));
        }

        let is_gone = |seen: &SeenClaim| !present.iter().any(|other| other.claim == seen.claim);
        let describe = |seen: &&SeenClaim| {
            let Claim { host, device, .. } = &seen.claim;
            let description = format!("{host} {device}");
            let gone = if is_gone(seen) { ", gone" } else { "" };
            format!("{} ({}{gone})", seen.gid(), description.trim_end())
        };
        let listed = &all[..all.len().min(LISTED_MAX)];
        let list: Vec<_> = listed.iter().map(describe).collect();
        let mut cause = format!("several machines claim that name: {}", list.join(", "));
        if all.len() > listed.len() {
            cause += &format!(" and {} more", all.len() - listed.len());
        }
        if listed.iter().any(|seen| is_gone(seen)) {
            cause += "; if an adapter has been replaced, reload ferryd";
        }
        Err(Ambiguous(cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sa::records::NodeRecord;

    const PREFIX: u64 = 0xfe80 << 48;

    /// Ports as GUID and description. The tens of a GUID are its node, and the hundreds its card.
    fn ask(claims: &mut NameClaims, name: &str, ports: &[(u64, &str)]) -> Result<u64, String> {
        let nodes = Nodes::new(ports.iter().map(|&(guid, text)| NodeRecord {
            is_adapter: true,
            system_guid: guid / 100,
            node_guid: guid / 10,
            port_guid: guid,
            description: text.into(),
            ..NodeRecord::default()
        }));
        let seen = |claim: &Claim| SeenClaim {
            claim: claim.clone(),
            local_gid: Gid::new(PREFIX, 1),
        };
        let present: Vec<_> = nodes.claims(name).iter().map(seen).collect();
        claims.update(&present, |guid| nodes.has_port(guid));
        let chosen = claims.choose(&present, |_| true).map_err(|error| error.0)?;
        chosen.first().map(|gid| gid.guid()).ok_or("unknown".into())
    }

    fn once(name: &str, ports: &[(u64, &str)]) -> Result<u64, String> {
        ask(&mut NameClaims::default(), name, ports)
    }

    #[test]
    fn what_no_host_has_written_is_no_name() {
        for description in [
            "MT4123 ConnectX6   Mellanox Technologies",
            "MT25408 ConnectX Mellanox Technologies",
            "MT4129 ConnectX7",
            "MT41686 BlueField2 Mellanox Technologies",
            "Mellanox Technologies Aggregation Node",
            "QLogic Infiniband HCA",
            "Intel Infiniband HCA qib0",
            "Acme Fabric Adapter",
            "ConnectX-7",
            "MT4123",
            " mlx5_0",
            " HCA-1",
            "localhost",
            "localhost HCA-1",
            "localhost.localdomain mlx5_0",
            "(none) mlx5_0",
            "10.0.0.1 mlx5_0",
        ] {
            let word = description.split_whitespace().next().unwrap();
            for name in [word, word.split('.').next().unwrap()] {
                let found = once(name, &[(100, description)]);
                assert_eq!(found, Err("unknown".into()), "{description}");
            }
        }
    }

    #[test]
    fn a_host_may_write_its_description_in_many_ways() {
        for description in [
            "node1",
            "Node1 HCA-1",
            "node1 IB0",
            "node1 ibp65s0f0",
            "node1 storage",
            "node1 mlx5_0 (rack 4)",
            "mt1",
            "mt4123 mlx5_0",
            "mellanox-lab3",
            "nvidia mlx5_0",
        ] {
            let name = description.split(' ').next().unwrap();
            assert_eq!(once(name, &[(100, description)]), Ok(100), "{description}");
        }
    }

    #[test]
    fn one_machine_may_have_many_ports() {
        assert_eq!(once("a", &[(100, "a mlx5_1"), (200, "a mlx5_0")]), Ok(200));
        assert_eq!(once("a", &[(102, "a mlx4_0"), (101, "a mlx4_0")]), Ok(101));
        assert_eq!(once("a", &[(100, "a"), (110, "a")]), Ok(100));
        let functions: Vec<_> = (0..64).map(|index| format!("a mlx5_{index}")).collect();
        let guids = (100..).step_by(10);
        let ports: Vec<_> = guids.zip(functions.iter().map(String::as_str)).collect();
        assert_eq!(once("a", &ports), Ok(100));
    }

    #[test]
    fn all_ports_are_given_and_the_subnets_alternate() {
        let present =
            [(1, 10), (1, 11), (1, 12), (2, 20), (2, 21)].map(|(local, guid)| SeenClaim {
                claim: Claim {
                    host: "a".into(),
                    device: format!("mlx5_{guid}"),
                    port_guid: guid,
                    node_guid: guid,
                    system_guid: guid,
                },
                local_gid: Gid::new(PREFIX, local),
            });
        let mut claims = NameClaims::default();
        claims.update(&present, |_| true);
        let expected = [10, 20, 11, 21, 12].map(|guid| Gid::new(PREFIX, guid));
        assert_eq!(claims.choose(&present, |_| true).unwrap(), expected);
    }

    #[test]
    fn two_machines_are_listed() {
        let ports = [(0x100, "a.x HCA-1"), (0x200, "a.y HCA-2")];
        let listed =
            "several machines claim that name: fe80::100 (a.x hca-1), fe80::200 (a.y hca-2)";
        assert_eq!(once("a", &ports), Err(listed.into()));
        assert_eq!(once("a.y", &ports), Ok(0x200));
        for ports in [
            &[(100, "a mlx5_0"), (200, "a mlx5_1"), (300, "a mlx5_0")][..],
            &[(100, "a mlx5_0"), (110, "a mlx5_0")],
            &[(100, "a mlx5_0"), (200, "a.x mlx5_1")],
            &[(100, "a"), (200, "a")],
            &[(100, "a HCA-1"), (200, "a mlx5_0")],
        ] {
            assert!(once("a", ports).unwrap_err().starts_with("several"));
        }
        let clones: Vec<_> = (1..=1000).map(|index| (index * 100, "a mlx5_0")).collect();
        assert!(once("a", &clones).unwrap_err().ends_with(" and 992 more"));
    }

    #[test]
    fn a_name_moves_only_when_its_owner_has_given_it_up() {
        let mut claims = NameClaims::default();
        let mut ask = |ports: &[(u64, &str)]| ask(&mut claims, "a", ports);
        assert_eq!(ask(&[(0x100, "a mlx5_0")]), Ok(0x100));
        assert_eq!(ask(&[]), Err("unknown".into()));
        assert_eq!(ask(&[(0x300, "a mlx5_1")]), Ok(0x300));
        let moved = ask(&[(0x200, "a mlx5_0")]).unwrap_err();
        assert!(moved.contains("fe80::100 (a mlx5_0, gone), fe80::200 (a mlx5_0)"));
        assert_eq!(ask(&[(0x100, "b mlx5_0"), (0x200, "a mlx5_0")]), Ok(0x200));
    }
}
