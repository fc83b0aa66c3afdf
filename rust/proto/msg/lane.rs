// SPDX-License-Identifier: GPL-2.0

//! A lane: the queues between one pair of ports, which fail over together.
//!
//! The *first queue*, number 0, starts the lane and lasts as long as the lane does. *Further
//! queues* are dialled for busy or pinned channels, and closed when they have been idle. The end
//! with the greater identity gives its further queues odd numbers and the other end even numbers,
//! so the two ends never dial the same number.
//!
//! This module only holds a lane's state. The session makes the decisions, under its lock.

mod speed;

pub(crate) use speed::FULL_WEIGHT;

use self::speed::SpeedEstimator;
use super::blocks::BlockArray;
use super::channel::ChannelHandle;
use super::handshake::Handshake;
use super::ports::PortPair;
use super::queue::{QueueHandle, StopReason, Traffic};
use super::{Error, Time};

/// Most completion vectors that the queues of one end use.
pub const VECTORS_MAX: u32 = 127;

/// The number of the further queue that this end dials for a completion vector. `is_greater` says
/// whether this end has the greater identity.
pub(crate) fn queue_number_for(vector: u32, is_greater: bool) -> u8 {
    (2 * (vector % VECTORS_MAX) + 2 - u32::from(is_greater)) as u8
}

/// The completion vector of a further queue.
pub fn vector_of(number: u8) -> u32 {
    u32::from(number.saturating_sub(1)) / 2
}

/// Names a queue from [`Session::add_queue`](super::session::Session::add_queue) until
/// [`Session::handle_queue_down`](super::session::Session::handle_queue_down).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueId {
    /// The index of the queue's lane in the session.
    pub lane: u8,
    /// The queue's number in its lane.
    pub number: u8,
}

impl QueueId {
    pub(crate) fn new(lane: usize, number: u8) -> Self {
        let lane = lane as u8;
        Self { lane, number }
    }

    /// The index by which a channel knows the queue; see [`QueueSet`](super::set::QueueSet).
    pub fn index(self) -> usize {
        2 * usize::from(self.lane) + usize::from(self.number != 0)
    }
}

/// Decides between lanes that connect the same ports: the higher rank wins. Fields are compared in
/// order. All come from the handshake, so both ends keep the same lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LaneRank {
    /// The acceptor's choice, which is higher for a newer lane.
    pub(crate) epoch: u32,
    /// Decides between two lanes that the two ends dialled at the same time.
    acceptor_is_greater: bool,
    /// The name of the lane's first queue.
    pub(crate) name: u64,
}

impl LaneRank {
    pub(crate) fn of(handshake: &Handshake) -> Self {
        let acceptor = handshake.acceptor();
        Self {
            epoch: acceptor.epoch,
            acceptor_is_greater: acceptor.identity > handshake.dialler().identity,
            name: handshake.queue_name,
        }
    }
}

/// A queue, and what its session knows of it without taking the queue's lock.
pub(crate) struct LaneQueue<Q> {
    pub(crate) handle: Q,
    pub(crate) name: u64,
    pub(crate) is_dialler: bool,
    pub(crate) stop_reason: Option<StopReason>,
    /// A frame has arrived on the queue.
    pub(crate) has_received: bool,
    /// Ticks since the last frame, as of the queue's latest report.
    pub(crate) silent_ticks: u32,
    /// Ticks since the queue carried more than keepalives. Only a further queue's dialler counts.
    pub(crate) idle_ticks: u32,
    /// Ticks since this end sent `Goodbye` for the queue, if it has.
    pub(crate) goodbye_ticks: Option<u8>,
    /// The peer's `Down` for the queue has arrived.
    pub(crate) is_peer_down: bool,
}

impl<Q> LaneQueue<Q> {
    pub(crate) fn new(handle: Q, handshake: &Handshake) -> Self {
        Self {
            handle,
            name: handshake.queue_name,
            is_dialler: handshake.is_dialler,
            stop_reason: None,
            has_received: false,
            silent_ticks: 0,
            idle_ticks: 0,
            goodbye_ticks: None,
            is_peer_down: false,
        }
    }

    pub(crate) fn is_running(&self) -> bool {
        self.stop_reason.is_none()
    }
}

/// Whether this end is dialling a further queue.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DialState {
    Idle,
    Wanted,
    Dialling,
}

struct FurtherQueue<Q> {
    queue: Option<LaneQueue<Q>>,
    dial_state: DialState,
}

impl<Q> Default for FurtherQueue<Q> {
    fn default() -> Self {
        Self {
            queue: None,
            dial_state: DialState::Idle,
        }
    }
}

/// One of a session's lanes, from its first queue's start until its last queue is destroyed.
pub(crate) struct Lane<Q: QueueHandle> {
    pub(crate) pair: PortPair,
    /// See [`Handshake::physical_ports`].
    pub(crate) physical_ports: [u8; 2],
    pub(crate) rank: LaneRank,
    /// This end has dialled the first queue.
    pub(crate) is_dialler: bool,
    /// A frame has arrived on the first queue.
    pub(crate) has_received: bool,
    /// When the lane's probation ends.
    pub(crate) trusted_at: Time,
    /// The lane has received a frame, and its probation has ended.
    pub(crate) is_trusted: bool,
    /// The lane has a standby port at either end.
    pub(crate) is_standby: bool,
    /// Ticks since this end sent `Goodbye` to drain the lane, if it has.
    pub(crate) drain_ticks: Option<u8>,
    pub(crate) stop_reason: Option<StopReason>,
    /// Every queue has responded within the last few probe ticks.
    pub(crate) all_responsive: bool,
    /// At least one queue has responded within the last few probe ticks.
    pub(crate) any_responsive: bool,
    pub(crate) speed: SpeedEstimator,
    /// The bytes that each queue may have in flight while the session has several lanes.
    pub(crate) in_flight_limit: u32,
    /// The lane's share of the channels, up to [`FULL_WEIGHT`].
    pub(crate) weight: u32,
    /// Ticks until a busy channel may again be moved here to measure the lane.
    pub(crate) trial_ticks: u8,
    /// The number of channels that this end has opened, and whose home is in the lane.
    pub(crate) channel_count: u32,
    /// The earliest time for the dial of a further queue. A failed dial postpones it.
    pub(crate) queue_dial_due: Time,
    /// What the lane's destroyed queues have carried.
    past_traffic: Traffic,
    first: Option<LaneQueue<Q>>,
    /// Indexed by the queue's number.
    further: BlockArray<<Q::Channel as ChannelHandle>::Host, FurtherQueue<Q>>,
    /// No queue has had this number or a higher one.
    pub(crate) numbers_end: u16,
}

