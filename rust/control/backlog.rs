// SPDX-License-Identifier: GPL-2.0

//! The requests that wait for the fabric or a peer, each in a work item of its own.

use super::Control;
use crate::{
    account::{Claim, Resource},
    os::{
        genetlink::{Deferred, Request, DEFERRED},
        work::{new_work, Kick, Task, Work, Workqueue, WorkqueueOwner},
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

type RequestHandler = fn(&Control, &Request<'_>) -> Result;

/// Requests that may wait in a namespace. Each takes a thread.
const WAITING_MAX: u32 = 512;

/// A workqueue runs only so many items at once, so the initial namespace has its own.
pub(super) struct Backlog {
    pub(super) host: Workqueue,
    others: Workqueue,
    /// Dropping them waits for the last request.
    _owners: [WorkqueueOwner; 2],
}

impl Backlog {
    pub(super) fn new() -> Result<Self> {
        let (host_owner, host) = Workqueue::ordinary(c"ferry_netlink")?;
        let (others_owner, others) = Workqueue::ordinary(c"ferry_netlink_ns")?;
        Ok(Self {
            host,
            others,
            _owners: [host_owner, others_owner],
        })
    }
}

#[pin_data]
struct DeferredJob {
    control: Arc<Control>,
    handler: RequestHandler,
    #[pin]
    request: Mutex<Option<(Deferred, Claim)>>,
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
            // Before the acknowledgement, upon which the sender may ask again.
            drop(claim);
            result
        });
    }
}

impl Control {
    /// Has `handler` answer the request later. Whoever calls this returns its result to netlink.
    pub(super) fn defer(
        self: &Arc<Self>,
        request: &Request<'_>,
        handler: RequestHandler,
    ) -> Result {
        let account = self.check_namespace(request)?;
        let backlog = self.backlog.lock();
        let open = (*backlog).as_ref().ok_or(ENODEV)?;
        let queue = if account.is_host() {
            &open.host
        } else {
            &open.others
        };
        let claim = account
            .claim(Resource::Requests, WAITING_MAX)
            .ok_or_else(|| request.refuse(EBUSY, c"too many requests are waiting"))?;
        let deferred = (request.defer(), claim);
        let job = pin_init!(DeferredJob {
            control: self.clone(),
            handler,
            request <- new_mutex!(Some(deferred)),
            work <- new_work!(queue),
        });
        Arc::pin_init(job, GFP_KERNEL)?.kick();

        Err(DEFERRED)
    }
}
