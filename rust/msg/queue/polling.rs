// SPDX-License-Identifier: GPL-2.0

//! Polling in a queue's work item, and the change between polling and interrupts.
//!
//! [`poll_policy`](crate::msg::poll_policy) explains when a queue polls. This file feeds the policy
//! with times, and carries out its decisions.
//!
//! Polling saves the wake-up of a thread, so in adaptive mode the policy is consulted only after
//! such a wake-up. There are two kinds:
//!
//! - A channel's work item was woken for a callback that may sleep. When that item has finished, it
//!   calls [`Queue::start_polling_if_dense`].
//! - The queue's own work item was woken by a device that has no interrupts, such as rxe or siw.
//!
//! In busy mode, the softirq hands over to the work item once it has emptied the CQ.

use super::{
    completions::{BatchResult, PollContext, ReceiveState},
    EndReason, Queue, QueueOwner,
};
use crate::{
    msg::poll_policy::{PollMode, PollPolicy},
    os::{
        cpu::{self, Contention, NoSoftirq},
        work::Kick,
    },
    settings, stats,
};
use core::mem::take;
use kernel::sync::{atomic::Relaxed, ArcBorrow};

/// The longest time for which a polling queue keeps other modules' work items off its CPU.
const SLICE_NS: u64 = 200_000;
/// The most batches to handle before other work items get their turn on this CPU.
const BUDGET: usize = 16;

/// The `poll_us` setting: the longest that adaptive mode polls for one completion.
pub(super) fn limit_ns() -> u64 {
    u64::from(settings::POLL_US.get()) * 1000
}

/// A queue's polling policy, and the CPU on which the queue polls. `Queue::receiving` guards it.
pub(super) struct PollState {
    policy: PollPolicy,
    /// The time of the interrupt that ended the latest gap, until the policy has been told of it.
    interrupted_at: Option<u64>,
    numa_node: i32,
    /// The index of `cpu` in the order of distance from the device. It starts as the completion
    /// vector.
    cpu_index: u32,
    cpu: u32,
}

impl PollState {
    pub(super) fn new(numa_node: i32, vector: u32) -> Self {
        Self {
            policy: PollPolicy::default(),
            interrupted_at: None,
            numa_node,
            cpu_index: vector,
            cpu: cpu::near(numa_node, vector),
        }
    }

    /// The softirq is running. To keep it fast, the clock is read only at the end of a gap.
    pub(super) fn handle_interrupt(&mut self) {
        if self.policy.is_idle() {
            match self.interrupted_at.take() {
                None => self.interrupted_at = Some(cpu::clock_ns()),
                // No thread has gone idle since the last interrupt, so there is no wake-up to time.
                Some(at) => _ = self.policy.handle_completion(at, limit_ns()),
            }
        }
    }

    /// The work item is running, after the device woke it at the time `at`.
    fn handle_wake_up(&mut self, at: u64) {
        self.policy.handle_wake_up(at, cpu::clock_ns(), limit_ns());
        self.interrupted_at = self.policy.is_idle().then_some(at);
    }

    /// The queue has run out of work. Returns whether to poll.
    fn should_poll(&mut self, mode: PollMode, now: u64) -> bool {
        let limit = limit_ns();
        if let Some(at) = self.interrupted_at.take() {
            self.policy.handle_wake_up(at, now, limit);
            self.policy.handle_completion(at, limit);
        }
        self.policy.should_poll(mode, now, limit)
    }

    /// The work item has found completions.
    fn handle_completions(&mut self) {
        if self.policy.is_idle() {
            let at = self.interrupted_at.take().unwrap_or_else(cpu::clock_ns);
            stats::POLL_HITS.add(self.policy.handle_completion(at, limit_ns()).into());
        }
    }

    /// A task wants the CPU. If that keeps happening, the queue moves to the next CPU.
    fn handle_contention(&mut self, is_pinned: bool) {
        if self.policy.handle_contention() && !is_pinned {
            self.cpu_index = self.cpu_index.wrapping_add(1);
            self.cpu = cpu::near(self.numa_node, self.cpu_index);
        }
    }
}

/// What the work item does after a round of polling.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AfterPoll {
    /// Returns. The CQ is armed, and the softirq takes the next completion.
    Sleep,
    /// Polls again in the same run.
    Poll,
    /// Requeues itself, so that other work items can run. The CQ was empty.
    Yield,
    /// Requeues itself, with completions possibly left in the CQ.
    Continue,
}

