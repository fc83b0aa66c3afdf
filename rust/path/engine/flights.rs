// SPDX-License-Identifier: GPL-2.0

//! The one query for a key, from its start to its landing in the cache.

use super::{inquiries::net_of, Engine, NEVER, RETRY_MS};
use crate::{
    account::{Account, Claim, Resource},
    os::{
        counter::Counter,
        index::Slot,
        net::{Net, NetId},
        task::cond_resched,
        time::now_ms,
        trace_path as trace,
    },
    path::{
        entry::{Entry, Finding},
        store::Installed,
        Errand, Event, EventKind, Freshness, Hints, Service, Source,
    },
    proto::path::{
        dest::HostName,
        key::{Key, Kind},
        ledger::{Stamp, Standing},
        sa::Pattern,
    },
    rdma::PathDetails,
    settings, stats,
};
use kernel::{prelude::*, sync::Arc};

/// How long a flight goes on with no waiter, so that the next asker finds its answer.
const UNATTENDED_MS: u64 = 10_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Starting,
    /// The resolver has the question with this ID, until that time.
    Inquiring(u64, u64),
    /// In the queue of a station, or of the probes.
    Queued,
    /// In a queue for the soliciting of its neighbour.
    Paced,
    /// With the SA or the destination, or being probed.
    Sent,
    /// To start again at this time.
    Resting(u64),
}

impl Stage {
    fn due(self) -> u64 {
        match self {
            Self::Resting(time) | Self::Inquiring(_, time) => time,
            _ => NEVER,
        }
    }
}

/// Flights are known by their keys, so in [`Engine::timers`] they need no serial number.
const ONLY: u64 = 1;

pub(super) struct Flight {
    pub(super) stage: Stage,
    pub(super) asked: Stamp,
    /// Requests that the SA has not answered, or answered with "busy".
    pub(super) attempts: u32,
    /// Whether to pass the resolver by.
    pub(super) fabric_only: bool,
    /// The first asker's, whether or not they are in the key.
    pub(super) hints: Hints,
    pub(super) pattern: Option<Pattern>,
    /// The path that is to be confirmed.
    pub(super) details: Option<PathDetails>,
    pub(super) name: Option<KBox<HostName>>,
    /// For a name or an address.
    pub(super) net: Option<Net>,
    /// Some may have left.
    pub(super) waiters: KVVec<u64>,
    /// Nobody waits for it.
    pub(super) is_in_background: bool,
    started: u64,
    /// From its launch on.
    claim: Option<Claim>,
}

impl Flight {
    pub(super) fn new(key: &Key, fabric_only: bool) -> Self {
        Self {
            stage: Stage::Starting,
            asked: Stamp::ANCIENT,
            attempts: 0,
            fabric_only,
            hints: key.hints(),
            pattern: None,
            details: None,
            name: None,
            net: None,
            waiters: KVVec::new(),
            is_in_background: true,
            started: now_ms(),
            claim: None,
        }
    }

    /// The namespace that it counts against.
    pub(super) fn asker(&self) -> NetId {
        self.claim
            .as_ref()
            .map_or_else(NetId::initial, |it| it.account.net)
    }

    pub(super) fn count(&self, counter: Counter) {
        if let Some(claim) = &self.claim {
            claim.account.inc(counter);
        }
    }

    pub(super) fn in_net(self, net: Net) -> Self {
        Self {
            net: Some(net),
            ..self
        }
    }
}

/// Fires a tracepoint about the flight for `key`.
pub(super) fn trace_flight(
    service: &Service,
    point: fn(&CStr, u32, &[u8; 16], &CStr, Result),
    key: &Key,
    source: Source,
    result: Result,
) {
    let view = service.view();
    let port = key.sa_port().and_then(|serial| view.port(serial));
    let name = port.map(|port| port.device.name());
    let who = match source {
        Source::Cache => c"nobody",
        Source::Resolver => c"resolver",
        Source::Sa => c"sa",
        Source::Neighbour => c"neighbour",
        Source::Route => c"route",
    };
    let (device, number) = (
        name.as_ref().map_or(c"", |it| it.as_cstr()),
        port.map_or(0, |it| it.number),
    );
    point(device, number, &key.subject.0, who, result);
}

