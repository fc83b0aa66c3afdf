// SPDX-License-Identifier: GPL-2.0

//! The hosts of a partition. A *host* is one port of an adapter.

use std::collections::{BTreeMap, HashMap};

use super::Class;

/// A host's position in every table. A host keeps its slot for as long as it is on the fabric, so
/// that one host's coming or going does not move the others.
pub type Slot = u16;

/// One slot for each unicast LID, from 1. Slot 0 is [`super::LOOPBACK`].
pub const SLOTS: std::ops::RangeInclusive<Slot> = 1..=0xbfff;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub guid: u64,
    pub node_guid: u64,
    pub system_guid: u64,
    pub lid: u16,
    pub class: Class,
    pub description: String,
}

/// Hosts, each with its own slot and its own GUID.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostList {
    by_slot: BTreeMap<Slot, Host>,
    slots: HashMap<u64, Slot>,
}

impl HostList {
    pub fn find(&self, guid: u64) -> Option<(Slot, &Host)> {
        let slot = *self.slots.get(&guid)?;
        Some((slot, self.by_slot.get(&slot)?))
    }

    pub fn at(&self, slot: Slot) -> Option<&Host> {
        self.by_slot.get(&slot)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Slot, &Host)> {
        self.by_slot.iter().map(|(slot, host)| (*slot, host))
    }

    /// Replaces whichever hosts have that slot or that GUID.
    pub fn insert(&mut self, slot: Slot, host: Host) {
        self.remove(slot);
        if let Some(former) = self.slots.insert(host.guid, slot) {
            self.by_slot.remove(&former);
        }
        self.by_slot.insert(slot, host);
    }

    pub fn remove(&mut self, slot: Slot) {
        if let Some(host) = self.by_slot.remove(&slot) {
            self.slots.remove(&host.guid);
        }
    }
}
