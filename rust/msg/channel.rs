// SPDX-License-Identifier: GPL-2.0

//! A channel, and the calls that its client makes.

mod callbacks;

use self::callbacks::Caller;
use super::{
    host::Kernel, listener::Admission, serial, workers::Slot, Action, Client, Handler, Name, Op,
    Peer, Session, Target,
};
use crate::{
    os::{
        time::now_ms,
        trace_msg as trace, wait,
        work::{new_work, Kick, Task, Work},
    },
    proto::msg::{channel as proto, dma::Access, polling::Mode, session::Handle, NEVER},
    rdma::{ClientMemory, Gid},
    stats,
};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc, ArcBorrow, SpinLockIrq,
    },
};

pub(super) type Machine = proto::Channel<Kernel>;

struct State {
    machine: Machine,
    session: Option<Arc<Session>>,
    /// Absent while the work item uses it, and once the channel is closed.
    caller: Option<KBox<Caller>>,
}

/// Who asks for a channel.
pub(super) enum Origin<'a> {
    Client(&'a Target),
    Peer(Admission),
}

/// One end of a channel. Its client keeps it alive until it is closed.
///
/// Only [`Self::close`] and [`Self::revoke`] may sleep.
#[pin_data]
pub(crate) struct Channel {
    pub(crate) serial: u64,
    pub(crate) service: Name,
    /// Where its client asked it to go. Only the opener has one.
    pub(super) target: Option<Target>,
    client: Arc<Client>,
    #[pin]
    state: SpinLockIrq<State>,
    /// The last callback has returned.
    closed: Atomic<bool>,
    #[pin]
    work: Work<Self>,
    _slot: Slot,
    _admission: Option<Admission>,
}

impl Channel {
    /// Makes a channel of `client`.
    pub(super) fn new(
        client: &Arc<Client>,
        service: Name,
        machine: Machine,
        handler: KBox<dyn Handler>,
        origin: Origin<'_>,
    ) -> Result<Arc<Self>> {
        let (target, admission) = match origin {
            Origin::Client(target) => (Some(target), None),
            Origin::Peer(admission) => (None, Some(admission)),
        };
        let listener = admission.as_ref().map(|it| it.0.clone());
        let caller = Some(Caller::new(handler, listener)?);
        let worker = client.workers.slot()?;
        let queue = worker.queue().clone();
        let this = Arc::pin_init(
            pin_init!(Self {
                serial: serial(),
                service,
                target: target.cloned(),
                client: client.clone(),
                state <- new_spinlock_irq!(State { machine, session: None, caller }),
                closed: Atomic::new(false),
                work <- new_work!(&queue),
                _slot: worker,
                _admission: admission,
            }),
            GFP_KERNEL,
        )?;
        let (shared, caller) = (&client.node.shared, this.work.id());
        shared.add_caller(caller)?;
        let added = client.add_channel(&this);
        added.inspect_err(|_| shared.remove_caller(caller))?;
        Ok(this)
    }

    /// Wakes whoever a change concerns, but the session.
    #[inline(always)]
    fn wake(self: ArcBorrow<'_, Self>, state: &mut State) {
        let wakes = state.machine.wakes();
        if wakes.client {
            self.kick();
        }
        if let Some(time) = wakes.timer {
            self.kick_in(time.saturating_sub(now_ms()));
        }
        if wakes.revokers {
            wait::wake(&self.state);
        }
    }

    /// Changes the channel from outside its session.
    ///
    /// Once the lock is dropped, a callback may close the channel and so free it.
    #[inline(always)]
    fn update<R>(self: ArcBorrow<'_, Self>, f: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state);
        self.wake(&mut state);
        let request = state.machine.request();
        if let Some((request, session)) = request.and_then(|it| Some((it, state.session.clone()?)))
        {
            drop(state);
            session.grant(request);
        }
        result
    }

    /// Ends a channel that cannot have a place in a session.
    pub(super) fn fail(self: ArcBorrow<'_, Self>, why: crate::proto::msg::Error) {
        self.update(|state| state.machine.lose(why));
    }

    pub(super) fn is_opening(&self) -> bool {
        self.status().phase == proto::Phase::Opening
    }

    pub(super) fn is_for(&self, target: &Target) -> bool {
        self.target.as_ref() == Some(target)
    }

    /// See [`Machine::expect_address`].
    pub(super) fn expect_address(&self, address: Option<Gid>) {
        self.state.lock().machine.expect_address(address);
    }

    /// See [`Machine::misdirected`].
    pub(super) fn misdirected(&self) -> Option<Gid> {
        self.state.lock().machine.misdirected()
    }

    /// Precedes the channel's joining `session`.
    pub(super) fn set_session(&self, session: &Arc<Session>) {
        let _previous = self.state.lock().session.replace(session.clone());
    }

    pub(crate) fn session(&self) -> Option<Arc<Session>> {
        self.state.lock().session.clone()
    }

