// SPDX-License-Identifier: GPL-2.0

//! Snapshots: the SA's answers for a whole fabric, as files that any web server can hand out.
//!
//! Each partition has its own series of versions. A version is a [`Snapshot`]: the partition's
//! hosts, and a [`Table`] for each *class* of hosts that get the same answers. The collector's
//! [`Publisher`] writes a *base* with all of that, and then a delta for each later version. A
//! node's [`Replica`] reads the hosts, the deltas and only its own ports' tables.
//!
//! `Documentation/fabric.rst` describes the files.

pub mod codec;
mod coverage;
mod delta;
mod envelope;
pub mod files;
mod hosts;
pub mod mirrors;
mod publisher;
mod replica;
mod table;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use ferry_netlink::{Gid, Hints, PathRecord};

pub use self::{
    coverage::{Axis, Coverage, Echoes, Qos, PROFILES_MAX},
    delta::Delta,
    envelope::{PublicKeys, SigningKey, FILE_BYTES_MAX},
    files::Head,
    hosts::{Host, HostList, Slot, SLOTS},
    publisher::Publisher,
    replica::{Replica, Source},
    table::{pkeys_digest, Route, Selector, Table, LOOPBACK},
};

/// The number of a class of hosts. The collector never uses a number twice.
pub type Class = u32;

/// One version of one partition. A node has only the tables of its own ports.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    pub prefix: u64,
    pub coverage: Coverage,
    pub hosts: Arc<HostList>,
    pub tables: BTreeMap<Class, Arc<Table>>,
}

impl Snapshot {
    /// The host that has `gid`, and its slot.
    pub fn host(&self, gid: Gid) -> Option<(Slot, &Host)> {
        self.hosts
            .find(gid.guid())
            .filter(|_| gid.prefix() == self.prefix)
    }

    /// The table for paths from `sgid`.
    pub fn table(&self, sgid: Gid) -> Option<&Arc<Table>> {
        self.tables.get(&self.host(sgid)?.1.class)
    }

    /// What the SA has answered to this query, or to one that is sure to get the same answer. For
    /// a query without a P_Key, only the partition that the SA has chosen has the answer.
    pub fn path(&self, sgid: Gid, dgid: Gid, hints: &Hints) -> Option<PathRecord> {
        let ((_, source), (slot, dest)) = (self.host(sgid)?, self.host(dgid)?);
        let selector = Selector {
            pkey: hints.pkey.unwrap_or(0),
            profile: self.coverage.profile(hints)?,
        };
        let slot = if sgid == dgid { LOOPBACK } else { slot };
        let route = self.tables.get(&source.class)?.get(selector, slot)?;
        let mut record = route.record((sgid, source.lid), (dgid, dest.lid));
        self.coverage.echoes.apply(hints, &mut record);
        Some(record)
    }

    /// Whether one is a clone of the other.
    pub fn is_same_version(&self, other: &Self) -> bool {
        let tables = |snapshot: &Self| Vec::from_iter(snapshot.tables.values().map(Arc::as_ptr));
        Arc::ptr_eq(&self.hosts, &other.hosts) && tables(self) == tables(other)
    }

    /// The destinations to which some path from `sgid` is not what it was in `old`.
    pub fn changed_since(&self, old: &Self, sgid: Gid) -> Vec<Gid> {
        let routes = |snapshot: &Self, dgid: Gid| {
            let ((slot, dest), table) = (snapshot.host(dgid)?, snapshot.table(sgid)?);
            let slot = if sgid == dgid { LOOPBACK } else { slot };
            Some((
                snapshot.host(sgid)?.1.lid,
                dest.lid,
                Vec::from_iter(table.routes_to(slot)),
            ))
        };
        let has_new_profiles = self.coverage != old.coverage;
        let gid = |host: &Host| Gid::new(old.prefix, host.guid);
        let joined = self
            .hosts
            .iter()
            .filter(|(_, host)| old.hosts.find(host.guid).is_none());
        let dgids = old.hosts.iter().chain(joined).map(|(_, host)| gid(host));
        dgids
            .filter(|&dgid| has_new_profiles || routes(self, dgid) != routes(old, dgid))
            .collect()
    }
}
