// SPDX-License-Identifier: GPL-2.0

//! A node's sessions, by who the peer is and by where it is.
//!
//! A session that starts from a destination has no peer until its first lane is connected. If the
//! peer then turns out to have a session already, the channels move there. That is how many
//! addresses of one peer, and two nodes that dial each other at once, end with one session.

mod membership;

use super::{
    roster::Roster,
    session::Machine,
    wire::{address_of, Ends, Place},
    Node, Session, Target,
};
use crate::{
    os::{wait, work::Kick},
    proto::msg::{
        hello::{Class, Identity, Terms},
        session::Dial,
    },
    rdma::Gid,
    stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Release, Arc},
};

/// Sessions of a node.
pub(super) const PEERS_MAX: usize = crate::bindings::FERRY_PEERS_MAX as usize;
/// Destinations and places that a session is remembered by. Another one costs a dial to find it.
const TARGETS_MAX: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Key {
    pub(super) identity: Identity,
    class: Class,
    /// A node that talks to itself has a session at each end of the lane. This is the far one.
    mirror: bool,
}

impl Key {
    pub(super) fn new(node: &Node, terms: &Terms, dialled: bool) -> Self {
        Self {
            identity: terms.peer.identity,
            class: terms.peer.class,
            mirror: !dialled && terms.peer.identity == node.credentials.identity,
        }
    }
}

/// What is known of where a destination is now.
#[derive(Clone, Copy)]
pub(super) enum Whereabouts {
    /// The end of its path.
    At(Place),
    /// Only its address, since there is no path.
    Named(Gid),
}

/// The far end of a lane that a session has had.
#[derive(Clone, Copy, PartialEq)]
struct Sighting {
    place: Place,
    /// The port number on which the peer listened, or 0.
    port: u16,
    /// The lane's own address.
    source: Gid,
}

struct Entry {
    session: Arc<Session>,
    key: Option<Key>,
    /// Where to dial the peer, latest last. What it only announces is never among them.
    targets: KVec<Target>,
    /// Counts the dials to them.
    turn: usize,
    /// Where the peer has been found, until it turns out to be there no more.
    sightings: KVec<Sighting>,
    /// The far ends of its lanes.
    addresses: KVec<Gid>,
    welcome: membership::Welcome,
    namesake: membership::Namesake,
}

impl Entry {
    /// Where the peer has been found at the port number and in the class of `target`, latest first.
    fn sightings_for(&self, target: &Target) -> impl Iterator<Item = &Sighting> {
        let suits = self
            .key
            .is_some_and(|key| key.class == target.class() && !key.mirror);
        let (session, port) = (&self.session, target.port);
        // The peer may have begun to listen, or have moved to another number, since.
        let listens = move |it: &&Sighting| match session.status().peer_port {
            0 => it.port == port,
            announced => announced == port,
        };
        let count = if suits { self.sightings.len() } else { 0 };
        self.sightings.iter().rev().take(count).filter(listens)
    }

    /// The place by which the peer may be taken for whoever is at `target`.
    fn place_for(&self, target: &Target, found: Whereabouts, can_ask: bool) -> Option<Place> {
        let is_there = |place: &Place| match found {
            Whereabouts::At(now) => *place == now,
            Whereabouts::Named(address) => place.address == address,
        };
        // Most sessions are ruled out here, without their lock.
        self.sightings.iter().find(|it| is_there(&it.place))?;
        let place = self
            .sightings_for(target)
            .map(|it| it.place)
            .find(is_there)?;
        let vouches = |machine: &mut Machine| {
            (can_ask && machine.peer_checks_address()) || machine.peer_announces(&place.address)
        };
        (!place.is_ip || self.session.with(vouches)).then_some(place)
    }

    fn forget(&mut self, target: &Target, address: &Gid) {
        self.targets
            .retain(|it| it != target && address_of(&it.dest) != Some(*address));
        self.sightings.retain(|it| it.place.address != *address);
    }
}

/// Adds an item as the latest, in place of its equal or of the oldest.
fn remember<T: PartialEq>(list: &mut KVec<T>, item: T) -> Result {
    list.retain(|known| *known != item);
    if list.len() == TARGETS_MAX {
        list.remove(0)?;
    }
    Ok(list.push(item, GFP_KERNEL)?)
}

/// A session stays here for as long as the lock that it was found under is held.
#[derive(Default)]
pub(super) struct Peers {
    entries: KVec<Entry>,
    roster: Roster,
    watches: KVec<membership::Watching>,
}

