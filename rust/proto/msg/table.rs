// SPDX-License-Identifier: GPL-2.0

//! A session's channels, by ID.
//!
//! An ID is a place in the table and a count of the IDs given out, so a chunk for a channel that
//! is gone never reaches its successor.

use super::channel::{Needs, Offer};
use super::lane_set::{LaneSet, LANES_MAX};
use super::session::Handle;
use super::{Error, Host, CHANNELS_MAX};

/// More than [`CHANNELS_MAX`], since a channel keeps its place until the host has released it.
pub(super) const PLACES: usize = CHANNELS_MAX + 64;
const PLACE_BITS: u32 = 9;
const WORD_BITS: usize = u64::BITS as usize;

/// The place in the table that an ID stands for.
pub(super) fn place_of(id: u32) -> usize {
    (id % (1 << PLACE_BITS)) as usize
}

/// A set of places.
#[derive(Clone, Copy, Default)]
pub(super) struct Places([u64; PLACES / WORD_BITS]);

impl Places {
    pub(super) fn set(&mut self, place: usize, member: bool) {
        let (word, bit) = (&mut self.0[place / WORD_BITS], 1 << (place % WORD_BITS));
        *word = if member { *word | bit } else { *word & !bit };
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.iter().fold(0, |any, word| any | word) == 0
    }

    /// The first member from `start` on.
    pub(super) fn first_from(&self, start: usize) -> Option<usize> {
        let mut mask = u64::MAX << (start % WORD_BITS);
        let mut words = self.0.iter().enumerate().skip(start / WORD_BITS);
        words.find_map(|(index, word)| {
            let word = word & core::mem::replace(&mut mask, u64::MAX);
            (word != 0).then(|| index * WORD_BITS + word.trailing_zeros() as usize)
        })
    }

    /// The member whose turn comes after `last`.
    pub(super) fn after(&self, last: usize) -> Option<usize> {
        self.first_from(last + 1).or_else(|| self.first_from(0))
    }
}

impl Iterator for Places {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let place = self.first_from(0)?;
        self.set(place, false);
        Some(place)
    }
}

pub(super) enum Occupant<C> {
    Free,
    /// A peer has asked for a channel, which the host has not made yet.
    Offered(Offer),
    Live(C),
    /// The host is to drop this, where it may sleep.
    Finished(C),
}

/// What the session knows of a channel without taking its lock.
#[derive(Clone, Copy, Default)]
pub(super) struct Notes {
    /// The peer's ID, or 0.
    pub(super) remote: u32,
    pub(super) opener: bool,
    /// The lane of its stream. For an offer, those on which it was made.
    pub(super) home: LaneSet,
    pub(super) needs: Needs,
}

struct Entry<C> {
    occupant: Occupant<C>,
    id: u32,
    notes: Notes,
}

pub(super) struct Table<C: Handle> {
    entries: <C::Host as Host>::Array<Entry<C>>,
    pub(super) live: Places,
    pub(super) offered: Places,
    pub(super) finished: Places,
    /// Channels that are live or offered.
    len: usize,
    count: u32,
}

impl<C: Handle> Table<C> {
    pub(super) fn new(seed: u32) -> Result<Self, Error> {
        let entries = C::Host::array(PLACES, || Entry {
            occupant: Occupant::Free,
            id: 0,
            notes: Notes::default(),
        })?;
        Ok(Self {
            entries,
            live: Places::default(),
            offered: Places::default(),
            finished: Places::default(),
            len: 0,
            count: seed,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Finds a free place and gives it a new ID, which is never 0.
    pub(super) fn allot(&mut self) -> Option<u32> {
        let is_free = |entry: &Entry<C>| matches!(entry.occupant, Occupant::Free);
        let place = self.entries.iter().position(is_free);
        let place = place.filter(|_| self.len < CHANNELS_MAX)?;
        self.count = self.count % (u32::MAX >> PLACE_BITS) + 1;
        let entry = &mut self.entries[place];
        entry.id = (self.count << PLACE_BITS) | place as u32;
        entry.notes = Notes::default();
        Some(entry.id)
    }

    pub(super) fn id(&self, place: usize) -> u32 {
        self.entries[place].id
    }

    pub(super) fn notes(&mut self, place: usize) -> &mut Notes {
        &mut self.entries[place].notes
    }

    /// How many of the channels that `counts` picks send on each lane.
    pub(super) fn loads(&self, counts: impl Fn(&Notes) -> bool) -> [u32; LANES_MAX] {
        let mut loads = [0; LANES_MAX];
        let all = self.live.map(|place| &self.entries[place].notes);
        for notes in all.filter(|notes| counts(notes)) {
            notes.home.into_iter().for_each(|lane| loads[lane] += 1);
        }
        loads
    }

    pub(super) fn replace(&mut self, place: usize, occupant: Occupant<C>) -> Occupant<C> {
        let counts = |it: &Occupant<C>| matches!(it, Occupant::Live(_) | Occupant::Offered(_));
        self.live.set(place, matches!(occupant, Occupant::Live(_)));
        self.offered
            .set(place, matches!(occupant, Occupant::Offered(_)));
        self.finished
            .set(place, matches!(occupant, Occupant::Finished(_)));
        self.len += usize::from(counts(&occupant));
        let old = core::mem::replace(&mut self.entries[place].occupant, occupant);
        self.len -= usize::from(counts(&old));
        old
    }

    /// Takes a channel out, if one is there.
    pub(super) fn remove(&mut self, place: usize) -> Option<C> {
        match self.replace(place, Occupant::Free) {
            Occupant::Live(channel) | Occupant::Finished(channel) => Some(channel),
            Occupant::Free | Occupant::Offered(_) => None,
        }
    }

    pub(super) fn channel(&self, place: usize) -> Option<&C> {
        match &self.entries.get(place)?.occupant {
            Occupant::Live(channel) => Some(channel),
            _ => None,
        }
    }

    pub(super) fn offer(&self, place: usize) -> Option<Offer> {
        match self.entries.get(place)?.occupant {
            Occupant::Offered(offer) => Some(offer),
            _ => None,
        }
    }

    /// The place of the live channel that has this ID.
    pub(super) fn find(&self, id: u32) -> Option<usize> {
        let place = place_of(id);
        self.channel(place)?;
        (self.id(place) == id).then_some(place)
    }

    /// The place of the channel or offer that the peer knows by this ID.
    pub(super) fn find_remote(&self, remote: u32) -> Option<usize> {
        let mut places = self.live.chain(self.offered);
        places.find(|&place| remote != 0 && self.entries[place].notes.remote == remote)
    }
}
