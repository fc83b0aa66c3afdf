// SPDX-License-Identifier: GPL-2.0

//! One end of a channel: an ordered, two-way stream of records between a client and a service.
//!
//! This is the protocol's half of a channel, which has no lock, clock or device. The *host* gives
//! it those. In the kernel the host's half is `rust/msg/channel.rs`, and the simulator is another
//! host. `Documentation/protocol.rst` defines the chunks, loans and keys.
//!
//! A *plain message* is one from [`Channel::send`]: it has no bulk data, and its outcome is
//! only counted. Everything from [`Channel::submit`] is an *operation*, and has its own completion.
//!
//! # Parts
//!
//! A [`Channel`] consists of parts that each own their state, and that never refer to the channel.
//! A module imports only modules that are listed below it.
//!
//! | module | holds |
//! |---|---|
//! | `resize` | the growing and shrinking of an elastic channel's memory |
//! | `delivery` | how far incoming records have been delivered, and stalls |
//! | `callbacks` | the right to call the client, and what the client has been told |
//! | `bulk` | regions, loans, keys, and the RDMA transfers that use them |
//! | `events` | the types that the client sees |
//! | `operations` | the table of pending operations |
//! | `stream` | the outbound and the inbound ring of records, and acknowledgements |
//! | `ending` | the end of each direction's messages, and the deadline of a close |
//! | `signals` | bits that are raised outside the stream |
//! | `lifecycle` | the state machine that opens and closes the channel |
//! | `bindings` | the channel's queues, and what each has been asked to do |
//! | `activity` | the channel's load, and its requests to the session |
//! | `context`, `sizes`, `config`, `wakes` | plain data |
//!
//! Only its own part changes a stream's offsets, the phase, an operation's stage or a loan's state.
//! Fields that are plain data, such as an ID, a flag or a counter, are used directly.
//!
//! `impl Channel` only coordinates the parts. It is divided by caller into `client_calls`,
//! `close_calls`, `queue_calls` and `session_calls`. `event_loop` and `receiving` produce the
//! client's events, and this file has the steps that all of those share.
//!
//! # Locking
//!
//! One lock guards the whole channel. In the kernel it is the spinlock `state` in
//! `rust/msg/channel.rs`, which disables interrupts and nests inside the locks of the channel's
//! session and queues. So no method sleeps, allocates, or calls a client, a queue or a session.
//! Callers may be in any context; callbacks that may sleep come from the channel's work item.
//!
//! # Order of calls
//!
//! Each time that the host takes the lock, it makes these calls:
//!
//! 1. The inputs: a call of the client, chunks or a completion from a queue, a queue's turn to
//!    [`transmit`](Channel::transmit), a call of the session, or [`Channel::expire`].
//! 2. If a queue is the caller, [`Channel::poll_queue_needs`], which tells that queue what to do
//!    next. Only [`Channel::handle_lone_message`] needs no such call, since it leaves nothing new
//!    to send.
//! 3. [`Channel::poll_wakes`], whose wake-ups the host performs.
//! 4. If no queue is the caller, [`Channel::poll_schedule_request`]. The host drops the lock and
//!    passes the request to its queue, which then calls `transmit`.
//!
//! Callbacks run with no lock held. The host calls [`Channel::start_callbacks`] and then repeats
//! [`Channel::next_event`]. For each event it drops the lock, calls the client, takes the lock
//! again and gives the channel any answer. It ends with [`Channel::end_callbacks`].
//!
//! Every `transmit` method, here and in the parts, returns `None` if the frame had no room for all
//! of its chunks. The rest stay due for the next frame.
//!
//! # Retransmission
//!
//! A queue is a reliable connection, so a frame is lost only with its whole queue, and there is no
//! retransmission timer. A record stays in the outbound ring until the peer acknowledges it:
//!
//! 1. When a queue dies, the session gives the channel a new home queue by [`Channel::set_route`].
//! 2. That calls [`Channel::retransmit_from`], and `Outbound::rewind` moves the send position back
//!    to the last acknowledged offset.
//! 3. The new queue calls `transmit`, and `Outbound::transmit` sends the record again.
//! 4. At the peer, `Inbound::store` drops the bytes that had already arrived.
//!
//! The peer's `Rewind` chunk also leads to step 2, after an elastic channel has dropped `Data` for
//! which its ring had not yet grown. Eager bulk data is never sent again: the peer borrows what it
//! lacks.
//!
//! # The fast path
//!
//! After most inputs, the channel works out afresh what it needs from its queues and its client.
//! That costs more than a small message does. So the channel caches `is_stream_only`, and an input
//! that can neither change that nor cause an event sets `took_fast_path`. `poll_queue_needs` and
//! `poll_wakes` then skip the work. Such an input has to be the only input since the last
//! `poll_wakes`.

