// SPDX-License-Identifier: GPL-2.0

//! The sending end of a round. It runs in its channel's callbacks, as a client in a hurry would.

use super::{sink::ANSWER, DEPTH};
use crate::{
    control::ping::Bell,
    msg::{Action, Buffer, Channel, Completion, Handler, Incoming, Op, Outcome},
    rdma::{ClientMemory, Scratch},
};
use kernel::{
    prelude::*,
    sync::{Arc, ArcBorrow, SpinLock},
    time::{Delta, Instant, Monotonic},
};

const SMALL: usize = 64;
/// Small messages that are out at once. They fit in the default window.
const SMALL_WINDOW: u64 = 512;
/// Round trips after which a round ends early.
const TIMES_MAX: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Test {
    RoundTrip,
    Rate,
    Throughput,
}

impl Test {
    pub(super) fn size(self) -> u32 {
        match self {
            Self::Throughput => Scratch::LEN,
            _ => SMALL as u32,
        }
    }

    fn window(self) -> u64 {
        match self {
            Self::RoundTrip => 1,
            Self::Rate => SMALL_WINDOW,
            Self::Throughput => DEPTH.into(),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Figures {
    pub(super) messages: u64,
    /// From the first message until the last was known to be delivered.
    pub(super) elapsed_ns: u64,
    /// The median and the 99th percentile.
    pub(super) round_trip_ns: Option<[u64; 2]>,
}

type Slot = Arc<SpinLock<Option<Result<Figures>>>>;

pub(super) struct Round {
    test: Test,
    duration: Delta,
    bulk: ClientMemory,
    began: Instant<Monotonic>,
    last_sent: Instant<Monotonic>,
    sent: u64,
    delivered: u64,
    times_ns: KVVec<u64>,
    /// Until the round is over.
    report: Option<(Slot, Bell)>,
}

fn nanoseconds(time: Delta) -> u64 {
    time.as_nanos().max(0) as u64
}

fn percentile(times: &mut [u64], percent: usize) -> Option<u64> {
    let rank = (times.len() * percent).div_ceil(100).checked_sub(1)?;
    Some(*times.select_nth_unstable(rank).1)
}

impl Round {
    /// When it is over, it fills `outcome` and rings `bell`.
    pub(super) fn new(
        test: Test,
        duration_ms: u32,
        zeros: &Scratch,
        outcome: &Slot,
        bell: Bell,
    ) -> Result<Self> {
        let (bulk, times) = match test {
            Test::RoundTrip => (ClientMemory::EMPTY, TIMES_MAX),
            Test::Rate => (ClientMemory::EMPTY, 0),
            Test::Throughput => (zeros.memory(test.size())?, 0),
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
            times_ns: KVVec::with_capacity(times, GFP_KERNEL)?,
            report: Some((outcome.clone(), bell)),
        })
    }

    fn message(&self, number: u64) -> [u8; SMALL] {
        let mut message = [number as u8; SMALL];
        message[0] = if self.test == Test::RoundTrip {
            ANSWER
        } else {
            0
        };
        message
    }

    fn finish(&mut self, result: Result<Figures>) {
        if let Some((outcome, bell)) = self.report.take() {
            *outcome.lock() = Some(result);
            bell.ring();
        }
    }

    fn fill_window(&mut self, channel: ArcBorrow<'_, Channel>) -> Result {
        while self.sent - self.delivered < self.test.window() {
            match self.test {
                Test::Throughput => channel.submit(Action::Send, Op::bulk_only(self.bulk), 0),
                _ => channel.send(&self.message(self.sent)),
            }?;
            self.sent += 1;
        }
        Ok(())
    }

    /// `count` more messages have been delivered.
    fn advance(&mut self, channel: ArcBorrow<'_, Channel>, count: u64) {
        if self.report.is_none() {
            return;
        }
        let now = Instant::now();
        self.delivered = self.sent.min(self.delivered + count);
        if self.sent == 0 || (now - self.began < self.duration && self.times_ns.len() < TIMES_MAX) {
            self.last_sent = now;
            match self.fill_window(channel) {
                Err(error) if error != EAGAIN && error != EPIPE => self.finish(Err(error)),
                // A callback follows either.
                _ => {}
            }
        } else if self.delivered == self.sent {
            let times = &mut self.times_ns;
            let round_trip_ns = percentile(times, 50).zip(percentile(times, 99));
            self.finish(Ok(Figures {
                messages: self.delivered,
                elapsed_ns: nanoseconds(now - self.began),
                round_trip_ns: round_trip_ns.map(Into::into),
            }));
        }
    }
}

/// After any outcome but `Delivered`, the disconnect that follows tells why.
impl Handler for Round {
    fn connected(&mut self, channel: ArcBorrow<'_, Channel>) {
        self.began = Instant::now();
        self.advance(channel, 0);
    }

    fn receive(
        &mut self,
        channel: ArcBorrow<'_, Channel>,
        _: &Incoming,
        data: &[u8],
        _: Option<&Buffer>,
    ) -> Result {
        let time = nanoseconds(self.last_sent.elapsed());
        let is_expected = self.test == Test::RoundTrip && *data == self.message(self.delivered);
        if is_expected && self.times_ns.push_within_capacity(time).is_ok() {
            self.advance(channel, 1);
        } else {
            self.finish(Err(EBADMSG));
        }
        Ok(())
    }

    fn sent(&mut self, channel: ArcBorrow<'_, Channel>, count: u32, outcome: Outcome) {
        if self.test == Test::Rate && outcome == Outcome::Delivered {
            self.advance(channel, count.into());
        }
    }

    fn done(&mut self, channel: ArcBorrow<'_, Channel>, _: usize, result: &Completion) {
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
