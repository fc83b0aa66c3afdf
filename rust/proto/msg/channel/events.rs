// SPDX-License-Identifier: GPL-2.0

//! What a channel tells its client, one event at a time.

use super::fetch::Fetch;
use super::leases::Track;
use super::ops::Stage;
use super::{Channel, Completion, Incoming, Phase, Sizes};
use crate::proto::msg::{Error, Host, Operation, Outcome};
use core::mem::{replace, take};

/// The order in which the plain messages of a channel can have outcomes.
const OUTCOMES: [Outcome; 3] = [Outcome::Delivered, Outcome::Unknown, Outcome::NotDelivered];

/// What callbacks need. A channel has one, so whoever holds it is the only caller.
pub struct Callbacks<H: Host> {
    /// The client's side.
    pub handler: H::Handler,
    /// Starts with the copied part of the current message, which the client reads with no lock held.
    pub scratch: H::Array<u8>,
}

/// Something for the client, or for the host.
pub enum Event<H: Host> {
    /// A peer wants the channel. Answer with [`Channel::accepted`].
    Accept,
    /// The channel can send.
    Connected,
    /// A message needs room for bulk data. Answer with [`Channel::got_buffer`].
    GetBuffer(Incoming),
    /// A message has arrived, with any bulk data in its buffer. Answer with [`Channel::took`].
    Receive(Incoming, Option<H::Buffer>),
    /// The message will not be delivered.
    PutBuffer(Incoming, H::Buffer),
    /// So many more plain messages had this outcome. Only with [`Config::confirm`](super::Config) is
    /// their delivery reported.
    Sent(u32, Outcome),
    /// An operation is over.
    Done(<H::Op as Operation>::Receipt, Completion),
    /// A call that failed with [`Error::Again`] is worth making again.
    Writable,
    /// The peer has raised these bits.
    Signal(u64),
    /// The channel has ended. The client must still close it.
    Disconnected(Error),
    /// The last event. A client that never accepted the channel is not to be told.
    Closed { owned: bool },
    /// The channel wants other [`Buffers`](super::Buffers). Answer with [`Channel::resize`].
    Resize(Sizes),
    /// Nothing for the client, but there may be more.
    Progress,
}

impl<H: Host> Event<H> {
    /// Whether the client of an atomic channel handles it without sleeping.
    pub fn is_traffic(&self) -> bool {
        use Event::{Accept, Closed, Connected, Disconnected, Resize};
        !matches!(
            self,
            Accept | Connected | Disconnected(_) | Closed { .. } | Resize(_)
        )
    }
}

/// A client's answer to a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict<T> {
    /// It goes ahead.
    Take(T),
    /// It wants the message again later.
    Stall,
    /// It ends the channel.
    Fail(Error),
}

/// What a client has been refused for want of room.
#[derive(Clone, Copy, Default)]
struct Blocked {
    /// The smallest record that found no room, or 0.
    window: u32,
    /// Whether an operation, and a reply, found no slot.
    depth: [bool; 2],
    buffers: bool,
}

/// What the client knows, and what it waits for.
pub(super) struct Client<H: Host> {
    /// Absent while callbacks are being made, and after the last.
    pub(super) callbacks: Option<Callbacks<H>>,
    /// The host has been woken, or is asking for events.
    awake: bool,
    /// The queue that has the channel in hand will make the callbacks that are due.
    is_wake_deferred: bool,
    pub(super) is_in_atomic_callback: bool,
    /// The client has a handle that it must close.
    owns: bool,
    accepting: bool,
    connected_due: bool,
    connected: bool,
    disconnected: bool,
    closing: bool,
    closed: bool,
    /// The request ID of the message that it has in hand. What it has taken is not final meanwhile.
    pub(super) receiving: Option<u64>,
    /// The peer does not wait for the next record's `Ack`.
    pub(super) is_ack_lazy: bool,
    pub(super) stalled: bool,
    pub(super) resumed: bool,
    /// The next record waits for a key to come back, or for an elastic channel to grow.
    pub(super) reply_waits: bool,
    pub(super) buffer_waits: bool,
    /// The record for which it has last been asked for a buffer.
    pub(super) asked_for: u64,
    /// Records before this have been looked at ahead of their turn.
    pub(super) ahead: u64,
    /// The end of the last of them that was not a reply.
    pub(super) messages_end: u64,
    pub(super) is_stalled_ahead: bool,
    /// Plain messages with each of [`OUTCOMES`].
    sent: [u64; 3],
    blocked: Option<Blocked>,
}

