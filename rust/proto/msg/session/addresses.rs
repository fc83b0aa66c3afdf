// SPDX-License-Identifier: GPL-2.0

//! When the host chooses again which addresses to announce, and on what grounds.
//!
//! Choosing is paced by the tick, since each node's choice follows the other's.

use super::Session;
use crate::proto::msg::ports::AnnouncementInputs;
use crate::proto::msg::queue::QueueHandle;

/// Ticks for which spare addresses are shown, so that the peer can answer with one that suits.
const ROUND_TICKS: u32 = 4;
/// After so many turns there is likely no common subnet, and turns become this much longer.
const QUICK_ROUNDS: u32 = 64;
const SLOWER: u32 = 15;

/// Progress through the addresses that did not fit in the announcement.
#[derive(Default)]
pub(super) struct AddressRotation {
    round: u32,
    ticks: u32,
    is_due: bool,
}

impl<Q: QueueHandle> Session<Q> {
    pub(super) fn tick_ports(&mut self) {
        let peer_state = &mut self.peer;
        peer_state.are_pairs_stale |= core::mem::take(&mut self.pairs.is_incomplete);
        let search = &mut peer_state.rotation;
        search.is_due |= core::mem::take(&mut peer_state.is_announcement_stale);
        let mut active = peer_state.own_ports.ports().iter().filter(|it| it.active);
        let is_lacking =
            peer_state.own_ports.is_partial && active.any(|it| !self.pairs.covers_port(it));
        if !is_lacking || self.running.is_empty() || peer_state.is_self {
            return;
        }
        search.ticks += 1;
        if search.ticks
            >= ROUND_TICKS
                * if search.round < QUICK_ROUNDS {
                    1
                } else {
                    SLOWER
                }
        {
            (search.round, search.ticks) = (search.round.wrapping_add(1), 0);
            search.is_due = true;
        }
    }

    /// Whether the host is to call [`Self::set_own_ports`] again, since the last call.
    pub fn take_announcement_due(&mut self) -> bool {
        core::mem::take(&mut self.peer.rotation.is_due)
    }

    /// What [`Announcement::choose`](crate::proto::msg::ports::Announcement::choose) goes by.
    pub fn announcement_inputs(&self) -> AnnouncementInputs {
        let mut in_use = self
            .lanes
            .iter()
            .map(|it| it.as_ref().map(|lane| lane.pair));
        AnnouncementInputs {
            peer_ports: self.peer.peer_ports,
            lanes: core::array::from_fn(|_| in_use.next().flatten()),
            round: self.peer.rotation.round,
        }
    }
}
