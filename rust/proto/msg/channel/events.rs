// SPDX-License-Identifier: GPL-2.0

//! What a channel tells its client, one event at a time.

use super::{Channel, Completion, Phase};
use crate::proto::msg::dma::Access;
use crate::proto::msg::leases::Track;
use crate::proto::msg::ops::{reply_room, Stage};
use crate::proto::msg::record::{Kind, Record, PROMPT, VOID};
use crate::proto::msg::transfer::{Place, Transfer};
use crate::proto::msg::{Error, Host, Memory as _, Operation as _, Outcome, INLINE_MAX};
use core::mem::{replace, take};

/// The order in which the plain messages of a channel can have outcomes.
const OUTCOMES: [Outcome; 3] = [Outcome::Delivered, Outcome::Unknown, Outcome::NotDelivered];

/// A message or request. Its copied part is at the start of the scratch buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Incoming {
    /// Copied bytes.
    pub len: usize,
    /// Bulk bytes.
    pub bulk_len: u32,
    /// 0, or the value for [`Action::Reply`](super::Action::Reply).
    pub request: u64,
    /// The most bulk bytes that a reply may carry.
    pub reply_room: u32,
}

/// Something for the client.
#[derive(Debug)]
pub enum Event<O> {
    /// A peer wants the channel. Answer with [`Channel::accepted`].
    Accept,
    /// The channel can send.
    Connected,
    /// A message needs room for bulk data. Answer with [`Channel::got_buffer`].
    GetBuffer(Incoming),
    /// A message has arrived. Answer with [`Channel::took`].
    Receive(Incoming),
    /// The buffer will not be filled.
    PutBuffer,
    /// So many more plain messages had this outcome.
    Sent(u32, Outcome),
    /// An operation is over.
    Done(O, Completion),
    /// A call that failed with [`Error::Again`] is worth making again.
    Writable,
    /// The peer has raised these bits.
    Signal(u64),
    /// The channel has ended. The client must still close it.
    Disconnected(Error),
    /// The last event. A client that never accepted the channel is not to be told.
    Closed { owned: bool },
    /// Nothing for the client, but there may be more.
    Progress,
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

/// What the client knows, and what it waits for.
#[derive(Default)]
pub(super) struct Client {
    /// The host is asking for events, and needs no waking.
    awake: bool,
    /// The client has a handle that it must close.
    owns: bool,
    accepting: bool,
    connected_due: bool,
    connected: bool,
    disconnected: bool,
    closing: bool,
    closed: bool,
    /// It has the next message in hand, so what it has taken is not final.
    receiving: bool,
    pub(super) stalled: bool,
    resumed: bool,
    /// It has given a buffer for the next message.
    has_buffer: bool,
    /// Plain messages with each of [`OUTCOMES`].
    sent: [u64; 3],
    /// The smallest record that found no room.
    window: Option<u64>,
    /// Whether an operation, and a reply, found no slot.
    depth: [bool; 2],
}

impl Client {
    pub(super) fn new(owns: bool) -> Self {
        Self {
            owns,
            ..Self::default()
        }
    }

    pub(super) fn owns(&self) -> bool {
        self.owns
    }

    pub(super) fn knows_connected(&self) -> bool {
        self.connected
    }

    /// Whether the client is deciding something that a `Close` would have to state.
    pub(super) fn is_deciding(&self) -> bool {
        self.receiving || self.accepting
    }

    pub(super) fn connect(&mut self) {
        self.connected_due = true;
    }

    pub(super) fn count_sent(&mut self, outcome: Outcome, count: u64) {
        if let Some(index) = OUTCOMES.iter().position(|&known| known == outcome) {
            self.sent[index] += count;
        }
    }

    pub(super) fn await_window(&mut self, size: u64) {
        self.window = Some(self.window.map_or(size, |other| other.min(size)));
    }

