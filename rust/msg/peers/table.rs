// SPDX-License-Identifier: GPL-2.0

//! The entries of a node's sessions, and the indexes that find them without a scan.

use super::entry::{LookupKey, SessionEntry, SessionKey};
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

/// The sessions of one node, by their serial numbers. It is part of [`Peers`](super::Peers).
#[derive(Default)]
pub(super) struct SessionTable {
    entries: RBTree<u64, SessionEntry>,
    len: usize,
    /// `by_key` and `by_node_id` have exactly the entries that have a key.
    by_key: Index<SessionKey>,
    by_node_id: Index<u64>,
    /// This index may lack a key, because memory was short or the peer has since announced another
    /// port number. That costs a dial, which finds the session in `by_key` and indexes it again.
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

    /// The caller must not change the entry's key, targets or locations, which are indexed.
    pub(super) fn get_mut(&mut self, serial: u64) -> Option<&mut SessionEntry> {
        self.entries.get_mut(&serial)
    }

    /// The entry with the lowest serial number from `serial` on.
    pub(super) fn first_from(&self, serial: u64) -> Option<&SessionEntry> {
        self.get(*self.entries.cursor_lower_bound(&serial)?.current().0)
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
        for &key in &entry.indexed_keys {
            self.by_lookup_key.remove(key, serial);
        }
        Some(entry)
    }

    /// Sets the key of an entry that has none. No other entry may have `key`.
    pub(super) fn set_key(&mut self, serial: u64, key: SessionKey) -> Result {
        let key_slot = Slot::new(GFP_KERNEL)?;
        let id_slot = Slot::new(GFP_KERNEL)?;
        self.entries.get_mut(&serial).ok_or(ENOENT)?.key = Some(key);
        self.by_key.insert(key, serial, key_slot);
        self.by_node_id.insert(key.identity.node, serial, id_slot);
        Ok(())
    }

    /// Calls `change`, which may alter an entry's targets and locations, and reindexes the entry.
    pub(super) fn update<R>(
        &mut self,
        serial: u64,
        change: impl FnOnce(&mut SessionEntry) -> R,
    ) -> Option<R> {
        let entry = self.entries.get_mut(&serial)?;
        let result = change(entry);
        let mut indexed = take(&mut entry.indexed_keys);
        let keys = entry.lookup_keys();
        indexed.retain(|key| {
            let is_current = keys.clone().any(|current| current == *key);
            if !is_current {
                self.by_lookup_key.remove(*key, serial);
            }
            is_current
        });
        for key in keys {
            if !indexed.contains(&key)
                && indexed.push(key, GFP_KERNEL).is_ok()
                && self.by_lookup_key.try_insert(key, serial).is_err()
            {
                indexed.pop();
            }
        }
        entry.indexed_keys = indexed;
        Some(result)
    }

    pub(super) fn with_key(&self, key: SessionKey) -> Option<&SessionEntry> {
        self.get(self.by_key.next(key, 0)?)
    }

    /// The sessions of one peer, in every class.
    pub(super) fn with_identity(&self, identity: Identity) -> impl Iterator<Item = &SessionEntry> {
        let lowest = SessionKey {
            identity,
            class: Default::default(),
            is_loopback_acceptor: false,
        };
        let pairs = self.by_key.pairs_from(lowest);
        pairs
            .take_while(move |(key, _)| key.identity == identity)
            .filter_map(|(_, serial)| self.get(serial))
    }

    /// The sessions of every incarnation with one node ID, oldest first.
    pub(super) fn with_node_id(&self, id: u64) -> impl Iterator<Item = &SessionEntry> {
        let serials = self.by_node_id.serials(id);
        serials.filter_map(|serial| self.get(serial))
    }

    /// The serial number that follows `after` in [`Self::with_node_id`], for a loop that changes
    /// the table.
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
            .filter_map(|serial| self.get(serial))
            .filter(|entry| entry.targets.contains(target))
    }

    /// The sessions in the class of `target` whose peers were found at `address`, and may listen on
    /// the port number of `target`.
    pub(super) fn with_address(
        &self,
        target: &PeerTarget,
        address: Gid,
    ) -> impl Iterator<Item = &SessionEntry> {
        let class = target.class();
        // A peer that was indexed with port 0 did not listen then, but may listen now.
        let keys = [target.port, 0].map(|port| LookupKey::Location(class, address, port));
        let [on_port, on_no_port] = keys.map(|key| self.by_lookup_key.serials(key));
        Iterator::chain(on_port, on_no_port).filter_map(|serial| self.get(serial))
    }

    /// Any session in the class of `target` whose peer was found at `address`, or with `None` at
    /// any address.
    pub(super) fn any_with_address(
        &self,
        target: &PeerTarget,
        address: Option<Gid>,
    ) -> Option<&SessionEntry> {
        let class = target.class();
        let lowest = LookupKey::Location(class, address.unwrap_or_default(), 0);
        match self.by_lookup_key.first_from(lowest, 0)? {
            (LookupKey::Location(found_class, found, _), serial)
                if found_class == class && address.is_none_or(|wanted| wanted == found) =>
            {
                self.get(serial)
            }
            _ => None,
        }
    }
}
