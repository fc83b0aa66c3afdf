// SPDX-License-Identifier: GPL-2.0

//! The pairs of ports between two nodes: which to dial and when, and how far to trust each.
//!
//! A port may have many addresses, so several pairs of addresses can stand for one pair of physical
//! ports. Those are *siblings*. Only one of them gets a lane, and they share their probation and the
//! admin's draining.

use super::dial_timer::DialTimer;
use super::ports::{Announcement, Pair, PortAddress, TransportCode, PORTS_MAX};
use super::set::LANES_MAX;
use super::{Error, Host, Time, NEVER};
use core::cell::Cell;

/// Every pair of announced ports, and those of lanes that came by other addresses.
pub const PAIRS_MAX: usize = PORTS_MAX * PORTS_MAX + LANES_MAX;
/// Room for two nodes with two ports each, which is all that most sessions ever need.
const PAIRS_FEW: usize = 5;
/// The longest between dials of a pair that has worked, and of one that may have no path.
const RETRY_MS: Time = 2_000;
const RETRY_UNREACHED_MS: Time = 30_000;
/// How long one end lets the other dial first.
const COURTESY_MS: Time = 3_000;
/// Probation after a first failure. Each further one doubles it, up to the longest.
const PROBATION_MS: u32 = 1_000;
const PROBATION_MAX_MS: u32 = 64_000;
/// A pair that has been trusted for this long starts afresh.
const FORGIVEN_MS: Time = 60_000;

/// What is known of a pair.
#[derive(Clone, Copy)]
pub struct Prospect {
    /// Names it for as long as its session remembers it. From 1 to [`PAIRS_MAX`].
    pub number: u32,
    /// Its ports.
    pub pair: Pair,
    /// It has had a lane.
    pub reached: bool,
    /// The admin has drained it.
    pub disabled: bool,
    /// Lanes that it has lost.
    pub failures: u32,
    /// Why it lost the latest, or could not get another.
    pub error: Option<Error>,
    /// When its lane is trusted.
    pub trusted_at: Time,
    /// Both nodes announce its ports, and both ports are active.
    listed: bool,
    active: bool,
    /// The numbers of this node's and the peer's physical port, or 0.
    physical: [u8; 2],
    /// No router lies between its addresses.
    on_link: bool,
    lanes: u8,
    dialling: bool,
    /// This end dials first.
    leads: bool,
    dial_timer: DialTimer,
    probation_ms: u32,
}

/// Indexes [`Prospect::physical`].
const OWN: usize = 0;
const PEER: usize = 1;

impl Prospect {
    fn shares_port(&self, other: &Self, end: usize) -> bool {
        let endpoint = |it: &Self| [it.pair.own, it.pair.peer][end];
        let physical = self.physical[end];
        (physical != 0 && physical == other.physical[end]) || endpoint(self) == endpoint(other)
    }

    /// A pair is its own sibling.
    fn is_sibling(&self, other: &Self) -> bool {
        self.shares_port(other, OWN) && self.shares_port(other, PEER)
    }

    /// Whether its physical ports need no other lane.
    fn is_settled(&self) -> bool {
        self.lanes > 0 || self.disabled
    }

    fn is_engaged(&self) -> bool {
        self.lanes > 0 || self.dialling
    }

    fn is_dialable(&self) -> bool {
        self.active && !self.disabled && !self.is_engaged()
    }

    fn put_off(&mut self, now: Time) {
        self.put_off_within(now, 0);
    }

    /// The wait may grow to `idle_ms`, if that is longer than usual.
    fn put_off_within(&mut self, now: Time, idle_ms: Time) {
        let longest = match self.reached {
            true => RETRY_MS,
            false => RETRY_UNREACHED_MS,
        };
        let courtesy = if self.leads { 0 } else { COURTESY_MS };
        self.dial_timer
            .back_off(now + courtesy, longest.max(idle_ms));
    }

    fn start_afresh(&mut self, now: Time) {
        self.dial_timer.reset();
        self.put_off(now);
    }
}

