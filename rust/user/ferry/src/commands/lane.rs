// SPDX-License-Identifier: GPL-2.0

//! `ferry lane`.

use std::fmt;

use anyhow::ensure;
use ferry_netlink::{lane::Lane, text::number, uapi::FERRY_LANE_STATE_UNREACHED, Client, Errno};

use crate::{
    output::{field, nonzero, port_name, Output},
    query::PortArguments,
};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,

    #[command(flatten)]
    list: List,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the lanes in this network namespace (the default)
    #[command(alias = "show")]
    List(List),
    /// Move the traffic off lanes, and keep them down
    Disable {
        #[command(flatten)]
        lanes: Choice,

        /// Even the last lane of a session
        #[arg(short, long)]
        force: bool,
    },
    /// Let lanes connect again
    Enable(Choice),
}

#[derive(clap::Args)]
struct List {
    /// Also the pairs of ports that have never been connected
    #[arg(short, long)]
    all: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Choice {
    /// As `ferry lane list` prints them
    #[arg(value_name = "ID", value_parser = number::<u64>)]
    ids: Vec<u64>,

    /// All lanes that this RDMA device or port has now
    #[arg(long, alias = "dev", value_name = "DEV[/PORT]")]
    device: Option<String>,
}

impl Choice {
    fn ids(self, client: &mut Client) -> anyhow::Result<Vec<u64>> {
        let Some(device) = self.device else {
            return Ok(self.ids);
        };
        let (_, ports) = PortArguments::of_device(&device).select(client)?;
        let mut lanes = client.lanes()?;
        lanes.retain(|lane| {
            let mut ports = ports.iter();
            ports.any(|it| lane.device.as_ref() == Some(&it.device) && lane.port == Some(it.number))
        });
        ensure!(!lanes.is_empty(), "{device} has no lane");
        Ok(lanes.iter().map(|lane| lane.id).collect())
    }
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let mut client = Client::open()?;
    match arguments.action.unwrap_or(Action::List(arguments.list)) {
        Action::List(List { all }) => {
            let mut lanes = client.lanes()?;
            lanes.retain(|lane| all || !lane.is(FERRY_LANE_STATE_UNREACHED));
            return output.print(&lanes, lanes.iter().map(Line));
        }
        Action::Disable { lanes, force } => change("disable", lanes.ids(&mut client)?, |id| {
            client.disable_lane(id, force)
        })?,
        Action::Enable(lanes) => change("enable", lanes.ids(&mut client)?, |id| {
            client.enable_lane(id)
        })?,
    }
    output.done()
}

/// Goes on after a failure, so that one session does not keep a device from being drained.
fn change(
    verb: &str,
    ids: Vec<u64>,
    mut apply: impl FnMut(u64) -> ferry_netlink::Result<()>,
) -> anyhow::Result<()> {
    let failure = |id| {
        let error = apply(id).err()?;
        let remedy = match error.errno() {
            Errno::EBUSY => " (--force does it anyway)",
            _ => "",
        };
        Some(format!("cannot {verb} lane {id}: {error}{remedy}"))
    };
    let failures: Vec<_> = ids.into_iter().filter_map(failure).collect();
    ensure!(failures.is_empty(), failures.join("; "));
    Ok(())
}

struct Line<'a>(&'a Lane);

impl fmt::Display for Line<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lane = self.0;
        write!(out, "{}: {}", lane.id, lane.state)?;
        field(out, "node", lane.node.as_ref())?;
        field(out, "session", Some(lane.session))?;
        field(out, "peer", lane.node_id.as_ref())?;
        field(out, "dev", port_name(&lane.device, lane.port))?;
        field(out, "from", lane.local)?;
        field(out, "to", lane.remote)?;
        write!(
            out,
            " channels {} sent {} received {} bulk-bytes {} failures {}",
            lane.channels, lane.frames_sent, lane.frames_received, lane.bulk_bytes, lane.failures
        )?;
        field(out, "queues", lane.queues)?;
        field(out, "speed", lane.speed)?;
        field(out, "probation-ms", nonzero(lane.probation_ms))?;
        field(out, "error", lane.error.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lane(speed: Option<u64>) -> Lane {
        Lane {
            id: 100,
            session: 1,
            node: None,
            node_id: None,
            state: "up",
            transport: None,
            device: None,
            port: None,
            local: None,
            remote: None,
            channels: 2,
            queues: Some(3),
            speed,
            frames_sent: 4,
            frames_received: 5,
            bulk_bytes: 6,
            failures: 0,
            probation_ms: 0,
            error: None,
        }
    }

    #[test]
    fn a_line_has_a_speed_only_once_it_is_measured() {
        let line =
            "100: up session 1 channels 2 sent 4 received 5 bulk-bytes 6 failures 0 queues 3";
        assert_eq!(Line(&lane(None)).to_string(), line);
        assert_eq!(
            Line(&lane(Some(12_500_000_000))).to_string(),
            format!("{line} speed 12500000000")
        );
    }
}
