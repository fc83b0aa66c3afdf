// SPDX-License-Identifier: GPL-2.0

//! A session's channels, by this end's ID and by the peer's.
//!
//! An ID is a place in the table and a count of the IDs given out, so a chunk for a channel that
//! is gone never reaches its successor.

use crate::proto::msg::blocks::{Blocks, Link, Linked, List};
use crate::proto::msg::channel::{ChannelHandle, Offer};
use crate::proto::msg::lane::QueueId;
use crate::proto::msg::set::LANES_MAX;
use crate::proto::msg::{place_of, Error, Host};
use core::mem::{replace, take};

/// The values of an ID's count. See [`place_of`].
const COUNTS: u32 = (1 << 17) - 1;
const BUCKETS: usize = 256;

/// The lists of places: those that are free, those that wait for the host, and those that want ticks.
const FREE: usize = 0;
const CHORES: usize = 1;
const TICKING: usize = 2;

/// A peer's request for a channel, which the host has not made yet.
pub(super) struct Pending {
    pub(super) offer: Offer,
    /// The queues that have brought it, by their lanes.
    pub(super) queues: [Option<u8>; LANES_MAX],
}

impl Pending {
    pub(super) fn ids(&self) -> impl Iterator<Item = QueueId> {
        let lanes = self.queues.into_iter().enumerate();
        lanes.filter_map(|(lane, number)| Some(QueueId::new(lane, number?)))
    }
}

enum Occupant<C: ChannelHandle> {
    Free,
    /// A block of one, which keeps the other entries small.
    Offered(<C::Host as Host>::Block<Option<Pending>>),
    Live(C),
}

/// What the session knows of a channel without taking its lock.
#[derive(Clone, Copy, Default)]
pub(super) struct Notes {
    pub(super) id: u32,
    /// The peer's ID, or 0.
    remote: u32,
    pub(super) opener: bool,
    /// It belongs to a CPU, whose queue it keeps open.
    pub(super) is_pinned: bool,
    /// It has been busy since the last few ticks, of which so many are left.
    pub(super) busy_ticks: u8,
    /// The number of its further queue in each lane, or 0. That is chosen once.
    pub(super) number: u8,
    /// The lane on which this end has put its stream, if this end opened it.
    pub(super) lane: Option<u8>,
    /// The next place, counted from 1, whose `remote` is in the same bucket.
    same_bucket: u16,
}

struct Entry<C: ChannelHandle> {
    occupant: Occupant<C>,
    notes: Notes,
    links: [Link; 3],
}

impl<C: ChannelHandle> Default for Entry<C> {
    fn default() -> Self {
        Self {
            occupant: Occupant::Free,
            notes: Notes::default(),
            links: Default::default(),
        }
    }
}

impl<C: ChannelHandle> Linked for Entry<C> {
    fn link(&mut self, list: usize) -> &mut Link {
        &mut self.links[list]
    }
}

pub(super) struct Table<C: ChannelHandle> {
    entries: Blocks<C::Host, Entry<C>>,
    /// No place from here on has been used.
    end: usize,
    free: List<FREE>,
    chores: List<CHORES>,
    ticking: List<TICKING>,
    /// The first place, counted from 1, with each value of the low bits of the peer's ID.
    buckets: [u16; BUCKETS],
    /// Channels that are live or offered.
    len: usize,
    count: u32,
}

