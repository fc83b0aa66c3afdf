// SPDX-License-Identifier: GPL-2.0

//! When a queue's work item polls in place of interrupts.
//!
//! Polling saves the wake-up of a thread: that of a callback that may sleep, or the work item's own
//! on a device that has no interrupts. So it starts only after such a wake-up, if the CPU is left
//! idle and completions come densely, or else if the mode is busy.

use super::{
    completions::{BatchResult, PollContext, ReceiveState},
    EndReason, Queue, QueueOwner,
};
use crate::{
    msg::poll_policy::{PollMode, Poller},
    os::{
        cpu::{self, Contention, NoSoftirq},
        work::Kick,
    },
    settings, stats,
};
use core::mem::take;
use kernel::sync::{atomic::Relaxed, ArcBorrow};

/// The longest that a queue keeps other modules' work items off its CPU by polling.
const SLICE_NS: u64 = 200_000;
/// Batches, and turns of the session, after which other work gets its turn on this CPU.
const BUDGET: usize = 16;

fn limit_ns() -> u64 {
    u64::from(settings::POLL_US.get()) * 1000
}

/// What a queue has learnt of its completions, and where it polls.
pub(super) struct PollState {
    poller: Poller,
    /// When the interrupt came that has ended the latest idle spell.
    interrupted_at: Option<u64>,
    numa_node: i32,
    /// The place of `cpu`, counted from the device. It starts as the completion vector.
    cpu_index: u32,
    cpu: u32,
}

impl PollState {
    pub(super) fn new(numa_node: i32, vector: u32) -> Self {
        Self {
            poller: Poller::default(),
            interrupted_at: None,
            numa_node,
            cpu_index: vector,
            cpu: cpu::near(numa_node, vector),
        }
    }

    /// The softirq is running. The clock is read only after an idle spell.
    pub(super) fn on_interrupt(&mut self) {
        if self.poller.is_idle() {
            match self.interrupted_at.take() {
                None => self.interrupted_at = Some(cpu::clock_ns()),
                // The CPU has been busy since, so there is no wake-up to time.
                Some(at) => _ = self.poller.on_completion(at, limit_ns()),
            }
        }
    }

    /// The device has woken the work item, `at` that time.
    fn on_wake_up(&mut self, at: u64) {
        self.poller.on_wake_up(at, cpu::clock_ns(), limit_ns());
        self.interrupted_at = self.poller.is_idle().then_some(at);
    }

    /// There is nothing to do. Returns whether to poll.
    fn should_poll(&mut self, mode: PollMode, now: u64) -> bool {
        let limit = limit_ns();
        if let Some(at) = self.interrupted_at.take() {
            self.poller.on_wake_up(at, now, limit);
            self.poller.on_completion(at, limit);
        }
        self.poller.should_poll(mode, now, limit)
    }

    /// The work item has found completions.
    fn on_completions(&mut self) {
        if self.poller.is_idle() {
            let at = self.interrupted_at.take().unwrap_or_else(cpu::clock_ns);
            stats::POLL_HITS.add(self.poller.on_completion(at, limit_ns()).into());
        }
    }

    fn on_contention(&mut self, keeps_cpu: bool) {
        if self.poller.on_contention() && !keeps_cpu {
            self.cpu_index = self.cpu_index.wrapping_add(1);
            self.cpu = cpu::near(self.numa_node, self.cpu_index);
        }
    }
}

/// What the work item does after a round of polling.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AfterPoll {
    /// It returns, and interrupts take over.
    Sleep,
    Poll,
    /// It runs again after other work items.
    Yield,
    /// The same, with completions left.
    Continue,
}

