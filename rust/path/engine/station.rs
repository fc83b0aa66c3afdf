// SPDX-License-Identifier: GPL-2.0

//! The engine's side of a port: its MAD agents, and its standing with the SA.

use super::{confirmer::Confirmer, Alarm, NEVER, RETRY_MS};
use crate::{
    os::{fifo::Fifo, random, time::now_ms, wait},
    path::{
        port::{Notices, Trait},
        Event, EventKind, PortView, Service, Subscription,
    },
    proto::path::{
        key::{Key, Kind},
        pace::{self, Budget, Silence},
        sa::{self, Mad, Status},
    },
    rdma::{
        mad::{Reply, ReportAgent, RequestAgent},
        Wire,
    },
    settings, stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// After an SM change, nodes spread their first requests over this long.
const SPREAD_MS: u32 = 4000;
/// How often to look whether another agent has given Reports up.
const TAKEN_RETRY_MS: u64 = 10_000;

/// A request that the station makes for itself.
#[derive(Clone, Copy)]
enum Chore {
    ClassPortInfo,
    Subscription,
}

#[derive(Clone, Copy)]
enum Token {
    Flight(Key),
    Chore(Chore),
    Farewell,
}

#[derive(Clone, Copy)]
struct Schedule {
    /// [`NEVER`] while the request is out.
    due: u64,
    attempts: u32,
}

/// The talk with one SA. It ends when the port goes down or the SM changes.
struct Dialogue {
    agent: RequestAgent<Token>,
    confirmer: Confirmer,
    /// Requests for flights.
    in_flight: u32,
    chores: [Schedule; 2],
    silence: Silence,
    /// A request has timed out, so the SA may have restarted unannounced.
    interrupted: bool,
}

pub(super) struct Station {
    pub(super) port: PortView,
    /// How many of the port's subnet changes the dialogue has taken in.
    pub(super) subnet_changes: u32,
    dialogue: Option<Dialogue>,
    reports: Option<ReportAgent<Notices>>,
    /// It has talked to an SA before.
    is_known: bool,
    leaving: bool,
    queue: Fifo<Key>,
    /// Flights that wait for room in the confirmer.
    unconfirmed: Fifo<Key>,
    pub(super) budget: Budget,
    /// The latest path that a stock ULP has asked for again, and that the budget has yet to pay for.
    pub(super) recheck: Option<Key>,
    /// Hot entries to renew, the first last.
    pub(super) renewals: KVec<Key>,
    /// When they may next be renewed by a table.
    pub(super) next_table: u64,
}

impl Station {
    pub(super) fn new(port: PortView) -> Self {
        Self {
            port,
            subnet_changes: 0,
            dialogue: None,
            reports: None,
            is_known: false,
            leaving: false,
            queue: Fifo::default(),
            unconfirmed: Fifo::default(),
            budget: Budget::default(),
            recheck: None,
            renewals: KVec::new(),
            next_table: 0,
        }
    }

    pub(super) fn has_sa(&self) -> bool {
        self.port.wire == Wire::InfiniBand && self.port.state.active
    }

    /// `None` if there is no SA.
    pub(super) fn enqueue(&mut self, key: &Key) -> Option<Result> {
        self.has_sa().then(|| match key.kind {
            Kind::Confirmation => self.unconfirmed.push(*key),
            _ => self.queue.push(*key),
        })
    }

    /// Cancels every request, and forgets the queues.
    pub(super) fn hang_up(&mut self, service: &Arc<Service>) {
        (self.dialogue, self.queue, self.unconfirmed) = Default::default();
        self.port.learn(Trait::Heard, false);
        self.set_silent(service, false);
        self.set_subscription(service, Subscription::None);
    }

    fn set_subscription(&self, service: &Service, subscription: Subscription) {
        self.port.set_subscription(subscription);
        wait::wake(service);
    }

    fn set_silent(&self, service: &Arc<Service>, silent: bool) {
        self.port.learn(Trait::Away, false);
        if self.port.learn(Trait::Silent, silent) {
            let kind = if silent {
                EventKind::SaSilent
            } else {
                EventKind::SaAnswering
            };
            service.spread_news();
            service.publish(Event::at(kind, &self.port));
        }
    }

    fn open_dialogue(&mut self, service: &Arc<Service>) -> Result {
        let limit = settings::SA_MAX_IN_FLIGHT.maximum as usize + 3;
        let device = self.port.device.registered().ok_or(ENODEV)?;
        let address = self.port.state.sa;
        let agent = RequestAgent::new(&device, self.port.number, true, limit, service.clone())?;
        let confirmer = Confirmer::new(&device, self.port.number, service.clone())?;
        self.port.sm_lid.store(address.lid.into(), Relaxed);
        let mut due = now_ms();
        if core::mem::replace(&mut self.is_known, true) {
            self.budget
                .exhaust(settings::PATH_REFRESH_PER_MINUTE.get(), due);
            due += u64::from(random::u32() % SPREAD_MS);
        }
        self.dialogue = Some(Dialogue {
            agent,
            confirmer,
            in_flight: 0,
            chores: [Schedule { due, attempts: 0 }; 2],
            silence: Silence::default(),
            interrupted: false,
        });
        Ok(())
    }

    /// Keeps the dialogue going.
    pub(super) fn attend(&mut self, service: &Arc<Service>, alarm: &mut Alarm) {
        let now = now_ms();
        if self.leaving || !self.has_sa() {
            return;
        }
        if self.dialogue.is_none() && self.open_dialogue(service).is_err() {
            return alarm.set(now + RETRY_MS);
        }
        for chore in [Chore::ClassPortInfo, Chore::Subscription] {
            let is_due = |it: &Dialogue| it.chores[chore as usize].due <= now;
            let outcome = self
                .dialogue
                .as_ref()
                .is_some_and(is_due)
                .then(|| self.do_chore(service, chore));
            if let Some(dialogue) = &mut self.dialogue {
                let schedule = &mut dialogue.chores[chore as usize];
                schedule.due = outcome.map_or(schedule.due, |outcome| {
                    outcome.err().map_or(NEVER, |ms| now + ms)
                });
                alarm.set(schedule.due);
            }
        }
    }

    /// Notices that the SA has stopped answering, and has it asked whether it is back.
    pub(super) fn listen(&mut self, service: &Arc<Service>, alarm: &mut Alarm) {
        let Some(dialogue) = &mut self.dialogue else {
            return;
        };
        let now = now_ms();
        let mut has_come = |time: Option<u64>| {
            time.filter(|&time| time > now)
                .inspect(|&time| alarm.set(time));
            time.is_some_and(|time| time <= now)
        };
        let is_silent = has_come(dialogue.silence.starts());
        let is_away = has_come(dialogue.silence.absence_starts());
        if is_silent && !self.port.is_silent() {
            let probe = &mut dialogue.chores[Chore::ClassPortInfo as usize];
            probe.due = if probe.due == NEVER { NEVER } else { 0 };
            self.set_silent(service, true);
        }
        if is_away && self.port.learn(Trait::Away, true) {
            service.spread_news();
        }
    }

    /// On failure, tells how long to wait.
    fn do_chore(&mut self, service: &Arc<Service>, chore: Chore) -> Result<(), u64> {
        let request = match chore {
            Chore::ClassPortInfo => sa::class_port_info_request(),
            Chore::Subscription => {
                self.claim_reports(service)?;
                sa::subscription_request(true)
            }
        };
        let attempts = self
            .dialogue
            .as_ref()
            .map_or(0, |it| it.chores[chore as usize].attempts);
        self.send(Token::Chore(chore), request, attempts)
            .map_err(|_| RETRY_MS)
    }

    fn claim_reports(&mut self, service: &Arc<Service>) -> Result<(), u64> {
        if self.reports.is_none() {
            let notices = Notices {
                service: service.clone(),
                port: self.port.port.clone(),
            };
            let device = self.port.device.registered().ok_or(RETRY_MS)?;
            match ReportAgent::new(&device, self.port.number, notices) {
                Ok(agent) => self.reports = Some(agent),
                Err(error) if error == EINVAL => {
                    if self.port.subscription() != Subscription::Taken {
                        let (name, port) = (device.name(), self.port.number);
                        pr_notice!("{}/{port}: another agent owns the SA's Reports, so paths only expire\n", name.as_cstr());
                    }
                    self.set_subscription(service, Subscription::Taken);
                    return Err(TAKEN_RETRY_MS);
                }
                Err(_) => return Err(RETRY_MS),
            }
        }
        if self.port.subscription() != Subscription::Active {
            self.set_subscription(service, Subscription::Pending);
        }
        Ok(())
    }

    /// Ends the subscription, and makes no more requests of its own.
    pub(super) fn leave(&mut self, service: &Service) {
        self.leaving = true;
        let is_subscribed = self.port.subscription().may_be_known_to_sa();
        if is_subscribed
            && self
                .send(Token::Farewell, sa::subscription_request(false), 0)
                .is_err()
        {
            self.set_subscription(service, Subscription::None);
        }
    }

    fn send(&mut self, token: Token, request: Mad, attempts: u32) -> Result {
        /// The SA has to work out a whole table before it sends any of it.
        const TABLE_FACTOR: u64 = 8;
        let dialogue = self.dialogue.as_mut().ok_or(ENETDOWN)?;
        let is_table = matches!(token, Token::Flight(key) if key.kind == Kind::Table);
        let timeout =
            u64::from(settings::SA_TIMEOUT_MS.get()) * if is_table { TABLE_FACTOR } else { 1 };
        let timeout = pace::backoff(timeout, attempts, 3, random::u32());
        dialogue
            .agent
            .ask_sa(self.port.state.sa, request, timeout as u32, token)?;
        stats::SA_REQUESTS.inc();
        if !is_table {
            dialogue.silence.asked(now_ms());
        }
        dialogue.in_flight += u32::from(matches!(token, Token::Flight(_)));
        Ok(())
    }

    /// The next flight that may go to the SA.
    pub(super) fn dequeue(&mut self) -> Option<Key> {
        let has_room = self.dialogue.as_ref()?.in_flight < settings::SA_MAX_IN_FLIGHT.get();
        has_room.then(|| self.queue.pop())?
    }

    pub(super) fn request(&mut self, key: &Key, request: Mad, attempts: u32) -> Result {
        self.send(Token::Flight(*key), request, attempts)
    }

    pub(super) fn confirmer(&mut self) -> Option<&mut Confirmer> {
        self.dialogue.as_mut().map(|it| &mut it.confirmer)
    }

    /// The next flight that may go to its destination.
    pub(super) fn dequeue_confirmation(&mut self) -> Option<Key> {
        self.confirmer()?
            .has_room()
            .then(|| self.unconfirmed.pop())?
    }

    /// The next flight whose request has ended, with any reply.
    pub(super) fn next_reply(&mut self, service: &Arc<Service>) -> Option<(Key, Option<Reply>)> {
        loop {
            let dialogue = self.dialogue.as_mut()?;
            let (token, reply) = dialogue.agent.poll()?;
            dialogue.in_flight -= u32::from(matches!(token, Token::Flight(_)));
            if reply.is_some() {
                dialogue.heard();
                self.port.learn(Trait::Heard, true);
                self.set_silent(service, false);
            } else {
                stats::SA_TIMEOUTS.inc();
                dialogue.interrupted = true;
            }
            match token {
                Token::Flight(key) => return Some((key, reply)),
                Token::Chore(chore) => {
                    self.chore_done(service, chore, reply.as_ref().map(Reply::first))
                }
                Token::Farewell => self.set_subscription(service, Subscription::None),
            }
        }
    }

    fn chore_done(&mut self, service: &Arc<Service>, chore: Chore, reply: Option<&Mad>) {
        let status = reply.map(Status::of);
        match (chore, reply.filter(|_| status == Some(Status::Success))) {
            (Chore::ClassPortInfo, Some(reply)) => {
                let qos = sa::has_qos(reply);
                // A policy that has come or gone may have changed every path.
                if self.port.qos() == Some(!qos) {
                    self.port.ledger.change(service.stamp());
                    service.invalidated();
                }
                self.port.learn(Trait::QosOff, !qos);
                self.port.learn(Trait::QosOn, qos);
            }
            (Chore::Subscription, Some(_)) if !self.leaving => {
                self.set_subscription(service, Subscription::Active);
            }
            _ => {}
        }
        let Some(dialogue) = &mut self.dialogue else {
            return;
        };
        let schedule = &mut dialogue.chores[chore as usize];
        let pause = match status {
            // The timeout was the pause.
            None => 0,
            // An SA that restarts with no event has forgotten the subscription.
            Some(Status::Success) => pace::backoff(
                settings::PATH_TTL_MS.get().max(60_000).into(),
                0,
                0,
                random::u32(),
            ),
            Some(_) => pace::backoff(1000, schedule.attempts, 9, random::u32()),
        };
        *schedule = Schedule {
            due: now_ms() + pause,
            attempts: if status == Some(Status::Success) {
                0
            } else {
                schedule.attempts.saturating_add(1)
            },
        };
    }
}

impl Dialogue {
    fn heard(&mut self) {
        self.silence.answered();
        if core::mem::take(&mut self.interrupted) {
            let soon = now_ms() + u64::from(random::u32() % SPREAD_MS);
            for chore in self.chores.iter_mut().filter(|chore| chore.due != NEVER) {
                chore.due = chore.due.min(soon);
            }
        }
    }
}
