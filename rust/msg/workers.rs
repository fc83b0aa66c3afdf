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
struct Pooled {
    queue: Workqueue,
    slots: Atomic<u32>,
    leases: Atomic<u32>,
}

/// The work items of all channels and watches, by which a callback is told from other callers.
#[pin_data]
pub(super) struct Callers {
    #[pin]
    ids: SpinLock<RBTree<usize, ()>>,
}

impl Callers {
    pub(super) fn add(&self, work: usize) -> Result {
        let node = RBTreeNode::new(work, (), GFP_KERNEL)?;
        self.ids.lock().insert(node);
        Ok(())
    }

    pub(super) fn remove(&self, work: usize) {
        self.ids.lock().remove(&work);
    }

    pub(super) fn has_current(&self) -> bool {
        self.ids.lock().get(&work::current_id()).is_some()
    }
}

/// The workqueues that have been needed so far. They last as long as the [`PoolOwner`].
#[pin_data]
pub(super) struct Pool {
    /// In this order, since an owner waits for the last handle of its workqueue.
    #[pin]
    queues: Mutex<KVec<(Arc<Pooled>, WorkqueueOwner)>>,
    #[pin]
    callers: Callers,
}

/// Destroys the workqueues when dropped, after waiting for every [`Workers`] and [`Slot`] to go.
///
/// The last reference to the pool cannot do that, since a work item may be the one to drop it.
pub(super) struct PoolOwner(Arc<Pool>);

impl Drop for PoolOwner {
    fn drop(&mut self) {
        let _queues = core::mem::take(&mut *self.0.queues.lock());
    }
}

impl Pool {
    pub(super) fn new() -> Result<(PoolOwner, Arc<Self>)> {
        let init = pin_init!(Self {
            queues <- new_mutex!(KVec::new()),
            callers <- pin_init!(Callers { ids <- new_spinlock!(RBTree::new()) }),
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        Ok((PoolOwner(this.clone()), this))
    }

    fn lease(&self) -> Result<Lease> {
        let queues = self.queues.lock();
        let all = queues.iter().map(|(pooled, _)| pooled);
        let least_shared = all
            .filter(|it| it.slots.load(Relaxed) < SLOTS)
            .min_by_key(|it| it.leases.load(Relaxed));
        let may_share = queues.len() >= EXCLUSIVE_MAX;
        if let Some(pooled) = least_shared.filter(|it| may_share || it.leases.load(Relaxed) == 0) {
            return Ok(Lease::new(pooled));
        }
        // Starting a rescuer may wait for memory, which other clients must not have to do.
        drop(queues);
        let (owner, queue) = Workqueue::urgent(c"ferry_callbacks")?;
        let pooled = Pooled {
            queue,
            slots: Atomic::new(0),
            leases: Atomic::new(0),
        };
        let pooled = Arc::new(pooled, GFP_KERNEL)?;
        let mut queues = self.queues.lock();
        queues.reserve(1, GFP_KERNEL)?;
        let lease = Lease::new(&pooled);
        queues.push((pooled, owner), GFP_KERNEL)?;
        Ok(lease)
    }
}

/// A client's claim on a workqueue.
struct Lease(Arc<Pooled>);

impl Lease {
    fn new(pooled: &Arc<Pooled>) -> Self {
        pooled.leases.add(1, Relaxed);
        Self(pooled.clone())
    }

    fn slot(&self) -> Option<Slot> {
        let taken = self.0.slots.fetch_add(1, Relaxed);
        // Dropping the slot undoes the addition.
        Some(Slot(self.0.clone())).filter(|_| taken < SLOTS)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.leases.fetch_sub(1, Relaxed);
    }
}

/// The place of one channel or watch on a workqueue. It may be dropped in any context.
pub(super) struct Slot(Arc<Pooled>);

impl Slot {
    pub(super) fn queue(&self) -> &Workqueue {
        &self.0.queue
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.slots.fetch_sub(1, Relaxed);
    }
}

/// The workqueues of one client.
#[pin_data]
pub(super) struct Workers {
    pool: Arc<Pool>,
    #[pin]
    leases: Mutex<KVec<Lease>>,
}

impl Workers {
    /// Leases the first workqueue now, so that a client that reconnects in order to free memory
    /// does not need a new thread for that.
    pub(super) fn new(pool: &Arc<Pool>) -> Result<Pin<KBox<Self>>> {
        let mut leases = KVec::new();
        leases.push(pool.lease()?, GFP_KERNEL)?;
        let init = pin_init!(Self { pool: pool.clone(), leases <- new_mutex!(leases) });
        KBox::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn callers(&self) -> &Callers {
        &self.pool.callers
    }

    /// Gives a new channel or watch its workqueue. Keep the slot with the work item. It may sleep.
    pub(super) fn slot(&self) -> Result<Slot> {
        let mut leases = self.leases.lock();
        loop {
            if let Some(slot) = leases.iter().find_map(Lease::slot) {
                return Ok(slot);
            }
            leases.push(self.pool.lease()?, GFP_KERNEL)?;
        }
    }
}
