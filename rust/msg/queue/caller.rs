// SPDX-License-Identifier: GPL-2.0

//! Polling in a client's own thread, for `ferry_poll()`.
//!
//! The thread takes completions whenever the softirq would, and under the same lock, so on an
//! adapter the two simply race.
//!
//! rxe and siw have no softirq, and wake the queue's work item instead. That wake-up is what
//! polling has to save, so one thread at a time takes the notifications in the work item's place.
//! These devices also need the CPU themselves, so when its CPU is wanted that thread gives way
//! once, and after that sleeps until a notification. It may then wait long for a CPU, so the work
//! item still runs, a jiffy later.

use super::{
    completions::{BatchResult, PollContext},
    polling::limit_ns,
    Queue,
};
use crate::{
    msg::poll_policy::PollMode,
    os::{
        cpu::{self, NoSoftirq},
        task, wait,
        work::Kick,
    },
    stats,
};
use core::mem::replace;
use kernel::{
    processor::cpu_relax,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        ArcBorrow,
    },
};

const FREE: u32 = 0;
const HELD: u32 = 1;
/// The CQ has notified the holder, and so is no longer armed.
const NOTIFIED: u32 = 2;

/// The right to be notified in place of a queue's work item.
pub(super) struct CallerSlot {
    state: Atomic<u32>,
    /// The device has notified from a task, so a task has to run before any completion can come.
    is_device_a_task: Atomic<bool>,
}

impl Default for CallerSlot {
    fn default() -> Self {
        Self {
            state: Atomic::new(FREE),
            is_device_a_task: Atomic::new(false),
        }
    }
}

impl CallerSlot {
    /// The device wants a thread. Returns whether a polling thread will take the completion.
    pub(super) fn take_notification(&self) -> bool {
        self.is_device_a_task.store(true, Relaxed);
        let is_held = self.state.load(Relaxed) != FREE
            && self.state.cmpxchg(HELD, NOTIFIED, Full) != Err(FREE);
        if is_held {
            wait::wake(self);
        }
        is_held
    }
}

impl Queue {
    /// Handles a batch, unless another context is the poller.
    fn poll_once(self: ArcBorrow<'_, Self>) {
        let _no_softirq = NoSoftirq::enter();
        let Some(mut guard) = self.receiving.try_lock() else {
            return;
        };
        let receiving = &mut *guard;
        let (PollContext::Softirq, Some(receiver)) =
            (receiving.context, receiving.receiver.as_deref_mut())
        else {
            return;
        };
        match self.process_batch(receiver, &mut receiving.cursor, false) {
            Ok(BatchResult::Empty) => return,
            Ok(BatchResult::Full | BatchResult::Last) => return stats::POLL_HITS.add(1),
            Ok(BatchResult::NeedsSession) => {}
            Err(end_reason) => receiving.end_reason = Some(end_reason),
        }
        receiving.context = PollContext::Thread;
        self.kick();
    }

    /// Arms the CQ, and returns whether a completion was missed. A work item that is the poller
    /// arms the CQ itself.
    fn rearm(&self) -> bool {
        let _no_softirq = NoSoftirq::enter();
        let receiving = &mut *self.receiving.lock();
        let is_ours = receiving.context == PollContext::Softirq;
        is_ours
            && receiving
                .receiver
                .as_mut()
                .is_some_and(|receiver| receiver.arm())
    }

    /// For the slot's holder. The client wakes the thread if another context ends its wait.
    fn sleep_until_notified(&self, done: &mut dyn FnMut() -> bool) {
        let state = &self.caller.state;
        if state.xchg(HELD, Full) == NOTIFIED && self.rearm() {
            // Arming has raced with a completion, so the CQ may not notify again.
            state.store(NOTIFIED, Relaxed);
            return;
        }
        wait::briefly(&self.caller, || state.load(Relaxed) == NOTIFIED || done());
    }

    pub(super) fn poll_until(
        self: ArcBorrow<'_, Self>,
        max_us: u32,
        done: &mut dyn FnMut() -> bool,
    ) -> bool {
        if self.session.poll_mode() == PollMode::Interrupt {
            return false;
        }
        let end_ns = cpu::clock_ns() + limit_ns().min(u64::from(max_us) * 1000);
        let holds_slot = self.caller.state.cmpxchg(FREE, HELD, Full).is_ok();
        let mut has_yielded = false;
        let is_done = loop {
            self.poll_once();
            if done() {
                break true;
            }
            if cpu::clock_ns() > end_ns || task::has_signal() {
                break false;
            }
            if !cpu::is_wanted() {
                cpu_relax();
            } else if !holds_slot || !self.caller.is_device_a_task.load(Relaxed) {
                break false;
            } else if replace(&mut has_yielded, true) {
                self.sleep_until_notified(done);
            } else {
                // After a send, the task that wants the CPU is usually the device, and is brief.
                task::yield_cpu();
            }
        };
        if holds_slot && self.caller.state.xchg(FREE, Full) == NOTIFIED && self.rearm() {
            self.kick();
        }
        is_done
    }
}
