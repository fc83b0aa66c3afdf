// SPDX-License-Identifier: GPL-2.0

//! Finding the client that caused a question from the kernel.
//!
//! A client's query comes back from the kernel as questions that do not name the client. If all
//! questions shared the providers' threads and connections, a user with slow names could take them
//! all. So each query that waits in the kernel is registered here by its destination, and pays for
//! the lookups of that destination. Only a question with no waiter draws on a provider's reserve.

use std::sync::{Arc, Mutex, Weak};

use ferry_netlink::{Destination, Gid, Target};
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};

use super::{Account, Permit};
use crate::lock;

/// A client's query that waits in the kernel. It pays for one provider lookup at a time.
///
/// Clones stand for the same query.
#[derive(Clone)]
pub struct Waiter {
    /// The query's permit from `Shares::waits`.
    wait: Arc<Permit>,
    /// A semaphore with one permit.
    lookups: Arc<Semaphore>,
}

/// The right to use a thread or a connection for one lookup. A lookup that cannot be cancelled
/// keeps this permit to its end, and so still counts against the client's share of waiting queries.
pub struct LookupPermit {
    _lookup: OwnedSemaphorePermit,
    _wait: Option<Arc<Permit>>,
}

impl LookupPermit {
    /// Waits for the permit of `waiter` or, if there is no waiter, for one of the provider's
    /// `reserve`.
    pub async fn take(
        waiter: Option<&Waiter>,
        reserve: &Arc<Semaphore>,
    ) -> Result<Self, AcquireError> {
        let lookups = waiter.map_or(reserve, |waiter| &waiter.lookups);
        Ok(Self {
            _lookup: lookups.clone().acquire_owned().await?,
            _wait: waiter.map(|waiter| waiter.wait.clone()),
        })
    }
}

impl Waiter {
    pub fn new(wait: Permit) -> Self {
        Self {
            wait: Arc::new(wait),
            lookups: Arc::new(Semaphore::new(1)),
        }
    }

    pub fn account(&self) -> Account {
        self.wait.account()
    }
}

/// The waiters, each with a destination that it waits for, in [`normalise`]d form. `Shares` owns
/// the only instance, and only the main thread uses it.
#[derive(Default)]
pub struct Waiters(Mutex<Vec<(Destination, Weak<Waiter>)>>);

/// The form in which destinations are compared. The kernel puts a name in lower case, and may ask
/// about an address as a GID or about a GID as an address.
fn normalise(destination: &Destination) -> Destination {
    match destination {
        Destination::Name(name) => Destination::Name(name.to_ascii_lowercase()),
        Destination::Address(address) => Destination::Gid(Gid::from(*address)),
        other => other.clone(),
    }
}

impl Waiters {
    /// Lists `waiter` under `destination` until the result is dropped.
    pub fn register(&self, destination: &Destination, waiter: Waiter) -> Arc<Waiter> {
        let waiter = Arc::new(waiter);
        let mut table = lock(&self.0);
        table.retain(|(_, waiter)| waiter.strong_count() > 0);
        table.push((normalise(destination), Arc::downgrade(&waiter)));
        waiter
    }

    /// A waiter for `destination`; if there are several, preferably one with no lookup running.
    pub fn find(&self, destination: &Destination) -> Option<Waiter> {
        let waiters = self.waiting_for(destination).into_iter();
        let least_busy = waiters.max_by_key(|waiter| waiter.lookups.available_permits())?;
        Some(Waiter::clone(&least_busy))
    }

    /// Lists a waiter for `destination` under its `targets` too, since the kernel will ask about
    /// those next.
    pub fn add_targets<'a>(
        &self,
        destination: &Destination,
        targets: impl Iterator<Item = &'a Target>,
    ) {
        let Some(waiter) = self.waiting_for(destination).pop() else {
            return;
        };
        let entry = |target: &Target| (Destination::Gid(target.gid()), Arc::downgrade(&waiter));
        lock(&self.0).extend(targets.map(entry));
    }

    fn waiting_for(&self, destination: &Destination) -> Vec<Arc<Waiter>> {
        let (wanted, table) = (normalise(destination), lock(&self.0));
        let matching = table.iter().filter(|(listed, _)| *listed == wanted);
        matching
            .filter_map(|(_, waiter)| waiter.upgrade())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;
    use crate::shares::{Limits, Pool, WAITS};

    const USER: Account = Account(1000);

    fn name(text: &str) -> Destination {
        Destination::Name(text.into())
    }

    #[test]
    fn a_waiter_is_found_by_its_name_and_by_what_that_stands_for() {
        let waiters = Waiters::default();
        let wait = Pool::new(WAITS).try_acquire(USER).unwrap();
        let waiting = waiters.register(&name("Node1"), Waiter::new(wait));
        let account = |destination| waiters.find(&destination).map(|waiter| waiter.account());
        let address = IpAddr::from([192, 0, 2, 1]);
        assert_eq!(account(name("node1")), Some(USER));
        assert_eq!(account(Destination::Address(address)), None);

        waiters.add_targets(&name("node1"), [Target::Address(address)].iter());
        assert_eq!(account(Destination::Address(address)), Some(USER));
        drop(waiting);
        assert_eq!(account(name("node1")), None);
    }

    #[tokio::test]
    async fn a_lookup_that_outlives_its_request_is_still_the_users() {
        let waits = Pool::new(Limits { user: 1, ..WAITS });
        let reserve = Arc::new(Semaphore::new(1));
        let waiter = Waiter::new(waits.acquire(USER).await);
        let permit = LookupPermit::take(Some(&waiter), &reserve).await.unwrap();
        drop(waiter);
        assert_eq!(reserve.available_permits(), 1);
        assert!(waits.try_acquire(USER).is_none());
        drop(permit);
        assert!(waits.try_acquire(USER).is_some());
    }
}
