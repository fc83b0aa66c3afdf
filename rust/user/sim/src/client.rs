// SPDX-License-Identifier: GPL-2.0

//! A simulated client, and its callbacks.

mod audit;
mod ending;

use std::cmp::Ordering;
use std::collections::{BTreeSet, VecDeque};

use ferry_proto::proto::msg::channel::{
    direct_data, BufferSizes, Channel, ChannelBuffers, ChannelCallbacks, ChannelEvent,
    ChannelHandle as _, IncomingMessage, Verdict,
};
use ferry_proto::proto::msg::device::Access;
use ferry_proto::proto::msg::queue::DirectDelivery;
use ferry_proto::proto::msg::{Error, Outcome, Time};

pub use self::ending::Ending;
use crate::host::{Buffer, SharedChannel, SimHost, WakeList};
use crate::world::{Task, World};

/// A callback that has begun, and whose answer the channel waits for.
enum PendingCallback {
    Accept,
    GetBuffer(IncomingMessage),
    Receive(IncomingMessage, Option<Buffer>),
    Resize(BufferSizes),
}

/// The reason with which a service refuses the channel of this client. Some reasons are 0.
fn refusal_for(opener: usize) -> u32 {
    (opener as u32 % 4) << 30
}

/// The state of a channel as its client knows it. The state only advances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ClientState {
    Connecting,
    Connected,
    Disconnected,
    Closing,
    Closed,
}

/// Memory that a client has exported.
pub struct Region {
    /// `None` once the client has the memory back.
    pub memory: Option<Buffer>,
    pub access: Access,
    pub revoked: bool,
    /// What the memory holds once the writes so far have landed.
    pub shadow: Vec<u8>,
    /// A write may have failed, so `shadow` cannot be relied on.
    pub in_doubt: bool,
}

/// The client at one end of one channel.
pub struct Client {
    pub node: usize,
    /// The peer whose session has the channel.
    pub peer: usize,
    /// The client that opened the channel.
    pub opener: usize,
    /// The client at the other end. For an opener, that is the latest acceptor.
    pub partner: Option<usize>,
    pub channel: SharedChannel,
    pub state: ClientState,
    /// What an opener has sent with its `Open`.
    pub connect_data: Vec<u8>,
    pub ending: Ending,
    /// When the channel's timer fires.
    pub timer: Time,
    /// The client takes no record until the schedule clears this.
    pub is_stalled: bool,
    /// The client waits for `ChannelEvent::Writable`.
    pub blocked: bool,
    /// The channel promptly reports the outcome of each plain message.
    pub reports_delivery: bool,
    /// The history's entries for the plain messages that have no outcome yet.
    pub plain: VecDeque<usize>,
    /// The history's entries for the operations that have not completed.
    pub ops: BTreeSet<usize>,
    /// The entry and the ID of each request that the client has yet to answer.
    pub replies_due: VecDeque<(usize, u64)>,
    /// A region's key is its index.
    pub regions: Vec<Region>,
    /// For each bit that the client has signalled, the history's length at that time. `None` once
    /// the partner has received the bit.
    pub signals: Vec<Option<usize>>,
    /// Without `reports_delivery`, the outcomes of the last plain messages. All earlier ones were
    /// delivered.
    last_outcomes: Vec<Outcome>,
    was_connected: bool,
    /// The entry of the message that the client took last.
    last_taken: Option<usize>,
    /// The number of buffers that the client has given to the channel and not got back.
    buffers: usize,
    /// The callback that is sleeping, with the right to make callbacks.
    pending_callback: Option<(PendingCallback, ChannelCallbacks<SimHost>)>,
    /// A [`Task::ChannelWake`] is waiting to run.
    pub is_wake_due: bool,
}

impl Client {
    pub fn new(index: usize, node: usize, channel: Channel<SimHost>, wakes: &WakeList) -> Self {
        Self {
            node,
            peer: 0,
            opener: index,
            partner: None,
            channel: SharedChannel::new(index, channel, wakes),
            state: ClientState::Connecting,
            connect_data: Vec::new(),
            ending: Ending::default(),
            timer: Time::MAX,
            is_stalled: false,
            blocked: false,
            reports_delivery: false,
            plain: VecDeque::new(),
            ops: BTreeSet::new(),
            replies_due: VecDeque::new(),
            regions: Vec::new(),
            signals: Vec::new(),
            last_outcomes: Vec::new(),
            was_connected: false,
            last_taken: None,
            buffers: 0,
            pending_callback: None,
            is_wake_due: false,
        }
    }

