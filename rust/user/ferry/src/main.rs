// SPDX-License-Identifier: GPL-2.0

//! `ferry`: inspect and control the `rdma_ferry` module.

mod commands;
mod key_file;
mod output;
mod query;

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

    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    match arguments.command.run(Output {
        json: arguments.json,
    }) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if reader_left(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ferry: {}", printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

/// As in `ferry path list | head`.
fn reader_left(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
