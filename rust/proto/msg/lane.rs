// SPDX-License-Identifier: GPL-2.0

//! A lane: the queues between one pair of ports, which fail over together.
//!
//! Its first queue, number 0, starts it and lasts as long as it does. Further ones are opened for
//! busy channels, and closed when they have been idle. The end with the greater identity gives
//! those odd numbers and the other even ones, so the two never open the same.

mod speed;

pub(crate) use speed::FULL_WEIGHT;

use self::speed::Speed;
use super::blocks::Blocks;
use super::channel::ChannelHandle;
use super::handshake::Handshake;
use super::ports::Pair;
use super::queue::{QueueHandle, Stop, Traffic};
use super::{Error, Time};

/// Most completion vectors that the queues of one end use.
pub const VECTORS_MAX: u32 = 127;

/// The number of the further queue that one end opens for a completion vector.
pub(crate) fn number_for(vector: u32, is_greater: bool) -> u8 {
    (2 * (vector % VECTORS_MAX) + 2 - u32::from(is_greater)) as u8
}

/// The completion vector of a further queue.
pub fn vector_of(number: u8) -> u32 {
    u32::from(number.saturating_sub(1)) / 2
}

/// Names a queue from [`Session::offer_queue`](super::session::Session::offer_queue) until
/// [`Session::queue_down`](super::session::Session::queue_down).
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
pub(crate) struct Rank {
    pub(crate) epoch: u32,
    /// Decides between two lanes that were dialled at once.
    acceptor_is_greater: bool,
    pub(crate) name: u64,
}

impl Rank {
    pub(crate) fn of(handshake: &Handshake) -> Self {
        let acceptor = handshake.acceptor();
        Self {
            epoch: acceptor.epoch,
            acceptor_is_greater: acceptor.identity > handshake.dialler().identity,
            name: handshake.name,
        }
    }
}

/// A queue, and what its session knows of it without taking its lock.
pub(crate) struct Entry<Q> {
    pub(crate) handle: Q,
    pub(crate) name: u64,
    pub(crate) dialled: bool,
    pub(crate) stop: Option<Stop>,
    /// It has had a frame.
    pub(crate) is_heard: bool,
    pub(crate) silent_ticks: u32,
    /// Ticks since it had more than heartbeats.
    pub(crate) idle_ticks: u32,
    /// Ticks since the peer was asked to take it down, for being idle.
    pub(crate) parting: Option<u8>,
    /// The peer has said that its end is destroyed.
    pub(crate) peer_dropped: bool,
}

impl<Q> Entry<Q> {
    pub(crate) fn new(handle: Q, handshake: &Handshake) -> Self {
        Self {
            handle,
            name: handshake.name,
            dialled: handshake.dialled,
            stop: None,
            is_heard: false,
            silent_ticks: 0,
            idle_ticks: 0,
            parting: None,
            peer_dropped: false,
        }
    }
}

/// Where the opening of a further queue stands.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Demand {
    #[default]
    None,
    Wanted,
    Dialling,
}

struct Further<Q> {
    entry: Option<Entry<Q>>,
    demand: Demand,
}

impl<Q> Default for Further<Q> {
    fn default() -> Self {
        Self {
            entry: None,
            demand: Demand::None,
        }
    }
}

pub(crate) struct Lane<Q: QueueHandle> {
    pub(crate) pair: Pair,
    physical: [u8; 2],
    pub(crate) rank: Rank,
    pub(crate) dialled: bool,
    /// Its first queue has had a frame.
    pub(crate) is_heard: bool,
    pub(crate) trusted_at: Time,
    /// It has been heard, and has served any probation.
    pub(crate) trusted: bool,
    /// An admin at either end keeps it in reserve.
    pub(crate) is_standby: bool,
    /// Ticks since the peer was asked to take it down, for the admin.
    pub(crate) draining: Option<u8>,
    pub(crate) stop: Option<Stop>,
    /// Every queue, and any queue, has answered within the last few pulses.
    pub(crate) is_fine: bool,
    pub(crate) answers: bool,
    pub(crate) speed: Speed,
    /// The bytes of transfers that each of its queues may have in flight, beside other lanes.
    pub(crate) limit: u32,
    /// Its share of the load, up to [`FULL_WEIGHT`].
    pub(crate) weight: u32,
    /// Ticks until a busy channel may be moved here again to measure it.
    pub(crate) trial_ticks: u8,
    /// The channels that this end has opened and put here.
    pub(crate) load: u32,
    /// No further queue is dialled before this, since the last could not be had.
    pub(crate) dial_at: Time,
    /// What its queues that are gone have carried.
    carried: Traffic,
    first: Option<Entry<Q>>,
    further: Blocks<<Q::Channel as ChannelHandle>::Host, Further<Q>>,
    /// No further queue has had this number or a higher one.
    end: u16,
}

