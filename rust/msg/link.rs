// SPDX-License-Identifier: GPL-2.0

//! The life of one connection, from a dial or a request to the end of its lane.

use super::{
    host::failure,
    lane::{Ending, Lane},
    wire::{Completion, Dial, Event, Frame, Request, Wire},
    Peer, Session, Target,
};
use crate::{
    os::{
        task::NoIo,
        time::now_ms,
        trace_msg as trace,
        work::{new_work, Kick, Task, Work},
    },
    proto::msg::{
        hello::{Hello, Terms},
        session::Handshake,
        Error as Failure,
    },
    stats,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// For finding a path, which may mean asking a resolver and then the SA.
const ROUTE_MS: u64 = 20_000;
/// For the handshake. rdma_cm by itself would try for over a minute.
const HANDSHAKE_MS: u64 = 8_000;

enum Stage {
    Starting(Target),
    Dialling(Target, Dial),
    Connecting(Target, Wire, Hello),
    Requested(Request, Terms),
    /// Accepted, and waiting for the first frame.
    Accepting(Wire, Handshake),
}

/// A connection that is not a lane yet.
struct Setup {
    session: Arc<Session>,
    /// Whether `session` is waiting for this dial.
    dialling: bool,
    deadline: u64,
    stage: Option<Stage>,
}

enum State {
    Setup(KBox<Setup>),
    Lane(Lane),
    Over,
}

/// A connection. Its session keeps it alive until it is over.
#[pin_data]
pub(super) struct Link {
    /// Only the work item takes this, once the link has started.
    #[pin]
    state: Mutex<State>,
    #[pin]
    work: Work<Self>,
}

impl Link {
    /// Makes a link, and gives it a place in `session`.
    pub(super) fn reserve(session: &Arc<Session>, dialling: bool) -> Result<Reserved, Failure> {
        let setup = Setup {
            session: session.clone(),
            dialling,
            deadline: now_ms() + if dialling { ROUTE_MS } else { HANDSHAKE_MS },
            stage: None,
        };
        let setup = KBox::new(setup, GFP_KERNEL).map_err(|_| Failure::NoMemory)?;
        let init = pin_init!(Self {
            state <- new_mutex!(State::Over),
            work <- new_work!(&session.node.shared.lanes),
        });
        let link = Arc::pin_init(init, GFP_KERNEL).map_err(failure)?;
        session.add_link(&link, dialling)?;
        Ok(Reserved { link, setup })
    }
}

/// A link that has its place in a session. Start it without the lock of the node's peers, which a
/// link takes under its own.
#[must_use]
pub(super) struct Reserved {
    link: Arc<Link>,
    setup: KBox<Setup>,
}

impl Reserved {
    pub(super) fn dial(self, target: Target) {
        self.start(Stage::Starting(target));
    }

    pub(super) fn accept(self, request: Request, terms: Terms) {
        self.start(Stage::Requested(request, terms));
    }

    fn start(mut self, stage: Stage) {
        self.setup.stage = Some(stage);
        *self.link.state.lock() = State::Setup(self.setup);
        self.link.kick();
    }
}

impl Task for Link {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let mut state = this.state.lock();
        if let State::Setup(setup) = &mut *state {
            match setup.advance(this) {
                Ok(None) => {}
                Ok(Some(lane)) => *state = State::Lane(lane),
                Err(why) => {
                    setup.fail(this, why);
                    *state = State::Over;
                }
            }
        }
        if let State::Lane(lane) = &mut *state {
            match lane.run() {
                Ok(true) => this.kick(),
                Ok(false) => {}
                Err(ending) => end(&mut state, this, ending),
            }
        }
    }
}

#[cold]
fn end(state: &mut State, link: &Arc<Link>, ending: Ending) {
    if let State::Lane(lane) = core::mem::replace(state, State::Over) {
        lane.destroy(link, ending);
    }
}

/// What one look at a stage leads to.
enum Step {
    Wait(Stage),
    Next(Stage),
    Done(Lane),
}

impl Setup {
    /// Goes as far as it can.
    #[inline(never)]
    fn advance(&mut self, link: &Arc<Link>) -> Result<Option<Lane>, Failure> {
        if !self.session.wants_link(self.dialling) {
            return Err(Failure::Cancelled);
        }
        loop {
            let stage = self.stage.take().ok_or(Failure::Cancelled)?;
            match self.step(link, stage)? {
                Step::Wait(Stage::Connecting(_, wire, _)) if now_ms() >= self.deadline => {
                    wire.path_failed();
                    return Err(Failure::TimedOut);
                }
                Step::Wait(_) if now_ms() >= self.deadline => return Err(Failure::TimedOut),
                Step::Wait(stage) => {
                    self.stage = Some(stage);
                    return Ok(None);
                }
                Step::Next(stage) => self.stage = Some(stage),
                Step::Done(lane) => return Ok(Some(lane)),
            }
        }
    }

