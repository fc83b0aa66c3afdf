// SPDX-License-Identifier: GPL-2.0

//! Taking a queue's completions, with softirqs off.

use super::{polling::PollState, EndReason, Queue, SendState};
use crate::{
    account::Account,
    msg::{
        channel::{Channel, ChannelRef},
        connection::Connection,
        poll_policy::PollMode,
    },
    os::{cpu, trace_msg as trace, work::Kick},
    proto::msg::{
        device::WorkResult,
        queue::{FrameCursor, ReceiveAction},
    },
    rdma::{
        qp::{QpCompletion, QpReceiver, ReceiveHalf, SendCompletion, WrId},
        CqPoller, SoftirqDone, SoftirqRun,
    },
    stats,
};
use kernel::sync::atomic::Relaxed;
use kernel::sync::{lock::spinlock::SpinLockIrqGuard, ArcBorrow};

type SendGuard<'a> = SpinLockIrqGuard<'a, SendState>;

/// Who takes the completions.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PollContext {
    Softirq,
    /// The work item, until it finds none.
    Thread,
    /// The work item, for as long as polling pays.
    Polling,
}

pub(super) struct ReceiveState {
    /// Absent before the start and after the end, and while the session reads a frame.
    pub(super) half: Option<ReceiveHalf>,
    /// How far the frame in hand has been handled.
    pub(super) cursor: FrameCursor,
    pub(super) context: PollContext,
    /// What a softirq has found, for the work item.
    pub(super) end_reason: Option<EndReason>,
    pub(super) poll_state: PollState,
}

impl ReceiveState {
    pub(super) fn new(connection: &Connection) -> Self {
        Self {
            half: None,
            cursor: FrameCursor::default(),
            context: PollContext::Thread,
            end_reason: None,
            poll_state: PollState::new(connection.qp.numa_node(), connection.vector),
        }
    }
}

/// What one batch of completions has come to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BatchResult {
    Empty,
    /// The device had no more.
    Last,
    /// It may have more.
    Full,
    /// The frame in hand needs the session.
    Paused,
}

impl SendState {
    fn handle_completion(&mut self, id: WrId, account: &Account) {
        let Some(sender) = self.half.as_deref_mut() else {
            return;
        };
        match sender.handle_completion(id) {
            SendCompletion::Nothing => self.proto.on_device_room(),
            SendCompletion::Frame(receipt) => {
                self.proto.handle_send_completion(receipt, &sender.bulk)
            }
            SendCompletion::Bulk(token, done) => {
                if let WorkResult::Transferred(len) = done {
                    account.add(stats::BULK_BYTES, len.into());
                }
                self.proto.handle_completion(token, done, &mut sender.bulk);
            }
        }
    }
}

impl Queue {
    /// Drops the lock for a channel's callbacks, and takes it again with what those have sent.
    fn serve_channel<'a>(&'a self, sending: SendGuard<'a>, channel: &ChannelRef) -> SendGuard<'a> {
        drop(sending);
        let pending = channel.as_arc_borrow().serve_from_poller();
        let request = pending.and_then(|pending| pending.dispatch_unless_for(self));
        let mut sending = self.sending.lock();
        if let Some(request) = request {
            sending.proto.handle_schedule_request(request);
        }
        sending
    }

    /// Handles a frame from `cursor` on. Returns whether that is done, or else needs the session.
    fn handle_frame<'a>(
        &'a self,
        mut sending: SendGuard<'a>,
        (frame, invalidated): (&[u8], Option<u32>),
        cursor: &mut FrameCursor,
    ) -> Result<(SendGuard<'a>, bool), EndReason> {
        while !cursor.is_at_end() {
            let SendState { proto, half, .. } = &mut *sending;
            let Some(sender) = half.as_deref_mut() else {
                break;
            };
            sender.bulk.invalidated = invalidated;
            let step = proto.handle_frame(frame, cursor, &mut sender.bulk);
            sender.bulk.invalidated = None;
            match step.map_err(EndReason::Violation)? {
                ReceiveAction::Done => break,
                ReceiveAction::CallSession => return Ok((sending, false)),
                ReceiveAction::Deliver(mut direct) => {
                    drop(sending);
                    let verdict = Channel::deliver_direct(&mut direct);
                    sending = self.sending.lock();
                    if let Some(channel) = sending.proto.answer_direct(direct, verdict) {
                        sending = self.serve_channel(sending, &channel);
                    }
                }
            }
        }
        Ok((sending, true))
    }

    /// Takes a batch, makes the atomic callbacks that are due, and sends what has come of both.
    ///
    /// If the queue `is_called`, it does the last two even with no completion. After an error it
    /// sends nothing more.
    pub(super) fn process_batch(
        self: ArcBorrow<'_, Self>,
        receiver: &mut QpReceiver,
        cursor: &mut FrameCursor,
        is_called: bool,
    ) -> Result<BatchResult, EndReason> {
        if !receiver.poll_batch() && !is_called {
            return Ok(BatchResult::Empty);
        }
        let (mut sending, mut batch, mut reposted) =
            (self.sending.lock(), BatchResult::Empty, 0u16);
        sending.proto.start_polling();
        while let Some(completion) = receiver.next_completion().map_err(EndReason::QpError)? {
            batch = BatchResult::Full;
            match completion {
                QpCompletion::Sent(id) => sending.handle_completion(id, &self.account),
                QpCompletion::Frame { invalidated } => {
                    let frame = receiver.frame();
                    let is_done;
                    (sending, is_done) =
                        self.handle_frame(sending, (frame, invalidated), cursor)?;
                    if !is_done {
                        batch = BatchResult::Paused;
                        break;
                    }
                    trace::frame(self.session.serial, false, frame.len());
                    self.account.inc(stats::FRAMES_RECEIVED);
                    receiver.repost()?;
                    (*cursor, reposted) = (FrameCursor::default(), reposted.wrapping_add(1));
                }
            }
        }
        if batch == BatchResult::Full && receiver.seems_drained() {
            batch = BatchResult::Last;
        }
        while let Some(channel) = sending.proto.next_needing_host() {
            sending = self.serve_channel(sending, &channel);
        }
        sending.proto.end_polling(reposted);
        // Chunks may have given the device work, even if they have given the queue none.
        if !sending.proto.is_idle() || sending.half.as_ref().is_some_and(|it| it.has_work()) {
            self.transmit(&mut sending);
        }
        Ok(batch)
    }
}

impl CqPoller for Queue {
    fn poll(self: ArcBorrow<'_, Self>, turn: SoftirqRun<'_>) -> SoftirqDone {
        let receiving = &mut *self.receiving.lock();
        let is_ours = receiving.context == PollContext::Softirq;
        let Some(receiver) = receiving.half.as_deref_mut().filter(|_| is_ours) else {
            return turn.complete(|| false);
        };
        receiving.poll_state.on_interrupt();
        receiving.context = match self.process_batch(receiver, &mut receiving.cursor, false) {
            Ok(BatchResult::Full) => return turn.reschedule(),
            Ok(BatchResult::Paused) => PollContext::Thread,
            Ok(_) if self.session.poll_mode() == PollMode::Busy => PollContext::Polling,
            Ok(_) => return turn.complete(|| receiver.arm()),
            Err(end_reason) => {
                receiving.end_reason = Some(end_reason);
                PollContext::Thread
            }
        };
        self.kick();
        turn.complete(|| false)
    }

    fn wake_thread(self: ArcBorrow<'_, Self>) {
        self.woken_at.store(cpu::clock_ns(), Relaxed);
        self.kick();
    }
}
