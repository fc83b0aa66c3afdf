// SPDX-License-Identifier: GPL-2.0

//! Measuring the message service against another node.

use std::time::Duration;

use crate::{resolver::milliseconds, uapi::*, Client, Peer, Ping, Result};

/// The longest round that the kernel runs.
pub const ROUND_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Test {
    RoundTrip = FERRY_BENCH_TEST_ROUND_TRIP,
    Rate = FERRY_BENCH_TEST_RATE,
    Throughput = FERRY_BENCH_TEST_THROUGHPUT,
}

/// The result of one round of a test.
pub struct Round {
    pub peer: Peer,
    /// Bytes in each message.
    pub size: u32,
    pub messages: u64,
    pub elapsed: Duration,
    /// The median round trip. It and `p99` are zero except in [`Test::RoundTrip`].
    pub median: Duration,
    pub p99: Duration,
}

impl Client {
    /// Runs one round against the destination of `ping`. The test sets the size, and not `ping`.
    pub fn bench(&mut self, ping: &Ping, test: Test, duration: Duration) -> Result<Round> {
        let request = ping
            .to_attributes()?
            .put(FERRY_A_PEER_TEST, &(test as u32))
            .put(FERRY_A_PEER_DURATION_MS, &milliseconds(duration));
        let reply = self.dial(FERRY_CMD_PEER_BENCH, ping, &request)?;
        let time = |kind| Result::Ok(Duration::from_nanos(reply.get(kind)?.unwrap_or(0)));
        Ok(Round {
            peer: Peer::decode(&reply)?,
            size: reply.require(FERRY_A_PEER_SIZE)?,
            messages: reply.require(FERRY_A_PEER_MESSAGES)?,
            elapsed: time(FERRY_A_PEER_ELAPSED_NS)?,
            median: time(FERRY_A_PEER_ROUND_TRIP_NS)?,
            p99: time(FERRY_A_PEER_ROUND_TRIP_P99_NS)?,
        })
    }
}
