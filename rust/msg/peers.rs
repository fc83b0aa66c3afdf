// SPDX-License-Identifier: GPL-2.0

//! A node's sessions, indexed by the peer's identity and by the peer's addresses.
//!
//! # Identities and incarnations
//!
//! An identity is a node ID, which survives a restart, and an incarnation, which does not. A peer
//! proves that it owns its identity, but any node can claim any ID. The rules are:
//!
//! 1. A node has one session for each identity and class; see [`SessionKey`].
//! 2. A session that starts from a destination has no key until a dial is answered. If that peer
//!    has a session already, the waiting channels move there. So several addresses of one peer, and
//!    two nodes that dial each other at once, end up with one session.
//! 3. A key never changes. A new incarnation gets a new session.
//! 4. A new session *replaces* an old session in two cases. The old session has no lane left, and
//!    its own dial reaches the new incarnation ([`Peers::on_dial_answered`]). Or the new
//!    incarnation comes from one of the old incarnation's addresses, and the old incarnation does
//!    not answer a probe ([`Peers::join`]). The old session is terminated. Its unanswered channels,
//!    targets and watches move to the new session, if the class is the same.
//! 5. A dial to a destination may reach a node with another ID. The channels for that destination
//!    move to that node's session. The old session is replaced only if it has no lane and knows no
//!    other address for its peer.
//! 6. Two live incarnations with one ID are separate peers. The clash is logged and counted.
//!
//! [`Members`] records what became of each identity, for the watches to report.

mod entry;
mod membership;
mod table;
mod watches;

pub(super) use self::entry::{SessionKey, TargetLocation};
use self::{
    entry::{push_recent, KnownLocation, LookupKey, SessionEntry},
    table::SessionTable,
    watches::Watches,
};
use super::{
    connection::{ConnectionEnds, PeerTarget},
    members::{Member, MemberMemory, Members},
    session::Session,
};
use crate::{
    account::Account,
    os::work::Kick,
    path::{Dest, PeerLocation},
    proto::msg::{
        hello::{Class, Identity, Terms},
        session::DialKind,
    },
    rdma::Gid,
    settings, stats,
};
use kernel::{prelude::*, rbtree::RBTreeNodeReservation, sync::Arc};

static_assert!(settings::NODE_MAX_PEERS.maximum == crate::bindings::FERRY_PEERS_MAX);

/// Who needs a new session. The value is how many sixteenths of `node_max_peers` the requester must
/// leave free, so that neither watches on dead peers nor other machines can lock a channel out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SessionRequester {
    Channel = 0,
    Peer = 1,
    Watch = 2,
}

/// What [`Peers`] needs of its node. [`Peers`] makes each call under its own lock.
pub(super) trait PeersOwner {
    fn identity(&self) -> Identity;

    fn account(&self) -> &Account;

    /// Remembers the `locations` at which a removed session had found the node with the ID `node`.
    fn remember_ports(&self, node: u64, locations: &[PeerLocation]);

    /// Makes a session, and gives it the node's ports to announce.
    fn new_session(&self, class: Class) -> Result<Arc<Session>>;

    fn set_session_count(&self, count: usize);

    /// Publishes a member's latest event in the admin's event log.
    fn publish_event(&self, member: &Member);
}

impl SessionKey {
    /// The key of the dialler's session for a connection with these terms.
    pub(super) fn for_dial(terms: &Terms) -> Self {
        Self {
            identity: terms.peer.identity,
            class: terms.peer.class,
            is_loopback_acceptor: false,
        }
    }

    /// The key of the acceptor's session for a connection with these terms.
    pub(super) fn for_accept(node: &impl PeersOwner, terms: &Terms) -> Self {
        let mut key = Self::for_dial(terms);
        key.is_loopback_acceptor = key.identity == node.identity();
        key
    }
}

/// A dial that a peer has answered.
pub(super) struct AnsweredDial<'a> {
    pub(super) kind: DialKind,
    pub(super) target: &'a PeerTarget,
    /// The peer's last location at `target`, if the dial went to another of its ports instead.
    pub(super) former_location: Option<PeerLocation>,
}

/// The sessions, members and watches of one node, under the node's `peers` mutex.
///
/// Sessions are removed under that mutex. So a caller that finds a session can attach a channel or
/// a queue to it before unlocking, and the session cannot be removed in between.
#[derive(Default)]
pub(super) struct Peers {
    table: SessionTable,
    members: Members,
    watches: Watches,
}

