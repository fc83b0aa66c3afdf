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

pub(super) use self::entry::{Key, Whereabouts};
use self::{
    entry::{class_key, remember, Alias, Entry, Sighting},
    table::Table,
    watches::Watches,
};
use super::{
    members::{Member, Members, Reservation},
    session::Session,
    transport::{Ends, Target},
};
use crate::{
    account::Account,
    os::work::Kick,
    path::{Dest, PeerLocation},
    proto::msg::{
        hello::{Class, Identity, Terms},
        session::Dial,
    },
    rdma::Gid,
    settings, stats,
};
use kernel::{prelude::*, rbtree::RBTreeNodeReservation, sync::Arc};

static_assert!(settings::NODE_MAX_PEERS.maximum == crate::bindings::FERRY_PEERS_MAX);

/// Who wants a new session. Each has to leave so many sixteenths of `node_max_peers` to those before
/// it, so that neither watches on dead peers nor other machines can lock a client out.
#[derive(Clone, Copy)]
enum Claimant {
    Channel = 0,
    Peer = 1,
    Watch = 2,
}

/// What [`Peers`] needs of its node. Each call is made under the lock of the peers.
pub(super) trait Owner {
    fn identity(&self) -> Identity;

    fn account(&self) -> &Account;

    /// The last of a peer's session is gone, which had found the node with this ID at all these places.
    fn remember_ports(&self, node: u64, places: &[PeerLocation]);

    /// Makes a session that knows the node's ports.
    fn new_session(&self, class: Class) -> Result<Arc<Session>>;

    fn set_session_count(&self, count: usize);

    /// Tells the admin of a member's latest change.
    fn report(&self, member: &Member);
}

impl Key {
    pub(super) fn new(node: &impl Owner, terms: &Terms, dialled: bool) -> Self {
        Self {
            identity: terms.peer.identity,
            class: class_key(terms.peer.class),
            mirror: !dialled && terms.peer.identity == node.identity(),
        }
    }
}

/// The sessions, members and watches of one node, under a mutex of the node.
///
/// A session stays here for as long as the lock that it was found under is held.
#[derive(Default)]
pub(super) struct Peers {
    table: Table,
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

    fn is_full(&self, claimant: Claimant) -> bool {
        let limit = settings::NODE_MAX_PEERS.get() as usize;
        self.table.len() >= limit - limit / 16 * claimant as usize
    }

    /// Whether a peer has a session, or could be given one.
    pub(super) fn has_room_for(&self, key: Key) -> bool {
        !self.is_full(Claimant::Peer) || self.table.with_key(key).is_some()
    }

    fn add(&mut self, node: &impl Owner, class: Class, claimant: Claimant) -> Result<Arc<Session>> {
        if self.is_full(claimant) {
            return Err(EUSERS);
        }
        let memory = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let session = node.new_session(class)?;
        self.table.insert(Entry::new(session.clone()), memory);
        node.set_session_count(self.table.len());
        node.account().inc(stats::SESSIONS);
        // If it gets neither channel nor lane, it removes itself.
        session.kick();
        Ok(session)
    }

    /// Removes a session if nothing is left of it.
    pub(super) fn remove_if_spent(&mut self, node: &impl Owner, session: &Arc<Session>) -> bool {
        if !session.is_spent() {
            return false;
        }
        let entry = self.table.remove(session.serial);
        if let Some((entry, identity)) = entry.as_ref().and_then(|it| Some((it, it.identity()?))) {
            self.review_node_id(node, identity.node);
            if let Some(places) = entry.places().ok().filter(|_| identity != node.identity()) {
                node.remember_ports(identity.node, &places);
            }
        }
        node.account().dec(stats::SESSIONS);
        node.set_session_count(self.table.len());
        true
    }

    /// The local address from which a session has reached `target`, or for a name any peer.
    pub(super) fn source_towards(&self, target: &Target) -> Option<Gid> {
        let address = target.dest.address();
        let source_of = |entry: &Entry| {
            let is_elsewhere = |it: &&Sighting| Some(it.place.address) != address;
            Some(entry.sightings.iter().min_by_key(is_elsewhere)?.source)
        };
        let by_target = self.table.with_target(target).find_map(source_of);
        by_target.or_else(|| source_of(self.table.any_seen_at(target, address)?))
    }

