// SPDX-License-Identifier: GPL-2.0

//! Handing questions to the engine, and taking its answers.

use super::{engine::Waiter, news::News, serial, Path, Question, Service};
use crate::{
    account::{Account, Claim, Resource},
    os::{
        index::{Index, Slot},
        net::NetId,
        time::now_ms,
        wait,
        work::Kick,
    },
    proto::path::{key::Key, sa::Pattern},
    rdma::{Gid, Waker},
    settings, stats,
};
use kernel::{
    alloc::Flags,
    new_spinlock_irq,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        atomic::{Acquire, Atomic, Release},
        rcu, Arc, SpinLockIrq,
    },
};

/// How long a question waits unless its asker says.
pub(super) const DEFAULT_TIMEOUT_MS: u32 = 10_000;

/// What the engine is asked for.
pub(crate) enum Errand {
    Path(Question),
    /// Every answer to the question, as it changes.
    Follow(Question),
    /// The SA's first record that matches, for the port with this serial number.
    Verbatim(u32, Pattern),
    /// One flight's result: a table or a mapping.
    Flight(Key),
}

impl Errand {
    /// The namespace that asks.
    pub(super) fn net(&self) -> NetId {
        match self {
            Self::Path(question) | Self::Follow(question) => question.query.net,
            Self::Verbatim(..) | Self::Flight(_) => NetId::initial(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Answer {
    Path(Path),
    /// So many paths were in a table.
    Paths(u32),
    Gid(Gid),
}

/// What an asker shares with the engine.
#[pin_data]
pub(super) struct Ticket {
    #[pin]
    pub(super) answer: SpinLockIrq<Option<Result<Answer>>>,
    /// One of the two has lost interest.
    pub(super) ended: Atomic<bool>,
}

impl Ticket {
    /// Without a `waker`, the asker sleeps on the ticket.
    pub(super) fn tell(&self, waker: Option<&Waker>, answer: Result<Answer>) {
        *self.answer.lock() = Some(answer);
        match waker {
            Some(waker) => waker.as_arc_borrow().wake(),
            None => wait::wake(self),
        }
    }
}

/// What a waiter counts against.
#[derive(Clone, Copy, PartialEq)]
enum Quota {
    /// A namespace has up to `path_max_waiting` places for each of these two.
    Questions,
    Watches,
    /// The followers of the message service, whose own limits bound them.
    Connections,
}

/// A waiter's place in its namespace's account, until it is dropped.
pub(super) struct Seat {
    pub(super) account: Arc<Account>,
    quota: Quota,
    _claim: Option<Claim>,
}

impl Seat {
    fn take(account: Arc<Account>, quota: Quota) -> Result<Self> {
        let claim = |resource| {
            let claim = account.claim(resource, settings::PATH_MAX_WAITING.get());
            claim
                .ok_or(EBUSY)
                .inspect_err(|_| account.inc(stats::PATH_REFUSED))
        };
        let _claim = match quota {
            Quota::Questions => Some(claim(Resource::Questions)?),
            Quota::Watches => Some(claim(Resource::Watches)?),
            Quota::Connections => None,
        };
        account.add(stats::PATH_WAITING, (quota == Quota::Questions).into());
        Ok(Self {
            account,
            quota,
            _claim,
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if self.quota == Quota::Questions {
            self.account.dec(stats::PATH_WAITING);
        }
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    waiters: Option<RBTree<u64, Waiter>>,

    /// Waiters whose askers have withdrawn.
    withdrawn: Index<()>,
    pub(super) news: News,
    /// The module is being unloaded.
    pub(super) closed: bool,
}

impl Inbox {
    pub(super) fn take(&mut self) -> Option<(u64, RBTreeNode<u64, Waiter>)> {
        let cursor = self.waiters.as_mut()?.cursor_front_mut()?;
        Some((*cursor.current().0, cursor.remove_current().1))
    }

    pub(super) fn take_withdrawn(&mut self) -> Option<u64> {
        let ((), id) = self.withdrawn.first_from((), 0)?;
        self.withdrawn.remove((), id);
        Some(id)
    }
}

/// A question that has been asked. Dropping it withdraws, in any context.
pub(crate) struct Asked {
    service: Arc<Service>,
    ticket: Arc<Ticket>,
    deadline: u64,
    /// The waiter, if there is one, and the memory that withdrawing it takes.
    withdrawal: Option<(u64, Slot<()>)>,
}

impl Asked {
    pub(crate) fn take_answer(&self) -> Option<Result<Answer>> {
        self.ticket.answer.lock().take()
    }

    /// The answer that has come since the last call, to a question about a path.
    pub(crate) fn take(&self) -> Option<Result<Path>> {
        self.take_answer().map(|answer| answer?.into_path())
    }

    /// Sleeps until the answer comes, or a fatal signal. It must have been asked with no waker.
    pub(crate) fn wait(self) -> Result<Answer> {
        /// The engine keeps the deadline, unless it is itself waiting for the caller.
        const MARGIN_MS: u64 = 1000;
        let left = (self.deadline + MARGIN_MS).saturating_sub(now_ms());
        let is_answered = || self.ticket.answer.lock().is_some();
        wait::at_most_until_killed(
            &*self.ticket,
            left.try_into().unwrap_or(u32::MAX),
            is_answered,
        )?;
        self.take_answer().ok_or(ETIMEDOUT)?
    }
}

impl Answer {
    pub(crate) fn into_path(self) -> Result<Path> {
        match self {
            Self::Path(path) => Ok(path),
            Self::Paths(_) | Self::Gid(_) => Err(EINVAL),
        }
    }
}

impl Drop for Asked {
    fn drop(&mut self) {
        let is_waiting = !self.ticket.ended.load(Acquire);
        if let Some((id, slot)) = self.withdrawal.take().filter(|_| is_waiting) {
            self.ticket.ended.store(true, Release);
            self.service.inbox.lock().withdrawn.insert((), id, slot);
            self.service.kick();
        }
    }
}

impl Service {
    /// Gives the engine an errand, in any context that `gfp` suits. A `timeout_ms` of 0 is the
    /// default. Each answer wakes `waker`.
    pub(crate) fn submit(
        self: &Arc<Self>,
        errand: Errand,
        timeout_ms: u32,
        waker: Option<Waker>,
        gfp: Flags,
    ) -> Result<Asked> {
        let quota = match errand {
            Errand::Follow(_) => Quota::Watches,
            _ => Quota::Questions,
        };
        self.submit_within(quota, errand, timeout_ms, waker, gfp)
    }

    fn submit_within(
        self: &Arc<Self>,
        quota: Quota,
        errand: Errand,
        timeout_ms: u32,
        waker: Option<Waker>,
        gfp: Flags,
    ) -> Result<Asked> {
        let mut asked = self.issue(None, gfp)?;
        let timeout_ms = Some(timeout_ms)
            .filter(|&ms| ms != 0)
            .unwrap_or(DEFAULT_TIMEOUT_MS);
        let (id, deadline) = (serial(), now_ms() + u64::from(timeout_ms));
        asked.deadline = deadline;
        asked.withdrawal = Some((id, Slot::new(gfp)?));
        let guard = rcu::read_lock();
        let account = self
            .account_in(self.readable.0.view.read(&guard), errand.net())
            .clone();
        drop(guard);
        let inbox = self.inbox.lock();
        let seat = Seat::take(account, quota)?;
        drop(inbox);
        let waiter = Waiter::new(id, errand, seat, asked.ticket.clone(), waker, deadline, gfp)?;
        let node = RBTreeNode::new(id, waiter, gfp)?;
        let mut inbox = self.inbox.lock();
        if inbox.closed {
            return Err(ENODEV);
        }
        asked.ticket.ended.store(false, Release);
        inbox.waiters.get_or_insert_with(RBTree::new).insert(node);
        self.kick();
        drop(inbox);
        Ok(asked)
    }

    fn issue(self: &Arc<Self>, answer: Option<Result<Answer>>, gfp: Flags) -> Result<Asked> {
        let ticket = pin_init!(Ticket {
            answer <- new_spinlock_irq!(answer),
            ended: Atomic::new(true),
        });
        Ok(Asked {
            service: self.clone(),
            ticket: Arc::pin_init(ticket, gfp)?,
            deadline: 0,
            withdrawal: None,
        })
    }

    /// As [`Self::submit`], but if the cache has the answer it is there at once, with no wake-up.
    pub(super) fn ask(
        self: &Arc<Self>,
        errand: Errand,
        timeout_ms: u32,
        waker: Option<Waker>,
        gfp: Flags,
    ) -> Result<Asked> {
        if let Errand::Path(question) = &errand {
            match self.lookup(&question.query) {
                Err(error) if error == EAGAIN => {}
                answer => return self.issue(Some(answer.map(Answer::Path)), gfp),
            }
        }
        self.submit(errand, timeout_ms, waker, gfp)
    }

    /// Has `waker` woken for the first answer, and for each that differs from the one before.
    ///
    /// It is for one connection, and does not count against `path_max_waiting`.
    pub(crate) fn follow(self: &Arc<Self>, question: Question, waker: Waker) -> Result<Asked> {
        self.submit_within(
            Quota::Connections,
            Errand::Follow(question),
            0,
            Some(waker),
            GFP_KERNEL,
        )
    }

    /// Ends every question with `ENODEV`, and takes no more.
    pub(crate) fn close(self: &Arc<Self>) {
        self.inbox.lock().closed = true;
        self.with_engine(|engine| engine.turn_away(self));
    }

    /// Waits for a path.
    pub(crate) fn resolve(self: &Arc<Self>, question: Question, timeout_ms: u32) -> Result<Path> {
        match self.lookup(&question.query) {
            Err(error) if error == EAGAIN => {
                let asked = self.submit(Errand::Path(question), timeout_ms, None, GFP_KERNEL)?;
                asked.wait()?.into_path()
            }
            answer => answer,
        }
    }
}
