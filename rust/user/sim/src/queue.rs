// SPDX-License-Identifier: GPL-2.0

//! The host's work for one queue, once its session has taken it: completions, and frames.

use std::mem::replace;

use ferry_proto::proto::msg::channel::{ChannelHandle as _, ScheduleRequest};
use ferry_proto::proto::msg::frame::{Chunk, FrameReader, QUEUE};
use ferry_proto::proto::msg::lane::QueueId;
use ferry_proto::proto::msg::queue::{FrameCursor, QueueHandle as _, ReceiveAction, StopReason};
use ferry_proto::proto::msg::{Error, Violation};

use crate::device::QpDevice;
use crate::fabric::{Completion, Packet, QpState};
use crate::host::{SharedChannel, SharedQueue};
use crate::schedule::Faults;
use crate::world::{Task, World};

/// How long lazy chunks wait for a frame.
const LAZY_DELAY_MS: u64 = 4;

/// Why polling a queue has failed.
enum PollError {
    Violation(Violation),
    ConnectionLost,
}

impl From<Violation> for PollError {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

impl World {
    pub fn wake_qp(&mut self, qp: usize) {
        if !replace(&mut self.qps[qp].woken, true) {
            self.soon(Task::Qp(qp));
        }
    }

    /// The queue of a QP, from the end of its handshake until the QP is destroyed.
    fn queue(&self, qp: usize) -> Option<(QueueId, SharedQueue)> {
        self.qps[qp].queue.clone()
    }

    fn device(&mut self, qp: usize) -> QpDevice<'_> {
        QpDevice { world: self, qp }
    }

    /// Schedules a channel on a queue, and transmits in the context of the channel's caller.
    pub fn handle_schedule_request(&mut self, qp: usize, request: ScheduleRequest) {
        if let Some((_, queue)) = self.queue(qp) {
            queue.lock().handle_schedule_request(request);
            self.transmit(qp, &queue);
        }
    }

    pub fn grow_pool(&mut self, qp: usize) {
        if let Some((_, queue)) = self.queue(qp) {
            self.qps[qp].pool.grow(self.pool_growth);
            queue.with(|queue| queue.handle_device_room());
        }
    }

    pub fn flush_lazy(&mut self, qp: usize) {
        self.qps[qp].is_flush_due = false;
        if let Some((_, queue)) = self.queue(qp) {
            queue.with(|queue| queue.flush_lazy());
        }
    }

    /// The queue's worker: continues the handshake, or handles completions and sends frames.
    pub fn run_qp(&mut self, qp: usize) {
        if self.now < self.qps[qp].neglected_until {
            return self.at(self.qps[qp].neglected_until, Task::Qp(qp));
        }
        self.qps[qp].woken = false;
        if self.qps[qp].state != QpState::Destroyed && self.qps[qp].queue.is_none() {
            self.establish(qp);
        }
        let Some((id, queue)) = self.queue(qp) else {
            return;
        };
        let peer = self.qps[qp].peer.expect("a queue has a session");
        let stop = queue.lock().stop_reason();
        if let Some(reason) = stop {
            return self.handle_stop(qp, reason);
        }
        if let Err(error) = self.poll(qp, peer, id, &queue) {
            if let PollError::Violation(Violation(rule)) = error {
                self.history.check(false, rule);
                self.tally.count("violations");
            }
            let failed = StopReason::Failed(Error::Reset);
            let reason = self.session(peer).stop_queue(id, failed);
            if id.number != 0 && reason.error().is_some() {
                self.tally.count("further queues lost");
            }
            return self.destroy(qp);
        }
        if queue.lock().has_report() {
            self.session(peer).collect_report(id);
        }
        self.transmit(qp, &queue);
        if !self.qps[qp].completions.is_empty() || self.qps[qp].paused.is_some() {
            self.wake_qp(qp);
        }
        self.session_changed(peer);
    }

    /// Destroys a QP whose queue has stopped.
    fn handle_stop(&mut self, qp: usize, reason: StopReason) {
        use StopReason::{Goodbye, PeerDown, Replaced};
        let may_stop =
            matches!(reason, Replaced | Goodbye | PeerDown) || self.faults != Faults::Delays;
        assert!(may_stop, "healthy lane stopped: {reason:?}");
        self.tally.count(match reason {
            StopReason::Silent => "silent lanes",
            StopReason::Unresponsive => "unresponsive lanes",
            _ => "stopped lanes",
        });
        self.destroy(qp);
    }

