// SPDX-License-Identifier: GPL-2.0

//! A namespace's resolver, and what it can do to the cache.

use super::{
    entry::{Entry, Finding},
    realm::Realm,
    Asked, Errand, Event, EventKind, Hints, PortView, Service, Source, Subject,
};
use crate::{
    bindings,
    os::{
        net::{Net, NetId},
        time::now_ms,
    },
    proto::path::{
        dest::HostName,
        key::{Key, Kind, Scope},
        ledger::Stamp,
        life::Age,
    },
    rdma::{DeviceId, Gid, Name, PathRecord, Waker},
    stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// What a resolver is asked about, as a bit number.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(crate) enum Topic {
    Names = bindings::FERRY_TOPIC_NAMES,
    Addresses = bindings::FERRY_TOPIC_ADDRESSES,
    Paths = bindings::FERRY_TOPIC_PATHS,
}

/// A question for a resolver. What is 0 or `None` was left open.
pub(crate) struct Inquiry<'a> {
    pub(crate) id: u64,
    pub(crate) topic: Topic,
    pub(crate) name: Option<&'a HostName>,
    /// The address or the GID.
    pub(crate) subject: Gid,
    pub(crate) device: Option<Name>,
    pub(crate) port: u32,
    pub(crate) sgid: Gid,
    pub(crate) pkey: u16,
    pub(crate) hints: Hints,
    pub(crate) timeout_ms: u32,
}

/// A resolver's answer.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    /// With where it is to be reached, as far as that is not 0 or `None`.
    Gid {
        dgid: Gid,
        device: Option<DeviceId>,
        port: u32,
        pkey: u16,
    },
    Address(Gid),
    Record(PathRecord),
    Declined(Error),
}

/// The way to a resolver.
pub(crate) trait Resolver: Send {
    /// It may sleep for memory, but not for the resolver.
    fn ask(&self, inquiry: &Inquiry<'_>) -> Result;
}

pub(super) struct Attached {
    id: u32,
    resolver: KBox<dyn Resolver>,
}

impl Realm {
    pub(super) fn is_asked_about(&self, topic: Topic) -> bool {
        self.topics.load(Relaxed) & (1 << topic as u32) != 0
    }

    pub(super) fn inquire(&self, inquiry: &Inquiry<'_>) -> Result {
        (*self.resolver.lock())
            .as_ref()
            .ok_or(ESRCH)?
            .resolver
            .ask(inquiry)
    }
}

impl Service {
    /// Makes `resolver`, which goes by `id`, the one of `net`. `EBUSY` if another is.
    pub(crate) fn attach(
        self: &Arc<Self>,
        net: &Net,
        id: u32,
        topics: u32,
        resolver: KBox<dyn Resolver>,
    ) -> Result {
        self.with_engine(|engine| -> Result {
            let realm = engine.ensure_realm(self, net.id().0)?;
            let mut attached = realm.resolver.lock();
            if (*attached).as_ref().is_some_and(|other| other.id != id) {
                return Err(EBUSY);
            }
            *attached = Some(Attached { id, resolver });
            realm.topics.store(topics, Relaxed);
            realm.ledger.withdraw(None, self.stamp());
            engine.recall_inquiries(net.id());
            self.withdrawn(&realm, None);
            Ok(())
        })?;
        self.publish(Event::in_net(EventKind::ResolverAttached, net.id()));
        Ok(())
    }

    /// Does nothing unless `id` is the resolver. What it has said stays until it expires.
    pub(crate) fn detach(self: &Arc<Self>, net: NetId, id: u32) {
        let Some(realm) = self.view().realm(net).cloned() else {
            return;
        };
        let mut attached = realm.resolver.lock();
        if attached.take_if(|it| it.id == id).is_some() {
            realm.topics.store(0, Relaxed);
            drop(attached);
            self.with_engine(|engine| engine.recall_inquiries(net));
            self.publish(Event::in_net(EventKind::ResolverDetached, net));
        }
    }

    /// The ID and topics of the resolver of `net`.
    pub(crate) fn resolver(&self, net: NetId) -> Option<(u32, u32)> {
        let realm = self.view().realm(net)?.clone();
        let id = (*realm.resolver.lock()).as_ref()?.id;
        Some((id, realm.topics.load(Relaxed)))
    }