impl<H: Host> Client<H> {
    pub(super) fn new(owns: bool) -> Self {
        Self {
            callbacks: None,
            awake: false,
            is_wake_deferred: false,
            is_in_atomic_callback: false,
            owns,
            accepting: false,
            connected_due: false,
            connected: false,
            disconnected: false,
            closing: false,
            closed: false,
            receiving: None,
            is_ack_lazy: false,
            stalled: false,
            resumed: false,
            reply_waits: false,
            buffer_waits: false,
            asked_for: 0,
            ahead: 0,
            messages_end: 0,
            is_stalled_ahead: false,
            sent: [0; 3],
            blocked: None,
        }
    }

    /// Returns whether the host has yet to be told.
    pub(super) fn wake(&mut self) -> bool {
        !replace(&mut self.awake, true)
    }

    pub(super) fn owns(&self) -> bool {
        self.owns
    }

    pub(super) fn knows_connected(&self) -> bool {
        self.connected
    }

    /// Whether the client is deciding something that a `Close` would have to state.
    pub(super) fn is_deciding(&self) -> bool {
        self.receiving.is_some() || self.accepting
    }

    pub(super) fn connect(&mut self) {
        self.connected_due = true;
    }

    pub(super) fn start_receiving(&mut self, request: u64) {
        (self.receiving, self.resumed) = (Some(request), false);
    }

    /// The client has replied. If it still has the request in hand, the reply says all that an `Ack`
    /// would.
    pub(super) fn answer(&mut self, request: u64) {
        self.is_ack_lazy |= self.receiving == Some(request);
    }

    pub(super) fn count_sent(&mut self, outcome: Outcome, count: u64) {
        if let Some(index) = OUTCOMES.iter().position(|&known| known == outcome) {
            self.sent[index] += count;
        }
    }

    pub(super) fn await_window(&mut self, size: u64) {
        let window = &mut self.blocked.get_or_insert_default().window;
        *window = if *window == 0 {
            size as u32
        } else {
            (*window).min(size as u32)
        };
    }

    pub(super) fn await_depth(&mut self, reply: bool) {
        self.blocked.get_or_insert_default().depth[usize::from(reply)] = true;
    }

    pub(super) fn await_buffers(&mut self) {
        self.blocked.get_or_insert_default().buffers = true;
    }

    fn has_outcomes(&self) -> bool {
        self.sent[0] | self.sent[1] | self.sent[2] != 0
    }
}

/// The next thing to do for the client. Those before `Resize` are traffic.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    Sent,
    Done(u16),
    PutBuffer,
    Signal,
    Writable,
    Record,
    RecordAhead,
    Resize,
    Accept,
    Connected,
    Disconnected,
    Closed,
}

impl<H: Host> Channel<H> {
    /// Whether the client has nothing to hear of but records and operations.
    #[inline(always)]
    pub(super) fn is_plainly_open(&self) -> bool {
        let client = &self.client;
        let has_news = client.connected_due
            | self.resizing.is_due
            | client.has_outcomes()
            | self.signals.is_raised()
            | client.blocked.is_some();
        self.phase == Phase::Open && !has_news
    }

    #[inline(always)]
    fn step(&self) -> Option<Step> {
        if !self.is_plainly_open() {
            return self.any_step();
        }
        match self.ops.is_any(Stage::Settled).then(|| self.next_done()) {
            Some(Some(index)) => Some(Step::Done(index)),
            _ => self.record_step(),
        }
    }

