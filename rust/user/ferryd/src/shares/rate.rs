// SPDX-License-Identifier: GPL-2.0

//! Rate limits on the queries that miss the cache: one for each user, and one for all users.

use std::{collections::HashMap, sync::Mutex, time::Instant};

use ferry_netlink::{Errno, Error, Result};

use super::Account;
use crate::lock;

/// Unless a rule says otherwise, an idle user saves up this many seconds of its rate.
const BURST_SECONDS: u32 = 10;
/// The tables are not swept while they are smaller than this.
const ENTRIES_KEPT: usize = 1024;

/// A limit: the queries allowed each second, and how many unused ones can be saved up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    per_second: u32,
    burst: u32,
}

impl Rate {
    pub fn new(per_second: u32, burst: Option<u32>) -> Self {
        Self {
            per_second,
            burst: burst.unwrap_or(per_second.saturating_mul(BURST_SECONDS)),
        }
    }
}

/// A token bucket, which counts what was spent so that a new rate applies at once.
#[derive(Default)]
struct Bucket {
    spent: f64,
    /// When `spent` was last brought up to date, and the rate at which the bucket refills.
    updated: Option<(Instant, Rate)>,
}

impl Bucket {
    fn spent_at(&self, now: Instant) -> f64 {
        let refill = |(then, rate): (Instant, Rate)| {
            now.duration_since(then).as_secs_f64() * f64::from(rate.per_second)
        };
        (self.spent - self.updated.map_or(0.0, refill)).max(0.0)
    }

    /// Whether one more query stays within `fraction` of the burst.
    fn has_room(&mut self, rate: Rate, fraction: f64, now: Instant) -> bool {
        self.spent = self.spent_at(now);
        self.updated = Some((now, rate));
        self.spent + 1.0 <= f64::from(rate.burst) * fraction
    }
}

/// A count of queries that decays exponentially with time, and when it was last updated.
#[derive(Default)]
struct DecayingCount(Option<(f64, Instant)>);

impl DecayingCount {
    fn at(&self, now: Instant) -> f64 {
        self.0.map_or(0.0, |(count, then)| {
            count * (-now.duration_since(then).as_secs_f64() / f64::from(BURST_SECONDS)).exp()
        })
    }

    fn count(&mut self, now: Instant) {
        self.0 = Some((self.at(now) + 1.0, now));
    }
}

/// What the users have spent: buckets to enforce the limits, and recent counts to decide who is
/// refused first when the total runs low.
#[derive(Default)]
struct Usage {
    /// Each user's bucket. The key is the user ID and not the account, as in the access rules.
    buckets: HashMap<u32, Bucket>,
    total: Bucket,
    recent: DecayingCount,
    recent_by_block: HashMap<Option<u32>, DecayingCount>,
    recent_by_account: HashMap<Account, DecayingCount>,
    /// The number of entries that the last sweep left.
    swept: usize,
}

impl Usage {
    /// The fraction of the total burst that an account may use, from 1/2 to 1. It is lower for an
    /// account or block that has had more lately, so heavy users are refused while something is
    /// left for the others. A user who is alone still gets the whole rate.
    fn usable_fraction(&self, account: Account, now: Instant) -> f64 {
        let block = self.recent_by_block.get(&account.block());
        let own = self.recent_by_account.get(&account);
        let counts = block.into_iter().chain(own);
        let used: f64 = counts.map(|count| count.at(now)).sum();
        1.0 - used / self.recent.at(now).max(1.0) / 4.0
    }

    /// Drops the entries of idle users. It runs only when the tables have doubled, so that a stream
    /// of new user IDs does not cost a sweep for each.
    fn sweep(&mut self, now: Instant) {
        let entries = |usage: &Self| usage.buckets.len() + usage.recent_by_account.len();
        if entries(self) >= ENTRIES_KEPT.max(self.swept * 2) {
            self.buckets.retain(|_, bucket| bucket.spent_at(now) > 0.0);
            self.recent_by_block.retain(|_, count| count.at(now) > 0.1);
            self.recent_by_account
                .retain(|_, count| count.at(now) > 0.1);
            self.swept = entries(self);
        }
    }
}

/// The rate limiter. `Shares` owns the only instance, which outlives reloads and connections.
#[derive(Default)]
pub struct Rates(Mutex<Usage>);

impl Rates {
    /// Counts a query against the user's `own` rate and the `total` one, or refuses it with EDQUOT.
    pub fn charge(
        &self,
        uid: u32,
        account: Account,
        own: Rate,
        total: Rate,
        now: Instant,
    ) -> Result<()> {
        let refuse = |who: &str, rate: Rate| {
            let per_second = rate.per_second;
            let limit = format!("ferryd allows {who} {per_second} uncached requests a second");
            Err(Error::new(Errno::EDQUOT, limit))
        };
        let usage = &mut *lock(&self.0);
        usage.sweep(now);
        let usable_fraction = usage.usable_fraction(account, now);
        let bucket = usage.buckets.entry(uid).or_default();
        if !bucket.has_room(own, 1.0, now) {
            return refuse("this user", own);
        }
        if !usage.total.has_room(total, usable_fraction, now) {
            return refuse("all users together", total);
        }
        bucket.spent += 1.0;
        usage.total.spent += 1.0;
        usage.recent.count(now);
        let block = usage.recent_by_block.entry(account.block());
        block.or_default().count(now);
        let own = usage.recent_by_account.entry(account);
        own.or_default().count(now);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn charge(rates: &Rates, uid: u32, now: Instant) -> bool {
        let (own, total) = (Rate::new(200, None), Rate::new(1000, None));
        rates.charge(uid, Account(uid), own, total, now).is_ok()
    }

    #[test]
    fn many_user_ids_use_the_total_rate_but_starve_nobody() {
        let (rates, start) = (Rates::default(), Instant::now());
        let mut served = 0;
        for tick in 0..3000 {
            let now = start + Duration::from_millis(tick * 10);
            let mut crowd: Vec<_> = (100_000..100_064).collect();
            fastrand::Rng::with_seed(tick).shuffle(&mut crowd);
            crowd.retain(|&uid| charge(&rates, uid, now));
            assert!(charge(&rates, 1000, now), "another block, at tick {tick}");
            let count = crowd.len() + 1;
            if tick % 100 == 0 {
                assert!(charge(&rates, 100_064, now), "the same, at tick {tick}");
            }
            served += if tick >= 2000 { count } else { 0 };
        }
        assert!((9_800..10_200).contains(&served), "{served} in 10 seconds");
    }

    #[test]
    fn users_who_have_gone_quiet_are_forgotten() {
        let (rates, start) = (Rates::default(), Instant::now());
        for uid in 1..20_000 {
            assert!(charge(&rates, uid, start + Duration::from_secs(uid.into())));
        }
        assert!(lock(&rates.0).buckets.len() <= ENTRIES_KEPT);
    }
}
