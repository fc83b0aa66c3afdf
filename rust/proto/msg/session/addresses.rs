// SPDX-License-Identifier: GPL-2.0

//! When the host chooses again which addresses to announce, and on what grounds.
//!
//! Choosing is paced by the tick, since each node's choice follows the other's.

use super::Session;
use crate::proto::msg::ports::Grounds;
use crate::proto::msg::queue::QueueHandle;

/// Ticks for which spare addresses are shown, so that the peer can answer with one that suits.
const TURN_TICKS: u32 = 4;
/// After so many turns there is likely no common subnet, and turns become this much longer.
const QUICK_TURNS: u32 = 64;
const SLOWER: u32 = 15;

/// Progress through the addresses that did not fit in the announcement.
#[derive(Default)]
pub(super) struct Search {
    turn: u32,
    ticks: u32,
    is_due: bool,
}

impl<Q: QueueHandle> Session<Q> {
    pub(super) fn tick_ports(&mut self) {
        let contact = &mut self.contact;
        contact.changed |= core::mem::take(&mut self.plan.is_incomplete);
        let search = &mut contact.search;
        search.is_due |= core::mem::take(&mut contact.ports_are_old);
        let mut active = contact.own.ports().iter().filter(|it| it.active);
        let is_lacking = contact.own.is_partial && active.any(|it| !self.plan.serves(it));
        if !is_lacking || self.running.is_empty() || contact.is_self {
            return;
        }
        search.ticks += 1;
        if search.ticks >= TURN_TICKS * if search.turn < QUICK_TURNS { 1 } else { SLOWER } {
            (search.turn, search.ticks) = (search.turn.wrapping_add(1), 0);
            search.is_due = true;
        }
    }

    /// Whether the host is to call [`Self::announce`] again, since the last call.
    pub fn take_announcement_due(&mut self) -> bool {
        core::mem::take(&mut self.contact.search.is_due)
    }

    /// What [`Announcement::choose`](crate::proto::msg::ports::Announcement::choose) goes by.
    pub fn grounds(&self) -> Grounds {
        let mut in_use = self
            .lanes
            .iter()
            .map(|it| it.as_ref().map(|lane| lane.pair));
        Grounds {
            peer: self.contact.peer,
            lanes: core::array::from_fn(|_| in_use.next().flatten()),
            turn: self.contact.search.turn,
        }
    }
}
