// SPDX-License-Identifier: GPL-2.0

//! What a channel that a peer has opened holds of its service and its node.

use crate::{os::wait, settings};
use kernel::{
    new_spinlock,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, SpinLock,
    },
};

/// What a channel with all its memory weighs against `node_max_accepted`, which is there to bound
/// memory. An elastic one weighs from 1 to this.
pub(super) const FULL_CHANNEL_WEIGHT: u32 = 16;

/// The part of the node's limit that a service may have even while others have all of it.
const RESERVED_PART: u32 = 16;

#[derive(Default)]
struct AcceptState {
    is_closed: bool,
    /// Channels whose client is deciding whether to accept them.
    accepting: usize,
}

/// Lets a service be withdrawn while channels are being accepted. One for each service.
#[pin_data]
pub(in crate::msg) struct AcceptQuota {
    /// What the channels of all the node's services weigh.
    node_weight: Arc<Atomic<u32>>,
    /// What this service's own weigh.
    service_weight: Atomic<u32>,
    #[pin]
    state: SpinLock<AcceptState>,
}

impl AcceptQuota {
    pub(in crate::msg) fn new(accepted: Arc<Atomic<u32>>) -> Result<Arc<Self>> {
        let init = pin_init!(Self { node_weight: accepted, service_weight: Atomic::new(0), state <- new_spinlock!(AcceptState::default()) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Counts a channel against its node's limit, or fails with `EMFILE`.
    pub(in crate::msg) fn charge(self: &Arc<Self>, is_elastic: bool) -> Result<QuotaCharge> {
        let admission = QuotaCharge {
            quota: self.clone(),
            weight: Atomic::new(0),
        };
        let has_room = admission.set_weight(if is_elastic { 1 } else { FULL_CHANNEL_WEIGHT });
        has_room.then_some(admission).ok_or(EMFILE)
    }

    /// Lets no more channels be accepted, and waits for any that is being.
    pub(in crate::msg) fn close(&self) {
        self.state.lock().is_closed = true;
        wait::until(self, || self.state.lock().accepting == 0);
    }
}

/// A channel's count against its node's limit, which lasts until the channel's memory is free.
pub(in crate::msg) struct QuotaCharge {
    quota: Arc<AcceptQuota>,
    weight: Atomic<u32>,
}

impl QuotaCharge {
    /// Changes the channel's weight, unless that would be a gain beyond the limit. Only whoever has
    /// the channel's callbacks calls this.
    pub(super) fn set_weight(&self, weight: u32) -> bool {
        let (accepted, before) = (&self.quota.node_weight, self.weight.load(Relaxed));
        let change = weight.wrapping_sub(before);
        let total = accepted.fetch_add(change, Relaxed).wrapping_add(change);
        let own = self
            .quota
            .service_weight
            .fetch_add(change, Relaxed)
            .wrapping_add(change);
        let limit = settings::NODE_MAX_ACCEPTED.get() * FULL_CHANNEL_WEIGHT;
        let has_room = weight <= before || total <= limit || own <= limit / RESERVED_PART;
        if has_room {
            self.weight.store(weight, Relaxed);
        } else {
            accepted.fetch_sub(change, Relaxed);
            self.quota.service_weight.fetch_sub(change, Relaxed);
        }
        has_room
    }

    /// Calls `accept`, unless the service has been withdrawn.
    pub(super) fn while_listening<R>(&self, accept: impl FnOnce() -> R) -> Option<R> {
        match &mut *self.quota.state.lock() {
            state if state.is_closed => return None,
            state => state.accepting += 1,
        }
        let result = accept();
        self.quota.state.lock().accepting -= 1;
        wait::wake(&*self.quota);
        Some(result)
    }
}

impl Drop for QuotaCharge {
    fn drop(&mut self) {
        self.set_weight(0);
    }
}
