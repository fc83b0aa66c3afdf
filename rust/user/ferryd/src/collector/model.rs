// SPDX-License-Identifier: GPL-2.0

//! What the collector knows: the hosts, their classes, and a snapshot of each partition.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::RangeInclusive,
    sync::Arc,
};

use ferry_netlink::{nonzero, partition, Gid, Hints, PathRecord};

use super::{
    inventory::{Attachment, HostFacts},
    partitions::Pkeys,
    tables::Progress,
};
use crate::snapshot::{
    Class, Coverage, Host, Route, Selector, Slot, Snapshot, Table, LOOPBACK, SLOTS,
};

/// What decides which queries get the same answer.
#[derive(Clone, Default, PartialEq)]
pub struct Rules {
    pub prefix: u64,
    pub coverage: Coverage,
    /// The GUIDs of each of the QoS policy's port groups, or `None` if hosts may not share a table.
    pub sharing: Option<Vec<Vec<RangeInclusive<u64>>>>,
}

/// Hosts are in one class if this is equal.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ClassKey {
    attachment: Attachment,
    /// Whether the host is in each port group.
    groups: Vec<bool>,
    /// The GUID and the LID of a host that has a class to itself.
    own: Option<(u64, u16)>,
}

pub struct Member {
    pub facts: HostFacts,
    pub slot: Slot,
    pub class: Class,
}

pub struct ClassState {
    key: ClassKey,
    pub members: BTreeSet<u64>,
    /// The Unix time in milliseconds at which the last whole fetch of the table began.
    pub fetched: Option<u64>,
    /// If the table has to be fetched again: the time until which it held.
    pub doubted: Option<u64>,
    /// The fetch that is under way.
    pub progress: Option<Progress>,
}

impl ClassState {
    pub fn pkeys(&self) -> &Pkeys {
        &self.key.attachment.pkeys
    }

    /// Whether there is a table, whole or not, that lacks the paths to a host that comes now.
    pub fn has_table(&self) -> bool {
        self.fetched.is_some() || self.progress.is_some()
    }

    pub fn is_settled(&self) -> bool {
        self.fetched.is_some() && self.doubted.is_none()
    }

    /// A host that may ask in the name of the class for the path to `dest`.
    pub fn source_for(&self, dest: u64) -> Option<u64> {
        self.members.iter().copied().find(|&guid| guid != dest)
    }

    fn partitions(&self) -> BTreeSet<u16> {
        self.key
            .attachment
            .pkeys
            .iter()
            .map(|&pkey| partition(pkey))
            .collect()
    }
}

#[derive(Default)]
pub struct Model {
    pub rules: Rules,
    pub members: BTreeMap<u64, Member>,
    pub classes: BTreeMap<Class, ClassState>,
    /// A partition that has lost all its hosts stays, so that the nodes learn of that.
    pub partitions: BTreeMap<u16, Snapshot>,
    /// The hosts to which no table has a path yet.
    pub unfetched_dests: BTreeSet<u64>,
    /// The distinct P_Key tables of the switches' own ports.
    pub switch_pkeys: BTreeSet<Pkeys>,
    class_by_key: HashMap<ClassKey, Class>,
    last_class: Class,
    /// The slots that hosts have given up. All others up to `last_slot` are in use.
    free_slots: BTreeSet<Slot>,
    last_slot: Slot,
}

impl Model {
    pub fn gid(&self, guid: u64) -> Gid {
        Gid::new(self.rules.prefix, guid)
    }

    /// Drops all tables, unless the rules are the same as before.
    pub fn set_rules(&mut self, rules: Rules) {
        if rules == self.rules {
            return;
        }
        let old = std::mem::take(self);
        *self = Self {
            rules,
            last_class: old.last_class,
            switch_pkeys: old.switch_pkeys,
            ..Self::default()
        };
        for &partition in old.partitions.keys() {
            self.snapshot(partition);
        }
        for (guid, member) in old.members {
            self.set_host(guid, Some(member.facts));
        }
        self.unfetched_dests.clear();
    }

    fn snapshot(&mut self, partition: u16) -> &mut Snapshot {
        self.partitions
            .entry(partition)
            .or_insert_with(|| Snapshot {
                prefix: self.rules.prefix,
                coverage: self.rules.coverage.clone(),
                ..Snapshot::default()
            })
    }

