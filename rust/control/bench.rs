// SPDX-License-Identifier: GPL-2.0

//! `ferry bench`: one round of one test, on a channel beside the socket's pings.

mod round;
mod sink;

use self::round::{Figures, Round, Test};
pub(super) use self::sink::Sink;
use super::{echo, peers, ping::Pinger, Control};
use crate::{
    bindings as c,
    msg::{Config, Name},
    os::genetlink::Request,
};
use kernel::{new_spinlock, prelude::*, sync::Arc};

const DURATION_MAX_MS: u32 = 1000;
/// Large messages that are out at once.
const DEPTH: u32 = 4;

/// Of the serving end, which starts no operation.
pub(super) fn config() -> Result<Config> {
    Ok(Config {
        service: Name::new(b"ferry.bench").ok_or(EINVAL)?,
        takes_bulk: true,
        pipeline: true,
        depth: DEPTH,
        ..echo::config()?
    })
}

impl Control {
    fn run_round(&self, pinger: &Pinger, test: Test, duration_ms: u32) -> Result<Figures> {
        let outcome = Arc::pin_init(new_spinlock!(None), GFP_KERNEL)?;
        let round = Round::new(test, duration_ms, &self.zeros, &outcome, pinger.bell())?;
        let config = Config {
            takes_bulk: false,
            confirm: test == Test::Rate,
            ..config()?
        };
        let channel = pinger.connect_beside(config, KBox::new(round, GFP_KERNEL)?)?;
        let figures = pinger.wait_beside(duration_ms, || *outcome.lock());
        channel.as_arc_borrow().close();
        figures?
    }

    pub(crate) fn bench(self: &Arc<Self>, request: &Request<'_>) -> Result {
        self.defer(request, Self::answer_with_figures)
    }

    fn answer_with_figures(&self, request: &Request<'_>) -> Result {
        let test = match request.get(c::FERRY_A_PEER_TEST) {
            Some(c::FERRY_BENCH_TEST_ROUND_TRIP) => Test::RoundTrip,
            Some(c::FERRY_BENCH_TEST_RATE) => Test::Rate,
            Some(c::FERRY_BENCH_TEST_THROUGHPUT) => Test::Throughput,
            _ => return Err(request.refuse(EINVAL, c"name a test")),
        };
        let duration_ms = request.get(c::FERRY_A_PEER_DURATION_MS);
        let duration_ms = duration_ms.unwrap_or(DURATION_MAX_MS);
        if !(1..=DURATION_MAX_MS).contains(&duration_ms) {
            return Err(request.refuse(ERANGE, c"a round lasts from 1 to 1000 ms"));
        }
        // The ping's channel keeps the session, with all of its lanes, from round to round.
        let (figures, session) = self.with_pinger(request, |pinger| {
            pinger.ping(0)?;
            self.run_round(pinger, test, duration_ms)
        })?;
        request.reply(|message| {
            message.put(c::FERRY_A_PEER_SIZE, &test.size())?;
            message.put(c::FERRY_A_PEER_MESSAGES, &figures.messages)?;
            message.put(c::FERRY_A_PEER_ELAPSED_NS, &figures.elapsed_ns)?;
            if let Some([median, p99]) = figures.round_trip_ns {
                message.put(c::FERRY_A_PEER_ROUND_TRIP_NS, &median)?;
                message.put(c::FERRY_A_PEER_ROUND_TRIP_P99_NS, &p99)?;
            }
            peers::put_session(self, message, &session)
        })
    }
}
