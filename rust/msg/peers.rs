// SPDX-License-Identifier: GPL-2.0

//! A node's sessions, by who the peer is and by where it is.
//!
//! A session that starts from a destination has no peer until its first lane is connected. If the
//! peer then turns out to have a session already, the channels move there. That is how many
//! addresses of one peer, and two nodes that dial each other at once, end with one session.

mod membership;

use super::{roster::Roster, wire::Ends, Node, Session, Target};
use crate::{
    os::{wait, work::Kick},
    path::Dest,
    proto::msg::{
        hello::{Class, Hello, Identity, Terms},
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
/// Destinations that a session is remembered by. Another one costs a dial to find it.
const TARGETS_MAX: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Key {
    pub(super) identity: Identity,
    /// A peer that has only claimed an identity never shares a session with one that has proved it.
    proven: bool,
    class: Class,
    /// A node that talks to itself has a session at each end of the lane. This is the far one.
    mirror: bool,
}

impl Key {
    pub(super) fn new(node: &Node, terms: &Terms, dialled: bool) -> Self {
        Self {
            identity: terms.peer.identity,
            proven: terms.is_proven(),
            class: terms.peer.class,
            mirror: !dialled && terms.peer.identity == node.credentials.identity,
        }
    }
}

struct Entry {
    session: Arc<Session>,
    key: Option<Key>,
    /// Where the peer has been found, latest last. What it only announces is never among them.
    targets: KVec<Target>,
    /// The far ends of its lanes.
    addresses: KVec<Gid>,
    welcome: membership::Welcome,
}

impl Entry {
    /// Whether its peer has begun to listen there since it connected from there.
    fn listens_at(&self, target: &Target) -> bool {
        let address = match target.dest {
            Dest::Gid(gid) => gid,
            Dest::Ip(ip) => ip.into(),
            Dest::Name(_) => return false,
        };
        self.key
            .is_some_and(|key| key.class == target.class() && !key.mirror)
            && self.addresses.contains(&address)
            && self.session.status().peer_port == target.port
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
        let session = Session::new(node, class)?;
        let entry = Entry {
            session: session.clone(),
            key,
            targets: KVec::new(),
            addresses: KVec::new(),
            welcome: Default::default(),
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

    /// Finds or makes the session for a destination.
    pub(super) fn for_target(&mut self, node: &Arc<Node>, target: Target) -> Result<Arc<Session>> {
        let mut entries = self.entries.iter();
        let known = entries.clone().find(|it| it.targets.contains(&target));
        let session = match known.or_else(|| entries.find(|it| it.listens_at(&target))) {
            Some(entry) => entry.session.clone(),
            None => self.add(node, target.class(), None)?,
        };
        remember(&mut self.entry(&session).ok_or(ENOENT)?.targets, target)?;
        Ok(session)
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

    /// Where a session is to dial. Its destinations take turns.
    pub(super) fn target(&mut self, session: &Arc<Session>) -> Option<Target> {
        let targets = &mut self.entry(session)?.targets;
        let target = targets.last()?.clone();
        targets.rotate_right(1);
        Some(target)
    }

    /// A peer has answered the dial of `session` at `target`. Returns the session of that peer.
    pub(super) fn answered(
        &mut self,
        session: &Arc<Session>,
        dial: Dial,
        target: &Target,
        key: Key,
    ) -> Result<Arc<Session>> {
        let is_new = self.find(key).is_none();
        let entry = self.entry(session).ok_or(ENOENT)?;
        if entry.key.is_none() && is_new {
            entry.key = Some(key);
        }
        let is_stranger = entry.key.is_some_and(|it| match dial {
            // What the peer has only announced may be anyone's address, even a namesake's.
            Dial::Between(pair, _) if !entry.addresses.contains(&pair.peer.address) => it != key,
            _ => it.identity.node != key.identity.node,
        });
        if is_stranger && (dial != Dial::Anywhere || entry.targets.len() > 1) {
            // The address is another node's, and the peer may yet be found elsewhere.
            entry.targets.retain(|known| known != target);
            return Err(ECONNRESET);
        }
        let found = self.for_peer(&session.node, key)?;
        remember(
            &mut self.entry(&found).ok_or(ENOENT)?.targets,
            target.clone(),
        )?;
        if Arc::ptr_eq(&found, session) {
            return Ok(found);
        }
        if session.status().lanes_up == 0 {
            self.hand_over(session, &found);
            session.end();
        } else if let Some(entry) = self.entry(session) {
            // Whether its peer is still there is for the review of the newcomer to find out.
            entry.targets.retain(|known| known != target);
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
        session.move_opening_to(successor);
        self.move_watches(session, successor);
    }

    /// `peer` has connected a lane of `session`.
    pub(super) fn arrived(&mut self, session: &Arc<Session>, peer: &Hello, ends: &Ends) {
        let Some(entry) = self.entry(session) else {
            return;
        };
        // Without these, this end only has to wait for the peer to dial, or to be given up.
        let _ = remember(&mut entry.addresses, ends.pair.peer.address);
        let target = Target::new(ends.peer_addr(), peer.port, peer.class);
        let is_mirror = entry.key.is_some_and(|key| key.mirror);
        if peer.port != 0 && !is_mirror && !entry.targets.contains(&target) {
            let _ = remember(&mut entry.targets, target);
        }
        if let Some(who) = entry.who() {
            self.roster.seen_at(who, ends.pair.peer.address);
        }
    }
}