    /// Adds, changes or removes a host. Returns whether that is more than a new description.
    pub fn set_host(&mut self, guid: u64, facts: Option<HostFacts>) -> bool {
        let old = self.members.get(&guid).map(|member| &member.facts);
        if old == facts.as_ref() {
            return false;
        }
        let place = |facts: &HostFacts| (facts.node.lid, facts.attachment.clone());
        let has_moved = old.map(place) != facts.as_ref().map(place);
        let old = self.members.remove(&guid);
        if let Some(old) = &old {
            self.unlist(old);
        }
        // Joining before leaving keeps the table of a class that the host stays in.
        let slot = facts.as_ref().and_then(|_| {
            old.as_ref()
                .map(|old| old.slot)
                .or_else(|| self.take_slot())
        });
        let class = facts
            .zip(slot)
            .map(|(facts, slot)| self.add(facts, slot, has_moved));
        match old {
            Some(old) if class != Some(old.class) => {
                self.leave_class(guid, old.class);
                self.free_slots.extend(slot.is_none().then_some(old.slot));
            }
            _ => {}
        }
        has_moved
    }

    fn take_slot(&mut self) -> Option<Slot> {
        self.free_slots.pop_first().or_else(|| {
            self.last_slot = Some(self.last_slot + 1).filter(|slot| SLOTS.contains(slot))?;
            Some(self.last_slot)
        })
    }

    fn unlist(&mut self, member: &Member) {
        for &pkey in &member.facts.attachment.pkeys {
            Arc::make_mut(&mut self.snapshot(partition(pkey)).hosts).remove(member.slot);
        }
    }

    fn add(&mut self, facts: HostFacts, slot: Slot, has_moved: bool) -> Class {
        let (class, node) = (self.join_class(&facts), &facts.node);
        let host = Host {
            guid: node.port_guid,
            node_guid: node.node_guid,
            system_guid: node.system_guid,
            lid: node.lid,
            class,
            description: node.description.clone(),
        };
        for &pkey in &facts.attachment.pkeys {
            Arc::make_mut(&mut self.snapshot(partition(pkey)).hosts).insert(slot, host.clone());
        }
        if has_moved {
            self.clear_paths_to(slot);
            self.unfetched_dests.insert(host.guid);
        }
        self.members
            .insert(host.guid, Member { facts, slot, class });
        class
    }

    /// The slot may still have the paths to the host that had it last.
    fn clear_paths_to(&mut self, slot: Slot) {
        for table in self
            .partitions
            .values_mut()
            .flat_map(|snapshot| snapshot.tables.values_mut())
        {
            for (selector, _) in Vec::from_iter(table.routes_to(slot)) {
                Arc::make_mut(table).set(selector, slot, None);
            }
        }
    }

    fn join_class(&mut self, facts: &HostFacts) -> Class {
        let guid = facts.node.port_guid;
        let is_in =
            |group: &Vec<RangeInclusive<u64>>| group.iter().any(|range| range.contains(&guid));
        let key = ClassKey {
            attachment: facts.attachment.clone(),
            groups: self.rules.sharing.iter().flatten().map(is_in).collect(),
            own: self
                .rules
                .sharing
                .is_none()
                .then_some((guid, facts.node.lid)),
        };
        let class = *self.class_by_key.entry(key.clone()).or_insert_with(|| {
            self.last_class += 1;
            self.last_class
        });
        let new = ClassState {
            key,
            members: BTreeSet::new(),
            fetched: None,
            doubted: None,
            progress: None,
        };
        let state = self.classes.entry(class).or_insert(new);
        // A host that was alone had nobody to ask for the path to itself from its neighbours.
        let alone = state.source_for(guid).filter(|_| state.members.len() == 1);
        self.unfetched_dests.extend(alone);
        state.members.insert(guid);
        class
    }

    fn leave_class(&mut self, guid: u64, class: Class) {
        let Some(state) = self.classes.get_mut(&class) else {
            return;
        };
        state.members.remove(&guid);
        if state.members.is_empty() {
            self.class_by_key.remove(&state.key);
            self.classes.remove(&class);
            self.partitions
                .values_mut()
                .for_each(|snapshot| drop(snapshot.tables.remove(&class)));
        }
    }

    /// The kinds of query that a host of the class can send. With one P_Key, a port always names it.
    pub fn selectors(&self, class: &ClassState) -> Vec<Selector> {
        let pkeys = &class.key.attachment.pkeys;
        let pkeys = pkeys.iter().copied().chain((pkeys.len() > 1).then_some(0));
        let profiles = 0..self.rules.coverage.profile_count() as u8;
        pkeys
            .flat_map(|pkey| {
                profiles
                    .clone()
                    .map(move |profile| Selector { pkey, profile })
            })
            .collect()
    }

