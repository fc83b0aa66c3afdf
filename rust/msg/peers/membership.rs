// SPDX-License-Identifier: GPL-2.0

//! From what sessions know of their peers, to the roster and its watches.
//!
//! Anyone can claim a node's ID. So a new incarnation succeeds an old one only if it comes from one
//! of the old one's addresses, and the old one does not answer when it is asked.

use super::{Entry, Key, Peers, Whereabouts};
use crate::{
    msg::{roster::Member, watch::Progress, wire::address_of, Node, Session, Target, Watch},
    os::{log::warn_limited, work::Kick},
    proto::msg::{hello::Identity, session::Presence},
    stats,
};
use kernel::{prelude::*, sync::Arc};

/// How far a session that is alive has got towards the roster.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Welcome {
    #[default]
    None,
    /// Other incarnations are being asked whether they are still there.
    Pending,
    Given,
}

/// Whether a session's peer has the same ID as another node that is alive.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Namesake {
    #[default]
    Unchecked,
    /// An older one is being asked. It may only have stopped, and be about to be missed.
    Asking,
    Checked,
}

pub(super) struct Watching {
    watch: Arc<Watch>,
    /// None for a watch on every peer.
    session: Option<Arc<Session>>,
}

impl Watching {
    fn is_on(&self, session: &Arc<Session>) -> bool {
        self.session
            .as_ref()
            .is_some_and(|it| Arc::ptr_eq(it, session))
    }
}

impl Entry {
    fn presence(&self) -> Presence {
        self.session.status().presence
    }

    pub(super) fn identity(&self) -> Option<Identity> {
        self.key.map(|key| key.identity)
    }

    fn may_succeed(&self, other: &Self) -> bool {
        let is_rival = |(own, other): (Key, Key)| {
            own.identity.node == other.identity.node && own.identity != other.identity
        };
        self.key.zip(other.key).is_some_and(is_rival)
            && other.session.serial < self.session.serial
            && self.addresses.iter().any(|it| other.addresses.contains(it))
    }
}

impl Peers {
    /// Follows news of a session's peer.
    pub(in crate::msg) fn review(&mut self, session: &Arc<Session>) {
        if let Some(key) = self.entry(session).and_then(|entry| entry.key) {
            self.review_node(&session.node, key.identity.node);
        }
        self.wake_watches(|it| it.is_on(session));
    }

    /// Brings the roster into line with the sessions of all that have one ID.
    pub(super) fn review_node(&mut self, node: &Node, id: u64) {
        let before = self.roster.serial();
        let is_meant = |entry: &Entry| entry.key.is_some_and(|key| key.identity.node == id);
        let entries = &self.entries;
        self.roster.review(node, id, |identity| {
            let own = entries
                .iter()
                .filter(|entry| entry.identity() == Some(identity));
            let weight = |presence: &Presence| match presence {
                Presence::Unknown => 0,
                Presence::Dead => 1,
                Presence::Left => 2,
                Presence::Alive => 3,
            };
            own.map(Entry::presence).max_by_key(weight)
        });
        for index in 0..self.entries.len() {
            if is_meant(&self.entries[index]) {
                self.welcome(node, index);
                self.report_namesake(node, index);
            }
        }
        if self.roster.serial() != before {
            self.wake_watches(|_| true);
        }
    }

    fn welcome(&mut self, node: &Node, index: usize) {
        let entry = &mut self.entries[index];
        let (before, session) = (entry.welcome, entry.session.clone());
        if entry.presence() != Presence::Alive {
            entry.welcome = Welcome::None;
            return;
        }
        if before == Welcome::Given {
            return;
        }
        let mut welcome = Welcome::Given;
        for other in 0..self.entries.len() {
            if !self.entries[index].may_succeed(&self.entries[other]) {
                continue;
            }
            let old = self.entries[other].session.clone();
            match old.status().presence {
                Presence::Alive if old.with(|it| it.doubt(before == Welcome::None)) => {
                    welcome = Welcome::Pending;
                }
                Presence::Alive => {}
                _ => {
                    if old.class == session.class {
                        self.hand_over(&old, &session);
                    }
                    old.end();
                }
            }
        }
        let entry = &mut self.entries[index];
        entry.welcome = welcome;
        if let (Welcome::Given, Some(identity), Some(peer)) =
            (welcome, entry.identity(), session.peer())
        {
            self.roster.arrive(node, identity, &peer, &entry.addresses);
        }
    }

