// SPDX-License-Identifier: GPL-2.0

//! One end of a channel: its lock, and whom a change under that lock concerns.
//!
//! A channel knows what is above it only by traits: its client as an [`Owner`], its queues as
//! [`Transmitter`]s, and its session as an [`Inbox`].

mod callbacks;
mod calls;
mod gate;
mod handler;
mod host;
mod inbox;

use self::inbox::Listing;
pub(super) use self::{
    calls::deadline_in,
    gate::{Admission, Gate},
    host::Kernel,
    inbox::Inbox,
};
pub(crate) use self::{
    handler::{Acceptor, Handler},
    host::{Buffer, Op},
};
use super::{
    info::Peer,
    poll_policy::PollMode,
    transport::Target,
    workers::{Slot, Workers},
};
use crate::{
    account::Account,
    os::{
        cpu,
        serial::serial,
        task::cond_resched,
        time::now_ms,
        wait,
        work::{new_work, Deferred, Kick, Task, Work},
    },
    proto::msg::{
        channel::{self as proto, Buffers, ChannelHandle, Config, Offer, Request, Wakes},
        Error as Failure, Name,
    },
    rdma::Gid,
    stats,
};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed, Release},
        lock::spinlock::SpinLockIrqGuard,
        Arc, ArcBorrow, SpinLockIrq,
    },
};

type Machine = proto::Channel<Kernel>;
type Guard<'a> = SpinLockIrqGuard<'a, State>;

/// A reference to a channel for queues and sessions, which drop it under their locks.
pub(super) type ChannelRef = Deferred<Channel>;

/// The client that a channel belongs to.
pub(super) trait Owner: Send + Sync {
    fn account(&self) -> &Arc<Account>;

    fn workers(&self) -> &Workers;
    fn poll_hint(&self) -> PollMode;
    fn is_stopping(&self) -> bool;
    /// Keeps the channel until [`Self::remove`].
    fn add(&self, channel: &Arc<Channel>) -> Result;
    fn remove(&self, channel: &Channel);
}

