// SPDX-License-Identifier: GPL-2.0

//! Turning a channel's events into callbacks.
//!
//! Whoever has the channel's [`ChannelCallbacks`] makes them: its work item, or for an atomic channel also
//! the poller of one of its queues.

use super::{
    quota::FULL_CHANNEL_WEIGHT, Buffer, Channel, ChannelGuard, ChannelRef, KernelHost,
    PendingSchedule, ProtoChannel,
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

/// Events after which queues and other channels get their turn on this CPU.
const BUDGET: usize = 64;

/// What a callback has to tell the channel.
enum CallbackResult {
    Nothing,
    Accepted(Result<(), ProtoError>),
    Buffer(Verdict<Buffer>),
    Received(Verdict<()>),
    /// It was the last.
    Closed,
}

impl CallbackResult {
    fn apply(self, proto: &mut ProtoChannel) {
        match self {
            Self::Accepted(answer) => proto.answer_accept(answer),
            Self::Buffer(verdict) => proto.answer_get_buffer(verdict),
            Self::Received(verdict) => proto.answer_receive(verdict),
            Self::Nothing | Self::Closed => {}
        }
    }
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

/// The copied part of the current message.
fn copied<'a>(scratch: &'a [u8], message: &IncomingMessage) -> &'a [u8] {
    scratch.get(..message.len).unwrap_or_default()
}

impl Channel {
    fn receive(
        self: ArcBorrow<'_, Self>,
        handler: &mut dyn super::ChannelHandler,
        (message, data): (&IncomingMessage, &[u8]),
        buffer: Option<&Buffer>,
    ) -> Verdict<()> {
        trace::message(self.serial, false, message.len, message.bulk_len);
        let taken = handler.receive(self, message, data, buffer);
        if taken.is_ok() {
            self.account.inc(stats::MESSAGES_RECEIVED);
        }
        verdict(taken)
    }

    /// Handles an event with no lock held.
    fn call(
        self: ArcBorrow<'_, Self>,
        callbacks: &mut ChannelCallbacks,
        event: &ChannelEvent,
    ) -> CallbackResult {
        let (handler, scratch) = (&mut *callbacks.handler, &*callbacks.scratch);
        match *event {
            ChannelEvent::Receive(ref message, ref buffer) => {
                let message = (message, copied(scratch, message));
                CallbackResult::Received(self.receive(handler, message, buffer.as_ref()))
            }
            ChannelEvent::GetBuffer(ref message) => {
                let buffer = handler.get_buffer(self, message, copied(scratch, message));
                CallbackResult::Buffer(buffer.map_or(Verdict::Fail(ProtoError::TooBig), verdict))
            }
            ChannelEvent::Done((token, started_ns), ref result) => {
                self.account.observe(
                    &stats::OPERATION_LATENCY,
                    cpu::clock_ns().saturating_sub(started_ns),
                );
                let status = result.status.map_err(Error::from);
                trace::op_done(self.serial, status, result.outcome as u32);
                count_outcome(&self.account, result.outcome, 1);
                handler.done(self, token, result);
                CallbackResult::Nothing
            }
            _ => self.call_for_other(callbacks, event),
        }
    }

    fn call_for_other(
        self: ArcBorrow<'_, Self>,
        callbacks: &mut ChannelCallbacks,
        event: &ChannelEvent,
    ) -> CallbackResult {
        let handler = &mut *callbacks.handler;
        match *event {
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
            ChannelEvent::Disconnected(why) => {
                trace::channel(self.serial, c"disconnected", Err(why.into()));
                handler.disconnected(self, why.into());
            }
            ChannelEvent::Closed { owned } => {
                trace::channel(self.serial, c"closed", Ok(()));
                if owned {
                    handler.closed(self);
                }
                return CallbackResult::Closed;
            }
            ChannelEvent::Resize(sizes) => self.resize(callbacks, &sizes),
            ChannelEvent::Receive(..)
            | ChannelEvent::GetBuffer(_)
            | ChannelEvent::Done(..)
            | ChannelEvent::Progress => {}
        }
        CallbackResult::Nothing
    }

