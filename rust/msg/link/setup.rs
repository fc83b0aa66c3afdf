// SPDX-License-Identifier: GPL-2.0

//! The steps by which a connection becomes a lane.
//!
//! One that this end dials belongs to the session that wants it. One that a peer asks for waits in
//! its node's pending accepts, and touches no session until the peer has proved who it is.

use super::{greeting::Greeting, Link};
use crate::{
    msg::{
        host::failure,
        lane::Lane,
        peers::Key,
        wire::{self, Completion, Event, Frame, Request, Waker, Wire},
        Node, Peer, Session, Target,
    },
    os::{log::warn_limited, time::now_ms, trace_msg as trace, work::Kick},
    proto::msg::{
        hello::{Hello, Terms},
        session::{Dial, Stop},
        Error as Failure, NEVER,
    },
    rdma, stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// For finding a path, which may mean asking a resolver and then the SA.
const ROUTE_MS: u64 = 20_000;
/// For the handshake. rdma_cm by itself would try for over a minute.
const HANDSHAKE_MS: u64 = 8_000;
/// For the peer to read why it is refused, and hang up.
const REFUSAL_MS: u64 = 1_000;
/// Before the first prod. Each later wait is as long as all before it.
const PROD_MS: u64 = 50;
/// See [`Node::unfreed_dials`].
const UNFREED_DIALS_MAX: u32 = 64;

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
    /// With what has arrived already.
    Done(Option<Frame>),
}

/// Why this end dials.
struct Errand {
    session: Arc<Session>,
    dial: Dial,
    target: Target,
}

pub(super) struct Setup {
    node: Arc<Node>,
    herald: Waker,
    errand: Option<Errand>,
    stage: Stage,
    deadline: u64,
    /// Each of these three leads to the last.
    request: Option<Request>,
    route: Option<wire::Dial>,
    wire: Option<Wire>,
    greeting: Option<KBox<Greeting>>,
    /// While a dialler on iWARP awaits its first answer: when to prod, and how long it has waited.
    prod: Option<(u64, u64)>,
    /// It has failed, and counts among [`Node::unfreed_dials`].
    is_reported: bool,
}

impl Setup {
    pub(super) fn new(node: Arc<Node>, herald: Waker) -> Self {
        Self {
            node,
            herald,
            errand: None,
            stage: Stage::Routing,
            deadline: now_ms() + ROUTE_MS,
            request: None,
            route: None,
            wire: None,
            greeting: None,
            prod: None,
            is_reported: false,
        }
    }

    pub(super) fn dial(&mut self, session: Arc<Session>, dial: Dial, target: Target) {
        self.errand = Some(Errand {
            session,
            dial,
            target,
        });
    }

    pub(super) fn accept(&mut self, request: Request, terms: Terms) {
        (self.request, self.stage) = (Some(request), Stage::Requested(terms));
        self.deadline = now_ms() + HANDSHAKE_MS;
    }

    /// Goes as far as it can.
    pub(super) fn advance(&mut self, link: &Arc<Link>) -> Result<Option<Lane>, Failure> {
        let is_wanted = |errand: &Errand| errand.session.wants_dial(errand.dial);
        if self.node.is_stopping() || !self.errand.as_ref().is_none_or(is_wanted) {
            return Err(Failure::Cancelled);
        }
        loop {
            match self.step(link)? {
                Step::Next(stage) => self.stage = stage,
                Step::Done(first) => return self.join(link, first).map(Some),
                Step::Wait => {
                    let now = now_ms();
                    if now >= self.deadline {
                        return Err(Failure::TimedOut);
                    }
                    link.kick_in(self.prod(now)?.min(self.deadline) - now);
                    return Ok(None);
                }
            }
        }
    }

    /// siw accepts before it listens to its socket, and then overlooks the first message until more
    /// data comes. Returns when to prod next.
    fn prod(&mut self, now: u64) -> Result<u64, Failure> {
        let (Some((due, waited)), Some(wire)) = (&mut self.prod, &mut self.wire) else {
            return Ok(NEVER);
        };
        if now >= *due {
            wire.prod().map_err(lost)?;
            (*due, *waited) = (now + *waited, 2 * *waited);
        }
        Ok(*due)
    }

    fn step(&mut self, link: &Arc<Link>) -> Result<Step, Failure> {
        match self.stage {
            Stage::Routing => self.find_route(link),
            Stage::Connecting(own) => self.await_answer(own),
            Stage::Requested(terms) => self.answer(link, terms),
            Stage::Proving => self.await_proof(),
            Stage::Refusing(why) => self.receive().and(Ok(Step::Wait)).map_err(|_| why),
            Stage::Accepting => Ok(self
                .receive()?
                .map_or(Step::Wait, |it| Step::Done(Some(it)))),
        }
    }

