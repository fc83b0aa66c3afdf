// SPDX-License-Identifier: GPL-2.0

//! The subcommands, each in a file of its own.

mod admit;
mod bench;
mod channel;
mod completions;
mod doctor;
mod key;
mod lane;
mod monitor;
mod path;
mod peer;
mod ping;
mod port;
mod resolve;
mod settings;
mod stats;

use crate::output::Output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Find the path to a GID, an IP address or a name
    Resolve(resolve::Arguments),
    /// List, flush or warm the path cache
    Path(path::Arguments),
    /// List the RDMA ports
    Port(port::Arguments),
    /// Send messages to a node that has run `ferry set echo on`
    Ping(ping::Arguments),
    /// Measure the round trip, message rate and throughput to such a node
    Bench(bench::Arguments),
    /// List the sessions with other nodes
    Peer(OnlyList),
    /// List, disable or enable the lanes of sessions
    Lane(lane::Arguments),
    /// List the channels of kernel clients
    Channel(OnlyList),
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
    /// Say what keeps this node, or one destination, from resolving
    Doctor(doctor::Arguments),
    /// Print the completion script for a shell
    Completions(completions::Arguments),
}

// The arguments of a command that can do nothing but list.
#[derive(clap::Args)]
pub struct OnlyList {
    #[command(subcommand)]
    _action: Option<List>,
}

#[derive(clap::Subcommand)]
enum List {
    /// List those in this network namespace (the default)
    #[command(alias = "show")]
    List,
}

impl Command {
    pub fn run(self, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Resolve(arguments) => resolve::run(arguments, output),
            Self::Path(arguments) => path::run(arguments, output),
            Self::Port(arguments) => port::run(arguments, output),
            Self::Ping(arguments) => ping::run(arguments, output),
            Self::Bench(arguments) => bench::run(arguments, output),
            Self::Peer(_) => peer::list(output),
            Self::Lane(arguments) => lane::run(arguments, output),
            Self::Channel(_) => channel::list(output),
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
