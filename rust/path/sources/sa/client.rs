// SPDX-License-Identifier: GPL-2.0

//! One InfiniBand port's client of the subnet administrator.

use super::{confirmer::Confirmer, subscriptions::Subscriptions};
use crate::{
    events::EventKind,
    os::{fair_queue::FairQueue, fifo::Fifo, net::NetId, random, time::now_ms},
    path::{
        cache::{PortView, SaFlag},
        context::Context,
        pending::{Deadline, Refresher, NEVER, RETRY_MS},
    },
    proto::{
        backoff,
        path::{
            key::{Key, Kind},
            notices::{self, TRAPS},
            sa::{self, Mad, Status},
            sa_load::SaSilence,
        },
    },
    rdma::mad::{MadReply, RequestAgent},
    settings, stats,
};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// The number of requests that a client repeats for its own sake. They are named by index: first
/// one subscription for each of [`TRAPS`], and then the request for the SA's ClassPortInfo, which
/// tells whether the SA has a QoS policy and whether a silent SA is back.
const OWN_REQUESTS: usize = TRAPS.len() + 1;
const CLASS_PORT_INFO: usize = TRAPS.len();

/// What a request to the SA is for. The MAD agent gives this back with the reply.
#[derive(Clone, Copy)]
pub(super) enum SaRequest {
    Fetch(Key),
    /// The client's own request with this index.
    Own(usize),
    /// Ends the subscription to the trap with this index.
    Unsubscribe(usize),
}

/// The state of one of the client's own requests.
#[derive(Clone, Copy)]
struct OwnRequest {
    due: u64,
    is_outstanding: bool,
    failures: u32,
}

/// The MAD agents, and all that is outstanding on them. They last for as long as the port is active
/// under one SM. Dropping them cancels every request.
struct Agents {
    sa: RequestAgent<SaRequest>,
    confirmer: Confirmer,
    outstanding_fetches: u32,
    own: [OwnRequest; OWN_REQUESTS],
    silence: SaSilence,
    /// A request has timed out since the last reply, so the SA may have restarted with no event.
    has_timed_out: bool,
}

/// There is one for each InfiniBand port, under the engine's mutex. Replies wake the engine.
pub(crate) struct SaClient {
    /// The port as last read, which may be newer than the published view.
    pub(super) port: PortView,
    agents: Option<Agents>,
    /// Fetches that wait for one of the `sa_max_in_flight` requests.
    queue: FairQueue<Key>,
    /// Fetches that wait for room in the confirmer.
    confirmation_queue: Fifo<Key>,
    subscriptions: Subscriptions,
    /// The time over which the nodes of a fabric spread their first requests to a new SA. It grows
    /// with the fabric's size. It is 0 until the port has had its first SA, which is asked at once.
    spread_ms: u32,
    is_unloading: bool,
}

impl SaClient {
    pub(super) fn new(port: PortView) -> Self {
        Self {
            port,
            agents: None,
            queue: FairQueue::default(),
            confirmation_queue: Fifo::default(),
            subscriptions: Subscriptions::default(),
            spread_ms: 0,
            is_unloading: false,
        }
    }

    pub(crate) fn enqueue(&mut self, payer: NetId, key: &Key) -> Result {
        match key.kind {
            Kind::Confirmation => self.confirmation_queue.push(*key),
            _ => self.queue.push(payer, *key),
        }
    }

    /// The next fetch that may be sent to the SA.
    pub(super) fn next_request(&mut self) -> Option<Key> {
        let has_room = self.agents.as_ref()?.outstanding_fetches < settings::SA_MAX_IN_FLIGHT.get();
        has_room.then(|| self.queue.pop())?
    }

    /// The next fetch that may be sent to its destination.
    pub(super) fn next_confirmation(&mut self) -> Option<Key> {
        let has_room = self.confirmer()?.has_room();
        has_room.then(|| self.confirmation_queue.pop())?
    }

    pub(super) fn confirmer(&mut self) -> Option<&mut Confirmer> {
        self.agents.as_mut().map(|agents| &mut agents.confirmer)
    }

    /// Learns of the fabric's size from a LID that is in use.
    pub(super) fn note_lid(&mut self, lid: u16) {
        let highest = &mut self.subscriptions.highest_lid;
        // With an LMC, each port has several LIDs.
        *highest = (lid >> self.port.state.lmc.min(7)).max(*highest);
        if self.agents.is_some() {
            self.spread_ms = self.spread_ms.max(notices::spread_ms(*highest));
        }
    }

    /// Cancels every request and empties the queues, because the port has lost its SA or has a new
    /// one.
    pub(super) fn reset(&mut self, cx: &Context) {
        self.agents = None;
        self.queue = FairQueue::default();
        self.confirmation_queue = Fifo::default();
        self.port.assign(SaFlag::HasReplied, false);
        self.set_silent(cx, false);
        self.subscriptions.reset();
        self.subscriptions.publish(cx, &self.port, false);
    }

