// SPDX-License-Identifier: GPL-2.0

//! The `ferry_callbacks` workqueues, on which the callbacks of channels and watches run.
//!
//! A callback that sleeps lets others run on its CPU, but still counts against its workqueue's
//! `max_active`. Each workqueue therefore has a fixed number of *slots*, so that all its channels
//! and watches can sleep at once. A client that needs more slots gets another workqueue.
//!
//! Clients do not share a workqueue, up to [`EXCLUSIVE_MAX`] workqueues. While there is no memory
//! for another thread, only a workqueue's one rescuer runs its callbacks, and a client that sleeps
//! in the rescuer would block the other clients.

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

/// The most channels and watches on one workqueue. A work item counts twice against `max_active` if
/// it is kicked while it sleeps. The remainder is for timers, which never sleep.
const SLOTS: u32 = bindings::wq_consts_WQ_DFL_ACTIVE / 2 - 12;

/// Once there are this many workqueues, each with a rescuer thread, further clients share those
/// that have a free slot.
const EXCLUSIVE_MAX: usize = 64;

/// A workqueue of the pool. Its counts may be decremented in any context.
struct PooledWorkqueue {
    workqueue: Workqueue,
    /// The number of [`WorkqueueSlot`]s.
    slots: Atomic<u32>,
    /// The number of [`WorkqueueShare`]s, which is the number of clients that use the workqueue.
    shares: Atomic<u32>,
}

/// The module's one pool of callback workqueues. A workqueue is created on demand, and lasts until
/// the [`WorkqueuePoolOwner`] is dropped.
#[pin_data]
pub(super) struct WorkqueuePool {
    /// In each pair the handle is dropped first, since the owner's drop waits for the last handle.
    #[pin]
    workqueues: Mutex<KVec<(Arc<PooledWorkqueue>, WorkqueueOwner)>>,
    /// The IDs of the work items of all channels and watches. Process context.
    #[pin]
    work_ids: SpinLock<RBTree<usize, ()>>,
}

/// Destroys the pool's workqueues when dropped, after waiting until every [`ClientWorkqueues`] and
/// [`WorkqueueSlot`] is gone.
///
/// The pool's own drop cannot do that, since a work item may hold the last reference to the pool.
pub(super) struct WorkqueuePoolOwner(Arc<WorkqueuePool>);

impl Drop for WorkqueuePoolOwner {
    fn drop(&mut self) {
        let _workqueues = core::mem::take(&mut *self.0.workqueues.lock());
    }
}

impl WorkqueuePool {
    pub(super) fn new() -> Result<(WorkqueuePoolOwner, Arc<Self>)> {
        let init = pin_init!(Self {
            workqueues <- new_mutex!(KVec::new()),
            work_ids <- new_spinlock!(RBTree::new()),
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        Ok((WorkqueuePoolOwner(this.clone()), this))
    }

    /// Finds or creates a workqueue with a free slot for a client. May sleep.
    fn take_share(&self) -> Result<WorkqueueShare> {
        let workqueues = self.workqueues.lock();
        let least_shared = workqueues
            .iter()
            .map(|(pooled, _)| pooled)
            .filter(|pooled| pooled.slots.load(Relaxed) < SLOTS)
            .min_by_key(|pooled| pooled.shares.load(Relaxed));
        if let Some(pooled) = least_shared {
            if workqueues.len() >= EXCLUSIVE_MAX || pooled.shares.load(Relaxed) == 0 {
                return Ok(WorkqueueShare::new(pooled));
            }
        }
        // Starting a rescuer may wait for memory, which must not hold up other clients.
        drop(workqueues);
        let (owner, workqueue) = Workqueue::per_cpu(c"ferry_callbacks")?;
        let pooled = PooledWorkqueue {
            workqueue,
            slots: Atomic::new(0),
            shares: Atomic::new(0),
        };
        let pooled = Arc::new(pooled, GFP_KERNEL)?;
        let mut workqueues = self.workqueues.lock();
        // A failed push would drop `owner`, which would wait for the handle in `share`.
        workqueues.reserve(1, GFP_KERNEL)?;
        let share = WorkqueueShare::new(&pooled);
        workqueues.push((pooled, owner), GFP_KERNEL)?;
        Ok(share)
    }
}

/// A client's use of one workqueue.
struct WorkqueueShare(Arc<PooledWorkqueue>);

impl WorkqueueShare {
    fn new(pooled: &Arc<PooledWorkqueue>) -> Self {
        pooled.shares.add(1, Relaxed);
        Self(pooled.clone())
    }

    fn take_slot(&self) -> Option<WorkqueueSlot> {
        let taken = self.0.slots.fetch_add(1, Relaxed);
        // If the workqueue is full, dropping the slot undoes the addition.
        let slot = WorkqueueSlot(self.0.clone());
        (taken < SLOTS).then_some(slot)
    }
}

impl Drop for WorkqueueShare {
    fn drop(&mut self) {
        self.0.shares.fetch_sub(1, Relaxed);
    }
}

/// The slot of one channel or watch on a workqueue. It may be dropped in any context.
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
    /// Takes the first workqueue at once. A client may later reconnect in order to free memory, and
    /// must not need a new thread then.
    pub(super) fn new(pool: &Arc<WorkqueuePool>) -> Result<Pin<KBox<Self>>> {
        let mut shares = KVec::new();
        shares.push(pool.take_share()?, GFP_KERNEL)?;
        let init = pin_init!(Self { pool: pool.clone(), shares <- new_mutex!(shares) });
        KBox::pin_init(init, GFP_KERNEL)
    }

    /// Registers the work item of a channel or watch for [`Self::is_in_callback`].
    pub(super) fn add_work(&self, id: usize) -> Result {
        let node = RBTreeNode::new(id, (), GFP_KERNEL)?;
        self.pool.work_ids.lock().insert(node);
        Ok(())
    }

    pub(super) fn remove_work(&self, id: usize) {
        self.pool.work_ids.lock().remove(&id);
    }

    /// Whether the caller is in a callback of any client, and so must not wait for a callback.
    pub(super) fn is_in_callback(&self) -> bool {
        self.pool.work_ids.lock().get(&work::current_id()).is_some()
    }

    /// Gives a new channel or watch its workqueue. Keep the slot as long as the work item. May
    /// sleep.
    pub(super) fn take_slot(&self) -> Result<WorkqueueSlot> {
        let mut shares = self.shares.lock();
        loop {
            if let Some(slot) = shares.iter().find_map(WorkqueueShare::take_slot) {
                return Ok(slot);
            }
            shares.push(self.pool.take_share()?, GFP_KERNEL)?;
        }
    }
}
