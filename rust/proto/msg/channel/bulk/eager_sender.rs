// SPDX-License-Identifier: GPL-2.0

//! What this end sends ahead of its records: keys, copies of small bulk data, and writes of a
//! reply's bulk data.
//!
//! A key comes back only on the queue that carried it: by `Release`, by `ReturnKeys`, or with the
//! death of the queue. A chunk on another queue could overtake the peer's access, and an access to
//! an invalidated key would end the lane.

use super::peer_keys::{KeyTransfers, PeerKey};
use crate::proto::msg::channel::operations::{
    reply_room, KeyHandle, KeyRole, OpKind, OpStage, Operations, PendingOp,
};
use crate::proto::msg::device::{
    Access, DeviceRefusal, DmaContext, LocalRange, MrJob, MrPriority, QueueDevice,
};
use crate::proto::msg::frame::{Bulk as BulkChunk, FrameWriter, Key, RecallKeys, ALIGN};
use crate::proto::msg::set::QueueSet;
use crate::proto::msg::{require, Host, Memory, Operation, Violation};

/// The bytes that a `Key` chunk takes in a frame, with its header.
const KEY_CHUNK_SIZE: usize = size_of::<Key>() + ALIGN;
/// The least bulk data that is worth a `Bulk` chunk at the end of a frame, unless it is the last.
const BULK_CHUNK_MIN: usize = 256;

/// The channel-wide state of eager sending. Each operation has its own progress in
/// [`PendingOp::eager`].
#[derive(Default)]
pub(super) struct EagerSender {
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
    pub(super) fn plan<M: Memory, O: Operation<Memory = M>>(
        &mut self,
        op: &mut PendingOp<O>,
        window: u32,
    ) -> bool {
        let bulk = op.payload.bulk();
        let len = bulk.size();
        if op.kind() == OpKind::Reply {
            // A requester with a large reply buffer lends a key for it. That key has to be released
            // even if the reply has no bulk data.
            let expects_key = reply_room(op.request_id()) > M::COPIED_MAX;
            op.eager
                .set_copied(!expects_key && len > 0 && bulk.is_copyable());
            return op.eager.is_copied() || expects_key;
        }
        let fits = (1..=M::COPIED_MAX).contains(&len) && self.copied_bytes + len <= window;
        if fits && bulk.is_copyable() {
            op.eager.set_copied(true);
            self.copied_bytes += len;
        }
        (1..=M::LOAN_MAX).contains(&len) || op.payload.reply_bulk().size() > M::COPIED_MAX
    }

    /// Stops counting an operation's copied bulk data, because its record has been acknowledged or
    /// the operation has failed.
    pub(super) fn uncharge_copy<O: Operation<Memory: Memory>>(&mut self, op: &mut PendingOp<O>) {
        if op.eager.take_copied() && op.kind() != OpKind::Reply {
            self.copied_bytes -= op.payload.bulk().size();
        }
    }

    /// Lends keys for an operation's bulk data and for its reply buffer.
    ///
    /// A key is left out if the device has no MR to spare, or if the queue's keys are being
    /// recalled. The bulk data is then borrowed.
    pub(super) fn transmit_keys<M: Memory, O: Operation<Memory = M>, D: QueueDevice<M>>(
        &self,
        op_index: u16,
        op: &mut PendingOp<O>,
        remote_id: u32,
        dma: &mut DmaContext<'_, D>,
        frame: &mut FrameWriter<'_>,
    ) -> Option<()> {
        if self.recalling().contains(dma.queue) {
            return Some(());
        }
        let bulk = op.payload.bulk();
        let reply_buffer = op.payload.reply_bulk();
        let lends_bulk = !op.eager.is_copied() && (1..=M::LOAN_MAX).contains(&bulk.size());
        let lends_reply = reply_buffer.size() > M::COPIED_MAX;
        for role in [KeyRole::Bulk, KeyRole::Reply] {
            // The first key leaves room for the second, so that both go in one frame.
            let (memory, access, request, spare_room) = match role {
                // An earlier call lent this key, and then ran out of room in its frame.
                _ if op.eager.has_key(role) => continue,
                KeyRole::Bulk if lends_bulk => (bulk, Access::READ, 0, KEY_CHUNK_SIZE),
                KeyRole::Reply if lends_reply => (reply_buffer, Access::WRITE, op.request_id(), 0),
                _ => continue,
            };
            frame.room::<Key>().filter(|&room| room >= spare_room)?;
            let span = LocalRange {
                memory,
                offset: 0,
                len: memory.size().min(M::LOAN_MAX),
            };
            let Ok((mr, extent)) = dma.device.lend(span, access, false, MrPriority::Optional)
            else {
                continue;
            };
            op.eager.on_key_lent(role, mr, extent.rkey, dma.queue);
            let key = Key {
                record: op.record_offset().unwrap_or(0).into(),
                request: request.into(),
                addr: extent.addr.into(),
                rkey: extent.rkey.into(),
                len: extent.len.into(),
                handle: u32::from(KeyHandle::new(op_index, role).0).into(),
                reserved: 0.into(),
            };
            frame.put(remote_id, &key)?;
        }
        Some(())
    }

    /// The queues on which a recall is under way.
    fn recalling(&self) -> QueueSet {
        self.recall_due | self.recall_sent
    }

    /// Recalls one key of an operation, if that key is lent. The protocol can only recall all of a
    /// channel's keys on a queue, so the other keys on that queue come back too.
    pub(super) fn recall<O>(&mut self, op: &PendingOp<O>, role: KeyRole) {
        self.recall_due = self.recall_due | (op.eager.lent_on(role) - self.recall_sent);
    }

