// SPDX-License-Identifier: GPL-2.0

//! One query that waits for its answer, or watches it.

use super::deadline::NEVER;
use crate::{
    account::{Account, Claim, Resource},
    os::{cpu, index::Slot, net::NetId, random, time::now_ms, wait},
    path::{
        cache::{Cache, CachedPath, Changed, Entry, NodeFlags, Walk, WalkError, WalkLog},
        query::{Answer, AsyncQuery, Freshness, Path, Query, DEFAULT_TIMEOUT_MS},
    },
    proto::{
        backoff,
        path::{invalidation::Hop, key::Key},
    },
    rdma::{PathDetails, Transport, Waker},
    settings, stats,
};
use kernel::{
    alloc::Flags,
    new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        rcu, Arc, SpinLockIrq,
    },
};

/// Where a waiter leaves answers for its [`QueryHandle`](super::QueryHandle). The two share it.
#[pin_data]
pub(super) struct AnswerSlot {
    /// A watch's new answer replaces one that has not been taken.
    #[pin]
    pub(super) answer: SpinLockIrq<Option<Result<Answer>>>,
    /// The waiter has given its last answer, or the handle has been dropped.
    pub(super) is_closed: Atomic<bool>,
}

impl AnswerSlot {
    pub(super) fn new(answer: Option<Result<Answer>>, gfp: Flags) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            answer <- new_spinlock_irq!(answer),
            is_closed: Atomic::new(false),
        });
        Arc::pin_init(init, gfp)
    }

    fn fill(&self, waker: Option<&Waker>, answer: Result<Answer>) {
        *self.answer.lock() = Some(answer);
        match waker {
            Some(waker) => waker.as_arc_borrow().wake(),
            None => wait::wake(self),
        }
    }
}

/// The limit that a waiter counts against.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Quota {
    /// A namespace may have `path_max_waiting` queries, and as many watches.
    Queries,
    Watches,
    /// For the message service's watch on each connection, which that service's own limits bound.
    Unlimited,
}

/// A waiter's share of its namespace's quota, until it is dropped.
pub(super) struct Charge {
    account: Arc<Account>,
    quota: Quota,
    _claim: Option<Claim>,
}

impl Charge {
    pub(super) fn new(account: Arc<Account>, quota: Quota) -> Result<Self> {
        let limit = settings::PATH_MAX_WAITING.get();
        let _claim = match quota {
            Quota::Queries => account.claim(Resource::Queries, limit),
            Quota::Watches => account.claim(Resource::Watches, limit),
            Quota::Unlimited => None,
        };
        if _claim.is_none() && quota != Quota::Unlimited {
            account.inc(stats::PATH_REFUSED);
            return Err(EBUSY);
        }
        if quota == Quota::Queries {
            account.inc(stats::PATH_WAITING);
        }
        Ok(Self {
            account,
            quota,
            _claim,
        })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.quota == Quota::Queries {
            self.account.dec(stats::PATH_WAITING);
        }
    }
}

/// A reason for a waiter to walk again, under which [`Waiters`](super::waiters::Waiters) indexes
/// it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trigger {
    /// This time has come.
    Due(u64),
    /// The waiter's destination or next hop has changed.
    Changed(Changed),
    /// Anything has changed. A walk that has failed does not say what it depends on.
    AnyChange(NetId),
    /// Everything in the waiter's namespace may have changed.
    Everything(NetId),
    /// Never fires. A waiter without a next hop has this in its stead, to keep the index's memory.
    Unused,
}

/// A waiter always has four: for its time, its destination, its next hop and its namespace.
pub(super) type Triggers = [Trigger; 4];

/// How far a stock ULP's waiter has come in having a cached path confirmed.
#[derive(Default)]
pub(super) struct ConfirmationState {
    /// The path that the waiter would get.
    pub(super) path: Option<PathDetails>,
    /// Whether the destination has confirmed that path, once that is known.
    pub(super) is_confirmed: Option<bool>,
    /// Until this time the waiter waits for the SA to recheck the path.
    pub(super) recheck_ends: u64,
}

