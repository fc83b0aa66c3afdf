// SPDX-License-Identifier: GPL-2.0

//! The steps by which a connection becomes a queue: a lane's first, or a further one.
//!
//! One that this end dials belongs to the session that wants it. One that a peer asks for waits in
//! its node's pending accepts, and changes no session until the peer has proved who it is.

mod outcome;
mod retry;
mod search;

use self::search::Search;

use super::{greeting::Greeting, Node};
use crate::{
    account::Account,
    msg::{
        error::failure,
        peers::Key,
        session::Session,
        transport::{self, Connection, Event, Relay, Request, Role, Target},
    },
    os::time::now_ms,
    proto::msg::{
        hello::{Hello, Terms, QUEUES},
        session::Dial,
        Error as Failure, NEVER,
    },
    rdma::{self, qp::Completion, Waker},
    stats,
};
use kernel::{prelude::*, sync::Arc};

/// For finding a path, which may mean asking a resolver and then the SA.
const ROUTE_MS: u64 = 20_000;
/// For the handshake. rdma_cm by itself would try for over a minute.
const HANDSHAKE_MS: u64 = 8_000;
/// For the peer to read why it is refused, and hang up.
const REFUSAL_MS: u64 = 1_000;
/// Before the first prod. Each later wait is as long as all before it.
const PROD_MS: u64 = 50;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Routing,
    Connecting(Hello),
    Requested(Terms),
    Proving,
    Refusing(Failure),
    /// Waiting for the dialler's first frame.
    Accepting,
}

/// What one look at a stage leads to.
enum Step {
    Wait,
    Next(Stage),
    Done,
}

/// Why this end dials.
pub(super) struct Purpose {
    pub(super) session: Arc<Session>,
    pub(super) dial: Dial,
    pub(super) target: Target,
    /// No channel waits for it, and it is likely to fail.
    pub(super) is_speculative: bool,
}

impl Purpose {
    fn role(&self) -> Role {
        match self.dial {
            Dial::Queue(id, ..) => Role::Further(id.number),
            dial => Role::First {
                is_extra: dial != Dial::Anywhere && self.session.status().lanes_up > 0,
                is_only: false,
            },
        }
    }
}

pub(super) struct Setup {
    node: Arc<Node>,
    pub(super) relay: Arc<Relay>,
    purpose: Option<Purpose>,
    /// The queue's number in its lane.
    number: u8,
    stage: Stage,
    deadline: u64,
    /// Each of these three leads to the last.
    request: Option<Request>,
    route: Option<transport::Dial>,
    connection: Option<Connection>,
    greeting: Option<KBox<Greeting>>,
    /// While a dialler on iWARP awaits its first answer: when to prod, and how long it has waited.
    prod: Option<(u64, u64)>,
    /// For a dial to a client's destination.
    search: Option<Search>,
    /// The code of the largest MTU to dial with, and of one that is worth another attempt.
    mtu: u8,
    smaller_mtu: Option<u8>,
    /// A proof has been lost once, which may have been chance.
    has_lost_proof: bool,
    /// When a dialler sent its proof.
    proved_at: Option<u64>,
    /// It has failed, and counts among [`Node::unfreed_dials`].
    is_reported: bool,
}

impl Setup {
    pub(super) fn new(node: Arc<Node>, relay: Arc<Relay>) -> Self {
        Self {
            node,
            relay,
            purpose: None,
            number: 0,
            stage: Stage::Routing,
            deadline: now_ms() + ROUTE_MS,
            request: None,
            route: None,
            connection: None,
            greeting: None,
            prod: None,
            search: None,
            mtu: u8::MAX,
            smaller_mtu: None,
            has_lost_proof: false,
            proved_at: None,
            is_reported: false,
        }
    }

    pub(super) fn account(&self) -> &Arc<Account> {
        &self.node.account
    }

    pub(super) fn dial(&mut self, purpose: Purpose) {
        if let Dial::Queue(id, ..) = purpose.dial {
            self.number = id.number;
        }
        self.search = (purpose.dial == Dial::Anywhere).then(|| Search::new(now_ms()));
        self.purpose = Some(purpose);
    }