    pub(super) fn unsubscribe(&mut self) {
        self.is_unloading = true;
    }

    fn set_silent(&self, cx: &Context, is_silent: bool) {
        self.port.assign(SaFlag::Away, false);
        if self.port.assign(SaFlag::Silent, is_silent) {
            // Which stale paths may be served depends on the flag.
            cx.report_everything();
            let kind = if is_silent {
                EventKind::SaSilent
            } else {
                EventKind::SaAnswering
            };
            cx.publish(self.port.event(kind));
        }
    }

    /// Notices that the SA has stopped answering, and then has the SA asked whether it is back.
    pub(super) fn check_silence(&mut self, cx: &Context, next_run: &mut Deadline) {
        let Some(agents) = &mut self.agents else {
            return;
        };
        let now = now_ms();
        let mut has_come = |time: Option<u64>| match time {
            Some(time) if time > now => {
                next_run.lower_to(time);
                false
            }
            time => time.is_some(),
        };
        let is_silent = has_come(agents.silence.silent_from());
        let is_away = has_come(agents.silence.away_from());
        if is_silent && !self.port.is_sa_silent() {
            agents.own[CLASS_PORT_INFO].due = 0;
            self.set_silent(cx, true);
        }
        if is_away && self.port.assign(SaFlag::Away, true) {
            cx.report_everything();
        }
    }

    fn register_agents(&mut self, cx: &Context, refresher: &mut Refresher) -> Result {
        let capacity = settings::SA_MAX_IN_FLIGHT.maximum as usize + OWN_REQUESTS;
        let device = self.port.device.registered().ok_or(ENODEV)?;
        let sa = RequestAgent::new(&device, self.port.number, true, capacity, cx.engine.clone())?;
        let confirmer = Confirmer::new(&device, self.port.number, cx.engine.clone())?;
        drop(device);
        let sm_lid = self.port.state.sa.lid;
        self.port.sm_lid.store(sm_lid.into(), Relaxed);
        let mut due = now_ms();
        // Every node of the fabric sees a change of SM at the same moment.
        if self.spread_ms != 0 {
            if let Some(queue) = refresher.queue(self.port.serial) {
                queue.exhaust_budget();
            }
            due += u64::from(random::u32() % self.spread_ms);
        }
        self.agents = Some(Agents {
            sa,
            confirmer,
            outstanding_fetches: 0,
            own: [OwnRequest {
                due,
                is_outstanding: false,
                failures: 0,
            }; OWN_REQUESTS],
            silence: SaSilence::default(),
            has_timed_out: false,
        });
        self.note_lid(self.port.state.lid.max(sm_lid));
        // The first decision must not count as a change, which would be sent with no delay.
        self.subscriptions.review(cx, false);
        Ok(())
    }

    /// Registers the MAD agents if the port has an SA, and sends the client's own requests that are
    /// due.
    pub(super) fn send_own_requests(
        &mut self,
        cx: &Context,
        refresher: &mut Refresher,
        next_run: &mut Deadline,
    ) {
        let now = now_ms();
        if !self.port.has_sa() || (self.is_unloading && self.agents.is_none()) {
            return;
        }
        if self.agents.is_none() && self.register_agents(cx, refresher).is_err() {
            return next_run.retry_soon();
        }
        let changed_traps = self.subscriptions.review(cx, self.is_unloading);
        for index in 0..OWN_REQUESTS {
            let own = self.agents.as_ref().map(|agents| agents.own[index]);
            let Some(mut own) = own.filter(|own| !own.is_outstanding) else {
                continue;
            };
            if own.due <= now || changed_traps & (1 << index) != 0 {
                let sent = self.send_own(cx, index, own.failures);
                own.is_outstanding = sent == Ok(true);
                own.due = sent.err().map_or(NEVER, |pause_ms| now + pause_ms);
                // Retries have their own back-off, and must not run up a debt while the SA is away.
                if own.is_outstanding && own.failures == 0 {
                    if let Some(queue) = refresher.queue(self.port.serial) {
                        queue.charge(1);
                    }
                }
            }
            next_run.lower_to(own.due);
            if let Some(agents) = &mut self.agents {
                agents.own[index] = own;
            }
        }
        self.subscriptions.publish(cx, &self.port, true);
    }

    /// Returns whether there was anything to send, or on failure how many milliseconds to wait.
    fn send_own(&mut self, cx: &Context, index: usize, failures: u32) -> Result<bool, u64> {
        let mad = match index {
            CLASS_PORT_INFO => (!self.is_unloading).then(sa::class_port_info_request),
            trap => self.subscriptions.request(cx, &self.port, trap)?,
        };
        let Some(mad) = mad else {
            return Ok(false);
        };
        let request = if index == CLASS_PORT_INFO || self.subscriptions.wants(index) {
            SaRequest::Own(index)
        } else {
            SaRequest::Unsubscribe(index)
        };
        self.send(request, mad, failures).map_err(|_| RETRY_MS)?;
        Ok(true)
    }

