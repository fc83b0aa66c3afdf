// SPDX-License-Identifier: GPL-2.0

//! Fetches of IP addresses, which the kernel's routing and neighbour tables answer.
//!
//! A resolution whose next hop is known ends within microseconds. One that has to solicit its
//! neighbour, by ARP or NDP, takes three seconds if the neighbour is dead, and holds an entry in
//! the kernel's neighbour table meanwhile. So solicitations are paced, in queues of their own. A
//! neighbour that answers has its cost refunded, so that only dead neighbours slow the queue down.

mod resolution;

use self::resolution::{Progress, Resolution};
use crate::{
    os::{
        fair_queue::FairQueue, net::NetId, task::cond_resched, time::now_ms, trace_path as trace,
    },
    path::{
        context::Context,
        pending::{trace_fetch, Deadline, Fetches, Pending, Stage},
        query::Source,
    },
    proto::path::{key::Key, sa_load::RequestBudget},
};
use kernel::prelude::*;

/// The resolutions at once that solicit no neighbour. Each has an rdma_cm ID.
const UNPACED_MAX: usize = 256;
/// The rate for the initial namespace, and again for all others together. Each of the two then
/// holds at most 256 entries of the neighbour table, whose default size is 1,024.
const SOLICITS_PER_SECOND: u32 = 64;
/// The turns in one round of a [`SolicitQueue`].
const TURNS: u8 = 7;

/// Fetches that wait to solicit a neighbour.
#[derive(Default)]
struct SolicitQueue {
    budget: RequestBudget<1000>,
    foreground: FairQueue<Key>,
    background: FairQueue<Key>,
    turn: u8,
}

impl SolicitQueue {
    fn is_empty(&self) -> bool {
        self.foreground.is_empty() && self.background.is_empty()
    }

    /// The background gets one turn in seven. Half of the other turns go to the newest fetch, so
    /// that a live neighbour need not wait for all the dead ones that were asked for before it.
    fn pop(&mut self) -> Option<Key> {
        self.turn = (self.turn + 1) % TURNS;
        let (foreground, background) = (&mut self.foreground, &mut self.background);
        match self.turn {
            0 => background.pop().or_else(|| foreground.pop()),
            turn if turn % 2 == 0 => foreground.pop().or_else(|| background.pop()),
            _ => foreground.pop_newest().or_else(|| background.pop()),
        }
    }

    /// Takes back the last turn and its cost, because the fetch has solicited nobody.
    fn undo_turn(&mut self) {
        self.budget.refund();
        self.turn += TURNS - 1;
    }
}

struct Outstanding {
    key: Key,
    resolution: Resolution,
    /// The index of the queue that has paid for the solicitation, if there is one.
    paid_by: Option<usize>,
}

/// The source of IP paths. [`Sources`](super::Sources) has one.
#[derive(Default)]
pub(crate) struct Routing {
    /// Fetches whose routes have yet to be looked up.
    queued: FairQueue<Key>,
    /// The initial namespace's queue, and the queue of all others.
    solicit_queues: [SolicitQueue; 2],
    outstanding: KVec<Outstanding>,
}

impl Routing {
    pub(super) fn enqueue(&mut self, payer: NetId, key: &Key) -> Result {
        self.queued.push(payer, *key)
    }

    /// Has a fetch wait for its turn to solicit. It may be in the background's queue as well.
    fn pace(&mut self, fetches: &mut Fetches, key: &Key) {
        let Some(fetch) = fetches.get(key) else {
            return;
        };
        let queue = &mut self.solicit_queues[usize::from(fetch.payer() != NetId::initial())];
        let queued = if fetch.is_in_background {
            queue.background.push(fetch.payer(), *key)
        } else {
            queue.foreground.push(fetch.payer(), *key)
        };
        fetches.set_stage_or_retry(key, Stage::Paced, queued);
    }

    pub(super) fn start_resolutions(
        &mut self,
        cx: &Context,
        pending: &mut Pending,
        next_run: &mut Deadline,
    ) {
        let is_unpaced = |outstanding: &&Outstanding| outstanding.paid_by.is_none();
        let unpaced = self.outstanding.iter().filter(is_unpaced).count();
        for _ in unpaced..UNPACED_MAX {
            let Some(key) = self.queued.pop() else {
                break;
            };
            self.start(cx, pending, &key, None);
        }
        // If there was no room at all, the next resolution to end wakes the engine.
        if unpaced < UNPACED_MAX && !self.queued.is_empty() {
            next_run.lower_to(0);
        }
        while let Some(key) = pending.fetches.take_promoted() {
            if pending.fetches.get_at(&key, Stage::Paced).is_some() {
                self.pace(&mut pending.fetches, &key);
            }
        }
        for index in 0..self.solicit_queues.len() {
            self.solicit(cx, pending, index, next_run);
        }
    }