/// The engine's end of an [`AsyncQuery`].
///
/// The caller allocates the waiter and its index entries. The engine then owns it, until the waiter
/// has its answer or is cancelled. A watch lasts until it is cancelled.
pub(super) struct Waiter {
    id: u64,
    pub(super) query: AsyncQuery,
    charge: Charge,
    slot: Arc<AnswerSlot>,
    /// Without a waker, the caller sleeps on the slot.
    waker: Option<Waker>,
    submitted_ns: u64,
    /// When the wait for the next answer times out.
    pub(super) deadline: u64,
    /// When the waiter is to walk again even if nothing has changed.
    pub(super) next_walk: u64,
    /// The key of the fetch that it has joined.
    fetch: Option<Key>,
    /// What its fetches have brought. See [`WalkLog`].
    answers: KVec<(Key, Entry)>,
    pub(super) confirmation: ConfirmationState,
    /// What it is indexed under, and until it is indexed the memory for that.
    pub(super) triggers: Triggers,
    pub(super) trigger_memory: Option<[Slot<Trigger>; 4]>,
    /// For a watch: its next hop, its latest answer, and how many answers in a row were errors.
    hop: Option<Hop>,
    last_answer: Option<Result<Path>>,
    failures: u32,
}

impl Waiter {
    pub(super) fn new(
        id: u64,
        query: AsyncQuery,
        charge: Charge,
        slot: Arc<AnswerSlot>,
        waker: Option<Waker>,
        deadline: u64,
        gfp: Flags,
    ) -> Result<Self> {
        let net = query.net();
        let memory = || Slot::new(gfp);
        Ok(Self {
            id,
            query,
            charge,
            slot,
            waker,
            submitted_ns: cpu::clock_ns(),
            deadline,
            next_walk: NEVER,
            fetch: None,
            answers: KVec::new(),
            confirmation: ConfirmationState::default(),
            triggers: [
                Trigger::Due(NEVER),
                Trigger::AnyChange(net),
                Trigger::Unused,
                Trigger::Everything(net),
            ],
            trigger_memory: Some([memory()?, memory()?, memory()?, memory()?]),
            hop: None,
            last_answer: None,
            failures: 0,
        })
    }

    pub(super) fn account(&self) -> &Arc<Account> {
        &self.charge.account
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.slot.is_closed.load(Acquire)
    }

    /// Whether nobody waits for the next answer. That is so for a watch that has had its first.
    pub(super) fn is_in_background(&self) -> bool {
        let owned = self.query.walked();
        self.last_answer.is_some()
            || owned.is_some_and(|owned| owned.query.freshness == Freshness::Background)
    }

    pub(super) fn waits_for(&self, key: &Key) -> bool {
        self.fetch.as_ref() == Some(key)
    }

    /// Notes that the waiter needs the fetch for `key`, and returns the key that it needed before.
    pub(super) fn wait_for(&mut self, key: Key) -> Option<Key> {
        // A confirmation is good only if the path is handed out at once.
        let is_confirmed = &mut self.confirmation.is_confirmed;
        is_confirmed.take_if(|is_confirmed| *is_confirmed);
        // A watch has no deadline while it has an answer, and gets one for each new wait.
        if self.fetch.is_none() && self.deadline == NEVER {
            self.deadline = now_ms() + u64::from(DEFAULT_TIMEOUT_MS);
        }
        self.fetch.replace(key)
    }

    pub(super) fn stop_waiting(&mut self) {
        self.fetch = None;
    }

    pub(super) fn keep_answer(&mut self, key: &Key, entry: &Entry) -> Result {
        self.answers.retain(|(known, _)| known != key);
        Ok(self.answers.push((*key, *entry), GFP_KERNEL)?)
    }

    /// What the waiter should be indexed under now.
    pub(super) fn wanted_triggers(&self) -> Triggers {
        let net = self.query.net();
        let last_path = self.last_answer.and_then(Result::ok);
        let answered = last_path.map(|path| path.record.dgid);
        let dest = self
            .fetch
            .map(|key| key.dest)
            .or(answered)
            .map(Changed::dest);
        let neighbour = self.hop.map(|hop| Changed::neighbour(net, &hop));
        [
            Trigger::Due(self.deadline.min(self.next_walk)),
            dest.map_or(Trigger::AnyChange(net), Trigger::Changed),
            neighbour.map_or(Trigger::Unused, Trigger::Changed),
            Trigger::Everything(net),
        ]
    }

