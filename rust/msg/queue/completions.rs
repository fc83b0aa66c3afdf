// SPDX-License-Identifier: GPL-2.0

//! Taking a queue's completions, with softirqs off.

use super::{polling::Pacing, Ending, Queue, Sending};
use crate::{
    account::Account,
    msg::{
        channel::{Channel, ChannelRef},
        poll_policy::PollMode,
        transport::Connection,
    },
    os::{cpu, trace_msg as trace, work::Kick},
    proto::msg::{
        device::Done,
        queue::{Cursor, Step},
    },
    rdma::{
        qp::{Completion, Finished, ReceiveHalf, Receiver, RequestId},
        Poll, Polled, Turn,
    },
    stats,
};
use kernel::sync::atomic::Relaxed;
use kernel::sync::{lock::spinlock::SpinLockIrqGuard, ArcBorrow};

type Guard<'a> = SpinLockIrqGuard<'a, Sending>;

/// Who takes the completions.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Context {
    Softirq,
    /// The work item, until it finds none.
    Thread,
    /// The work item, for as long as polling pays.
    Polling,
}

pub(super) struct Receiving {
    /// Absent before the start and after the end, and while the session reads a frame.
    pub(super) half: Option<ReceiveHalf>,
    /// How far the frame in hand has been handled.
    pub(super) cursor: Cursor,
    pub(super) context: Context,
    /// What a softirq has found, for the work item.
    pub(super) ending: Option<Ending>,
    pub(super) pacing: Pacing,
}

impl Receiving {
    pub(super) fn new(connection: &Connection) -> Self {
        Self {
            half: None,
            cursor: Cursor::default(),
            context: Context::Thread,
            ending: None,
            pacing: Pacing::new(connection.qp.numa_node(), connection.vector),
        }
    }
}

/// What one batch of completions has come to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Batch {
    Empty,
    /// The device had no more.
    Last,
    /// It may have more.
    Full,
    /// The frame in hand needs the session.
    Paused,
}

impl Sending {
    fn complete(&mut self, id: RequestId, account: &Account) {
        let Some(sender) = self.half.as_deref_mut() else {
            return;
        };
        match sender.complete(id) {
            Finished::Nothing => self.machine.device_freed(),
            Finished::Frame(receipt) => self.machine.sent(receipt, &sender.bulk),
            Finished::Bulk(token, done) => {
                if let Done::Moved(len) = done {
                    account.add(stats::BULK_BYTES, len.into());
                }
                self.machine.completed(token, done, &mut sender.bulk);
            }
        }
    }
}

impl Queue {
    /// Drops the lock for a channel's callbacks, and takes it again with what those have sent.
    fn attend<'a>(&'a self, sending: Guard<'a>, channel: &ChannelRef) -> Guard<'a> {
        drop(sending);
        let pending = channel.as_arc_borrow().attend();
        let request = pending.and_then(|pending| pending.send_unless_for(self));
        let mut sending = self.sending.lock();
        if let Some(request) = request {
            sending.machine.request(request);
        }
        sending
    }

    /// Handles a frame from `cursor` on. Returns whether that is done, or else needs the session.
    fn receive<'a>(
        &'a self,
        mut sending: Guard<'a>,
        (frame, invalidated): (&[u8], Option<u32>),
        cursor: &mut Cursor,
    ) -> Result<(Guard<'a>, bool), Ending> {
        while !cursor.is_at_end() {
            let Sending { machine, half, .. } = &mut *sending;
            let Some(sender) = half.as_deref_mut() else {
                break;
            };
            sender.bulk.invalidated = invalidated;
            let step = machine.receive(frame, cursor, &mut sender.bulk);
            sender.bulk.invalidated = None;
            match step.map_err(Ending::Violation)? {
                Step::Done => break,
                Step::Session => return Ok((sending, false)),
                Step::Deliver(mut direct) => {
                    drop(sending);
                    let verdict = Channel::deliver(&mut direct);
                    sending = self.sending.lock();
                    if let Some(channel) = sending.machine.delivered(direct, verdict) {
                        sending = self.attend(sending, &channel);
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
    pub(super) fn take_batch(
        self: ArcBorrow<'_, Self>,
        receiver: &mut Receiver,
        cursor: &mut Cursor,
        is_called: bool,
    ) -> Result<Batch, Ending> {
        if !receiver.fetch() && !is_called {
            return Ok(Batch::Empty);
        }
        let (mut sending, mut batch, mut reposted) = (self.sending.lock(), Batch::Empty, 0u16);
        sending.machine.start_polling();
        while let Some(completion) = receiver.next().map_err(Ending::Fault)? {
            batch = Batch::Full;
            match completion {
                Completion::Sent(id) => sending.complete(id, &self.account),
                Completion::Frame { invalidated } => {
                    let frame = receiver.frame();
                    let is_done;
                    (sending, is_done) = self.receive(sending, (frame, invalidated), cursor)?;
                    if !is_done {
                        batch = Batch::Paused;
                        break;
                    }
                    trace::frame(self.session.serial, false, frame.len());
                    self.account.inc(stats::FRAMES_RECEIVED);
                    receiver.repost()?;
                    (*cursor, reposted) = (Cursor::default(), reposted.wrapping_add(1));
                }
            }
        }
        if batch == Batch::Full && receiver.seems_drained() {
            batch = Batch::Last;
        }
        while let Some(channel) = sending.machine.next_attention() {
            sending = self.attend(sending, &channel);
        }
        sending.machine.end_polling(reposted);
        // Chunks may have given the device work, even if they have given the queue none.
        if !sending.machine.is_idle() || sending.half.as_ref().is_some_and(|it| it.has_work()) {
            self.transmit(&mut sending);
        }
        Ok(batch)
    }
}

impl Poll for Queue {
    fn poll(self: ArcBorrow<'_, Self>, turn: Turn<'_>) -> Polled {
        let receiving = &mut *self.receiving.lock();
        let is_ours = receiving.context == Context::Softirq;
        let Some(receiver) = receiving.half.as_deref_mut().filter(|_| is_ours) else {
            return turn.end(|| false);
        };
        receiving.pacing.interrupted();
        receiving.context = match self.take_batch(receiver, &mut receiving.cursor, false) {
            Ok(Batch::Full) => return turn.again(),
            Ok(Batch::Paused) => Context::Thread,
            Ok(_) if self.session.poll_mode() == PollMode::Busy => Context::Polling,
            Ok(_) => return turn.end(|| receiver.arm()),
            Err(ending) => {
                receiving.ending = Some(ending);
                Context::Thread
            }
        };
        self.kick();
        turn.end(|| false)
    }

    fn wake_thread(self: ArcBorrow<'_, Self>) {
        self.woken_at.store(cpu::clock_ns(), Relaxed);
        self.kick();
    }
}
