// SPDX-License-Identifier: GPL-2.0

//! What a node knows about one session: who its peer is, and where the peer has been found.

use crate::{
    msg::{
        connection::{ConnectionEnds, PeerTarget},
        members::MemberMemory,
        session::Session,
    },
    path::{Dest, PeerLocation},
    proto::msg::{
        hello::{Class, Identity},
        session::Presence,
    },
    rdma::Gid,
};
use kernel::{prelude::*, sync::Arc};

/// Destinations and places that a session is remembered by. Another one costs a dial to find it.
const TARGETS_MAX: usize = 16;

/// A [`Class`] that has an order.
pub(super) type ClassKey = (u16, u8);

pub(super) fn class_key(class: Class) -> ClassKey {
    (class.pkey, class.traffic_class)
}

/// Tells a session from the others of its node, once its peer has said who it is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::msg) struct SessionKey {
    pub(in crate::msg) identity: Identity,
    pub(super) class: ClassKey,
    /// A node that talks to itself has a session at each end of the lane. This is the far one.
    pub(super) is_loopback_acceptor: bool,
}

/// A way to find a session without knowing its peer. The entry has the last word on a match.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LookupKey {
    /// The class, address and port number of a [`KnownLocation`].
    Location(ClassKey, Gid, u16),
    /// The same of a [`PeerTarget`]. A name is folded into the size of an address.
    Target(ClassKey, Gid, u16),
}

impl LookupKey {
    pub(super) fn of_target(target: &PeerTarget) -> Self {
        let mut address = target.dest.address().unwrap_or_default();
        if let Dest::Name(name) = &target.dest {
            let mix = |hash: u128, &byte: &u8| hash.wrapping_mul(257).wrapping_add(byte.into());
            address = Gid(name.as_bytes().iter().fold(0, mix).to_be_bytes());
        }
        Self::Target(class_key(target.class()), address, target.port)
    }
}

/// What is known of where a destination is now.
#[derive(Clone, Copy)]
pub(in crate::msg) enum TargetLocation {
    /// The end of its path.
    PathEnd(PeerLocation),
    /// Only its address, since there is no path.
    AddressOnly(Gid),
}

impl TargetLocation {
    pub(super) fn address(self) -> Gid {
        match self {
            Self::PathEnd(location) => location.address,
            Self::AddressOnly(address) => address,
        }
    }
}

/// The far end of a lane that a session has had.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct KnownLocation {
    pub(super) location: PeerLocation,
    /// The port number on which the peer listened, or 0.
    pub(super) port: u16,
    /// The lane's own address.
    pub(super) source: Gid,
    /// The same, but an IP address on IPoIB too.
    ip_source: Gid,
}

impl KnownLocation {
    pub(super) fn new(location: PeerLocation, port: u16, ends: &ConnectionEnds) -> Self {
        Self {
            location,
            port,
            source: ends.pair.own.address,
            ip_source: ends.source,
        }
    }

    /// The peer may have begun to listen, or have moved to another number, and `announced` that.
    fn port_now(&self, announced: u16) -> u16 {
        match announced {
            0 => self.port,
            _ => announced,
        }
    }
}

/// How far a session that is alive has got towards making its peer a member.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum JoinState {
    NotJoined,
    /// Other incarnations are being asked whether they are still there.
    Pending,
    Joined,
}

/// The check whether a session's peer has the same ID as another node that is alive.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ClashCheck {
    Due,
    /// An older node is being asked. It may only have stopped, and be about to be missed.
    Asking,
    Done,
}

pub(super) struct SessionEntry {
    pub(super) session: Arc<Session>,
    pub(super) key: Option<SessionKey>,
    /// Where to dial the peer, latest last. What it only announces is never among them.
    pub(super) targets: KVec<PeerTarget>,
    /// That of the one which a client last gave.
    pub(super) last_target: Option<LookupKey>,
    /// Counts the dials to them.
    pub(super) dial_count: usize,
    /// Where the peer has been found, until it turns out to be there no more.
    pub(super) locations: KVec<KnownLocation>,
    /// The far ends of its lanes.
    pub(super) addresses: KVec<Gid>,
    /// The aliases under which the table has filed the session.
    pub(super) indexed_keys: KVec<LookupKey>,
    pub(super) watches: u32,
    pub(super) join_state: JoinState,
    pub(super) clash_check: ClashCheck,
    pub(super) member_memory: Option<MemberMemory>,
}

