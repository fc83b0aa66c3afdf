// SPDX-License-Identifier: GPL-2.0

//! `ferry peer`: lists and ends sessions.

use anyhow::ensure;
use ferry_netlink::{
    nonzero,
    text::number,
    uapi::{FERRY_LANE_STATE_UNREACHED, FERRY_PRESENCE_LABELS},
    Client, Errno, Peer,
};
use serde_json::json;

use super::{is_among, one_of, wrong_usage, ActionOrList};
use crate::{
    output::{pkey_text, port_name, Output},
    sessions::{self, is_on, Session, SessionFilter},
    table::{cell, maybe, Column},
};

pub type Arguments = ActionOrList<Action, Filter>;

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the sessions in this network namespace (the default)
    #[command(alias = "show")]
    List(Filter),
    /// End sessions and their channels: those given, or all that the options choose
    End {
        /// As `ferry peer list` prints them
        #[arg(value_name = "SESSION", value_parser = number::<u64>)]
        numbers: Vec<u64>,

        #[command(flatten)]
        filter: Filter,
    },
}

#[derive(clap::Args, Default, PartialEq)]
pub struct Filter {
    #[command(flatten)]
    sessions: SessionFilter,

    /// Only with one of these as their state or presence
    #[arg(long, value_delimiter = ',',
          value_parser = one_of(FERRY_PRESENCE_LABELS, &["connected", "connecting"]))]
    state: Vec<String>,
}

impl Filter {
    fn peers(&self, client: &mut Client) -> anyhow::Result<Vec<Peer>> {
        let ports = self.sessions.ports(client)?;
        let is_wanted = |session: &Session| {
            let (peer, mut lanes) = (&session.peer, session.lanes.iter());
            self.sessions.admits(&peer.node, Some(session))
                && (is_among(&self.state, state(peer)) || is_among(&self.state, peer.presence))
                && ports.as_ref().is_none_or(|ports| {
                    lanes.any(|lane| is_on(lane, ports) && !lane.is(FERRY_LANE_STATE_UNREACHED))
                })
        };
        let sessions = sessions::read(client)?.into_values().filter(is_wanted);
        Ok(sessions.map(|session| session.peer).collect())
    }
}

fn state(peer: &Peer) -> &'static str {
    if peer.connected {
        "connected"
    } else {
        "connecting"
    }
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    match arguments.action(Action::List) {
        Action::List(filter) => list(&filter.peers(&mut Client::open()?)?, output),
        Action::End { numbers, filter } => end(numbers, &filter, output),
    }
}

fn list(peers: &[Peer], output: Output) -> anyhow::Result<()> {
    let columns: &[Column<Peer>] = &[
        ("SESSION", &|peer| cell(peer.session)),
        ("STATE", &|peer| cell(state(peer))),
        ("PRESENCE", &|peer| cell(peer.presence)),
        ("NODE", &|peer| peer.node.clone()),
        ("HOST", &|peer| peer.host_name.clone()),
        ("ID", &|peer| peer.node_id.clone()),
        ("ADDRESS", &Peer::address_text),
        ("DIALLED", &|peer| peer.dialled.clone()),
        ("PORT-NUMBER", &|peer| {
            maybe(peer.port_number.and_then(nonzero))
        }),
        ("DEV", &|peer| port_name(&peer.device, peer.port)),
        ("PKEY", &|peer| nonzero(peer.pkey).map(pkey_text)),
        ("TCLASS", &|peer| maybe(nonzero(peer.traffic_class))),
        ("VERSION", &|peer| maybe(peer.version)),
        ("WATCHES", &|peer| maybe(nonzero(peer.watches))),
        ("CHANNELS", &|peer| cell(peer.channels)),
        ("LANES-UP", &|peer| cell(peer.lanes_up)),
        ("LANES-PEAK", &|peer| cell(peer.lanes_peak)),
        ("LANES-STARTED", &|peer| cell(peer.lanes_started)),
        ("ERROR", &|peer| peer.error.clone()),
    ];
    output.list(peers, columns)
}

/// Ends the sessions. It goes on after a failure, so that the other sessions are still ended.
fn end(mut numbers: Vec<u64>, filter: &Filter, output: Output) -> anyhow::Result<()> {
    let is_filtered = *filter != Filter::default();
    if numbers.is_empty() != is_filtered {
        wrong_usage("give either sessions, or options that choose them");
    }
    let mut client = Client::open()?;
    if is_filtered {
        numbers.extend(filter.peers(&mut client)?.iter().map(|peer| peer.session));
        ensure!(!numbers.is_empty(), "no session matches");
    }
    let failure = |&number: &u64| match client.end_session(number).err()? {
        // Ending one session can end another: that of the other end, if it is in this namespace.
        error if is_filtered && error.is(Errno::ENOENT) => None,
        error => Some(format!("cannot end session {number}: {error}")),
    };
    let failures: Vec<_> = numbers.iter().filter_map(failure).collect();
    ensure!(failures.is_empty(), failures.join("; "));
    let line = |number| format!("session {number} is ended");
    output.print(&json!({ "ended": numbers }), numbers.iter().map(line))
}
