// SPDX-License-Identifier: GPL-2.0

//! The queues to which a channel is bound, and what the channel has asked of each.
//!
//! Within a channel, a queue is named by its index in a [`QueueSet`].

use super::wakes::Urgency;
use crate::proto::msg::device::DeviceRefusal;
use crate::proto::msg::set::{QueueSet, CHANNEL_QUEUES};
use crate::proto::msg::Host;

/// The session's assignment of queues to a channel, which is also called the channel's *route*.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct QueueAssignment {
    /// The *home queue*, on which this end sends its stream. The set has at most one member.
    pub(crate) home: QueueSet,
    /// The queues that may become the home queue. An acceptor moves to one of them when the
    /// opener's stream arrives on it.
    pub(crate) usable: QueueSet,
    /// The queues over which a large read may be striped.
    pub(crate) stripes: QueueSet,
    /// All of the channel's queues that work.
    pub(crate) running: QueueSet,
}

/// A channel's state for each of its queues. This is plain data, which only the channel changes.
pub(super) struct QueueBindings<H: Host> {
    pub(super) route: QueueAssignment,
    /// Where to send a [`ScheduleRequest`](super::ScheduleRequest) for each bound queue.
    pub(super) handles: [Option<H::QueueRef>; CHANNEL_QUEUES],
    /// The urgency that each queue has been told, or is about to be told. A queue needs a request
    /// only when the channel's urgency rises above this.
    pub(super) scheduled: [Urgency; CHANNEL_QUEUES],
    /// The queues whose device has refused work. Each will call the channel again to retry it.
    pub(super) blocked: QueueSet,
    /// The reason for the latest refusal, until the queue has been told.
    pub(super) refusal: Option<DeviceRefusal>,
    /// The queues that have set MRs aside for the channel.
    pub(super) reserved: QueueSet,
    /// Some queue has been in `reserved`, even if that queue has died since.
    pub(super) has_ever_reserved: bool,
}

impl_default!(QueueBindings<H>: route, handles, scheduled, blocked, refusal, reserved,
    has_ever_reserved);

impl<H: Host> QueueBindings<H> {
    /// Raises a queue's urgency. If that is a change, returns the handle to send the request to.
    pub(super) fn schedule(&mut self, queue: usize, urgency: Urgency) -> Option<H::QueueRef> {
        let scheduled = self.scheduled.get_mut(queue)?;
        if *scheduled >= urgency {
            return None;
        }
        *scheduled = urgency;
        self.handles.get(queue)?.clone()
    }

    pub(super) fn is_home(&self, queue: usize) -> bool {
        self.route.home.contains(queue)
    }

    pub(super) fn block(&mut self, queue: usize, refusal: DeviceRefusal) {
        self.blocked.set(queue, true);
        self.refusal = Some(refusal);
    }
}
