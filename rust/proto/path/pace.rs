// SPDX-License-Identifier: GPL-2.0

//! Keeping the load on the SA down.

const MINUTE: u64 = 60_000;

/// `base`, doubled for each earlier attempt up to `doublings` times, and up to a quarter more.
pub fn backoff(base: u64, attempt: u32, doublings: u32, random: u32) -> u64 {
    let wait = base << attempt.min(doublings);
    wait + u64::from(random) % (wait / 4 + 1)
}

/// Allows so many requests in each `PERIOD` of milliseconds, and as many at once.
#[derive(Default)]
pub struct Budget<const PERIOD: u64 = MINUTE> {
    /// What has been spent and not yet earned back, at `PERIOD` a request.
    debt: u64,
    time: u64,
    rate: u64,
}

impl<const PERIOD: u64> Budget<PERIOD> {
    /// Lets time pass, and returns the most debt with which the budget is not overdrawn.
    fn earn(&mut self, rate: u32, now: u64) -> u64 {
        let rate = u64::from(rate.max(1));
        let earned = now.saturating_sub(self.time).saturating_mul(rate);
        (self.debt, self.time) = (self.debt.saturating_sub(earned), now);
        // What a high rate has allowed would take a low one for ever to repay.
        if core::mem::replace(&mut self.rate, rate) != rate {
            self.debt = self.debt.min(rate * PERIOD);
        }
        rate * PERIOD
    }

    /// Allows no burst until one has been earned.
    pub fn exhaust(&mut self, rate: u32, now: u64) {
        self.debt = self.earn(rate, now).max(self.debt);
    }

    /// Pays for a request, or tells when that can be done.
    pub fn spend(&mut self, rate: u32, now: u64) -> Result<(), u64> {
        let limit = self.earn(rate, now);
        match (self.debt + PERIOD).saturating_sub(limit) {
            0 => self.debt += PERIOD,
            lacking => return Err(now + lacking.div_ceil(self.rate)),
        }
        Ok(())
    }

    /// Pays for requests that cannot wait. Later ones wait for the overdraft to be repaid.
    pub fn overdraw(&mut self, requests: u32, rate: u32, now: u64) {
        self.earn(rate, now);
        self.debt += u64::from(requests) * PERIOD;
    }

    /// Takes a request back, which has turned out to cost nothing.
    pub fn refund(&mut self) {
        self.debt = self.debt.saturating_sub(PERIOD);
    }
}

/// Tells whether an SA has stopped answering.
#[derive(Default)]
pub struct Silence {
    /// When the first request went out that no reply of any kind has followed.
    since: Option<u64>,
}

impl Silence {
    /// After this long the SA is silent, and ULPs that can report a failure get stale paths.
    pub const AFTER_MS: u64 = 300;
    /// After this long it is away, and not merely slow: IPoIB and SRP would have given their own
    /// request up after 1,100 ms.
    pub const AWAY_AFTER_MS: u64 = 1200;

    /// A request is outstanding.
    pub fn asked(&mut self, now: u64) {
        self.since.get_or_insert(now);
    }

    /// A reply has come.
    pub fn answered(&mut self) {
        self.since = None;
    }

    /// From when on the SA counts as silent.
    pub fn starts(&self) -> Option<u64> {
        self.since.map(|since| since + Self::AFTER_MS)
    }

    /// From when on the SA counts as away.
    pub fn absence_starts(&self) -> Option<u64> {
        self.since.map(|since| since + Self::AWAY_AFTER_MS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_allows_a_burst_and_then_its_rate() {
        let mut budget = <Budget>::default();
        let spent = |now| (0..100).filter(|_| budget.spend(12, now).is_ok()).count();
        assert_eq!(
            [0, 4999, 5000, 20_000, 900_000].map(spent),
            [12, 0, 1, 3, 12]
        );
        assert_eq!(budget.spend(12, 900_000), Err(905_000));
    }

    #[test]
    fn an_overdraft_is_repaid_first() {
        let mut budget = <Budget>::default();
        budget.overdraw(12 + 24, 12, 0);
        assert_eq!(budget.spend(12, 0), Err(125_000));
    }

    #[test]
    fn backoff_doubles_up_to_its_limit() {
        let waits = [0, 1, 3, 99].map(|attempt| backoff(100, attempt, 3, 0));
        assert_eq!(waits, [100, 200, 800, 800]);
        assert_eq!(backoff(100, 0, 3, 25), 125);
    }
}
