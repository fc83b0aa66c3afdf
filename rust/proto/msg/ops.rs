// SPDX-License-Identifier: GPL-2.0

//! A channel's operations, in slots that are reserved with the channel.

use super::channel::Completion;
use super::{Error, Host, Outcome, Time, BULK_MAX};

/// A request's ID is its slot, then a count of requests, then the room for its reply's bulk data.
const SLOT_BITS: u32 = 11;
const ROOM_SHIFT: u32 = 39;

/// The most bulk bytes that the reply to a request may carry.
pub(super) fn reply_room(request: u64) -> u32 {
    ((request >> ROOM_SHIFT) as u32).min(BULK_MAX)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Message,
    Request,
    Reply,
    Read,
    Write,
}

/// Where an operation waits. Each stage is a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// A reply, for room in the window.
    Waiting,
    /// In the stream, for its acknowledgement.
    Posted,
    /// A request that was taken, for its reply.
    Asked,
    /// A read or write, for its turn and then its transfer.
    Remote,
    /// With its result, for devices to let go of its memory and for the client.
    Settled,
}

const STAGES: usize = Stage::Settled as usize + 1;

pub(super) struct Entry<O> {
    pub(super) op: O,
    pub(super) purpose: Purpose,
    pub(super) stage: Stage,
    pub(super) deadline: Time,
    /// The ID of a request, also for its reply; or a region's key.
    pub(super) key: u64,
    /// The offset of its record once it has one, or the offset in the region.
    pub(super) offset: Option<u64>,
    /// Counts the channel's operations from 1.
    pub(super) serial: u64,
    pub(super) result: Completion,
}

impl<O> Entry<O> {
    pub(super) fn is_remote(&self) -> bool {
        matches!(self.purpose, Purpose::Read | Purpose::Write)
    }
}

type Link = Option<u16>;

struct Slot<O> {
    entry: Option<Entry<O>>,
    previous: Link,
    next: Link,
}

#[derive(Clone, Copy, Default)]
struct Queue {
    first: Link,
    last: Link,
}

pub(super) struct Ops<H: Host> {
    slots: H::Array<Slot<H::Op>>,
    queues: [Queue; STAGES],
    /// Free slots, chained by `next`.
    free: Link,
    /// Operations of this end's own, and replies.
    counts: [usize; 2],
    serial: u64,
}

impl<H: Host> Ops<H> {
    pub(super) fn new(depth: u32) -> Result<Self, Error> {
        let len = 2 * depth as u16;
        let mut successors = 1..len;
        Ok(Self {
            slots: H::array(len.into(), || Slot {
                entry: None,
                previous: None,
                next: successors.next(),
            })?,
            queues: Default::default(),
            free: Some(0),
            counts: [0; 2],
            serial: 0,
        })
    }

    /// Operations that the client has not been given back.
    pub(super) fn len(&self) -> usize {
        self.counts[0] + self.counts[1]
    }

    pub(super) fn has_room(&self, reply: bool) -> bool {
        self.counts[usize::from(reply)] < self.slots.len() / 2
    }

    fn slot(&mut self, index: u16) -> &mut Slot<H::Op> {
        &mut self.slots[usize::from(index)]
    }

    pub(super) fn get(&self, index: u16) -> Option<&Entry<H::Op>> {
        self.slots.get(usize::from(index))?.entry.as_ref()
    }

    pub(super) fn get_mut(&mut self, index: u16) -> Option<&mut Entry<H::Op>> {
        self.slots.get_mut(usize::from(index))?.entry.as_mut()
    }

    /// The operations in a stage, oldest first.
    pub(super) fn iter(&self, stage: Stage) -> impl Iterator<Item = (u16, &Entry<H::Op>)> {
        let first = self.queues[stage as usize].first;
        core::iter::successors(first, |&index| self.slots[usize::from(index)].next)
            .filter_map(|index| Some((index, self.get(index)?)))
    }

    pub(super) fn first(&self, stage: Stage) -> Option<(u16, &Entry<H::Op>)> {
        let index = self.queues[stage as usize].first?;
        Some((index, self.get(index)?))
    }

    /// The indices of all slots.
    pub(super) fn indices(&self) -> core::ops::Range<u16> {
        0..self.slots.len() as u16
    }

    /// The request that a reply is for, if it still waits.
    pub(super) fn requester(&self, request: u64) -> Option<u16> {
        let index = (request % (1 << SLOT_BITS)) as u16;
        let entry = self.get(index)?;
        let waits = entry.purpose == Purpose::Request && entry.stage != Stage::Settled;
        (waits && entry.key == request).then_some(index)
    }

    /// Gives the request in a slot an ID, which is never 0.
    pub(super) fn name_request(&mut self, index: u16, room: u32) {
        if let Some(entry) = self.get_mut(index) {
            let count = 1 + entry.serial % ((1 << (ROOM_SHIFT - SLOT_BITS)) - 1);
            entry.key = (u64::from(room) << ROOM_SHIFT) | (count << SLOT_BITS) | u64::from(index);
        }
    }

    /// Takes an operation for which [`Self::has_room`] held.
    pub(super) fn insert(
        &mut self,
        op: H::Op,
        purpose: Purpose,
        stage: Stage,
        deadline: Time,
    ) -> Option<(u16, &mut Entry<H::Op>)> {
        let index = self.free?;
        self.free = self.slot(index).next;
        self.counts[usize::from(purpose == Purpose::Reply)] += 1;
        self.serial += 1;
        self.link(index, stage);
        let entry = Entry {
            op,
            purpose,
            stage,
            deadline,
            key: 0,
            offset: None,
            serial: self.serial,
            result: Completion::new(Ok(()), Outcome::Delivered),
        };
        Some((index, self.slot(index).entry.insert(entry)))
    }

    pub(super) fn advance(&mut self, index: u16, stage: Stage) {
        if let Some(entry) = self.get_mut(index) {
            let from = core::mem::replace(&mut entry.stage, stage);
            self.unlink(index, from);
            self.link(index, stage);
        }
    }

    pub(super) fn remove(&mut self, index: u16) -> Option<Entry<H::Op>> {
        let entry = self.slot(index).entry.take()?;
        self.unlink(index, entry.stage);
        self.counts[usize::from(entry.purpose == Purpose::Reply)] -= 1;
        self.slot(index).next = self.free.replace(index);
        Some(entry)
    }

    fn link(&mut self, index: u16, stage: Stage) {
        let last = self.queues[stage as usize].last.replace(index);
        let slot = self.slot(index);
        (slot.previous, slot.next) = (last, None);
        match last {
            Some(last) => self.slot(last).next = Some(index),
            None => self.queues[stage as usize].first = Some(index),
        }
    }

    fn unlink(&mut self, index: u16, stage: Stage) {
        let Slot { previous, next, .. } = *self.slot(index);
        match previous {
            Some(previous) => self.slot(previous).next = next,
            None => self.queues[stage as usize].first = next,
        }
        match next {
            Some(next) => self.slot(next).previous = previous,
            None => self.queues[stage as usize].last = previous,
        }
    }
}
