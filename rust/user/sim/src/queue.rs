// SPDX-License-Identifier: GPL-2.0

//! The host's work for one queue, once its session has taken it: completions, and frames.

use std::mem::replace;

use ferry_proto::proto::msg::channel::{ChannelHandle as _, ScheduleRequest};
use ferry_proto::proto::msg::frame::{Chunk, FrameReader, QUEUE};
use ferry_proto::proto::msg::lane::QueueId;
use ferry_proto::proto::msg::queue::{FrameCursor, QueueHandle as _, ReceiveAction, StopReason};
use ferry_proto::proto::msg::{Error, Violation};

use crate::device::PortDevice;
use crate::fabric::{Completion, Packet, PortState};
use crate::host::{SharedChannel, SharedQueue};
use crate::schedule::Faults;
use crate::world::{Task, World};

/// How long lazy chunks wait for a frame.
const LINGER_MS: u64 = 4;

impl World {
    pub fn wake_port(&mut self, port: usize) {
        if !replace(&mut self.ports[port].woken, true) {
            self.soon(Task::Port(port));
        }
    }

    fn queue(&self, port: usize) -> Option<(QueueId, SharedQueue)> {
        let port = &self.ports[port];
        port.queue
            .clone()
            .filter(|_| port.state != PortState::Destroyed)
    }