    #[inline(always)]
    pub(super) fn has_event(&self) -> bool {
        !self.is_plainly_open() || self.ops.is_any(Stage::Settled) || self.inbound.has_record()
    }

    #[inline(always)]
    fn record_step(&self) -> Option<Step> {
        if !self.inbound.has_record() || self.client.stalled {
            None
        } else if !self.head_waits() {
            Some(Step::Record)
        } else {
            (self.config.pipeline && self.record_ahead().is_some()).then_some(Step::RecordAhead)
        }
    }

    #[inline(never)]
    fn any_step(&self) -> Option<Step> {
        let client = &self.client;
        if self.phase == Phase::Offered {
            return (self.local != 0).then_some(Step::Accept);
        }
        if self.resizing.is_due && self.phase <= Phase::Open {
            return Some(Step::Resize);
        }
        if client.connected_due && !client.closing {
            return self.is_provided().then_some(Step::Connected);
        }
        if client.has_outcomes() {
            return Some(Step::Sent);
        }
        if let Some(index) = self.next_done() {
            return Some(Step::Done(index));
        }
        let has_free_buffer = self.bulk.fetches.first().is_some_and(Fetch::is_quiet)
            && self.bulk.borrower.transfer(Track::Bulk).is_none();
        if self.phase > Phase::Open && has_free_buffer {
            return Some(Step::PutBuffer);
        }
        if self.signals.is_raised() && client.connected && !client.closing && !client.disconnected {
            return Some(Step::Signal);
        }
        if self.phase == Phase::Open {
            return match self.is_writable() {
                true => Some(Step::Writable),
                false => self.record_step(),
            };
        }
        let is_owing = self.ops.len() > 0 || !self.bulk.fetches.is_empty();
        if !self.ending.settled || is_owing || client.closed || !self.is_quiet() {
            None
        } else if client.closing || !client.owns {
            Some(Step::Closed)
        } else {
            (!client.disconnected).then_some(Step::Disconnected)
        }
    }

    /// The first operation whose memory is free. Those that succeed do not overtake each other.
    #[inline(always)]
    fn next_done(&self) -> Option<u16> {
        for (index, entry) in self.ops.iter(Stage::Settled) {
            let record = entry.offset.filter(|_| !entry.is_remote());
            let lent = record.is_some_and(|start| self.bulk.lender.holds(true, start));
            if !lent && entry.eager.is_quiet() && !self.bulk.borrower.holds(index) {
                return Some(index);
            } else if entry.result.status.is_ok() {
                break;
            }
        }
        None
    }

    /// An elastic channel that is not growing lets the client try, which shows what is lacking.
    fn is_writable(&self) -> bool {
        let Some(Blocked {
            window,
            depth,
            buffers,
        }) = self.client.blocked
        else {
            return false;
        };
        let (size, is_steady) = (u64::from(window), !self.resizing.is_pending);
        let has_slot =
            |reply| self.ops.has_room(reply) || (is_steady && self.ops.is_within_depth(reply));
        (size > 0 && self.has_window(size) && (is_steady || self.fits_ring(size)))
            || (depth[0] && has_slot(false))
            || (depth[1] && has_slot(true))
            || (buffers && is_steady)
    }

    #[inline(never)]
    fn has_step(&self, only_traffic: bool) -> bool {
        self.step()
            .is_some_and(|step| step < Step::Resize || !only_traffic)
    }

    #[inline(always)]
    pub(super) fn wake_client(&mut self) -> bool {
        let is_seen_to = take(&mut self.client.is_wake_deferred) || self.client.awake;
        let wake = !is_seen_to && self.has_event() && self.has_step(false);
        self.client.awake |= wake;
        wake
    }

    /// Leaves the callbacks that are due to the queue, if they do not sleep. Returns whether it has.
    #[inline(always)]
    pub(super) fn defer_wake(&mut self) -> bool {
        let is_due = !self.client.awake && self.has_event() && self.has_step(true);
        self.client.is_wake_deferred = is_due;
        is_due
    }

