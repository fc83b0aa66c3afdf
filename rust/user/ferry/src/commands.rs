// SPDX-License-Identifier: GPL-2.0

//! The subcommands. Each has a file with its clap `Arguments` and a `run` function, and a variant
//! in [`Command`].
//!
//! clap takes the help text from the doc comments of its types and fields, so a remark for
//! maintainers on one of those is a plain comment.

mod admit;
mod bench;
mod channel;
mod completions;
mod doctor;
mod key;
mod lane;
mod monitor;
mod node;
mod path;
mod peer;
mod ping;
mod port;
mod resolve;
mod run;
mod settings;
mod socket;
mod stats;

use clap::{builder::PossibleValuesParser, error::ErrorKind, CommandFactory};
use ferry_netlink::{Errno, Error};

use crate::output::Output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Find the path to a GID, an IP address or a name
    // Keeps the abbreviation, which would be ambiguous beside `run`.
    #[command(alias = "r")]
    Resolve(resolve::Arguments),
    /// List, flush or warm the path cache
    Path(path::Arguments),
    /// List the RDMA ports, or show and set the rules for them
    Port(port::Arguments),
    /// Send messages to a node that has run `ferry set echo on`
    Ping(ping::Arguments),
    /// Measure the round trip, message rate and throughput to such a node
    Bench(bench::Arguments),
    /// Show this node: its ID, ports, clients and services
    Node(node::Arguments),
    /// List or end the sessions with other nodes
    Peer(peer::Arguments),
    /// List, disable or enable the lanes of sessions
    Lane(lane::Arguments),
    /// List the channels of kernel clients
    Channel(channel::Arguments),
    /// Run a program, and its children, with Ferry's sockets in place of TCP's
    Run(run::Arguments),
    /// List the sockets of programs, and say which use TCP and why
    Socket(socket::Arguments),
    /// Show or limit the addresses and partitions that peers may have
    Admit(admit::Arguments),
    /// Make, load or clear the cluster keys that peers must prove
    Key(key::Arguments),
    /// Print events as they happen
    Monitor(monitor::Arguments),
    /// Print the counters
    Stats(stats::Arguments),
    /// Print the module's settings
    Get(settings::Get),
    /// Change a setting until the module is unloaded
    Set(settings::Set),
    /// Say what is wrong with this node, or on the way to a peer and its services
    Doctor(doctor::Arguments),
    /// Print the completion script for a shell
    Completions(completions::Arguments),
}

impl Command {
    pub fn run(self, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Resolve(arguments) => resolve::run(arguments, output),
            Self::Path(arguments) => path::run(arguments, output),
            Self::Port(arguments) => port::run(arguments, output),
            Self::Ping(arguments) => ping::run(arguments, output),
            Self::Bench(arguments) => bench::run(arguments, output),
            Self::Node(arguments) => node::run(arguments, output),
            Self::Peer(arguments) => peer::run(arguments, output),
            Self::Lane(arguments) => lane::run(arguments, output),
            Self::Channel(arguments) => channel::run(arguments, output),
            Self::Run(arguments) => run::run(arguments),
            Self::Socket(arguments) => socket::run(arguments, output),
            Self::Admit(arguments) => admit::run(arguments, output),
            Self::Key(arguments) => key::run(arguments, output),
            Self::Monitor(arguments) => monitor::run(arguments, output),
            Self::Stats(arguments) => stats::run(arguments, output),
            Self::Get(arguments) => settings::get(arguments, output),
            Self::Set(arguments) => settings::set(arguments, output),
            Self::Doctor(arguments) => doctor::run(arguments, output),
            Self::Completions(arguments) => completions::run(arguments),
        }
    }
}

// The arguments of a command whose default action is to list. This is no doc comment, since clap
// would show that as the commands' help.
#[derive(clap::Args)]
pub struct ActionOrList<A: clap::Subcommand, L: clap::Args> {
    #[command(subcommand)]
    action: Option<A>,
    #[command(flatten)]
    options: L,
}

impl<A: clap::Subcommand, L: clap::Args + Default + PartialEq> ActionOrList<A, L> {
    /// The action that was given, or else `list` with the options given without an action.
    ///
    /// Options before an action are refused here, since clap's own check for that would also refuse
    /// `ferry peer --json list`.
    fn action(self, list: fn(L) -> A) -> A {
        match self.action {
            None => list(self.options),
            Some(action) if self.options == L::default() => action,
            Some(_) => wrong_usage("give the options after the action"),
        }
    }
}

fn wrong_usage(cause: &str) -> ! {
    let mut command = crate::Arguments::command();
    command.error(ErrorKind::ArgumentConflict, cause).exit()
}

/// Turns two errors into `None`: that only an admin may ask, and that the loaded module is too old
/// to know the command.
fn if_available<T>(answer: Result<T, Error>) -> Result<Option<T>, Error> {
    match answer {
        Err(error) if [Errno::EPERM, Errno::EOPNOTSUPP].contains(&error.errno()) => Ok(None),
        other => other.map(Some),
    }
}

/// A value parser that accepts the labels of one of the netlink spec's enums, and the words in
/// `more`.
fn one_of(labels: &[(u32, &'static str)], more: &[&'static str]) -> PossibleValuesParser {
    let labels = labels.iter().map(|(_, label)| label);
    labels.chain(more).copied().collect::<Vec<_>>().into()
}

/// Whether `value` passes a filter of several values. An empty filter passes everything.
fn is_among(wanted: &[String], value: &str) -> bool {
    wanted.is_empty() || wanted.iter().any(|word| word == value)
}
