// SPDX-License-Identifier: GPL-2.0

//! The engine's side of a port: its MAD agents, and its standing with the SA.

use super::{
    confirmer::Confirmer, overdue::Overdue, subscription::Subscriptions, Alarm, NEVER, RETRY_MS,
};
use crate::{
    os::{fair_queue::FairQueue, fifo::Fifo, net::NetId, random, time::now_ms},
    path::{port::Trait, Event, EventKind, PortView, Service},
    proto::path::{
        key::{Key, Kind},
        life,
        notices::{self, TRAPS},
        pace::{self, Budget, Silence},
        sa::{self, Mad, Status},
    },
    rdma::{
        mad::{Reply, RequestAgent},
        Wire,
    },
    settings, stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// The requests that the station makes for itself: one for each trap, and then the ClassPortInfo.
const CHORES: usize = TRAPS.len() + 1;
const CLASS_PORT_INFO: usize = TRAPS.len();

#[derive(Clone, Copy)]
enum Token {
    Flight(Key),
    Chore(usize),
    /// The end of the subscription to a trap.
    Farewell(usize),
}

#[derive(Clone, Copy)]
struct Schedule {
    due: u64,
    is_out: bool,
    attempts: u32,
}

/// The talk with one SA. It ends when the port goes down or the SM changes.
struct Dialogue {
    agent: RequestAgent<Token>,
    confirmer: Confirmer,
    /// Requests for flights.
    in_flight: u32,
    chores: [Schedule; CHORES],
    silence: Silence,
    /// A request has timed out, so the SA may have restarted unannounced.
    interrupted: bool,
}

pub(super) struct Station {
    pub(super) port: PortView,
    /// How many of the port's subnet changes the dialogue has taken in.
    pub(super) subnet_changes: u32,
    dialogue: Option<Dialogue>,
    subscriptions: Subscriptions,
    /// The time over which nodes spread their first requests to a new SA. 0 before the first.
    spread_ms: u32,
    /// The module is being unloaded.
    pub(super) is_leaving: bool,
    queue: FairQueue<Key>,
    /// Flights that wait for room in the confirmer.
    unconfirmed: Fifo<Key>,
    /// For every request that nobody waits for.
    pub(super) budget: Budget,
    /// The latest path that a stock ULP has asked for again, and that the budget has yet to pay for.
    pub(super) recheck: Option<Key>,
    /// Hot entries to renew, the first last.
    pub(super) renewals: KVec<Key>,
    /// When they may next be renewed by a table.
    pub(super) next_table: u64,
    pub(super) overdue: Overdue,
    /// What the budget last paid for.
    pub(super) last_was_hot: bool,
    /// The paths in each table that has been fetched.
    table_sizes: KVec<(Key, u32)>,
}

impl Station {
    pub(super) fn new(port: PortView) -> Self {
        Self {
            port,
            subnet_changes: 0,
            dialogue: None,
            subscriptions: Subscriptions::default(),
            spread_ms: 0,
            is_leaving: false,
            queue: FairQueue::default(),
            unconfirmed: Fifo::default(),
            budget: Budget::default(),
            recheck: None,
            renewals: KVec::new(),
            next_table: 0,
            overdue: Overdue::default(),
            last_was_hot: false,
            table_sizes: KVec::new(),
        }
    }

    pub(super) fn has_sa(&self) -> bool {
        self.port.wire == Wire::InfiniBand && self.port.state.active
    }

    /// `None` if there is no SA.
    pub(super) fn enqueue(&mut self, asker: NetId, key: &Key) -> Option<Result> {
        self.has_sa().then(|| match key.kind {
            Kind::Confirmation => self.unconfirmed.push(*key),
            _ => self.queue.push(asker, *key),
        })
    }

    /// The SA has given a path to this LID.
    pub(super) fn see_lid(&mut self, lid: u16) {
        let highest = &mut self.subscriptions.highest_lid;
        *highest = (lid >> self.port.state.lmc.min(7)).max(*highest);
        if self.dialogue.is_some() {
            self.spread_ms = self.spread_ms.max(notices::spread_ms(*highest));
        }
    }

    pub(super) fn size_of(&self, table: &Key) -> Option<u32> {
        self.table_sizes
            .iter()
            .find(|(known, _)| known == table)
            .map(|&(_, size)| size)
    }

    /// A table has come. Unless it `was_awaited`, the budget pays for the rest of its cost.
    pub(super) fn see_table(&mut self, table: &Key, size: u32, was_awaited: bool) {
        self.table_sizes.retain(|(known, _)| known != table);
        // Without its size, a table only seems dearer.
        let _ = self.table_sizes.push((*table, size), GFP_KERNEL);
        if !was_awaited {
            self.overdraw(life::table_cost(Some(size)) - 1);
        }
    }

    fn overdraw(&mut self, requests: u32) {
        self.budget
            .overdraw(requests, settings::PATH_REFRESH_PER_MINUTE.get(), now_ms());
    }

    /// Cancels every request, and forgets the queues.
    pub(super) fn hang_up(&mut self, service: &Arc<Service>) {
        (self.dialogue, self.queue, self.unconfirmed) = Default::default();
        self.port.learn(Trait::Heard, false);
        self.set_silent(service, false);
        self.subscriptions.start_afresh();
        self.subscriptions.publish(service, &self.port, false);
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
        let limit = settings::SA_MAX_IN_FLIGHT.maximum as usize + CHORES;
        let device = self.port.device.registered().ok_or(ENODEV)?;
        let address = self.port.state.sa;
        let agent = RequestAgent::new(&device, self.port.number, true, limit, service.clone())?;
        let confirmer = Confirmer::new(&device, self.port.number, service.clone())?;
        drop(device);
        self.port.sm_lid.store(address.lid.into(), Relaxed);
        let mut due = now_ms();
        if self.spread_ms != 0 {
            self.budget
                .exhaust(settings::PATH_REFRESH_PER_MINUTE.get(), due);
            due += u64::from(random::u32() % self.spread_ms);
        }
        self.dialogue = Some(Dialogue {
            agent,
            confirmer,
            in_flight: 0,
            chores: [Schedule {
                due,
                is_out: false,
                attempts: 0,
            }; CHORES],
            silence: Silence::default(),
            interrupted: false,
        });
        self.see_lid(self.port.state.lid.max(address.lid));
        self.subscriptions.review(service, false);
        Ok(())
    }

    /// Keeps the dialogue going.
    pub(super) fn attend(&mut self, service: &Arc<Service>, alarm: &mut Alarm) {
        let now = now_ms();
        if !self.has_sa() || (self.is_leaving && self.dialogue.is_none()) {
            return;
        }
        if self.dialogue.is_none() && self.open_dialogue(service).is_err() {
            return alarm.set(now + RETRY_MS);
        }
        let changed = self.subscriptions.review(service, self.is_leaving);
        for chore in 0..CHORES {
            let Some(mut schedule) = self
                .dialogue
                .as_ref()
                .map(|it| it.chores[chore])
                .filter(|it| !it.is_out)
            else {
                continue;
            };
            if schedule.due <= now || changed & (1 << chore) != 0 {
                (schedule.is_out, schedule.due) =
                    match self.do_chore(service, chore, schedule.attempts) {
                        Ok(is_out) => (is_out, NEVER),
                        Err(pause) => (false, now + pause),
                    };
            }
            alarm.set(schedule.due);
            if let Some(dialogue) = &mut self.dialogue {
                dialogue.chores[chore] = schedule;
            }
        }
        self.subscriptions.publish(service, &self.port, true);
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
            dialogue.chores[CLASS_PORT_INFO].due = 0;
            self.set_silent(service, true);
        }
        if is_away && self.port.learn(Trait::Away, true) {
            service.spread_news();
        }
    }

    /// Returns whether there was anything to send. On failure, tells how long to wait.
    fn do_chore(
        &mut self,
        service: &Arc<Service>,
        chore: usize,
        attempts: u32,
    ) -> Result<bool, u64> {
        let request = match chore {
            CLASS_PORT_INFO => (!self.is_leaving).then(sa::class_port_info_request),
            _ => self.subscriptions.request(service, &self.port, chore)?,
        };
        let Some(request) = request else {
            return Ok(false);
        };
        let token = match chore == CLASS_PORT_INFO || self.subscriptions.wants(chore) {
            true => Token::Chore(chore),
            false => Token::Farewell(chore),
        };
        self.send(token, request, attempts).map_err(|_| RETRY_MS)?;
        // Repeats have a pace of their own, and must not run up a debt while the SA is away.
        self.overdraw((attempts == 0).into());
        Ok(true)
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
                dialogue.heard(self.spread_ms);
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
                Token::Farewell(chore) => {
                    self.subscriptions.end(chore);
                    // The trap may be wanted again by now.
                    self.reschedule(chore, 0, true);
                }
            }
        }
    }

    fn chore_done(&mut self, service: &Arc<Service>, chore: usize, reply: Option<&Mad>) {
        let status = reply.map(Status::of);
        match (chore, reply.filter(|_| status == Some(Status::Success))) {
            (CLASS_PORT_INFO, Some(reply)) => {
                let qos = sa::has_qos(reply);
                // A policy that has come or gone may have changed every path.
                if self.port.qos() == Some(!qos) {
                    self.port.ledger.change(service.stamp());
                    service.invalidated();
                }
                self.port.learn(Trait::QosOff, !qos);
                self.port.learn(Trait::QosOn, qos);
            }
            (_, Some(_)) => self.subscriptions.accept(chore),
            _ => {}
        }
        let attempts = self
            .dialogue
            .as_ref()
            .map_or(0, |it| it.chores[chore].attempts);
        let pause = match status {
            _ if chore != CLASS_PORT_INFO && !self.subscriptions.wants(chore) => 0,
            // The timeout was the pause.
            None => 0,
            // An SA that restarts with no event has forgotten the subscription.
            Some(Status::Success) => pace::backoff(
                settings::PATH_TTL_MS.get().max(60_000).into(),
                0,
                0,
                random::u32(),
            ),
            Some(_) => pace::backoff(1000, attempts, 9, random::u32()),
        };
        self.reschedule(chore, pause, status == Some(Status::Success));
    }

    fn reschedule(&mut self, chore: usize, pause: u64, has_succeeded: bool) {
        if let Some(schedule) = self.dialogue.as_mut().map(|it| &mut it.chores[chore]) {
            let attempts = if has_succeeded {
                0
            } else {
                schedule.attempts.saturating_add(1)
            };
            *schedule = Schedule {
                due: now_ms() + pause,
                is_out: false,
                attempts,
            };
        }
    }
}

impl Dialogue {
    fn heard(&mut self, spread_ms: u32) {
        self.silence.answered();
        if core::mem::take(&mut self.interrupted) {
            let soon = now_ms() + u64::from(random::u32().checked_rem(spread_ms).unwrap_or(0));
            for chore in &mut self.chores {
                chore.due = chore.due.min(soon);
            }
        }
    }
}