    fn device(&mut self, port: usize) -> PortDevice<'_> {
        PortDevice { world: self, port }
    }

    /// A channel's caller brings its request, and transmits by itself.
    pub fn request(&mut self, port: usize, request: ScheduleRequest) {
        if let Some((_, queue)) = self.queue(port) {
            queue.queue.borrow_mut().handle_schedule_request(request);
            self.transmit(port, &queue);
        }
    }

    pub fn grow(&mut self, port: usize) {
        if let Some((_, queue)) = self.queue(port) {
            self.ports[port].pool.grow(self.pool_growth);
            queue.with(|it| it.on_device_room());
        }
    }

    pub fn end_lingering(&mut self, port: usize) {
        self.ports[port].is_lingering = false;
        if let Some((_, queue)) = self.queue(port) {
            queue.with(|it| it.flush_lazy());
        }
    }

    pub fn run_port(&mut self, port: usize) {
        if self.now < self.ports[port].neglected_until {
            return self.at(self.ports[port].neglected_until, Task::Port(port));
        }
        self.ports[port].woken = false;
        if self.ports[port].state != PortState::Destroyed && self.ports[port].queue.is_none() {
            self.establish(port);
        }
        let Some((id, queue)) = self.queue(port) else {
            return;
        };
        let peer = self.ports[port].peer.expect("a queue has a session");
        let stop = queue.queue.borrow().stop_reason();
        if let Some(why) = stop {
            return self.stopped(port, why);
        }
        let polled = self
            .resume(port, id)
            .and_then(|left| self.poll(port, &queue, left));
        if let Err(why) = polled {
            if let Some(Violation(rule)) = why {
                self.history.expect(false, rule);
                self.tally.count("violations");
            }
            let why = self
                .session(peer)
                .stop_queue(id, StopReason::Failed(Error::Reset));
            if id.number != 0 && why.error().is_some() {
                self.tally.count("further queues lost");
            }
            return self.destroy(port);
        }
        if queue.queue.borrow().has_report() {
            self.session(peer).collect_report(id);
        }
        self.transmit(port, &queue);
        if !self.ports[port].completions.is_empty() || self.ports[port].paused.is_some() {
            self.wake_port(port);
        }
        self.session_changed(peer);
    }

    fn stopped(&mut self, port: usize, why: StopReason) {
        let expected = matches!(
            why,
            StopReason::Replaced | StopReason::Goodbye | StopReason::PeerDown
        );
        assert!(
            expected || self.faults != Faults::Delays,
            "healthy lane stopped: {why:?}"
        );
        self.tally.count(match why {
            StopReason::Silent => "silent lanes",
            StopReason::Unresponsive => "mute lanes",
            _ => "stopped lanes",
        });
        self.destroy(port);
    }

    /// Lets the session handle its part of the frame at which the queue has stopped.
    fn resume(
        &mut self,
        port: usize,
        id: QueueId,
    ) -> Result<Option<(Vec<u8>, FrameCursor)>, Option<Violation>> {
        let Some((bytes, mut cursor)) = self.ports[port].paused.take() else {
            return Ok(None);
        };
        let peer = self.ports[port].peer.expect("a queue has a session");
        self.session(peer).handle_frame(id, &bytes, &mut cursor)?;
        Ok(Some((bytes, cursor)))
    }

    /// Takes some completions. The error is a violation, or nothing for a broken connection.
    fn poll(
        &mut self,
        port: usize,
        shared: &SharedQueue,
        left: Option<(Vec<u8>, FrameCursor)>,
    ) -> Result<(), Option<Violation>> {
        let queue = || shared.queue.borrow_mut();
        let before = self.ports[port].receives_posted;
        queue().start_polling();
        let mut result = left.map_or(Ok(()), |it| self.receive(port, shared, it).map_err(Some));
        for _ in 0..self.rng.u8(1..=16) {
            if result.is_err() || self.ports[port].paused.is_some() {
                break;
            }
            match self.ports[port].completions.pop_front() {
                Some(Completion::Frame(bytes, invalidated)) => {
                    self.ports[port].pool.invalidated = invalidated;
                    result = self
                        .receive(port, shared, (bytes, FrameCursor::default()))
                        .map_err(Some);
                }
                Some(Completion::Confirmed(receipt)) => {
                    queue().handle_send_completion(receipt, &self.device(port))
                }
                Some(Completion::Done(mr, done)) => {
                    let token = self.ports[port]
                        .pool
                        .release(mr)
                        .expect("work with a token");
                    queue().handle_completion(token, done, &mut self.device(port));
                }
                Some(Completion::Hello(_) | Completion::Broken) => result = Err(None),
                None => queue().on_cq_drained(),
            }
        }
        for channel in std::iter::from_fn(|| queue().next_needing_host()) {
            self.attend(&channel);
        }
        queue().end_polling(self.ports[port].receives_posted - before);
        result
    }

    fn attend(&mut self, channel: &SharedChannel) {
        if let Some(callbacks) = channel.update(|it| it.start_callbacks(true)) {
            self.call_back_atomically(channel.client, callbacks);
        }
    }

    fn receive(
        &mut self,
        port: usize,
        shared: &SharedQueue,
        frame: (Vec<u8>, FrameCursor),
    ) -> Result<(), Violation> {
        let (bytes, mut cursor) = frame;
        while !cursor.is_at_end() {
            let step = shared.queue.borrow_mut().handle_frame(
                &bytes,
                &mut cursor,
                &mut self.device(port),
            )?;
            match step {
                ReceiveAction::Done => break,
                ReceiveAction::Deliver(direct) => {
                    let verdict = self.deliver(&direct);
                    let needy = shared.queue.borrow_mut().answer_direct(direct, verdict);
                    if let Some(channel) = needy {
                        self.attend(&channel);
                    }
                }
                ReceiveAction::CallSession => {
                    drop(step);
                    self.ports[port].paused = Some((bytes, cursor));
                    return Ok(());
                }
            }
        }
        self.ports[port].receives_posted += 1;
        Ok(())
    }

    fn transmit(&mut self, port: usize, shared: &SharedQueue) {
        let mut queue = shared.queue.borrow_mut();
        queue.retry_refused(&mut self.device(port));
        let mut buffer = [0; 4096];
        for count in 0.. {
            if !queue.has_frame() {
                break;
            }
            assert!(
                count < 10_000,
                "a queue asks for frames that it does not fill"
            );
            if let Some(sent) = queue.poll_transmit(&mut buffer, &mut self.device(port)) {
                let bytes = buffer[..sent.len].to_vec();
                self.note_frame(port, &bytes);
                self.post_if_working(port, Packet::Frame(bytes, sent));
            }
        }
        if queue.has_lazy_frame() && !replace(&mut self.ports[port].is_lingering, true) {
            self.at(self.now + LINGER_MS, Task::Linger(port));
        }
        if queue.needs_thread() {
            self.wake_port(port);
        }
    }

    fn note_frame(&mut self, port: usize, bytes: &[u8]) {
        let (_, mut chunks) = FrameReader::new(bytes).expect("own frame");
        while let Some(it) = chunks.next_chunk().expect("own frame") {
            let (node, channel, len) = (self.ports[port].node, it.channel, it.rest.len());
            self.trace(format_args!(
                "node {node} port {port}: {channel:#x} {:?} +{len}",
                it.chunk
            ));
            self.tally.count(match it.chunk {
                Chunk::Key(key) if key.request != 0 => "keys for replies",
                Chunk::Key(_) => "keys",
                Chunk::Goodbye(goodbye) if goodbye.flags == QUEUE => "idle queues parted",
                Chunk::Bulk(bulk) if bulk.request != 0 => "replies in frames",
                Chunk::Release(release) if release.written != 0 => "replies written",
                Chunk::RecallKeys(_) => "recalls of keys",
                Chunk::Bulk(_) => "bulk data in frames",
                Chunk::Rewind(_) => "rewinds",
                Chunk::Borrow(borrow) if borrow.slot == 8 => "loans ahead",
                // The node that opened a channel dials its further queue.
                Chunk::Data(_) if self.ports[port].hello.queue != 0 => {
                    ["data on further queues", "acceptors on further queues"][port % 2]
                }
                Chunk::Speed(_) => "speeds",
                _ => continue,
            });
        }
    }

    pub fn post_if_working(&mut self, port: usize, packet: Packet) {
        if self.ports[port].state == PortState::Working {
            self.post(port, packet);
        }
    }
}
