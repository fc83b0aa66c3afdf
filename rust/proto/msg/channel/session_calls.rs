// SPDX-License-Identifier: GPL-2.0

//! What a channel's session calls: to assign queues, with the chunks that open and close the
//! channel, when a queue dies, and at each tick.
//!
//! The session calls from a thread, and holds its own lock and the channel's. The few `pub` methods
//! here are for the host's code that chooses a session for the channel, or polls its queue. A queue
//! also calls `set_route` and `retransmit_from`, for a chunk, under the locks of `queue_calls`.

use super::ending::CloseMode;
use super::lifecycle::{AcceptResult, ChannelPhase};
use super::{Channel, QueueAssignment, TickResult, Urgency};
use crate::proto::gid::Gid;
use crate::proto::msg::frame::{Accept, Chunk, Close, RESERVE};
use crate::proto::msg::hello::{KEYS, OPEN_OPTIONS, SHUTDOWN};
use crate::proto::msg::{set::QueueSet, Error, Host, Violation};
use core::mem::take;

/// What a channel needs from its session, which it has woken.
pub(crate) struct SessionNeeds {
    /// The session has to remove the channel.
    pub(crate) is_finished: bool,
    pub(crate) wants_ticks: bool,
    /// The channel has enough load to deserve the queue of its CPU.
    pub(crate) is_busy: bool,
    /// The channel prefers queues that have set MRs aside for it. Another queue may just have done
    /// so, and so the session has to route the channel again.
    pub(crate) has_reserve: bool,
    /// The home queue, if the client has asked for that queue's lane to be replaced.
    pub(crate) reconnect: QueueSet,
    /// The queues that have to be destroyed to get an aborted channel's memory back.
    pub(crate) overdue: QueueSet,
}

/// Membership of a session, and routing.
impl<H: Host> Channel<H> {
    /// Records that the channel has joined a session under this ID.
    pub(crate) fn join(&mut self, id: u32) {
        self.lifecycle.join_session(id);
        // Any earlier request for ticks went to no session, or to another.
        self.wakes.session |= self.activity.wants_ticks;
    }

    /// The queues on which the session has to refuse the `Open` as the channel leaves. An opener
    /// that has had no `Accept` could not match a `Reset` to its channel, and would go on waiting.
    pub(crate) fn queues_for_refusal(&self) -> QueueSet {
        let is_unanswered = self.ending.mode == CloseMode::Abort && !self.lifecycle.is_peer_open();
        let is_awaited = !self.lifecycle.has_peer_closed && !self.lifecycle.has_peer_reset;
        let running = self.queues.route.running;
        running.only_if(is_unanswered && is_awaited)
    }

    /// Leaves the session. Returns the queues on which the session has to send a `Reset`.
    pub(crate) fn leave(&mut self) -> QueueSet {
        // The peer takes a key back only when the `Reset` arrives on the key's own queue.
        let queues = self.home() | self.bulk.borrowing_queues();
        self.set_route(QueueAssignment::default());
        self.queues.handles = Default::default();
        self.queues.scheduled = Default::default();
        self.queues.blocked = QueueSet::NONE;
        queues.only_if(self.lifecycle.leave_session())
    }

    /// The peer's ID for the channel, or 0 if that is not known yet.
    pub(crate) fn remote_id(&self) -> u32 {
        self.lifecycle.remote_id()
    }

    pub(crate) fn is_opener(&self) -> bool {
        self.lifecycle.is_opener
    }

    /// Makes the channel open only if the peer of its next session has this address.
    pub fn expect_address(&mut self, address: Option<Gid>) {
        self.lifecycle.expect_address(address);
    }

    /// The expected address, if the peer has answered that it does not have it. The channel then
    /// waits for the host to move it to another session.
    pub fn misdirected_address(&self) -> Option<Gid> {
        self.lifecycle.misdirected_address()
    }

    /// Sets the error that the client gets, instead of a timeout, if the channel does not open.
    pub(crate) fn set_open_error(&mut self, error: Error) {
        self.lifecycle.open_error = Some(error);
    }

    /// The home queue. The set is empty if the channel has none.
    pub(crate) fn home(&self) -> QueueSet {
        self.queues.route.home
    }

    /// The host's handle for the home queue, on which the answer to a message is likely to arrive.
    pub fn home_handle(&self) -> Option<&H::QueueRef> {
        self.queues.handles[self.home().first()?].as_ref()
    }

    /// The queues that have set MRs aside for the channel.
    pub(crate) fn reserved(&self) -> QueueSet {
        self.queues.reserved
    }

