// SPDX-License-Identifier: GPL-2.0

//! Vetting a cached path before a stock ULP gets it.
//!
//! Such a ULP never reports a failure, and recovers by asking again, if at all. So each time the
//! destination has to confirm the path, which shows that the LIDs, the P_Key and the SL still work.
//! If it does not, the SA is asked. The entry stays meanwhile, since a destination that is briefly
//! out of reach must not cost a path while the SA is away.
//!
//! Only the SA knows whether the MTU, the rate and the choice of SL still hold. It is asked when a
//! ULP comes back for a path that it has had.

use super::{
    flights::{Flight, Stage},
    Engine,
};
use crate::{
    os::{task::cond_resched, time::now_ms},
    path::{
        entry::{Entry, Finding, Node, GIVEN_AT, GIVEN_TO_STOCK, UNCONFIRMED},
        port::Trait,
        walk::Hearsay,
        Service,
    },
    proto::path::{key::Key, pace::Silence},
    rdma::PathDetails,
    settings, stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, rcu, Arc},
};

/// How far a waiter has come.
#[derive(Default)]
pub(super) struct Vetting {
    /// The path that it would get.
    pub(super) candidate: Option<PathDetails>,
    /// Whether the destination has confirmed that path, once it is known.
    is_confirmed: Option<bool>,
    /// Until then it waits for the SA, though it has a candidate.
    recheck_ends: u64,
}

impl Vetting {
    /// The waiter has to wait again, and a confirmation is good only at once.
    pub(super) fn resume(&mut self) {
        self.is_confirmed.take_if(|is_confirmed| *is_confirmed);
    }
}

fn with_node<R>(service: &Service, key: &Key, f: impl FnOnce(&Node) -> R) -> Option<R> {
    let guard = rcu::read_lock();
    service.readable.0.cache.get(key, &guard).map(f)
}

/// A stock ULP gets the path in `node`.
pub(super) fn note_given(node: &Node) {
    let flags = node.flags.load(Relaxed);
    if flags & GIVEN_TO_STOCK == 0 {
        let given = GIVEN_TO_STOCK | now_ms() as u32 & GIVEN_AT;
        node.flags.store(flags | given, Relaxed);
    }
}

pub(super) fn may_be_rechecked(entry: &Entry, now: u64) -> bool {
    entry.asked.time() + u64::from(settings::PATH_RECHECK_MS.get()) <= now
}

/// Whether a ULP that asks for the path in `node` may have seen it fail. A burst of connections,
/// as at a job's start, is no sign of that.
fn is_asked_again(node: &Node, is_kept: bool, now: u64) -> bool {
    let flags = node.flags.load(Relaxed);
    let since_given = (now as u32).wrapping_sub(flags & GIVEN_AT);
    flags & GIVEN_TO_STOCK != 0
        && may_be_rechecked(&node.value, now)
        && (is_kept || since_given >= settings::PATH_RECHECK_MS.get())
}

impl Engine {
    /// The flight that the waiter `id` has to wait for before it gets `path`, if any.
    pub(super) fn vet(&mut self, service: &Arc<Service>, id: u64, path: &Hearsay) -> Option<Key> {
        let (key, now) = (path.key, now_ms());
        let vetting = &mut self.waiters.get_mut(&id)?.vetting;
        let previous = vetting.candidate.replace(path.details);
        if previous != Some(path.details) {
            vetting.is_confirmed = None;
        }
        match vetting.is_confirmed {
            Some(true) => {
                with_node(service, &key, note_given);
                return None;
            }
            Some(false) => return Some(key),
            None => {}
        }
        if previous.is_none() {
            self.recheck(service, id, &key, now);
        }
        let is_rechecking = self
            .waiters
            .get(&id)
            .is_some_and(|it| now < it.vetting.recheck_ends);
        let station = key.sa_port().and_then(|serial| self.station(serial));
        let (is_silent, is_away) = station.map_or((true, true), |it| {
            (it.port.is_silent(), it.port.has(Trait::Away))
        });
        if is_rechecking && !is_away {
            return Some(key);
        }
        // A destination that never answers must not delay every query. It is still asked, in case
        // it has only been away, and if that cannot be done the SA's answer is enough.
        let has_failed = |node: &Node| node.flags.load(Relaxed) & UNCONFIRMED != 0;
        if !is_silent && with_node(service, &key, has_failed) == Some(true) {
            if self.flights.get(&key.confirmation()).is_none() {
                let mut flight = Flight::new(&key, true);
                flight.details = Some(path.details);
                let _ = self.launch(
                    &key.confirmation(),
                    flight,
                    &service.readable.0.root.account,
                );
            }
            return Some(key);
        }
        Some(key.confirmation())
    }

