// SPDX-License-Identifier: GPL-2.0

//! The peers that a node has met, and what last became of each.

use super::{peers::PEERS_MAX, Node, Peer};
use crate::{
    path::{Dest, EventKind},
    proto::msg::{hello::Identity, ports::PORTS_MAX, session::Presence},
    rdma::Gid,
    stats,
};
use kernel::prelude::*;

/// Beyond this, those that have been gone for longest are forgotten.
const MEMBERS_MAX: usize = 2 * PEERS_MAX;

/// `enum ferry_peer_event` says what each one means.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Change {
    #[default]
    Joined,
    Left,
    Died,
    Restarted,
    Returned,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Member {
    pub(crate) identity: Identity,
    pub(crate) change: Change,
    /// As in [`Peer`], when the peer last arrived.
    pub(crate) has_key: bool,
    /// Counts the roster's changes from 1.
    pub(super) serial: u64,
    /// It was alive when its last session ended, and nothing has been heard since.
    pub(super) lapsed: bool,
    address: Gid,
    is_ip: bool,
    /// The far ends of its latest lanes, of which its successor has to have one.
    seen_at: [Gid; PORTS_MAX],
}

impl Member {
    pub(super) fn is_alive(&self) -> bool {
        !self.lapsed && !matches!(self.change, Change::Left | Change::Died)
    }

    pub(crate) fn addr(&self) -> Dest {
        match self.is_ip {
            true => Dest::Ip(self.address.to_ip()),
            false => Dest::Gid(self.address),
        }
    }

    fn see_at(&mut self, address: Gid) {
        if !self.seen_at.contains(&address) {
            self.seen_at.copy_within(..PORTS_MAX - 1, 1);
            self.seen_at[0] = address;
        }
    }

    fn set(&mut self, node: &Node, change: Change, serial: &mut u64) {
        *serial += 1;
        (self.change, self.serial, self.lapsed) = (change, *serial, false);
        let kind = match change {
            Change::Joined => EventKind::PeerJoined,
            Change::Left => EventKind::PeerLeft,
            Change::Died => EventKind::PeerDied,
            Change::Restarted => EventKind::PeerRestarted,
            Change::Returned => EventKind::PeerReturned,
        };
        stats::PEERS_DIED.add((change == Change::Died).into());
        node.publish(node.event(kind, self.identity, self.address, None));
    }
}

#[derive(Default)]
pub(super) struct Roster {
    members: KVVec<Member>,
    serial: u64,
}

impl Roster {
    pub(super) fn serial(&self) -> u64 {
        self.serial
    }

    pub(super) fn members(&self) -> &[Member] {
        &self.members
    }

    pub(super) fn find(&self, identity: Identity) -> Option<&Member> {
        self.members
            .iter()
            .find(|member| member.identity == identity)
    }

    /// Makes room for the peers of so many sessions, so that no arrival is lost for want of it.
    pub(super) fn reserve(&mut self, sessions: usize) -> Result {
        let room = sessions.min(MEMBERS_MAX.saturating_sub(self.members.len()));
        Ok(self.members.reserve(room, GFP_KERNEL)?)
    }

    /// Notes the departures of those with one ID. `presence` is what their sessions know, if any.
    pub(super) fn review(
        &mut self,
        node: &Node,
        id: u64,
        presence: impl Fn(Identity) -> Option<Presence>,
    ) {
        for member in self.members.iter_mut().filter(|it| it.identity.node == id) {
            let change = match presence(member.identity) {
                Some(Presence::Left) if member.change != Change::Left => Change::Left,
                Some(Presence::Dead) if member.is_alive() => Change::Died,
                None | Some(Presence::Unknown) if member.is_alive() => {
                    member.lapsed = true;
                    continue;
                }
                _ => continue,
            };
            member.set(node, change, &mut self.serial);
        }
    }

    pub(super) fn seen_at(&mut self, identity: Identity, address: Gid) {
        if let Some(member) = self.members.iter_mut().find(|it| it.identity == identity) {
            member.see_at(address);
        }
    }

    /// A peer is alive. It has had lanes to `addresses`.
    pub(super) fn arrive(
        &mut self,
        node: &Node,
        identity: Identity,
        peer: &Peer,
        addresses: &[Gid],
    ) {
        let is_namesake = |member: &Member| member.identity.node == identity.node;
        let same = self
            .members
            .iter()
            .position(|member| member.identity == identity);
        let was_here = |it: &Member| addresses.iter().any(|at| it.seen_at.contains(at));
        let is_earlier = |it: &Member| is_namesake(it) && !it.is_alive() && was_here(it);
        let earlier = || self.members.iter().position(is_earlier);
        let (index, change) = match same.map(|index| (index, self.members[index])) {
            Some((_, member)) if member.is_alive() => return,
            Some((index, member)) if member.change == Change::Died => {
                (Some(index), Change::Returned)
            }
            Some((index, _)) => (Some(index), Change::Joined),
            None => match earlier() {
                Some(index) => (Some(index), Change::Restarted),
                None => (self.vacancy(), Change::Joined),
            },
        };
        let Some(member) = index.and_then(|index| self.members.get_mut(index)) else {
            return;
        };
        if change == Change::Joined && member.identity != identity {
            *member = Member::default();
        }
        (member.identity, member.has_key) = (identity, peer.has_key);
        addresses.iter().for_each(|&it| member.see_at(it));
        (member.address, member.is_ip) = match &peer.addr {
            Dest::Ip(ip) => (Gid::from(*ip), true),
            Dest::Gid(gid) => (*gid, false),
            Dest::Name(_) => (Gid::ZERO, false),
        };
        member.set(node, change, &mut self.serial);
    }

    fn vacancy(&mut self) -> Option<usize> {
        let index = self.members.len();
        if index < MEMBERS_MAX && self.members.push(Member::default(), GFP_KERNEL).is_ok() {
            return Some(index);
        }
        let gone = self
            .members
            .iter()
            .enumerate()
            .filter(|(_, it)| !it.is_alive());
        gone.min_by_key(|(_, it)| it.serial).map(|(index, _)| index)
    }
}
