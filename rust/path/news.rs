// SPDX-License-Identifier: GPL-2.0

//! Telling the engine which answers may have changed, so that only their waiters walk again.

use super::Service;
use crate::{os::work::Kick, proto::path::ledger::Hop, rdma::Gid};
use kernel::sync::{rcu, Arc};

/// Subjects that wait for the engine's next run. Beyond this, every waiter walks.
const SUBJECTS_MAX: usize = 32;

/// Something on which only some answers depend.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NewsSubject {
    /// The lower half of a GID or an IP address. A port has the same one under every prefix.
    Destination(u64),
    /// The slot of a next hop among its namespace's neighbours.
    Neighbour(u32),
}

impl NewsSubject {
    pub(super) fn destination(gid: Gid) -> Self {
        Self::Destination(u128::from_be_bytes(gid.0) as u64)
    }

    pub(super) fn neighbour(hop: &Hop) -> Self {
        Self::Neighbour(hop.slot())
    }
}

/// The subjects of the news since the engine last ran.
#[derive(Default)]
pub(super) struct News([Option<NewsSubject>; SUBJECTS_MAX]);

impl News {
    /// Returns false if there is no room.
    fn add(&mut self, subject: NewsSubject) -> bool {
        let mut places = self.0.iter_mut();
        let place = places.find(|it| it.is_none_or(|it| it == subject));
        place.map(|it| *it = Some(subject)).is_some()
    }

    pub(super) fn pop(&mut self) -> Option<NewsSubject> {
        self.0.iter_mut().rev().find_map(Option::take)
    }
}

impl Service {
    /// Follows a mark that concerns one subject. Any context.
    pub(super) fn spread_news_of(self: &Arc<Self>, subject: NewsSubject) {
        let is_noted = self.inbox.lock().news.add(subject);
        match is_noted {
            true => self.kick(),
            false => self.spread_news(),
        }
    }

    /// Follows a change of the paths that have `gid` at one end, on the port with a serial number.
    pub(super) fn spread_news_at(self: &Arc<Self>, port: u32, gid: Gid) {
        let subject = NewsSubject::destination(gid);
        let guard = rcu::read_lock();
        let port = self.readable.0.view.read(&guard).port(port);
        let is_subject = |own: &Gid| NewsSubject::destination(*own) == subject;
        // Waiters are not filed by their source.
        match port.is_some_and(|port| port.state.gids.iter().any(is_subject)) {
            true => self.spread_news(),
            false => self.spread_news_of(subject),
        }
    }
}
