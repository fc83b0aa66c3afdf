// SPDX-License-Identifier: GPL-2.0

//! What this end sends ahead of its records: eager keys, copies of small bulk data, and writes of a
//! reply's bulk data.
//!
//! A key comes back only on the queue that carried it: by `Release`, by `ReturnKeys`, or with the
//! death of the queue. A chunk on another queue could overtake the peer's access, and an access to
//! an invalidated key would end the lane.

use super::peer_keys::{KeyTransfers, PeerKey};
use crate::proto::msg::channel::operations::{reply_room, KeyHandle, KeyRole, OpKind, PendingOp};
use crate::proto::msg::channel::{
    ChunkWriter, Device, OpStage, Operations, PostResult, TickResult,
};
use crate::proto::msg::device::{Access, DeviceRefusal, DmaContext, LocalRange, MrJob, MrPriority};
use crate::proto::msg::frame::{Bulk as BulkChunk, Key, RecallKeys, ALIGN};
use crate::proto::msg::{set::QueueSet, Host, Memory as _, Operation as _};
use core::mem::take;

/// The bytes that a `Key` chunk takes in a frame, with its header.
const KEY_CHUNK_SIZE: usize = size_of::<Key>() + ALIGN;
/// The least bulk data that is worth a `Bulk` chunk at the end of a frame, unless it is the last.
const BULK_CHUNK_MIN: usize = 256;

/// The channel-wide state of eager sending. Each operation has its own progress in
/// [`PendingOp::eager`].
#[derive(Default)]
pub(crate) struct EagerSender {
    /// Bulk bytes of unacknowledged messages and requests that travel in `Bulk` chunks. The peer
    /// keeps at most a window of such bytes while it waits for its client's buffers.
    copied_bytes: u32,
    /// The queues on which a `RecallKeys` has to be sent.
    recall_due: QueueSet,
    /// The queues on which a `RecallKeys` has been sent and not answered.
    recall_sent: QueueSet,
    /// The queues whose device has returned keys to invalidate.
    reclaim_due: QueueSet,
}

impl EagerSender {
    /// Decides how the bulk data of a new record travels. Returns whether anything may have to be
    /// sent ahead of the record.
    pub(crate) fn plan<H: Host>(&mut self, op: &mut PendingOp<H>, window: u32) -> bool {
        let bulk = op.payload.bulk();
        let len = bulk.size();
        if op.kind == OpKind::Reply {
            // A requester with a large reply buffer lends a key for it. That key has to be released
            // even if the reply has no bulk data.
            let expects_key = reply_room(op.id) > H::Memory::COPIED_MAX;
            op.eager.is_copied = !expects_key && len > 0 && bulk.is_copyable();
            return op.eager.is_copied || expects_key;
        }
        let fits = (1..=H::Memory::COPIED_MAX).contains(&len) && self.copied_bytes + len <= window;
        if fits && bulk.is_copyable() {
            op.eager.is_copied = true;
            self.copied_bytes += len;
        }
        (1..=H::Memory::LOAN_MAX).contains(&len)
            || op.payload.reply_bulk().size() > H::Memory::COPIED_MAX
    }

    /// Stops counting an operation's copied bulk data, because its record has been acknowledged or
    /// the operation has failed.
    pub(crate) fn uncharge_copy<H: Host>(&mut self, op: &mut PendingOp<H>) {
        if take(&mut op.eager.is_copied) && op.kind != OpKind::Reply {
            self.copied_bytes -= op.payload.bulk().size();
        }
    }

