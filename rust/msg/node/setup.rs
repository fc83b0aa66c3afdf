// SPDX-License-Identifier: GPL-2.0

//! Setting a queue up: the steps by which a connection becomes a lane's first or further queue.
//!
//! 1. **Path.** The dialler asks the path service for a path, and has rdma_cm resolve the address
//!    and the route. See [`RouteResolver`].
//! 2. **Connection.** The dialler creates its queue pair and sends a connection request. The
//!    acceptor checks the request in [`accepts`](super::accepts), and then creates its own queue
//!    pair and accepts.
//! 3. **Hello.** The request and the accept each carry a [`Hello`] as private data. From the two,
//!    both ends derive the queue's [`Terms`]. The peer's identity is still only a claim.
//! 4. **Proof.** The ends exchange Challenges and then Proofs, the dialler first, to prove their
//!    identities and keys. See [`ProofExchange`]. The dialler is done when it has verified the
//!    acceptor's Proof, and the acceptor when the dialler's first frame arrives.
//!
//! The connection then joins the session of the identity that was proved; see [`outcome`]. Until
//! then a dial belongs to the session that wants it. An accept belongs to its node, and gives no
//! session a lane. A dial that fails may start again from step 1; see [`retry`] and [`search`].

mod outcome;
mod retry;
mod search;

use self::search::AddressSearch;
use super::{
    proof_exchange::{PeerMessage, ProofExchange, Side},
    Node,
};
use crate::{
    msg::{
        connection::{
            Connection, ConnectionEvent, ConnectionRequest, ConnectionWaker, PeerTarget, QueueRole,
            RouteResolver,
        },
        error::to_proto_error,
        peers::SessionKey,
        session::Session,
    },
    os::time::now_ms,
    path::Freshness,
    proto::msg::{
        hello::{Hello, Terms, QUEUES},
        session::DialKind,
        Error as ProtoError, NEVER,
    },
    rdma::{self, qp::QpCompletion, Waker},
    stats,
};
use kernel::{prelude::*, sync::Arc};

/// The time allowed for step 1, which may ask a resolver and then the SA.
const ROUTE_MS: u64 = 20_000;
/// The time allowed for steps 2 to 4. rdma_cm by itself would try for over a minute.
const HANDSHAKE_MS: u64 = 8_000;
/// The time allowed for a refused peer to read the refusal and disconnect.
const REFUSAL_MS: u64 = 1_000;
/// The delay before the first empty write. Each later delay is as long as all before it together.
const EMPTY_WRITE_MS: u64 = 50;

#[derive(Clone, Copy, PartialEq)]
enum SetupStage {
    /// The dialler waits for its path and route.
    Routing,
    /// The dialler has sent this Hello, and waits for the accept.
    Connecting(Hello),
    /// The acceptor has a connection request to answer.
    Requested(Terms),
    /// Either end waits for the peer's Challenge or Proof.
    Proving,
    /// The acceptor has sent a refusal, and waits for the dialler to disconnect.
    Refusing(ProtoError),
    /// The acceptor has sent its Proof, and waits for the dialler's first frame.
    Accepting,
}

/// The result of polling a stage.
enum SetupStep {
    Wait,
    Next(SetupStage),
    Done,
}

/// A session's request for a dial.
pub(super) struct DialRequest {
    pub(super) session: Arc<Session>,
    pub(super) kind: DialKind,
    pub(super) target: PeerTarget,
    /// The dial repeats an earlier dial, and no channel waits for it.
    pub(super) is_speculative: bool,
}

impl DialRequest {
    fn role(&self) -> QueueRole {
        match self.kind {
            DialKind::FurtherQueue(id, ..) => QueueRole::Further(id.number),
            kind => QueueRole::First {
                is_extra: kind != DialKind::Destination && self.session.status().lanes_up > 0,
                is_only: false,
            },
        }
    }
}

/// See [`QueueSetup::send_empty_write_if_due`].
struct EmptyWriteTimer {
    due: u64,
    next_delay_ms: u64,
}