impl Peers {
    pub(super) fn sessions(&self) -> impl Iterator<Item = &Arc<Session>> {
        self.table.entries().map(|entry| &entry.session)
    }

    /// The session with the lowest serial number from `serial` on.
    pub(super) fn session_from(&self, serial: u64) -> Option<Arc<Session>> {
        Some(self.table.first_from(serial)?.session.clone())
    }

    fn is_full(&self, requester: SessionRequester) -> bool {
        let limit = settings::NODE_MAX_PEERS.get() as usize;
        self.table.len() >= limit - limit / 16 * requester as usize
    }

    /// Whether a peer has a session, or could be given one.
    pub(super) fn has_room_for(&self, key: SessionKey) -> bool {
        !self.is_full(SessionRequester::Peer) || self.table.with_key(key).is_some()
    }

    fn add(
        &mut self,
        node: &impl PeersOwner,
        class: Class,
        requester: SessionRequester,
    ) -> Result<Arc<Session>> {
        if self.is_full(requester) {
            return Err(EUSERS);
        }
        let memory = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let session = node.new_session(class)?;
        self.table
            .insert(SessionEntry::new(session.clone()), memory);
        node.set_session_count(self.table.len());
        node.account().inc(stats::SESSIONS);
        // The session has to run, so that it removes itself if it gets neither channel nor lane.
        session.kick();
        Ok(session)
    }

    /// Removes `session` if it is finished, and returns whether it was.
    pub(super) fn remove_if_finished(
        &mut self,
        node: &impl PeersOwner,
        session: &Arc<Session>,
    ) -> bool {
        if !session.is_finished() {
            return false;
        }
        let entry = self.table.remove(session.serial);
        if let Some(entry @ SessionEntry { key: Some(key), .. }) = &entry {
            self.update_members(node, key.identity.node);
            if key.identity != node.identity() {
                if let Ok(locations) = entry.distinct_locations() {
                    node.remember_ports(key.identity.node, &locations);
                }
            }
        }
        node.account().dec(stats::SESSIONS);
        node.set_session_count(self.table.len());
        true
    }

    /// The local address from which a session has reached `target`. For a name that no session has
    /// dialled, it is the address from which any peer in the class was reached.
    pub(super) fn source_towards(&self, target: &PeerTarget) -> Option<Gid> {
        let address = target.dest.address();
        let source_of = |entry: &SessionEntry| {
            let is_elsewhere = |known: &&KnownLocation| Some(known.location.address) != address;
            Some(entry.locations.iter().min_by_key(is_elsewhere)?.source)
        };
        let by_target = self.table.with_target(target).find_map(source_of);
        by_target.or_else(|| source_of(self.table.any_with_address(target, address)?))
    }

    /// Whether a session that suits `target` has found its peer at `location`.
    pub(super) fn has_location(&self, target: &PeerTarget, location: &PeerLocation) -> bool {
        let mut candidates = self.table.with_address(target, location.address);
        candidates.any(|entry| entry.locations_for(target).any(|known| known == *location))
    }

    /// The interface on which a session has found its peer at a link-local address.
    pub(super) fn zone_of(&self, session: &Session, address: Gid) -> Option<u32> {
        let mut locations = self.table.get(session.serial)?.locations.iter();
        let known = locations.rfind(|known| known.location.address == address)?;
        Some(known.location.zone)
    }

    /// Finds or makes the session for a client's `target`, which is now at `location`.
    ///
    /// If a session is reused for an IP address, that address is returned too. A channel has to ask
    /// the peer whether the peer still has the address.
    pub(super) fn session_for_target(
        &mut self,
        node: &impl PeersOwner,
        target: &PeerTarget,
        location: Option<TargetLocation>,
        requester: SessionRequester,
    ) -> Result<(Arc<Session>, Option<Gid>)> {
        let can_ask = requester == SessionRequester::Channel;
        let newest_match = location.and_then(|location| {
            let matched = |entry: &SessionEntry| entry.matching_location(target, location, can_ask);
            let candidates = self.table.with_address(target, location.address());
            candidates
                .filter_map(|entry| Some((&entry.session, matched(entry)?)))
                .max_by_key(|(session, _)| session.serial)
        });
        // Without a match, share a session that is dialling the target and has had no answer.
        let unanswered = || {
            let mut entries = self.table.with_target(target);
            entries.find(|entry| entry.key.is_none())
        };
        let (session, address) = if let Some((session, matched)) = newest_match {
            (session.clone(), matched.is_ip.then_some(matched.address))
        } else if let Some(entry) = unanswered() {
            (entry.session.clone(), None)
        } else {
            (self.add(node, target.class(), requester)?, None)
        };
        self.add_target(&session, target, DialKind::Destination)?;
        Ok((session, address))
    }

