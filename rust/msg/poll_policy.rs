// SPDX-License-Identifier: GPL-2.0

//! The polling policy: whether a queue that has run out of work polls its CQ, or arms the CQ and
//! sleeps.
//!
//! A *gap* is the time from a queue's running out of work to its next completion. Polling through
//! a gap saves the wake-up of a thread, but uses the CPU for the whole gap. [`PollMode::Adaptive`]
//! therefore follows three rules:
//!
//! 1. The queue measures its wake-up latency. It polls for at most [`WAKE_UPS_PER_POLL`] times
//!    that latency, and for at most the `poll_us` setting. This is the *poll time*.
//! 2. The queue polls in a gap only if the previous gap was within the poll time. Completions are
//!    then called *dense*.
//! 3. A *miss* is a poll time that passes with no completion. After successive misses, the queue
//!    sleeps through 0, 1, 3, 7 and at most [`BACKOFF_MAX`] gaps. A *hit*, which is a completion
//!    that polling found, halves that back-off.
//!
//! In every mode, a queue stops polling as soon as a task wants its CPU, because that task may be
//! the one to produce the completion. If such *contention* is more frequent than hits, the queue
//! moves to the next CPU. Each move doubles the contention that the next move needs, since all
//! CPUs may be busy.
//!
//! This file imports nothing, so that `rust/user/proto/tests/poll_policy.rs` can run its tests on
//! the host. `queue/polling.rs` applies the policy.

/// The most gaps that a queue sleeps through after a miss.
const BACKOFF_MAX: u8 = 63;
/// The poll time as a multiple of the wake-up latency. Unlike a fixed time, this suits both fast
/// and slow machines.
const WAKE_UPS_PER_POLL: u64 = 16;
/// After this many moves to another CPU, the contention that a move needs stops doubling.
const MOVES_MAX: u8 = 9;

/// How a queue waits for completions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PollMode {
    /// Never polls.
    Interrupt,
    /// Polls while completions are dense.
    #[default]
    Adaptive,
    /// Polls whenever the CPU has nothing else to do.
    Busy,
}

impl PollMode {
    /// The mode's value in the `poll_mode` setting.
    pub(super) fn code(self) -> u32 {
        match self {
            Self::Adaptive => 0,
            Self::Interrupt => 1,
            Self::Busy => 2,
        }
    }

    /// The inverse of [`Self::code`].
    pub(super) fn from_code(code: u32) -> Self {
        match code {
            1 => Self::Interrupt,
            2 => Self::Busy,
            _ => Self::Adaptive,
        }
    }
}

/// Counts a session's channels by the [`PollMode`] that their clients ask for. The session keeps it
/// under its lock.
#[derive(Default)]
pub(super) struct PollHints {
    /// Indexed by [`PollMode::code`].
    counts: [u32; 3],
}

impl PollHints {
    pub(super) fn add(&mut self, hint: PollMode) {
        self.counts[hint.code() as usize] += 1;
    }

    pub(super) fn remove(&mut self, hint: PollMode) {
        self.counts[hint.code() as usize] -= 1;
    }

    /// The hint that asks for the most polling, or the default if there is no channel.
    pub(super) fn strongest(&self) -> PollMode {
        let in_use = (0..).zip(self.counts).filter(|&(_, count)| count > 0);
        let hints = in_use.map(|(code, _)| PollMode::from_code(code));
        hints.max().unwrap_or_default()
    }
}

/// The policy's state for one queue. Times are in nanoseconds, and `limit` is always `poll_us` in
/// that unit.
#[derive(Default)]
pub(super) struct PollPolicy {
    /// When the current gap began.
    idle_since: Option<u64>,
    is_polling: bool,
    /// The latest gap was within the poll time.
    is_dense: bool,
    /// The gaps that the queue still has to sleep through.
    gaps_to_skip: u8,
    /// The value that `gaps_to_skip` gets at the next miss.
    backoff: u8,
    /// The wake-up latency: a moving average of the time from an interrupt to the woken thread.
    latency: u64,
    /// How often the queue has yielded to a task since its last move, less its hits.
    contention: u16,
    moves: u8,
}

impl PollPolicy {
    /// Whether a gap has begun, and [`Self::handle_completion`] has not yet ended it.
    pub(super) fn is_idle(&self) -> bool {
        self.idle_since.is_some()
    }

    pub(super) fn is_dense(&self) -> bool {
        self.is_dense
    }

    /// Takes a sample of the wake-up latency, unless the interrupt did not end a sleep.
    pub(super) fn handle_wake_up(&mut self, interrupted_at: u64, now: u64, limit: u64) {
        if self.is_polling || self.idle_since.is_none_or(|since| interrupted_at < since) {
            return;
        }
        let sample = now.saturating_sub(interrupted_at).min(limit);
        self.latency = match self.latency {
            0 => sample,
            mean => mean - mean / 8 + sample / 8,
        };
    }

    fn poll_time(&self, limit: u64) -> u64 {
        self.latency.saturating_mul(WAKE_UPS_PER_POLL).min(limit)
    }

    /// A completion has ended the gap. Returns whether it was a hit.
    pub(super) fn handle_completion(&mut self, now: u64, limit: u64) -> bool {
        if let Some(since) = self.idle_since.take() {
            self.is_dense = now.saturating_sub(since) <= self.poll_time(limit);
        }
        let is_hit = core::mem::take(&mut self.is_polling);
        if is_hit {
            self.backoff /= 2;
            self.contention = self.contention.saturating_sub(1);
        }
        is_hit
    }

