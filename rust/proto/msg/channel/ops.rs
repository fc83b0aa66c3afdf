// SPDX-License-Identifier: GPL-2.0

//! A channel's operations, in slots that are reserved with the channel unless it is elastic.

use crate::proto::msg::device::MrId;
use crate::proto::msg::{Error, Host, Outcome, Time, BULK_MAX};

/// A request's ID is its slot, then a count of requests, then the room for its reply's bulk data.
const SLOT_BITS: u32 = 11;
const ROOM_SHIFT: u32 = 39;

/// The most bulk bytes that the reply to a request may carry.
pub(super) fn reply_room(request: u64) -> u32 {
    ((request >> ROOM_SHIFT) as u32).min(BULK_MAX)
}

/// The slot that a request has at the end that made it.
pub(super) fn slot_of(request: u64) -> u16 {
    (request % (1 << SLOT_BITS)) as u16
}

/// The result of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// Whether it did all that was asked.
    pub status: Result<(), Error>,
    /// What the peer saw of it.
    pub outcome: Outcome,
    /// Copied bytes of a request's reply.
    pub reply_len: u32,
    /// Bulk bytes of a request's reply.
    pub reply_bulk_len: u32,
}

impl Completion {
    pub(super) fn new(status: Result<(), Error>, outcome: Outcome) -> Self {
        Self {
            status,
            outcome,
            reply_len: 0,
            reply_bulk_len: 0,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Message,
    Request,
    Reply,
    Read,
    Write,
}

/// Where an operation waits. Each stage is a list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// A reply, for room in the window.
    Waiting,
    /// In the stream, for what has to precede its record: keys, or its bulk data.
    Unsent,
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyState {
    /// The peer may use it.
    Lent,
    /// The peer is done with it, and the device has yet to be told.
    Returned,
    Reclaiming,
}

/// An operation's memory, lent before the peer has asked.
#[derive(Clone, Copy)]
pub(super) struct LentKey {
    pub(super) mr: MrId,
    pub(super) rkey: u32,
    pub(super) queue: u8,
    pub(super) state: KeyState,
}

/// How far an operation's bulk data, and its reply's, have got without being asked for.
#[derive(Default)]
pub(super) struct Eager {
    /// For the bulk data, and for the room of the reply.
    pub(super) keys: [Option<LentKey>; 2],
    /// The bulk data travels in frames.
    pub(super) is_copied: bool,
    /// Bytes of it that have been put in frames, or written.
    pub(super) sent: u32,
    /// Writes in flight, and their queue.
    pub(super) writes: u16,
    pub(super) queue: u8,
    /// Ticks for which it has had its result, while a device has held its memory.
    pub(super) ticks: u8,
    /// The offset of the reply whose first bulk bytes are in place, and their number.
    pub(super) placed: Option<(u64, u32)>,
}

impl Eager {
    /// Whether no device touches the operation's memory for any of this.
    pub(super) fn is_quiet(&self) -> bool {
        self.writes == 0 && self.keys.iter().all(Option::is_none)
    }
}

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
    pub(super) eager: Eager,
}

impl<O> Entry<O> {
    pub(super) fn is_remote(&self) -> bool {
        matches!(self.purpose, Purpose::Read | Purpose::Write)
    }
}

type Link = Option<u16>;

pub(super) struct Slot<O> {
    entry: Option<Entry<O>>,
    previous: Link,
    next: Link,
}

#[derive(Clone, Copy, Default)]
struct List {
    first: Link,
    last: Link,
}

pub(super) struct Ops<H: Host> {
    slots: H::Array<Slot<H::Op>>,
    lists: [List; STAGES],
    /// Free slots, chained by `next`.
    free: Link,
    /// Operations of this end's own, and replies.
    counts: [usize; 2],
    /// The most of each.
    depth: usize,
    serial: u64,
}

impl<H: Host> Ops<H> {
    /// Makes it with no slot.
    pub(super) fn new(depth: u32) -> Self {
        Self {
            slots: Default::default(),
            lists: Default::default(),
            free: None,
            counts: [0; 2],
            depth: depth as usize,
            serial: 0,
        }
    }