    /// Only a name may have several verdicts, one for each of its addresses.
    ///
    /// `ENOENT` if nothing waits for it; `EINVAL` if it does not fit, which counts as declining.
    pub(crate) fn take_verdict(
        self: &Arc<Self>,
        net: NetId,
        id: u64,
        verdicts: &[Verdict],
        lifetime_ms: Option<u32>,
    ) -> Result {
        self.with_engine(|engine| engine.take_verdict(self, (net, id), verdicts, lifetime_ms))
    }

    /// Drops what the resolver of `net` has said about `subject`, or everything.
    pub(crate) fn withdraw(self: &Arc<Self>, net: NetId, subject: Option<Subject>) {
        let view = self.view();
        if let Some(realm) = view.realm(net) {
            if let Some(Subject::Gid(dgid)) = subject {
                let forms = view.ports().map(|port| port.own_form_of(dgid));
                for form in Iterator::chain(forms, [dgid]) {
                    realm.ledger.withdraw_paths(&form, self.stamp());
                }
            }
            realm
                .ledger
                .withdraw(subject.as_ref().map(Subject::mark), self.stamp());
            self.withdrawn(realm, subject);
        }
    }

    /// Only the initial namespace's resolver speaks for InfiniBand.
    fn withdrawn(self: &Arc<Self>, realm: &Realm, subject: Option<Subject>) {
        self.litter(&realm.store);
        self.spread_news_in(realm, None);
        if realm.account.is_host() && matches!(subject, None | Some(Subject::Gid(_))) {
            self.litter(&self.store);
            self.spread_news();
        }
    }

    /// Preloads paths that were produced `age_ms` ago, and tells how many it has taken.
    pub(crate) fn preload(
        self: &Arc<Self>,
        port: &PortView,
        records: &[PathRecord],
        (age_ms, lifetime_ms): (u64, Option<u32>),
    ) -> Result<u32> {
        // Taken before the checks, so that an event after them voids the entries.
        let asked = self.stamp();
        if !port.is_settled() {
            return Err(ESTALE);
        }
        let produced = match age_ms {
            0 => asked,
            age_ms => Stamp::at(now_ms().saturating_sub(age_ms)),
        };
        if !port.ledger.trusts(None, produced) {
            return Err(ESTALE);
        }
        if !records.iter().all(|record| port.fits(record)) {
            return Err(EINVAL);
        }
        let (view, mut count) = (self.view(), 0);
        let preloaded = self.with_store(|store| -> Result {
            for record in records
                .iter()
                .filter(|it| port.ledger.trusts(Some(&it.dgid), produced))
            {
                let pkey = port.partition(record.pkey()).ok_or(EINVAL)?;
                let key = Key::path(port.serial, record.sgid, record.dgid, pkey);
                let is_wanted = store.get(&key).map_or(!store.is_full(), |old| {
                    let is_dead = matches!(
                        self.readable.0.age(&view, &key, old),
                        Age::Void | Age::Expired
                    );
                    let is_doubted_denial =
                        old.error().is_err() && !port.ledger.trusts(None, old.asked);
                    old.source == Source::Resolver || is_dead || is_doubted_denial
                });
                if is_wanted {
                    let entry = Entry::new(
                        Finding::InfiniBand(record.details()),
                        Source::Resolver,
                        asked,
                    );
                    store.install(self, &key, entry.lasting(lifetime_ms))?;
                    count += 1;
                }
            }
            Ok(())
        });
        stats::PATH_FROM_RESOLVER.add(count.into());
        self.with_engine(|engine| engine.plan_scan(&self.store));
        self.spread_news();
        preloaded.map(|()| count)
    }

    /// Asks the initial namespace's resolver, and nobody else, for the GID of `address`.
    pub(crate) fn map_address(self: &Arc<Self>, address: Gid, waker: Waker) -> Result<Asked> {
        let scope = Scope {
            net: NetId::initial().0,
            ..Scope::default()
        };
        let key = Key::scoped(Kind::Mapping, address, Gid::ZERO, scope);
        self.submit(Errand::Flight(key), 0, Some(waker), GFP_KERNEL)
    }
}
