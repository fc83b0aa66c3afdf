// SPDX-License-Identifier: GPL-2.0

//! A session: its lock, which guards which lanes, queues and channels there are, and its time.
//!
//! No message takes that lock. Nothing under it waits for memory or for another mutex, and the same
//! holds for the session's work item, so timeouts pass however short memory is. All else that a
//! session needs of a thread is left to its chores, which belong to its node.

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

/// For each lane, one for itself or for a further queue; and one to where clients found the peer.
pub(super) const DIALS_MAX: usize = 2 * LANES_MAX + 1;

type ProtoSession = proto::Session<Arc<Queue>>;

/// What a session has for its chores, beside the machine's own.
#[derive(Clone, Copy, Default)]
pub(super) struct DueWork {
    /// To pass on news of the peer.
    pub(super) presence_changed: bool,
    pub(super) announce: bool,
}

struct SessionState {
    proto: ProtoSession,
    /// Counts exactly the channels that `machine` has. So only this file calls those methods of
    /// `machine` that add or remove a channel.
    poll_hints: PollHints,
    /// What sets up each connection that is being dialled.
    dials: [Option<Waker>; DIALS_MAX],
    /// Absent once the session has been removed.
    worker: Option<Waker>,
    due: DueWork,
    is_leaving: bool,
    /// The work item, and the chores, have been kicked for what the machine wants of them.
    is_kicked: bool,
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

/// All traffic of one node with one peer, in one class. The node's peers keep it until it is spent.
#[pin_data]
pub(crate) struct Session {
    pub(crate) serial: u64,
    pub(crate) class: Class,
    pub(super) info: Arc<SessionInfo>,
    inbox: Arc<SessionInbox>,
    ticker: Arc<Ticker>,
    #[pin]
    state: Mutex<SessionState>,
    /// Visits the channels that ask, and keeps any time that falls between ticks.
    #[pin]
    work: Work<Self>,
}

impl Session {
    /// Makes a session that does nothing until [`Self::open`].
    pub(super) fn new(
        ticker: &Arc<Ticker>,
        account: &Arc<Account>,
        class: Class,
        poll_mode: Option<PollMode>,
    ) -> Result<Arc<Self>> {
        let info = SessionInfo::new(account, poll_mode)?;
        let (serial, inbox) = (info.serial, SessionInbox::new(info.clone())?);
        let init = try_pin_init!(Self {
            serial,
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

    /// Starts the session's time. Its `worker` have to close it once it is spent.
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

    /// Nothing until the first lane is connected.
    pub(crate) fn peer(&self) -> Option<PeerInfo> {
        self.info.peer.lock().clone()
    }

    pub(crate) fn status(&self) -> proto::SessionStatus {
        self.state.lock().proto.status()
    }

    /// The pair of ports with the lowest number from `number` on.
    pub(crate) fn lane_status(&self, number: u32) -> Option<LaneStatus> {
        self.state.lock().proto.lane_status(number)
    }

    /// Drains a pair of ports, or lets it connect again. `EBUSY` for the last lane, unless forced.
    pub(crate) fn set_disabled(
        self: &Arc<Self>,
        number: u32,
        disabled: bool,
        force: bool,
    ) -> Result {
        self.with(|proto| {
            let lane = proto.lane_status(number);
            let lane = lane
                .filter(|it| it.pair_state.number == number)
                .ok_or(ENOENT)?;
            let is_in_service = lane.traffic.is_some() && !lane.pair_state.is_disabled;
            if disabled && !force && is_in_service && proto.lanes_in_service() == 1 {
                return Err(EBUSY);
            }
            proto.set_disabled(&lane.pair_state.pair, disabled, now_ms());
            Ok(())
        })
    }

    /// Changes the session, and wakes whoever that gives work.
    pub(super) fn with<R>(self: &Arc<Self>, f: impl FnOnce(&mut ProtoSession) -> R) -> R {
        self.locked(|state| f(&mut state.proto))
    }

    /// Does what [`Self::with`] does, for a call that may remove a channel and return it.
    fn take_channel(
        self: &Arc<Self>,
        f: impl FnOnce(&mut ProtoSession) -> Option<ChannelRef>,
    ) -> Option<ChannelRef> {
        self.locked(|state| {
            let channel = f(&mut state.proto)?;
            state.poll_hints.remove(channel.poll_hint());
            Some(channel)
        })
    }

    /// The next task for the session's worker.
    pub(super) fn poll_host_task(self: &Arc<Self>) -> Option<HostTask<ChannelRef>> {
        self.locked(|state| {
            let task = state.proto.poll_host_task()?;
            if let HostTask::Misdirected(channel) = &task {
                state.poll_hints.remove(channel.poll_hint());
            }
            Some(task)
        })
    }

    fn locked<R>(self: &Arc<Self>, f: impl FnOnce(&mut SessionState) -> R) -> R {
        let mut state = self.state.lock();
        let channels_max = settings::SESSION_MAX_CHANNELS.get();
        state.proto.set_channels_max(channels_max as usize);
        let result = f(&mut state);
        self.wake(&mut state);
        result
    }

    fn wake(self: &Arc<Self>, state: &mut SessionState) {
        if state.proto.is_timeout_due() && !replace(&mut state.is_kicked, true) {
            self.kick();
        }
        if state.proto.has_host_tasks() && !replace(&mut state.is_worker_kicked, true) {
            wake_all([&state.worker]);
        }
    }

    /// For the chores, at the end of a run. They are woken again if the machine has more.
    pub(super) fn take_due_work(self: &Arc<Self>) -> DueWork {
        self.locked(|state| {
            state.is_worker_kicked = false;
            take(&mut state.due)
        })
    }

    pub(super) fn attach(self: &Arc<Self>, channel: &Arc<Channel>) -> Result<(), ProtoError> {
        channel.set_session(&self.inbox);
        self.locked(|state| {
            // A dial that nobody has waited for is to make way for a quicker one.
            if state.proto.status().channels == 0 {
                wake_all(&state.dials);
            }
            state.proto.attach(&channel.as_arc_borrow().into())?;
            state.poll_hints.add(channel.poll_hint());
            Ok(())
        })
    }

    /// Gives a peer the channel that it has asked for, or the reason why not.
    pub(super) fn answer_offer(
        self: &Arc<Self>,
        offer: &Offer,
        answer: Result<Arc<Channel>, ProtoError>,
    ) {
        let channel = answer.map(|it| ChannelRef::from(it.as_arc_borrow()));
        let answer = channel.as_ref().map_err(|&why| why);
        if let Ok(channel) = answer {
            channel.set_session(&self.inbox);
        }
        let is_taken = self.locked(|state| {
            let is_taken = state.proto.answer_offer(offer, answer);
            if let (true, Ok(channel)) = (is_taken, answer) {
                state.poll_hints.add(channel.poll_hint());
            }
            is_taken
        });
        if let (false, Ok(channel)) = (is_taken, answer) {
            channel.as_arc_borrow().fail(ProtoError::Reset);
        }
    }

    /// Moves the channels that the peer has not answered, or only those for one destination.
    ///
    /// A dial has then just found the successor there, or else the address to ask it about is given.
    pub(super) fn move_opening_to(
        self: &Arc<Self>,
        successor: &Arc<Self>,
        only: Option<(&PeerTarget, Option<Gid>)>,
    ) {
        let is_meant = |channel: &ChannelRef| only.is_none_or(|(it, _)| channel.is_for(it));
        let mut cursor = 0;
        while let Some(channel) =
            self.take_channel(|proto| proto.detach_opening(&mut cursor, is_meant))
        {
            if let Some((_, address)) = only {
                channel.expect_address(address);
            }
            if let Err(why) = successor.attach(&channel) {
                channel.as_arc_borrow().fail(why);
            }
        }
    }

    /// Has the peer asked whether it has `address`, by the channels that wait to open at `target`.
    pub(super) fn expect_address(&self, target: &PeerTarget, address: Option<Gid>) {
        let proto = &self.state.lock().proto;
        proto
            .opening_channels()
            .filter(|it| it.is_for(target))
            .for_each(|it| it.expect_address(address));
    }

    /// Whether a channel waits to open.
    pub(super) fn has_opening(&self) -> bool {
        self.state.lock().proto.opening_channels().next().is_some()
    }

    /// The number of the pair of ports of the lane with this index.
    pub(crate) fn pair_number(&self, lane: usize) -> Option<u32> {
        self.state.lock().proto.pair_number(lane)
    }

    /// The destination of one of the channels that wait to open. They take turns.
    pub(super) fn awaited_target(&self, turn: usize) -> Option<PeerTarget> {
        let proto = &self.state.lock().proto;
        let index = turn.checked_rem(proto.opening_channels().count())?;
        let channel = proto.opening_channels().nth(index)?;
        channel.target.as_deref().cloned()
    }

    /// Has the session say goodbye as soon as it has no channel, and dial no more.
    pub(super) fn leave(self: &Arc<Self>) {
        self.state.lock().is_leaving = true;
        self.kick();
    }

    /// Ends every channel and lane.
    pub(crate) fn terminate(self: &Arc<Self>) {
        self.with(|proto| proto.terminate(ProtoError::Reset));
        self.kick();
    }

    /// Has each lane check whether it is still admitted.
    pub(super) fn recheck_lanes(&self) {
        let state = self.state.lock();
        state
            .proto
            .first_queues()
            .for_each(|(_, queue)| queue.recheck_admission());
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

    /// Keeps `connector` until [`Self::handle_dial_ended`], and wakes it if its dial may have lost its point.
    pub(super) fn add_dial(&self, connector: Waker) -> Result {
        let mut state = self.state.lock();
        let free = state.dials.iter_mut().find(|it| it.is_none());
        *free.ok_or(EBUSY)? = Some(connector);
        Ok(())
    }

    /// A dial has its queue, in this session or another, or has failed. Only one that `is_awaited` has
    /// gone by the path service's latest word.
    pub(super) fn handle_dial_ended(
        self: &Arc<Self>,
        connector: &Waker,
        dial: DialKind,
        target: &PeerTarget,
        is_awaited: bool,
        why: Option<ProtoError>,
    ) {
        let of_target = why.filter(|&why| {
            dial == DialKind::Destination && is_awaited && why != ProtoError::Cancelled
        });
        let (why, now) = (why.filter(|&why| why != ProtoError::Cancelled), now_ms());
        self.locked(|state| {
            for slot in &mut state.dials {
                slot.take_if(|other| core::ptr::addr_eq(&**other, &**connector));
            }
            let (proto, is_meant) = (&mut state.proto, |channel: &ChannelRef| {
                channel.is_for(target)
            });
            proto.handle_dial_ended(dial, now, why);
            match of_target {
                Some(why) if !is_transient(why) => proto.handle_unreachable(now, why, is_meant),
                Some(why) if [ESRCH, EMSGSIZE].contains(&why.into()) => {
                    proto.set_open_error(why, is_meant)
                }
                Some(_) => proto.set_open_error(ProtoError::TimedOut, is_meant),
                None => {}
            }
            // The resolver has come after all, and only the peer's client can hold a channel up now.
            if why.is_none() && dial == DialKind::Destination {
                proto.set_open_error(ProtoError::TimedOut, is_meant);
            }
        });
    }

    /// A queue is connected, and its peer is this session's. A lane's first comes with that `peer`.
    pub(super) fn add_queue(
        self: &Arc<Self>,
        queue: &Arc<Queue>,
        handshake: &Handshake,
        peer: Option<PeerInfo>,
    ) -> Result<QueueId, StopReason> {
        self.locked(|state| {
            let id = state.proto.add_queue(queue, handshake, now_ms())?;
            if peer.is_some() {
                *self.info.peer.lock() = peer;
                // One of them may have been for the same ports.
                wake_all(&state.dials);
            }
            Ok(id)
        })
    }

    /// The clock's call. A session whose lock is taken must not hold up the ticks of the others.
    fn tick(self: &Arc<Self>) {
        match self.state.try_lock() {
            Some(mut state) => self.run_timers(&mut state),
            None => self.kick(),
        }
    }

    /// Lets time pass, and sets the timer if something is due before the next tick.
    fn run_timers(self: &Arc<Self>, state: &mut SessionState) {
        let timing = Timeouts {
            lane_ms: settings::LANE_TIMEOUT_MS.get().into(),
            silence_ms: settings::PEER_SILENCE_MS.get().into(),
            peer_ms: settings::PEER_TIMEOUT_MS.get().into(),
        };
        let (proto, now) = (&mut state.proto, now_ms());
        let status = state.is_leaving.then(|| proto.status());
        if status.is_some_and(|it| it.channels == 0 || it.lanes_up == 0) {
            proto.leave();
        }
        let next_probe_tick = proto.handle_timeout(now, &timing);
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
        // The chores kick the session once they have made the dials that are due.
        let next = next_probe_tick.min(if next_dial > now { next_dial } else { NEVER });
        if next <= proto.next_tick() {
            self.kick_in(next.saturating_sub(now));
        }
        if state.due.presence_changed
            || state.due.announce
            || next_dial <= now
            || state.is_finished()
        {
            wake_all([&state.worker]);
        }
        self.wake(state);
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