    /// The destination that a client last gave for a session.
    pub(super) fn last_dest_of(&self, session: &Session) -> Option<Dest> {
        let entry = self.table.get(session.serial)?;
        let is_last =
            |target: &&PeerTarget| Some(LookupKey::of_target(target)) == entry.last_target;
        Some(entry.targets.iter().rfind(is_last)?.dest.clone())
    }

    /// Adds a target for `session` to dial. [`DialKind::Destination`] means that a client gave it.
    fn add_target(&mut self, session: &Session, target: &PeerTarget, kind: DialKind) -> Result {
        let add = |entry: &mut SessionEntry| {
            if kind == DialKind::Destination {
                entry.last_target = Some(LookupKey::of_target(target));
            }
            push_recent(&mut entry.targets, target.clone())
        };
        self.table.update(session.serial, add).ok_or(ENOENT)?
    }

    /// Records that the peer of `session` is no longer at `target`, which resolved to `address`.
    pub(super) fn forget_address(&mut self, session: &Session, target: &PeerTarget, address: &Gid) {
        self.table.update(session.serial, |entry| {
            let is_stale = |old: &PeerTarget| old == target || old.dest.address() == Some(*address);
            entry.targets.retain(|old| !is_stale(old));
            entry.forget_location(address);
        });
    }

    pub(super) fn find(&self, key: SessionKey) -> Option<Arc<Session>> {
        Some(self.table.with_key(key)?.session.clone())
    }

    /// Finds or makes the session for a peer that has proved its identity.
    pub(super) fn session_for_key(
        &mut self,
        node: &impl PeersOwner,
        key: SessionKey,
        requester: SessionRequester,
    ) -> Result<Arc<Session>> {
        let session = match self.find(key) {
            Some(session) => session,
            None => {
                let session = self.add(node, key.class, requester)?;
                self.table.set_key(session.serial, key)?;
                session
            }
        };
        let entry = self.table.get_mut(session.serial).ok_or(ENOENT)?;
        if entry.member_memory.is_none() {
            entry.member_memory = Some(MemberMemory::new()?);
        }
        Ok(session)
    }

    /// The target that `session` dials next. The targets of its waiting channels take turns. If no
    /// channel waits, the session's own targets do, latest first.
    pub(super) fn next_target(&mut self, session: &Arc<Session>) -> Option<PeerTarget> {
        let entry = self.table.get_mut(session.serial)?;
        let turn = entry.dial_count;
        entry.dial_count = turn.wrapping_add(1);
        let known = || {
            let index = turn.checked_rem(entry.targets.len())?;
            entry.targets.iter().rev().nth(index)
        };
        session.awaited_target(turn).or_else(|| known().cloned())
    }

