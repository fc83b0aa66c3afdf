// SPDX-License-Identifier: GPL-2.0

//! The buffers that the client has provided for incoming bulk data, and the *bulk reads*: the RDMA
//! READs that fill those buffers by the peer's keys.
//!
//! Any number of bulk reads may be in flight. What no key covers is left to the borrower, once the
//! buffer's record is the head of the stream.

use super::eager_receiver::EagerData;
use super::fifo::ArrayFifo;
use super::peer_keys::{KeyTransfers, PeerKey};
use crate::proto::msg::channel::{Device, IncomingMessage, PostResult};
use crate::proto::msg::device::{Access, DeviceRefusal, DmaContext, LocalRange, MrJob};
use crate::proto::msg::{set::QueueSet, Buffer as _, Error, Host};

/// The client's buffer for the bulk data of one message or request.
struct BulkBuffer<B> {
    /// The offset of the message's record.
    record: u64,
    message: IncomingMessage,
    buffer: B,
    key: Option<PeerKey>,
    /// The number of first bytes that have arrived.
    filled: u32,
    /// What `filled` will be once the reads in flight have completed.
    posted: u32,
    /// The queue of those reads, which is remembered even if `key` is dropped.
    queue: u8,
}

impl<B> BulkBuffer<B> {
    /// Whether no bulk read into the buffer is in flight.
    fn is_quiescent(&self) -> bool {
        self.filled == self.posted
    }

    /// The key, if it covers bytes for which no read has been posted.
    fn unread_key(&self) -> Option<PeerKey> {
        self.key
            .filter(|key| self.posted < key.range.len.min(self.message.bulk_len))
    }
}

/// The buffers whose messages have not been delivered, in the order of the stream.
pub(crate) struct BulkReads<H: Host> {
    buffers: ArrayFifo<H, BulkBuffer<H::Buffer>>,
    /// The most buffers that the client is asked for at once.
    limit: u16,
    /// The position in `buffers` of the first buffer that has a read to post.
    next: u16,
    /// The queue for that read.
    pending_work: QueueSet,
}

impl_default!(BulkReads<H>: buffers, limit, next, pending_work);

impl<H: Host> BulkReads<H> {
    pub(super) fn new(limit: u16) -> Result<Self, Error> {
        Ok(Self {
            buffers: ArrayFifo::new(limit.into())?,
            limit,
            ..Self::default()
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.buffers.is_empty()
    }

    pub(crate) fn has_room(&self) -> bool {
        self.buffers.len() < self.limit
    }

    /// Whether the first buffer is for the record at `record`.
    pub(crate) fn is_first_for(&self, record: u64) -> bool {
        let first = self.buffers.front();
        first.is_some_and(|first| first.record == record)
    }

    /// Whether there is a first buffer, and no bulk read into it is in flight.
    pub(super) fn is_first_quiescent(&self) -> bool {
        self.buffers.front().is_some_and(BulkBuffer::is_quiescent)
    }

    /// Whether the first buffer is for the record at `record`, and has reads in flight or to post.
    pub(super) fn is_reading(&self, record: u64) -> bool {
        self.buffers.front().is_some_and(|first| {
            first.record == record && (!first.is_quiescent() || first.unread_key().is_some())
        })
    }

    /// Ends the bulk reads for the first buffer, if that is for the record at `record`. Returns the
    /// buffer, the number of bytes that have arrived in it, and the key that is to be released.
    pub(super) fn finish(&mut self, record: u64) -> Option<(H::Buffer, u32, Option<PeerKey>)> {
        let first = self.buffers.get_mut(self.buffers.head())?;
        (first.record == record).then(|| (first.buffer.clone(), first.filled, first.key.take()))
    }

    /// Adds a buffer that already holds the copied bytes of `data`.
    pub(super) fn push(&mut self, message: IncomingMessage, buffer: H::Buffer, data: EagerData) {
        self.buffers.push(BulkBuffer {
            record: data.record,
            message,
            buffer,
            key: data.key,
            filled: data.copied,
            posted: data.copied,
            queue: data.key.map_or(0, |key| key.queue() as u8),
        });
        self.find_next_read();
    }

    /// Removes the first buffer, and returns it with its message.
    pub(crate) fn pop(&mut self) -> Option<(IncomingMessage, H::Buffer)> {
        let was_next = self.next == self.buffers.head();
        let first = self.buffers.pop();
        if was_next {
            self.next = self.buffers.head();
            self.find_next_read();
        }
        first.map(|first| (first.message, first.buffer))
    }

    fn find_next_read(&mut self) {
        self.pending_work = QueueSet::NONE;
        while self.next != self.buffers.tail() {
            if let Some(key) = self.buffers.get(self.next).and_then(BulkBuffer::unread_key) {
                self.pending_work = QueueSet::of(key.queue());
                return;
            }
            self.next = self.next.wrapping_add(1);
        }
    }

    /// The queue on which the next read has to be posted.
    pub(super) fn pending_work(&self) -> QueueSet {
        self.pending_work
    }

    /// Posts reads in the order of the stream, until the next belongs to another queue.
    pub(super) fn post_work<D: Device<H>>(
        &mut self,
        transfers: &mut KeyTransfers,
        dma: &mut DmaContext<'_, D>,
    ) -> PostResult {
        while self.pending_work.contains(dma.queue) {
            let Some(target) = self.buffers.get_mut(self.next) else {
                break;
            };
            let left = target.message.bulk_len - target.posted;
            let range = target.key.map(|key| key.range).unwrap_or_default();
            let remote = range.subrange(target.posted, left).unwrap_or_default();
            let local = LocalRange {
                memory: target.buffer.memory(),
                offset: target.posted,
                len: remote.len,
            };
            match transfers.post(local, remote, Access::READ, MrJob::BulkRead(self.next), dma) {
                Ok(len) => target.posted += len,
                // The rest is left to the borrower, which reports the error if it recurs.
                Err(DeviceRefusal::Permanent) => target.key = None,
                Err(refusal) => return Err(refusal),
            }
            self.find_next_read();
        }
        Ok(())
    }

    /// Handles a completed read. A buffer's reads are all on one queue, so they complete in order.
    pub(super) fn handle_completion(&mut self, position: u16, len: u32) {
        if let Some(target) = self.buffers.get_mut(position) {
            target.filled += len;
        }
    }

    /// Drops the keys of the queues that `is_selected` picks, so that they serve no further read.
    pub(super) fn forget_keys(&mut self, is_selected: impl Fn(usize) -> bool) {
        for target in self.buffers.unordered_mut() {
            target.key.take_if(|key| is_selected(key.queue()));
        }
        self.find_next_read();
    }

    /// Forgets a dead queue's keys, and its reads in flight, which will never complete.
    pub(super) fn handle_queue_down(&mut self, queue: usize) {
        self.forget_keys(|key_queue| key_queue == queue);
        for target in self.buffers.unordered_mut() {
            if usize::from(target.queue) == queue {
                target.posted = target.filled;
            }
        }
    }

    /// The queues on which bulk reads are in flight.
    pub(super) fn in_flight(&self) -> QueueSet {
        let mut queues = QueueSet::NONE;
        for target in self.buffers.unordered() {
            queues = queues | QueueSet::of(target.queue.into()).only_if(!target.is_quiescent());
        }
        queues
    }
}
