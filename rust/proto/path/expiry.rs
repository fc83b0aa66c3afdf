// SPDX-License-Identifier: GPL-2.0

//! Whether a cache entry may be served, and when it should be refreshed.

use super::invalidation::Validity;
use crate::proto::backoff;

/// What time and events together have made of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryState {
    /// The entry is served.
    Fresh,
    /// The SM has changed since the SA was asked. The entry is served, marked as stale.
    SmChanged,
    /// The entry has expired, but is in its grace period. It is served, marked as stale, only
    /// while the SA is silent.
    InGrace,
    /// The grace period is over too.
    Expired,
    /// An event has invalidated the entry.
    Invalid,
}

impl EntryState {
    /// The state of an entry that `expires` at some time, and then has a `grace` period.
    #[inline(always)]
    pub fn of(validity: Validity, expires: u64, grace: impl FnOnce() -> u64, now: u64) -> Self {
        match validity {
            Validity::Invalid => Self::Invalid,
            Validity::Valid if now < expires => Self::Fresh,
            Validity::SmChanged if now < expires => Self::SmChanged,
            _ if now < expires.saturating_add(grace()) => Self::InGrace,
            _ => Self::Expired,
        }
    }
}

/// When a new entry expires: in the last eighth of `ttl`, so that nodes do not refresh in step.
pub fn expiry(now: u64, ttl: u64, random: u32) -> u64 {
    now + ttl - backoff::jitter_ms(ttl / 8, random)
}

/// Whether an entry that is in use should be refreshed.
pub fn needs_refresh(state: EntryState, expires: u64, ttl: u64, now: u64) -> bool {
    match state {
        EntryState::Fresh => now + ttl / 4 >= expires,
        EntryState::SmChanged | EntryState::InGrace => true,
        EntryState::Expired | EntryState::Invalid => false,
    }
}

/// The time between two sweeps of the cache. Several fall in the last quarter of an entry's life,
/// so each entry has several chances to be refreshed.
pub fn sweep_interval(ttl: u64) -> u64 {
    (ttl / 16).max(25)
}

/// When to ask again for a path that the SA, at the time `asked`, has said does not exist.
/// `denials` counts the earlier answers in a row that said the same.
pub fn retry_time(asked: u64, denials: u8, ttl: u64) -> u64 {
    const FIRST_MS: u64 = 2000;
    asked + backoff::delay_ms(FIRST_MS, denials.into(), ttl / 2)
}

/// What a table of `size` paths costs the SA, counted in requests for a single path. A subnet of
/// unknown size may have a port on every unicast LID.
pub fn table_cost(size: Option<u32>) -> u32 {
    const RECORDS_PER_REQUEST: u32 = 64;
    const UNICAST_LIDS: u32 = 0xbfff;
    size.unwrap_or(UNICAST_LIDS)
        .div_ceil(RECORDS_PER_REQUEST)
        .max(1)
}

/// Whether one table of `size` paths costs the SA less than refreshing `due` paths singly.
pub fn table_is_cheaper(due: u32, size: Option<u32>) -> bool {
    const FEWEST: u32 = 8;
    due >= table_cost(size).max(FEWEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_has_a_grace_period_and_then_expires() {
        let at = |now| EntryState::of(Validity::Valid, 100, || 50, now);
        let expected = [
            EntryState::Fresh,
            EntryState::InGrace,
            EntryState::InGrace,
            EntryState::Expired,
        ];
        assert_eq!([99, 100, 149, 150].map(at), expected);
        assert_eq!(
            EntryState::of(Validity::SmChanged, 100, || 50, 0),
            EntryState::SmChanged
        );
        assert_eq!(
            EntryState::of(Validity::Invalid, 100, || 50, 120),
            EntryState::Invalid
        );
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
