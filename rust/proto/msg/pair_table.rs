// SPDX-License-Identifier: GPL-2.0

//! The pair table: the pairs of ports between two nodes, which of them to dial and when, and when
//! to trust each one's lane.
//!
//! Every announced address of this node is paired with every address of the peer that it may
//! reach. A port may have many addresses, so several pairs can stand for the same two physical
//! ports. Such pairs are *siblings*. Only one of them gets a lane, and they share their probation
//! and the admin's draining.
//!
//! Both nodes have such a table, and either may dial. To avoid crossing dials, one end *dials
//! first*, and the other waits for `DIAL_DEFER_MS`. Normally the end that dialled the pair's last
//! lane dials first.
//!
//! After a lane has failed, the pair's next lane starts on *probation*: it gets channels only if
//! no other lane can take them. This keeps channels off a link that flaps.

use super::dial_timer::DialTimer;
use super::ports::{Announcement, PortAddress, PortPair, TransportCode, PORTS_MAX};
use super::set::LANES_MAX;
use super::{Error, Host, Time, NEVER};
use core::cell::Cell;

/// Room for every pair of announced addresses, and for lanes between other addresses.
pub const PAIRS_MAX: usize = PORTS_MAX * PORTS_MAX + LANES_MAX;
/// Room for two nodes with two ports each, which is all that most sessions ever need.
const PAIRS_INITIAL: usize = 5;
/// The longest delay between dials of a pair that has had a lane.
const RETRY_MS: Time = 2_000;
/// The longest delay for a pair that has never had a lane, and so may have no path.
const RETRY_UNREACHED_MS: Time = 30_000;
/// How long one end lets the other dial first.
const DIAL_DEFER_MS: Time = 3_000;
/// The probation after a first failure. Each further failure doubles it, up to the maximum.
const PROBATION_MS: u32 = 1_000;
const PROBATION_MAX_MS: u32 = 64_000;
/// Once a lane has been trusted for this long, its pair's next probation is short again.
const PROBATION_RESET_MS: Time = 60_000;

/// A pair's entry in the table. It outlives the pair's lanes.
#[derive(Clone, Copy, Default)]
pub struct PairState {
    /// The number by which the admin knows the pair: its index plus 1, up to [`PAIRS_MAX`].
    pub number: u32,
    /// The two addresses.
    pub pair: PortPair,
    /// The pair has had a lane.
    pub has_connected: bool,
    /// The admin has drained the pair.
    pub is_disabled: bool,
    /// The number of the pair's lanes that have failed.
    pub failures: u32,
    /// Why the latest lane or dial failed.
    pub error: Option<Error>,
    /// When the probation of the latest lane ends.
    pub trusted_at: Time,
    /// Both addresses are announced.
    is_announced: bool,
    /// Both addresses are announced as active, and the peer listens.
    is_active: bool,
    /// The numbers of this node's and the peer's physical port, each 0 if it is not known.
    physical_ports: [u8; 2],
    /// The two addresses are in the same subnet.
    is_on_link: bool,
    /// The number of existing lanes. There are several while one replaces another.
    lanes: u8,
    is_dialling: bool,
    dials_first: bool,
    dial_timer: DialTimer,
    /// The probation of the next lane.
    probation_ms: u32,
}

/// The two ends of a pair, as indices into [`PairState::physical_ports`].
const OWN: usize = 0;
const PEER: usize = 1;

impl PairState {
    /// Whether two pairs use the same physical port at one end.
    fn shares_port(&self, other: &Self, end: usize) -> bool {
        let endpoint = |state: &Self| [state.pair.own, state.pair.peer][end];
        let physical = self.physical_ports[end];
        (physical != 0 && physical == other.physical_ports[end])
            || endpoint(self) == endpoint(other)
    }

    /// A pair is its own sibling.
    fn is_sibling(&self, other: &Self) -> bool {
        self.shares_port(other, OWN) && self.shares_port(other, PEER)
    }

    /// Whether the pair *covers* its siblings, which then need no lane.
    fn has_lane_or_is_disabled(&self) -> bool {
        self.lanes > 0 || self.is_disabled
    }

    fn has_lane_or_dial(&self) -> bool {
        self.lanes > 0 || self.is_dialling
    }

    /// Whether several dials in a row have failed.
    pub(super) fn is_failing(&self) -> bool {
        self.dial_timer.is_failing()
    }

    fn is_dialable(&self) -> bool {
        self.is_active && !self.is_disabled && !self.has_lane_or_dial()
    }

