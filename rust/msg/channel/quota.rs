// SPDX-License-Identifier: GPL-2.0

//! Limits the memory of the channels that peers open, and lets a service stop accepting channels.
//!
//! Each accepted channel has a *weight* that stands for its memory. The `node_max_accepted` setting
//! limits the total weight of a node's channels.

use crate::{os::wait, settings};
use kernel::{
    new_spinlock,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, SpinLock,
    },
};

/// The weight of a channel that has all its memory. An elastic channel weighs from 1 to this.
pub(super) const FULL_CHANNEL_WEIGHT: u32 = 16;

/// A service may always have the node's limit divided by this, even if other services have used up
/// the limit.
const RESERVE_DIVISOR: u32 = 16;

#[derive(Default)]
struct AcceptState {
    is_closed: bool,
    /// The number of `accept` callbacks that are running.
    accepting: usize,
}

/// One service's share of its node's limit, and whether the service still accepts channels. The
/// service's listener and each accepted channel hold a reference.
#[pin_data]
pub(in crate::msg) struct AcceptQuota {
    /// The total weight of the channels of all the node's services.
    node_weight: Arc<Atomic<u32>>,
    /// The total weight of this service's channels.
    service_weight: Atomic<u32>,
    #[pin]
    state: SpinLock<AcceptState>,
}

impl AcceptQuota {
    pub(in crate::msg) fn new(node_weight: Arc<Atomic<u32>>) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            node_weight,
            service_weight: Atomic::new(0),
            state <- new_spinlock!(AcceptState::default()),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Counts a channel against its node's limit, or fails with `EMFILE`.
    pub(in crate::msg) fn charge(self: &Arc<Self>, is_elastic: bool) -> Result<QuotaCharge> {
        let charge = QuotaCharge {
            quota: self.clone(),
            weight: Atomic::new(0),
        };
        if !charge.set_weight(if is_elastic { 1 } else { FULL_CHANNEL_WEIGHT }) {
            return Err(EMFILE);
        }
        Ok(charge)
    }

    /// Stops accepting channels, and sleeps until no `accept` callback is running.
    pub(in crate::msg) fn close(&self) {
        self.state.lock().is_closed = true;
        wait::until(self, || self.state.lock().accepting == 0);
    }
}

/// One channel's weight in an [`AcceptQuota`]. It counts until the channel's memory is freed.
pub(in crate::msg) struct QuotaCharge {
    quota: Arc<AcceptQuota>,
    weight: Atomic<u32>,
}

impl QuotaCharge {
    pub(super) fn is_in(&self, quota: &Arc<AcceptQuota>) -> bool {
        Arc::ptr_eq(&self.quota, quota)
    }

    /// Changes the channel's weight. Returns `false`, and changes nothing, if an increase would
    /// exceed the limit. Calls do not race: once the channel exists, only its callback context
    /// makes them.
    pub(super) fn set_weight(&self, weight: u32) -> bool {
        let quota = &*self.quota;
        let old_weight = self.weight.load(Relaxed);
        // A decrease wraps around, and so subtracts when it is added.
        let change = weight.wrapping_sub(old_weight);
        let add_to = |total: &Atomic<u32>| total.fetch_add(change, Relaxed).wrapping_add(change);
        let node_weight = add_to(&quota.node_weight);
        let service_weight = add_to(&quota.service_weight);
        let limit = settings::NODE_MAX_ACCEPTED.get() * FULL_CHANNEL_WEIGHT;
        let is_in_reserve = service_weight <= limit / RESERVE_DIVISOR;
        let has_room = weight <= old_weight || node_weight <= limit || is_in_reserve;
        if has_room {
            self.weight.store(weight, Relaxed);
        } else {
            quota.node_weight.fetch_sub(change, Relaxed);
            quota.service_weight.fetch_sub(change, Relaxed);
        }
        has_room
    }

    /// Calls `accept`, unless the service has been withdrawn. [`AcceptQuota::close`] waits for the
    /// call to return.
    pub(super) fn while_listening<R>(&self, accept: impl FnOnce() -> R) -> Option<R> {
        let mut state = self.quota.state.lock();
        if state.is_closed {
            return None;
        }
        state.accepting += 1;
        drop(state);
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
