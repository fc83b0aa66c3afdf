// SPDX-License-Identifier: GPL-2.0

//! Whether a lane that has run out of work polls for more, or sleeps until an interrupt.

/// The most idle spells that are slept through after polling has been in vain.
const PENALTY_MAX: u8 = 63;
/// A lane polls for at most the time of this many wake-ups. That suits a fast machine and a slow
/// one alike, which no fixed time does.
const WAKE_UPS_PER_WINDOW: u64 = 16;
/// A lane tries another CPU once it has given way twice more than it has found a completion. Each
/// move doubles that, this many times at most, since every CPU may be crowded.
const MOVES_COUNTED: u8 = 9;

/// How a lane waits for completions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// It never polls.
    Interrupt,
    /// It polls while completions come densely.
    #[default]
    Adaptive,
    /// It polls whenever its CPU has nothing else to do.
    Busy,
}

impl Mode {
    /// Its value in the `poll_mode` setting.
    pub fn code(self) -> u32 {
        match self {
            Self::Adaptive => 0,
            Self::Interrupt => 1,
            Self::Busy => 2,
        }
    }

    /// The reverse.
    pub fn from_code(code: u32) -> Self {
        match code {
            1 => Self::Interrupt,
            2 => Self::Busy,
            _ => Self::Adaptive,
        }
    }
}

/// What a lane has learnt of its completions. Times are in nanoseconds.
#[derive(Default)]
pub struct Poller {
    /// When the present idle spell began.
    idle_since: Option<u64>,
    is_polling: bool,
    /// The latest spell was short enough to have been polled through.
    is_dense: bool,
    /// Spells to sleep through, and how many it will be after the next miss.
    skip: u8,
    penalty: u8,
    /// The mean time from an interrupt to the lane's running.
    wake_up: u64,
    /// Spells in which it gave way, less those in which polling paid.
    crowding: u16,
    moves: u8,
}

impl Poller {
    /// Whether [`Self::completed`] has anything to learn.
    pub fn is_idle(&self) -> bool {
        self.idle_since.is_some()
    }

    /// Whether the latest idle spell was short enough to have been polled through.
    pub fn is_dense(&self) -> bool {
        self.is_dense
    }

    /// The latest interrupt was at `rang_at`, and the lane is running.
    pub fn woke(&mut self, rang_at: u64, now: u64, limit: u64) {
        if self.is_polling || self.idle_since.is_none_or(|since| rang_at < since) {
            return;
        }
        let taken = now.saturating_sub(rang_at).min(limit);
        self.wake_up = match self.wake_up {
            0 => taken,
            mean => mean - mean / 8 + taken / 8,
        };
    }

    fn window(&self, limit: u64) -> u64 {
        self.wake_up.saturating_mul(WAKE_UPS_PER_WINDOW).min(limit)
    }

    /// A completion has come. Returns whether polling found it.
    pub fn completed(&mut self, now: u64, limit: u64) -> bool {
        if let Some(since) = self.idle_since.take() {
            self.is_dense = now.saturating_sub(since) <= self.window(limit);
        }
        let is_hit = core::mem::take(&mut self.is_polling);
        if is_hit {
            self.penalty /= 2;
            self.crowding = self.crowding.saturating_sub(1);
        }
        is_hit
    }

    /// There is nothing to do. Returns whether to poll on, for `limit` at most if adaptive.
    pub fn polls(&mut self, mode: Mode, now: u64, limit: u64) -> bool {
        let since = self.idle_since.unwrap_or(now);
        if self.idle_since.replace(since).is_none() {
            self.is_polling = self.is_dense && self.skip == 0;
            self.skip = self.skip.saturating_sub(1);
        }
        match mode {
            Mode::Interrupt => self.is_polling = false,
            Mode::Busy => self.is_polling = true,
            Mode::Adaptive if now.saturating_sub(since) > self.window(limit) => self.give_up(),
            Mode::Adaptive => {}
        }
        self.is_polling
    }

    /// A task wants the CPU. Returns whether that is so common that the lane should try another.
    pub fn give_way(&mut self) -> bool {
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

    const WINDOW: u64 = 100;

    fn play(mode: Mode, gaps: impl Iterator<Item = u64>) -> (u64, u32) {
        play_with_wake_up(10, mode, gaps)
    }

    /// Returns the time spent polling, and the completions that it found.
    fn play_with_wake_up(wake_up: u64, mode: Mode, gaps: impl Iterator<Item = u64>) -> (u64, u32) {
        let (mut poller, mut now, mut spent, mut hits) = (Poller::default(), 0, 0, 0);
        for gap in gaps {
            let waited = (now..now + gap).take_while(|&at| poller.polls(mode, at, WINDOW));
            spent += waited.count() as u64;
            now += gap;
            poller.woke(now - wake_up, now, WINDOW);
            hits += u32::from(poller.completed(now, WINDOW));
        }
        (spent, hits)
    }

    fn every(gap: u64) -> impl Iterator<Item = u64> {
        core::iter::repeat_n(gap, 1000)
    }

    #[test]
    fn only_dense_completions_are_polled_for() {
        assert_eq!(play(Mode::Adaptive, every(50)), (999 * 50, 999));
        assert_eq!(play(Mode::Adaptive, every(500)), (0, 0));
    }

    #[test]
    fn where_a_wake_up_is_cheap_only_short_waits_are_polled_through() {
        assert_eq!(play_with_wake_up(2, Mode::Adaptive, every(32)).1, 999);
        assert_eq!(play_with_wake_up(2, Mode::Adaptive, every(33)), (0, 0));
    }

    #[test]
    fn a_lane_that_is_crowded_everywhere_moves_ever_less_often() {
        let mut poller = Poller::default();
        let moves = (1..=4096).filter(|_| poller.give_way());
        assert!(moves.eq([2, 6, 14, 30, 62, 126, 254, 510, 1022, 2046, 3070, 4094]));
    }

    #[test]
    fn a_lane_stays_where_polling_pays() {
        let mut poller = Poller::default();
        for now in 0..1000 {
            assert!(poller.polls(Mode::Busy, now, WINDOW) && !poller.give_way());
            assert!(poller.polls(Mode::Busy, now, WINDOW) && poller.completed(now, WINDOW));
        }
    }

    #[test]
    fn the_fixed_modes_do_not_adapt() {
        assert_eq!(play(Mode::Interrupt, every(50)), (0, 0));
        assert_eq!(play(Mode::Busy, every(500)), (1000 * 500, 1000));
    }

    #[test]
    fn misses_back_off_and_hits_recover() {
        let misleading = || every(0).zip([10, 500].into_iter().cycle()).map(|it| it.1);
        let (spent, hits) = play(Mode::Adaptive, misleading());
        assert!(hits == 0 && spent < 25 * WINDOW, "{spent}");
        let (_, hits) = play(Mode::Adaptive, misleading().chain(every(50)));
        assert!(hits >= 999 - u32::from(PENALTY_MAX));
    }
}
