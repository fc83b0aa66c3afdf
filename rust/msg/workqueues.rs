// SPDX-License-Identifier: GPL-2.0

//! The workqueues on which the callbacks of channels and watches run.
//!
//! A callback that sleeps makes way for others on its CPU, but it still counts against the
//! `max_active` of its workqueue. So no workqueue is given more channels and watches than could all
//! sleep at once. And a client has its workqueues to itself, because each has one rescuer, which is
//! all that runs callbacks while there is no memory for another thread.

use crate::{
    bindings,
    os::work::{self, Workqueue, WorkqueueOwner},
};
use kernel::{
    new_mutex, new_spinlock,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex, SpinLock,
    },
};

/// Channels and watches on one workqueue. The work item of each counts twice if it is kicked while
/// it sleeps. What is left over is for timers, which never sleep.
const SLOTS: u32 = bindings::wq_consts_WQ_DFL_ACTIVE / 2 - 12;

/// With so many workqueues, and a thread for each, further clients share those that have room.
const EXCLUSIVE_MAX: usize = 64;

/// A workqueue of the pool. The counts fall in any context.
struct PooledWorkqueue {
    workqueue: Workqueue,
    slots: Atomic<u32>,
    shares: Atomic<u32>,
}

/// The work items of all channels and watches, by which a callback is told from other callers.
#[pin_data]
pub(super) struct CallbackWorkItems {
    #[pin]
    ids: SpinLock<RBTree<usize, ()>>,
}

impl CallbackWorkItems {
    pub(super) fn add(&self, work: usize) -> Result {
        let node = RBTreeNode::new(work, (), GFP_KERNEL)?;
        self.ids.lock().insert(node);
        Ok(())
    }

    pub(super) fn remove(&self, work: usize) {
        self.ids.lock().remove(&work);
    }

    pub(super) fn contains_current(&self) -> bool {
        self.ids.lock().get(&work::current_id()).is_some()
    }
}

/// The workqueues that have been needed so far. They last as long as the [`WorkqueuePoolOwner`].
#[pin_data]
pub(super) struct WorkqueuePool {
    /// In this order, since an owner waits for the last handle of its workqueue.
    #[pin]
    workqueues: Mutex<KVec<(Arc<PooledWorkqueue>, WorkqueueOwner)>>,
    #[pin]
    work_items: CallbackWorkItems,
}

/// Destroys the workqueues when dropped, after waiting for every [`ClientWorkqueues`] and [`WorkqueueSlot`] to go.
///
/// The last reference to the pool cannot do that, since a work item may be the one to drop it.
pub(super) struct WorkqueuePoolOwner(Arc<WorkqueuePool>);

impl Drop for WorkqueuePoolOwner {
    fn drop(&mut self) {
        let _queues = core::mem::take(&mut *self.0.workqueues.lock());
    }
}

impl WorkqueuePool {
    pub(super) fn new() -> Result<(WorkqueuePoolOwner, Arc<Self>)> {
        let init = pin_init!(Self {
            workqueues <- new_mutex!(KVec::new()),
            work_items <- pin_init!(CallbackWorkItems { ids <- new_spinlock!(RBTree::new()) }),
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        Ok((WorkqueuePoolOwner(this.clone()), this))
    }

    fn take_share(&self) -> Result<WorkqueueShare> {
        let queues = self.workqueues.lock();
        let all = queues.iter().map(|(pooled, _)| pooled);
        let least_shared = all
            .filter(|it| it.slots.load(Relaxed) < SLOTS)
            .min_by_key(|it| it.shares.load(Relaxed));
        let may_share = queues.len() >= EXCLUSIVE_MAX;
        if let Some(pooled) = least_shared.filter(|it| may_share || it.shares.load(Relaxed) == 0) {
            return Ok(WorkqueueShare::new(pooled));
        }
        // Starting a rescuer may wait for memory, which other clients must not have to do.
        drop(queues);
        let (owner, queue) = Workqueue::urgent(c"ferry_callbacks")?;
        let pooled = PooledWorkqueue {
            workqueue: queue,
            slots: Atomic::new(0),
            shares: Atomic::new(0),
        };
        let pooled = Arc::new(pooled, GFP_KERNEL)?;
        let mut queues = self.workqueues.lock();
        queues.reserve(1, GFP_KERNEL)?;
        let lease = WorkqueueShare::new(&pooled);
        queues.push((pooled, owner), GFP_KERNEL)?;
        Ok(lease)
    }
}

/// A client's claim on a workqueue.
struct WorkqueueShare(Arc<PooledWorkqueue>);

impl WorkqueueShare {
    fn new(pooled: &Arc<PooledWorkqueue>) -> Self {
        pooled.shares.add(1, Relaxed);
        Self(pooled.clone())
    }

    fn take_slot(&self) -> Option<WorkqueueSlot> {
        let taken = self.0.slots.fetch_add(1, Relaxed);
        // Dropping the slot undoes the addition.
        Some(WorkqueueSlot(self.0.clone())).filter(|_| taken < SLOTS)
    }
}

impl Drop for WorkqueueShare {
    fn drop(&mut self) {
        self.0.shares.fetch_sub(1, Relaxed);
    }
}

/// The place of one channel or watch on a workqueue. It may be dropped in any context.
pub(super) struct WorkqueueSlot(Arc<PooledWorkqueue>);

impl WorkqueueSlot {
    pub(super) fn workqueue(&self) -> &Workqueue {
        &self.0.workqueue
    }
}

impl Drop for WorkqueueSlot {
    fn drop(&mut self) {
        self.0.slots.fetch_sub(1, Relaxed);
    }
}

/// The workqueues of one client.
#[pin_data]
pub(super) struct ClientWorkqueues {
    pool: Arc<WorkqueuePool>,
    #[pin]
    shares: Mutex<KVec<WorkqueueShare>>,
}

impl ClientWorkqueues {
    /// Leases the first workqueue now, so that a client that reconnects in order to free memory
    /// does not need a new thread for that.
    pub(super) fn new(pool: &Arc<WorkqueuePool>) -> Result<Pin<KBox<Self>>> {
        let mut leases = KVec::new();
        leases.push(pool.take_share()?, GFP_KERNEL)?;
        let init = pin_init!(Self { pool: pool.clone(), shares <- new_mutex!(leases) });
        KBox::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn work_items(&self) -> &CallbackWorkItems {
        &self.pool.work_items
    }

    /// Gives a new channel or watch its workqueue. Keep the slot with the work item. It may sleep.
    pub(super) fn take_slot(&self) -> Result<WorkqueueSlot> {
        let mut leases = self.shares.lock();
        loop {
            if let Some(slot) = leases.iter().find_map(WorkqueueShare::take_slot) {
                return Ok(slot);
            }
            leases.push(self.pool.take_share()?, GFP_KERNEL)?;
        }
    }
}