    /// Starts fetches from one of the solicit queues, as far as its budget allows.
    fn solicit(
        &mut self,
        cx: &Context,
        pending: &mut Pending,
        index: usize,
        next_run: &mut Deadline,
    ) {
        for _ in 0..UNPACED_MAX {
            let queue = &mut self.solicit_queues[index];
            if queue.is_empty() {
                return;
            }
            if let Err(time) = queue.budget.spend(SOLICITS_PER_SECOND, now_ms()) {
                return next_run.lower_to(time);
            }
            let key = queue.pop();
            if !key.is_some_and(|key| self.start(cx, pending, &key, Some(index))) {
                self.solicit_queues[index].undo_turn();
            }
        }
        next_run.lower_to(0);
    }

    /// Starts a fetch's resolution, which may solicit if a queue has paid. Returns whether the
    /// resolution is outstanding.
    fn start(
        &mut self,
        cx: &Context,
        pending: &mut Pending,
        key: &Key,
        paid_by: Option<usize>,
    ) -> bool {
        cond_resched();
        let fetch = pending.fetch_at(key, paid_by.map_or(Stage::Queued, |_| Stage::Paced));
        let Some((asked, net)) = fetch.and_then(|fetch| Some((fetch.asked, fetch.net.clone()?)))
        else {
            return false;
        };
        if paid_by.is_none() {
            trace_fetch(&cx.cache, trace::ask, key, Source::Route, Ok(()));
        }
        pending.fetches.set_stage(key, Stage::Sent);
        if let Some(netns) = cx.cache.view().netns(net.id()) {
            // The sweep prunes the dependencies that the resolution adds, even if nothing is
            // cached.
            pending.refresher.plan_sweep(&netns.store);
        }
        let room = self.outstanding.reserve(1, GFP_KERNEL).map_err(Error::from);
        match room.and_then(|()| Resolution::start(cx, key, net, asked, paid_by.is_some())) {
            Ok(Progress::Outstanding(resolution)) => {
                let outstanding = Outstanding {
                    key: *key,
                    resolution,
                    paid_by,
                };
                if self.outstanding.push_within_capacity(outstanding).is_ok() {
                    return true;
                }
                pending.fail(cx, key, ENOMEM);
            }
            Ok(Progress::MustSolicit) => self.pace(&mut pending.fetches, key),
            Ok(Progress::Done(entry)) => pending.complete(cx, key, entry),
            Err(error) => pending.fail(cx, key, error),
        }
        false
    }

    /// Completes the fetches whose resolutions have ended.
    pub(crate) fn handle_completions(&mut self, cx: &Context, pending: &mut Pending) {
        for index in (0..self.outstanding.len()).rev() {
            let Outstanding { key, paid_by, .. } = self.outstanding[index];
            let Some(outcome) = self.outstanding[index]
                .resolution
                .poll(cx, &key)
                .transpose()
            else {
                continue;
            };
            drop(self.outstanding.remove(index));
            if let Some(queue) = paid_by.filter(|_| outcome.is_ok_and(|entry| !entry.is_negative()))
            {
                self.solicit_queues[queue].budget.refund();
            }
            match outcome {
                Ok(entry) => pending.complete(cx, &key, entry),
                Err(error) => pending.fail(cx, &key, error),
            }
        }
    }

    /// Ends the resolutions on a port that is being removed, and restarts their fetches.
    ///
    /// A resolution's ID holds an entry of the GID table. Waiting for rdma_cm's own notice of the
    /// removal would be too late: `rdma_destroy_id()` lets the removal go on before it puts that
    /// entry, by when the table may have been freed.
    pub(crate) fn remove_port(&mut self, fetches: &mut Fetches, serial: u32) {
        for index in (0..self.outstanding.len()).rev() {
            if self.outstanding[index].resolution.port == serial {
                let key = self.outstanding[index].key;
                drop(self.outstanding.remove(index));
                fetches.restart(&key);
            }
        }
    }
}