    /// Sets the time of the next dial. The delay may grow to `idle_ms`, if that exceeds the usual
    /// limit.
    fn back_off(&mut self, now: Time, idle_ms: Time) {
        let longest_ms = if self.has_connected {
            RETRY_MS
        } else {
            RETRY_UNREACHED_MS
        };
        let defer_ms = if self.dials_first { 0 } else { DIAL_DEFER_MS };
        self.dial_timer
            .back_off(now + defer_ms, longest_ms.max(idle_ms));
    }

    /// Makes the next dial due as soon as it is this end's turn.
    fn reset_back_off(&mut self, now: Time) {
        self.dial_timer.reset();
        self.back_off(now, 0);
    }
}

/// The pairs of one session, under the session's lock.
pub(super) struct PairTable<H: Host> {
    /// Filled from the start, with no gaps. An entry may be replaced, but is never removed.
    pairs: H::Block<Option<PairState>>,
    /// The table could not grow for lack of memory, so a pair may be missing.
    pub(super) is_incomplete: bool,
    /// The seed for the jitter of dials.
    seed: u32,
    /// The result of [`Self::dial_due`], which is dear and is needed at every tick. Any change that
    /// can move a dial clears it.
    cached_dial_due: Cell<Option<Time>>,
}

impl<H: Host> PairTable<H> {
    pub(super) fn new(seed: u32) -> Result<Self, Error> {
        Ok(Self {
            pairs: H::alloc_block(PAIRS_INITIAL, || None)?,
            is_incomplete: false,
            seed,
            cached_dial_due: Cell::new(None),
        })
    }

