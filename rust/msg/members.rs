// SPDX-License-Identifier: GPL-2.0

//! The peers that a node has met, and what last became of each.
//!
//! A watch has no queue that could overflow. Each change has a serial number, and the watch's
//! [`WatchCursor`] says up to which one it has reported.

use crate::{
    path::Dest,
    proto::msg::{hello::Identity, ports::PORTS_MAX, session::Presence},
    rdma::Gid,
    settings,
};
use core::mem::replace;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
};

/// Beyond this, the members that have been gone for longest are forgotten.
const MEMBERS_MAX: usize = 2 * settings::NODE_MAX_PEERS.maximum as usize;

/// `enum ferry_peer_event` says what each one means.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PeerEvent {
    #[default]
    Joined,
    Left,
    Died,
    Restarted,
    Returned,
}

/// One incarnation of a peer, whatever the number of its sessions.
#[derive(Clone, Copy, Default)]
pub(crate) struct Member {
    pub(crate) identity: Identity,
    pub(crate) event: PeerEvent,
    /// The peer proved a cluster key when it last arrived.
    pub(crate) has_key: bool,
    /// The number of its latest change, among those of all members and from 1.
    serial: u64,
    /// The peer was alive when its last session ended, and nothing has been heard since.
    lapsed: bool,
    pub(super) address: Gid,
    is_ip: bool,
    /// The far ends of its latest lanes, of which its successor has to have one.
    addresses: [Gid; PORTS_MAX],
}

impl Member {
    pub(super) fn is_alive(&self) -> bool {
        !self.lapsed && !matches!(self.event, PeerEvent::Left | PeerEvent::Died)
    }

    pub(crate) fn addr(&self) -> Dest {
        match self.is_ip {
            true => Dest::Ip(self.address.to_ip()),
            false => Dest::Gid(self.address),
        }
    }

    fn add_address(&mut self, address: Gid) {
        if !self.addresses.contains(&address) {
            self.addresses.copy_within(..PORTS_MAX - 1, 1);
            self.addresses[0] = address;
        }
    }
}

/// The memory of one member. A lane's handshake allocates it, since a handshake can be refused and
/// repeated, and an arrival cannot.
pub(super) struct MemberMemory {
    member: RBTreeNodeReservation<Identity, Member>,
    change: RBTreeNodeReservation<ChangeKey, Identity>,
}

impl MemberMemory {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            member: RBTreeNodeReservation::new(GFP_KERNEL)?,
            change: RBTreeNodeReservation::new(GFP_KERNEL)?,
        })
    }
}

/// Whether a member is alive, and the serial number of its latest change. With the living apart
/// from the rest, neither a new watch nor an eviction has to step over members of the other kind.
type ChangeKey = (bool, u64);

/// A peer that is alive.
pub(super) struct LivePeer<'a> {
    pub(super) identity: Identity,
    pub(super) has_key: bool,
    /// The far end of its latest lane, and those of all that it has had.
    pub(super) addr: &'a Dest,
    pub(super) addresses: &'a [Gid],
}

/// The members of one node. Each is in both trees.
#[derive(Default)]
pub(super) struct Members {
    by_identity: RBTree<Identity, Member>,
    by_change: RBTree<ChangeKey, Identity>,
    count: usize,
    serial: u64,
}

impl Members {
    /// The number of the latest change.
    pub(super) fn serial(&self) -> u64 {
        self.serial
    }

    pub(super) fn find(&self, identity: Identity) -> Option<&Member> {
        self.by_identity.get(&identity)
    }

    /// The member with a node ID whose incarnation follows that of `after`, or with none the first.
    fn next_with_id(&self, node: u64, after: Option<&Member>) -> Option<Member> {
        let incarnation = after.map_or(Some(0), |it| it.identity.incarnation.checked_add(1))?;
        let from = Identity { node, incarnation };
        let member = *self.by_identity.cursor_lower_bound(&from)?.current().1;
        (member.identity.node == node).then_some(member)
    }

    /// The member, among the living or among the rest, that changed first after `serial`.
    fn changed_after(&self, is_alive: bool, serial: u64) -> Option<&Member> {
        let cursor = self.by_change.cursor_lower_bound(&(is_alive, serial + 1))?;
        let (key, identity) = cursor.current();
        self.find(*identity).filter(|_| key.0 == is_alive)
    }

    fn insert(&mut self, member: Member, memory: MemberMemory) {
        let (identity, key) = (member.identity, (member.is_alive(), member.serial));
        self.by_identity
            .insert(memory.member.into_node(identity, member));
        self.by_change
            .insert(memory.change.into_node(key, identity));
        self.count += 1;
    }

    fn remove(&mut self, identity: Identity) -> Option<MemberMemory> {
        let key = self.find(identity).map(|it| (it.is_alive(), it.serial))?;
        let memory = MemberMemory {
            member: self.by_identity.remove_node(&identity)?.into_reservation(),
            change: self.by_change.remove_node(&key)?.into_reservation(),
        };
        self.count -= 1;
        Some(memory)
    }

    fn record_event(&mut self, member: &mut Member, change: PeerEvent) {
        self.serial += 1;
        (member.event, member.serial, member.lapsed) = (change, self.serial, false);
    }

