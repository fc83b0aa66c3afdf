// SPDX-License-Identifier: GPL-2.0

//! Sweeping the cache, and renewing the entries that are in use.

use super::{flights::Flight, stock, Engine, NEVER};
use crate::{
    os::{
        net::{Net, NetId},
        time::now_ms,
    },
    path::{
        entry::{Finding, Node, HOT},
        Service,
    },
    proto::path::{
        key::{Key, Kind},
        life::{self, Age},
    },
    settings, stats,
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Full, Relaxed},
        Arc,
    },
};

/// The least time between two scans that events cause.
const SWEEP_PAUSE_MS: u64 = 1000;
/// Entries of one port, or addresses, that a scan picks for renewal.
const RENEWALS_MAX: usize = 256;

fn ttl() -> u64 {
    settings::PATH_TTL_MS.get().into()
}

/// What a scan has found to be due. Running out of memory here only costs renewals.
#[derive(Default)]
struct Harvest {
    addresses: KVec<Key>,
    /// With the number of due paths in each.
    tables: KVec<(Key, u32)>,
}

fn table_of(path: &Key) -> Option<Key> {
    path.is_in_table()
        .then_some(Key::table(path.sa_port()?, path.source, path.pkey))
}

impl Engine {
    /// Follows whatever adds entries, or changes their limits.
    pub(in crate::path) fn plan_scan(&mut self) {
        self.scan_alarm.set(now_ms() + life::scan_interval(ttl()));
    }

    pub(super) fn keep_up(&mut self, service: &Arc<Service>) {
        if service.litter.xchg(false, Full) {
            self.scan_alarm.set(self.last_scan + SWEEP_PAUSE_MS);
        }
        if self.scan_alarm.rings(now_ms()) {
            self.scan(service);
        }
        for index in 0..self.stations.len() {
            let next = self.renew(service, index);
            self.alarm.set(next);
        }
    }

    pub(in crate::path) fn scan(&mut self, service: &Arc<Service>) {
        let (view, now, mut harvest) = (service.view(), now_ms(), Harvest::default());
        self.stations
            .iter_mut()
            .for_each(|station| station.renewals.clear());
        let is_empty = service.with_store(|store| {
            store.retain(|node| {
                let age = service.readable.0.age(&view, node.key(), &node.value);
                match age {
                    Age::Void => stats::PATH_INVALIDATED.inc(),
                    Age::Expired => stats::PATH_EXPIRED.inc(),
                    _ if node.flags.load(Relaxed) & HOT == 0 => {}
                    _ => _ = self.pick(node, age, now, &mut harvest),
                }
                !matches!(age, Age::Void | Age::Expired)
            });
            store.make_room(service, 0);
            harvest.tables.retain(|(table, due)| {
                let size = store.get(table).and_then(|entry| match entry.finding {
                    Finding::Table(size) => Some(size),
                    _ => None,
                });
                life::table_is_cheaper(*due, size)
            });
            store.len() == 0
        });
        self.prefer_tables(&harvest.tables, now);
        for key in &harvest.addresses {
            let net = key.scope().and_then(|scope| Net::find(NetId(scope.net)));
            if let Some(net) = net.filter(|_| self.flights.get(key).is_none()) {
                let flight = Flight::new(key, false).in_net(net);
                stats::PATH_REFRESHED.add(self.launch(key, flight).is_ok().into());
            }
        }
        self.last_scan = now_ms();
        if !is_empty {
            self.plan_scan();
        }
    }

    fn pick(&mut self, node: &Node, age: Age, now: u64, harvest: &mut Harvest) -> Result {
        let key = node.key();
        node.value.error()?;
        let is_due_at = |time| life::is_due(age, node.value.expires, ttl(), time);
        // Paths that came together fall due within the jitter, so one table can renew them all.
        if !is_due_at(now + ttl() / 8) {
            return Ok(());
        }
        let list = match (key.kind, key.sa_port()) {
            (Kind::Address, _) => &mut harvest.addresses,
            (Kind::Path, Some(serial)) => &mut self.station(serial).ok_or(ENODEV)?.renewals,
            _ => return Ok(()),
        };
        if is_due_at(now) && list.len() < RENEWALS_MAX {
            list.push(*key, GFP_KERNEL)?;
        }
        // After an SM change every node would want its table at once.
        if let Some(table) = table_of(key).filter(|_| age != Age::Doubted) {
            match harvest.tables.iter_mut().find(|(known, _)| *known == table) {
                Some((_, due)) => *due += 1,
                None => harvest.tables.push((table, 1), GFP_KERNEL)?,
            }
        }
        Ok(())
    }

    fn prefer_tables(&mut self, tables: &[(Key, u32)], now: u64) {
        for station in self.stations.iter_mut().filter(|it| it.next_table <= now) {
            for (table, _) in tables
                .iter()
                .filter(|(it, _)| it.sa_port() == Some(station.port.serial))
            {
                station.renewals.retain(|key| table_of(key) != Some(*table));
                if station.renewals.push(*table, GFP_KERNEL).is_ok() {
                    station.next_table = now + ttl() / 2;
                }
            }
        }
    }

    /// Spends a port's budget, first on any check that a stock ULP has asked for. Tells when there
    /// is more to do.
    pub(super) fn renew(&mut self, service: &Arc<Service>, index: usize) -> u64 {
        let now = now_ms();
        loop {
            let station = &mut self.stations[index];
            let is_recheck = station.recheck.is_some();
            let Some(key) = station.recheck.or(station.renewals.last().copied()) else {
                return NEVER;
            };
            let is_needed = station.has_sa()
                && self.flights.get(&key).is_none()
                && (key.kind == Kind::Table
                    || service.with_store(|store| {
                        store.get(&key).is_some_and(|entry| match is_recheck {
                            true => stock::may_be_rechecked(entry, now),
                            false => entry.asked.time() <= self.last_scan,
                        })
                    }));
            if is_needed {
                if let Err(time) = station
                    .budget
                    .spend(settings::PATH_REFRESH_PER_MINUTE.get(), now)
                {
                    return time;
                }
            }
            if station.recheck.take().is_none() {
                station.renewals.pop();
            }
            if is_needed {
                let launched = self.launch(&key, Flight::new(&key, is_recheck));
                stats::PATH_REFRESHED.add(launched.is_ok().into());
            }
        }
    }
}
