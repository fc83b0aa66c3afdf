// SPDX-License-Identifier: GPL-2.0

//! A session: its lock, its links, and the work item that keeps its time.

use super::{host::failure, link::Link, serial, Channel, Node, Target};
use crate::{
    os::{
        once::{ReadOnce, WriteOnce},
        random,
        task::NoIo,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    path::Dest,
    proto::msg::{
        channel::{Offer, Request},
        hello::{Class, Identity},
        lane_set::{LaneSet, LANES_MAX},
        plan::Pair,
        polling::Mode,
        ports::Medium,
        session::{self as proto, Dial, Handshake, LaneId, LaneStatus, Stop, Timing},
        Error as Failure,
    },
    rdma, settings, stats,
};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{atomic::Atomic, rcu, Arc, SpinLockIrq},
};

/// One for each lane that is lacking, and one to where clients found the peer.
const DIALS_MAX: usize = LANES_MAX + 1;

pub(super) type Machine = proto::Session<Arc<Channel>>;

/// Who is at the other end, and how the latest lane got there.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) identity: Identity,
    pub(crate) version: u8,
    /// The peer has proved a cluster key.
    pub(crate) has_key: bool,
    pub(crate) addr: Dest,
    /// The local device and its port.
    pub(crate) device: rdma::Name,
    pub(crate) port: u32,
    pub(crate) wire: rdma::Wire,
}

struct State {
    machine: Machine,
    peer: Option<Peer>,
    /// By the index of their lane.
    lanes: [Option<Arc<Link>>; LANES_MAX],
    dials: [Option<Arc<Link>>; DIALS_MAX],
    /// The work item has been kicked for the machine's chores.
    has_chores: bool,
}

#[pin_data]
pub(crate) struct Session {
    pub(crate) serial: u64,
    pub(crate) class: Class,
    pub(crate) node: Arc<Node>,
    /// What the clients of its channels ask for, as in the `poll_mode` setting.
    poll_hint: Atomic<u32>,
    #[pin]
    state: SpinLockIrq<State>,
    #[pin]
    work: Work<Self>,
}

impl Session {
    #[inline(never)]
    pub(super) fn new(node: &Arc<Node>, class: Class) -> Result<Arc<Self>> {
        let state = State {
            machine: Machine::new(now_ms(), random::u64())?,
            peer: None,
            lanes: Default::default(),
            dials: Default::default(),
            has_chores: false,
        };
        Arc::pin_init(
            pin_init!(Self {
                serial: serial(),
                class,
                node: node.clone(),
                poll_hint: Atomic::new(0),
                state <- new_spinlock_irq!(state),
                work <- new_work!(&node.shared.control),
            }),
            GFP_KERNEL,
        )
    }

    /// Nothing until the first lane is connected.
    pub(crate) fn peer(&self) -> Option<Peer> {
        self.state.lock().peer.clone()
    }

    pub(crate) fn status(&self) -> proto::Status {
        self.state.lock().machine.status()
    }

    /// The pair of ports with the lowest number from `number` on.
    pub(crate) fn lane_status(&self, number: u32) -> Option<LaneStatus> {
        self.state.lock().machine.lane_status(number)
    }

    /// Drains a pair of ports, or lets it connect again. `EBUSY` for the last lane, unless forced.
    pub(crate) fn set_disabled(
        self: &Arc<Self>,
        number: u32,
        disabled: bool,
        force: bool,
    ) -> Result {
        self.with(|machine| {
            let lane = machine.lane_status(number);
            let lane = lane
                .filter(|it| it.prospect.number == number)
                .ok_or(ENOENT)?;
            let is_in_service = lane.traffic.is_some() && !lane.prospect.disabled;
            if disabled && !force && is_in_service && machine.lanes_in_service() == 1 {
                return Err(EBUSY);
            }
            machine.set_disabled(&lane.prospect.pair, disabled, now_ms());
            Ok(())
        })
    }

    /// The node's mode, or if that is adaptive, what the clients ask for.
    #[inline]
    pub(super) fn poll_mode(&self) -> Mode {
        let of_module = || Mode::from_code(settings::POLL_MODE.get());
        match self.node.poll_mode.unwrap_or_else(of_module) {
            Mode::Adaptive => Mode::from_code(self.poll_hint.read_once()),
            mode => mode,
        }
    }