    /// Equal IDs confuse no session, but a ULP that goes by them would take two nodes for one.
    fn report_namesake(&mut self, node: &Node, index: usize) {
        let (entry, own) = (&self.entries[index], node.credentials.identity);
        let is_due = entry.namesake != Namesake::Checked && entry.welcome == Welcome::Given;
        let Some(peer) = entry.session.peer().filter(|_| is_due) else {
            return;
        };
        let is_namesake = |it: Identity| it.node == peer.identity.node && it != peer.identity;
        let older = self.entries.iter().find(|it| {
            it.key.is_some_and(|key| is_namesake(key.identity))
                && it.session.serial < entry.session.serial
                && it.presence() == Presence::Alive
        });
        let is_first_look = entry.namesake == Namesake::Unchecked;
        if older.is_some_and(|it| it.session.with(|machine| machine.query(is_first_look))) {
            self.entries[index].namesake = Namesake::Asking;
            return;
        }
        if older.is_some() || is_namesake(own) {
            stats::NODE_ID_CLASHES.inc();
            warn_limited!(
                "the node at {:?} has the same ID as another, {:016x}: give each host its own name\n",
                address_of(&peer.addr).unwrap_or_default().to_ip(),
                peer.identity.node
            );
        }
        self.entries[index].namesake = Namesake::Checked;
    }

    fn wake_watches(&self, is_meant: impl Fn(&Watching) -> bool) {
        let meant = self.watches.iter().filter(|it| is_meant(it));
        meant.for_each(|it| it.watch.kick());
    }

    fn count_watches(&self, session: &Arc<Session>) {
        let count = self.watches.iter().filter(|it| it.is_on(session)).count();
        session.with(|machine| machine.set_watches(count as u32));
    }

    pub(super) fn move_watches(&mut self, from: &Arc<Session>, to: &Arc<Session>) {
        for watching in self.watches.iter_mut().filter(|it| it.is_on(from)) {
            watching.session = Some(to.clone());
            watching.watch.kick();
        }
        self.count_watches(from);
        self.count_watches(to);
    }

    /// Starts a watch on whoever is at `target`, or on every peer.
    pub(in crate::msg) fn add_watch(
        &mut self,
        watch: &Arc<Watch>,
        target: Option<&Target>,
        found: Option<Whereabouts>,
    ) -> Result {
        self.watches.reserve(1, GFP_KERNEL)?;
        let session =
            target.map(|target| self.for_target(&watch.client.node, target, found, false));
        let watching = Watching {
            watch: watch.clone(),
            session: session.transpose()?.map(|(session, _)| session),
        };
        let session = watching.session.clone();
        self.watches.push(watching, GFP_KERNEL)?;
        session.inspect(|session| self.count_watches(session));
        watch.kick();
        Ok(())
    }

    pub(in crate::msg) fn remove_watch(&mut self, watch: &Arc<Watch>) {
        let position = self
            .watches
            .iter()
            .position(|it| Arc::ptr_eq(&it.watch, watch));
        let removed = position.and_then(|position| self.watches.remove(position).ok());
        if let Some(session) = removed.and_then(|it| it.session) {
            self.count_watches(&session);
        }
    }

    pub(in crate::msg) fn find_watch(
        &self,
        is_meant: impl Fn(&Watch) -> bool,
    ) -> Option<Arc<Watch>> {
        let mut watches = self.watches.iter().map(|it| &it.watch);
        watches.find(|watch| is_meant(watch)).cloned()
    }

    /// The next thing to tell a watch.
    pub(in crate::msg) fn news_for(
        &mut self,
        watch: &Arc<Watch>,
        progress: &mut Progress,
    ) -> Option<Member> {
        let watching = self
            .watches
            .iter()
            .find(|it| Arc::ptr_eq(&it.watch, watch))?;
        let Some(session) = watching.session.clone() else {
            return progress.next_of_all(&self.roster);
        };
        let entry = self.entry(&session)?;
        let (identity, presence) = (entry.identity(), entry.presence());
        match identity.and_then(|identity| self.roster.find(identity)) {
            Some(member) => progress.next_of(member),
            None if presence == Presence::Dead => progress.never_answered(),
            None => None,
        }
    }
}
