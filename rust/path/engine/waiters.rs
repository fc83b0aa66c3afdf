// SPDX-License-Identifier: GPL-2.0

//! Questions that wait for an answer, or follow it.

use super::{
    stock::{self, Vetting},
    Engine, NEVER,
};
use crate::{
    os::{cpu, index::Slot, net::NetId, random, task::cond_resched, time::now_ms},
    path::{
        entry::{Entry, Finding},
        news::{News, NewsSubject},
        ticket::{Seat, Ticket, DEFAULT_TIMEOUT_MS},
        walk::{Hearsay, OldKeys, Stop, Walk},
        Answer, Errand, Freshness, Path, Query, Question, Service,
    },
    proto::path::{key::Key, ledger::Hop, pace},
    rdma::{Waker, Wire},
    settings, stats,
};
use core::ops::RangeInclusive;
use kernel::{
    alloc::Flags,
    prelude::*,
    rbtree::RBTreeNode,
    sync::{
        atomic::{Acquire, Full, Release},
        rcu, Arc,
    },
};

/// Waiters that one run takes on, or lets go, so that a flood of them cannot hold replies up.
const ADMIT_MAX: usize = 1024;

/// A reason for a waiter to walk again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trigger {
    /// This time has come.
    Due(u64),
    News(NewsSubject),
    /// News of any subject, since a walk that has failed does not say what it depends on.
    AnyNews(NetId),
    /// News of all that is in a namespace.
    Namespace(NetId),
    /// Fills the place of a next hop that the waiter does not have.
    Nothing,
}

/// A waiter is filed under its time, its destination, its next hop and its namespace.
type Triggers = [Trigger; 4];

