// SPDX-License-Identifier: GPL-2.0

//! A node's members: the peers that it has met, each with its latest event.
//!
//! A watch has no queue that could overflow. Instead each change of a member has a serial number,
//! and the watch's [`WatchCursor`] holds the number of the last change that was reported.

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

/// See `enum ferry_peer_event` in the C API.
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
    /// The peer proved a cluster key when it last became alive.
    pub(crate) has_key: bool,
    /// The serial number of the member's latest change. All members share one sequence, from 1.
    serial: u64,
    /// The peer was alive when its last session ended, and nothing has arrived from it since.
    lapsed: bool,
    /// The address to report for the peer.
    pub(super) address: Gid,
    is_ip: bool,
    /// The peer's addresses on its latest lanes. A later incarnation counts as a restart of this
    /// member only if it has one of them.
    addresses: [Gid; PORTS_MAX],
}

impl Member {
    pub(super) fn is_alive(&self) -> bool {
        !self.lapsed && !matches!(self.event, PeerEvent::Left | PeerEvent::Died)
    }

    pub(crate) fn addr(&self) -> Dest {
        if self.is_ip {
            Dest::Ip(self.address.to_ip())
        } else {
            Dest::Gid(self.address)
        }
    }

    fn add_address(&mut self, address: Gid) {
        if !self.addresses.contains(&address) {
            self.addresses.copy_within(..PORTS_MAX - 1, 1);
            self.addresses[0] = address;
        }
    }
}

/// The memory for one member. It is allocated during a lane's setup, which can fail and be
/// repeated, so that recording a live peer does not have to fail.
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

/// Whether a member is alive, and the serial number of its latest change. This order keeps the live
/// members together, so that neither a new watch nor an eviction has to skip the other kind.
type ChangeKey = (bool, u64);

/// A peer that is alive.
pub(super) struct LivePeer<'a> {
    pub(super) identity: Identity,
    pub(super) has_key: bool,
    /// The peer's address on its latest lane.
    pub(super) addr: &'a Dest,
    /// The peer's addresses on all the lanes that its session has had.
    pub(super) addresses: &'a [Gid],
}

/// The members of one node, under the node's `peers` mutex. Every member is in both trees.
#[derive(Default)]
pub(super) struct Members {
    by_identity: RBTree<Identity, Member>,
    by_change: RBTree<ChangeKey, Identity>,
    count: usize,
    /// The serial number of the latest change.
    pub(super) last_change: u64,
}

impl Members {
    pub(super) fn find(&self, identity: Identity) -> Option<&Member> {
        self.by_identity.get(&identity)
    }

    /// The member with the ID `node` and the next higher incarnation than `after`, or with `None`
    /// the lowest incarnation.
    fn next_with_id(&self, node: u64, after: Option<&Member>) -> Option<Member> {
        let incarnation = match after {
            Some(member) => member.identity.incarnation.checked_add(1)?,
            None => 0,
        };
        let from = Identity { node, incarnation };
        let member = *self.by_identity.cursor_lower_bound(&from)?.current().1;
        (member.identity.node == node).then_some(member)
    }

    /// The live or the departed member whose latest change is the first after `serial`.
    fn changed_after(&self, is_alive: bool, serial: u64) -> Option<&Member> {
        let cursor = self.by_change.cursor_lower_bound(&(is_alive, serial + 1))?;
        let (&(found_alive, _), &identity) = cursor.current();
        if found_alive != is_alive {
            return None;
        }
        self.find(identity)
    }

    fn insert(&mut self, member: Member, memory: MemberMemory) {
        let identity = member.identity;
        let key = (member.is_alive(), member.serial);
        self.by_identity
            .insert(memory.member.into_node(identity, member));
        self.by_change
            .insert(memory.change.into_node(key, identity));
        self.count += 1;
    }

    fn remove(&mut self, identity: Identity) -> Option<MemberMemory> {
        let member = self.find(identity)?;
        let key = (member.is_alive(), member.serial);
        let memory = MemberMemory {
            member: self.by_identity.remove_node(&identity)?.into_reservation(),
            change: self.by_change.remove_node(&key)?.into_reservation(),
        };
        self.count -= 1;
        Some(memory)
    }

    fn record_event(&mut self, member: &mut Member, event: PeerEvent) {
        self.last_change += 1;
        member.event = event;
        member.serial = self.last_change;
        member.lapsed = false;
    }

