// SPDX-License-Identifier: GPL-2.0

//! The `ferry` program.

use clap::Parser;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {}

fn main() {
    Arguments::parse();
}