    pub(super) fn await_depth(&mut self, reply: bool) {
        self.depth[usize::from(reply)] = true;
    }
}

/// The next thing to do for the client.
enum Step {
    Accept,
    Connected,
    Sent(usize),
    Done(u16),
    PutBuffer,
    Signal,
    Writable,
    Record(Record),
    Disconnected,
    Closed,
}

impl<H: Host> Channel<H> {
    fn step(&self) -> Option<Step> {
        let client = &self.client;
        if self.phase == Phase::Offered {
            return (self.local != 0).then_some(Step::Accept);
        }
        if client.connected_due && !client.closing {
            return self.is_provided().then_some(Step::Connected);
        }
        if let Some(index) = client.sent.iter().position(|&count| count > 0) {
            return Some(Step::Sent(index));
        }
        if let Some(index) = self.next_done() {
            return Some(Step::Done(index));
        }
        if client.has_buffer && self.borrower.transfer(Track::Bulk).is_none() {
            return Some(Step::PutBuffer);
        }
        if self.signals.is_raised() && client.connected && !client.closing && !client.disconnected {
            return Some(Step::Signal);
        }
        if self.phase == Phase::Open {
            return match self.is_writable() {
                true => Some(Step::Writable),
                false => self.next_record().map(Step::Record),
            };
        }
        if !self.ending.settled || !self.is_quiet() || self.ops.len() > 0 || client.closed {
            None
        } else if client.closing || !client.owns {
            Some(Step::Closed)
        } else {
            (!client.disconnected).then_some(Step::Disconnected)
        }
    }

    /// The first operation whose memory is free. Those that succeed do not overtake each other.
    fn next_done(&self) -> Option<u16> {
        for (index, entry) in self.ops.iter(Stage::Settled) {
            let record = entry.offset.filter(|_| !entry.is_remote());
            let lent = record.is_some_and(|start| self.lender.holds(true, start));
            if !lent && !self.borrower.holds(index) {
                return Some(index);
            } else if entry.result.status.is_ok() {
                break;
            }
        }
        None
    }

    fn is_writable(&self) -> bool {
        let Client { window, depth, .. } = self.client;
        window.is_some_and(|size| self.has_window(size))
            || (depth[0] && self.ops.has_room(false))
            || (depth[1] && self.ops.has_room(true))
    }

    fn next_record(&self) -> Option<Record> {
        let head = self.inbound.head().filter(|_| !self.client.stalled)?;
        match self.borrower.transfer(Track::Bulk).map(Transfer::finished) {
            // A peer that is closing must not see the record acknowledged. Its `Close` follows.
            Some(None | Some(Err(Error::Ended))) => None,
            _ => Some(head),
        }
    }

    #[inline(always)]
    pub(super) fn wake_client(&mut self) -> bool {
        let wake = !self.client.awake && self.step().is_some();
        self.client.awake |= wake;
        wake
    }

    /// The next event. The one before must have been handled, and answered if it is a question.
    #[inline(always)]
    pub fn next_event(&mut self, scratch: &mut [u8; INLINE_MAX]) -> Option<Event<H::Op>> {
        let step = self.step();
        let client = &mut self.client;
        client.awake = step.is_some();
        Some(match step? {
            Step::Accept => {
                client.accepting = true;
                Event::Accept
            }
            Step::Connected => {
                (client.connected_due, client.connected) = (false, true);
                Event::Connected
            }
            Step::Sent(index) => {
                let count = client.sent[index].min(u32::MAX.into());
                client.sent[index] -= count;
                Event::Sent(count as u32, OUTCOMES[index])
            }
            Step::Done(index) => match self.ops.remove(index) {
                Some(entry) => Event::Done(entry.op, entry.result),
                None => Event::Progress,
            },
            Step::PutBuffer => {
                client.has_buffer = false;
                Event::PutBuffer
            }
            Step::Signal => Event::Signal(self.signals.take_raised()),
            Step::Writable => {
                (client.window, client.depth) = (None, [false; 2]);
                client.stalled = false;
                Event::Writable
            }
            Step::Record(head) => self.deliver(&head, scratch),
            Step::Disconnected => {
                client.disconnected = true;
                Event::Disconnected(self.ending.error.unwrap_or(Error::Reset))
            }
            Step::Closed => {
                client.closed = true;
                Event::Closed { owned: client.owns }
            }
        })
    }