    /// Whether a message may be delivered now, with nothing to be said before it.
    #[inline(always)]
    pub(super) fn is_client_idle(&self) -> bool {
        let client = &self.client;
        !client.awake
            && !client.stalled
            && self.is_plainly_open()
            && !self.ops.is_any(Stage::Settled)
    }

    /// Takes the right to make callbacks, unless another caller has it. One that `is_atomic` gets
    /// only those of traffic, and only for an atomic channel.
    #[inline(always)]
    pub fn start_callbacks(&mut self, is_atomic: bool) -> Option<Callbacks<H>> {
        if is_atomic && (self.client.awake || !self.config.atomic) {
            return None;
        }
        let callbacks = self.client.callbacks.take()?;
        (self.client.awake, self.client.is_in_atomic_callback) = (true, is_atomic);
        Some(callbacks)
    }

    /// Gives that right back. If any event is left, the client is woken.
    #[inline(always)]
    pub fn end_callbacks(&mut self, callbacks: Callbacks<H>) {
        let client = &mut self.client;
        (client.awake, client.is_in_atomic_callback) = (false, false);
        client.callbacks = Some(callbacks);
    }

    /// The next event. The one before must have been handled, and answered if it is a question.
    #[inline(always)]
    pub fn next_event(&mut self, callbacks: &mut Callbacks<H>) -> Option<Event<H>> {
        let step = self.step()?;
        Some(match step {
            Step::Record => self.deliver(&mut callbacks.scratch),
            Step::Done(index) => match self.ops.remove(index) {
                Some(entry) => Event::Done(entry.op.into_receipt(), entry.result),
                None => Event::Progress,
            },
            Step::RecordAhead => self.look_ahead(&mut callbacks.scratch),
            _ if step >= Step::Resize && self.client.is_in_atomic_callback => return None,
            _ => self.other_event(step),
        })
    }

    #[inline(never)]
    fn other_event(&mut self, step: Step) -> Event<H> {
        let client = &mut self.client;
        match step {
            Step::Resize => Event::Resize(self.wanted_sizes()),
            Step::Accept => {
                client.accepting = true;
                Event::Accept
            }
            Step::Connected => {
                (client.connected_due, client.connected) = (false, true);
                Event::Connected
            }
            Step::Sent => {
                let index = client.sent.iter().position(|&count| count > 0).unwrap_or(0);
                let count = client.sent[index].min(u32::MAX.into());
                client.sent[index] -= count;
                Event::Sent(count as u32, OUTCOMES[index])
            }
            Step::PutBuffer => match self.bulk.fetches.pop() {
                Some(fetch) => Event::PutBuffer(fetch.message, fetch.buffer),
                None => Event::Progress,
            },
            Step::Signal => Event::Signal(self.signals.take_raised()),
            Step::Writable => {
                (client.blocked, client.stalled, client.is_stalled_ahead) = (None, false, false);
                Event::Writable
            }
            Step::Disconnected => {
                client.disconnected = true;
                Event::Disconnected(self.ending.error.unwrap_or(Error::Reset))
            }
            Step::Closed => {
                client.closed = true;
                Event::Closed { owned: client.owns }
            }
            Step::Done(_) | Step::Record | Step::RecordAhead => Event::Progress,
        }
    }

    /// Answers [`Event::Accept`].
    pub fn accepted(&mut self, answer: Result<(), Error>) {
        self.client.accepting = false;
        if let Err(error) = answer {
            return self.shut(error);
        }
        if self.phase == Phase::Offered {
            self.phase = Phase::Open;
        }
        (self.client.owns, self.due.accept) = (true, true);
        self.client.connect();
    }

    /// Ends a stall, or forestalls the one that a running callback is about to ask for.
    pub fn resume(&mut self) {
        self.client.is_stalled_ahead = false;
        self.client.resumed = !replace(&mut self.client.stalled, false);
    }

    /// Closes the channel. [`Event::Closed`] follows.
    pub fn close(&mut self) {
        self.client.closing = true;
        self.shut(match self.client.owns || self.client.accepting {
            true => Error::Closed,
            false => Error::NoService,
        });
    }
}