/// Implements `Default` for a struct from the defaults of its fields. `#[derive(Default)]` would
/// require `H: Default` too, which does not hold for a [`Host`].
macro_rules! impl_default {
    ($name:ident<H $(, $parameter:ident)?>: $($field:tt),*) => {
        impl<H: Host $(, $parameter)?> Default for $name<H $(, $parameter)?> {
            fn default() -> Self {
                Self { $($field: Default::default()),* }
            }
        }
    };
}

mod activity;
mod bindings;
mod bulk;
mod callbacks;
mod client_calls;
mod close_calls;
mod config;
mod context;
mod delivery;
mod ending;
mod event_loop;
mod events;
mod lifecycle;
mod operations;
mod queue_calls;
mod receiving;
mod resize;
mod session_calls;
mod signals;
mod sizes;
mod stream;
mod wakes;

pub(crate) use bindings::QueueAssignment;
pub use callbacks::ChannelCallbacks;
pub use config::{ChannelConfig, ConnectData, Offer};
pub use events::{direct_data, ChannelEvent, IncomingMessage, Verdict};
pub use lifecycle::ChannelPhase;
pub use operations::{OpAction, OpResult};
pub(crate) use queue_calls::{ChunkAction, FastReceive};
pub use resize::ChannelBuffers;
pub use sizes::BufferSizes;
pub(crate) use stream::Record;
pub use wakes::{ScheduleRequest, Urgency, Wakes};

use self::activity::Activity;
use self::bindings::QueueBindings;
use self::bulk::{BulkData, LoanKind};
use self::callbacks::{CallbackState, ClientState};
use self::context::{ChunkWriter, Device, PostResult};
use self::delivery::Delivery;
use self::ending::Ending;
use self::lifecycle::Lifecycle;
use self::operations::{OpKind, OpStage, Operations};
use self::resize::Resizer;
use self::signals::Signals;
use self::sizes::{OPERATIONS_MIN, RING_MIN};
use self::stream::{Inbound, Outbound};
use self::wakes::TickResult;
use super::{Error, Host, Operation as _, Outcome, Time, Violation, CONNECT_DATA_MAX, NEVER};
use core::mem::{replace, swap, take};

/// The host's counted reference to a channel and its lock. It may be dropped under any lock.
pub trait ChannelHandle: Clone {
    /// The host that the channel belongs to.
    type Host: Host;

    /// Calls `f` under the channel's lock, and then serves [`Channel::poll_wakes`].
    fn with<R>(&self, f: impl FnOnce(&mut Channel<Self::Host>) -> R) -> R;

    /// Does what [`Self::with`] does, and then passes the channel's requests to its queues. The
    /// caller must hold no queue's lock.
    fn update<R>(&self, f: impl FnOnce(&mut Channel<Self::Host>) -> R) -> R;

    /// The CPU to which the channel is tied, or else the CPU on which it last woke its session.
    fn cpu(&self) -> u32;
}

