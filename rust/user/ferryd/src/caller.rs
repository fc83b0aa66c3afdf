// SPDX-License-Identifier: GPL-2.0

//! Resolving on behalf of a client, under the access rules and within the client's shares.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use ferry_netlink::{
    daemon::RESOLVE_TIME_MAX, Answer, Destination, Errno, Error, Freshness, Query, Resolution,
    Result,
};
use tokio::time::timeout;

use crate::{
    credentials::Credentials,
    daemon::Daemon,
    dispatch, logging,
    shares::{Account, Waiter},
    stats::Stat,
};

/// A query stays in the kernel at least this long, even if its client has a shorter timeout. If the
/// query ended before the kernel's question about it arrived, the question would find no
/// [`Waiter`], and would draw on the reserve that is meant for the kernel's own users.
const WAIT_MS_MIN: u32 = 1000;

/// What to do if the cache does not have the answer.
#[derive(Clone, Copy, PartialEq)]
pub enum OnMiss {
    Wait,
    /// Fail with EAGAIN, and fill the cache for the next time.
    Prefetch,
}

/// The result of a client's query.
pub struct Served {
    pub resolution: Resolution,
    /// The kernel's cache had the whole answer.
    pub cache_hit: bool,
}

/// A connected client, with what is needed to resolve for it. The task of each connection owns one,
/// and a prefetch takes a clone.
#[derive(Clone)]
pub struct Caller {
    pub daemon: Arc<Daemon>,
    pub credentials: Arc<Credentials>,
    pub account: Account,
}

impl Caller {
    /// Logs a debug line about this client.
    pub fn debug(&self, line: fmt::Arguments) {
        let uid = self.credentials.uid;
        logging::debug_for(self.account, format_args!("user {uid}: {line}"));
    }

    /// Fails with EACCES unless the client may resolve and, if `forces_query`, force an SA query.
    pub fn check(&self, forces_query: bool) -> Result<()> {
        let uid = self.credentials.uid;
        let grant = self.daemon.setup().policy.grant(&self.credentials);
        let refusal = if self.credentials.in_other_netns {
            "ferryd serves another network namespace".into()
        } else if !grant.resolve {
            format!("ferryd does not allow user {uid} to resolve")
        } else if forces_query && !grant.query_sa {
            format!("ferryd does not allow user {uid} to force an SA query")
        } else {
            return Ok(());
        };
        self.daemon.stats.count(Stat::Denied);
        Err(Error::new(Errno::EACCES, refusal))
    }

    /// Counts one cache miss against the client's rate. Fails with EDQUOT beyond that rate.
    pub fn charge(&self) -> Result<()> {
        let setup = self.daemon.setup();
        let Some(rate) = setup.policy.grant(&self.credentials).rate else {
            return Ok(());
        };
        let (uid, total) = (self.credentials.uid, setup.policy.total);
        let rates = &self.daemon.shares.rates;
        let charged = rates.charge(uid, self.account, rate, total, Instant::now());
        charged.inspect_err(|_| self.daemon.stats.count(Stat::RateLimited))
    }

    /// Asks the kernel's cache, which is free. On a miss, charges the client and has the kernel
    /// resolve the query.
    pub async fn resolve(&self, mut query: Query, on_miss: OnMiss) -> Result<Served> {
        self.check(query.freshness == Freshness::Fresh)?;
        let longest = RESOLVE_TIME_MAX.as_millis() as u32;
        // To the kernel, a timeout of 0 means its default.
        let wanted = query.timeout_ms.filter(|&wanted| wanted != 0);
        query.timeout_ms = wanted.map(|wanted| wanted.min(longest));
        let is_cacheable = !matches!(query.destination, Destination::Lid(_));
        let cached = match query.freshness {
            Freshness::Fresh => None,
            Freshness::CacheOnly => Some(self.daemon.kernel.look_up(&query)),
            Freshness::Any | Freshness::Confirmed => is_cacheable
                .then(|| self.daemon.kernel.look_up(&query))
                .filter(|cached| !matches!(cached, Err(miss) if miss.is(Errno::EAGAIN))),
        };
        if let Some(cached) = cached {
            let mut resolution = cached?;
            // A confirmation costs the SA nothing, so it is not charged.
            if query.freshness == Freshness::Confirmed {
                resolution = self.wait(query).await?;
            }
            return Ok(Served {
                resolution,
                cache_hit: true,
            });
        }

        self.charge()?;
        if on_miss == OnMiss::Wait || query.freshness == Freshness::Fresh {
            return Ok(Served {
                resolution: self.wait(query).await?,
                cache_hit: false,
            });
        }
        let prefetches = &self.daemon.shares.prefetches;
        if let (true, Some(permit)) = (is_cacheable, prefetches.try_acquire(self.account)) {
            let caller = self.clone();
            tokio::spawn(async move { (caller.wait(query).await, permit) });
        }
        Err(Error::new(Errno::EAGAIN, "not in the cache"))
    }

    /// Adds the list of machines to the error for an ambiguous name. The kernel returns only the
    /// errno, so the providers are asked again.
    pub async fn explain(&self, query: &Query, error: Error) -> Error {
        if !error.is(Errno::ENOTUNIQ) || self.charge().is_err() {
            return error;
        }
        match self.ask_providers(query).await {
            Err(listed) if listed.is(Errno::ENOTUNIQ) => listed,
            _ => error,
        }
    }

    /// Asks the providers directly, bypassing the kernel and its cache. Call [`Self::charge`]
    /// first.
    pub async fn ask_providers(&self, query: &Query) -> Result<Answer> {
        let waiter = self.waiter().await?;
        let (setup, ports) = (self.daemon.setup(), self.daemon.kernel.ports());
        dispatch::answer(&setup.providers, &ports, query, Some(&waiter)).await
    }

    /// Waits until the client's share allows one more waiting query.
    pub async fn waiter(&self) -> Result<Waiter> {
        let busy = |_| Error::new(Errno::EBUSY, "too many of this user's requests are waiting");
        let wait = self.daemon.shares.waits.acquire(self.account);
        let permit = timeout(RESOLVE_TIME_MAX, wait).await.map_err(busy)?;
        Ok(Waiter::new(permit))
    }

    /// Has the kernel resolve the query, with a [`Waiter`] registered for as long as that takes.
    async fn wait(&self, mut query: Query) -> Result<Resolution> {
        let waiter = self.waiter().await?;
        let daemon = self.daemon.clone();
        let waiter = daemon.shares.waiters.register(&query.destination, waiter);
        let short_timeout_ms = query.timeout_ms.filter(|&wanted| wanted < WAIT_MS_MIN);
        query.timeout_ms = query.timeout_ms.map(|wanted| wanted.max(WAIT_MS_MIN));
        let waiting = async move {
            let _waiter = waiter;
            daemon.kernel.resolve(query).await
        };
        let Some(short_timeout_ms) = short_timeout_ms else {
            return waiting.await;
        };
        let cause = "the SA or the resolver did not answer in time";
        let limit = Duration::from_millis(short_timeout_ms.into());
        // The query runs in a task of its own, so that it outlasts the client's timeout.
        timeout(limit, tokio::spawn(waiting))
            .await
            .map_err(|_| Error::new(Errno::ETIMEDOUT, cause))?
            .map_err(|error| Error::new(Errno::EIO, error.to_string()))?
    }
}
