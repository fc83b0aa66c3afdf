// SPDX-License-Identifier: GPL-2.0

//! What the SA says of the hosts and the links, as opposed to the paths.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
};

use ferry_netlink::{Errno, Error, Result};

use super::{client::Sa, partitions::Pkeys};
use crate::{
    sa::{
        records::{at_lid, LinkEnd, LinkRecord, NodeRecord, PkeyTableRecord, PortInfoRecord},
        Request,
    },
    snapshot::SLOTS,
};

/// All that the SA shows of a host and that can have a bearing on the paths from that host.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Attachment {
    pub switch_lid: u16,
    /// The host's end of its link, and the switch's.
    pub link: [LinkEnd; 2],
    pub device_id: u16,
    pub lmc: u8,
    pub pkeys: Pkeys,
}

/// An adapter's port that is active.
#[derive(Clone, PartialEq)]
pub struct HostFacts {
    pub node: NodeRecord,
    pub attachment: Attachment,
}

/// The adapters' ports that have a LID, by GUID. One with several LIDs may have a record for each.
pub fn adapters(mut nodes: Vec<NodeRecord>) -> BTreeMap<u64, NodeRecord> {
    nodes.retain(|node| node.is_adapter && SLOTS.contains(&node.lid));
    nodes.sort_by_key(|node| std::cmp::Reverse(node.lid));
    nodes
        .into_iter()
        .map(|node| (node.port_guid, node))
        .collect()
}

/// Records about ports, by LID and port number.
#[derive(Default)]
struct PortRecords {
    infos: HashMap<(u16, u8), PortInfoRecord>,
    links: BTreeMap<(u16, u8), (u16, u8)>,
    pkeys: HashMap<(u16, u8), Pkeys>,
}

impl PortRecords {
    fn add_infos(&mut self, infos: Vec<PortInfoRecord>) {
        self.infos.extend(
            infos
                .into_iter()
                .map(|info| ((info.lid, info.number), info)),
        );
    }

    fn add_links(&mut self, links: Vec<LinkRecord>) {
        self.links
            .extend(links.into_iter().map(|link| (link.from, link.to)));
    }

    fn add_pkeys(&mut self, blocks: Result<Vec<PkeyTableRecord>>) -> Result<()> {
        // OpenSM drops a request with the wrong key, and refuses one with none.
        let explain = |error: Error| match error.errno() {
            Errno::ETIMEDOUT | Errno::EIO => Error::new(
                error.errno(),
                format!("cannot read the P_Keys ({error}); check sa-key-file"),
            ),
            _ => error,
        };
        for block in blocks.map_err(explain)? {
            self.pkeys
                .entry((block.lid, block.port_number))
                .or_default()
                .extend(block.pkeys);
        }
        Ok(())
    }

    /// `None` unless the port is active, and every record was there.
    fn facts(&self, node: &NodeRecord) -> Option<HostFacts> {
        let place = (node.lid, node.port_number);
        let (own, peer) = (self.infos.get(&place)?, self.links.get(&place)?);
        let attachment = Attachment {
            switch_lid: peer.0,
            link: [own.link, self.infos.get(peer)?.link],
            device_id: node.device_id,
            lmc: own.lmc,
            pkeys: self.pkeys.get(&place)?.clone(),
        };
        own.is_active.then(|| HostFacts {
            node: node.clone(),
            attachment,
        })
    }
}

/// A port that the SA has a record of, and its facts if it is active.
pub type KnownPort = (NodeRecord, Option<HostFacts>);

pub struct Inventory {
    pub hosts: BTreeMap<u64, KnownPort>,
    /// A digest of the links between switches.
    pub trunks: u64,
    pub switch_pkeys: BTreeSet<Pkeys>,
    /// The ports of all switches and adapters.
    pub port_count: usize,
}

impl Inventory {
    pub fn take(sa: &mut Sa) -> Result<Self> {
        let nodes = adapters(sa.ask_table(&Request::table::<NodeRecord>())?);
        let mut records = PortRecords::default();
        records.add_infos(sa.ask_table(&Request::table::<PortInfoRecord>())?);
        records.add_links(sa.ask_table(&Request::table::<LinkRecord>())?);
        records.add_pkeys(sa.ask_table(&Request::table::<PkeyTableRecord>().with_key(sa.key)))?;

        // Only a switch has a port 0.
        let switches = HashSet::<u16>::from_iter(
            records
                .infos
                .keys()
                .filter(|(_, number)| *number == 0)
                .map(|(lid, _)| *lid),
        );
        let mut trunks = DefaultHasher::new();
        for (from, to) in &records.links {
            if switches.contains(&from.0) && switches.contains(&to.0) {
                let end = records
                    .infos
                    .get(from)
                    .map(|info| (info.is_active, info.link));
                (from, to, end).hash(&mut trunks);
            }
        }
        let with_facts =
            |(guid, node): (u64, NodeRecord)| (guid, (node.clone(), records.facts(&node)));
        Ok(Self {
            hosts: nodes.into_iter().map(with_facts).collect(),
            trunks: trunks.finish(),
            switch_pkeys: switches
                .iter()
                .filter_map(|&lid| records.pkeys.get(&(lid, 0)).cloned())
                .collect(),
            port_count: records.infos.len(),
        })
    }
}

/// Asks about one host; `None` if the SA does not know it.
pub fn look_at(sa: &mut Sa, guid: u64) -> Result<Option<KnownPort>> {
    let Some(node) = adapters(sa.ask(&NodeRecord::of_port(guid))?).remove(&guid) else {
        return Ok(None);
    };
    let mut records = PortRecords::default();
    records.add_infos(sa.ask(&at_lid::<PortInfoRecord>(node.lid))?);
    records.add_links(sa.ask(&at_lid::<LinkRecord>(node.lid))?);
    records.add_pkeys(sa.ask(&at_lid::<PkeyTableRecord>(node.lid).with_key(sa.key)))?;
    if let Some(&(lid, number)) = records.links.get(&(node.lid, node.port_number)) {
        records.add_infos(sa.ask(&PortInfoRecord::of_port(lid, number))?);
    }
    let facts = records.facts(&node);
    Ok(Some((node, facts)))
}
