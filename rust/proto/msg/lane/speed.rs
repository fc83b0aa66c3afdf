// SPDX-License-Identifier: GPL-2.0

//! How fast a lane is, as both its ends have measured.
//!
//! A sample can only fall short of a lane's speed, since a busy CPU or a pause adds to its time. So
//! the best of the latest few counts.

use crate::proto::msg::queue::SpeedSample;
use crate::proto::msg::Time;

const SAMPLES: usize = 8;
/// A single sample may have met a pause.
const SAMPLES_MIN: usize = 3;
/// A sample has at least this much time.
const SAMPLE_NS: u64 = 10_000_000;
/// Or at least this many bytes, on a lane that is seldom loaded for long.
const SAMPLE_BYTES: u64 = 1 << 20;
/// The weight of the fastest lanes. A lane of under a quarter of their speed has none.
pub(crate) const FULL_WEIGHT: u32 = 3;
/// The least and the first limit on the bytes of transfers in flight.
const LIMIT_MIN: u32 = 64 << 10;
pub(super) const LIMIT_INITIAL: u32 = 256 << 10;

/// Speeds are in bytes a millisecond.
#[derive(Default)]
pub(crate) struct SpeedEstimator {
    gathered: SpeedSample,
    samples: [u32; SAMPLES],
    count: usize,
    /// What the peer has said, and has been told; 0 for nothing.
    pub(crate) peer_speed: u32,
    last_sent: u32,
    /// Ticks since either end's latest sample.
    pub(crate) age_ticks: u32,
}

impl SpeedEstimator {
    /// Adds what the lane's queues have carried side by side.
    pub(crate) fn add_sample(&mut self, sample: SpeedSample) {
        let gathered = &mut self.gathered;
        (gathered.bytes, gathered.ns) = (gathered.bytes + sample.bytes, gathered.ns + sample.ns);
        if gathered.ns >= SAMPLE_NS || (gathered.ns > 0 && gathered.bytes >= SAMPLE_BYTES) {
            let speed = gathered.bytes.saturating_mul(1_000_000) / gathered.ns;
            self.samples[self.count % SAMPLES] = u32::try_from(speed).unwrap_or(u32::MAX).max(1);
            (self.count, self.age_ticks, self.gathered) =
                (self.count.wrapping_add(1), 0, SpeedSample::default());
        }
    }

    fn best(&self) -> Option<u32> {
        self.samples.into_iter().max().filter(|&it| it > 0)
    }

    fn own(&self) -> Option<u32> {
        self.best().filter(|_| self.count >= SAMPLES_MIN)
    }

    /// The slower of the two directions, as far as they are known.
    pub(crate) fn estimate(&self) -> Option<u32> {
        let peer = Some(self.peer_speed).filter(|&it| it > 0);
        self.own().into_iter().chain(peer).min()
    }

    /// What to tell the peer, if that is a quarter off what it was told.
    pub(crate) fn take_update(&mut self) -> Option<u32> {
        let own = self.own().unwrap_or(0);
        let is_news = own.abs_diff(self.last_sent) > self.last_sent / 4;
        is_news.then(|| {
            self.last_sent = own;
            own
        })
    }

    pub(crate) fn reset(&mut self) {
        let told = self.last_sent;
        *self = Self {
            last_sent: told,
            ..Self::default()
        };
    }

    /// Its share of the load beside a lane of the `best` speed. Until it is measured, a full one.
    pub(crate) fn weight(&self, best: u32) -> u32 {
        let quarters = |own| 4 * u64::from(own) / u64::from(best.max(1));
        self.estimate().map_or(FULL_WEIGHT, |own| {
            quarters(own).min(FULL_WEIGHT.into()) as u32
        })
    }

    /// The bytes that it moves in `ms` for each of its queues. The first is small, and not counted.
    pub(crate) fn in_flight_limit(&self, ms: Time, queues: usize) -> u32 {
        let sharers = queues.saturating_sub(1).max(1) as u64;
        let bytes = |speed| {
            (u64::from(speed) * ms)
                .checked_div(sharers)
                .and_then(|it| it.try_into().ok())
                .unwrap_or(u32::MAX)
        };
        self.best().map_or(LIMIT_INITIAL, bytes).max(LIMIT_MIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One that has had a sample at each of these speeds.
    fn measured(speeds: &[u64]) -> SpeedEstimator {
        let mut speed = SpeedEstimator::default();
        for bytes_per_ms in speeds {
            let (bytes, ns) = (10 * bytes_per_ms, SAMPLE_NS);
            speed.add_sample(SpeedSample { bytes, ns });
        }
        speed
    }

    #[test]
    fn the_best_of_the_latest_samples_counts_once_there_are_a_few() {
        assert_eq!(measured(&[900, 100]).estimate(), None);
        assert_eq!(measured(&[900, 100, 200]).estimate(), Some(900));
        assert_eq!(measured(&[900, 1, 2, 3, 4, 5, 6, 8, 7]).estimate(), Some(8));
        assert_eq!(measured(&[1 << 40; 3]).estimate(), Some(u32::MAX));
    }

    #[test]
    fn short_spells_are_gathered_into_one_sample() {
        let mut speed = measured(&[1, 1]);
        for (bytes, estimate) in [(100, None), (900, Some(100))] {
            let ns = SAMPLE_NS / 2;
            speed.add_sample(SpeedSample { bytes, ns });
            assert_eq!(speed.estimate(), estimate);
        }
    }

    #[test]
    fn the_slower_direction_decides_the_weight() {
        let mut speed = measured(&[1000; 3]);
        let weights = [0, 249, 250, 500, 750, u32::MAX].map(|peer| {
            speed.peer_speed = peer;
            speed.weight(1000)
        });
        assert_eq!(weights, [3, 0, 1, 2, 3, 3]);
        assert_eq!(SpeedEstimator::default().weight(1000), FULL_WEIGHT);
    }

    #[test]
    fn the_peer_is_told_of_large_changes_and_of_forgetting() {
        let mut speed = measured(&[1000; 3]);
        assert_eq!(
            [speed.take_update(), speed.take_update()],
            [Some(1000), None]
        );
        for (bytes, news) in [(12_500, None), (12_510, Some(1251))] {
            let ns = SAMPLE_NS;
            speed.add_sample(SpeedSample { bytes, ns });
            assert_eq!(speed.take_update(), news);
        }
        speed.reset();
        assert_eq!([speed.take_update(), speed.take_update()], [Some(0), None]);
    }

    #[test]
    fn further_queues_share_the_limit() {
        let limits = [1, 2, 5, 200].map(|queues| measured(&[100_000]).in_flight_limit(10, queues));
        assert_eq!(limits, [1_000_000, 1_000_000, 250_000, LIMIT_MIN]);
        assert_eq!(
            SpeedEstimator::default().in_flight_limit(10, 1),
            LIMIT_INITIAL
        );
    }
}
