// SPDX-License-Identifier: GPL-2.0

//! A semaphore with a reserve for root, and a share for each user.
//!
//! A share is a fraction of what the other users have left. So it is large while the daemon is
//! quiet, and nothing has to be taken away from a client to make room for another.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
};

use tokio::sync::oneshot;

use super::Account;
use crate::lock;

/// The size of a [`Pool`], in permits.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The permits that are reserved for root.
    pub root: usize,
    /// The permits for all other users. A block of IDs may hold three quarters of what the other
    /// blocks leave.
    pub users: usize,
    /// The most that one user may hold.
    pub user: usize,
    /// A user may also hold only 1/`divisor` of what the block's other users leave.
    pub divisor: usize,
}

impl Limits {
    pub const fn total(&self) -> usize {
        self.root + self.users
    }
}

/// A handle to the permits of one resource. Each [`Permit`] holds a clone, and may be dropped on
/// any thread, so the state is under a mutex.
#[derive(Clone)]
pub struct Pool(Arc<Mutex<State>>);

/// One unit of a pool. Dropping the permit gives the unit back.
pub struct Permit {
    pool: Pool,
    account: Account,
}

struct State {
    limits: Limits,
    /// The permits that all users but root hold.
    held: usize,
    /// The blocks that hold or await a permit, by [`Account::block`].
    blocks: HashMap<Option<u32>, UidBlock>,
    /// The number of permits granted so far: the clock for `UidBlock::last_grant`.
    grants: u64,
}

/// What the accounts of one block of user IDs hold and await. Root is a block of its own.
#[derive(Default)]
struct UidBlock {
    held: usize,
    last_grant: u64,
    /// The number of permits that each account holds.
    holders: HashMap<Account, usize>,
    /// The pending [`Pool::acquire`] calls of each account. No list is empty.
    pending: HashMap<Account, VecDeque<oneshot::Sender<Permit>>>,
    /// The keys of `pending`, in round-robin order.
    rotation: VecDeque<Account>,
}

impl State {
    /// How many permits the block may hold now.
    fn allowance(&self, key: Option<u32>, block: &UidBlock) -> usize {
        match key {
            None => self.limits.root,
            Some(_) => ((self.limits.users + block.held - self.held) * 3).div_ceil(4),
        }
    }

    /// Whether the account may take one more permit now.
    fn admits(&self, account: Account) -> bool {
        let empty = UidBlock::default();
        let block = self.blocks.get(&account.block()).unwrap_or(&empty);
        let own = block.holders.get(&account).copied().unwrap_or(0);
        let left = self
            .allowance(account.block(), block)
            .saturating_sub(block.held - own);
        match account {
            Account::ROOT => own < left,
            _ => own < left.div_ceil(self.limits.divisor).min(self.limits.user),
        }
    }

    fn take(&mut self, account: Account) {
        self.held += usize::from(account != Account::ROOT);
        self.grants += 1;
        let block = self.blocks.entry(account.block()).or_default();
        block.held += 1;
        block.last_grant = self.grants;
        *block.holders.entry(account).or_default() += 1;
    }

    fn give_back(&mut self, account: Account) {
        self.held -= usize::from(account != Account::ROOT);
        let block = self.blocks.entry(account.block()).or_default();
        block.held -= 1;
        if let Some(own) = block.holders.remove(&account).filter(|&own| own > 1) {
            block.holders.insert(account, own - 1);
        }
    }

    /// Takes a unit for the pending call that is next, in the block that holds the fewest permits.
    /// Among equal blocks, the one that has gone longest without a grant comes first.
    fn grant_next(&mut self) -> Option<(Account, oneshot::Sender<Permit>)> {
        loop {
            self.blocks
                .retain(|_, block| block.held > 0 || !block.rotation.is_empty());
            let blocks = self.blocks.iter();
            // In a block with room, only accounts that hold permits are skipped, so the search is
            // short.
            let (_, turn, account) = blocks
                .filter(|(&key, block)| block.held < self.allowance(key, block))
                .filter_map(|(_, block)| {
                    let mut rotation = block.rotation.iter().enumerate();
                    let (turn, &account) = rotation.find(|(_, &account)| self.admits(account))?;
                    Some(((block.held, block.last_grant), turn, account))
                })
                .min_by_key(|&(rank, ..)| rank)?;

            let block = self.blocks.get_mut(&account.block())?;
            block.rotation.remove(turn);
            let mut senders = block.pending.remove(&account)?;
            let sender = senders.pop_front()?;
            if !senders.is_empty() {
                block.pending.insert(account, senders);
                block.rotation.push_back(account);
            }
            if !sender.is_closed() {
                self.take(account);
                return Some((account, sender));
            }
        }
    }
}

