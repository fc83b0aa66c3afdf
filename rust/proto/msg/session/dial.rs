// SPDX-License-Identifier: GPL-2.0

//! What a session dials, and when.
//!
//! A session dials only while it [is wanted](Session::is_wanted), and has sent no `Goodbye`. Of the
//! dials that are due, it starts them in this order:
//!
//! 1. A *pair* of announced ports that has no lane. The pair table chooses the pair and the time.
//! 2. A *further queue* that routing has asked for. Each lane dials one at a time.
//! 3. The *destination* that a client gave. This gets a session its first lane, when the peer's
//!    ports are not known yet. It is also how a session that has lost all its lanes finds a peer
//!    that has restarted or moved.
//!
//! The host takes each dial from [`Session::poll_dial`], connects it, offers the queue to
//! [`Session::add_queue`], and in any case calls [`Session::handle_dial_ended`]. The queue may go
//! to another session, if a different node or incarnation has answered.

use super::timers::SILENT_TICKS_MIN;
use super::Session;
use crate::proto::msg::channel::ChannelHandle as _;
use crate::proto::msg::lane::{DialState, Lane, QueueId};
use crate::proto::msg::pair_table::PairState;
use crate::proto::msg::ports::PortPair;
use crate::proto::msg::queue::QueueHandle;
use crate::proto::msg::{Error, Time, NEVER};

/// The longest delay between dials of the destination while a channel waits.
const RETRY_MS: Time = 1000;
/// With no channel, the delay may grow to the length of the peer's absence divided by this.
const ABSENCE_DIVISOR: Time = 8;
/// The limit of that growth.
const RETRY_IDLE_MS: Time = 30_000;
/// How long a dial of the destination gives way to the peer's dial, or to the dial of a pair.
const DIAL_DEFER_MS: Time = 1000;
/// Rejects without a reason mean that nobody listens once they have gone on for this long.
const REJECTED_WITHOUT_REASON_MS: Time = 1000;
/// How long a lane dials no further queue after such a dial has failed.
const QUEUE_RETRY_MS: Time = 10_000;

/// A connection that the host has to dial.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DialKind {
    /// A lane from any port to a destination at which clients seek the peer.
    Destination,
    /// A lane between these ports, to this port number.
    Pair(PortPair, u16),
    /// This further queue, for the lane that has this name, to this port number.
    FurtherQueue(QueueId, u64, u16),
}

impl<Q: QueueHandle> Session<Q> {
    /// Whether any running queue is new, or has received a frame within the last few ticks.
    fn is_responsive(&self) -> bool {
        let is_responsive = |lane: &Lane<Q>| {
            let mut queues = lane.running_queues();
            queues.any(|queue| queue.silent_ticks <= SILENT_TICKS_MIN)
        };
        !self.lanes_where(self.running, is_responsive).is_empty()
    }

    fn destination_dial_due(&self) -> Time {
        // If a channel waits to open and the peer is silent, another node may have the address.
        let may_have_moved = || !self.is_responsive() && self.opening_channels().next().is_some();
        if !self.peer.is_dialling_destination && (self.existing.is_empty() || may_have_moved()) {
            self.peer.dial_timer.due
        } else {
            NEVER
        }
    }

    /// Sets the time of the next dial of the destination. Call after the last lane has gone.
    pub(super) fn schedule_destination_dial(&mut self, now: Time, dials_first: bool) {
        let is_next = dials_first && !self.pairs.has_pair_to_redial();
        let defer_ms = if is_next { 0 } else { DIAL_DEFER_MS };
        self.peer.dial_timer.back_off(now + defer_ms, RETRY_MS);
    }

    /// When [`Self::poll_dial`] will next return a dial.
    pub fn dial_due(&self) -> Time {
        if !self.is_wanted() || self.peer.goodbye.is_some() {
            return NEVER;
        }
        let queue_due = self.next_queue_dial().map_or(NEVER, |(due, _)| due);
        let pair_due = self.pairs.dial_due();
        pair_due.min(self.destination_dial_due()).min(queue_due)
    }

    /// When the next further queue is to be dialled, and which.
    fn next_queue_dial(&self) -> Option<(Time, DialKind)> {
        let port = self.peer.peer_ports.listens_on;
        let dials = self.running.into_iter().filter_map(|index| {
            let lane = self.lane(index)?;
            // Until a frame has arrived, the peer may not have the lane and would refuse the queue.
            if port == 0 || !lane.has_received {
                return None;
            }
            let id = QueueId::new(index, lane.next_queue_to_dial()?);
            let dial = DialKind::FurtherQueue(id, lane.rank.name, port);
            Some((lane.queue_dial_due, dial))
        });
        dials.min_by_key(|&(due, _)| due)
    }

    /// The lane for which a further queue is dialled, unless the lane has stopped. The name rules
    /// out a newer lane that has the same index.
    fn lane_to_join(&mut self, id: QueueId, name: u64) -> Option<&mut Lane<Q>> {
        self.lane_mut(id.lane.into())
            .filter(|lane| lane.rank.name == name && lane.stop_reason.is_none())
    }

