// SPDX-License-Identifier: GPL-2.0

//! The steps by which a connection becomes a queue: a lane's first, or a further one.
//!
//! One that this end dials belongs to the session that wants it. One that a peer asks for waits in
//! its node's pending accepts, and changes no session until the peer has proved who it is.

mod outcome;
mod retry;
mod search;

use self::search::AddressSearch;

use super::{proof_exchange::ProofExchange, Node};
use crate::{
    account::Account,
    msg::{
        connection::{
            self, Connection, ConnectionEvent, ConnectionRequest, ConnectionWaker, PeerTarget,
            QueueRole,
        },
        error::to_proto_error,
        peers::SessionKey,
        session::Session,
    },
    os::time::now_ms,
    proto::msg::{
        hello::{Hello, Terms, QUEUES},
        session::DialKind,
        Error as ProtoError, NEVER,
    },
    rdma::{self, qp::QpCompletion, Waker},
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
const EMPTY_WRITE_MS: u64 = 50;

#[derive(Clone, Copy, PartialEq)]
enum SetupStage {
    Routing,
    Connecting(Hello),
    Requested(Terms),
    Proving,
    Refusing(ProtoError),
    /// Waiting for the dialler's first frame.
    Accepting,
}

/// What one look at a stage leads to.
enum SetupStep {
    Wait,
    Next(SetupStage),
    Done,
}

/// Why this end dials.
pub(super) struct DialRequest {
    pub(super) session: Arc<Session>,
    pub(super) kind: DialKind,
    pub(super) target: PeerTarget,
    /// No channel waits for it, and it is likely to fail.
    pub(super) is_speculative: bool,
}

impl DialRequest {
    fn role(&self) -> QueueRole {
        match self.kind {
            DialKind::FurtherQueue(id, ..) => QueueRole::Further(id.number),
            dial => QueueRole::First {
                is_extra: dial != DialKind::Destination && self.session.status().lanes_up > 0,
                is_only: false,
            },
        }
    }
}

pub(super) struct QueueSetup {
    node: Arc<Node>,
    pub(super) waker: Arc<ConnectionWaker>,
    dial_request: Option<DialRequest>,
    /// The queue's number in its lane.
    queue_number: u8,
    stage: SetupStage,
    deadline: u64,
    /// Each of these three leads to the last.
    request: Option<ConnectionRequest>,
    resolver: Option<connection::RouteResolver>,
    connection: Option<Connection>,
    proof_exchange: Option<KBox<ProofExchange>>,
    /// While a dialler on iWARP awaits its first answer: when to prod, and how long it has waited.
    empty_write_timer: Option<(u64, u64)>,
    /// For a dial to a client's destination.
    search: Option<AddressSearch>,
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

impl QueueSetup {
    pub(super) fn new(node: Arc<Node>, waker: Arc<ConnectionWaker>) -> Self {
        Self {
            node,
            waker,
            dial_request: None,
            queue_number: 0,
            stage: SetupStage::Routing,
            deadline: now_ms() + ROUTE_MS,
            request: None,
            resolver: None,
            connection: None,
            proof_exchange: None,
            empty_write_timer: None,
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

    pub(super) fn dial(&mut self, dial_request: DialRequest) {
        if let DialKind::FurtherQueue(id, ..) = dial_request.kind {
            self.queue_number = id.number;
        }
        self.search =
            (dial_request.kind == DialKind::Destination).then(|| AddressSearch::new(now_ms()));
        self.dial_request = Some(dial_request);
    }

    pub(super) fn accept(&mut self, request: ConnectionRequest, terms: Terms) {
        (self.request, self.stage) = (Some(request), SetupStage::Requested(terms));
        (self.queue_number, self.deadline) = (terms.peer.queue, now_ms() + HANDSHAKE_MS);
    }

    /// Goes as far as it can. Returns how many milliseconds to wait at most, unless it is done.
    pub(super) fn advance(&mut self, connector: &Waker) -> Result<Option<u64>, ProtoError> {
        // A channel that has come since is better served by a dial that is not in the background.
        let is_wanted = |it: &DialRequest| {
            it.session.with(|proto| {
                let is_outrun = it.is_speculative && !proto.is_speculative(it.kind);
                proto.wants_dial(it.kind) && !(is_outrun && self.stage == SetupStage::Routing)
            })
        };
        if self.node.is_stopping() || !self.dial_request.as_ref().is_none_or(is_wanted) {
            return Err(ProtoError::Cancelled);
        }
        loop {
            let (step, now) = (self.step(), now_ms());
            let is_unanswered =
                matches!(self.stage, SetupStage::Routing | SetupStage::Connecting(_));
            let patience = self
                .search
                .as_ref()
                .filter(|_| is_unanswered)
                .map_or(NEVER, |it| it.deadline(now));
            match step {
                Ok(SetupStep::Next(stage)) => self.stage = stage,
                Ok(SetupStep::Done) => return self.join_session(connector).map(|()| None),
                Ok(SetupStep::Wait) if now >= self.deadline => {
                    self.retry(Some(ProtoError::TimedOut))?
                }
                Ok(SetupStep::Wait) if now >= patience => self.retry(None)?,
                Ok(SetupStep::Wait) => {
                    return Ok(Some(
                        self.send_empty_write_if_due(now)
                            .min(self.deadline)
                            .min(patience)
                            - now,
                    ))
                }
                Err(why) => self.retry(Some(why))?,
            }
        }
    }

    /// siw accepts before it listens to its socket, and then overlooks the first message until more
    /// data comes. Returns when to prod next.
    fn send_empty_write_if_due(&mut self, now: u64) -> u64 {
        let (Some((due, waited)), Some(connection)) =
            (&mut self.empty_write_timer, &mut self.connection)
        else {
            return NEVER;
        };
        if now >= *due {
            connection.qp.send_empty_write();
            (*due, *waited) = (now + *waited, 2 * *waited);
        }
        *due
    }

    fn step(&mut self) -> Result<SetupStep, ProtoError> {
        match self.stage {
            SetupStage::Routing => self.find_route(),
            SetupStage::Connecting(own) => self.await_answer(own),
            SetupStage::Requested(terms) => self.answer(terms),
            SetupStage::Proving => self.await_proof(),
            SetupStage::Refusing(why) => self.await_hang_up().map_err(|_| why),
            SetupStage::Accepting => Ok(if self.has_frame()? {
                SetupStep::Done
            } else {
                SetupStep::Wait
            }),
        }
    }

    fn start_route(&self, dial_request: &DialRequest) -> Result<connection::RouteResolver> {
        let node = &self.node;
        let (target, position) = self
            .search
            .as_ref()
            .map_or((dial_request.target.clone(), 0), |it| {
                it.current(&dial_request.target)
            });
        let mut route =
            connection::RouteResolver::new(&node.context.paths, &node.net, &target, &self.waker);
        route.set_address_index(position);
        route.limit_mtu(self.mtu);
        if dial_request.is_speculative {
            route.keep_in_background();
        }
        route.prefer_partitions(&node.context.policy.lock().partitions)?;
        match dial_request.kind {
            DialKind::Destination => {
                let ports = node.ports.lock();
                let mut spares = ports
                    .usable_gids()
                    .filter(|_| node.addrs.is_empty() && target.source.is_zero());
                spares.try_for_each(|gid| route.add_spare_source(gid))?;
                route.start_from_any(&node.addrs)
            }
            DialKind::Pair(pair, _) => {
                let ports = node.ports.lock();
                let port = ports.find(&pair.own).ok_or(ENODEV)?;
                route.start_from(
                    (!ports.is_shared(&port)).then_some((port.device, port.number)),
                    pair.own.address,
                )
            }
            DialKind::FurtherQueue(id, ..) => {
                let ends = dial_request
                    .session
                    .lane_ends(id.lane.into())
                    .ok_or(ECANCELED)?;
                route.limit_mtu(self.mtu.min(ends.mtu));
                route.start_from(Some((ends.device, ends.port)), ends.source)
            }
        }?;
        Ok(route)
    }

    fn find_route(&mut self) -> Result<SetupStep, ProtoError> {
        let (node, dial_request) = (
            &self.node,
            self.dial_request.as_ref().ok_or(ProtoError::Cancelled)?,
        );
        if self.resolver.is_none() {
            self.resolver = Some(self.start_route(dial_request).map_err(to_proto_error)?);
        }
        let route = self.resolver.as_mut().ok_or(ProtoError::Cancelled)?;
        let polled = route.poll(&node.budget, dial_request.role(), |end| {
            node.may_use_port(end)
        });
        if let Some(search) = self.search.as_mut().filter(|it| !it.knows_addresses()) {
            let PeerTarget { dest, source, .. } = &dial_request.target;
            let addresses = dest
                .address()
                .map(|_| (dest.clone(), 1))
                .or_else(|| route.addresses());
            // A session that has met its peer knows that peer's ports by itself.
            let recalls = dial_request.session.peer().is_none()
                && dial_request.session.has_opening()
                && source.is_zero();
            if let Some((first, count)) = addresses {
                search.set_addresses(node, first, count, recalls, now_ms());
            }
        }
        let Some(connection) = polled.map_err(to_proto_error)? else {
            return Ok(SetupStep::Wait);
        };
        let connection = self.connection.insert(connection);
        self.resolver = None;
        node.context
            .policy
            .lock()
            .check_remote_end(&connection.ends.remote_end)?;
        let epoch = match dial_request.kind {
            DialKind::FurtherQueue(_, lane_name, _) => lane_name as u32,
            _ => 0,
        };
        let own = node.hello(
            connection,
            dial_request.session.class,
            epoch,
            self.queue_number,
        );
        connection
            .qp
            .establish(&own.encode())
            .map_err(connection_error)?;
        self.deadline = now_ms() + HANDSHAKE_MS;
        Ok(SetupStep::Next(SetupStage::Connecting(own)))
    }

    fn await_answer(&mut self, own: Hello) -> Result<SetupStep, ProtoError> {
        let connection = self.connection.as_mut().ok_or(ProtoError::Cancelled)?;
        let terms = match connection.control.poll_event() {
            None => return Ok(SetupStep::Wait),
            Some(ConnectionEvent::Established(data)) => {
                connection.qp.handle_private_data(&data);
                Terms::negotiate(own.versions, &data)?
            }
            Some(ConnectionEvent::Rejected(data)) if data.iter().all(|&byte| byte == 0) => {
                return Err(ProtoError::RejectedWithoutReason);
            }
            Some(ConnectionEvent::Rejected(data)) => {
                let refusal = Terms::negotiate(own.versions, &data).err();
                self.smaller_mtu =
                    Hello::mtu_of_reject(&data).filter(|_| refusal == Some(ProtoError::Mtu));
                return Err(refusal.unwrap_or(ProtoError::Protocol));
            }
            Some(ConnectionEvent::Down(error)) => return Err(connection_error(error)),
        };
        if (terms.peer.class, terms.peer.queue) != (own.class, own.queue) {
            return Err(ProtoError::Protocol);
        }
        if self
            .search
            .as_ref()
            .is_some_and(|it| !it.accepts(&terms.peer))
        {
            return Err(ProtoError::Moved);
        }
        let proof_exchange = ProofExchange::new(&self.node, &connection.ends, own, terms, true)?;
        let is_iwarp = connection.ends.transport == rdma::Transport::Iwarp;
        self.empty_write_timer = is_iwarp.then(|| (now_ms() + EMPTY_WRITE_MS, EMPTY_WRITE_MS));
        self.proof_exchange
            .insert(proof_exchange)
            .send_challenge(&mut connection.qp)?;
        Ok(SetupStep::Next(SetupStage::Proving))
    }

    /// What a peer's request is for, and the epoch with which to answer it.
    fn role_of(&self, terms: &Terms) -> Result<(QueueRole, u32), ProtoError> {
        let session = self
            .node
            .peers
            .lock()
            .find(SessionKey::new(&self.node, terms, false));
        if self.queue_number != 0 {
            // A further queue is large. Only who has seen a lane's handshake knows that lane's name.
            let lane =
                session.and_then(|it| it.with(|proto| proto.find_lane_by_name(terms.peer.epoch)));
            return lane
                .map(|_| (QueueRole::Further(self.queue_number), 0))
                .ok_or(ProtoError::Reset);
        }
        let known = session.map(|it| it.with(|it| (it.status().lanes_up > 0, it.next_epoch())));
        let (is_extra, epoch) = known.unwrap_or((false, 1));
        let is_only = terms.peer.features & QUEUES == 0;
        Ok((QueueRole::First { is_extra, is_only }, epoch))
    }

    fn answer(&mut self, terms: Terms) -> Result<SetupStep, ProtoError> {
        let (node, request) = (
            &self.node,
            self.request.as_ref().ok_or(ProtoError::Cancelled)?,
        );
        let (role, epoch) = self.role_of(&terms)?;
        let connection = Connection::from_request(request, &node.budget, role, &self.waker);
        let connection = self.connection.insert(connection.map_err(to_proto_error)?);
        let own = node.hello(connection, terms.peer.class, epoch, self.queue_number);
        self.proof_exchange = Some(ProofExchange::new(
            node,
            &connection.ends,
            own,
            terms,
            false,
        )?);
        // After this call the request cannot be refused any more, even if the call fails.
        self.request = None;
        connection
            .qp
            .establish(&own.encode())
            .map_err(connection_error)?;
        Ok(SetupStep::Next(SetupStage::Proving))
    }

    /// Whether the receiver has a frame in hand. That counts even if the peer has hung up since.
    fn has_frame(&mut self) -> Result<bool, ProtoError> {
        let Connection { qp, control, .. } =
            self.connection.as_mut().ok_or(ProtoError::Cancelled)?;
        loop {
            match qp
                .receiver
                .poll_one()
                .map_err(|fault| connection_error(fault.error))?
            {
                Some(QpCompletion::Frame { .. }) => return Ok(true),
                Some(QpCompletion::Sent(id)) => _ = qp.sender.handle_completion(id),
                None if qp.receiver.arm() => {}
                None => break,
            }
        }
        while let Some(event) = control.poll_event() {
            if !matches!(event, ConnectionEvent::Established(_)) {
                return Err(ProtoError::Reset);
            }
        }
        Ok(false)
    }

    /// A peer that goes on sending has not understood, and gets no more time.
    fn await_hang_up(&mut self) -> Result<SetupStep, ProtoError> {
        (!self.has_frame()?)
            .then_some(SetupStep::Wait)
            .ok_or(ProtoError::Reset)
    }

    fn await_proof(&mut self) -> Result<SetupStep, ProtoError> {
        if !self.has_frame().map_err(|why| self.diagnose_mtu(why))? {
            return Ok(SetupStep::Wait);
        }
        self.empty_write_timer = None;
        let (Some(Connection { qp, ends, .. }), Some(proof_exchange)) =
            (&mut self.connection, &mut self.proof_exchange)
        else {
            return Err(ProtoError::Cancelled);
        };
        let (node, proving) = (&self.node, SetupStep::Next(SetupStage::Proving));
        let heard = proof_exchange.handle_message(node, ends, qp.receiver.frame());
        qp.receiver.repost().map_err(connection_error)?;
        let handshake = &proof_exchange.handshake;
        if handshake.is_dialler {
            return match heard? {
                true => Ok(SetupStep::Done),
                false => {
                    self.proved_at = Some(now_ms());
                    proof_exchange.send_proof(node, qp).and(Ok(proving))
                }
            };
        }
        let session = node
            .peers
            .lock()
            .find(SessionKey::new(node, &handshake.terms, false));
        let is_disabled = |it: Arc<Session>| it.with(|proto| proto.is_disabled(&handshake.pair));
        let why = match heard {
            Ok(false) => return proof_exchange.send_challenge(qp).and(Ok(proving)),
            Ok(true) if session.is_some_and(is_disabled) => ProtoError::Disabled,
            Ok(true) => {
                return proof_exchange
                    .send_proof(node, qp)
                    .and(Ok(SetupStep::Next(SetupStage::Accepting)))
            }
            Err(why) => why,
        };
        node.account.inc(stats::LANES_REFUSED);
        self.deadline = now_ms() + REFUSAL_MS;
        ProofExchange::send_refusal(qp, why).and(Ok(SetupStep::Next(SetupStage::Refusing(why))))
    }
}

/// The failure of a connection that had a path. Only a refusal says that trying again is no use.
fn connection_error(error: Error) -> ProtoError {
    match error {
        _ if error == ECONNREFUSED => ProtoError::NoNode,
        _ if error == ETIMEDOUT => ProtoError::TimedOut,
        _ => ProtoError::Reset,
    }
}
