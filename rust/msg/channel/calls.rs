// SPDX-License-Identifier: GPL-2.0

//! The calls that a channel's client makes.

use super::{Channel, ChannelRef, Op, PendingSchedule};
use crate::{
    os::{cpu, serial::serial, time::now_ms, trace_msg as trace, wait},
    proto::msg::{
        channel::{OpAction, Urgency},
        device::Access,
        Error as ProtoError, NEVER,
    },
    rdma::ClientMemory,
    stats,
};
use core::mem::replace;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Relaxed},
        Arc, ArcBorrow,
    },
};

/// How long an abort waits for lent memory before it has lanes replaced. A live peer returns the
/// memory in one round trip, so aborting a channel to it does not disturb the other channels.
const ABORT_WAIT_MS: u32 = 100;

/// A deadline at least `ms` from now. A jiffy is added, since the clock may be that far behind.
pub(in crate::msg) fn deadline_in(ms: u32) -> u64 {
    now_ms() + u64::from(ms) + u64::from(1000u32.div_ceil(crate::bindings::CONFIG_HZ))
}

impl Channel {
    fn count_sent(&self, len: usize, bulk_len: u32) {
        self.account.inc(stats::MESSAGES_SENT);
        trace::message(self.serial, true, len, bulk_len);
    }

    #[cold]
    fn count_refusal(&self, error: ProtoError) {
        self.account
            .add(stats::SENDS_BLOCKED, (error == ProtoError::Again).into());
    }

    /// Sends a small message without an [`Op`]. If the queue is idle, the caller posts the frame.
    pub(crate) fn send(self: ArcBorrow<'_, Self>, data: &[u8]) -> Result {
        let mut state = self.state.lock();
        if let Err(error) = state.proto.send(data) {
            self.count_refusal(error);
            self.unlock_and_dispatch(state);
            return Err(error.into());
        }
        self.count_sent(data.len(), 0);
        self.wake(&mut state);
        let Some(pending) = PendingSchedule::take(self, &mut state) else {
            return Ok(());
        };
        // A run of the work item that sends a second message is likely to send more. Leave those
        // to the queue's work item, which packs them into fewer frames.
        let may_wait = pending.request.urgency == Urgency::Packed && pending.rest.is_none();
        let defer = replace(&mut state.has_sent, true) && may_wait && self.work.is_current();
        drop(state);
        if defer {
            let queue = pending.queue.as_arc_borrow();
            queue.schedule_later(pending.request);
        } else {
            pending.dispatch();
        }
        Ok(())
    }

    /// Answers a request with a small reply, without an [`Op`].
    pub(crate) fn reply_copy(self: ArcBorrow<'_, Self>, request: u64, data: &[u8]) -> Result {
        self.update(|state| {
            let result = state.proto.reply_copy(request, data);
            match result {
                Ok(()) => self.count_sent(data.len(), 0),
                Err(error) => self.count_refusal(error),
            }
            Ok(result?)
        })
    }

    /// Starts an operation. A `timeout_ms` of 0 means no timeout.
    pub(crate) fn submit(
        self: ArcBorrow<'_, Self>,
        action: OpAction,
        mut op: Op,
        timeout_ms: u32,
    ) -> Result {
        let deadline = match timeout_ms {
            0 => NEVER,
            ms => deadline_in(ms),
        };
        let len = op.data.len();
        let bulk_len = op.bulk.len();
        op.started_ns = cpu::clock_ns();
        self.update(|state| {
            let result = state.proto.submit(action, op, deadline);
            match (action, result) {
                // A transfer is not counted as a message.
                (OpAction::Read { .. } | OpAction::Write { .. }, _) => {}
                (_, Ok(())) => self.count_sent(len, bulk_len),
                (_, Err(error)) => self.count_refusal(error),
            }
            Ok(result?)
        })
    }

