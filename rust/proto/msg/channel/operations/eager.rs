// SPDX-License-Identifier: GPL-2.0

//! One operation's progress in the eager transfer of bulk data, which the module `bulk` describes.

use crate::proto::msg::device::{DmaContext, MrId, MrJob, QueueDevice};
use crate::proto::msg::frame::Bulk;
use crate::proto::msg::{set::QueueSet, Memory, PEER_RESPONSE_TICKS};

/// Which of an operation's two eager keys is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyRole {
    /// The key with which the peer reads the operation's bulk data.
    Bulk,
    /// The key with which the peer writes the bulk data of a request's reply.
    Reply,
}

/// Names a key that this end has lent. The peer's `Release` and the device's completion repeat it.
#[derive(Clone, Copy)]
pub(crate) struct KeyHandle(pub(crate) u16);

impl KeyHandle {
    pub(crate) fn new(op_index: u16, role: KeyRole) -> Self {
        Self(2 * op_index + role as u16)
    }

    pub(crate) fn op_index(self) -> u16 {
        self.0 / 2
    }

    pub(crate) fn role(self) -> KeyRole {
        if self.0 % 2 == 0 {
            KeyRole::Bulk
        } else {
            KeyRole::Reply
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum KeyState {
    /// The peer may use the key.
    Lent,
    /// The peer has given the key back, and the device has yet to be told to invalidate it.
    Returned,
    /// The device is invalidating the key.
    Reclaiming,
}

/// Memory of an operation that has been lent to the peer by a `Key` chunk.
#[derive(Clone, Copy)]
struct LentKey {
    mr: MrId,
    rkey: u32,
    queue: u8,
    state: KeyState,
}

impl LentKey {
    fn is(&self, state: KeyState, queue: usize) -> bool {
        self.state == state && usize::from(self.queue) == queue
    }
}

/// The keys that an operation has lent, and the bulk data that it has sent or received eagerly.
#[derive(Default)]
pub(crate) struct EagerState {
    /// Indexed by [`KeyRole`].
    keys: [Option<LentKey>; 2],
    /// The operation's bulk data is sent in `Bulk` chunks.
    pub(crate) is_copied: bool,
    /// The bulk bytes that have been put in `Bulk` chunks, or for which a write has been posted.
    pub(crate) bytes_sent: u32,
    /// For a reply, the RDMA WRITEs in flight, and the queue that they are on.
    writes: u16,
    write_queue: u8,
    /// Ticks for which the operation has waited to get its memory back.
    recall_ticks: u8,
    /// For a request, the offset of its reply's record, and how many of that reply's first bulk
    /// bytes have arrived.
    pub(crate) reply_received: Option<(u64, u32)>,
}

impl EagerState {
    /// Whether no key and no write lets a device access the operation's memory.
    pub(crate) fn is_quiescent(&self) -> bool {
        self.writes == 0 && self.keys.iter().all(Option::is_none)
    }

    pub(crate) fn on_write_posted(&mut self, queue: usize, len: u32) {
        self.bytes_sent += len;
        self.writes += 1;
        self.write_queue = queue as u8;
    }

    pub(crate) fn on_write_completed(&mut self) {
        self.writes = self.writes.saturating_sub(1);
    }

    pub(crate) fn has_key(&self, role: KeyRole) -> bool {
        self.keys[role as usize].is_some()
    }

    pub(crate) fn on_key_lent(&mut self, role: KeyRole, mr: MrId, rkey: u32, queue: usize) {
        self.keys[role as usize] = Some(LentKey {
            mr,
            rkey,
            queue: queue as u8,
            state: KeyState::Lent,
        });
    }

    /// The queue on which the peer may use a key. The set is empty if the key is not lent.
    pub(crate) fn lent_on(&self, role: KeyRole) -> QueueSet {
        let lent = self.keys[role as usize].filter(|key| key.state == KeyState::Lent);
        lent.map_or(QueueSet::NONE, |key| QueueSet::of(key.queue.into()))
    }

    /// Whether a key is lent on this queue under this rkey.
    pub(crate) fn is_lent(&self, role: KeyRole, queue: usize, rkey: u32) -> bool {
        self.keys[role as usize]
            .is_some_and(|key| key.is(KeyState::Lent, queue) && key.rkey == rkey)
    }

    /// Marks the keys that are lent on a queue as returned. Returns whether there were any.
    pub(crate) fn mark_returned(&mut self, queue: usize) -> bool {
        let mut has_returned = false;
        for key in self.keys.iter_mut().flatten() {
            if key.is(KeyState::Lent, queue) {
                key.state = KeyState::Returned;
                has_returned = true;
            }
        }
        has_returned
    }

    /// Tells the device to invalidate a key. Unless that is done at once, the key stays until
    /// [`Self::on_key_reclaimed`].
    pub(crate) fn reclaim<M, D: QueueDevice<M>>(
        &mut self,
        handle: KeyHandle,
        dma: &mut DmaContext<'_, D>,
    ) {
        let token = dma.token(MrJob::Key(handle.0));
        self.keys[handle.role() as usize].take_if(|key| {
            key.state = KeyState::Reclaiming;
            dma.device.reclaim(key.mr, token)
        });
    }

    /// Whether [`Self::mark_returned`] has marked a key on this queue.
    pub(crate) fn is_returned(&self, role: KeyRole, queue: usize) -> bool {
        self.keys[role as usize].is_some_and(|key| key.is(KeyState::Returned, queue))
    }

    pub(crate) fn on_key_reclaimed(&mut self, role: KeyRole) {
        self.keys[role as usize] = None;
    }

    /// The number of first bulk bytes that have arrived for the reply whose record is at `record`.
    pub(crate) fn reply_received(&self, record: u64) -> u32 {
        match self.reply_received {
            Some((offset, len)) if offset == record => len,
            _ => 0,
        }
    }

    /// Copies the bytes of a reply's `Bulk` chunk to the request's reply buffer.
    ///
    /// The bytes are dropped unless they continue the previous chunk's and the CPU may write to the
    /// buffer. Whatever is dropped is borrowed later.
    pub(crate) fn store_reply_bulk<M: Memory>(&mut self, buffer: &M, chunk: &Bulk, bytes: &[u8]) {
        let record = chunk.record.get();
        let offset = chunk.offset.get();
        let is_next = self.reply_received.unwrap_or((record, 0)) == (record, offset);
        let is_small = buffer.size() <= M::COPIED_MAX;
        if is_next && is_small && !self.has_key(KeyRole::Reply) && buffer.is_copyable() {
            buffer.write(offset, bytes);
            let len = buffer.size().min(offset + bytes.len() as u32);
            self.reply_received = Some((record, len));
        }
    }

    /// Forgets the keys and the writes of a queue, whose MRs have been destroyed with it.
    pub(crate) fn handle_queue_down(&mut self, queue: usize) {
        for key in &mut self.keys {
            key.take_if(|key| usize::from(key.queue) == queue);
        }
        if usize::from(self.write_queue) == queue {
            self.writes = 0;
        }
    }

    /// The queues on which a key or a write lets a device access the operation's memory.
    pub(crate) fn queues_in_use(&self) -> QueueSet {
        let mut queues = QueueSet::of(self.write_queue.into()).only_if(self.writes > 0);
        for key in self.keys.iter().flatten() {
            queues.set(key.queue.into(), true);
        }
        queues
    }

    /// Counts a tick spent waiting for the operation's memory. Returns whether that is overdue.
    pub(crate) fn tick_recall(&mut self) -> bool {
        self.recall_ticks = self.recall_ticks.saturating_add(1);
        self.recall_ticks > PEER_RESPONSE_TICKS
    }
}
