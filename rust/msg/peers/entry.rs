// SPDX-License-Identifier: GPL-2.0

//! What a node knows about one session: who its peer is, and where the peer has been found.

use crate::{
    msg::{
        members::Reservation,
        session::Session,
        transport::{Ends, Target},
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
pub(in crate::msg) struct Key {
    pub(in crate::msg) identity: Identity,
    pub(super) class: ClassKey,
    /// A node that talks to itself has a session at each end of the lane. This is the far one.
    pub(super) mirror: bool,
}

/// A way to find a session without knowing its peer. The entry has the last word on a match.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Alias {
    /// The class, address and port number of a [`Sighting`].
    Sighting(ClassKey, Gid, u16),
    /// The same of a [`Target`]. A name is folded into the size of an address.
    Target(ClassKey, Gid, u16),
}

impl Alias {
    pub(super) fn of_target(target: &Target) -> Self {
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
pub(in crate::msg) enum Whereabouts {
    /// The end of its path.
    At(PeerLocation),
    /// Only its address, since there is no path.
    Named(Gid),
}

impl Whereabouts {
    pub(super) fn address(self) -> Gid {
        match self {
            Self::At(place) => place.address,
            Self::Named(address) => address,
        }
    }
}

/// The far end of a lane that a session has had.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Sighting {
    pub(super) place: PeerLocation,
    /// The port number on which the peer listened, or 0.
    pub(super) port: u16,
    /// The lane's own address.
    pub(super) source: Gid,
    /// The same, but an IP address on IPoIB too.
    ip_source: Gid,
}

impl Sighting {
    pub(super) fn new(place: PeerLocation, port: u16, ends: &Ends) -> Self {
        Self {
            place,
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
    Out,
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

pub(super) struct Entry {
    pub(super) session: Arc<Session>,
    pub(super) key: Option<Key>,
    /// Where to dial the peer, latest last. What it only announces is never among them.
    pub(super) targets: KVec<Target>,
    /// That of the one which a client last gave.
    pub(super) dialled: Option<Alias>,
    /// Counts the dials to them.
    pub(super) turn: usize,
    /// Where the peer has been found, until it turns out to be there no more.
    pub(super) sightings: KVec<Sighting>,
    /// The far ends of its lanes.
    pub(super) addresses: KVec<Gid>,
    /// The aliases under which the table has filed the session.
    pub(super) filed_under: KVec<Alias>,
    pub(super) watches: u32,
    pub(super) join_state: JoinState,
    pub(super) clash_check: ClashCheck,
    pub(super) member_memory: Option<Reservation>,
}

impl Entry {
    pub(super) fn new(session: Arc<Session>) -> Self {
        Self {
            session,
            key: None,
            targets: KVec::new(),
            turn: 0,
            dialled: None,
            sightings: KVec::new(),
            addresses: KVec::new(),
            filed_under: KVec::new(),
            watches: 0,
            join_state: JoinState::Out,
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
        self.session.with(|machine| machine.set_watches(count));
    }

    /// The aliases that lead to the session now. Some may be equal.
    pub(super) fn aliases(&self) -> impl Iterator<Item = Alias> + Clone + '_ {
        let class = class_key(self.session.class);
        let announced = self.session.status().peer_port;
        let of_sighting =
            move |it: &Sighting| Alias::Sighting(class, it.place.address, it.port_now(announced));
        let targets = self.targets.iter().map(Alias::of_target);
        Iterator::chain(self.sightings.iter().map(of_sighting), targets)
    }

    /// Where the peer has been found at the port number and in the class of `target`, latest first.
    pub(super) fn places_for(&self, target: &Target) -> impl Iterator<Item = PeerLocation> + '_ {
        let is_in_class = |key: Key| key.class == class_key(target.class()) && !key.mirror;
        let (suits, port) = (self.key.is_some_and(is_in_class), target.port);
        let announced = self.session.status().peer_port;
        let (sightings, source, zone) = (
            self.sightings.iter().rev(),
            target.source,
            target.dest.zone(),
        );
        sightings
            .filter(move |it| suits && it.port_now(announced) == port)
            .filter(move |it| {
                [Gid::ZERO, it.source, it.ip_source].contains(&source)
                    && [0, it.place.zone].contains(&zone)
            })
            .map(|it| it.place)
    }

    /// Each address at which the peer has been found, latest first.
    pub(super) fn places(&self) -> Result<KVec<PeerLocation>> {
        let mut places = KVec::<PeerLocation>::new();
        for Sighting { place, .. } in self.sightings.iter().rev() {
            if !places
                .iter()
                .any(|it| (it.address, it.zone) == (place.address, place.zone))
            {
                places.push(*place, GFP_KERNEL)?;
            }
        }
        Ok(places)
    }

    /// The place by which the peer may be taken for whoever is at `target`.
    pub(super) fn place_for(
        &self,
        target: &Target,
        found: Whereabouts,
        can_ask: bool,
    ) -> Option<PeerLocation> {
        let place = self.places_for(target).find(|place| match found {
            Whereabouts::At(now) => *place == now,
            Whereabouts::Named(address) => place.address == address,
        })?;
        let is_vouched_for = || {
            self.session.with(|machine| {
                (can_ask && machine.peer_checks_address()) || machine.peer_announces(&place.address)
            })
        };
        (!place.is_ip || is_vouched_for()).then_some(place)
    }

    pub(super) fn forget(&mut self, target: &Target, address: &Gid) {
        self.targets
            .retain(|it| it != target && it.dest.address() != Some(*address));
        self.sightings.retain(|it| it.place.address != *address);
    }
}

/// Adds an item as the latest, in place of its equal or of the oldest.
pub(super) fn remember<T: PartialEq>(list: &mut KVec<T>, item: T) -> Result {
    list.retain(|known| *known != item);
    if list.len() == TARGETS_MAX {
        list.remove(0)?;
    }
    Ok(list.push(item, GFP_KERNEL)?)
}