/// A snapshot of a channel, for the admin.
#[derive(Clone, Copy, Debug)]
pub struct ChannelStatus {
    /// How far the channel has opened or closed.
    pub phase: ChannelPhase,
    /// Whether this end opened the channel.
    pub opener: bool,
    /// Whether the client has stalled delivery.
    pub stalled: bool,
    /// The window in bytes.
    pub window: u32,
    /// Bytes that this end has sent or will send, and that the peer has not acknowledged.
    pub unacknowledged: u32,
    /// Bytes that have arrived and that this end's client has not taken.
    pub backlog: u32,
    /// The number of outstanding operations.
    pub operations: u32,
    /// The number of exported regions.
    pub regions: u32,
    /// Messages, requests and replies that the client has sent.
    pub sent: u64,
    /// Messages, requests and replies that the client has taken.
    pub received: u64,
    /// The index of the lane on which this end sends its stream.
    pub lane: Option<usize>,
}

/// One end of a channel. The host's half owns it, and keeps it under one lock.
pub struct Channel<H: Host> {
    config: ChannelConfig,
    lifecycle: Lifecycle,
    /// What the opener sends with its `Open`.
    connect_data: H::Array<u8>,
    ending: Ending,
    outbound: Outbound<H>,
    inbound: Inbound<H>,
    signals: Signals,
    operations: Operations<H>,
    bulk: BulkData<H>,
    delivery: Delivery,
    callbacks: CallbackState<H>,
    client: ClientState,
    queues: QueueBindings<H>,
    activity: Activity,
    resizer: Resizer,

    /// The wake-ups for the next [`Self::poll_wakes`].
    wakes: Wakes,
    /// The time to which the host's timer is set. No deadline is earlier.
    next_deadline: Time,
    /// Both ends are open, and the channel has nothing for any queue but its stream and its `Ack`.
    /// [`Self::poll_wakes`] brings this up to date.
    is_stream_only: bool,
    /// The latest input has not changed `is_stream_only`, and needs no further wake-up.
    took_fast_path: bool,
    /// The queue that is calling the channel will make the callbacks that are due.
    is_wake_deferred: bool,
    /// Every record that was sent has its final outcome, so acknowledgements are ignored.
    are_outcomes_final: bool,
    /// An acknowledgement means delivery only up to this offset. The peer discards the messages
    /// beyond it. It is 0 once the outcomes are final, so that an `Ack` needs only one test.
    delivery_limit: u64,
}

/// What the host itself calls.
impl<H: Host> Channel<H> {
    /// Makes the end that opens a channel, and that gives up at `deadline`. Call [`Self::init`]
    /// next.
    pub fn open(config: ChannelConfig, deadline: Time) -> Self {
        let mut channel = Self::new(config, Lifecycle::opener(deadline));
        channel.client.is_owned = true;
        channel.arm_timer(deadline);
        channel
    }

    /// Makes the end that a peer has asked for, whose first event is [`ChannelEvent::Accept`]. Call
    /// [`Self::init`] next.
    pub fn offered(config: ChannelConfig, offer: &Offer) -> Self {
        let mut channel = Self::new(config, Lifecycle::acceptor(offer.remote_id));
        // The service may accept and shut the channel down while no lane works, before `bind`.
        channel.ending.has_feature = offer.supports_shutdown;
        channel
    }

    /// Allocates a copy of the data that is to be sent with the `Open`, for
    /// [`Self::set_open_options`].
    pub fn copy_connect_data(data: &[u8]) -> Result<H::Array<u8>, Error> {
        if data.len() > CONNECT_DATA_MAX {
            return Err(Error::TooBig);
        }
        let mut copy = H::alloc_bytes(data.len())?;
        copy.copy_from_slice(data);
        Ok(copy)
    }

    /// Adds data to the `Open` of a channel that is in no session yet. With `is_watch`, the channel
    /// only watches the service; see [`Offer::is_watch`].
    pub fn set_open_options(&mut self, data: H::Array<u8>, is_watch: bool) {
        self.connect_data = data;
        self.lifecycle.is_watch = is_watch;
    }

