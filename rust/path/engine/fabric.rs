// SPDX-License-Identifier: GPL-2.0

//! Flights that are with the SA.

use super::{
    flights::{trace_flight, Stage},
    Engine,
};
use crate::{
    os::{random, task::cond_resched, time::now_ms, trace_path as trace},
    path::{
        entry::{Entry, Finding},
        Answer, Path, PortView, Service, Source,
    },
    proto::path::{
        key::{Key, Kind},
        ledger::{Stamp, Standing},
        pace,
        sa::{self, Pattern, Status},
    },
    rdma::{mad::Reply, PathRecord},
};
use kernel::{prelude::*, sync::Arc};

/// The first pause after an SA has said that it is busy.
const BUSY_MS: u64 = 50;

fn records(reply: &Reply) -> impl Iterator<Item = PathRecord> + '_ {
    sa::records(reply.segments(), reply.len()).map(|record| PathRecord::unpack(&record))
}

impl Engine {
    pub(super) fn send_requests(&mut self, service: &Arc<Service>) {
        for index in 0..self.stations.len() {
            self.stations[index].listen(service, &mut self.alarm);
            self.stations[index].attend(service, &mut self.alarm);
            while let Some(key) = self.stations[index].dequeue() {
                let Some(flight) = self.flight_at(&key, Stage::Queued) else {
                    continue;
                };
                flight.asked = service.stamp();
                let pattern = flight
                    .pattern
                    .unwrap_or_else(|| Pattern::of(&key, &flight.hints));
                let (request, attempts) =
                    (pattern.request(key.kind == Kind::Table), flight.attempts);
                let sent = self.stations[index].request(&key, request, attempts);
                trace_flight(service, trace::ask, &key, Source::Sa, sent);
                self.enter(&key, Stage::Sent, sent);
            }
            // The requests have just started the clock.
            self.stations[index].listen(service, &mut self.alarm);
        }
    }

    pub(super) fn take_replies(&mut self, service: &Arc<Service>) {
        for index in 0..self.stations.len() {
            while let Some((key, reply)) = self.stations[index].next_reply(service) {
                let port = self.stations[index].port.clone();
                self.take_reply(service, &port, &key, reply);
            }
        }
    }

    fn take_reply(
        &mut self,
        service: &Arc<Service>,
        port: &PortView,
        key: &Key,
        reply: Option<Reply>,
    ) {
        let Some(flight) = self
            .flights
            .get_mut(key)
            .filter(|it| it.stage == Stage::Sent)
        else {
            return;
        };
        let (asked, hints) = (flight.asked, flight.hints);
        let status = reply.as_ref().map(|reply| Status::of(reply.first()));
        let finding = match (status, &reply) {
            (Some(Status::Success), Some(reply)) if key.kind == Kind::Table => {
                return self.land_table(service, port, key, reply);
            }
            (Some(Status::Success), Some(reply)) => match records(reply).next() {
                Some(record) if key.kind == Kind::Verbatim => {
                    return self.land_verbatim(service, port, key, record);
                }
                Some(mut record) if record.dgid == key.subject && record.dlid() != 0 => {
                    port.strip_echo(&hints, &mut record);
                    if let Some(station) = self.station(port.serial) {
                        station.see_lid(record.dlid());
                    }
                    Finding::InfiniBand(record.details())
                }
                _ => return self.fail(service, key, EIO),
            },
            (Some(Status::Absent), _) if key.kind == Kind::Table => Finding::Table(0),
            (Some(Status::Absent), _) => Finding::Absent(EHOSTUNREACH),
            (Some(Status::Refused), _) => return self.fail(service, key, EIO),
            _ => {
                // After a timeout, which grows too, there is no need to pause.
                let pause = status.map_or(0, |_| {
                    pace::backoff(BUSY_MS, flight.attempts, 7, random::u32())
                });
                flight.attempts = flight.attempts.saturating_add(1);
                return self.enter(key, Stage::Resting(now_ms() + pause), Ok(()));
            }
        };
        self.land(service, key, Entry::new(finding, Source::Sa, asked));
    }

    /// The stamp of a flight whose answer no event has overtaken. Any other starts again.
    fn still_current(
        &mut self,
        port: &PortView,
        key: &Key,
        dgid: Option<&crate::rdma::Gid>,
    ) -> Option<Stamp> {
        let asked = self.flights.get(key)?.asked;
        let is_current = port.ledger.standing(dgid, asked) == Standing::Current;
        if !is_current {
            self.restart(key);
        }
        is_current.then_some(asked)
    }

    fn land_verbatim(
        &mut self,
        service: &Arc<Service>,
        port: &PortView,
        key: &Key,
        record: PathRecord,
    ) {
        let Some(asked) = self.still_current(port, key, Some(&record.dgid)) else {
            return;
        };
        let path = Path {
            record,
            device: port.device.id(),
            port: port.number,
            ifindex: 0,
            ipoib: None,
            wire: port.wire,
            source: Source::Sa,
            stale: false,
            expires: 0,
        };
        if let Some(&id) = self
            .flights
            .get(key)
            .and_then(|flight| flight.waiters.first())
        {
            self.answer(id, Ok(Answer::Path(path)));
        }
        self.land(
            service,
            key,
            Entry::new(Finding::InfiniBand(record.details()), Source::Sa, asked),
        );
    }

    fn land_table(&mut self, service: &Arc<Service>, port: &PortView, table: &Key, reply: &Reply) {
        let Some(asked) = self.still_current(port, table, None) else {
            return;
        };
        // A table that nobody has asked for is only to renew what is there.
        let fills = self
            .flights
            .get(table)
            .is_some_and(|flight| !flight.waiters.is_empty());
        let (mut count, mut size, mut highest_lid) = (0, 0, 0);
        for record in records(reply).filter(|it| it.sgid == table.source && port.fits(it)) {
            (size, highest_lid) = (size + 1, record.dlid().max(highest_lid));
            let key = Key::path(port.serial, table.source, record.dgid, table.pkey);
            let entry = Entry::new(Finding::InfiniBand(record.details()), Source::Sa, asked);
            let is_current = port.ledger.standing(Some(&record.dgid), asked) == Standing::Current;
            let installed = service.with_store(|store| {
                // An SA may give several paths to one port. A single query would get the first.
                let is_wanted = store.get(&key).map_or(fills, |old| old.asked != asked);
                (is_current && is_wanted).then(|| store.install(service, &key, entry))
            });
            if let Some(installed) = installed {
                count += u32::from(installed.is_ok());
                self.installed(service, &key, &entry, installed);
            }
            cond_resched();
        }
        if let Some(station) = self.station(port.serial) {
            station.see_lid(highest_lid);
            station.see_table(table, size, fills);
        }
        service.spread_news();
        match fills {
            true => self.land(
                service,
                table,
                Entry::new(Finding::Table(count), Source::Sa, asked),
            ),
            false => self.call_off(service, table, ECANCELED),
        }
    }
}
