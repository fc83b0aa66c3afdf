// SPDX-License-Identifier: GPL-2.0

//! Keeping the members in step with the sessions, and giving the watches their events.
//!
//! This applies rules 4 and 6 of [`peers`](super).

use super::{
    entry::{ClashCheck, JoinState, SessionEntry},
    Peers, PeersOwner, SessionRequester, TargetLocation,
};
use crate::{
    msg::{
        connection::PeerTarget,
        members::{LivePeer, Member, WatchCursor},
        session::Session,
    },
    os::log::warn_limited,
    proto::msg::{hello::Identity, session::Presence},
    rdma::Waker,
    stats,
};
use kernel::{prelude::*, sync::Arc};

impl SessionEntry {
    /// Whether this peer may be a later incarnation of the peer of `other`, which has its node ID.
    fn may_succeed(&self, other: &Self) -> bool {
        let is_shared = |address| other.addresses.contains(address);
        self.identity() != other.identity()
            && other.session.serial < self.session.serial
            && self.addresses.iter().any(is_shared)
    }
}

impl Peers {
    /// Call after the [`Presence`] of a session's peer has changed.
    pub(in crate::msg) fn on_presence_changed(
        &mut self,
        node: &impl PeersOwner,
        session: &Arc<Session>,
    ) {
        let entry = self.table.get(session.serial);
        if let Some(identity) = entry.and_then(SessionEntry::identity) {
            self.update_members(node, identity.node);
        }
        self.watches.wake(Some(session.serial));
    }

    /// Updates the members with the node ID `id` from their sessions, and wakes the watches if any
    /// member has changed.
    pub(super) fn update_members(&mut self, node: &impl PeersOwner, id: u64) {
        let before = self.members.last_change;
        // An identity has a session in each class. The presence with the highest rank counts.
        let rank = |presence: &Presence| match presence {
            Presence::Unknown => 0,
            Presence::Dead => 1,
            Presence::Left => 2,
            Presence::Alive => 3,
        };
        let presence = |identity| {
            let sessions = self.table.with_identity(identity);
            sessions.map(SessionEntry::presence).max_by_key(rank)
        };
        self.members
            .update_departed(id, presence, |member| node.publish_event(member));
        let mut serial = 0;
        while let Some(next) = self.table.next_with_node_id(id, serial) {
            serial = next;
            self.join(node, id, serial);
            self.check_clash(node, serial);
        }
        if self.members.last_change != before {
            self.watches.wake(None);
            for entry in self.table.with_node_id(id) {
                self.watches.wake(Some(entry.session.serial));
            }
        }
    }

    /// Makes the live peer of a session a member. Each incarnation that the peer may replace must
    /// first have answered a probe, or have been replaced. The result only serves `?`.
    fn join(&mut self, node: &impl PeersOwner, id: u64, serial: u64) -> Option<()> {
        let entry = self.table.get_mut(serial)?;
        if entry.presence() != Presence::Alive {
            entry.join_state = JoinState::NotJoined;
            return None;
        }
        // A session that has joined joins again if its member has since been taken for dead.
        let member = self.members.find(entry.identity()?);
        if entry.join_state == JoinState::Joined && member.is_some_and(Member::is_alive) {
            return None;
        }
        let starts_probe = entry.join_state == JoinState::NotJoined;
        let session = entry.session.clone();
        let mut state = JoinState::Joined;
        let mut old_serial = 0;
        while let Some(next) = self.table.next_with_node_id(id, old_serial) {
            old_serial = next;
            let old = self.table.get(old_serial)?;
            if !self.table.get(serial)?.may_succeed(old) {
                continue;
            }
            let old = old.session.clone();
            if old.status().presence != Presence::Alive {
                if old.class == session.class {
                    self.hand_over(&old, &session);
                }
                old.terminate();
            } else if old.with(|proto| proto.check_alive_urgently(starts_probe)) {
                state = JoinState::Pending;
            }
        }
        let entry = self.table.get_mut(serial)?;
        entry.join_state = state;
        if state == JoinState::Pending {
            return None;
        }
        let info = session.peer()?;
        let peer = LivePeer {
            identity: entry.identity()?,
            has_key: info.has_key,
            addr: &info.addr,
            addresses: &entry.addresses,
        };
        let member = self
            .members
            .on_peer_alive(&peer, &mut entry.member_memory)?;
        node.publish_event(&member);
        Some(())
    }