    fn new(config: ChannelConfig, lifecycle: Lifecycle) -> Self {
        Self {
            config,
            connect_data: Default::default(),
            ending: Ending::default(),
            outbound: Outbound::default(),
            inbound: Inbound::default(),
            signals: Signals::default(),
            operations: Operations::default(),
            bulk: BulkData::default(),
            delivery: Delivery::default(),
            callbacks: CallbackState::default(),
            client: ClientState::default(),
            queues: QueueBindings::default(),
            activity: Activity::new(),
            resizer: Resizer::default(),
            lifecycle,
            wakes: Wakes::default(),
            next_deadline: NEVER,
            is_stream_only: false,
            took_fast_path: false,
            is_wake_deferred: false,
            are_outcomes_final: false,
            delivery_limit: u64::MAX,
        }
    }

    /// Gives a new channel its handler, and the buffers from [`ChannelBuffers::initial`].
    pub fn init(&mut self, handler: H::Handler, buffers: &mut ChannelBuffers<H>) {
        let scratch = Default::default();
        let mut callbacks = ChannelCallbacks { handler, scratch };
        self.swap_buffers(buffers, &mut callbacks.scratch);
        self.callbacks.release(callbacks);
    }

    /// This end's ID for the channel, or 0 while the channel is in no session.
    pub fn local_id(&self) -> u32 {
        self.lifecycle.local_id
    }

    /// The channel's present settings.
    pub fn config(&self) -> &ChannelConfig {
        &self.config
    }

    /// Whether this end waits for the answer to its `Open`.
    pub fn is_opening(&self) -> bool {
        self.lifecycle.phase() == ChannelPhase::Opening
    }

    /// Returns a snapshot for the admin.
    pub fn status(&self) -> ChannelStatus {
        ChannelStatus {
            phase: self.lifecycle.phase(),
            opener: self.lifecycle.is_opener,
            stalled: self.delivery.is_stalled(),
            window: self.config.window,
            unacknowledged: self.outbound.unacknowledged() as u32,
            backlog: self.inbound.backlog() as u32,
            operations: self.operations.len(),
            regions: self.bulk.regions.count() as u32,
            sent: self.activity.sent,
            received: self.activity.received,
            // A channel has two queue indices for each lane.
            lane: self.home().first().map(|queue| queue / 2),
        }
    }

    /// Returns the wake-ups that the inputs since the last call have made necessary.
    pub fn poll_wakes(&mut self) -> Wakes {
        if !take(&mut self.took_fast_path) {
            self.compute_wakes();
        }
        take(&mut self.wakes)
    }

    #[inline(never)]
    fn compute_wakes(&mut self) {
        self.is_stream_only = self.check_stream_only();
        self.wakes.session |= self.lifecycle.local_id != 0 && self.is_finished();
        let needs_no_wake = take(&mut self.is_wake_deferred) || self.callbacks.is_awake();
        if !needs_no_wake && self.may_have_event() && self.due_event().is_some() {
            self.wakes.client |= self.callbacks.wake();
        }
    }

    /// The time at which the host has to call [`Self::expire`].
    pub fn deadline(&self) -> Time {
        self.next_deadline
    }

    /// Acts on the deadlines that have passed: those of the open, the close and the operations. It
    /// may be called early.
    pub fn expire(&mut self, now: Time) {
        if now >= self.next_deadline {
            self.next_deadline = NEVER;
            if self.is_opening() && self.lifecycle.open_deadline <= now {
                self.terminate(self.lifecycle.open_error.unwrap_or(Error::TimedOut));
            } else if self.is_opening() {
                self.arm_timer(self.lifecycle.open_deadline);
            }
            self.expire_close(now);
            for index in 0..self.operations.capacity() as u16 {
                match self.operations.get(index) {
                    Some(op) if op.stage() == OpStage::Completed => {}
                    Some(op) if op.deadline <= now => self.fail_operation(index, Error::TimedOut),
                    Some(op) => self.arm_timer(op.deadline),
                    None => {}
                }
            }
            self.advance();
        }
        self.wakes.timer = self.next_deadline != NEVER;
    }

