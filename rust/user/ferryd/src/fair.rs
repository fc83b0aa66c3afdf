// SPDX-License-Identifier: GPL-2.0

//! How the daemon is divided among its clients.
//!
//! Root has a reserve of everything. The others share the rest in two steps: among blocks of
//! 65,536 user IDs, and within a block among its users. So whoever holds many IDs competes
//! mostly with itself, even if `/etc/subuid` does not tell whose they are.

mod pool;
mod rate;
mod sponsor;

pub use self::{
    pool::{Limits, Permit, Pool},
    rate::{Rate, Rates},
    sponsor::{Slot, Sponsor, Sponsors},
};

/// Connections, if the limit on descriptors allows so many.
pub const CONNECTIONS_MAX: usize = 65536;

/// Requests that wait in the kernel. Each has a thread, and may have another that waits for DNS.
pub const WAITS: Limits = Limits {
    root: 64,
    users: 256,
    user: 64,
    parts: 3,
};

/// No-delay requests that were answered, and go on in the background.
const PREFETCHES: Limits = Limits {
    root: 4096,
    users: 16384,
    user: 4096,
    parts: 3,
};

/// Names and addresses that the kernel has been given, and that an event may take back.
pub const REMEMBERED_ANSWERS: Limits = Limits {
    root: 65536,
    users: 65536,
    user: 24576,
    parts: 2,
};

/// Requests in one round of the scheduler. Their number, and not that of the busy connections,
/// is how long a question from the kernel waits for the thread.
const TURNS: Limits = Limits {
    root: 16,
    users: 16,
    user: 4,
    parts: 3,
};

/// Whose share something is taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Account(u32);

impl Account {
    /// Also that of the kernel's own questions.
    pub const ROOT: Self = Self(0);

    /// `uid` is a user's own, or the one that stands for a person's subordinate IDs.
    pub fn new(uid: u32) -> Self {
        Self(uid)
    }

    /// `None` for root. Subordinate IDs are handed out 65,536 at a time.
    fn block(self) -> Option<u32> {
        (self != Self::ROOT).then_some(self.0 >> 16)
    }
}

/// What clients compete for. It outlives reloads.
pub struct Shares {
    pub connections: Pool,
    pub waits: Pool,
    pub prefetches: Pool,
    pub turns: Pool,
    pub rates: Rates,
    pub sponsors: Sponsors,
}

impl Shares {
    pub fn new(connections: usize) -> Self {
        let root = connections / 8;
        Self {
            connections: Pool::new(Limits {
                root,
                users: connections - root,
                user: 1024,
                // They are held for ever, so much has to be left for those who come later.
                parts: 16,
            }),
            waits: Pool::new(WAITS),
            prefetches: Pool::new(PREFETCHES),
            turns: Pool::new(TURNS),
            rates: Rates::default(),
            sponsors: Sponsors::default(),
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