    fn step(&mut self, link: &Arc<Link>, stage: Stage) -> Result<Step, Failure> {
        match stage {
            Stage::Starting(target) => {
                let node = &self.session.node;
                let paths = &node.shared.paths;
                let dial = Dial::start(paths, &node.net, &node.addrs, &target, link.clone());
                Ok(Step::Next(Stage::Dialling(target, dial.map_err(failure)?)))
            }
            Stage::Dialling(target, dial) => self.connect(target, dial),
            Stage::Connecting(target, wire, own) => self.await_answer(link, target, wire, own),
            Stage::Requested(request, terms) => self.accept(link, request, terms),
            Stage::Accepting(wire, handshake) => self.await_frame(wire, handshake),
        }
    }

    #[inline(never)]
    fn connect(&mut self, target: Target, mut dial: Dial) -> Result<Step, Failure> {
        let Some(mut wire) = dial.poll().map_err(failure)? else {
            return Ok(Step::Wait(Stage::Dialling(target, dial)));
        };
        let own = self.session.node.hello(self.session.class, 0);
        wire.establish(&own.encode()).map_err(lost)?;
        self.deadline = now_ms() + HANDSHAKE_MS;
        Ok(Step::Next(Stage::Connecting(target, wire, own)))
    }

    #[inline(never)]
    fn await_answer(
        &mut self,
        link: &Arc<Link>,
        target: Target,
        mut wire: Wire,
        own: Hello,
    ) -> Result<Step, Failure> {
        let terms = match wire.event() {
            None => return Ok(Step::Wait(Stage::Connecting(target, wire, own))),
            Some(Event::Established(data)) => Terms::settle(&data)?,
            Some(Event::Rejected(data)) => {
                return Err(Terms::settle(&data).err().unwrap_or(Failure::Protocol));
            }
            Some(Event::Down(error)) => {
                if error == ETIMEDOUT {
                    wire.path_failed();
                }
                return Err(lost(error));
            }
        };
        if terms.peer.class != own.class {
            return Err(Failure::Protocol);
        }
        let node = self.session.node.clone();
        let mut peers = node.peers.lock();
        let found = peers.answered(&self.session, &target, &terms.peer);
        let found = found.map_err(failure)?;
        if !Arc::ptr_eq(&found, &self.session) {
            found.add_link(link, false)?;
            self.session.remove_link(link, true, |_| ());
            (self.session, self.dialling) = (found, false);
        }
        drop(peers);
        let handshake = Handshake {
            own,
            terms,
            dialled: true,
        };
        Ok(self.offer(wire, &handshake, None))
    }

    #[inline(never)]
    fn accept(&self, link: &Arc<Link>, request: Request, terms: Terms) -> Result<Step, Failure> {
        let mut wire = Wire::from_request(request, link.clone()).map_err(failure)?;
        let epoch = self.session.drive(|machine| machine.next_epoch());
        let handshake = Handshake {
            own: self.session.node.hello(self.session.class, epoch),
            terms,
            dialled: false,
        };
        wire.establish(&handshake.own.encode()).map_err(lost)?;
        Ok(Step::Next(Stage::Accepting(wire, handshake)))
    }

    #[inline(never)]
    fn await_frame(&self, mut wire: Wire, handshake: Handshake) -> Result<Step, Failure> {
        while let Some(event) = wire.event() {
            if !matches!(event, Event::Established(_)) {
                return Err(Failure::Reset);
            }
        }
        match wire.poll().map_err(|fault| lost(fault.error))? {
            Some(Completion::Received(frame)) => Ok(self.offer(wire, &handshake, Some(frame))),
            None if !wire.arm() => Ok(Step::Wait(Stage::Accepting(wire, handshake))),
            _ => Ok(Step::Next(Stage::Accepting(wire, handshake))),
        }
    }

    fn offer(&self, wire: Wire, handshake: &Handshake, first: Option<Frame>) -> Step {
        let (session, hello, binding) = (&self.session, &handshake.terms.peer, wire.binding());
        let peer = Peer {
            identity: hello.identity,
            version: handshake.terms.version,
            addr: wire.peer_addr(),
            device: binding.device.name(),
            port: binding.port,
            wire: binding.wire,
        };
        session
            .node
            .peers
            .lock()
            .arrived(session, hello, &peer.addr);
        let id = session.offer_lane(handshake, peer, self.dialling);
        Step::Done(Lane::new(
            session.clone(),
            id,
            hello.identity.node,
            wire,
            first,
        ))
    }

    fn fail(&mut self, link: &Arc<Link>, why: Failure) {
        self.stage = None;
        trace::lane(self.session.serial, 0, c"not connected", Err(why.into()));
        stats::LANES_NOT_CONNECTED.add((why != Failure::Cancelled).into());
        let passing = [ENOMEM, EBUSY, ETIMEDOUT, ECONNRESET, ECANCELED];
        let conclusive = Some(why).filter(|&why| !passing.contains(&why.into()));
        self.session.remove_link(link, self.dialling, |machine| {
            if self.dialling {
                machine.dial_failed(now_ms(), conclusive);
            }
        });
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