    /// Ends the channel at once, with no close handshake.
    pub fn terminate(&mut self, error: Error) {
        self.close_with_error(error);
        self.lifecycle.set_gone();
        self.bulk.borrower.stop_awaiting_down();
        self.finalise_outcomes();
        self.advance();
    }
}

/// Timers, memory and routing.
impl<H: Host> Channel<H> {
    fn arm_timer(&mut self, deadline: Time) {
        if deadline < self.next_deadline {
            self.next_deadline = deadline;
            self.wakes.timer = true;
        }
    }

    fn request_ticks(&mut self) {
        self.activity.request_ticks(&mut self.wakes);
    }

    /// Whether a ring or the table of operations is larger than an elastic channel starts with.
    fn exceeds_minimum_size(&self) -> bool {
        let ring_size = self.outbound.capacity().max(self.inbound.capacity());
        ring_size > RING_MIN || self.operations.capacity() > OPERATIONS_MIN
    }

    /// Offers each allocation to its part, and leaves the unused memory in `buffers`. A part keeps
    /// its old memory if the new memory is too small for what the part holds.
    fn swap_buffers(&mut self, buffers: &mut ChannelBuffers<H>, scratch: &mut H::Array<u8>) {
        if let Some(ring) = &mut buffers.outbound {
            self.outbound.swap_ring(ring);
        }
        if let Some((ring, new_scratch)) = &mut buffers.inbound {
            let new_capacity = ring.len();
            self.inbound.swap_ring(ring);
            if self.inbound.capacity() == new_capacity {
                swap(scratch, new_scratch);
            }
        }
        if let Some(storage) = &mut buffers.operations {
            self.operations.swap_storage(storage);
        }
        if let Some(tables) = &mut buffers.bulk_tables {
            if self.bulk.swap_tables(tables, !self.operations.is_empty()) {
                self.update_borrower_route();
            }
        }
    }

    /// False while a channel that has been made inelastic waits for its full memory.
    fn has_required_buffers(&self) -> bool {
        self.config.elastic || !self.resizer.is_pending()
    }

    /// Whether the channel has the memory and the MRs that it needs before it connects. A channel
    /// that is no longer open does not wait for them.
    fn is_provisioned(&self) -> bool {
        let has_mrs = !self.config.reserve || self.queues.has_ever_reserved;
        (has_mrs && self.has_required_buffers()) || !self.lifecycle.is_open()
    }

    fn update_borrower_route(&mut self) {
        let mut route = self.queues.route;
        // A `Borrow` on another queue must not overtake the `Accept` on the home queue.
        route.stripes = route.stripes.only_if(self.lifecycle.is_peer_open());
        self.bulk.borrower.set_route(route);
    }
}

/// The progress of operations.
impl<H: Host> Channel<H> {
    /// Starts whatever a change of state has made possible: replies that have waited for the
    /// window, the next read or write, and signals that have waited for writes.
    fn advance(&mut self) {
        if self.operations.has_any(OpStage::AwaitingWindow)
            || self.operations.has_any(OpStage::AwaitingTransfer)
            || self.signals.has_deferred()
            || self.bulk.borrower.has_any_transfer()
        {
            self.advance_slow();
        }
    }

    fn advance_slow(&mut self) {
        self.append_waiting_replies();
        self.advance_region_transfers();
        if self.bulk.borrower.result(LoanKind::Bulk) == Some(Err(Error::Cancelled)) {
            self.bulk.borrower.remove_transfer(LoanKind::Bulk);
        }
        self.bulk.borrow_ahead(&self.inbound);
        if self.signals.has_deferred() {
            // Reads and writes run one at a time, so the running one is the oldest.
            let running = self.bulk.borrower.region_op();
            let oldest = running.and_then(|index| self.operations.get(index));
            let serial = oldest.map_or(u64::MAX, |op| op.serial);
            self.signals.release_deferred(serial);
        }
    }

