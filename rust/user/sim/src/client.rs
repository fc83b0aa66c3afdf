// SPDX-License-Identifier: GPL-2.0

//! One end of a channel as its client sees it: the callbacks.

mod audit;

use std::cmp::Ordering;
use std::collections::{BTreeSet, VecDeque};
use std::mem::replace;

use ferry_proto::proto::msg::channel::{
    direct_data, BufferSizes, Channel, ChannelBuffers, ChannelCallbacks, ChannelEvent,
    ChannelHandle as _, IncomingMessage, Verdict,
};
use ferry_proto::proto::msg::device::Access;
use ferry_proto::proto::msg::queue::DirectDelivery;
use ferry_proto::proto::msg::{Error, Outcome, Time};

use crate::host::{Buffer, SharedChannel, SimHost, WakeList};
use crate::world::{Task, World};

/// A callback that has begun, and whose answer the channel waits for.
enum PendingCallback {
    Accept,
    GetBuffer(IncomingMessage),
    Receive(IncomingMessage, Option<Buffer>),
    Resize(BufferSizes),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ClientState {
    Connecting,
    Connected,
    Disconnected,
    Closing,
    Closed,
}

pub struct Region {
    pub memory: Option<Buffer>,
    pub access: Access,
    pub revoked: bool,
    /// What it holds once the writes so far have landed, unless one may have failed.
    pub shadow: Vec<u8>,
    pub in_doubt: bool,
}

pub struct Client {
    pub node: usize,
    pub peer: usize,
    /// The client that opened the channel.
    pub opener: usize,
    /// The other end. An opener's is the latest that was made for it.
    pub partner: Option<usize>,
    pub channel: SharedChannel,
    pub state: ClientState,
    pub timer: Time,
    /// It takes nothing until it is told to.
    pub is_stalled: bool,
    /// It waits for `ChannelEvent::Writable`.
    pub blocked: bool,
    /// Whether it is told promptly what became of plain messages.
    pub confirm: bool,
    /// Entries of the ledger that have no outcome yet.
    pub plain: VecDeque<usize>,
    pub ops: BTreeSet<usize>,
    /// The entries and IDs of the requests that it has yet to answer.
    pub replies_due: VecDeque<(usize, u64)>,
    /// A region's key is its index.
    pub regions: Vec<Region>,
    /// For each bit that it has raised, the length of the ledger then, until the partner has it.
    pub signals: Vec<Option<usize>>,
    /// Without `confirm`, those of its last messages. The ones before were delivered.
    last_outcomes: Vec<Outcome>,
    was_connected: bool,
    last_taken: Option<usize>,
    /// The buffers that it has given and not got back.
    buffers: usize,
    /// Of the callback that sleeps.
    pending_callback: Option<(PendingCallback, ChannelCallbacks<SimHost>)>,
    pub is_visit_due: bool,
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
            timer: Time::MAX,
            is_stalled: false,
            blocked: false,
            confirm: false,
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
            is_visit_due: false,
        }
    }

    /// Its node has restarted.
    pub fn vanish(&mut self) {
        self.state = ClientState::Closed;
        self.regions
            .iter_mut()
            .for_each(|region| region.memory = None);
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
            None => client.channel.update(|it| it.start_callbacks(false)),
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
            self.take_message(
                index,
                &direct.message,
                direct_data(&direct.message, direct.record),
                None,
            );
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
        let channel = self.clients[index].channel.clone();
        while let Some(event) = channel.update(|it| it.next_event(&mut callbacks)) {
            assert_ne!(
                self.clients[index].state,
                ClientState::Closed,
                "an event after the last"
            );
            assert!(
                may_sleep || event.is_traffic(),
                "a completion was made to sleep"
            );
            match self.handle(index, event) {
                Some(callback) if may_sleep && self.one_in(4) => {
                    self.clients[index].pending_callback = Some((callback, callbacks));
                    return self.soon(Task::Callback(index));
                }
                Some(callback) => self.answer(index, callback, &mut callbacks),
                None => {}
            }
            // The host has a budget, too.
            if self.one_in(20) {
                break;
            }
        }
        channel.update(|it| it.end_callbacks(callbacks));
    }

    fn trace_event(&self, index: usize, event: &ChannelEvent<SimHost>) {
        let what = match event {
            ChannelEvent::Done(op, result) => format!("entry {} {result:?}", op.entry),
            ChannelEvent::GetBuffer(message) => format!("get buffer {message:?}"),
            ChannelEvent::Receive(message, _) => format!("receive {message:?}"),
            ChannelEvent::PutBuffer(message, _) => format!("put buffer {message:?}"),
            ChannelEvent::Sent(count, outcome) => format!("sent {count} {outcome:?}"),
            ChannelEvent::Disconnected(why) => format!("disconnected {why:?}"),
            ChannelEvent::Resize(sizes) => format!("{sizes:?}"),
            ChannelEvent::Signal(bits) => format!("signal {bits:#x}"),
            ChannelEvent::Accept => "accept".into(),
            ChannelEvent::Connected => "connected".into(),
            ChannelEvent::Writable => "writable".into(),
            ChannelEvent::Closed { .. } => "closed".into(),
            ChannelEvent::Progress => return,
        };
        self.trace(format_args!("client {index}: {what}"));
    }

    fn handle(&mut self, index: usize, event: ChannelEvent<SimHost>) -> Option<PendingCallback> {
        if self.is_tracing() {
            self.trace_event(index, &event);
        }
        let client = &mut self.clients[index];
        match event {
            ChannelEvent::Accept => return Some(PendingCallback::Accept),
            ChannelEvent::Connected => {
                assert_eq!(
                    replace(&mut client.state, ClientState::Connected),
                    ClientState::Connecting
                );
                client.was_connected = true;
            }
            ChannelEvent::GetBuffer(message) => return Some(PendingCallback::GetBuffer(message)),
            ChannelEvent::Resize(sizes) => return Some(PendingCallback::Resize(sizes)),
            ChannelEvent::Receive(message, buffer) => {
                assert_eq!(
                    client.state,
                    ClientState::Connected,
                    "a message on a channel that is not open"
                );
                return Some(PendingCallback::Receive(message, buffer));
            }
            ChannelEvent::PutBuffer(_, buffer) => {
                client.buffers -= 1;
                buffer.release();
            }
            ChannelEvent::Sent(count, outcome) if !client.confirm => {
                client
                    .last_outcomes
                    .extend(std::iter::repeat_n(outcome, count as usize));
            }
            ChannelEvent::Sent(count, outcome) => {
                for _ in 0..count {
                    let entry = self.clients[index]
                        .plain
                        .pop_front()
                        .expect("a message to count");
                    self.settle(index, entry, outcome);
                }
            }
            ChannelEvent::Done(op, completion) => self.done(index, &op, &completion),
            ChannelEvent::Writable => {
                client.blocked = false;
                self.send_replies(index);
            }
            ChannelEvent::Signal(bits) => self.signalled(index, bits),
            ChannelEvent::Disconnected(error) => {
                assert!(
                    replace(&mut client.state, ClientState::Disconnected)
                        < ClientState::Disconnected
                );
                self.ended(index);
                self.disconnected(index, error);
            }
            ChannelEvent::Closed { .. } => {
                client.state = ClientState::Closed;
                self.ended(index);
            }
            ChannelEvent::Progress => {}
        }
        None
    }

    fn verdict<T>(&mut self, index: usize, take: impl FnOnce() -> T) -> Verdict<T> {
        if self.clients[index].is_stalled {
            Verdict::Stall
        } else if self.one_in(15) {
            // Without a delay, the resume overtakes the stall.
            match self.rng.u64(..30) {
                0..10 => self.clients[index].channel.update(|it| it.resume()),
                delay => self.at(self.now + delay, Task::Resume(index)),
            }
            Verdict::Stall
        } else if self.one_in(600) {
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
        let channel = self.clients[index].channel.clone();
        match callback {
            PendingCallback::Accept => {
                let answer = if self.one_in(30) {
                    Err(Error::Denied)
                } else {
                    Ok(())
                };
                channel.update(|it| it.answer_accept(answer));
            }
            PendingCallback::GetBuffer(message) => {
                let len = message.bulk_len as usize;
                let verdict = self.verdict(index, || Buffer::new(vec![0; len]));
                if let Verdict::Take(_) = &verdict {
                    let config = channel.peek(|it| *it.config());
                    self.clients[index].buffers += 1;
                    let most = if config.pipeline { config.depth } else { 1 };
                    assert!(
                        self.clients[index].buffers <= most as usize,
                        "too many buffers were asked for"
                    );
                    if self.clients[index].buffers > 1 {
                        self.tally.count("buffers ahead");
                    }
                }
                channel.update(|it| it.answer_get_buffer(verdict));
            }
            PendingCallback::Resize(sizes) => {
                let config = channel.peek(|it| *it.config());
                let mut buffers = ChannelBuffers::new(&sizes, &config)
                    .ok()
                    .filter(|_| !self.one_in(20));
                let before = callbacks.scratch.len();
                channel.update(|it| it.answer_resize(&sizes, buffers.as_mut(), callbacks));
                self.tally
                    .count(match callbacks.scratch.len().cmp(&before) {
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
                channel.update(|it| it.answer_receive(verdict));
            }
        }
    }
}
