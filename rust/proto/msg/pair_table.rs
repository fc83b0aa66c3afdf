// SPDX-License-Identifier: GPL-2.0

//! The pairs of ports between two nodes: which to dial and when, and how far to trust each.
//!
//! A port may have many addresses, so several pairs of addresses can stand for one pair of physical
//! ports. Those are *siblings*. Only one of them gets a lane, and they share their probation and the
//! admin's draining.

use super::dial_timer::DialTimer;
use super::ports::{Announcement, PortAddress, PortPair, TransportCode, PORTS_MAX};
use super::set::LANES_MAX;
use super::{Error, Host, Time, NEVER};
use core::cell::Cell;

/// Every pair of announced ports, and those of lanes that came by other addresses.
pub const PAIRS_MAX: usize = PORTS_MAX * PORTS_MAX + LANES_MAX;
/// Room for two nodes with two ports each, which is all that most sessions ever need.
const PAIRS_INITIAL: usize = 5;
/// The longest between dials of a pair that has worked, and of one that may have no path.
const RETRY_MS: Time = 2_000;
const RETRY_UNREACHED_MS: Time = 30_000;
/// How long one end lets the other dial first.
const DIAL_DEFER_MS: Time = 3_000;
/// Probation after a first failure. Each further one doubles it, up to the longest.
const PROBATION_MS: u32 = 1_000;
const PROBATION_MAX_MS: u32 = 64_000;
/// A pair that has been trusted for this long starts afresh.
const PROBATION_RESET_MS: Time = 60_000;

/// What is known of a pair.
#[derive(Clone, Copy)]
pub struct PairState {
    /// Names it for as long as its session remembers it. From 1 to [`PAIRS_MAX`].
    pub number: u32,
    /// Its ports.
    pub pair: PortPair,
    /// It has had a lane.
    pub has_connected: bool,
    /// The admin has drained it.
    pub is_disabled: bool,
    /// Lanes that it has lost.
    pub failures: u32,
    /// Why it lost the latest, or could not get another.
    pub error: Option<Error>,
    /// When its lane is trusted.
    pub trusted_at: Time,
    /// Both nodes announce its ports, and both ports are active.
    is_announced: bool,
    is_active: bool,
    /// The numbers of this node's and the peer's physical port, or 0.
    physical_ports: [u8; 2],
    /// No router lies between its addresses.
    is_on_link: bool,
    lanes: u8,
    is_dialling: bool,
    /// This end dials first.
    dials_first: bool,
    dial_timer: DialTimer,
    probation_ms: u32,
}

/// Indexes [`PairState::physical_ports`].
const OWN: usize = 0;
const PEER: usize = 1;

impl PairState {
    fn shares_port(&self, other: &Self, end: usize) -> bool {
        let endpoint = |it: &Self| [it.pair.own, it.pair.peer][end];
        let physical = self.physical_ports[end];
        (physical != 0 && physical == other.physical_ports[end])
            || endpoint(self) == endpoint(other)
    }

    /// A pair is its own sibling.
    fn is_sibling(&self, other: &Self) -> bool {
        self.shares_port(other, OWN) && self.shares_port(other, PEER)
    }

    /// Whether its physical ports need no other lane.
    fn has_lane_or_is_disabled(&self) -> bool {
        self.lanes > 0 || self.is_disabled
    }

    fn has_lane_or_dial(&self) -> bool {
        self.lanes > 0 || self.is_dialling
    }

    fn is_dialable(&self) -> bool {
        self.is_active && !self.is_disabled && !self.has_lane_or_dial()
    }

    fn back_off(&mut self, now: Time) {
        self.back_off_up_to(now, 0);
    }

    /// The wait may grow to `idle_ms`, if that is longer than usual.
    fn back_off_up_to(&mut self, now: Time, idle_ms: Time) {
        let longest = match self.has_connected {
            true => RETRY_MS,
            false => RETRY_UNREACHED_MS,
        };
        let defer_ms = if self.dials_first { 0 } else { DIAL_DEFER_MS };
        self.dial_timer
            .back_off(now + defer_ms, longest.max(idle_ms));
    }

