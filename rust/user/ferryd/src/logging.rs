// SPDX-License-Identifier: GPL-2.0

//! The log, on standard error.

use std::{env, io::Write};

use ferry_netlink::text::printable;
use log::{Level, LevelFilter};

use crate::formats::Problems;

/// `log::set_max_level` changes the level later.
pub fn start(level: LevelFilter) {
    let is_journal =
        env::var_os("JOURNAL_STREAM").is_some() && env::var_os("NOTIFY_SOCKET").is_some();
    env_logger::Builder::new()
        .filter_module("ferryd", LevelFilter::Trace)
        .format(move |out, record| {
            let prefix = match (is_journal, record.level()) {
                (true, Level::Error) => "<3>",
                (true, Level::Warn) => "<4>",
                (true, Level::Info) => "<6>",
                (true, _) => "<7>",
                (false, Level::Warn) => "ferryd: warning: ",
                (false, _) => "ferryd: ",
            };
            // Messages quote names that clients and other nodes have chosen.
            writeln!(out, "{prefix}{}", printable(&record.args().to_string()))
        })
        .init();
    log::set_max_level(level);
}

/// Logs an error, with a line for each problem in a file.
pub fn report(error: &anyhow::Error) {
    match error.downcast_ref() {
        Some(Problems(problems)) => problems.iter().for_each(|problem| log::error!("{problem}")),
        None => log::error!("{error:#}"),
    }
}
