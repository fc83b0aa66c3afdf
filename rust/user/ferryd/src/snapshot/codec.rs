// SPDX-License-Identifier: GPL-2.0

//! The contents of the four kinds of file, in postcard's encoding.
//!
//! Lists are stored column by column, and mostly as differences, because deflate then finds what
//! the entries have in common. The order and the types of all fields here, and in the types that
//! they name, are format 1.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{ensure, Context, Result};
use serde::{de::DeserializeOwned, Deserialize, Serialize};

use super::{Class, Coverage, Delta, Head, Host, Route, Selector, Slot, Snapshot, Table, SLOTS};

/// 64 bytes of a node's description, each of which may have become a replacement character.
const DESCRIPTION_BYTES_MAX: usize = 3 * 64;
/// For each profile: the full member's P_Key, the limited member's, and none.
const ROWS_MAX: usize = 3 * super::PROFILES_MAX;

/// What a file holds, once its signature has been checked and it has been inflated.
pub trait Content: Sized {
    fn encode(&self) -> Result<Vec<u8>>;
    fn decode(bytes: &[u8]) -> Result<Self>;
}

fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).context("it is malformed")?;
    ensure!(rest.is_empty(), "it has bytes after its end");
    Ok(value)
}

fn differences(values: impl Iterator<Item = u64>) -> Vec<i64> {
    let step = |last: &mut u64, value: u64| {
        Some(value.wrapping_sub(std::mem::replace(last, value)) as i64)
    };
    values.scan(0, step).collect()
}

fn sums<T: TryFrom<u64>>(differences: &[i64]) -> Result<Vec<T>> {
    let mut sum = 0u64;
    let add = |&difference| {
        sum = sum.wrapping_add_signed(difference);
        T::try_from(sum).ok().context("a number is out of range")
    };
    differences.iter().map(add).collect()
}

/// Hosts, in the order of their GUIDs.
#[derive(Serialize, Deserialize)]
struct HostColumns {
    guids: Vec<i64>,
    slots: Vec<i64>,
    /// From the host's own GUID.
    node_guids: Vec<i64>,
    /// From the node's GUID.
    system_guids: Vec<i64>,
    /// All high bytes, and then all low bytes.
    lids: Vec<u8>,
    classes: Vec<Class>,
    /// Each ends with a NUL.
    descriptions: String,
}

impl HostColumns {
    fn new<'a>(hosts: impl Iterator<Item = (Slot, &'a Host)>) -> Self {
        let mut sorted = Vec::from_iter(hosts);
        sorted.sort_unstable_by_key(|(_, host)| host.guid);
        let hosts = || sorted.iter().map(|&(_, host)| host);
        let lid_bytes = |index: usize| hosts().map(move |host| host.lid.to_be_bytes()[index]);
        Self {
            guids: differences(hosts().map(|host| host.guid)),
            slots: differences(sorted.iter().map(|&(slot, _)| slot.into())),
            node_guids: hosts()
                .map(|host| host.node_guid.wrapping_sub(host.guid) as i64)
                .collect(),
            system_guids: hosts()
                .map(|host| host.system_guid.wrapping_sub(host.node_guid) as i64)
                .collect(),
            lids: lid_bytes(0).chain(lid_bytes(1)).collect(),
            classes: hosts().map(|host| host.class).collect(),
            descriptions: hosts().flat_map(|host| [&host.description, "\0"]).collect(),
        }
    }

    fn hosts(&self) -> Result<Vec<(Slot, Host)>> {
        let count = self.guids.len();
        ensure!(
            count <= SLOTS.len(),
            "it has more hosts than a subnet has LIDs"
        );
        let descriptions = Vec::from_iter(self.descriptions.split_terminator('\0').take(count + 1));
        let lengths = [
            self.slots.len(),
            self.node_guids.len(),
            self.system_guids.len(),
            self.classes.len(),
            descriptions.len(),
        ];
        ensure!(
            lengths == [count; 5] && self.lids.len() == 2 * count,
            "its columns differ in length"
        );
        let (guids, slots) = (sums::<u64>(&self.guids)?, sums::<Slot>(&self.slots)?);
        ensure!(
            guids.is_sorted_by(|a, b| a < b),
            "its GUIDs are out of order"
        );
        ensure!(
            BTreeSet::from_iter(&slots).len() == count,
            "two hosts share a slot"
        );
        let host = |index: usize| {
            let node_guid = guids[index].wrapping_add_signed(self.node_guids[index]);
            let host = Host {
                guid: guids[index],
                node_guid,
                system_guid: node_guid.wrapping_add_signed(self.system_guids[index]),
                lid: u16::from_be_bytes([self.lids[index], self.lids[count + index]]),
                class: self.classes[index],
                description: descriptions[index].into(),
            };
            ensure!(
                SLOTS.contains(&slots[index]) && SLOTS.contains(&host.lid),
                "a slot or a LID is out of range"
            );
            ensure!(
                host.description.len() <= DESCRIPTION_BYTES_MAX,
                "a description is too long"
            );
            Ok((slots[index], host))
        };
        (0..count).map(host).collect()
    }
}

