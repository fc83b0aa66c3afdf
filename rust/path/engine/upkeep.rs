// SPDX-License-Identifier: GPL-2.0

//! Sweeping the cache, and renewing the entries that are in use.

use super::{flights::Flight, overdue, stock, Engine, NEVER};
use crate::{
    os::{net::Net, time::now_ms},
    path::{
        entry::{Node, HOT},
        realm::Realm,
        store::Store,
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

/// Why a port asks for a path that nobody waits for.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    /// A stock ULP has asked for it again.
    Recheck,
    /// It is in use, and about to expire.
    Hot,
    Overdue,
}

fn table_of(path: &Key) -> Option<Key> {
    path.is_in_table()
        .then_some(Key::table(path.sa_port()?, path.source, path.pkey))
}

impl Engine {
    fn scan_by(&mut self, store: &Store, time: u64) {
        store
            .next_scan
            .store(store.next_scan.load(Relaxed).min(time), Relaxed);
        self.scan_alarm.set(time);
    }

    /// Follows whatever adds entries, or changes their limits.
    pub(in crate::path) fn plan_scan(&mut self, store: &Store) {
        self.scan_by(store, now_ms() + life::scan_interval(ttl()));
    }

    pub(super) fn keep_up(&mut self, service: &Arc<Service>) {
        if service.litter.xchg(false, Full) | self.scan_alarm.rings(now_ms()) {
            self.scan_where(service, |store| store.next_scan.load(Relaxed) <= now_ms());
        }
        for index in 0..self.stations.len() {
            let next = self.renew(service, index);
            self.alarm.set(next);
        }
    }

    pub(in crate::path) fn scan_all(&mut self, service: &Arc<Service>) {
        self.scan_where(service, |_| true);
    }

    fn scan_where(&mut self, service: &Arc<Service>, is_due: impl Fn(&Store) -> bool) {
        let view = service.view();
        for realm in Iterator::chain([None].into_iter(), view.realms().map(|it| Some(&**it))) {
            let store = realm.map_or(&service.store, |it| &it.store);
            if store.has_litter.xchg(false, Full) {
                self.scan_by(store, store.last_scan.load(Relaxed) + SWEEP_PAUSE_MS);
            }
            if is_due(store) {
                self.scan(service, store, realm);
            }
            self.scan_alarm.set(store.next_scan.load(Relaxed));
        }
    }

    /// Scans the store of `realm`, or with none that of the paths on InfiniBand.
    fn scan(&mut self, service: &Arc<Service>, store: &Store, realm: Option<&Realm>) {
        let (view, now, mut harvest) = (service.view(), now_ms(), Harvest::default());
        let account = &realm.unwrap_or(&service.readable.0.root).account;
        for station in self.stations.iter_mut().filter(|_| realm.is_none()) {
            station.renewals.clear();
            station.overdue.prune(now);
        }
        let is_empty = store.with(|entries| {
            entries.retain(|node| {
                let (key, age) = (
                    node.key(),
                    service.readable.0.age(&view, node.key(), &node.value),
                );
                let mut is_overdue = || {
                    key.sa_port()
                        .and_then(|it| self.station(it))
                        .is_some_and(|it| it.overdue.has(key))
                };
                match age {
                    Age::Void => account.inc(stats::PATH_INVALIDATED),
                    Age::Expired if is_overdue() => return true,
                    Age::Expired => account.inc(stats::PATH_EXPIRED),
                    _ if node.flags.load(Relaxed) & HOT == 0 => {}
                    _ => _ = self.pick(node, age, now, &mut harvest),
                }
                !matches!(age, Age::Void | Age::Expired)
            });
            entries.make_room(service, 0);
            entries.len() == 0
        });
        self.prefer_tables(&harvest.tables, now);
        if let Some(net) = realm
            .filter(|_| !harvest.addresses.is_empty())
            .and_then(|it| Net::find(it.net))
        {
            for key in &harvest.addresses {
                let flight = Flight::new(key, false).in_net(net.clone());
                if self.flights.get(key).is_none() && self.launch(key, flight, account).is_ok() {
                    account.inc(stats::PATH_REFRESHED);
                }
            }
        }
        store.last_scan.store(now_ms(), Relaxed);
        store.next_scan.store(NEVER, Relaxed);
        if realm.is_some_and(Realm::prune_interests) || !is_empty {
            self.plan_scan(store);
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
            for (table, due) in tables {
                if table.sa_port() != Some(station.port.serial)
                    || !life::table_is_cheaper(*due, station.size_of(table))
                {
                    continue;
                }
                station.renewals.retain(|key| table_of(key) != Some(*table));
                if station.renewals.push(*table, GFP_KERNEL).is_ok() {
                    station.next_table = now + ttl() / 2;
                }
            }
        }
    }

    /// Spends a port's budget, first on any check that a stock ULP has asked for. Hot and overdue
    /// entries then take turns. Tells when there is more to do.
    pub(super) fn renew(&mut self, service: &Arc<Service>, index: usize) -> u64 {
        let (now, rate) = (now_ms(), settings::PATH_REFRESH_PER_MINUTE.get());
        loop {
            let station = &mut self.stations[index];
            let (next_overdue, hot) = (station.overdue.first(), station.renewals.last());
            let overdue = next_overdue
                .filter(|&(due, _)| due <= now && (hot.is_none() || station.last_was_hot));
            let (key, cause) = match (station.recheck, overdue, hot) {
                (Some(key), ..) => (key, Cause::Recheck),
                (_, Some((_, key)), _) => (key, Cause::Overdue),
                (.., Some(&key)) => (key, Cause::Hot),
                _ => return next_overdue.map_or(NEVER, |(due, _)| due),
            };
            let entry = || service.with_store(|store| store.get(&key).copied());
            let is_needed = station.has_sa()
                && self.flights.get(&key).is_none()
                && match cause {
                    _ if key.kind == Kind::Table => true,
                    Cause::Recheck => entry().is_some_and(|it| stock::may_be_rechecked(&it, now)),
                    Cause::Hot => entry()
                        .is_some_and(|it| it.asked.time() <= service.store.last_scan.load(Relaxed)),
                    Cause::Overdue => overdue::due_time(service, &key) <= now,
                };
            if is_needed {
                if let Err(time) = station.budget.spend(rate, now) {
                    return time;
                }
                station.last_was_hot = cause == Cause::Hot;
            }
            match cause {
                Cause::Recheck => station.recheck = None,
                Cause::Hot => _ = station.renewals.pop(),
                Cause::Overdue => station.overdue.reschedule(&key, NEVER),
            }
            if is_needed {
                let flight = Flight::new(&key, cause == Cause::Recheck);
                let launched = self.launch(&key, flight, &service.readable.0.root.account);
                stats::PATH_REFRESHED.add(launched.is_ok().into());
            }
        }
    }
}
