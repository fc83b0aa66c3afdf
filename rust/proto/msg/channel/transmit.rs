// SPDX-License-Identifier: GPL-2.0

//! What a channel has for its queues: chunks for their frames, and work for their devices.

use super::eager::Hindrance;
use super::ops::Stage;
use super::{Channel, Phase};
use crate::proto::msg::device::{Access, Claim, Device, Dma, Refusal};
use crate::proto::msg::frame::{Accept, Ack, Close, Open, Rewind, Writer, RESERVE, SEEN};
use crate::proto::msg::set::QueueSet;
use crate::proto::msg::{place_of, Error, Host, Operation as _};

/// So many bytes of plain messages are worth a frame, however busy the queue is.
const PACKED_BYTES: u64 = 2048;

/// How soon a channel wants a queue's next frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// It has nothing.
    #[default]
    None,
    /// It has an `Ack` that the client's next message is likely to take along.
    Lazy,
    /// It has plain messages or an `Ack`, which are packed while the queue is busy.
    Packed,
    /// Waiting for a completion would add a round trip to an operation.
    Now,
}

/// A channel needs more of a queue than the queue knows.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub(crate) id: u32,
    pub(crate) urgency: Urgency,
    /// No other queue is due a request.
    pub is_last: bool,
}

/// What a channel tells a queue that has it in hand.
pub(crate) struct Needs {
    pub(crate) urgency: Urgency,
    /// The device has just refused work, which is to be tried again.
    pub(crate) refusal: Option<Refusal>,
    /// The host has to make callbacks, or to pass on a request, once the queue's lock is dropped.
    pub(crate) attention: bool,
}

impl<H: Host> Channel<H> {
    fn has_close(&self) -> bool {
        self.due.close && self.phase == Phase::Closing && !self.client.is_deciding()
    }

    #[inline(always)]
    fn stream_urgency(&self) -> Urgency {
        if self.phase != Phase::Open || self.due.accept || !self.blocked.is_empty() {
            return self.unusual_urgency();
        }
        self.urgency_before(self.outbound.tail())
    }

    /// That of an open channel whose stream may be sent up to `limit`.
    #[inline(always)]
    fn urgency_before(&self, limit: u64) -> Urgency {
        match self.due.rewind || self.signals.has_output() {
            true => Urgency::Now,
            false => self.calm_urgency(limit),
        }
    }

    #[inline(always)]
    fn calm_urgency(&self, limit: u64) -> Urgency {
        let next = self.outbound.next();
        match limit.saturating_sub(next) {
            0 => self.due.ack,
            backlog if backlog >= PACKED_BYTES || next < self.operations_end => Urgency::Now,
            _ => Urgency::Packed,
        }
    }

    #[inline(never)]
    fn unusual_urgency(&self) -> Urgency {
        let is_due = match self.phase {
            _ if self.is_finished() => false,
            _ if self.remote == 0 => self.due.open && self.has_buffers(),
            _ if self.due.accept => self.is_provided(),
            Phase::Open => {
                let is_stuck = !(self.blocked & self.route.home).is_empty() && self.is_pushing();
                let pushed = self.ops.first(Stage::Unsent).filter(|_| is_stuck);
                let limit = pushed.and_then(|(_, entry)| entry.offset);
                return self.urgency_before(limit.unwrap_or(self.outbound.tail()));
            }
            _ => self.has_close(),
        };
        if is_due {
            Urgency::Now
        } else {
            Urgency::None
        }
    }

    /// The queues that have yet to set aside what bulk data needs.
    #[inline(always)]
    fn unreserved(&self) -> QueueSet {
        (self.route.running - self.reserved).when(self.config.reserve && self.phase == Phase::Open)
    }

    /// The queues for whose devices it has anything.
    #[inline(always)]
    pub(super) fn commands(&self) -> QueueSet {
        let bulk = &self.bulk;
        let transfers = bulk.borrower.commands() | bulk.fetches.commands;
        self.unreserved() | transfers | bulk.lender.commands | self.recalls.returned
    }

