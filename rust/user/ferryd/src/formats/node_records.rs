// SPDX-License-Identifier: GPL-2.0

//! The host names in the SA's node records.

use std::collections::{HashMap, HashSet};

use super::hosts::{canonical_name, Host};
use crate::sa::records::NodeRecord;

/// Makers and products that occur in the descriptions that adapters have from the factory.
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

/// Prefixes that, before a number, name an InfiniBand device or a Mellanox part.
const DEVICES: [&str; 7] = ["hca-", "hfi1_", "mlx4_", "mlx5_", "mthca", "qib", "mt"];

/// An adapter port whose node description holds a host name: the port *claims* that name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    /// The description's first word, in canonical form.
    pub host: String,
    /// The description's second word, in lower case; empty if there is none.
    pub device: String,
    pub port_guid: u64,
    pub node_guid: u64,
    /// Shared by the devices and functions of one card, and not by the cards of one machine.
    pub system_guid: u64,
}

impl Claim {
    /// Whether two claims to one name certainly or probably come from different machines.
    ///
    /// The fabric does not say which adapters share a machine. But a machine has one host name, its
    /// devices have different names, and one tool writes all their descriptions in one style.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let is_same = |a: u64, b: u64| a != 0 && a == b;
        if self.port_guid == other.port_guid || is_same(self.node_guid, other.node_guid) {
            return false;
        }
        // Virtual machines can share a card, so being on one card does not excuse two claims that
        // name the same device.
        let is_one_card = is_same(self.system_guid, other.system_guid);
        let is_numbered = |claim: &Self| claim.device.starts_with("hca-");
        self.host != other.host
            || (is_numbered(self) != is_numbered(other) && !is_one_card)
            || if self.device.is_empty() || other.device.is_empty() {
                !is_one_card
            } else {
                self.device == other.device
            }
    }
}

/// The adapter ports of a subnet, by the host names in their descriptions. It never changes.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Nodes {
    claims: HashMap<String, Vec<Claim>>,
    /// The GUIDs of all adapter ports, with or without a host name.
    guids: HashSet<u64>,
}

impl Nodes {
    pub fn new(records: impl IntoIterator<Item = NodeRecord>) -> Self {
        let mut nodes = Self::default();
        for record in records.into_iter().filter(|record| record.is_adapter) {
            // A port that has several LIDs may have a record for each.
            let is_new = nodes.guids.insert(record.port_guid);
            if let (true, Some((host, device))) = (is_new, host_and_device(&record.description)) {
                nodes.add(Claim {
                    host,
                    device,
                    port_guid: record.port_guid,
                    node_guid: record.node_guid,
                    system_guid: record.system_guid,
                });
            }
        }
        for claims in nodes.claims.values_mut() {
            claims.sort_unstable();
        }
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
        let claims = self.claims.get(&canonical_name(name));
        claims.map_or(&[], |claims| claims)
    }

    pub fn port_count(&self) -> usize {
        self.guids.len()
    }

    pub fn has_port(&self, guid: u64) -> bool {
        self.guids.contains(&guid)
    }
}

/// Splits a description that a host has written: its name, alone or before that of the device, as
/// in `node1 mlx5_0` and `node1 HCA-1`. Returns `None` for a maker's description, which is a phrase
/// such as `QLogic Infiniband HCA`.
fn host_and_device(description: &str) -> Option<(String, String)> {
    // The words get into messages, where a control character would act on the terminal.
    let words =
        description.split(|character: char| character.is_whitespace() || character.is_control());
    let mut words = words.filter(|word| !word.is_empty());
    let host = Host::parse(words.next()?).ok()?;
    let device = words.next().unwrap_or_default();
    let is_name = match device {
        // A host that has no name writes only the device's name.
        "" => !is_product(&host.key) && !is_numbered_device(&host.key),
        _ => is_device(device),
    };
    (is_name && !host.is_address && !host.is_localhost())
        .then(|| (host.key, device.to_ascii_lowercase()))
}

/// Whether the word can be a device's name. The kernel and udev name devices in lower case; a name
/// from a script may be in either case, but ends in a number.
fn is_device(word: &str) -> bool {
    let is_numbered = word.ends_with(|character: char| character.is_ascii_digit());
    let lower = word.to_ascii_lowercase();
    word.starts_with(|character: char| character.is_ascii_alphabetic())
        && (is_numbered || lower == word)
        && !is_product(&lower)
}

/// Whether the word names a maker or a product: `connectx-7` does, but `mellanox-lab3` is a host.
fn is_product(word: &str) -> bool {
    let is_model = |byte: u8| byte == b'-' || byte.is_ascii_digit();
    let mut rests = PRODUCTS.iter().filter_map(|name| word.strip_prefix(name));
    rests.any(|rest| rest.bytes().all(is_model))
}

fn is_numbered_device(word: &str) -> bool {
    DEVICES.iter().any(|&stem| {
        // Part numbers have four digits or five, and `mt1` may be a host.
        let fewest = if stem == "mt" { 4 } else { 1 };
        word.strip_prefix(stem).is_some_and(|rest| {
            rest.len() >= fewest && rest.bytes().all(|byte| byte.is_ascii_digit())
        })
    })
}