pub(super) struct Plan<H: Host> {
    /// Filled from the start.
    prospects: H::Block<Option<Prospect>>,
    /// A pair has been left out for want of memory.
    pub(super) is_incomplete: bool,
    seed: u32,
    /// [`Self::dial_due`], which every tick asks for, until a pair changes.
    known_due: Cell<Option<Time>>,
}

impl<H: Host> Plan<H> {
    pub(super) fn new(seed: u32) -> Result<Self, Error> {
        Ok(Self {
            prospects: H::block(PAIRS_FEW, || None)?,
            is_incomplete: false,
            seed,
            known_due: Cell::new(None),
        })
    }

    fn all(&self) -> impl Iterator<Item = &Prospect> {
        self.prospects.iter().map_while(Option::as_ref)
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut Prospect> {
        self.known_due.set(None);
        self.prospects.iter_mut().map_while(Option::as_mut)
    }

    /// Those that the admin is to see.
    pub(super) fn shown(&self) -> impl Iterator<Item = &Prospect> {
        self.all()
            .filter(|it| it.is_settled() || (it.listed && !self.has_settled_sibling(it)))
    }

    fn has_settled_sibling(&self, prospect: &Prospect) -> bool {
        self.all()
            .any(|it| it.is_settled() && it.is_sibling(prospect))
    }

    /// Whether the admin has drained a pair's physical ports.
    pub(super) fn is_disabled(&self, pair: &Pair) -> bool {
        let is_drained = |own| self.all().any(|it| it.disabled && it.is_sibling(own));
        self.get(pair).is_some_and(is_drained)
    }

    /// Whether one of this node's ports has a lane, or has been drained.
    pub(super) fn serves(&self, own: &PortAddress) -> bool {
        self.all()
            .any(|it| it.is_settled() && it.physical[OWN] == own.physical)
    }

    fn get(&self, pair: &Pair) -> Option<&Prospect> {
        self.all().find(|it| it.pair == *pair)
    }

    fn get_mut(&mut self, pair: &Pair) -> Option<&mut Prospect> {
        self.all_mut().find(|it| it.pair == *pair)
    }

    fn grow(&mut self) {
        let len = (4 * self.prospects.len()).min(PAIRS_MAX);
        if len > self.prospects.len() {
            let mut old = self.prospects.iter();
            match H::block(len, move || old.next().copied().flatten()) {
                Ok(prospects) => self.prospects = prospects,
                Err(_) => self.is_incomplete = true,
            }
        }
    }

    /// Finds or adds a pair. One whose port is gone is remembered for as long as there is room.
    fn enter(&mut self, pair: &Pair, now: Time) -> Option<&mut Prospect> {
        if self.get(pair).is_some() {
            return self.get_mut(pair);
        }
        if self.all().count() == self.prospects.len() {
            self.grow();
        }
        let is_spare = |it: &Prospect| !it.listed && !it.is_engaged();
        let free = self.prospects.iter().position(Option::is_none);
        let index = free.or_else(|| self.all().position(is_spare))?;
        let number = index as u32 + 1;
        self.known_due.set(None);
        Some(self.prospects[index].insert(Prospect {
            number,
            pair: *pair,
            reached: false,
            disabled: false,
            failures: 0,
            error: None,
            trusted_at: now,
            listed: false,
            active: false,
            physical: [0; 2],
            on_link: false,
            lanes: 0,
            dialling: false,
            leads: false,
            dial_timer: DialTimer::new(now, self.seed.wrapping_add(number << 8)),
            probation_ms: 0,
        }))
    }

    /// Pairs the ports of the two nodes anew. If it `leads`, this end dials new pairs first.
    pub(super) fn pair_up(&mut self, ends: [&Announcement; 2], leads: bool, now: Time) {
        for prospect in self.all_mut() {
            let found = [
                ends[0].find(&prospect.pair.own),
                ends[1].find(&prospect.pair.peer),
            ];
            prospect.physical = found.map(|it| it.map_or(0, |it| it.physical));
            prospect.listed &= found.iter().all(Option::is_some);
            prospect.active &=
                found.iter().all(|it| it.is_some_and(|it| it.active)) && ends[1].listens_on != 0;
        }
        for own in ends[0].ports() {
            for peer in ends[1]
                .ports()
                .iter()
                .filter(|it| own.endpoint.may_reach(&it.endpoint))
            {
                let pair = Pair {
                    own: own.endpoint,
                    peer: peer.endpoint,
                };
                let Some(prospect) = self.enter(&pair, now) else {
                    continue;
                };
                (prospect.listed, prospect.physical) = (true, [own.physical, peer.physical]);
                prospect.on_link = own.is_on_link(&peer.endpoint);
                if own.active && peer.active && ends[1].listens_on != 0 && !prospect.active {
                    (prospect.active, prospect.leads) = (true, leads || ends[0].listens_on == 0);
                    prospect.start_afresh(now);
                }
            }
        }
    }

    /// Whether a pair that has worked is about to be dialled.
    pub(super) fn has_hope(&self) -> bool {
        self.all().any(|it| it.reached && it.active && !it.disabled)
    }

    /// The pairs that have a lane, are being dialled or are drained. The others cannot crowd them.
    fn busy(&self) -> impl Iterator<Item = &Prospect> + Clone {
        let mut indices = [0u8; PAIRS_MAX];
        let found = (0..)
            .zip(self.all())
            .filter(|(_, it)| it.is_engaged() || it.disabled);
        let count = indices
            .iter_mut()
            .zip(found)
            .map(|(to, (index, _))| *to = index)
            .count();
        let indices = indices.into_iter().take(count);
        indices.filter_map(|index| self.prospects[usize::from(index)].as_ref())
    }

    /// The pairs that may be dialled once they are due, each with the number of lanes and dials that
    /// use either of its ports.
    fn dialable(&self) -> impl Iterator<Item = (&Prospect, usize)> {
        let busy = self.busy();
        let engaged = busy.clone().filter(|it| it.is_engaged());
        let load =
            move |of: &Prospect, end| engaged.clone().filter(|it| it.shares_port(of, end)).count();
        let room = LANES_MAX.saturating_sub(busy.clone().filter(|it| it.is_engaged()).count());
        // A port that has no lane keeps a place, even while it is down.
        let unserved = |end: usize| {
            let ports = self.all().filter(|it| it.listed && load(it, end) == 0);
            ports
                .fold(0u64, |set, it| set | (1 << (it.physical[end] % 64)))
                .count_ones() as usize
        };
        let kept = unserved(OWN).max(unserved(PEER));
        self.all()
            .filter(|it| it.is_dialable())
            .filter_map(move |prospect| {
                // A dial by way of a router may take seconds to fail, so it holds up no direct one.
                let holds_up = |it: &Prospect| it.is_settled() || it.on_link || !prospect.on_link;
                let has_sibling = busy
                    .clone()
                    .any(|it| it.is_sibling(prospect) && holds_up(it));
                let loads = [OWN, PEER].map(|end| load(prospect, end));
                // Two InfiniBand subnets are most likely two rails, with no router between them.
                let is_needless = prospect.pair.own.transport == TransportCode::INFINIBAND
                    && !prospect.on_link
                    && !prospect.reached
                    && !loads.contains(&0);
                let needed = if loads.contains(&0) { 0 } else { kept };
                (!has_sibling && room > needed && !is_needless)
                    .then_some((prospect, loads[OWN] + loads[PEER]))
            })
    }

    /// When [`Self::next_dial`] will have a pair.
    pub(super) fn dial_due(&self) -> Time {
        let find = || {
            let times = self.dialable().map(|(it, _)| it.dial_timer.due);
            times.min().unwrap_or(NEVER)
        };
        let due = self.known_due.get().unwrap_or_else(find);
        debug_assert_eq!(due, find());
        self.known_due.set(Some(due));
        due
    }

    /// The pair to dial now. Ports that have no lane yet go first.
    pub(super) fn next_dial(&mut self, now: Time) -> Option<Pair> {
        let due = self.dialable().filter(|(it, _)| it.dial_timer.due <= now);
        let best = due.min_by_key(|&(it, load)| (load, !it.on_link, !it.reached));
        let pair = best?.0.pair;
        self.get_mut(&pair)?.dialling = true;
        Some(pair)
    }

    /// Whether a pair's ports still lack a lane, and may have one.
    pub(super) fn lacks(&self, pair: &Pair) -> bool {
        self.get(pair)
            .is_some_and(|it| !self.has_settled_sibling(it))
    }

    pub(super) fn is_weary(&self, pair: &Pair) -> bool {
        self.get(pair).is_some_and(|it| it.dial_timer.is_failing())
    }

    pub(super) fn number_of(&self, pair: &Pair) -> Option<u32> {
        self.get(pair).map(|it| it.number)
    }

    /// The peer is back after an absence, in which the waits may have grown long.
    pub(super) fn hurry(&mut self, now: Time) {
        self.all_mut()
            .filter(|it| it.reached && it.dial_timer.is_failing())
            .for_each(|it| it.start_afresh(now));
    }

    /// `idle_ms` is the longest wait for a peer that nobody waits for.
    pub(super) fn dial_ended(
        &mut self,
        pair: &Pair,
        now: Time,
        idle_ms: Time,
        error: Option<Error>,
    ) {
        if let Some(prospect) = self.get_mut(pair) {
            prospect.dialling = false;
            prospect.error = error.filter(|_| prospect.lanes == 0).or(prospect.error);
            prospect.put_off_within(now, idle_ms);
        }
    }

    /// A lane stands. Returns when it may be trusted.
    pub(super) fn lane_up(&mut self, pair: &Pair, now: Time, dialled: bool) -> Option<Time> {
        let prospect = self.enter(pair, now)?;
        prospect.lanes += 1;
        (prospect.reached, prospect.leads) = (true, dialled);
        prospect.trusted_at = now + Time::from(prospect.probation_ms);
        Some(prospect.trusted_at)
    }

    /// A lane has lasted until a tick.
    pub(super) fn lane_lasts(&mut self, pair: &Pair, now: Time) {
        // This only shortens later waits.
        let known_due = self.known_due.get();
        if let Some(prospect) = self.get_mut(pair) {
            prospect.dial_timer.reset();
            if now >= prospect.trusted_at + FORGIVEN_MS {
                prospect.probation_ms = 0;
            }
        }
        self.known_due.set(known_due);
    }

    /// A lane is down, with an `error` if it failed. If it was `asked` for, this end dials first.
    pub(super) fn lane_down(&mut self, pair: &Pair, now: Time, error: Option<Error>, asked: bool) {
        let Some(prospect) = self.get_mut(pair) else {
            return;
        };
        prospect.lanes = prospect.lanes.saturating_sub(1);
        prospect.leads |= asked;
        prospect.put_off(now);
        if error.is_some() && prospect.lanes == 0 {
            prospect.error = error;
            prospect.failures = prospect.failures.saturating_add(1);
            prospect.probation_ms =
                (2 * prospect.probation_ms).clamp(PROBATION_MS, PROBATION_MAX_MS);
        }
        let record = *prospect;
        for sibling in self.all_mut().filter(|it| it.is_sibling(&record)) {
            (sibling.leads, sibling.probation_ms) = (record.leads, record.probation_ms);
            sibling.dial_timer.due = sibling.dial_timer.due.max(record.dial_timer.due);
        }
    }

    /// Drains a pair, or lets it connect again with a clean record.
    pub(super) fn set_disabled(&mut self, pair: &Pair, disabled: bool, now: Time) {
        if let Some(prospect) = self.get_mut(pair).filter(|it| it.disabled != disabled) {
            (prospect.disabled, prospect.leads, prospect.probation_ms) = (disabled, true, 0);
            prospect.start_afresh(now);
        }
    }
}
