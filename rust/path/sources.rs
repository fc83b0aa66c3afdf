// SPDX-License-Identifier: GPL-2.0

//! Where fetches get their answers.
//!
//! A fetch first goes to its namespace's [`resolver`], if one is attached and answers that topic.
//! If the resolver declines or is too slow, the fetch goes on to the fabric: an InfiniBand path to
//! its port's [`sa`], and an IP address to the kernel's [`routing`] and neighbour tables. A name
//! has nowhere else to go.
//!
//! No source waits. Each sends what it can, and whatever completes wakes the engine.

mod resolver;
mod routing;
mod sa;

use self::{routing::Routing, sa::SaClients};
use super::{
    context::Context,
    invalidation::{routes, topology::Topology},
    pending::{Deadline, Fetch, Pending, Stage},
    resolver::ResolverAnswer,
};
use crate::{
    os::{net::NetId, task::cond_resched, time::now_ms},
    proto::path::key::{Key, Kind},
    stats,
};
use kernel::prelude::*;

/// The state of all sources. The engine owns the only one, so it is under the engine's mutex.
#[derive(Default)]
pub(super) struct Sources {
    pub(super) sa: SaClients,
    pub(super) routing: Routing,
}

impl Sources {
    /// Moves on the fetches whose pause has ended, or for which the resolver has been too slow.
    pub(super) fn handle_timers(
        &mut self,
        cx: &Context,
        topology: &Topology,
        pending: &mut Pending,
    ) {
        let now = now_ms();
        // The loop ends, because each fetch is removed or enters a stage that is not due yet.
        while let Some((key, fetch)) = pending.fetches.first_overdue(now) {
            if let Stage::WithResolver { .. } = fetch.stage() {
                fetch.count(stats::RESOLVER_TIMEOUTS);
                self.ask_fabric(cx, topology, pending, &key, ETIMEDOUT);
            } else {
                pending.fetches.restart(&key);
            }
            cond_resched();
        }
    }

    /// Gives each fetch that is starting to its first source, and has the sources send what they
    /// can.
    pub(super) fn send(
        &mut self,
        cx: &Context,
        topology: &mut Topology,
        pending: &mut Pending,
        next_run: &mut Deadline,
    ) {
        // Fetches that start or restart during the loop wait for the next run.
        let mut starting = pending.fetches.take_starting();
        while let Some(key) = starting.pop() {
            if pending.fetch_at(&key, Stage::Starting).is_some() {
                self.start(cx, topology, pending, &key);
            }
            cond_resched();
        }
        self.routing.start_resolutions(cx, pending, next_run);
        self.sa.send(cx, pending, next_run);
    }

    fn start(&mut self, cx: &Context, topology: &mut Topology, pending: &mut Pending, key: &Key) {
        if let Some(scope) = key.scope() {
            let netns = topology.ensure_netns(cx, NetId(scope.net));
            let is_ready = netns.and_then(|netns| match key.kind {
                Kind::Address => routes::track(cx, &netns),
                _ => Ok(true),
            });
            // Tracking routes takes a moment to start, once for each namespace, so this polls.
            if is_ready != Ok(true) {
                let (stage, step) = (Stage::Paused(now_ms() + 1), is_ready.map(drop));
                return pending.fetches.set_stage_or_retry(key, stage, step);
            }
        }
        if !resolver::ask(cx, &mut pending.fetches, key) {
            self.ask_fabric(cx, topology, pending, key, ESRCH);
        }
    }

    /// Takes the resolver's answers for the fetch of `key`. Fails with `EINVAL` if they do not fit
    /// the query, which counts as declining.
    pub(super) fn handle_resolver_answer(
        &mut self,
        cx: &Context,
        topology: &Topology,
        pending: &mut Pending,
        key: &Key,
        answers: &[ResolverAnswer],
        lifetime_ms: Option<u32>,
    ) -> Result {
        let first = *answers.first().ok_or(EINVAL)?;
        let fetch = pending.fetches.get(key).ok_or(ENOENT)?;
        let entry = resolver::entry_for(cx, key, fetch, answers, lifetime_ms);
        match (entry, first) {
            (Ok(Some(entry)), _) => {
                // A port that never asks the SA has to learn of the fabric's size too.
                if let (ResolverAnswer::Record(record, _), Some(serial)) = (first, key.sa_port()) {
                    self.sa.note_lid(serial, record.dlid());
                }
                pending.complete(cx, key, entry);
            }
            (_, ResolverAnswer::Declined(error)) if error == ETIMEDOUT => {
                self.ask_fabric(cx, topology, pending, key, error);
            }
            _ => self.ask_fabric(cx, topology, pending, key, ENOENT),
        }
        entry.map(drop)
    }

    /// Queues a fetch that the resolver has not answered. One that only a resolver could answer
    /// fails with `error`.
    fn ask_fabric(
        &mut self,
        cx: &Context,
        topology: &Topology,
        pending: &mut Pending,
        key: &Key,
        error: Error,
    ) {
        let fetches = &mut pending.fetches;
        let payer = fetches.get(key).map_or_else(NetId::initial, Fetch::payer);
        let queued = match (key.kind, key.sa_port()) {
            (Kind::Address, _) => self.routing.enqueue(payer, key),
            (_, Some(serial)) => match self.sa.active_client(serial) {
                Ok(client) => client.enqueue(payer, key),
                // Waiters that walked through the old view would only choose this port again.
                Err(_) if topology.is_view_outdated() => return fetches.retry_soon(key),
                Err(error) => return pending.abort(cx, key, error),
            },
            (_, None) => return pending.fail(cx, key, error),
        };
        fetches.set_stage_or_retry(key, Stage::Queued, queued);
    }
}