    pub(crate) fn status(&self) -> proto::Status {
        self.state.lock().machine.status()
    }

    /// The session, if the channel's own reference to it will outlast the one that is returned.
    fn settled_session(&self) -> Option<Arc<Session>> {
        let state = self.state.lock();
        let moving = state.machine.status().phase == proto::Phase::Opening;
        state.session.as_ref().filter(|_| !moving).cloned()
    }

    pub(crate) fn peer(&self) -> Option<Peer> {
        self.settled_session()?.peer()
    }

    /// Replaces the lane on which it sends.
    pub(crate) fn reconnect(&self) {
        if let Some(session) = self.settled_session() {
            let id = self.state.lock().machine.id();
            session.with(|machine| machine.stop_lane_of(id));
        }
    }

    pub(crate) fn send(self: ArcBorrow<'_, Self>, data: &[u8]) -> Result {
        let serial = self.serial;
        let result = self.update(|state| state.machine.send(data));
        count_sent(serial, result.map_err(Error::from), data.len(), 0)
    }

    /// Starts an operation. A `timeout_ms` of 0 is never.
    pub(crate) fn submit(
        self: ArcBorrow<'_, Self>,
        action: Action,
        op: Op,
        timeout_ms: u32,
    ) -> Result {
        let deadline = match timeout_ms {
            0 => NEVER,
            ms => deadline_in(ms),
        };
        let (serial, len, bulk_len) = (self.serial, op.data.len(), op.bulk.len());
        let result = self.update(|state| state.machine.submit(action, op, deadline));
        match action {
            Action::Read { .. } | Action::Write { .. } => Ok(result?),
            _ => count_sent(serial, result.map_err(Error::from), len, bulk_len),
        }
    }

    pub(crate) fn cancel(self: ArcBorrow<'_, Self>, token: usize) -> Result {
        let found = self.update(|state| state.machine.cancel(|op| op.token == token));
        found.then_some(()).ok_or(ENOENT)
    }

    pub(crate) fn resume(self: ArcBorrow<'_, Self>) {
        self.update(|state| state.machine.resume());
    }

    pub(crate) fn signal(self: ArcBorrow<'_, Self>, bits: u64) -> Result {
        Ok(self.update(|state| state.machine.signal(bits))?)
    }

    /// Exports a region, and returns its key.
    pub(crate) fn export(
        self: ArcBorrow<'_, Self>,
        memory: ClientMemory,
        access: Access,
    ) -> Result<u64> {
        let key = serial();
        self.update(|state| match &state.session {
            Some(session) if !session.is_coherent.load(Relaxed) => Err(EOPNOTSUPP),
            _ => Ok(state.machine.export(key, memory, access)?),
        })?;
        Ok(key)
    }

    /// Ends a region, and waits until the peer cannot touch it.
    pub(crate) fn revoke(self: ArcBorrow<'_, Self>, key: u64) -> Result {
        let this = Arc::<Self>::from(self);
        let result = self.update(|state| state.machine.revoke(key));
        wait::until(&this.state, || !this.state.lock().machine.is_lent(key));
        Ok(result?)
    }

    /// Closes the channel, and waits for its last callback unless the caller is a callback.
    pub(crate) fn close(self: ArcBorrow<'_, Self>) {
        let this = Arc::<Self>::from(self);
        self.start_closing();
        if !this.client.node.shared.is_in_callback() {
            wait::until(&this.closed, || this.closed.load(Acquire));
        }
    }

    pub(super) fn start_closing(self: ArcBorrow<'_, Self>) {
        self.update(|state| state.machine.close());
    }

    /// Follows the last callback.
    fn finish(&self) {
        self.work.stop();
        self.client.node.shared.remove_caller(self.work.id());
        self.client.remove_channel(self.serial);
        self.closed.store(true, Release);
        wait::wake(&self.closed);
    }
}

impl Task for Channel {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        callbacks::run(this.as_arc_borrow());
    }
}

impl Handle for Arc<Channel> {
    type Host = Kernel;

    fn poll_hint(&self) -> Mode {
        self.client.poll_hint
    }

    #[inline(always)]
    fn with<R>(&self, f: impl FnOnce(&mut Machine) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state.machine);
        self.as_arc_borrow().wake(&mut state);
        result
    }
}

/// A time at least `ms` from now, although the clock may be a jiffy behind.
pub(super) fn deadline_in(ms: u32) -> u64 {
    now_ms() + u64::from(ms) + u64::from(1000u32.div_ceil(crate::bindings::CONFIG_HZ))
}

fn count_sent(channel: u64, result: Result, len: usize, bulk_len: u32) -> Result {
    match result {
        Ok(()) => {
            stats::MESSAGES_SENT.inc();
            trace::message(channel, true, len, bulk_len);
        }
        Err(error) if error == EAGAIN => stats::SENDS_BLOCKED.inc(),
        Err(_) => {}
    }
    result
}
