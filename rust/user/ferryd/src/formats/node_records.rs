// SPDX-License-Identifier: GPL-2.0

//! The SA's node records, as `saquery NodeRecord` prints them.

use std::collections::{HashMap, HashSet};

use ferry_netlink::text::number;

use super::hosts::canonical_name;

/// A word that more ports than this begin with is a product's name, as in an
/// adapter's factory description, and not a host's.
const PORTS_PER_HOST_MAX: usize = 32;

/// The adapter ports of a subnet, by the names in their descriptions.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Nodes {
    names: HashMap<String, u64>,
    guids: HashSet<u64>,
}

impl Nodes {
    /// Skips what it does not understand: later versions may print more.
    pub fn parse(output: &[u8]) -> Self {
        let mut ports = Vec::new();
        let (mut is_adapter, mut guid) = (false, None);
        for line in String::from_utf8_lossy(output).lines() {
            let (field, value) = line.split_once('.').unwrap_or((line, ""));
            let value = value.trim_start_matches('.').trim();
            match field.trim() {
                "NodeRecord dump:" => (is_adapter, guid) = (false, None),
                "node_type" => is_adapter = value == "Channel Adapter",
                "port_guid" => guid = number::<u64>(value).ok(),
                "NodeDescription" if is_adapter => {
                    ports.extend(guid.take().map(|guid| (canonical_name(value), guid)));
                }
                _ => {}
            }
        }

        // The first port in this order stands for its host, whatever the SA's order.
        ports.sort_unstable();
        ports.dedup();
        let mut claims: HashMap<&str, (u64, usize)> = HashMap::new();
        for (description, guid) in &ports {
            for name in names(description) {
                claims.entry(name).or_insert((*guid, 0)).1 += 1;
            }
        }
        claims.retain(|name, (_, count)| !name.is_empty() && *count <= PORTS_PER_HOST_MAX);
        Self {
            names: claims
                .into_iter()
                .map(|(name, (guid, _))| (name.to_owned(), guid))
                .collect(),
            guids: ports.iter().map(|(_, guid)| *guid).collect(),
        }
    }

    /// The GUID of the port that a name stands for.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.names.get(&canonical_name(name)).copied()
    }

    pub fn has_port(&self, guid: u64) -> bool {
        self.guids.contains(&guid)
    }
}

/// `node1.example mlx5_0` answers to itself, to `node1.example` and to `node1`.
fn names(description: &str) -> Vec<&str> {
    let host = description.split_whitespace().next().unwrap_or_default();
    let mut names = vec![
        description,
        host,
        host.split('.').next().unwrap_or_default(),
    ];
    names.dedup();
    names
}
