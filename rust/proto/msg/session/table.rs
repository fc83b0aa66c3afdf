// SPDX-License-Identifier: GPL-2.0

//! A session's channels, by this end's ID and by the peer's.
//!
//! An ID is a place in the table and a count of the IDs given out, so a chunk for a channel that
//! is gone never reaches its successor.

use crate::proto::msg::blocks::{BlockArray, IndexList, Linked, ListLink};
use crate::proto::msg::channel::{ChannelHandle, Offer};
use crate::proto::msg::lane::QueueId;
use crate::proto::msg::set::LANES_MAX;
use crate::proto::msg::{channel_index_of, Error, Host};
use core::mem::{replace, take};

/// The values of an ID's count. See [`channel_index_of`].
const COUNTS: u32 = (1 << 17) - 1;
const BUCKETS: usize = 256;

/// The lists of places: those that are free, those that wait for the host, and those that want ticks.
const FREE: usize = 0;
const HOST_TASKS: usize = 1;
const TICKING: usize = 2;

/// A peer's request for a channel, which the host has not made yet.
pub(super) struct PendingOffer {
    pub(super) offer: Offer,
    /// The queues that have brought it, by their lanes.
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
    /// A block of one, which keeps the other entries small.
    Offered(<C::Host as Host>::Block<Option<PendingOffer>>),
    Live(C),
}

/// What the session knows of a channel without taking its lock.
#[derive(Clone, Copy, Default)]
pub(super) struct ChannelInfo {
    pub(super) id: u32,
    /// The peer's ID, or 0.
    remote_id: u32,
    pub(super) is_opener: bool,
    /// It belongs to a CPU, whose queue it keeps open.
    pub(super) is_pinned: bool,
    /// It has been busy since the last few ticks, of which so many are left.
    pub(super) busy_ticks: u8,
    /// The number of its further queue in each lane, or 0. That is chosen once.
    pub(super) queue_number: u8,
    /// The lane on which this end has put its stream, if this end opened it.
    pub(super) lane: Option<u8>,
    /// The next place, counted from 1, whose `remote_id` is in the same bucket.
    same_bucket: u16,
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

pub(super) struct ChannelTable<C: ChannelHandle> {
    entries: BlockArray<C::Host, ChannelEntry<C>>,
    /// No place from here on has been used.
    end: usize,
    free: IndexList<FREE>,
    host_tasks: IndexList<HOST_TASKS>,
    ticking: IndexList<TICKING>,
    /// The first place, counted from 1, with each value of the low bits of the peer's ID.
    buckets: [u16; BUCKETS],
    /// Channels that are live or offered.
    len: usize,
    count: u32,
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
            count: seed,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// All places that may be in use.
    pub(super) fn indices(&self) -> core::ops::Range<usize> {
        0..self.end
    }

    /// Gives a free place to `occupant`, under a new ID that is never 0.
    fn alloc_entry(&mut self, occupant: Occupant<C>) -> Result<usize, Error> {
        let channel_index = self.free.pop(&mut self.entries).unwrap_or(self.end);
        let entry = self.entries.get_or_alloc(channel_index)?;
        self.count = self.count % COUNTS + 1;
        let (low, high) = (channel_index as u32 & 0x1ff, channel_index as u32 >> 9);
        entry.info = ChannelInfo {
            id: (high << 26) | (self.count << 9) | low,
            ..ChannelInfo::default()
        };
        entry.occupant = occupant;
        (self.end, self.len) = (self.end.max(channel_index + 1), self.len + 1);
        Ok(channel_index)
    }

    /// Finds a place for a channel that this end opens.
    pub(super) fn add(&mut self, channel: &C) -> Result<usize, Error> {
        let channel_index = self.alloc_entry(Occupant::Free)?;
        self.install(channel_index, channel);
        Ok(channel_index)
    }

    pub(super) fn add_offer(&mut self, offer: Offer) -> Result<usize, Error> {
        let queues = Default::default();
        let pending = C::Host::alloc_block(1, || Some(PendingOffer { offer, queues }))?;
        let channel_index = self.alloc_entry(Occupant::Offered(pending))?;
        self.set_remote_id(channel_index, offer.remote_id);
        self.push_host_task(channel_index);
        Ok(channel_index)
    }

