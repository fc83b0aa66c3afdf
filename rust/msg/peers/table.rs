// SPDX-License-Identifier: GPL-2.0

//! The entries of a node's sessions, and the indexes that find them without a scan.

use super::entry::{class_key, LookupKey, SessionEntry, SessionKey};
use crate::{
    msg::connection::PeerTarget,
    os::index::{Index, Slot},
    proto::msg::hello::Identity,
    rdma::Gid,
};
use core::mem::take;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
};

/// Entries are known by the serial numbers of their sessions.
#[derive(Default)]
pub(super) struct SessionTable {
    entries: RBTree<u64, SessionEntry>,
    len: usize,
    /// These two have exactly the entries that have a key.
    by_key: Index<SessionKey>,
    by_node_id: Index<u64>,
    /// This one may lack an alias, for want of memory or because the peer has announced another
    /// port number. That costs a dial, which finds the session by its key and files it again.
    by_lookup_key: Index<LookupKey>,
}

impl SessionTable {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &SessionEntry> {
        self.entries.values()
    }

    pub(super) fn get(&self, serial: u64) -> Option<&SessionEntry> {
        self.entries.get(&serial)
    }

    /// For changes to anything but the key, the targets and the sightings.
    pub(super) fn get_mut(&mut self, serial: u64) -> Option<&mut SessionEntry> {
        self.entries.get_mut(&serial)
    }

    /// The lowest serial number from `serial` on.
    pub(super) fn serial_from(&self, serial: u64) -> Option<u64> {
        Some(*self.entries.cursor_lower_bound(&serial)?.current().0)
    }

    pub(super) fn insert(
        &mut self,
        entry: SessionEntry,
        memory: RBTreeNodeReservation<u64, SessionEntry>,
    ) {
        self.entries
            .insert(memory.into_node(entry.session.serial, entry));
        self.len += 1;
    }

    pub(super) fn remove(&mut self, serial: u64) -> Option<SessionEntry> {
        let entry = self.entries.remove(&serial)?;
        self.len -= 1;
        if let Some(key) = entry.key {
            self.by_key.remove(key, serial);
            self.by_node_id.remove(key.identity.node, serial);
        }
        for &alias in &entry.indexed_keys {
            self.by_lookup_key.remove(alias, serial);
        }
        Some(entry)
    }

    /// Gives an entry that has no key one that no entry has.
    pub(super) fn set_key(&mut self, serial: u64, key: SessionKey) -> Result {
        let slots = (Slot::new(GFP_KERNEL)?, Slot::new(GFP_KERNEL)?);
        self.entries.get_mut(&serial).ok_or(ENOENT)?.key = Some(key);
        self.by_key.insert(key, serial, slots.0);
        self.by_node_id.insert(key.identity.node, serial, slots.1);
        Ok(())
    }

    /// Changes the targets or sightings of an entry, and files it under its new aliases.
    pub(super) fn update<R>(
        &mut self,
        serial: u64,
        f: impl FnOnce(&mut SessionEntry) -> R,
    ) -> Option<R> {
        let entry = self.entries.get_mut(&serial)?;
        let result = f(entry);
        let mut filed = take(&mut entry.indexed_keys);
        let aliases = entry.lookup_keys();
        filed.retain(|alias| {
            let is_current = aliases.clone().any(|it| it == *alias);
            if !is_current {
                self.by_lookup_key.remove(*alias, serial);
            }
            is_current
        });
        for alias in aliases {
            if !filed.contains(&alias)
                && filed.push(alias, GFP_KERNEL).is_ok()
                && self.by_lookup_key.try_insert(alias, serial).is_err()
            {
                filed.pop();
            }
        }
        entry.indexed_keys = filed;
        Some(result)
    }

    pub(super) fn with_key(&self, key: SessionKey) -> Option<&SessionEntry> {
        self.get(self.by_key.next(key, 0)?)
    }

    /// The sessions of one peer, in every class.
    pub(super) fn with_identity(&self, identity: Identity) -> impl Iterator<Item = &SessionEntry> {
        let lowest = SessionKey {
            identity,
            class: (0, 0),
            is_loopback_acceptor: false,
        };
        let pairs = self.by_key.pairs_from(lowest);
        pairs
            .take_while(move |(key, _)| key.identity == identity)
            .filter_map(|(_, serial)| self.get(serial))
    }

    /// The sessions of every incarnation with one node ID, oldest first.
    pub(super) fn with_node_id(&self, id: u64) -> impl Iterator<Item = &SessionEntry> {
        self.by_node_id.serials(id).filter_map(|it| self.get(it))
    }

    /// A step of [`Self::with_node_id`], for a loop that changes the table.
    pub(super) fn next_with_node_id(&self, id: u64, after: u64) -> Option<u64> {
        self.by_node_id.next(id, after)
    }

    /// The sessions that dial `target`, oldest first.
    pub(super) fn with_target<'a>(
        &'a self,
        target: &'a PeerTarget,
    ) -> impl Iterator<Item = &'a SessionEntry> {
        let serials = self.by_lookup_key.serials(LookupKey::of_target(target));
        serials
            .filter_map(|it| self.get(it))
            .filter(|it| it.targets.contains(target))
    }

    /// The sessions whose peers were found at `address`, and may listen where `target` says.
    pub(super) fn with_address(
        &self,
        target: &PeerTarget,
        address: Gid,
    ) -> impl Iterator<Item = &SessionEntry> {
        let class = class_key(target.class());
        let at = move |port| {
            self.by_lookup_key
                .serials(LookupKey::Location(class, address, port))
        };
        // A peer that did not listen when it was filed may do so now.
        [target.port, 0]
            .into_iter()
            .flat_map(at)
            .filter_map(|it| self.get(it))
    }

    /// A session in the class of `target` whose peer was found at `address`, or with none anywhere.
    pub(super) fn any_with_address(
        &self,
        target: &PeerTarget,
        address: Option<Gid>,
    ) -> Option<&SessionEntry> {
        let class = class_key(target.class());
        let lowest = LookupKey::Location(class, address.unwrap_or_default(), 0);
        let (LookupKey::Location(its_class, at, _), serial) =
            self.by_lookup_key.first_from(lowest, 0)?
        else {
            return None;
        };
        let suits = its_class == class && address.is_none_or(|it| it == at);
        self.get(serial).filter(|_| suits)
    }
}