    #[inline(never)]
    fn find_route(&mut self, link: &Arc<Link>) -> Result<Step, Failure> {
        let (node, errand) = (&self.node, self.errand.as_ref().ok_or(Failure::Cancelled)?);
        let route = match &mut self.route {
            Some(route) => route,
            none => {
                let mut route =
                    wire::Dial::new(&node.shared.paths, &node.net, &errand.target, &self.herald);
                let preferred = route.prefer_partitions(&node.shared.policy.lock().partitions);
                preferred.map_err(failure)?;
                let started = match errand.dial {
                    Dial::Anywhere => route.start_from_any(&node.addrs),
                    Dial::Between(pair, _) => {
                        let port = node.ports.lock().find(&pair.own).ok_or(ENODEV);
                        port.and_then(|it| route.start_from(it.device, it.number, pair.own.address))
                    }
                };
                started.map_err(failure)?;
                none.insert(route)
            }
        };
        let Some(wire) = route.poll(link.clone()).map_err(failure)? else {
            return Ok(Step::Wait);
        };
        let wire = self.wire.insert(wire);
        self.route = None;
        node.shared.policy.lock().check_origin(&wire.ends.origin)?;
        let own = node.hello(errand.session.class, 0);
        wire.establish(&own.encode()).map_err(lost)?;
        self.deadline = now_ms() + HANDSHAKE_MS;
        Ok(Step::Next(Stage::Connecting(own)))
    }

    #[inline(never)]
    fn await_answer(&mut self, own: Hello) -> Result<Step, Failure> {
        let wire = self.wire.as_mut().ok_or(Failure::Cancelled)?;
        let terms = match wire.event() {
            None => return Ok(Step::Wait),
            Some(Event::Established(data)) => Terms::settle(own.versions, &data)?,
            Some(Event::Rejected(data)) if data.iter().all(|&byte| byte == 0) => {
                return Err(Failure::Unexplained);
            }
            Some(Event::Rejected(data)) => {
                let refusal = Terms::settle(own.versions, &data).err();
                return Err(refusal.unwrap_or(Failure::Protocol));
            }
            Some(Event::Down(error)) => return Err(lost(error)),
        };
        if terms.peer.class != own.class {
            return Err(Failure::Protocol);
        }
        let greeting = Greeting::new(&self.node, &wire.ends, own, terms, true)?;
        let greeting = self.greeting.insert(greeting);
        self.prod = (wire.ends.wire == rdma::Wire::Iwarp).then(|| (now_ms() + PROD_MS, PROD_MS));
        greeting
            .challenge(wire)
            .map(|()| Step::Next(Stage::Proving))
    }

    #[inline(never)]
    fn answer(&mut self, link: &Arc<Link>, terms: Terms) -> Result<Step, Failure> {
        let (node, request) = (&self.node, self.request.as_ref().ok_or(Failure::Cancelled)?);
        let wire = Wire::from_request(request, self.herald.clone(), link.clone());
        let wire = self.wire.insert(wire.map_err(failure)?);
        let session = node.peers.lock().find(Key::new(node, &terms, false));
        let own = node.hello(terms.peer.class, session.map_or(1, |it| it.next_epoch()));
        self.greeting = Some(Greeting::new(node, &wire.ends, own, terms, false)?);
        // After this call the request cannot be refused any more, even if the call fails.
        self.request = None;
        wire.establish(&own.encode()).map_err(lost)?;
        Ok(Step::Next(Stage::Proving))
    }

    /// Takes what has arrived. That counts even if the peer has hung up since.
    #[inline(never)]
    fn receive(&mut self) -> Result<Option<Frame>, Failure> {
        let wire = self.wire.as_mut().ok_or(Failure::Cancelled)?;
        loop {
            match wire.poll().map_err(|fault| lost(fault.error))? {
                Some(Completion::Received(frame)) => return Ok(Some(frame)),
                None if !wire.arm() => break,
                _ => {}
            }
        }
        while let Some(event) = wire.event() {
            if !matches!(event, Event::Established(_)) {
                return Err(Failure::Reset);
            }
        }
        Ok(None)
    }

    #[inline(never)]
    fn await_proof(&mut self) -> Result<Step, Failure> {
        let Some(message) = self.receive()? else {
            return Ok(Step::Wait);
        };
        self.prod = None;
        let (Some(wire), Some(greeting)) = (&mut self.wire, &mut self.greeting) else {
            return Err(Failure::Cancelled);
        };
        let (node, heard) = (&self.node, greeting.hear(&self.node, &wire.ends, &message));
        wire.repost(message).map_err(lost)?;
        let handshake = &greeting.handshake;
        if handshake.dialled {
            return match heard? {
                true => Ok(Step::Done(None)),
                false => greeting
                    .prove(node, wire)
                    .map(|()| Step::Next(Stage::Proving)),
            };
        }
        let session = node
            .peers
            .lock()
            .find(Key::new(node, &handshake.terms, false));
        let why = match heard {
            Ok(false) => {
                return greeting
                    .challenge(wire)
                    .map(|()| Step::Next(Stage::Proving))
            }
            Ok(true) if session.is_some_and(|it| it.is_disabled(&handshake.pair)) => {
                Failure::Disabled
            }
            Ok(true) => {
                return greeting
                    .prove(node, wire)
                    .map(|()| Step::Next(Stage::Accepting))
            }
            Err(why) => why,
        };
        stats::LANES_REFUSED.inc();
        self.deadline = now_ms() + REFUSAL_MS;
        Greeting::refuse(wire, why).map(|()| Step::Next(Stage::Refusing(why)))
    }

