// SPDX-License-Identifier: GPL-2.0

//! What a channel's queues call: with chunks and completions, and to fill their frames.
//!
//! The calling queue holds its own lock and the channel's, and may be in softirq context. `queue`
//! is always the index that the calling queue has in this channel.

use super::bulk::EagerError;
use super::context::{ChunkWriter, Device};
use super::events::{DueEvent, IncomingMessage, Verdict};
use super::stream::{Record, RecordKind};
use super::{Channel, ChannelCallbacks, ChannelPhase, OpStage, ScheduleRequest, Urgency};
use crate::proto::msg::device::{DeviceRefusal, DmaContext, MrJob, MrPriority, WorkResult};
use crate::proto::msg::frame::{Bulk as BulkChunk, Chunk, Discard, FrameWriter, Lend, LoneData};
use crate::proto::msg::{channel_index_of, require, set::QueueSet, Error, Host, Violation};

/// What a queue has to do after it has given a chunk to a channel.
pub(crate) enum ChunkAction<H: Host> {
    /// Nothing.
    None,
    /// Send this refusal of a `Borrow` to the channel that has this ID at the peer. The channel has
    /// no bulk tables in which to keep the refusal.
    RefuseBorrow(u32, Lend),
    /// Let the host deliver this message from the receive buffer, and then call
    /// [`Channel::answer_direct`].
    Deliver(ChannelCallbacks<H>, IncomingMessage),
}

/// What has become of a message that was received on the fast path.
pub(crate) enum FastReceive<H: Host> {
    /// The message is in the inbound ring, and the client has been woken or is awake.
    Stored,
    /// The host has to deliver the message from the receive buffer, and then to call
    /// [`Channel::answer_direct`].
    Deliver(ChannelCallbacks<H>),
}

/// What a channel needs from the queue that has just called it.
pub(crate) struct QueueNeeds {
    pub(crate) urgency: Urgency,
    /// The device has refused work, and the queue has to call [`Channel::post_pending_work`] again
    /// later.
    pub(crate) refusal: Option<DeviceRefusal>,
    /// Once the queue's lock is dropped, the host has to make atomic callbacks or to pass a
    /// [`ScheduleRequest`] to another queue.
    pub(crate) needs_host: bool,
}

/// Input: chunks and completions.
impl<H: Host> Channel<H> {
    /// The fast path for a frame that holds one plain message and perhaps an `Ack` before it.
    ///
    /// On `None`, the queue gives the same chunks to [`Self::handle_chunk`], which also finds any
    /// violation. Handling the `Ack` twice does no harm.
    pub(crate) fn handle_lone_message(
        &mut self,
        queue: usize,
        data: &LoneData<'_>,
    ) -> Option<FastReceive<H>> {
        debug_assert!(!self.is_stream_only || self.check_stream_only());
        let is_head = data.offset == self.inbound.received() && self.inbound.backlog() == 0;
        // With no operations and no outcomes to report, an `Ack` only frees room in the window.
        let is_ack_simple =
            self.operations.is_empty() && !self.config.reports_delivery && self.is_steady();
        if !(self.is_stream_only && self.queues.is_home(queue) && is_head && is_ack_simple)
            || self.delivery.is_stalled()
        {
            return None;
        }
        if let Some(taken) = data.taken {
            self.outbound.acknowledge(taken).ok()?;
        }
        let received = match self.start_callbacks(true) {
            Some(callbacks) => {
                self.delivery.start(0);
                FastReceive::Deliver(callbacks)
            }
            None => {
                self.inbound.store_record(data.bytes)?;
                self.wakes.client |= self.callbacks.wake();
                FastReceive::Stored
            }
        };
        self.took_fast_path = true;
        Some(received)
    }

    /// Handles a chunk that the session need not see. `rest` is the part of the chunk's body after
    /// its fixed members. A violation ends the channel.
    #[inline(always)]
    pub(crate) fn handle_chunk<D: Device<H>>(
        &mut self,
        queue: usize,
        device: &mut D,
        chunk: &Chunk,
        rest: &[u8],
    ) -> Result<ChunkAction<H>, Violation> {
        let is_usual =
            self.lifecycle.is_open() && self.lifecycle.is_peer_open() && self.queues.is_home(queue);
        if !is_usual {
            self.update_route_from_chunk(queue, chunk);
            // The peer's `Reset` has overtaken this chunk on another queue.
            if self.lifecycle.has_peer_reset {
                return Ok(ChunkAction::None);
            }
        }
        let phase = self.lifecycle.phase();
        let result = match chunk {
            Chunk::Data(data) if phase == ChannelPhase::Open => {
                self.handle_data(data.offset.get(), rest)
            }
            Chunk::Ack(ack) if phase >= ChannelPhase::Open => {
                self.handle_ack(ack.taken.get()).map(|()| ChunkAction::None)
            }
            Chunk::Bulk(bulk) if phase >= ChannelPhase::Open && self.bulk.has_keys => {
                self.handle_bulk(bulk, rest).map(|()| ChunkAction::None)
            }
            _ => self.handle_other_chunk(queue, device, chunk),
        };
        result.inspect_err(|_| self.terminate(Error::Protocol))
    }

