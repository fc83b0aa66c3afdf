// SPDX-License-Identifier: GPL-2.0

//! Trying each address of a destination in turn.
//!
//! Those are the addresses of a name, and then the other ports of the peer that was last found at the
//! first of them. A dead rail takes many seconds to fail. So in a first round each address but the
//! last gets only a short time, and a second round gives those that were cut short all of theirs.

use crate::{
    msg::{connection::PeerTarget, error::is_transient, node::Node},
    path::{Dest, PeerLocation, RememberedPorts},
    proto::msg::{
        hello::{Hello, CHECKS_ADDRESS},
        Error as ProtoError,
    },
};
use kernel::prelude::*;

/// For an address to be resolved, and for its node's kernel to answer.
const FIRST_ROUND_MS: u64 = 1500;

/// Part of the setup of a lane to a client's destination. Addresses go by their positions.
pub(super) struct AddressSearch {
    /// How many the destination has, once that is known. The remembered ones follow those.
    given: Option<u8>,
    remembered: Option<RememberedPorts>,
    position: u8,
    since: u64,
    /// The positions that this round has yet to try, and those that the second is to, as masks.
    untried: u16,
    cut_short: u16,
    is_second_round: bool,
    /// The most telling failure at a given address.
    failure: Option<ProtoError>,
}

/// Whether no machine has answered.
fn is_unreachable(why: ProtoError) -> bool {
    [EHOSTUNREACH, ENETUNREACH, ENETDOWN, EADDRNOTAVAIL, ENODEV].contains(&why.into())
}

impl AddressSearch {
    pub(super) fn new(now: u64) -> Self {
        Self {
            given: None,
            remembered: None,
            position: 0,
            since: now,
            untried: 0,
            cut_short: 0,
            is_second_round: false,
            failure: None,
        }
    }

    pub(super) fn knows_addresses(&self) -> bool {
        self.given.is_some()
    }

    /// The destination has `count` addresses, and the node's memory of `first` is to be used or not.
    pub(super) fn set_addresses(
        &mut self,
        node: &Node,
        first: Dest,
        count: u8,
        recalls: bool,
        now: u64,
    ) {
        self.remembered = recalls
            .then(|| node.context.paths.remembered_ports(node.net.id(), &first))
            .flatten();
        let all = usize::from(count) + self.remembered.as_ref().map_or(0, |it| it.others.len());
        self.untried =
            (1..all.min(u16::BITS as usize)).fold(0, |mask, position| mask | (1 << position));
        (self.given, self.since) = (Some(count), now);
    }

    /// The remembered peer and its port that is being tried, if that is one.
    fn other_port(&self) -> Option<(&RememberedPorts, &PeerLocation)> {
        let remembered = self.remembered.as_ref()?;
        Some((
            remembered,
            remembered
                .others
                .get(usize::from(self.position.checked_sub(self.given?)?))?,
        ))
    }

    /// Where to dial now, and if that is a name, which of its addresses.
    pub(super) fn current(&self, target: &PeerTarget) -> (PeerTarget, u8) {
        let dest = self
            .other_port()
            .map_or_else(|| target.dest.clone(), |(_, location)| location.dest());
        (
            PeerTarget {
                dest,
                ..target.clone()
            },
            self.position,
        )
    }

    /// Where the peer was at the destination itself, if another of its ports is being tried.
    pub(super) fn former_location(&self) -> Option<PeerLocation> {
        self.other_port().map(|(remembered, _)| remembered.location)
    }

    /// At another port only the remembered node will do, and it has to be able to say whether it
    /// still has the destination's address.
    pub(super) fn accepts(&self, peer: &Hello) -> bool {
        self.other_port().is_none_or(|(it, _)| {
            it.node == peer.identity.node && peer.features & CHECKS_ADDRESS != 0
        })
    }

    /// The address is dialled once more.
    pub(super) fn restart_timer(&mut self, now: u64) {
        self.since = now;
    }

    /// When to go on to the next address, if this one has not answered.
    pub(super) fn deadline(&self, now: u64) -> u64 {
        match self.given {
            // Nothing tells when the name has been looked up.
            None => now + FIRST_ROUND_MS / 4,
            Some(_) if self.untried == 0 || self.is_second_round => u64::MAX,
            Some(_) => self.since + FIRST_ROUND_MS,
        }
    }

    /// Moves on from an address that has failed, or with no reason has taken too long. Fails with
    /// the result of the whole search if it was the last.
    pub(super) fn advance(&mut self, why: Option<ProtoError>, now: u64) -> Result<(), ProtoError> {
        match why {
            None => self.cut_short |= 1 << self.position,
            Some(_) if self.other_port().is_some() => {}
            Some(why) => {
                let weight = |&it: &ProtoError| {
                    (
                        is_transient(it),
                        !is_unreachable(it),
                        Error::from(it) != ENETUNREACH,
                    )
                };
                self.failure = [self.failure, Some(why)]
                    .into_iter()
                    .flatten()
                    .max_by_key(weight);
                // Whoever has the address has answered, so its former owner is of no interest.
                if self.position == 0
                    && !is_transient(why)
                    && !is_unreachable(why)
                    && why != ProtoError::Excluded
                {
                    let given = !u16::MAX
                        .checked_shl(self.given.unwrap_or(1).into())
                        .unwrap_or(0);
                    (self.untried, self.cut_short) = (self.untried & given, self.cut_short & given);
                }
            }
        }
        if self.untried == 0 {
            (self.untried, self.is_second_round) = (core::mem::take(&mut self.cut_short), true);
        }
        if self.untried == 0 {
            return Err(self.failure.unwrap_or(ProtoError::TimedOut));
        }
        (self.position, self.since) = (self.untried.trailing_zeros() as u8, now);
        self.untried &= self.untried - 1;
        Ok(())
    }
}
