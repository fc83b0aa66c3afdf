// SPDX-License-Identifier: GPL-2.0

//! The netlink commands `peer-ping` and `peer-bench`, which [`crate::diag`] carries out.

use super::{attributes::Reason, paths, Control, WAIT_MAX_MS};
use crate::{
    bindings as c,
    diag::{BenchTest, CallerId, PingOptions, Pinger},
    msg::{excluded_error, NodeSession, PeerTarget},
    os::genetlink::Request,
    proto::msg::INLINE_MAX,
};
use kernel::{prelude::*, sync::Arc};

const DEFAULT_TIMEOUT_MS: u32 = 10_000;
const DEFAULT_PING_SIZE: u32 = 64;
const BENCH_DURATION_MAX_MS: u32 = 1000;

/// Attaches the likely cause of a failed ping or benchmark to the netlink request.
fn explain(request: &Request<'_>, error: Error) -> Error {
    let no_service = if request.has(c::FERRY_A_PEER_NAME) {
        c"the name is unknown, or the node there has no echo service: run 'ferry set echo on' on it"
    } else {
        c"the node has no echo service: run 'ferry set echo on' on it"
    };
    let no_node = c"no node listens there: load rdma_ferry and run 'ferry set echo on' on it";
    let not_admitted =
        c"one machine does not admit the other: use 'ferry key load' or 'ferry admit set' on both";
    let bad_mtu = c"large packets are lost on the way: check the MTUs of the switches";
    let excluded =
        c"the rules for ports at one end exclude the port: see 'ferry port rules' on both";
    let no_version = c"the nodes share no version of the protocol";
    let reasons: &[Reason] = &[
        (ECONNREFUSED, no_node),
        (ENOENT, no_service),
        (ETIMEDOUT, c"there was no answer in time"),
        (EBADMSG, c"the answer differs from the ping"),
        (ESHUTDOWN, c"the node has stopped its echo service"),
        (ECONNRESET, c"the node has stopped or restarted"),
        (EPERM, not_admitted),
        (EKEYREJECTED, c"the nodes share no cluster key"),
        (EMSGSIZE, bad_mtu),
        (excluded_error(), excluded),
        (EPROTONOSUPPORT, no_version),
    ];
    request.explain(error, Iterator::chain(reasons.iter(), paths::REASONS))
}

fn read_options(request: &Request<'_>) -> Result<PingOptions> {
    let dest = request.dest([
        c::FERRY_A_PEER_NAME,
        c::FERRY_A_PEER_ADDRESS,
        c::FERRY_A_PEER_GID,
    ])?;
    let target = PeerTarget {
        dest: dest.ok_or_else(|| request.refuse(EINVAL, c"give a name, an address or a GID"))?,
        source: request.get(c::FERRY_A_PEER_SOURCE).unwrap_or_default(),
        port: request.get(c::FERRY_A_PEER_PORT_NUMBER).unwrap_or(0),
        pkey: request.get(c::FERRY_A_PEER_PKEY).unwrap_or(0),
        traffic_class: request.get(c::FERRY_A_PEER_TRAFFIC_CLASS).unwrap_or(0),
    };
    let timeout_ms = match request.timeout_ms(c::FERRY_A_PEER_TIMEOUT_MS) {
        0 => DEFAULT_TIMEOUT_MS,
        // A ping waits twice: for its channel to connect, and for the answer.
        timeout_ms => timeout_ms.min(WAIT_MAX_MS / 2),
    };
    Ok(PingOptions {
        net: request.net.clone(),
        target,
        timeout_ms,
    })
}

impl Control {
    /// Calls `work` with the pinger of the request's socket, and explains the errors of `work`.
    fn with_pinger<T>(
        &self,
        request: &Request<'_>,
        work: impl FnOnce(&Pinger) -> Result<T>,
    ) -> Result<(T, NodeSession)> {
        let caller = CallerId {
            net: request.net.id(),
            number: request.port_id(),
        };
        self.diag.with_pinger(
            caller,
            || request.is_abandoned(),
            read_options(request)?,
            |pinger| work(pinger).map_err(|error| explain(request, error)),
        )
    }

    pub(crate) fn ping(self: &Arc<Self>, request: &Request<'_>) -> Result {
        self.defer(request, Self::answer_ping)
    }

    fn answer_ping(&self, request: &Request<'_>) -> Result {
        let size = request.get(c::FERRY_A_PEER_SIZE);
        let size = size.unwrap_or(DEFAULT_PING_SIZE) as usize;
        if size > INLINE_MAX {
            return Err(request.refuse(EMSGSIZE, c"a ping has at most 4096 bytes"));
        }
        let (round_trip, (node, session)) =
            self.with_pinger(request, |pinger| match pinger.ping(size) {
                // A probe only asks whether a node answers, with or without an echo service.
                Err(_) if request.has(c::FERRY_A_PEER_PROBE) && pinger.lacks_service() => Ok(None),
                result => result.map(Some),
            })?;
        request.reply(|message| {
            message.put_some(c::FERRY_A_PEER_ROUND_TRIP_NS, round_trip)?;
            self.put_session(message, &node, &session)
        })
    }

    pub(crate) fn bench(self: &Arc<Self>, request: &Request<'_>) -> Result {
        self.defer(request, Self::answer_bench)
    }

    fn answer_bench(&self, request: &Request<'_>) -> Result {
        let test = match request.get(c::FERRY_A_PEER_TEST) {
            Some(c::FERRY_BENCH_TEST_ROUND_TRIP) => BenchTest::RoundTrip,
            Some(c::FERRY_BENCH_TEST_RATE) => BenchTest::Rate,
            Some(c::FERRY_BENCH_TEST_THROUGHPUT) => BenchTest::Throughput,
            _ => return Err(request.refuse(EINVAL, c"name a test")),
        };
        let duration_ms = request.get(c::FERRY_A_PEER_DURATION_MS);
        let duration_ms = duration_ms.unwrap_or(BENCH_DURATION_MAX_MS);
        if !(1..=BENCH_DURATION_MAX_MS).contains(&duration_ms) {
            return Err(request.refuse(ERANGE, c"a round lasts from 1 to 1000 ms"));
        }
        let (result, (node, session)) =
            self.with_pinger(request, |pinger| self.diag.bench(pinger, test, duration_ms))?;
        request.reply(|message| {
            message.put(c::FERRY_A_PEER_SIZE, &test.size())?;
            message.put(c::FERRY_A_PEER_MESSAGES, &result.messages)?;
            message.put(c::FERRY_A_PEER_ELAPSED_NS, &result.elapsed_ns)?;
            if let Some([median, p99]) = result.round_trip_ns {
                message.put(c::FERRY_A_PEER_ROUND_TRIP_NS, &median)?;
                message.put(c::FERRY_A_PEER_ROUND_TRIP_P99_NS, &p99)?;
            }
            self.put_session(message, &node, &session)
        })
    }
}
