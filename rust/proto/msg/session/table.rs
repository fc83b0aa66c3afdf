// SPDX-License-Identifier: GPL-2.0

//! A session's channels, found by this end's ID or by the peer's.
//!
//! An ID combines the channel's index in the table with a serial number, so a chunk for a channel
//! that is gone does not reach the next channel with that index. The peer's IDs are kept in a hash
//! table, because `Open` and `Reset` carry only those.

use crate::proto::msg::blocks::{BlockArray, IndexList, Linked, ListLink};
use crate::proto::msg::channel::{ChannelHandle, Offer};
use crate::proto::msg::lane::QueueId;
use crate::proto::msg::set::LANES_MAX;
use crate::proto::msg::{channel_index_of, Error, Host};
use core::iter::successors;
use core::mem::{replace, take};

/// The highest serial number in an ID; see [`channel_index_of`]. The lowest is 1, so no ID is 0.
const SERIAL_MAX: u32 = (1 << 17) - 1;
const BUCKETS: usize = 256;

/// The lists of entries: those that are free, that have a task for the host, and that want a tick.
const FREE: usize = 0;
const HOST_TASKS: usize = 1;
const TICKING: usize = 2;

/// The entries that want a tick.
pub(super) type TickList = IndexList<TICKING>;

/// The peer's `Open` for a channel that the host has not made yet.
pub(super) struct PendingOffer {
    pub(super) offer: Offer,
    /// For each lane, the number of the queue on which the `Open` has arrived.
    pub(super) queues: [Option<u8>; LANES_MAX],
}

impl PendingOffer {
    pub(super) fn queue_ids(&self) -> impl Iterator<Item = QueueId> {
        let lanes = self.queues.into_iter().enumerate();
        lanes.filter_map(|(lane, number)| Some(QueueId::new(lane, number?)))
    }
}

enum Occupant<C: ChannelHandle> {
    Free,
    /// The offer is boxed, as a block of length 1, to keep the entries small.
    Offered(<C::Host as Host>::Block<Option<PendingOffer>>),
    Live(C),
}

/// What the session knows of a channel without taking the channel's lock.
#[derive(Clone, Copy, Default)]
pub(super) struct ChannelInfo {
    pub(super) id: u32,
    /// The peer's ID, or 0.
    pub(super) remote_id: u32,
    pub(super) is_opener: bool,
    /// This end has opened the channel for one CPU. Its further queue stays open even when idle.
    pub(super) is_pinned: bool,
    /// Ticks for which the channel still counts as busy.
    pub(super) busy_ticks: u8,
    /// The number of the channel's further queue in each lane, or 0. It is set only once.
    pub(super) queue_number: u8,
    /// The lane of the channel's home, if this end is the opener.
    pub(super) lane: Option<u8>,
    /// The index plus 1 of the next entry in the bucket of `remote_id`, or 0.
    next_in_bucket: u16,
}

impl ChannelInfo {
    /// Whether the channel is bound to the queues that have this number.
    pub(super) fn uses_queue(self, number: u8) -> bool {
        number == 0 || number == self.queue_number
    }

    /// The IDs of the one or two queues that the channel may use in a lane.
    pub(super) fn queue_ids(self, lane: usize) -> impl Iterator<Item = QueueId> + Clone {
        let further = (self.queue_number != 0).then_some(self.queue_number);
        let numbers = [0].into_iter().chain(further);
        numbers.map(move |number| QueueId::new(lane, number))
    }
}

struct ChannelEntry<C: ChannelHandle> {
    occupant: Occupant<C>,
    info: ChannelInfo,
    links: [ListLink; 3],
}

impl<C: ChannelHandle> Default for ChannelEntry<C> {
    fn default() -> Self {
        Self {
            occupant: Occupant::Free,
            info: ChannelInfo::default(),
            links: Default::default(),
        }
    }
}

impl<C: ChannelHandle> Linked for ChannelEntry<C> {
    fn link(&mut self, list: usize) -> &mut ListLink {
        &mut self.links[list]
    }
}

/// The channels and offers of one session, under the session's lock.
pub(super) struct ChannelTable<C: ChannelHandle> {
    entries: BlockArray<C::Host, ChannelEntry<C>>,
    /// No entry from this index on has ever been used.
    end: usize,
    free: IndexList<FREE>,
    host_tasks: IndexList<HOST_TASKS>,
    ticking: TickList,
    /// For each value of the low bits of the peer's ID, the index plus 1 of the first entry, or 0.
    buckets: [u16; BUCKETS],
    /// The number of channels and offers.
    len: usize,
    /// The serial number of the latest ID.
    serial: u32,
}

