// SPDX-License-Identifier: GPL-2.0

//! Turning a channel's events into callbacks.
//!
//! Whoever has the channel's [`Callbacks`] makes them: its work item, or for an atomic channel also
//! the poller of one of its queues.

use super::{gate::FULL_WEIGHT, Buffer, Channel, ChannelRef, Guard, Kernel, Machine, Pending};
use crate::{
    account::Account,
    os::{
        cpu::{self, Contention, NoSoftirq},
        task::NoIo,
        time::now_ms,
        trace_msg as trace,
    },
    proto::msg::{
        channel::{self as proto, direct_data, Buffers, Incoming, Sizes, Verdict},
        queue::Direct,
        Error as Failure, Outcome,
    },
    stats,
};
use kernel::{prelude::*, sync::ArcBorrow};

type Callbacks = proto::Callbacks<Kernel>;
type Event = proto::Event<Kernel>;

/// Events after which queues and other channels get their turn on this CPU.
const BUDGET: usize = 64;

/// What a callback has to tell the channel.
enum Answer {
    Nothing,
    Accepted(Result<(), Failure>),
    Buffer(Verdict<Buffer>),
    Took(Verdict<()>),
    /// It was the last.
    Closed,
}

impl Answer {
    fn give(self, machine: &mut Machine) {
        match self {
            Self::Accepted(answer) => machine.accepted(answer),
            Self::Buffer(verdict) => machine.got_buffer(verdict),
            Self::Took(verdict) => machine.took(verdict),
            Self::Nothing | Self::Closed => {}
        }
    }
}

fn verdict<T>(result: Result<T>) -> Verdict<T> {
    match result {
        Ok(value) => Verdict::Take(value),
        Err(error) if error == EAGAIN => Verdict::Stall,
        Err(_) => Verdict::Fail(Failure::Aborted),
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
fn copied<'a>(scratch: &'a [u8], message: &Incoming) -> &'a [u8] {
    scratch.get(..message.len).unwrap_or_default()
}

