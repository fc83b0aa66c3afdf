// SPDX-License-Identifier: GPL-2.0

//! How a lane waits for its next completion.

use super::{Ending, Lane};
use crate::{
    msg::link::Link,
    os::{
        cpu::{self, Rival},
        work::Task,
    },
    proto::msg::polling::Mode,
    settings, stats,
};
use kernel::prelude::*;

/// The longest that a lane keeps other modules' work items off its CPU by polling.
const SLICE_NS: u64 = 200_000;

#[inline]
fn limit_ns() -> u64 {
    u64::from(settings::POLL_US.get()) * 1000
}

impl Lane {
    /// Works and polls for as long as that pays. Returns whether it must run again by itself.
    pub(in crate::msg) fn run(&mut self, link: &Link) -> Result<bool, Ending> {
        if !self.has_started {
            self.begin()?;
        }
        let mut slice_ends = None;
        while !self.work(link)? {
            let (mode, now) = (self.session.poll_mode(), cpu::clock_ns());
            let is_dense = mode == Mode::Adaptive && self.poller.is_dense();
            link.work()
                .prefer((is_dense || mode == Mode::Busy).then_some(self.wire.cpu));
            if !self.poller.polls(mode, now, limit_ns()) {
                return Ok(self.wire.arm());
            }
            match cpu::rival(link.work().ticket()) {
                Rival::None if now < *slice_ends.get_or_insert(now + SLICE_NS) => {}
                Rival::None | Rival::Work => break,
                Rival::Task => {
                    if self.poller.give_way() {
                        self.wire.try_next_cpu();
                    }
                    return Ok(self.wire.arm());
                }
            }
        }
        Ok(true)
    }

    #[inline]
    pub(super) fn note_completion(&mut self) {
        if !self.poller.is_idle() {
            return;
        }
        let (now, limit) = (cpu::clock_ns(), limit_ns());
        self.poller.woke(self.wire.last_interrupt_ns(), now, limit);
        if self.poller.completed(now, limit) {
            stats::POLL_HITS.inc();
        }
    }
}
