// SPDX-License-Identifier: GPL-2.0

//! `ferry bench`: one round of one test, on a second channel of a [`Pinger`].

mod round;
mod sink;

pub(crate) use self::round::BenchTest;
pub(super) use self::sink::BenchSink;

use self::round::{BenchResult, BenchRound};
use super::{echo_config, Diagnostics, Pinger};
use crate::msg::{ChannelConfig, Name};
use kernel::{new_spinlock, prelude::*, sync::Arc};

/// The number of large messages that are in flight at once.
const DEPTH: u32 = 4;

/// The settings of the serving end of a channel to `ferry.bench`.
pub(super) fn sink_config() -> Result<ChannelConfig> {
    Ok(ChannelConfig {
        service: Name::new(b"ferry.bench").ok_or(EINVAL)?,
        takes_bulk: true,
        pipeline: true,
        depth: DEPTH,
        ..echo_config()?
    })
}

impl Diagnostics {
    /// Runs one round of `test` against the pinger's target, and waits for its end.
    pub(crate) fn bench(
        &self,
        pinger: &Pinger,
        test: BenchTest,
        duration_ms: u32,
    ) -> Result<BenchResult> {
        // The pinger's own channel keeps the session, with all of its lanes, from round to round.
        pinger.ping(0)?;

        let result_cell = Arc::pin_init(new_spinlock!(None), GFP_KERNEL)?;
        let waiter = pinger.state.clone();
        let round = BenchRound::new(test, duration_ms, &self.zeros, &result_cell, waiter)?;
        let config = ChannelConfig {
            takes_bulk: false,
            reports_delivery: test == BenchTest::Rate,
            ..sink_config()?
        };
        let channel = pinger.open_channel(config, KBox::new(round, GFP_KERNEL)?)?;
        let result = pinger.wait_for(duration_ms + pinger.timeout_ms, |_| *result_cell.lock());
        channel.as_arc_borrow().close();
        result?
    }
}
