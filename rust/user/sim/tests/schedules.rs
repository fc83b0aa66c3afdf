// SPDX-License-Identifier: GPL-2.0

//! Proves that the protocol keeps its guarantees through thousands of random schedules with each
//! level of [`Faults`], and that it meets its targets for round trips, slow lanes and channels.
//!
//! `FERRY_SIM_SEEDS=FIRST..END` chooses other seeds, and `FERRY_SIM_TRACE=1` prints what happens.

use std::ops::Range;
use std::panic::catch_unwind;

use ferry_proto::proto::msg::Error;
use ferry_sim::scenario::{self, Release, DEPTH, ROUND_TRIP_MS};
use ferry_sim::{run, Faults, Tally};

const SEEDS: Range<u64> = 0..1100;
/// Several failures show more of a cause than the first alone.
const FAILURES_MAX: usize = 8;

/// The events that the schedules must reach with every level of faults.
const TRAFFIC: &[&str] = &[
    "keys",
    "replies written",
    "recalls of keys",
    "keys invalidated by frames",
    "bulk data in frames",
    "buffers ahead",
    "full send queues",
    "rewinds",
    "rings grown",
    "rings shrunk",
    "keys for replies",
    "replies in frames",
    "further queues",
    "acceptors on further queues",
    "idle queues closed",
    "lanes without features",
    "atomic callbacks",
    "messages from their frames",
    "data on further queues",
    "messages",
    "bulk messages",
    "loans ahead",
    "replies",
    "reads",
    "writes",
    "signals",
    "revocations",
    "full windows",
    "failed allocations",
    "not delivered",
    "connects with data",
    "refusals",
    "copied replies",
    "eofs",
    "discards",
    "graceful closes cut short",
    "aborts",
];

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("FERRY_SIM_SEEDS").ok()?;
    let (first, end) = text
        .split_once("..")
        .expect("FERRY_SIM_SEEDS is FIRST..END");
    Some(first.parse().expect("a first seed")..end.parse().expect("an end"))
}

/// Runs the schedules, and checks that they reached all of [`TRAFFIC`] and `also`.
fn survive(faults: Faults, also: &[&str]) {
    let mut total = Tally::default();
    let mut failed = Vec::new();
    for seed in chosen_seeds().unwrap_or(SEEDS) {
        let Ok(tally) = catch_unwind(|| run(seed, faults)) else {
            println!("{faults:?}: FERRY_SIM_SEEDS={seed}..{} fails", seed + 1);
            failed.push(seed);
            if failed.len() == FAILURES_MAX {
                break;
            }
            continue;
        };
        for (event, count) in tally.0 {
            *total.0.entry(event).or_default() += count;
        }
    }
    println!("{faults:?}: {:?}", total.0);
    assert!(failed.is_empty(), "{faults:?}: seeds {failed:?} fail");
    if chosen_seeds().is_none() {
        for event in TRAFFIC.iter().chain(also) {
            let count = total.0.get(event);
            assert!(count >= Some(&100), "the schedules hardly reach {event}");
        }
    }
}

#[test]
fn channels_share_healthy_lanes() {
    survive(
        Faults::Delays,
        &[
            "floods",
            "graceful closes",
            "graceful closes of old peers",
            "unequal lanes",
            "speeds",
            "replies out of turn",
            "ticks with several lanes",
            "later pieces on later lanes",
        ],
    );
}

#[test]
fn channels_outlive_their_lanes() {
    survive(
        Faults::Cuts,
        &[
            "retransmissions",
            "graceful closes",
            "graceful closes of old peers",
            "silent lanes",
            "unresponsive lanes",
            "stranded writes",
            "further queues lost",
        ],
    );
}

#[test]
fn clients_are_told_of_lost_peers() {
    survive(
        Faults::Outages,
        &[
            "unknown",
            "resets",
            "peers given up",
            "restarts noticed",
            "deaths",
        ],
    );
}

#[test]
fn forged_frames_do_no_harm() {
    survive(Faults::Forgery, &["violations"]);
}

#[test]
fn a_seed_decides_the_schedule() {
    assert_eq!(run(7, Faults::Outages), run(7, Faults::Outages));
    assert_ne!(run(7, Faults::Outages), run(8, Faults::Outages));
}

#[test]
fn a_full_depth_of_requests_for_bulk_data_takes_one_round_trip() {
    // The shorter bulk data travels in frames, and the longer is written by an eager key.
    for len in [400, 4000] {
        let round_trips = |acceptor| scenario::time_requests(acceptor, len) / ROUND_TRIP_MS;
        assert_eq!(round_trips(Release::Present), 1, "{len} bytes");
        assert!(round_trips(Release::Previous) > DEPTH.into(), "{len} bytes");
    }
}

#[test]
fn a_lane_a_tenth_as_fast_takes_no_load_and_is_not_failed() {
    // The shorter messages come with eager keys, and the longer are borrowed in pieces.
    for (channels, len) in [(1, 8000), (4, 8000), (1, 24_000)] {
        for slow in 0..2 {
            let [fast, slow] = scenario::load_unequal_lanes(channels, slow, len);
            assert!(
                fast > 500_000 && slow < 1000,
                "{channels} of {len}: {fast}, {slow}"
            );
        }
    }
}

#[test]
fn only_the_previous_release_is_held_to_256_channels() {
    assert_eq!(scenario::open_one_more_than(Release::Present, 1100), Ok(()));
    let refused = scenario::open_one_more_than(Release::Previous, 256);
    assert_eq!(refused, Err(Error::TooManyChannels));
}
