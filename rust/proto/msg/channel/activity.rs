// SPDX-License-Identifier: GPL-2.0

//! A channel's traffic counters, and what the channel asks of its session.
//!
//! A session gives ticks only to the channels that ask for them, so an idle channel costs it
//! nothing. A channel asks when it has a timeout to count, or enough traffic to be worth measuring.

use super::wakes::Wakes;
use core::mem::{replace, take};

/// The load from which a channel asks for ticks, so that it can measure its load per tick.
const MEASURED_LOAD: u32 = 16;
/// The load within one tick at which a channel is busy, and deserves the queue of its CPU.
const BUSY_LOAD: u32 = 256;

/// A channel's load, and its pending requests to its session.
#[derive(Default)]
pub(super) struct Activity {
    /// Messages, requests and replies that this end's client has sent.
    pub(super) sent: u64,
    /// Messages, requests and replies that this end's client has taken.
    pub(super) received: u64,
    /// The load since the last tick: one for each record or transfer, and one for each KiB.
    load: u32,
    /// The load at which the session is next woken.
    threshold: u32,
    /// The session has been asked for ticks.
    pub(super) wants_ticks: bool,
    /// The load has reached [`BUSY_LOAD`], and the session has not been told.
    pub(super) is_busy: bool,
    /// The client has asked for its lane to be replaced, and the session has not been told.
    pub(super) wants_reconnect: bool,
}

impl Activity {
    pub(super) fn new() -> Self {
        Self {
            threshold: MEASURED_LOAD,
            ..Self::default()
        }
    }

    /// Adds a record or a transfer of `len` bytes, in either direction, to the load.
    pub(super) fn add_load(&mut self, len: u32, is_opener: bool, wakes: &mut Wakes) {
        self.load = self.load.wrapping_add(1 + (len >> 10));
        if self.load >= self.threshold {
            self.cross_threshold(is_opener, wakes);
        }
    }

    #[cold]
    fn cross_threshold(&mut self, is_opener: bool, wakes: &mut Wakes) {
        if !is_opener {
            // Only the opener chooses the queue, so an acceptor's load is of no interest.
            self.threshold = u32::MAX;
        } else if self.threshold == MEASURED_LOAD {
            // The load so far took an unknown time to build up, so the measurement starts here.
            self.load = 1;
            self.threshold = BUSY_LOAD;
            self.request_ticks(wakes);
        } else {
            self.threshold = u32::MAX;
            self.is_busy = true;
            wakes.session = true;
        }
    }

    /// Whether there has been any load since the last tick.
    pub(super) fn has_load(&self) -> bool {
        self.load > 0
    }

    /// Starts the next tick's measurement. `has_timeouts` says whether other parts of the channel
    /// need ticks. Returns whether the channel wants another tick.
    pub(super) fn tick(&mut self, is_opener: bool, has_timeouts: bool) -> bool {
        let is_measured = take(&mut self.load) >= MEASURED_LOAD && is_opener;
        self.threshold = if is_measured {
            BUSY_LOAD
        } else {
            MEASURED_LOAD
        };
        self.wants_ticks = is_measured || has_timeouts;
        self.wants_ticks
    }

    pub(super) fn request_ticks(&mut self, wakes: &mut Wakes) {
        wakes.session |= !replace(&mut self.wants_ticks, true);
    }
}
