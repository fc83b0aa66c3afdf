// SPDX-License-Identifier: GPL-2.0

//! The one timer that gives all sessions their ticks.

use super::Session;
use crate::{
    os::{
        task::cond_resched,
        time::now_ms,
        work::{new_work, Kick, Task, Work, Workqueue},
    },
    proto::msg::TICK_MS,
};
use kernel::{
    new_spinlock,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, SpinLock},
};

/// The number of sessions that are taken from the tree under one hold of the lock.
const BATCH: usize = 16;

/// Ticks every open session, from a work item on `ferry_clock`. The module has one ticker, whose
/// timer runs only while there are sessions.
#[pin_data]
pub(in crate::msg) struct Ticker {
    /// The open sessions, by serial number.
    #[pin]
    sessions: SpinLock<RBTree<u64, Arc<Session>>>,
    /// The sessions' own work items run here too.
    pub(super) workqueue: Workqueue,
    #[pin]
    work: Work<Self>,
}

fn until_next_tick() -> u64 {
    TICK_MS - now_ms() % TICK_MS
}

impl Ticker {
    pub(in crate::msg) fn new(workqueue: &Workqueue) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            sessions <- new_spinlock!(RBTree::new()),
            workqueue: workqueue.clone(),
            work <- new_work!(workqueue),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn add(self: &Arc<Self>, session: &Arc<Session>) -> Result {
        let node = RBTreeNode::new(session.serial, session.clone(), GFP_KERNEL)?;
        let mut sessions = self.sessions.lock();
        sessions.insert(node);
        self.kick_in(until_next_tick());
        Ok(())
    }

    pub(super) fn remove(self: &Arc<Self>, serial: u64) {
        let mut sessions = self.sessions.lock();
        let _node = sessions.remove_node(&serial);
        if sessions.is_empty() {
            // Fire the timer now, since a pending timer would delay the module's removal.
            self.kick_in(0);
        }
        drop(sessions);
    }

    /// The next sessions to tick, from `serial` on. If none is left, sets the timer for the next
    /// tick.
    fn batch_from(self: &Arc<Self>, serial: u64) -> [Option<Arc<Session>>; BATCH] {
        let mut sessions = self.sessions.lock();
        let has_sessions = !sessions.is_empty();
        let mut cursor = sessions.cursor_lower_bound_mut(&serial);
        if cursor.is_none() && has_sessions {
            self.kick_in(until_next_tick());
        }
        core::array::from_fn(|_| {
            let session = cursor.as_ref()?.current().1.clone();
            cursor = cursor.take().and_then(|cursor| cursor.move_next());
            Some(session)
        })
    }
}

impl Task for Ticker {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let mut serial = 0;
        loop {
            let batch = this.batch_from(serial);
            let Some(last) = batch.iter().flatten().next_back() else {
                return;
            };
            serial = last.serial + 1;
            batch.iter().flatten().for_each(Session::tick);
            cond_resched();
        }
    }
}
