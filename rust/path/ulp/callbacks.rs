// SPDX-License-Identifier: GPL-2.0

//! Queries whose answers go to a ULP's callback, and which the ULP cancels by ID.

use crate::{
    os::{
        serial::serial,
        work::{new_work, Kick, Task, Work},
    },
    path::{
        pending::QueryHandle,
        query::{AsyncQuery, Path},
        service::Service,
    },
};
use kernel::{
    alloc::Flags,
    new_spinlock_irq,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, SpinLockIrq},
};

/// A ULP's callback. It may be dropped in any context.
pub(crate) trait PathCallback: Send + Sync {
    /// Takes an answer, in process context. The path's device stays registered during the call.
    fn call(&self, answer: Result<&Path>);
}

enum Phase {
    /// The ULP has not been given the ID yet, so no callback may be made.
    Starting,
    Waiting(QueryHandle),
    /// The callback is to be made with `EINTR`.
    Aborted,
    /// The last callback has begun, or has been prevented.
    Over,
}

/// One query's callback, and the work item that makes it. [`Callbacks`] holds it until it is over.
#[pin_data]
struct Callback {
    id: u64,
    is_watch: bool,
    table: Arc<Callbacks>,
    function: KBox<dyn PathCallback>,
    #[pin]
    phase: SpinLockIrq<Phase>,
    #[pin]
    work: Work<Self>,
}

impl Callback {
    fn take_answer(&self) -> Option<Result<Path>> {
        let mut phase = self.phase.lock();
        let answer = match &*phase {
            Phase::Waiting(handle) => handle.take_path()?,
            Phase::Aborted => Err(EINTR),
            Phase::Starting | Phase::Over => return None,
        };
        if !self.is_watch {
            *phase = Phase::Over;
        }
        Some(answer)
    }
}

impl Task for Callback {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        match this.take_answer() {
            None => return,
            Some(Err(error)) => this.function.call(Err(error)),
            Some(Ok(path)) => {
                let service = &this.table.service;
                let port = service.view().port_at(path.device, path.port).cloned();
                match port.as_ref().and_then(|port| port.device.registered()) {
                    Some(_registered) => this.function.call(Ok(&path)),
                    // The device is being removed, which will bring the watch another answer.
                    None if this.is_watch => {}
                    None => this.function.call(Err(ENODEV)),
                };
            }
        }
        if !this.is_watch {
            this.table.remove(this.id);
        }
    }
}

/// The callbacks that ULPs are waiting for, by ID. There is one table.
#[pin_data]
pub(crate) struct Callbacks {
    service: Arc<Service>,
    #[pin]
    by_id: SpinLockIrq<RBTree<u64, Arc<Callback>>>,
}

impl Callbacks {
    pub(in crate::path) fn new(service: &Arc<Service>) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            service: service.clone(),
            by_id <- new_spinlock_irq!(RBTree::new()),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Submits a query whose answers go to `function`, in any context that `gfp` suits. Returns the
    /// query's ID, which is also passed to `store_id` before any callback is made.
    pub(crate) fn submit(
        self: &Arc<Self>,
        query: AsyncQuery,
        timeout_ms: u32,
        function: KBox<dyn PathCallback>,
        gfp: Flags,
        store_id: impl FnOnce(u64),
    ) -> Result<u64> {
        let (id, is_watch) = (serial(), query.is_watch());
        let init = pin_init!(Callback {
            id,
            is_watch,
            table: self.clone(),
            function,
            phase <- new_spinlock_irq!(Phase::Starting),
            work <- new_work!(&self.service.shared().workqueue),
        });
        let callback = Arc::pin_init(init, gfp)?;
        let node = RBTreeNode::new(id, callback.clone(), gfp)?;
        let service = &self.service;
        let handle = service.lookup_or_submit(query, timeout_ms, Some(callback.clone()), gfp)?;
        self.by_id.lock().insert(node);
        store_id(id);
        // Another CPU may have read the ID and cancelled the query already.
        if let phase @ Phase::Starting = &mut *callback.phase.lock() {
            *phase = Phase::Waiting(handle);
        }
        // The answer may have come while no callback could be made.
        callback.kick();
        Ok(id)
    }

    fn remove(&self, id: u64) {
        // The binding keeps the callback until the lock has been released.
        let _callback = self.by_id.lock().remove_node(&id);
    }

    /// Ends a query, and waits for its callback unless that is the caller. Returns whether the
    /// query was still waiting.
    pub(crate) fn cancel(&self, id: u64) -> bool {
        let Some(callback) = self.by_id.lock().get(&id).cloned() else {
            return false;
        };
        let phase = core::mem::replace(&mut *callback.phase.lock(), Phase::Over);
        callback.work.stop();
        // A callback that cancels its own query is still running, so another task that cancels must
        // still find it and wait. It removes itself on return, unless it is a watch.
        if callback.is_watch || !callback.work.is_current() {
            self.remove(id);
        }
        !matches!(phase, Phase::Over)
    }

    /// Has a query that is still waiting complete with `EINTR`, as ib_sa's cancel does. Any
    /// context.
    pub(crate) fn abort(&self, id: u64) {
        let Some(callback) = self.by_id.lock().get(&id).cloned() else {
            return;
        };
        if let phase @ (Phase::Starting | Phase::Waiting(_)) = &mut *callback.phase.lock() {
            *phase = Phase::Aborted;
        }
        callback.kick();
    }
}
