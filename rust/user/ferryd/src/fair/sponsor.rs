// SPDX-License-Identifier: GPL-2.0

//! Which client a question from the kernel is asked for.
//!
//! A client's request comes back from the kernel as questions that name nobody. If those shared
//! the providers' threads and connections, a user with slow names could take them all. So a
//! request that waits in the kernel sponsors the questions about its destination, and only those
//! that have no sponsor draw on a provider's reserve.

use std::sync::{Arc, Mutex, Weak};

use ferry_netlink::{path::Destination, resolver::Target, Gid};
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};

use super::{Account, Permit};
use crate::lock;

/// A client's request that has been let into the kernel. It pays for one lookup at a time.
#[derive(Clone)]
pub struct Sponsor {
    wait: Arc<Permit>,
    lookups: Arc<Semaphore>,
}

/// The right to a thread or a connection. A lookup that cannot be cancelled keeps it to its end,
/// and with it the client's place among those that wait.
pub struct Slot {
    _lookup: OwnedSemaphorePermit,
    _wait: Option<Arc<Permit>>,
}

impl Slot {
    pub async fn take(
        sponsor: Option<&Sponsor>,
        reserve: &Arc<Semaphore>,
    ) -> Result<Self, AcquireError> {
        let lookups = sponsor.map_or(reserve, |it| &it.lookups);
        Ok(Self {
            _lookup: lookups.clone().acquire_owned().await?,
            _wait: sponsor.map(|it| it.wait.clone()),
        })
    }
}

impl Sponsor {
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

/// The destinations that clients are waiting for, in the form in which the kernel asks.
#[derive(Default)]
pub struct Sponsors(Mutex<Vec<(Destination, Weak<Sponsor>)>>);

/// The kernel lowers a name's case, and may ask about an address as a GID or the other way round.
fn subject(destination: &Destination) -> Destination {
    match destination {
        Destination::Name(name) => Destination::Name(name.to_ascii_lowercase()),
        Destination::Address(address) => Destination::Gid(Gid::from(*address)),
        other => other.clone(),
    }
}

impl Sponsors {
    /// It sponsors questions about `destination` until the result is dropped.
    pub fn register(&self, destination: &Destination, sponsor: Sponsor) -> Arc<Sponsor> {
        let sponsor = Arc::new(sponsor);
        let mut table = lock(&self.0);
        table.retain(|(_, it)| it.strong_count() > 0);
        table.push((subject(destination), Arc::downgrade(&sponsor)));
        sponsor
    }

    /// Of several that wait for `destination`, one that has no lookup running.
    pub fn find(&self, destination: &Destination) -> Option<Sponsor> {
        let sponsors = self.waiting_for(destination).into_iter();
        let idlest = sponsors.max_by_key(|it| it.lookups.available_permits())?;
        Some(Sponsor::clone(&idlest))
    }

    /// The kernel will go on to ask about what `destination` has turned out to be.
    pub fn pass_on<'a>(
        &self,
        destination: &Destination,
        targets: impl Iterator<Item = &'a Target>,
    ) {
        let Some(sponsor) = self.waiting_for(destination).pop() else {
            return;
        };
        lock(&self.0)
            .extend(targets.map(|it| (Destination::Gid(it.gid()), Arc::downgrade(&sponsor))));
    }

    fn waiting_for(&self, destination: &Destination) -> Vec<Arc<Sponsor>> {
        let (wanted, table) = (subject(destination), lock(&self.0));
        let matching = table.iter().filter(|(subject, _)| *subject == wanted);
        matching.filter_map(|(_, it)| it.upgrade()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;
    use crate::fair::{Limits, Pool, WAITS};

    const USER: Account = Account(1000);

    fn name(text: &str) -> Destination {
        Destination::Name(text.into())
    }

    #[test]
    fn a_request_sponsors_its_name_and_what_that_stands_for() {
        let sponsors = Sponsors::default();
        let wait = Pool::new(WAITS).try_acquire(USER).unwrap();
        let waiting = sponsors.register(&name("Node1"), Sponsor::new(wait));
        let account = |destination| sponsors.find(&destination).map(|it| it.account());
        let address = IpAddr::from([192, 0, 2, 1]);
        assert_eq!(account(name("node1")), Some(USER));
        assert_eq!(account(Destination::Address(address)), None);

        sponsors.pass_on(&name("node1"), [Target::Address(address)].iter());
        assert_eq!(account(Destination::Address(address)), Some(USER));
        drop(waiting);
        assert_eq!(account(name("node1")), None);
    }

    #[tokio::test]
    async fn a_lookup_that_outlives_its_request_is_still_the_users() {
        let waits = Pool::new(Limits { user: 1, ..WAITS });
        let reserve = Arc::new(Semaphore::new(1));
        let sponsor = Sponsor::new(waits.acquire(USER).await);
        let slot = Slot::take(Some(&sponsor), &reserve).await.unwrap();
        drop(sponsor);
        assert_eq!(reserve.available_permits(), 1);
        assert!(waits.try_acquire(USER).is_none());
        drop(slot);
        assert!(waits.try_acquire(USER).is_some());
    }
}
