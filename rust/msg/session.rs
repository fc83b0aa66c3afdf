// SPDX-License-Identifier: GPL-2.0

//! A session: the protocol's state for one peer under a mutex, and the session's timers.
//!
//! The mutex guards which lanes, queues and channels the session has. A message takes it only if
//! the queue that brings it does not know its channel. Code that holds the mutex waits neither for
//! memory nor for another mutex, and the session's work item waits for no other mutex and no memory
//! either, so timeouts fire however short memory is. Work that may wait is left to the *session
//! worker*, a second work item that the node provides.

mod ticker;

pub(super) use self::ticker::Ticker;
use super::{
    channel::{Channel, ChannelRef, SessionInbox},
    connection::{ConnectionEnds, PeerTarget},
    error::is_transient,
    info::{PeerInfo, SessionInfo},
    poll_policy::{PollHints, PollMode},
    queue::Queue,
};
use crate::{
    account::Account,
    os::{
        random,
        task::cond_resched,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    proto::msg::{
        channel::Offer,
        handshake::Handshake,
        hello::Class,
        lane::QueueId,
        queue::StopReason,
        session::{self as proto, DialKind, HostTask, LaneStatus, Timeouts},
        set::LANES_MAX,
        Error as ProtoError, NEVER,
    },
    rdma::{Gid, Waker},
    settings,
};
use core::mem::{replace, take};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The most dials in progress: two for each lane, and one to the destination that a client gave. A
/// lane's dials are for the lane itself and for a further queue.
pub(super) const DIALS_MAX: usize = 2 * LANES_MAX + 1;

type ProtoSession = proto::Session<Arc<Queue>>;

/// Work for the session worker, apart from the tasks that the protocol hands out.
#[derive(Clone, Copy, Default)]
pub(super) struct DueWork {
    /// Update the node's members and watches, since the peer's presence has changed.
    pub(super) presence_changed: bool,
    /// Choose again which of the node's ports to announce to the peer.
    pub(super) announce: bool,
}

struct SessionState {
    proto: ProtoSession,
    /// Counts exactly the channels that `proto` has. For that reason, only this file may call the
    /// methods of `proto` that add or remove a channel.
    poll_hints: PollHints,
    /// Wakes the connector of each dial in progress.
    dials: [Option<Waker>; DIALS_MAX],
    /// Wakes the session worker. `None` before the session is opened and after it is closed.
    worker: Option<Waker>,
    due: DueWork,
    /// The node is stopping. See [`Session::leave`].
    is_leaving: bool,
    /// The work item has been kicked for a timeout that is due.
    is_kicked: bool,
    /// The session worker has been kicked for the protocol's tasks.
    is_worker_kicked: bool,
}

impl SessionState {
    fn is_finished(&self) -> bool {
        self.proto.is_finished()
            && !self.due.presence_changed
            && self.dials.iter().all(Option::is_none)
    }
}

fn wake_all<'a>(wakers: impl IntoIterator<Item = &'a Option<Waker>>) {
    for waker in wakers.into_iter().flatten() {
        waker.as_arc_borrow().wake();
    }
}

/// All traffic of one node with one peer, in one class. The node's `Peers` keeps the session until
/// it has finished. Its methods are for process context.
#[pin_data]
pub(crate) struct Session {
    pub(crate) serial: u64,
    pub(crate) class: Class,
    pub(super) info: Arc<SessionInfo>,
    inbox: Arc<SessionInbox>,
    ticker: Arc<Ticker>,
    #[pin]
    state: Mutex<SessionState>,
    /// Serves the channels in the inbox, and runs the timers that fall between ticks.
    #[pin]
    work: Work<Self>,
}

