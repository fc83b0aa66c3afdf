// SPDX-License-Identifier: GPL-2.0

//! Limiting the requests that a port sends to the SA, and noticing when the SA does not reply.

const MINUTE: u64 = 60_000;

/// A token bucket that allows `rate` requests in each `PERIOD` of milliseconds, and a burst of as
/// many. The caller passes the rate each time, because the rate is a setting that can change.
#[derive(Default)]
pub struct RequestBudget<const PERIOD: u64 = MINUTE> {
    /// What has been spent and not yet earned back. A request costs `PERIOD`, and each millisecond
    /// earns `rate`.
    debt: u64,
    time: u64,
    rate: u64,
}

impl<const PERIOD: u64> RequestBudget<PERIOD> {
    /// Credits the time since the last call, and returns the highest debt that is allowed.
    fn earn(&mut self, rate: u32, now: u64) -> u64 {
        let rate = u64::from(rate.max(1));
        let earned = now.saturating_sub(self.time).saturating_mul(rate);
        (self.debt, self.time) = (self.debt.saturating_sub(earned), now);
        // A debt that was run up at a high rate would take a low rate for ever to repay.
        if core::mem::replace(&mut self.rate, rate) != rate {
            self.debt = self.debt.min(rate * PERIOD);
        }
        rate * PERIOD
    }

    /// Empties the bucket, so that no burst is possible until it has filled again.
    pub fn exhaust(&mut self, rate: u32, now: u64) {
        self.debt = self.earn(rate, now).max(self.debt);
    }

    /// Pays for one request, or returns the time at which that will be possible.
    pub fn spend(&mut self, rate: u32, now: u64) -> Result<(), u64> {
        let limit = self.earn(rate, now);
        match (self.debt + PERIOD).saturating_sub(limit) {
            0 => self.debt += PERIOD,
            lacking => return Err(now + lacking.div_ceil(self.rate)),
        }
        Ok(())
    }

    /// Pays for requests that cannot wait. Later requests wait until the overdraft is repaid.
    pub fn overdraw(&mut self, requests: u32, rate: u32, now: u64) {
        self.earn(rate, now);
        self.debt += u64::from(requests) * PERIOD;
    }

    /// Gives back the price of one request, which has turned out to cause no load.
    pub fn refund(&mut self) {
        self.debt = self.debt.saturating_sub(PERIOD);
    }
}

/// Tells whether a port's SA has stopped answering. Each SA client has one.
#[derive(Default)]
pub struct SaSilence {
    /// When the oldest request was sent that no reply, to any request, has come after.
    since: Option<u64>,
}

impl SaSilence {
    /// After this long the SA is silent, and ULPs that can report a failure get stale paths.
    pub const SILENT_AFTER_MS: u64 = 300;
    /// After this long the SA is away, and not merely slow: IPoIB and SRP would have given their
    /// own request up after 1,100 ms.
    pub const AWAY_AFTER_MS: u64 = 1200;

    /// Records that a request has been sent.
    pub fn on_request(&mut self, now: u64) {
        self.since.get_or_insert(now);
    }

    /// Records that a reply has come.
    pub fn on_reply(&mut self) {
        self.since = None;
    }

    /// The time from which the SA counts as silent, unless a reply comes.
    pub fn silent_from(&self) -> Option<u64> {
        self.since.map(|since| since + Self::SILENT_AFTER_MS)
    }

    /// The time from which the SA counts as away, unless a reply comes.
    pub fn away_from(&self) -> Option<u64> {
        self.since.map(|since| since + Self::AWAY_AFTER_MS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_allows_a_burst_and_then_its_rate() {
        let mut budget = <RequestBudget>::default();
        let spent = |now| (0..100).filter(|_| budget.spend(12, now).is_ok()).count();
        assert_eq!(
            [0, 4999, 5000, 20_000, 900_000].map(spent),
            [12, 0, 1, 3, 12]
        );
        assert_eq!(budget.spend(12, 900_000), Err(905_000));
    }

    #[test]
    fn an_overdraft_is_repaid_first() {
        let mut budget = <RequestBudget>::default();
        budget.overdraw(12 + 24, 12, 0);
        assert_eq!(budget.spend(12, 0), Err(125_000));
    }
}