    fn accept(
        self: ArcBorrow<'_, Self>,
        handler: &mut dyn super::ChannelHandler,
    ) -> Result<(), ProtoError> {
        let (admission, peer) = self
            .charge
            .as_ref()
            .zip(self.peer())
            .ok_or(ProtoError::Reset)?;
        let answer = admission.while_listening(|| handler.accept(self, &peer));
        answer
            .ok_or(ProtoError::NoService)?
            .map_err(|_| ProtoError::Denied)
    }

    /// The memory is allocated before the lock is taken, and what it replaces is freed after.
    fn resize(self: ArcBorrow<'_, Self>, callbacks: &mut ChannelCallbacks, sizes: &BufferSizes) {
        let (_no_io, _paying) = (NoIo::enter(), self.account.pay());
        let weigh = |sizes: &BufferSizes| {
            let weight = self.state.lock().proto.weight(sizes, FULL_CHANNEL_WEIGHT);
            self.charge.as_ref().is_none_or(|it| it.set_weight(weight))
        };
        let config = *self.state.lock().proto.config();
        let mut buffers = weigh(sizes)
            .then(|| ChannelBuffers::new(sizes, &config).ok())
            .flatten();
        self.update(|state| {
            state
                .proto
                .answer_resize(sizes, buffers.as_mut(), callbacks)
        });
        weigh(&BufferSizes::default());
    }

    /// Makes callbacks until there are none or the budget is spent, and returns with the lock held
    /// and the right to make them given back. Returns nothing after the channel's last callback.
    ///
    /// With `holds_softirqs`, those of traffic are made with softirqs off.
    fn call_back<'a>(
        self: ArcBorrow<'a, Self>,
        mut state: ChannelGuard<'a>,
        mut callbacks: ChannelCallbacks,
        holds_softirqs: bool,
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
            let no_softirq = (holds_softirqs && event.is_traffic()).then(NoSoftirq::enter);
            let answer = self.call(&mut callbacks, event);
            drop(no_softirq);
            if let CallbackResult::Closed = answer {
                return None;
            }
            state = lock.lock();
            answer.apply(&mut state.proto);
        }
        state.proto.end_callbacks(callbacks);
        Some(state)
    }

    /// The channel's work item.
    pub(super) fn call_back_in_thread(self: ArcBorrow<'_, Self>) {
        let mut state = self.state.lock();
        state.has_sent = false;
        state.proto.expire(now_ms());
        let is_atomic = state.proto.config().atomic;
        let Some(callbacks) = state.proto.start_callbacks(false) else {
            return self.unlock_and_dispatch(state);
        };
        let Some(state) = self.call_back(state, callbacks, is_atomic) else {
            return self.finish();
        };
        let may_poll = !is_atomic && cpu::contention(self.work.position()) == Contention::None;
        let queue = may_poll.then(|| state.proto.home_handle().cloned());
        self.unlock_and_dispatch(state);
        if let Some(queue) = queue.flatten() {
            queue.as_arc_borrow().poll_if_dense();
        }
    }

    fn call_back_from_queue<'a>(
        self: ArcBorrow<'a, Self>,
        state: ChannelGuard<'a>,
        callbacks: ChannelCallbacks,
    ) -> Option<PendingSchedule> {
        self.unlock(self.call_back(state, callbacks, false)?)
    }

    /// Gives a queue's poller what the channel has asked for. Softirqs are off.
    pub(in crate::msg) fn serve_from_poller(self: ArcBorrow<'_, Self>) -> Option<PendingSchedule> {
        let mut state = self.state.lock();
        match state.proto.start_callbacks(true) {
            Some(callbacks) => self.call_back_from_queue(state, callbacks),
            None => self.unlock(state),
        }
    }

    /// Delivers a message from its receive buffer. Softirqs are off.
    pub(in crate::msg) fn deliver_direct(
        direct: &mut DirectDelivery<'_, ChannelRef>,
    ) -> Verdict<()> {
        let message = (&direct.message, direct_data(&direct.message, direct.record));
        direct
            .channel
            .as_arc_borrow()
            .receive(&mut *direct.callbacks.handler, message, None)
    }
}
