// SPDX-License-Identifier: GPL-2.0

//! A node's copy of one partition, and how the copy gets from one version to another.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use ferry_netlink::Gid;

use super::{
    codec::{Base, Content},
    files::FileNames,
    Class, Delta, Head, Snapshot, Table,
};

/// Where a replica gets its files.
pub trait Source {
    /// The content of an immutable file, whose signature has been checked.
    fn get<T: Content>(&mut self, name: &str) -> Result<T>;
}

/// One whole version. An update makes a new replica, so one that fails leaves the old one as it is.
#[derive(Clone)]
pub struct Replica {
    pub head: Head,
    pub snapshot: Snapshot,
    /// The deltas since the base, by version. A port that moves to another class needs them to
    /// bring that class's table up to date.
    deltas: BTreeMap<u64, Arc<Delta>>,
    /// For each class that has a table, the version of the table's file.
    table_versions: BTreeMap<Class, u64>,
}

impl Replica {
    /// Gets the version that `head` names, with the tables for paths from `sgids`. It fetches only
    /// the files that `old` does not rest on.
    pub fn fetch(
        old: Option<&Self>,
        head: Head,
        sgids: &[Gid],
        names: &FileNames,
        source: &mut impl Source,
    ) -> Result<Self> {
        let leads_to_head = |old: &&Self| {
            (old.head.series, old.head.base) == (head.series, head.base)
                && old.head.version <= head.version
        };
        let mut replica = match old.filter(leads_to_head) {
            Some(old) => old.clone(),
            None => Self::of_base(head, source.get(&names.hosts(head.series, head.base))?),
        };
        for version in (replica.head.version..=head.version).skip(1) {
            replica.apply(version, source.get(&names.delta(head.series, version))?);
        }
        replica.head = head;

        let class_of = |&sgid| Some(replica.snapshot.host(sgid)?.1.class);
        let classes = Vec::from_iter(sgids.iter().filter_map(class_of));
        replica
            .snapshot
            .tables
            .retain(|class, _| classes.contains(class));
        for class in classes {
            replica.fetch_table(class, names, source)?;
        }
        Ok(replica)
    }

    fn of_base(head: Head, Base { snapshot, written }: Base) -> Self {
        Self {
            head: Head {
                version: head.base,
                ..head
            },
            snapshot,
            deltas: BTreeMap::new(),
            table_versions: written
                .into_iter()
                .map(|class| (class, head.base))
                .collect(),
        }
    }

    fn apply(&mut self, version: u64, delta: Delta) {
        delta.apply_to_hosts(&mut self.snapshot.hosts);
        for class in delta.dropped.iter().chain(&delta.written) {
            self.snapshot.tables.remove(class);
            self.table_versions.remove(class);
        }
        self.table_versions
            .extend(delta.written.iter().map(|&class| (class, version)));
        for (&class, table) in &mut self.snapshot.tables {
            delta.apply_to_table(class, table);
        }
        self.deltas.insert(version, Arc::new(delta));
    }

    fn fetch_table(
        &mut self,
        class: Class,
        names: &FileNames,
        source: &mut impl Source,
    ) -> Result<()> {
        let is_missing = !self.snapshot.tables.contains_key(&class);
        let Some(&version) = self.table_versions.get(&class).filter(|_| is_missing) else {
            return Ok(());
        };
        let table: Table = source.get(&names.table(self.head.series, version, class))?;
        let mut table = Arc::new(table);
        for (_, delta) in self.deltas.iter().filter(|(&later, _)| later > version) {
            delta.apply_to_table(class, &mut table);
        }
        self.snapshot.tables.insert(class, table);
        Ok(())
    }

    /// The immutable files from which this replica can be made again.
    pub fn files(&self, names: &FileNames) -> Vec<String> {
        let series = self.head.series;
        let deltas = self
            .deltas
            .keys()
            .map(|&version| names.delta(series, version));
        let table =
            |class: &Class| Some(names.table(series, *self.table_versions.get(class)?, *class));
        let tables = self.snapshot.tables.keys().filter_map(table);
        deltas
            .chain(tables)
            .chain([names.hosts(series, self.head.base)])
            .collect()
    }
}