impl Pool {
    pub fn new(limits: Limits) -> Self {
        Self(Arc::new(Mutex::new(State {
            limits,
            held: 0,
            blocks: HashMap::new(),
            grants: 0,
        })))
    }

    /// `None` if the account already holds its whole share.
    pub fn try_acquire(&self, account: Account) -> Option<Permit> {
        self.acquire_from(&mut lock(&self.0), account)
    }

    /// Waits for a permit, behind the same account's earlier calls.
    pub async fn acquire(&self, account: Account) -> Permit {
        loop {
            let (sender, receiver) = oneshot::channel();
            {
                let mut state = lock(&self.0);
                if let Some(permit) = self.acquire_from(&mut state, account) {
                    return permit;
                }
                let block = state.blocks.entry(account.block()).or_default();
                let senders = block.pending.entry(account).or_default();
                if senders.is_empty() {
                    block.rotation.push_back(account);
                }
                senders.push_back(sender);
            }
            if let Ok(permit) = receiver.await {
                return permit;
            }
        }
    }

    fn acquire_from(&self, state: &mut State, account: Account) -> Option<Permit> {
        state.admits(account).then(|| {
            state.take(account);
            Permit {
                pool: self.clone(),
                account,
            }
        })
    }
}

impl Permit {
    pub fn account(&self) -> Account {
        self.account
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let granted: Vec<_> = {
            let mut state = lock(&self.pool.0);
            state.give_back(self.account);
            // One freed unit may raise the shares of several accounts.
            std::iter::from_fn(|| state.grant_next()).collect()
        };
        // Send outside the lock: a permit whose receiver is gone is dropped, which locks again.
        for (account, sender) in granted {
            let pool = self.pool.clone();
            sender.send(Permit { pool, account }).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        future::Future,
        pin::Pin,
        task::{Context, Poll, Waker},
    };

    use super::*;

    const LIMITS: Limits = Limits {
        root: 2,
        users: 8,
        user: 2,
        divisor: 2,
    };

    struct Acquirer(u32, Pin<Box<dyn Future<Output = Permit>>>);

    impl Acquirer {
        fn new(pool: &Pool, uid: u32) -> Self {
            let pool = pool.clone();
            let acquire = async move { pool.acquire(Account(uid)).await };
            Self(uid, Box::pin(acquire))
        }

        fn poll(&mut self) -> Option<Permit> {
            let mut context = Context::from_waker(Waker::noop());
            match self.1.as_mut().poll(&mut context) {
                Poll::Ready(permit) => Some(permit),
                Poll::Pending => None,
            }
        }
    }

    /// Who gets the permits, in order, if the oldest is given back each time.
    fn order(limits: Limits, uids: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let pool = Pool::new(limits);
        let acquirer = |uid| Acquirer::new(&pool, uid);
        let mut waiters: Vec<_> = uids.into_iter().map(acquirer).collect();
        let (mut held, mut order) = (VecDeque::new(), Vec::new());
        while !waiters.is_empty() {
            waiters.retain_mut(|waiter| {
                let Some(permit) = waiter.poll() else {
                    return true;
                };
                held.push_back(permit);
                order.push(waiter.0);
                false
            });
            assert!(held.len() <= limits.total());
            held.pop_front()
                .expect("all wait, and nobody holds a permit");
        }
        drop(held);
        assert!(lock(&pool.0).blocks.is_empty());
        order
    }

    #[test]
    fn a_user_does_not_wait_behind_a_crowd_of_another_block() {
        let one = Limits { users: 1, ..LIMITS };
        let order = order(one, (100_000..100_050).chain([1000]));
        assert_eq!(order[..3], [100_000, 1000, 100_001]);
    }

    #[test]
    fn the_users_of_a_block_take_turns() {
        let one = Limits { users: 1, ..LIMITS };
        assert_eq!(order(one, [1, 1, 1, 1, 2, 2]), [1, 1, 2, 1, 2, 1]);
    }

    #[test]
    fn root_waits_for_nobody_else() {
        let crowd = (1..100).map(|block| block << 16);
        assert_eq!(order(LIMITS, crowd.chain([0, 0]))[8..10], [0, 0]);
    }

    #[test]
    fn a_waiter_that_gives_up_loses_no_permit() {
        let pool = Pool::new(Limits { user: 1, ..LIMITS });
        let held = pool.try_acquire(Account(1));
        let [mut early, mut late, mut patient] = [1; 3].map(|uid| Acquirer::new(&pool, uid));
        assert!(early.poll().or(late.poll()).or(patient.poll()).is_none());
        drop((early, held));
        assert!(patient.poll().is_none());
        drop(late);
        assert!(patient.poll().is_some());
    }
}
