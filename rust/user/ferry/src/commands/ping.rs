// SPDX-License-Identifier: GPL-2.0

//! `ferry ping`: has the module time round trips to a peer's echo service.

use std::{thread, time::Duration};

use anyhow::Context;
use ferry_netlink::{text::number, Client, Peer, Ping};
use serde::Serialize;

use crate::{
    output::Output,
    query::{parse_destination, DestinationKind},
    source,
};

// How to reach a node's echo service; `ferry bench` shares it. This is no doc comment, since clap
// would show that as the command's help.
#[derive(clap::Args)]
pub struct EchoTarget {
    /// The node's GID, IP address or name
    #[arg(value_name = "DEST")]
    pub destination: String,

    /// Read DEST as this, rather than by its looks
    #[arg(long = "as", value_name = "KIND")]
    kind: Option<DestinationKind>,

    /// Dial from this IP address, GID, interface or DEV[/PORT]
    #[arg(short = 'I', long)]
    source: Option<String>,

    /// Give up after this many milliseconds
    #[arg(long, value_name = "MS", default_value_t = 10_000, value_parser = number::<u32>)]
    timeout: u32,

    /// The port number on which the node listens, if not this one's
    #[arg(long, value_name = "NUMBER", value_parser = number::<u16>)]
    port_number: Option<u16>,

    /// Use this partition
    #[arg(long, value_parser = number::<u16>)]
    pkey: Option<u16>,

    /// The traffic class, or the ToS
    #[arg(long, value_name = "CLASS", value_parser = number::<u8>)]
    tclass: Option<u8>,
}

impl EchoTarget {
    pub fn to_ping(&self, client: &mut Client, size: u32) -> anyhow::Result<Ping> {
        let destination = parse_destination(&self.destination, self.kind, &client.ports()?)?;
        let find = |text| source::find(client, text, &destination);
        Ok(Ping {
            source: self.source.as_deref().map(find).transpose()?,
            destination,
            port_number: self.port_number,
            pkey: self.pkey,
            traffic_class: self.tclass,
            size,
            timeout_ms: self.timeout,
        })
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: EchoTarget,

    /// How many messages to send
    #[arg(short, long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,

    /// Seconds between them
    #[arg(short, long, value_name = "SECONDS", default_value = "0.2", value_parser = seconds)]
    interval: Duration,

    /// Bytes in each, up to 4096
    #[arg(short, long, value_name = "BYTES", default_value_t = 64, value_parser = number::<u32>)]
    size: u32,
}

fn seconds(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// The command's JSON.
#[derive(Serialize)]
struct Summary<'a> {
    destination: &'a str,
    peer: Option<Peer>,
    size: u32,
    sent: usize,
    received: usize,
    rtt_us: Vec<f64>,
    rtt_min_us: f64,
    rtt_avg_us: f64,
    rtt_max_us: f64,
}

/// A channel loses nothing, so the first ping that fails ends the command.
pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let (mut client, name) = (Client::open()?, &arguments.target.destination);
    let ping = arguments.target.to_ping(&mut client, arguments.size)?;
    let (mut times, mut last) = (Vec::new(), None);
    for sequence in 1..=arguments.count {
        if sequence > 1 {
            thread::sleep(arguments.interval);
        }
        let answer = client.ping(&ping);
        let (peer, time) = answer.with_context(|| format!("cannot ping {name}"))?;
        let time = time.as_nanos() as f64 / 1000.0;
        if !output.json {
            let address = match ping.destination.link_local() {
                Some(_) => ping.destination.to_string(),
                None => peer.address_text().unwrap_or_default(),
            };
            let size = ping.size;
            let line = format!("{size} bytes from {address}: seq={sequence} time={time:.1} us");
            output.print(&(), [line])?;
        }
        times.push(time);
        last = Some(peer);
    }
    let summary = Summary {
        destination: name,
        peer: last,
        size: ping.size,
        sent: times.len(),
        received: times.len(),
        rtt_min_us: times.iter().copied().fold(f64::MAX, f64::min),
        rtt_avg_us: times.iter().sum::<f64>() / times.len() as f64,
        rtt_max_us: times.iter().copied().fold(0.0, f64::max),
        rtt_us: times,
    };
    let line = format!(
        "{} sent, {} received; round trip min/avg/max {:.1}/{:.1}/{:.1} us",
        summary.sent, summary.received, summary.rtt_min_us, summary.rtt_avg_us, summary.rtt_max_us
    );
    output.print(&summary, [line])
}