    /// Walks the cache, and shows the log to `inspect_log` whether or not the walk succeeds.
    ///
    /// Returns the path and, for a stock ULP, whatever has to be confirmed before the ULP gets it.
    #[inline(never)] // Keeps its large frame out of the engine's deepest calls.
    pub(super) fn walk(
        &mut self,
        cache: &Cache,
        inspect_log: impl FnOnce(&WalkLog<'_>),
    ) -> Result<(Path, Option<CachedPath>), WalkError> {
        let is_in_background = self.is_in_background();
        let log = WalkLog::new(&self.answers, self.query.is_watch());
        let owned = match &mut self.query {
            AsyncQuery::Path(owned) | AsyncQuery::Watch(owned) => owned,
            AsyncQuery::Verbatim(port, _) => {
                return Err(WalkError::Miss(Key::verbatim(*port, self.id)))
            }
            AsyncQuery::Key(key) => return Err(WalkError::Miss(*key)),
        };
        let guard = rcu::read_lock();
        let walk = Walk::new(cache, &guard, Some(&log));
        if let Some(index) = owned.address_index {
            owned.query = walk.choose_address(&owned.query, index)?;
            owned.address_index = None;
        }
        if is_in_background {
            owned.query.freshness = Freshness::Background;
        }
        let query = &owned.query;
        // A watch stays with a port that still works.
        let same_port = self.last_answer.and_then(Result::ok).map(|last| Query {
            device: Some(last.device),
            port: last.port,
            ..*query
        });
        let hit = same_port.and_then(|query| walk.path(&query).ok());
        let result = hit.map_or_else(|| walk.path(query), Ok).map(|hit| {
            let mut path = hit.path(&query.hints);
            path.source = log.source.get().unwrap_or(path.source);
            if !query.freshness.needs_confirmation() {
                return (path, None);
            }
            let to_confirm = hit.to_confirm();
            if to_confirm.is_none() {
                cache.with_node(hit.key(), NodeFlags::note_given_to_stock);
            }
            (path, to_confirm)
        });
        drop(guard);
        self.hop = log.hop.get();
        inspect_log(&log);
        result
    }

    /// Whether the waiter has to walk again by `now`. It then forgets the answers that have
    /// expired.
    pub(super) fn take_due_walk(&mut self, now: u64) -> bool {
        let is_due = self.next_walk <= now;
        if is_due {
            self.next_walk = NEVER;
            self.answers.retain(|(_, entry)| entry.expires > now);
        }
        is_due
    }

    /// Whether the waiter has to end with `ETIMEDOUT`. A watch only reports that, and goes on
    /// waiting.
    pub(super) fn check_timeout(&mut self, now: u64) -> bool {
        if self.deadline <= now && self.query.is_watch() {
            self.update_watch(Err(ETIMEDOUT));
        }
        self.deadline <= now
    }

    /// Gives the caller an error, with no regard for what it was told before.
    pub(super) fn fail(&self, error: Error) {
        self.slot.fill(self.waker.as_ref(), Err(error));
    }

    /// Prepares the end of a waiter that is no watch, and returns a function that tells the caller.
    /// That is called after the waiter is dropped, so a caller who asks again finds its quota free.
    pub(super) fn finish(&mut self) -> impl FnOnce(Result<Answer>) {
        self.slot.is_closed.store(true, Release);
        let waited_ns = cpu::clock_ns().saturating_sub(self.submitted_ns);
        self.account().observe(&stats::PATH_MISS_LATENCY, waited_ns);
        let (slot, waker) = (self.slot.clone(), self.waker.take());
        move |answer| slot.fill(waker.as_ref(), answer)
    }

    /// Gives a watch's caller the answer if it differs from the last, and plans the next walk.
    pub(super) fn update_watch(&mut self, answer: Result<Path>) {
        const PAUSE_MS: u64 = 250;
        let is_same = match (&self.last_answer, &answer) {
            (Some(Ok(old)), Ok(new)) => old.is_same(new),
            (Some(Err(old)), Err(new)) => old == new,
            _ => false,
        };
        if !is_same {
            self.slot
                .fill(self.waker.as_ref(), answer.map(Answer::Path));
        }
        self.last_answer = Some(answer);
        self.deadline = NEVER;
        let now = now_ms();
        match answer {
            Ok(path) => {
                // Each walk marks the entry as referenced, so that it is refreshed before it
                // expires.
                let keep_referenced = now + u64::from(settings::PATH_TTL_MS.get() / 8);
                let expires = if path.expires > now {
                    path.expires
                } else if path.transport == Transport::InfiniBand {
                    // The port's budget decides when to refresh it, and any change is reported.
                    NEVER
                } else {
                    now + PAUSE_MS
                };
                self.next_walk = self.next_walk.min(keep_referenced).min(expires);
                self.failures = 0;
            }
            Err(_) if self.next_walk == NEVER || !is_same => {
                let first_ms = PAUSE_MS.max(settings::PATH_NEGATIVE_TTL_MS.get().into());
                let delay_ms = backoff::delay_ms(first_ms, self.failures, 32 * first_ms);
                self.next_walk = now + backoff::with_jitter(delay_ms, random::u32());
                self.failures = self.failures.saturating_add(1);
            }
            // The same error has come from a walk that some change caused. The back-off runs on.
            Err(_) => {}
        }
    }
}
