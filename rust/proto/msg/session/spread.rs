// SPDX-License-Identifier: GPL-2.0

//! Which channel uses which lane.
//!
//! The end that opened a channel chooses its lane, and the other follows, so that answers carry
//! the credits and acknowledgements. Nothing depends on the two agreeing.

use super::{Handle, Session};
use crate::proto::msg::channel::Route;
use crate::proto::msg::lane_set::LaneSet;

impl<C: Handle> Session<C> {
    /// Follows a change in which lanes work or are trusted.
    pub(super) fn spread(&mut self) {
        let trusted = self.lanes_where(self.running, |it| it.trusted);
        self.usable = if trusted.is_empty() {
            self.running
        } else {
            trusted
        };
        for place in self.table.live {
            self.reroute(place);
        }
        self.balance();
    }

    /// Tells a channel of the lanes, and finds it another if its own is not to be used.
    pub(super) fn reroute(&mut self, place: usize) {
        let kept = (self.table.notes(place).home & self.usable)
            .into_iter()
            .next();
        let lane = kept.or_else(|| {
            let loads = self.table.loads(|_| true);
            self.usable.into_iter().min_by_key(|&lane| loads[lane])
        });
        self.route(place, lane.map_or(LaneSet::NONE, LaneSet::of));
    }

    #[inline(never)]
    fn route(&mut self, place: usize, home: LaneSet) {
        self.table.notes(place).home = home;
        let route = Route {
            home,
            stripes: self.usable,
            running: self.running,
        };
        self.replayed += self.at(place, |it| it.set_route(route)).unwrap_or(0);
    }

    /// A channel's stream has arrived on a lane.
    pub(super) fn follow(&mut self, place: usize, lane: usize) {
        let notes = self.table.notes(place);
        if !notes.opener && !notes.home.has(lane) && self.usable.has(lane) {
            self.route(place, LaneSet::of(lane));
        }
    }

    /// Evens out the channels that this end has opened.
    pub(super) fn balance(&mut self) {
        if self.usable.len() < 2 {
            return;
        }
        let mut loads = self.table.loads(|notes| notes.opener);
        for place in self.table.live {
            let notes = *self.table.notes(place);
            let from = notes.home.into_iter().next().filter(|_| notes.opener);
            let to = self.usable.into_iter().min_by_key(|&lane| loads[lane]);
            let Some((from, to)) = from
                .zip(to)
                .filter(|&(from, to)| loads[from] > loads[to] + 1)
            else {
                continue;
            };
            if self.at(place, |it| it.may_move()) == Some(true) {
                self.route(place, LaneSet::of(to));
                loads[from] -= 1;
                loads[to] += 1;
            }
        }
    }
}
