// SPDX-License-Identifier: GPL-2.0

//! Makes and frees a queue's MRs. That may wait for memory and for the adapter's firmware, so it
//! has its own work item, on `ferry_refill`.

use super::Queue;
use crate::os::{
    task::NoIo,
    work::{new_work, Kick, Task, Work, Workqueue},
};
use kernel::{prelude::*, sync::Arc};

/// The delay after a failure to make MRs. Work that lacks an MR is also retried on each tick.
const RETRY_MS: u64 = 100;

/// A queue's second work item. The queue holds it until the queue ends, which breaks the cycle of
/// references.
#[pin_data]
pub(super) struct MrRefill {
    queue: Arc<Queue>,
    #[pin]
    work: Work<Self>,
}

impl MrRefill {
    pub(super) fn new(queue: &Arc<Queue>, workqueue: &Workqueue) -> Result<Arc<Self>> {
        let init = pin_init!(Self { queue: queue.clone(), work <- new_work!(workqueue) });
        Arc::pin_init(init, GFP_KERNEL)
    }
}

impl Task for MrRefill {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let queue = this.queue.as_arc_borrow();
        let mut sending = queue.sending.lock();
        let sender = sending.sender.as_mut();
        let job = sender.and_then(|sender| sender.bulk.pool.start_refill());
        sending.is_refilling = job.is_some();
        drop(sending);
        let Some(mut job) = job else {
            return;
        };
        let charging = queue.account.charge_allocations();
        let filled = job.run();
        drop(charging);

        // `job` outlives this guard, so the MRs that are left in it are freed without the lock.
        let sending = &mut *queue.sending.lock();
        let Some(sender) = sending.sender.as_deref_mut() else {
            return;
        };
        let bulk = &mut sender.bulk;
        if let Some((token, result)) = bulk.pool.finish_refill(&mut job) {
            sending.proto.handle_completion(token, result, bulk);
        }
        let run_again_now = filled.is_ok() || bulk.pool.must_replace();
        sending.proto.handle_device_room();
        queue.transmit(sending);
        if run_again_now {
            this.kick();
        } else {
            this.kick_in(RETRY_MS);
        }
    }
}
