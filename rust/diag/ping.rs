// SPDX-License-Identifier: GPL-2.0

//! The sending end of `ferry ping`.
//!
//! A caller keeps its [`Pinger`] from one ping to the next, so that only the first ping has to
//! connect.

use super::{echo_config, Diagnostics, RegisteredClient};
use crate::{
    msg::{
        Buffer, Channel, ChannelConfig, ChannelHandler, IncomingMessage, NodeSession, PeerTarget,
    },
    os::{
        net::{Net, NetId},
        random, wait,
    },
};
use kernel::{
    new_spinlock,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Arc, ArcBorrow, SpinLock,
    },
    time::{Instant, Monotonic},
};

/// How much longer than its channel a pinger waits for the connection. The channel thus times out
/// first, and reports a more precise error than `ETIMEDOUT`.
const CONNECT_MARGIN_MS: u32 = 1000;

/// Identifies the program that pings.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CallerId {
    pub(crate) net: NetId,
    /// Unique within `net`, but may be reused once the caller has gone.
    pub(crate) number: u32,
}

/// The target of a pinger, and the namespace from which it pings.
pub(crate) struct PingOptions {
    /// The namespace whose default node sends the pings.
    pub(crate) net: Net,
    pub(crate) target: PeerTarget,
    /// The time allowed for connecting, and again for each answer.
    pub(crate) timeout_ms: u32,
}

/// What a pinger's thread shares with the callbacks of its channel, under a spinlock.
#[derive(Default)]
pub(super) struct PingState {
    is_connected: bool,
    /// Why the pinger can no longer be used.
    failure: Option<Error>,
    /// The payload of the outstanding ping.
    expected: KVec<u8>,
    /// When the answer to that ping arrived.
    answered_at: Option<Instant<Monotonic>>,
}

/// A reference to a [`PingState`], on whose address the pinger's thread sleeps.
#[derive(Clone)]
pub(super) struct PingStateRef(Arc<SpinLock<PingState>>);

impl PingStateRef {
    /// Makes the pinger's thread check again what it is waiting for.
    pub(super) fn wake(&self) {
        wait::wake(&*self.0);
    }

    fn update(&self, change: impl FnOnce(&mut PingState)) {
        change(&mut self.0.lock());
        self.wake();
    }

    fn failure(&self) -> Option<Error> {
        self.0.lock().failure
    }
}

/// The callbacks of a pinger's channel.
struct PingHandler(PingStateRef);

impl ChannelHandler for PingHandler {
    fn connected(&mut self, _: ArcBorrow<'_, Channel>) {
        self.0.update(|state| state.is_connected = true);
    }

    fn receive(
        &mut self,
        _: ArcBorrow<'_, Channel>,
        _: &IncomingMessage,
        data: &[u8],
        _: Option<&Buffer>,
    ) -> Result {
        let now = Instant::now();
        self.0.update(|state| {
            if *state.expected == *data {
                state.answered_at = Some(now);
            } else {
                state.failure = Some(EBADMSG);
            }
        });
        Ok(())
    }

    fn disconnected(&mut self, _: ArcBorrow<'_, Channel>, error: Error) {
        self.0.update(|state| state.failure = Some(error));
    }
}

/// One caller's client, and its channel to a peer's echo service.
///
/// [`Diagnostics`] keeps it until it fails or its caller goes. Dropping it waits for its channels
/// to close.
pub(crate) struct Pinger {
    caller: CallerId,
    /// A thread is using the pinger. Another thread of the same caller gets a pinger of its own.
    is_busy: Atomic<bool>,
    target: PeerTarget,
    pub(super) timeout_ms: u32,
    channel: Arc<Channel>,
    pub(super) state: PingStateRef,
    registered: RegisteredClient,
}

impl Pinger {
    /// Makes the present wait, and every later one, fail with `ENODEV`.
    pub(super) fn interrupt(&self) {
        self.state.update(|state| state.failure = Some(ENODEV));
    }

    /// Waits until `result` returns a value, the pinger fails, or the thread is killed. Whoever
    /// provides the value has to call [`PingStateRef::wake`].
    pub(super) fn wait_for<T>(
        &self,
        timeout_ms: u32,
        result: impl Fn(&PingState) -> Option<T>,
    ) -> Result<T> {
        let check = || {
            let state = self.state.0.lock();
            state.failure.map(Err).or_else(|| result(&state).map(Ok))
        };
        wait::at_most_until_killed(&*self.state.0, timeout_ms, || check().is_some())?;
        check().unwrap_or(Err(ETIMEDOUT))
    }

    /// Whether a node has answered but has no echo service. `ENOENT` alone does not show that,
    /// since it is also the error for an unknown name.
    pub(crate) fn lacks_service(&self) -> bool {
        self.state.failure() == Some(ENOENT) && self.channel.peer().is_some()
    }

    /// Opens another channel to the pinger's target.
    pub(super) fn open_channel(
        &self,
        config: ChannelConfig,
        handler: KBox<dyn ChannelHandler>,
    ) -> Result<Arc<Channel>> {
        let client = &self.registered.client;
        client.connect(&self.target, config, &[], self.timeout_ms, handler)
    }

