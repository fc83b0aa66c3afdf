// SPDX-License-Identifier: GPL-2.0

//! A session: its lock, its links, and the work item that keeps its time.

use super::{host::failure, link::Link, serial, Channel, Node};
use crate::{
    os::{
        random,
        task::NoIo,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    path::Dest,
    proto::msg::{
        channel::Offer,
        hello::{Class, Identity},
        session::{self as proto, Handshake, LaneId, Stop},
        Error as Failure,
    },
    rdma, settings,
};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{rcu, Arc, SpinLockIrq},
};

/// Links of a session at once: its lane, one being destroyed, and one being set up by each end.
const LINKS_MAX: usize = 4;

pub(super) type Machine = proto::Session<Arc<Channel>>;

/// Who is at the other end, and how the latest lane got there.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) identity: Identity,
    pub(crate) version: u8,
    pub(crate) addr: Dest,
    /// The local device and its port.
    pub(crate) device: rdma::Name,
    pub(crate) port: u32,
    pub(crate) wire: rdma::Wire,
}

struct State {
    machine: Machine,
    peer: Option<Peer>,
    links: [Option<Arc<Link>>; LINKS_MAX],
    /// One of the links is dialling.
    dialling: bool,
    /// The node is stopping.
    retiring: bool,
}

impl State {
    fn kick_links(&self) {
        self.links.iter().flatten().for_each(Kick::kick);
    }
}

#[pin_data]
pub(crate) struct Session {
    pub(crate) serial: u64,
    pub(crate) class: Class,
    pub(crate) node: Arc<Node>,
    #[pin]
    state: SpinLockIrq<State>,
    #[pin]
    work: Work<Self>,
}

impl Session {
    pub(super) fn new(node: &Arc<Node>, class: Class) -> Result<Arc<Self>> {
        let patience_ms = settings::PEER_TIMEOUT_MS.get().into();
        let state = State {
            machine: Machine::new(now_ms(), patience_ms, random::u64())?,
            peer: None,
            links: Default::default(),
            dialling: false,
            retiring: false,
        };
        Arc::pin_init(
            pin_init!(Self {
                serial: serial(),
                class,
                node: node.clone(),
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

    /// Changes the session from outside its lane, and wakes the lane if that gives it work.
    pub(super) fn with<R>(self: &Arc<Self>, f: impl FnOnce(&mut Machine) -> R) -> R {
        self.locked(|state| {
            let result = f(&mut state.machine);
            if state.machine.has_lane_work() {
                state.kick_links();
            }
            result
        })
    }

    /// Changes the session from a link, which then looks for work by itself.
    pub(super) fn drive<R>(self: &Arc<Self>, f: impl FnOnce(&mut Machine) -> R) -> R {
        self.locked(|state| f(&mut state.machine))
    }

    fn locked<R>(self: &Arc<Self>, f: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state);
        if state.machine.has_chores() {
            self.kick();
        }
        result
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

    /// The peer of `successor` has answered where this session's was expected.
    pub(super) fn give_way_to(self: &Arc<Self>, successor: &Arc<Self>) {
        self.move_opening_to(successor);
        if self.status().credits.is_none() {
            self.end();
        }
    }

    pub(super) fn reconnect(self: &Arc<Self>) {
        self.with(|machine| machine.stop_lane(Stop::Asked));
    }

    /// Ends every channel and lane.
    pub(super) fn end(self: &Arc<Self>) {
        self.locked(|state| {
            state.machine.end(Failure::Reset);
            state.kick_links();
        });
        self.kick();
    }

    /// Ends the session once its channels have finished closing, or cannot.
    pub(super) fn retire(self: &Arc<Self>) {
        self.state.lock().retiring = true;
        self.kick();
    }

    /// Whether a link that is being set up should go on.
    pub(super) fn wants_link(&self, dialling: bool) -> bool {
        let state = self.state.lock();
        !state.retiring && (!dialling || state.machine.status().channels > 0)
    }

    pub(super) fn is_spent(&self) -> bool {
        let state = self.state.lock();
        state.machine.is_spent() && state.links.iter().all(Option::is_none)
    }

    pub(super) fn add_link(&self, link: &Arc<Link>, dialling: bool) -> Result<(), Failure> {
        let mut state = self.state.lock();
        let free = state.links.iter_mut().find(|link| link.is_none());
        *free.ok_or(Failure::Reset)? = Some(link.clone());
        state.dialling |= dialling;
        Ok(())
    }

    /// Lets a link go, and tells the protocol through `f` what became of it.
    pub(super) fn remove_link(
        self: &Arc<Self>,
        link: &Arc<Link>,
        dialling: bool,
        f: impl FnOnce(&mut Machine),
    ) {
        self.locked(|state| {
            for slot in &mut state.links {
                slot.take_if(|other| Arc::ptr_eq(other, link));
            }
            state.dialling &= !dialling;
            f(&mut state.machine);
            state.kick_links();
        });
        self.kick();
    }

    /// One of its links is connected.
    pub(super) fn offer_lane(&self, handshake: &Handshake, peer: Peer, dialling: bool) -> LaneId {
        let mut state = self.state.lock();
        state.dialling &= !dialling;
        state.peer = Some(peer);
        state.kick_links();
        state.machine.offer_lane(handshake)
    }

    /// Gives a peer the channel that it asks for, or the reason why not.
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

    /// Lets time pass. Returns when to look again, and whether to dial.
    fn keep_time(self: &Arc<Self>, now: u64) -> (u64, bool) {
        self.locked(|state| {
            let next_tick = state.machine.tick(now);
            let status = state.machine.status();
            if state.retiring && (status.channels == 0 || status.credits.is_none()) {
                state.machine.end(Failure::Reset);
            }
            // Links that are being set up have no timer of their own.
            let settled = status.credits.is_some() && state.links.iter().flatten().count() == 1;
            if !settled || state.machine.has_lane_work() {
                state.kick_links();
            }
            match state.machine.dial_at().filter(|_| !state.dialling) {
                Some(time) if time <= now => (next_tick, true),
                Some(time) => (next_tick.min(time), false),
                None => (next_tick, false),
            }
        })
    }

    fn dial(self: &Arc<Self>, now: u64) {
        let Some(target) = self.node.peers.lock().target(self) else {
            return;
        };
        match Link::reserve(self, true) {
            Ok(link) => link.dial(target),
            Err(_) => self.with(|machine| machine.dial_failed(now, None)),
        }
    }
}

impl Task for Session {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        // One offer and one channel a run, so that a peer cannot keep time from passing.
        drop(this.drive(Machine::reap));
        if let Some(offer) = this.drive(|machine| machine.next_offer()) {
            this.serve(&offer);
        }
        let now = now_ms();
        let (next, dial) = this.keep_time(now);
        if dial {
            this.dial(now);
        }
        if this.is_spent() && this.node.peers.lock().remove_if_spent(this) {
            this.work.stop();
            // A client that came from a channel in atomic context may still hold a reference,
            // which must not be the last.
            rcu::synchronize_rcu();
        } else {
            this.kick_in(next - now);
        }
    }
}