    /// Lends keys for an operation's bulk data and for its reply buffer.
    ///
    /// A key is left out if the device has no MR to spare, or if the queue's keys are being
    /// recalled. The bulk data is then borrowed.
    pub(super) fn transmit_keys<H: Host, D: Device<H>>(
        &self,
        op: &mut PendingOp<H>,
        dma: &mut DmaContext<'_, D>,
        out: &mut ChunkWriter<'_, '_>,
    ) -> Option<()> {
        if self.recalling().contains(dma.queue) {
            return Some(());
        }
        let bulk = op.payload.bulk();
        let reply_buffer = op.payload.reply_bulk();
        let lends_bulk = !op.eager.is_copied && (1..=H::Memory::LOAN_MAX).contains(&bulk.size());
        let lends_reply = reply_buffer.size() > H::Memory::COPIED_MAX;
        for role in [KeyRole::Bulk, KeyRole::Reply] {
            // The first key leaves room for the second, so that both go in one frame.
            let (memory, access, request, spare_room) = match role {
                // An earlier call lent this key, and then ran out of room in its frame.
                _ if op.eager.has_key(role) => continue,
                KeyRole::Bulk if lends_bulk => (bulk, Access::READ, 0, KEY_CHUNK_SIZE),
                KeyRole::Reply if lends_reply => (reply_buffer, Access::WRITE, op.id, 0),
                _ => continue,
            };
            out.frame.room::<Key>().filter(|&room| room >= spare_room)?;
            let local = LocalRange {
                memory,
                offset: 0,
                len: memory.size().min(H::Memory::LOAN_MAX),
            };
            let Ok((mr, range)) = dma.device.lend(local, access, false, MrPriority::Optional)
            else {
                continue;
            };
            op.eager.on_key_lent(role, mr, range.rkey, dma.queue);
            let key = Key {
                record: op.record_offset().unwrap_or(0).into(),
                request: request.into(),
                addr: range.addr.into(),
                rkey: range.rkey.into(),
                len: range.len.into(),
                handle: u32::from(KeyHandle::new(op.index, role).0).into(),
                reserved: 0.into(),
            };
            out.put(&key)?;
        }
        Some(())
    }

    /// The queues on which a recall is under way.
    fn recalling(&self) -> QueueSet {
        self.recall_due | self.recall_sent
    }

    /// Recalls one key of an operation, if that key is lent. The protocol can only recall all of a
    /// channel's keys on a queue, so the other keys on that queue come back too.
    pub(crate) fn recall<H: Host>(&mut self, op: &PendingOp<H>, role: KeyRole) {
        self.recall_due = self.recall_due | (op.eager.lent_on(role) - self.recall_sent);
    }

    pub(super) fn recall_both<H: Host>(&mut self, op: &PendingOp<H>) {
        self.recall(op, KeyRole::Bulk);
        self.recall(op, KeyRole::Reply);
    }

    /// Whether a `RecallKeys` on this queue waits for its `ReturnKeys`.
    pub(crate) fn awaits_return(&self, queue: usize) -> bool {
        self.recall_sent.contains(queue)
    }

    /// Records that the peer uses none of the keys that were lent on a queue.
    pub(crate) fn mark_returned<H: Host>(&mut self, queue: usize, ops: &mut Operations<H>) {
        self.recall_due.set(queue, false);
        self.recall_sent.set(queue, false);
        for op in ops.iter_mut() {
            if op.eager.mark_returned(queue) {
                self.reclaim_due.set(queue, true);
            }
        }
    }

    /// The queues whose device has returned keys to invalidate.
    pub(super) fn pending_work(&self) -> QueueSet {
        self.reclaim_due
    }

    /// Tells a queue's device to invalidate the returned keys. Returns whether that was due.
    pub(crate) fn reclaim_returned<H: Host, D: Device<H>>(
        &mut self,
        ops: &mut Operations<H>,
        dma: &mut DmaContext<'_, D>,
    ) -> bool {
        if !self.reclaim_due.contains(dma.queue) {
            return false;
        }
        self.reclaim_due.set(dma.queue, false);
        for op in ops.iter_mut() {
            for role in [KeyRole::Bulk, KeyRole::Reply] {
                if op.eager.is_returned(role, dma.queue) {
                    op.eager.reclaim(KeyHandle::new(op.index, role), dma);
                }
            }
        }
        true
    }