impl Session {
    /// Makes a session that does nothing until [`Self::open`].
    #[inline(never)] // Limits the stack.
    pub(super) fn new(
        ticker: &Arc<Ticker>,
        account: &Arc<Account>,
        class: Class,
        poll_mode: Option<PollMode>,
    ) -> Result<Arc<Self>> {
        let info = SessionInfo::new(account, poll_mode)?;
        let inbox = SessionInbox::new(info.clone())?;
        let init = try_pin_init!(Self {
            serial: info.serial,
            class,
            info,
            inbox,
            ticker: ticker.clone(),
            state <- new_mutex!(SessionState {
                proto: ProtoSession::new(now_ms(), random::u64())?,
                poll_hints: PollHints::default(),
                dials: Default::default(),
                worker: None,
                due: DueWork::default(),
                is_leaving: false,
                is_kicked: false,
                is_worker_kicked: false,
            }),
            work <- new_work!(&ticker.workqueue),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Starts the session's ticks and opens its inbox. `worker` wakes the session worker, which has
    /// to call [`Self::close`] once the session has finished.
    pub(super) fn open(self: &Arc<Self>, worker: Waker) -> Result {
        self.ticker.add(self)?;
        self.inbox.open(self.clone());
        self.state.lock().worker = Some(worker);
        Ok(())
    }

    pub(super) fn close(&self) {
        self.ticker.remove(self.serial);
        self.inbox.close();
        self.work.stop();
        let _worker = self.state.lock().worker.take();
    }

    /// Returns `None` until the first lane is connected.
    pub(crate) fn peer(&self) -> Option<PeerInfo> {
        self.info.peer.lock().clone()
    }

    pub(crate) fn status(&self) -> proto::SessionStatus {
        self.state.lock().proto.status()
    }

    /// The status of the pair of ports that has the lowest number from `number` on.
    pub(crate) fn lane_status(&self, number: u32) -> Option<LaneStatus> {
        self.state.lock().proto.lane_status(number)
    }

    /// Drains the pair of ports with this number, or lets it connect again. Draining the last lane
    /// in service fails with `EBUSY`, unless `force` is set.
    pub(crate) fn set_disabled(
        self: &Arc<Self>,
        number: u32,
        disabled: bool,
        force: bool,
    ) -> Result {
        self.with(|proto| {
            let lane = match proto.lane_status(number) {
                Some(lane) if lane.pair_state.number == number => lane,
                _ => return Err(ENOENT),
            };
            let is_in_service = lane.traffic.is_some() && !lane.pair_state.is_disabled;
            if disabled && !force && is_in_service && proto.lanes_in_service() == 1 {
                return Err(EBUSY);
            }
            proto.set_disabled(&lane.pair_state.pair, disabled, now_ms());
            Ok(())
        })
    }

    /// Calls `f` under the lock, and then kicks the work item and the session worker as needed.
    pub(super) fn with<R>(self: &Arc<Self>, f: impl FnOnce(&mut ProtoSession) -> R) -> R {
        self.update(|state| f(&mut state.proto))
    }

    /// Like [`Self::with`], for a call that may remove a channel from the session and return it.
    fn take_channel(
        self: &Arc<Self>,
        f: impl FnOnce(&mut ProtoSession) -> Option<ChannelRef>,
    ) -> Option<ChannelRef> {
        self.update(|state| {
            let channel = f(&mut state.proto)?;
            state.poll_hints.remove(channel.poll_hint());
            Some(channel)
        })
    }

    /// The next task for the session worker.
    pub(super) fn poll_host_task(self: &Arc<Self>) -> Option<HostTask<ChannelRef>> {
        self.update(|state| {
            let task = state.proto.poll_host_task()?;
            if let HostTask::Misdirected(channel) = &task {
                state.poll_hints.remove(channel.poll_hint());
            }
            Some(task)
        })
    }

    /// Like [`Self::with`], but gives `f` the whole state.
    fn update<R>(self: &Arc<Self>, f: impl FnOnce(&mut SessionState) -> R) -> R {
        let mut state = self.state.lock();
        let channels_max = settings::SESSION_MAX_CHANNELS.get();
        state.proto.set_channels_max(channels_max as usize);
        let result = f(&mut state);
        self.kick_as_needed(&mut state);
        result
    }

    fn kick_as_needed(self: &Arc<Self>, state: &mut SessionState) {
        if state.proto.is_timeout_due() && !replace(&mut state.is_kicked, true) {
            self.kick();
        }
        if state.proto.has_host_tasks() && !replace(&mut state.is_worker_kicked, true) {
            wake_all([&state.worker]);
        }
    }

    /// The session worker calls this after it has polled for tasks. If tasks are left, the worker
    /// is kicked again.
    pub(super) fn take_due_work(self: &Arc<Self>) -> DueWork {
        self.update(|state| {
            state.is_worker_kicked = false;
            take(&mut state.due)
        })
    }

    /// Adds a channel that this end opens.
    pub(super) fn attach(self: &Arc<Self>, channel: &Arc<Channel>) -> Result<(), ProtoError> {
        channel.set_session(&self.inbox);
        self.update(|state| {
            // With no channel, a dial may be speculative. Wake it to make way for a quicker dial.
            if state.proto.status().channels == 0 {
                wake_all(&state.dials);
            }
            state.proto.attach(&channel.as_arc_borrow().into())?;
            state.poll_hints.add(channel.poll_hint());
            Ok(())
        })
    }

    /// Answers a peer's offer with a new channel, or with the reason for refusing it.
    pub(super) fn answer_offer(
        self: &Arc<Self>,
        offer: &Offer,
        answer: Result<Arc<Channel>, ProtoError>,
    ) {
        let channel = match answer {
            Ok(channel) => ChannelRef::from(channel.as_arc_borrow()),
            Err(error) => {
                self.with(|proto| proto.answer_offer(offer, Err(error)));
                return;
            }
        };
        channel.set_session(&self.inbox);
        let is_added = self.update(|state| {
            let is_added = state.proto.answer_offer(offer, Ok(&channel));
            if is_added {
                state.poll_hints.add(channel.poll_hint());
            }
            is_added
        });
        // The offer may have lapsed while the channel was being made.
        if !is_added {
            channel.as_arc_borrow().fail(ProtoError::Reset);
        }
    }

    /// Moves the channels whose `Open` has had no answer to `successor`.
    ///
    /// `only` limits the move to the channels for one target. It also gives the address that the
    /// successor's peer has to confirm, or `None` if a dial has just reached that peer at the
    /// target.
    pub(super) fn move_opening_to(
        self: &Arc<Self>,
        successor: &Arc<Self>,
        only: Option<(&PeerTarget, Option<Gid>)>,
    ) {
        let moves = |channel: &ChannelRef| only.is_none_or(|(target, _)| channel.is_for(target));
        let mut cursor = 0;
        while let Some(channel) =
            self.take_channel(|proto| proto.detach_opening(&mut cursor, moves))
        {
            if let Some((_, address)) = only {
                channel.expect_address(address);
            }
            if let Err(error) = successor.attach(&channel) {
                channel.as_arc_borrow().fail(error);
            }
        }
    }

    /// Makes the channels that are opening to `target` ask the peer whether it has `address`.
    pub(super) fn expect_address(&self, target: &PeerTarget, address: Option<Gid>) {
        let proto = &self.state.lock().proto;
        for channel in proto.opening_channels() {
            if channel.is_for(target) {
                channel.expect_address(address);
            }
        }
    }

    /// Whether any channel is waiting to open.
    pub(super) fn has_opening(&self) -> bool {
        self.state.lock().proto.opening_channels().next().is_some()
    }

    /// The number of the pair of ports that the lane with this index connects.
    pub(crate) fn pair_number(&self, lane: usize) -> Option<u32> {
        self.state.lock().proto.pair_number(lane)
    }

    /// The target of a channel that is waiting to open. Successive values of `turn` go through
    /// those channels round-robin.
    pub(super) fn awaited_target(&self, turn: usize) -> Option<PeerTarget> {
        let proto = &self.state.lock().proto;
        let index = turn.checked_rem(proto.opening_channels().count())?;
        let channel = proto.opening_channels().nth(index)?;
        channel.target.as_deref().cloned()
    }

    /// Makes the session stop dialling, and send `Goodbye` as soon as it has no channel.
    pub(super) fn leave(self: &Arc<Self>) {
        self.state.lock().is_leaving = true;
        self.kick();
    }

    /// Ends every channel and lane.
    pub(crate) fn terminate(self: &Arc<Self>) {
        self.with(|proto| proto.terminate(ProtoError::Reset));
        self.kick();
    }

    /// Makes each lane check that the policy still allows its peer and its port.
    pub(super) fn recheck_lanes(&self) {
        let state = self.state.lock();
        for (_, queue) in state.proto.first_queues() {
            queue.recheck_admission();
        }
    }

    /// The ends of the lane with this index.
    pub(crate) fn lane_ends(&self, lane: usize) -> Option<ConnectionEnds> {
        let state = self.state.lock();
        let mut queues = state.proto.first_queues();
        queues.find_map(|(index, queue)| (index == lane).then_some(queue.ends))
    }

    pub(super) fn is_finished(&self) -> bool {
        self.state.lock().is_finished()
    }

    /// Keeps `connector` until [`Self::handle_dial_ended`], and wakes it whenever its dial may no
    /// longer be needed.
    pub(super) fn add_dial(&self, connector: Waker) -> Result {
        let mut state = self.state.lock();
        let free = state.dials.iter_mut().find(|slot| slot.is_none());
        *free.ok_or(EBUSY)? = Some(connector);
        Ok(())
    }

    /// A dial has failed with `error`, or has added its queue to this session or another.
    ///
    /// The failure of a dial to a client's destination reaches the channels for `target`, unless
    /// the dial `is_speculative`, and so may have used an outdated path.
    pub(super) fn handle_dial_ended(
        self: &Arc<Self>,
        connector: &Waker,
        dial: DialKind,
        target: &PeerTarget,
        is_speculative: bool,
        error: Option<ProtoError>,
    ) {
        let error = error.filter(|&error| error != ProtoError::Cancelled);
        let now = now_ms();
        let for_target = |channel: &ChannelRef| channel.is_for(target);
        self.update(|SessionState { proto, dials, .. }| {
            for slot in dials {
                slot.take_if(|other| core::ptr::addr_eq(&**other, &**connector));
            }
            proto.handle_dial_ended(dial, now, error);
            match error {
                _ if dial != DialKind::Destination => {}
                Some(_) if is_speculative => {}
                Some(error) if !is_transient(error) => {
                    proto.handle_unreachable(now, error, for_target)
                }
                // If the channels time out, a missing resolver or a bad MTU is the better error.
                Some(error) if [ESRCH, EMSGSIZE].contains(&error.into()) => {
                    proto.set_open_error(error, for_target)
                }
                // This dial has met neither problem, so forget the error of any earlier dial.
                _ => proto.set_open_error(ProtoError::TimedOut, for_target),
            }
        });
    }

    /// Adds a connected queue whose peer is this session's. `peer` is given for a lane's first
    /// queue.
    pub(super) fn add_queue(
        self: &Arc<Self>,
        queue: &Arc<Queue>,
        handshake: &Handshake,
        peer: Option<PeerInfo>,
    ) -> Result<QueueId, StopReason> {
        // A queue that the session turns down as a duplicate has reached the peer all the same.
        // The IP address of a lane on InfiniBand is only what its dialler has stated.
        self.info.add_reached(queue.ends.pair.peer.address);
        self.update(|state| {
            let id = state.proto.add_queue(queue, handshake, now_ms())?;
            if peer.is_some() {
                *self.info.peer.lock() = peer;
                // A dial in progress may be for the same ports, and so no longer be needed.
                wake_all(&state.dials);
            }
            Ok(id)
        })
    }

    /// Runs the timers for the [`Ticker`]. If the lock is held, that is left to the work item, so
    /// that one session cannot delay the ticks of the others.
    fn tick(self: &Arc<Self>) {
        match self.state.try_lock() {
            Some(mut state) => self.run_timers(&mut state),
            None => self.kick(),
        }
    }

    /// Handles the timeouts that are due, and sets the timer if another is due before the next
    /// tick.
    fn run_timers(self: &Arc<Self>, state: &mut SessionState) {
        let timeouts = Timeouts {
            lane_ms: settings::LANE_TIMEOUT_MS.get().into(),
            silence_ms: settings::PEER_SILENCE_MS.get().into(),
            peer_ms: settings::PEER_TIMEOUT_MS.get().into(),
        };
        let proto = &mut state.proto;
        let now = now_ms();
        if state.is_leaving {
            let status = proto.status();
            if status.channels == 0 || status.lanes_up == 0 {
                proto.leave();
            }
        }
        let next_probe_tick = proto.handle_timeout(now, &timeouts);
        if state.is_leaving || !proto.is_wanted() {
            wake_all(&state.dials);
        }
        self.info.set_poll_hint(state.poll_hints.strongest());
        state.due.presence_changed |= proto.take_presence_changed();
        state.due.announce |= proto.take_announcement_due();
        state.is_kicked = false;

        let next_dial = if state.is_leaving {
            NEVER
        } else {
            proto.dial_due()
        };
        // A dial that is already due needs no timer: the session worker starts it, and then kicks
        // the session.
        let next = next_probe_tick.min(if next_dial > now { next_dial } else { NEVER });
        if next <= proto.next_tick() {
            self.kick_in(next.saturating_sub(now));
        }
        let has_due_work = state.due.presence_changed || state.due.announce;
        if has_due_work || next_dial <= now || state.is_finished() {
            wake_all([&state.worker]);
        }
        self.kick_as_needed(state);
    }
}

impl Task for Session {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        this.inbox.drain(|id| {
            this.take_channel(|proto| proto.handle_channel_wake(id));
            cond_resched();
        });
        this.run_timers(&mut this.state.lock());
    }
}
