// SPDX-License-Identifier: GPL-2.0

//! The buffers that a client has given for bulk data, and the reads that fill them by key.
//!
//! Any number of those reads may be in flight. What no key covers is borrowed, once its message is
//! the next to be delivered.

use super::keys::PeerKey;
use super::ring::Fifo;
use crate::proto::msg::device::{Access, Claim, Device, Dma, Job, Refusal, Span};
use crate::proto::msg::set::QueueSet;
use crate::proto::msg::{Buffer as _, Error, Host};

/// A message or request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Incoming {
    /// Copied bytes.
    pub len: usize,
    /// Bulk bytes.
    pub bulk_len: u32,
    /// 0, or the value for [`Action::Reply`](super::Action::Reply).
    pub request: u64,
    /// The most bulk bytes that a reply may carry.
    pub reply_room: u32,
}

pub(super) struct Fetch<B> {
    /// The offset of its message.
    pub(super) record: u64,
    pub(super) message: Incoming,
    pub(super) buffer: B,
    pub(super) key: Option<PeerKey>,
    /// Bytes that are in place, and those that will be once its reads have completed.
    pub(super) placed: u32,
    asked: u32,
    /// The queue of those reads.
    queue: u8,
}

impl<B> Fetch<B> {
    pub(super) fn new(
        record: u64,
        message: Incoming,
        buffer: B,
        early: (u32, Option<PeerKey>),
    ) -> Self {
        let (placed, key) = early;
        Self {
            record,
            message,
            buffer,
            key,
            placed,
            asked: placed,
            queue: key.map_or(0, |key| key.queue),
        }
    }

    /// Whether no device touches the buffer by key.
    pub(super) fn is_quiet(&self) -> bool {
        self.placed == self.asked
    }

    fn unused_key(&self) -> Option<PeerKey> {
        let covered = |key: &PeerKey| key.extent.len.min(self.message.bulk_len);
        self.key.filter(|key| self.asked < covered(key))
    }

    /// Whether its key has yet to give all that it can.
    pub(super) fn is_reading(&self) -> bool {
        !self.is_quiet() || self.unused_key().is_some()
    }
}

pub(super) struct Fetches<H: Host> {
    /// By ascending record.
    list: Fifo<H, Fetch<H::Buffer>>,
    limit: usize,
    /// The position of the first that has a read to start.
    next: u16,
    /// The queue for that read.
    pub(super) commands: QueueSet,
}

/// One that takes no buffer, as suits an idle elastic channel.
impl<H: Host> Default for Fetches<H> {
    fn default() -> Self {
        Self {
            list: Fifo::default(),
            limit: 0,
            next: 0,
            commands: QueueSet::NONE,
        }
    }
}

impl<H: Host> Fetches<H> {
    pub(super) fn new(limit: usize) -> Result<Self, Error> {
        Ok(Self {
            list: Fifo::new(limit)?,
            limit,
            ..Self::default()
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.list.len() < self.limit
    }

    pub(super) fn first(&self) -> Option<&Fetch<H::Buffer>> {
        self.list.front()
    }

    /// The first, if it is for this record.
    #[inline]
    pub(super) fn of(&self, record: u64) -> Option<&Fetch<H::Buffer>> {
        self.first().filter(|it| it.record == record)
    }

    /// Takes the first one's key, which is of no more use.
    pub(super) fn take_key(&mut self) -> Option<PeerKey> {
        self.list.get_mut(self.list.head())?.key.take()
    }

    pub(super) fn push(&mut self, fetch: Fetch<H::Buffer>) {
        self.list.push(fetch);
        self.find_next();
    }

    pub(super) fn pop(&mut self) -> Option<Fetch<H::Buffer>> {
        let was_next = self.next == self.list.head();
        let first = self.list.pop();
        if was_next {
            self.next = self.list.head();
            self.find_next();
        }
        first
    }

    fn find_next(&mut self) {
        self.commands = QueueSet::NONE;
        while self.next != self.list.tail() {
            if let Some(key) = self.list.get(self.next).and_then(Fetch::unused_key) {
                self.commands = QueueSet::of(key.queue.into());
                return;
            }
            self.next = self.next.wrapping_add(1);
        }
    }

    /// Starts the reads that are due on a queue. `in_flight` counts its transfers by key.
    pub(super) fn work<D: Device<H::Memory>>(
        &mut self,
        dma: &mut Dma<'_, D>,
        in_flight: &mut u16,
    ) -> Result<(), Refusal> {
        while let Some(fetch) = self
            .list
            .get_mut(self.next)
            .filter(|_| self.commands.has(dma.queue))
        {
            let left = fetch.message.bulk_len - fetch.asked;
            let remote = fetch.key.and_then(|key| key.extent.part(fetch.asked, left));
            let remote = remote.unwrap_or_default();
            let span = Span {
                memory: fetch.buffer.memory(),
                offset: fetch.asked,
                len: remote.len,
            };
            let claim = if *in_flight == 0 {
                dma.claim
            } else {
                Claim::Needed
            };
            let token = dma.token(Job::Fetch(self.next));
            match dma
                .device
                .transfer(span, remote, Access::READ, claim, token)
            {
                Ok(len) => (fetch.asked, *in_flight) = (fetch.asked + len, *in_flight + 1),
                Err(Refusal::Permanent) => fetch.key = None,
                Err(refusal) => return Err(refusal),
            }
            self.find_next();
        }
        Ok(())
    }

    /// A read has completed. Those of one queue do so in order.
    pub(super) fn moved(&mut self, position: u16, len: u32) {
        if let Some(fetch) = self.list.get_mut(position) {
            fetch.placed += len;
        }
    }

    /// Starts no more reads on these queues.
    pub(super) fn forget_keys(&mut self, is_meant: impl Fn(usize) -> bool) {
        for fetch in self.list.all_mut() {
            fetch.key.take_if(|key| is_meant(key.queue.into()));
        }
        self.find_next();
    }

    pub(super) fn queue_down(&mut self, queue: usize) {
        self.forget_keys(|it| it == queue);
        for fetch in self
            .list
            .all_mut()
            .filter(|it| usize::from(it.queue) == queue)
        {
            fetch.asked = fetch.placed;
        }
    }

    /// The queues on which reads are in flight.
    pub(super) fn reading(&self) -> QueueSet {
        let busy = self.list.all().filter(|it| !it.is_quiet());
        busy.fold(QueueSet::NONE, |set, it| {
            set | QueueSet::of(it.queue.into())
        })
    }
}
