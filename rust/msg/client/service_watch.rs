// SPDX-License-Identifier: GPL-2.0

//! Service watches, which tell a client when a peer's service appears and goes.
//!
//! A watch opens a channel that carries nothing. The peer's node accepts that channel without
//! telling the service, and closes it when the service is withdrawn. So the watch fails for exactly
//! the reasons that a client's channel would, and cannot miss a short absence.
//!
//! While the peer answers, a failed channel is opened again after a back-off. While the peer is
//! away, the watch waits as a peer watch does, so that nearly all of its dials count as
//! speculative.

use super::{Client, Watch};
use crate::{
    msg::{
        channel::{deadline_in, Buffer, Channel, ChannelHandler, ChannelOwner as _, Opener},
        connection::PeerTarget,
        info::PeerInfo,
        members::{PeerEvent, WatchCursor},
        workqueues::WorkqueueSlot,
    },
    os::{
        random,
        serial::serial,
        task::NoIo,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    proto::{
        backoff,
        msg::{
            channel::{ChannelConfig, IncomingMessage},
            Name,
        },
    },
};
use core::mem::{replace, take};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, ArcBorrow, Mutex},
};

/// The first and the longest pause between two of a watch's channels.
const RETRY_FIRST_MS: u64 = 50;
const RETRY_LONGEST_MS: u64 = 1000;
/// The pause while the peer is away. An event of the peer usually ends it, but there is no event if
/// the address has moved to another node.
const RETRY_AWAY_MS: u64 = 120_000;
/// How long a watch's channel may take to open. It is the default of a client's channel.
const OPEN_MS: u32 = 30_000;

/// The client's callback for a service watch. Calls are made one at a time, and may sleep.
pub(crate) trait ServiceHandler: Send + Sync {
    /// Gives the node that offers the service, or the reason why the service cannot be had.
    fn on_changed(&self, status: Result<&PeerInfo>);
}

#[derive(Default)]
struct WatchState {
    channel: Option<Arc<Channel>>,
    /// `channel` has connected, and the client has not been told.
    has_connected: bool,
    /// Why `channel` has ended or could not be made, until the work item has acted on that.
    error: Option<Error>,
    /// The client's latest status, unless that was 0.
    reported_error: Option<Error>,
    /// When to open the next channel.
    retry_at: u64,
    failures: u32,
    cursor: WatchCursor,
    is_peer_alive: bool,
}

/// A watch on one service of one peer, with a work item on one of its client's workqueues. The
/// client keeps the watch alive until it is stopped.
#[pin_data]
pub(crate) struct ServiceWatch {
    serial: u64,
    client: Arc<Client>,
    target: PeerTarget,
    service: Name,
    handler: KBox<dyn ServiceHandler>,
    /// Not held during the client's callback.
    #[pin]
    state: Mutex<WatchState>,
    #[pin]
    work: Work<Self>,
    _slot: WorkqueueSlot,
}