    /// The queue has no work, which begins or continues a gap. Returns whether to poll.
    pub(super) fn should_poll(&mut self, mode: PollMode, now: u64, limit: u64) -> bool {
        if self.idle_since.is_none() {
            self.is_polling = self.is_dense && self.gaps_to_skip == 0;
            self.gaps_to_skip = self.gaps_to_skip.saturating_sub(1);
        }
        let gap = now.saturating_sub(*self.idle_since.get_or_insert(now));
        match mode {
            PollMode::Interrupt => self.is_polling = false,
            PollMode::Busy => self.is_polling = true,
            PollMode::Adaptive if gap > self.poll_time(limit) => self.handle_miss(),
            PollMode::Adaptive => {}
        }
        self.is_polling
    }

    /// A task wants the CPU, which stops the polling. Returns whether to move to another CPU.
    pub(super) fn handle_contention(&mut self) -> bool {
        self.is_polling = false;
        self.contention += 1;
        let should_move = self.contention >= 2 << self.moves;
        if should_move {
            self.contention = 0;
            self.moves = (self.moves + 1).min(MOVES_MAX);
        }
        should_move
    }

    /// The poll time has passed. That is a miss only if the queue was polling.
    fn handle_miss(&mut self) {
        if core::mem::take(&mut self.is_polling) {
            self.gaps_to_skip = self.backoff;
            self.backoff = (2 * self.backoff + 1).min(BACKOFF_MAX);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = 100;

    fn play(mode: PollMode, gaps: impl Iterator<Item = u64>) -> (u64, u32) {
        play_with_latency(10, mode, gaps)
    }

    /// Runs a queue through `gaps`. Returns the time spent polling, and the number of hits.
    fn play_with_latency(
        latency: u64,
        mode: PollMode,
        gaps: impl Iterator<Item = u64>,
    ) -> (u64, u32) {
        let (mut policy, mut now, mut spent, mut hits) = (PollPolicy::default(), 0, 0, 0);
        for gap in gaps {
            let waited = (now..now + gap).take_while(|&at| policy.should_poll(mode, at, LIMIT));
            spent += waited.count() as u64;
            now += gap;
            policy.handle_wake_up(now - latency, now, LIMIT);
            hits += u32::from(policy.handle_completion(now, LIMIT));
        }
        (spent, hits)
    }

    fn every(gap: u64) -> impl Iterator<Item = u64> {
        core::iter::repeat_n(gap, 1000)
    }

    #[test]
    fn the_channel_that_asks_for_the_most_polling_decides() {
        let mut hints = PollHints::default();
        for hint in [PollMode::Interrupt, PollMode::Adaptive, PollMode::Busy] {
            hints.add(hint);
            assert_eq!(hints.strongest(), hint);
        }
        for (removed, left) in [
            (PollMode::Busy, PollMode::Adaptive),
            (PollMode::Adaptive, PollMode::Interrupt),
            (PollMode::Interrupt, PollMode::default()),
        ] {
            hints.remove(removed);
            assert_eq!(hints.strongest(), left);
        }
    }

    #[test]
    fn only_dense_completions_are_polled_for() {
        assert_eq!(play(PollMode::Adaptive, every(50)), (999 * 50, 999));
        assert_eq!(play(PollMode::Adaptive, every(500)), (0, 0));
    }

    #[test]
    fn where_a_wake_up_is_cheap_only_short_waits_are_polled_through() {
        assert_eq!(play_with_latency(2, PollMode::Adaptive, every(32)).1, 999);
        assert_eq!(play_with_latency(2, PollMode::Adaptive, every(33)), (0, 0));
    }

    #[test]
    fn a_queue_with_contention_on_every_cpu_moves_ever_less_often() {
        let mut policy = PollPolicy::default();
        let moves = (1..=4096).filter(|_| policy.handle_contention());
        assert!(moves.eq([2, 6, 14, 30, 62, 126, 254, 510, 1022, 2046, 3070, 4094]));
    }

    #[test]
    fn a_queue_stays_where_polling_pays() {
        let mut policy = PollPolicy::default();
        for now in 0..1000 {
            assert!(policy.should_poll(PollMode::Busy, now, LIMIT) && !policy.handle_contention());
            assert!(
                policy.should_poll(PollMode::Busy, now, LIMIT)
                    && policy.handle_completion(now, LIMIT)
            );
        }
    }

    #[test]
    fn the_fixed_modes_do_not_adapt() {
        assert_eq!(play(PollMode::Interrupt, every(50)), (0, 0));
        assert_eq!(play(PollMode::Busy, every(500)), (1000 * 500, 1000));
    }

    #[test]
    fn misses_back_off_and_hits_recover() {
        let misleading = || [10, 500].into_iter().cycle().take(1000);
        let (spent, hits) = play(PollMode::Adaptive, misleading());
        assert!(hits == 0 && spent < 25 * LIMIT, "{spent}");
        let (_, hits) = play(PollMode::Adaptive, misleading().chain(every(50)));
        assert!(hits >= 999 - u32::from(BACKOFF_MAX));
    }
}
