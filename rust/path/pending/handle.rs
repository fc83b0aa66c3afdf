// SPDX-License-Identifier: GPL-2.0

//! The caller's end of a query that waits.

use super::{
    inbox::Inbox,
    waiter::{AnswerSlot, Quota, Waiter},
};
use crate::{
    os::{index::Slot, serial::serial, time::now_ms, wait},
    path::{
        context::Context,
        query::{Answer, AsyncQuery, Path, DEFAULT_TIMEOUT_MS},
    },
    rdma::Waker,
};
use kernel::{
    alloc::Flags,
    prelude::*,
    rbtree::RBTreeNode,
    sync::{
        atomic::{Acquire, Release},
        rcu, Arc,
    },
};

/// What a handle needs in order to cancel its waiter, with no allocation.
struct Cancellation {
    inbox: Arc<Inbox>,
    engine: Waker,
    waiter: u64,
    memory: Slot<()>,
}

/// Takes the answers to one query. Dropping the handle cancels the query, in any context.
pub(crate) struct QueryHandle {
    slot: Arc<AnswerSlot>,
    deadline: u64,
    /// `None` if the cache has answered at once, so that there is no waiter.
    cancellation: Option<Cancellation>,
}

impl QueryHandle {
    /// Makes a waiter for `query` and hands it to the engine, in any context that `gfp` suits.
    ///
    /// A `timeout_ms` of 0 stands for the default. Each answer wakes `waker`; without a waker, the
    /// caller uses [`Self::wait`].
    pub(in crate::path) fn submit(
        cx: Context,
        inbox: &Arc<Inbox>,
        query: AsyncQuery,
        quota: Quota,
        timeout_ms: u32,
        waker: Option<Waker>,
        gfp: Flags,
    ) -> Result<Self> {
        let slot = AnswerSlot::new(None, gfp)?;
        let memory = Slot::new(gfp)?;
        let timeout_ms = match timeout_ms {
            0 => DEFAULT_TIMEOUT_MS,
            given => given,
        };
        let (id, deadline) = (serial(), now_ms() + u64::from(timeout_ms));
        let guard = rcu::read_lock();
        let view = cx.cache.view_rcu(&guard);
        let account = cx.cache.account(view, query.net()).clone();
        drop(guard);
        let charge = inbox.charge(account, quota)?;
        let waiter = Waiter::new(id, query, charge, slot.clone(), waker, deadline, gfp)?;
        inbox.add(RBTreeNode::new(id, waiter, gfp)?)?;
        cx.wake_engine();
        Ok(Self {
            slot,
            deadline,
            cancellation: Some(Cancellation {
                inbox: inbox.clone(),
                engine: cx.engine,
                waiter: id,
                memory,
            }),
        })
    }

    /// A handle that has its answer already.
    pub(in crate::path) fn answered(answer: Result<Answer>, gfp: Flags) -> Result<Self> {
        Ok(Self {
            slot: AnswerSlot::new(Some(answer), gfp)?,
            deadline: 0,
            cancellation: None,
        })
    }

    /// The latest answer, if one has come since the last call. Any context.
    pub(in crate::path) fn take_answer(&self) -> Option<Result<Answer>> {
        self.slot.answer.lock().take()
    }

    /// As [`Self::take_answer`], for a query about a path.
    pub(crate) fn take_path(&self) -> Option<Result<Path>> {
        self.take_answer().map(|answer| answer?.into_path())
    }

    /// Sleeps until the answer comes, or a fatal signal does. The query must have no waker.
    pub(in crate::path) fn wait(self) -> Result<Answer> {
        /// The engine times the query out. This is for when the engine itself is stuck behind the
        /// caller, as it can be in memory reclaim.
        const MARGIN_MS: u64 = 1000;
        let left = (self.deadline + MARGIN_MS).saturating_sub(now_ms());
        let is_answered = || self.slot.answer.lock().is_some();
        let left_ms = left.try_into().unwrap_or(u32::MAX);
        wait::at_most_until_killed(&*self.slot, left_ms, is_answered)?;
        self.take_answer().ok_or(ETIMEDOUT)?
    }
}

impl Drop for QueryHandle {
    fn drop(&mut self) {
        let is_waiting = !self.slot.is_closed.load(Acquire);
        if let Some(cancel) = self.cancellation.take().filter(|_| is_waiting) {
            self.slot.is_closed.store(true, Release);
            cancel.inbox.cancel(cancel.waiter, cancel.memory);
            cancel.engine.as_arc_borrow().wake();
        }
    }
}
