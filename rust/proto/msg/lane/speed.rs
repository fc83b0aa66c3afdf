// SPDX-License-Identifier: GPL-2.0

//! The speed of a lane, as its two ends have measured it.
//!
//! A sample can only fall short of the true speed, since a busy CPU or a pause adds to its time.
//! An end therefore takes the best of its latest samples. It sends that figure to the peer in a
//! `Speed` chunk, and both ends rate the lane by the lower of their two figures.

use crate::proto::msg::queue::SpeedSample;
use crate::proto::msg::Time;

/// The number of samples that are kept.
const SAMPLES: usize = 8;
/// The fewest samples for an estimate, since a single sample may include a pause.
const SAMPLES_MIN: usize = 3;
/// A sample is complete once it covers this much time.
const SAMPLE_NS: u64 = 10_000_000;
/// A sample is also complete at this many bytes, for a lane that is seldom loaded for long.
const SAMPLE_BYTES: u64 = 1 << 20;
/// The weight of the fastest lanes. A lane with under a quarter of their speed has weight 0.
pub(crate) const FULL_WEIGHT: u32 = 3;
/// The lowest limit on a queue's bytes in flight.
const LIMIT_MIN: u32 = 64 << 10;
/// That limit until the lane has a sample.
pub(super) const LIMIT_INITIAL: u32 = 256 << 10;

/// One lane's samples. All speeds are in bytes a millisecond, and 0 means unknown.
#[derive(Default)]
pub(crate) struct SpeedEstimator {
    /// The sample that is not complete yet.
    partial: SpeedSample,
    /// A ring, into which `count` samples have been put.
    samples: [u32; SAMPLES],
    count: usize,
    /// The speed in the peer's latest `Speed` chunk.
    pub(crate) peer_speed: u32,
    /// The speed in this end's latest `Speed` chunk.
    last_sent: u32,
    /// Ticks that the lane has spent below full weight since either end's latest measurement.
    pub(crate) age_ticks: u32,
}

impl SpeedEstimator {
    /// Adds what the lane's queues have carried together.
    pub(crate) fn add_sample(&mut self, sample: SpeedSample) {
        self.partial.bytes += sample.bytes;
        self.partial.ns += sample.ns;
        let SpeedSample { bytes, ns } = self.partial;
        if ns >= SAMPLE_NS || (ns > 0 && bytes >= SAMPLE_BYTES) {
            let speed = bytes.saturating_mul(1_000_000) / ns;
            self.samples[self.count % SAMPLES] = u32::try_from(speed).unwrap_or(u32::MAX).max(1);
            self.count = self.count.wrapping_add(1);
            self.age_ticks = 0;
            self.partial = SpeedSample::default();
        }
    }

    fn best_sample(&self) -> u32 {
        self.samples.into_iter().max().unwrap_or(0)
    }

    fn own_speed(&self) -> u32 {
        if self.count < SAMPLES_MIN {
            return 0;
        }
        self.best_sample()
    }

    /// The speed of the slower direction, among those that are known.
    pub(crate) fn estimate(&self) -> Option<u32> {
        let speeds = [self.own_speed(), self.peer_speed];
        speeds.into_iter().filter(|&speed| speed > 0).min()
    }

    /// The speed to send to the peer, if it differs by over a quarter from the last that was sent.
    pub(crate) fn take_update(&mut self) -> Option<u32> {
        let speed = self.own_speed();
        if speed.abs_diff(self.last_sent) <= self.last_sent / 4 {
            return None;
        }
        self.last_sent = speed;
        Some(speed)
    }

    /// Forgets all measurements. The next [`Self::take_update`] withdraws this end's figure.
    pub(crate) fn reset(&mut self) {
        *self = Self {
            last_sent: self.last_sent,
            ..Self::default()
        };
    }

    /// The lane's speed in whole quarters of the `fastest`, up to [`FULL_WEIGHT`]. A lane that has
    /// not been measured has the full weight.
    pub(crate) fn weight(&self, fastest: u32) -> u32 {
        self.estimate().map_or(FULL_WEIGHT, |speed| {
            let quarters = 4 * u64::from(speed) / u64::from(fastest.max(1));
            quarters.min(FULL_WEIGHT.into()) as u32
        })
    }

    /// Each queue's share of the bytes that the lane moves in `ms`. Beside further queues the first
    /// queue carries little, and so is not counted.
    pub(crate) fn in_flight_limit(&self, ms: Time, queues: usize) -> u32 {
        let speed = self.best_sample();
        if speed == 0 {
            return LIMIT_INITIAL;
        }
        let sharers = queues.saturating_sub(1).max(1) as u64;
        let bytes = (u64::from(speed) * ms).checked_div(sharers);
        let limit = bytes.and_then(|bytes| u32::try_from(bytes).ok());
        limit.unwrap_or(u32::MAX).max(LIMIT_MIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An estimator that has had a sample at each of these speeds.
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
        for (bytes, update) in [(12_500, None), (12_510, Some(1251))] {
            let ns = SAMPLE_NS;
            speed.add_sample(SpeedSample { bytes, ns });
            assert_eq!(speed.take_update(), update);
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
