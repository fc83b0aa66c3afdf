// SPDX-License-Identifier: GPL-2.0

//! The pairs of ports between two nodes: which to dial and when, and how far to trust each.

use super::backoff::Backoff;
use super::lane_set::LANES_MAX;
use super::ports::{Announcement, Endpoint, PORTS_MAX};
use super::{Error, Host, Time, NEVER};

/// Every pair of announced ports, and those of lanes that came by other addresses.
pub const PAIRS_MAX: usize = PORTS_MAX * PORTS_MAX + LANES_MAX;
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

/// The two ends of a lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pair {
    /// This node's.
    pub own: Endpoint,
    /// The peer's.
    pub peer: Endpoint,
}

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
    lanes: u8,
    dialling: bool,
    /// This end dials first.
    leads: bool,
    backoff: Backoff,
    probation_ms: u32,
}

impl Prospect {
    fn is_engaged(&self) -> bool {
        self.lanes > 0 || self.dialling
    }

    fn is_dialable(&self) -> bool {
        self.active && !self.disabled && !self.is_engaged()
    }

    fn put_off(&mut self, now: Time) {
        let longest = match self.reached {
            true => RETRY_MS,
            false => RETRY_UNREACHED_MS,
        };
        let courtesy = if self.leads { 0 } else { COURTESY_MS };
        self.backoff.put_off(now + courtesy, longest);
    }

    fn start_afresh(&mut self, now: Time) {
        self.backoff.forgive();
        self.put_off(now);
    }
}

pub(super) struct Plan<H: Host> {
    /// Filled from the start.
    prospects: H::Array<Option<Prospect>>,
    seed: u32,
}

impl<H: Host> Plan<H> {
    pub(super) fn new(seed: u32) -> Result<Self, Error> {
        Ok(Self {
            prospects: H::array(PAIRS_MAX, || None)?,
            seed,
        })
    }

    fn all(&self) -> impl Iterator<Item = &Prospect> {
        self.prospects.iter().map_while(Option::as_ref)
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut Prospect> {
        self.prospects.iter_mut().map_while(Option::as_mut)
    }

    /// Those that the admin is to see.
    pub(super) fn shown(&self) -> impl Iterator<Item = &Prospect> {
        self.all()
            .filter(|it| it.listed || it.disabled || it.lanes > 0)
    }

    pub(super) fn get(&self, pair: &Pair) -> Option<&Prospect> {
        self.all().find(|it| it.pair == *pair)
    }

    fn get_mut(&mut self, pair: &Pair) -> Option<&mut Prospect> {
        self.all_mut().find(|it| it.pair == *pair)
    }

    /// Finds or adds a pair. One whose port is gone is remembered for as long as there is room.
    fn enter(&mut self, pair: &Pair, now: Time) -> Option<&mut Prospect> {
        if self.get(pair).is_some() {
            return self.get_mut(pair);
        }
        let is_spare = |it: &Prospect| !it.listed && !it.is_engaged();
        let free = self.prospects.iter().position(Option::is_none);
        let index = free.or_else(|| self.all().position(is_spare))?;
        let number = index as u32 + 1;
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
            lanes: 0,
            dialling: false,
            leads: false,
            backoff: Backoff::new(now, self.seed.wrapping_add(number << 8)),
            probation_ms: 0,
        }))
    }

    /// Pairs the ports of the two nodes anew. If it `leads`, this end dials new pairs first.
    pub(super) fn pair_up(&mut self, ends: [&Announcement; 2], leads: bool, now: Time) {
        let state = |of: &Announcement, endpoint: &Endpoint| {
            let found = of.ports().iter().find(|(it, _)| it == endpoint);
            found.map(|&(_, active)| active)
        };
        for prospect in self.all_mut() {
            let both = state(ends[0], &prospect.pair.own).zip(state(ends[1], &prospect.pair.peer));
            prospect.listed &= both.is_some();
            prospect.active &= both == Some((true, true)) && ends[1].listens_on != 0;
        }
        for &(own, own_active) in ends[0].ports() {
            for &(peer, peer_active) in ends[1].ports().iter().filter(|it| own.may_reach(&it.0)) {
                let Some(prospect) = self.enter(&Pair { own, peer }, now) else {
                    continue;
                };
                prospect.listed = true;
                if own_active && peer_active && ends[1].listens_on != 0 && !prospect.active {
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

    /// The pair to dial now, or else when to ask again. Ports that have no lane yet go first.
    pub(super) fn next_dial(&mut self, now: Time) -> Result<Pair, Time> {
        let engaged = || self.all().filter(|it| it.is_engaged());
        if engaged().count() >= LANES_MAX {
            return Err(NEVER);
        }
        let load = |pair: &Pair| -> usize {
            let shared =
                |it: &Pair| usize::from(it.own == pair.own) + usize::from(it.peer == pair.peer);
            engaged().map(|it| shared(&it.pair)).sum()
        };
        let dialable = || self.all().filter(|it| it.is_dialable());
        let due = dialable().filter(|it| it.backoff.due <= now);
        let Some(pair) = due.map(|it| it.pair).min_by_key(load) else {
            return Err(dialable().map(|it| it.backoff.due).min().unwrap_or(NEVER));
        };
        self.get_mut(&pair).ok_or(NEVER)?.dialling = true;
        Ok(pair)
    }

    /// Whether a pair still lacks a lane, and may have one.
    pub(super) fn lacks(&self, pair: &Pair) -> bool {
        self.get(pair)
            .is_some_and(|it| it.lanes == 0 && !it.disabled)
    }

    pub(super) fn dial_ended(&mut self, pair: &Pair, now: Time, error: Option<Error>) {
        if let Some(prospect) = self.get_mut(pair) {
            prospect.dialling = false;
            prospect.error = error.filter(|_| prospect.lanes == 0).or(prospect.error);
            prospect.put_off(now);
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
        if let Some(prospect) = self.get_mut(pair) {
            prospect.backoff.forgive();
            if now >= prospect.trusted_at + FORGIVEN_MS {
                prospect.probation_ms = 0;
            }
        }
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
    }

    /// Drains a pair, or lets it connect again with a clean record.
    pub(super) fn set_disabled(&mut self, pair: &Pair, disabled: bool, now: Time) {
        if let Some(prospect) = self.get_mut(pair).filter(|it| it.disabled != disabled) {
            (prospect.disabled, prospect.leads, prospect.probation_ms) = (disabled, true, 0);
            prospect.start_afresh(now);
        }
    }
}
