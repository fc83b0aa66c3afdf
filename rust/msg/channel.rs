// SPDX-License-Identifier: GPL-2.0

//! One end of a channel: its lock, and whom a change under that lock concerns.
//!
//! A channel knows what is above it only by traits: its client as an [`ChannelOwner`], its queues as
//! [`Transmitter`]s, and its session as an [`SessionInbox`].

mod callbacks;
mod calls;
mod handler;
mod host;
mod inbox;
mod quota;

use self::inbox::InboxLink;
pub(super) use self::{
    calls::deadline_in,
    host::KernelHost,
    inbox::SessionInbox,
    quota::{AcceptQuota, QuotaCharge},
};
pub(crate) use self::{
    handler::{ChannelHandler, HandlerFactory},
    host::{Buffer, Op},
};
use super::{
    connection::PeerTarget,
    info::PeerInfo,
    poll_policy::PollMode,
    workqueues::{ClientWorkqueues, WorkqueueSlot},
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
        channel::{
            self as proto, ChannelBuffers, ChannelConfig, ChannelHandle, Offer, ScheduleRequest,
            Wakes,
        },
        Error as ProtoError, Name,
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

type ProtoChannel = proto::Channel<KernelHost>;
type ChannelGuard<'a> = SpinLockIrqGuard<'a, ChannelState>;

/// A reference to a channel for queues and sessions, which drop it under their locks.
pub(super) type ChannelRef = Deferred<Channel>;

/// The client that a channel belongs to.
pub(super) trait ChannelOwner: Send + Sync {
    fn account(&self) -> &Arc<Account>;

    fn workqueues(&self) -> &ClientWorkqueues;
    fn poll_hint(&self) -> PollMode;
    fn is_stopping(&self) -> bool;
    /// Keeps the channel until [`Self::remove_channel`].
    fn add_channel(&self, channel: &Arc<Channel>) -> Result;
    fn remove_channel(&self, channel: &Channel);
}

/// A queue, as its channels see it. Its last reference may be dropped in any context.
pub(crate) trait Transmitter: Send + Sync {
    /// Sends what a channel has, if the queue is not busy. Any context, with no lock of Ferry's held.
    fn schedule(self: ArcBorrow<'_, Self>, request: ScheduleRequest);
    /// The same, but leaves that to the queue's work item, which runs when the caller's ends or sleeps.
    fn schedule_later(self: ArcBorrow<'_, Self>, request: ScheduleRequest);
    /// A channel's work item has nothing more to do, and nor has its CPU.
    fn poll_if_dense(self: ArcBorrow<'_, Self>);
}

/// Who asks for a channel.
pub(super) enum Opener<'a> {
    /// With the time at which it gives up.
    Local(&'a PeerTarget, u64),
    Peer(&'a Offer, QuotaCharge),
}

struct ChannelState {
    proto: ProtoChannel,
    session: Option<Arc<SessionInbox>>,
    inbox_link: InboxLink,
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
    pub(super) target: Option<KBox<PeerTarget>>,
    client: Arc<dyn ChannelOwner>,
    /// The client's, with no call to get it.
    account: Arc<Account>,
    /// Taken under a queue's locks or a session's.
    #[pin]
    state: SpinLockIrq<ChannelState>,
    /// The CPU that its client has named, and the one on which it last asked for its session.
    pinned_cpu: Option<u32>,
    last_cpu: Atomic<u32>,
    /// The last callback has returned.
    closed: Atomic<bool>,
    /// Makes the callbacks that may sleep, and keeps the deadlines.
    #[pin]
    work: Work<Self>,
    _slot: WorkqueueSlot,
    charge: Option<QuotaCharge>,
}

/// A channel's request, on its way from the channel's lock to a queue's.
#[must_use]
pub(super) struct PendingSchedule {
    queue: Arc<dyn Transmitter>,
    request: ScheduleRequest,
    /// Present if the channel has requests for other queues too.
    rest: Option<ChannelRef>,
}

impl PendingSchedule {
    fn take(channel: ArcBorrow<'_, Channel>, state: &mut ChannelState) -> Option<Self> {
        let (queue, request) = state.proto.poll_schedule_request()?;
        Some(Self {
            queue,
            request,
            rest: (!request.is_last).then(|| channel.into()),
        })
    }

    /// Passes the request on, and any others of its channel.
    pub(super) fn dispatch(self) {
        self.queue.as_arc_borrow().schedule(self.request);
        if let Some(channel) = self.rest {
            Self::dispatch_rest(&channel);
        }
    }

    fn dispatch_rest(channel: &ChannelRef) {
        loop {
            let next = channel.state.lock().proto.poll_schedule_request();
            let Some((queue, request)) = next else {
                return;
            };
            queue.as_arc_borrow().schedule(request);
        }
    }

    /// Returns the request if it is the only one and is for `workqueue`, which is about to take its own
    /// lock anyway. Otherwise passes it on.
    pub(super) fn dispatch_unless_for(self, queue: &impl Transmitter) -> Option<ScheduleRequest> {
        if self.rest.is_none() && core::ptr::addr_eq(&*self.queue, queue) {
            return Some(self.request);
        }
        self.dispatch();
        None
    }
}

impl Channel {
    /// Makes a channel of `client`.
    pub(super) fn new(
        client: Arc<dyn ChannelOwner>,
        config: ChannelConfig,
        handler: KBox<dyn ChannelHandler>,
        origin: Opener<'_>,
    ) -> Result<Arc<Self>> {
        let account = client.account().clone();
        let paying = account.pay();
        let mut buffers = KBox::new(ChannelBuffers::initial(&config)?, GFP_KERNEL)?;
        drop(paying);
        let (target, admission, offer, deadline) = match origin {
            Opener::Local(target, deadline) => (
                Some(KBox::new(target.clone(), GFP_KERNEL)?),
                None,
                None,
                deadline,
            ),
            Opener::Peer(offer, admission) => (None, Some(admission), Some(offer), 0),
        };
        let worker = client.workqueues().take_slot()?;
        let queue = worker.workqueue().clone();
        let init = pin_init!(Self {
            serial: serial(),
            service: config.service,
            target,
            client,
            account,
            state <- new_spinlock_irq!(ChannelState {
                proto: match offer {
                    Some(offer) => ProtoChannel::offered(config, offer),
                    None => ProtoChannel::open(config, deadline),
                },
                session: None,
                inbox_link: InboxLink::default(),
                has_sent: false,
            }),
            pinned_cpu: config.cpu,
            last_cpu: Atomic::new(0),
            closed: Atomic::new(false),
            work <- new_work!(&queue),
            _slot: worker,
            charge: admission,
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        this.work.prefer(config.cpu);
        this.state.lock().proto.init(handler, &mut buffers);
        let (callers, id) = (this.client.workqueues().work_items(), this.work.id());
        callers.add(id)?;
        this.client
            .add_channel(&this)
            .inspect_err(|_| callers.remove(id))?;
        Ok(this)
    }

    fn wake(self: ArcBorrow<'_, Self>, state: &mut ChannelState, wakes: Wakes) {
        if wakes.is_any() {
            self.wake_any(state, wakes);
        }
    }

    fn wake_any(self: ArcBorrow<'_, Self>, state: &mut ChannelState, wakes: Wakes) {
        if wakes.client {
            self.kick();
        }
        if wakes.timer {
            self.kick_in(state.proto.deadline().saturating_sub(now_ms()));
        }
        if wakes.revokers {
            wait::wake(&self.state);
        }
        if wakes.session {
            self.last_cpu.store(cpu::current(), Relaxed);
            SessionInbox::push(self, state);
        }
        if wakes.retransmitted != 0 {
            self.account
                .add(stats::BYTES_REPLAYED, wakes.retransmitted.into());
        }
    }

    /// Ends a change that no queue has made.
    ///
    /// Once the lock is dropped, a callback may close the channel and so free it.
    fn unlock(self: ArcBorrow<'_, Self>, mut state: ChannelGuard<'_>) -> Option<PendingSchedule> {
        let wakes = state.proto.poll_wakes();
        self.wake(&mut state, wakes);
        PendingSchedule::take(self, &mut state)
    }

    fn unlock_and_dispatch(self: ArcBorrow<'_, Self>, state: ChannelGuard<'_>) {
        if let Some(pending) = self.unlock(state) {
            pending.dispatch();
        }
    }

    fn update<R>(self: ArcBorrow<'_, Self>, f: impl FnOnce(&mut ChannelState) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state);
        self.unlock_and_dispatch(state);
        result
    }

    /// Ends a channel that cannot have a place in a session.
    pub(super) fn fail(self: ArcBorrow<'_, Self>, why: ProtoError) {
        self.update(|state| state.proto.terminate(why));
    }

    pub(super) fn is_opening(&self) -> bool {
        self.state.lock().proto.is_opening()
    }

    /// How the channel's client would like queues to wait for completions.
    pub(super) fn poll_hint(&self) -> PollMode {
        self.client.poll_hint()
    }

    pub(super) fn is_for(&self, target: &PeerTarget) -> bool {
        self.target.as_deref() == Some(target)
    }

    /// See [`ProtoChannel::expect_address`].
    pub(super) fn expect_address(&self, address: Option<Gid>) {
        self.state.lock().proto.expect_address(address);
    }

    /// See [`ProtoChannel::misdirected_address`].
    pub(super) fn misdirected_address(&self) -> Option<Gid> {
        self.state.lock().proto.misdirected_address()
    }

    /// Precedes the channel's joining the session that has this inbox.
    pub(super) fn set_session(&self, inbox: &Arc<SessionInbox>) {
        let _previous = self.state.lock().session.replace(inbox.clone());
    }

    /// The serial number of its session.
    pub(crate) fn session_serial(&self) -> Option<u64> {
        Some(self.state.lock().session.as_ref()?.info.serial)
    }

    pub(crate) fn status(&self) -> proto::ChannelStatus {
        self.state.lock().proto.status()
    }

    /// Nothing while the channel opens, since it may yet move to another session.
    pub(crate) fn peer(&self) -> Option<PeerInfo> {
        let state = self.state.lock();
        let inbox = state
            .session
            .as_ref()
            .filter(|_| !state.proto.is_opening())?;
        let peer = inbox.info.peer.lock().clone();
        peer
    }

    /// Follows the last callback.
    fn finish(&self) {
        self.work.stop();
        self.client.workqueues().work_items().remove(self.work.id());
        self.client.remove_channel(self);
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
    type Host = KernelHost;

    fn with<R>(&self, f: impl FnOnce(&mut ProtoChannel) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state.proto);
        let wakes = state.proto.poll_wakes();
        self.as_arc_borrow().wake(&mut state, wakes);
        result
    }

    fn update<R>(&self, f: impl FnOnce(&mut ProtoChannel) -> R) -> R {
        // Only a session calls this, in a thread, and perhaps for each of thousands of channels.
        cond_resched();
        self.as_arc_borrow().update(|state| f(&mut state.proto))
    }

    fn cpu(&self) -> u32 {
        self.pinned_cpu
            .unwrap_or_else(|| self.last_cpu.load(Relaxed))
    }
}
