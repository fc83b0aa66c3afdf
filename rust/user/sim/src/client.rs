// SPDX-License-Identifier: GPL-2.0

//! One end of a channel as its client sees it: the callbacks.

mod audit;

use std::cmp::Ordering;
use std::collections::{BTreeSet, VecDeque};
use std::mem::replace;

use ferry_proto::proto::msg::channel::{
    direct_data, Buffers, Callbacks, Channel, ChannelHandle as _, Event, Incoming, Sizes, Verdict,
};
use ferry_proto::proto::msg::device::Access;
use ferry_proto::proto::msg::queue::Direct;
use ferry_proto::proto::msg::{Error, Outcome, Time};

use crate::host::{Buffer, SharedChannel, Simulated, WakeList};
use crate::world::{Task, World};

/// A callback that has begun, and whose answer the channel waits for.
enum Question {
    Accept,
    GetBuffer(Incoming),
    Receive(Incoming, Option<Buffer>),
    Resize(Sizes),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Life {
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
    pub life: Life,
    pub timer: Time,
    /// It takes nothing until it is told to.
    pub stubborn: bool,
    /// It waits for `Event::Writable`.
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
    question: Option<(Question, Callbacks<Simulated>)>,
    pub is_visit_due: bool,
}

impl Client {
    pub fn new(index: usize, node: usize, channel: Channel<Simulated>, wakes: &WakeList) -> Self {
        Self {
            node,
            peer: 0,
            opener: index,
            partner: None,
            channel: SharedChannel::new(index, channel, wakes),
            life: Life::Connecting,
            timer: Time::MAX,
            stubborn: false,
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
            question: None,
            is_visit_due: false,
        }
    }

    /// Its node has restarted.
    pub fn vanish(&mut self) {
        self.life = Life::Closed;
        self.regions
            .iter_mut()
            .for_each(|region| region.memory = None);
    }
}

impl World {
    /// Finishes the callback that is running, or starts the next.
    pub fn call_back(&mut self, index: usize) {
        let client = &mut self.clients[index];
        if client.life == Life::Closed {
            return;
        }
        let callbacks = match client.question.take() {
            Some((question, mut callbacks)) => {
                self.answer(index, question, &mut callbacks);
                Some(callbacks)
            }
            None => client.channel.update(|it| it.start_callbacks(false)),
        };
        if let Some(callbacks) = callbacks {
            self.make_callbacks(index, callbacks, true);
        }
    }

    /// Makes the callbacks of an atomic channel from a completion.
    pub fn call_back_atomically(&mut self, index: usize, callbacks: Callbacks<Simulated>) {
        self.tally.count("atomic callbacks");
        self.make_callbacks(index, callbacks, false);
    }

    /// Delivers a message from its frame.
    pub fn deliver(&mut self, direct: &Direct<'_, SharedChannel>) -> Verdict<()> {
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
        mut callbacks: Callbacks<Simulated>,
        may_sleep: bool,
    ) {
        let channel = self.clients[index].channel.clone();
        while let Some(event) = channel.update(|it| it.next_event(&mut callbacks)) {
            assert_ne!(
                self.clients[index].life,
                Life::Closed,
                "an event after the last"
            );
            assert!(
                may_sleep || event.is_traffic(),
                "a completion was made to sleep"
            );
            match self.handle(index, event) {
                Some(question) if may_sleep && self.mishap(4) => {
                    self.clients[index].question = Some((question, callbacks));
                    return self.soon(Task::Callback(index));
                }
                Some(question) => self.answer(index, question, &mut callbacks),
                None => {}
            }
            // The host has a budget, too.
            if self.mishap(20) {
                break;
            }
        }
        channel.update(|it| it.end_callbacks(callbacks));
    }

    fn trace_event(&self, index: usize, event: &Event<Simulated>) {
        let what = match event {
            Event::Done(op, result) => format!("entry {} {result:?}", op.entry),
            Event::GetBuffer(message) => format!("get buffer {message:?}"),
            Event::Receive(message, _) => format!("receive {message:?}"),
            Event::PutBuffer(message, _) => format!("put buffer {message:?}"),
            Event::Sent(count, outcome) => format!("sent {count} {outcome:?}"),
            Event::Disconnected(why) => format!("disconnected {why:?}"),
            Event::Resize(sizes) => format!("{sizes:?}"),
            Event::Signal(bits) => format!("signal {bits:#x}"),
            Event::Accept => "accept".into(),
            Event::Connected => "connected".into(),
            Event::Writable => "writable".into(),
            Event::Closed { .. } => "closed".into(),
            Event::Progress => return,
        };
        self.trace(format_args!("client {index}: {what}"));
    }

