// SPDX-License-Identifier: GPL-2.0

//! The subcommands, each in a file of its own.

mod channel;
mod completions;
mod doctor;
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
    /// List the sessions with other nodes
    Peer(peer::Arguments),
    /// List the channels of kernel clients
    Channel(channel::Arguments),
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

impl Command {
    pub fn run(self, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Resolve(arguments) => resolve::run(arguments, output),
            Self::Path(arguments) => path::run(arguments, output),
            Self::Port(arguments) => port::run(arguments, output),
            Self::Ping(arguments) => ping::run(arguments, output),
            Self::Peer(arguments) => peer::run(arguments, output),
            Self::Channel(arguments) => channel::run(arguments, output),
            Self::Monitor(arguments) => monitor::run(arguments, output),
            Self::Stats(arguments) => stats::run(arguments, output),
            Self::Get(arguments) => settings::get(arguments, output),
            Self::Set(arguments) => settings::set(arguments, output),
            Self::Doctor(arguments) => doctor::run(arguments, output),
            Self::Completions(arguments) => completions::run(arguments),
        }
    }
}