    pub(super) fn is_disabled(&self, pair: &Pair) -> bool {
        self.state.lock().machine.is_disabled(pair)
    }

    pub(super) fn next_epoch(&self) -> u32 {
        self.state.lock().machine.next_epoch()
    }

    /// Changes the session, and wakes the lanes that this gives work.
    pub(super) fn with<R>(self: &Arc<Self>, f: impl FnOnce(&mut Machine) -> R) -> R {
        self.locked(LaneSet::NONE, |state| f(&mut state.machine))
    }

    /// Changes the session from a lane, which then looks for its own work by itself.
    #[inline(always)]
    pub(super) fn drive<R>(self: &Arc<Self>, id: LaneId, f: impl FnOnce(&mut Machine) -> R) -> R {
        self.locked(LaneSet::of(id.index()), |state| f(&mut state.machine))
    }

    #[inline(always)]
    fn locked<R>(self: &Arc<Self>, awake: LaneSet, f: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state);
        self.wake(&mut state, awake);
        result
    }

    fn wake(self: &Arc<Self>, state: &mut State, awake: LaneSet) {
        for lane in state.machine.lanes() {
            let Some(link) = &state.lanes[lane] else {
                continue;
            };
            if link.set_wanted(state.machine.wanted(lane)) && !awake.has(lane) {
                link.kick();
            }
        }
        if !state.has_chores && state.machine.has_chores() {
            state.has_chores = true;
            self.kick();
        }
    }

    /// A channel needs more of it.
    pub(super) fn grant(self: &Arc<Self>, request: Request) {
        self.with(|machine| machine.grant(request));
    }

    pub(super) fn attach(self: &Arc<Self>, channel: &Arc<Channel>) -> Result<(), Failure> {
        channel.set_session(self);
        self.with(|machine| machine.attach(channel))?;
        // There may be a dial to make.
        self.kick();
        Ok(())
    }

    pub(super) fn move_opening_to(self: &Arc<Self>, successor: &Arc<Self>) {
        while let Some(channel) = self.with(Machine::detach_opening) {
            if let Err(why) = successor.attach(&channel) {
                channel.as_arc_borrow().fail(why);
            }
        }
    }

    /// Ends every channel and lane.
    pub(super) fn end(self: &Arc<Self>) {
        self.with(|machine| machine.end(Failure::Reset));
        self.kick();
    }

    /// Has each lane check whether it is still admitted.
    pub(super) fn alert_lanes(&self) {
        let state = self.state.lock();
        state.lanes.iter().flatten().for_each(Link::alert);
    }

    pub(super) fn is_spent(&self) -> bool {
        let state = self.state.lock();
        state.machine.is_spent() && state.dials.iter().all(Option::is_none)
    }

    /// Whether a dial should go on.
    pub(super) fn wants_dial(&self, dial: Dial) -> bool {
        self.state.lock().machine.wants_dial(dial)
    }

    /// A dial has its lane, in this session or another, or has failed.
    pub(super) fn dial_ended(self: &Arc<Self>, link: &Arc<Link>, dial: Dial, why: Option<Failure>) {
        let passing = [ENOMEM, EBUSY, ETIMEDOUT, ECONNRESET, ECANCELED];
        let conclusive = why.is_some_and(|why| !passing.contains(&why.into()));
        let why = why.filter(|&why| why != Failure::Cancelled);
        self.locked(LaneSet::NONE, |state| {
            for slot in &mut state.dials {
                slot.take_if(|other| Arc::ptr_eq(other, link));
            }
            state.machine.dial_ended(dial, now_ms(), why, conclusive);
        });
    }

    /// A link is connected, and its peer is this session's.
    pub(super) fn offer_lane(
        self: &Arc<Self>,
        link: &Arc<Link>,
        handshake: &Handshake,
        peer: Peer,
    ) -> Result<LaneId, Stop> {
        self.locked(LaneSet::NONE, |state| {
            let id = state.machine.offer_lane(handshake, now_ms())?;
            (state.lanes[id.index()], state.peer) = (Some(link.clone()), Some(peer));
            // One of them may have been for the same ports.
            state.dials.iter().flatten().for_each(Kick::kick);
            Ok(id)
        })
    }

    /// Lets a lane go, once `f` has told the protocol the last of it. Only its link calls this.
    pub(super) fn lane_down(self: &Arc<Self>, id: LaneId, f: impl FnOnce(&mut Machine)) {
        self.locked(LaneSet::NONE, |state| {
            f(&mut state.machine);
            state.machine.lane_down(id, now_ms());
            state.lanes[id.index()] = None;
        });
        self.kick();
    }

    /// Gives a peer the channel that it asks for, or the reason why not.
    #[inline(never)]
    fn serve(self: &Arc<Self>, offer: &Offer) {
        let listener = self.node.listener_for(offer.service).ok_or(ENOENT);
        let channel = listener.and_then(|listener| listener.channel(offer));
        if let Ok(channel) = &channel {
            channel.set_session(self);
        }
        let answer = channel.as_ref().map_err(|&error| failure(error));
        if let (false, Ok(channel)) = (self.with(|it| it.answer(offer, answer)), answer) {
            channel.as_arc_borrow().fail(Failure::Reset);
        }
    }

    /// Lets time pass. Returns when to look again, and whether there is news of the peer.
    fn keep_time(self: &Arc<Self>, now: u64) -> (u64, bool) {
        let timing = Timing {
            lane_ms: settings::LANE_TIMEOUT_MS.get().into(),
            silence_ms: settings::PEER_SILENCE_MS.get().into(),
            peer_ms: settings::PEER_TIMEOUT_MS.get().into(),
        };
        let is_stopping = self.node.is_stopping();
        self.locked(LaneSet::NONE, |state| {
            let machine = &mut state.machine;
            let status = machine.status();
            if is_stopping && (status.channels == 0 || status.lanes_up == 0) {
                machine.leave();
            }
            let next = machine.tick(now, &timing);
            if is_stopping || !machine.is_wanted() {
                state.dials.iter().flatten().for_each(Kick::kick);
            }
            state.has_chores = false;
            self.poll_hint.write_once(machine.poll_hint().code());
            stats::BYTES_REPLAYED.add(machine.take_replayed());
            (next, machine.take_news())
        })
    }

    /// Starts the dials that are due, and returns when the next is.
    fn dial_all(self: &Arc<Self>, now: u64) -> u64 {
        for _ in 0..DIALS_MAX {
            let dial = match self.with(|machine| machine.next_dial(now)) {
                Ok(dial) => dial,
                Err(next) => return next,
            };
            if let Err(error) = self.dial(dial) {
                self.with(|it| it.dial_ended(dial, now, Some(failure(error)), false));
            }
        }
        now
    }

    #[inline(never)]
    fn dial(self: &Arc<Self>, dial: Dial) -> Result {
        let target = match dial {
            Dial::Anywhere => self.node.peers.lock().target(self).ok_or(EHOSTUNREACH)?,
            Dial::Between(Pair { peer, .. }, port) => {
                let dest = match peer.medium {
                    Medium::INFINIBAND => Dest::Gid(peer.address),
                    _ => Dest::Ip(peer.address.to_ip()),
                };
                Target::new(dest, port, self.class)
            }
        };
        let prepared = Link::prepare(&self.node)?;
        match self.state.lock().dials.iter_mut().find(|it| it.is_none()) {
            Some(free) => *free = Some(prepared.link.clone()),
            None => return Err(EBUSY),
        }
        prepared.dial(self, dial, target);
        Ok(())
    }
}

impl Task for Session {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        // One offer and one channel a run, so that a peer cannot keep time from passing.
        let (finished, offer) = this.with(|machine| (machine.reap(), machine.next_offer()));
        drop(finished);
        if let Some(offer) = offer {
            this.serve(&offer);
        }
        let now = now_ms();
        let (mut next, has_news) = this.keep_time(now);
        if has_news {
            this.node.peers.lock().review(this);
        }
        if !this.node.is_stopping() {
            next = next.min(this.dial_all(now));
        }
        if this.is_spent() && this.node.peers.lock().remove_if_spent(this) {
            this.work.stop();
            // A client that came from a channel in atomic context may still hold a reference,
            // which must not be the last.
            rcu::synchronize_rcu();
        } else {
            this.kick_in(next.saturating_sub(now));
        }
    }
}