    /// Gives the connection to the session of whoever turned out to be at its other end.
    #[inline(never)]
    fn join(&mut self, link: &Arc<Link>, first: Option<Frame>) -> Result<Lane, Failure> {
        let (Some(wire), Some(greeting)) = (&self.wire, &self.greeting) else {
            return Err(Failure::Cancelled);
        };
        let (node, handshake, ends) = (&self.node, &greeting.handshake, &wire.ends);
        // The policy may have changed while the peer took its time.
        let policy = node.shared.policy.lock();
        policy.check(&greeting.pass)?;
        let has_key = policy.has_cluster_key(&greeting.pass);
        drop(policy);
        let key = Key::new(node, &handshake.terms, handshake.dialled);
        let mut peers = node.peers.lock();
        let session = match &self.errand {
            _ if node.is_stopping() => return Err(Failure::Cancelled),
            Some(Errand {
                dial: Dial::Between(pair, _),
                ..
            }) if *pair != handshake.pair => return Err(Failure::NoNode),
            Some(errand) => peers.answered(
                node,
                &errand.session,
                errand.dial,
                &errand.target,
                ends,
                key,
            ),
            None => peers.for_peer(node, key),
        };
        let session = session.map_err(failure)?;
        let peer = Peer {
            identity: key.identity,
            version: handshake.terms.version,
            has_key,
            addr: ends.peer_addr(),
            device: ends.name,
            port: ends.port,
            wire: ends.wire,
        };
        let id = session
            .offer_lane(link, handshake, peer)
            .map_err(|why| match why {
                Stop::Disabled => Failure::Disabled,
                _ => Failure::Cancelled,
            })?;
        let port = self
            .errand
            .as_ref()
            .map_or(handshake.terms.peer.port, |it| it.target.port);
        peers.arrived(&session, port, ends);
        drop(peers);
        let pass = greeting.pass;
        self.let_go(link, None);
        let wire = self.wire.take().ok_or(Failure::Cancelled)?;
        Ok(Lane::new(session, id, key.identity, pass, wire, first))
    }

    fn let_go(&self, link: &Arc<Link>, why: Option<Failure>) {
        match &self.errand {
            Some(errand) => errand
                .session
                .dial_ended(link, errand.dial, &errand.target, why),
            None => self.node.end_accept(link),
        }
    }

    /// Records a failure without waiting for the CM, and returns its true reason.
    ///
    /// A dial to a client's destination is reported at once, since the next may take another port.
    /// Other connections are reported by [`Self::free`]. So a pair of ports is not dialled again
    /// while its CM is stuck, and dead connections cannot pile up.
    pub(super) fn fail(&mut self, link: &Arc<Link>, why: Failure) -> Failure {
        let why = match self.stage {
            Stage::Refusing(why) => why,
            _ => why,
        };
        if let Some(ends) = self.wire.as_ref().map(|wire| &wire.ends) {
            let peer = ends.pair.peer.address.to_ip();
            match why {
                Failure::TimedOut if self.errand.is_some() => self.node.path_failed(ends),
                Failure::NotAdmitted if self.node.shared.policy.lock().is_closed() => {
                    warn_limited!(
                        "{:?} is refused: only this machine is admitted until 'ferry key load' \
                         or 'ferry admit set' is run\n",
                        peer
                    )
                }
                Failure::NotAdmitted => warn_limited!(
                    "no lane with {:?} is admitted: see 'ferry admit' at both ends\n",
                    peer
                ),
                Failure::WrongKey => warn_limited!("no cluster key is shared with {:?}\n", peer),
                Failure::Impostor => {
                    warn_limited!("identity not proved on a lane with {:?}\n", peer)
                }
                _ => {}
            }
        }
        let session = self.errand.as_ref().map_or(0, |it| it.session.serial);
        trace::lane(session, 0, c"not connected", Err(why.into()));
        stats::LANES_NOT_CONNECTED.add((why != Failure::Cancelled).into());

        let is_urgent = |it: &Errand| it.dial == Dial::Anywhere || self.wire.is_none();
        let unfreed = &self.node.unfreed_dials;
        if self.errand.as_ref().is_some_and(is_urgent) && unfreed.load(Relaxed) < UNFREED_DIALS_MAX
        {
            unfreed.add(1, Relaxed);
            self.is_reported = true;
            self.let_go(link, Some(why));
        }
        why
    }

    /// Follows [`Self::fail`], and may wait for the CM.
    pub(super) fn free(&mut self, link: &Arc<Link>, why: Failure) {
        if let Some(request) = self.request.take() {
            // What has failed here is no reason for the peer to stop trying.
            request.reject(match why {
                Failure::NoMemory => why,
                _ => Failure::Reset,
            });
        }
        (self.route, self.wire) = (None, None);
        match self.is_reported {
            true => _ = self.node.unfreed_dials.fetch_sub(1, Relaxed),
            false => self.let_go(link, Some(why)),
        }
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