    /// Appends the record of an operation in [`OpStage::AwaitingEager`] to the outbound stream.
    fn append_record(&mut self, index: u16) {
        let Some(op) = self.operations.get_mut(index) else {
            return;
        };
        let data = op.payload.data();
        op.offset = Some(self.outbound.push_operation(&op.record(), op.id, data));
        let window = self.config.window;
        let has_eager_data = self.bulk.has_keys && self.bulk.eager_sender.plan(op, window);
        // `AwaitingAck` has to stay in the order of the stream, so even an operation without eager
        // data waits behind those that have some.
        let first = self.operations.first(OpStage::AwaitingEager);
        if !has_eager_data && first.is_some_and(|first| first.index == index) {
            self.operations.set_stage(index, OpStage::AwaitingAck);
        }
    }

    fn append_waiting_replies(&mut self) {
        while let Some(op) = self.operations.first(OpStage::AwaitingWindow) {
            let size = op.record().size();
            if !self.outbound.fits_window(size, self.config.window) {
                return;
            }
            if !self.outbound.fits_ring(size) {
                let needed = self.outbound.unacknowledged() + size;
                return self.resizer.grow_outbound(needed, &self.config);
            }
            let index = op.index;
            self.operations.set_stage(index, OpStage::AwaitingEager);
            self.append_record(index);
        }
    }

    /// Completes the running read or write if it has ended, and starts the next. Running them one
    /// at a time keeps them in order on any device.
    fn advance_region_transfers(&mut self) {
        loop {
            if let Some(index) = self.bulk.borrower.region_op() {
                match self.bulk.borrower.result(LoanKind::Region) {
                    None => return,
                    Some(Ok(())) => self.complete_operation(index, OpResult::SUCCESS),
                    // The transfer was cancelled because its operation had already completed.
                    Some(Err(Error::Cancelled)) => {}
                    Some(Err(error)) => self.fail_operation(index, error),
                }
                self.bulk.borrower.remove_transfer(LoanKind::Region);
            }
            let Some(op) = self.operations.first(OpStage::AwaitingTransfer) else {
                return;
            };
            self.bulk.borrower.start_region_transfer(op);
            self.request_ticks();
        }
    }

    /// Handles the peer's statement that its client has taken the records before `taken`.
    fn handle_ack(&mut self, taken: u64) -> Result<(), Violation> {
        if taken > self.delivery_limit {
            return self.handle_ack_beyond_limit(taken);
        }
        if self.config.reports_delivery {
            let count = self.outbound.acknowledge_and_count(taken)?;
            self.client.add_outcomes(Outcome::Delivered, count);
        } else {
            self.outbound.acknowledge(taken)?;
        }
        while let Some(op) = self.operations.first(OpStage::AwaitingAck) {
            if op.record_offset() >= Some(taken) {
                break;
            }
            let index = op.index;
            if op.kind != OpKind::Request {
                self.complete_operation(index, OpResult::SUCCESS);
            } else if let Some(op) = self.operations.get_mut(index) {
                self.bulk.eager_sender.uncharge_copy(op);
                self.operations.set_stage(index, OpStage::AwaitingReply);
            }
        }
        Ok(())
    }

    /// Handles an acknowledgement that covers discarded messages, or that comes too late.
    #[cold]
    fn handle_ack_beyond_limit(&mut self, taken: u64) -> Result<(), Violation> {
        if self.are_outcomes_final {
            return Ok(());
        }
        // The `Discard` that set the limit has acknowledged the records before it.
        let count = self.outbound.acknowledge_and_count(taken)?;
        self.client.add_outcomes(Outcome::NotDelivered, count);
        while let Some(op) = self.operations.first(OpStage::AwaitingAck) {
            if op.record_offset() >= Some(taken) {
                break;
            }
            let result = match op.kind {
                OpKind::Reply => OpResult::SUCCESS,
                _ => OpResult::failure(Error::Ended, Outcome::NotDelivered),
            };
            self.complete_operation(op.index, result);
        }
        Ok(())
    }

