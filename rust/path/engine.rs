// SPDX-License-Identifier: GPL-2.0

//! The work item that turns misses into entries.
//!
//! A [`Waiter`] is a question. It walks, and joins the [`Flight`] for the key that it lacks. A
//! flight goes to the resolver, and then to a [`Station`]'s SA or to a [`Probe`]. A stock
//! ULP's question also needs a flight to the destination, in [`stock`].

mod confirmer;
mod fabric;
mod flights;
mod inquiries;
mod station;
mod stock;
mod topology;
mod upkeep;
mod waiters;

pub(super) use self::waiters::Waiter;
use self::{flights::Flight, station::Station, waiters::Trigger};
use super::{probe::Probe, Service};
use crate::{
    os::{fifo::Fifo, index::Index, time::now_ms},
    proto::path::key::Key,
};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{atomic::Full, Arc},
};

const NEVER: u64 = u64::MAX;
/// How long to wait for memory.
const RETRY_MS: u64 = 50;

/// The earliest of some times.
#[derive(Clone, Copy)]
struct Alarm(u64);

impl Alarm {
    fn set(&mut self, time: u64) {
        self.0 = self.0.min(time);
    }

    /// Whether it is due. Its owner then has to set it again.
    fn rings(&mut self, now: u64) -> bool {
        let rings = self.0 <= now;
        if rings {
            self.0 = NEVER;
        }
        rings
    }
}

pub(super) struct Engine {
    stations: KVec<Station>,
    /// The view lags behind the stations, for want of memory.
    view_is_old: bool,
    waiters: RBTree<u64, Waiter>,
    /// The waiters, by what makes each walk again.
    triggers: Index<Trigger>,
    flights: RBTree<Key, Flight>,
    flight_count: usize,
    /// Flights that are to start.
    starting: Fifo<Key>,
    /// Flights that wait for the resolver, by the ID of their question.
    inquiries: RBTree<u64, Key>,
    probes: KVec<(Key, Probe)>,
    /// Flights that wait for a place among the probes.
    unprobed: Fifo<Key>,
    flight_alarm: Alarm,
    scan_alarm: Alarm,
    last_scan: u64,
    /// For whatever else a run has put off.
    alarm: Alarm,
}

impl Engine {
    pub(super) fn new() -> Self {
        Self {
            stations: KVec::new(),
            view_is_old: false,
            waiters: RBTree::new(),
            flights: RBTree::new(),
            flight_count: 0,
            starting: Fifo::default(),
            inquiries: RBTree::new(),
            probes: KVec::new(),
            unprobed: Fifo::default(),
            triggers: Index::default(),
            flight_alarm: Alarm(NEVER),
            scan_alarm: Alarm(NEVER),
            last_scan: 0,
            alarm: Alarm(NEVER),
        }
    }

    /// Drops all that refers to the service.
    pub(super) fn clear(&mut self) {
        *self = Self::new();
    }

    /// Does what there is to do, and tells when there will be more.
    pub(super) fn run(&mut self, service: &Arc<Service>) -> u64 {
        self.alarm = Alarm(NEVER);
        let news = service.news.xchg(false, Full);
        self.follow_ports(service);
        self.take_replies(service);
        self.take_confirmations(service);
        self.poll_probes(service);
        self.admit_waiters(service);
        self.review_waiters(service, news);
        self.review_flights(service);
        self.keep_up(service);
        self.start_flights(service);
        self.send_requests(service);
        self.send_confirmations(service);
        let alarms = [
            self.alarm,
            Alarm(self.next_waiter_due()),
            self.flight_alarm,
            self.scan_alarm,
        ];
        alarms.iter().fold(NEVER, |time, alarm| time.min(alarm.0))
    }

    fn retry_soon(&mut self) {
        self.alarm.set(now_ms() + RETRY_MS);
    }

    fn station(&mut self, serial: u32) -> Option<&mut Station> {
        self.stations.iter_mut().find(|it| it.port.serial == serial)
    }
}