    /// Starts what a run of calls to [`Self::handle_chunk`] has made possible.
    pub(crate) fn finish_chunks<D: Device<H>>(&mut self, queue: usize, device: &mut D) {
        self.advance();
        self.post_pending_work(queue, device);
    }

    /// Lets an acceptor learn from a chunk that the opener's end is open, and which queue carries
    /// the opener's stream. The acceptor moves its own stream to that queue.
    #[inline(never)]
    fn update_route_from_chunk(&mut self, queue: usize, chunk: &Chunk) {
        if self.lifecycle.confirm_peer_open() {
            self.update_borrower_route();
        }
        let mut route = self.queues.route;
        let is_stream = matches!(chunk, Chunk::Data(_) | Chunk::Ack(_));
        if is_stream
            && !self.lifecycle.is_opener
            && self.prefer_reserved(route.usable).contains(queue)
        {
            route.home = QueueSet::of(queue);
            self.set_route(route);
        }
    }

    #[inline(always)]
    fn handle_data(&mut self, offset: u64, bytes: &[u8]) -> Result<ChunkAction<H>, Violation> {
        if self.config.atomic {
            if let Some(action) = self.start_direct_delivery(offset, bytes) {
                return Ok(action);
            }
        }
        self.store_data(offset, bytes).map(|()| ChunkAction::None)
    }