    pub(super) fn accept(&mut self, request: Request, terms: Terms) {
        (self.request, self.stage) = (Some(request), Stage::Requested(terms));
        (self.number, self.deadline) = (terms.peer.queue, now_ms() + HANDSHAKE_MS);
    }

    /// Goes as far as it can. Returns how many milliseconds to wait at most, unless it is done.
    pub(super) fn advance(&mut self, connector: &Waker) -> Result<Option<u64>, Failure> {
        // A channel that has come since is better served by a dial that is not in the background.
        let is_wanted = |it: &Purpose| {
            it.session.with(|machine| {
                let is_outrun = it.is_speculative && !machine.is_speculative(it.dial);
                machine.wants_dial(it.dial) && !(is_outrun && self.stage == Stage::Routing)
            })
        };
        if self.node.is_stopping() || !self.purpose.as_ref().is_none_or(is_wanted) {
            return Err(Failure::Cancelled);
        }
        loop {
            let (step, now) = (self.step(), now_ms());
            let is_unanswered = matches!(self.stage, Stage::Routing | Stage::Connecting(_));
            let patience = self
                .search
                .as_ref()
                .filter(|_| is_unanswered)
                .map_or(NEVER, |it| it.deadline(now));
            match step {
                Ok(Step::Next(stage)) => self.stage = stage,
                Ok(Step::Done) => return self.join(connector).map(|()| None),
                Ok(Step::Wait) if now >= self.deadline => self.retry(Some(Failure::TimedOut))?,
                Ok(Step::Wait) if now >= patience => self.retry(None)?,
                Ok(Step::Wait) => {
                    return Ok(Some(self.prod(now).min(self.deadline).min(patience) - now))
                }
                Err(why) => self.retry(Some(why))?,
            }
        }
    }

    /// siw accepts before it listens to its socket, and then overlooks the first message until more
    /// data comes. Returns when to prod next.
    fn prod(&mut self, now: u64) -> u64 {
        let (Some((due, waited)), Some(connection)) = (&mut self.prod, &mut self.connection) else {
            return NEVER;
        };
        if now >= *due {
            connection.qp.prod();
            (*due, *waited) = (now + *waited, 2 * *waited);
        }
        *due
    }

    fn step(&mut self) -> Result<Step, Failure> {
        match self.stage {
            Stage::Routing => self.find_route(),
            Stage::Connecting(own) => self.await_answer(own),
            Stage::Requested(terms) => self.answer(terms),
            Stage::Proving => self.await_proof(),
            Stage::Refusing(why) => self.await_hang_up().map_err(|_| why),
            Stage::Accepting => Ok(if self.has_frame()? {
                Step::Done
            } else {
                Step::Wait
            }),
        }
    }

    fn start_route(&self, purpose: &Purpose) -> Result<transport::Dial> {
        let node = &self.node;
        let (target, position) = self
            .search
            .as_ref()
            .map_or((purpose.target.clone(), 0), |it| {
                it.current(&purpose.target)
            });
        let mut route = transport::Dial::new(&node.shared.paths, &node.net, &target, &self.relay);
        route.choose(position);
        route.limit_mtu(self.mtu);
        if purpose.is_speculative {
            route.keep_in_background();
        }
        route.prefer_partitions(&node.shared.policy.lock().partitions)?;
        match purpose.dial {
            Dial::Anywhere => {
                let ports = node.ports.lock();
                let mut spares = ports
                    .usable_gids()
                    .filter(|_| node.addrs.is_empty() && target.source.is_zero());
                spares.try_for_each(|gid| route.add_spare_source(gid))?;
                route.start_from_any(&node.addrs)
            }
            Dial::Between(pair, _) => {
                let ports = node.ports.lock();
                let port = ports.find(&pair.own).ok_or(ENODEV)?;
                route.start_from(
                    (!ports.is_shared(&port)).then_some((port.device, port.number)),
                    pair.own.address,
                )
            }
            Dial::Queue(id, ..) => {
                let ends = purpose.session.lane_ends(id.lane.into()).ok_or(ECANCELED)?;
                route.limit_mtu(self.mtu.min(ends.mtu));
                route.start_from(Some((ends.device, ends.port)), ends.source)
            }
        }?;
        Ok(route)
    }