impl<Q: QueueHandle> Lane<Q> {
    pub(crate) fn new(first: Q, handshake: &Handshake, trusted_at: Time) -> Self {
        Self {
            pair: handshake.pair,
            physical_ports: handshake.physical_ports,
            rank: LaneRank::of(handshake),
            is_dialler: handshake.is_dialler,
            has_received: false,
            trusted_at,
            is_trusted: false,
            is_standby: false,
            drain_ticks: None,
            stop_reason: None,
            all_responsive: true,
            any_responsive: true,
            speed: SpeedEstimator::default(),
            in_flight_limit: speed::LIMIT_INITIAL,
            weight: FULL_WEIGHT,
            trial_ticks: 0,
            channel_count: 0,
            queue_dial_due: 0,
            past_traffic: Traffic::default(),
            first: Some(LaneQueue::new(first, handshake)),
            further: BlockArray::default(),
            numbers_end: 1,
        }
    }

    /// Whether the lane is running between these addresses, or between these physical ports.
    ///
    /// Both ends have to agree on this, so it depends only on what their Challenges said.
    pub(crate) fn connects_ports(&self, pair: &PortPair, physical: [u8; 2]) -> bool {
        let is_same_physical = self.physical_ports == physical && !physical.contains(&0);
        self.stop_reason.is_none() && (self.pair == *pair || is_same_physical)
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.drain_ticks.is_some()
    }

    fn queue_numbers(&self) -> impl Iterator<Item = u8> {
        (0..self.numbers_end).map(|number| number as u8)
    }

    fn queues(&self) -> impl Iterator<Item = &LaneQueue<Q>> {
        self.queue_numbers().filter_map(|number| self.queue(number))
    }

    pub(crate) fn queue(&self, number: u8) -> Option<&LaneQueue<Q>> {
        match number {
            0 => self.first.as_ref(),
            _ => self.further.get(number.into())?.queue.as_ref(),
        }
    }

    pub(crate) fn queue_mut(&mut self, number: u8) -> Option<&mut LaneQueue<Q>> {
        match number {
            0 => self.first.as_mut(),
            _ => self.further.get_mut(number.into())?.queue.as_mut(),
        }
    }

    pub(crate) fn running_queues(&self) -> impl Iterator<Item = &LaneQueue<Q>> {
        self.queues().filter(|entry| entry.is_running())
    }

    fn further_or_alloc(&mut self, number: u8) -> Result<&mut FurtherQueue<Q>, Error> {
        let further = self.further.get_or_alloc(number.into())?;
        self.numbers_end = self.numbers_end.max(u16::from(number) + 1);
        Ok(further)
    }

    /// Adds a further queue.
    pub(crate) fn add_queue(&mut self, number: u8, entry: LaneQueue<Q>) -> Result<(), Error> {
        self.further_or_alloc(number)?.queue = Some(entry);
        Ok(())
    }

    pub(crate) fn remove_queue(&mut self, number: u8) -> Option<LaneQueue<Q>> {
        let entry = match number {
            0 => self.first.take()?,
            _ => self.further.get_mut(number.into())?.queue.take()?,
        };
        self.past_traffic = add_traffic(self.past_traffic, &entry);
        Some(entry)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queues().next().is_none()
    }

    /// Marks a further queue as wanted. Returns `false` if the queue exists, is already wanted or
    /// being dialled, or if memory is short.
    pub(crate) fn request_queue(&mut self, number: u8) -> bool {
        match self.further_or_alloc(number) {
            Ok(further) if further.queue.is_none() && further.dial_state == DialState::Idle => {
                further.dial_state = DialState::Wanted;
                true
            }
            _ => false,
        }
    }

    /// The lowest number of a wanted queue, unless another queue is being dialled.
    pub(crate) fn next_queue_to_dial(&self) -> Option<u8> {
        let state_of = |number: u8| Some(self.further.get(number.into())?.dial_state);
        let find = |state| self.queue_numbers().find(|&n| state_of(n) == Some(state));
        let wanted = find(DialState::Wanted)?;
        find(DialState::Dialling).is_none().then_some(wanted)
    }

    pub(crate) fn set_dial_state(&mut self, number: u8, state: DialState) {
        if let Some(further) = self.further.get_mut(number.into()) {
            further.dial_state = state;
        }
    }

    /// What all the lane's queues have carried, including those that are gone.
    pub(crate) fn traffic(&self) -> Traffic {
        self.queues().fold(self.past_traffic, add_traffic)
    }
}

fn add_traffic<Q: QueueHandle>(mut sum: Traffic, entry: &LaneQueue<Q>) -> Traffic {
    let traffic = entry.handle.with(|queue| queue.traffic);
    sum.sent += traffic.sent;
    sum.received += traffic.received;
    sum.bulk_bytes += traffic.bulk_bytes;
    sum
}
