// SPDX-License-Identifier: GPL-2.0

//! The calls that a channel's client makes.

use super::{Channel, Op, PendingSchedule};
use crate::{
    os::serial::serial,
    os::{cpu, time::now_ms, trace_msg as trace, wait},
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

/// A time at least `ms` from now, although the clock may be a jiffy behind.
pub(in crate::msg) fn deadline_in(ms: u32) -> u64 {
    now_ms() + u64::from(ms) + u64::from(1000u32.div_ceil(crate::bindings::CONFIG_HZ))
}

impl Channel {
    fn count_sent(&self, len: usize, bulk_len: u32) {
        self.account.inc(stats::MESSAGES_SENT);
        trace::message(self.serial, true, len, bulk_len);
    }

    #[cold]
    fn count_refusal(&self, why: ProtoError) {
        self.account
            .add(stats::SENDS_BLOCKED, (why == ProtoError::Again).into());
    }

    /// The short way for a small message: if its queue is idle, the caller posts it.
    pub(crate) fn send(self: ArcBorrow<'_, Self>, data: &[u8]) -> Result {
        let mut state = self.state.lock();
        if let Err(why) = state.proto.send(data) {
            self.count_refusal(why);
            self.unlock_and_dispatch(state);
            return Err(why.into());
        }
        self.count_sent(data.len(), 0);
        let wakes = state.proto.poll_wakes();
        self.wake(&mut state, wakes);
        let Some(pending) = PendingSchedule::take(self, &mut state) else {
            return Ok(());
        };
        // Callbacks that have sent twice are likely to go on, and their messages are better packed.
        let may_wait = pending.request.urgency == Urgency::Packed && pending.rest.is_none();
        let is_packed = replace(&mut state.has_sent, true) && may_wait && self.work.is_current();
        drop(state);
        match is_packed {
            true => pending
                .queue
                .as_arc_borrow()
                .schedule_later(pending.request),
            false => pending.dispatch(),
        }
        Ok(())
    }

    /// Starts an operation. A `timeout_ms` of 0 is never.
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
        let (len, bulk_len) = (op.data.len(), op.bulk.len());
        op.started_ns = cpu::clock_ns();
        self.update(|state| {
            let result = state.proto.submit(action, op, deadline);
            match action {
                OpAction::Read { .. } | OpAction::Write { .. } => result.map_err(Error::from),
                _ => result
                    .map(|()| self.count_sent(len, bulk_len))
                    .inspect_err(|&why| self.count_refusal(why))
                    .map_err(Error::from),
            }
        })
    }

    pub(crate) fn cancel(self: ArcBorrow<'_, Self>, token: usize) -> Result {
        let found = self.update(|state| state.proto.cancel(|op| op.token == token));
        found.then_some(()).ok_or(ENOENT)
    }

    pub(crate) fn resume(self: ArcBorrow<'_, Self>) {
        self.update(|state| state.proto.resume());
    }

    /// Has the lane on which it sends replaced.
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
        self.update(|state| match &state.session {
            Some(inbox) if !inbox.info.is_coherent.load(Relaxed) => Err(EOPNOTSUPP),
            _ => Ok(state.proto.export(key, memory, access)?),
        })?;
        Ok(key)
    }

    /// Ends a region, and waits until the peer cannot touch it.
    pub(crate) fn revoke(self: ArcBorrow<'_, Self>, key: u64) -> Result {
        let this = Arc::<Self>::from(self);
        let result = self.update(|state| state.proto.revoke(key));
        wait::until(&this.state, || !this.state.lock().proto.is_lent(key));
        Ok(result?)
    }

    /// Closes the channel, and waits for its last callback unless the caller is a callback.
    pub(crate) fn close(self: ArcBorrow<'_, Self>) {
        let this = Arc::<Self>::from(self);
        self.start_closing();
        if !this.client.workqueues().work_items().contains_current() {
            wait::until(&this.closed, || this.closed.load(Acquire));
        }
    }

    pub(in crate::msg) fn start_closing(self: ArcBorrow<'_, Self>) {
        self.update(|state| state.proto.close());
    }
}
