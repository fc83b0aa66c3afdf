// SPDX-License-Identifier: GPL-2.0

//! Handles a queue's completions in batches. The poller runs this code under `Queue::receiving`,
//! with softirqs off.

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
        qp::{QpCompletion, QpError, QpReceiver, ReceiveHalf, SendCompletion, WrId},
        CqPoller, SoftirqDone, SoftirqRun,
    },
    stats,
};
use kernel::sync::{atomic::Relaxed, lock::spinlock::SpinLockIrqGuard, ArcBorrow};

type SendGuard<'a> = SpinLockIrqGuard<'a, SendState>;

/// The context that takes a queue's completions.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PollContext {
    Softirq,
    /// The work item, until it finds the CQ empty.
    Thread,
    /// The work item, for as long as the polling policy advises.
    Polling,
}

pub(super) struct ReceiveState {
    /// `None` before the queue's start, after its end, and while the session reads a frame.
    pub(super) receiver: Option<ReceiveHalf>,
    /// How much of the current frame has been handled.
    pub(super) cursor: FrameCursor,
    pub(super) context: PollContext,
    /// An error that the softirq has found, and on which the work item has to end the queue.
    pub(super) end_reason: Option<EndReason>,
    pub(super) poll_state: PollState,
}

impl ReceiveState {
    pub(super) fn new(connection: &Connection) -> Self {
        Self {
            receiver: None,
            cursor: FrameCursor::default(),
            context: PollContext::Thread,
            end_reason: None,
            poll_state: PollState::new(connection.qp.numa_node(), connection.vector),
        }
    }
}

/// How a batch of completions ended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BatchResult {
    /// The batch had no completion.
    Empty,
    /// The batch emptied the CQ.
    Last,
    /// The CQ may have more completions.
    Full,
    /// The batch stopped at a chunk that the session has to handle, in process context.
    NeedsSession,
}

/// How far [`Queue::handle_frame`] got.
enum FrameResult {
    Done,
    NeedsSession,
}

impl SendState {
    #[inline(never)]
    fn handle_completion(&mut self, id: WrId, account: &Account) {
        let Some(sender) = self.sender.as_deref_mut() else {
            return;
        };
        match sender.handle_completion(id) {
            SendCompletion::Nothing => self.proto.handle_device_room(),
            SendCompletion::Frame(receipt) => {
                self.proto.handle_send_completion(receipt, &sender.bulk)
            }
            SendCompletion::Bulk(token, result) => {
                if let WorkResult::Transferred(len) = result {
                    account.add(stats::BULK_BYTES, len.into());
                }
                self.proto
                    .handle_completion(token, result, &mut sender.bulk);
            }
        }
    }
}

impl Queue {
    /// Releases `sending` to make a channel's atomic callbacks. Then takes the lock again, and
    /// schedules whatever the channel has to send.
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

    /// Handles the chunks of a frame from `cursor` on. `invalidated` is the rkey that the frame's
    /// SEND has invalidated. `sending` is released around each callback.
    fn handle_frame<'a>(
        &'a self,
        mut sending: SendGuard<'a>,
        frame: &[u8],
        invalidated: Option<u32>,
        cursor: &mut FrameCursor,
    ) -> Result<(SendGuard<'a>, FrameResult), EndReason> {
        while !cursor.is_at_end() {
            let SendState { proto, sender, .. } = &mut *sending;
            let Some(sender) = sender.as_deref_mut() else {
                break;
            };
            sender.bulk.invalidated = invalidated;
            let action = proto.handle_frame(frame, cursor, &mut sender.bulk);
            sender.bulk.invalidated = None;
            match action.map_err(EndReason::Violation)? {
                ReceiveAction::Done => break,
                ReceiveAction::CallSession => return Ok((sending, FrameResult::NeedsSession)),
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
        Ok((sending, FrameResult::Done))
    }

    /// Handles one batch of completions, makes the atomic callbacks that are due, and then
    /// transmits.
    ///
    /// With `has_work`, the last two steps are taken even if there is no completion. After an error
    /// the queue transmits nothing more, because the protocol's polling state is never ended.
    pub(super) fn process_batch(
        self: ArcBorrow<'_, Self>,
        receiver: &mut QpReceiver,
        cursor: &mut FrameCursor,
        has_work: bool,
    ) -> Result<BatchResult, EndReason> {
        if !receiver.poll_batch() && !has_work {
            return Ok(BatchResult::Empty);
        }
        let mut sending = self.sending.lock();
        let mut batch = BatchResult::Empty;
        let mut reposted = 0u16;
        let failed = |fault: QpError| EndReason::Down(fault.error);
        sending.proto.start_polling();
        while let Some(completion) = receiver.next_completion().map_err(failed)? {
            batch = BatchResult::Full;
            match completion {
                QpCompletion::Sent(id) => sending.handle_completion(id, &self.account),
                QpCompletion::Frame { invalidated } => {
                    let frame = receiver.frame();
                    let result;
                    (sending, result) = self.handle_frame(sending, frame, invalidated, cursor)?;
                    if let FrameResult::NeedsSession = result {
                        batch = BatchResult::NeedsSession;
                        break;
                    }
                    trace::frame(self.session.serial, false, frame.len());
                    self.account.inc(stats::FRAMES_RECEIVED);
                    receiver.repost()?;
                    *cursor = FrameCursor::default();
                    reposted = reposted.wrapping_add(1);
                }
            }
        }
        if batch == BatchResult::Full && receiver.seems_drained() {
            batch = BatchResult::Last;
        }
        while let Some(channel) = sending.proto.poll_needing_host() {
            sending = self.serve_channel(sending, &channel);
        }
        sending.proto.end_polling(reposted);
        // A chunk may have left work requests to post, even if the protocol has nothing to send.
        if !sending.proto.is_idle()
            || sending
                .sender
                .as_ref()
                .is_some_and(|sender| sender.has_work())
        {
            self.transmit(&mut sending);
        }
        Ok(batch)
    }
}

impl CqPoller for Queue {
    fn poll(self: ArcBorrow<'_, Self>, run: SoftirqRun<'_>) -> SoftirqDone {
        let receiving = &mut *self.receiving.lock();
        let receiver = match receiving.receiver.as_deref_mut() {
            Some(receiver) if receiving.context == PollContext::Softirq => receiver,
            // The work item is the poller, or the queue has ended. The CQ is left unarmed.
            _ => return run.complete(|| false),
        };
        receiving.poll_state.handle_interrupt();
        receiving.context = match self.process_batch(receiver, &mut receiving.cursor, false) {
            Ok(BatchResult::Full) => return run.reschedule(),
            Ok(BatchResult::NeedsSession) => PollContext::Thread,
            Ok(_) if self.session.poll_mode() == PollMode::Busy => PollContext::Polling,
            Ok(_) => return run.complete(|| receiver.arm()),
            Err(end_reason) => {
                receiving.end_reason = Some(end_reason);
                PollContext::Thread
            }
        };
        self.kick();
        run.complete(|| false)
    }

    fn wake_thread(self: ArcBorrow<'_, Self>) {
        if self.caller.take_notification() {
            self.kick_in(1);
        } else {
            self.woken_at.store(cpu::clock_ns(), Relaxed);
            self.kick();
        }
    }
}
