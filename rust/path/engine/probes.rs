// SPDX-License-Identifier: GPL-2.0

//! Flights that are with the routing and neighbour tables.
//!
//! A probe whose next hop is known ends within microseconds. One that has to solicit its neighbour
//! takes three seconds if that is dead, and has a place in the kernel's neighbour table meanwhile.
//! So those are paced, and hold up no others. A neighbour that answers gives its turn back, so only
//! dead ones feel the pace.

use super::{
    flights::{trace_flight, Stage},
    Engine,
};
use crate::{
    os::{
        fair_queue::FairQueue, net::NetId, task::cond_resched, time::now_ms, trace_path as trace,
    },
    path::{
        probe::{Probe, Progress},
        Service, Source,
    },
    proto::path::{key::Key, pace::Budget},
};
use kernel::{prelude::*, sync::Arc};

/// Probes at once that solicit nobody. Each has an rdma_cm id.
const QUICK_MAX: usize = 256;
/// For the initial namespace, and for all others together. Each then has at most 256 entries of the
/// neighbour table, whose default size is 1,024.
const SOLICITS_PER_SECOND: u32 = 64;

/// Of one round of a [`Line`].
const TURNS: u8 = 7;

struct Running {
    key: Key,
    probe: Probe,
    /// The line whose budget has paid for soliciting.
    line: Option<usize>,
}

/// Flights that wait to solicit a neighbour.
#[derive(Default)]
struct Line {
    budget: Budget<1000>,
    awaited: FairQueue<Key>,
    background: FairQueue<Key>,
    turns: u8,
}

impl Line {
    /// Every other turn goes to the newest, so that a live neighbour need not wait for all the dead
    /// ones that were asked for before it. The background keeps one turn in seven.
    fn pop(&mut self) -> Option<Key> {
        self.turns = (self.turns + 1) % TURNS;
        match self.turns {
            0 => self.background.pop().or_else(|| self.awaited.pop()),
            turn if turn % 2 == 0 => self.awaited.pop().or_else(|| self.background.pop()),
            _ => self.awaited.pop_newest().or_else(|| self.background.pop()),
        }
    }
}

#[derive(Default)]
pub(super) struct Probes {
    running: KVec<Running>,
    /// Flights whose route has yet to be looked up.
    unrouted: FairQueue<Key>,
    /// The initial namespace's, and that of all others.
    lines: [Line; 2],
}

impl Probes {
    pub(super) fn enqueue(&mut self, asker: NetId, key: &Key) -> Result {
        self.unrouted.push(asker, *key)
    }
}

impl Engine {
    /// Has a flight wait for its turn to solicit. An earlier place in a queue does no harm.
    pub(super) fn pace(&mut self, key: &Key) {
        let Some(flight) = self.flights.get(key) else {
            return;
        };
        let line = &mut self.probes.lines[usize::from(flight.asker() != NetId::initial())];
        let queue = if flight.is_in_background {
            &mut line.background
        } else {
            &mut line.awaited
        };
        let queued = queue.push(flight.asker(), *key);
        self.enter(key, Stage::Paced, queued);
    }

    pub(super) fn start_probes(&mut self, service: &Arc<Service>) {
        let quick = self
            .probes
            .running
            .iter()
            .filter(|it| it.line.is_none())
            .count();
        for _ in quick..QUICK_MAX {
            let Some(key) = self.probes.unrouted.pop() else {
                break;
            };
            self.probe(service, &key, None);
        }
        // With no room at all, the next probe to end wakes the engine.
        if quick < QUICK_MAX && !self.probes.unrouted.is_empty() {
            self.alarm.set(0);
        }
        (0..self.probes.lines.len()).for_each(|index| self.solicit(service, index));
    }

    fn solicit(&mut self, service: &Arc<Service>, index: usize) {
        for _ in 0..QUICK_MAX {
            let line = &mut self.probes.lines[index];
            if line.awaited.is_empty() && line.background.is_empty() {
                return;
            }
            if let Err(time) = line.budget.spend(SOLICITS_PER_SECOND, now_ms()) {
                return self.alarm.set(time);
            }
            let key = line.pop();
            if !key.is_some_and(|key| self.probe(service, &key, Some(index))) {
                // The turn comes again, so all flights that have been abandoned go before one is paid for.
                let line = &mut self.probes.lines[index];
                line.budget.refund();
                line.turns += TURNS - 1;
            }
        }
        self.alarm.set(0);
    }

    /// Starts a flight's probe, which may solicit if a `line` has paid. Returns whether it runs.
    fn probe(&mut self, service: &Arc<Service>, key: &Key, line: Option<usize>) -> bool {
        cond_resched();
        let flight = self.flight_at(key, line.map_or(Stage::Queued, |_| Stage::Paced));
        let Some((asked, net)) = flight.and_then(|it| Some((it.asked, it.net.clone()?))) else {
            return false;
        };
        if line.is_none() {
            trace_flight(service, trace::ask, key, Source::Route, Ok(()));
        }
        self.enter(key, Stage::Sent, Ok(()));
        if let Some(realm) = service.view().realm(net.id()) {
            // That also ends the interest which the probe takes, even if nothing is cached.
            self.plan_scan(&realm.store);
        }
        let room = self
            .probes
            .running
            .reserve(1, GFP_KERNEL)
            .map_err(Error::from);
        match room.and_then(|()| Probe::start(service, key, net, asked, line.is_some())) {
            Ok(Progress::Running(probe)) => {
                let running = Running {
                    key: *key,
                    probe,
                    line,
                };
                if self.probes.running.push_within_capacity(running).is_ok() {
                    return true;
                }
                self.fail(service, key, ENOMEM);
            }
            Ok(Progress::MustSolicit) => self.pace(key),
            Ok(Progress::Done(entry)) => self.land(service, key, entry),
            Err(error) => self.fail(service, key, error),
        }
        false
    }

    pub(super) fn poll_probes(&mut self, service: &Arc<Service>) {
        for index in (0..self.probes.running.len()).rev() {
            let Running {
                key,
                ref probe,
                line,
            } = self.probes.running[index];
            let Some(outcome) = probe.poll(service, &key).transpose() else {
                continue;
            };
            drop(self.probes.running.remove(index));
            if let Some(line) = line.filter(|_| outcome.is_ok_and(|entry| entry.error().is_ok())) {
                self.probes.lines[line].budget.refund();
            }
            match outcome {
                Ok(entry) => self.land(service, &key, entry),
                Err(error) => self.fail(service, &key, error),
            }
        }
    }

    /// Ends the probes on a port, and has their flights start again.
    ///
    /// A probe's id holds an entry of the GID table. Waiting for rdma_cm's own notice of the
    /// removal would be too late: `rdma_destroy_id()` lets the removal go on before it puts that
    /// entry, by when the table may have been freed.
    pub(super) fn recall_probes(&mut self, serial: u32) {
        for index in (0..self.probes.running.len()).rev() {
            let Running { key, ref probe, .. } = self.probes.running[index];
            if probe.port == serial {
                drop(self.probes.running.remove(index));
                self.restart(&key);
            }
        }
    }
}
