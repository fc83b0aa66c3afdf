// SPDX-License-Identifier: GPL-2.0

//! One end of a channel: the protocol's state under a spinlock, and the work item for callbacks.
//!
//! A change under the lock may need other objects to act. The channel wakes its work item and its
//! session before it unlocks. It calls a queue only after it has unlocked, through a
//! [`PendingSchedule`], because a queue's lock is taken before a channel's.
//!
//! A channel knows its client as a [`ChannelOwner`], its queues as [`Transmitter`]s, and its
//! session by a [`SessionInbox`].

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
    info::{PeerInfo, SessionInfo},
    poll_policy::PollMode,
    workqueues::{ClientWorkqueues, WorkqueueSlot},
};
use crate::{
    account::Account,
    os::{
        cgroup::Cgroup,
        cpu,
        serial::serial,
        task::cond_resched,
        time::now_ms,
        wait,
        work::{new_work, DeferredDrop, Kick, Task, Work},
    },
    path::Dest,
    proto::msg::{
        channel::{
            self as proto, ChannelBuffers, ChannelConfig, ChannelHandle, ConnectData, Offer,
            ScheduleRequest, Wakes,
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

/// The reference to a channel that queues and sessions keep. It may be dropped under their locks.
pub(crate) type ChannelRef = DeferredDrop<Channel>;

/// The client that a channel belongs to.
pub(super) trait ChannelOwner: Send + Sync {
    fn account(&self) -> &Arc<Account>;
    fn workqueues(&self) -> &ClientWorkqueues;
    fn poll_hint(&self) -> PollMode;
    fn is_stopping(&self) -> bool;
    /// Whether `dest` is known to be an address of the session's peer. May sleep.
    fn peer_has(&self, session: &SessionInfo, dest: &Dest) -> bool;
    /// Calls `visit` with each of the client's channels, with no lock held. May sleep.
    fn for_each_channel(&self, visit: &dyn Fn(ArcBorrow<'_, Channel>));
    /// Keeps the channel alive until [`Self::remove_channel`]. Both may sleep.
    fn add_channel(&self, channel: &Arc<Channel>) -> Result;
    fn remove_channel(&self, channel: &Channel);
}

/// A queue, as its channels see it. Its last reference may be dropped in any context.
pub(crate) trait Transmitter: Send + Sync {
    /// Schedules a channel, and posts its frames unless the queue is busy. Any context, but the
    /// caller must hold no `Queue::sending` or `Channel::state` lock.
    fn schedule(self: ArcBorrow<'_, Self>, request: ScheduleRequest);
    /// Schedules a channel, and leaves posting to the queue's work item. On the caller's CPU, that
    /// item runs once the caller's own work item returns or sleeps.
    fn schedule_later(self: ArcBorrow<'_, Self>, request: ScheduleRequest);
    /// Starts polling if the polling policy advises it. A channel's work item calls this when it
    /// has finished, and nothing else waits for the CPU.
    fn poll_if_dense(self: ArcBorrow<'_, Self>);
    /// Takes completions in a client's thread until `done` holds, and returns whether it does.
    fn poll_in_caller(
        self: ArcBorrow<'_, Self>,
        max_us: u32,
        done: &mut dyn FnMut() -> bool,
    ) -> bool;
}

/// The end that opens a channel.
pub(super) enum Opener<'a> {
    /// This end.
    Local {
        target: &'a PeerTarget,
        /// When to give the opening up.
        deadline: u64,
        /// For the service.
        data: &'a [u8],
        /// The channel only watches the service.
        is_watch: bool,
    },
    /// The peer, with its offer and the channel's charge against the node's limit.
    Peer(&'a Offer, QuotaCharge),
}

struct ChannelState {
    proto: ProtoChannel,
    /// The inbox of the channel's session, once the channel has been given a session.
    inbox: Option<Arc<SessionInbox>>,
    inbox_link: InboxLink,
    /// [`Channel::send`] has called a queue since the work item last started.
    has_sent: bool,
}

/// One end of a channel. Its client keeps it alive until its last callback has returned.
///
/// Of the calls that a client makes on a channel, only [`Self::close`], [`Self::revoke`] and
/// [`Self::peer_has`] may sleep. The others may be made in any context.
#[pin_data]
pub(crate) struct Channel {
    pub(crate) serial: u64,
    pub(crate) service: Name,
    /// The destination that the client gave. Only the opener's end has a target.
    pub(super) target: Option<KBox<PeerTarget>>,
    /// What the peer has sent with its `Open`, if anything.
    connect_data: Option<KBox<ConnectData>>,
    /// If known, this cgroup pays for an elastic channel's buffers, instead of the account's.
    pub(crate) cgroup: Cgroup,
    client: Arc<dyn ChannelOwner>,
    /// The client's account, kept here to save a dynamic call for each message.
    account: Arc<Account>,
    /// May be taken under a queue's locks or a session's lock.
    #[pin]
    state: SpinLockIrq<ChannelState>,
    /// The CPU that the client has asked for.
    pinned_cpu: Option<u32>,
    /// The CPU on which the channel last woke its session.
    last_cpu: Atomic<u32>,
    /// The last callback has returned.
    closed: Atomic<bool>,
    /// Makes the callbacks that may sleep, and expires deadlines.
    #[pin]
    work: Work<Self>,
    _slot: WorkqueueSlot,
    /// Only the acceptor's end has a charge.
    charge: Option<QuotaCharge>,
    /// A peer has opened the channel only to watch the service.
    is_peer_watching: bool,
}

/// A [`ScheduleRequest`] that was taken under the channel's lock, to be passed to its queue after
/// that lock is released.
#[must_use]
pub(super) struct PendingSchedule {
    queue: Arc<dyn Transmitter>,
    request: ScheduleRequest,
    /// The channel, if it has requests for other queues too.
    rest: Option<ChannelRef>,
}

impl PendingSchedule {
    #[inline(always)]
    fn take(channel: ArcBorrow<'_, Channel>, state: &mut ChannelState) -> Option<Self> {
        let (queue, request) = state.proto.poll_schedule_request()?;
        Some(Self {
            queue,
            request,
            rest: (!request.is_last).then(|| channel.into()),
        })
    }

    /// Passes this request and the channel's other requests to their queues.
    #[inline(always)]
    pub(super) fn dispatch(self) {
        self.queue.as_arc_borrow().schedule(self.request);
        if let Some(channel) = self.rest {
            Self::dispatch_rest(&channel);
        }
    }

    #[inline(never)]
    fn dispatch_rest(channel: &ChannelRef) {
        loop {
            let next = channel.state.lock().proto.poll_schedule_request();
            let Some((queue, request)) = next else {
                return;
            };
            queue.as_arc_borrow().schedule(request);
        }
    }

    /// Dispatches the request, unless it is the channel's only request and is for `queue`. In that
    /// case returns it, so that `queue` can handle it when it next takes its own lock.
    pub(super) fn dispatch_unless_for(self, queue: &impl Transmitter) -> Option<ScheduleRequest> {
        if self.rest.is_none() && core::ptr::addr_eq(&*self.queue, queue) {
            return Some(self.request);
        }
        self.dispatch();
        None
    }
}

impl Channel {
    /// Makes a channel that is in no session yet, and adds it to `client`. May sleep.
    pub(super) fn new(
        client: Arc<dyn ChannelOwner>,
        config: ChannelConfig,
        handler: KBox<dyn ChannelHandler>,
        opener: Opener<'_>,
    ) -> Result<Arc<Self>> {
        let account = client.account().clone();
        let charging = account.charge_allocations();
        let mut buffers = KBox::new(ChannelBuffers::initial(&config)?, GFP_KERNEL)?;
        let (mut target, mut open_options, mut connect_data) = (None, None, None);
        match opener {
            Opener::Local {
                target: to,
                data,
                is_watch,
                ..
            } => {
                target = Some(KBox::new(to.clone(), GFP_KERNEL)?);
                open_options = Some((ProtoChannel::copy_connect_data(data)?, is_watch));
            }
            Opener::Peer(offer, _) if offer.data.as_bytes().is_empty() => {}
            Opener::Peer(offer, _) => connect_data = Some(KBox::new(offer.data, GFP_KERNEL)?),
        }
        drop(charging);
        let workqueue_slot = client.workqueues().take_slot()?;
        let init = pin_init!(Self {
            serial: serial(),
            service: config.service,
            target,
            connect_data,
            cgroup: Cgroup::none(),
            client,
            account,
            state <- new_spinlock_irq!(ChannelState {
                proto: match opener {
                    Opener::Local { deadline, .. } => ProtoChannel::open(config, deadline),
                    Opener::Peer(offer, _) => ProtoChannel::offered(config, offer),
                },
                inbox: None,
                inbox_link: InboxLink::default(),
                has_sent: false,
            }),
            pinned_cpu: config.cpu,
            last_cpu: Atomic::new(0),
            closed: Atomic::new(false),
            work <- new_work!(workqueue_slot.workqueue()),
            _slot: workqueue_slot,
            is_peer_watching: matches!(opener, Opener::Peer(offer, _) if offer.is_watch),
            charge: match opener {
                Opener::Local { .. } => None,
                Opener::Peer(_, charge) => Some(charge),
            },
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        this.work.prefer(config.cpu);
        this.state.lock().proto.init(handler, &mut buffers);
        if let Some((data, is_watch)) = open_options {
            this.state.lock().proto.set_open_options(data, is_watch);
        }
        let workqueues = this.client.workqueues();
        workqueues.add_work(this.work.id())?;
        let added = this.client.add_channel(&this);
        added.inspect_err(|_| workqueues.remove_work(this.work.id()))?;
        Ok(this)
    }

    /// Wakes whatever the latest change of `state` has given work to. Usually that is nothing.
    #[inline(always)]
    fn wake(self: ArcBorrow<'_, Self>, state: &mut ChannelState) {
        let wakes = state.proto.poll_wakes();
        if wakes.is_any() {
            self.wake_slow(state, wakes);
        }
    }

    #[inline(never)]
    fn wake_slow(self: ArcBorrow<'_, Self>, state: &mut ChannelState, wakes: Wakes) {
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

    /// Releases the lock after a change, and returns the request that the caller has to dispatch.
    ///
    /// Once the lock is released, a callback may close the channel and so free it. The result
    /// therefore holds its own references.
    #[inline(always)]
    fn unlock(self: ArcBorrow<'_, Self>, mut state: ChannelGuard<'_>) -> Option<PendingSchedule> {
        self.wake(&mut state);
        PendingSchedule::take(self, &mut state)
    }

    #[inline(never)]
    fn unlock_and_dispatch(self: ArcBorrow<'_, Self>, state: ChannelGuard<'_>) {
        if let Some(pending) = self.unlock(state) {
            pending.dispatch();
        }
    }

    /// Calls `f` under the lock, and then wakes and schedules whatever the change requires.
    fn update<R>(self: ArcBorrow<'_, Self>, f: impl FnOnce(&mut ChannelState) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state);
        self.unlock_and_dispatch(state);
        result
    }

    /// Ends a channel that could not join a session.
    pub(super) fn fail(self: ArcBorrow<'_, Self>, error: ProtoError) {
        self.update(|state| state.proto.terminate(error));
    }

    /// Closes the channel if a peer has opened it to watch the service that has this quota.
    pub(super) fn end_watch_of(self: ArcBorrow<'_, Self>, quota: &Arc<AcceptQuota>) {
        if self.is_peer_watching
            && self
                .charge
                .as_ref()
                .is_some_and(|charge| charge.is_in(quota))
        {
            self.update(|state| state.proto.end_watch());
        }
    }

    pub(super) fn is_opening(&self) -> bool {
        self.state.lock().proto.is_opening()
    }

    /// The polling mode that the channel's client asks for.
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

    /// Call this before the channel joins the session that owns `inbox`.
    pub(super) fn set_session(&self, inbox: &Arc<SessionInbox>) {
        let _previous = self.state.lock().inbox.replace(inbox.clone());
    }

    pub(crate) fn session_serial(&self) -> Option<u64> {
        Some(self.state.lock().inbox.as_ref()?.info.serial)
    }

    pub(crate) fn status(&self) -> proto::ChannelStatus {
        self.state.lock().proto.status()
    }

    /// Returns `None` while the channel is opening, since it may still move to another session.
    pub(crate) fn peer(&self) -> Option<PeerInfo> {
        let state = self.state.lock();
        if state.proto.is_opening() {
            return None;
        }
        let peer = state.inbox.as_ref()?.info.peer.lock();
        peer.clone()
    }

    /// Whether `dest` is known to be an address of the peer. May sleep.
    pub(crate) fn peer_has(&self, dest: &Dest) -> bool {
        let state = self.state.lock();
        let inbox = state.inbox.as_ref().filter(|_| !state.proto.is_opening());
        let session = inbox.map(|inbox| inbox.info.clone());
        drop(state);
        session.is_some_and(|session| self.client.peer_has(&session, dest))
    }

    /// What the peer has sent with its `Open`, aligned to 8 bytes.
    pub(crate) fn connect_data(&self) -> &[u8] {
        self.connect_data
            .as_deref()
            .unwrap_or(&ConnectData::EMPTY)
            .as_bytes()
    }

    /// Removes the channel from its client, and wakes [`Self::close`]. Call after the last
    /// callback.
    fn finish(&self) {
        self.work.stop();
        self.client.workqueues().remove_work(self.work.id());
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
        this.as_arc_borrow().run_work();
    }
}

impl ChannelHandle for ChannelRef {
    type Host = KernelHost;

    fn with<R>(&self, f: impl FnOnce(&mut ProtoChannel) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state.proto);
        self.as_arc_borrow().wake(&mut state);
        result
    }

    fn update<R>(&self, f: impl FnOnce(&mut ProtoChannel) -> R) -> R {
        // Only a session calls this, in process context, and perhaps for thousands of channels.
        cond_resched();
        self.as_arc_borrow().update(|state| f(&mut state.proto))
    }

    fn cpu(&self) -> u32 {
        self.pinned_cpu
            .unwrap_or_else(|| self.last_cpu.load(Relaxed))
    }
}
