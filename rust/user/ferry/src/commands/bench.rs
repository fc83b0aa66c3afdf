// SPDX-License-Identifier: GPL-2.0

//! `ferry bench`: runs rounds of the module's benchmark against a peer, and prints the medians.

use std::time::Duration;

use anyhow::Context;
use ferry_netlink::{
    bench::{Round, Test, ROUND_MAX},
    Client, Peer,
};
use serde::Serialize;

use super::ping::EchoTarget;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: EchoTarget,

    /// Rounds of each test
    #[arg(short, long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,

    /// Milliseconds in a round
    #[arg(long, value_name = "MS", default_value_t = ROUND_MAX.as_millis() as u64,
          value_parser = clap::value_parser!(u64).range(1..=ROUND_MAX.as_millis() as u64))]
    duration: u64,
}

/// The message size of a test, and the number of messages in all its rounds.
#[derive(Serialize)]
struct Load {
    size: u32,
    messages: u64,
}

#[derive(Serialize)]
struct RoundTrip {
    #[serde(flatten)]
    load: Load,
    median_us: f64,
    p99_us: f64,
}

/// The result of the rate test or the throughput test.
#[derive(Serialize)]
struct Stream {
    #[serde(flatten)]
    load: Load,
    messages_per_second: f64,
    bytes_per_second: f64,
}

/// The command's JSON.
#[derive(Serialize)]
struct Summary<'a> {
    destination: &'a str,
    peer: &'a Peer,
    round_trip: RoundTrip,
    rate: Stream,
    throughput: Stream,
}

/// The median of `figure` over the rounds, of which there has to be at least one.
fn median(rounds: &[Round], figure: impl Fn(&Round) -> f64) -> f64 {
    let mut figures: Vec<_> = rounds.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

fn load(rounds: &[Round]) -> Load {
    Load {
        size: rounds[0].size,
        messages: rounds.iter().map(|round| round.messages).sum(),
    }
}

fn round_trip(rounds: &[Round]) -> RoundTrip {
    RoundTrip {
        load: load(rounds),
        median_us: median(rounds, |round| round.median.as_nanos() as f64 / 1e3),
        p99_us: median(rounds, |round| round.p99.as_nanos() as f64 / 1e3),
    }
}

fn stream(rounds: &[Round]) -> Stream {
    let load = load(rounds);
    let per_second = |round: &Round| round.messages as f64 / round.elapsed.as_secs_f64();
    let rate = median(rounds, per_second);
    Stream {
        messages_per_second: rate,
        bytes_per_second: rate * f64::from(load.size),
        load,
    }
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let (mut client, name) = (Client::open()?, &arguments.target.destination);
    let ping = arguments.target.to_ping(&mut client, 0)?;
    let duration = Duration::from_millis(arguments.duration);
    let mut rounds_of = |test| {
        let rounds = (0..arguments.count).map(|_| client.bench(&ping, test, duration));
        let rounds: Result<Vec<_>, _> = rounds.collect();
        rounds.with_context(|| format!("cannot measure against {name}"))
    };
    let round_trip = round_trip(&rounds_of(Test::RoundTrip)?);
    let rate = stream(&rounds_of(Test::Rate)?);
    let large = rounds_of(Test::Throughput)?;
    let throughput = stream(&large);
    let (median_us, p99_us) = (round_trip.median_us, round_trip.p99_us);
    let times = format!("median {median_us:.1} us, 99th percentile {p99_us:.1} us");
    let messages = format!("{:.0} messages/s", rate.messages_per_second);
    let megabytes = format!("{:.1} MB/s", throughput.bytes_per_second / 1e6);
    let lines = [
        format!("round trip, {} bytes: {times}", round_trip.load.size),
        format!("rate, {} bytes: {messages}", rate.load.size),
        format!("throughput, {} bytes: {megabytes}", throughput.load.size),
    ];
    let summary = Summary {
        destination: name,
        peer: &large[large.len() - 1].peer,
        round_trip,
        rate,
        throughput,
    };
    output.print(&summary, lines)
}