    /// Has the SA check a path that is asked for again. A ULP that would keep the path waits for
    /// that, as it would without Ferry. Other checks have nobody waiting, and go by the budget.
    fn recheck(&mut self, service: &Arc<Service>, id: u64, key: &Key, now: u64) -> Option<()> {
        let is_kept = self.waiters.get(&id)?.question()?.query.is_kept();
        with_node(service, key, |node| is_asked_again(node, is_kept, now)).filter(|&it| it)?;
        let index = self
            .stations
            .iter()
            .position(|it| key.sa_port() == Some(it.port.serial) && it.has_sa())?;
        if !is_kept {
            self.stations[index].recheck = Some(*key);
            let next = self.renew(service, index);
            self.alarm.set(next);
            return Some(());
        }
        if self.flights.get(key).is_none() {
            self.launch(
                key,
                Flight::new(key, true),
                &service.readable.0.root.account,
            )
            .ok()?;
            stats::PATH_REFRESHED.inc();
        }
        // Half of the caller's time is left for the confirmation.
        let waiter = self.waiters.get_mut(&id)?;
        let end = now + Silence::AWAY_AFTER_MS.min(waiter.deadline.saturating_sub(now) / 2);
        (waiter.vetting.recheck_ends, waiter.next_walk) = (end, end);
        Some(())
    }

    pub(super) fn send_confirmations(&mut self, service: &Arc<Service>) {
        for index in 0..self.stations.len() {
            while let Some(key) = self.stations[index].dequeue_confirmation() {
                let Some(flight) = self.flight_at(&key, Stage::Queued) else {
                    continue;
                };
                let sent = match (flight.details, self.stations[index].confirmer()) {
                    (Some(details), Some(confirmer)) => confirmer.ask(&key, details),
                    _ => Err(ENETDOWN),
                };
                match sent {
                    Err(error) if error != ENOMEM => self.land_confirmation(service, &key, false),
                    _ => self.enter(&key, Stage::Sent, sent),
                }
            }
        }
    }

    pub(super) fn take_confirmations(&mut self, service: &Arc<Service>) {
        for index in 0..self.stations.len() {
            while let Some((key, is_confirmed)) =
                self.stations[index].confirmer().and_then(|it| it.poll())
            {
                self.land_confirmation(service, &key, is_confirmed);
            }
        }
    }

    fn land_confirmation(&mut self, service: &Arc<Service>, key: &Key, is_confirmed: bool) {
        let Some(flight) = self.remove_flight(key) else {
            return;
        };
        match is_confirmed {
            true => stats::PATH_CONFIRMED.inc(),
            false => stats::PATH_UNCONFIRMED.inc(),
        }
        with_node(service, &key.to_confirm(), |node| {
            if Some(node.value.finding) == flight.details.map(Finding::InfiniBand) {
                let flags = node.flags.load(Relaxed) & !UNCONFIRMED;
                let failed = if is_confirmed { 0 } else { UNCONFIRMED };
                node.flags.store(flags | failed, Relaxed);
            }
        });
        for id in flight.waiters {
            let waiter = self.waiters.get_mut(&id);
            let Some(waiter) = waiter.filter(|it| it.waits_for == Some(*key)) else {
                continue;
            };
            waiter.waits_for = None;
            // The cache may have had another path when the flight started.
            if waiter.vetting.candidate == flight.details {
                waiter.vetting.is_confirmed = Some(is_confirmed);
            }
            self.advance(service, id);
            cond_resched();
        }
    }
}
