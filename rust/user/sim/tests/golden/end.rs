// SPDX-License-Identifier: GPL-2.0

//! One end of a conversation: a session with at most one channel, a device that does everything at
//! once, and a client that answers requests.

use std::cell::Cell;

use ferry_proto::proto::msg::channel::{
    Action, Buffers, Channel, ChannelHandle as _, Config, Event, Verdict,
};
use ferry_proto::proto::msg::device::{
    Access, Claim, Device, Done, Extent, MrId, Refusal, Span, Token,
};
use ferry_proto::proto::msg::handshake::Handshake;
use ferry_proto::proto::msg::lane::QueueId;
use ferry_proto::proto::msg::queue::{Cursor, Direct, Queue, Step};
use ferry_proto::proto::msg::session::{Chore, Session};
use ferry_proto::proto::msg::{Name, NEVER};
use ferry_sim::host::{Buffer, Op, SharedChannel, SharedQueue, Wake, WakeList};

use super::Script;

pub fn config(window: u32) -> Config {
    Config {
        takes_bulk: true,
        ..Config::new(Name::new(b"echo").unwrap(), window, 4)
    }
}

pub fn buffer(len: usize) -> Buffer {
    Buffer::new(vec![0; len])
}

#[derive(Default)]
struct Prompt {
    completions: Vec<(Token, Done)>,
    /// Each reading is 10 ms after the last.
    clock_ns: Cell<u64>,
    loans: u32,
}

impl Device<Buffer> for Prompt {
    fn reserve(&mut self) -> Result<(), Refusal> {
        Ok(())
    }

    fn unreserve(&mut self) {}

    fn lend(
        &mut self,
        span: Span<'_, Buffer>,
        _: Access,
        _: bool,
        _: Claim,
    ) -> Result<(MrId, Extent), Refusal> {
        let (addr, rkey, len) = (1 << 28, 0x701 + self.loans, span.len);
        self.loans += 1;
        Ok((MrId(0), Extent { addr, rkey, len }))
    }

    fn reclaim(&mut self, _: MrId, _: Token) -> bool {
        true
    }

    fn transfer(
        &mut self,
        span: Span<'_, Buffer>,
        _: Extent,
        _: Access,
        _: Claim,
        token: Token,
    ) -> Result<u32, Refusal> {
        self.completions.push((token, Done::Moved(span.len)));
        Ok(span.len)
    }

    fn now_ns(&self) -> u64 {
        self.clock_ns.set(self.clock_ns.get() + 10_000_000);
        self.clock_ns.get()
    }
}

pub struct End {
    pub session: Session<SharedQueue>,
    pub queues: Vec<(QueueId, SharedQueue)>,
    pub channel: Option<SharedChannel>,
    wakes: WakeList,
    device: Prompt,
}

impl End {
    pub fn new(seed: u64) -> Self {
        Self {
            session: Session::new(0, seed).unwrap(),
            queues: Vec::new(),
            channel: None,
            wakes: WakeList::default(),
            device: Prompt::default(),
        }
    }

    pub fn open(&mut self, config: Config) {
        let channel = SharedChannel::new(0, Channel::open(config, NEVER), &self.wakes);
        self.session.attach(self.channel.insert(channel)).unwrap();
    }

    pub fn add_queue(&mut self, handshake: &Handshake) {
        let queue = SharedQueue::new(self.queues.len(), Queue::new(handshake), &self.wakes);
        let id = self.session.offer_queue(&queue, handshake, 0).unwrap();
        self.queues.push((id, queue));
    }

    pub fn channel(&self) -> &SharedChannel {
        self.channel.as_ref().unwrap()
    }

    /// Passes the next frame of the first queue on.
    pub fn say(&mut self, to: &mut Self, script: &mut Script) {
        script.expect(&self.pass(0, to));
    }

    /// The next frame of a queue, if it has one.
    pub fn next_frame(&mut self, index: usize) -> Option<Vec<u8>> {
        let mut buffer = [0; 4096];
        // A channel's turn may give only the device work.
        loop {
            self.work();
            let mut queue = self.queues[index].1.queue.borrow_mut();
            queue.hurry();
            if !queue.has_frame() {
                return None;
            }
            if let Some(frame) = queue.transmit(&mut buffer, &mut self.device) {
                return Some(buffer[..frame.len].to_vec());
            }
        }
    }

