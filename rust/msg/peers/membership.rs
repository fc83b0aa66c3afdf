// SPDX-License-Identifier: GPL-2.0

//! From what sessions know of their peers, to the members and their watches.
//!
//! Anyone can claim a node's ID. So a new incarnation succeeds an old one only if it comes from one
//! of the old one's addresses, and the old one does not answer when it is asked.

use super::{
    entry::{ClashCheck, JoinState, SessionEntry},
    Peers, PeersOwner, TargetLocation,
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
        self.identity() != other.identity()
            && other.session.serial < self.session.serial
            && self.addresses.iter().any(|it| other.addresses.contains(it))
    }
}

impl Peers {
    /// Follows news of a session's peer.
    pub(in crate::msg) fn on_presence_changed(
        &mut self,
        node: &impl PeersOwner,
        session: &Arc<Session>,
    ) {
        if let Some(identity) = self
            .table
            .get(session.serial)
            .and_then(SessionEntry::identity)
        {
            self.update_members(node, identity.node);
        }
        self.watches.wake(Some(session.serial));
    }

    /// Brings the members that have one node ID into line with their sessions.
    pub(super) fn update_members(&mut self, node: &impl PeersOwner, id: u64) {
        let before = self.members.serial();
        let weight = |presence: &Presence| match presence {
            Presence::Unknown => 0,
            Presence::Dead => 1,
            Presence::Left => 2,
            Presence::Alive => 3,
        };
        let presence = |identity| {
            let sessions = self.table.with_identity(identity);
            sessions.map(SessionEntry::presence).max_by_key(weight)
        };
        self.members
            .update_departed(id, presence, |it| node.publish_event(it));
        let mut serial = 0;
        while let Some(next) = self.table.next_with_node_id(id, serial) {
            serial = next;
            self.join(node, id, serial);
            self.check_clash(node, serial);
        }
        if self.members.serial() != before {
            self.watches.wake(None);
            for entry in self.table.with_node_id(id) {
                self.watches.wake(Some(entry.session.serial));
            }
        }
    }

    /// Makes the peer of a session a member, once it is alive and has no predecessor in doubt.
    fn join(&mut self, node: &impl PeersOwner, id: u64, serial: u64) -> Option<()> {
        let entry = self.table.get_mut(serial)?;
        let (before, session) = (entry.join_state, entry.session.clone());
        if entry.presence() != Presence::Alive {
            entry.join_state = JoinState::NotJoined;
            return None;
        }
        // The session may have heard its peer again since the member was taken for dead.
        let member = self.members.find(entry.identity()?);
        if before == JoinState::Joined && member.is_some_and(Member::is_alive) {
            return None;
        }
        let (mut state, mut other) = (JoinState::Joined, 0);
        while let Some(next) = self.table.next_with_node_id(id, other) {
            other = next;
            let old = self.table.get(other)?;
            if !self.table.get(serial)?.may_succeed(old) {
                continue;
            }
            let old = old.session.clone();
            match old.status().presence {
                Presence::Alive
                    if old.with(|it| it.check_alive_urgently(before == JoinState::NotJoined)) =>
                {
                    state = JoinState::Pending;
                }
                Presence::Alive => {}
                _ => {
                    if old.class == session.class {
                        self.hand_over(&old, &session);
                    }
                    old.terminate();
                }
            }
        }
        let entry = self.table.get_mut(serial)?;
        entry.join_state = state;
        let peer = session.peer().filter(|_| state == JoinState::Joined)?;
        let arrival = LivePeer {
            identity: entry.identity()?,
            has_key: peer.has_key,
            addr: &peer.addr,
            addresses: &entry.addresses,
        };
        node.publish_event(
            &self
                .members
                .on_peer_alive(&arrival, &mut entry.member_memory)?,
        );
        Some(())
    }

    /// Equal IDs confuse no session, but a ULP that goes by them would take two nodes for one.
    fn check_clash(&mut self, node: &impl PeersOwner, serial: u64) -> Option<()> {
        let is_due = |it: &&SessionEntry| {
            it.clash_check != ClashCheck::Done && it.join_state == JoinState::Joined
        };
        let entry = self.table.get(serial).filter(is_due)?;
        let peer = entry.session.peer()?;
        let clashes = |it: Identity| it.node == peer.identity.node && it != peer.identity;
        let older = self.table.with_node_id(peer.identity.node).find(|it| {
            it.identity().is_some_and(clashes)
                && it.session.serial < serial
                && it.presence() == Presence::Alive
        });
        let is_first_look = entry.clash_check == ClashCheck::Due;
        let is_asking = older.is_some_and(|it| it.session.with(|it| it.check_alive(is_first_look)));
        if !is_asking && (older.is_some() || clashes(node.identity())) {
            node.account().inc(stats::NODE_ID_CLASHES);
            warn_limited!(
                "the node at {:?} has the same ID as another, {:016x}: give each host its own name\n",
                peer.addr.address().unwrap_or_default().to_ip(),
                peer.identity.node
            );
        }
        self.table.get_mut(serial)?.clash_check = match is_asking {
            true => ClashCheck::Asking,
            false => ClashCheck::Done,
        };
        Some(())
    }

    fn count_watches(&mut self, session: u64, change: impl FnOnce(u32) -> u32) {
        if let Some(entry) = self.table.get_mut(session) {
            entry.set_watches(change(entry.watches));
        }
    }

    pub(super) fn move_watches(&mut self, from: u64, to: u64) {
        let moved = self.table.get(from).map_or(0, |it| it.watches);
        self.watches.transfer(from, to);
        self.count_watches(from, |_| 0);
        self.count_watches(to, |count| count.saturating_add(moved));
    }

    /// Starts the watch with a serial number, on whoever is at `target` or on every peer.
    pub(in crate::msg) fn add_watch(
        &mut self,
        node: &impl PeersOwner,
        watch: u64,
        waker: Waker,
        target: Option<&PeerTarget>,
        found: Option<TargetLocation>,
    ) -> Result {
        let session = target.map(|target| self.session_for_target(node, target, found, false));
        let session = session.transpose()?.map(|(session, _)| session.serial);
        self.watches.add(watch, session, waker)?;
        if let Some(session) = session {
            self.count_watches(session, |count| count.saturating_add(1));
        }
        Ok(())
    }

    pub(in crate::msg) fn remove_watch(&mut self, watch: u64) {
        if let Some(session) = self.watches.remove(watch).flatten() {
            self.count_watches(session, |count| count.saturating_sub(1));
        }
    }

    /// The next thing that a watch has to report.
    pub(in crate::msg) fn next_event_for(
        &self,
        watch: u64,
        progress: &mut WatchCursor,
    ) -> Option<Member> {
        let Some(session) = self.watches.subject_of(watch)? else {
            return progress.next_of_all(&self.members);
        };
        let entry = self.table.get(session)?;
        match entry.identity().and_then(|it| self.members.find(it)) {
            Some(member) => progress.next_of(member),
            None if entry.presence() == Presence::Dead => progress.next_of_unreached(),
            None => None,
        }
    }
}
