// SPDX-License-Identifier: GPL-2.0

//! `ferry lane`: lists, disables and enables lanes.

use anyhow::ensure;
use ferry_netlink::{
    nonzero,
    text::number,
    uapi::{FERRY_LANE_STATE_LABELS, FERRY_LANE_STATE_UNREACHED},
    Client, Errno, Lane,
};
use serde::Serialize;

use super::{is_among, one_of, ActionOrList};
use crate::{
    interfaces,
    output::{pkey_text, port_name, Output},
    query::PortArguments,
    sessions::{self, is_on, SessionFilter},
    table::{cell, maybe, Column},
};

pub type Arguments = ActionOrList<Action, List>;

#[derive(clap::Subcommand)]
pub enum Action {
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

#[derive(clap::Args, Default, PartialEq)]
pub struct List {
    /// Also the pairs of ports that have never been connected
    #[arg(short, long)]
    all: bool,

    #[command(flatten)]
    filter: SessionFilter,

    /// Only in one of these states
    #[arg(long, value_delimiter = ',', value_parser = one_of(FERRY_LANE_STATE_LABELS, &[]))]
    state: Vec<String>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Choice {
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
        let (ports, _) = PortArguments::of_device(&device).select(client)?;
        let mut lanes = client.lanes()?;
        lanes.retain(|lane| is_on(lane, &ports));
        ensure!(!lanes.is_empty(), "{device} has no lane");
        Ok(lanes.iter().map(|lane| lane.id).collect())
    }
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let action = arguments.action(Action::List);
    let mut client = Client::open()?;
    match action {
        Action::List(options) => return list(&mut client, &options, output),
        Action::Disable { lanes, force } => change("disable", lanes.ids(&mut client)?, |id| {
            client.disable_lane(id, force)
        })?,
        Action::Enable(lanes) => change("enable", lanes.ids(&mut client)?, |id| {
            client.enable_lane(id)
        })?,
    }
    output.done()
}

/// Applies a change to each lane. It goes on after a failure, so that one session does not keep a
/// device from being drained.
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

/// A row of the list: a lane, with the name of its peer.
#[derive(Serialize)]
struct LaneView<'a> {
    #[serde(flatten)]
    lane: &'a Lane,
    /// The peer's host name.
    host_name: &'a Option<String>,
    #[serde(skip)]
    peer: Option<String>,
}

fn list(client: &mut Client, options: &List, output: Output) -> anyhow::Result<()> {
    let List { all, filter, state } = options;
    let ports = filter.ports(client)?;
    let is_wanted = |lane: &&Lane| {
        (*all || !state.is_empty() || !lane.is(FERRY_LANE_STATE_UNREACHED))
            && is_among(state, lane.state)
            && ports.as_ref().is_none_or(|ports| is_on(lane, ports))
    };
    let sessions = sessions::read(client)?;
    let views: Vec<_> = sessions
        .values()
        .filter(|session| filter.admits(&session.peer.node, Some(session)))
        .flat_map(|session| {
            session.lanes.iter().filter(is_wanted).map(|lane| LaneView {
                lane,
                host_name: &session.peer.host_name,
                peer: session.peer.name(),
            })
        })
        .collect();
    let columns: &[Column<LaneView>] = &[
        ("ID", &|row| cell(row.lane.id)),
        ("STATE", &|row| cell(row.lane.state)),
        ("ROLE", &|row| maybe(row.lane.standby.then_some("standby"))),
        ("NODE", &|row| row.lane.node.clone()),
        ("SESSION", &|row| cell(row.lane.session)),
        ("PEER", &|row| row.peer.clone()),
        ("DEV", &|row| port_name(&row.lane.device, row.lane.port)),
        ("FROM", &|row| maybe(row.lane.local)),
        ("TO", &|row| {
            Some(interfaces::scoped(row.lane.remote?, row.lane.ifindex))
        }),
        ("PKEY", &|row| row.lane.pkey.map(pkey_text)),
        ("MTU", &|row| {
            let lowered = row.lane.mtu_lowered.then_some("(lowered)");
            Some(format!("{}{}", row.lane.mtu?, lowered.unwrap_or("")))
        }),
        ("QUEUES", &|row| maybe(row.lane.queues)),
        ("CHANNELS", &|row| cell(row.lane.channels)),
        ("SENT", &|row| cell(row.lane.frames_sent)),
        ("RECEIVED", &|row| cell(row.lane.frames_received)),
        ("BULK-BYTES", &|row| cell(row.lane.bulk_bytes)),
        ("SPEED", &|row| maybe(row.lane.speed)),
        ("FAILURES", &|row| cell(row.lane.failures)),
        ("PROBATION-MS", &|row| maybe(nonzero(row.lane.probation_ms))),
        ("ERROR", &|row| row.lane.error.clone()),
    ];
    output.list(&views, columns)
}
