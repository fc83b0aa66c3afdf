// SPDX-License-Identifier: GPL-2.0

//! Turns a channel's events into calls of its [`ChannelHandler`].
//!
//! Only the context that has taken the channel's [`ChannelCallbacks`] makes callbacks, so they
//! never overlap. That context is the channel's work item, or for an atomic channel's traffic also
//! the poller of one of its queues. The channel's lock is released for each callback.

use super::{
    quota::FULL_CHANNEL_WEIGHT, Buffer, Channel, ChannelGuard, ChannelHandler, ChannelRef,
    KernelHost, PendingSchedule,
};
use crate::{
    account::Account,
    os::{
        cpu::{self, Contention, NoSoftirq},
        task::NoIo,
        time::now_ms,
        trace_msg as trace,
    },
    proto::msg::{
        channel::{
            self as proto, direct_data, BufferSizes, ChannelBuffers, IncomingMessage, Verdict,
        },
        queue::DirectDelivery,
        Error as ProtoError, Outcome,
    },
    stats,
};
use kernel::{prelude::*, sync::ArcBorrow};

type ChannelCallbacks = proto::ChannelCallbacks<KernelHost>;
type ChannelEvent = proto::ChannelEvent<KernelHost>;

/// The most events to handle before queues and other channels get their turn on this CPU.
const BUDGET: usize = 64;

/// A callback's result, which is given to the protocol once the lock is held again.
enum CallbackResult {
    Nothing,
    Accepted(Result<(), ProtoError>),
    Buffer(Verdict<Buffer>),
    Received(Verdict<()>),
    /// That was the channel's last callback.
    Closed,
}

fn verdict<T>(result: Result<T>) -> Verdict<T> {
    match result {
        Ok(value) => Verdict::Take(value),
        Err(error) if error == EAGAIN => Verdict::Stall,
        Err(_) => Verdict::Fail(ProtoError::Aborted),
    }
}

fn count_outcome(account: &Account, outcome: Outcome, count: u32) {
    match outcome {
        Outcome::Delivered => {}
        Outcome::NotDelivered => account.add(stats::OUTCOMES_NOT_DELIVERED, count.into()),
        Outcome::Unknown => account.add(stats::OUTCOMES_UNKNOWN, count.into()),
    }
}

impl Channel {
    fn receive(
        self: ArcBorrow<'_, Self>,
        handler: &mut dyn ChannelHandler,
        message: &IncomingMessage,
        data: &[u8],
        buffer: Option<&Buffer>,
    ) -> Verdict<()> {
        trace::message(self.serial, false, message.len, message.bulk_len);
        let result = handler.receive(self, message, data, buffer);
        if result.is_ok() {
            self.account.inc(stats::MESSAGES_RECEIVED);
        }
        verdict(result)
    }

    /// Makes the callback for one event. The channel's lock is not held.
    #[inline(always)]
    fn handle_event(
        self: ArcBorrow<'_, Self>,
        callbacks: &mut ChannelCallbacks,
        event: &ChannelEvent,
    ) -> CallbackResult {
        let handler = &mut *callbacks.handler;
        // The protocol has copied the message's inline part to the scratch buffer.
        let inline_part = |len| callbacks.scratch.get(..len).unwrap_or_default();
        match *event {
            ChannelEvent::Receive(ref message, ref buffer) => {
                let data = inline_part(message.len);
                let verdict = self.receive(handler, message, data, buffer.as_ref());
                return CallbackResult::Received(verdict);
            }
            ChannelEvent::GetBuffer(ref message) => {
                let buffer = handler.get_buffer(self, message, inline_part(message.len));
                let verdict = buffer.map_or(Verdict::Fail(ProtoError::TooBig), verdict);
                return CallbackResult::Buffer(verdict);
            }
            ChannelEvent::Done((token, started_ns), ref result) => {
                let latency_ns = cpu::clock_ns().saturating_sub(started_ns);
                self.account.observe(&stats::OPERATION_LATENCY, latency_ns);
                let status = result.status.map_err(Error::from);
                trace::op_done(self.serial, status, result.outcome as u32);
                count_outcome(&self.account, result.outcome, 1);
                handler.done(self, token, result);
            }
            ChannelEvent::Accept => return CallbackResult::Accepted(self.accept(handler)),
            ChannelEvent::Connected => {
                trace::channel(self.serial, c"connected", Ok(()));
                handler.connected(self);
            }
            ChannelEvent::PutBuffer(message, buffer) => handler.put_buffer(self, &message, &buffer),
            ChannelEvent::Sent(count, outcome) => {
                count_outcome(&self.account, outcome, count);
                handler.sent(self, count, outcome);
            }
            ChannelEvent::Writable => handler.writable(self),
            ChannelEvent::Signal(bits) => handler.signal(self, bits),
            ChannelEvent::Eof => handler.eof(self),
            ChannelEvent::Disconnected(error) => {
                trace::channel(self.serial, c"disconnected", Err(error.into()));
                handler.disconnected(self, error.into());
            }
            ChannelEvent::Closed { owned } => {
                trace::channel(self.serial, c"closed", Ok(()));
                if owned {
                    handler.closed(self);
                }
                return CallbackResult::Closed;
            }
            ChannelEvent::Resize(sizes) => self.resize(callbacks, &sizes),
            ChannelEvent::Progress => {}
        }
        CallbackResult::Nothing
    }