impl<Q: QueueHandle> Lane<Q> {
    pub(crate) fn new(first: Q, handshake: &Handshake, trusted_at: Time) -> Self {
        Self {
            pair: handshake.pair,
            physical: handshake.physical,
            rank: Rank::of(handshake),
            dialled: handshake.dialled,
            is_heard: false,
            trusted_at,
            trusted: false,
            is_standby: false,
            draining: None,
            stop: None,
            is_fine: true,
            answers: true,
            speed: Speed::default(),
            limit: speed::LIMIT_FIRST,
            weight: FULL_WEIGHT,
            trial_ticks: 0,
            load: 0,
            dial_at: 0,
            carried: Traffic::default(),
            first: Some(Entry::new(first, handshake)),
            further: Blocks::default(),
            end: 1,
        }
    }

    /// Both ends have to agree on this, so it goes only by what they said in their Challenges.
    pub(crate) fn joins(&self, pair: &Pair, physical: [u8; 2]) -> bool {
        let is_same_physical = self.physical == physical && !physical.contains(&0);
        self.stop.is_none() && (self.pair == *pair || is_same_physical)
    }

    pub(crate) fn competes_with(&self, other: &Self) -> bool {
        self.joins(&other.pair, other.physical)
    }

    /// The numbers that its queues may have.
    pub(crate) fn numbers(&self) -> impl Iterator<Item = u8> {
        (0..self.end).map(|number| number as u8)
    }

    pub(crate) fn queue(&self, number: u8) -> Option<&Entry<Q>> {
        match number {
            0 => self.first.as_ref(),
            _ => self.further.get(number.into())?.entry.as_ref(),
        }
    }

    pub(crate) fn queue_mut(&mut self, number: u8) -> Option<&mut Entry<Q>> {
        match number {
            0 => self.first.as_mut(),
            _ => self.further.get_mut(number.into())?.entry.as_mut(),
        }
    }

    /// A queue that has not been told to stop.
    pub(crate) fn running(&self, number: u8) -> Option<&Entry<Q>> {
        self.queue(number).filter(|it| it.stop.is_none())
    }

    pub(crate) fn all_running(&self) -> impl Iterator<Item = &Entry<Q>> {
        self.numbers().filter_map(|number| self.running(number))
    }

    fn make(&mut self, number: u8) -> Result<&mut Further<Q>, Error> {
        let further = self.further.make(number.into())?;
        self.end = self.end.max(u16::from(number) + 1);
        Ok(further)
    }

    pub(crate) fn add(&mut self, number: u8, entry: Entry<Q>) -> Result<(), Error> {
        self.make(number).map(|it| it.entry = Some(entry))
    }

    pub(crate) fn remove(&mut self, number: u8) -> Option<Entry<Q>> {
        let entry = match number {
            0 => self.first.take()?,
            _ => self.further.get_mut(number.into())?.entry.take()?,
        };
        add(
            &mut self.carried,
            entry.handle.with(|queue| queue.traffic()),
        );
        Some(entry)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.numbers().all(|number| self.queue(number).is_none())
    }

    /// Asks for a further queue, unless it is there or on its way. Returns whether that is news.
    pub(crate) fn want(&mut self, number: u8) -> bool {
        let is_lacking = |it: &&mut Further<Q>| it.entry.is_none() && it.demand == Demand::None;
        let lacking = self.make(number).ok().filter(is_lacking);
        lacking.map(|it| it.demand = Demand::Wanted).is_some()
    }

    /// The lowest number in this state.
    pub(crate) fn with_demand(&self, demand: Demand) -> Option<u8> {
        let has_it = |&number: &u8| {
            self.further
                .get(number.into())
                .is_some_and(|it| it.demand == demand)
        };
        self.numbers().find(has_it)
    }

    pub(crate) fn set_demand(&mut self, number: u8, demand: Demand) {
        if let Some(further) = self.further.get_mut(number.into()) {
            further.demand = demand;
        }
    }

    /// What all its queues have carried.
    pub(crate) fn traffic(&self) -> Traffic {
        let mut sum = self.carried;
        for entry in self.numbers().filter_map(|number| self.queue(number)) {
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