    fn find_route(&mut self) -> Result<Step, Failure> {
        let (node, purpose) = (&self.node, self.purpose.as_ref().ok_or(Failure::Cancelled)?);
        if self.route.is_none() {
            self.route = Some(self.start_route(purpose).map_err(failure)?);
        }
        let route = self.route.as_mut().ok_or(Failure::Cancelled)?;
        let polled = route.poll(&node.budget, purpose.role(), |end| node.may_use(end));
        if let Some(search) = self.search.as_mut().filter(|it| !it.knows_addresses()) {
            let Target { dest, source, .. } = &purpose.target;
            let addresses = dest
                .address()
                .map(|_| (dest.clone(), 1))
                .or_else(|| route.addresses());
            // A session that has met its peer knows that peer's ports by itself.
            let recalls = purpose.session.peer().is_none()
                && purpose.session.has_opening()
                && source.is_zero();
            if let Some((first, count)) = addresses {
                search.learn(node, first, count, recalls, now_ms());
            }
        }
        let Some(connection) = polled.map_err(failure)? else {
            return Ok(Step::Wait);
        };
        let connection = self.connection.insert(connection);
        self.route = None;
        node.shared
            .policy
            .lock()
            .check_origin(&connection.ends.origin)?;
        let epoch = match purpose.dial {
            Dial::Queue(_, lane_name, _) => lane_name as u32,
            _ => 0,
        };
        let own = node.hello(connection, purpose.session.class, epoch, self.number);
        connection.qp.establish(&own.encode()).map_err(lost)?;
        self.deadline = now_ms() + HANDSHAKE_MS;
        Ok(Step::Next(Stage::Connecting(own)))
    }

    fn await_answer(&mut self, own: Hello) -> Result<Step, Failure> {
        let connection = self.connection.as_mut().ok_or(Failure::Cancelled)?;
        let terms = match connection.control.event() {
            None => return Ok(Step::Wait),
            Some(Event::Established(data)) => {
                connection.qp.meet(&data);
                Terms::settle(own.versions, &data)?
            }
            Some(Event::Rejected(data)) if data.iter().all(|&byte| byte == 0) => {
                return Err(Failure::Unexplained);
            }
            Some(Event::Rejected(data)) => {
                let refusal = Terms::settle(own.versions, &data).err();
                self.smaller_mtu = Hello::mtu_in(&data).filter(|_| refusal == Some(Failure::Mtu));
                return Err(refusal.unwrap_or(Failure::Protocol));
            }
            Some(Event::Down(error)) => return Err(lost(error)),
        };
        if (terms.peer.class, terms.peer.queue) != (own.class, own.queue) {
            return Err(Failure::Protocol);
        }
        if self
            .search
            .as_ref()
            .is_some_and(|it| !it.accepts(&terms.peer))
        {
            return Err(Failure::Moved);
        }
        let greeting = Greeting::new(&self.node, &connection.ends, own, terms, true)?;
        let is_iwarp = connection.ends.transport == rdma::Transport::Iwarp;
        self.prod = is_iwarp.then(|| (now_ms() + PROD_MS, PROD_MS));
        self.greeting
            .insert(greeting)
            .challenge(&mut connection.qp)?;
        Ok(Step::Next(Stage::Proving))
    }

    /// What a peer's request is for, and the epoch with which to answer it.
    fn role_of(&self, terms: &Terms) -> Result<(Role, u32), Failure> {
        let session = self
            .node
            .peers
            .lock()
            .find(Key::new(&self.node, terms, false));
        if self.number != 0 {
            // A further queue is large. Only who has seen a lane's handshake knows that lane's name.
            let lane =
                session.and_then(|it| it.with(|machine| machine.lane_named(terms.peer.epoch)));
            return lane
                .map(|_| (Role::Further(self.number), 0))
                .ok_or(Failure::Reset);
        }
        let known = session.map(|it| it.with(|it| (it.status().lanes_up > 0, it.next_epoch())));
        let (is_extra, epoch) = known.unwrap_or((false, 1));
        let is_only = terms.peer.features & QUEUES == 0;
        Ok((Role::First { is_extra, is_only }, epoch))
    }