    /// Ends the client without any callback, because its node has restarted.
    pub fn handle_restart(&mut self) {
        self.state = ClientState::Closed;
        for region in &mut self.regions {
            region.memory = None;
        }
    }
}

impl World {
    /// Finishes the callback that is running, or starts the next.
    pub fn call_back(&mut self, index: usize) {
        let client = &mut self.clients[index];
        if client.state == ClientState::Closed {
            return;
        }
        let callbacks = match client.pending_callback.take() {
            Some((callback, mut callbacks)) => {
                self.answer(index, callback, &mut callbacks);
                Some(callbacks)
            }
            None => client
                .channel
                .update(|channel| channel.start_callbacks(false)),
        };
        if let Some(callbacks) = callbacks {
            self.make_callbacks(index, callbacks, true);
        }
    }

    /// Makes the callbacks of an atomic channel from a completion.
    pub fn call_back_atomically(&mut self, index: usize, callbacks: ChannelCallbacks<SimHost>) {
        self.tally.count("atomic callbacks");
        self.make_callbacks(index, callbacks, false);
    }

    /// Delivers a message from its frame.
    pub fn deliver(&mut self, direct: &DirectDelivery<'_, SharedChannel>) -> Verdict<()> {
        let index = direct.channel.client;
        let verdict = self.verdict(index, || ());
        if verdict == Verdict::Take(()) {
            let data = direct_data(&direct.message, direct.record);
            self.take_message(index, &direct.message, data, None);
            self.tally.count("messages from their frames");
        }
        verdict
    }

    fn make_callbacks(
        &mut self,
        index: usize,
        mut callbacks: ChannelCallbacks<SimHost>,
        may_sleep: bool,
    ) {
        let channel = self.channel(index).clone();
        while let Some(event) = channel.update(|channel| channel.next_event(&mut callbacks)) {
            let state = self.clients[index].state;
            assert_ne!(state, ClientState::Closed, "an event after the last");
            assert!(may_sleep || event.is_traffic(), "sleep in a completion");
            match self.handle_event(index, event) {
                Some(callback) if may_sleep && self.one_in(4) => {
                    self.clients[index].pending_callback = Some((callback, callbacks));
                    return self.soon(Task::Callback(index));
                }
                Some(callback) => self.answer(index, callback, &mut callbacks),
                None => {}
            }
            // The module also stops after a budget of callbacks, with events left.
            if self.one_in(20) {
                break;
            }
        }
        channel.update(|channel| channel.end_callbacks(callbacks));
    }

    fn trace_event(&self, index: usize, event: &ChannelEvent<SimHost>) {
        let text = match event {
            ChannelEvent::Done(op, result) => format!("entry {} {result:?}", op.entry),
            ChannelEvent::GetBuffer(message) => format!("get buffer {message:?}"),
            ChannelEvent::Receive(message, _) => format!("receive {message:?}"),
            ChannelEvent::PutBuffer(message, _) => format!("put buffer {message:?}"),
            ChannelEvent::Sent(count, outcome) => format!("sent {count} {outcome:?}"),
            ChannelEvent::Disconnected(reason) => format!("disconnected {reason:?}"),
            ChannelEvent::Resize(sizes) => format!("{sizes:?}"),
            ChannelEvent::Signal(bits) => format!("signal {bits:#x}"),
            ChannelEvent::Accept => "accept".into(),
            ChannelEvent::Connected => "connected".into(),
            ChannelEvent::Writable => "writable".into(),
            ChannelEvent::Eof => "eof".into(),
            ChannelEvent::Closed { .. } => "closed".into(),
            ChannelEvent::Progress => return,
        };
        self.trace(format_args!("client {index}: {text}"));
    }

