// SPDX-License-Identifier: GPL-2.0

//! Freeing what a connection leaves behind.
//!
//! Destroying a CM ID waits for the port to send and for the CM's workqueue, which has no rescuer.
//! Freeing an MR waits for the adapter's firmware. Any of them may be why the connection ended, so
//! this runs on a workqueue that neither traffic nor timeouts use.

use super::{setup::Setup, Link};
use crate::{
    msg::wire::DeadQueuePair,
    os::{
        task::NoIo,
        work::{new_work, Kick, Queue, Task, Work},
    },
    proto::msg::Error as Failure,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

pub(super) enum Remains {
    /// Its session has been told already.
    Lane(DeadQueuePair),
    /// See [`Setup::fail`] for when its owner is told.
    Setup(KBox<Setup>, Arc<Link>, Failure),
}

/// Each link has one from the start, so that ending needs no memory.
#[pin_data]
pub(super) struct Teardown {
    #[pin]
    remains: Mutex<Option<Remains>>,
    #[pin]
    work: Work<Self>,
}

impl Teardown {
    pub(super) fn new(queue: &Queue) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            remains <- new_mutex!(None),
            work <- new_work!(queue),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Called at most once.
    pub(super) fn start(self: &Arc<Self>, remains: Remains) {
        *self.remains.lock() = Some(remains);
        self.kick();
    }
}

impl Task for Teardown {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let remains = this.remains.lock().take();
        match remains {
            Some(Remains::Lane(queue_pair)) => drop(queue_pair),
            Some(Remains::Setup(mut setup, link, why)) => setup.free(&link, why),
            None => {}
        }
    }
}
