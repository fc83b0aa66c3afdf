// SPDX-License-Identifier: GPL-2.0

//! Thousands of schedules in each weather.
//!
//! `FERRY_SIM_SEEDS=FIRST..END` chooses other seeds, and `FERRY_SIM_TRACE=1` prints what happens.

use std::ops::Range;
use std::panic::catch_unwind;

use ferry_sim::{run, Tally, Weather};

const SEEDS: Range<u64> = 0..1200;

const TRAFFIC: [&str; 11] = [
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
];

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("FERRY_SIM_SEEDS").ok()?;
    let (first, end) = text
        .split_once("..")
        .expect("FERRY_SIM_SEEDS is FIRST..END");
    Some(first.parse().expect("a first seed")..end.parse().expect("an end"))
}

/// Runs the schedules, and checks that they reached all of [`TRAFFIC`] and `also`.
fn survive(weather: Weather, also: &[&str]) {
    let mut total = Tally::default();
    for seed in chosen_seeds().unwrap_or(SEEDS) {
        let tally = catch_unwind(|| run(seed, weather))
            .unwrap_or_else(|_| panic!("{weather:?}: FERRY_SIM_SEEDS={seed}..{} fails", seed + 1));
        for (what, count) in tally.0 {
            *total.0.entry(what).or_default() += count;
        }
    }
    println!("{weather:?}: {:?}", total.0);
    for what in TRAFFIC
        .iter()
        .chain(also)
        .filter(|_| chosen_seeds().is_none())
    {
        assert!(
            total.0.get(what) >= Some(&100),
            "the schedules hardly reach {what}"
        );
    }
}

#[test]
fn channels_share_healthy_lanes() {
    survive(
        Weather::Calm,
        &[
            "floods",
            "ticks with several lanes",
            "later pieces on later lanes",
        ],
    );
}

#[test]
fn channels_outlive_their_lanes() {
    survive(
        Weather::Cuts,
        &["replays", "silent lanes", "mute lanes", "stranded writes"],
    );
}

#[test]
fn clients_are_told_of_lost_peers() {
    survive(
        Weather::Outages,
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
    survive(Weather::Forgery, &["violations"]);
}

#[test]
fn a_seed_decides_the_schedule() {
    assert_eq!(run(7, Weather::Outages), run(7, Weather::Outages));
    assert_ne!(run(7, Weather::Outages), run(8, Weather::Outages));
}
