// SPDX-License-Identifier: GPL-2.0

//! One end of a conversation: a session with at most one channel, a device that does everything at
//! once, and a client that answers requests.

use std::cell::{Cell, RefMut};

use ferry_proto::proto::msg::channel::{
    Channel, ChannelBuffers, ChannelConfig, ChannelEvent, ChannelHandle as _, Offer, OpAction,
    Verdict,
};
use ferry_proto::proto::msg::device::{
    Access, DeviceRefusal, LocalRange, MrId, MrPriority, QueueDevice, RemoteRange, WorkResult,
    WorkToken,
};
use ferry_proto::proto::msg::handshake::Handshake;
use ferry_proto::proto::msg::lane::QueueId;
use ferry_proto::proto::msg::queue::{DirectDelivery, FrameCursor, Queue, ReceiveAction};
use ferry_proto::proto::msg::session::{HostTask, Session};
use ferry_proto::proto::msg::{Error, Name, NEVER};
use ferry_sim::host::{Buffer, Op, SharedChannel, SharedQueue, Wake, WakeList};

use super::Script;

pub fn config(window: u32) -> ChannelConfig {
    ChannelConfig {
        takes_bulk: true,
        ..ChannelConfig::new(Name::new(b"echo").unwrap(), window, 4)
    }
}

pub fn buffer(len: usize) -> Buffer {
    Buffer::new(vec![0; len])
}

/// A device that never refuses work, and completes it at once.
#[derive(Default)]
struct InstantDevice {
    completions: Vec<(WorkToken, WorkResult)>,
    /// Each reading is 10 ms after the last.
    clock_ns: Cell<u64>,
    loans: u32,
}

impl QueueDevice<Buffer> for InstantDevice {
    fn reserve(&mut self) -> Result<(), DeviceRefusal> {
        Ok(())
    }

    fn unreserve(&mut self) {}

    fn lend(
        &mut self,
        range: LocalRange<'_, Buffer>,
        _: Access,
        _: bool,
        _: MrPriority,
    ) -> Result<(MrId, RemoteRange), DeviceRefusal> {
        let remote = RemoteRange {
            addr: 1 << 28,
            rkey: 0x701 + self.loans,
            len: range.len,
        };
        self.loans += 1;
        Ok((MrId(0), remote))
    }

    fn reclaim(&mut self, _: MrId, _: WorkToken) -> bool {
        true
    }

    fn transfer(
        &mut self,
        range: LocalRange<'_, Buffer>,
        _: RemoteRange,
        _: Access,
        _: MrPriority,
        token: WorkToken,
    ) -> Result<u32, DeviceRefusal> {
        self.completions
            .push((token, WorkResult::Transferred(range.len)));
        Ok(range.len)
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
    /// The peer's latest request for a channel.
    pub offer: Option<Offer>,
    /// The reason with which the service refuses channels, if it does.
    pub refusal: Option<u32>,
    wakes: WakeList,
    device: InstantDevice,
}

impl End {
    pub fn new(seed: u64) -> Self {
        Self {
            session: Session::new(0, seed).unwrap(),
            queues: Vec::new(),
            channel: None,
            offer: None,
            refusal: None,
            wakes: WakeList::default(),
            device: InstantDevice::default(),
        }
    }

    pub fn open(&mut self, config: ChannelConfig) {
        self.open_with(config, &[], false);
    }

    pub fn open_with(&mut self, config: ChannelConfig, data: &[u8], is_watch: bool) {
        let mut channel = Channel::open(config, NEVER);
        channel.set_open_options(data.into(), is_watch);
        let channel = SharedChannel::new(0, channel, &self.wakes);
        self.session.attach(self.channel.insert(channel)).unwrap();
    }

    pub fn add_queue(&mut self, handshake: &Handshake) {
        let queue = SharedQueue::new(self.queues.len(), Queue::new(handshake), &self.wakes);
        let id = self.session.add_queue(&queue, handshake, 0).unwrap();
        self.queues.push((id, queue));
    }

    pub fn channel(&self) -> &SharedChannel {
        self.channel.as_ref().unwrap()
    }

    pub fn queue(&self, index: usize) -> RefMut<'_, Queue<SharedChannel>> {
        self.queues[index].1.lock()
    }

    /// Passes the first queue's next frame to `to`, and checks it against the script.
    pub fn pass_expected(&mut self, to: &mut Self, script: &mut Script) {
        script.expect(&self.pass(0, to));
    }

