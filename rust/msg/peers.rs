// SPDX-License-Identifier: GPL-2.0

//! A node's sessions, by who the peer is and by where it is.
//!
//! A session that starts from a destination has no peer until its first lane is connected. If the
//! peer then turns out to have a session already, the channels move there. That is how many
//! addresses of one peer, and two nodes that dial each other at once, end with one session.

use super::{Node, Session, Target};
use crate::{
    os::{wait, work::Kick},
    path::Dest,
    proto::msg::hello::{Class, Hello, Identity},
    stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Release, Arc},
};

/// Sessions of a node.
const PEERS_MAX: usize = crate::bindings::FERRY_PEERS_MAX as usize;
/// Destinations that a session is remembered by. Another one costs a dial to find it.
const TARGETS_MAX: usize = 8;

#[derive(Clone, Copy, PartialEq)]
struct Key {
    identity: Identity,
    class: Class,
    /// A node that talks to itself has a session at each end of the lane. This is the far one.
    mirror: bool,
}

impl Key {
    fn new(node: &Node, peer: &Hello, dialled: bool) -> Self {
        Self {
            identity: peer.identity,
            class: peer.class,
            mirror: !dialled && peer.identity == node.identity,
        }
    }
}

struct Entry {
    session: Arc<Session>,
    key: Option<Key>,
    /// Where the peer has been found, latest last.
    targets: KVec<Target>,
}

impl Entry {
    fn has(&self, target: &Target) -> bool {
        self.targets.iter().any(|known| same_place(known, target))
    }

    fn remember(&mut self, target: Target) -> Result {
        self.targets.retain(|known| !same_place(known, &target));
        if self.targets.len() == TARGETS_MAX {
            self.targets.remove(0)?;
        }
        Ok(self.targets.push(target, GFP_KERNEL)?)
    }
}

fn class_of(target: &Target) -> Class {
    Class {
        pkey: target.pkey,
        traffic_class: target.traffic_class,
    }
}

fn same_place(a: &Target, b: &Target) -> bool {
    a.port == b.port && class_of(a) == class_of(b) && a.dest == b.dest
}

/// A session stays here for as long as the lock that it was found under is held.
#[derive(Default)]
pub(super) struct Peers(KVec<Entry>);

impl Peers {
    pub(super) fn sessions(&self) -> impl ExactSizeIterator<Item = &Arc<Session>> {
        self.0.iter().map(|entry| &entry.session)
    }

    fn entry(&mut self, session: &Arc<Session>) -> Option<&mut Entry> {
        let mut entries = self.0.iter_mut();
        entries.find(|entry| Arc::ptr_eq(&entry.session, session))
    }

    fn add(&mut self, node: &Arc<Node>, class: Class, key: Option<Key>) -> Result<Arc<Session>> {
        if self.0.len() >= PEERS_MAX {
            return Err(EUSERS);
        }
        let session = Session::new(node, class)?;
        let entry = Entry {
            session: session.clone(),
            key,
            targets: KVec::new(),
        };
        self.0.push(entry, GFP_KERNEL)?;
        node.session_count.store(self.0.len(), Release);
        stats::SESSIONS.inc();
        // If it gets neither channel nor lane, it removes itself.
        session.kick();
        Ok(session)
    }

    /// Removes a session if nothing is left of it.
    pub(super) fn remove_if_spent(&mut self, session: &Arc<Session>) -> bool {
        if !session.is_spent() {
            return false;
        }
        self.0.retain(|entry| !Arc::ptr_eq(&entry.session, session));
        stats::SESSIONS.dec();
        session.node.session_count.store(self.0.len(), Release);
        wait::wake(&*session.node);
        true
    }

    /// Finds or makes the session for a destination.
    pub(super) fn for_target(&mut self, node: &Arc<Node>, target: Target) -> Result<Arc<Session>> {
        if let Some(entry) = self.0.iter().find(|entry| entry.has(&target)) {
            return Ok(entry.session.clone());
        }
        let session = self.add(node, class_of(&target), None)?;
        self.entry(&session).ok_or(ENOENT)?.remember(target)?;
        Ok(session)
    }

    fn find(&self, key: Key) -> Option<Arc<Session>> {
        let entry = self.0.iter().find(|entry| entry.key == Some(key))?;
        Some(entry.session.clone())
    }

    /// Finds or makes the session for a peer that has said who it is.
    pub(super) fn for_peer(
        &mut self,
        node: &Arc<Node>,
        peer: &Hello,
        dialled: bool,
    ) -> Result<Arc<Session>> {
        let key = Key::new(node, peer, dialled);
        self.find(key)
            .map_or_else(|| self.add(node, peer.class, Some(key)), Ok)
    }

    /// Where a session is to dial. Its destinations take turns.
    pub(super) fn target(&mut self, session: &Arc<Session>) -> Option<Target> {
        let targets = &mut self.entry(session)?.targets;
        let target = targets.last()?.clone();
        targets.rotate_right(1);
        Some(target)
    }

    /// `peer` has answered the dial of `session` at `target`. Returns the session of that peer.
    pub(super) fn answered(
        &mut self,
        session: &Arc<Session>,
        target: &Target,
        peer: &Hello,
    ) -> Result<Arc<Session>> {
        let key = Key::new(&session.node, peer, true);
        let is_new = self.find(key).is_none();
        let entry = self.entry(session).ok_or(ENOENT)?;
        if entry.key.is_none() && is_new {
            entry.key = Some(key);
        }
        let found = self.for_peer(&session.node, peer, true)?;
        self.entry(&found).ok_or(ENOENT)?.remember(target.clone())?;
        if !Arc::ptr_eq(&found, session) {
            let entry = self.entry(session).ok_or(ENOENT)?;
            entry.targets.retain(|known| !same_place(known, target));
            session.give_way_to(&found);
        }
        Ok(found)
    }

    /// `peer` has connected a lane of `session` with `addr` at its end.
    ///
    /// Only a peer at the same address ends the sessions of its earlier incarnations, so one that
    /// has or claims another's ID does no harm.
    pub(super) fn arrived(&mut self, session: &Arc<Session>, peer: &Hello, addr: &Dest) {
        let target = Target {
            dest: addr.clone(),
            port: peer.port,
            pkey: peer.class.pkey,
            traffic_class: peer.class.traffic_class,
        };
        for entry in self.0.iter_mut() {
            let Some(key) = entry.key else {
                continue;
            };
            if Arc::ptr_eq(&entry.session, session) {
                if peer.port != 0 && !key.mirror && !entry.has(&target) {
                    // Without it, this end only has to wait for the peer to dial.
                    let _ = entry.remember(target.clone());
                }
            } else if key.identity.node == peer.identity.node
                && key.identity != peer.identity
                && entry.session.peer().is_some_and(|old| old.addr == *addr)
            {
                if key.class == peer.class {
                    entry.targets.clear();
                    entry.session.move_opening_to(session);
                }
                entry.session.end();
            }
        }
    }
}
