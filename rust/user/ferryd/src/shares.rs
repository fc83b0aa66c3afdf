// SPDX-License-Identifier: GPL-2.0

//! How the daemon's resources are divided among its clients.
//!
//! Root has a reserve of everything. The other users share the rest in two steps: among blocks of
//! 65,536 user IDs, and within a block among its users. So a person who holds many IDs competes
//! mostly with those IDs, even if `/etc/subuid` does not tell whose they are.

mod pool;
mod rate;
mod waiters;

pub use self::{
    pool::{Limits, Permit, Pool},
    rate::{Rate, Rates},
    waiters::{LookupPermit, Waiter, Waiters},
};

/// The most client connections, if the limit on file descriptors allows that many.
pub const CONNECTIONS_MAX: usize = 65536;

/// Queries that wait in the kernel. Each holds a thread, and may hold a second that waits for DNS.
pub const WAITS: Limits = Limits {
    root: 64,
    users: 256,
    user: 64,
    divisor: 3,
};

/// No-delay requests that have had their reply, and are being resolved in the background.
const PREFETCHES: Limits = Limits {
    root: 4096,
    users: 16384,
    user: 4096,
    divisor: 3,
};

/// Entries in the table of answers that the kernel has from this daemon.
pub const REMEMBERED_ANSWERS: Limits = Limits {
    root: 65536,
    users: 65536,
    user: 24576,
    divisor: 2,
};

/// Requests served in one round of the scheduler. This limit, and not the number of busy
/// connections, bounds how long a question from the kernel waits for the main thread.
const TURNS: Limits = Limits {
    root: 16,
    users: 16,
    user: 4,
    divisor: 3,
};

/// The user whose share a resource is taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Account(u32);

impl Account {
    /// Root's account, which also pays for the questions that no client waits for.
    pub const ROOT: Self = Self(0);

    /// `uid` is a user's own ID, or the representative of a person's subordinate IDs.
    pub fn new(uid: u32) -> Self {
        Self(uid)
    }

    /// The number of the account's block of user IDs; `None` for root. Subordinate IDs are handed
    /// out 65,536 at a time.
    fn block(self) -> Option<u32> {
        (self != Self::ROOT).then_some(self.0 >> 16)
    }
}

/// The resources that clients compete for. The `Daemon` owns the only instance, which outlives
/// reloads.
pub struct Shares {
    pub connections: Pool,
    pub waits: Pool,
    pub prefetches: Pool,
    pub turns: Pool,
    pub rates: Rates,
    pub waiters: Waiters,
}

impl Shares {
    pub fn new(connections: usize) -> Self {
        let root = connections / 8;
        Self {
            connections: Pool::new(Limits {
                root,
                users: connections - root,
                user: 1024,
                // A connection may be held for ever, so much has to be left for later users.
                divisor: 16,
            }),
            waits: Pool::new(WAITS),
            prefetches: Pool::new(PREFETCHES),
            turns: Pool::new(TURNS),
            rates: Rates::default(),
            waiters: Waiters::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    fn take_all(pool: &Pool, uids: impl Iterator<Item = u32>) -> Vec<Permit> {
        uids.flat_map(|uid| iter::from_fn(move || pool.try_acquire(Account::new(uid))))
            .collect()
    }

    #[test]
    fn many_user_ids_leave_connections_for_root_and_for_others() {
        let pool = Shares::new(CONNECTIONS_MAX).connections;
        let _held = take_all(&pool, 100_000..165_536);
        for (uid, expected) in [(0, 8192), (1000, 168), (165_536 + 65_536, 168)] {
            assert_eq!(take_all(&pool, uid..=uid).len(), expected, "user {uid}");
        }
    }

    #[test]
    fn a_user_in_the_same_block_still_connects() {
        let pool = Shares::new(CONNECTIONS_MAX).connections;
        assert_eq!(take_all(&pool, 100_000..=100_000).len(), 1024);
        let _held = take_all(&pool, 100_000..100_064);
        assert!(take_all(&pool, 100_064..=100_064).len() > 50);
    }
}
