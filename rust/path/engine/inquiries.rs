// SPDX-License-Identifier: GPL-2.0

//! Flights that are with the resolver.

use super::{
    flights::{trace_flight, Flight, Stage},
    Engine,
};
use crate::path::ticket::DEFAULT_TIMEOUT_MS;
use crate::{
    os::{net::NetId, time::now_ms, trace_path as trace},
    path::{
        entry::{Alias, Entry, Finding},
        serial,
        view::View,
        Inquiry, Service, Source, Topic, Verdict,
    },
    proto::path::{
        key::{Key, Kind, PARTITION},
        ledger::Stamp,
    },
    rdma::{Gid, PathRecord},
    settings, stats,
};
use kernel::{prelude::*, sync::Arc};

/// The namespace whose resolver is asked about `key`.
pub(super) fn net_of(key: &Key) -> NetId {
    key.scope()
        .map_or_else(NetId::initial, |scope| NetId(scope.net))
}

/// `None` if it is not a question for a resolver.
fn inquiry<'a>(view: &View, key: &Key, flight: &'a Flight) -> Option<Inquiry<'a>> {
    let (topic, timeout) = match key.kind {
        Kind::Name => (Topic::Names, &settings::RESOLVER_NAME_TIMEOUT_MS),
        Kind::Address | Kind::Mapping => (Topic::Addresses, &settings::RESOLVER_TIMEOUT_MS),
        Kind::Path => (Topic::Paths, &settings::RESOLVER_TIMEOUT_MS),
        Kind::Table | Kind::Verbatim | Kind::Confirmation | Kind::Sibling => return None,
    };
    let (device, port) = match key.scope() {
        Some(scope) => (view.device(scope.device), scope.port),
        None => {
            let port = view.port(key.sa_port()?)?;
            // What the resolver has may be from before an event.
            port.ledger
                .trusts(Some(&key.subject), Stamp::ANCIENT)
                .then_some((Some(port), port.number))?
        }
    };
    // A question cannot name the interface of a link-local address.
    let has_zone = key.scope().is_some_and(|scope| scope.ifindex != 0);
    (!flight.fabric_only && flight.attempts == 0 && !has_zone).then(|| Inquiry {
        id: serial(),
        topic,
        name: flight.name.as_deref(),
        subject: key.subject,
        device: device.map(|port| port.device.name()),
        port,
        sgid: if topic == Topic::Names {
            Gid::ZERO
        } else {
            key.source
        },
        pkey: key.pkey,
        hints: flight.hints,
        timeout_ms: timeout.get(),
    })
}

fn record_fits(view: &View, key: &Key, record: &PathRecord) -> bool {
    let port = key.sa_port().and_then(|serial| view.port(serial));
    port.is_some_and(|port| port.fits(record))
        && (record.sgid, record.dgid) == (key.source, key.subject)
        && (key.pkey == 0 || (key.pkey ^ record.pkey()) & PARTITION == 0)
        && (!key.is_reversible() || record.reversible != 0)
}

/// `None` if the resolver has declined.
fn finding(view: &View, key: &Key, verdict: Verdict) -> Result<Option<Finding>> {
    Ok(Some(match (key.kind, verdict) {
        (Kind::Name, Verdict::Declined(error)) if [ENOENT, ENOTUNIQ].contains(&error) => {
            Finding::Absent(error)
        }
        (_, Verdict::Declined(_)) => return Ok(None),
        (Kind::Name, Verdict::Address(address)) => Finding::Address(address),
        (
            Kind::Name | Kind::Address | Kind::Mapping,
            Verdict::Gid {
                dgid,
                device,
                port,
                pkey,
            },
        ) => {
            let is_there = device.and_then(|id| view.ports().find(|it| it.device.id() == id));
            Finding::Gid(Alias {
                dgid,
                sgid: Gid::ZERO,
                device: is_there.map_or(0, |it| it.device_serial),
                port: is_there.map_or(0, |_| port),
                pkey,
            })
        }
        (Kind::Path, Verdict::Record(record)) if record_fits(view, key, &record) => {
            Finding::InfiniBand(record.details())
        }
        _ => return Err(EINVAL),
    }))
}

impl Engine {
    /// Puts a flight's question to the resolver. Returns false if it is not to have it.
    pub(super) fn inquire(&mut self, service: &Arc<Service>, key: &Key) -> bool {
        let view = service.view();
        let (Some(flight), Some(realm)) = (self.flights.get_mut(key), view.realm(net_of(key)))
        else {
            return false;
        };
        flight.asked = service.stamp();
        let inquiry = inquiry(&view, key, flight);
        let Some(inquiry) = inquiry.filter(|it| realm.is_asked_about(it.topic)) else {
            return false;
        };
        let (id, deadline) = (inquiry.id, now_ms() + u64::from(inquiry.timeout_ms));
        let noted = self
            .inquiries
            .try_create_and_insert((realm.net, id), *key, GFP_KERNEL);
        let sent = noted.and_then(|_| realm.inquire(&inquiry));
        if sent.is_ok() {
            realm.account.inc(stats::RESOLVER_QUESTIONS);
            trace_flight(service, trace::ask, key, Source::Resolver, Ok(()));
        } else {
            self.inquiries.remove(&(realm.net, id));
            // A name has nobody else to turn to, so it waits for room.
            if key.kind != Kind::Name {
                return false;
            }
        }
        self.enter(key, Stage::Inquiring(id, deadline), sent);
        true
    }

    /// The resolver of `net` has answered the question `id`. `ENOENT` if that is too late.
    pub(in crate::path) fn take_verdict(
        &mut self,
        service: &Arc<Service>,
        (net, id): (NetId, u64),
        verdicts: &[Verdict],
        lifetime_ms: Option<u32>,
    ) -> Result {
        let key = *self.inquiries.get(&(net, id)).ok_or(ENOENT)?;
        let (&verdict, others) = verdicts.split_first().ok_or(EINVAL)?;
        let asked = self.flights.get(&key).ok_or(ENOENT)?.asked;
        let view = service.view();
        let first = finding(&view, &key, verdict);
        match (first, verdict) {
            (Ok(Some(first)), _) => {
                let mut entry = Entry::new(first, Source::Resolver, asked).lasting(lifetime_ms);
                let others = others.iter().filter(|_| key.kind == Kind::Name);
                for finding in others.filter_map(|&it| finding(&view, &key, it).ok()?) {
                    entry.others += 1;
                    // A walk needs it only once the addresses before it have failed.
                    let expires = entry.expires + u64::from(DEFAULT_TIMEOUT_MS);
                    // A walk passes over an address that is missing.
                    let _ = service.install(
                        &key.nth(entry.others),
                        Entry {
                            finding,
                            expires,
                            ..entry
                        },
                    );
                }
                self.land(service, &key, entry);
            }
            (_, Verdict::Declined(error)) if error == ETIMEDOUT => {
                self.ask_fabric(service, &key, error)
            }
            _ => self.ask_fabric(service, &key, ENOENT),
        }
        first.map(drop)
    }

    /// The questions that the resolver of `net` has will not be answered.
    pub(in crate::path) fn recall_inquiries(&mut self, net: NetId) {
        let first = |this: &Self| {
            this.inquiries
                .cursor_lower_bound(&(net, 0))
                .map(|it| (*it.current().0, *it.current().1))
        };
        while let Some((inquiry, key)) = first(self).filter(|((asked_in, _), _)| *asked_in == net) {
            self.inquiries.remove(&inquiry);
            self.restart(&key);
        }
    }
}
