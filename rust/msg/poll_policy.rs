// SPDX-License-Identifier: GPL-2.0

//! Whether a queue that has run out of work polls for more, or sleeps until an interrupt.
//!
//! This file imports nothing, so that `rust/user/proto/tests/poll_policy.rs` can run its tests on
//! the host.

/// The most idle spells that are slept through after polling has been in vain.
const PENALTY_MAX: u8 = 63;
/// A queue polls for at most the time of this many wake-ups. That suits a fast machine and a slow
/// one alike, which no fixed time does.
const WAKE_UPS_PER_POLL: u64 = 16;
/// A queue tries another CPU once it has given way twice more than it has found a completion. Each
/// move doubles that, this many times at most, since every CPU may be crowded.
const MOVES_COUNTED: u8 = 9;

/// How a queue waits for completions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PollMode {
    /// It never polls.
    Interrupt,
    /// It polls while completions come densely.
    #[default]
    Adaptive,
    /// It polls whenever its CPU has nothing else to do.
    Busy,
}

impl PollMode {
    /// Its value in the `poll_mode` setting.
    pub(super) fn code(self) -> u32 {
        match self {
            Self::Adaptive => 0,
            Self::Interrupt => 1,
            Self::Busy => 2,
        }
    }

    /// The reverse.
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

/// What a queue has learnt of its completions. Times are in nanoseconds.
#[derive(Default)]
pub(super) struct Poller {
    /// When the present idle spell began.
    idle_since: Option<u64>,
    is_polling: bool,
    /// The latest spell was short enough to have been polled through.
    is_dense: bool,
    /// Spells to sleep through, and how many it will be after the next miss.
    skip: u8,
    penalty: u8,
    /// The mean time from an interrupt to the queue's running.
    wake_up: u64,
    /// Spells in which it gave way, less those in which polling paid.
    crowding: u16,
    moves: u8,
}

impl Poller {
    /// Whether [`Self::on_completion`] has anything to learn.
    pub(super) fn is_idle(&self) -> bool {
        self.idle_since.is_some()
    }

    /// Whether the latest idle spell was short enough to have been polled through.
    pub(super) fn is_dense(&self) -> bool {
        self.is_dense
    }

    /// The latest interrupt was at `interrupted_at`, and the queue is running.
    pub(super) fn on_wake_up(&mut self, interrupted_at: u64, now: u64, limit: u64) {
        if self.is_polling || self.idle_since.is_none_or(|since| interrupted_at < since) {
            return;
        }
        let taken = now.saturating_sub(interrupted_at).min(limit);
        self.wake_up = match self.wake_up {
            0 => taken,
            mean => mean - mean / 8 + taken / 8,
        };
    }

    fn poll_time_max(&self, limit: u64) -> u64 {
        self.wake_up.saturating_mul(WAKE_UPS_PER_POLL).min(limit)
    }

    /// A completion has come. Returns whether polling found it.
    pub(super) fn on_completion(&mut self, now: u64, limit: u64) -> bool {
        if let Some(since) = self.idle_since.take() {
            self.is_dense = now.saturating_sub(since) <= self.poll_time_max(limit);
        }
        let is_hit = core::mem::take(&mut self.is_polling);
        if is_hit {
            self.penalty /= 2;
            self.crowding = self.crowding.saturating_sub(1);
        }
        is_hit
    }

    /// There is nothing to do. Returns whether to poll on, for `limit` at most if adaptive.
    pub(super) fn should_poll(&mut self, mode: PollMode, now: u64, limit: u64) -> bool {
        let since = self.idle_since.unwrap_or(now);
        if self.idle_since.replace(since).is_none() {
            self.is_polling = self.is_dense && self.skip == 0;
            self.skip = self.skip.saturating_sub(1);
        }
        match mode {
            PollMode::Interrupt => self.is_polling = false,
            PollMode::Busy => self.is_polling = true,
            PollMode::Adaptive if now.saturating_sub(since) > self.poll_time_max(limit) => {
                self.give_up()
            }
            PollMode::Adaptive => {}
        }
        self.is_polling
    }

    /// A task wants the CPU. Returns whether that is so common that the queue should try another.
    pub(super) fn on_contention(&mut self) -> bool {
        self.is_polling = false;
        self.crowding += 1;
        let is_crowded = self.crowding >= 2 << self.moves;
        if is_crowded {
            self.crowding = 0;
            self.moves = (self.moves + 1).min(MOVES_COUNTED);
        }
        is_crowded
    }

    /// Polling has found nothing in time.
    fn give_up(&mut self) {
        if core::mem::take(&mut self.is_polling) {
            self.skip = self.penalty;
            self.penalty = (2 * self.penalty + 1).min(PENALTY_MAX);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = 100;

    fn play(mode: PollMode, gaps: impl Iterator<Item = u64>) -> (u64, u32) {
        play_with_wake_up(10, mode, gaps)
    }

    /// Returns the time spent polling, and the completions that it found.
    fn play_with_wake_up(
        wake_up: u64,
        mode: PollMode,
        gaps: impl Iterator<Item = u64>,
    ) -> (u64, u32) {
        let (mut poller, mut now, mut spent, mut hits) = (Poller::default(), 0, 0, 0);
        for gap in gaps {
            let waited = (now..now + gap).take_while(|&at| poller.should_poll(mode, at, LIMIT));
            spent += waited.count() as u64;
            now += gap;
            poller.on_wake_up(now - wake_up, now, LIMIT);
            hits += u32::from(poller.on_completion(now, LIMIT));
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
        assert_eq!(play_with_wake_up(2, PollMode::Adaptive, every(32)).1, 999);
        assert_eq!(play_with_wake_up(2, PollMode::Adaptive, every(33)), (0, 0));
    }

    #[test]
    fn a_queue_that_is_crowded_everywhere_moves_ever_less_often() {
        let mut poller = Poller::default();
        let moves = (1..=4096).filter(|_| poller.on_contention());
        assert!(moves.eq([2, 6, 14, 30, 62, 126, 254, 510, 1022, 2046, 3070, 4094]));
    }

    #[test]
    fn a_queue_stays_where_polling_pays() {
        let mut poller = Poller::default();
        for now in 0..1000 {
            assert!(poller.should_poll(PollMode::Busy, now, LIMIT) && !poller.on_contention());
            assert!(
                poller.should_poll(PollMode::Busy, now, LIMIT) && poller.on_completion(now, LIMIT)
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
        let misleading = || every(0).zip([10, 500].into_iter().cycle()).map(|it| it.1);
        let (spent, hits) = play(PollMode::Adaptive, misleading());
        assert!(hits == 0 && spent < 25 * LIMIT, "{spent}");
        let (_, hits) = play(PollMode::Adaptive, misleading().chain(every(50)));
        assert!(hits >= 999 - u32::from(PENALTY_MAX));
    }
}