    /// Sends a ping of `size` bytes, and returns its round-trip time in nanoseconds.
    pub(crate) fn ping(&self, size: usize) -> Result<u64> {
        let connect_ms = self.timeout_ms + CONNECT_MARGIN_MS;
        self.wait_for(connect_ms, |state| state.is_connected.then_some(()))?;

        let first_byte = random::u32() as usize;
        let mut payload = KVec::new();
        for index in 0..size {
            payload.push(first_byte.wrapping_add(index) as u8, GFP_KERNEL)?;
        }
        // The channel's callback compares the answer with this copy.
        let mut expected = KVec::new();
        expected.extend_from_slice(&payload, GFP_KERNEL)?;
        self.state.update(|state| {
            state.expected = expected;
            state.answered_at = None;
        });

        let sent_at = Instant::now();
        self.channel.as_arc_borrow().send(&payload)?;
        let answered_at = self.wait_for(self.timeout_ms, |state| state.answered_at)?;
        Ok((answered_at - sent_at).as_nanos().max(0) as u64)
    }

    /// The node and the session that carry the pinger's channel.
    fn session(&self) -> Option<NodeSession> {
        let node = &self.registered.client.node;
        let session = node.find_session(self.channel.session_serial()?)?;
        Some((node.clone(), session))
    }
}

impl Diagnostics {
    /// Calls `work` with the caller's pinger for these options, which is made if need be. Returns
    /// the result, with the node and the session that were used.
    ///
    /// `has_caller_gone` has to be true by the time that [`Self::end_pingers`] is called for
    /// `caller`.
    pub(crate) fn with_pinger<T>(
        &self,
        caller: CallerId,
        has_caller_gone: impl FnOnce() -> bool,
        options: PingOptions,
        work: impl FnOnce(&Pinger) -> Result<T>,
    ) -> Result<(T, NodeSession)> {
        let pinger = self.reuse_or_new_pinger(caller, options)?;
        pinger.is_busy.store(true, Release);
        match &mut *self.state.lock() {
            // Nothing would ever remove the pinger of a caller that has already gone.
            Some(state) if !has_caller_gone() => state.pingers.push(pinger.clone(), GFP_KERNEL)?,
            _ => return Err(ENODEV),
        }

        let result = work(&pinger).inspect_err(|_| {
            // A late answer to this ping must not be taken for the answer to the next.
            self.take_pinger(|other| core::ptr::eq(other, &*pinger));
        })?;
        pinger.is_busy.store(false, Release);
        Ok((result, pinger.session().ok_or(ENOTCONN)?))
    }

    /// Ends the pingers of a caller that has gone. It has several if it has pinged concurrently.
    pub(crate) fn end_pingers(&self, caller: CallerId) {
        // Mark all of the caller's pingers first, because a new caller may get the same ID while
        // a pinger is closing.
        let state = self.state.lock();
        for pinger in state.iter().flat_map(|state| &state.pingers) {
            if pinger.caller == caller {
                pinger.is_busy.store(true, Release);
                pinger.interrupt();
            }
        }
        drop(state);
        let is_marked =
            |pinger: &Pinger| pinger.caller == caller && pinger.state.failure().is_some();
        while self.take_pinger(is_marked).is_some() {}
    }

    /// Removes the first pinger that `is_selected` picks from the list.
    fn take_pinger(&self, is_selected: impl Fn(&Pinger) -> bool) -> Option<Arc<Pinger>> {
        let mut state = self.state.lock();
        let pingers = &mut (*state).as_mut()?.pingers;
        let position = pingers.iter().position(|pinger| is_selected(pinger))?;
        pingers.remove(position).ok()
    }

    /// Returns a pinger that is not in the list.
    fn reuse_or_new_pinger(&self, caller: CallerId, options: PingOptions) -> Result<Arc<Pinger>> {
        let is_idle = |pinger: &Pinger| pinger.caller == caller && !pinger.is_busy.load(Acquire);
        let previous = match self.take_pinger(is_idle) {
            Some(pinger)
                if pinger.target == options.target
                    && pinger.timeout_ms == options.timeout_ms
                    && !pinger.lacks_service() =>
            {
                return Ok(pinger);
            }
            previous => previous,
        };
        // A pinger that found no echo service is kept until the new one exists. Its client keeps
        // the node running, so that the new pinger can use the same session.
        let _previous = previous.filter(|pinger| pinger.lacks_service());

        let registered = RegisteredClient::new(&self.messages, b"ferry.ping", &options.net)?;
        let state = Arc::pin_init(new_spinlock!(PingState::default()), GFP_KERNEL)?;
        let state = PingStateRef(state);
        let handler = KBox::new(PingHandler(state.clone()), GFP_KERNEL)?;
        let client = &registered.client;
        let pinger = Pinger {
            caller,
            is_busy: Atomic::new(false),
            channel: client.connect(
                &options.target,
                echo_config()?,
                &[],
                options.timeout_ms,
                handler,
            )?,
            target: options.target,
            timeout_ms: options.timeout_ms,
            state,
            registered,
        };
        Ok(Arc::new(pinger, GFP_KERNEL)?)
    }
}