    /// The queues for whose frames it has anything but its stream.
    #[inline(always)]
    pub(super) fn loan_output(&self) -> QueueSet {
        let bulk = &self.bulk;
        bulk.lender.output | bulk.borrower.output() | self.recalls.output() | bulk.keys.output()
    }

    /// The queues that it needs at once, other than for its stream.
    #[inline(always)]
    fn busy_queues(&self) -> QueueSet {
        match (self.commands() | self.loan_output()).is_empty() {
            true => QueueSet::NONE,
            false => self.busy_queues_in_full(),
        }
    }

    #[inline(never)]
    fn busy_queues_in_full(&self) -> QueueSet {
        let bulk = &self.bulk;
        // On the stream's queue, a `Release` waits for the record's `Ack` or its reply.
        let releases = bulk.keys.output() - self.route.home;
        let output = bulk.lender.output | bulk.borrower.output() | self.recalls.output() | releases;
        let needed = (self.commands() - self.blocked) | output.when(!self.due.accept);
        (needed & self.route.running).when(!self.is_finished())
    }

    #[inline(always)]
    fn urgency_for(&self, queue: usize, busy: QueueSet) -> Urgency {
        match queue {
            _ if busy.has(queue) => Urgency::Now,
            _ if self.route.home.has(queue) => self.stream_urgency(),
            _ => Urgency::None,
        }
    }

    /// The first of `among` that needs to know more, and how urgently it is needed.
    #[inline(always)]
    fn unscheduled(&self, among: QueueSet, busy: QueueSet) -> Option<(usize, Urgency)> {
        among.into_iter().find_map(|queue| {
            let urgency = self.urgency_for(queue, busy);
            (urgency > self.scheduled[queue]).then_some((queue, urgency))
        })
    }

    /// What a queue has to be told, once. The host passes it on with no lock held.
    #[inline(always)]
    pub fn poll_request(&mut self) -> Option<(H::QueueRef, Request)> {
        // An atomic callback is short, and what it sends goes out together.
        if self.client.is_in_atomic_callback {
            return None;
        }
        let (queue, urgency, is_last) = match self.is_calm {
            true => (
                self.route.home.first()?,
                self.calm_urgency(self.outbound.tail()),
                true,
            ),
            false => self.next_unscheduled()?,
        };
        let scheduled = self.scheduled.get_mut(queue).filter(|it| **it < urgency)?;
        *scheduled = urgency;
        let request = Request {
            id: self.local,
            urgency,
            is_last,
        };
        Some((self.queues.get(queue)?.clone()?, request))
    }

    /// A queue that needs to know more, how urgently it is needed, and whether it is the last.
    #[inline(never)]
    fn next_unscheduled(&self) -> Option<(usize, Urgency, bool)> {
        let busy = self.busy_queues();
        let among = busy | self.route.home;
        let (queue, urgency) = self.unscheduled(among, busy)?;
        Some((
            queue,
            urgency,
            self.unscheduled(among - QueueSet::of(queue), busy)
                .is_none(),
        ))
    }

    /// What it needs of a queue, which is taken to know that from here on.
    ///
    /// If the queue `may_call_back`, the client of an atomic channel is not woken.
    #[inline(always)]
    pub(crate) fn report(&mut self, queue: usize, may_call_back: bool) -> Needs {
        debug_assert!(!self.is_short || self.check_calm());
        if !self.is_short || !self.route.home.has(queue) {
            return self.report_in_full(queue, may_call_back);
        }
        self.scheduled[queue] = self.calm_urgency(self.outbound.tail());
        Needs {
            urgency: self.scheduled[queue],
            refusal: None,
            attention: false,
        }
    }