    #[inline(never)]
    fn accept(
        self: ArcBorrow<'_, Self>,
        handler: &mut dyn ChannelHandler,
    ) -> Result<(), ProtoError> {
        let charge = self.charge.as_ref().ok_or(ProtoError::Reset)?;
        let peer = self.peer().ok_or(ProtoError::Reset)?;
        let answer = charge.while_listening(|| handler.accept(self, &peer));
        let answer = answer.ok_or(ProtoError::NoService)?;
        answer.map_err(|_| ProtoError::Denied)
    }

    /// Gives an elastic channel buffers of other sizes. The new buffers are allocated before the
    /// lock is taken, and the old buffers are freed after it is released.
    #[inline(never)]
    fn resize(self: ArcBorrow<'_, Self>, callbacks: &mut ChannelCallbacks, sizes: &BufferSizes) {
        let _no_io = NoIo::enter();
        let _charging = if self.cgroup.is_known() {
            self.cgroup.charge_allocations()
        } else {
            self.account.charge_allocations()
        };
        let charge_for = |sizes: &BufferSizes| {
            let weight = self.state.lock().proto.weight(sizes, FULL_CHANNEL_WEIGHT);
            let charge = self.charge.as_ref();
            charge.is_none_or(|charge| charge.set_weight(weight))
        };
        let config = *self.state.lock().proto.config();
        let mut buffers = None;
        if charge_for(sizes) {
            buffers = ChannelBuffers::new(sizes, &config).ok();
        }
        let allocated = buffers.as_mut();
        self.update(|state| state.proto.answer_resize(sizes, allocated, callbacks));
        // From here on, charge only for the buffers that the channel has.
        charge_for(&BufferSizes::default());
    }

    /// Makes callbacks until no event is left or [`BUDGET`] is spent. Then gives `callbacks` back
    /// to the protocol, and returns with the lock held. Returns `None` after the channel's last
    /// callback.
    ///
    /// With `disable_softirqs`, softirqs are turned off around each callback for traffic.
    #[inline(always)]
    fn run_callbacks<'a>(
        self: ArcBorrow<'a, Self>,
        mut state: ChannelGuard<'a>,
        mut callbacks: ChannelCallbacks,
        disable_softirqs: bool,
    ) -> Option<ChannelGuard<'a>> {
        let lock = state.lock_ref();
        for _ in 0..BUDGET {
            let next = state.proto.next_event(&mut callbacks);
            let event = match &next {
                None => break,
                Some(ChannelEvent::Progress) => continue,
                Some(event) => event,
            };
            self.unlock_and_dispatch(state);
            let no_softirq = (disable_softirqs && event.is_traffic()).then(NoSoftirq::enter);
            let result = self.handle_event(&mut callbacks, event);
            drop(no_softirq);
            if let CallbackResult::Closed = result {
                return None;
            }
            state = lock.lock();
            match result {
                CallbackResult::Accepted(answer) => state.proto.answer_accept(answer),
                CallbackResult::Buffer(verdict) => state.proto.answer_get_buffer(verdict),
                CallbackResult::Received(verdict) => state.proto.answer_receive(verdict),
                CallbackResult::Nothing | CallbackResult::Closed => {}
            }
        }
        state.proto.end_callbacks(callbacks);
        Some(state)
    }

    /// One run of the channel's work item.
    pub(super) fn run_work(self: ArcBorrow<'_, Self>) {
        let mut state = self.state.lock();
        state.has_sent = false;
        state.proto.expire(now_ms());
        let is_atomic = state.proto.config().atomic;
        let Some(callbacks) = state.proto.start_callbacks(false) else {
            return self.unlock_and_dispatch(state);
        };
        let Some(state) = self.run_callbacks(state, callbacks, is_atomic) else {
            return self.finish();
        };
        // If the CPU would go idle, polling may save waking this work item for the next message.
        let may_poll = !is_atomic && cpu::contention(self.work.position()) == Contention::None;
        let queue = may_poll.then(|| state.proto.home_handle().cloned());
        self.unlock_and_dispatch(state);
        if let Some(queue) = queue.flatten() {
            queue.as_arc_borrow().poll_if_dense();
        }
    }

    /// Makes an atomic channel's callbacks in a queue's poller, with softirqs off. For any channel,
    /// returns the request that the poller has to dispatch.
    pub(in crate::msg) fn serve_from_poller(self: ArcBorrow<'_, Self>) -> Option<PendingSchedule> {
        let mut state = self.state.lock();
        if let Some(callbacks) = state.proto.start_callbacks(true) {
            state = self.run_callbacks(state, callbacks, false)?;
        }
        self.unlock(state)
    }

    /// Delivers a message to an atomic channel straight from the receive buffer, with softirqs off.
    pub(in crate::msg) fn deliver_direct(
        direct: &mut DirectDelivery<'_, ChannelRef>,
    ) -> Verdict<()> {
        let data = direct_data(&direct.message, direct.record);
        let channel = direct.channel.as_arc_borrow();
        channel.receive(&mut *direct.callbacks.handler, &direct.message, data, None)
    }
}