    /// Finishes the paused frame if there is one, and then handles a random number of completions.
    fn poll(
        &mut self,
        qp: usize,
        peer: usize,
        id: QueueId,
        shared: &SharedQueue,
    ) -> Result<(), PollError> {
        let mut paused = self.qps[qp].paused.take();
        if let Some((bytes, cursor)) = &mut paused {
            self.session(peer).handle_frame(id, bytes, cursor)?;
        }
        let queue = || shared.lock();
        let before = self.qps[qp].receives_posted;
        queue().start_polling();
        let mut result = match paused {
            Some((bytes, cursor)) => self.receive(qp, shared, bytes, cursor),
            None => Ok(()),
        };
        for _ in 0..self.rng.u8(1..=16) {
            if result.is_err() || self.qps[qp].paused.is_some() {
                break;
            }
            match self.qps[qp].completions.pop_front() {
                Some(Completion::Frame(bytes, invalidated)) => {
                    self.qps[qp].pool.invalidated = invalidated;
                    result = self.receive(qp, shared, bytes, FrameCursor::default());
                }
                Some(Completion::SendDone(context)) => {
                    queue().handle_send_completion(context, &self.device(qp))
                }
                Some(Completion::Done(mr, done)) => {
                    let token = self.qps[qp].pool.release(mr).expect("a token");
                    queue().handle_completion(token, done, &mut self.device(qp));
                }
                Some(Completion::Hello(_) | Completion::Broken) => {
                    result = Err(PollError::ConnectionLost)
                }
                None => queue().handle_cq_drained(),
            }
        }
        for channel in std::iter::from_fn(|| queue().poll_needing_host()) {
            self.serve_channel(&channel);
        }
        queue().end_polling(self.qps[qp].receives_posted - before);
        result
    }

    /// Makes a channel's callbacks if it is atomic, and passes on its requests for other queues.
    fn serve_channel(&mut self, channel: &SharedChannel) {
        if let Some(callbacks) = channel.update(|channel| channel.start_callbacks(true)) {
            self.call_back_atomically(channel.client, callbacks);
        }
    }

    /// Handles a frame from `cursor` on. Pauses at a chunk that is for the session.
    fn receive(
        &mut self,
        qp: usize,
        shared: &SharedQueue,
        bytes: Vec<u8>,
        mut cursor: FrameCursor,
    ) -> Result<(), PollError> {
        while !cursor.is_at_end() {
            let device = &mut self.device(qp);
            let step = shared.lock().handle_frame(&bytes, &mut cursor, device)?;
            match step {
                ReceiveAction::Done => break,
                ReceiveAction::Deliver(direct) => {
                    let verdict = self.deliver(&direct);
                    let channel = shared.lock().answer_direct(direct, verdict);
                    if let Some(channel) = channel {
                        self.serve_channel(&channel);
                    }
                }
                ReceiveAction::CallSession => {
                    drop(step);
                    self.qps[qp].paused = Some((bytes, cursor));
                    return Ok(());
                }
            }
        }
        self.qps[qp].receives_posted += 1;
        Ok(())
    }

    fn transmit(&mut self, qp: usize, shared: &SharedQueue) {
        let mut queue = shared.lock();
        queue.retry_refused(&mut self.device(qp));
        let mut buffer = [0; 4096];
        for count in 0.. {
            if !queue.has_frame() {
                break;
            }
            assert!(count < 10_000, "a queue asks for frames without end");
            if let Some(sent) = queue.poll_transmit(&mut buffer, &mut self.device(qp)) {
                let bytes = buffer[..sent.len].to_vec();
                self.count_chunks(qp, &bytes);
                self.post_if_working(qp, Packet::Frame(bytes, sent));
            }
        }
        if queue.has_lazy_frame() && !replace(&mut self.qps[qp].is_flush_due, true) {
            self.at(self.now + LAZY_DELAY_MS, Task::FlushLazy(qp));
        }
        if queue.needs_thread() {
            self.wake_qp(qp);
        }
    }

    /// Traces and counts the chunks of a frame that is being sent.
    fn count_chunks(&mut self, qp: usize, bytes: &[u8]) {
        let node = self.qps[qp].node;
        let (_, mut chunks) = FrameReader::new(bytes).expect("own frame");
        while let Some(parsed) = chunks.next_chunk().expect("own frame") {
            self.trace(format_args!(
                "node {node} qp {qp}: {:#x} {:?} +{}",
                parsed.channel,
                parsed.chunk,
                parsed.rest.len()
            ));
            self.tally.count(match parsed.chunk {
                Chunk::Key(key) if key.request != 0 => "keys for replies",
                Chunk::Key(_) => "keys",
                Chunk::Goodbye(goodbye) if goodbye.flags == QUEUE => "idle queues closed",
                Chunk::Bulk(bulk) if bulk.request != 0 => "replies in frames",
                Chunk::Release(release) if release.written != 0 => "replies written",
                Chunk::RecallKeys(_) => "recalls of keys",
                Chunk::Bulk(_) => "bulk data in frames",
                Chunk::Rewind(_) => "rewinds",
                Chunk::Discard(_) => "discards",
                Chunk::Borrow(borrow) if borrow.slot == 8 => "loans ahead",
                // The node that opened a channel dials its further queue.
                Chunk::Data(_) if self.qps[qp].hello.queue != 0 => {
                    ["data on further queues", "acceptors on further queues"][qp % 2]
                }
                Chunk::Speed(_) => "speeds",
                _ => continue,
            });
        }
    }

    pub fn post_if_working(&mut self, qp: usize, packet: Packet) {
        if self.qps[qp].state == QpState::Working {
            self.post(qp, packet);
        }
    }
}