impl Peers {
    pub(super) fn sessions(&self) -> impl ExactSizeIterator<Item = &Arc<Session>> {
        self.entries.iter().map(|entry| &entry.session)
    }

    fn entry(&mut self, session: &Arc<Session>) -> Option<&mut Entry> {
        let mut entries = self.entries.iter_mut();
        entries.find(|entry| Arc::ptr_eq(&entry.session, session))
    }

    /// Whether a peer has a session, or could be given one.
    pub(super) fn has_room_for(&self, key: Key) -> bool {
        self.entries.len() < PEERS_MAX || self.find(key).is_some()
    }

    fn add(&mut self, node: &Arc<Node>, class: Class, key: Option<Key>) -> Result<Arc<Session>> {
        if self.entries.len() >= PEERS_MAX {
            return Err(EUSERS);
        }
        self.roster.reserve(self.entries.len() + 1)?;
        self.entries.reserve(1, GFP_KERNEL)?;
        let session = Session::new(node, class)?;
        let entry = Entry {
            session: session.clone(),
            key,
            targets: KVec::new(),
            turn: 0,
            sightings: KVec::new(),
            addresses: KVec::new(),
            welcome: Default::default(),
            namesake: Default::default(),
        };
        self.entries.push(entry, GFP_KERNEL)?;
        node.session_count.store(self.entries.len(), Release);
        stats::SESSIONS.inc();
        node.announce_to(&session);
        // If it gets neither channel nor lane, it removes itself.
        session.kick();
        Ok(session)
    }

    /// Removes a session if nothing is left of it.
    pub(super) fn remove_if_spent(&mut self, session: &Arc<Session>) -> bool {
        if !session.is_spent() {
            return false;
        }
        let key = self.entry(session).and_then(|entry| entry.key);
        self.entries.retain(|it| !Arc::ptr_eq(&it.session, session));
        if let Some(key) = key {
            self.review_node(&session.node, key.identity.node);
        }
        stats::SESSIONS.dec();
        session
            .node
            .session_count
            .store(self.entries.len(), Release);
        wait::wake(&*session.node);
        true
    }

    /// The local address from which a session has reached `target`, or for a name any peer.
    pub(super) fn source_towards(&self, target: &Target) -> Option<Gid> {
        let address = address_of(&target.dest);
        let suits = |entry: &&Entry| entry.session.class == target.class();
        let seen_at = |entry: &Entry| {
            let mut sightings = entry.sightings.iter();
            match entry.targets.contains(target) {
                true => sightings.min_by_key(|it| Some(it.place.address) != address),
                false => sightings.find(|it| Some(it.place.address) == address),
            }
            .map(|it| it.source)
        };
        let mut entries = self.entries.iter().filter(suits);
        let any = || {
            entries
                .clone()
                .find_map(|it| Some(it.sightings.first()?.source))
        };
        let any = address.is_none().then(any).flatten();
        entries.find_map(seen_at).or(any)
    }

    /// Finds or makes the session for a destination.
    ///
    /// If the caller `can_ask` the peer whether it still has an address, it is told which.
    pub(super) fn for_target(
        &mut self,
        node: &Arc<Node>,
        target: &Target,
        found: Option<Whereabouts>,
        can_ask: bool,
    ) -> Result<(Arc<Session>, Option<Gid>)> {
        let mut entries = self.entries.iter();
        let known = entries.clone().rev().find_map(|entry| {
            let place = entry.place_for(target, found?, can_ask)?;
            Some((entry.session.clone(), place.is_ip.then_some(place.address)))
        });
        let is_dialling = |it: &&Entry| it.key.is_none() && it.targets.contains(target);
        let (session, address) = match (known, entries.find(is_dialling)) {
            (Some(known), _) => known,
            (None, Some(entry)) => (entry.session.clone(), None),
            (None, None) => (self.add(node, target.class(), None)?, None),
        };
        remember(
            &mut self.entry(&session).ok_or(ENOENT)?.targets,
            target.clone(),
        )?;
        Ok((session, address))
    }

    /// The peer of `session` is no longer at `target`, which stood for `address`.
    pub(super) fn forget(&mut self, session: &Arc<Session>, target: &Target, address: &Gid) {
        if let Some(entry) = self.entry(session) {
            entry.forget(target, address);
        }
    }

    pub(super) fn find(&self, key: Key) -> Option<Arc<Session>> {
        let entry = self.entries.iter().find(|entry| entry.key == Some(key))?;
        Some(entry.session.clone())
    }