    pub(super) fn handle_queue_down<H: Host>(&mut self, queue: usize, ops: &mut Operations<H>) {
        for op in ops.iter_mut() {
            op.eager.handle_queue_down(queue);
        }
        self.recall_due.set(queue, false);
        self.recall_sent.set(queue, false);
        self.reclaim_due.set(queue, false);
    }

    /// Counts a tick for the operations that wait to get their memory back from a key or a write.
    pub(super) fn tick<H: Host>(&self, ops: &mut Operations<H>) -> TickResult {
        let mut result = TickResult::default();
        if !ops.has_any(OpStage::Completed) && self.recalling().is_empty() {
            return result;
        }
        for op in ops.iter_mut() {
            let mut awaited = op.eager.queues_in_use();
            if op.stage() != OpStage::Completed {
                awaited = awaited & self.recalling();
            }
            if !awaited.is_empty() {
                result.wants_another = true;
                result.overdue = result.overdue | awaited.only_if(op.eager.tick_recall());
            }
        }
        result
    }

    /// The queues on which a `RecallKeys` has to be sent.
    pub(super) fn pending_chunks(&self) -> QueueSet {
        self.recall_due
    }

    pub(super) fn transmit(&mut self, out: &mut ChunkWriter<'_, '_>) -> Option<()> {
        if self.recall_due.contains(out.queue) {
            out.put(&RecallKeys::default())?;
            self.recall_due.set(out.queue, false);
            self.recall_sent.set(out.queue, true);
        }
        Some(())
    }
}

/// Copies the rest of an operation's bulk data into a `Bulk` chunk, as far as it fits.
pub(super) fn transmit_copy<H: Host>(
    op: &mut PendingOp<H>,
    out: &mut ChunkWriter<'_, '_>,
) -> Option<()> {
    let memory = op.payload.bulk();
    let offset = op.eager.bytes_sent;
    let left = (memory.size() - offset) as usize;
    if left == 0 {
        return Some(());
    }
    let len = out.frame.room::<BulkChunk>()?.min(left);
    if len < left.min(BULK_CHUNK_MIN) {
        return None;
    }
    let is_reply = op.kind == OpKind::Reply;
    let chunk = BulkChunk {
        record: op.record_offset().unwrap_or(0).into(),
        request: if is_reply { op.id } else { 0 }.into(),
        offset: offset.into(),
        len: (len as u32).into(),
    };
    let padded = len.next_multiple_of(ALIGN);
    let body = out.frame.put_with(out.remote_id, &chunk, padded)?;
    let (bytes, padding) = body.split_at_mut(len);
    memory.read(offset, bytes);
    padding.iter_mut().for_each(|byte| *byte = 0);
    op.eager.bytes_sent += len as u32;
    (len == left).then_some(())
}

/// Posts RDMA WRITEs for as much of a reply's bulk data as the requester's key covers.
pub(super) fn write_reply<H: Host, D: Device<H>>(
    op: &mut PendingOp<H>,
    key: &PeerKey,
    transfers: &mut KeyTransfers,
    dma: &mut DmaContext<'_, D>,
) -> PostResult {
    let memory = op.payload.bulk();
    loop {
        let offset = op.eager.bytes_sent;
        let Some(remote) = key.range.subrange(offset, memory.size() - offset) else {
            return Ok(());
        };
        let local = LocalRange {
            memory,
            offset,
            len: remote.len,
        };
        let job = MrJob::ReplyWrite(op.index);
        match transfers.post(local, remote, Access::WRITE, job, dma) {
            Ok(len) => op.eager.on_write_posted(dma.queue, len),
            // The `Release` says how much was written, and the requester borrows the rest.
            Err(DeviceRefusal::Permanent) => return Ok(()),
            Err(refusal) => return Err(refusal),
        }
    }
}
