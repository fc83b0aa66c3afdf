// SPDX-License-Identifier: GPL-2.0

//! A semaphore with a reserve for root, and a share for each user.
//!
//! A share is a fraction of what the others have left. So it is large while the daemon is quiet,
//! and nothing has to be taken away from a client to make room for another.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
};

use tokio::sync::oneshot;

use super::Account;
use crate::lock;

#[derive(Clone, Copy)]
pub struct Limits {
    /// For root alone.
    pub root: usize,
    /// For all the others. A block of IDs may have three quarters of what the other blocks leave.
    pub users: usize,
    /// For one user, who also may have only one of so many `parts` of what the block's other users
    /// leave.
    pub user: usize,
    pub parts: usize,
}

impl Limits {
    pub const fn total(&self) -> usize {
        self.root + self.users
    }
}

#[derive(Clone)]
pub struct Pool(Arc<Mutex<State>>);

/// One unit of a pool, which dropping it gives back.
pub struct Permit {
    pool: Pool,
    account: Account,
}

struct State {
    limits: Limits,
    /// By all but root.
    held: usize,
    /// Those that hold or await something, by [`Account::block`].
    blocks: HashMap<Option<u32>, Block>,
    /// Counts the permits, to tell which block had one longest ago.
    grants: u64,
}

#[derive(Default)]
struct Block {
    held: usize,
    last_grant: u64,
    holders: HashMap<Account, usize>,
    /// No queue is empty.
    queues: HashMap<Account, VecDeque<oneshot::Sender<Permit>>>,
    /// The keys of `queues`, in the order of their turns.
    rotation: VecDeque<Account>,
}

impl State {
    /// How many the block may hold now.
    fn allowance(&self, key: Option<u32>, block: &Block) -> usize {
        match key {
            None => self.limits.root,
            Some(_) => ((self.limits.users + block.held - self.held) * 3).div_ceil(4),
        }
    }

    fn admits(&self, account: Account) -> bool {
        let empty = Block::default();
        let block = self.blocks.get(&account.block()).unwrap_or(&empty);
        let own = block.holders.get(&account).copied().unwrap_or(0);
        let left = self
            .allowance(account.block(), block)
            .saturating_sub(block.held - own);
        match account {
            Account::ROOT => own < left,
            _ => own < left.div_ceil(self.limits.parts).min(self.limits.user),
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

    /// Takes a unit for the waiter whose turn it is, in the block that holds least.
    fn next_waiter(&mut self) -> Option<(Account, oneshot::Sender<Permit>)> {
        loop {
            self.blocks
                .retain(|_, block| block.held > 0 || !block.rotation.is_empty());
            let blocks = self.blocks.iter();
            // In a block with room only holders are passed over, so the search is short.
            let (_, turn, account) = blocks
                .filter(|(&key, block)| block.held < self.allowance(key, block))
                .filter_map(|(_, block)| {
                    let mut rotation = block.rotation.iter().enumerate();
                    let (turn, &account) = rotation.find(|(_, &it)| self.admits(it))?;
                    Some(((block.held, block.last_grant), turn, account))
                })
                .min_by_key(|&(rank, ..)| rank)?;

            let block = self.blocks.get_mut(&account.block())?;
            block.rotation.remove(turn);
            let mut queue = block.queues.remove(&account)?;
            let waiter = queue.pop_front()?;
            if !queue.is_empty() {
                block.queues.insert(account, queue);
                block.rotation.push_back(account);
            }
            if !waiter.is_closed() {
                self.take(account);
                return Some((account, waiter));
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

    /// `None` if the account has its share.
    pub fn try_acquire(&self, account: Account) -> Option<Permit> {
        self.acquire_from(&mut lock(&self.0), account)
    }

    /// Waits in the account's own queue.
    pub async fn acquire(&self, account: Account) -> Permit {
        loop {
            let (sender, receiver) = oneshot::channel();
            {
                let mut state = lock(&self.0);
                if let Some(permit) = self.acquire_from(&mut state, account) {
                    return permit;
                }
                let block = state.blocks.entry(account.block()).or_default();
                let queue = block.queues.entry(account).or_default();
                if queue.is_empty() {
                    block.rotation.push_back(account);
                }
                queue.push_back(sender);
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
            // One unit may raise the shares of several.
            std::iter::from_fn(|| state.next_waiter()).collect()
        };
        // Outside the lock, since a permit that finds its waiter gone comes back here.
        for (account, waiter) in granted {
            let pool = self.pool.clone();
            waiter.send(Permit { pool, account }).ok();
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
        parts: 2,
    };

    struct Waiter(u32, Pin<Box<dyn Future<Output = Permit>>>);

    impl Waiter {
        fn new(pool: &Pool, uid: u32) -> Self {
            let pool = pool.clone();
            Self(
                uid,
                Box::pin(async move { pool.acquire(Account(uid)).await }),
            )
        }

        fn poll(&mut self) -> Option<Permit> {
            match self
                .1
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
            {
                Poll::Ready(permit) => Some(permit),
                Poll::Pending => None,
            }
        }
    }

    /// Who gets the permits, in order, if the oldest is given back each time.
    fn order(limits: Limits, uids: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let pool = Pool::new(limits);
        let mut waiters: Vec<_> = uids.into_iter().map(|it| Waiter::new(&pool, it)).collect();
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
        let [mut early, mut late, mut patient] = [1; 3].map(|uid| Waiter::new(&pool, uid));
        assert!(early.poll().or(late.poll()).or(patient.poll()).is_none());
        drop((early, held));
        assert!(patient.poll().is_none());
        drop(late);
        assert!(patient.poll().is_some());
    }
}