    /// Makes free slots for [`Self::resize`].
    pub(super) fn slots(len: usize) -> Result<H::Array<Slot<H::Op>>, Error> {
        let mut successors = 1..len as u16;
        H::array(len, || Slot {
            entry: None,
            previous: None,
            next: successors.next(),
        })
    }

    pub(super) fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// Exchanges its slots for others. There have to be more of those, unless it is empty.
    pub(super) fn resize(&mut self, slots: &mut H::Array<Slot<H::Op>>) {
        let kept = self.slots.len();
        if self.len() == 0 {
            self.free = (!slots.is_empty()).then_some(0);
        } else if kept < slots.len() {
            slots[..kept].swap_with_slice(&mut self.slots);
            let last = slots.len() - 1;
            slots[last].next = self.free.replace(kept as u16);
        } else {
            return;
        }
        core::mem::swap(&mut self.slots, slots);
    }

    /// Operations that the client has not been given back.
    pub(super) fn len(&self) -> usize {
        self.counts[0] + self.counts[1]
    }

    pub(super) fn is_within_depth(&self, reply: bool) -> bool {
        self.counts[usize::from(reply)] < self.depth
    }

    pub(super) fn has_room(&self, reply: bool) -> bool {
        self.is_within_depth(reply) && self.free.is_some()
    }

    /// Operations that are not replies.
    pub(super) fn own(&self) -> usize {
        self.counts[0]
    }

    pub(super) fn is_any(&self, stage: Stage) -> bool {
        self.lists[stage as usize].first.is_some()
    }

    /// All operations, with their indices.
    pub(super) fn all_mut(&mut self) -> impl Iterator<Item = (u16, &mut Entry<H::Op>)> {
        let slots = (0..).zip(self.slots.iter_mut());
        slots.filter_map(|(index, slot)| Some((index, slot.entry.as_mut()?)))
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
        let first = self.lists[stage as usize].first;
        core::iter::successors(first, |&index| self.slots[usize::from(index)].next)
            .filter_map(|index| Some((index, self.get(index)?)))
    }

    pub(super) fn first(&self, stage: Stage) -> Option<(u16, &Entry<H::Op>)> {
        let index = self.lists[stage as usize].first?;
        Some((index, self.get(index)?))
    }

    /// The indices of all slots.
    pub(super) fn indices(&self) -> core::ops::Range<u16> {
        0..self.slots.len() as u16
    }

    /// The request that a reply is for, if it still waits.
    pub(super) fn requester(&self, request: u64) -> Option<u16> {
        let index = slot_of(request);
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
    #[inline(always)]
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
            eager: Eager::default(),
        };
        Some((index, self.slot(index).entry.insert(entry)))
    }

    #[inline(always)]
    pub(super) fn advance(&mut self, index: u16, stage: Stage) {
        if let Some(entry) = self.get_mut(index) {
            let from = core::mem::replace(&mut entry.stage, stage);
            self.unlink(index, from);
            self.link(index, stage);
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, index: u16) -> Option<Entry<H::Op>> {
        let entry = self.slot(index).entry.take()?;
        self.unlink(index, entry.stage);
        self.counts[usize::from(entry.purpose == Purpose::Reply)] -= 1;
        self.slot(index).next = self.free.replace(index);
        Some(entry)
    }

    fn link(&mut self, index: u16, stage: Stage) {
        let last = self.lists[stage as usize].last.replace(index);
        let slot = self.slot(index);
        (slot.previous, slot.next) = (last, None);
        match last {
            Some(last) => self.slot(last).next = Some(index),
            None => self.lists[stage as usize].first = Some(index),
        }
    }

    fn unlink(&mut self, index: u16, stage: Stage) {
        let Slot { previous, next, .. } = *self.slot(index);
        match previous {
            Some(previous) => self.slot(previous).next = next,
            None => self.lists[stage as usize].first = next,
        }
        match next {
            Some(next) => self.slot(next).previous = previous,
            None => self.lists[stage as usize].last = previous,
        }
    }
}
