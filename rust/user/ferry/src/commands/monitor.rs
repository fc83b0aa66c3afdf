// SPDX-License-Identifier: GPL-2.0

//! `ferry monitor`: prints the module's events as they happen.

use std::{fmt, time::SystemTime};

use anyhow::bail;
use ferry_netlink::{Client, Errno, Event};
use serde::Serialize;

use crate::output::{field, port_name, Output};

#[derive(clap::Args)]
pub struct Arguments {
    /// Stop after this many events
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,

    /// Begin each line with the time, in seconds since 1970
    #[arg(short, long)]
    timestamp: bool,
}

/// An event, with its name and the time at which it was read.
#[derive(Serialize)]
struct EventView {
    time: f64,
    event: &'static str,
    #[serde(flatten)]
    details: Event,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let mut client = Client::open()?;
    client.watch_module()?;
    client.subscribe()?;
    for _ in 0..arguments.count.unwrap_or(u64::MAX) {
        let (event, details) = next_event(&mut client)?;
        let time = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
        let view = EventView {
            time,
            event,
            details,
        };
        let stamp = arguments.timestamp.then(|| format!("{time:.6} "));
        output.print(&view, [format!("{}{view}", stamp.unwrap_or_default())])?;
    }
    Ok(())
}

/// Waits for an event, and returns it with its name. An overrun of the socket becomes the event
/// `events-lost`.
fn next_event(client: &mut Client) -> anyhow::Result<(&'static str, Event)> {
    loop {
        let message = match client.notification() {
            Err(error) if error.is(Errno::ENOBUFS) => {
                return Ok(("events-lost", Event::default()));
            }
            other => other?,
        };
        if message.is_module_change() {
            bail!("the rdma_ferry module was unloaded");
        }
        if let Some(details) = Event::decode(&message)? {
            return Ok((details.name(), details));
        }
    }
}

impl fmt::Display for EventView {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let event = &self.details;
        write!(out, "{}", self.event)?;
        field(out, "node", event.node.as_ref())?;
        field(out, "peer", event.node_id.as_ref())?;
        field(out, "incarnation", event.incarnation.as_ref())?;
        field(out, "dev", port_name(&event.device, event.port))?;
        field(out, "trap", event.trap)?;
        if self.event.starts_with("peer-") || self.event.starts_with("lane-") {
            field(out, "at", event.gid.map(|gid| gid.address()))?;
        } else {
            field(out, "gid", event.gid)?;
        }
        field(out, "error", event.error.as_ref())
    }
}
