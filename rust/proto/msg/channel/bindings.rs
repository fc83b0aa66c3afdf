// SPDX-License-Identifier: GPL-2.0

//! The queues to which a channel is bound, and what the channel has asked of each.
//!
//! Within a channel, a queue is named by its index in a [`QueueSet`].

use super::wakes::Urgency;
use crate::proto::msg::device::DeviceRefusal;
use crate::proto::msg::set::{QueueSet, CHANNEL_QUEUES};
use crate::proto::msg::Host;

/// The session's assignment of queues to a channel.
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

/// A channel's state for each of its queues.
pub(super) struct QueueBindings<H: Host> {
    route: QueueAssignment,
    /// Where to send a [`ScheduleRequest`](super::ScheduleRequest) for each bound queue.
    handles: [Option<H::QueueRef>; CHANNEL_QUEUES],
    /// The urgency that each queue has been told, or is about to be told. A queue needs a request
    /// only when the channel's urgency rises above this.
    scheduled: [Urgency; CHANNEL_QUEUES],
    /// The queues whose device has refused work. Each will call the channel again to retry it.
    blocked: QueueSet,
    /// The reason for the latest refusal, until the queue has been told.
    refusal: Option<DeviceRefusal>,
    /// The queues that have set MRs aside for the channel.
    reserved: QueueSet,
    has_ever_reserved: bool,
}

impl<H: Host> QueueBindings<H> {
    pub(super) fn new() -> Self {
        Self {
            route: QueueAssignment::default(),
            handles: Default::default(),
            scheduled: Default::default(),
            blocked: QueueSet::NONE,
            refusal: None,
            reserved: QueueSet::NONE,
            has_ever_reserved: false,
        }
    }

    pub(super) fn bind(&mut self, queue: usize, handle: H::QueueRef) {
        self.handles[queue] = Some(handle);
        self.scheduled[queue] = Urgency::None;
    }

    pub(super) fn unbind_all(&mut self) {
        self.handles = Default::default();
        self.scheduled = Default::default();
        self.blocked = QueueSet::NONE;
    }

    pub(super) fn handle_queue_down(&mut self, queue: usize) {
        self.reserved.set(queue, false);
        self.blocked.set(queue, false);
        self.handles[queue] = None;
    }

    pub(super) fn route(&self) -> QueueAssignment {
        self.route
    }

    /// Returns whether the stream has moved to a new home queue.
    pub(super) fn set_route(&mut self, route: QueueAssignment) -> bool {
        let has_moved = route.home != self.route.home && !route.home.is_empty();
        self.route = route;
        has_moved
    }

    pub(super) fn home(&self) -> QueueSet {
        self.route.home
    }

    pub(super) fn is_home(&self, queue: usize) -> bool {
        self.route.home.contains(queue)
    }

    pub(super) fn home_handle(&self) -> Option<&H::QueueRef> {
        self.handles[self.route.home.first()?].as_ref()
    }

    pub(super) fn scheduled(&self, queue: usize) -> Urgency {
        self.scheduled[queue]
    }

    /// Records the urgency that a queue is told directly, while it is calling the channel.
    pub(super) fn set_scheduled(&mut self, queue: usize, urgency: Urgency) {
        self.scheduled[queue] = urgency;
    }

    /// Raises a queue's urgency. If that is a change, returns the handle to send the request to.
    pub(super) fn raise_scheduled(
        &mut self,
        queue: usize,
        urgency: Urgency,
    ) -> Option<H::QueueRef> {
        let scheduled = self.scheduled.get_mut(queue)?;
        if *scheduled >= urgency {
            return None;
        }
        *scheduled = urgency;
        self.handles.get(queue)?.clone()
    }

    pub(super) fn blocked(&self) -> QueueSet {
        self.blocked
    }

    pub(super) fn block(&mut self, queue: usize, refusal: DeviceRefusal) {
        self.blocked.set(queue, true);
        self.refusal = Some(refusal);
    }

    pub(super) fn unblock(&mut self, queue: usize) {
        self.blocked.set(queue, false);
    }

    pub(super) fn take_refusal(&mut self) -> Option<DeviceRefusal> {
        self.refusal.take()
    }

    pub(super) fn reserved(&self) -> QueueSet {
        self.reserved
    }

    /// The running queues that have not set MRs aside for the channel.
    pub(super) fn unreserved(&self) -> QueueSet {
        self.route.running - self.reserved
    }

    pub(super) fn has_ever_reserved(&self) -> bool {
        self.has_ever_reserved
    }

    pub(super) fn mark_reserved(&mut self, queue: usize) {
        self.reserved.set(queue, true);
        self.has_ever_reserved = true;
    }
}