    /// Checks and records an event. Returns the callback if the channel needs an answer.
    fn handle_event(
        &mut self,
        index: usize,
        event: ChannelEvent<SimHost>,
    ) -> Option<PendingCallback> {
        if self.is_tracing {
            self.trace_event(index, &event);
        }
        let client = &mut self.clients[index];
        match event {
            ChannelEvent::Accept => return Some(PendingCallback::Accept),
            ChannelEvent::Connected => {
                assert_eq!(client.state, ClientState::Connecting);
                client.state = ClientState::Connected;
                client.was_connected = true;
            }
            ChannelEvent::GetBuffer(message) => return Some(PendingCallback::GetBuffer(message)),
            ChannelEvent::Resize(sizes) => return Some(PendingCallback::Resize(sizes)),
            ChannelEvent::Receive(message, buffer) => {
                assert_eq!(client.state, ClientState::Connected, "a stray message");
                assert!(!client.ending.has_eof, "a message after the end");
                return Some(PendingCallback::Receive(message, buffer));
            }
            ChannelEvent::PutBuffer(_, buffer) => {
                client.buffers -= 1;
                buffer.release();
            }
            ChannelEvent::Sent(count, outcome) if !client.reports_delivery => {
                let outcomes = std::iter::repeat_n(outcome, count as usize);
                client.last_outcomes.extend(outcomes);
            }
            ChannelEvent::Sent(count, outcome) => {
                for _ in 0..count {
                    let entry = self.clients[index].plain.pop_front();
                    self.settle(index, entry.expect("a message to count"), outcome);
                }
            }
            ChannelEvent::Done(op, result) => self.check_op_result(index, &op, &result),
            ChannelEvent::Writable => {
                client.blocked = false;
                self.send_replies(index);
            }
            ChannelEvent::Signal(bits) => self.check_signal(index, bits),
            ChannelEvent::Eof => self.handle_eof(index),
            ChannelEvent::Disconnected(error) => {
                assert!(client.state < ClientState::Disconnected);
                client.state = ClientState::Disconnected;
                self.check_ended(index);
                self.check_disconnect(index, error);
                self.check_eof_came_first(index, error);
            }
            ChannelEvent::Closed { .. } => {
                client.state = ClientState::Closed;
                self.check_ended(index);
                self.check_close(index);
            }
            ChannelEvent::Progress => {}
        }
        None
    }

    /// Chooses the client's answer to a record: mostly to take it, but at times to stall or fail.
    fn verdict<T>(&mut self, index: usize, take: impl FnOnce() -> T) -> Verdict<T> {
        if self.clients[index].is_stalled {
            Verdict::Stall
        } else if self.one_in(15) {
            // Without a delay, the resume overtakes the stall.
            match self.rng.u64(..30) {
                0..10 => self.channel(index).update(Channel::resume),
                delay => self.at(self.now + delay, Task::Resume(index)),
            }
            Verdict::Stall
        } else if self.one_in(600) {
            self.clients[index].ending.has_left = true;
            self.clients[index].ending.graceful_until = None;
            Verdict::Fail(Error::Aborted)
        } else {
            Verdict::Take(take())
        }
    }

    fn answer(
        &mut self,
        index: usize,
        callback: PendingCallback,
        callbacks: &mut ChannelCallbacks<SimHost>,
    ) {
        let channel = self.channel(index).clone();
        match callback {
            PendingCallback::Accept => {
                // Another thread may close the channel while the callback runs.
                if self.one_in(30) {
                    self.close_at_random(index);
                }
                let answer = if self.one_in(30) {
                    let reason = refusal_for(self.clients[index].opener);
                    channel.update(|channel| channel.set_refusal(reason));
                    Err(Error::Denied)
                } else {
                    Ok(())
                };
                channel.update(|channel| channel.answer_accept(answer));
            }
            PendingCallback::GetBuffer(message) => {
                let len = message.bulk_len as usize;
                let verdict = self.verdict(index, || Buffer::new(vec![0; len]));
                if let Verdict::Take(_) = &verdict {
                    let config = channel.peek(|channel| *channel.config());
                    self.clients[index].buffers += 1;
                    let buffers = self.clients[index].buffers;
                    let most = if config.pipeline { config.depth } else { 1 };
                    assert!(buffers <= most as usize, "too many buffers were asked for");
                    if buffers > 1 {
                        self.tally.count("buffers ahead");
                    }
                }
                channel.update(|channel| channel.answer_get_buffer(verdict));
            }
            PendingCallback::Resize(sizes) => {
                let config = channel.peek(|channel| *channel.config());
                let mut buffers = ChannelBuffers::new(&sizes, &config).ok();
                // Now and then the allocation fails.
                buffers.take_if(|_| self.one_in(20));
                let before = callbacks.scratch.len();
                channel
                    .update(|channel| channel.answer_resize(&sizes, buffers.as_mut(), callbacks));
                let change = callbacks.scratch.len().cmp(&before);
                self.tally.count(match change {
                    Ordering::Greater => "rings grown",
                    Ordering::Less => "rings shrunk",
                    Ordering::Equal => "other resizes",
                });
            }
            PendingCallback::Receive(message, buffer) => {
                let verdict = self.verdict(index, || ());
                if verdict == Verdict::Take(()) {
                    self.take_message(index, &message, &callbacks.scratch[..message.len], buffer);
                }
                channel.update(|channel| channel.answer_receive(verdict));
            }
        }
    }
}
