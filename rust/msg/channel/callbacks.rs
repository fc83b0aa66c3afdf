// SPDX-License-Identifier: GPL-2.0

//! Turning a channel's events into callbacks.

use super::{Channel, Machine};
use crate::{
    msg::{Handler, Listener, Op, Outcome},
    os::{time::now_ms, trace_msg as trace, work::Kick},
    proto::msg::{
        channel::{Event, Verdict},
        Error as Failure, INLINE_MAX,
    },
    rdma::ClientMemory,
    stats,
};
use kernel::{
    prelude::*,
    sync::{Arc, ArcBorrow},
};

/// Events after which the lane and other channels get their turn on this CPU.
const BUDGET: usize = 64;

/// What the callbacks need. Only the channel's work item uses it.
pub(super) struct Caller {
    handler: KBox<dyn Handler>,
    /// The service that is yet to accept the channel.
    listener: Option<Arc<Listener>>,
    /// The copied part of the current message, so that no lock is held while the client reads it.
    /// kmalloc aligns it.
    scratch: KBox<[u8; INLINE_MAX]>,
}

/// What a callback has to tell the channel.
enum Answer {
    Nothing,
    Accepted(Result<(), Failure>),
    Buffer(Verdict<ClientMemory>),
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

fn count_outcome(outcome: Outcome, count: u32) {
    match outcome {
        Outcome::Delivered => {}
        Outcome::NotDelivered => stats::OUTCOMES_NOT_DELIVERED.add(count.into()),
        Outcome::Unknown => stats::OUTCOMES_UNKNOWN.add(count.into()),
    }
}

impl Caller {
    pub(super) fn new(
        handler: KBox<dyn Handler>,
        listener: Option<Arc<Listener>>,
    ) -> Result<KBox<Self>> {
        let this = Self {
            handler,
            listener,
            scratch: KBox::init(pin_init::init_zeroed(), GFP_KERNEL)?,
        };
        Ok(KBox::new(this, GFP_KERNEL)?)
    }

    fn accept(&mut self, channel: ArcBorrow<'_, Channel>) -> Result<(), Failure> {
        let (listener, peer) = self
            .listener
            .take()
            .zip(channel.peer())
            .ok_or(Failure::Reset)?;
        let answer = listener.while_listening(|| self.handler.accept(channel, &peer));
        answer
            .ok_or(Failure::NoService)?
            .map_err(|_| Failure::Denied)
    }

    fn call(&mut self, channel: ArcBorrow<'_, Channel>, event: Event<Op>) -> Answer {
        let handler = &mut *self.handler;
        match event {
            Event::Accept => return Answer::Accepted(self.accept(channel)),
            Event::Connected => {
                trace::channel(channel.serial, c"connected", Ok(()));
                handler.connected(channel);
            }
            Event::GetBuffer(message) => {
                let buffer = handler.get_buffer(channel, &message, &self.scratch[..message.len]);
                return Answer::Buffer(buffer.map_or(Verdict::Fail(Failure::TooBig), verdict));
            }
            Event::Receive(message) => {
                trace::message(channel.serial, false, message.len, message.bulk_len);
                let taken = handler.receive(channel, &message, &self.scratch[..message.len]);
                stats::MESSAGES_RECEIVED.add(taken.is_ok().into());
                return Answer::Took(verdict(taken));
            }
            Event::PutBuffer => handler.put_buffer(channel),
            Event::Sent(count, outcome) => {
                count_outcome(outcome, count);
                handler.sent(channel, count, outcome);
            }
            Event::Done(op, result) => {
                // The client may free the operation's memory as soon as it is told.
                let token = { op }.token;
                let status = result.status.map_err(Error::from);
                trace::op_done(channel.serial, status, result.outcome as u32);
                count_outcome(result.outcome, 1);
                handler.done(channel, token, &result);
            }
            Event::Writable => handler.writable(channel),
            Event::Signal(bits) => handler.signal(channel, bits),
            Event::Disconnected(why) => {
                trace::channel(channel.serial, c"disconnected", Err(why.into()));
                handler.disconnected(channel, why.into());
            }
            Event::Closed { owned } => {
                trace::channel(channel.serial, c"closed", Ok(()));
                if owned {
                    handler.closed(channel);
                }
                return Answer::Closed;
            }
            Event::Progress => {}
        }
        Answer::Nothing
    }
}

/// The channel's work item.
pub(super) fn run(channel: ArcBorrow<'_, Channel>) {
    let first = channel.update(|state| {
        let mut caller = state.caller.take()?;
        state.machine.expire(now_ms());
        let Some(event) = state.machine.next_event(&mut caller.scratch) else {
            state.caller = Some(caller);
            return None;
        };
        Some((caller, event))
    });
    let (mut next, mut budget) = (first, BUDGET);
    while let Some((mut caller, event)) = next {
        let answer = caller.call(channel, event);
        if let Answer::Closed = answer {
            drop(caller);
            return channel.finish();
        }
        budget -= 1;
        next = channel.update(|state| {
            answer.give(&mut state.machine);
            if budget == 0 {
                channel.kick();
            } else if let Some(event) = state.machine.next_event(&mut caller.scratch) {
                return Some((caller, event));
            }
            state.caller = Some(caller);
            None
        });
    }
}
