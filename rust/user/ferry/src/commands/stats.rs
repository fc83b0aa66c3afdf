// SPDX-License-Identifier: GPL-2.0

//! `ferry stats`: prints the counters of the module or of `ferryd`.

mod exposition;
mod metrics;

use std::collections::BTreeMap;

use anyhow::ensure;
use ferry_netlink::{daemon, Client, Counter};

use self::exposition::Exposition;
use crate::{
    output::{json_key, Output},
    sockets,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print in Prometheus's text format, with latencies, ports, peers and services
    #[arg(long)]
    prometheus: bool,

    /// Print ferryd's counters instead of the module's
    #[arg(long)]
    daemon: bool,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let has_both = arguments.prometheus && output.json;
    ensure!(!has_both, "choose --json or --prometheus, not both");
    if arguments.prometheus {
        let mut exposition = Exposition::default();
        if arguments.daemon {
            metrics::of_counters(&mut exposition, "ferryd", &daemon::status()?.counters)
        } else {
            metrics::of_module(&mut exposition, &mut Client::open()?)?;
            metrics::of_sockets(&mut exposition, &sockets::counters()?.unwrap_or_default())
        }
        return output.print(&(), exposition.lines());
    }
    let counters = if arguments.daemon {
        daemon::status()?.counters
    } else {
        Client::open()?.counters()?
    };
    let entry = |counter: &Counter| (json_key(&counter.name), counter.value);
    let values: BTreeMap<_, _> = counters.iter().map(entry).collect();
    let line = |counter: &Counter| format!("{} {}", counter.name, counter.value);
    output.print(&values, counters.iter().map(line))
}
