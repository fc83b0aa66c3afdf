// SPDX-License-Identifier: GPL-2.0

//! The difference between one version of a partition and the next.

use std::{collections::BTreeMap, sync::Arc};

use super::{table::Cell, Class, Host, HostList, Slot, Snapshot, Table};

/// A table with more changes than this is written again. Every node downloads the whole delta,
/// but only its own table.
const CELLS_MAX: usize = 256;

#[derive(Debug, Default, PartialEq)]
pub struct Delta {
    pub left: Vec<Slot>,
    /// The hosts that have joined or changed.
    pub hosts: Vec<(Slot, Host)>,
    /// The classes whose tables are in files of this version.
    pub written: Vec<Class>,
    /// The classes that no longer have a table.
    pub dropped: Vec<Class>,
    pub cells: BTreeMap<Class, Vec<Cell>>,
}

impl Delta {
    pub fn between(old: &Snapshot, new: &Snapshot) -> Self {
        let mut delta = Self::default();
        if !Arc::ptr_eq(&old.hosts, &new.hosts) {
            let slots = old.hosts.iter().map(|(slot, _)| slot);
            delta.left = slots.filter(|&slot| new.hosts.at(slot).is_none()).collect();
            let changed = new
                .hosts
                .iter()
                .filter(|&(slot, host)| old.hosts.at(slot) != Some(host));
            delta.hosts = changed.map(|(slot, host)| (slot, host.clone())).collect();
        }
        let classes = old.tables.keys().copied();
        delta.dropped = classes
            .filter(|class| !new.tables.contains_key(class))
            .collect();
        for (&class, table) in &new.tables {
            match old.tables.get(&class) {
                Some(former) if Arc::ptr_eq(former, table) => {}
                Some(former) if former.pkeys == table.pkeys => {
                    let cells = Vec::from_iter(table.changes_since(former).take(CELLS_MAX + 1));
                    match cells.len() {
                        0 => {}
                        1..=CELLS_MAX => drop(delta.cells.insert(class, cells)),
                        _ => delta.written.push(class),
                    }
                }
                _ => delta.written.push(class),
            }
        }
        delta
    }

    pub fn apply_to_hosts(&self, hosts: &mut Arc<HostList>) {
        self.left
            .iter()
            .for_each(|&slot| Arc::make_mut(hosts).remove(slot));
        for (slot, host) in &self.hosts {
            Arc::make_mut(hosts).insert(*slot, host.clone());
        }
    }

    pub fn apply_to_table(&self, class: Class, table: &mut Arc<Table>) {
        let Some(cells) = self.cells.get(&class) else {
            return;
        };
        let table = Arc::make_mut(table);
        // Clear first: a full row has room for the new routes only once the old ones are unused.
        cells
            .iter()
            .for_each(|&(selector, slot, _)| table.set(selector, slot, None));
        cells
            .iter()
            .for_each(|&(selector, slot, route)| table.set(selector, slot, route));
    }
}