    #[inline(always)]
    fn store_data(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Violation> {
        if !self.inbound.store(offset, bytes, self.config.window)? {
            self.resizer.grow_inbound(&self.inbound, &self.config);
        }
        Ok(())
    }

    /// Starts to deliver a record from the receive buffer, with no copy. The `bytes` have to be
    /// exactly the next message or request, without bulk data, and no other event may be due.
    fn start_direct_delivery(&mut self, offset: u64, bytes: &[u8]) -> Option<ChunkAction<H>> {
        let is_head = offset == self.inbound.taken() && offset == self.inbound.received();
        let is_client_idle = !self.callbacks.is_awake()
            && !self.delivery.is_stalled()
            && self.is_steady()
            && !self.operations.has_any(OpStage::Completed);
        if !is_head || !is_client_idle {
            return None;
        }
        let (record, request) = Record::parse(bytes)?;
        let is_for_client = match record.kind {
            RecordKind::Message => true,
            RecordKind::Request => request != 0,
            RecordKind::Reply => false,
        };
        if !is_for_client || record.bulk_len > 0 || record.is_void() {
            return None;
        }
        let callbacks = self.start_callbacks(true)?;
        self.delivery.start(request);
        let message = IncomingMessage::of_record(&record, request);
        Some(ChunkAction::Deliver(callbacks, message))
    }

    /// Takes the client's verdict on a message that was delivered from the receive buffer. `bytes`
    /// is the message's record in that buffer.
    pub(crate) fn answer_direct(
        &mut self,
        verdict: Verdict<()>,
        message: &IncomingMessage,
        bytes: &[u8],
        callbacks: ChannelCallbacks<H>,
    ) {
        self.end_callbacks(callbacks);
        self.delivery.finish();
        let is_plain = verdict == Verdict::Take(()) && Record::plain_len(bytes).is_some();
        if !is_plain || self.inbound.backlog() != 0 {
            return self.finish_direct_delivery(verdict, bytes);
        }
        self.activity.received += 1;
        self.consume_head(&Record::plain(message.len));
        self.took_fast_path = self.is_stream_only && !self.may_have_event();
    }

    /// The general case of [`Self::answer_direct`].
    #[inline(never)]
    fn finish_direct_delivery(&mut self, verdict: Verdict<()>, bytes: &[u8]) {
        match Record::parse(bytes) {
            Some((record, _)) if verdict == Verdict::Take(()) => {
                // Another queue may have brought the record again during the callback. If that copy
                // had another size, the new head would lie inside a record.
                let copy = self.inbound.head();
                if copy.is_some_and(|copy| copy.size() != record.size()) {
                    self.terminate(Error::Protocol);
                }
                self.activity.received += 1;
                self.consume_head(&record);
            }
            _ => {
                // The receive buffer will be reused, so the record has to go into the ring. There
                // can be no violation, since one valid record always fits the window.
                let _ = self.store_data(self.inbound.taken(), bytes);
                self.handle_not_taken(&verdict);
            }
        }
    }

    /// Whether an eager key or copied bulk data for the record at `record` can still be used. It is
    /// too late once the record itself has arrived, which another queue may have brought.
    fn takes_eager_data(&self, record: u64) -> bool {
        self.lifecycle.is_open() && record >= self.inbound.received()
    }

    fn handle_bulk(&mut self, chunk: &BulkChunk, rest: &[u8]) -> Result<(), Violation> {
        let bytes = rest.get(..chunk.len.get() as usize);
        let bytes = bytes.ok_or(Violation("truncated bulk data"))?;
        if self.takes_eager_data(chunk.record.get()) {
            self.bulk.handle_bulk(chunk, bytes, &mut self.operations);
        }
        Ok(())
    }

    #[inline(never)]
    fn handle_other_chunk<D: Device<H>>(
        &mut self,
        queue: usize,
        device: &mut D,
        chunk: &Chunk,
    ) -> Result<ChunkAction<H>, Violation> {
        let has_opened = self.lifecycle.phase() >= ChannelPhase::Open;
        require(has_opened, "channel is not open")?;
        match chunk {
            // A closing channel delivers nothing more.
            Chunk::Data(_) => {}
            Chunk::Signal(signal) => self.signals.handle_signal(signal)?,
            Chunk::SignalAck(ack) => self.signals.handle_ack(ack)?,
            Chunk::Borrow(borrow) => {
                if let Some(refusal) = self.bulk.lender.handle_borrow(queue, borrow)? {
                    return Ok(ChunkAction::RefuseBorrow(self.remote_id(), refusal));
                }
            }
            Chunk::Return(chunk) => self.bulk.lender.handle_return(queue, chunk.slot.get())?,
            Chunk::Lend(lend) => self.bulk.borrower.handle_lend(queue, lend)?,
            Chunk::Recall(recall) => self.bulk.borrower.handle_recall(queue, recall.slot.get())?,
            Chunk::Shutdown(shutdown) if self.ending.has_feature => {
                let window_end = self.inbound.taken() + u64::from(self.config.window);
                let possible = self.inbound.received()..=window_end;
                self.ending.handle_shutdown(shutdown, possible)?;
                self.client.set_ending();
            }
            Chunk::Discard(discard) if self.ending.has_feature => self.handle_discard(discard)?,
            Chunk::Shutdown(_) | Chunk::Discard(_) => {
                return Err(Violation("unknown kind of chunk"));
            }
            // All remaining kinds belong to the feature `KEYS`.
            _ if !self.bulk.has_keys => return Err(Violation("unknown kind of chunk")),
            Chunk::Key(key) => {
                let is_usable = self.takes_eager_data(key.record.get());
                self.bulk.handle_key(queue, key, is_usable);
            }
            Chunk::Release(release) => {
                let dma = &mut self.dma(queue, device);
                self.bulk
                    .handle_release(release, &mut self.operations, dma)?;
                self.delivery.awaits_reply_key = false;
            }
            Chunk::RecallKeys(_) => self.bulk.handle_recall_keys(queue),
            Chunk::ReturnKeys(_) => {
                let sender = &mut self.bulk.eager_sender;
                let was_recalled = sender.awaits_return(queue);
                require(was_recalled, "return of keys that were not recalled")?;
                sender.mark_returned(queue, &mut self.operations);
            }
            Chunk::Rewind(rewind) => self.retransmit_from(rewind.offset.get()),
            _ => {}
        }
        Ok(ChunkAction::None)
    }

    fn handle_discard(&mut self, discard: &Discard) -> Result<(), Violation> {
        self.ending.handle_discard(discard, self.outbound.acked())?;
        self.handle_ack(discard.taken.get())?;
        self.delivery_limit = self.delivery_limit.min(discard.taken.get());
        Ok(())
    }

    /// Handles the end of work that the channel has posted to a queue's device.
    pub(crate) fn handle_completion(&mut self, queue: usize, job: MrJob, result: WorkResult) {
        self.bulk
            .handle_completion(queue, job, result, &mut self.operations);
        match job {
            _ if result == WorkResult::AccessError => {}
            MrJob::Loan(_) => self.wakes.revokers = true,
            MrJob::Key(_) => self.delivery.awaits_reply_key = false,
            _ => {}
        }
        self.advance();
    }
}

/// Output: work requests and chunks.
impl<H: Host> Channel<H> {
    fn dma<'a, D>(&self, queue: usize, device: &'a mut D) -> DmaContext<'a, D> {
        DmaContext {
            device,
            queue,
            channel_index: channel_index_of(self.lifecycle.local_id) as u16,
            priority: if self.queues.reserved.contains(queue) {
                MrPriority::Reserved
            } else {
                MrPriority::Needed
            },
        }
    }

    /// Posts whatever work the channel has for a queue's device, or that the device has refused.
    #[inline(always)]
    pub(crate) fn post_pending_work<D: Device<H>>(&mut self, queue: usize, device: &mut D) {
        if (self.pending_work() | self.queues.blocked).contains(queue) {
            self.post_work(queue, device);
        }
    }

    #[inline(never)]
    fn post_work<D: Device<H>>(&mut self, queue: usize, device: &mut D) {
        self.queues.blocked.set(queue, false);
        let mut reserved = Ok(());
        if self.pending_reservations().contains(queue) {
            reserved = device.reserve();
            if reserved.is_ok() {
                self.queues.reserved.set(queue, true);
                self.queues.has_ever_reserved = true;
                // The session prefers the queues that have the channel's reserve.
                self.wakes.session = true;
            }
        }
        let dma = &mut self.dma(queue, device);
        let sender = &mut self.bulk.eager_sender;
        if sender.reclaim_returned(&mut self.operations, dma) {
            self.delivery.awaits_reply_key = false;
        }
        // The device may invalidate a returned loan at once, with no completion.
        self.wakes.revokers |= self.bulk.lender.pending_work().contains(queue);
        let posted = self.bulk.post_work(&self.operations, dma);
        if let Err(refusal) = reserved.and(posted) {
            self.queues.block(queue, refusal);
        }
        self.advance();
    }

    /// Adds the channel's chunks for a queue to a frame. Returns `None` if some did not fit.
    pub(crate) fn transmit<D: Device<H>>(
        &mut self,
        queue: usize,
        device: &mut D,
        frame: &mut FrameWriter<'_>,
    ) -> Option<()> {
        if !self.is_stream_only
            || !self.queues.is_home(queue)
            || self.operations.has_any(OpStage::AwaitingEager)
        {
            return self.transmit_slow(queue, device, frame);
        }
        self.took_fast_path = true;
        let remote_id = self.lifecycle.remote_id();
        self.inbound.transmit_ack(remote_id, frame)?;
        self.outbound
            .transmit(remote_id, self.outbound.tail(), frame)
    }

    #[inline(never)]
    fn transmit_slow<D: Device<H>>(
        &mut self,
        queue: usize,
        device: &mut D,
        frame: &mut FrameWriter<'_>,
    ) -> Option<()> {
        let remote_id = self.remote_id();
        let out = &mut ChunkWriter {
            frame,
            queue,
            remote_id,
        };
        if !self.is_stream_only {
            self.post_pending_work(queue, device);
            self.transmit_control(out)?;
            // The stream may be sent only after the handshake, and before the `Close`.
            if remote_id == 0 || self.lifecycle.is_accept_due() || !self.lifecycle.is_open() {
                return Some(());
            }
        }
        if !self.queues.is_home(queue) {
            return Some(());
        }
        self.ending.transmit(out)?;
        self.inbound.transmit_ack(remote_id, out.frame)?;
        self.inbound.transmit_rewind(out)?;
        self.signals.transmit(out)?;

        // Send the stream up to each record that has eager data, and then that data.
        while let Some(op) = self.operations.first(OpStage::AwaitingEager) {
            let index = op.index;
            let record = op.record_offset()?;
            self.outbound.transmit(remote_id, record, out.frame)?;
            let dma = &mut self.dma(queue, device);
            let op = self.operations.get_mut(index)?;
            match self.bulk.transmit_eager(op, dma, out) {
                Ok(()) => self.operations.set_stage(index, OpStage::AwaitingAck),
                Err(EagerError::FrameFull) => return None,
                Err(EagerError::Device(refusal)) => {
                    self.queues.block(queue, refusal);
                    return Some(());
                }
            }
        }
        self.outbound
            .transmit(remote_id, self.outbound.tail(), out.frame)
    }

    /// Sends the chunks that open and close the channel, and those of loans and keys.
    #[inline(never)]
    fn transmit_control(&mut self, out: &mut ChunkWriter<'_, '_>) -> Option<()> {
        let is_home = self.queues.is_home(out.queue);
        if self.is_finished() {
            return Some(());
        }
        if out.remote_id == 0 {
            if is_home && self.may_send_open() {
                self.lifecycle
                    .transmit_open(&self.config, &self.connect_data, out.frame)?;
            }
            return Some(());
        }
        // No other chunk of the channel may precede its `Accept`.
        if self.lifecycle.is_accept_due() {
            if !is_home || !self.is_provisioned() {
                return Some(());
            }
            self.lifecycle.transmit_accept(&self.config, out.frame)?;
        }
        self.bulk.transmit(out)?;
        if is_home && self.may_send_close() {
            // A refused channel never opens at the peer, which therefore takes only the `Close`.
            if self.client.is_owned {
                self.ending.transmit(out)?;
            }
            self.lifecycle
                .transmit_close(self.inbound.taken(), out.frame)?;
        }
        Some(())
    }

    fn may_send_open(&self) -> bool {
        self.lifecycle.is_open_due() && self.has_required_buffers()
    }

    /// A `Close` is final, so it waits for a callback that may yet take a message or accept the
    /// channel.
    fn may_send_close(&self) -> bool {
        self.lifecycle.is_close_due() && !self.delivery.is_delivering() && !self.client.is_accepting
    }
}