/// The state of one queue's setup, at either end. Its [`Connector`](super::connector::Connector)
/// owns it, and calls it in process context.
pub(super) struct QueueSetup {
    pub(super) node: Arc<Node>,
    pub(super) waker: Arc<ConnectionWaker>,
    /// `None` at the acceptor.
    dial_request: Option<DialRequest>,
    /// The queue's number in its lane: 0 for a first queue.
    queue_number: u8,
    stage: SetupStage,
    deadline: u64,
    /// The acceptor's request, for as long as it can still be rejected.
    request: Option<ConnectionRequest>,
    /// The dialler's resolver, until it has produced `connection`.
    resolver: Option<RouteResolver>,
    connection: Option<Connection>,
    proof_exchange: Option<KBox<ProofExchange>>,
    /// Set while a dialler on iWARP waits for the acceptor's Challenge.
    empty_write_timer: Option<EmptyWriteTimer>,
    /// Set for a dial to a client's destination.
    search: Option<AddressSearch>,
    /// InfiniBand's code for the largest MTU to dial with.
    mtu: u8,
    /// The code of an MTU with which another attempt may succeed.
    smaller_mtu: Option<u8>,
    /// A Proof has been lost once at this address, which may have been chance.
    has_lost_proof: bool,
    /// When the dialler sent its Proof.
    proof_sent_at: Option<u64>,
    /// The session has been told of the failure, and the dial counts in [`Node::unfreed_dials`].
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
            proof_sent_at: None,
            is_reported: false,
        }
    }

    /// Makes this end the dialler.
    pub(super) fn dial(&mut self, dial: DialRequest) {
        match dial.kind {
            DialKind::Destination => self.search = Some(AddressSearch::new(now_ms())),
            DialKind::Pair(..) => {}
            DialKind::FurtherQueue(id, ..) => self.queue_number = id.number,
        }
        self.dial_request = Some(dial);
    }

    /// Makes this end the acceptor.
    pub(super) fn accept(&mut self, request: ConnectionRequest, terms: Terms) {
        self.request = Some(request);
        self.stage = SetupStage::Requested(terms);
        self.queue_number = terms.peer.queue;
        self.deadline = now_ms() + HANDSHAKE_MS;
    }

    /// Takes all the steps that need no waiting. Returns the most milliseconds to wait before the
    /// next call, or `None` once the queue has joined its session.
    pub(super) fn advance(&mut self, connector: &Waker) -> Result<Option<u64>, ProtoError> {
        let is_wanted = |dial: &DialRequest| {
            dial.session.with(|proto| {
                // A speculative dial asks for its path in the background. If a channel has
                // started to wait since, a new dial gets the path sooner.
                let has_waiter = dial.is_speculative && !proto.is_speculative(dial.kind);
                proto.wants_dial(dial.kind) && !(has_waiter && self.stage == SetupStage::Routing)
            })
        };
        if self.node.is_stopping() || !self.dial_request.as_ref().is_none_or(is_wanted) {
            return Err(ProtoError::Cancelled);
        }
        loop {
            let step = self.poll_stage();
            let now = now_ms();
            let search_deadline = match (&self.search, &self.stage) {
                (Some(search), SetupStage::Routing | SetupStage::Connecting(_)) => {
                    search.deadline(now)
                }
                _ => NEVER,
            };
            match step {
                Ok(SetupStep::Next(stage)) => self.stage = stage,
                Ok(SetupStep::Done) => return self.join_session(connector).map(|()| None),
                Ok(SetupStep::Wait) if now >= self.deadline => {
                    self.retry(Some(ProtoError::TimedOut))?
                }
                Ok(SetupStep::Wait) if now >= search_deadline => self.retry(None)?,
                Ok(SetupStep::Wait) => {
                    let due = self.send_empty_write_if_due(now);
                    return Ok(Some(due.min(self.deadline).min(search_deadline) - now));
                }
                Err(error) => self.retry(Some(error))?,
            }
        }
    }

    /// siw accepts before it starts to read its socket, and then overlooks the first message until
    /// more data arrives. Empty RDMA WRITEs supply that data. Returns when the next is due.
    fn send_empty_write_if_due(&mut self, now: u64) -> u64 {
        let (Some(timer), Some(connection)) = (&mut self.empty_write_timer, &mut self.connection)
        else {
            return NEVER;
        };
        if now >= timer.due {
            connection.qp.send_empty_write();
            timer.due = now + timer.next_delay_ms;
            timer.next_delay_ms *= 2;
        }
        timer.due
    }

    fn poll_stage(&mut self) -> Result<SetupStep, ProtoError> {
        match self.stage {
            SetupStage::Routing => self.poll_route(),
            SetupStage::Connecting(own) => self.poll_accept(own),
            SetupStage::Requested(terms) => self.accept_request(terms),
            SetupStage::Proving => self.poll_proof(),
            // A refused peer that goes on sending gets no more time.
            SetupStage::Refusing(error) => match self.poll_frame() {
                Ok(false) => Ok(SetupStep::Wait),
                Ok(true) | Err(_) => Err(error),
            },
            SetupStage::Accepting => {
                if self.poll_frame()? {
                    Ok(SetupStep::Done)
                } else {
                    Ok(SetupStep::Wait)
                }
            }
        }
    }

    #[inline(never)] // Limits the stack.
    fn start_resolver(&self, dial: &DialRequest) -> Result<RouteResolver> {
        let node = &self.node;
        let mut target = dial.target.clone();
        if let Some(dest) = self.search.as_ref().and_then(AddressSearch::other_dest) {
            target.dest = dest;
        }
        let mut resolver = RouteResolver::new(&node.context.paths, &node.net, &target, &self.waker);
        let index = self.search.as_ref().map_or(0, |search| search.index);
        resolver.owned_query.address_index = Some(index);
        resolver.mtu = self.mtu;
        if dial.is_speculative {
            resolver.owned_query.query.freshness = Freshness::Background;
        }
        resolver.limit_partitions(&node.context.policy.lock().partitions)?;
        match dial.kind {
            DialKind::Destination => {
                let ports = node.ports.lock();
                if node.addrs.is_empty() && target.source.is_zero() {
                    for gid in ports.usable_gids() {
                        resolver.spare_sources.push(gid, GFP_KERNEL)?;
                    }
                }
                resolver.start_from_any(&node.addrs)?;
            }
            DialKind::Pair(pair, _) => {
                let ports = node.ports.lock();
                let port = ports.find(&pair.own).ok_or(ENODEV)?;
                let fixed_port = (!ports.is_shared(&port)).then_some((port.device, port.number));
                resolver.start_from(fixed_port, pair.own.address)?;
            }
            DialKind::FurtherQueue(id, ..) => {
                let ends = dial.session.lane_ends(id.lane.into()).ok_or(ECANCELED)?;
                resolver.mtu = self.mtu.min(ends.mtu);
                resolver.start_from(Some((ends.device, ends.port)), ends.source)?;
            }
        }
        Ok(resolver)
    }

    /// Polls the dialler's resolver, and sends the connection request once there is a route.
    #[inline(never)] // Limits the stack.
    fn poll_route(&mut self) -> Result<SetupStep, ProtoError> {
        let node = &self.node;
        let dial = self.dial_request.as_ref().ok_or(ProtoError::Cancelled)?;
        if self.resolver.is_none() {
            self.resolver = Some(self.start_resolver(dial).map_err(to_proto_error)?);
        }
        let resolver = self.resolver.as_mut().ok_or(ProtoError::Cancelled)?;
        let polled = resolver.poll(&node.budget, dial.role(), |end| node.may_use_port(end));
        // The search needs the other addresses even if this address has failed.
        if let Some(search) = &mut self.search {
            search.learn_addresses(node, dial, &resolver.owned_query.query);
        }
        let Some(connection) = polled.map_err(to_proto_error)? else {
            return Ok(SetupStep::Wait);
        };
        let connection = self.connection.insert(connection);
        self.resolver = None;
        let remote_end = &connection.ends.remote_end;
        node.context.policy.lock().check_remote_end(remote_end)?;
        // The request for a further queue names its lane in the Hello's `epoch`.
        let epoch = match dial.kind {
            DialKind::FurtherQueue(_, lane_name, _) => lane_name as u32,
            _ => 0,
        };
        let own = node.hello(connection, dial.session.class, epoch, self.queue_number);
        establish(connection, &own)?;
        self.deadline = now_ms() + HANDSHAKE_MS;
        Ok(SetupStep::Next(SetupStage::Connecting(own)))
    }

    /// Polls for the answer to the connection request, and after an accept sends the Challenge.
    #[inline(never)] // Limits the stack.
    fn poll_accept(&mut self, own: Hello) -> Result<SetupStep, ProtoError> {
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
                if refusal == Some(ProtoError::Mtu) {
                    self.smaller_mtu = Hello::mtu_of_reject(&data);
                }
                return Err(refusal.unwrap_or(ProtoError::Protocol));
            }
            Some(ConnectionEvent::Down(error)) => return Err(connection_error(error)),
        };
        if (terms.peer.class, terms.peer.queue) != (own.class, own.queue) {
            return Err(ProtoError::Protocol);
        }
        if matches!(&self.search, Some(search) if !search.accepts(&terms.peer)) {
            return Err(ProtoError::Moved);
        }
        let exchange = ProofExchange::new(&self.node, &connection.ends, own, terms, Side::Dialler)?;
        if connection.ends.transport == rdma::Transport::Iwarp {
            self.empty_write_timer = Some(EmptyWriteTimer {
                due: now_ms() + EMPTY_WRITE_MS,
                next_delay_ms: EMPTY_WRITE_MS,
            });
        }
        let exchange = self.proof_exchange.insert(exchange);
        exchange.send_challenge(&mut connection.qp)?;
        Ok(SetupStep::Next(SetupStage::Proving))
    }

    /// The role of the queue that a peer requests, and the epoch for the acceptor's Hello.
    fn role_and_epoch(&self, terms: &Terms) -> Result<(QueueRole, u32), ProtoError> {
        let key = SessionKey::for_accept(&self.node, terms);
        let session = self.node.peers.lock().find(key);
        if self.queue_number != 0 {
            // A further queue is large, so a peer that has proved nothing yet must know the lane's
            // name. The name can only be learnt from the lane's handshake.
            let session = session.ok_or(ProtoError::Reset)?;
            let lane = session.with(|proto| proto.find_lane_by_name(terms.peer.epoch));
            lane.ok_or(ProtoError::Reset)?;
            return Ok((QueueRole::Further(self.queue_number), 0));
        }
        let (is_extra, epoch) = session.map_or((false, 1), |session| {
            session.with(|proto| (proto.status().lanes_up > 0, proto.next_epoch()))
        });
        let is_only = terms.peer.features & QUEUES == 0;
        Ok((QueueRole::First { is_extra, is_only }, epoch))
    }

    /// Creates the acceptor's queue pair, and accepts the connection request.
    #[inline(never)] // Limits the stack.
    fn accept_request(&mut self, terms: Terms) -> Result<SetupStep, ProtoError> {
        let node = &self.node;
        let request = self.request.as_ref().ok_or(ProtoError::Cancelled)?;
        let (role, epoch) = self.role_and_epoch(&terms)?;
        let connection = Connection::from_request(request, &node.budget, role, &self.waker);
        let connection = self.connection.insert(connection.map_err(to_proto_error)?);
        let own = node.hello(connection, terms.peer.class, epoch, self.queue_number);
        let exchange = ProofExchange::new(node, &connection.ends, own, terms, Side::Acceptor)?;
        self.proof_exchange = Some(exchange);
        // The request cannot be rejected after `establish`, even if that fails.
        self.request = None;
        establish(connection, &own)?;
        Ok(SetupStep::Next(SetupStage::Proving))
    }

    /// Polls until the receiver holds a frame, and returns whether it does. A frame counts even if
    /// the peer has disconnected since.
    #[inline(never)] // Limits the stack.
    fn poll_frame(&mut self) -> Result<bool, ProtoError> {
        let Connection { qp, control, .. } =
            self.connection.as_mut().ok_or(ProtoError::Cancelled)?;
        loop {
            let completion = qp.receiver.poll_one();
            match completion.map_err(|fault| connection_error(fault.error))? {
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

    /// Polls for the peer's Challenge or Proof, and sends this end's next message.
    #[inline(never)] // Limits the stack.
    fn poll_proof(&mut self) -> Result<SetupStep, ProtoError> {
        let has_frame = self.poll_frame();
        if !has_frame.map_err(|error| self.diagnose_mtu(error))? {
            return Ok(SetupStep::Wait);
        }
        self.empty_write_timer = None;
        let node = &self.node;
        let Connection { qp, ends, .. } = self.connection.as_mut().ok_or(ProtoError::Cancelled)?;
        let exchange = self.proof_exchange.as_mut().ok_or(ProtoError::Cancelled)?;
        let message = exchange.handle_message(node, ends, qp.receiver.frame());
        qp.receiver.repost().map_err(connection_error)?;
        if exchange.handshake.is_dialler {
            if message? == PeerMessage::Proof {
                return Ok(SetupStep::Done);
            }
            self.proof_sent_at = Some(now_ms());
            exchange.send_proof(node, qp)?;
            return Ok(SetupStep::Next(SetupStage::Proving));
        }
        let key = SessionKey::for_accept(node, &exchange.handshake.terms);
        let session = node.peers.lock().find(key);
        let pair = &exchange.handshake.pair;
        let is_disabled = |session: Arc<Session>| session.with(|proto| proto.is_disabled(pair));
        let error = match message {
            Ok(PeerMessage::Challenge) => {
                exchange.send_challenge(qp)?;
                return Ok(SetupStep::Next(SetupStage::Proving));
            }
            Ok(PeerMessage::Proof) if session.is_some_and(is_disabled) => ProtoError::Disabled,
            Ok(PeerMessage::Proof) => {
                exchange.send_proof(node, qp)?;
                return Ok(SetupStep::Next(SetupStage::Accepting));
            }
            Err(error) => error,
        };
        node.account.inc(stats::LANES_REFUSED);
        self.deadline = now_ms() + REFUSAL_MS;
        ProofExchange::send_refusal(qp, error)?;
        Ok(SetupStep::Next(SetupStage::Refusing(error)))
    }
}

/// Sends the connection request or the accept, with `hello` as its private data.
fn establish(connection: &mut Connection, hello: &Hello) -> Result<(), ProtoError> {
    let data = hello.encode();
    connection.qp.establish(&data).map_err(connection_error)
}

/// Classifies the failure of a connection that had a path. Only `ECONNREFUSED` is permanent.
fn connection_error(error: Error) -> ProtoError {
    match error {
        _ if error == ECONNREFUSED => ProtoError::NoNode,
        _ if error == ETIMEDOUT => ProtoError::TimedOut,
        _ => ProtoError::Reset,
    }
}