    fn all(&self) -> impl Iterator<Item = &PairState> {
        self.pairs.iter().map_while(Option::as_ref)
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut PairState> {
        self.cached_dial_due.set(None);
        self.pairs.iter_mut().map_while(Option::as_mut)
    }

    /// The pairs that the admin sees. A sibling of a pair that has a lane or is drained is hidden.
    pub(super) fn visible(&self) -> impl Iterator<Item = &PairState> {
        self.all().filter(|state| {
            state.has_lane_or_is_disabled() || (state.is_announced && !self.is_covered(state))
        })
    }

    /// Whether a pair or one of its siblings has a lane or is drained.
    fn is_covered(&self, state: &PairState) -> bool {
        self.all()
            .any(|other| other.has_lane_or_is_disabled() && other.is_sibling(state))
    }

    /// Whether the admin has drained a pair or one of its siblings.
    pub(super) fn is_disabled(&self, pair: &PortPair) -> bool {
        let mut disabled = self.all().filter(|other| other.is_disabled);
        self.get(pair)
            .is_some_and(|state| disabled.any(|other| other.is_sibling(state)))
    }

    /// Whether one of this node's physical ports is in a pair that has a lane or is drained.
    pub(super) fn covers_port(&self, own: &PortAddress) -> bool {
        let mut covering = self.all().filter(|state| state.has_lane_or_is_disabled());
        covering.any(|state| state.physical_ports[OWN] == own.physical_port)
    }

    pub(super) fn get(&self, pair: &PortPair) -> Option<&PairState> {
        self.all().find(|state| state.pair == *pair)
    }

    fn get_mut(&mut self, pair: &PortPair) -> Option<&mut PairState> {
        self.all_mut().find(|state| state.pair == *pair)
    }

    fn grow(&mut self) {
        let len = (4 * self.pairs.len()).min(PAIRS_MAX);
        if len > self.pairs.len() {
            let mut old = self.pairs.iter();
            match H::alloc_block(len, move || old.next().copied().flatten()) {
                Ok(pairs) => self.pairs = pairs,
                Err(_) => self.is_incomplete = true,
            }
        }
    }

    /// Finds or adds a pair. A table that cannot grow replaces an unused pair that is no longer
    /// announced. Returns `None` if it has no such pair.
    fn find_or_insert(&mut self, pair: &PortPair, now: Time) -> Option<&mut PairState> {
        if self.get(pair).is_some() {
            return self.get_mut(pair);
        }
        if self.all().count() == self.pairs.len() {
            self.grow();
        }
        let is_spare = |state: &PairState| !state.is_announced && !state.has_lane_or_dial();
        let free = self.pairs.iter().position(Option::is_none);
        let index = free.or_else(|| self.all().position(is_spare))?;
        let number = index as u32 + 1;
        self.cached_dial_due.set(None);
        Some(self.pairs[index].insert(PairState {
            number,
            pair: *pair,
            trusted_at: now,
            dial_timer: DialTimer::new(now, self.seed.wrapping_add(number << 8)),
            ..PairState::default()
        }))
    }

    /// Updates the pairs from the two nodes' announcements. `dials_first` applies to the pairs that
    /// become active.
    pub(super) fn update_from_ports(
        &mut self,
        own_ports: &Announcement,
        peer_ports: &Announcement,
        dials_first: bool,
        now: Time,
    ) {
        let peer_listens = peer_ports.listens_on != 0;
        // First clear the flags that no longer hold.
        for state in self.all_mut() {
            let own = own_ports.find(&state.pair.own);
            let ends = [own, peer_ports.find(&state.pair.peer)];
            state.physical_ports = ends.map(|end| end.map_or(0, |port| port.physical_port));
            state.is_announced &= ends.iter().all(Option::is_some);
            state.is_active &= ends.iter().all(|end| end.is_some_and(|port| port.active));
            state.is_active &= peer_listens;
        }
        for own in own_ports.ports() {
            let peers = peer_ports.ports().iter();
            for peer in peers.filter(|peer| own.endpoint.may_reach(&peer.endpoint)) {
                let pair = PortPair {
                    own: own.endpoint,
                    peer: peer.endpoint,
                };
                let Some(state) = self.find_or_insert(&pair, now) else {
                    continue;
                };
                state.is_announced = true;
                state.physical_ports = [own.physical_port, peer.physical_port];
                state.is_on_link = own.is_on_link(&peer.endpoint);
                if own.active && peer.active && peer_listens && !state.is_active {
                    state.is_active = true;
                    // The peer cannot dial a node that does not listen.
                    state.dials_first = dials_first || own_ports.listens_on == 0;
                    state.reset_back_off(now);
                }
            }
        }
    }

    /// Whether a pair that has had a lane may be dialled again.
    pub(super) fn has_pair_to_redial(&self) -> bool {
        self.all()
            .any(|state| state.has_connected && state.is_active && !state.is_disabled)
    }

    /// The pairs that have a lane, are being dialled or are drained. Only these can keep another
    /// pair from being dialled. They are found once, because [`Self::dialable`] walks them often.
    fn busy(&self) -> impl Iterator<Item = &PairState> + Clone {
        let mut indices = [0u8; PAIRS_MAX];
        let mut count = 0;
        for (index, state) in self.all().enumerate() {
            if state.has_lane_or_dial() || state.is_disabled {
                indices[count] = index as u8;
                count += 1;
            }
        }
        let indices = indices.into_iter().take(count);
        indices.filter_map(|index| self.pairs[usize::from(index)].as_ref())
    }

    /// The pairs that may be dialled once they are due, each with its *load*: the number of lanes
    /// and dials on its own port plus the number on the peer's.
    fn dialable(&self) -> impl Iterator<Item = (&PairState, usize)> {
        let busy = self.busy();
        let in_use = busy.clone().filter(|state| state.has_lane_or_dial());
        let free_lanes = LANES_MAX.saturating_sub(in_use.clone().count());
        let load = move |state: &PairState, end| {
            let others = in_use.clone();
            others.filter(|other| other.shares_port(state, end)).count()
        };
        // One lane is reserved for each physical port that has none, even while the port is down.
        let count_unused_ports = |end: usize| {
            let mut ports = 0u64;
            for state in self.all() {
                if state.is_announced && load(state, end) == 0 {
                    ports |= 1 << (state.physical_ports[end] % 64);
                }
            }
            ports.count_ones() as usize
        };
        let reserved_lanes = count_unused_ports(OWN).max(count_unused_ports(PEER));
        let candidates = self.all().filter(|state| state.is_dialable());
        candidates.filter_map(move |state| {
            // A dial through a router may take seconds to fail, so it blocks no direct dial.
            let is_blocked = busy.clone().any(|other| {
                other.is_sibling(state)
                    && (other.has_lane_or_is_disabled() || other.is_on_link || !state.is_on_link)
            });
            let loads = [OWN, PEER].map(|end| load(state, end));
            let has_unused_port = loads.contains(&0);
            // Two InfiniBand subnets are most likely two rails, with no router between them.
            let crosses_rails = state.pair.own.transport == TransportCode::INFINIBAND
                && !state.is_on_link
                && !state.has_connected;
            let is_worth_a_lane = if has_unused_port {
                free_lanes > 0
            } else {
                free_lanes > reserved_lanes && !crosses_rails
            };
            (!is_blocked && is_worth_a_lane).then_some((state, loads[OWN] + loads[PEER]))
        })
    }

    /// When [`Self::poll_dial`] will next return a pair.
    pub(super) fn dial_due(&self) -> Time {
        let find = || {
            let times = self.dialable().map(|(state, _)| state.dial_timer.due);
            times.min().unwrap_or(NEVER)
        };
        let due = self.cached_dial_due.get().unwrap_or_else(find);
        debug_assert_eq!(due, find());
        self.cached_dial_due.set(Some(due));
        due
    }

    /// Takes the pair to dial now. It prefers the lowest load, then a pair within one subnet, and
    /// then a pair that has had a lane.
    pub(super) fn poll_dial(&mut self, now: Time) -> Option<PortPair> {
        let (best, _) = self
            .dialable()
            .filter(|(state, _)| state.dial_timer.due <= now)
            .min_by_key(|&(state, load)| (load, !state.is_on_link, !state.has_connected))?;
        let pair = best.pair;
        self.get_mut(&pair)?.is_dialling = true;
        Some(pair)
    }

    /// Whether a pair's physical ports have no lane, and are not drained.
    pub(super) fn needs_lane(&self, pair: &PortPair) -> bool {
        self.get(pair).is_some_and(|state| !self.is_covered(state))
    }

    /// Shortens the delays of the pairs that once worked. Call when the peer is back or a channel
    /// waits for it, since the delays may have grown long in its absence.
    pub(super) fn reset_back_offs(&mut self, now: Time) {
        self.all_mut()
            .filter(|state| state.has_connected && state.is_failing())
            .for_each(|state| state.reset_back_off(now));
    }

    /// Ends a pair's dial. See [`PairState::back_off`] for `idle_ms`.
    pub(super) fn handle_dial_ended(
        &mut self,
        pair: &PortPair,
        now: Time,
        idle_ms: Time,
        error: Option<Error>,
    ) {
        if let Some(state) = self.get_mut(pair) {
            state.is_dialling = false;
            if state.lanes == 0 {
                state.error = error.or(state.error);
            }
            state.back_off(now, idle_ms);
        }
    }

    /// Counts a new lane. Returns when its probation ends, or `None` if the table has no room.
    pub(super) fn handle_lane_up(
        &mut self,
        pair: &PortPair,
        now: Time,
        dialled: bool,
    ) -> Option<Time> {
        let state = self.find_or_insert(pair, now)?;
        state.lanes += 1;
        state.has_connected = true;
        state.dials_first = dialled;
        state.trusted_at = now + Time::from(state.probation_ms);
        Some(state.trusted_at)
    }

    /// Resets the back-off of a pair whose lane works at a tick, and after a while its probation.
    pub(super) fn handle_lane_survived_tick(&mut self, pair: &PortPair, now: Time) {
        // Neither change affects a dial that is already timed, so the cache stays valid.
        let cached = self.cached_dial_due.get();
        if let Some(state) = self.get_mut(pair) {
            state.dial_timer.reset();
            if now >= state.trusted_at + PROBATION_RESET_MS {
                state.probation_ms = 0;
            }
        }
        self.cached_dial_due.set(cached);
    }

    /// Records the end of a lane, with an `error` if it failed. If this end has requested the end,
    /// it dials first.
    pub(super) fn handle_lane_down(
        &mut self,
        pair: &PortPair,
        now: Time,
        error: Option<Error>,
        is_requested: bool,
    ) {
        let Some(state) = self.get_mut(pair) else {
            return;
        };
        state.lanes = state.lanes.saturating_sub(1);
        state.dials_first |= is_requested;
        state.back_off(now, 0);
        if error.is_some() && state.lanes == 0 {
            state.error = error;
            state.failures = state.failures.saturating_add(1);
            state.probation_ms = (2 * state.probation_ms).clamp(PROBATION_MS, PROBATION_MAX_MS);
        }
        // Other addresses of the same ports must not evade the delay or the probation.
        let state = *state;
        for sibling in self.all_mut().filter(|other| other.is_sibling(&state)) {
            sibling.dials_first = state.dials_first;
            sibling.probation_ms = state.probation_ms;
            sibling.dial_timer.due = sibling.dial_timer.due.max(state.dial_timer.due);
        }
    }

    /// Drains a pair, or lets it be dialled again at once and without probation.
    pub(super) fn set_disabled(&mut self, pair: &PortPair, disabled: bool, now: Time) {
        let state = self.get_mut(pair);
        if let Some(state) = state.filter(|state| state.is_disabled != disabled) {
            state.is_disabled = disabled;
            state.dials_first = true;
            state.probation_ms = 0;
            state.reset_back_off(now);
        }
    }
}
