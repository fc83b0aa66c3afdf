// SPDX-License-Identifier: GPL-2.0

//! Resolving on behalf of a client, under the access rules.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use ferry_netlink::{
    daemon::RESOLVE_TIME_MAX,
    path::{Destination, Freshness, Query, Resolution},
    resolver::Answer,
    Errno, Error, Result,
};
use tokio::time::timeout;

use crate::{
    daemon::Daemon,
    fair::{Account, Sponsor},
    peer::Peer,
    stats::Stat,
    steering,
};

/// A request stays in the kernel at least this long, even if its client will not wait. If it left
/// before its question came, that would pass for the kernel's own, and draw on the reserve.
const WAIT_MS_MIN: u32 = 1000;

/// What to do if the cache does not have the answer.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    Wait,
    /// Fail with EAGAIN, and fill the cache for the next time.
    Prefetch,
}

pub struct Served {
    pub resolution: Resolution,
    /// The cache had all of it.
    pub at_once: bool,
}

#[derive(Clone)]
pub struct Caller {
    pub daemon: Arc<Daemon>,
    pub peer: Arc<Peer>,
    pub account: Account,
}

impl Caller {
    /// Fails with EACCES unless the caller may resolve, and force an SA query if it does.
    pub fn check(&self, forces_query: bool) -> Result<()> {
        let (uid, grant) = (self.peer.uid, self.daemon.setup().policy.grant(&self.peer));
        let refusal = if self.peer.is_foreign {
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

    /// Counts work that the cache did not spare against the caller's rate.
    pub fn charge(&self) -> Result<()> {
        let setup = self.daemon.setup();
        let Some(rate) = setup.policy.grant(&self.peer).rate else {
            return Ok(());
        };
        let charged = self.daemon.shares.rates.charge(
            (self.peer.uid, self.account),
            (rate, setup.policy.total),
            Instant::now(),
        );
        charged.inspect_err(|_| self.daemon.stats.count(Stat::RateLimited))
    }

    pub async fn resolve(&self, mut query: Query, patience: Patience) -> Result<Served> {
        self.check(query.freshness == Freshness::Fresh)?;
        let longest = RESOLVE_TIME_MAX.as_millis() as u32;
        // To the kernel, 0 is its default.
        let wanted = query.timeout_ms.filter(|&wanted| wanted != 0);
        query.timeout_ms = wanted.map(|wanted| wanted.min(longest));
        let is_cacheable = !matches!(query.destination, Destination::Lid(_));
        let cached = match query.freshness {
            Freshness::Fresh => None,
            Freshness::CacheOnly => Some(self.daemon.kernel.look_up(&query)),
            Freshness::Any | Freshness::Confirmed => is_cacheable
                .then(|| self.daemon.kernel.look_up(&query))
                .filter(|it| !matches!(it, Err(miss) if miss.errno() == Errno::EAGAIN)),
        };
        if let Some(cached) = cached {
            let mut resolution = cached?;
            // A confirmation costs the SA nothing, so it is not charged.
            if query.freshness == Freshness::Confirmed {
                resolution = self.wait(query).await?;
            }
            return Ok(Served {
                resolution,
                at_once: true,
            });
        }

        self.charge()?;
        if patience == Patience::Wait || query.freshness == Freshness::Fresh {
            return Ok(Served {
                resolution: self.wait(query).await?,
                at_once: false,
            });
        }
        let prefetches = &self.daemon.shares.prefetches;
        if let (true, Some(permit)) = (is_cacheable, prefetches.try_acquire(self.account)) {
            let caller = self.clone();
            tokio::spawn(async move { (caller.wait(query).await, permit) });
        }
        Err(Error::new(Errno::EAGAIN, "not in the cache"))
    }

    /// Adds the claimants to the error for an ambiguous name, since the kernel has only the errno.
    pub async fn explain(&self, query: &Query, error: Error) -> Error {
        if error.errno() != Errno::ENOTUNIQ || self.charge().is_err() {
            return error;
        }
        match self.ask_providers(query).await {
            Err(listed) if listed.errno() == Errno::ENOTUNIQ => listed,
            _ => error,
        }
    }

    /// Goes past the kernel, and so its cache. The caller has been charged.
    pub async fn ask_providers(&self, query: &Query) -> Result<Answer> {
        let sponsor = self.sponsor().await?;
        let (setup, ports) = (self.daemon.setup(), self.daemon.kernel.ports());
        steering::answer(&setup.providers, &ports, query, Some(&sponsor)).await
    }

    async fn sponsor(&self) -> Result<Sponsor> {
        let busy = |_| Error::new(Errno::EBUSY, "too many of this user's requests are waiting");
        let wait = self.daemon.shares.waits.acquire(self.account);
        Ok(Sponsor::new(
            timeout(RESOLVE_TIME_MAX, wait).await.map_err(busy)?,
        ))
    }

    async fn wait(&self, mut query: Query) -> Result<Resolution> {
        let sponsor = self.sponsor().await?;
        let daemon = self.daemon.clone();
        let sponsor = daemon.shares.sponsors.register(&query.destination, sponsor);
        let hurry = query.timeout_ms.filter(|&wanted| wanted < WAIT_MS_MIN);
        query.timeout_ms = query.timeout_ms.map(|wanted| wanted.max(WAIT_MS_MIN));
        let waiting = async move {
            let _sponsor = sponsor;
            daemon.kernel.resolve(query).await
        };
        let Some(hurry) = hurry else {
            return waiting.await;
        };
        let late = |_| {
            Error::new(
                Errno::ETIMEDOUT,
                "the SA or the resolver did not answer in time",
            )
        };
        timeout(Duration::from_millis(hurry.into()), tokio::spawn(waiting))
            .await
            .map_err(late)?
            .map_err(|error| Error::new(Errno::EIO, error.to_string()))?
    }
}