impl Engine {
    /// Puts a waiter on the flight for `key`, which it starts if there is none.
    pub(super) fn board(&mut self, id: u64, key: &Key) -> Result {
        let waiter = self.waiters.get(&id).ok_or(ENOENT)?;
        let (account, is_in_background) = (waiter.seat.account.clone(), waiter.is_in_background());
        if let Some(flight) = self.flights.get_mut(key) {
            account.inc(stats::PATH_MERGED);
            // Askers come and go while a neighbour waits for its turn.
            if flight.waiters.len() == flight.waiters.capacity() {
                flight.waiters.retain(|id| self.waiters.get(id).is_some());
                flight.waiters.reserve(flight.waiters.len(), GFP_KERNEL)?;
            }
            flight.waiters.push(id, GFP_KERNEL)?;
            let is_promoted = flight.is_in_background && !is_in_background;
            flight.is_in_background &= is_in_background;
            if is_promoted && flight.stage == Stage::Paced {
                self.pace(key);
            }
            return Ok(());
        }
        let mut flight = Flight {
            is_in_background,
            ..Flight::new(key, false)
        };
        flight.waiters.push(id, GFP_KERNEL)?;
        match (&waiter.errand, waiter.question()) {
            (Errand::Verbatim(_, pattern), _) => flight.pattern = Some(*pattern),
            (_, Some(question)) => {
                flight.hints = question.query.hints;
                flight.details = waiter.vetting.candidate;
                // The resolver would only repeat a path that is in question.
                flight.fabric_only = key.kind == Kind::Path
                    && (question.query.freshness == Freshness::Fabric || flight.details.is_some());
                flight.net = key.scope().map(|_| question.net.clone());
                if let Some(name) = question.name.as_ref().filter(|_| key.kind == Kind::Name) {
                    flight.name = Some(KBox::new(name.clone(), GFP_KERNEL)?);
                }
            }
            _ => flight.net = key.scope().map(|_| Net::initial()),
        }
        self.launch(key, flight, &account)
    }

    /// There must be no flight for `key`.
    pub(super) fn launch(
        &mut self,
        key: &Key,
        mut flight: Flight,
        account: &Arc<Account>,
    ) -> Result {
        let limit = 2 * settings::PATH_MAX_WAITING.get();
        flight.claim = account.claim(Resource::Misses, limit);
        if flight.claim.is_none() {
            account.inc(stats::PATH_REFUSED);
            return Err(EBUSY);
        }
        let timer = Slot::new(GFP_KERNEL)?;
        self.flights
            .try_create_and_insert(*key, flight, GFP_KERNEL)?;
        self.timers.insert((NEVER, *key), ONLY, timer);
        self.restart(key);
        Ok(())
    }

    pub(super) fn restart(&mut self, key: &Key) {
        let pushed = self.starting.push(*key);
        self.enter(key, Stage::Starting, pushed);
        self.alarm.set(0);
    }

    /// Moves a flight to `stage`, or if there was no memory to queue it, has it try again.
    pub(super) fn enter(&mut self, key: &Key, stage: Stage, queued: Result) {
        let stage = queued.map_or_else(|_| Stage::Resting(now_ms() + RETRY_MS), |()| stage);
        let Some(flight) = self.flights.get_mut(key) else {
            return;
        };
        let old = core::mem::replace(&mut flight.stage, stage);
        if old.due() != stage.due() {
            self.timers
                .rekey(ONLY, (old.due(), *key), (stage.due(), *key));
        }
        if let Stage::Inquiring(id, _) = old {
            self.inquiries.remove(&(net_of(key), id));
        }
    }

    /// The flight for `key`, if it is at `stage` and still has a purpose.
    pub(super) fn flight_at(&mut self, key: &Key, stage: Stage) -> Option<&mut Flight> {
        let flight = self
            .flights
            .get_mut(key)
            .filter(|flight| flight.stage == stage)?;
        if now_ms() >= flight.started + UNATTENDED_MS {
            let is_aboard = |id: &u64| {
                self.waiters
                    .get(id)
                    .is_some_and(|it| it.waits_for == Some(*key))
            };
            flight.waiters.retain(|id| is_aboard(id));
            if flight.waiters.is_empty() {
                self.remove_flight(key);
            }
        }
        self.flights.get_mut(key)
    }

    pub(super) fn remove_flight(&mut self, key: &Key) -> Option<Flight> {
        let flight = self.flights.remove(key)?;
        if let Stage::Inquiring(id, _) = flight.stage {
            self.inquiries.remove(&(net_of(key), id));
        }
        self.timers.remove((flight.stage.due(), *key), ONLY);
        Some(flight)
    }

    pub(super) fn start_flights(&mut self, service: &Arc<Service>) {
        // Those that start over meanwhile wait for the next run.
        let mut starting = core::mem::take(&mut self.starting);
        while let Some(key) = starting.pop() {
            if self.flight_at(&key, Stage::Starting).is_some() {
                self.start(service, &key);
            }
            cond_resched();
        }
        self.start_probes(service);
    }

    fn start(&mut self, service: &Arc<Service>, key: &Key) {
        if let Some(scope) = key.scope() {
            let is_ready = self
                .ensure_realm(service, scope.net)
                .and_then(|realm| match key.kind {
                    Kind::Address => realm.follow_routes(service),
                    _ => Ok(true),
                });
            if is_ready != Ok(true) {
                return self.enter(key, Stage::Resting(now_ms() + 1), is_ready.map(drop));
            }
        }
        if !self.inquire(service, key) {
            self.ask_fabric(service, key, ESRCH);
        }
    }