    /// Whether the session may move an opener's stream off a queue that still works. It waits for a
    /// write to end, so that a signal for that write follows it on the same queue.
    pub(crate) fn may_move(&self) -> bool {
        self.lifecycle.is_open() && !self.bulk.borrower.is_writing()
    }

    /// Those of the `usable` queues that have set MRs aside for the channel. If none has, returns
    /// them all, since waiting for MRs on some queue is better than having no queue.
    pub(crate) fn prefer_reserved(&self, usable: QueueSet) -> QueueSet {
        let reserved = usable & self.queues.reserved;
        if reserved.is_empty() {
            usable
        } else {
            reserved
        }
    }

    /// Binds the channel to the queue that has this index. `features` are those that both nodes
    /// have.
    pub(crate) fn bind(&mut self, index: usize, queue: H::QueueRef, features: u64) {
        self.queues.handles[index] = Some(queue);
        self.queues.scheduled[index] = Urgency::None;
        // This applies in any phase: a channel that was accepted while no lane worked is open
        // before it has a queue.
        self.bulk.has_keys = features & KEYS != 0;
        // A peer without `KEYS` does not understand `Rewind`, so no `Data` may ever be dropped.
        if !self.bulk.has_keys {
            self.resizer.make_inelastic(&mut self.config);
        }
        self.ending.has_feature = features & SHUTDOWN != 0;
        let has_options = !self.connect_data.is_empty() || self.lifecycle.is_watch;
        if has_options && features & OPEN_OPTIONS == 0 && self.is_opening() {
            self.terminate(Error::Unsupported);
        }
    }

    /// Sets the queues that the channel may use, all of which it has been bound to.
    ///
    /// If the home queue changes, whatever was sent on the old queue may have been lost. This is
    /// where the channel arranges to retransmit it.
    pub(crate) fn set_route(&mut self, route: QueueAssignment) {
        let has_moved = route.home != self.home() && !route.home.is_empty();
        self.queues.route = route;
        self.update_borrower_route();
        self.advance();
        if has_moved {
            self.lifecycle.retransmit_handshake(self.client.is_owned);
            self.retransmit_ack_and_close();
            self.signals.retransmit();
            self.ending.retransmit();
            // No offset is earlier, so this goes back to the last acknowledged offset.
            self.retransmit_from(0);
        }
    }

    /// Makes the outbound stream go back to `offset`, or to the last acknowledged offset if that
    /// is later.
    pub(super) fn retransmit_from(&mut self, offset: u64) {
        let bytes = self.outbound.rewind(offset) as u32;
        self.wakes.retransmitted = self.wakes.retransmitted.saturating_add(bytes);
    }

    /// Schedules the `Ack`, the `Rewind` and the `Close` again, as far as they apply. A peer that
    /// has forgotten the channel answers them with a `Reset`, which replaces any that was lost.
    fn retransmit_ack_and_close(&mut self) {
        if self.lifecycle.phase() != ChannelPhase::Offered {
            self.inbound.ack_urgency = Urgency::Packed;
        }
        self.inbound.request_rewind();
        self.lifecycle.retransmit_close();
    }

    /// Handles the destruction of a queue pair and its MRs. `name` is the queue's name, unless the
    /// peer is known to have destroyed its end too.
    pub(crate) fn handle_queue_down(&mut self, queue: usize, name: Option<u64>) {
        // A lost peer will send no `Down`, so there is no point in waiting for one.
        let is_peer_lost =
            self.lifecycle.phase() == ChannelPhase::Gone && !self.lifecycle.has_peer_closed;
        let is_aborted = self.ending.mode == CloseMode::Abort;
        let name = name.filter(|_| !is_peer_lost && !is_aborted);
        self.bulk
            .handle_queue_down(queue, name, &mut self.operations);
        self.wakes.revokers = true;
        self.delivery.awaits_reply_key = false;
        self.queues.reserved.set(queue, false);
        self.queues.blocked.set(queue, false);
        self.queues.handles[queue] = None;
        self.retransmit_ack_and_close();
        self.advance();
    }

    /// The name of the dead queue whose `Down` has to arrive before a write can be repeated.
    pub(crate) fn awaited_down(&self) -> Option<u64> {
        self.bulk.borrower.awaited_down()
    }

