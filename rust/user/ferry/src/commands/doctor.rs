// SPDX-License-Identifier: GPL-2.0

//! `ferry doctor`: checks each thing that a message depends on, from the bottom up.
//!
//! [`Report::examine`] has the order of the checks. Each submodule adds its `check_*` methods to
//! [`Report`].

mod adapters;
mod connect;
mod node;
mod paths;
mod stalls;
mod traffic;

use std::{fmt, time::Duration};

use anyhow::bail;
use ferry_netlink::{text::number, Client, Error};
use serde::Serialize;
use serde_json::json;

use crate::{
    output::Output,
    query::{resolve, QueryArguments},
};

/// The commands that make a machine admit others, for use in remedies.
const ADMIT_COMMANDS: &str = "'ferry key load FILE', 'ferry admit set --subnet CIDR' or \
                       'ferry admit set --any'";

#[derive(clap::Args)]
pub struct Arguments {
    /// Also resolve this GID, IP address or name, and connect to the node there
    #[arg(value_name = "DEST")]
    destination: Option<String>,

    #[command(flatten)]
    query: QueryArguments,

    /// The port number on which that node listens, if not this one's
    #[arg(long, value_name = "NUMBER", value_parser = number::<u16>, requires = "destination")]
    port_number: Option<u16>,

    /// Stop at the path, for a destination that need not run Ferry
    #[arg(long, requires = "destination", conflicts_with = "port_number")]
    path_only: bool,

    /// How long a missing lane has to connect, and a channel to move
    #[arg(long, value_name = "MS", default_value_t = 5000, value_parser = number::<u32>)]
    wait: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warning,
    Error,
}

/// One line of the report.
#[derive(Serialize)]
struct Finding {
    level: Level,
    /// What was checked, such as `port` or `resolver`.
    check: &'static str,
    message: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = format!("{:?}", self.level).to_lowercase();
        write!(out, "{level:8}{:12}{}", self.check, self.message)
    }
}

/// The findings of one run, in the order in which they are printed.
#[derive(Default)]
struct Report(Vec<Finding>);

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let mut report = Report::default();
    match Client::open() {
        Ok(mut client) => report.examine(&mut client, &arguments)?,
        Err(error) => report.error("module", error),
    }

    let findings = &report.0;
    let is_error = |finding: &&Finding| finding.level == Level::Error;
    let first_error = findings.iter().find(is_error);
    let summary = json!({ "ok": first_error.is_none(), "findings": findings });
    output.print(&summary, findings)?;
    match first_error {
        Some(finding) => bail!("{}", finding.message),
        None => Ok(()),
    }
}

impl Report {
    fn add(&mut self, level: Level, check: &'static str, message: impl ToString) {
        self.0.push(Finding {
            level,
            check,
            message: message.to_string(),
        });
    }

    fn ok(&mut self, check: &'static str, message: impl ToString) {
        self.add(Level::Ok, check, message);
    }

    fn warn(&mut self, check: &'static str, message: impl ToString) {
        self.add(Level::Warning, check, message);
    }

    fn error(&mut self, check: &'static str, message: impl ToString) {
        self.add(Level::Error, check, message);
    }

    fn examine(&mut self, client: &mut Client, arguments: &Arguments) -> anyhow::Result<()> {
        self.ok("module", "rdma_ferry is loaded");
        let has_resolver = client.has_resolver()?;
        // Resolve before reading the ports: only a query shows whether the SA is silent.
        let mut attempt = None;
        if let Some(destination) = &arguments.destination {
            let query = arguments.query.query(client, destination)?;
            let answer = if query.destination.is_host_name() && !has_resolver {
                Err(Error::no_resolver())
            } else {
                resolve(client, &query)
            };
            attempt = Some((answer, query));
        }
        let (_, ports) = arguments.query.ports.select(client)?;

        self.check_ports(&ports);
        let has_responder = node::is_nonzero(&client.counters()?, "stock_responder");
        self.check_ibacm(has_responder);
        self.check_resolver(has_resolver);
        self.check_admission(client, &ports)?;
        self.check_rules(client)?;
        self.check_counters(&client.counters()?);
        let mut peer = None;
        if let Some((answer, query)) = attempt {
            let path = self.check_path(answer, &query, &ports);
            if let Some(path) = path.filter(|_| !arguments.path_only) {
                peer = self.check_connection(client, &query, &path, arguments.port_number)?;
            }
        }
        let wait = Duration::from_millis(arguments.wait.into());
        Ok(self.check_traffic(client, peer.as_ref(), &ports, wait)?)
    }
}