    pub(super) fn recall_both<O>(&mut self, op: &PendingOp<O>) {
        self.recall(op, KeyRole::Bulk);
        self.recall(op, KeyRole::Reply);
    }

    pub(super) fn handle_return_keys<H: Host>(
        &mut self,
        queue: usize,
        operations: &mut Operations<H>,
    ) -> Result<(), Violation> {
        let was_recalled = self.recall_sent.contains(queue);
        require(was_recalled, "return of keys that were not recalled")?;
        self.mark_returned(queue, operations);
        Ok(())
    }

    /// Records that the peer uses none of the keys that were lent on a queue.
    pub(super) fn mark_returned<H: Host>(&mut self, queue: usize, operations: &mut Operations<H>) {
        self.recall_due.set(queue, false);
        self.recall_sent.set(queue, false);
        for (_, op) in operations.iter_mut() {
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
    pub(super) fn reclaim_returned<H: Host, D: QueueDevice<H::Memory>>(
        &mut self,
        operations: &mut Operations<H>,
        dma: &mut DmaContext<'_, D>,
    ) -> bool {
        if !self.reclaim_due.contains(dma.queue) {
            return false;
        }
        self.reclaim_due.set(dma.queue, false);
        for (index, op) in operations.iter_mut() {
            op.eager.reclaim_returned(index, dma);
        }
        true
    }

    pub(super) fn handle_queue_down<H: Host>(
        &mut self,
        queue: usize,
        operations: &mut Operations<H>,
    ) {
        for (_, op) in operations.iter_mut() {
            op.eager.handle_queue_down(queue);
        }
        self.recall_due.set(queue, false);
        self.recall_sent.set(queue, false);
        self.reclaim_due.set(queue, false);
    }

    /// Counts a tick. Returns whether any operation waits to get its memory back from a key or a
    /// write, and the queues on which such a wait has lasted too long.
    pub(super) fn tick<H: Host>(&self, operations: &mut Operations<H>) -> (bool, QueueSet) {
        let mut is_waiting = false;
        let mut overdue = QueueSet::NONE;
        if !operations.has_any(OpStage::Completed) && self.recalling().is_empty() {
            return (is_waiting, overdue);
        }
        for (_, op) in operations.iter_mut() {
            let mut awaited = op.eager.queues_in_use();
            if op.stage() != OpStage::Completed {
                awaited = awaited & self.recalling();
            }
            if !awaited.is_empty() {
                is_waiting = true;
                overdue = overdue | awaited.only_if(op.eager.tick_recall());
            }
        }
        (is_waiting, overdue)
    }

    /// The queues on which a `RecallKeys` has to be sent.
    pub(super) fn pending_chunks(&self) -> QueueSet {
        self.recall_due
    }

    pub(super) fn transmit_recall(
        &mut self,
        queue: usize,
        remote_id: u32,
        frame: &mut FrameWriter<'_>,
    ) -> Option<()> {
        if self.recall_due.contains(queue) {
            frame.put(remote_id, &RecallKeys::default())?;
            self.recall_due.set(queue, false);
            self.recall_sent.set(queue, true);
        }
        Some(())
    }
}

/// Copies the rest of an operation's bulk data into a `Bulk` chunk, as far as it fits.
pub(super) fn transmit_copy<O: Operation<Memory: Memory>>(
    op: &mut PendingOp<O>,
    remote_id: u32,
    frame: &mut FrameWriter<'_>,
) -> Option<()> {
    let memory = op.payload.bulk();
    let offset = op.eager.bytes_sent();
    let left = (memory.size() - offset) as usize;
    if left == 0 {
        return Some(());
    }
    let room = frame.room::<BulkChunk>();
    let len = room
        .filter(|&room| room >= left.min(BULK_CHUNK_MIN))?
        .min(left);
    let is_reply = op.kind() == OpKind::Reply;
    let chunk = BulkChunk {
        record: op.record_offset().unwrap_or(0).into(),
        request: if is_reply { op.request_id() } else { 0 }.into(),
        offset: offset.into(),
        len: (len as u32).into(),
    };
    let body = frame.put_with(remote_id, &chunk, len.next_multiple_of(ALIGN))?;
    let (bytes, padding) = body.split_at_mut(len);
    memory.read(offset, bytes);
    padding.iter_mut().for_each(|byte| *byte = 0);
    op.eager.on_bytes_copied(len as u32);
    (len == left).then_some(())
}

/// Posts RDMA WRITEs for as much of a reply's bulk data as the requester's key covers.
pub(super) fn write_reply<M: Memory, O: Operation<Memory = M>, D: QueueDevice<M>>(
    op_index: u16,
    op: &mut PendingOp<O>,
    key: &PeerKey,
    transfers: &mut KeyTransfers,
    dma: &mut DmaContext<'_, D>,
) -> Result<(), DeviceRefusal> {
    let memory = op.payload.bulk();
    loop {
        let offset = op.eager.bytes_sent();
        let Some(remote) = key.extent().subrange(offset, memory.size() - offset) else {
            return Ok(());
        };
        let span = LocalRange {
            memory,
            offset,
            len: remote.len,
        };
        match transfers.post(
            span,
            remote,
            Access::WRITE,
            MrJob::ReplyWrite(op_index),
            dma,
        ) {
            Ok(len) => op.eager.on_write_posted(dma.queue, len),
            // The `Release` says how much was written, and the requester borrows the rest.
            Err(DeviceRefusal::Permanent) => return Ok(()),
            Err(refusal) => return Err(refusal),
        }
    }
}
