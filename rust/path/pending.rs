// SPDX-License-Identifier: GPL-2.0

//! Queries that wait, and the fetches that they wait for.
//!
//! A caller puts a [`Waiter`] into the [`Inbox`], and keeps a [`QueryHandle`]. The engine has the
//! waiter walk the cache. On a miss the waiter joins the [`Fetch`] for the missing key. The
//! [`sources`](super::sources) take fetches from here and bring their answers back, upon which each
//! of the fetch's waiters walks again. A waiter for a name may need three fetches in turn: the
//! name, the address and the path.
//!
//! All but the inbox and the handles is under the engine's mutex.

mod confirmation;
mod deadline;
mod fetches;
mod handle;
mod inbox;
mod refresh;
mod waiter;
mod waiters;

pub(crate) use self::handle::QueryHandle;
pub(super) use self::{
    deadline::{Deadline, NEVER, RETRY_MS},
    fetches::{trace_fetch, Fetch, Fetches, Stage},
    inbox::Inbox,
    refresh::Refresher,
    waiter::Quota,
};

use self::{
    waiter::{Trigger, Waiter},
    waiters::Waiters,
};
use super::{
    cache::{ChangeSet, Entry, InstallResult, Value, WalkError, WalkLog},
    context::Context,
    query::{Answer, AsyncQuery, Freshness, Source},
};
use crate::{
    events::EventKind,
    os::{
        net::{Net, NetId},
        task::cond_resched,
        time::now_ms,
        trace_path as trace,
    },
    proto::path::{
        invalidation::Validity,
        key::{Key, Kind},
    },
    stats,
};
use core::ops::RangeInclusive;
use kernel::prelude::*;

/// The waiters that one run of the engine admits, and as many that it cancels. The limit keeps a
/// flood of queries from holding up the SA's replies.
const BATCH: usize = 1024;
/// How long a fetch goes on without a waiter, so that a caller who asks again finds the answer.
const ABANDONED_AFTER_MS: u64 = 10_000;

/// The waiters and the fetches, and the steps that involve both. The engine owns the only one.
#[derive(Default)]
pub(super) struct Pending {
    waiters: Waiters,
    pub(super) fetches: Fetches,
    pub(super) refresher: Refresher,
}

impl Pending {
    /// When something here next needs the engine, if nothing else happens.
    pub(super) fn next_due(&self) -> u64 {
        let due = self.waiters.next_due().min(self.fetches.next_due());
        due.min(self.refresher.next_due())
    }

    /// Takes new waiters and cancellations from the inbox. Returns whether there may be more.
    pub(super) fn handle_inbox(&mut self, cx: &Context, inbox: &Inbox) -> bool {
        let mut admitted = 0;
        for (id, node) in core::iter::from_fn(|| inbox.take_waiter()).take(BATCH) {
            self.waiters.insert(id, node);
            self.advance(cx, id);
            admitted += 1;
        }
        let cancelled = core::iter::from_fn(|| inbox.take_cancelled()).take(BATCH);
        let cancelled = cancelled.map(|id| self.waiters.remove(id)).count();
        admitted == BATCH || cancelled == BATCH
    }

    /// Fails every waiter with `ENODEV`. The inbox must have been closed.
    pub(super) fn fail_all_waiters(&mut self, inbox: &Inbox) {
        while let Some((id, node)) = inbox.take_waiter() {
            self.waiters.insert(id, node);
        }
        self.waiters.fail_all(ENODEV);
    }

    /// Has those waiters walk again whose answers may have changed.
    #[inline(never)] // Keeps its large frame out of the engine's deepest calls.
    pub(super) fn handle_changes(&mut self, cx: &Context, everything_changed: bool) {
        let mut changes = cx.take_changes();
        changes.is_everything |= everything_changed;
        self.advance_concerned(cx, &changes, NetId(0), NetId(u64::MAX));
        if cx.take_netns_changed() {
            for netns in cx.cache.view().namespaces() {
                changes = core::mem::take(&mut *netns.changes.lock());
                self.advance_concerned(cx, &changes, netns.net, netns.net);
            }
        }
    }

    /// `changes` is responsible for the namespaces from `first` to `last`.
    fn advance_concerned(&mut self, cx: &Context, changes: &ChangeSet, first: NetId, last: NetId) {
        if changes.is_everything {
            return self.advance_all(cx, Trigger::Everything(first)..=Trigger::Everything(last));
        }
        for change in changes.iter() {
            self.advance_all(cx, Trigger::Changed(change)..=Trigger::Changed(change));
        }
        if changes.iter().next().is_some() {
            self.advance_all(cx, Trigger::AnyChange(first)..=Trigger::AnyChange(last));
        }
    }

    fn advance_all(&mut self, cx: &Context, triggers: RangeInclusive<Trigger>) {
        let mut cursor = None;
        while let Some(id) = self.waiters.next_with(&triggers, &mut cursor) {
            self.advance(cx, id);
            cond_resched();
        }
    }