    /// Records and reports the departures of the members with one node ID. `presence` is what the
    /// sessions of a member know, if it has any.
    pub(super) fn update_departed(
        &mut self,
        node: u64,
        presence: impl Fn(Identity) -> Option<Presence>,
        report: impl Fn(&Member),
    ) {
        let mut previous = None;
        while let Some(mut member) = self.next_with_id(node, previous.as_ref()) {
            previous = Some(member);
            let change = match presence(member.identity) {
                Some(Presence::Left) if member.event != PeerEvent::Left => Some(PeerEvent::Left),
                Some(Presence::Dead) if member.is_alive() || member.lapsed => Some(PeerEvent::Died),
                None | Some(Presence::Unknown) if member.is_alive() => None,
                _ => continue,
            };
            let Some(memory) = self.remove(member.identity) else {
                continue;
            };
            match change {
                Some(change) => {
                    self.record_event(&mut member, change);
                    report(&member);
                }
                None => member.lapsed = true,
            }
            self.insert(member, memory);
        }
    }

    pub(super) fn record_address(&mut self, identity: Identity, address: Gid) {
        if let Some(member) = self.by_identity.get_mut(&identity) {
            member.add_address(address);
        }
    }

    /// Records an arrival, and returns the member unless it was known to be alive. A peer that
    /// takes no other member's place uses up `reserved`.
    pub(super) fn on_peer_alive(
        &mut self,
        peer: &LivePeer<'_>,
        reserved: &mut Option<MemberMemory>,
    ) -> Option<Member> {
        let (known, change) = match self.find(peer.identity) {
            Some(member) if member.is_alive() => return None,
            Some(member) if member.event == PeerEvent::Died => (Some(*member), PeerEvent::Returned),
            Some(member) => (Some(*member), PeerEvent::Joined),
            None => match self.predecessor(peer) {
                Some(member) => (Some(member), PeerEvent::Restarted),
                None => (None, PeerEvent::Joined),
            },
        };
        let memory = match known {
            Some(member) => self.remove(member.identity),
            None if self.count >= MEMBERS_MAX => self.evict(),
            // A session has spent its reservation only if its member has since been displaced.
            None => reserved
                .take()
                .or_else(|| MemberMemory::new().ok())
                .or_else(|| self.evict()),
        }?;
        let mut member = known.unwrap_or_default();
        (member.identity, member.has_key) = (peer.identity, peer.has_key);
        peer.addresses.iter().for_each(|&it| member.add_address(it));
        (member.address, member.is_ip) = match peer.addr {
            Dest::Ip(ip) => (Gid::from(*ip), true),
            Dest::LinkLocal(ip, _) => (*ip, true),
            Dest::Gid(gid) => (*gid, false),
            Dest::Name(_) => (Gid::ZERO, false),
        };
        self.record_event(&mut member, change);
        self.insert(member, memory);
        Some(member)
    }

    /// An incarnation that is gone, and had the peer's node ID and one of its addresses.
    fn predecessor(&self, peer: &LivePeer<'_>) -> Option<Member> {
        let next = |after: Option<&Member>| self.next_with_id(peer.identity.node, after);
        let was_there = |it: &Member| peer.addresses.iter().any(|at| it.addresses.contains(at));
        core::iter::successors(next(None), |it| next(Some(it)))
            .find(|it| !it.is_alive() && was_there(it))
    }

    fn evict(&mut self) -> Option<MemberMemory> {
        self.remove(self.changed_after(false, 0)?.identity)
    }
}

/// How much one watch has reported.
#[derive(Default)]
pub(super) struct WatchCursor {
    /// The serial number of the latest change that it has seen.
    reported: u64,
    /// That of the latest change before it started.
    start: Option<u64>,
    reported_alive: bool,
    /// It has reported a peer that never answered.
    reported_dead: bool,
}

impl WatchCursor {
    /// The next report of a watch on every peer, which starts with those that are alive.
    pub(super) fn next_of_all(&mut self, members: &Members) -> Option<Member> {
        let start = *self.start.get_or_insert(members.serial());
        let alive = members.changed_after(true, self.reported);
        let gone = members.changed_after(false, self.reported.max(start));
        let mut member = *[alive, gone]
            .into_iter()
            .flatten()
            .min_by_key(|it| it.serial)?;
        self.reported = member.serial;
        if member.serial <= start {
            member.event = PeerEvent::Joined;
        }
        Some(member)
    }

    /// The next report of a watch on one peer.
    pub(super) fn next_of(&mut self, member: &Member) -> Option<Member> {
        let mut member = Some(*member).filter(|it| it.serial != self.reported && !it.lapsed)?;
        self.reported = member.serial;
        if member.is_alive() && !replace(&mut self.reported_alive, true) {
            member.event = PeerEvent::Joined;
        }
        Some(member)
    }

    /// The one report of a watch whose peer has never answered.
    pub(super) fn next_of_unreached(&mut self) -> Option<Member> {
        let is_news = self.reported == 0 && !replace(&mut self.reported_dead, true);
        is_news.then(|| Member {
            event: PeerEvent::Died,
            ..Member::default()
        })
    }
}