    /// Follows the resolver. What only it can answer fails with `error`.
    pub(super) fn ask_fabric(&mut self, service: &Arc<Service>, key: &Key, error: Error) {
        let asker = self
            .flights
            .get(key)
            .map_or_else(NetId::initial, Flight::asker);
        let queued = match (key.kind, key.sa_port()) {
            (Kind::Address, _) => self.probes.enqueue(asker, key),
            (_, Some(serial)) => match self.station(serial).map(|it| it.enqueue(asker, key)) {
                Some(Some(queued)) => queued,
                Some(None) => return self.call_off(service, key, ENETDOWN),
                None => return self.call_off(service, key, ENODEV),
            },
            (_, None) => return self.fail(service, key, error),
        };
        self.enter(key, Stage::Queued, queued);
    }

    /// Calls `visit` for each flight that `is_meant`. It may add and remove flights.
    pub(super) fn each_flight(
        &mut self,
        is_meant: impl Fn(&Key, &Flight) -> bool,
        mut visit: impl FnMut(&mut Self, &Key),
    ) {
        let mut next = self.flights.keys().next().copied();
        while let Some(cursor) = next.and_then(|key| self.flights.cursor_lower_bound(&key)) {
            let (&key, flight) = cursor.current();
            let meant = is_meant(&key, flight);
            next = cursor.peek_next().map(|(key, _)| *key);
            if meant {
                visit(self, &key);
                cond_resched();
            }
        }
    }

    pub(super) fn next_flight_due(&self) -> u64 {
        self.timers.first().map_or(NEVER, |((time, _), _)| time)
    }

    /// Attends to flights whose time has come.
    pub(super) fn review_flights(&mut self, service: &Arc<Service>) {
        let now = now_ms();
        // Each leaves its stage for one that is not due yet.
        while let Some(((_, key), _)) = self.timers.first().filter(|((time, _), _)| *time <= now) {
            match self.flights.get(&key) {
                Some(flight) if matches!(flight.stage, Stage::Inquiring(..)) => {
                    flight.count(stats::RESOLVER_TIMEOUTS);
                    self.ask_fabric(service, &key, ETIMEDOUT);
                }
                Some(_) => self.restart(&key),
                None => _ = self.timers.remove((self.next_flight_due(), key), ONLY),
            }
            cond_resched();
        }
    }

    /// Ends a flight whose port cannot carry it. Questions about paths may find another.
    pub(super) fn call_off(&mut self, service: &Arc<Service>, key: &Key, error: Error) {
        // A walk through an old view would only come back here.
        if self.view_is_old {
            return self.enter(key, Stage::Starting, Err(ENOMEM));
        }
        for id in self
            .remove_flight(key)
            .into_iter()
            .flat_map(|it| it.waiters)
        {
            self.disembark(service, id, key, Err(error));
        }
    }

    pub(super) fn fail(&mut self, service: &Arc<Service>, key: &Key, error: Error) {
        self.land(service, key, Entry::mishap(error, service.stamp()));
    }

    /// Ends a flight with its answer, unless an event has overtaken that.
    pub(super) fn land(&mut self, service: &Arc<Service>, key: &Key, entry: Entry) {
        let view = service.view();
        let is_mishap = entry.source == Source::Cache;
        if !is_mishap && service.readable.0.standing(&view, key, &entry) != Standing::Current {
            return self.restart(key);
        }
        trace_flight(service, trace::answer, key, entry.source, entry.error());
        if !is_mishap && !matches!(key.kind, Kind::Verbatim | Kind::Mapping) {
            self.installed(service, key, &entry, service.install(key, entry));
        }
        for id in self
            .remove_flight(key)
            .into_iter()
            .flat_map(|it| it.waiters)
        {
            self.disembark(service, id, key, Ok(&entry));
            cond_resched();
        }
    }

    /// Follows an attempt to put an answer into the cache.
    pub(super) fn installed(
        &mut self,
        service: &Arc<Service>,
        key: &Key,
        entry: &Entry,
        how: Result<Installed>,
    ) {
        let view = service.view();
        let realm = key.scope().and_then(|scope| view.realm(NetId(scope.net)));
        self.plan_scan(realm.map_or(&service.store, |it| &it.store));
        let account = &realm.unwrap_or(&service.readable.0.root).account;
        match (entry.finding, entry.source) {
            (Finding::Absent(_) | Finding::Table(_), _) | (_, Source::Cache) => {}
            (_, Source::Resolver) => account.inc(stats::PATH_FROM_RESOLVER),
            (_, Source::Sa) => account.inc(stats::PATH_FROM_SA),
            (_, Source::Neighbour) => account.inc(stats::PATH_FROM_NEIGHBOUR),
            (_, Source::Route) => account.inc(stats::PATH_FROM_ROUTE),
        }
        if how == Ok(Installed::Changed) {
            match (key.sa_port().filter(|_| key.kind == Kind::Path), realm) {
                (Some(port), _) => service.spread_news_at(port, key.subject),
                (None, Some(realm)) => service.spread_news_in(realm, None),
                (None, None) => service.spread_news(),
            }
            let station = key.sa_port().and_then(|serial| self.station(serial));
            if let Some(station) = station.filter(|_| key.kind == Kind::Path) {
                service.publish(Event::at_gid(
                    EventKind::PathChanged,
                    &station.port,
                    key.subject,
                ));
            }
        }
    }
}