    /// Times out the waiters whose deadlines have passed, and has those walk whose walks are due.
    pub(super) fn handle_timers(&mut self, cx: &Context) {
        let now = now_ms();
        let (due, mut cursor) = (Trigger::Due(0)..=Trigger::Due(now), None);
        while let Some(id) = self.waiters.next_with(&due, &mut cursor) {
            let Some(waiter) = self.waiters.get_mut(id) else {
                continue;
            };
            let must_walk = waiter.take_due_walk(now);
            let has_timed_out = waiter.check_timeout(now);
            // A last walk may still find an answer, and then the waiter is gone before its timeout.
            if must_walk {
                self.advance(cx, id);
            }
            if has_timed_out {
                self.answer(id, Err(ETIMEDOUT));
            } else {
                self.waiters.reindex(id);
            }
            cond_resched();
        }
    }

    /// Has a waiter walk the cache, and then either answers the waiter or has it join a fetch.
    fn advance(&mut self, cx: &Context, id: u64) {
        let Some(waiter) = self.waiters.get_mut(id) else {
            return;
        };
        if waiter.is_cancelled() {
            return self.waiters.remove(id);
        }
        let (fetches, refresher) = (&mut self.fetches, &mut self.refresher);
        let walked = waiter.walk(&cx.cache, |log: &WalkLog<'_>| {
            log.overdue()
                .for_each(|key| refresher.add_overdue(&cx.cache, &key));
        });
        let walked = walked.and_then(|(path, unconfirmed)| {
            let needed = unconfirmed.and_then(|cached| {
                confirmation::needed_fetch(cx, waiter, &cached, fetches, refresher)
            });
            needed.map_or(Ok(path), |key| Err(WalkError::Miss(key)))
        });
        let answer = match walked {
            Ok(path) => Ok(Answer::Path(path)),
            Err(WalkError::Failed(error)) => Err(error),
            Err(WalkError::Miss(key)) => match self.join(id, &key) {
                Ok(()) => return self.waiters.reindex(id),
                Err(error) => Err(error),
            },
        };
        self.answer(id, answer);
    }

    /// Adds a waiter to the fetch for `key`, unless it has joined already. Starts that fetch if
    /// there is none.
    fn join(&mut self, id: u64, key: &Key) -> Result {
        let waiter = self.waiters.get_mut(id).ok_or(ENOENT)?;
        if waiter.wait_for(*key) == Some(*key) {
            return Ok(());
        }
        let Some(fetch) = self.fetches.get_mut(key) else {
            let fetch = first_fetch(id, waiter, key)?;
            return self.fetches.start(key, fetch, waiter.account());
        };
        let is_in_background = waiter.is_in_background();
        waiter.account().inc(stats::PATH_MERGED);
        // Waiters come and go while a fetch is paced, so those that have left must not pile up.
        if fetch.waiters.len() == fetch.waiters.capacity() {
            fetch.waiters.retain(|id| self.waiters.get(*id).is_some());
            fetch.waiters.reserve(fetch.waiters.len(), GFP_KERNEL)?;
        }
        fetch.waiters.push(id, GFP_KERNEL)?;
        if !is_in_background {
            self.fetches.move_to_foreground(key);
        }
        Ok(())
    }

    /// Gives a waiter its answer. That ends the waiter, unless it is a watch.
    pub(super) fn answer(&mut self, id: u64, answer: Result<Answer>) {
        self.waiters.answer(id, answer);
    }

    /// For a source that has taken `key` from its queue: the fetch, if the fetch is still at
    /// `stage`. A fetch that has long had no waiter is dropped here instead.
    pub(super) fn fetch_at(&mut self, key: &Key, stage: Stage) -> Option<&mut Fetch> {
        let fetch = self.fetches.get_at(key, stage)?;
        if now_ms() >= fetch.started + ABANDONED_AFTER_MS {
            let waits = |waiter: &Waiter| waiter.waits_for(key);
            fetch
                .waiters
                .retain(|id| self.waiters.get(*id).is_some_and(waits));
            if fetch.waiters.is_empty() {
                self.fetches.remove(key);
            }
        }
        self.fetches.get_mut(key)
    }

    /// Ends a fetch with its answer. If an event has happened since the fetch asked that would
    /// invalidate the answer, the answer is dropped and the fetch starts again.
    pub(super) fn complete(&mut self, cx: &Context, key: &Key, entry: Entry) {
        if cx.cache.validity(&cx.cache.view(), key, &entry) != Validity::Valid {
            return self.fetches.restart(key);
        }
        trace_fetch(&cx.cache, trace::answer, key, entry.source, entry.result());
        if !matches!(key.kind, Kind::Verbatim | Kind::Mapping) {
            self.note_installed(cx, key, &entry, cx.cache.install(key, entry));
        }
        self.resume_waiters(cx, key, Ok(&entry));
    }

    /// Ends a fetch with an error that says nothing about the destination, and so is not cached.
    /// The waiters take it as the answer for `key`, and may still succeed on another port.
    pub(super) fn fail(&mut self, cx: &Context, key: &Key, error: Error) {
        let entry = Entry::new(Value::Negative(error), Source::Cache, cx.cache.stamp());
        trace_fetch(&cx.cache, trace::answer, key, entry.source, Err(error));
        self.resume_waiters(cx, key, Ok(&entry.with_lifetime(Some(0))));
    }

    /// Ends a fetch with no answer, as when its port has gone. Waiters for paths walk again, and
    /// find out for themselves. Other waiters fail with `error`.
    pub(super) fn abort(&mut self, cx: &Context, key: &Key, error: Error) {
        self.resume_waiters(cx, key, Err(error));
    }

    /// Removes the fetch for `key`, and gives its waiters its outcome.
    fn resume_waiters(&mut self, cx: &Context, key: &Key, outcome: Result<&Entry>) {
        let Some(waiters) = self.fetches.remove(key).map(|fetch| fetch.waiters) else {
            return;
        };
        for id in waiters {
            let Some(waiter) = self.waiters.stop_waiting(id, key) else {
                continue;
            };
            if waiter.query.walked().is_some() {
                match outcome.map_or(Ok(()), |entry| waiter.keep_answer(key, entry)) {
                    Ok(()) => self.advance(cx, id),
                    Err(error) => self.answer(id, Err(error)),
                }
            } else {
                let answer = outcome.and_then(|entry| match entry.value {
                    Value::Table(count) => Ok(Answer::PathCount(count)),
                    Value::Gid(mapping) => Ok(Answer::Gid(mapping.dgid)),
                    _ => Err(entry.error()),
                });
                self.answer(id, answer);
            }
            cond_resched();
        }
    }

    /// Ends the fetch that has asked a destination to confirm a path.
    pub(super) fn complete_confirmation(&mut self, cx: &Context, key: &Key, is_confirmed: bool) {
        let Some(fetch) = self.fetches.remove(key) else {
            return;
        };
        confirmation::record(&cx.cache, key, fetch.path_to_confirm, is_confirmed);
        for id in fetch.waiters {
            if let Some(waiter) = self.waiters.stop_waiting(id, key) {
                // The waiter may have found a newer path than the one that the fetch was for.
                if waiter.confirmation.path == fetch.path_to_confirm {
                    waiter.confirmation.is_confirmed = Some(is_confirmed);
                }
                self.advance(cx, id);
                cond_resched();
            }
        }
    }

    /// Does what has to be done after an attempt to install an answer: counting it, planning its
    /// expiry, and telling watches if it has changed a path.
    pub(super) fn note_installed(
        &mut self,
        cx: &Context,
        key: &Key,
        entry: &Entry,
        how: Result<InstallResult>,
    ) {
        let view = cx.cache.view();
        let netns = key.scope().and_then(|scope| view.netns(NetId(scope.net)));
        self.refresher
            .plan_sweep(netns.map_or(&cx.cache.paths, |netns| &netns.store));
        let account = &netns.unwrap_or(&cx.cache.initial_netns).account;
        match (entry.value, entry.source) {
            (Value::Negative(_) | Value::Table(_), _) | (_, Source::Cache) => {}
            (_, Source::Resolver) => account.inc(stats::PATH_FROM_RESOLVER),
            (_, Source::Sa) => account.inc(stats::PATH_FROM_SA),
            (_, Source::Neighbour) => account.inc(stats::PATH_FROM_NEIGHBOUR),
            (_, Source::Route) => account.inc(stats::PATH_FROM_ROUTE),
        }
        if how != Ok(InstallResult::Changed) {
            return;
        }
        match (key.sa_port().filter(|_| key.kind == Kind::Path), netns) {
            (Some(serial), _) => {
                cx.report_gid(serial, key.dest);
                if let Some(port) = view.port(serial) {
                    cx.publish(port.event_about(EventKind::PathChanged, key.dest));
                }
            }
            (None, Some(netns)) => cx.report_in(netns, None),
            (None, None) => cx.report_everything(),
        }
    }
}

/// The fetch for `key`, with what it needs from the waiter that has missed first.
fn first_fetch(id: u64, waiter: &Waiter, key: &Key) -> Result<Fetch> {
    let mut fetch = Fetch::new(key);
    fetch.is_in_background = waiter.is_in_background();
    fetch.waiters.push(id, GFP_KERNEL)?;
    match &waiter.query {
        AsyncQuery::Path(owned) | AsyncQuery::Watch(owned) => {
            fetch.hints = owned.query.hints;
            fetch.path_to_confirm = waiter.confirmation.path;
            // The resolver would only repeat a path that the destination has failed to confirm.
            fetch.skips_resolver = key.kind == Kind::Path
                && (owned.query.freshness == Freshness::Fabric || fetch.path_to_confirm.is_some());
            fetch.net = key.scope().map(|_| owned.net.clone());
            if let Some(name) = owned.name.as_ref().filter(|_| key.kind == Kind::Name) {
                fetch.name = Some(KBox::new(name.clone(), GFP_KERNEL)?);
            }
        }
        AsyncQuery::Verbatim(_, pattern) => fetch.pattern = Some(*pattern),
        AsyncQuery::Key(_) => fetch.net = key.scope().map(|_| Net::initial()),
    }
    Ok(fetch)
}