    #[inline(always)]
    fn deliver(&mut self, head: &Record, scratch: &mut [u8]) -> Event<H::Op> {
        let fetch = self.borrower.transfer(Track::Bulk);
        let request = self.inbound.request(head);
        match fetch.and_then(Transfer::finished) {
            // The sender has given the record up.
            Some(Err(Error::NoKey)) => self.consume(head),
            Some(Err(_)) => self.abort(Error::Aborted),
            _ if head.flags & VOID != 0 => self.consume(head),
            _ if head.kind == Kind::Request && request == 0 => self.abort(Error::Protocol),
            fetched if head.kind == Kind::Reply => self.take_reply(head, fetched.is_some()),
            fetched => {
                let incoming = Incoming {
                    len: self.inbound.copy(head, scratch),
                    bulk_len: head.bulk_len,
                    request,
                    reply_room: reply_room(request),
                };
                self.client.resumed = false;
                if head.bulk_len > 0 && fetched.is_none() {
                    return Event::GetBuffer(incoming);
                }
                self.client.receiving = true;
                return Event::Receive(incoming);
            }
        }
        Event::Progress
    }

    #[inline(never)]
    fn take_reply(&mut self, head: &Record, fetched: bool) {
        let index = self.ops.requester(self.inbound.request(head));
        let Some((index, entry)) = index.and_then(|index| Some((index, self.ops.get_mut(index)?)))
        else {
            return self.consume(head);
        };
        let bulk_len = head.bulk_len.min(entry.op.reply_bulk().size());
        if bulk_len > 0 && !fetched {
            let memory = entry.op.reply_bulk().clone();
            return self.fetch(memory, bulk_len, Some(index));
        }
        let len = self.inbound.copy(head, entry.op.reply());
        let whole = len == head.len && bulk_len == head.bulk_len;
        let result = Completion {
            status: whole.then_some(()).ok_or(Error::Overflow),
            outcome: Outcome::Delivered,
            reply_len: len as u32,
            reply_bulk_len: bulk_len,
        };
        self.consume(head);
        self.received += 1;
        self.settle(index, result);
    }

    /// Starts to read the bulk data of the next record.
    fn fetch(&mut self, memory: H::Memory, len: u32, op: Option<u16>) {
        let place = Place {
            key: self.inbound.taken(),
            offset: 0,
        };
        let transfer = Transfer::new(memory, place, len, Access::READ, op);
        self.borrower.start(Track::Bulk, transfer);
        self.look_ahead();
    }

    /// Moves past the next record.
    #[inline(always)]
    fn consume(&mut self, head: &Record) {
        if head.bulk_len > 0 {
            self.borrower.pass(self.inbound.taken());
        }
        self.inbound.pop(head);
        // With three quarters of the smallest window free, the largest record still fits.
        let untold = self.inbound.taken() - self.told;
        self.due.ack |= head.flags & PROMPT != 0 || untold >= u64::from(self.config.window / 4);
    }

    fn obey<T>(&mut self, verdict: Verdict<T>) -> Option<T> {
        match verdict {
            Verdict::Take(value) => return Some(value),
            Verdict::Stall => {
                self.client.stalled = !take(&mut self.client.resumed);
                self.due.ack |= self.inbound.taken() != self.told;
            }
            Verdict::Fail(error) => self.abort(error),
        }
        None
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

    /// Answers [`Event::GetBuffer`], with room for all of the bulk data.
    pub fn got_buffer(&mut self, verdict: Verdict<H::Memory>) {
        let (Some(memory), Some(head)) = (self.obey(verdict), self.inbound.head()) else {
            return;
        };
        self.client.has_buffer = true;
        if memory.size() < head.bulk_len {
            self.abort(Error::Aborted);
        } else if self.phase == Phase::Open {
            self.fetch(memory, head.bulk_len, None);
        }
    }

    /// Answers [`Event::Receive`].
    #[inline(always)]
    pub fn took(&mut self, verdict: Verdict<()>) {
        self.client.receiving = false;
        if let (Some(()), Some(head)) = (self.obey(verdict), self.inbound.head()) {
            self.client.has_buffer = false;
            self.received += 1;
            self.consume(&head);
        }
    }

    /// Ends a stall, or forestalls the one that a running callback is about to ask for.
    pub fn resume(&mut self) {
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