/// The hosts of a base. `snapshot` has no tables.
#[derive(Debug, PartialEq)]
pub struct Base {
    pub snapshot: Snapshot,
    /// The classes whose tables are in files of the same version.
    pub written: Vec<Class>,
}

#[derive(Serialize, Deserialize)]
struct BaseColumns {
    prefix: u64,
    coverage: Coverage,
    hosts: HostColumns,
    written: Vec<i64>,
}

fn class_differences<'a>(classes: impl IntoIterator<Item = &'a Class>) -> Vec<i64> {
    differences(classes.into_iter().map(|&class| class.into()))
}

impl Content for Base {
    fn encode(&self) -> Result<Vec<u8>> {
        Ok(postcard::to_stdvec(&BaseColumns {
            prefix: self.snapshot.prefix,
            coverage: self.snapshot.coverage.clone(),
            hosts: HostColumns::new(self.snapshot.hosts.iter()),
            written: class_differences(&self.written),
        })?)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let BaseColumns {
            prefix,
            coverage,
            hosts,
            written,
        } = read(bytes)?;
        ensure!(
            coverage.is_well_formed(),
            "its ranges of hints are malformed"
        );
        let mut snapshot = Snapshot {
            prefix,
            coverage,
            ..Snapshot::default()
        };
        for (slot, host) in hosts.hosts()? {
            Arc::make_mut(&mut snapshot.hosts).insert(slot, host);
        }
        Ok(Self {
            snapshot,
            written: sums(&written)?,
        })
    }
}

#[derive(Serialize, Deserialize)]
struct DeltaColumns {
    left: Vec<Slot>,
    hosts: HostColumns,
    written: Vec<i64>,
    dropped: Vec<i64>,
    /// The distinct values that the cells get.
    values: Vec<(Selector, Option<Route>)>,
    cell_classes: Vec<i64>,
    cell_slots: Vec<Slot>,
    cell_values: Vec<u32>,
}

impl Content for Delta {
    fn encode(&self) -> Result<Vec<u8>> {
        let cells = || {
            self.cells
                .iter()
                .flat_map(|(class, cells)| cells.iter().map(move |cell| (class, cell)))
        };
        let cell_values = || cells().map(|(_, &(selector, _, route))| (selector, route));
        let values = Vec::from_iter(BTreeSet::from_iter(cell_values()));
        Ok(postcard::to_stdvec(&DeltaColumns {
            left: self.left.clone(),
            hosts: HostColumns::new(self.hosts.iter().map(|(slot, host)| (*slot, host))),
            written: class_differences(&self.written),
            dropped: class_differences(&self.dropped),
            cell_classes: class_differences(cells().map(|(class, _)| class)),
            cell_slots: cells().map(|(_, cell)| cell.1).collect(),
            cell_values: cell_values()
                .map(|value| values.partition_point(|known| *known < value) as u32)
                .collect(),
            values,
        })?)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let columns: DeltaColumns = read(bytes)?;
        let classes: Vec<Class> = sums(&columns.cell_classes)?;
        let lengths = [columns.cell_slots.len(), columns.cell_values.len()];
        ensure!(
            lengths == [classes.len(); 2],
            "its columns differ in length"
        );
        let selectors = BTreeSet::from_iter(columns.values.iter().map(|(selector, _)| selector));
        ensure!(selectors.len() <= ROWS_MAX, "it has too many rows");
        let mut delta = Self {
            left: columns.left,
            hosts: columns.hosts.hosts()?,
            written: sums(&columns.written)?,
            dropped: sums(&columns.dropped)?,
            ..Self::default()
        };
        for ((class, slot), value) in classes
            .into_iter()
            .zip(columns.cell_slots)
            .zip(columns.cell_values)
        {
            let value = columns
                .values
                .get(value as usize)
                .filter(|_| slot <= *SLOTS.end());
            let &(selector, route) = value.context("a cell is out of range")?;
            delta
                .cells
                .entry(class)
                .or_default()
                .push((selector, slot, route));
        }
        Ok(delta)
    }
}

impl Content for Table {
    fn encode(&self) -> Result<Vec<u8>> {
        Ok(postcard::to_stdvec(self)?)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let table: Self = read(bytes)?;
        ensure!(table.row_count() <= ROWS_MAX, "it has too many rows");
        ensure!(table.is_well_formed(), "a cell is out of range");
        Ok(table)
    }
}

impl Content for Head {
    fn encode(&self) -> Result<Vec<u8>> {
        Ok(postcard::to_stdvec(self)?)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let head: Self = read(bytes)?;
        let deltas = head.version.checked_sub(head.base);
        ensure!(
            deltas.is_some_and(|count| count <= Self::DELTAS_MAX),
            "it names too many deltas"
        );
        Ok(head)
    }
}