    pub fn hints(&self, selector: Selector) -> Hints {
        Hints {
            pkey: nonzero(selector.pkey),
            ..self.rules.coverage.example(selector.profile)
        }
    }

    /// What is to be stored of the SA's answer. `None` if the answer does not have the LIDs that
    /// its ends were last seen with.
    pub fn route(&self, mut record: PathRecord, hints: &Hints) -> Option<Route> {
        let base_lid = |gid: Gid, lid: u16| {
            let facts = &self
                .members
                .get(&gid.guid())
                .filter(|_| gid.prefix() == self.rules.prefix)?
                .facts;
            (lid.wrapping_sub(facts.node.lid) >> facts.attachment.lmc == 0)
                .then_some(facts.node.lid)
        };
        let (slid, dlid) = (
            base_lid(record.sgid, record.slid)?,
            base_lid(record.dgid, record.dlid)?,
        );
        self.rules.coverage.echoes.strip(hints, &mut record);
        Some(Route::of(&record, slid, dlid))
    }

    /// The slot under which the path between two hosts is stored.
    pub fn slot(&self, source: u64, dest: u64) -> Option<Slot> {
        let slot = self.members.get(&dest)?.slot;
        Some(if source == dest { LOOPBACK } else { slot })
    }

    pub fn stored(&self, class: Class, selector: Selector, slot: Slot) -> Option<Route> {
        let pkeys = &self.classes.get(&class)?.key.attachment.pkeys;
        let table = |&pkey: &u16| self.partitions.get(&partition(pkey))?.tables.get(&class);
        let pkeys = pkeys
            .iter()
            .filter(|&&pkey| selector.pkey == 0 || pkey == selector.pkey);
        pkeys
            .filter_map(table)
            .find_map(|table| table.get(selector, slot))
    }

    /// Gives a class its tables, if it has none yet, and starts their fetch from the beginning.
    pub fn begin_fetch(&mut self, class: Class, began: u64) {
        let selectors = self.classes.get(&class).map(|state| self.selectors(state));
        let Some((state, selectors)) = self.classes.get_mut(&class).zip(selectors) else {
            return;
        };
        state.progress = Some(Progress {
            began,
            selectors,
            next_dest: 0,
        });
        let empty = Arc::new(Table::new(&Vec::from_iter(
            state.key.attachment.pkeys.clone(),
        )));
        for partition in state.partitions() {
            self.snapshot(partition)
                .tables
                .entry(class)
                .or_insert(empty.clone());
        }
    }

    /// Notes where the row that is being fetched goes on, or with `None` that the row is complete.
    pub fn advance_fetch(&mut self, class: Class, next_dest: Option<u64>) {
        let Some(state) = self.classes.get_mut(&class) else {
            return;
        };
        let Some(progress) = &mut state.progress else {
            return;
        };
        progress.next_dest = next_dest.unwrap_or(0);
        if next_dest.is_none() {
            progress.selectors.pop();
        }
        if progress.selectors.is_empty() {
            state.fetched = Some(progress.began);
            state.doubted = None;
            state.progress = None;
        }
    }

    /// A partition's snapshot, without the tables whose first fetch is not complete.
    pub fn finished(&self, snapshot: &Snapshot) -> Snapshot {
        let mut finished = snapshot.clone();
        let is_whole = |class: &Class| {
            self.classes
                .get(class)
                .is_some_and(|state| state.fetched.is_some())
        };
        finished.tables.retain(|class, _| is_whole(class));
        finished
    }

    /// Stores an answer in the partition that the answer names, so that a tenant's files say
    /// nothing of other partitions.
    pub fn store(&mut self, class: Class, selector: Selector, slot: Slot, route: Option<Route>) {
        let Some(state) = self.classes.get(&class) else {
            return;
        };
        let home = nonzero(selector.pkey)
            .or(route.map(|route| route.fields().pkey))
            .map(partition);
        for partition in state
            .key
            .attachment
            .pkeys
            .iter()
            .map(|&pkey| partition(pkey))
        {
            let route = route.filter(|_| home == Some(partition));
            let table = self
                .partitions
                .get_mut(&partition)
                .and_then(|snapshot| snapshot.tables.get_mut(&class));
            if let Some(table) = table.filter(|table| table.get(selector, slot) != route) {
                Arc::make_mut(table).set(selector, slot, route);
            }
        }
    }

    /// Has every table fetched again. They are known to have held until `time`.
    pub fn doubt_all(&mut self, time: u64) {
        for state in self.classes.values_mut() {
            state.progress = None;
            state.doubted = state
                .doubted
                .or(state.fetched.map(|fetched| fetched.max(time)));
        }
    }
}
