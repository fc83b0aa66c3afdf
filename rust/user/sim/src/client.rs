// SPDX-License-Identifier: GPL-2.0

//! One end of a channel as its client sees it: the callbacks, and their audit.

use std::collections::{BTreeSet, VecDeque};
use std::mem::{replace, take};

use ferry_proto::proto::msg::channel::{Channel, Completion, Event, Incoming, Phase, Verdict};
use ferry_proto::proto::msg::dma::Access;
use ferry_proto::proto::msg::session::Handle as _;
use ferry_proto::proto::msg::{Error, Outcome, Time, INLINE_MAX};

use crate::host::{pattern, Buffer, Op, SharedChannel, Simulated, WakeList};
use crate::ledger::{bulk_payload, Purpose};
use crate::schedule::Weather;
use crate::world::{Task, World};

/// A callback that has begun, and whose answer the channel waits for.
enum Question {
    Accept,
    GetBuffer(Incoming),
    Receive(Incoming, Vec<u8>),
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
    was_connected: bool,
    last_taken: Option<usize>,
    buffer: Option<Buffer>,
    question: Option<Question>,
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
            was_connected: false,
            last_taken: None,
            buffer: None,
            question: None,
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
        if let Some(question) = client.question.take() {
            self.answer(index, question);
        }
        let mut scratch = [0; INLINE_MAX];
        while let Some(event) = self.clients[index]
            .channel
            .with(|it| it.next_event(&mut scratch))
        {
            if self.is_tracing() {
                self.trace_event(index, &event);
            }
            assert_ne!(
                self.clients[index].life,
                Life::Closed,
                "an event after the last"
            );
            match self.handle(index, event, &scratch) {
                Some(question) if self.mishap(4) => {
                    self.clients[index].question = Some(question);
                    return self.soon(Task::Callback(index));
                }
                Some(question) => self.answer(index, question),
                None => {}
            }
        }
    }

    fn trace_event(&self, index: usize, event: &Event<Op>) {
        match event {
            Event::Done(op, result) => {
                self.trace(format_args!(
                    "client {index}: entry {} {result:?}",
                    op.entry
                ));
            }
            _ => self.trace(format_args!("client {index}: {event:?}")),
        }
    }

    fn handle(&mut self, index: usize, event: Event<Op>, scratch: &[u8]) -> Option<Question> {
        let client = &mut self.clients[index];
        match event {
            Event::Accept => return Some(Question::Accept),
            Event::Connected => {
                assert_eq!(replace(&mut client.life, Life::Connected), Life::Connecting);
                client.was_connected = true;
            }
            Event::GetBuffer(message) => return Some(Question::GetBuffer(message)),
            Event::Receive(message) => {
                assert_eq!(
                    client.life,
                    Life::Connected,
                    "a message on a channel that is not open"
                );
                return Some(Question::Receive(message, scratch[..message.len].to_vec()));
            }
            Event::PutBuffer => drop(client.buffer.take().expect("a buffer to put").release()),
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
                0..10 => self.clients[index].channel.with(|it| it.resume()),
                delay => self.at(self.now + delay, Task::Resume(index)),
            }
            Verdict::Stall
        } else if self.mishap(600) {
            Verdict::Fail(Error::Aborted)
        } else {
            Verdict::Take(take())
        }
    }

    fn answer(&mut self, index: usize, question: Question) {
        let channel = self.clients[index].channel.clone();
        match question {
            Question::Accept => {
                let answer = if self.mishap(30) {
                    Err(Error::Denied)
                } else {
                    Ok(())
                };
                channel.with(|it| it.accepted(answer));
            }
            Question::GetBuffer(message) => {
                let len = message.bulk_len as usize;
                let verdict = self.verdict(index, || Buffer::new(vec![0; len]));
                if let Verdict::Take(buffer) = &verdict {
                    let earlier = self.clients[index].buffer.replace(buffer.clone());
                    assert!(earlier.is_none(), "a buffer was never given back");
                }
                channel.with(|it| it.got_buffer(verdict));
            }
            Question::Receive(message, data) => {
                let verdict = self.verdict(index, || ());
                if verdict == Verdict::Take(()) {
                    self.take_message(index, &message, &data);
                }
                channel.with(|it| it.took(verdict));
            }
        }
    }

    fn take_message(&mut self, index: usize, message: &Incoming, data: &[u8]) {
        let client = &mut self.clients[index];
        let bulk = client
            .buffer
            .take()
            .map(|it| it.release())
            .unwrap_or_default();
        let Some(entry) = self.ledger.take(data, &bulk, client.last_taken) else {
            return;
        };
        client.last_taken = Some(entry);
        let sender = self.ledger.entries[entry].sender;
        self.ledger
            .expect(client.partner == Some(sender), "a message from a stranger");
        self.tally.count(if bulk.is_empty() {
            "messages"
        } else {
            "bulk messages"
        });
        if message.request != 0 {
            client.replies_due.push_back((entry, message.request));
            self.send_replies(index);
        }
    }

    fn settle(&mut self, index: usize, entry: usize, outcome: Outcome) {
        self.ledger.settle(entry, outcome);
        self.tally.count(match outcome {
            Outcome::Delivered => "delivered",
            Outcome::NotDelivered => "not delivered",
            Outcome::Unknown => "unknown",
        });
        let entry = &self.ledger.entries[entry];
        let is_message = matches!(entry.purpose, Purpose::Plain | Purpose::Message);
        // An opener that gives up before it has an answer leaves without a handshake.
        let answered = self.clients[self.clients[index].opener].was_connected;
        if self.weather == Weather::Calm && answered && is_message && !entry.impatient {
            assert_ne!(
                outcome,
                Outcome::Unknown,
                "client {index} is in doubt with no peer lost"
            );
        }
    }

    fn done(&mut self, index: usize, op: &Op, completion: &Completion) {
        assert!(
            self.clients[index].ops.remove(&op.entry),
            "a completion of nothing"
        );
        let (bulk, reply_bulk) = (op.bulk.release(), op.reply_bulk.release());
        self.ledger.check_status(op.entry, completion);
        self.settle(index, op.entry, completion.outcome);
        match (&self.ledger.entries[op.entry].purpose, completion.status) {
            (
                &Purpose::Request {
                    reply_len,
                    reply_bulk_len,
                },
                Ok(()) | Err(Error::Overflow),
            ) => {
                let whole = pattern(op.entry, reply_len);
                let expected = &whole[..reply_len.min(op.reply.len())];
                let intact = op.reply[..completion.reply_len as usize] == *expected
                    && reply_bulk[..completion.reply_bulk_len as usize]
                        == bulk_payload(op.entry, reply_bulk_len);
                self.ledger.expect(intact, "a reply was damaged");
                self.ledger.expect(
                    completion.status.is_ok() == (expected == whole),
                    "a silent cut",
                );
                self.tally.count("replies");
            }
            (Purpose::Read { region, expected }, Ok(())) => {
                let sure = self
                    .region_of_partner(index, *region)
                    .is_some_and(|it| !it.in_doubt);
                self.ledger
                    .expect(!sure || bulk == *expected, "a read missed earlier writes");
                self.tally.count("reads");
            }
            (Purpose::Write { .. }, Ok(())) => self.tally.count("writes"),
            _ => {}
        }
    }

    pub fn region_of_partner(&self, index: usize, region: usize) -> Option<&Region> {
        self.clients[self.clients[index].partner?]
            .regions
            .get(region)
    }

    fn signalled(&mut self, index: usize, bits: u64) {
        let Some(sender) = self.clients[index].partner else {
            return self.ledger.expect(false, "a signal from nobody");
        };
        for bit in (0..64).filter(|bit| (bits >> bit) & 1 == 1) {
            let raised = self.clients[sender].signals.get_mut(bit).and_then(take);
            self.ledger
                .expect(raised.is_some(), "a signal was repeated or made up");
            for entry in &self.ledger.entries[..raised.unwrap_or(0)] {
                let Purpose::Write { region, source } = &entry.purpose else {
                    continue;
                };
                let sure = entry.sender == sender
                    && self
                        .region_of_partner(sender, *region)
                        .is_some_and(|it| !it.in_doubt);
                let open = self.clients[index]
                    .channel
                    .with(|it| it.status().regions > 0);
                self.ledger.expect(
                    !sure || !open || source.has_landed(),
                    "a signal overtook a write",
                );
            }
            self.tally.count("signals");
        }
    }

    /// Checks that a channel that has ended owes its client nothing, and takes its regions back.
    fn ended(&mut self, index: usize) {
        let client = &mut self.clients[index];
        assert!(
            client.plain.is_empty() && client.ops.is_empty(),
            "ended with work outstanding"
        );
        assert!(client.buffer.is_none(), "ended with a buffer outstanding");
        for memory in client
            .regions
            .iter_mut()
            .filter_map(|region| region.memory.take())
        {
            memory.release();
        }
    }

    /// Checks that the weather explains the end of a channel.
    fn disconnected(&mut self, index: usize, error: Error) {
        let partner = self.clients[index].partner.map(|it| &self.clients[it]);
        let has_ended = |it: &Client| it.channel.with(|it| it.status().phase >= Phase::Closing);
        let partner_left = partner.is_some_and(|it| it.life >= Life::Disconnected || has_ended(it));
        let explained = match error {
            Error::Closed | Error::Aborted | Error::Denied | Error::NoService => true,
            Error::Reset | Error::TimedOut => partner_left || self.weather >= Weather::Outages,
            _ => false,
        };
        self.ledger.expect(
            explained,
            &format!("client {index} lost its channel: {error:?}"),
        );
        self.tally.count(match error {
            Error::Reset => "resets",
            Error::TimedOut => "peers given up",
            _ => "closes",
        });
    }
}
