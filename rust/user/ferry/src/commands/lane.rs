// SPDX-License-Identifier: GPL-2.0

//! `ferry lane`.

use anyhow::ensure;
use ferry_netlink::{
    lane::Lane,
    text::number,
    uapi::{FERRY_LANE_STATE_LABELS, FERRY_LANE_STATE_UNREACHED},
    Client, Errno,
};
use serde::Serialize;

use super::{action_or_list, is_among, one_of};
use crate::{
    interfaces,
    output::{nonzero, pkey_text, port_name, Output},
    query::PortArguments,
    sessions::{self, is_on, SessionFilter},
    table::{cell, maybe},
};

#[derive(clap::Args)]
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

#[derive(clap::Args, Default, PartialEq)]
struct List {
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
        let (ports, _) = PortArguments::of_device(&device).select(client)?;
        let mut lanes = client.lanes()?;
        lanes.retain(|lane| is_on(lane, &ports));
        ensure!(!lanes.is_empty(), "{device} has no lane");
        Ok(lanes.iter().map(|lane| lane.id).collect())
    }
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let action = action_or_list(arguments.action, arguments.list, Action::List);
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

#[derive(Serialize)]
struct LaneView<'a> {
    #[serde(flatten)]
    lane: &'a Lane,
    /// The peer's.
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
    output.list(
        &views,
        &[
            ("ID", &|it| cell(it.lane.id)),
            ("STATE", &|it| cell(it.lane.state)),
            ("ROLE", &|it| maybe(it.lane.standby.then_some("standby"))),
            ("NODE", &|it| it.lane.node.clone()),
            ("SESSION", &|it| cell(it.lane.session)),
            ("PEER", &|it| it.peer.clone()),
            ("DEV", &|it| port_name(&it.lane.device, it.lane.port)),
            ("FROM", &|it| maybe(it.lane.local)),
            ("TO", &|it| {
                Some(interfaces::scoped(it.lane.remote?, it.lane.ifindex))
            }),
            ("PKEY", &|it| it.lane.pkey.map(pkey_text)),
            ("MTU", &|it| {
                let lowered = if it.lane.mtu_lowered { "(lowered)" } else { "" };
                Some(format!("{}{lowered}", it.lane.mtu?))
            }),
            ("QUEUES", &|it| maybe(it.lane.queues)),
            ("CHANNELS", &|it| cell(it.lane.channels)),
            ("SENT", &|it| cell(it.lane.frames_sent)),
            ("RECEIVED", &|it| cell(it.lane.frames_received)),
            ("BULK-BYTES", &|it| cell(it.lane.bulk_bytes)),
            ("SPEED", &|it| maybe(it.lane.speed)),
            ("FAILURES", &|it| cell(it.lane.failures)),
            ("PROBATION-MS", &|it| maybe(nonzero(it.lane.probation_ms))),
            ("ERROR", &|it| it.lane.error.clone()),
        ],
    )
}