    /// Gives an operation its result, and starts to get its memory back.
    fn complete_operation(&mut self, index: u16, result: OpResult) {
        let Some(op) = self.operations.get_mut(index) else {
            return;
        };
        op.result = result;
        if self.bulk.on_op_completed(op) {
            self.request_ticks();
        }
        self.operations.set_stage(index, OpStage::Completed);
        self.delivery.awaits_reply_key = false;
    }

    /// Fails an operation without asking the peer. The outcome depends on how far it had got.
    fn fail_operation(&mut self, index: u16, error: Error) {
        let Some(op) = self.operations.get(index) else {
            return;
        };
        let outcome = match (op.stage(), op.record_offset()) {
            (OpStage::AwaitingEager | OpStage::AwaitingAck, Some(offset)) => {
                if self.outbound.cancel_record(offset) {
                    Outcome::NotDelivered
                } else {
                    Outcome::Unknown
                }
            }
            (OpStage::AwaitingReply, _) => Outcome::Delivered,
            _ if self.bulk.borrower.has_started(index) => Outcome::Unknown,
            _ => Outcome::NotDelivered,
        };
        self.complete_operation(index, OpResult::failure(error, outcome));
    }

    fn fail_stage(&mut self, stage: OpStage) {
        while let Some(op) = self.operations.first(stage) {
            self.fail_operation(op.index, Error::Ended);
        }
    }
}

/// Closing.
impl<H: Host> Channel<H> {
    /// Stops traffic in both directions and starts the close handshake, with `reason` for the peer.
    /// Records that are in the stream get their outcomes later, from [`Self::finalise_outcomes`].
    fn start_close(&mut self, reason: Error) {
        if !self.lifecycle.start_close(reason) {
            return;
        }
        self.fail_stage(OpStage::AwaitingWindow);
        self.fail_stage(OpStage::AwaitingTransfer);
        self.bulk.close(&mut self.operations);
        self.request_ticks();
        if self.lifecycle.phase() == ChannelPhase::Gone {
            self.finalise_outcomes();
        }
        self.advance();
    }

    /// Starts to close the channel with an error that both clients are told.
    fn close_with_error(&mut self, error: Error) {
        self.client.error.get_or_insert(error);
        self.start_close(error);
    }

    /// Gives an outcome to every unacknowledged record, once no further `Ack` can arrive.
    fn finalise_outcomes(&mut self) {
        if replace(&mut self.are_outcomes_final, true) {
            return;
        }
        // The peer's `Close` says exactly what was delivered. Without a `Close`, any record that
        // was transmitted whole may have been.
        let unknown_end = if self.lifecycle.has_peer_closed {
            self.outbound.acked()
        } else {
            self.outbound.sent_records_end()
        };
        let messages_end = unknown_end.min(replace(&mut self.delivery_limit, 0));
        let unknown = self.outbound.count_plain_messages(messages_end);
        let not_delivered = self.outbound.count_plain_messages(u64::MAX) - unknown;
        self.client.add_outcomes(Outcome::Unknown, unknown);
        self.client
            .add_outcomes(Outcome::NotDelivered, not_delivered);
        self.fail_stage(OpStage::AwaitingReply);
        while let Some(op) = self.operations.first(OpStage::AwaitingAck) {
            let end = match op.kind {
                OpKind::Reply => unknown_end,
                _ => messages_end,
            };
            let outcome = if op.record_offset() < Some(end) {
                Outcome::Unknown
            } else {
                Outcome::NotDelivered
            };
            self.complete_operation(op.index, OpResult::failure(Error::Ended, outcome));
        }
        self.fail_stage(OpStage::AwaitingEager);
    }

    /// Whether the session may forget the channel: it is gone, and no device can access its memory.
    fn is_finished(&self) -> bool {
        self.lifecycle.phase() == ChannelPhase::Gone && self.bulk.is_quiescent(&self.operations)
    }
}