    /// Records and reports the departures of the members with the ID `node`. `presence` returns
    /// what a member's sessions know of it, or `None` if it has no session.
    pub(super) fn update_departed(
        &mut self,
        node: u64,
        presence: impl Fn(Identity) -> Option<Presence>,
        report: impl Fn(&Member),
    ) {
        let mut previous = None;
        while let Some(mut member) = self.next_with_id(node, previous.as_ref()) {
            previous = Some(member);
            // A member that lapses has no event.
            let event = match presence(member.identity) {
                Some(Presence::Left) if member.event != PeerEvent::Left => Some(PeerEvent::Left),
                Some(Presence::Dead) if member.is_alive() || member.lapsed => Some(PeerEvent::Died),
                None | Some(Presence::Unknown) if member.is_alive() => None,
                _ => continue,
            };
            let Some(memory) = self.remove(member.identity) else {
                continue;
            };
            match event {
                Some(event) => {
                    self.record_event(&mut member, event);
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

    /// Records that `peer` is alive. Returns its member, unless that was alive already or there is
    /// no memory. A peer that replaces no other member uses up `reserved`.
    pub(super) fn on_peer_alive(
        &mut self,
        peer: &LivePeer<'_>,
        reserved: &mut Option<MemberMemory>,
    ) -> Option<Member> {
        let (known, event) = match self.find(peer.identity) {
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
            // `reserved` is empty only if the session's member has been evicted or replaced.
            None => reserved
                .take()
                .or_else(|| MemberMemory::new().ok())
                .or_else(|| self.evict()),
        }?;
        let mut member = known.unwrap_or_default();
        member.identity = peer.identity;
        member.has_key = peer.has_key;
        for &address in peer.addresses {
            member.add_address(address);
        }
        (member.address, member.is_ip) = match peer.addr {
            Dest::Ip(ip) => (Gid::from(*ip), true),
            Dest::LinkLocal(ip, _) => (*ip, true),
            Dest::Gid(gid) => (*gid, false),
            Dest::Name(_) => (Gid::ZERO, false),
        };
        self.record_event(&mut member, event);
        self.insert(member, memory);
        Some(member)
    }

    /// A departed member that has the node ID of `peer` and one of its addresses.
    fn predecessor(&self, peer: &LivePeer<'_>) -> Option<Member> {
        let next = |after: Option<&Member>| self.next_with_id(peer.identity.node, after);
        core::iter::successors(next(None), |member| next(Some(member))).find(|member| {
            let had_address = |address| member.addresses.contains(address);
            !member.is_alive() && peer.addresses.iter().any(had_address)
        })
    }

    /// Removes the member that has been gone for longest, and returns its memory.
    fn evict(&mut self) -> Option<MemberMemory> {
        self.remove(self.changed_after(false, 0)?.identity)
    }
}

/// How much one watch has reported. The watch owns its cursor.
#[derive(Default)]
pub(super) struct WatchCursor {
    /// The serial number of the last change that was reported.
    reported: u64,
    /// The serial number of the last change before the watch first ran.
    start: Option<u64>,
    /// A watch on one peer has reported that peer alive.
    reported_alive: bool,
    /// A watch on one peer has reported that the peer never answered.
    reported_dead: bool,
}

impl WatchCursor {
    /// The next event for a watch on every peer. The peers that were alive when the watch started
    /// are reported as joined, and those that had departed are not reported.
    pub(super) fn next_of_all(&mut self, members: &Members) -> Option<Member> {
        let start = *self.start.get_or_insert(members.last_change);
        let alive = members.changed_after(true, self.reported);
        let gone = members.changed_after(false, self.reported.max(start));
        let candidates = [alive, gone].into_iter().flatten();
        let mut member = *candidates.min_by_key(|member| member.serial)?;
        self.reported = member.serial;
        if member.serial <= start {
            member.event = PeerEvent::Joined;
        }
        Some(member)
    }

    /// The next event for a watch on one peer. The first event of a live peer is always `Joined`.
    pub(super) fn next_of(&mut self, member: &Member) -> Option<Member> {
        if member.serial == self.reported || member.lapsed {
            return None;
        }
        let mut member = *member;
        self.reported = member.serial;
        if member.is_alive() && !replace(&mut self.reported_alive, true) {
            member.event = PeerEvent::Joined;
        }
        Some(member)
    }

    /// The only event for a watch whose peer has never answered.
    pub(super) fn next_of_unreached(&mut self) -> Option<Member> {
        let is_due = self.reported == 0 && !replace(&mut self.reported_dead, true);
        is_due.then(|| Member {
            event: PeerEvent::Died,
            ..Member::default()
        })
    }
}
