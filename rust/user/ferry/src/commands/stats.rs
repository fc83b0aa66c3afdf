// SPDX-License-Identifier: GPL-2.0

//! `ferry stats`.

use std::collections::BTreeMap;

use anyhow::ensure;
use ferry_netlink::{daemon, value::Counter, Client};

use crate::output::{json_key, Output};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print in Prometheus's text format
    #[arg(long)]
    prometheus: bool,

    /// Print ferryd's counters instead of the module's
    #[arg(long)]
    daemon: bool,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    ensure!(
        !(arguments.prometheus && output.json),
        "choose --json or --prometheus, not both"
    );
    let (prefix, counters) = match arguments.daemon {
        true => ("ferryd", daemon::status()?.counters),
        false => ("ferry", Client::open()?.counters()?),
    };
    let values: BTreeMap<_, _> = counters
        .iter()
        .map(|counter| (json_key(&counter.name), counter.value))
        .collect();
    if arguments.prometheus {
        output.print(
            &values,
            counters.iter().flat_map(|counter| metric(prefix, counter)),
        )
    } else {
        let line = |counter: &Counter| format!("{} {}", counter.name, counter.value);
        output.print(&values, counters.iter().map(line))
    }
}

fn metric(prefix: &str, counter: &Counter) -> [String; 3] {
    let (kind, suffix) = if counter.gauge {
        ("gauge", "")
    } else {
        ("counter", "_total")
    };
    let name = counter
        .name
        .replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    let name = format!("{prefix}_{name}{suffix}");
    [
        format!("# HELP {name} {}", counter.help.replace('\\', r"\\")),
        format!("# TYPE {name} {kind}"),
        format!("{name} {}", counter.value),
    ]
}