    #[inline(never)]
    fn report_in_full(&mut self, queue: usize, may_call_back: bool) -> Needs {
        let (urgency, has_requests) = match self.check_calm() && self.route.home.has(queue) {
            true => (self.calm_urgency(self.outbound.tail()), false),
            false => self.unusual_needs(queue),
        };
        (self.scheduled[queue], self.is_short) = (urgency, false);
        let calls_back = may_call_back && self.config.atomic && self.defer_wake();
        Needs {
            urgency,
            refusal: self.refusal.take(),
            attention: calls_back || has_requests,
        }
    }

    /// How urgently it needs a queue, and whether it has requests for others.
    #[inline(never)]
    fn unusual_needs(&self, queue: usize) -> (Urgency, bool) {
        let busy = self.busy_queues();
        let others = (busy | self.route.home) - QueueSet::of(queue);
        (
            self.urgency_for(queue, busy),
            self.unscheduled(others, busy).is_some(),
        )
    }

    pub(super) fn dma<'a, D>(&self, queue: usize, device: &'a mut D) -> Dma<'a, D> {
        Dma {
            device,
            queue,
            place: place_of(self.local) as u16,
            claim: match self.reserved.has(queue) {
                true => Claim::Reserved,
                false => Claim::Needed,
            },
        }
    }

    fn block(&mut self, queue: usize, refusal: Refusal) {
        self.blocked.set(queue, true);
        self.refusal = Some(refusal);
    }

    /// Gives a queue's device whatever work there is.
    #[inline(always)]
    pub(crate) fn work<D: Device<H::Memory>>(&mut self, queue: usize, device: &mut D) {
        if (self.commands() | self.blocked).has(queue) {
            self.command(queue, device);
        }
    }

    #[inline(never)]
    fn command<D: Device<H::Memory>>(&mut self, queue: usize, device: &mut D) {
        self.blocked.set(queue, false);
        let mut result = Ok(());
        if self.unreserved().has(queue) {
            result = device.reserve();
            if result.is_ok() {
                self.reserved.set(queue, true);
                self.was_reserved = true;
                self.wakes.session = true;
            }
        }
        let dma = &mut self.dma(queue, device);
        if self.recalls.returned.has(queue) {
            self.reclaim_returned(dma);
        }
        if self.bulk.lender.commands.has(queue) {
            result = result.and(self.lend(dma));
        }
        result = result.and(self.bulk.borrower.work(dma));
        let in_flight = &mut self.recalls.in_flight[queue];
        result = result.and(self.bulk.fetches.work(dma, in_flight));
        if let Err(refusal) = result {
            self.block(queue, refusal);
        }
        self.advance();
    }

    fn lend<D: Device<H::Memory>>(&mut self, dma: &mut Dma<'_, D>) -> Result<(), Refusal> {
        let find = |is_bulk, key| {
            if self.phase != Phase::Open {
                Err(Error::Ended)
            } else if is_bulk {
                let mut posted = self.ops.iter(Stage::Posted).map(|(_, entry)| entry);
                let entry = posted.find(|entry| entry.offset == Some(key));
                Ok((entry.ok_or(Error::NoKey)?.op.bulk().clone(), Access::READ))
            } else {
                let mut regions = self.bulk.regions.iter().flatten();
                let region = regions.find(|region| region.key == key);
                let region = region.ok_or(Error::NoKey)?;
                Ok((region.memory.clone(), region.access))
            }
        };
        self.wakes.revokers = true;
        self.bulk.lender.work(dma, find)
    }

    /// Takes its turn at a queue. `None` means that the frame is full.
    #[inline(always)]
    pub(crate) fn transmit<D: Device<H::Memory>>(
        &mut self,
        queue: usize,
        device: &mut D,
        frame: &mut Writer<'_>,
    ) -> Option<()> {
        if !self.is_calm || !self.route.home.has(queue) || self.ops.is_any(Stage::Unsent) {
            return self.transmit_in_full(queue, device, frame);
        }
        self.is_short = true;
        self.transmit_ack(frame)?;
        self.outbound
            .transmit(self.remote, self.outbound.tail(), frame)
    }

    #[inline(always)]
    fn transmit_ack(&mut self, frame: &mut Writer<'_>) -> Option<()> {
        let taken = self.inbound.taken();
        if self.due.ack != Urgency::None || taken != self.told {
            frame.put(
                self.remote,
                &Ack {
                    taken: taken.into(),
                },
            )?;
            (self.due.ack, self.told) = (Urgency::None, taken);
        }
        Some(())
    }

    #[inline(never)]
    fn transmit_in_full<D: Device<H::Memory>>(
        &mut self,
        queue: usize,
        device: &mut D,
        frame: &mut Writer<'_>,
    ) -> Option<()> {
        if !self.is_calm {
            self.work(queue, device);
            if !self.transmit_control(queue, frame)? {
                return Some(());
            }
        }
        if !self.route.home.has(queue) {
            return Some(());
        }
        self.transmit_ack(frame)?;
        if self.due.rewind || self.signals.has_output() {
            self.transmit_signals(frame)?;
        }
        self.transmit_operations(queue, device, frame)
    }

    #[inline(never)]
    fn transmit_signals(&mut self, frame: &mut Writer<'_>) -> Option<()> {
        if self.due.rewind {
            let offset = self.inbound.received().into();
            frame.put(self.remote, &Rewind { offset })?;
            self.due.rewind = false;
        }
        self.signals.transmit(self.remote, frame)
    }

    /// Sends the stream, and ahead of each record whatever its operation has.
    #[inline(always)]
    fn transmit_operations<D: Device<H::Memory>>(
        &mut self,
        queue: usize,
        device: &mut D,
        frame: &mut Writer<'_>,
    ) -> Option<()> {
        while let Some((index, entry)) = self.ops.first(Stage::Unsent) {
            self.outbound.transmit(self.remote, entry.offset?, frame)?;
            match self.send_eager(index, &mut self.dma(queue, device), frame) {
                Ok(()) => self.ops.advance(index, Stage::Posted),
                Err(Hindrance::FrameIsFull) => return None,
                Err(Hindrance::Device(refusal)) => {
                    self.block(queue, refusal);
                    return Some(());
                }
            }
        }
        self.outbound
            .transmit(self.remote, self.outbound.tail(), frame)
    }

    /// Sends the chunks that open and close the channel, and those of loans. Returns whether the
    /// stream may follow.
    #[inline(never)]
    fn transmit_control(&mut self, queue: usize, frame: &mut Writer<'_>) -> Option<bool> {
        let (to, from, is_home) = (self.remote, self.local.into(), self.route.home.has(queue));
        let window = self.config.window.into();
        let flags = (u32::from(self.config.reserve) * RESERVE).into();
        if self.is_finished() {
            return Some(false);
        }
        if to == 0 {
            if is_home && self.due.open && self.has_buffers() {
                let service = self.config.service.0;
                let open = Open {
                    window,
                    flags,
                    service,
                };
                let address = self.address.as_ref().map_or(&[][..], |it| &it.0);
                let room = frame.put_with(self.local, &open, address.len())?;
                room.copy_from_slice(address);
                self.due.open = false;
            }
            return Some(false);
        }
        if self.due.accept {
            if !is_home || !self.is_provided() {
                return Some(false);
            }
            let accept = Accept {
                from,
                window,
                flags,
                reserved: 0.into(),
            };
            frame.put(to, &accept)?;
            self.due.accept = false;
        }
        self.bulk.borrower.transmit(queue, to, frame)?;
        self.bulk.lender.transmit(queue, to, frame)?;
        self.bulk.keys.transmit(queue, to, frame)?;
        self.recalls.transmit(queue, to, frame)?;
        if is_home && self.has_close() {
            let close = Close {
                taken: self.inbound.taken().into(),
                from,
                status: self.ending.reason.unwrap_or(Error::Closed).code().into(),
                flags: (u16::from(self.ending.peer_closed) * SEEN).into(),
            };
            frame.put(to, &close)?;
            self.due.close = false;
        }
        Some(self.phase == Phase::Open)
    }
}
