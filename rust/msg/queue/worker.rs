// SPDX-License-Identifier: GPL-2.0

//! A queue's work item, from the queue's start to its end.

use super::{polling::AfterPoll, PreparedQueue, Queue};
use crate::{
    msg::{
        connection::{Connection, ConnectionControl, ConnectionEnds, ConnectionEvent},
        error::to_proto_error,
    },
    os::{cpu::NoSoftirq, task::NoIo, time::now_ms, work::Kick},
    proto::msg::{
        device::WorkResult,
        queue::{FrameCursor, StopReason},
        Error as ProtoError, Violation, NEVER,
    },
    rdma::qp::{QpError, QueuePair},
    stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc, ArcBorrow},
};

/// The session and the node of a queue. Only its work item calls these, with no spinlock held.
pub(in crate::msg) trait QueueOwner: Send {
    /// Goes on with a frame at which the queue has stopped.
    fn handle_frame(&self, frame: &[u8], cursor: &mut FrameCursor) -> Result<(), Violation>;
    /// The queue has news.
    fn collect_report(&self);
    /// Fails if the peer is no longer admitted. Drains a lane whose port is no longer to be used.
    fn check_admission(&self, ends: &ConnectionEnds) -> Result<(), EndReason>;
    /// The queue cannot go on. Its streams can move at once, but not its memory.
    fn on_stopped(&self, why: StopReason, broken_rule: Option<Violation>, ends: &ConnectionEnds);
    /// No device touches any memory for the queue.
    fn on_destroyed(&self);
}

/// Why a queue ends.
pub(in crate::msg) enum EndReason {
    Stopped(StopReason),
    Violation(Violation),
    QpError(QpError),
    Down(Error),
}

impl From<Error> for EndReason {
    fn from(error: Error) -> Self {
        Self::Down(error)
    }
}

pub(super) struct WorkerState {
    owner: KBox<dyn QueueOwner>,
    control: ConnectionControl,
}

impl PreparedQueue {
    /// Starts a queue that its session has taken.
    pub(in crate::msg) fn start(self, connection: Connection, owner: KBox<dyn QueueOwner>) {
        let (queue, Connection { qp, control, .. }) = (&self.queue, connection);
        if !qp.sender.is_coherent() {
            queue.session.is_coherent.store(false, Relaxed);
        }
        queue.account.inc(stats::QUEUES);
        let mut worker = queue.worker.lock();
        qp.set_poller(queue.clone());
        queue.waker.set_owner(Some(queue.clone()));
        let mut sending = queue.sending.lock();
        (sending.half, sending.refill) = (Some(qp.sender), Some(self.refill));
        drop(sending);
        let no_softirq = NoSoftirq::enter();
        queue.receiving.lock().half = Some(qp.receiver);
        drop(no_softirq);
        *worker = Some(WorkerState { owner, control });
        drop(worker);
        queue.recheck_admission();
        queue.as_arc_borrow().wake_worker();
    }
}

impl WorkerState {
    #[cold]
    fn check_connection(&mut self, ends: &ConnectionEnds) -> Result<(), EndReason> {
        let _no_io = NoIo::enter();
        self.owner.check_admission(ends)?;
        loop {
            match self.control.poll_event() {
                None => return Ok(()),
                Some(ConnectionEvent::Established(_)) => {}
                Some(ConnectionEvent::Rejected(_)) => return Err(ECONNRESET.into()),
                Some(ConnectionEvent::Down(error)) => return Err(error.into()),
            }
        }
    }
}

impl Queue {
    /// Works and polls for as long as that pays. Returns whether it must run again by itself.
    pub(super) fn run_worker(
        self: ArcBorrow<'_, Self>,
        worker: &mut WorkerState,
    ) -> Result<bool, EndReason> {
        self.end_lingering();
        let mut slice_ends = None;
        loop {
            // Completions are taken after these two, so what the peer sent before it hung up counts.
            let (has_event, is_called) = (self.waker.take_pending(), self.take_work());
            let is_suspect = is_called && self.check_stopped()?;
            let next = self.poll_in_thread(&*worker.owner, is_called, &mut slice_ends)?;
            if has_event {
                worker.check_connection(&self.ends)?;
            }
            if is_called {
                self.report(&*worker.owner, is_suspect && next != AfterPoll::Continue);
            }
            if next != AfterPoll::Poll {
                return Ok(next != AfterPoll::Sleep);
            }
        }
    }

    fn end_lingering(self: ArcBorrow<'_, Self>) {
        let sending = &mut *self.sending.lock();
        if sending.linger_until == NEVER {
            return;
        }
        if now_ms() < sending.linger_until {
            return self.kick_in(super::LINGER_MS);
        }
        sending.linger_until = NEVER;
        sending.proto.flush_lazy();
        self.transmit(sending);
    }

    /// Fails if the session has stopped the queue. Returns whether the queue is suspect.
    fn check_stopped(&self) -> Result<bool, EndReason> {
        let proto = &self.sending.lock().proto;
        proto
            .stop_reason()
            .map_or(Ok(proto.is_suspect()), |why| Err(EndReason::Stopped(why)))
    }

    /// Tells the session what the queue has seen. A suspect one that `is_drained` is dead.
    fn report(&self, owner: &dyn QueueOwner, is_drained: bool) {
        let mut sending = self.sending.lock();
        if is_drained {
            sending.proto.on_cq_drained();
        }
        let has_report = sending.proto.has_report();
        drop(sending);
        if has_report {
            owner.collect_report();
        }
    }

    /// Destroys the queue pair, and only then lets the session use what the queue had borrowed.
    #[cold]
    pub(super) fn end(self: &Arc<Self>, worker: &mut Option<WorkerState>, end_reason: EndReason) {
        let (_no_io, Some(WorkerState { owner, control })) = (NoIo::enter(), worker.take()) else {
            return;
        };
        let no_softirq = NoSoftirq::enter();
        let mut receiver = self.receiving.lock().half.take();
        drop(no_softirq);
        let (why, broken_rule) = match end_reason {
            EndReason::Stopped(why) => (why, None),
            EndReason::Violation(rule) => (StopReason::Failed(ProtoError::Protocol), Some(rule)),
            EndReason::QpError(QpError { error, .. }) | EndReason::Down(error) => {
                (StopReason::Failed(to_proto_error(error)), None)
            }
        };
        owner.on_stopped(why, broken_rule, &self.ends);
        // A disconnect may have overtaken the completion that explains it.
        let fault = receiver.as_mut().and_then(|it| it.drain_for_error());

        let mut sending = self.sending.lock();
        let (sender, _refill) = (sending.half.take(), sending.refill.take());
        drop(sending);
        self.waker.set_owner(None);
        drop(control);
        if let Some((sender, receiver)) = sender.zip(receiver) {
            let refused = fault.and_then(|it| sender.token_of(it.refused?));
            let mut remains = QueuePair { sender, receiver }.destroy();
            if let Some((token, device)) = refused.zip(remains.bulk()) {
                self.sending
                    .lock()
                    .proto
                    .handle_completion(token, WorkResult::AccessError, device);
            }
            self.teardown.take(remains);
        }
        owner.on_destroyed();
        self.account.dec(stats::QUEUES);
        self.work.stop();
    }
}