impl<C: ChannelHandle> ChannelTable<C> {
    pub(super) fn new(seed: u32) -> Self {
        Self {
            entries: BlockArray::default(),
            end: 0,
            free: IndexList::default(),
            host_tasks: IndexList::default(),
            ticking: IndexList::default(),
            buckets: [0; BUCKETS],
            len: 0,
            serial: seed,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The indices of all entries that may be in use.
    pub(super) fn indices(&self) -> core::ops::Range<usize> {
        0..self.end
    }

    pub(super) fn channels(&self) -> impl Iterator<Item = &C> {
        self.indices().filter_map(|index| self.channel(index))
    }

    /// Puts `occupant` into a free entry, under a new ID. Returns the entry's index.
    fn alloc_entry(&mut self, occupant: Occupant<C>) -> Result<usize, Error> {
        let index = self.free.pop(&mut self.entries).unwrap_or(self.end);
        let entry = self.entries.get_or_alloc(index)?;
        self.serial = self.serial % SERIAL_MAX + 1;
        let (low, high) = (index as u32 & 0x1ff, index as u32 >> 9);
        entry.info = ChannelInfo {
            id: (high << 26) | (self.serial << 9) | low,
            ..ChannelInfo::default()
        };
        entry.occupant = occupant;
        self.end = self.end.max(index + 1);
        self.len += 1;
        Ok(index)
    }

    /// Adds a channel that this end opens.
    pub(super) fn add(&mut self, channel: &C) -> Result<usize, Error> {
        let index = self.alloc_entry(Occupant::Free)?;
        self.install(index, channel);
        Ok(index)
    }

    /// Adds the peer's offer, and lists it as a task for the host.
    pub(super) fn add_offer(&mut self, offer: Offer) -> Result<usize, Error> {
        let queues = Default::default();
        let pending = C::Host::alloc_block(1, || Some(PendingOffer { offer, queues }))?;
        let index = self.alloc_entry(Occupant::Offered(pending))?;
        self.set_remote_id(index, offer.remote_id);
        self.push_host_task(index);
        Ok(index)
    }

    /// Puts a channel into an allocated entry, in place of any offer.
    pub(super) fn install(&mut self, index: usize, channel: &C) {
        if let Some(entry) = self.entries.get_mut(index) {
            entry.occupant = Occupant::Live(channel.clone());
        }
    }

    /// Frees an entry, and returns its channel if it had one.
    pub(super) fn remove(&mut self, index: usize) -> Option<C> {
        self.set_remote_id(index, 0);
        let entry = self.entries.get_mut(index)?;
        let channel = match replace(&mut entry.occupant, Occupant::Free) {
            Occupant::Free => return None,
            Occupant::Offered(_) => None,
            Occupant::Live(channel) => Some(channel),
        };
        self.len -= 1;
        self.free.push(&mut self.entries, index);
        channel
    }

    /// A free entry keeps the information of its last channel.
    pub(super) fn info(&self, index: usize) -> ChannelInfo {
        let entry = self.entries.get(index);
        entry.map(|entry| entry.info).unwrap_or_default()
    }

    pub(super) fn update_info(&mut self, index: usize, change: impl FnOnce(&mut ChannelInfo)) {
        if let Some(entry) = self.entries.get_mut(index) {
            change(&mut entry.info);
        }
    }

    pub(super) fn channel(&self, index: usize) -> Option<&C> {
        match &self.entries.get(index)?.occupant {
            Occupant::Live(channel) => Some(channel),
            _ => None,
        }
    }

    pub(super) fn pending_offer(&mut self, index: usize) -> Option<&mut PendingOffer> {
        match &mut self.entries.get_mut(index)?.occupant {
            Occupant::Offered(pending) => pending.first_mut()?.as_mut(),
            _ => None,
        }
    }

    /// The index of the channel that has this ID. An offer is not found.
    pub(super) fn find(&self, id: u32) -> Option<usize> {
        let index = channel_index_of(id);
        self.channel(index)?;
        (self.info(index).id == id).then_some(index)
    }

    /// The indices of the entries in the bucket of `remote_id`.
    fn bucket(&self, remote_id: u32) -> impl Iterator<Item = usize> + '_ {
        let index_of = |link: u16| usize::from(link).checked_sub(1);
        let first = index_of(self.buckets[remote_id as usize % BUCKETS]);
        successors(first, move |&index| {
            index_of(self.info(index).next_in_bucket)
        })
    }

    /// The index of the channel or offer that the peer knows by this ID.
    pub(super) fn find_by_remote_id(&self, remote_id: u32) -> Option<usize> {
        self.bucket(remote_id)
            .find(|&index| self.info(index).remote_id == remote_id)
    }

    /// Sets the peer's ID for an entry, and moves the entry to that ID's bucket. 0 has no bucket.
    pub(super) fn set_remote_id(&mut self, index: usize, remote_id: u32) {
        let old = self.info(index);
        if old.remote_id == remote_id {
            return;
        }
        let link = index as u16 + 1;
        if old.remote_id != 0 {
            let is_previous = |&other: &usize| self.info(other).next_in_bucket == link;
            let previous = self.bucket(old.remote_id).find(is_previous);
            let next = old.next_in_bucket;
            match previous {
                Some(previous) => self.update_info(previous, |info| info.next_in_bucket = next),
                None => self.buckets[old.remote_id as usize % BUCKETS] = next,
            }
        }
        let next = match remote_id {
            0 => 0,
            _ => replace(&mut self.buckets[remote_id as usize % BUCKETS], link),
        };
        self.update_info(index, |info| {
            info.remote_id = remote_id;
            info.next_in_bucket = next;
        });
    }

    pub(super) fn push_host_task(&mut self, index: usize) {
        self.host_tasks.push(&mut self.entries, index);
    }

    pub(super) fn has_host_tasks(&self) -> bool {
        !self.host_tasks.is_empty()
    }

    pub(super) fn pop_host_task(&mut self) -> Option<usize> {
        self.host_tasks.pop(&mut self.entries)
    }

    pub(super) fn request_tick(&mut self, index: usize) {
        self.ticking.push(&mut self.entries, index);
    }

    /// Takes the entries that want this tick. Each has to ask again for the next tick.
    pub(super) fn take_tick_list(&mut self) -> TickList {
        take(&mut self.ticking)
    }

    pub(super) fn pop_tick_list(&mut self, ticking: &mut TickList) -> Option<usize> {
        ticking.pop(&mut self.entries)
    }
}