impl ServiceWatch {
    pub(crate) fn start(
        client: &Arc<Client>,
        target: PeerTarget,
        service: Name,
        handler: KBox<dyn ServiceHandler>,
    ) -> Result<Arc<Self>> {
        let _no_io = NoIo::enter();
        let workqueue_slot = client.workqueues.take_slot()?;
        let init = pin_init!(Self {
            serial: serial(),
            client: client.clone(),
            target: target.with_default_port(),
            service,
            handler,
            state <- new_mutex!(WatchState::default()),
            work <- new_work!(workqueue_slot.workqueue()),
            _slot: workqueue_slot,
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        let watch = Watch::Service(this.clone());
        let added = client.add_watch(this.serial, watch, this.work.id(), Some(&this.target));
        added.inspect_err(|_| this.finish())?;
        this.kick();
        Ok(this)
    }

    /// Ends the watch, and waits for its callback unless the caller is that callback.
    pub(crate) fn stop(self: &Arc<Self>) {
        self.work.stop();
        if !self.work.is_current() {
            self.finish();
        }
    }

    /// Ends the channel, and removes the watch from its client. Call after the last callback.
    fn finish(&self) {
        Self::end_channel(&mut self.state.lock());
        self.client.remove_watch(self.serial, self.work.id());
    }

    /// The channel carries nothing, so there is nothing that a close handshake could confirm.
    fn end_channel(state: &mut WatchState) {
        if let Some(channel) = state.channel.take() {
            Channel::abort(channel.as_arc_borrow().into());
        }
    }

    fn follow_peer(&self, state: &mut WatchState) {
        let peers = self.client.node.peers.lock();
        while let Some(member) = peers.next_event_for(self.serial, &mut state.cursor) {
            state.is_peer_alive = !matches!(member.event, PeerEvent::Left | PeerEvent::Died);
            if state.is_peer_alive {
                state.failures = 0;
                state.retry_at = 0;
            }
        }
    }

    fn open_channel(self: &Arc<Self>) -> Result<Arc<Channel>> {
        let opener = Opener::Local {
            target: &self.target,
            deadline: deadline_in(OPEN_MS),
            data: &[],
            is_watch: true,
        };
        let config = ChannelConfig::for_watch(self.service);
        let handler = KBox::new(WatchChannel(self.clone()), GFP_KERNEL)?;
        let channel = Channel::new(self.client.clone(), config, handler, opener)?;
        self.client.node.attach(&channel, &self.target);
        Ok(channel)
    }

    fn plan_retry(state: &mut WatchState, error: Error) {
        // These errors do not mean that the peer is away, so no event of the peer need follow them.
        let is_answer = [ENOENT, ENOMEM, EMFILE, EUSERS, ECONNRESET].contains(&error);
        let delay = if state.is_peer_alive || is_answer {
            backoff::delay_ms(RETRY_FIRST_MS, state.failures, RETRY_LONGEST_MS)
        } else {
            RETRY_AWAY_MS
        };
        state.retry_at = now_ms() + backoff::with_jitter(delay, random::u64() as u32);
        state.failures = state.failures.saturating_add(1);
    }

    /// Takes the next step, and returns any status that the client has to be given.
    fn advance(self: &Arc<Self>) -> Option<Result<PeerInfo>> {
        let _no_io = NoIo::enter();
        let state = &mut *self.state.lock();
        self.follow_peer(state);
        let has_connected = take(&mut state.has_connected);
        if let Some(error) = state.error.take() {
            Self::end_channel(state);
            Self::plan_retry(state, error);
            self.kick();
            let is_news = replace(&mut state.reported_error, Some(error)) != Some(error);
            return is_news.then_some(Err(error));
        }
        if has_connected {
            state.failures = 0;
            state.reported_error = None;
            return state.channel.as_ref()?.peer().map(Ok);
        }
        if state.channel.is_some() {
            return None;
        }
        if let wait_ms @ 1.. = state.retry_at.saturating_sub(now_ms()) {
            self.kick_in(wait_ms);
            return None;
        }
        match self.open_channel() {
            Ok(channel) => state.channel = Some(channel),
            Err(_) if self.client.is_stopping() => {}
            Err(error) => {
                state.error = Some(error);
                self.kick();
            }
        }
        None
    }
}

impl Task for ServiceWatch {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let Some(status) = this.advance() else {
            return;
        };
        this.handler
            .on_changed(status.as_ref().map_err(|error| *error));
        // A callback that has stopped its own watch has left the removal to this run.
        if this.work.is_stopped() {
            this.finish();
        }
    }
}

/// Passes the events of a watch's channel to the watch's work item.
struct WatchChannel(Arc<ServiceWatch>);

impl ChannelHandler for WatchChannel {
    fn connected(&mut self, _channel: ArcBorrow<'_, Channel>) {
        self.0.state.lock().has_connected = true;
        self.0.kick();
    }

    fn receive(
        &mut self,
        _channel: ArcBorrow<'_, Channel>,
        _message: &IncomingMessage,
        _data: &[u8],
        _buffer: Option<&Buffer>,
    ) -> Result {
        Err(EPROTO)
    }

    fn disconnected(&mut self, _channel: ArcBorrow<'_, Channel>, error: Error) {
        self.0.state.lock().error = Some(error);
        self.0.kick();
    }
}
