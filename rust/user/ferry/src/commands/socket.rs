// SPDX-License-Identifier: GPL-2.0

//! `ferry socket`: lists the sockets of programs in the manner of ss, and counts their connections.

mod owners;
mod reasons;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use serde::Serialize;

use self::owners::Process;
use super::{is_among, ActionOrList};
use crate::{
    output::Output,
    sockets::{self, Socket, NOT_LOADED},
    table::{cell, Cell, Column},
};

/// The states, as ss prints them.
const STATES: [&str; 11] = [
    "unconn",
    "listen",
    "syn-sent",
    "syn-recv",
    "estab",
    "fin-wait-1",
    "fin-wait-2",
    "close-wait",
    "last-ack",
    "closing",
    "time-wait",
];

pub type Arguments = ActionOrList<Action, List>;

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the sockets in this network namespace (the default)
    #[command(alias = "show")]
    List(List),
    /// Print how many connections were made over Ferry, and how many over TCP
    Stats,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(group = clap::ArgGroup::new("states").args(["all", "listening", "state"]))]
pub struct List {
    /// Also the listening and unconnected sockets
    #[arg(short, long)]
    all: bool,

    /// Only the listening sockets
    #[arg(short, long)]
    listening: bool,

    /// Only in one of these states
    #[arg(long, value_delimiter = ',', value_parser = STATES, ignore_case = true)]
    state: Vec<String>,

    /// Only those that this carries
    #[arg(long, value_delimiter = ',', value_parser = ["ferry", "tcp", "both"])]
    via: Vec<String>,

    /// Only with this port at either end
    #[arg(long)]
    port: Option<u16>,

    /// Show the processes that have each socket open
    #[arg(short, long)]
    processes: bool,
}

impl List {
    fn admits(&self, socket: &Socket) -> bool {
        let is_in = |state: &str| socket.state.eq_ignore_ascii_case(state);
        let has_state = if self.listening {
            is_in("listen")
        } else if self.state.is_empty() {
            self.all || !(is_in("listen") || is_in("unconn"))
        } else {
            self.state.iter().any(|state| is_in(state))
        };
        let ports = [socket.local.port, socket.peer.port];
        has_state
            && is_among(&self.via, socket.via.as_deref().unwrap_or_default())
            && self.port.is_none_or(|port| ports.contains(&port))
    }
}

/// A row of the list.
#[derive(Serialize)]
struct SocketView<'a> {
    #[serde(flatten)]
    socket: &'a Socket,
    /// The reason for TCP as a sentence, with any remedy.
    explanation: Option<&'static str>,
    /// `None` unless the processes were asked for.
    processes: Option<&'a [Process]>,
}

impl SocketView<'_> {
    fn process_cell(&self) -> Cell {
        let processes = self.processes?.iter();
        let words = processes.map(|Process { name, pid, .. }| format!("{name}/{pid}"));
        cell(words.collect::<Vec<_>>().join(","))
    }
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    match arguments.action(Action::List) {
        Action::List(options) => list(&options, output),
        Action::Stats => stats(output),
    }
}

fn list(options: &List, output: Output) -> anyhow::Result<()> {
    let mut sockets = sockets::list()?.context(NOT_LOADED)?;
    sockets.retain(|socket| options.admits(socket));
    let owners = options.processes.then(owners::by_inode).transpose()?;
    let views: Vec<_> = (sockets.iter())
        .map(|socket| SocketView {
            socket,
            explanation: socket.reason.as_deref().and_then(reasons::explain),
            processes: (owners.as_ref())
                .map(|owners| owners.get(&socket.inode).map_or(&[][..], Vec::as_slice)),
        })
        .collect();
    let columns: &[Column<SocketView>] = &[
        ("TYPE", &|row| cell(&row.socket.kind)),
        ("STATE", &|row| cell(&row.socket.state)),
        ("RECV-Q", &|row| cell(row.socket.recv_q)),
        ("SEND-Q", &|row| cell(row.socket.send_q)),
        ("LOCAL", &|row| cell(&row.socket.local)),
        ("PEER", &|row| cell(&row.socket.peer)),
        ("NAME", &|row| row.socket.name.clone()),
        ("VIA", &|row| row.socket.via.clone()),
        ("REASON", &|row| row.socket.reason.clone()),
        ("PROCESSES", &|row| row.process_cell()),
    ];
    output.list(&views, columns)?;
    if output.json || !output.header {
        return Ok(());
    }
    output.print(&(), legend(&views))
}

/// The lines below the table that explain its reasons, since a cell holds only one word.
fn legend(views: &[SocketView]) -> Vec<String> {
    let line = |row: &SocketView| {
        let (reason, explanation) = row.socket.reason.as_ref().zip(row.explanation)?;
        Some(format!("{reason}: {explanation}"))
    };
    let lines: BTreeSet<_> = views.iter().filter_map(line).collect();
    let gap = (!lines.is_empty()).then(String::new);
    gap.into_iter().chain(lines).collect()
}

fn stats(output: Output) -> anyhow::Result<()> {
    let counters = sockets::counters()?.context(NOT_LOADED)?;
    let values: BTreeMap<_, _> = counters.iter().cloned().collect();
    // `ferry stats` too prints dashes, where its JSON has underscores.
    let line = |(name, value): &sockets::Counter| format!("{} {value}", name.replace('_', "-"));
    output.print(&values, counters.iter().map(line))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::commands::Command;

    const SOCKETS: &str = "header\n\
        stream LISTEN 0 128 0.0.0.0:22 0.0.0.0:0 both - 0 1 -\n\
        stream UNCONN 0 0 0.0.0.0:0 0.0.0.0:0 - - 0 2 -\n\
        stream ESTAB 0 0 10.0.0.1:22 10.0.0.2:4000 ferry - 0 3 -\n\
        stream CLOSE-WAIT 0 0 127.0.0.1:4001 127.0.0.1:22 tcp loopback 0 4 -\n";

    /// The inodes of the sockets that pass the options.
    fn listed(options: &str) -> Vec<u64> {
        let words = ["ferry", "socket"].into_iter();
        let arguments = crate::Arguments::parse_from(words.chain(options.split_whitespace()));
        let Command::Socket(arguments) = arguments.command else {
            panic!("another command");
        };
        let mut sockets = sockets::parse_list(SOCKETS).unwrap();
        sockets.retain(|socket| arguments.options.admits(socket));
        sockets.iter().map(|socket| socket.inode).collect()
    }

    #[test]
    fn the_filters_choose_as_those_of_ss_do() {
        assert_eq!(listed(""), [3, 4]);
        assert_eq!(listed("-l"), [1]);
        assert_eq!(listed("-a"), [1, 2, 3, 4]);
        assert_eq!(listed("--state unconn,CLOSE-WAIT"), [2, 4]);
        assert_eq!(listed("-a --via tcp,both"), [1, 4]);
        assert_eq!(listed("-a --port 22"), [1, 3, 4]);
    }
}