/// A queue, as its channels see it. Its last reference may be dropped in any context.
pub(crate) trait Transmitter: Send + Sync {
    /// Sends what a channel has, if the queue is not busy. Any context, with no lock of Ferry's held.
    fn request(self: ArcBorrow<'_, Self>, request: Request);
    /// The same, but leaves that to the queue's work item, which runs when the caller's ends or sleeps.
    fn request_later(self: ArcBorrow<'_, Self>, request: Request);
    /// A channel's work item has nothing more to do, and nor has its CPU.
    fn poll_if_dense(self: ArcBorrow<'_, Self>);
}

/// Who asks for a channel.
pub(super) enum Origin<'a> {
    /// With the time at which it gives up.
    Client(&'a Target, u64),
    Peer(&'a Offer, Admission),
}

struct State {
    machine: Machine,
    session: Option<Arc<Inbox>>,
    listing: Listing,
    /// A message has been handed to a queue since the work item last started.
    has_sent: bool,
}

/// One end of a channel. Its client keeps it alive until it is closed.
///
/// Only [`Self::close`] and [`Self::revoke`] may sleep.
#[pin_data]
pub(crate) struct Channel {
    pub(crate) serial: u64,
    pub(crate) service: Name,
    /// Where its client asked it to go. Only the opener has one.
    pub(super) target: Option<KBox<Target>>,
    client: Arc<dyn Owner>,
    /// The client's, with no call to get it.
    account: Arc<Account>,
    /// Taken under a queue's locks or a session's.
    #[pin]
    state: SpinLockIrq<State>,
    /// The CPU that its client has named, and the one on which it last asked for its session.
    home_cpu: Option<u32>,
    last_cpu: Atomic<u32>,
    /// The last callback has returned.
    closed: Atomic<bool>,
    /// Makes the callbacks that may sleep, and keeps the deadlines.
    #[pin]
    work: Work<Self>,
    _slot: Slot,
    admission: Option<Admission>,
}

/// A channel's request, on its way from the channel's lock to a queue's.
#[must_use]
pub(super) struct Pending {
    queue: Arc<dyn Transmitter>,
    request: Request,
    /// Present if the channel has requests for other queues too.
    rest: Option<ChannelRef>,
}

impl Pending {
    fn take(channel: ArcBorrow<'_, Channel>, state: &mut State) -> Option<Self> {
        let (queue, request) = state.machine.poll_request()?;
        Some(Self {
            queue,
            request,
            rest: (!request.is_last).then(|| channel.into()),
        })
    }

    /// Passes the request on, and any others of its channel.
    pub(super) fn send(self) {
        self.queue.as_arc_borrow().request(self.request);
        if let Some(channel) = self.rest {
            Self::send_rest(&channel);
        }
    }

    fn send_rest(channel: &ChannelRef) {
        loop {
            let next = channel.state.lock().machine.poll_request();
            let Some((queue, request)) = next else {
                return;
            };
            queue.as_arc_borrow().request(request);
        }
    }

    /// Returns the request if it is the only one and is for `queue`, which is about to take its own
    /// lock anyway. Otherwise passes it on.
    pub(super) fn send_unless_for(self, queue: &impl Transmitter) -> Option<Request> {
        if self.rest.is_none() && core::ptr::addr_eq(&*self.queue, queue) {
            return Some(self.request);
        }
        self.send();
        None
    }
}

impl Channel {
    /// Makes a channel of `client`.
    pub(super) fn new(
        client: Arc<dyn Owner>,
        config: Config,
        handler: KBox<dyn Handler>,
        origin: Origin<'_>,
    ) -> Result<Arc<Self>> {
        let account = client.account().clone();
        let paying = account.pay();
        let mut buffers = KBox::new(Buffers::initial(&config)?, GFP_KERNEL)?;
        drop(paying);
        let (target, admission, offer, deadline) = match origin {
            Origin::Client(target, deadline) => (
                Some(KBox::new(target.clone(), GFP_KERNEL)?),
                None,
                None,
                deadline,
            ),
            Origin::Peer(offer, admission) => (None, Some(admission), Some(offer), 0),
        };
        let worker = client.workers().slot()?;
        let queue = worker.queue().clone();
        let init = pin_init!(Self {
            serial: serial(),
            service: config.service,
            target,
            client,
            account,
            state <- new_spinlock_irq!(State {
                machine: match offer {
                    Some(offer) => Machine::offered(config, offer),
                    None => Machine::open(config, deadline),
                },
                session: None,
                listing: Listing::default(),
                has_sent: false,
            }),
            home_cpu: config.cpu,
            last_cpu: Atomic::new(0),
            closed: Atomic::new(false),
            work <- new_work!(&queue),
            _slot: worker,
            admission,
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        this.work.prefer(config.cpu);
        this.state.lock().machine.equip(handler, &mut buffers);
        let (callers, id) = (this.client.workers().callers(), this.work.id());
        callers.add(id)?;
        this.client.add(&this).inspect_err(|_| callers.remove(id))?;
        Ok(this)
    }

    fn wake(self: ArcBorrow<'_, Self>, state: &mut State, wakes: Wakes) {
        if wakes.is_any() {
            self.wake_any(state, wakes);
        }
    }

    fn wake_any(self: ArcBorrow<'_, Self>, state: &mut State, wakes: Wakes) {
        if wakes.client {
            self.kick();
        }
        if wakes.timer {
            self.kick_in(state.machine.deadline().saturating_sub(now_ms()));
        }
        if wakes.revokers {
            wait::wake(&self.state);
        }
        if wakes.session {
            self.last_cpu.store(cpu::current(), Relaxed);
            Inbox::push(self, state);
        }
        if wakes.replayed != 0 {
            self.account
                .add(stats::BYTES_REPLAYED, wakes.replayed.into());
        }
    }

    /// Ends a change that no queue has made.
    ///
    /// Once the lock is dropped, a callback may close the channel and so free it.
    fn unlock(self: ArcBorrow<'_, Self>, mut state: Guard<'_>) -> Option<Pending> {
        let wakes = state.machine.poll_wakes();
        self.wake(&mut state, wakes);
        Pending::take(self, &mut state)
    }

    fn unlock_and_send(self: ArcBorrow<'_, Self>, state: Guard<'_>) {
        if let Some(pending) = self.unlock(state) {
            pending.send();
        }
    }

    fn update<R>(self: ArcBorrow<'_, Self>, f: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state);
        self.unlock_and_send(state);
        result
    }

    /// Ends a channel that cannot have a place in a session.
    pub(super) fn fail(self: ArcBorrow<'_, Self>, why: Failure) {
        self.update(|state| state.machine.lose(why));
    }

    pub(super) fn is_opening(&self) -> bool {
        self.state.lock().machine.is_opening()
    }

    /// How the channel's client would like queues to wait for completions.
    pub(super) fn poll_hint(&self) -> PollMode {
        self.client.poll_hint()
    }

    pub(super) fn is_for(&self, target: &Target) -> bool {
        self.target.as_deref() == Some(target)
    }

    /// See [`Machine::expect_address`].
    pub(super) fn expect_address(&self, address: Option<Gid>) {
        self.state.lock().machine.expect_address(address);
    }

    /// See [`Machine::misdirected`].
    pub(super) fn misdirected(&self) -> Option<Gid> {
        self.state.lock().machine.misdirected()
    }

    /// Precedes the channel's joining the session that has this inbox.
    pub(super) fn set_session(&self, inbox: &Arc<Inbox>) {
        let _previous = self.state.lock().session.replace(inbox.clone());
    }

    /// The serial number of its session.
    pub(crate) fn session(&self) -> Option<u64> {
        Some(self.state.lock().session.as_ref()?.info.serial)
    }

    pub(crate) fn status(&self) -> proto::Status {
        self.state.lock().machine.status()
    }

    /// Nothing while the channel opens, since it may yet move to another session.
    pub(crate) fn peer(&self) -> Option<Peer> {
        let state = self.state.lock();
        let inbox = state
            .session
            .as_ref()
            .filter(|_| !state.machine.is_opening())?;
        let peer = inbox.info.peer.lock().clone();
        peer
    }

    /// Follows the last callback.
    fn finish(&self) {
        self.work.stop();
        self.client.workers().callers().remove(self.work.id());
        self.client.remove(self);
        self.closed.store(true, Release);
        wait::wake(&self.closed);
    }
}

impl Task for Channel {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        this.as_arc_borrow().call_back_in_thread();
    }
}

impl ChannelHandle for ChannelRef {
    type Host = Kernel;

    fn with<R>(&self, f: impl FnOnce(&mut Machine) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state.machine);
        let wakes = state.machine.poll_wakes();
        self.as_arc_borrow().wake(&mut state, wakes);
        result
    }

    fn update<R>(&self, f: impl FnOnce(&mut Machine) -> R) -> R {
        // Only a session calls this, in a thread, and perhaps for each of thousands of channels.
        cond_resched();
        self.as_arc_borrow().update(|state| f(&mut state.machine))
    }

    fn cpu(&self) -> u32 {
        self.home_cpu.unwrap_or_else(|| self.last_cpu.load(Relaxed))
    }
}