    /// Handles the peer's `Down` for the queue that has this name. `name` is `None` if the session
    /// reports several `Down`s at once. A `Reset` may have been lost with that queue.
    pub(crate) fn handle_peer_down(&mut self, name: Option<u64>) {
        if name.is_some() && self.bulk.borrower.awaited_down() == name {
            self.bulk.borrower.stop_awaiting_down();
        }
        self.retransmit_ack_and_close();
        self.advance();
    }
}

/// The chunks that open and close the channel.
impl<H: Host> Channel<H> {
    /// Handles an `Accept`, a `Close` or a `Reset`. `queue` holds the queue that brought the chunk,
    /// and is empty if the channel is not bound to that queue. `rest` is the part of the chunk's
    /// body after its fixed members. A violation ends the channel.
    pub(crate) fn handle_control_chunk(
        &mut self,
        queue: QueueSet,
        chunk: &Chunk,
        rest: &[u8],
    ) -> Result<(), Violation> {
        let result = match chunk {
            Chunk::Reset(_) => {
                self.terminate(Error::Reset);
                self.lifecycle.has_peer_reset = true;
                self.bulk.handle_reset(queue, &mut self.operations);
                Ok(())
            }
            _ if self.lifecycle.has_peer_reset => Ok(()),
            Chunk::Close(close) => self.handle_close(close, rest),
            Chunk::Accept(accept) => self.handle_accept(accept),
            _ => Ok(()),
        };
        if result.is_err() {
            self.terminate(Error::Protocol);
        }
        self.advance();
        result
    }

    fn handle_accept(&mut self, accept: &Accept) -> Result<(), Violation> {
        match self.lifecycle.handle_accept(accept, self.config.window)? {
            AcceptResult::Opened => {
                self.config.window = accept.window.get();
                if accept.flags.get() & RESERVE != 0 {
                    self.config.reserve = true;
                    self.resizer.make_inelastic(&mut self.config);
                }
                self.client.set_connected_due();
            }
            AcceptResult::Repeated => {}
            AcceptResult::PeerForgot => self.terminate(Error::Reset),
        }
        Ok(())
    }

    fn handle_close(&mut self, close: &Close, rest: &[u8]) -> Result<(), Violation> {
        if self.lifecycle.screen_close(close, rest) {
            self.handle_ack(close.taken.get())?;
            let error = Error::from_code(close.status.get()).unwrap_or(Error::Closed);
            self.client.error.get_or_insert(error);
            self.lifecycle.has_peer_closed = true;
            self.start_close(Error::Closed);
            self.finalise_outcomes();
            self.lifecycle.answer_close(close);
        }
        Ok(())
    }
}

/// Wake-ups and ticks.
impl<H: Host> Channel<H> {
    /// Answers [`Wakes::session`](super::Wakes::session).
    pub(crate) fn poll_session_needs(&mut self) -> SessionNeeds {
        let wants_reconnect = take(&mut self.activity.wants_reconnect);
        let mut overdue = QueueSet::NONE;
        if take(&mut self.ending.is_memory_overdue) {
            overdue = self.bulk.busy_queues(&self.operations);
        }
        SessionNeeds {
            overdue,
            is_finished: self.is_finished(),
            wants_ticks: self.activity.wants_ticks,
            is_busy: take(&mut self.activity.is_busy),
            has_reserve: self.config.reserve,
            reconnect: self.home().only_if(wants_reconnect),
        }
    }

    /// Counts a tick. A channel gets ticks only for as long as it asks for them.
    pub(crate) fn tick(&mut self) -> TickResult {
        if self.lifecycle.tick() {
            self.terminate(Error::TimedOut);
        }
        let is_closing = self.lifecycle.phase() > ChannelPhase::Open;
        let mut result = self.bulk.tick(&mut self.operations);
        self.advance();
        if !is_closing && self.resizer.tick(self.activity.has_load(), &self.config) {
            self.shrink();
        }
        let has_timeouts = is_closing
            || result.wants_another
            || self.bulk.loans_need_ticks()
            || self.resizer.needs_ticks(&self.config);
        result.wants_another = self.activity.tick(self.is_opener(), has_timeouts);
        result
    }

    /// Frees what an idle elastic channel can do without.
    fn shrink(&mut self) {
        // The `Ack` lets the peer shrink too. Neither end can free bulk tables that hold a loan.
        self.inbound.flush_ack();
        self.bulk.borrower.return_all();
        let is_empty = self.operations.is_empty()
            && self.outbound.unacknowledged() == 0
            && self.inbound.backlog() == 0;
        if is_empty && (self.exceeds_minimum_size() || self.bulk.is_idle()) {
            self.resizer.shrink(self.bulk.is_idle());
        }
    }
}