impl Queue {
    /// Hands the queue from the softirq to the work item, if the policy advises polling. Process
    /// context.
    pub(super) fn start_polling_if_dense(self: ArcBorrow<'_, Self>) {
        let mode = self.session.poll_mode();
        if mode == PollMode::Interrupt {
            return;
        }
        let _no_softirq = NoSoftirq::enter();
        // If the lock is held, a poller is already active.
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

    /// One round of polling in the work item: takes completions until the CQ is empty or [`BUDGET`]
    /// is spent. A frame that needs the session is passed to `owner`.
    ///
    /// `has_work` is as for [`Self::process_batch`]. `slice_end` starts as `None` in each run of
    /// the work item, and is kept from round to round.
    pub(super) fn poll_in_thread(
        self: ArcBorrow<'_, Self>,
        owner: &dyn QueueOwner,
        mut has_work: bool,
        slice_end: &mut Option<u64>,
    ) -> Result<AfterPoll, EndReason> {
        for _ in 0..BUDGET {
            let no_softirq = NoSoftirq::enter();
            let mut guard = self.receiving.lock();
            let receiving = &mut *guard;
            if receiving.context == PollContext::Softirq {
                receiving.context = self.take_over_from_softirq(&mut receiving.poll_state);
            }
            if let Some(end_reason) = receiving.end_reason.take() {
                return Err(end_reason);
            }
            let Some(receiver) = receiving.receiver.as_deref_mut() else {
                return Ok(AfterPoll::Sleep);
            };
            let batch = self.process_batch(receiver, &mut receiving.cursor, take(&mut has_work))?;
            if batch != BatchResult::Empty {
                receiving.poll_state.handle_completions();
            }
            match batch {
                BatchResult::Full => {}
                BatchResult::Empty | BatchResult::Last => {
                    return Ok(self.poll_again_or_arm(receiving, slice_end))
                }
                BatchResult::NeedsSession => {
                    // The session takes a mutex, so the frame is read without the spinlock. The
                    // softirq stays away meanwhile, since `context` is not `Softirq`.
                    let receiver = receiving.receiver.take();
                    let mut cursor = receiving.cursor;
                    drop(guard);
                    drop(no_softirq);
                    let frame = receiver
                        .as_ref()
                        .map(|receiver| receiver.frame())
                        .unwrap_or_default();
                    let result = owner.handle_frame(frame, &mut cursor);
                    let _no_softirq = NoSoftirq::enter();
                    let mut receiving = self.receiving.lock();
                    receiving.receiver = receiver;
                    receiving.cursor = cursor;
                    result.map_err(EndReason::Violation)?;
                }
            }
        }
        Ok(AfterPoll::Continue)
    }

    /// Chooses the context for a work item that has found the CQ armed. If the device woke the work
    /// item, polling may save the next wake-up.
    fn take_over_from_softirq(&self, poll_state: &mut PollState) -> PollContext {
        match self.woken_at.xchg(0, Relaxed) {
            0 => PollContext::Thread,
            at => {
                poll_state.handle_wake_up(at);
                PollContext::Polling
            }
        }
    }

    /// The CQ seems to be empty. Either goes on polling, or arms the CQ for the softirq.
    fn poll_again_or_arm(
        &self,
        receiving: &mut ReceiveState,
        slice_end: &mut Option<u64>,
    ) -> AfterPoll {
        let mode = self.session.poll_mode();
        let poll_state = &mut receiving.poll_state;
        if receiving.context == PollContext::Polling || mode == PollMode::Busy {
            let now = cpu::clock_ns();
            if poll_state.should_poll(mode, now) {
                self.work.prefer(Some(poll_state.cpu));
                match cpu::contention(self.work.position()) {
                    Contention::None if now < *slice_end.get_or_insert(now + SLICE_NS) => {
                        return AfterPoll::Poll;
                    }
                    Contention::None | Contention::Work => return AfterPoll::Yield,
                    Contention::Task => poll_state.handle_contention(self.is_pinned.load(Relaxed)),
                }
            }
            // A queue that is likely to poll again wakes on its polling CPU, which contention may
            // just have changed. Any other queue wakes on the CPU that kicks it.
            let will_poll = mode == PollMode::Busy
                || (mode == PollMode::Adaptive && poll_state.policy.is_dense());
            self.work.prefer(will_poll.then_some(poll_state.cpu));
        }
        if receiving
            .receiver
            .as_mut()
            .is_some_and(|receiver| receiver.arm())
        {
            return AfterPoll::Continue;
        }
        receiving.context = PollContext::Softirq;
        AfterPoll::Sleep
    }
}