    /// Applies rules 2, 4 and 5 after the peer with `key` has answered a dial of `session`. Returns
    /// that peer's session.
    pub(super) fn on_dial_answered(
        &mut self,
        node: &impl PeersOwner,
        session: &Arc<Session>,
        dial: AnsweredDial<'_>,
        ends: &ConnectionEnds,
        key: SessionKey,
    ) -> Result<Arc<Session>> {
        let target = dial.target;
        let address = ends.peer_location.address;
        // A peer that was dialled at another port must confirm that it has the target's address.
        let to_check = dial.former_location.map(|location| location.address);
        if to_check.is_some() {
            session.expect_address(target, to_check);
        }
        let entry = self.table.get(session.serial).ok_or(ENOENT)?;
        // Only a channel can ask for that confirmation. Watches stay with this session, which
        // goes on dialling for them.
        let keeps_watches = to_check.is_some() && entry.watches > 0;
        if entry.key.is_none() && !keeps_watches && self.table.with_key(key).is_none() {
            self.table.set_key(session.serial, key)?;
        }
        let entry = self.table.get(session.serial).ok_or(ENOENT)?;
        let is_other_node = entry.key.is_some_and(|own| match dial.kind {
            // An address that the peer has only announced may belong to any node, even to a node
            // with the same ID. Only the very same identity is accepted there.
            DialKind::Pair(pair, _) if !entry.addresses.contains(&pair.peer.address) => own != key,
            _ => own.identity.node != key.identity.node,
        });
        if is_other_node && dial.kind != DialKind::Destination {
            self.forget_address(session, target, &address);
            return Err(ECONNRESET);
        }
        // A session that knows another address may still find its own peer there.
        let is_replaced = !is_other_node
            || (entry.targets.iter().all(|known| known == target)
                && !session.with(|proto| proto.peer_announces_other(&address)));
        let requester = if session.has_opening() {
            SessionRequester::Channel
        } else {
            SessionRequester::Peer
        };
        let found = self.session_for_key(node, key, requester)?;
        self.add_target(&found, target, dial.kind)?;
        if let Some(location) = dial.former_location {
            let known = KnownLocation::new(location, target.port, ends);
            // If there is no memory for the location, the next channel only has to dial again.
            self.table.update(found.serial, |entry| {
                push_recent(&mut entry.locations, known)
            });
        }
        if !Arc::ptr_eq(&found, session) {
            session.move_opening_to(&found, Some((target, to_check)));
            if keeps_watches {
                // The session keeps its target.
            } else if is_replaced && session.status().lanes_up == 0 {
                self.hand_over(session, &found);
                session.terminate();
            } else {
                // If `found` may be the peer's next incarnation, `join` probes the old peer.
                self.forget_address(session, target, &address);
            }
        }
        while let Some(former) = self.former_owner(target, address, key.identity.node) {
            self.table
                .update(former.serial, |entry| entry.forget_location(&address));
            former.move_opening_to(&found, Some((target, to_check)));
        }
        Ok(found)
    }

    /// A session whose peer was found at `address`, and is not the node with the ID `owner`.
    fn former_owner(&self, target: &PeerTarget, address: Gid, owner: u64) -> Option<Arc<Session>> {
        let is_at_address = |known: PeerLocation| known.address == address;
        let entry = self.table.with_address(target, address).find(|entry| {
            entry.key.is_some_and(|key| key.identity.node != owner)
                && entry.locations_for(target).any(is_at_address)
        })?;
        Some(entry.session.clone())
    }

    /// Moves the targets, the unanswered channels and the watches of `session` to `successor`.
    fn hand_over(&mut self, session: &Arc<Session>, successor: &Arc<Session>) {
        let take_targets = |entry: &mut SessionEntry| core::mem::take(&mut entry.targets);
        let targets = self.table.update(session.serial, take_targets);
        let old = self.table.get(session.serial);
        let last_target = old.and_then(|old| old.last_target);
        self.table.update(successor.serial, |entry| {
            entry.last_target = entry.last_target.or(last_target);
            for target in targets.into_iter().flatten() {
                // If there is no memory for the target, the next client only has to dial again.
                let _ = push_recent(&mut entry.targets, target);
            }
        });
        session.move_opening_to(successor, None);
        self.move_watches(session.serial, successor.serial);
    }

    /// Records the far end of a new lane. The peer listens on `port`, unless that is 0.
    pub(super) fn on_lane_connected(
        &mut self,
        session: &Arc<Session>,
        port: u16,
        ends: &ConnectionEnds,
    ) {
        let address = ends.pair.peer.address;
        let known_location = KnownLocation::new(ends.peer_location, port, ends);
        let target = PeerTarget::new(ends.peer_addr(), port, session.class);
        let identity = self.table.update(session.serial, |entry| {
            // A lack of memory is tolerable: at worst this end cannot dial the peer again.
            let _ = push_recent(&mut entry.addresses, address);
            let _ = push_recent(&mut entry.locations, known_location);
            let is_loopback_acceptor = entry.key.is_some_and(|key| key.is_loopback_acceptor);
            if port != 0 && !is_loopback_acceptor && !entry.targets.contains(&target) {
                let _ = push_recent(&mut entry.targets, target);
            }
            entry.identity()
        });
        if let Some(identity) = identity.flatten() {
            self.members.record_address(identity, address);
        }
    }
}