    /// Cancels the operation with this [`Op::token`].
    pub(crate) fn cancel(self: ArcBorrow<'_, Self>, token: usize) -> Result {
        if !self.update(|state| state.proto.cancel(|op| op.token == token)) {
            return Err(ENOENT);
        }
        Ok(())
    }

    /// Resumes delivery after the client has stalled the channel.
    pub(crate) fn resume(self: ArcBorrow<'_, Self>) {
        self.update(|state| state.proto.resume());
    }

    /// Polls the channel's home queue until `done` holds, and returns whether it does.
    pub(crate) fn poll(
        self: ArcBorrow<'_, Self>,
        max_us: u32,
        done: &mut dyn FnMut() -> bool,
    ) -> bool {
        let queue = self.state.lock().proto.home_handle().cloned();
        queue.is_some_and(|queue| queue.as_arc_borrow().poll_in_caller(max_us, done))
    }

    /// Asks the session to replace the lane on which the channel sends.
    pub(crate) fn reconnect(self: ArcBorrow<'_, Self>) {
        self.update(|state| state.proto.reconnect());
    }

    pub(crate) fn signal(self: ArcBorrow<'_, Self>, bits: u64) -> Result {
        Ok(self.update(|state| state.proto.signal(bits))?)
    }

    /// Exports a region, and returns its key.
    pub(crate) fn export(
        self: ArcBorrow<'_, Self>,
        memory: ClientMemory,
        access: Access,
    ) -> Result<u64> {
        let key = serial();
        self.update(|state| match &state.inbox {
            Some(inbox) if !inbox.info.is_coherent.load(Relaxed) => Err(EOPNOTSUPP),
            _ => Ok(state.proto.export(key, memory, access)?),
        })?;
        Ok(key)
    }

    /// Withdraws a region, and sleeps until the peer can no longer access it.
    pub(crate) fn revoke(self: ArcBorrow<'_, Self>, key: u64) -> Result {
        let this = Arc::<Self>::from(self);
        let result = self.update(|state| state.proto.revoke(key));
        wait::until(&this.state, || !this.state.lock().proto.is_lent(key));
        Ok(result?)
    }

    /// Sets the reason that the peer is given if the running `accept` callback fails.
    pub(crate) fn set_refusal(&self, reason: u32) {
        self.state.lock().proto.set_refusal(reason);
    }

    /// The reason that the service gave for refusing the channel, or 0.
    pub(crate) fn refusal(&self) -> u32 {
        self.state.lock().proto.refusal()
    }

    /// Ends this end's messages and requests.
    pub(crate) fn shutdown(self: ArcBorrow<'_, Self>) -> Result {
        Ok(self.update(|state| state.proto.shutdown())?)
    }

    /// Starts to close the channel once all that it has sent is delivered, or after `timeout_ms`.
    /// The last callback may come before this returns, hence the counted reference.
    pub(crate) fn close_graceful(this: ChannelRef, timeout_ms: u32) {
        let deadline = deadline_in(timeout_ms);
        this.as_arc_borrow()
            .update(|state| state.proto.close_graceful(deadline));
    }

    /// Starts to close the channel without the peer's help. The last callback may come before this
    /// returns, hence the counted reference.
    pub(crate) fn abort(this: ChannelRef) {
        let deadline = deadline_in(ABORT_WAIT_MS);
        this.as_arc_borrow()
            .update(|state| state.proto.abort(deadline));
    }

    /// Closes the channel, and waits for its last callback unless the caller is a callback.
    pub(crate) fn close(self: ArcBorrow<'_, Self>) {
        let this = Arc::<Self>::from(self);
        self.start_closing();
        if !this.client.workqueues().is_in_callback() {
            wait::until(&this.closed, || this.closed.load(Acquire));
        }
    }

    /// Closes the channel without waiting.
    pub(in crate::msg) fn start_closing(self: ArcBorrow<'_, Self>) {
        self.update(|state| state.proto.close());
    }
}