    fn reset_back_off(&mut self, now: Time) {
        self.dial_timer.reset();
        self.back_off(now);
    }
}

pub(super) struct PairTable<H: Host> {
    /// Filled from the start.
    pairs: H::Block<Option<PairState>>,
    /// A pair has been left out for want of memory.
    pub(super) is_incomplete: bool,
    seed: u32,
    /// [`Self::dial_due`], which every tick asks for, until a pair changes.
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

    /// Those that the admin is to see.
    pub(super) fn visible(&self) -> impl Iterator<Item = &PairState> {
        self.all()
            .filter(|it| it.has_lane_or_is_disabled() || (it.is_announced && !self.is_covered(it)))
    }

    fn is_covered(&self, state: &PairState) -> bool {
        self.all()
            .any(|it| it.has_lane_or_is_disabled() && it.is_sibling(state))
    }

    /// Whether the admin has drained a pair's physical ports.
    pub(super) fn is_disabled(&self, pair: &PortPair) -> bool {
        let is_drained = |own| self.all().any(|it| it.is_disabled && it.is_sibling(own));
        self.get(pair).is_some_and(is_drained)
    }

    /// Whether one of this node's ports has a lane, or has been drained.
    pub(super) fn covers_port(&self, own: &PortAddress) -> bool {
        self.all()
            .any(|it| it.has_lane_or_is_disabled() && it.physical_ports[OWN] == own.physical_port)
    }

    fn get(&self, pair: &PortPair) -> Option<&PairState> {
        self.all().find(|it| it.pair == *pair)
    }

