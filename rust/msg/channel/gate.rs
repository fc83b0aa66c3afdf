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
pub(super) const FULL_WEIGHT: u32 = 16;

/// The part of the node's limit that a service may have even while others have all of it.
const RESERVED_PART: u32 = 16;

#[derive(Default)]
struct State {
    is_closed: bool,
    /// Channels whose client is deciding whether to accept them.
    accepting: usize,
}

/// Lets a service be withdrawn while channels are being accepted. One for each service.
#[pin_data]
pub(in crate::msg) struct Gate {
    /// What the channels of all the node's services weigh.
    accepted: Arc<Atomic<u32>>,
    /// What this service's own weigh.
    own: Atomic<u32>,
    #[pin]
    state: SpinLock<State>,
}

impl Gate {
    pub(in crate::msg) fn new(accepted: Arc<Atomic<u32>>) -> Result<Arc<Self>> {
        let init = pin_init!(Self { accepted, own: Atomic::new(0), state <- new_spinlock!(State::default()) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Counts a channel against its node's limit, or fails with `EMFILE`.
    pub(in crate::msg) fn admit(self: &Arc<Self>, is_elastic: bool) -> Result<Admission> {
        let admission = Admission {
            gate: self.clone(),
            weight: Atomic::new(0),
        };
        let has_room = admission.weigh(if is_elastic { 1 } else { FULL_WEIGHT });
        has_room.then_some(admission).ok_or(EMFILE)
    }

    /// Lets no more channels be accepted, and waits for any that is being.
    pub(in crate::msg) fn close(&self) {
        self.state.lock().is_closed = true;
        wait::until(self, || self.state.lock().accepting == 0);
    }
}

/// A channel's count against its node's limit, which lasts until the channel's memory is free.
pub(in crate::msg) struct Admission {
    gate: Arc<Gate>,
    weight: Atomic<u32>,
}

impl Admission {
    /// Changes the channel's weight, unless that would be a gain beyond the limit. Only whoever has
    /// the channel's callbacks calls this.
    pub(super) fn weigh(&self, weight: u32) -> bool {
        let (accepted, before) = (&self.gate.accepted, self.weight.load(Relaxed));
        let change = weight.wrapping_sub(before);
        let total = accepted.fetch_add(change, Relaxed).wrapping_add(change);
        let own = self
            .gate
            .own
            .fetch_add(change, Relaxed)
            .wrapping_add(change);
        let limit = settings::NODE_MAX_ACCEPTED.get() * FULL_WEIGHT;
        let has_room = weight <= before || total <= limit || own <= limit / RESERVED_PART;
        if has_room {
            self.weight.store(weight, Relaxed);
        } else {
            accepted.fetch_sub(change, Relaxed);
            self.gate.own.fetch_sub(change, Relaxed);
        }
        has_room
    }

    /// Calls `accept`, unless the service has been withdrawn.
    pub(super) fn while_listening<R>(&self, accept: impl FnOnce() -> R) -> Option<R> {
        match &mut *self.gate.state.lock() {
            state if state.is_closed => return None,
            state => state.accepting += 1,
        }
        let result = accept();
        self.gate.state.lock().accepting -= 1;
        wait::wake(&*self.gate);
        Some(result)
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.weigh(0);
    }
}
