// SPDX-License-Identifier: GPL-2.0

//! The collector's requests to the SA: their timeouts, and the budget that they are charged to.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use ferry_netlink::{Errno, Gid, Hints, PathRecord, Port, Result};

use crate::{
    daemon::Daemon,
    sa::{records::Record, Connection, Request},
    stats::Stat,
};

/// What a request costs the SA besides its records, counted in records. OpenSM answers a tenth as
/// many single queries a second as it puts records into tables, or fewer.
pub const REQUEST_COST: u32 = 16;
/// The timeouts of a small request's attempts.
const TIMEOUTS_MS: [u64; 3] = [1000, 2000, 4000];
const TABLE_TIMEOUT_MIN: Duration = Duration::from_secs(2);
const TABLE_TIMEOUT_MAX: Duration = Duration::from_secs(60);

/// A token bucket that can be overdrawn, since the size of a table is known only afterwards.
pub struct Budget {
    rate: u32,
    burst: Duration,
    /// When the debt will have been paid, plus `burst`.
    full_at: Instant,
}

impl Budget {
    fn new(rate: u32, burst: Duration) -> Self {
        Self {
            rate: rate.max(1),
            burst,
            full_at: Instant::now(),
        }
    }

    fn charge(&mut self, cost: u64) {
        self.full_at = self.full_at.max(Instant::now()) + Duration::from_secs(cost) / self.rate;
    }

    pub fn has_room(&self) -> bool {
        self.full_at <= Instant::now() + self.burst
    }
}

/// The budgets, which outlast a connection.
pub struct Budgets {
    /// Everything is charged here, but only whole tables and the inventory wait for it. So they get
    /// what the rest leaves of the rate.
    pub total: Budget,
    /// Half of the rate, for following single hosts and for samples.
    pub changes: Budget,
    /// Whether requests are being charged to `changes` too.
    pub is_for_changes: bool,
}

impl Budgets {
    pub fn new(rate: u32) -> Self {
        Self {
            total: Budget::new(rate, Duration::from_secs(1)),
            changes: Budget::new(rate / 2, Duration::from_secs(4)),
            is_for_changes: false,
        }
    }
}

/// The collector's client. It connects when it has a request to send.
pub struct Sa {
    daemon: Arc<Daemon>,
    pub port: Port,
    pub key: u64,
    pub budgets: Budgets,
    connection: Option<Connection>,
    /// The SA has to work out a whole table before it sends any of it. A timeout that is longer
    /// than need be holds everything up when the SM dies, so this one follows the times seen.
    table_timeout: Duration,
}

impl Sa {
    pub fn new(daemon: Arc<Daemon>, port: Port, key: u64, rate: u32) -> Self {
        Self {
            daemon,
            port,
            key,
            budgets: Budgets::new(rate),
            connection: None,
            table_timeout: TABLE_TIMEOUT_MIN,
        }
    }

    pub fn count(&self, stat: Stat) {
        self.daemon.stats.count(stat);
    }

    /// The SM may have moved.
    pub fn reconnect(&mut self) {
        self.connection = None;
    }

    /// Forgets how slow the last SM was, which may only have been its dying.
    pub fn reset_timeout(&mut self) {
        self.table_timeout = TABLE_TIMEOUT_MIN;
    }

    fn connection(&mut self) -> Result<&mut Connection> {
        let connection = self
            .connection
            .take()
            .map_or_else(|| Connection::open(&self.port), Ok)?;
        Ok(self.connection.insert(connection))
    }

    pub fn sm_lid(&mut self) -> Result<u16> {
        Ok(self.connection()?.sm_lid())
    }

    pub fn charge(&mut self, cost: u64) {
        self.budgets.total.charge(cost);
        if self.budgets.is_for_changes {
            self.budgets.changes.charge(cost);
        }
    }

    pub fn ask_once<R: Record>(&mut self, request: &Request, timeout: Duration) -> Result<Vec<R>> {
        let reply = self.connection()?.ask(request, timeout);
        let records = reply.as_ref().map_or(0, |reply| reply.count() as u64);
        self.daemon.stats.count(Stat::CollectorRequests);
        self.daemon.stats.add(Stat::CollectorRecords, records);
        self.charge(records + u64::from(REQUEST_COST));
        if reply.is_err() {
            self.reconnect();
        }
        reply?.records()
    }

    /// Asks for a few records.
    pub fn ask<R: Record>(&mut self, request: &Request) -> Result<Vec<R>> {
        let mut outcome = Err(Errno::ETIMEDOUT.into());
        for timeout_ms in TIMEOUTS_MS {
            outcome = self.ask_once(request, Duration::from_millis(timeout_ms));
            if !outcome
                .as_ref()
                .is_err_and(|error| error.is(Errno::ETIMEDOUT))
            {
                break;
            }
        }
        outcome
    }

    /// Asks for as many records as there are hosts, or more.
    pub fn ask_table<R: Record>(&mut self, request: &Request) -> Result<Vec<R>> {
        let start = Instant::now();
        let outcome = self.ask_once(request, self.table_timeout);
        let margin = if outcome.is_ok() { 4 } else { 2 };
        self.table_timeout = (start.elapsed() * margin)
            .max(self.table_timeout)
            .min(TABLE_TIMEOUT_MAX);
        outcome
    }

    /// Asks for one path, as a node would.
    pub fn path(&mut self, sgid: Gid, dgid: Gid, hints: &Hints) -> Result<Option<PathRecord>> {
        Ok(self
            .ask(&Request::paths(Some(sgid), Some(dgid), hints))?
            .pop())
    }
}