    fn get_mut(&mut self, pair: &PortPair) -> Option<&mut PairState> {
        self.all_mut().find(|it| it.pair == *pair)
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

    /// Finds or adds a pair. One whose port is gone is remembered for as long as there is room.
    fn find_or_insert(&mut self, pair: &PortPair, now: Time) -> Option<&mut PairState> {
        if self.get(pair).is_some() {
            return self.get_mut(pair);
        }
        if self.all().count() == self.pairs.len() {
            self.grow();
        }
        let is_spare = |it: &PairState| !it.is_announced && !it.has_lane_or_dial();
        let free = self.pairs.iter().position(Option::is_none);
        let index = free.or_else(|| self.all().position(is_spare))?;
        let number = index as u32 + 1;
        self.cached_dial_due.set(None);
        Some(self.pairs[index].insert(PairState {
            number,
            pair: *pair,
            has_connected: false,
            is_disabled: false,
            failures: 0,
            error: None,
            trusted_at: now,
            is_announced: false,
            is_active: false,
            physical_ports: [0; 2],
            is_on_link: false,
            lanes: 0,
            is_dialling: false,
            dials_first: false,
            dial_timer: DialTimer::new(now, self.seed.wrapping_add(number << 8)),
            probation_ms: 0,
        }))
    }

    /// Pairs the ports of the two nodes anew. If it `dials_first`, this end dials new pairs first.
    pub(super) fn update_from_ports(&mut self, ends: [&Announcement; 2], leads: bool, now: Time) {
        for state in self.all_mut() {
            let found = [
                ends[0].find(&state.pair.own),
                ends[1].find(&state.pair.peer),
            ];
            state.physical_ports = found.map(|it| it.map_or(0, |it| it.physical_port));
            state.is_announced &= found.iter().all(Option::is_some);
            state.is_active &=
                found.iter().all(|it| it.is_some_and(|it| it.active)) && ends[1].listens_on != 0;
        }
        for own in ends[0].ports() {
            for peer in ends[1]
                .ports()
                .iter()
                .filter(|it| own.endpoint.may_reach(&it.endpoint))
            {
                let pair = PortPair {
                    own: own.endpoint,
                    peer: peer.endpoint,
                };
                let Some(state) = self.find_or_insert(&pair, now) else {
                    continue;
                };
                (state.is_announced, state.physical_ports) =
                    (true, [own.physical_port, peer.physical_port]);
                state.is_on_link = own.is_on_link(&peer.endpoint);
                if own.active && peer.active && ends[1].listens_on != 0 && !state.is_active {
                    (state.is_active, state.dials_first) = (true, leads || ends[0].listens_on == 0);
                    state.reset_back_off(now);
                }
            }
        }
    }

    /// Whether a pair that has worked is about to be dialled.
    pub(super) fn has_pair_to_redial(&self) -> bool {
        self.all()
            .any(|it| it.has_connected && it.is_active && !it.is_disabled)
    }

    /// The pairs that have a lane, are being dialled or are drained. The others cannot crowd them.
    fn busy(&self) -> impl Iterator<Item = &PairState> + Clone {
        let mut indices = [0u8; PAIRS_MAX];
        let found = (0..)
            .zip(self.all())
            .filter(|(_, it)| it.has_lane_or_dial() || it.is_disabled);
        let count = indices
            .iter_mut()
            .zip(found)
            .map(|(to, (index, _))| *to = index)
            .count();
        let indices = indices.into_iter().take(count);
        indices.filter_map(|index| self.pairs[usize::from(index)].as_ref())
    }

    /// The pairs that may be dialled once they are due, each with the number of lanes and dials that
    /// use either of its ports.
    fn dialable(&self) -> impl Iterator<Item = (&PairState, usize)> {
        let busy = self.busy();
        let engaged = busy.clone().filter(|it| it.has_lane_or_dial());
        let load =
            move |of: &PairState, end| engaged.clone().filter(|it| it.shares_port(of, end)).count();
        let room =
            LANES_MAX.saturating_sub(busy.clone().filter(|it| it.has_lane_or_dial()).count());
        // A port that has no lane keeps a place, even while it is down.
        let unserved = |end: usize| {
            let ports = self
                .all()
                .filter(|it| it.is_announced && load(it, end) == 0);
            ports
                .fold(0u64, |set, it| set | (1 << (it.physical_ports[end] % 64)))
                .count_ones() as usize
        };
        let kept = unserved(OWN).max(unserved(PEER));
        self.all()
            .filter(|it| it.is_dialable())
            .filter_map(move |state| {
                // A dial by way of a router may take seconds to fail, so it holds up no direct one.
                let holds_up = |it: &PairState| {
                    it.has_lane_or_is_disabled() || it.is_on_link || !state.is_on_link
                };
                let has_sibling = busy.clone().any(|it| it.is_sibling(state) && holds_up(it));
                let loads = [OWN, PEER].map(|end| load(state, end));
                // Two InfiniBand subnets are most likely two rails, with no router between them.
                let is_needless = state.pair.own.transport == TransportCode::INFINIBAND
                    && !state.is_on_link
                    && !state.has_connected
                    && !loads.contains(&0);
                let needed = if loads.contains(&0) { 0 } else { kept };
                (!has_sibling && room > needed && !is_needless)
                    .then_some((state, loads[OWN] + loads[PEER]))
            })
    }

    /// When [`Self::poll_dial`] will have a pair.
    pub(super) fn dial_due(&self) -> Time {
        let find = || {
            let times = self.dialable().map(|(it, _)| it.dial_timer.due);
            times.min().unwrap_or(NEVER)
        };
        let due = self.cached_dial_due.get().unwrap_or_else(find);
        debug_assert_eq!(due, find());
        self.cached_dial_due.set(Some(due));
        due
    }

    /// The pair to dial now. Ports that have no lane yet go first.
    pub(super) fn poll_dial(&mut self, now: Time) -> Option<PortPair> {
        let due = self.dialable().filter(|(it, _)| it.dial_timer.due <= now);
        let best = due.min_by_key(|&(it, load)| (load, !it.is_on_link, !it.has_connected));
        let pair = best?.0.pair;
        self.get_mut(&pair)?.is_dialling = true;
        Some(pair)
    }

    /// Whether a pair's ports still lack a lane, and may have one.
    pub(super) fn needs_lane(&self, pair: &PortPair) -> bool {
        self.get(pair).is_some_and(|it| !self.is_covered(it))
    }

    pub(super) fn is_failing(&self, pair: &PortPair) -> bool {
        self.get(pair).is_some_and(|it| it.dial_timer.is_failing())
    }

    pub(super) fn number_of(&self, pair: &PortPair) -> Option<u32> {
        self.get(pair).map(|it| it.number)
    }

    /// The peer is back after an absence, in which the waits may have grown long.
    pub(super) fn reset_back_offs(&mut self, now: Time) {
        self.all_mut()
            .filter(|it| it.has_connected && it.dial_timer.is_failing())
            .for_each(|it| it.reset_back_off(now));
    }

    /// `idle_ms` is the longest wait for a peer that nobody waits for.
    pub(super) fn on_dial_ended(
        &mut self,
        pair: &PortPair,
        now: Time,
        idle_ms: Time,
        error: Option<Error>,
    ) {
        if let Some(state) = self.get_mut(pair) {
            state.is_dialling = false;
            state.error = error.filter(|_| state.lanes == 0).or(state.error);
            state.back_off_up_to(now, idle_ms);
        }
    }

    /// A lane stands. Returns when it may be trusted.
    pub(super) fn on_lane_up(&mut self, pair: &PortPair, now: Time, dialled: bool) -> Option<Time> {
        let state = self.find_or_insert(pair, now)?;
        state.lanes += 1;
        (state.has_connected, state.dials_first) = (true, dialled);
        state.trusted_at = now + Time::from(state.probation_ms);
        Some(state.trusted_at)
    }

    /// A lane has lasted until a tick.
    pub(super) fn on_lane_survived_tick(&mut self, pair: &PortPair, now: Time) {
        // This only shortens later waits.
        let known_due = self.cached_dial_due.get();
        if let Some(state) = self.get_mut(pair) {
            state.dial_timer.reset();
            if now >= state.trusted_at + PROBATION_RESET_MS {
                state.probation_ms = 0;
            }
        }
        self.cached_dial_due.set(known_due);
    }

    /// A lane is down, with an `error` if it failed. If it was `asked` for, this end dials first.
    pub(super) fn on_lane_down(
        &mut self,
        pair: &PortPair,
        now: Time,
        error: Option<Error>,
        asked: bool,
    ) {
        let Some(state) = self.get_mut(pair) else {
            return;
        };
        state.lanes = state.lanes.saturating_sub(1);
        state.dials_first |= asked;
        state.back_off(now);
        if error.is_some() && state.lanes == 0 {
            state.error = error;
            state.failures = state.failures.saturating_add(1);
            state.probation_ms = (2 * state.probation_ms).clamp(PROBATION_MS, PROBATION_MAX_MS);
        }
        let record = *state;
        for sibling in self.all_mut().filter(|it| it.is_sibling(&record)) {
            (sibling.dials_first, sibling.probation_ms) = (record.dials_first, record.probation_ms);
            sibling.dial_timer.due = sibling.dial_timer.due.max(record.dial_timer.due);
        }
    }

    /// Drains a pair, or lets it connect again with a clean record.
    pub(super) fn set_disabled(&mut self, pair: &PortPair, disabled: bool, now: Time) {
        if let Some(state) = self.get_mut(pair).filter(|it| it.is_disabled != disabled) {
            (state.is_disabled, state.dials_first, state.probation_ms) = (disabled, true, 0);
            state.reset_back_off(now);
        }
    }
}
