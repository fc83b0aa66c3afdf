// SPDX-License-Identifier: GPL-2.0

//! The work item that turns misses into entries.
//!
//! A [`Waiter`] is a question. It walks, and joins the [`Flight`] for the key that it lacks. A
//! flight goes to the resolver, and then to a [`Station`]'s SA or to one of the [`Probes`]. A stock
//! ULP's question also needs a flight to the destination, in [`stock`].

mod confirmer;
mod fabric;
mod flights;
mod inquiries;
mod overdue;
mod probes;
mod station;
mod stock;
mod subscription;
mod topology;
mod upkeep;
mod waiters;

pub(super) use self::waiters::Waiter;
use self::{flights::Flight, probes::Probes, station::Station, waiters::Trigger};
use super::Service;
use crate::{
    os::{fifo::Fifo, index::Index, net::NetId, time::now_ms},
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
    /// The next view may change any answer.
    ports_have_news: bool,
    waiters: RBTree<u64, Waiter>,
    /// The waiters, by what makes each walk again.
    triggers: Index<Trigger>,
    flights: RBTree<Key, Flight>,
    /// The flights, by when each has rested or has waited long enough for the resolver.
    timers: Index<(u64, Key)>,
    /// Flights that are to start.
    starting: Fifo<Key>,
    /// Flights that wait for the resolver, by the ID of their question.
    inquiries: RBTree<(NetId, u64), Key>,
    probes: Probes,
    /// For the earliest scan of any store.
    scan_alarm: Alarm,
    /// For whatever else a run has put off.
    alarm: Alarm,
}

impl Engine {
    pub(super) fn new() -> Self {
        Self {
            stations: KVec::new(),
            view_is_old: false,
            ports_have_news: false,
            waiters: RBTree::new(),
            flights: RBTree::new(),
            timers: Index::default(),
            starting: Fifo::default(),
            inquiries: RBTree::new(),
            probes: Probes::default(),
            triggers: Index::default(),

            scan_alarm: Alarm(NEVER),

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
            Alarm(self.next_flight_due()),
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