    /// Finds or makes the session for a peer that has said who it is.
    pub(super) fn for_peer(&mut self, node: &Arc<Node>, key: Key) -> Result<Arc<Session>> {
        self.find(key)
            .map_or_else(|| self.add(node, key.class, Some(key)), Ok)
    }

    /// Where a session is to dial: where a channel waits to go, or else its destinations in turn.
    pub(super) fn target(&mut self, session: &Arc<Session>) -> Option<Target> {
        let entry = self.entry(session)?;
        let turn = entry.turn;
        entry.turn = turn.wrapping_add(1);
        let known = || {
            entry
                .targets
                .iter()
                .rev()
                .nth(turn.checked_rem(entry.targets.len())?)
        };
        session.awaited_target(turn).or_else(|| known().cloned())
    }

    /// A peer has answered the dial of `session` at `target`. Returns the session of that peer.
    pub(super) fn answered(
        &mut self,
        session: &Arc<Session>,
        dial: Dial,
        target: &Target,
        ends: &Ends,
        key: Key,
    ) -> Result<Arc<Session>> {
        let (is_new, address) = (self.find(key).is_none(), ends.place.address);
        let entry = self.entry(session).ok_or(ENOENT)?;
        let was_searching = entry.key.is_none();
        if was_searching && is_new {
            entry.key = Some(key);
        }
        let is_stranger = entry.key.is_some_and(|it| match dial {
            // What the peer has only announced may be anyone's address, even a namesake's.
            Dial::Between(pair, _) if !entry.addresses.contains(&pair.peer.address) => it != key,
            _ => it.identity.node != key.identity.node,
        });
        if is_stranger && dial != Dial::Anywhere {
            entry.forget(target, &address);
            return Err(ECONNRESET);
        }
        // With another address, the session's own peer may yet be found there.
        let is_replaced = !is_stranger
            || (entry.targets.iter().all(|it| it == target)
                && !session.with(|machine| machine.peer_announces_other(&address)));
        let found = self.for_peer(&session.node, key)?;
        remember(
            &mut self.entry(&found).ok_or(ENOENT)?.targets,
            target.clone(),
        )?;
        if !Arc::ptr_eq(&found, session) {
            session.move_opening_to(&found, Some(target));
            if is_replaced && session.status().lanes_up == 0 {
                self.hand_over(session, &found);
                session.end();
            } else {
                // Whether its peer is still there is for the review of the newcomer to find out.
                self.forget(session, target, &address);
            }
        }
        // Whoever had the address before has lost it.
        let is_rival = |it: &&mut Entry| {
            it.key
                .is_some_and(|it| it.identity.node != key.identity.node)
                && it.sightings.iter().any(|it| it.place.address == address)
                && it
                    .sightings_for(target)
                    .any(|it| it.place.address == address)
        };
        for rival in self.entries.iter_mut().filter(is_rival) {
            rival.sightings.retain(|it| it.place.address != address);
            rival.session.move_opening_to(&found, Some(target));
        }
        Ok(found)
    }

    /// Gives `successor` what was meant for whoever is at the addresses of `session`.
    fn hand_over(&mut self, session: &Arc<Session>, successor: &Arc<Session>) {
        let targets = self
            .entry(session)
            .map(|it| core::mem::take(&mut it.targets));
        if let Some(entry) = self.entry(successor) {
            for target in targets.into_iter().flatten() {
                // Without it, the next client only has to dial.
                let _ = remember(&mut entry.targets, target);
            }
        }
        session.move_opening_to(successor, None);
        self.move_watches(session, successor);
    }

    /// A lane of `session` is connected. The peer listens on `port`, unless that is 0.
    pub(super) fn arrived(&mut self, session: &Arc<Session>, port: u16, ends: &Ends) {
        let Some(entry) = self.entry(session) else {
            return;
        };
        // Without these, this end only has to wait for the peer to dial, or to be given up.
        let _ = remember(&mut entry.addresses, ends.pair.peer.address);
        let (place, source) = (ends.place, ends.pair.own.address);
        let _ = remember(
            &mut entry.sightings,
            Sighting {
                place,
                port,
                source,
            },
        );
        let target = Target::new(ends.peer_addr(), port, session.class);
        let is_mirror = entry.key.is_some_and(|key| key.mirror);
        if port != 0 && !is_mirror && !entry.targets.contains(&target) {
            let _ = remember(&mut entry.targets, target);
        }
        if let Some(identity) = entry.identity() {
            self.roster.seen_at(identity, ends.pair.peer.address);
        }
    }
}
