// SPDX-License-Identifier: GPL-2.0

//! `ferry monitor`.

use std::{fmt, time::SystemTime};

use anyhow::bail;
use ferry_netlink::{event::Event, Client, Errno, Gid};
use serde::Serialize;

use crate::output::{field, Output};

#[derive(clap::Args)]
pub struct Arguments {
    /// Stop after this many events
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,

    /// Begin each line with the time, in seconds since 1970
    #[arg(short, long)]
    timestamp: bool,
}

#[derive(Default, Serialize)]
struct EventView {
    time: f64,
    event: &'static str,
    device: Option<String>,
    port: Option<u32>,
    gid: Option<Gid>,
    trap: Option<u32>,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let mut client = Client::open()?;
    client.watch_module()?;
    client.subscribe()?;
    for _ in 0..arguments.count.unwrap_or(u64::MAX) {
        let mut view = next_event(&mut client)?;
        view.time = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
        let time = if arguments.timestamp {
            format!("{:.6} ", view.time)
        } else {
            String::new()
        };
        output.print(&view, [format_args!("{time}{view}")])?;
    }
    Ok(())
}

fn next_event(client: &mut Client) -> anyhow::Result<EventView> {
    loop {
        let message = match client.notification() {
            Err(error) if error.errno() == Errno::ENOBUFS => {
                return Ok(EventView {
                    event: "events-lost",
                    ..EventView::default()
                });
            }
            other => other?,
        };
        if message.is_module_change() {
            bail!("the rdma_ferry module was unloaded");
        }
        if let Some(event) = Event::decode(&message)? {
            let (
                name,
                Event {
                    device,
                    port,
                    gid,
                    trap,
                    ..
                },
            ) = (event.name(), event);
            return Ok(EventView {
                time: 0.0,
                event: name,
                device,
                port,
                gid,
                trap,
            });
        }
    }
}

impl fmt::Display for EventView {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.event)?;
        field(out, "dev", self.device.as_ref())?;
        self.port.map_or(Ok(()), |port| write!(out, "/{port}"))?;
        field(out, "trap", self.trap)?;
        field(out, "gid", self.gid)
    }
}
