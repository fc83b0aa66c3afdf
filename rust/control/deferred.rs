// SPDX-License-Identifier: GPL-2.0

//! Netlink requests that wait for the fabric or a peer.
//!
//! Each such request runs in a work item of its own, because a handler that waited would hold up
//! generic netlink; see [`DeferredRequest`].

use super::Control;
use crate::{
    account::{Claim, Resource},
    os::{
        genetlink::{DeferredRequest, Request, DEFERRED},
        work::{new_work, Kick, Task, Work, Workqueue, WorkqueueOwner},
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

type RequestHandler = fn(&Control, &Request<'_>) -> Result;

/// The most deferred requests of one namespace. Each request occupies a kernel thread.
const WAITING_MAX: u32 = 512;

/// The workqueues on which deferred requests run. [`Control`] owns them.
///
/// A workqueue runs a limited number of items at once. The initial namespace has a workqueue of its
/// own, so that other namespaces cannot delay its requests.
pub(super) struct RequestWorkqueues {
    pub(super) initial_net: Workqueue,
    other_nets: Workqueue,
    /// Dropping the owners waits for the last request.
    _owners: [WorkqueueOwner; 2],
}

impl RequestWorkqueues {
    pub(super) fn new() -> Result<Self> {
        let (initial_owner, initial_net) = Workqueue::without_reclaim(c"ferry_netlink")?;
        let (other_owner, other_nets) = Workqueue::without_reclaim(c"ferry_netlink_ns")?;
        Ok(Self {
            initial_net,
            other_nets,
            _owners: [initial_owner, other_owner],
        })
    }
}

/// The work item that answers one request. It runs once, and the workqueue holds its only
/// reference.
#[pin_data]
struct DeferredJob {
    control: Arc<Control>,
    handler: RequestHandler,
    #[pin]
    request: Mutex<Option<(DeferredRequest, Claim)>>,
    #[pin]
    work: Work<Self>,
}

impl Task for DeferredJob {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let Some((request, claim)) = this.request.lock().take() else {
            return;
        };
        request.answer(|request| {
            let result = (this.handler)(&this.control, request);
            // Release the quota before the acknowledgement, upon which the sender may ask again.
            drop(claim);
            result
        });
    }
}

impl Control {
    /// Queues the request for `handler` to answer. The caller must return the result to netlink,
    /// because success is the error [`DEFERRED`].
    pub(super) fn defer(
        self: &Arc<Self>,
        request: &Request<'_>,
        handler: RequestHandler,
    ) -> Result {
        let account = self.check_namespace(request)?;
        // The lock also serialises the claims below.
        let guard = self.workqueues.lock();
        let workqueues = (*guard).as_ref().ok_or(ENODEV)?;
        let workqueue = if account.is_host() {
            &workqueues.initial_net
        } else {
            &workqueues.other_nets
        };
        let claim = account
            .claim(Resource::Requests, WAITING_MAX)
            .ok_or_else(|| request.refuse(EBUSY, c"too many requests are waiting"))?;
        let deferred = (request.defer(), claim);
        let job = pin_init!(DeferredJob {
            control: self.clone(),
            handler,
            request <- new_mutex!(Some(deferred)),
            work <- new_work!(workqueue),
        });
        Arc::pin_init(job, GFP_KERNEL)?.kick();

        Err(DEFERRED)
    }
}