/// Scheduling: how urgently the channel needs each queue.
impl<H: Host> Channel<H> {
    /// Ends a queue's call, and tells the queue what the channel now needs from it.
    ///
    /// With `may_call_back`, the queue's poller will make an atomic channel's callbacks, so the
    /// host's thread is not woken for them.
    #[inline(always)]
    pub(crate) fn poll_queue_needs(&mut self, queue: usize, may_call_back: bool) -> QueueNeeds {
        debug_assert!(!self.took_fast_path || self.check_stream_only());
        if !self.took_fast_path || !self.queues.is_home(queue) {
            return self.poll_queue_needs_slow(queue, may_call_back);
        }
        let urgency = self.stream_urgency(self.outbound.tail());
        self.queues.scheduled[queue] = urgency;
        QueueNeeds {
            urgency,
            refusal: None,
            needs_host: false,
        }
    }

    #[inline(never)]
    fn poll_queue_needs_slow(&mut self, queue: usize, may_call_back: bool) -> QueueNeeds {
        let mut has_requests = false;
        let urgency = if self.check_stream_only() && self.queues.is_home(queue) {
            self.stream_urgency(self.outbound.tail())
        } else {
            let urgent = self.urgent_queues();
            let others = (urgent | self.home()) - QueueSet::of(queue);
            has_requests = self.first_unscheduled(others, urgent).is_some();
            self.urgency_for(queue, urgent)
        };
        self.queues.scheduled[queue] = urgency;
        self.took_fast_path = false;
        let mut has_callbacks = false;
        if may_call_back && self.config.atomic {
            has_callbacks = !self.callbacks.is_awake()
                && self.may_have_event()
                && self.due_event().is_some_and(DueEvent::is_traffic);
            self.is_wake_deferred = has_callbacks;
        }
        QueueNeeds {
            urgency,
            refusal: self.queues.refusal.take(),
            needs_host: has_callbacks || has_requests,
        }
    }

