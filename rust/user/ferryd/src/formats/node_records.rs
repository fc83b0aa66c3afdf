// SPDX-License-Identifier: GPL-2.0

//! The SA's node records, as `saquery NodeRecord` prints them.

use std::collections::{HashMap, HashSet};

use ferry_netlink::text::number;

use super::hosts::{canonical_name, Host};

/// How the words begin that name a maker or a product in a description from the factory.
const PRODUCTS: [&str; 10] = [
    "bluefield",
    "connect-ib",
    "connectx",
    "cornelis",
    "infiniband",
    "infinihost",
    "mellanox",
    "nvidia",
    "omni-path",
    "qlogic",
];

/// With a number after them: the names of InfiniBand devices, and Mellanox's part numbers.
const DEVICES: [&str; 7] = ["hca-", "hfi1_", "mlx4_", "mlx5_", "mthca", "qib", "mt"];

/// An adapter's port whose description names a host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    /// The description's first word, in canonical form.
    pub host: String,
    /// The second word, or nothing.
    pub device: String,
    pub port_guid: u64,
    pub node_guid: u64,
    /// Shared by the devices and functions of one card, and not by the cards of one machine.
    pub system_guid: u64,
}

impl Claim {
    /// Whether two claims to a name cannot be those of one machine, or may well not be.
    ///
    /// The fabric does not say which adapters share a machine. But a machine has one host name,
    /// and each of its devices another name. One tool describes all of them, too.
    pub fn is_rival_of(&self, other: &Self) -> bool {
        let is_same = |a: u64, b: u64| a != 0 && a == b;
        if self.port_guid == other.port_guid || is_same(self.node_guid, other.node_guid) {
            return false;
        }
        // Virtual machines share a card too, so it counts only if no device is named twice.
        let is_one_card = is_same(self.system_guid, other.system_guid);
        let is_numbered = |claim: &Self| claim.device.starts_with("hca-");
        self.host != other.host
            || (is_numbered(self) != is_numbered(other) && !is_one_card)
            || match self.device.is_empty() || other.device.is_empty() {
                true => !is_one_card,
                false => self.device == other.device,
            }
    }
}

/// The adapter ports of a subnet, by the names in their descriptions.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Nodes {
    claims: HashMap<String, Vec<Claim>>,
    guids: HashSet<u64>,
}

impl Nodes {
    /// Skips what it does not understand: later versions may print more.
    pub fn parse(output: &[u8]) -> Self {
        #[derive(Default)]
        struct Record {
            is_adapter: bool,
            port_guid: Option<u64>,
            node_guid: u64,
            system_guid: u64,
        }

        let (mut nodes, mut record) = (Self::default(), Record::default());
        for line in String::from_utf8_lossy(output).lines() {
            let (field, value) = line.split_once('.').unwrap_or((line, ""));
            let value = value.trim_start_matches('.').trim();
            match field.trim() {
                "NodeRecord dump:" => record = Record::default(),
                "node_type" => record.is_adapter = value == "Channel Adapter",
                "sys_guid" => record.system_guid = number(value).unwrap_or(0),
                "node_guid" => record.node_guid = number(value).unwrap_or(0),
                "port_guid" => record.port_guid = number(value).ok(),
                "NodeDescription" if record.is_adapter => {
                    let Some(port_guid) = record.port_guid.take() else {
                        continue;
                    };
                    // A port that has several LIDs may have a record for each.
                    let is_new = nodes.guids.insert(port_guid);
                    if let (true, Some((host, device))) = (is_new, host_and_device(value)) {
                        nodes.add(Claim {
                            host,
                            device,
                            port_guid,
                            node_guid: record.node_guid,
                            system_guid: record.system_guid,
                        });
                    }
                }
                _ => {}
            }
        }
        nodes.claims.values_mut().for_each(|it| it.sort_unstable());
        nodes
    }

    /// `node1.example mlx5_0` claims `node1.example` and `node1`.
    fn add(&mut self, claim: Claim) {
        let short = claim.host.split_once('.').map(|(short, _)| short);
        for name in short.into_iter().chain([claim.host.as_str()]) {
            let claims = self.claims.entry(name.into()).or_default();
            claims.push(claim.clone());
        }
    }

    /// The ports that claim a name, in an order that does not depend on the SA's.
    pub fn claims(&self, name: &str) -> &[Claim] {
        self.claims.get(&canonical_name(name)).map_or(&[], |it| it)
    }

    pub fn has_port(&self, guid: u64) -> bool {
        self.guids.contains(&guid)
    }
}

/// Reads a description that a host has written: its name, alone or before that of the device, as
/// in `node1 mlx5_0` and `node1 HCA-1`. A maker's is a phrase, as in `QLogic Infiniband HCA`.
fn host_and_device(description: &str) -> Option<(String, String)> {
    let mut words = description.split_whitespace();
    let host = Host::parse(words.next()?).ok()?;
    let device = words.next().unwrap_or_default();
    let is_name = match device {
        // A host without a name leaves only the device's.
        "" => !is_product(&host.key) && !is_numbered_device(&host.key),
        _ => is_device(device),
    };
    (is_name && !host.is_address && !host.is_localhost())
        .then(|| (host.key, device.to_ascii_lowercase()))
}

/// The kernel and udev name devices in lower case, and scripts number them in either.
fn is_device(word: &str) -> bool {
    let is_numbered = word.ends_with(|it: char| it.is_ascii_digit());
    let lower = word.to_ascii_lowercase();
    word.starts_with(|it: char| it.is_ascii_alphabetic())
        && (is_numbered || lower == word)
        && !is_product(&lower)
}

/// `connectx-7` is one, and `mellanox-lab3` is a host.
fn is_product(word: &str) -> bool {
    let is_model = |rest: &str| rest.bytes().all(|it| it == b'-' || it.is_ascii_digit());
    let mut rests = PRODUCTS.iter().filter_map(|it| word.strip_prefix(it));
    rests.any(is_model)
}

fn is_numbered_device(word: &str) -> bool {
    DEVICES.iter().any(|&stem| {
        // Part numbers have four digits or five, and `mt1` may be a host.
        let fewest = if stem == "mt" { 4 } else { 1 };
        word.strip_prefix(stem)
            .is_some_and(|it| it.len() >= fewest && it.bytes().all(|it| it.is_ascii_digit()))
    })
}
