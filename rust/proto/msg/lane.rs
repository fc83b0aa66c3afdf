// SPDX-License-Identifier: GPL-2.0

//! A lane: the queues between one pair of ports, which fail over together.
//!
//! Its first queue, number 0, starts it and lasts as long as it does. Further ones are opened for
//! busy channels, and closed when they have been idle. The end with the greater identity gives
//! those odd numbers and the other even ones, so the two never open the same.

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

/// The number of the further queue that one end opens for a completion vector.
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
    /// Its lane's index in the session.
    pub lane: u8,
    /// Its number in the lane.
    pub number: u8,
}

impl QueueId {
    pub(crate) fn new(lane: usize, number: u8) -> Self {
        let lane = lane as u8;
        Self { lane, number }
    }

    /// Its index in a channel that uses it.
    pub fn index(self) -> usize {
        2 * usize::from(self.lane) + usize::from(self.number != 0)
    }
}

/// The order of lanes that compete. Both ends come to the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LaneRank {
    pub(crate) epoch: u32,
    /// Decides between two lanes that were dialled at once.
    acceptor_is_greater: bool,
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

/// A queue, and what its session knows of it without taking its lock.
pub(crate) struct LaneQueue<Q> {
    pub(crate) handle: Q,
    pub(crate) name: u64,
    pub(crate) is_dialler: bool,
    pub(crate) stop_reason: Option<StopReason>,
    /// It has had a frame.
    pub(crate) has_received: bool,
    pub(crate) silent_ticks: u32,
    /// Ticks since it had more than heartbeats.
    pub(crate) idle_ticks: u32,
    /// Ticks since the peer was asked to take it down, for being idle.
    pub(crate) goodbye_ticks: Option<u8>,
    /// The peer has said that its end is destroyed.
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
}

/// Where the opening of a further queue stands.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum DialState {
    #[default]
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

pub(crate) struct Lane<Q: QueueHandle> {
    pub(crate) pair: PortPair,
    physical_ports: [u8; 2],
    pub(crate) rank: LaneRank,
    pub(crate) is_dialler: bool,
    /// Its first queue has had a frame.
    pub(crate) has_received: bool,
    pub(crate) trusted_at: Time,
    /// It has been heard, and has served any probation.
    pub(crate) is_trusted: bool,
    /// An admin at either end keeps it in reserve.
    pub(crate) is_standby: bool,
    /// Ticks since the peer was asked to take it down, for the admin.
    pub(crate) drain_ticks: Option<u8>,
    pub(crate) stop_reason: Option<StopReason>,
    /// Every queue, and any queue, has answered within the last few pulses.
    pub(crate) all_responsive: bool,
    pub(crate) any_responsive: bool,
    pub(crate) speed: SpeedEstimator,
    /// The bytes of transfers that each of its queues may have in flight, beside other lanes.
    pub(crate) in_flight_limit: u32,
    /// Its share of the load, up to [`FULL_WEIGHT`].
    pub(crate) weight: u32,
    /// Ticks until a busy channel may be moved here again to measure it.
    pub(crate) trial_ticks: u8,
    /// The channels that this end has opened and put here.
    pub(crate) channel_count: u32,
    /// No further queue is dialled before this, since the last could not be had.
    pub(crate) next_queue_dial: Time,
    /// What its queues that are gone have carried.
    past_traffic: Traffic,
    first: Option<LaneQueue<Q>>,
    further: BlockArray<<Q::Channel as ChannelHandle>::Host, FurtherQueue<Q>>,
    /// No further queue has had this number or a higher one.
    end: u16,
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
            next_queue_dial: 0,
            past_traffic: Traffic::default(),
            first: Some(LaneQueue::new(first, handshake)),
            further: BlockArray::default(),
            end: 1,
        }
    }

    /// Both ends have to agree on this, so it goes only by what they said in their Challenges.
    pub(crate) fn connects_ports(&self, pair: &PortPair, physical: [u8; 2]) -> bool {
        let is_same_physical = self.physical_ports == physical && !physical.contains(&0);
        self.stop_reason.is_none() && (self.pair == *pair || is_same_physical)
    }

    pub(crate) fn competes_with(&self, other: &Self) -> bool {
        self.connects_ports(&other.pair, other.physical_ports)
    }

    /// The numbers that its queues may have.
    pub(crate) fn queue_numbers(&self) -> impl Iterator<Item = u8> {
        (0..self.end).map(|number| number as u8)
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

    /// A queue that has not been told to stop.
    pub(crate) fn running_queue(&self, number: u8) -> Option<&LaneQueue<Q>> {
        self.queue(number).filter(|it| it.stop_reason.is_none())
    }

    pub(crate) fn running_queues(&self) -> impl Iterator<Item = &LaneQueue<Q>> {
        self.queue_numbers()
            .filter_map(|number| self.running_queue(number))
    }

    fn further_or_alloc(&mut self, number: u8) -> Result<&mut FurtherQueue<Q>, Error> {
        let further = self.further.get_or_alloc(number.into())?;
        self.end = self.end.max(u16::from(number) + 1);
        Ok(further)
    }

    pub(crate) fn add_queue(&mut self, number: u8, entry: LaneQueue<Q>) -> Result<(), Error> {
        self.further_or_alloc(number)
            .map(|it| it.queue = Some(entry))
    }

    pub(crate) fn remove_queue(&mut self, number: u8) -> Option<LaneQueue<Q>> {
        let entry = match number {
            0 => self.first.take()?,
            _ => self.further.get_mut(number.into())?.queue.take()?,
        };
        add(
            &mut self.past_traffic,
            entry.handle.with(|queue| queue.traffic()),
        );
        Some(entry)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queue_numbers()
            .all(|number| self.queue(number).is_none())
    }

    /// Asks for a further queue, unless it is there or on its way. Returns whether that is news.
    pub(crate) fn request_queue(&mut self, number: u8) -> bool {
        let is_lacking =
            |it: &&mut FurtherQueue<Q>| it.queue.is_none() && it.dial_state == DialState::Idle;
        let lacking = self.further_or_alloc(number).ok().filter(is_lacking);
        lacking
            .map(|it| it.dial_state = DialState::Wanted)
            .is_some()
    }

    /// The lowest number in this state.
    pub(crate) fn first_in_dial_state(&self, demand: DialState) -> Option<u8> {
        let has_it = |&number: &u8| {
            self.further
                .get(number.into())
                .is_some_and(|it| it.dial_state == demand)
        };
        self.queue_numbers().find(has_it)
    }

    pub(crate) fn set_dial_state(&mut self, number: u8, demand: DialState) {
        if let Some(further) = self.further.get_mut(number.into()) {
            further.dial_state = demand;
        }
    }

    /// What all its queues have carried.
    pub(crate) fn traffic(&self) -> Traffic {
        let mut sum = self.past_traffic;
        for entry in self.queue_numbers().filter_map(|number| self.queue(number)) {
            add(&mut sum, entry.handle.with(|queue| queue.traffic()));
        }
        sum
    }
}

fn add(sum: &mut Traffic, more: Traffic) {
    sum.sent += more.sent;
    sum.received += more.received;
    sum.bulk_bytes += more.bulk_bytes;
}
