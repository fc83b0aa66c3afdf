// SPDX-License-Identifier: GPL-2.0

//! `ferry channel`: lists the channels of kernel clients.

use ferry_netlink::{uapi::FERRY_PHASE_LABELS, Channel, Client};
use serde::Serialize;

use super::{is_among, one_of, ActionOrList};
use crate::{
    output::{port_name, Output},
    sessions::{self, is_on, SessionFilter},
    table::{cell, maybe, Column},
};

pub type Arguments = ActionOrList<Action, List>;

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the channels in this network namespace (the default)
    #[command(alias = "show")]
    List(List),
}

#[derive(clap::Args, Default, PartialEq)]
pub struct List {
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

/// A row of the list: a channel, with what its session and lane say about it.
#[derive(Serialize)]
struct ChannelView<'a> {
    #[serde(flatten)]
    channel: &'a Channel,
    /// The peer's host name.
    host_name: Option<&'a str>,
    #[serde(skip)]
    peer: Option<String>,
    #[serde(skip)]
    port: Option<String>,
}

fn state(channel: &Channel) -> &'static str {
    if channel.stalled {
        "stalled"
    } else {
        channel.phase
    }
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let Action::List(options) = arguments.action(Action::List);
    let mut client = Client::open()?;
    let ports = options.filter.ports(&mut client)?;
    let (channels, sessions) = (client.channels()?, sessions::read(&mut client)?);
    let view = |channel| {
        let &Channel { session, lane, .. } = channel;
        let session = session.and_then(|number| sessions.get(&number));
        let lane =
            session.and_then(|session| session.lanes.iter().find(|known| Some(known.id) == lane));
        let is_wanted = options.filter.admits(&channel.node, session)
            && is_among(&options.state, state(channel))
            && is_among(&options.service, &channel.service)
            && is_among(&options.client, &channel.client)
            && (ports.as_ref()).is_none_or(|ports| lane.is_some_and(|lane| is_on(lane, ports)));
        is_wanted.then(|| ChannelView {
            channel,
            host_name: session.and_then(|session| session.peer.host_name.as_deref()),
            peer: session.and_then(|session| session.peer.name()),
            port: lane.and_then(|lane| port_name(&lane.device, lane.port)),
        })
    };
    let columns: &[Column<ChannelView>] = &[
        ("ID", &|row| cell(row.channel.id)),
        ("STATE", &|row| cell(state(row.channel))),
        ("NODE", &|row| row.channel.node.clone()),
        ("CLIENT", &|row| cell(&row.channel.client)),
        ("END", &|row| {
            cell(if row.channel.opener { "uses" } else { "serves" })
        }),
        ("SERVICE", &|row| cell(&row.channel.service)),
        ("SESSION", &|row| maybe(row.channel.session)),
        ("PEER", &|row| row.peer.clone()),
        ("LANE", &|row| maybe(row.channel.lane)),
        ("DEV", &|row| row.port.clone()),
        ("WINDOW", &|row| cell(row.channel.window)),
        ("UNACKNOWLEDGED", &|row| cell(row.channel.unacknowledged)),
        ("WAITING", &|row| cell(row.channel.waiting)),
        ("OPERATIONS", &|row| cell(row.channel.operations)),
        ("REGIONS", &|row| cell(row.channel.regions)),
        ("SENT", &|row| cell(row.channel.sent)),
        ("RECEIVED", &|row| cell(row.channel.received)),
    ];
    let views: Vec<_> = channels.iter().filter_map(view).collect();
    output.list(&views, columns)
}
