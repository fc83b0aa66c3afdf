// SPDX-License-Identifier: GPL-2.0

//! When the host chooses again which of its addresses to announce.
//!
//! A node may have more addresses than an announcement holds. While one of its ports has no lane,
//! it announces its spare addresses in *rounds*, until the peer finds one in a common subnet.
//!
//! Each node's choice depends on the other's, so the session asks for a choice only at a tick.

use super::Session;
use crate::proto::msg::ports::AnnouncementInputs;
use crate::proto::msg::queue::QueueHandle;
use core::mem::take;

/// The length of a round, in which the peer can answer with an address in the same subnet.
const ROUND_TICKS: u32 = 4;
/// After so many rounds there is probably no common subnet, and rounds become slow.
const QUICK_ROUNDS: u32 = 64;
const SLOW_ROUND_TICKS: u32 = 60;

/// Progress through the addresses that do not fit in the announcement.
#[derive(Default)]
pub(super) struct AddressRotation {
    round: u32,
    /// Ticks since the round began.
    ticks: u32,
    /// See [`Session::take_announcement_due`].
    is_due: bool,
}

impl<Q: QueueHandle> Session<Q> {
    pub(super) fn tick_addresses(&mut self) {
        let peer = &mut self.peer;
        // Try again to add the pairs for which there was no memory.
        peer.are_pairs_stale |= take(&mut self.pairs.is_incomplete);
        let rotation = &mut peer.rotation;
        rotation.is_due |= take(&mut peer.is_announcement_stale);
        let mut ports = peer.own_ports.ports().iter();
        let needs_rounds = peer.own_ports.is_partial
            && ports.any(|port| port.active && !self.pairs.covers_port(port));
        if !needs_rounds || self.running.is_empty() || peer.is_self {
            return;
        }
        rotation.ticks += 1;
        let is_quick = rotation.round < QUICK_ROUNDS;
        if rotation.ticks >= SLOW_ROUND_TICKS || (is_quick && rotation.ticks >= ROUND_TICKS) {
            rotation.round = rotation.round.wrapping_add(1);
            rotation.ticks = 0;
            rotation.is_due = true;
        }
    }

    /// Returns, once, that the host has to choose its addresses and call [`Self::set_own_ports`].
    pub fn take_announcement_due(&mut self) -> bool {
        take(&mut self.peer.rotation.is_due)
    }

    /// The inputs for [`Announcement::choose`](crate::proto::msg::ports::Announcement::choose).
    pub fn announcement_inputs(&self) -> AnnouncementInputs {
        AnnouncementInputs {
            peer_ports: self.peer.peer_ports,
            lanes: core::array::from_fn(|index| self.lane(index).map(|lane| lane.pair)),
            round: self.peer.rotation.round,
        }
    }
}