    /// Returns the dial to start now, or else when to ask again. The host must answer each dial
    /// with [`Self::handle_dial_ended`].
    pub fn poll_dial(&mut self, now: Time) -> Result<DialKind, Time> {
        let due = self.dial_due();
        if due > now {
            return Err(due);
        }
        if let Some(pair) = self.pairs.poll_dial(now) {
            return Ok(DialKind::Pair(pair, self.peer.peer_ports.listens_on));
        }
        match self.next_queue_dial() {
            Some((due, dial @ DialKind::FurtherQueue(id, name, _))) if due <= now => {
                if let Some(lane) = self.lane_to_join(id, name) {
                    lane.set_dial_state(id.number, DialState::Dialling);
                }
                Ok(dial)
            }
            _ => {
                self.peer.is_dialling_destination = true;
                Ok(DialKind::Destination)
            }
        }
    }

    /// Whether a dial that is in progress is still needed.
    pub fn wants_dial(&mut self, dial: DialKind) -> bool {
        self.is_wanted()
            && match dial {
                DialKind::Destination => true,
                DialKind::Pair(pair, _) => self.pairs.needs_lane(&pair),
                DialKind::FurtherQueue(id, name, _) => self.lane_to_join(id, name).is_some(),
            }
    }

    /// Whether a dial has failed repeatedly, and no channel waits for it. The host then looks its
    /// path up in the background.
    pub fn is_speculative(&self, dial: DialKind) -> bool {
        match dial {
            DialKind::Destination => self.table.len() == 0 && self.peer.dial_timer.is_failing(),
            DialKind::Pair(pair, _) => {
                let is_failing = self.pairs.get(&pair).is_some_and(PairState::is_failing);
                (self.table.len() == 0 || !self.running.is_empty()) && is_failing
            }
            DialKind::FurtherQueue(..) => false,
        }
    }

    /// The longest delay between dials while the session has no channel and no lane, or else 0.
    fn idle_retry_ms(&self, now: Time) -> Time {
        if self.table.len() > 0 || !self.existing.is_empty() {
            return 0;
        }
        (now.saturating_sub(self.peer.down_since) / ABSENCE_DIVISOR).min(RETRY_IDLE_MS)
    }

    /// Ends a dial, which has failed with `error` or has offered its queue to some session.
    ///
    /// The dial of a lane backs off even after a success, until the lane has survived to a tick.
    /// Lanes that connect and fail at once thus cause no storm of dials.
    pub fn handle_dial_ended(&mut self, dial: DialKind, now: Time, error: Option<Error>) {
        self.timers.is_due_now = true;
        let idle_ms = self.idle_retry_ms(now);
        if self.running.is_empty() {
            self.peer.error = error.or(self.peer.error);
        }
        match dial {
            DialKind::Pair(pair, _) => self.pairs.handle_dial_ended(&pair, now, idle_ms, error),
            DialKind::FurtherQueue(id, name, _) => {
                if let Some(lane) = self.lane_to_join(id, name) {
                    lane.set_dial_state(id.number, DialState::Idle);
                    if lane.queue(id.number).is_none() {
                        lane.queue_dial_due = now + QUEUE_RETRY_MS;
                    }
                }
            }
            DialKind::Destination => {
                let peer = &mut self.peer;
                peer.is_dialling_destination = false;
                peer.dial_timer.back_off(now, idle_ms.max(RETRY_MS));
                let is_rejected = error == Some(Error::RejectedWithoutReason);
                peer.rejected_since = is_rejected.then_some(peer.rejected_since.unwrap_or(now));
            }
        }
    }

    /// Sets the error with which the opening channels that `selects` accepts end if they time out.
    pub fn set_open_error(&self, error: Error, selects: impl Fn(&Q::Channel) -> bool) {
        for channel in self.opening_channels().filter(|channel| selects(channel)) {
            channel.with(|channel| channel.set_open_error(error));
        }
    }

    /// Fails the opening channels that `selects` accepts, whose destination cannot be reached. Call
    /// after [`Self::handle_dial_ended`].
    pub fn handle_unreachable(
        &mut self,
        now: Time,
        error: Error,
        selects: impl Fn(&Q::Channel) -> bool,
    ) {
        // A CM that is short of memory also rejects without a reason, but not for long.
        let is_recent = |since| now.saturating_sub(since) < REJECTED_WITHOUT_REASON_MS;
        if self.peer.rejected_since.is_some_and(is_recent) {
            return;
        }
        self.peer.rejected_since = None;
        // A peer that is only slow may yet answer on the lanes that it has.
        if !self.running.is_empty() {
            return;
        }
        for channel_index in self.table.indices() {
            if self.table.channel(channel_index).is_some_and(&selects) {
                self.with_channel(channel_index, |channel| {
                    if channel.is_opening() {
                        channel.terminate(error);
                    }
                });
            }
        }
    }
}