    /// Returns a request for a queue that the channel needs more urgently than the queue knows.
    /// Each request is returned once, and the host passes it on after it has dropped the lock.
    #[inline(always)]
    pub fn poll_schedule_request(&mut self) -> Option<(H::QueueRef, ScheduleRequest)> {
        // Atomic callbacks are brief. Waiting for their end lets all that they send share a frame.
        if self.callbacks.is_in_atomic_context() {
            return None;
        }
        let (queue, urgency, is_last) = if self.is_stream_only {
            let urgency = self.stream_urgency(self.outbound.tail());
            (self.home().first()?, urgency, true)
        } else {
            self.next_unscheduled()?
        };
        let request = ScheduleRequest {
            id: self.lifecycle.local_id,
            urgency,
            is_last,
        };
        Some((self.queues.schedule(queue, urgency)?, request))
    }

    /// The next queue that needs a request, its urgency, and whether it is the last such queue.
    #[inline(never)]
    fn next_unscheduled(&self) -> Option<(usize, Urgency, bool)> {
        let urgent = self.urgent_queues();
        let candidates = urgent | self.home();
        let (queue, urgency) = self.first_unscheduled(candidates, urgent)?;
        let others = candidates - QueueSet::of(queue);
        let is_last = self.first_unscheduled(others, urgent).is_none();
        Some((queue, urgency, is_last))
    }