    /// The next frame of a queue, if it has one.
    pub fn next_frame(&mut self, index: usize) -> Option<Vec<u8>> {
        let mut buffer = [0; 4096];
        // Repeat, because a channel's turn may only start a transfer, and yield no frame.
        loop {
            self.work();
            let mut queue = self.queues[index].1.lock();
            queue.flush_lazy();
            if !queue.has_frame() {
                return None;
            }
            if let Some(frame) = queue.poll_transmit(&mut buffer, &mut self.device) {
                return Some(buffer[..frame.len].to_vec());
            }
        }
    }

    /// Passes a queue's next frame to `to`, and returns the frame.
    #[track_caller]
    pub fn pass(&mut self, index: usize, to: &mut Self) -> Vec<u8> {
        let frame = self.next_frame(index).unwrap();
        to.receive(index, &frame);
        to.work();
        frame
    }

    /// Receives a frame with a message for an atomic channel, and starts the message's callback.
    pub fn start_delivery<'a>(&mut self, frame: &'a [u8]) -> DirectDelivery<'a, SharedChannel> {
        let mut queue = self.queues[0].1.lock();
        match queue.handle_frame(frame, &mut FrameCursor::default(), &mut self.device) {
            Ok(ReceiveAction::Deliver(direct)) => direct,
            _ => panic!("the message was not delivered from its frame"),
        }
    }

    /// Ends the callback that [`Self::start_delivery`] started, and takes the message.
    pub fn end_delivery(&mut self, direct: DirectDelivery<'_, SharedChannel>) {
        let channel = self.queue(0).answer_direct(direct, Verdict::Take(()));
        if let Some(channel) = channel {
            // Collect the channel's wake-ups.
            channel.update(|_| ());
        }
    }

    pub fn receive(&mut self, index: usize, frame: &[u8]) {
        let (id, shared) = &self.queues[index];
        let mut cursor = FrameCursor::default();
        loop {
            let step = shared
                .lock()
                .handle_frame(frame, &mut cursor, &mut self.device);
            match step.unwrap() {
                ReceiveAction::CallSession => {
                    self.session.handle_frame(*id, frame, &mut cursor).unwrap()
                }
                _ => return shared.lock().end_polling(1),
            }
        }
    }

    fn has_work(&self) -> bool {
        !self.wakes.borrow().is_empty() || !self.device.completions.is_empty()
    }

    /// Does all pending work, except for sending frames.
    pub fn work(&mut self) {
        if let Some(HostTask::Offer(offer)) = self.session.poll_host_task() {
            self.offer = Some(offer);
            let channel = Channel::offered(offer.negotiate(config(8 << 10)), &offer);
            let channel = SharedChannel::new(0, channel, &self.wakes);
            self.session
                .answer_offer(&offer, Ok(self.channel.insert(channel)));
        }
        while self.channel.is_some() && self.has_work() {
            self.call_back();
            for wake in self.wakes.take() {
                match wake {
                    Wake::Request(index, request) => {
                        self.queue(index).handle_schedule_request(request)
                    }
                    Wake::Channel(_, wakes) if wakes.session => {
                        self.session
                            .handle_channel_wake(self.channel().peek(Channel::local_id));
                    }
                    _ => {}
                }
            }
            while let Some((token, done)) = self.device.completions.pop() {
                let mut queue = self.queues[0].1.lock();
                queue.handle_completion(token, done, &mut self.device);
            }
        }
    }

    fn call_back(&self) {
        self.channel().update(|channel| {
            let mut callbacks = channel.start_callbacks(false).unwrap();
            while let Some(event) = channel.next_event(&mut callbacks) {
                match event {
                    ChannelEvent::Accept => {
                        channel.set_refusal(self.refusal.unwrap_or(0));
                        channel.answer_accept(self.refusal.map_or(Ok(()), |_| Err(Error::Denied)));
                    }
                    ChannelEvent::Resize(sizes) => {
                        let mut buffers = ChannelBuffers::new(&sizes, channel.config()).unwrap();
                        channel.answer_resize(&sizes, Some(&mut buffers), &mut callbacks);
                    }
                    ChannelEvent::GetBuffer(message) => {
                        channel.answer_get_buffer(Verdict::Take(buffer(message.bulk_len as usize)));
                    }
                    ChannelEvent::Receive(message, _) => {
                        channel.answer_receive(Verdict::Take(()));
                        if let request @ 1.. = message.request {
                            let op = Op {
                                data: b"pong".into(),
                                bulk: buffer(message.reply_room as usize / 2),
                                ..Op::default()
                            };
                            channel
                                .submit(OpAction::Reply { request }, op, NEVER)
                                .unwrap();
                        }
                    }
                    _ => {}
                }
            }
            channel.end_callbacks(callbacks);
        });
    }
}
