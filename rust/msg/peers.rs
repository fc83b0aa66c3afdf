// SPDX-License-Identifier: GPL-2.0

//! A node's sessions, by who the peer is and by where it is.
//!
//! A session that starts from a destination has no peer until its first lane is connected. If the
//! peer then turns out to have a session already, the channels move there. That is how many
//! addresses of one peer, and two nodes that dial each other at once, end with one session.

mod entry;
mod membership;
mod table;
mod watches;

pub(super) use self::entry::{SessionKey, TargetLocation};
use self::{
    entry::{class_key, push_recent, KnownLocation, LookupKey, SessionEntry},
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

/// Who wants a new session. Each has to leave so many sixteenths of `node_max_peers` to those before
/// it, so that neither watches on dead peers nor other machines can lock a client out.
#[derive(Clone, Copy)]
enum SessionRequester {
    Channel = 0,
    Peer = 1,
    Watch = 2,
}

/// What [`Peers`] needs of its node. Each call is made under the lock of the peers.
pub(super) trait PeersOwner {
    fn identity(&self) -> Identity;

    fn account(&self) -> &Account;

    /// The last of a peer's session is gone, which had found the node with this ID at all these places.
    fn remember_ports(&self, node: u64, locations: &[PeerLocation]);

    /// Makes a session that knows the node's ports.
    fn new_session(&self, class: Class) -> Result<Arc<Session>>;

    fn set_session_count(&self, count: usize);

    /// Tells the admin of a member's latest change.
    fn publish_event(&self, member: &Member);
}

impl SessionKey {
    pub(super) fn new(node: &impl PeersOwner, terms: &Terms, dialled: bool) -> Self {
        Self {
            identity: terms.peer.identity,
            class: class_key(terms.peer.class),
            is_loopback_acceptor: !dialled && terms.peer.identity == node.identity(),
        }
    }
}

/// A dial that a peer has answered.
pub(super) struct AnsweredDial<'a> {
    pub(super) kind: DialKind,
    pub(super) target: &'a PeerTarget,
    /// Where the peer used to be at `target`, if it has answered at another of its ports instead.
    pub(super) former: Option<PeerLocation>,
}

