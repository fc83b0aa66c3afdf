// SPDX-License-Identifier: GPL-2.0

//! The rates of requests that the cache cannot answer: each user's, and that of all together.

use std::{collections::HashMap, sync::Mutex, time::Instant};

use ferry_netlink::{Errno, Error, Result};

use super::Account;
use crate::lock;

/// Unless a rule says otherwise, an idle user saves up this many seconds of its rate.
const BURST_SECONDS: u32 = 10;
/// The tables are not swept while they are smaller than this.
const ENTRIES_KEPT: usize = 1024;

/// Requests a second, and how many can be saved up.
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
    updated: Option<(Instant, Rate)>,
}

impl Bucket {
    fn spent_at(&self, now: Instant) -> f64 {
        let refill = |(then, rate): (Instant, Rate)| {
            now.duration_since(then).as_secs_f64() * f64::from(rate.per_second)
        };
        (self.spent - self.updated.map_or(0.0, refill)).max(0.0)
    }

    /// Whether one more request stays within that fraction of the burst.
    fn has_room(&mut self, rate: Rate, fraction: f64, now: Instant) -> bool {
        self.spent = self.spent_at(now);
        self.updated = Some((now, rate));
        self.spent + 1.0 <= f64::from(rate.burst) * fraction
    }
}

/// A count of requests in which each fades with its age.
#[derive(Default)]
struct Recent(Option<(f64, Instant)>);

impl Recent {
    fn at(&self, now: Instant) -> f64 {
        self.0.map_or(0.0, |(count, then)| {
            count * (-now.duration_since(then).as_secs_f64() / f64::from(BURST_SECONDS)).exp()
        })
    }

    fn count(&mut self, now: Instant) {
        self.0 = Some((self.at(now) + 1.0, now));
    }
}

#[derive(Default)]
struct Spending {
    /// By user ID, since the rules give rates to those.
    buckets: HashMap<u32, Bucket>,
    total: Bucket,
    recent: Recent,
    recent_by_block: HashMap<Option<u32>, Recent>,
    recent_by_account: HashMap<Account, Recent>,
    /// The entries that the last sweep left.
    swept: usize,
}

impl Spending {
    /// The fraction of the common burst that an account may draw on. It is lower for those who
    /// have had more of late, so they run dry while something is left for everybody else. Alone,
    /// they still get the whole rate.
    fn reach(&self, account: Account, now: Instant) -> f64 {
        let block = self.recent_by_block.get(&account.block());
        let own = self.recent_by_account.get(&account);
        let used: f64 = block.into_iter().chain(own).map(|it| it.at(now)).sum();
        1.0 - used / self.recent.at(now).max(1.0) / 4.0
    }

    /// Only when the tables have doubled, so that ever new user IDs do not each cost a sweep.
    fn sweep(&mut self, now: Instant) {
        let entries = |it: &Self| it.buckets.len() + it.recent_by_account.len();
        if entries(self) >= ENTRIES_KEPT.max(self.swept * 2) {
            self.buckets.retain(|_, it| it.spent_at(now) > 0.0);
            self.recent_by_block.retain(|_, it| it.at(now) > 0.1);
            self.recent_by_account.retain(|_, it| it.at(now) > 0.1);
            self.swept = entries(self);
        }
    }
}

/// What each user has spent. It outlives reloads and connections.
#[derive(Default)]
pub struct Rates(Mutex<Spending>);

impl Rates {
    /// Counts a request against the user's rate and the total one, or refuses it with EDQUOT.
    pub fn charge(
        &self,
        (uid, account): (u32, Account),
        (own, total): (Rate, Rate),
        now: Instant,
    ) -> Result<()> {
        let refuse = |who: &str, rate: Rate| {
            let limit = format!(
                "ferryd allows {who} {} uncached requests a second",
                rate.per_second
            );
            Err(Error::new(Errno::EDQUOT, limit))
        };
        let spending = &mut *lock(&self.0);
        spending.sweep(now);
        let reach = spending.reach(account, now);
        let bucket = spending.buckets.entry(uid).or_default();
        if !bucket.has_room(own, 1.0, now) {
            return refuse("this user", own);
        }
        if !spending.total.has_room(total, reach, now) {
            return refuse("all users together", total);
        }
        bucket.spent += 1.0;
        spending.total.spent += 1.0;
        spending.recent.count(now);
        let block = spending.recent_by_block.entry(account.block());
        block.or_default().count(now);
        let own = spending.recent_by_account.entry(account);
        own.or_default().count(now);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn charge(rates: &Rates, uid: u32, now: Instant) -> bool {
        let limits = (Rate::new(200, None), Rate::new(1000, None));
        rates.charge((uid, Account(uid)), limits, now).is_ok()
    }

    #[test]
    fn many_user_ids_use_the_total_rate_but_starve_nobody() {
        let (rates, start) = (Rates::default(), Instant::now());
        let mut served = 0;
        for tick in 0..3000 {
            let now = start + Duration::from_millis(tick * 10);
            let mut crowd: Vec<_> = (100_000..100_064).collect();
            fastrand::Rng::with_seed(tick).shuffle(&mut crowd);
            let mut count = crowd
                .iter()
                .filter(|&&uid| charge(&rates, uid, now))
                .count();
            assert!(charge(&rates, 1000, now), "another block, at tick {tick}");
            count += 1;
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