    pub(super) fn install(&mut self, channel_index: usize, channel: &C) {
        if let Some(entry) = self.entries.get_mut(channel_index) {
            entry.occupant = Occupant::Live(channel.clone());
        }
    }

    /// Frees a place, and returns the channel if one was there.
    pub(super) fn remove(&mut self, channel_index: usize) -> Option<C> {
        self.set_remote_id(channel_index, 0);
        let entry = self.entries.get_mut(channel_index)?;
        let channel = match replace(&mut entry.occupant, Occupant::Free) {
            Occupant::Free => return None,
            Occupant::Offered(_) => None,
            Occupant::Live(channel) => Some(channel),
        };
        self.len -= 1;
        self.free.push(&mut self.entries, channel_index);
        channel
    }

    pub(super) fn info(&self, channel_index: usize) -> ChannelInfo {
        self.entries
            .get(channel_index)
            .map(|it| it.info)
            .unwrap_or_default()
    }

    pub(super) fn update_info(
        &mut self,
        channel_index: usize,
        change: impl FnOnce(&mut ChannelInfo),
    ) {
        if let Some(entry) = self.entries.get_mut(channel_index) {
            change(&mut entry.info);
        }
    }

    pub(super) fn channel(&self, channel_index: usize) -> Option<&C> {
        match &self.entries.get(channel_index)?.occupant {
            Occupant::Live(channel) => Some(channel),
            _ => None,
        }
    }

    pub(super) fn pending_offer(&mut self, channel_index: usize) -> Option<&mut PendingOffer> {
        match &mut self.entries.get_mut(channel_index)?.occupant {
            Occupant::Offered(pending) => pending.first_mut()?.as_mut(),
            _ => None,
        }
    }

    /// The place of the live channel that has this ID.
    pub(super) fn find(&self, id: u32) -> Option<usize> {
        let channel_index = channel_index_of(id);
        self.channel(channel_index)?;
        (self.info(channel_index).id == id).then_some(channel_index)
    }

    /// The places in the bucket of one of the peer's IDs.
    fn bucket(&self, remote: u32) -> impl Iterator<Item = usize> + '_ {
        let channel_index = |link: u16| usize::from(link).checked_sub(1);
        let first = channel_index(self.buckets[remote as usize % BUCKETS]);
        core::iter::successors(first, move |&it| channel_index(self.info(it).same_bucket))
    }

    /// The place of the channel or offer that the peer knows by this ID.
    pub(super) fn find_by_remote_id(&self, remote: u32) -> Option<usize> {
        self.bucket(remote)
            .find(|&it| self.info(it).remote_id == remote)
    }

    pub(super) fn set_remote_id(&mut self, channel_index: usize, remote: u32) {
        let (old, link) = (self.info(channel_index), channel_index as u16 + 1);
        if old.remote_id == remote {
            return;
        }
        if old.remote_id != 0 {
            let before = self
                .bucket(old.remote_id)
                .find(|&it| self.info(it).same_bucket == link);
            match before {
                Some(before) => self.update_info(before, |it| it.same_bucket = old.same_bucket),
                None => self.buckets[old.remote_id as usize % BUCKETS] = old.same_bucket,
            }
        }
        let next = match remote {
            0 => 0,
            _ => replace(&mut self.buckets[remote as usize % BUCKETS], link),
        };
        self.update_info(channel_index, |it| {
            (it.remote_id, it.same_bucket) = (remote, next)
        });
    }

    pub(super) fn push_host_task(&mut self, channel_index: usize) {
        self.host_tasks.push(&mut self.entries, channel_index);
    }

    pub(super) fn has_host_tasks(&self) -> bool {
        !self.host_tasks.is_empty()
    }

    pub(super) fn pop_host_task(&mut self) -> Option<usize> {
        self.host_tasks.pop(&mut self.entries)
    }

    pub(super) fn request_tick(&mut self, channel_index: usize) {
        self.ticking.push(&mut self.entries, channel_index);
    }

    /// The places that want the next tick. Each has to ask again for the one after.
    pub(super) fn take_tick_list(&mut self) -> TickList {
        TickList(take(&mut self.ticking))
    }

    pub(super) fn pop_tick_list(&mut self, ticking: &mut TickList) -> Option<usize> {
        ticking.0.pop(&mut self.entries)
    }
}

/// The places that have yet to get the present tick.
pub(super) struct TickList(IndexList<TICKING>);
