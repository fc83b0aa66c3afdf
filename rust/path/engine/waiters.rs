// SPDX-License-Identifier: GPL-2.0

//! Questions that wait for an answer, or follow it.

use super::{
    stock::{self, Vetting},
    Engine, NEVER,
};
use crate::{
    os::{random, task::cond_resched, time::now_ms, wait},
    path::{
        entry::{Entry, Finding},
        ticket::{Ticket, DEFAULT_TIMEOUT_MS},
        walk::{Hearsay, Stop, Walk},
        Answer, Errand, Path, Query, Question, Service,
    },
    proto::path::{key::Key, pace},
    rdma::Waker,
    settings,
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Release},
        rcu, Arc,
    },
};

/// Waiters that one run takes on, so that a flood of them cannot hold replies up.
const ADMIT_MAX: usize = 1024;

pub(in crate::path) struct Waiter {
    id: u64,
    pub(super) errand: Errand,
    ticket: Arc<Ticket>,
    /// Without one, the asker sleeps on the ticket.
    waker: Option<Waker>,
    pub(super) deadline: u64,
    pub(super) waits_for: Option<Key>,
    memo: KVec<(Key, Entry)>,
    pub(super) vetting: Vetting,
    /// When it is to walk again, though nothing has happened.
    pub(super) next_walk: u64,
    /// A follower's latest answer, and how often its walk has failed.
    last: Option<Result<Path>>,
    failures: u32,
}

impl Waiter {
    pub(in crate::path) fn new(
        id: u64,
        errand: Errand,
        ticket: Arc<Ticket>,
        waker: Option<Waker>,
        deadline: u64,
    ) -> Self {
        Self {
            id,
            errand,
            ticket,
            waker,
            deadline,
            waits_for: None,
            memo: KVec::new(),
            vetting: Vetting::default(),
            last: None,
            next_walk: NEVER,
            failures: 0,
        }
    }

    fn follows(&self) -> bool {
        matches!(self.errand, Errand::Follow(_))
    }

    pub(super) fn question(&self) -> Option<&Question> {
        match &self.errand {
            Errand::Path(question) | Errand::Follow(question) => Some(question),
            Errand::Verbatim(..) | Errand::Flight(_) => None,
        }
    }

    fn remember(&mut self, key: &Key, entry: &Entry) -> Result {
        self.memo.retain(|(known, _)| known != key);
        Ok(self.memo.push((*key, *entry), GFP_KERNEL)?)
    }

    /// Gives the path, and for a stock ULP what has to be vetted first.
    #[inline(never)]
    fn walk(&self, service: &Arc<Service>) -> Result<(Path, Option<Hearsay>), Stop> {
        let query = match &self.errand {
            Errand::Path(question) | Errand::Follow(question) => &question.query,
            Errand::Verbatim(port, _) => return Err(Stop::Needs(Key::verbatim(*port, self.id))),
            Errand::Flight(key) => return Err(Stop::Needs(*key)),
        };
        let guard = rcu::read_lock();
        let mut walk = Walk::new(service, &guard);
        (walk.memo, walk.following) = (&self.memo, self.follows());
        // A follower stays with a port that still works.
        let same_port = self.last.and_then(Result::ok).map(|last| Query {
            device: Some(last.device),
            port: last.port,
            ..*query
        });
        let mut result = Err(Stop::Failed(ENODEV));
        for query in [same_port.as_ref(), Some(query)].into_iter().flatten() {
            result = result.or_else(|_| walk.path(query));
        }
        let (path, is_stock) = (result?, query.freshness.needs_confirmation());
        let hearsay = walk.hearsay().filter(|_| is_stock);
        if let Some(node) = walk.node().filter(|_| is_stock && hearsay.is_none()) {
            stock::note_given(node);
        }
        Ok((path, hearsay))
    }

    fn tell(&self, answer: Result<Answer>) {
        *self.ticket.answer.lock() = Some(answer);
        match &self.waker {
            Some(waker) => waker.as_arc_borrow().wake(),
            None => wait::wake(&*self.ticket),
        }
    }

    /// Tells a follower, if the answer is news to it, and plans its next walk.
    fn update(&mut self, answer: Result<Path>) {
        const PAUSE_MS: u64 = 250;
        let is_same = match (&self.last, &answer) {
            (Some(Ok(old)), Ok(new)) => old.is_same(new),
            (Some(Err(old)), Err(new)) => old == new,
            _ => false,
        };
        if !is_same {
            self.tell(answer.map(Answer::Path));
        }
        (self.last, self.deadline) = (Some(answer), NEVER);
        let now = now_ms();
        match answer {
            Ok(path) => {
                // Walking keeps the entry hot, so that it is renewed ahead of its expiry.
                let keep_hot = now + u64::from(settings::PATH_TTL_MS.get() / 8);
                let lapses = if path.expires > now {
                    path.expires
                } else {
                    now + PAUSE_MS
                };
                (self.next_walk, self.failures) = (self.next_walk.min(keep_hot).min(lapses), 0);
            }
            Err(_) if self.next_walk == NEVER || !is_same => {
                let pause = PAUSE_MS.max(settings::PATH_NEGATIVE_TTL_MS.get().into());
                self.next_walk = now + pace::backoff(pause, self.failures, 5, random::u32());
                self.failures = self.failures.saturating_add(1);
            }
            Err(_) => {}
        }
    }
}