impl SessionEntry {
    pub(super) fn new(session: Arc<Session>) -> Self {
        Self {
            session,
            key: None,
            targets: KVec::new(),
            dial_count: 0,
            last_target: None,
            locations: KVec::new(),
            addresses: KVec::new(),
            indexed_keys: KVec::new(),
            watches: 0,
            join_state: JoinState::NotJoined,
            clash_check: ClashCheck::Due,
            member_memory: None,
        }
    }

    pub(super) fn presence(&self) -> Presence {
        self.session.status().presence
    }

    pub(super) fn identity(&self) -> Option<Identity> {
        self.key.map(|key| key.identity)
    }

    pub(super) fn set_watches(&mut self, count: u32) {
        self.watches = count;
        self.session.with(|proto| proto.set_watches(count));
    }

    /// The aliases that lead to the session now. Some may be equal.
    pub(super) fn lookup_keys(&self) -> impl Iterator<Item = LookupKey> + Clone + '_ {
        let class = class_key(self.session.class);
        let announced = self.session.status().peer_port;
        let of_location = move |it: &KnownLocation| {
            LookupKey::Location(class, it.location.address, it.port_now(announced))
        };
        let targets = self.targets.iter().map(LookupKey::of_target);
        Iterator::chain(self.locations.iter().map(of_location), targets)
    }

    /// Where the peer has been found at the port number and in the class of `target`, latest first.
    pub(super) fn locations_for(
        &self,
        target: &PeerTarget,
    ) -> impl Iterator<Item = PeerLocation> + '_ {
        let is_in_class =
            |key: SessionKey| key.class == class_key(target.class()) && !key.is_loopback_acceptor;
        let (suits, port) = (self.key.is_some_and(is_in_class), target.port);
        let announced = self.session.status().peer_port;
        let (locations, source, zone) = (
            self.locations.iter().rev(),
            target.source,
            target.dest.zone(),
        );
        locations
            .filter(move |it| suits && it.port_now(announced) == port)
            .filter(move |it| {
                [Gid::ZERO, it.source, it.ip_source].contains(&source)
                    && [0, it.location.zone].contains(&zone)
            })
            .map(|it| it.location)
    }

    /// Each address at which the peer has been found, latest first.
    pub(super) fn distinct_locations(&self) -> Result<KVec<PeerLocation>> {
        let mut locations = KVec::<PeerLocation>::new();
        for KnownLocation { location, .. } in self.locations.iter().rev() {
            if !locations
                .iter()
                .any(|it| (it.address, it.zone) == (location.address, location.zone))
            {
                locations.push(*location, GFP_KERNEL)?;
            }
        }
        Ok(locations)
    }

    /// The place by which the peer may be taken for whoever is at `target`.
    pub(super) fn matching_location(
        &self,
        target: &PeerTarget,
        found: TargetLocation,
        can_ask: bool,
    ) -> Option<PeerLocation> {
        let location = self.locations_for(target).find(|location| match found {
            TargetLocation::PathEnd(now) => *location == now,
            TargetLocation::AddressOnly(address) => location.address == address,
        })?;
        let is_vouched_for = || {
            self.session.with(|proto| {
                (can_ask && proto.peer_checks_address()) || proto.peer_announces(&location.address)
            })
        };
        (!location.is_ip || is_vouched_for()).then_some(location)
    }

    pub(super) fn forget_address(&mut self, target: &PeerTarget, address: &Gid) {
        self.targets
            .retain(|it| it != target && it.dest.address() != Some(*address));
        self.locations.retain(|it| it.location.address != *address);
    }
}

/// Adds an item as the latest, in place of its equal or of the oldest.
pub(super) fn push_recent<T: PartialEq>(list: &mut KVec<T>, item: T) -> Result {
    list.retain(|known| *known != item);
    if list.len() == TARGETS_MAX {
        list.remove(0)?;
    }
    Ok(list.push(item, GFP_KERNEL)?)
}
