// SPDX-License-Identifier: GPL-2.0

//! `ferry channel`.

use ferry_netlink::{peer::Channel, uapi::FERRY_PHASE_LABELS, Client};
use serde::Serialize;

use super::{action_or_list, is_among, one_of};
use crate::{
    output::{port_name, Output},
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
    /// List the channels in this network namespace (the default)
    #[command(alias = "show")]
    List(List),
}

#[derive(clap::Args, Default, PartialEq)]
struct List {
    #[command(flatten)]
    filter: SessionFilter,

    /// Only in one of these states
    #[arg(long, value_delimiter = ',', value_parser = one_of(FERRY_PHASE_LABELS, &["stalled"]))]
    state: Vec<String>,

    /// Only of this service; may be repeated
    #[arg(long)]
    service: Vec<String>,

    /// Only of this client; may be repeated
    #[arg(long)]
    client: Vec<String>,
}

#[derive(Serialize)]
struct ChannelView<'a> {
    #[serde(flatten)]
    channel: &'a Channel,
    /// The peer's.
    host_name: Option<&'a str>,
    #[serde(skip)]
    peer: Option<String>,
    #[serde(skip)]
    port: Option<String>,
}

fn state(channel: &Channel) -> &'static str {
    match channel.stalled {
        true => "stalled",
        false => channel.phase,
    }
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let Action::List(options) = action_or_list(arguments.action, arguments.list, Action::List);
    let mut client = Client::open()?;
    let ports = options.filter.ports(&mut client)?;
    let (channels, sessions) = (client.channels()?, sessions::read(&mut client)?);
    let view = |channel| {
        let &Channel { session, lane, .. } = channel;
        let session = session.and_then(|number| sessions.get(&number));
        let lane = session.and_then(|it| it.lanes.iter().find(|it| Some(it.id) == lane));
        let is_wanted = options.filter.admits(&channel.node, session)
            && is_among(&options.state, state(channel))
            && is_among(&options.service, &channel.service)
            && is_among(&options.client, &channel.client)
            && (ports.as_ref()).is_none_or(|ports| lane.is_some_and(|it| is_on(it, ports)));
        is_wanted.then(|| ChannelView {
            channel,
            host_name: session.and_then(|it| it.peer.host_name.as_deref()),
            peer: session.and_then(|it| it.peer.name()),
            port: lane.and_then(|it| port_name(&it.device, it.port)),
        })
    };
    output.list(
        &channels.iter().filter_map(view).collect::<Vec<_>>(),
        &[
            ("ID", &|it| cell(it.channel.id)),
            ("STATE", &|it| cell(state(it.channel))),
            ("NODE", &|it| it.channel.node.clone()),
            ("CLIENT", &|it| cell(&it.channel.client)),
            ("END", &|it| {
                cell(if it.channel.opener { "uses" } else { "serves" })
            }),
            ("SERVICE", &|it| cell(&it.channel.service)),
            ("SESSION", &|it| maybe(it.channel.session)),
            ("PEER", &|it| it.peer.clone()),
            ("LANE", &|it| maybe(it.channel.lane)),
            ("DEV", &|it| it.port.clone()),
            ("WINDOW", &|it| cell(it.channel.window)),
            ("UNACKNOWLEDGED", &|it| cell(it.channel.unacknowledged)),
            ("WAITING", &|it| cell(it.channel.waiting)),
            ("OPERATIONS", &|it| cell(it.channel.operations)),
            ("REGIONS", &|it| cell(it.channel.regions)),
            ("SENT", &|it| cell(it.channel.sent)),
            ("RECEIVED", &|it| cell(it.channel.received)),
        ],
    )
}
