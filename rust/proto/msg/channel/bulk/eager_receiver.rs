// SPDX-License-Identifier: GPL-2.0

//! What the peer has sent ahead of its records: eager keys, and copies of small bulk data.
//!
//! These only save a round trip. Whatever finds no room here, arrives late or dies with its queue
//! is dropped, and the bulk data is then borrowed.

use super::fifo::ArrayFifo;
use super::peer_keys::PeerKey;
use crate::proto::msg::channel::{operations::operation_index, stream::ByteRing, ChunkWriter};
use crate::proto::msg::frame::{Bulk as BulkChunk, Key};
use crate::proto::msg::{set::QueueSet, Error, Host, Memory as _};

/// The least number of keys that each table holds. The tables are sized by this end's depth, but
/// the peer's depth, which is not known, may be greater.
const KEYS_MIN: usize = 64;

/// What has arrived ahead of one message or request.
#[derive(Clone, Copy)]
pub(super) struct EagerData {
    /// The offset of the record.
    pub(super) record: u64,
    pub(super) key: Option<PeerKey>,
    /// The number of the record's first bulk bytes that have arrived in `Bulk` chunks.
    pub(super) copied: u32,
}

impl EagerData {
    pub(super) fn empty(record: u64) -> Self {
        Self {
            record,
            key: None,
            copied: 0,
        }
    }
}

/// Keeps the peer's keys and copied bulk data until there is a use for them.
pub(super) struct EagerReceiver<H: Host> {
    /// For the messages and requests that have no buffer yet, in the order of the stream.
    records: ArrayFifo<H, EagerData>,
    /// The bytes of `Bulk` chunks, from `copies_head` to `copies_tail`, in the order of `records`.
    copies: ByteRing<H>,
    copies_head: u64,
    copies_tail: u64,
    /// The key to which each request's reply is to be written, with the request's ID. A key
    /// replaces any older key that has the same [`Self::reply_index`].
    reply_keys: H::Array<Option<(u64, PeerKey)>>,
    /// The keys whose reads have completed, and for which a `Release` has to be sent. An item
    /// becomes `None` if its key is recalled or dies first.
    releases: ArrayFifo<H, Option<PeerKey>>,
}

impl_default!(EagerReceiver<H>: records, copies, copies_head, copies_tail, reply_keys, releases);

impl<H: Host> EagerReceiver<H> {
    /// `copy_capacity` is the room for copied bulk data, or `None` if the client takes none.
    pub(super) fn new(depth: u32, copy_capacity: Option<u32>) -> Result<Self, Error> {
        let len = (2 * depth as usize).max(KEYS_MIN).next_power_of_two();
        let copies = copy_capacity.map(|bytes| ByteRing::new(bytes as usize));
        Ok(Self {
            copies: copies.transpose()?.unwrap_or_default(),
            records: ArrayFifo::new(len)?,
            reply_keys: H::alloc_array(len, || None)?,
            releases: ArrayFifo::new(len)?,
            ..Self::default()
        })
    }

    /// Finds or adds the item for a record. Fails if the list is full or has a later record.
    fn data_for(&mut self, record: u64) -> Option<&mut EagerData> {
        match self.records.back_mut().map(|last| last.record) {
            Some(last) if last > record => None,
            Some(last) if last == record => self.records.back_mut(),
            _ => self.records.push(EagerData::empty(record)),
        }
    }

    pub(super) fn store_key(&mut self, queue: usize, chunk: &Key) {
        let key = PeerKey::new(queue, chunk);
        let request = chunk.request.get();
        if request != 0 {
            self.set_reply_key(request, Some(key));
        } else if let Some(data) = self.data_for(chunk.record.get()) {
            data.key = Some(key);
        }
    }

    /// Stores the bytes of a `Bulk` chunk if they fit and continue the record's previous chunk.
    pub(super) fn store_bulk(&mut self, chunk: &BulkChunk, bytes: &[u8]) {
        let new_tail = self.copies_tail + bytes.len() as u64;
        if new_tail - self.copies_head > self.copies.len() as u64 {
            return;
        }
        let data = self.data_for(chunk.record.get());
        if let Some(data) = data.filter(|data| data.copied == chunk.offset.get()) {
            data.copied += bytes.len() as u32;
            self.copies.write(self.copies_tail, bytes);
            self.copies_tail = new_tail;
        }
    }

    /// Drops what has arrived for the records that start before `end`.
    pub(super) fn discard_before(&mut self, end: u64) {
        while self.records.front().is_some_and(|data| data.record < end) {
            self.copies_head += self.records.pop().map_or(0, |data| u64::from(data.copied));
        }
    }

    /// Moves the copied bulk data of the record at `record` into `buffer`, up to `bulk_len` bytes.
    /// Returns the record's key, and the number of bytes that are in `buffer`.
    pub(super) fn take(&mut self, record: u64, bulk_len: u32, buffer: &H::Memory) -> EagerData {
        self.discard_before(record);
        let Some(&(mut data)) = self.records.front().filter(|data| data.record == record) else {
            return EagerData::empty(record);
        };
        let room = if buffer.is_copyable() { bulk_len } else { 0 };
        data.copied = data.copied.min(room);
        let [first, wrapped] = self.copies.slices(self.copies_head, data.copied as usize);
        buffer.write(0, first);
        if !wrapped.is_empty() {
            buffer.write(first.len() as u32, wrapped);
        }
        self.discard_before(record + 1);
        data
    }

    fn reply_index(&self, request: u64) -> usize {
        usize::from(operation_index(request)) & self.reply_keys.len().wrapping_sub(1)
    }

    /// The key to which the reply to this request is to be written.
    pub(super) fn reply_key(&self, request: u64) -> Option<PeerKey> {
        let (stored_request, key) = (*self.reply_keys.get(self.reply_index(request))?)?;
        (stored_request == request).then_some(key)
    }

    pub(super) fn set_reply_key(&mut self, request: u64, key: Option<PeerKey>) {
        let index = self.reply_index(request);
        if let Some(element) = self.reply_keys.get_mut(index) {
            *element = key.map(|key| (request, key));
        }
    }

    /// Schedules a `Release` for a key. If the list is full, the peer will have to recall the key.
    pub(super) fn release(&mut self, key: PeerKey) {
        self.releases.push(Some(key));
    }

    /// The queue on which the next `Release` has to be sent.
    pub(super) fn pending_chunks(&self) -> QueueSet {
        if self.releases.is_empty() {
            return QueueSet::NONE;
        }
        let next = self.releases.front().copied().flatten();
        next.map_or(QueueSet::NONE, |key| QueueSet::of(key.queue()))
    }

    /// Sends `Release`s in order, until the next belongs to another queue.
    pub(super) fn transmit(&mut self, out: &mut ChunkWriter<'_, '_>) -> Option<()> {
        while let Some(&next) = self.releases.front() {
            match next {
                Some(key) if key.queue() == out.queue => key.release(0, 0, out)?,
                Some(_) => break,
                None => {}
            }
            self.releases.pop();
        }
        Some(())
    }

    /// Drops the keys that a queue has brought.
    pub(super) fn forget_keys(&mut self, queue: usize) {
        let record_keys = self.records.unordered_mut().map(|data| &mut data.key);
        for key in record_keys.chain(self.releases.unordered_mut()) {
            key.take_if(|key| key.queue() == queue);
        }
        for element in self.reply_keys.iter_mut() {
            element.take_if(|(_, key)| key.queue() == queue);
        }
        // `pending_chunks` looks only at the first item, which therefore has to hold a key.
        while let Some(None) = self.releases.front() {
            self.releases.pop();
        }
    }
}
