// SPDX-License-Identifier: GPL-2.0

//! A queue's start, its work item, and its end.
//!
//! The work item runs on `ferry_queues` and holds `Queue::worker`. It does all of a queue's work
//! that needs process context, except for making MRs.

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
    rdma::qp::QueuePair,
    stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc, ArcBorrow},
};

/// The session and the node, as a queue sees them. Only the queue's work item calls these methods,
/// with no spinlock held.
pub(in crate::msg) trait QueueOwner: Send {
    /// Continues with a frame at `cursor`, where the queue found a chunk for the session.
    fn handle_frame(&self, frame: &[u8], cursor: &mut FrameCursor) -> Result<(), Violation>;
    /// Makes the session collect the report that the queue has for it.
    fn collect_report(&self);
    /// Fails if the peer is no longer admitted. Drains the lane if its port may no longer be used.
    fn check_admission(&self, ends: &ConnectionEnds) -> Result<(), EndReason>;
    /// The queue has stopped. Its streams may move to another queue at once, but the device may
    /// still access memory for it.
    fn on_stopped(&self, reason: StopReason, violation: Option<Violation>, ends: &ConnectionEnds);
    /// The queue pair is destroyed, so the device no longer accesses any memory for the queue.
    fn on_destroyed(&self);
}

/// Why a queue ends.
pub(in crate::msg) enum EndReason {
    /// The session or the node wants the queue to end.
    Stopped(StopReason),
    Violation(Violation),
    /// The queue pair or the connection has failed, or the peer is no longer admitted.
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
        let queue = &self.queue;
        let Connection { qp, control, .. } = connection;
        if !qp.sender.is_coherent() {
            queue.session.is_coherent.store(false, Relaxed);
        }
        queue.account.inc(stats::QUEUES);
        // The lock keeps the work item from running until the queue has all its parts.
        let mut worker = queue.worker.lock();
        qp.set_poller(queue.clone());
        queue.waker.set_owner(Some(queue.clone()));
        let mut sending = queue.sending.lock();
        sending.sender = Some(qp.sender);
        sending.refill = Some(self.refill);
        drop(sending);
        let no_softirq = NoSoftirq::enter();
        queue.receiving.lock().receiver = Some(qp.receiver);
        drop(no_softirq);
        *worker = Some(WorkerState { owner, control });
        drop(worker);
        queue.recheck_admission();
        queue.as_arc_borrow().wake_worker();
    }
}

impl WorkerState {
    /// Fails if the peer is no longer admitted, or if the CM reports that the connection is lost.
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
    /// One run of the work item, which lasts as long as it polls. Never returns
    /// [`AfterPoll::Poll`].
    pub(super) fn run_worker(
        self: ArcBorrow<'_, Self>,
        worker: &mut WorkerState,
    ) -> Result<AfterPoll, EndReason> {
        self.flush_lazy_if_due();
        let mut slice_end = None;
        loop {
            // Read the flags before polling and act on them after it, so that frames which arrived
            // before a disconnect are still handled.
            let has_event = self.waker.take_pending();
            let has_work = self.take_has_work();
            let is_suspect = has_work && self.check_stopped()?;
            let next = self.poll_in_thread(&*worker.owner, has_work, &mut slice_end)?;
            if has_event {
                worker.check_connection(&self.ends)?;
            }
            if has_work {
                self.report(&*worker.owner, is_suspect && next != AfterPoll::Continue);
            }
            if next != AfterPoll::Poll {
                return Ok(next);
            }
        }
    }

    /// Sends the lazy `Ack`s that have waited long enough for a frame to share.
    fn flush_lazy_if_due(self: ArcBorrow<'_, Self>) {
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

    /// Fails if the session has stopped the queue. Otherwise returns whether the queue is
    /// *suspect*: its peer has been silent for too long.
    fn check_stopped(&self) -> Result<bool, EndReason> {
        let proto = &self.sending.lock().proto;
        match proto.stop_reason() {
            Some(reason) => Err(EndReason::Stopped(reason)),
            None => Ok(proto.is_suspect()),
        }
    }

    /// Passes the queue's report to the session, if there is one.
    ///
    /// `confirm_failure` says that the queue was suspect and its CQ has since been found empty. The
    /// silence was then not caused by a delay on this node, so the queue counts as dead.
    fn report(&self, owner: &dyn QueueOwner, confirm_failure: bool) {
        let mut sending = self.sending.lock();
        if confirm_failure {
            sending.proto.handle_cq_drained();
        }
        let has_report = sending.proto.has_report();
        drop(sending);
        if has_report {
            owner.collect_report();
        }
    }

    /// Ends the queue. Streams fail over at once, but the session may reuse the memory that the
    /// queue had access to only after the queue pair is destroyed.
    #[cold]
    pub(super) fn end(self: &Arc<Self>, worker: &mut Option<WorkerState>, end_reason: EndReason) {
        let _no_io = NoIo::enter();
        let Some(WorkerState { owner, control }) = worker.take() else {
            return;
        };
        let no_softirq = NoSoftirq::enter();
        let mut receiver = self.receiving.lock().receiver.take();
        drop(no_softirq);
        let (reason, violation) = match end_reason {
            EndReason::Stopped(reason) => (reason, None),
            EndReason::Violation(rule) => (StopReason::Failed(ProtoError::Protocol), Some(rule)),
            EndReason::Down(error) => (StopReason::Failed(to_proto_error(error)), None),
        };
        owner.on_stopped(reason, violation, &self.ends);
        // A disconnect may have overtaken the completion that explains it.
        let fault = receiver
            .as_mut()
            .and_then(|receiver| receiver.drain_for_error());

        let mut sending = self.sending.lock();
        let sender = sending.sender.take();
        let _refill = sending.refill.take();
        drop(sending);
        self.waker.set_owner(None);
        drop(control);
        if let (Some(sender), Some(receiver)) = (sender, receiver) {
            let refused = fault.and_then(|fault| sender.token_of(fault.refused?));
            let mut remains = QueuePair { sender, receiver }.destroy();
            // A transfer whose access was refused has to fail, or it would end the next lane too.
            if let (Some(token), Some(device)) = (refused, remains.bulk()) {
                let proto = &mut self.sending.lock().proto;
                proto.handle_completion(token, WorkResult::AccessError, device);
            }
            self.teardown.take(remains);
        }
        owner.on_destroyed();
        self.account.dec(stats::QUEUES);
        self.work.stop();
    }
}
