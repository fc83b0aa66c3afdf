// SPDX-License-Identifier: GPL-2.0

//! The log, on standard error.

use std::{
    env, fmt,
    io::Write,
    sync::Mutex,
    time::{Duration, Instant},
};

use ferry_netlink::text::printable;
use log::{Level, LevelFilter};

use crate::{formats::Problems, lock, shares::Account};

const THROTTLE_PERIOD: Duration = Duration::from_secs(5);

/// Installs the logger. `log::set_max_level` changes the level later.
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

/// Logs a debug line about a request. The lines of users other than root are throttled, so that
/// they cannot make the journal drop other lines.
pub fn debug_for(account: Account, line: fmt::Arguments) {
    static USERS: Throttle = Throttle::new(500);
    match account {
        Account::ROOT => log::debug!("{line}"),
        _ => USERS.log(Level::Debug, line),
    }
}

/// A rate limit for one kind of log line that clients can cause. Any thread may use it.
pub struct Throttle {
    lines_per_period: u64,
    /// When the period began, and how many lines have come in it.
    period: Mutex<Option<(Instant, u64)>>,
}

impl Throttle {
    pub const fn new(lines_per_period: u64) -> Self {
        Self {
            lines_per_period,
            period: Mutex::new(None),
        }
    }

    pub fn warn(&self, line: fmt::Arguments) {
        self.log(Level::Warn, line);
    }

    pub fn log(&self, level: Level, line: fmt::Arguments) {
        if level > log::max_level() {
            return;
        }
        match self.admit(Instant::now()) {
            None => {}
            Some(0) => log::log!(level, "{line}"),
            Some(left_out) => log::log!(level, "{line} ({left_out} such lines were left out)"),
        }
    }

    /// Counts a line. Returns `None` if the line is to be left out, and otherwise the number of
    /// lines that were left out just before it.
    fn admit(&self, now: Instant) -> Option<u64> {
        let mut period = lock(&self.period);
        let (start, lines) = period.get_or_insert((now, 0));
        let mut left_out = 0;
        if now.duration_since(*start) >= THROTTLE_PERIOD {
            left_out = lines.saturating_sub(self.lines_per_period);
            *start = now;
            *lines = 0;
        }
        *lines += 1;
        (*lines <= self.lines_per_period).then_some(left_out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_throttle_tells_how_many_lines_it_left_out() {
        let (throttle, start) = (Throttle::new(2), Instant::now());
        let admitted = [0, 1, 2, 4, 5, 6, 7]
            .map(|seconds| throttle.admit(start + Duration::from_secs(seconds)));
        let expected = [Some(0), Some(0), None, None, Some(2), Some(0), None];
        assert_eq!(admitted, expected);
    }
}