impl Engine {
    pub(super) fn admit_waiters(&mut self, service: &Arc<Service>) {
        for _ in 0..ADMIT_MAX {
            let Some((id, waiter)) = service.inbox.lock().take() else {
                return;
            };
            self.waiters.insert(waiter);
            self.advance(service, id);
        }
        self.alarm.set(0);
    }

    /// Follows the closing of the inbox.
    pub(in crate::path) fn turn_away(&mut self, service: &Arc<Service>) {
        while let Some((_, waiter)) = service.inbox.lock().take() {
            self.waiters.insert(waiter);
        }
        while let Some((&id, waiter)) = self.waiters.iter().next() {
            waiter.tell(Err(ENODEV));
            self.dismiss(service, id);
        }
    }

    /// Has a waiter walk, and then answers it or puts it on a flight.
    pub(super) fn advance(&mut self, service: &Arc<Service>, id: u64) {
        let Some(waiter) = self.waiters.get_mut(&id) else {
            return;
        };
        if waiter.ticket.ended.load(Acquire) {
            return self.dismiss(service, id);
        }
        let walked = waiter.walk(service).and_then(|(path, hearsay)| {
            let needed = hearsay.and_then(|hearsay| self.vet(service, id, &hearsay));
            needed.map_or(Ok(path), |key| Err(Stop::Needs(key)))
        });
        let Some(waiter) = self.waiters.get_mut(&id) else {
            return;
        };
        let answer = match walked {
            Ok(path) => Ok(path),
            Err(Stop::Failed(error)) => Err(error),
            Err(Stop::Needs(key)) => {
                waiter.vetting.resume();
                let previous = waiter.waits_for.replace(key);
                if previous.is_none() && waiter.deadline == NEVER {
                    waiter.deadline = now_ms() + u64::from(DEFAULT_TIMEOUT_MS);
                }
                self.waiter_alarm.set(waiter.deadline);
                match previous {
                    Some(previous) if previous == key => return,
                    _ => match self.board(id, &key) {
                        Ok(()) => return,
                        Err(error) => Err(error),
                    },
                }
            }
        };
        self.answer(service, id, answer.map(Answer::Path));
    }

    pub(super) fn answer(&mut self, service: &Arc<Service>, id: u64, answer: Result<Answer>) {
        let Some(waiter) = self.waiters.get_mut(&id) else {
            return;
        };
        waiter.waits_for = None;
        if waiter.follows() {
            waiter.update(answer.and_then(Answer::into_path));
            return self.waiter_alarm.set(waiter.next_walk);
        }
        waiter.ticket.ended.store(true, Release);
        // Whoever hears of the answer should find its place free.
        service.inbox.lock().release(false);
        waiter.tell(answer);
        self.waiters.remove(&id);
    }

    fn dismiss(&mut self, service: &Service, id: u64) {
        if let Some(waiter) = self.waiters.remove_node(&id) {
            service
                .inbox
                .lock()
                .release(waiter.to_key_value().1.follows());
        }
    }

    /// The flight for `key` has ended, with `entry` unless it was called off.
    pub(super) fn disembark(
        &mut self,
        service: &Arc<Service>,
        id: u64,
        key: &Key,
        entry: Result<&Entry>,
    ) {
        let waiter = self.waiters.get_mut(&id);
        let Some(waiter) = waiter.filter(|waiter| waiter.waits_for.as_ref() == Some(key)) else {
            return;
        };
        waiter.waits_for = None;
        let answer = match (waiter.question().is_some(), entry) {
            (true, entry) => match entry.map_or(Ok(()), |entry| waiter.remember(key, entry)) {
                Ok(()) => return self.advance(service, id),
                Err(error) => Err(error),
            },
            (false, entry) => entry.and_then(|entry| match entry.finding {
                Finding::Table(count) => Ok(Answer::Paths(count)),
                Finding::Gid(alias) => Ok(Answer::Gid(alias.dgid)),
                _ => entry.error().and(Err(EIO)),
            }),
        };
        self.answer(service, id, answer);
    }

    /// Attends to waiters that have withdrawn or are due, or with `news` to all.
    pub(super) fn review_waiters(&mut self, service: &Arc<Service>, news: bool) {
        let now = now_ms();
        let withdrawals = core::mem::take(&mut service.inbox.lock().withdrawals);
        if !(self.waiter_alarm.rings(now) | news | withdrawals) {
            return;
        }
        let mut next = 0;
        while let Some(mut cursor) = self.waiters.cursor_lower_bound_mut(&next) {
            let (&id, waiter) = cursor.current_mut();
            next = id + 1;
            let is_due = waiter.next_walk <= now;
            if is_due {
                waiter.next_walk = NEVER;
                waiter.memo.retain(|(_, entry)| entry.expires > now);
            }
            if waiter.deadline <= now && waiter.follows() {
                waiter.update(Err(ETIMEDOUT));
            }
            let (deadline, next_walk) = (waiter.deadline, waiter.next_walk);
            if news || is_due || waiter.ticket.ended.load(Acquire) {
                self.advance(service, id);
            }
            if deadline <= now {
                self.answer(service, id, Err(ETIMEDOUT));
            } else {
                self.waiter_alarm.set(deadline.min(next_walk));
            }
            cond_resched();
        }
    }
}
