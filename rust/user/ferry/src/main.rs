// SPDX-License-Identifier: GPL-2.0

//! `ferry`: inspect and control the `rdma_ferry` module.
//!
//! The program has one thread, and runs one subcommand of [`commands`]. Most open a netlink
//! `Client`, and print through [`Output`]. The other modules hold what several subcommands share.

mod commands;
mod interfaces;
mod key_file;
mod netns;
mod output;
mod port_rules;
mod query;
mod sessions;
mod sigpipe;
mod sockets;
mod source;
mod table;

use std::{io, process::ExitCode};

use clap::Parser;
use ferry_netlink::text::printable;

use crate::{commands::Command, output::Output};

#[derive(Parser)]
#[command(name = "ferry", version, about, infer_subcommands = true)]
struct Arguments {
    /// Print JSON
    #[arg(short, long, global = true)]
    json: bool,

    /// Print lists with no header, and with every column
    #[arg(short = 'H', long, global = true)]
    no_header: bool,

    /// Act on this network namespace: a name of `ip netns`, or a path
    #[arg(short, long, global = true)]
    netns: Option<String>,

    #[command(subcommand)]
    command: Command,
}

impl Arguments {
    fn run(self) -> anyhow::Result<()> {
        if let Some(name) = &self.netns {
            netns::enter(name)?;
        }
        self.command.run(Output {
            json: self.json,
            header: !self.no_header,
        })
    }
}

fn main() -> ExitCode {
    match Arguments::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ferry: {}", printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

/// Whether the reader of standard output has closed it, as in `ferry path list | head`.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<io::Error>();
    error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_options_clash() {
        Arguments::command().debug_assert();
    }

    #[test]
    fn global_options_go_anywhere_and_list_may_be_left_out() {
        for line in [
            "peer --json list",
            "port -j show --dev mlx5_0",
            "lane -n blue list --all",
            "-H channel --service nfs",
            "path --dev mlx5_0/1",
            "socket -lpH",
            "r 10.0.0.2",
        ] {
            let words = ["ferry"].into_iter().chain(line.split(' '));
            assert!(Arguments::try_parse_from(words).is_ok(), "{line}");
        }
    }
}
