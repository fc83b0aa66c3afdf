// SPDX-License-Identifier: GPL-2.0

//! The sending end of a benchmark round. It sends from its channel's callbacks, as a ULP that needs
//! low latency would.

use super::{sink::ECHO_MARK, DEPTH};
use crate::{
    diag::ping::PingStateRef,
    msg::{Buffer, Channel, ChannelHandler, IncomingMessage, Op, OpAction, OpResult, Outcome},
    rdma::{ClientMemory, Scratch},
};
use kernel::{
    prelude::*,
    sync::{Arc, ArcBorrow, SpinLock},
    time::{Delta, Instant, Monotonic},
};

/// The size of a message in the tests that have no bulk data.
const SMALL: usize = 64;
/// The number of small messages that are in flight at once. They fit in the default window.
const SMALL_IN_FLIGHT: u64 = 512;
/// The number of round trips after which a round ends early.
const TIMES_MAX: usize = 1 << 16;

/// What a round measures.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BenchTest {
    /// The time until a small message has been sent back.
    RoundTrip,
    /// Small messages delivered per second.
    Rate,
    /// Bulk data delivered per second.
    Throughput,
}

impl BenchTest {
    /// The bytes in each message.
    pub(crate) fn size(self) -> u32 {
        match self {
            Self::Throughput => Scratch::LEN,
            _ => SMALL as u32,
        }
    }

    fn in_flight_max(self) -> u64 {
        match self {
            Self::RoundTrip => 1,
            Self::Rate => SMALL_IN_FLIGHT,
            Self::Throughput => DEPTH.into(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct BenchResult {
    pub(crate) messages: u64,
    /// From the first message until the last was known to be delivered.
    pub(crate) elapsed_ns: u64,
    /// The median and the 99th percentile.
    pub(crate) round_trip_ns: Option<[u64; 2]>,
}

type ResultCell = Arc<SpinLock<Option<Result<BenchResult>>>>;

/// The callbacks of a round's channel. The channel owns them and calls one at a time, so the fields
/// need no lock.
pub(super) struct BenchRound {
    test: BenchTest,
    duration: Delta,
    bulk: ClientMemory,
    began: Instant<Monotonic>,
    last_sent: Instant<Monotonic>,
    sent: u64,
    delivered: u64,
    /// The round-trip times so far.
    times_ns: KVVec<u64>,
    /// Where the result goes, and the thread to wake. `None` once the round is over.
    report: Option<(ResultCell, PingStateRef)>,
}

fn nanoseconds(time: Delta) -> u64 {
    time.as_nanos().max(0) as u64
}

fn percentile(times: &mut [u64], percent: usize) -> Option<u64> {
    let rank = (times.len() * percent).div_ceil(100).checked_sub(1)?;
    Some(*times.select_nth_unstable(rank).1)
}

impl BenchRound {
    /// At its end, the round fills `result_cell` and wakes `waiter`.
    pub(super) fn new(
        test: BenchTest,
        duration_ms: u32,
        zeros: &Scratch,
        result_cell: &ResultCell,
        waiter: PingStateRef,
    ) -> Result<Self> {
        let (bulk, times_max) = match test {
            BenchTest::RoundTrip => (ClientMemory::EMPTY, TIMES_MAX),
            BenchTest::Rate => (ClientMemory::EMPTY, 0),
            BenchTest::Throughput => (zeros.memory(test.size())?, 0),
        };
        let now = Instant::now();
        Ok(Self {
            test,
            duration: Delta::from_millis(duration_ms.into()),
            bulk,
            began: now,
            last_sent: now,
            sent: 0,
            delivered: 0,
            times_ns: KVVec::with_capacity(times_max, GFP_KERNEL)?,
            report: Some((result_cell.clone(), waiter)),
        })
    }

    fn message(&self, number: u64) -> [u8; SMALL] {
        let mut message = [number as u8; SMALL];
        message[0] = if self.test == BenchTest::RoundTrip {
            ECHO_MARK
        } else {
            0
        };
        message
    }

    fn finish(&mut self, result: Result<BenchResult>) {
        if let Some((result_cell, waiter)) = self.report.take() {
            *result_cell.lock() = Some(result);
            waiter.wake();
        }
    }

    fn send_more(&mut self, channel: ArcBorrow<'_, Channel>) -> Result {
        while self.sent - self.delivered < self.test.in_flight_max() {
            match self.test {
                BenchTest::Throughput => {
                    channel.submit(OpAction::Send, Op::bulk_only(self.bulk), 0)
                }
                _ => channel.send(&self.message(self.sent)),
            }?;
            self.sent += 1;
        }
        Ok(())
    }

    /// Counts `count` more messages as delivered. Then sends more or, once the time is up and all
    /// messages are delivered, finishes the round.
    fn advance(&mut self, channel: ArcBorrow<'_, Channel>, count: u64) {
        if self.report.is_none() {
            return;
        }
        let now = Instant::now();
        self.delivered = self.sent.min(self.delivered + count);
        if self.sent == 0 || (now - self.began < self.duration && self.times_ns.len() < TIMES_MAX) {
            self.last_sent = now;
            match self.send_more(channel) {
                Err(error) if error != EAGAIN && error != EPIPE => self.finish(Err(error)),
                // `writable` follows `EAGAIN`, and `disconnected` follows `EPIPE`.
                _ => {}
            }
        } else if self.delivered == self.sent {
            let times = &mut self.times_ns;
            let round_trip_ns = percentile(times, 50).zip(percentile(times, 99));
            self.finish(Ok(BenchResult {
                messages: self.delivered,
                elapsed_ns: nanoseconds(now - self.began),
                round_trip_ns: round_trip_ns.map(Into::into),
            }));
        }
    }
}

/// The callbacks ignore a message that failed because the channel ended. `disconnected` follows,
/// and reports the cause.
impl ChannelHandler for BenchRound {
    fn connected(&mut self, channel: ArcBorrow<'_, Channel>) {
        self.began = Instant::now();
        self.advance(channel, 0);
    }

    fn receive(
        &mut self,
        channel: ArcBorrow<'_, Channel>,
        _: &IncomingMessage,
        data: &[u8],
        _: Option<&Buffer>,
    ) -> Result {
        let time = nanoseconds(self.last_sent.elapsed());
        let is_expected =
            self.test == BenchTest::RoundTrip && *data == self.message(self.delivered);
        if is_expected && self.times_ns.push_within_capacity(time).is_ok() {
            self.advance(channel, 1);
        } else {
            self.finish(Err(EBADMSG));
        }
        Ok(())
    }

    fn sent(&mut self, channel: ArcBorrow<'_, Channel>, count: u32, outcome: Outcome) {
        if self.test == BenchTest::Rate && outcome == Outcome::Delivered {
            self.advance(channel, count.into());
        }
    }

    fn done(&mut self, channel: ArcBorrow<'_, Channel>, _: usize, result: &OpResult) {
        match result.status.map_err(Error::from) {
            Ok(()) => self.advance(channel, 1),
            Err(error) if error == EPIPE => {}
            Err(error) => self.finish(Err(error)),
        }
    }

    fn writable(&mut self, channel: ArcBorrow<'_, Channel>) {
        self.advance(channel, 0);
    }

    fn disconnected(&mut self, _: ArcBorrow<'_, Channel>, error: Error) {
        self.finish(Err(error));
    }
}