    /// Computes the value that `is_stream_only` caches.
    pub(super) fn check_stream_only(&self) -> bool {
        let has_control = self.lifecycle.is_accept_due()
            | self.inbound.is_rewind_due()
            | self.ending.has_chunks()
            | self.signals.has_chunks();
        let other_queues =
            self.pending_work() | self.bulk.pending_chunks(QueueSet::NONE) | self.queues.blocked;
        self.lifecycle.is_open()
            && self.lifecycle.is_peer_open()
            && !has_control
            && other_queues.is_empty()
    }

    /// The queues that have yet to set MRs aside for a channel with [`ChannelConfig::reserve`].
    ///
    /// [`ChannelConfig::reserve`]: super::ChannelConfig::reserve
    fn pending_reservations(&self) -> QueueSet {
        let unreserved = self.queues.route.running - self.queues.reserved;
        unreserved.only_if(self.config.reserve && self.lifecycle.is_open())
    }

    /// The queues for whose devices the channel has work.
    fn pending_work(&self) -> QueueSet {
        self.pending_reservations() | self.bulk.pending_work()
    }

    /// The queues that the channel needs at once, for its devices' work or for loans and keys.
    #[inline(always)]
    fn urgent_queues(&self) -> QueueSet {
        // On the home queue, a `Release` waits to share a frame with its record's `Ack` or reply.
        let chunks = self.bulk.pending_chunks(self.home());
        let work = self.pending_work() - self.queues.blocked;
        let needed =
            (work | chunks.only_if(!self.lifecycle.is_accept_due())) & self.queues.route.running;
        needed.only_if(!needed.is_empty() && !self.is_finished())
    }

    /// The first of `queues` that needs a request, with its urgency. `urgent` is the result of
    /// [`Self::urgent_queues`].
    fn first_unscheduled(&self, queues: QueueSet, urgent: QueueSet) -> Option<(usize, Urgency)> {
        queues.into_iter().find_map(|queue| {
            let urgency = self.urgency_for(queue, urgent);
            (urgency > self.queues.scheduled[queue]).then_some((queue, urgency))
        })
    }

    #[inline(always)]
    fn urgency_for(&self, queue: usize, urgent: QueueSet) -> Urgency {
        if urgent.contains(queue) {
            Urgency::Now
        } else if self.queues.is_home(queue) {
            self.home_urgency()
        } else {
            Urgency::None
        }
    }

    /// The urgency of the chunks that only the home queue carries.
    fn home_urgency(&self) -> Urgency {
        let has_control_chunk = if self.is_finished() {
            false
        } else if self.lifecycle.remote_id() == 0 {
            self.may_send_open()
        } else if self.lifecycle.is_accept_due() {
            self.is_provisioned()
        } else if !self.lifecycle.is_open() {
            self.may_send_close()
        } else if self.inbound.is_rewind_due()
            || self.ending.has_chunks()
            || self.signals.has_chunks()
        {
            true
        } else {
            return self.stream_urgency(self.sendable_end());
        };
        if has_control_chunk {
            Urgency::Now
        } else {
            Urgency::None
        }
    }

    /// The offset up to which the stream can be sent. While the home queue's device refuses work,
    /// the stream stops before a reply whose bulk data has to be written first.
    fn sendable_end(&self) -> u64 {
        let is_home_blocked = !(self.queues.blocked & self.home()).is_empty();
        let first = self.operations.first(OpStage::AwaitingEager);
        let blocked = first.filter(|op| is_home_blocked && self.bulk.writes_by_key(op));
        let offset = blocked.and_then(|op| op.record_offset());
        offset.unwrap_or(self.outbound.tail())
    }

    /// The urgency of the outbound stream up to `limit`, or else that of the `Ack`.
    fn stream_urgency(&self, limit: u64) -> Urgency {
        let urgency = self.outbound.urgency(limit);
        urgency.unwrap_or(self.inbound.ack_urgency)
    }
}
