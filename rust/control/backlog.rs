// SPDX-License-Identifier: GPL-2.0

//! The requests that wait for the fabric or a peer, each in a work item of its own.

use super::Control;
use crate::os::{
    genetlink::{Deferred, Request, DEFERRED},
    work::{new_work, Kick, Task, Work, Workqueue, WorkqueueOwner},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

type Handler = fn(&Control, &Request<'_>) -> Result;

/// The requests of one kind of sender. Each takes a thread.
struct Line {
    /// How many more may wait.
    room: u32,
    queue: Workqueue,
    /// Dropping it waits for the last request.
    _owner: WorkqueueOwner,
}

impl Line {
    fn new(name: &CStr, room: u32) -> Result<Self> {
        let (_owner, queue) = Workqueue::ordinary(name)?;
        Ok(Self {
            room,
            queue,
            _owner,
        })
    }
}

/// A queue runs only so many items at once, so the admins of user namespaces get their own.
pub(super) struct Backlog {
    host_admin: Line,
    others: Line,
}

impl Backlog {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            host_admin: Line::new(c"ferry_netlink", 512)?,
            others: Line::new(c"ferry_netlink_ns", 256)?,
        })
    }

    fn line_of(&mut self, is_host_admin: bool) -> &mut Line {
        match is_host_admin {
            true => &mut self.host_admin,
            false => &mut self.others,
        }
    }
}

#[pin_data]
struct Job {
    control: Arc<Control>,
    handler: Handler,
    #[pin]
    request: Mutex<Option<Deferred>>,
    #[pin]
    work: Work<Self>,
}

impl Task for Job {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let Some(request) = this.request.lock().take() else {
            return;
        };
        request.answer(|request| {
            let result = (this.handler)(&this.control, request);
            // Before the acknowledgement, upon which the sender may ask again.
            if let Some(backlog) = &mut *this.control.backlog.lock() {
                backlog.line_of(request.is_from_host_admin()).room += 1;
            }
            result
        });
    }
}

impl Control {
    /// Has `handler` answer the request later. Whoever calls this returns its result to netlink.
    pub(super) fn defer(self: &Arc<Self>, request: &Request<'_>, handler: Handler) -> Result {
        self.admit(request)?;
        let deferred = request.defer();
        let mut backlog = self.backlog.lock();
        let open = (*backlog).as_mut().ok_or(ENODEV)?;
        let Line { room, queue, .. } = open.line_of(deferred.is_from_host_admin);
        if *room == 0 {
            return Err(request.refuse(EBUSY, c"too many requests are waiting"));
        }
        let job = pin_init!(Job {
            control: self.clone(),
            handler,
            request <- new_mutex!(Some(deferred)),
            work <- new_work!(queue),
        });
        Arc::pin_init(job, GFP_KERNEL)?.kick();
        *room -= 1;
        Err(DEFERRED)
    }
}