impl Channel {
    fn receive(
        self: ArcBorrow<'_, Self>,
        handler: &mut dyn super::Handler,
        (message, data): (&Incoming, &[u8]),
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
    fn call(self: ArcBorrow<'_, Self>, callbacks: &mut Callbacks, event: &Event) -> Answer {
        let (handler, scratch) = (&mut *callbacks.handler, &*callbacks.scratch);
        match *event {
            Event::Receive(ref message, ref buffer) => {
                let message = (message, copied(scratch, message));
                Answer::Took(self.receive(handler, message, buffer.as_ref()))
            }
            Event::GetBuffer(ref message) => {
                let buffer = handler.get_buffer(self, message, copied(scratch, message));
                Answer::Buffer(buffer.map_or(Verdict::Fail(Failure::TooBig), verdict))
            }
            Event::Done((token, started_ns), ref result) => {
                self.account.observe(
                    &stats::OPERATION_LATENCY,
                    cpu::clock_ns().saturating_sub(started_ns),
                );
                let status = result.status.map_err(Error::from);
                trace::op_done(self.serial, status, result.outcome as u32);
                count_outcome(&self.account, result.outcome, 1);
                handler.done(self, token, result);
                Answer::Nothing
            }
            _ => self.call_for_other(callbacks, event),
        }
    }

    fn call_for_other(
        self: ArcBorrow<'_, Self>,
        callbacks: &mut Callbacks,
        event: &Event,
    ) -> Answer {
        let handler = &mut *callbacks.handler;
        match *event {
            Event::Accept => return Answer::Accepted(self.accept(handler)),
            Event::Connected => {
                trace::channel(self.serial, c"connected", Ok(()));
                handler.connected(self);
            }
            Event::PutBuffer(message, buffer) => handler.put_buffer(self, &message, &buffer),
            Event::Sent(count, outcome) => {
                count_outcome(&self.account, outcome, count);
                handler.sent(self, count, outcome);
            }
            Event::Writable => handler.writable(self),
            Event::Signal(bits) => handler.signal(self, bits),
            Event::Disconnected(why) => {
                trace::channel(self.serial, c"disconnected", Err(why.into()));
                handler.disconnected(self, why.into());
            }
            Event::Closed { owned } => {
                trace::channel(self.serial, c"closed", Ok(()));
                if owned {
                    handler.closed(self);
                }
                return Answer::Closed;
            }
            Event::Resize(sizes) => self.resize(callbacks, &sizes),
            Event::Receive(..) | Event::GetBuffer(_) | Event::Done(..) | Event::Progress => {}
        }
        Answer::Nothing
    }

    fn accept(self: ArcBorrow<'_, Self>, handler: &mut dyn super::Handler) -> Result<(), Failure> {
        let (admission, peer) = self
            .admission
            .as_ref()
            .zip(self.peer())
            .ok_or(Failure::Reset)?;
        let answer = admission.while_listening(|| handler.accept(self, &peer));
        answer
            .ok_or(Failure::NoService)?
            .map_err(|_| Failure::Denied)
    }

    /// The memory is allocated before the lock is taken, and what it replaces is freed after.
    fn resize(self: ArcBorrow<'_, Self>, callbacks: &mut Callbacks, sizes: &Sizes) {
        let (_no_io, _paying) = (NoIo::enter(), self.account.pay());
        let weigh = |sizes: &Sizes| {
            let weight = self.state.lock().machine.weight(sizes, FULL_WEIGHT);
            self.admission.as_ref().is_none_or(|it| it.weigh(weight))
        };
        let config = *self.state.lock().machine.config();
        let mut buffers = weigh(sizes)
            .then(|| Buffers::new(sizes, &config).ok())
            .flatten();
        self.update(|state| state.machine.resize(sizes, buffers.as_mut(), callbacks));
        weigh(&Sizes::default());
    }

    /// Makes callbacks until there are none or the budget is spent, and returns with the lock held
    /// and the right to make them given back. Returns nothing after the channel's last callback.
    ///
    /// With `holds_softirqs`, those of traffic are made with softirqs off.
    fn call_back<'a>(
        self: ArcBorrow<'a, Self>,
        mut state: Guard<'a>,
        mut callbacks: Callbacks,
        holds_softirqs: bool,
    ) -> Option<Guard<'a>> {
        let lock = state.lock_ref();
        for _ in 0..BUDGET {
            let next = state.machine.next_event(&mut callbacks);
            let event = match &next {
                None => break,
                Some(Event::Progress) => continue,
                Some(event) => event,
            };
            self.unlock_and_send(state);
            let no_softirq = (holds_softirqs && event.is_traffic()).then(NoSoftirq::enter);
            let answer = self.call(&mut callbacks, event);
            drop(no_softirq);
            if let Answer::Closed = answer {
                return None;
            }
            state = lock.lock();
            answer.give(&mut state.machine);
        }
        state.machine.end_callbacks(callbacks);
        Some(state)
    }

    /// The channel's work item.
    pub(super) fn call_back_in_thread(self: ArcBorrow<'_, Self>) {
        let mut state = self.state.lock();
        state.has_sent = false;
        state.machine.expire(now_ms());
        let is_atomic = state.machine.config().atomic;
        let Some(callbacks) = state.machine.start_callbacks(false) else {
            return self.unlock_and_send(state);
        };
        let Some(state) = self.call_back(state, callbacks, is_atomic) else {
            return self.finish();
        };
        let may_poll = !is_atomic && cpu::contention(self.work.position()) == Contention::None;
        let queue = may_poll.then(|| state.machine.home_queue().cloned());
        self.unlock_and_send(state);
        if let Some(queue) = queue.flatten() {
            queue.as_arc_borrow().poll_if_dense();
        }
    }

    fn call_back_from_queue<'a>(
        self: ArcBorrow<'a, Self>,
        state: Guard<'a>,
        callbacks: Callbacks,
    ) -> Option<Pending> {
        self.unlock(self.call_back(state, callbacks, false)?)
    }

    /// Gives a queue's poller what the channel has asked for. Softirqs are off.
    pub(in crate::msg) fn attend(self: ArcBorrow<'_, Self>) -> Option<Pending> {
        let mut state = self.state.lock();
        match state.machine.start_callbacks(true) {
            Some(callbacks) => self.call_back_from_queue(state, callbacks),
            None => self.unlock(state),
        }
    }

    /// Delivers a message from its receive buffer. Softirqs are off.
    pub(in crate::msg) fn deliver(direct: &mut Direct<'_, ChannelRef>) -> Verdict<()> {
        let message = (&direct.message, direct_data(&direct.message, direct.record));
        direct
            .channel
            .as_arc_borrow()
            .receive(&mut *direct.callbacks.handler, message, None)
    }
}
