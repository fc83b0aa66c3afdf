// SPDX-License-Identifier: GPL-2.0

//! The services, workqueues and policy that all nodes share.

use super::{policy::Policy, port_rules::PortRules, queue, session::Ticker, workqueues};
use crate::{
    events::EventLog,
    os::work::{Workqueue, WorkqueueOwner},
    path,
    rdma::DeviceBudgets,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The module has one context, to which each node holds a reference. The table in [`super`] says
/// what runs on each workqueue.
#[pin_data]
pub(super) struct ModuleContext {
    pub(super) paths: Arc<path::Service>,
    pub(super) events: Arc<EventLog>,
    pub(super) budgets: Arc<DeviceBudgets>,
    pub(super) ticker: Arc<Ticker>,
    pub(super) control: Workqueue,
    pub(super) connecting: Workqueue,
    pub(super) queues: queue::QueueWorkqueues,
    pub(super) callbacks: Arc<workqueues::WorkqueuePool>,
    #[pin]
    pub(super) policy: Mutex<Policy>,
}

/// Owns the context's workqueues. Its drop waits for every handle to them, so drop the
/// [`ModuleContext`] first.
pub(super) struct WorkqueueOwners {
    _workqueues: KVec<WorkqueueOwner>,
    _callbacks: workqueues::WorkqueuePoolOwner,
}

impl ModuleContext {
    pub(super) fn new(
        paths: &Arc<path::Service>,
        events: &Arc<EventLog>,
        policy: Policy,
    ) -> Result<(WorkqueueOwners, Arc<Self>)> {
        // The owners are declared first, so that a failure drops them after the handles.
        let mut owners = KVec::with_capacity(6, GFP_KERNEL)?;
        let (pool_owner, callbacks) = workqueues::WorkqueuePool::new()?;
        let mut keep = |created: Result<(WorkqueueOwner, Workqueue)>| -> Result<Workqueue> {
            let (owner, workqueue) = created?;
            // This cannot fail, since `owners` has the capacity for all six workqueues.
            owners.push(owner, GFP_KERNEL)?;
            Ok(workqueue)
        };
        let ticker = Ticker::new(&keep(Workqueue::unbound(c"ferry_clock"))?)?;
        let control = keep(Workqueue::unbound(c"ferry_control"))?;
        let connecting = keep(Workqueue::unbound(c"ferry_connecting"))?;
        let queues = queue::QueueWorkqueues {
            polling: keep(Workqueue::per_cpu(c"ferry_queues"))?,
            refill: keep(Workqueue::unbound(c"ferry_refill"))?,
            teardown: keep(Workqueue::unbound(c"ferry_teardown"))?,
        };
        let budgets = DeviceBudgets::new()?;
        let init = pin_init!(Self {
            paths: paths.clone(),
            events: events.clone(),
            budgets,
            ticker,
            control,
            connecting,
            queues,
            callbacks,
            policy <- new_mutex!(policy),
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        let owners = WorkqueueOwners {
            _workqueues: owners,
            _callbacks: pool_owner,
        };
        Ok((owners, this))
    }

    pub(super) fn port_rules(&self) -> PortRules {
        self.policy.lock().port_rules.clone()
    }
}
