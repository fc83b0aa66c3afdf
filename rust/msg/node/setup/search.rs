// SPDX-License-Identifier: GPL-2.0

//! Dialling each address of a destination in turn.
//!
//! The destination's *given* addresses come first: one, or all those of a name. Then come the
//! *remembered* addresses: the other ports of the peer that was last found at the first address.
//!
//! A dial over a dead link takes many seconds to fail. So in a first round each address but the
//! last gets only a short time. A second round gives the full time to those that were cut short.

use super::DialRequest;
use crate::{
    msg::{error::is_transient, node::Node},
    os::time::now_ms,
    path::{Dest, PeerLocation, Query, RememberedPorts},
    proto::msg::{
        hello::{Hello, CHECKS_ADDRESS},
        Error as ProtoError, NEVER,
    },
};
use kernel::prelude::*;

/// The time that the first round allows for resolving an address and for the peer's accept.
const FIRST_ROUND_MS: u64 = 1500;

/// The progress of one dial to a client's destination. Addresses are known by their indexes.
#[derive(Default)]
pub(super) struct AddressSearch {
    /// The number of given addresses, once it is known.
    given_count: Option<u8>,
    remembered: Option<RememberedPorts>,
    /// The index of the address that is being dialled.
    pub(super) index: u8,
    /// When the attempt at that address started.
    pub(super) started_at: u64,
    /// A mask of the indexes that this round has yet to try.
    untried: u16,
    /// A mask of the indexes that are left for the second round.
    cut_short: u16,
    is_second_round: bool,
    /// The error to report if every address fails.
    error: Option<ProtoError>,
}

/// Whether `error` means that no host has answered.
fn is_unreachable(error: ProtoError) -> bool {
    [EHOSTUNREACH, ENETUNREACH, ENETDOWN, EADDRNOTAVAIL, ENODEV].contains(&error.into())
}

impl AddressSearch {
    pub(super) fn new(now: u64) -> Self {
        Self {
            started_at: now,
            ..Self::default()
        }
    }

    /// Lists the addresses to try, unless that is done or `query` has yet to resolve a name.
    pub(super) fn learn_addresses(&mut self, node: &Node, dial: &DialRequest, query: &Query) {
        if self.given_count.is_some() {
            return;
        }
        let DialRequest {
            session, target, ..
        } = dial;
        let paths = &node.context.paths;
        let addresses = match target.dest.address() {
            Some(_) => Some((target.dest.clone(), 1)),
            None => paths.addresses_of_name(query),
        };
        let Some((first, given_count)) = addresses else {
            return;
        };
        self.started_at = now_ms();
        self.given_count = Some(given_count);
        // A session that has met its peer dials the peer's other ports by itself.
        if session.peer().is_none() && session.has_opening() && target.source.is_zero() {
            self.remembered = paths.remembered_ports(node.net.id(), &first);
        }
        let others = self.remembered.as_ref().map_or(0, |peer| peer.others.len());
        let count = (usize::from(given_count) + others).min(u16::BITS as usize);
        // Index 0 is being dialled already.
        self.untried = (1..count).fold(0, |mask, index| mask | (1 << index));
    }

    /// The remembered peer and its port, if a remembered address is being dialled.
    fn other_port(&self) -> Option<(&RememberedPorts, &PeerLocation)> {
        let peer = self.remembered.as_ref()?;
        let index = self.index.checked_sub(self.given_count?)?;
        Some((peer, peer.others.get(usize::from(index))?))
    }

    /// The remembered address that is being dialled in place of the client's destination, if any.
    pub(super) fn other_dest(&self) -> Option<Dest> {
        self.other_port().map(|(_, location)| location.dest())
    }

    /// The peer's last location at the destination, if a remembered address is being dialled.
    pub(super) fn former_location(&self) -> Option<PeerLocation> {
        self.other_port().map(|(remembered, _)| remembered.location)
    }

    /// Whether the node that has answered is acceptable. At a remembered address it must be the
    /// remembered node, and be able to say whether it still has the destination's address.
    pub(super) fn accepts(&self, peer: &Hello) -> bool {
        self.other_port().is_none_or(|(remembered, _)| {
            remembered.node == peer.identity.node && peer.features & CHECKS_ADDRESS != 0
        })
    }

    /// When to go on to the next address, if the current address has not answered by then.
    pub(super) fn deadline(&self, now: u64) -> u64 {
        match self.given_count {
            // No event reports that the name has been resolved, so poll.
            None => now + FIRST_ROUND_MS / 4,
            Some(_) if self.untried == 0 || self.is_second_round => NEVER,
            Some(_) => self.started_at + FIRST_ROUND_MS,
        }
    }

    /// Moves on from an address that has failed with `error`, or with `None` has been cut short.
    /// After the last address, fails with the result of the whole search.
    pub(super) fn advance(
        &mut self,
        error: Option<ProtoError>,
        now: u64,
    ) -> Result<(), ProtoError> {
        match error {
            None => self.cut_short |= 1 << self.index,
            // The client did not ask for a remembered address, and is not told of its failure.
            Some(_) if self.other_port().is_some() => {}
            Some(error) => self.record_error(error),
        }
        if self.untried == 0 {
            self.untried = core::mem::take(&mut self.cut_short);
            self.is_second_round = true;
        }
        if self.untried == 0 {
            return Err(self.error.unwrap_or(ProtoError::TimedOut));
        }
        self.index = self.untried.trailing_zeros() as u8;
        self.started_at = now;
        self.untried &= self.untried - 1;
        Ok(())
    }

    /// Records the failure of a given address.
    fn record_error(&mut self, error: ProtoError) {
        // A transient error ranks highest, since the session then dials again. Next comes a
        // host's answer, and last the lack of a route.
        let rank = |error| {
            let has_route = Error::from(error) != ENETUNREACH;
            (is_transient(error), !is_unreachable(error), has_route)
        };
        if self.error.is_none_or(|old| rank(error) >= rank(old)) {
            self.error = Some(error);
        }
        // If the first address's present owner has refused, skip the ports of its former owner.
        let is_refusal = !is_transient(error) && !is_unreachable(error);
        if self.index == 0 && is_refusal && error != ProtoError::Excluded {
            let given_count = self.given_count.unwrap_or(1);
            let remembered = u16::MAX.checked_shl(given_count.into()).unwrap_or(0);
            self.untried &= !remembered;
            self.cut_short &= !remembered;
        }
    }
}
