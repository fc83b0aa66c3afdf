// SPDX-License-Identifier: GPL-2.0

//! Noticing what the SM does and sends no notice of: restarting, and sweeping the fabric.
//!
//! A reroute, or a change of partitions or of the QoS policy, takes a sweep in which the SM reads
//! every port. The SM's activity counter then rises by more than the number of ports. Its light
//! sweeps add up to that too, now and then, which only causes a check that finds nothing.

use std::time::{Duration, Instant};

use crate::sa::records::SmInfoRecord;

/// How long to wait for an SM to finish, on a fabric that keeps it busy.
const BUSY_TIME_MAX: Duration = Duration::from_secs(30);

/// How long a sweep may pause, for ports that do not answer or for the routing.
const PAUSE_MAX: Duration = Duration::from_secs(30);

/// An idle SM still answers the polls of its standbys.
const IDLE_RISE_MAX: u32 = 4;

#[derive(Debug, PartialEq)]
pub enum SmChange {
    None,
    /// The SM may have swept the whole fabric, and has finished.
    Swept,
    /// Another SM has taken over, or the SM has restarted.
    New,
}

#[derive(Default)]
pub struct SmWatch {
    last: Option<SmInfoRecord>,
    /// The rise of the counter since the last sweep.
    activity: u64,
    busy_since: Option<Instant>,
    /// When `activity` last added up to a sweep.
    swept: Option<Instant>,
    /// Whether the SM has worked so soon after that, that the sweep may not have been over.
    has_resumed: bool,
}

impl SmWatch {
    pub fn handle_reading(
        &mut self,
        reading: SmInfoRecord,
        port_count: usize,
        now: Instant,
    ) -> SmChange {
        let Some(last) = self.last.replace(reading) else {
            return SmChange::None;
        };
        let rise = reading.activity.wrapping_sub(last.activity);
        if reading.guid != last.guid || rise > u32::MAX / 2 {
            (self.activity, self.busy_since) = (0, None);
            return SmChange::New;
        }
        self.activity += u64::from(rise);
        self.busy_since = (rise > IDLE_RISE_MAX).then(|| self.busy_since.unwrap_or(now));
        let has_swept_within = |limit| self.swept.is_some_and(|time| now < time + limit);
        let is_too_soon = self.is_busy(now) || (!self.is_idle() && has_swept_within(BUSY_TIME_MAX));
        self.has_resumed |= !self.is_idle() && has_swept_within(PAUSE_MAX);
        let is_whole_sweep = self.activity >= port_count as u64;
        if is_too_soon || !(is_whole_sweep || self.has_resumed) {
            return SmChange::None;
        }
        if is_whole_sweep {
            self.activity = 0;
            self.swept = Some(now);
        }
        self.has_resumed = false;
        SmChange::Swept
    }

    pub fn is_idle(&self) -> bool {
        self.busy_since.is_none()
    }

    /// The SA has not answered. An SM that has restarted meanwhile may have counted up to about
    /// where it was, so this counts as a sweep.
    pub fn handle_silence(&mut self) {
        self.activity = u32::MAX.into();
    }

    /// Whether the SA's answers may be from a sweep that is half done.
    pub fn is_busy(&self, now: Instant) -> bool {
        self.busy_since
            .is_some_and(|since| now < since + BUSY_TIME_MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::{SmChange::*, *};

    #[test]
    fn a_sweep_is_reported_once_it_is_over_and_a_restart_at_once() {
        let (mut watch, start) = (SmWatch::default(), Instant::now());
        let mut read = |(seconds, guid, activity)| {
            let now = start + Duration::from_secs(seconds);
            watch.handle_reading(SmInfoRecord { guid, activity }, 100, now)
        };
        let light = [(0, 1, u32::MAX - 5), (1, 1, 5), (2, 1, 5)];
        assert_eq!(light.map(&mut read), [None, None, None]);
        let heavy = [(3, 1, 300), (4, 1, 400), (5, 1, 400), (6, 1, 400)];
        assert_eq!(heavy.map(&mut read), [None, None, Swept, None]);
        let resumed = [(7, 1, 410), (8, 1, 410), (40, 1, 420), (41, 1, 420)];
        assert_eq!(resumed.map(&mut read), [None, Swept, None, None]);
        let endless = [
            (50, 1, 600),
            (79, 1, 700),
            (80, 1, 800),
            (81, 1, 950),
            (110, 1, 999),
        ];
        assert_eq!(endless.map(&mut read), [None, None, Swept, None, Swept]);
        assert_eq!([(111, 1, 700), (112, 2, 700)].map(&mut read), [New, New]);
    }
}