    /// Whether a session has found its peer at `place`, in the way that `target` asks for.
    pub(super) fn has_seen(&self, target: &Target, place: &PeerLocation) -> bool {
        let mut candidates = self.table.seen_at(target, place.address);
        candidates.any(|entry| entry.places_for(target).any(|it| it == *place))
    }

    /// The interface on which a session has found its peer at a link-local address.
    pub(super) fn zone_of(&self, session: &Session, address: Gid) -> Option<u32> {
        let mut sightings = self.table.get(session.serial)?.sightings.iter();
        Some(
            sightings
                .rfind(|it| it.place.address == address)?
                .place
                .zone,
        )
    }

    /// Finds or makes the session for a destination.
    ///
    /// If the caller `can_ask` the peer whether it still has an address, it is told which.
    pub(super) fn for_target(
        &mut self,
        node: &impl Owner,
        target: &Target,
        found: Option<Whereabouts>,
        can_ask: bool,
    ) -> Result<(Arc<Session>, Option<Gid>)> {
        let known = found.and_then(|found| {
            let candidates = self.table.seen_at(target, found.address());
            let (session, place) = candidates
                .filter_map(|it| Some((&it.session, it.place_for(target, found, can_ask)?)))
                .max_by_key(|(session, _)| session.serial)?;
            Some((session.clone(), place.is_ip.then_some(place.address)))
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
                        Claimant::Channel
                    } else {
                        Claimant::Watch
                    },
                )?,
                None,
            ),
        };
        self.add_target(&session, target, true)?;
        Ok((session, address))
    }

    /// The destination that a client last gave for a session.
    pub(super) fn dialled(&self, session: &Session) -> Option<Dest> {
        let entry = self.table.get(session.serial)?;
        let target = entry
            .targets
            .iter()
            .rev()
            .find(|it| Some(Alias::of_target(it)) == entry.dialled)?;
        Some(target.dest.clone())
    }

    fn add_target(&mut self, session: &Session, target: &Target, is_clients: bool) -> Result {
        let add = |entry: &mut Entry| {
            if is_clients {
                entry.dialled = Some(Alias::of_target(target));
            }
            remember(&mut entry.targets, target.clone())
        };
        self.table.update(session.serial, add).ok_or(ENOENT)?
    }

    /// The peer of `session` is no longer at `target`, which stood for `address`.
    pub(super) fn forget(&mut self, session: &Arc<Session>, target: &Target, address: &Gid) {
        self.table
            .update(session.serial, |entry| entry.forget(target, address));
    }

    pub(super) fn find(&self, key: Key) -> Option<Arc<Session>> {
        Some(self.table.with_key(key)?.session.clone())
    }

    /// Finds or makes the session for a peer that has said who it is.
    pub(super) fn for_peer(&mut self, node: &impl Owner, key: Key) -> Result<Arc<Session>> {
        self.for_key(node, key, Claimant::Peer)
    }

    fn for_key(&mut self, node: &impl Owner, key: Key, claimant: Claimant) -> Result<Arc<Session>> {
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
                    claimant,
                )?;
                self.table.set_key(session.serial, key)?;
                session
            }
        };
        let entry = self.table.get_mut(session.serial).ok_or(ENOENT)?;
        if entry.member_memory.is_none() {
            entry.member_memory = Some(Reservation::new()?);
        }
        Ok(session)
    }

    /// Where a session is to dial: where a channel waits to go, or else its destinations in turn.
    pub(super) fn target(&mut self, session: &Arc<Session>) -> Option<Target> {
        let entry = self.table.get_mut(session.serial)?;
        let turn = entry.turn;
        entry.turn = turn.wrapping_add(1);
        let known = || {
            let index = turn.checked_rem(entry.targets.len())?;
            entry.targets.iter().rev().nth(index)
        };
        session.awaited_target(turn).or_else(|| known().cloned())
    }

    /// A peer has answered the dial of `session` at `target`. Returns the session of that peer.
    ///
    /// If it has answered at another of its ports instead, `former` is where it used to be at `target`.
    pub(super) fn answered(
        &mut self,
        node: &impl Owner,
        session: &Arc<Session>,
        dial: Dial,
        target: &Target,
        former: Option<PeerLocation>,
        ends: &Ends,
        key: Key,
    ) -> Result<Arc<Session>> {
        let (address, to_check) = (ends.place.address, former.map(|it| it.address));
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
            Dial::Between(pair, _) if !entry.addresses.contains(&pair.peer.address) => it != key,
            _ => it.identity.node != key.identity.node,
        });
        if is_stranger && dial != Dial::Anywhere {
            self.forget(session, target, &address);
            return Err(ECONNRESET);
        }
        // With another address, the session's own peer may yet be found there.
        let is_replaced = !is_stranger
            || (entry.targets.iter().all(|it| it == target)
                && !session.with(|machine| machine.peer_announces_other(&address)));
        let claimant = if session.has_opening() {
            Claimant::Channel
        } else {
            Claimant::Peer
        };
        let found = self.for_key(node, key, claimant)?;
        self.add_target(&found, target, dial == Dial::Anywhere)?;
        if let Some(place) = former {
            // Without the sighting, the next channel only has to dial again.
            self.table.update(found.serial, |entry| {
                remember(
                    &mut entry.sightings,
                    Sighting::new(place, target.port, ends),
                )
            });
        }
        if !Arc::ptr_eq(&found, session) {
            session.move_opening_to(&found, Some((target, to_check)));
            if keeps_watches {
                // The session goes on dialling for them.
            } else if is_replaced && session.status().lanes_up == 0 {
                self.hand_over(session, &found);
                session.end();
            } else {
                // Whether its peer is still there is for the review of the newcomer to find out.
                self.forget(session, target, &address);
            }
        }
        while let Some(loser) = self.former_owner(target, address, key.identity.node) {
            self.table.update(loser.serial, |entry| {
                entry.sightings.retain(|it| it.place.address != address);
            });
            loser.move_opening_to(&found, Some((target, to_check)));
        }
        Ok(found)
    }

    /// A session whose peer was found at an address that the node with the ID `owner` now has.
    fn former_owner(&self, target: &Target, address: Gid, owner: u64) -> Option<Arc<Session>> {
        for entry in self.table.seen_at(target, address) {
            if entry.identity().is_some_and(|it| it.node != owner)
                && entry.places_for(target).any(|it| it.address == address)
            {
                return Some(entry.session.clone());
            }
        }
        None
    }

    /// Gives `successor` what was meant for whoever is at the addresses of `session`.
    fn hand_over(&mut self, session: &Arc<Session>, successor: &Arc<Session>) {
        let take_targets = |entry: &mut Entry| core::mem::take(&mut entry.targets);
        let targets = self.table.update(session.serial, take_targets);
        let dialled = self.table.get(session.serial).and_then(|it| it.dialled);
        self.table.update(successor.serial, |entry| {
            entry.dialled = entry.dialled.or(dialled);
            for target in targets.into_iter().flatten() {
                // Without the target, the next client only has to dial.
                let _ = remember(&mut entry.targets, target);
            }
        });
        session.move_opening_to(successor, None);
        self.move_watches(session.serial, successor.serial);
    }

    /// A lane of `session` is connected. The peer listens on `port`, unless that is 0.
    pub(super) fn arrived(&mut self, session: &Arc<Session>, port: u16, ends: &Ends) {
        let sighting = Sighting::new(ends.place, port, ends);
        let target = Target::new(ends.peer_addr(), port, session.class);
        let identity = self.table.update(session.serial, |entry| {
            // Without these, this end only has to wait for the peer to dial, or to be given up.
            let _ = remember(&mut entry.addresses, ends.pair.peer.address);
            let _ = remember(&mut entry.sightings, sighting);
            let is_mirror = entry.key.is_some_and(|key| key.mirror);
            if port != 0 && !is_mirror && !entry.targets.contains(&target) {
                let _ = remember(&mut entry.targets, target);
            }
            entry.identity()
        });
        if let Some(identity) = identity.flatten() {
            self.members.seen_at(identity, ends.pair.peer.address);
        }
    }
}
