// SPDX-License-Identifier: GPL-2.0

//! Resolving on behalf of a client, under the access rules.

use std::{sync::Arc, time::Instant};

use ferry_netlink::{
    daemon::RESOLVE_TIME_MAX,
    path::{Destination, Freshness, Query, Resolution},
    Errno, Error, Result,
};
use tokio::time::timeout;

use crate::{access::Share, daemon::Daemon, lock, peer::Peer, stats::Stat, steering};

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
    pub peer: Peer,
    pub share: Arc<Share>,
}

impl Caller {
    pub fn new(daemon: Arc<Daemon>, peer: Peer) -> Self {
        let share = lock(&daemon.accounts).share(peer.uid);
        Self {
            daemon,
            peer,
            share,
        }
    }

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
        let charged = lock(&self.daemon.accounts).charge(&setup.policy, &self.peer, Instant::now());
        charged.inspect_err(|_| self.daemon.stats.count(Stat::RateLimited))
    }

    pub async fn resolve(&self, mut query: Query, patience: Patience) -> Result<Served> {
        self.check(query.freshness == Freshness::Fresh)?;
        let longest = RESOLVE_TIME_MAX.as_millis() as u32;
        query.timeout_ms = query.timeout_ms.map(|wanted| wanted.min(longest));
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
        if let (true, Ok(permit)) = (
            is_cacheable,
            self.share.prefetches.clone().try_acquire_owned(),
        ) {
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
        let (setup, ports) = (self.daemon.setup(), self.daemon.kernel.ports());
        match steering::answer(&setup.providers, &ports, query).await {
            Err(listed) if listed.errno() == Errno::ENOTUNIQ => listed,
            _ => error,
        }
    }

    async fn wait(&self, query: Query) -> Result<Resolution> {
        let busy = |_| Error::new(Errno::EBUSY, "too many of this user's requests are waiting");
        let _turn = timeout(RESOLVE_TIME_MAX, self.share.waits.acquire())
            .await
            .map_err(busy)?;
        self.daemon.kernel.resolve(query).await
    }
}
