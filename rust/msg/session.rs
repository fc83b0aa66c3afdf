// SPDX-License-Identifier: GPL-2.0

//! A session: its lock, its links, and the work item that keeps its time.
//!
//! That work item allocates nothing and takes no mutex, so timeouts pass however short memory is.
//! All else that a session needs of a thread is left to its [`Chores`].

mod chores;

use self::chores::Chores;
use super::{link::Link, serial, Channel, Node, Target};
use crate::{
    os::{
        once::{ReadOnce, WriteOnce},
        random,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    path::Dest,
    proto::msg::{
        channel::Request,
        hello::{Class, Identity},
        lane_set::{LaneSet, LANES_MAX},
        plan::Pair,
        polling::Mode,
        session::{self as proto, Dial, Handshake, LaneId, LaneStatus, Stop, Timing},
        Error as Failure, NEVER,
    },
    rdma, settings, stats,
};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{atomic::Atomic, Arc, SpinLockIrq},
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
    /// Absent once the session has been removed.
    chores: Option<Arc<Chores>>,
    /// The clock, and the chores, have been kicked for what the machine wants of them.
    is_hurried: bool,
    has_chores: bool,
    /// The chores have yet to pass on news of the peer, and to announce the ports again.
    has_news: bool,
    must_announce: bool,
}

impl State {
    fn is_spent(&self) -> bool {
        self.machine.is_spent() && !self.has_news && self.dials.iter().all(Option::is_none)
    }
}

#[pin_data]
pub(crate) struct Session {
    pub(crate) serial: u64,
    pub(crate) class: Class,
    pub(crate) node: Arc<Node>,
    /// What the clients of its channels ask for, as in the `poll_mode` setting.
    poll_hint: Atomic<u32>,
    /// None of its lanes has had a device that bounces DMA, or does not snoop the CPU's caches.
    pub(super) is_coherent: Atomic<bool>,
    #[pin]
    state: SpinLockIrq<State>,
    #[pin]
    work: Work<Self>,
}

impl Session {
    /// The session has to be kicked. It then removes itself once it is spent.
    #[inline(never)]
    pub(super) fn new(node: &Arc<Node>, class: Class) -> Result<Arc<Self>> {
        let state = State {
            machine: Machine::new(now_ms(), random::u64())?,
            peer: None,
            lanes: Default::default(),
            dials: Default::default(),
            chores: None,
            is_hurried: false,
            has_chores: false,
            has_news: false,
            must_announce: false,
        };
        let this = Arc::pin_init(
            pin_init!(Self {
                serial: serial(),
                class,
                node: node.clone(),
                poll_hint: Atomic::new(0),
                is_coherent: Atomic::new(true),
                state <- new_spinlock_irq!(state),
                work <- new_work!(&node.shared.clock),
            }),
            GFP_KERNEL,
        )?;
        let chores = Chores::new(&this)?;
        this.state.lock().chores = Some(chores);
        Ok(this)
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
        if state.machine.is_hurried() && !core::mem::replace(&mut state.is_hurried, true) {
            self.kick();
        }
        if state.machine.has_channel_chores() && !core::mem::replace(&mut state.has_chores, true) {
            state.chores.iter().for_each(Kick::kick);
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

    /// Moves the channels that the peer has not answered, or only those for one destination.
    pub(super) fn move_opening_to(self: &Arc<Self>, successor: &Arc<Self>, only: Option<&Target>) {
        let is_meant = |channel: &Arc<Channel>| only.is_none_or(|it| channel.is_for(it));
        while let Some(channel) = self.with(|machine| machine.detach_opening(is_meant)) {
            // A dial has just found the successor at that destination.
            if only.is_some() {
                channel.expect_address(None);
            }
            if let Err(why) = successor.attach(&channel) {
                channel.as_arc_borrow().fail(why);
            }
        }
    }

    /// The destination of one of the channels that wait to open. They take turns.
    pub(super) fn awaited_target(&self, turn: usize) -> Option<Target> {
        let machine = &self.state.lock().machine;
        let index = turn.checked_rem(machine.opening().count())?;
        let channel = machine.opening().nth(index)?;
        channel.target.clone()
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
        self.state.lock().is_spent()
    }

    /// Whether a dial should go on.
    pub(super) fn wants_dial(&self, dial: Dial) -> bool {
        self.state.lock().machine.wants_dial(dial)
    }

    /// A dial has its lane, in this session or another, or has failed.
    pub(super) fn dial_ended(
        self: &Arc<Self>,
        link: &Arc<Link>,
        dial: Dial,
        target: &Target,
        why: Option<Failure>,
    ) {
        // Either end may be short of something, and have it again at the next attempt.
        let passing = [
            ENOMEM, ENOSPC, ENOBUFS, EAGAIN, EBUSY, ETIMEDOUT, ECONNRESET, ECANCELED,
        ];
        let conclusive =
            why.filter(|&why| dial == Dial::Anywhere && !passing.contains(&why.into()));
        let (why, now) = (why.filter(|&why| why != Failure::Cancelled), now_ms());
        self.locked(LaneSet::NONE, |state| {
            for slot in &mut state.dials {
                slot.take_if(|other| Arc::ptr_eq(other, link));
            }
            state.machine.dial_ended(dial, now, why);
            if let Some(why) = conclusive {
                state
                    .machine
                    .unreachable(now, why, |channel| channel.is_for(target));
            }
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

    /// Lets time pass, and returns when to look again.
    fn keep_time(self: &Arc<Self>, now: u64) -> u64 {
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
            let next_tick = machine.tick(now, &timing);
            if is_stopping || !machine.is_wanted() {
                state.dials.iter().flatten().for_each(Kick::kick);
            }
            self.poll_hint.write_once(machine.poll_hint().code());
            stats::BYTES_REPLAYED.add(machine.take_replayed());
            state.has_news |= machine.take_news();
            state.must_announce |= machine.take_announcement_due();
            state.is_hurried = false;

            let next_dial = if is_stopping {
                NEVER
            } else {
                machine.dial_due()
            };
            if state.has_news || state.must_announce || next_dial <= now || state.is_spent() {
                state.chores.iter().for_each(Kick::kick);
            }
            // The chores kick the clock once they have made the dials that are due.
            next_tick.min(if next_dial > now { next_dial } else { NEVER })
        })
    }
}

impl Task for Session {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let now = now_ms();
        this.kick_in(this.keep_time(now).saturating_sub(now));
    }
}