    fn answer(&mut self, terms: Terms) -> Result<Step, Failure> {
        let (node, request) = (&self.node, self.request.as_ref().ok_or(Failure::Cancelled)?);
        let (role, epoch) = self.role_of(&terms)?;
        let connection = Connection::from_request(request, &node.budget, role, &self.relay);
        let connection = self.connection.insert(connection.map_err(failure)?);
        let own = node.hello(connection, terms.peer.class, epoch, self.number);
        self.greeting = Some(Greeting::new(node, &connection.ends, own, terms, false)?);
        // After this call the request cannot be refused any more, even if the call fails.
        self.request = None;
        connection.qp.establish(&own.encode()).map_err(lost)?;
        Ok(Step::Next(Stage::Proving))
    }

    /// Whether the receiver has a frame in hand. That counts even if the peer has hung up since.
    fn has_frame(&mut self) -> Result<bool, Failure> {
        let Connection { qp, control, .. } = self.connection.as_mut().ok_or(Failure::Cancelled)?;
        loop {
            match qp.receiver.poll().map_err(|fault| lost(fault.error))? {
                Some(Completion::Frame { .. }) => return Ok(true),
                Some(Completion::Sent(id)) => _ = qp.sender.complete(id),
                None if qp.receiver.arm() => {}
                None => break,
            }
        }
        while let Some(event) = control.event() {
            if !matches!(event, Event::Established(_)) {
                return Err(Failure::Reset);
            }
        }
        Ok(false)
    }

    /// A peer that goes on sending has not understood, and gets no more time.
    fn await_hang_up(&mut self) -> Result<Step, Failure> {
        (!self.has_frame()?)
            .then_some(Step::Wait)
            .ok_or(Failure::Reset)
    }

    fn await_proof(&mut self) -> Result<Step, Failure> {
        if !self.has_frame().map_err(|why| self.blame_mtu(why))? {
            return Ok(Step::Wait);
        }
        self.prod = None;
        let (Some(Connection { qp, ends, .. }), Some(greeting)) =
            (&mut self.connection, &mut self.greeting)
        else {
            return Err(Failure::Cancelled);
        };
        let (node, proving) = (&self.node, Step::Next(Stage::Proving));
        let heard = greeting.hear(node, ends, qp.receiver.frame());
        qp.receiver.repost().map_err(lost)?;
        let handshake = &greeting.handshake;
        if handshake.dialled {
            return match heard? {
                true => Ok(Step::Done),
                false => {
                    self.proved_at = Some(now_ms());
                    greeting.prove(node, qp).and(Ok(proving))
                }
            };
        }
        let session = node
            .peers
            .lock()
            .find(Key::new(node, &handshake.terms, false));
        let is_disabled =
            |it: Arc<Session>| it.with(|machine| machine.is_disabled(&handshake.pair));
        let why = match heard {
            Ok(false) => return greeting.challenge(qp).and(Ok(proving)),
            Ok(true) if session.is_some_and(is_disabled) => Failure::Disabled,
            Ok(true) => {
                return greeting
                    .prove(node, qp)
                    .and(Ok(Step::Next(Stage::Accepting)))
            }
            Err(why) => why,
        };
        node.account.inc(stats::LANES_REFUSED);
        self.deadline = now_ms() + REFUSAL_MS;
        Greeting::refuse(qp, why).and(Ok(Step::Next(Stage::Refusing(why))))
    }
}

/// The failure of a connection that had a path. Only a refusal says that trying again is no use.
fn lost(error: Error) -> Failure {
    match error {
        _ if error == ECONNREFUSED => Failure::NoNode,
        _ if error == ETIMEDOUT => Failure::TimedOut,
        _ => Failure::Reset,
    }
}