    pub(super) fn send(&mut self, request: SaRequest, mad: Mad, failures: u32) -> Result {
        /// The SA has to work out a whole table before it sends any of it.
        const TABLE_FACTOR: u64 = 8;
        let agents = self.agents.as_mut().ok_or(ENETDOWN)?;
        let is_table = matches!(request, SaRequest::Fetch(key) if key.kind == Kind::Table);
        let first_ms =
            u64::from(settings::SA_TIMEOUT_MS.get()) * if is_table { TABLE_FACTOR } else { 1 };
        let delay_ms = backoff::delay_ms(first_ms, failures, 8 * first_ms);
        let timeout_ms = backoff::with_jitter(delay_ms, random::u32()) as u32;
        agents
            .sa
            .ask_sa(self.port.state.sa, mad, timeout_ms, request)?;
        stats::SA_REQUESTS.inc();
        // A slow table does not make the SA silent.
        if !is_table {
            agents.silence.on_request(now_ms());
        }
        agents.outstanding_fetches += u32::from(matches!(request, SaRequest::Fetch(_)));
        Ok(())
    }

    /// The next fetch whose request has ended, with the reply unless it has timed out. Replies to
    /// the client's own requests are handled on the way.
    pub(super) fn next_reply(&mut self, cx: &Context) -> Option<(Key, Option<MadReply>)> {
        loop {
            let agents = self.agents.as_mut()?;
            let (request, reply) = agents.sa.poll()?;
            agents.outstanding_fetches -= u32::from(matches!(request, SaRequest::Fetch(_)));
            if reply.is_some() {
                agents.on_reply(self.spread_ms);
                self.port.assign(SaFlag::HasReplied, true);
                self.set_silent(cx, false);
            } else {
                stats::SA_TIMEOUTS.inc();
                agents.has_timed_out = true;
            }
            match request {
                SaRequest::Fetch(key) => return Some((key, reply)),
                SaRequest::Own(index) => {
                    self.handle_own_reply(cx, index, reply.as_ref().map(MadReply::first))
                }
                SaRequest::Unsubscribe(trap) => {
                    self.subscriptions.on_unsubscribed(trap);
                    // The trap may be wanted again by now.
                    self.reschedule(trap, 0, 0);
                }
            }
        }
    }

    fn handle_own_reply(&mut self, cx: &Context, index: usize, reply: Option<&Mad>) {
        let status = reply.map(Status::of);
        let has_succeeded = status == Some(Status::Success);
        match (index, reply.filter(|_| has_succeeded)) {
            (CLASS_PORT_INFO, Some(reply)) => self.set_qos(cx, sa::has_qos(reply)),
            (trap, Some(_)) => self.subscriptions.on_accepted(trap),
            (_, None) => {}
        }
        let agents = self.agents.as_ref();
        let failures = agents.map_or(0, |agents| agents.own[index].failures);
        let pause_ms = match status {
            // The subscription has to be ended, now that the request for it is over.
            _ if index != CLASS_PORT_INFO && !self.subscriptions.wants(index) => 0,
            // The timeout was the pause.
            None => 0,
            // An SA that restarts with no event forgets subscriptions, so each is renewed now and
            // then.
            Some(Status::Success) => settings::PATH_TTL_MS.get().max(60_000).into(),
            Some(_) => backoff::delay_ms(1000, failures, 512_000),
        };
        let failures = if has_succeeded {
            0
        } else {
            failures.saturating_add(1)
        };
        let pause_ms = backoff::with_jitter(pause_ms, random::u32());
        self.reschedule(index, pause_ms, failures);
    }

    fn set_qos(&self, cx: &Context, has_qos: bool) {
        // A policy that has come or gone may have changed every path.
        if self.port.qos() == Some(!has_qos) {
            self.port.invalidations.port_changed(cx.cache.stamp());
            cx.report_all_invalidated();
        }
        self.port.assign(SaFlag::QosOff, !has_qos);
        self.port.assign(SaFlag::QosOn, has_qos);
    }

    fn reschedule(&mut self, index: usize, pause_ms: u64, failures: u32) {
        if let Some(agents) = &mut self.agents {
            agents.own[index] = OwnRequest {
                due: now_ms() + pause_ms,
                is_outstanding: false,
                failures,
            };
        }
    }
}

impl Agents {
    fn on_reply(&mut self, spread_ms: u32) {
        self.silence.on_reply();
        // The SA is back after a gap, and may have forgotten the subscriptions.
        if core::mem::take(&mut self.has_timed_out) {
            let soon = now_ms() + u64::from(random::u32().checked_rem(spread_ms).unwrap_or(0));
            for own in &mut self.own {
                own.due = own.due.min(soon);
            }
        }
    }
}
