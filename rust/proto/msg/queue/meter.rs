// SPDX-License-Identifier: GPL-2.0

//! Timing a queue's traffic, and limiting the bytes that it has in flight.
//!
//! Only a session with several lanes does either. The timing gives the lane's speed. The limit
//! keeps a probe from waiting behind so much data on a slow lane that the lane is taken for dead.

use crate::proto::msg::device::{
    Access, DeviceRefusal, LocalRange, MrId, MrPriority, QueueDevice, RemoteRange, WorkToken,
};
use crate::proto::msg::Memory;

/// The bytes that a queue has carried while it was loaded, and the time that they took.
#[derive(Clone, Copy, Default)]
pub(crate) struct SpeedSample {
    pub(crate) bytes: u64,
    pub(crate) ns: u64,
}

#[derive(Default)]
pub(super) struct Meter {
    /// The most bytes in flight, or 0 for no limit and no timing.
    pub(super) in_flight_limit: u32,
    /// The bytes of transfers and timed frames that have been posted, and have not completed.
    in_flight: u32,
    /// The start of the time that is not in `sample` yet, or 0 while the queue is not loaded.
    since_ns: u64,
    pub(super) sample: SpeedSample,
}

impl Meter {
    /// Whether so much is in flight that the time shows the lane's speed, and not its latency.
    fn is_loaded<M: Memory>(&self) -> bool {
        self.in_flight_limit != 0 && self.in_flight >= M::STRIPE_MIN / 4
    }

    pub(super) fn handle_posted<M: Memory>(&mut self, len: u32, device: &impl QueueDevice<M>) {
        let was_loaded = self.is_loaded::<M>();
        self.in_flight = self.in_flight.saturating_add(len);
        if !was_loaded && self.is_loaded::<M>() {
            self.since_ns = device.now_ns();
        }
    }

    pub(super) fn handle_completed<M: Memory>(&mut self, len: u32, device: &impl QueueDevice<M>) {
        if self.is_loaded::<M>() {
            let now = device.now_ns();
            let since = core::mem::replace(&mut self.since_ns, now);
            // The start is not known if timing was turned on while the queue was loaded.
            if since != 0 {
                self.sample.ns += now.saturating_sub(since);
                self.sample.bytes += u64::from(len);
            }
        }
        self.in_flight = self.in_flight.saturating_sub(len);
        if !self.is_loaded::<M>() {
            self.since_ns = 0;
        }
    }
}

/// A queue's device, wrapped so that transfers are timed and kept within the meter's limit.
pub(super) struct MeteredDevice<'a, D> {
    pub(super) device: &'a mut D,
    pub(super) meter: &'a mut Meter,
    /// Other channels wait for room in the send queue, and must not be overtaken.
    pub(super) must_wait: bool,
}

impl<M: Memory, D: QueueDevice<M>> QueueDevice<M> for MeteredDevice<'_, D> {
    fn reserve(&mut self) -> Result<(), DeviceRefusal> {
        self.device.reserve()
    }

    fn unreserve(&mut self) {
        self.device.unreserve();
    }

    fn lend(
        &mut self,
        local: LocalRange<'_, M>,
        access: Access,
        is_shared: bool,
        priority: MrPriority,
    ) -> Result<(MrId, RemoteRange), DeviceRefusal> {
        self.device.lend(local, access, is_shared, priority)
    }

    fn reclaim(&mut self, mr: MrId, token: WorkToken) -> bool {
        self.device.reclaim(mr, token)
    }

    fn transfer(
        &mut self,
        mut local: LocalRange<'_, M>,
        remote: RemoteRange,
        access: Access,
        priority: MrPriority,
        token: WorkToken,
    ) -> Result<u32, DeviceRefusal> {
        let limit = self.meter.in_flight_limit;
        if self.must_wait || (limit != 0 && self.meter.in_flight >= limit) {
            return Err(DeviceRefusal::SendQueueFull);
        }
        if limit != 0 {
            // At least two transfers fit, so the queue stays loaded when one of them completes.
            local.len = local.len.min(limit / 2);
        }
        let len = self
            .device
            .transfer(local, remote, access, priority, token)?;
        self.meter.handle_posted(len, self.device);
        Ok(len)
    }

    fn now_ns(&self) -> u64 {
        self.device.now_ns()
    }
}
