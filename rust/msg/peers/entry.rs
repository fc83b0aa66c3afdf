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

/// The most targets, locations and addresses, each, that an entry keeps. Finding the session by a
/// dropped item costs a dial.
const RECENT_MAX: usize = 16;

/// Identifies a session within its node, once the peer has proved its identity.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::msg) struct SessionKey {
    pub(in crate::msg) identity: Identity,
    pub(super) class: Class,
    /// A node that dials itself has a session at each end of the lane. This marks the acceptor's.
    pub(super) is_loopback_acceptor: bool,
}

/// Finds a session without its peer's identity. A match is only a candidate, which the caller
/// checks against the entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LookupKey {
    /// The class, address and port number of a [`KnownLocation`].
    Location(Class, Gid, u16),
    /// The class, address and port number of a [`PeerTarget`]. A name is hashed into the address.
    Target(Class, Gid, u16),
}

impl LookupKey {
    pub(super) fn of_target(target: &PeerTarget) -> Self {
        let mut address = target.dest.address().unwrap_or_default();
        if let Dest::Name(name) = &target.dest {
            let mix = |hash: u128, &byte: &u8| hash.wrapping_mul(257).wrapping_add(byte.into());
            address = Gid(name.as_bytes().iter().fold(0, mix).to_be_bytes());
        }
        Self::Target(target.class(), address, target.port)
    }
}

/// Where a destination is now, as far as the path service knows.
#[derive(Clone, Copy)]
pub(in crate::msg) enum TargetLocation {
    /// The far end of the path to the destination.
    PathEnd(PeerLocation),
    /// The destination's address, if there is no path.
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
    /// The lane's local address, which on InfiniBand is a GID.
    pub(super) source: Gid,
    /// The same as `source`, except that it is the IP address if the lane was made over IPoIB.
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

    /// The port number on which the peer listens now. `announced` is the number in the peer's
    /// latest announcement, or 0.
    fn current_port(&self, announced: u16) -> u16 {
        match announced {
            0 => self.port,
            _ => announced,
        }
    }
}

/// Whether a session has made its peer a member. See [`Peers::join`](super::Peers::join).
#[derive(Clone, Copy, PartialEq)]
pub(super) enum JoinState {
    NotJoined,
    /// The peer is alive, but an incarnation that it may replace has yet to answer a probe.
    Pending,
    Joined,
}

/// The progress of the check whether a session's peer has the ID of another live node.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ClashCheck {
    Due,
    /// The peer of an older session is being probed, since it may have stopped unnoticed.
    Probing,
    Done,
}

/// A session, and what its node knows about the peer. It is under the node's `peers` mutex.
pub(super) struct SessionEntry {
    pub(super) session: Arc<Session>,
    /// `None` until a peer has answered.
    pub(super) key: Option<SessionKey>,
    /// Where to dial the peer, latest last. Addresses that it has only announced are not included.
    pub(super) targets: KVec<PeerTarget>,
    /// The key of the target that a client gave last.
    pub(super) last_target: Option<LookupKey>,
    /// Counts the dials to targets, so that the targets take turns.
    pub(super) dial_count: usize,
    /// Where the peer has been found, latest last. A location is dropped once the peer has left it.
    pub(super) locations: KVec<KnownLocation>,
    /// The peer's addresses on the session's present and past lanes.
    pub(super) addresses: KVec<Gid>,
    /// The keys under which the table has indexed the session.
    pub(super) indexed_keys: KVec<LookupKey>,
    /// The number of watches on the session.
    pub(super) watches: u32,
    pub(super) join_state: JoinState,
    pub(super) clash_check: ClashCheck,
    /// Reserved for the peer's member, until the peer joins.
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

    /// The keys under which the session should be indexed now. A key may occur twice.
    pub(super) fn lookup_keys(&self) -> impl Iterator<Item = LookupKey> + Clone + '_ {
        let class = self.session.class;
        let announced = self.session.status().peer_port;
        let of_location = move |known: &KnownLocation| {
            LookupKey::Location(class, known.location.address, known.current_port(announced))
        };
        let targets = self.targets.iter().map(LookupKey::of_target);
        Iterator::chain(self.locations.iter().map(of_location), targets)
    }

    /// The peer's locations that suit the class, port number, source and zone of `target`, latest
    /// first.
    pub(super) fn locations_for(
        &self,
        target: &PeerTarget,
    ) -> impl Iterator<Item = PeerLocation> + '_ {
        let is_in_class = self
            .key
            .is_some_and(|key| key.class == target.class() && !key.is_loopback_acceptor);
        let announced = self.session.status().peer_port;
        let PeerTarget { port, source, .. } = *target;
        let zone = target.dest.zone();
        let suits = move |known: &&KnownLocation| {
            is_in_class
                && known.current_port(announced) == port
                && [Gid::ZERO, known.source, known.ip_source].contains(&source)
                && [0, known.location.zone].contains(&zone)
        };
        let latest_first = self.locations.iter().rev();
        latest_first.filter(suits).map(|known| known.location)
    }

    /// One location for each address at which the peer has been found, latest first.
    pub(super) fn distinct_locations(&self) -> Result<KVec<PeerLocation>> {
        let mut locations = KVec::<PeerLocation>::new();
        for KnownLocation { location, .. } in self.locations.iter().rev() {
            let is_same = |other: &PeerLocation| {
                other.address == location.address && other.zone == location.zone
            };
            if !locations.iter().any(is_same) {
                locations.push(*location, GFP_KERNEL)?;
            }
        }
        Ok(locations)
    }

    /// The location by which this session may be reused for `target`, which is now at `found`.
    ///
    /// An IP address may have moved. So the peer must still announce the address, unless the caller
    /// `can_ask` the peer to check it and the peer is able to.
    pub(super) fn matching_location(
        &self,
        target: &PeerTarget,
        found: TargetLocation,
        can_ask: bool,
    ) -> Option<PeerLocation> {
        let location = self.locations_for(target).find(|location| match found {
            TargetLocation::PathEnd(end) => *location == end,
            TargetLocation::AddressOnly(address) => location.address == address,
        })?;
        let is_confirmed = || {
            self.session.with(|proto| {
                (can_ask && proto.peer_checks_address()) || proto.peer_announces(&location.address)
            })
        };
        (!location.is_ip || is_confirmed()).then_some(location)
    }

    pub(super) fn forget_location(&mut self, address: &Gid) {
        self.locations
            .retain(|known| known.location.address != *address);
    }
}

/// Appends `item`, after removing an equal item or, if the list is full, the oldest item.
pub(super) fn push_recent<T: PartialEq>(list: &mut KVec<T>, item: T) -> Result {
    list.retain(|known| *known != item);
    if list.len() == RECENT_MAX {
        list.remove(0)?;
    }
    Ok(list.push(item, GFP_KERNEL)?)
}
