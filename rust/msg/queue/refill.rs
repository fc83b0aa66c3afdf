// SPDX-License-Identifier: GPL-2.0

//! Making a queue's MRs, which may wait for memory and for the adapter's firmware.

use super::Queue;
use crate::os::{
    task::NoIo,
    work::{new_work, Kick, Task, Work, Workqueue},
};
use kernel::{prelude::*, sync::Arc};

/// The wait after a failure. Whatever needs the MRs is tried again on each of the session's ticks.
const RETRY_MS: u64 = 100;

/// The second work item of a queue, which holds it until the queue ends.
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
        let (_no_io, queue) = (NoIo::enter(), this.queue.as_arc_borrow());
        let mut sending = queue.sending.lock();
        let order = sending
            .half
            .as_mut()
            .and_then(|it| it.bulk.pool.start_refill());
        sending.is_refilling = order.is_some();
        drop(sending);
        let Some(mut order) = order else {
            return;
        };
        let paying = queue.account.pay();
        let filled = order.run();
        drop(paying);

        let sending = &mut *queue.sending.lock();
        let Some(sender) = sending.half.as_deref_mut() else {
            return;
        };
        if let Some((token, done)) = sender.bulk.pool.finish_refill(&mut order) {
            sending
                .proto
                .handle_completion(token, done, &mut sender.bulk);
        }
        let goes_on = filled.is_ok() || sender.bulk.pool.must_replace();
        sending.proto.on_device_room();
        queue.transmit(sending);
        match goes_on {
            true => this.kick(),
            false => this.kick_in(RETRY_MS),
        }
    }
}