    fn handle(&mut self, index: usize, event: Event<Simulated>) -> Option<Question> {
        if self.is_tracing() {
            self.trace_event(index, &event);
        }
        let client = &mut self.clients[index];
        match event {
            Event::Accept => return Some(Question::Accept),
            Event::Connected => {
                assert_eq!(replace(&mut client.life, Life::Connected), Life::Connecting);
                client.was_connected = true;
            }
            Event::GetBuffer(message) => return Some(Question::GetBuffer(message)),
            Event::Resize(sizes) => return Some(Question::Resize(sizes)),
            Event::Receive(message, buffer) => {
                assert_eq!(
                    client.life,
                    Life::Connected,
                    "a message on a channel that is not open"
                );
                return Some(Question::Receive(message, buffer));
            }
            Event::PutBuffer(_, buffer) => {
                client.buffers -= 1;
                buffer.release();
            }
            Event::Sent(count, outcome) if !client.confirm => {
                client
                    .last_outcomes
                    .extend(std::iter::repeat_n(outcome, count as usize));
            }
            Event::Sent(count, outcome) => {
                for _ in 0..count {
                    let entry = self.clients[index]
                        .plain
                        .pop_front()
                        .expect("a message to count");
                    self.settle(index, entry, outcome);
                }
            }
            Event::Done(op, completion) => self.done(index, &op, &completion),
            Event::Writable => {
                client.blocked = false;
                self.send_replies(index);
            }
            Event::Signal(bits) => self.signalled(index, bits),
            Event::Disconnected(error) => {
                assert!(replace(&mut client.life, Life::Disconnected) < Life::Disconnected);
                self.ended(index);
                self.disconnected(index, error);
            }
            Event::Closed { .. } => {
                client.life = Life::Closed;
                self.ended(index);
            }
            Event::Progress => {}
        }
        None
    }

    fn verdict<T>(&mut self, index: usize, take: impl FnOnce() -> T) -> Verdict<T> {
        if self.clients[index].stubborn {
            Verdict::Stall
        } else if self.mishap(15) {
            // Without a delay, the resume overtakes the stall.
            match self.rng.u64(..30) {
                0..10 => self.clients[index].channel.update(|it| it.resume()),
                delay => self.at(self.now + delay, Task::Resume(index)),
            }
            Verdict::Stall
        } else if self.mishap(600) {
            Verdict::Fail(Error::Aborted)
        } else {
            Verdict::Take(take())
        }
    }

    fn answer(&mut self, index: usize, question: Question, callbacks: &mut Callbacks<Simulated>) {
        let channel = self.clients[index].channel.clone();
        match question {
            Question::Accept => {
                let answer = if self.mishap(30) {
                    Err(Error::Denied)
                } else {
                    Ok(())
                };
                channel.update(|it| it.accepted(answer));
            }
            Question::GetBuffer(message) => {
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
                channel.update(|it| it.got_buffer(verdict));
            }
            Question::Resize(sizes) => {
                let config = channel.peek(|it| *it.config());
                let mut buffers = Buffers::new(&sizes, &config)
                    .ok()
                    .filter(|_| !self.mishap(20));
                let before = callbacks.scratch.len();
                channel.update(|it| it.resize(&sizes, buffers.as_mut(), callbacks));
                self.tally
                    .count(match callbacks.scratch.len().cmp(&before) {
                        Ordering::Greater => "rings grown",
                        Ordering::Less => "rings shrunk",
                        Ordering::Equal => "other resizes",
                    });
            }
            Question::Receive(message, buffer) => {
                let verdict = self.verdict(index, || ());
                if verdict == Verdict::Take(()) {
                    self.take_message(index, &message, &callbacks.scratch[..message.len], buffer);
                }
                channel.update(|it| it.took(verdict));
            }
        }
    }
}