    /// Warns once if a session's peer has the ID of this node or of another live peer. Sessions are
    /// not affected, but a ULP that goes by IDs would take two nodes for one. The result only
    /// serves `?`.
    fn check_clash(&mut self, node: &impl PeersOwner, serial: u64) -> Option<()> {
        let entry = self.table.get(serial)?;
        if entry.clash_check == ClashCheck::Done || entry.join_state != JoinState::Joined {
            return None;
        }
        let peer = entry.session.peer()?;
        let clashes = |other: Identity| other.node == peer.identity.node && other != peer.identity;
        let older = self.table.with_node_id(peer.identity.node).find(|other| {
            other.identity().is_some_and(clashes)
                && other.session.serial < serial
                && other.presence() == Presence::Alive
        });
        let starts_probe = entry.clash_check == ClashCheck::Due;
        let is_probing =
            older.is_some_and(|older| older.session.with(|proto| proto.check_alive(starts_probe)));
        if !is_probing && (older.is_some() || clashes(node.identity())) {
            node.account().inc(stats::NODE_ID_CLASHES);
            warn_limited!(
                "the node at {:?} has the same ID as another, {:016x}: give each host its own name\n",
                peer.addr.address().unwrap_or_default().to_ip(),
                peer.identity.node
            );
        }
        self.table.get_mut(serial)?.clash_check = if is_probing {
            ClashCheck::Probing
        } else {
            ClashCheck::Done
        };
        Some(())
    }

    fn update_watch_count(&mut self, session: u64, change: impl FnOnce(u32) -> u32) {
        if let Some(entry) = self.table.get_mut(session) {
            entry.watches = change(entry.watches);
            entry.session.with(|proto| proto.set_watches(entry.watches));
        }
    }

    pub(super) fn move_watches(&mut self, from: u64, to: u64) {
        let moved = self.table.get(from).map_or(0, |entry| entry.watches);
        self.watches.transfer(from, to);
        self.update_watch_count(from, |_| 0);
        self.update_watch_count(to, |count| count.saturating_add(moved));
    }

    /// Adds the watch with the serial number `watch`. It is on the peer at `target`, which is now
    /// at `location`, or without a target on every peer.
    pub(in crate::msg) fn add_watch(
        &mut self,
        node: &impl PeersOwner,
        watch: u64,
        waker: Waker,
        target: Option<&PeerTarget>,
        location: Option<TargetLocation>,
    ) -> Result {
        let Some(target) = target else {
            return self.watches.add(watch, None, waker);
        };
        let (session, _) =
            self.session_for_target(node, target, location, SessionRequester::Watch)?;
        self.watches.add(watch, Some(session.serial), waker)?;
        self.update_watch_count(session.serial, |count| count.saturating_add(1));
        Ok(())
    }

    pub(in crate::msg) fn remove_watch(&mut self, watch: u64) {
        if let Some(session) = self.watches.remove(watch).flatten() {
            self.update_watch_count(session, |count| count.saturating_sub(1));
        }
    }

    /// The next event that a watch has to report. Advances `cursor` past the event.
    pub(in crate::msg) fn next_event_for(
        &self,
        watch: u64,
        cursor: &mut WatchCursor,
    ) -> Option<Member> {
        let Some(session) = self.watches.subject_of(watch)? else {
            return cursor.next_of_all(&self.members);
        };
        let entry = self.table.get(session)?;
        match entry.key.and_then(|key| self.members.find(key.identity)) {
            Some(member) => cursor.next_of(member),
            None if entry.presence() == Presence::Dead => cursor.next_of_unreached(),
            None => None,
        }
    }
}
