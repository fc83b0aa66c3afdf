// SPDX-License-Identifier: GPL-2.0

//! Timing a queue's traffic, and keeping what it has in flight in proportion to its speed.
//!
//! Only a session with several lanes does either. The limit keeps a probe from waiting behind so
//! much data on a slow lane that the lane is taken for dead.

use crate::proto::msg::device::{
    Access, DeviceRefusal, LocalRange, MrId, MrPriority, QueueDevice, RemoteRange, WorkToken,
};
use crate::proto::msg::Memory;

/// What a queue has carried while it was loaded.
#[derive(Clone, Copy, Default)]
pub(crate) struct SpeedSample {
    pub(crate) bytes: u64,
    pub(crate) ns: u64,
}

#[derive(Default)]
pub(super) struct Meter {
    /// The most bytes of transfers in flight, or 0 with no limit and no timing.
    pub(super) in_flight_limit: u32,
    in_flight: u32,
    since_ns: u64,
    pub(super) sample: SpeedSample,
}

impl Meter {
    /// With less in flight than this, time shows the latency and not the speed.
    fn is_loaded<M: Memory>(&self) -> bool {
        self.in_flight_limit != 0 && self.in_flight >= M::STRIPE_MIN / 4
    }

    pub(super) fn on_posted<M: Memory>(&mut self, len: u32, device: &impl QueueDevice<M>) {
        let was_loaded = self.is_loaded::<M>();
        self.in_flight = self.in_flight.saturating_add(len);
        if !was_loaded && self.is_loaded::<M>() {
            self.since_ns = device.now_ns();
        }
    }

    pub(super) fn on_completed<M: Memory>(&mut self, len: u32, device: &impl QueueDevice<M>) {
        if self.is_loaded::<M>() {
            let now = device.now_ns();
            let since = core::mem::replace(&mut self.since_ns, now);
            // A limit may have been set since the traffic started.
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

/// A device whose transfers a meter sees.
pub(super) struct MeteredDevice<'a, D> {
    pub(super) device: &'a mut D,
    pub(super) meter: &'a mut Meter,
    /// Other channels have been refused, and the room that comes free is theirs.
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
        span: LocalRange<'_, M>,
        access: Access,
        is_shared: bool,
        claim: MrPriority,
    ) -> Result<(MrId, RemoteRange), DeviceRefusal> {
        self.device.lend(span, access, is_shared, claim)
    }

    fn reclaim(&mut self, mr: MrId, token: WorkToken) -> bool {
        self.device.reclaim(mr, token)
    }

    fn transfer(
        &mut self,
        mut span: LocalRange<'_, M>,
        remote: RemoteRange,
        access: Access,
        claim: MrPriority,
        token: WorkToken,
    ) -> Result<u32, DeviceRefusal> {
        if self.must_wait {
            return Err(DeviceRefusal::SendQueueFull);
        }
        if self.meter.in_flight_limit != 0 {
            if self.meter.in_flight >= self.meter.in_flight_limit {
                return Err(DeviceRefusal::SendQueueFull);
            }
            span.len = span.len.min(self.meter.in_flight_limit / 2);
        }
        let len = self.device.transfer(span, remote, access, claim, token)?;
        self.meter.on_posted(len, self.device);
        Ok(len)
    }

    fn now_ns(&self) -> u64 {
        self.device.now_ns()
    }
}
