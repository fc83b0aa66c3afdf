// SPDX-License-Identifier: GPL-2.0

//! Telling the engine which answers may have changed, so that only their waiters walk again.

use super::{realm::Realm, Service};
use crate::{
    os::{net::NetId, work::Kick},
    proto::path::ledger::Hop,
    rdma::Gid,
};
use kernel::sync::{atomic::Full, rcu, Arc};

/// Subjects that wait for the engine's next run. Beyond this, the news is of everything.
const SUBJECTS_MAX: usize = 32;

/// Something on which only some answers depend.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NewsSubject {
    /// The lower half of a GID or an IP address. A port has the same one under every prefix.
    Destination(u64),
    /// The slot of a next hop among its namespace's neighbours.
    Neighbour(NetId, u32),
}

impl NewsSubject {
    pub(super) fn destination(gid: Gid) -> Self {
        Self::Destination(u128::from_be_bytes(gid.0) as u64)
    }

    pub(super) fn neighbour(net: NetId, hop: &Hop) -> Self {
        Self::Neighbour(net, hop.slot())
    }
}

/// The news since the engine last ran: of the ports, or of one namespace.
#[derive(Default)]
pub(super) struct News {
    subjects: [Option<NewsSubject>; SUBJECTS_MAX],
    /// Any answer in its scope may have changed.
    pub(super) is_general: bool,
}

impl News {
    fn add(&mut self, subject: Option<NewsSubject>) {
        let mut places = self.subjects.iter_mut();
        match places.find(|it| it.is_none() || **it == subject) {
            Some(place) if subject.is_some() => *place = subject,
            _ => self.is_general = true,
        }
    }

    pub(super) fn subjects(&self) -> impl Iterator<Item = NewsSubject> + '_ {
        self.subjects.iter().map_while(|it| *it)
    }
}

impl Service {
    /// Follows a mark that concerns one subject. Any context.
    pub(super) fn spread_news_of(self: &Arc<Self>, subject: NewsSubject) {
        self.inbox.lock().news.add(Some(subject));
        self.kick();
    }

    /// Follows a mark in a realm's ledger. No other namespace's waiters walk for it. Any context.
    pub(super) fn spread_news_in(self: &Arc<Self>, realm: &Realm, subject: Option<NewsSubject>) {
        realm.news.lock().add(subject);
        if !self.realm_news.xchg(true, Full) {
            self.kick();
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