impl Queue {
    pub(super) fn start_polling_if_dense(self: ArcBorrow<'_, Self>) {
        let mode = self.session.poll_mode();
        if mode == PollMode::Interrupt {
            return;
        }
        let _no_softirq = NoSoftirq::enter();
        // Whoever has the lock is polling already.
        let Some(mut receiving) = self.receiving.try_lock() else {
            return;
        };
        if receiving.context == PollContext::Softirq
            && receiving.poll_state.should_poll(mode, cpu::clock_ns())
        {
            receiving.context = PollContext::Polling;
            self.work.prefer(Some(receiving.poll_state.cpu));
            self.kick();
        }
    }

    /// Takes completions in the work item, and lets the session have the chunks that are its own.
    ///
    /// `slice_ends` starts as nothing, and is kept from round to round.
    pub(super) fn poll_in_thread(
        self: ArcBorrow<'_, Self>,
        owner: &dyn QueueOwner,
        mut is_called: bool,
        slice_ends: &mut Option<u64>,
    ) -> Result<AfterPoll, EndReason> {
        for _ in 0..BUDGET {
            let no_softirq = NoSoftirq::enter();
            let mut guard = self.receiving.lock();
            let receiving = &mut *guard;
            if receiving.context == PollContext::Softirq {
                receiving.context = self.take_over(&mut receiving.poll_state);
            }
            if let Some(end_reason) = receiving.end_reason.take() {
                return Err(end_reason);
            }
            let Some(receiver) = receiving.half.as_deref_mut() else {
                return Ok(AfterPoll::Sleep);
            };
            let batch =
                self.process_batch(receiver, &mut receiving.cursor, take(&mut is_called))?;
            if batch != BatchResult::Empty {
                receiving.poll_state.on_completions();
            }
            match batch {
                BatchResult::Full => {}
                BatchResult::Empty | BatchResult::Last => {
                    return Ok(self.on_cq_empty(receiving, slice_ends))
                }
                BatchResult::Paused => {
                    let (half, mut cursor) = (receiving.half.take(), receiving.cursor);
                    drop(guard);
                    drop(no_softirq);
                    let frame = half.as_ref().map(|it| it.frame()).unwrap_or_default();
                    let result = owner.handle_frame(frame, &mut cursor);
                    let _no_softirq = NoSoftirq::enter();
                    let mut receiving = self.receiving.lock();
                    (receiving.half, receiving.cursor) = (half, cursor);
                    result.map_err(EndReason::Violation)?;
                }
            }
        }
        Ok(AfterPoll::Continue)
    }

    /// The work item has found the queue armed. If the device has woken it, polling may save the
    /// next wake-up.
    fn take_over(&self, poll_state: &mut PollState) -> PollContext {
        match self.woken_at.xchg(0, Relaxed) {
            0 => PollContext::Thread,
            at => {
                poll_state.on_wake_up(at);
                PollContext::Polling
            }
        }
    }

    /// The completion queue seems to be empty.
    fn on_cq_empty(&self, receiving: &mut ReceiveState, slice_ends: &mut Option<u64>) -> AfterPoll {
        let (mode, poll_state) = (self.session.poll_mode(), &mut receiving.poll_state);
        if receiving.context == PollContext::Polling || mode == PollMode::Busy {
            let now = cpu::clock_ns();
            if poll_state.should_poll(mode, now) {
                self.work.prefer(Some(poll_state.cpu));
                match cpu::contention(self.work.position()) {
                    Contention::None if now < *slice_ends.get_or_insert(now + SLICE_NS) => {
                        return AfterPoll::Poll;
                    }
                    Contention::None | Contention::Work => return AfterPoll::Yield,
                    Contention::Task => poll_state.on_contention(self.is_pinned.load(Relaxed)),
                }
            }
            // The next wake-up should come where the queue can poll, and not beside its rival.
            let will_poll = mode == PollMode::Busy
                || (mode == PollMode::Adaptive && poll_state.poller.is_dense());
            self.work.prefer(will_poll.then_some(poll_state.cpu));
        }
        if receiving.half.as_mut().is_some_and(|it| it.arm()) {
            return AfterPoll::Continue;
        }
        receiving.context = PollContext::Softirq;
        AfterPoll::Sleep
    }
}