    /// Passes the next frame of a queue on, and returns it.
    #[track_caller]
    pub fn pass(&mut self, index: usize, to: &mut Self) -> Vec<u8> {
        let frame = self.next_frame(index).unwrap();
        to.receive(index, &frame);
        to.work();
        frame
    }

    /// Takes a frame that holds a message for an atomic channel, whose callback is then running.
    pub fn start_delivery<'a>(&mut self, frame: &'a [u8]) -> Direct<'a, SharedChannel> {
        let mut queue = self.queues[0].1.queue.borrow_mut();
        match queue.receive(frame, &mut Cursor::default(), &mut self.device) {
            Ok(Step::Deliver(direct)) => direct,
            _ => panic!("the message was not delivered from its frame"),
        }
    }

    /// That callback has taken the message.
    pub fn end_delivery(&mut self, direct: Direct<'_, SharedChannel>) {
        let mut queue = self.queues[0].1.queue.borrow_mut();
        let needy = queue.delivered(direct, Verdict::Take(()));
        drop(queue);
        if let Some(channel) = needy {
            channel.update(|_| ());
        }
    }

    pub fn receive(&mut self, index: usize, frame: &[u8]) {
        let ((id, shared), mut cursor) = (self.queues[index].clone(), Cursor::default());
        let queue = || shared.queue.borrow_mut();
        loop {
            let step = queue()
                .receive(frame, &mut cursor, &mut self.device)
                .unwrap();
            match step {
                Step::Session => self.session.receive(id, frame, &mut cursor).unwrap(),
                _ => return queue().end_polling(1),
            }
        }
    }

    fn has_work(&self) -> bool {
        !self.wakes.borrow().is_empty() || !self.device.completions.is_empty()
    }

    /// Does all that there is to do, but to send a frame.
    pub fn work(&mut self) {
        if let Some(Chore::Offer(offer)) = self.session.next_chore() {
            let channel = Channel::offered(offer.settle(config(8 << 10)), &offer);
            let channel = SharedChannel::new(0, channel, &self.wakes);
            self.session
                .answer(&offer, Ok(self.channel.insert(channel)));
        }
        while self.channel.is_some() && self.has_work() {
            self.call_back();
            for wake in self.wakes.take() {
                match wake {
                    Wake::Request(index, request) => {
                        self.queues[index].1.queue.borrow_mut().request(request)
                    }
                    Wake::Channel(_, wakes) if wakes.session => {
                        self.session.visit(self.channel().peek(Channel::id))
                    }
                    _ => {}
                }
            }
            while let Some((token, done)) = self.device.completions.pop() {
                let mut queue = self.queues[0].1.queue.borrow_mut();
                queue.completed(token, done, &mut self.device);
            }
        }
    }

    fn call_back(&self) {
        self.channel().update(|it| {
            let mut callbacks = it.start_callbacks(false).unwrap();
            while let Some(event) = it.next_event(&mut callbacks) {
                match event {
                    Event::Accept => it.accepted(Ok(())),
                    Event::Resize(sizes) => {
                        let mut buffers = Buffers::new(&sizes, it.config()).unwrap();
                        it.resize(&sizes, Some(&mut buffers), &mut callbacks);
                    }
                    Event::GetBuffer(message) => {
                        it.got_buffer(Verdict::Take(buffer(message.bulk_len as usize)));
                    }
                    Event::Receive(message, _) => {
                        it.took(Verdict::Take(()));
                        if let request @ 1.. = message.request {
                            let op = Op {
                                data: b"pong".into(),
                                bulk: buffer(message.reply_room as usize / 2),
                                ..Op::default()
                            };
                            it.submit(Action::Reply { request }, op, NEVER).unwrap();
                        }
                    }
                    _ => {}
                }
            }
            it.end_callbacks(callbacks);
        });
    }
}
