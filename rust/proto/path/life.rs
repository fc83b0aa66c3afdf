// SPDX-License-Identifier: GPL-2.0

//! Whether an entry may be served, and when it should be renewed.

use super::ledger::Standing;

/// How good an entry is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Age {
    /// To be served.
    Fresh,
    /// To be served, marked stale: the SM has changed.
    Doubted,
    /// To be served, marked stale, only while the SA is silent.
    Lapsed,
    /// Too old for anything.
    Expired,
    /// An event has invalidated it.
    Void,
}

impl Age {
    /// The age of an entry that may be served for `grace` past its expiry.
    #[inline]
    pub fn of(standing: Standing, expires: u64, grace: impl FnOnce() -> u64, now: u64) -> Self {
        match standing {
            Standing::Void => Self::Void,
            Standing::Current if now < expires => Self::Fresh,
            Standing::Doubted if now < expires => Self::Doubted,
            _ if now < expires.saturating_add(grace()) => Self::Lapsed,
            _ => Self::Expired,
        }
    }
}

/// When an entry expires: in the last eighth of `ttl`, so that nodes drift apart.
pub fn expiry(now: u64, ttl: u64, random: u32) -> u64 {
    now + ttl - u64::from(random) % (ttl / 8 + 1)
}

/// Whether an entry that is in use should be asked for again.
pub fn is_due(age: Age, expires: u64, ttl: u64, now: u64) -> bool {
    match age {
        Age::Fresh => now + ttl / 4 >= expires,
        Age::Doubted | Age::Lapsed => true,
        Age::Expired | Age::Void => false,
    }
}

/// The time between two looks for entries that are due. Each gets several before it expires.
pub fn scan_interval(ttl: u64) -> u64 {
    (ttl / 16).max(25)
}

/// When to ask again for a path that the SA has denied at `asked`, and so many times before.
pub fn retry_time(asked: u64, denials: u8, ttl: u64) -> u64 {
    const FIRST_MS: u64 = 2000;
    asked + (FIRST_MS << denials.min(20)).min(ttl / 2)
}

/// What a table of `size` paths costs the SA, in requests for one path. A subnet whose size is not
/// known may have a port on every unicast LID.
pub fn table_cost(size: Option<u32>) -> u32 {
    const RECORDS_PER_REQUEST: u32 = 64;
    const UNICAST_LIDS: u32 = 0xbfff;
    size.unwrap_or(UNICAST_LIDS)
        .div_ceil(RECORDS_PER_REQUEST)
        .max(1)
}

/// Whether one such table costs the SA less than `due` requests.
pub fn table_is_cheaper(due: u32, size: Option<u32>) -> bool {
    const FEWEST: u32 = 8;
    due >= table_cost(size).max(FEWEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_lapses_and_then_expires() {
        let at = |now| Age::of(Standing::Current, 100, || 50, now);
        let expected = [Age::Fresh, Age::Lapsed, Age::Lapsed, Age::Expired];
        assert_eq!([99, 100, 149, 150].map(at), expected);
        assert_eq!(Age::of(Standing::Doubted, 100, || 50, 0), Age::Doubted);
        assert_eq!(Age::of(Standing::Void, 100, || 50, 120), Age::Void);
    }

    #[test]
    fn a_table_of_unknown_size_counts_as_the_largest() {
        assert!(!table_is_cheaper(64, None) && !table_is_cheaper(767, None));
        assert!(table_is_cheaper(768, None) && table_is_cheaper(64, Some(4096)));
        assert_eq!(table_cost(Some(40_000)), 625);
    }

    #[test]
    fn denials_are_retried_ever_more_slowly() {
        let waits = [0, 1, 7, 8, 255].map(|denials| retry_time(0, denials, 900_000));
        assert_eq!(waits, [2000, 4000, 256_000, 450_000, 450_000]);
    }

    #[test]
    fn expiry_is_jittered_within_the_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        let times: Vec<_> = (0..1000).map(|_| expiry(0, 800, random.u32(..))).collect();
        assert_eq!(times.iter().min(), Some(&700));
        assert_eq!(times.iter().max(), Some(&800));
        assert_eq!(expiry(5, 0, u32::MAX), 5);
    }
}