/// The sessions, members and watches of one node, under a mutex of the node.
///
/// A session stays here for as long as the lock that it was found under is held.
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
        let entry = self.table.get(self.table.serial_from(serial)?)?;
        Some(entry.session.clone())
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
        // If it gets neither channel nor lane, it removes itself.
        session.kick();
        Ok(session)
    }

    /// Removes a session if nothing is left of it.
    pub(super) fn remove_if_finished(
        &mut self,
        node: &impl PeersOwner,
        session: &Arc<Session>,
    ) -> bool {
        if !session.is_finished() {
            return false;
        }
        let entry = self.table.remove(session.serial);
        if let Some((entry, identity)) = entry.as_ref().and_then(|it| Some((it, it.identity()?))) {
            self.update_members(node, identity.node);
            if let Some(locations) = entry
                .distinct_locations()
                .ok()
                .filter(|_| identity != node.identity())
            {
                node.remember_ports(identity.node, &locations);
            }
        }
        node.account().dec(stats::SESSIONS);
        node.set_session_count(self.table.len());
        true
    }

    /// The local address from which a session has reached `next_target`, or for a name any peer.
    pub(super) fn source_towards(&self, target: &PeerTarget) -> Option<Gid> {
        let address = target.dest.address();
        let source_of = |entry: &SessionEntry| {
            let is_elsewhere = |it: &&KnownLocation| Some(it.location.address) != address;
            Some(entry.locations.iter().min_by_key(is_elsewhere)?.source)
        };
        let by_target = self.table.with_target(target).find_map(source_of);
        by_target.or_else(|| source_of(self.table.any_with_address(target, address)?))
    }

    /// Whether a session has found its peer at `location`, in the way that `next_target` asks for.
    pub(super) fn has_location(&self, target: &PeerTarget, location: &PeerLocation) -> bool {
        let mut candidates = self.table.with_address(target, location.address);
        candidates.any(|entry| entry.locations_for(target).any(|it| it == *location))
    }

    /// The interface on which a session has found its peer at a link-local address.
    pub(super) fn zone_of(&self, session: &Session, address: Gid) -> Option<u32> {
        let mut locations = self.table.get(session.serial)?.locations.iter();
        Some(
            locations
                .rfind(|it| it.location.address == address)?
                .location
                .zone,
        )
    }

    /// Finds or makes the session for a destination.
    ///
    /// If the caller `can_ask` the peer whether it still has an address, it is told which.
    pub(super) fn session_for_target(
        &mut self,
        node: &impl PeersOwner,
        target: &PeerTarget,
        found: Option<TargetLocation>,
        can_ask: bool,
    ) -> Result<(Arc<Session>, Option<Gid>)> {
        let known = found.and_then(|found| {
            let candidates = self.table.with_address(target, found.address());
            let (session, location) = candidates
                .filter_map(|it| Some((&it.session, it.matching_location(target, found, can_ask)?)))
                .max_by_key(|(session, _)| session.serial)?;
            Some((session.clone(), location.is_ip.then_some(location.address)))
        });
        let dialling = || {
            let entry = self.table.with_target(target).find(|it| it.key.is_none())?;
            Some((entry.session.clone(), None))
        };
        let (session, address) = match known.or_else(dialling) {
            Some(existing) => existing,
            None => (
                self.add(
                    node,
                    target.class(),
                    if can_ask {
                        SessionRequester::Channel
                    } else {
                        SessionRequester::Watch
                    },
                )?,
                None,
            ),
        };
        self.add_target(&session, target, true)?;
        Ok((session, address))
    }

    /// The destination that a client last gave for a session.
    pub(super) fn last_dest_of(&self, session: &Session) -> Option<Dest> {
        let entry = self.table.get(session.serial)?;
        let target = entry
            .targets
            .iter()
            .rev()
            .find(|it| Some(LookupKey::of_target(it)) == entry.last_target)?;
        Some(target.dest.clone())
    }

    fn add_target(&mut self, session: &Session, target: &PeerTarget, is_clients: bool) -> Result {
        let add = |entry: &mut SessionEntry| {
            if is_clients {
                entry.last_target = Some(LookupKey::of_target(target));
            }
            push_recent(&mut entry.targets, target.clone())
        };
        self.table.update(session.serial, add).ok_or(ENOENT)?
    }

    /// The peer of `session` is no longer at `next_target`, which stood for `address`.
    pub(super) fn forget_address(
        &mut self,
        session: &Arc<Session>,
        target: &PeerTarget,
        address: &Gid,
    ) {
        self.table.update(session.serial, |entry| {
            entry.forget_address(target, address)
        });
    }

    pub(super) fn find(&self, key: SessionKey) -> Option<Arc<Session>> {
        Some(self.table.with_key(key)?.session.clone())
    }

    /// Finds or makes the session for a peer that has said who it is.
    pub(super) fn session_for_peer(
        &mut self,
        node: &impl PeersOwner,
        key: SessionKey,
    ) -> Result<Arc<Session>> {
        self.session_for_key(node, key, SessionRequester::Peer)
    }

    fn session_for_key(
        &mut self,
        node: &impl PeersOwner,
        key: SessionKey,
        requester: SessionRequester,
    ) -> Result<Arc<Session>> {
        let session = match self.find(key) {
            Some(session) => session,
            None => {
                let (pkey, traffic_class) = key.class;
                let session = self.add(
                    node,
                    Class {
                        pkey,
                        traffic_class,
                    },
                    requester,
                )?;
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

    /// Where a session is to dial: where a channel waits to go, or else its destinations in turn.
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

    /// A peer has answered a dial of `session`. Returns the session of that peer.
    pub(super) fn on_dial_answered(
        &mut self,
        node: &impl PeersOwner,
        session: &Arc<Session>,
        answered: AnsweredDial<'_>,
        ends: &ConnectionEnds,
        key: SessionKey,
    ) -> Result<Arc<Session>> {
        let AnsweredDial {
            kind: dial,
            target,
            former,
        } = answered;
        let (address, to_check) = (ends.peer_location.address, former.map(|it| it.address));
        if to_check.is_some() {
            session.expect_address(target, to_check);
        }
        let entry = self.table.get(session.serial).ok_or(ENOENT)?;
        // Only a channel asks the peer whether it still has the address, so watches stay behind.
        let keeps_watches = former.is_some() && entry.watches > 0;
        if entry.key.is_none() && !keeps_watches && self.table.with_key(key).is_none() {
            self.table.set_key(session.serial, key)?;
        }
        let entry = self.table.get(session.serial).ok_or(ENOENT)?;
        let is_stranger = entry.key.is_some_and(|it| match dial {
            // What the peer has only announced may be anyone's address, even a namesake's.
            DialKind::Pair(pair, _) if !entry.addresses.contains(&pair.peer.address) => it != key,
            _ => it.identity.node != key.identity.node,
        });
        if is_stranger && dial != DialKind::Destination {
            self.forget_address(session, target, &address);
            return Err(ECONNRESET);
        }
        // With another address, the session's own peer may yet be found there.
        let is_replaced = !is_stranger
            || (entry.targets.iter().all(|it| it == target)
                && !session.with(|proto| proto.peer_announces_other(&address)));
        let requester = if session.has_opening() {
            SessionRequester::Channel
        } else {
            SessionRequester::Peer
        };
        let found = self.session_for_key(node, key, requester)?;
        self.add_target(&found, target, dial == DialKind::Destination)?;
        if let Some(location) = former {
            // Without the sighting, the next channel only has to dial again.
            self.table.update(found.serial, |entry| {
                push_recent(
                    &mut entry.locations,
                    KnownLocation::new(location, target.port, ends),
                )
            });
        }
        if !Arc::ptr_eq(&found, session) {
            session.move_opening_to(&found, Some((target, to_check)));
            if keeps_watches {
                // The session goes on dialling for them.
            } else if is_replaced && session.status().lanes_up == 0 {
                self.hand_over(session, &found);
                session.terminate();
            } else {
                // Whether its peer is still there is for the review of the newcomer to find out.
                self.forget_address(session, target, &address);
            }
        }
        while let Some(loser) = self.former_owner(target, address, key.identity.node) {
            self.table.update(loser.serial, |entry| {
                entry.locations.retain(|it| it.location.address != address);
            });
            loser.move_opening_to(&found, Some((target, to_check)));
        }
        Ok(found)
    }

    /// A session whose peer was found at an address that the node with the ID `owner` now has.
    fn former_owner(&self, target: &PeerTarget, address: Gid, owner: u64) -> Option<Arc<Session>> {
        for entry in self.table.with_address(target, address) {
            if entry.identity().is_some_and(|it| it.node != owner)
                && entry.locations_for(target).any(|it| it.address == address)
            {
                return Some(entry.session.clone());
            }
        }
        None
    }

    /// Gives `successor` what was meant for whoever is at the addresses of `session`.
    fn hand_over(&mut self, session: &Arc<Session>, successor: &Arc<Session>) {
        let take_targets = |entry: &mut SessionEntry| core::mem::take(&mut entry.targets);
        let targets = self.table.update(session.serial, take_targets);
        let dialled = self.table.get(session.serial).and_then(|it| it.last_target);
        self.table.update(successor.serial, |entry| {
            entry.last_target = entry.last_target.or(dialled);
            for target in targets.into_iter().flatten() {
                // Without the target, the next client only has to dial.
                let _ = push_recent(&mut entry.targets, target);
            }
        });
        session.move_opening_to(successor, None);
        self.move_watches(session.serial, successor.serial);
    }

    /// A lane of `session` is connected. The peer listens on `port`, unless that is 0.
    pub(super) fn on_lane_connected(
        &mut self,
        session: &Arc<Session>,
        port: u16,
        ends: &ConnectionEnds,
    ) {
        let known_location = KnownLocation::new(ends.peer_location, port, ends);
        let target = PeerTarget::new(ends.peer_addr(), port, session.class);
        let identity = self.table.update(session.serial, |entry| {
            // Without these, this end only has to wait for the peer to dial, or to be given up.
            let _ = push_recent(&mut entry.addresses, ends.pair.peer.address);
            let _ = push_recent(&mut entry.locations, known_location);
            let is_mirror = entry.key.is_some_and(|key| key.is_loopback_acceptor);
            if port != 0 && !is_mirror && !entry.targets.contains(&target) {
                let _ = push_recent(&mut entry.targets, target);
            }
            entry.identity()
        });
        if let Some(identity) = identity.flatten() {
            self.members
                .record_address(identity, ends.pair.peer.address);
        }
    }
}