impl<C: ChannelHandle> Table<C> {
    pub(super) fn new(seed: u32) -> Self {
        Self {
            entries: Blocks::default(),
            end: 0,
            free: List::default(),
            chores: List::default(),
            ticking: List::default(),
            buckets: [0; BUCKETS],
            len: 0,
            count: seed,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// All places that may be in use.
    pub(super) fn places(&self) -> core::ops::Range<usize> {
        0..self.end
    }

    /// Gives a free place to `occupant`, under a new ID that is never 0.
    fn allot(&mut self, occupant: Occupant<C>) -> Result<usize, Error> {
        let place = self.free.pop(&mut self.entries).unwrap_or(self.end);
        let entry = self.entries.make(place)?;
        self.count = self.count % COUNTS + 1;
        let (low, high) = (place as u32 & 0x1ff, place as u32 >> 9);
        entry.notes = Notes {
            id: (high << 26) | (self.count << 9) | low,
            ..Notes::default()
        };
        entry.occupant = occupant;
        (self.end, self.len) = (self.end.max(place + 1), self.len + 1);
        Ok(place)
    }

    /// Finds a place for a channel that this end opens.
    pub(super) fn add(&mut self, channel: &C) -> Result<usize, Error> {
        let place = self.allot(Occupant::Free)?;
        self.install(place, channel);
        Ok(place)
    }

    pub(super) fn add_offer(&mut self, offer: Offer) -> Result<usize, Error> {
        let queues = Default::default();
        let pending = C::Host::block(1, || Some(Pending { offer, queues }))?;
        let place = self.allot(Occupant::Offered(pending))?;
        self.set_remote(place, offer.from);
        self.add_chore(place);
        Ok(place)
    }

    pub(super) fn install(&mut self, place: usize, channel: &C) {
        if let Some(entry) = self.entries.get_mut(place) {
            entry.occupant = Occupant::Live(channel.clone());
        }
    }

    /// Frees a place, and returns the channel if one was there.
    pub(super) fn remove(&mut self, place: usize) -> Option<C> {
        self.set_remote(place, 0);
        let entry = self.entries.get_mut(place)?;
        let channel = match replace(&mut entry.occupant, Occupant::Free) {
            Occupant::Free => return None,
            Occupant::Offered(_) => None,
            Occupant::Live(channel) => Some(channel),
        };
        self.len -= 1;
        self.free.push(&mut self.entries, place);
        channel
    }

    pub(super) fn notes(&self, place: usize) -> Notes {
        self.entries
            .get(place)
            .map(|it| it.notes)
            .unwrap_or_default()
    }

    pub(super) fn change(&mut self, place: usize, change: impl FnOnce(&mut Notes)) {
        if let Some(entry) = self.entries.get_mut(place) {
            change(&mut entry.notes);
        }
    }

    pub(super) fn channel(&self, place: usize) -> Option<&C> {
        match &self.entries.get(place)?.occupant {
            Occupant::Live(channel) => Some(channel),
            _ => None,
        }
    }

    pub(super) fn pending(&mut self, place: usize) -> Option<&mut Pending> {
        match &mut self.entries.get_mut(place)?.occupant {
            Occupant::Offered(pending) => pending.first_mut()?.as_mut(),
            _ => None,
        }
    }

    /// The place of the live channel that has this ID.
    pub(super) fn find(&self, id: u32) -> Option<usize> {
        let place = place_of(id);
        self.channel(place)?;
        (self.notes(place).id == id).then_some(place)
    }

    /// The places in the bucket of one of the peer's IDs.
    fn bucket(&self, remote: u32) -> impl Iterator<Item = usize> + '_ {
        let place = |link: u16| usize::from(link).checked_sub(1);
        let first = place(self.buckets[remote as usize % BUCKETS]);
        core::iter::successors(first, move |&it| place(self.notes(it).same_bucket))
    }

    /// The place of the channel or offer that the peer knows by this ID.
    pub(super) fn find_remote(&self, remote: u32) -> Option<usize> {
        self.bucket(remote)
            .find(|&it| self.notes(it).remote == remote)
    }

    pub(super) fn set_remote(&mut self, place: usize, remote: u32) {
        let (old, link) = (self.notes(place), place as u16 + 1);
        if old.remote == remote {
            return;
        }
        if old.remote != 0 {
            let before = self
                .bucket(old.remote)
                .find(|&it| self.notes(it).same_bucket == link);
            match before {
                Some(before) => self.change(before, |it| it.same_bucket = old.same_bucket),
                None => self.buckets[old.remote as usize % BUCKETS] = old.same_bucket,
            }
        }
        let next = match remote {
            0 => 0,
            _ => replace(&mut self.buckets[remote as usize % BUCKETS], link),
        };
        self.change(place, |it| (it.remote, it.same_bucket) = (remote, next));
    }

    pub(super) fn add_chore(&mut self, place: usize) {
        self.chores.push(&mut self.entries, place);
    }

    pub(super) fn has_chores(&self) -> bool {
        !self.chores.is_empty()
    }

    pub(super) fn next_chore(&mut self) -> Option<usize> {
        self.chores.pop(&mut self.entries)
    }

    pub(super) fn start_ticks(&mut self, place: usize) {
        self.ticking.push(&mut self.entries, place);
    }

    /// The places that want the next tick. Each has to ask again for the one after.
    pub(super) fn take_ticking(&mut self) -> Ticking {
        Ticking(take(&mut self.ticking))
    }

    pub(super) fn next_ticking(&mut self, ticking: &mut Ticking) -> Option<usize> {
        ticking.0.pop(&mut self.entries)
    }
}

/// The places that have yet to get the present tick.
pub(super) struct Ticking(List<TICKING>);