pub(in crate::path) struct Waiter {
    id: u64,
    pub(super) seat: Seat,
    /// By the clock of the histogram.
    asked_ns: u64,
    /// What the engine has filed it under, and until then the memory for that.
    triggers: Triggers,
    slots: Option<[Slot<Trigger>; 4]>,
    /// The next hop of a follower's latest walk.
    hop: Option<Hop>,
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
        seat: Seat,
        ticket: Arc<Ticket>,
        waker: Option<Waker>,
        deadline: u64,
        gfp: Flags,
    ) -> Result<Self> {
        let net = errand.net();
        Ok(Self {
            id,
            seat,
            asked_ns: cpu::clock_ns(),
            triggers: [
                Trigger::Due(NEVER),
                Trigger::AnyNews(net),
                Trigger::Nothing,
                Trigger::Namespace(net),
            ],
            slots: Some([
                Slot::new(gfp)?,
                Slot::new(gfp)?,
                Slot::new(gfp)?,
                Slot::new(gfp)?,
            ]),
            hop: None,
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
        })
    }

    fn wanted_triggers(&self) -> Triggers {
        let net = self.errand.net();
        let answered = self.last.and_then(Result::ok).map(|path| path.record.dgid);
        let destination = self.waits_for.map(|key| key.subject).or(answered);
        [
            Trigger::Due(self.deadline.min(self.next_walk)),
            destination.map_or(Trigger::AnyNews(net), |it| {
                Trigger::News(NewsSubject::destination(it))
            }),
            self.hop.map_or(Trigger::Nothing, |it| {
                Trigger::News(NewsSubject::neighbour(net, &it))
            }),
            Trigger::Namespace(net),
        ]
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

    /// Whether nobody waits for its next answer. That is so for a follower that has had one.
    pub(super) fn is_in_background(&self) -> bool {
        self.last.is_some()
            || self
                .question()
                .is_some_and(|it| it.query.freshness == Freshness::Background)
    }

    fn remember(&mut self, key: &Key, entry: &Entry) -> Result {
        self.memo.retain(|(known, _)| known != key);
        Ok(self.memo.push((*key, *entry), GFP_KERNEL)?)
    }

    /// Gives the path, and for a stock ULP what has to be vetted first.
    #[inline(never)]
    fn walk(
        &mut self,
        service: &Arc<Service>,
        old_keys: &OldKeys,
    ) -> Result<(Path, Option<Hearsay>), Stop> {
        let guard = rcu::read_lock();
        let mut walk = Walk::new(service, &guard);
        (walk.memo, walk.following) = (&self.memo, self.follows());
        let is_in_background = self.is_in_background();
        let question = match &mut self.errand {
            Errand::Path(question) | Errand::Follow(question) => question,
            Errand::Verbatim(port, _) => return Err(Stop::Needs(Key::verbatim(*port, self.id))),
            Errand::Flight(key) => return Err(Stop::Needs(*key)),
        };
        if let Some(position) = question.choice {
            (question.query, question.choice) = (walk.choose(&question.query, position)?, None);
        }
        if is_in_background {
            (question.query.freshness, walk.old_keys) = (Freshness::Background, old_keys);
        }
        let query = &question.query;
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
        self.hop = walk.hop.get();
        let (path, is_stock) = (result?, query.freshness.needs_confirmation());
        let hearsay = walk.hearsay().filter(|_| is_stock);
        if let Some(node) = walk.node().filter(|_| is_stock && hearsay.is_none()) {
            stock::note_given(node);
        }
        Ok((path, hearsay))
    }

    fn tell(&self, answer: Result<Answer>) {
        self.ticket.tell(self.waker.as_ref(), answer);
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
                let lapses = match path.expires > now {
                    true => path.expires,
                    // The budget decides when it is renewed, and a change is news.
                    false if path.wire == Wire::InfiniBand => keep_hot,
                    false => now + PAUSE_MS,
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
    fn enrol(&mut self, id: u64, waiter: RBTreeNode<u64, Waiter>) {
        self.waiters.insert(waiter);
        let Some(waiter) = self.waiters.get_mut(&id) else {
            return;
        };
        for (trigger, slot) in waiter
            .triggers
            .into_iter()
            .zip(waiter.slots.take().into_iter().flatten())
        {
            self.triggers.insert(trigger, id, slot);
        }
    }

    /// Follows any change to what a waiter waits for, or until when.
    fn refile(&mut self, id: u64) {
        let Some(waiter) = self.waiters.get_mut(&id) else {
            return;
        };
        let wanted = waiter.wanted_triggers();
        let filed = core::mem::replace(&mut waiter.triggers, wanted);
        for (from, to) in filed
            .into_iter()
            .zip(wanted)
            .filter(|(from, to)| from != to)
        {
            self.triggers.rekey(id, from, to);
        }
    }

    fn dismiss(&mut self, id: u64) {
        let triggers = self.waiters.get(&id).map(|it| it.triggers);
        for trigger in triggers.into_iter().flatten() {
            self.triggers.remove(trigger, id);
        }
        self.waiters.remove_node(&id);
    }

    pub(super) fn next_waiter_due(&self) -> u64 {
        match self.triggers.first_from(Trigger::Due(0), 0) {
            Some((Trigger::Due(time), _)) => time,
            _ => NEVER,
        }
    }

    pub(super) fn admit_waiters(&mut self, service: &Arc<Service>) {
        for _ in 0..ADMIT_MAX {
            let Some((id, waiter)) = service.inbox.lock().take() else {
                return;
            };
            self.enrol(id, waiter);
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
            self.dismiss(id);
        }
    }

    /// Has a waiter walk, and then answers it or puts it on a flight.
    pub(super) fn advance(&mut self, service: &Arc<Service>, id: u64) {
        let Some(waiter) = self.waiters.get_mut(&id) else {
            return;
        };
        if waiter.ticket.ended.load(Acquire) {
            return self.dismiss(id);
        }
        let old_keys = OldKeys::default();
        let walked = waiter.walk(service, &old_keys);
        for key in old_keys.iter().map_while(|it| it.get()) {
            self.note_overdue(service, &key);
        }
        let walked = walked.and_then(|(path, hearsay)| {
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
                match previous {
                    Some(previous) if previous == key => return self.refile(id),
                    _ => match self.board(id, &key) {
                        Ok(()) => return self.refile(id),
                        Err(error) => Err(error),
                    },
                }
            }
        };
        self.answer(id, answer.map(Answer::Path));
    }

    pub(super) fn answer(&mut self, id: u64, answer: Result<Answer>) {
        let Some(waiter) = self.waiters.get_mut(&id) else {
            return;
        };
        waiter.waits_for = None;
        if waiter.follows() {
            waiter.update(answer.and_then(Answer::into_path));
            return self.refile(id);
        }
        waiter.ticket.ended.store(true, Release);
        waiter.seat.account.observe(
            &stats::PATH_MISS_LATENCY,
            cpu::clock_ns().saturating_sub(waiter.asked_ns),
        );
        let (ticket, waker) = (waiter.ticket.clone(), waiter.waker.take());
        // Whoever hears of the answer should find its place free.
        self.dismiss(id);
        ticket.tell(waker.as_ref(), answer);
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
        self.answer(id, answer);
    }

    /// Attends to waiters that have withdrawn, have news or are due. `all_have_news` spares none.
    pub(super) fn review_waiters(&mut self, service: &Arc<Service>, all_have_news: bool) {
        let next_withdrawn = || service.inbox.lock().take_withdrawn();
        for (count, id) in core::iter::from_fn(next_withdrawn)
            .take(ADMIT_MAX)
            .enumerate()
        {
            self.dismiss(id);
            if count + 1 == ADMIT_MAX {
                self.alarm.set(0);
            }
        }
        self.follow_news(service, all_have_news);
        let now = now_ms();
        let mut from = (Trigger::Due(0), 0);
        while let Some((due, id)) = self.triggers.first_from(from.0, from.1) {
            if due > Trigger::Due(now) {
                break;
            }
            from = (due, id + 1);
            self.attend_due(service, id, now);
            cond_resched();
        }
    }

    #[inline(never)]
    fn follow_news(&mut self, service: &Arc<Service>, all_have_news: bool) {
        let news = core::mem::take(&mut service.inbox.lock().news);
        let every_net =
            |trigger: fn(NetId) -> Trigger| trigger(NetId(0))..=trigger(NetId(u64::MAX));
        if all_have_news || news.is_general {
            self.advance_all(service, every_net(Trigger::Namespace));
        } else {
            self.follow_subjects(service, &news, every_net(Trigger::AnyNews));
        }
        if service.realm_news.xchg(false, Full) {
            for realm in service.view().realms() {
                let news = core::mem::take(&mut *realm.news.lock());
                let only = |trigger: fn(NetId) -> Trigger| trigger(realm.net)..=trigger(realm.net);
                match news.is_general {
                    true => self.advance_all(service, only(Trigger::Namespace)),
                    false => self.follow_subjects(service, &news, only(Trigger::AnyNews)),
                }
            }
        }
    }

    /// Has those walk whom the subjects concern, and with any subject those that have `failed`.
    fn follow_subjects(
        &mut self,
        service: &Arc<Service>,
        news: &News,
        failed: RangeInclusive<Trigger>,
    ) {
        for subject in news.subjects() {
            self.advance_all(service, Trigger::News(subject)..=Trigger::News(subject));
        }
        if news.subjects().next().is_some() {
            self.advance_all(service, failed);
        }
    }

    fn advance_all(&mut self, service: &Arc<Service>, triggers: RangeInclusive<Trigger>) {
        let mut from = (*triggers.start(), 0);
        while let Some((trigger, id)) = self
            .triggers
            .first_from(from.0, from.1)
            .filter(|it| triggers.contains(&it.0))
        {
            from = (trigger, id + 1);
            self.advance(service, id);
            cond_resched();
        }
    }

    fn attend_due(&mut self, service: &Arc<Service>, id: u64, now: u64) {
        let Some(waiter) = self.waiters.get_mut(&id) else {
            return;
        };
        let must_walk = waiter.next_walk <= now;
        if must_walk {
            waiter.next_walk = NEVER;
            waiter.memo.retain(|(_, entry)| entry.expires > now);
        }
        if waiter.deadline <= now && waiter.follows() {
            waiter.update(Err(ETIMEDOUT));
        }
        let is_late = waiter.deadline <= now;
        if must_walk {
            self.advance(service, id);
        }
        match is_late {
            true => self.answer(id, Err(ETIMEDOUT)),
            false => self.refile(id),
        }
    }
}
