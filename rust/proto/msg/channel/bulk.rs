// SPDX-License-Identifier: GPL-2.0

//! Bulk data and regions: everything that a channel moves outside its streams.
//!
//! Bulk data travels in one of two ways.
//!
//! **Eagerly**, if both nodes have the feature `KEYS`. The sender acts without being asked:
//!
//! | bulk data of | up to `COPIED_MAX` | up to `LOAN_MAX` |
//! |---|---|---|
//! | a message or request | is copied into frames | has its key sent, and the peer reads it |
//! | a reply | is copied into frames | is written to the key that came with the request |
//!
//! For a reply, the size that counts is that of the request's reply buffer. If that buffer is
//! larger than `LOAN_MAX`, its key covers the start, and the rest goes by loan.
//!
//! All of that precedes the record on the record's queue, and is never retransmitted. When the
//! record arrives, the receiver therefore knows what it has. `eager_sender` is the sending side.
//! `eager_receiver` keeps what has arrived, and `reads` fills the client's buffers by key.
//!
//! **By loan**, for whatever has not arrived eagerly. The receiver's `borrower` sends a `Borrow`,
//! the sender's `lender` registers the memory and answers with a `Lend`, and the borrower reads.
//! Regions are always accessed by loan.
//!
//! A part is *quiescent* when no device can access any memory on its behalf. Memory goes back to
//! the client only then.

mod borrower;
mod borrower_slots;
mod eager_receiver;
mod eager_sender;
mod fifo;
mod lender;
mod loan;
mod peer_keys;
mod reads;
mod regions;
mod transfer;

pub(super) use {loan::LoanKind, regions::Region};

use self::borrower::Borrower;
use self::eager_receiver::{EagerData, EagerReceiver};
use self::eager_sender::{transmit_copy, write_reply, EagerSender};
use self::lender::Lender;
use self::peer_keys::KeyTransfers;
use self::reads::BulkReads;
use self::regions::Regions;
use super::context::{ChunkWriter, Device, PostResult};
use super::operations::{KeyHandle, KeyRole, OpKind, OpStage, Operations, PendingOp};
use super::{ChannelConfig, Inbound, IncomingMessage, TickResult};
use crate::proto::msg::device::{Access, DeviceRefusal, DmaContext, MrJob, WorkResult};
use crate::proto::msg::frame::{Bulk as BulkChunk, Key, Release};
use crate::proto::msg::{set::QueueSet, Buffer as _, Error, Host, Memory, Operation as _};
use crate::proto::msg::{Violation, PEER_RESPONSE_TICKS};
use core::mem::swap;

/// Why [`BulkData::transmit_eager`] has stopped early.
pub(super) enum EagerError {
    FrameFull,
    Device(DeviceRefusal),
}

/// The group of a channel's parts that handle bulk data and regions.
///
/// Its methods are those that involve several of the parts. For anything else, the channel calls
/// the parts in the `pub(super)` fields directly.
///
/// The *bulk tables* are the parts that own allocated memory: `regions`, `lender`, `borrower`,
/// `reads` and `eager_receiver`. An elastic channel allocates them only while it uses bulk data or
/// regions. By default they have no room for anything, and drop all eager data.
pub(super) struct BulkData<H: Host> {
    pub(super) regions: Regions<H>,
    pub(super) lender: Lender<H>,
    pub(super) borrower: Borrower<H>,
    pub(super) reads: BulkReads<H>,
    pub(super) eager_sender: EagerSender,
    eager_receiver: EagerReceiver<H>,
    key_transfers: KeyTransfers,
    /// Both nodes have the feature `KEYS`.
    pub(super) has_keys: bool,
    /// [`Self::close`] has been called.
    is_closing: bool,
    /// Ticks since then, for the timeout of bulk reads.
    closing_ticks: u8,
}

impl_default!(BulkData<H>: regions, lender, borrower, reads, eager_sender, eager_receiver,
    key_transfers, has_keys, is_closing, closing_ticks);

impl<H: Host> BulkData<H> {
    /// Allocates bulk tables, for [`Self::swap_tables`].
    pub(super) fn with_tables(config: &ChannelConfig) -> Result<Self, Error> {
        let copy_capacity = config.takes_bulk.then_some(config.window);
        let buffer_limit = if config.pipeline { config.depth } else { 1 };
        Ok(Self {
            regions: Regions::new()?,
            lender: Lender::new()?,
            borrower: Borrower::new()?,
            eager_receiver: EagerReceiver::new(config.depth, copy_capacity)?,
            reads: BulkReads::new(buffer_limit as u16)?,
            ..Self::default()
        })
    }

    pub(super) fn has_tables(&self) -> bool {
        self.regions.is_allocated()
    }

    /// Whether the tables hold nothing that would be missed if they were freed.
    pub(super) fn is_idle(&self) -> bool {
        self.regions.count() == 0
            && self.lender.is_idle()
            && self.borrower.is_idle()
            && self.reads.is_empty()
    }

    /// Swaps bulk tables with `other`, and returns whether that was done. Allocated tables are
    /// given up only for unallocated tables, and only while the channel has no use for them.
    pub(super) fn swap_tables(&mut self, other: &mut Self, has_operations: bool) -> bool {
        if self.has_tables() && (other.has_tables() || has_operations || !self.is_idle()) {
            return false;
        }
        swap(&mut self.regions, &mut other.regions);
        swap(&mut self.lender, &mut other.lender);
        swap(&mut self.borrower, &mut other.borrower);
        swap(&mut self.eager_receiver, &mut other.eager_receiver);
        swap(&mut self.reads, &mut other.reads);
        true
    }

    // Sending an operation's bulk data.

    /// Whether this operation is a reply that is to be written to the requester's key.
    pub(super) fn writes_by_key(&self, op: &PendingOp<H>) -> bool {
        op.kind == OpKind::Reply && self.eager_receiver.reply_key(op.id).is_some()
    }

    /// Sends what precedes an operation's record. After an error, another call goes on from there.
    pub(super) fn transmit_eager<D: Device<H>>(
        &mut self,
        op: &mut PendingOp<H>,
        dma: &mut DmaContext<'_, D>,
        out: &mut ChunkWriter<'_, '_>,
    ) -> Result<(), EagerError> {
        if op.eager.is_copied {
            transmit_copy(op, out).ok_or(EagerError::FrameFull)?;
        }
        if op.kind != OpKind::Reply {
            let sent = self.eager_sender.transmit_keys(op, dma, out);
            return sent.ok_or(EagerError::FrameFull);
        }
        let Some(key) = self.eager_receiver.reply_key(op.id) else {
            return Ok(());
        };
        // A key that came on another queue cannot be used here. The peer will recall it.
        if key.queue() == dma.queue {
            write_reply(op, &key, &mut self.key_transfers, dma).map_err(EagerError::Device)?;
            // A frame can invalidate only one key. Waiting for the next frame saves the peer a work
            // request and an interrupt for this key.
            if out.frame.invalidate.is_some() {
                return Err(EagerError::FrameFull);
            }
            let record = op.record_offset().unwrap_or(0);
            key.release(record, op.eager.bytes_sent, out)
                .ok_or(EagerError::FrameFull)?;
        }
        self.eager_receiver.set_reply_key(op.id, None);
        Ok(())
    }

    /// Gives back any key for the reply to `request`, since that reply has no bulk data.
    pub(super) fn release_reply_key(&mut self, request: u64) {
        if let Some(key) = self.eager_receiver.reply_key(request) {
            self.eager_receiver.release(key);
            self.eager_receiver.set_reply_key(request, None);
        }
    }

    /// Starts to get the memory of a completed operation back from the peer and the devices.
    /// Returns whether that may take time, in which case the channel needs ticks for the timeout.
    pub(super) fn on_op_completed(&mut self, op: &mut PendingOp<H>) -> bool {
        self.eager_sender.uncharge_copy(op);
        if op.eager.is_quiescent() && !self.lender.is_used() && !self.borrower.has_any_transfer() {
            return false;
        }
        self.eager_sender.recall_both(op);
        if let Some(record) = op.record_offset() {
            self.lender.recall(LoanKind::Bulk, record);
        }
        self.borrower.cancel_op(op.index);
        true
    }

    /// Whether a loan, a key or a transfer still covers any memory of an operation.
    pub(super) fn uses_op(&self, op: &PendingOp<H>) -> bool {
        let is_lent = |record| self.lender.is_lent(LoanKind::Bulk, record);
        op.record_offset().is_some_and(is_lent)
            || !op.eager.is_quiescent()
            || self.borrower.uses_op(op.index)
    }

    // Receiving a record's bulk data.

    /// Takes the client's buffer for the record at `record`, and moves any eager data into it
    /// unless the channel is no longer open.
    pub(super) fn add_buffer(&mut self, record: u64, message: IncomingMessage, buffer: H::Buffer) {
        let mut data = EagerData::empty(record);
        if !self.is_closing {
            let memory = buffer.memory();
            data = self.eager_receiver.take(record, message.bulk_len, memory);
        }
        self.reads.push(message, buffer, data);
    }

    /// Whether bulk data is on its way for the head of the stream, which is at `head`.
    pub(super) fn is_receiving(&self, head: u64) -> bool {
        if !self.borrower.has_any_transfer() && self.reads.is_empty() {
            return false;
        }
        if !self.borrower.has_transfer(LoanKind::Bulk) {
            return self.reads.is_reading(head);
        }
        // `Ended` means that the peer is closing. The record has to stay unacknowledged, so that
        // the peer does not report it as delivered. It waits here for the peer's `Close`.
        let result = self.borrower.result(LoanKind::Bulk);
        matches!(result, None | Some(Err(Error::Ended)))
    }

    /// Releases the key of the record at `head`, whose bulk reads have completed. Returns the
    /// record's buffer and the number of bytes in it, or `None` if the record has no buffer yet.
    pub(super) fn finish_reads(&mut self, head: u64) -> Option<(H::Buffer, u32)> {
        let (buffer, filled, key) = self.reads.finish(head)?;
        if let Some(key) = key {
            self.eager_receiver.release(key);
        }
        Some((buffer, filled))
    }

    /// While the head's bulk data is read by loan, borrows that of the next record that has some.
    pub(super) fn borrow_ahead(&mut self, inbound: &Inbound<H>) {
        if !self.is_closing {
            self.borrower.borrow_ahead(inbound, self.has_keys);
        }
    }

    /// Drops all state for the bulk data of the record at `record`, which was taken or skipped.
    pub(super) fn on_record_consumed(&mut self, record: u64) {
        self.borrower.on_record_consumed(record);
        self.eager_receiver.discard_before(record + 1);
    }

    /// Whether there is a first buffer that no device writes to, and that could be given back.
    pub(super) fn has_quiescent_buffer(&self) -> bool {
        self.reads.is_first_quiescent() && !self.borrower.has_transfer(LoanKind::Bulk)
    }

    // Chunks and completions.

    /// Handles a `Key`. Without `is_usable` the key is dropped, and the peer will recall it.
    pub(super) fn handle_key(&mut self, queue: usize, key: &Key, is_usable: bool) {
        self.key_transfers.mark_used(queue);
        if is_usable {
            self.eager_receiver.store_key(queue, key);
        }
    }

    /// Stores the bytes of a `Bulk` chunk. Those of a reply go straight to the request's buffer.
    pub(super) fn handle_bulk(&mut self, chunk: &BulkChunk, bytes: &[u8], ops: &mut Operations<H>) {
        if chunk.request == 0 {
            return self.eager_receiver.store_bulk(chunk, bytes);
        }
        let index = ops.find_request(chunk.request.get()).map(|op| op.index);
        // The CPU must not write to a buffer that an RDMA READ is filling.
        let index = index.filter(|&index| !self.borrower.uses_op(index));
        if let Some(op) = index.and_then(|index| ops.get_mut(index)) {
            let buffer = op.payload.reply_bulk();
            op.eager.store_reply_bulk(buffer, chunk, bytes);
        }
    }

    pub(super) fn handle_release<D: Device<H>>(
        &mut self,
        release: &Release,
        ops: &mut Operations<H>,
        dma: &mut DmaContext<'_, D>,
    ) -> Result<(), Violation> {
        let handle = KeyHandle(release.handle.get() as u16);
        let rkey = release.rkey.get();
        let op = ops.get_mut(handle.op_index());
        let op = op.filter(|op| op.eager.is_lent(handle.role(), dma.queue, rkey));
        let op = op.ok_or(Violation("release of what was not lent"))?;
        op.eager.reclaim(handle, dma);
        if handle.role() == KeyRole::Reply {
            let written = release.written.get().min(op.payload.reply_bulk().size());
            op.eager.reply_received = Some((release.record.get(), written));
        }
        Ok(())
    }

    pub(super) fn handle_recall_keys(&mut self, queue: usize) {
        // The peer lends no key until it has the answer, so a repeated recall has no key to drop.
        if self.key_transfers.handle_recall(queue) {
            self.eager_receiver.forget_keys(queue);
            self.reads.forget_keys(|key_queue| key_queue == queue);
        }
    }

    /// Takes back all loans, and the keys of the `queues` that have brought the peer's `Reset`.
    pub(super) fn handle_reset(&mut self, queues: QueueSet, ops: &mut Operations<H>) {
        self.lender.handle_reset();
        for queue in queues {
            self.eager_sender.mark_returned(queue, ops);
        }
    }

    pub(super) fn handle_completion(
        &mut self,
        queue: usize,
        job: MrJob,
        result: WorkResult,
        ops: &mut Operations<H>,
    ) {
        match (job, result) {
            (MrJob::Transfer(index), _) => self.borrower.handle_completion(queue, index, result),
            // The queue is about to die, and `handle_queue_down` will clean up.
            (_, WorkResult::AccessError) => {}
            (MrJob::Loan(slot), _) => self.lender.handle_reclaimed(queue, slot),
            (MrJob::Key(handle), _) => {
                let handle = KeyHandle(handle);
                if let Some(op) = ops.get_mut(handle.op_index()) {
                    op.eager.on_key_reclaimed(handle.role());
                }
            }
            (MrJob::ReplyWrite(op_index), _) => {
                self.key_transfers.handle_completion(queue);
                if let Some(op) = ops.get_mut(op_index) {
                    op.eager.on_write_completed();
                }
            }
            (MrJob::BulkRead(position), WorkResult::Transferred(len)) => {
                self.key_transfers.handle_completion(queue);
                self.reads.handle_completion(position, len);
            }
            (MrJob::BulkRead(_), WorkResult::Reclaimed) => {}
        }
    }

    // Output to the queues.

    /// The queues for which `EagerSender::reclaim_returned` or [`Self::post_work`] has work.
    pub(super) fn pending_work(&self) -> QueueSet {
        self.borrower.pending_work()
            | self.reads.pending_work()
            | self.lender.pending_work()
            | self.eager_sender.pending_work()
    }

    /// Posts the registrations, invalidations and transfers that are due on a queue. If the device
    /// refuses some, the other parts still try theirs.
    pub(super) fn post_work<D: Device<H>>(
        &mut self,
        ops: &Operations<H>,
        dma: &mut DmaContext<'_, D>,
    ) -> PostResult {
        let find_memory = |kind, key| match kind {
            _ if self.is_closing => Err(Error::Ended),
            LoanKind::Region => self.regions.find(key).ok_or(Error::NoKey),
            LoanKind::Bulk => ops
                .in_stage(OpStage::AwaitingAck)
                .find(|op| op.record_offset() == Some(key))
                .map(|op| (op.payload.bulk().clone(), Access::READ))
                .ok_or(Error::NoKey),
        };
        let lent = self.lender.post_work(dma, find_memory);
        let transferred = self.borrower.post_work(dma);
        let read = self.reads.post_work(&mut self.key_transfers, dma);
        lent.and(transferred).and(read)
    }

    /// The queues for which [`Self::transmit`] has chunks. A `Release` on one of `lazy_queues` is
    /// not counted.
    pub(super) fn pending_chunks(&self, lazy_queues: QueueSet) -> QueueSet {
        self.lender.pending_chunks()
            | self.borrower.pending_chunks()
            | self.key_transfers.pending_chunks()
            | self.eager_sender.pending_chunks()
            | (self.eager_receiver.pending_chunks() - lazy_queues)
    }

    /// Sends the chunks that ask for, grant, recall and return loans, and those that release,
    /// recall and return keys.
    pub(super) fn transmit(&mut self, out: &mut ChunkWriter<'_, '_>) -> Option<()> {
        self.borrower.transmit(out)?;
        self.lender.transmit(out)?;
        self.eager_receiver.transmit(out)?;
        self.key_transfers.transmit(out)?;
        self.eager_sender.transmit(out)
    }

    // Failure and closing.

    /// Ends the regions, recalls all that this end has lent, and returns all that it has borrowed.
    pub(super) fn close(&mut self, ops: &mut Operations<H>) {
        self.is_closing = true;
        self.regions.clear();
        self.lender.recall_all();
        self.borrower.close();
        self.reads.forget_keys(|_| true);
        for op in ops.iter_mut() {
            self.eager_sender.recall_both(op);
        }
    }

    /// Whether no device can access any of the channel's memory. The answer is valid only once all
    /// operations have completed.
    pub(super) fn is_quiescent(&self, ops: &Operations<H>) -> bool {
        let mut completed = ops.in_stage(OpStage::Completed);
        self.key_transfers.is_quiescent()
            && completed.all(|op| op.eager.is_quiescent())
            && self.lender.is_quiescent()
            && self.borrower.is_quiescent()
    }

    /// The queues that keep [`Self::is_quiescent`] false.
    pub(super) fn busy_queues(&self, ops: &Operations<H>) -> QueueSet {
        let queues = self.key_transfers.busy_queues()
            | self.lender.busy_queues()
            | self.borrower.busy_queues();
        let completed = ops.in_stage(OpStage::Completed);
        completed.fold(queues, |queues, op| queues | op.eager.queues_in_use())
    }

    /// The queues on which the peer may have lent memory, by loan or by key.
    pub(super) fn borrowing_queues(&self) -> QueueSet {
        self.borrower.used_queues() | self.key_transfers.used_queues()
    }

    /// Forgets the loans, keys and transfers of a dead queue. `name` is the queue's name if the
    /// peer's end of the queue may still be alive.
    pub(super) fn handle_queue_down(
        &mut self,
        queue: usize,
        name: Option<u64>,
        ops: &mut Operations<H>,
    ) {
        self.lender.handle_queue_down(queue);
        self.borrower.handle_queue_down(queue, name);
        self.eager_sender.handle_queue_down(queue, ops);
        self.eager_receiver.forget_keys(queue);
        self.reads.handle_queue_down(queue);
        self.key_transfers.handle_queue_down(queue);
    }

    /// Counts a tick. The result wants another tick if an operation waits for a key or an eager
    /// write to end. [`Self::loans_need_ticks`] gives the other reasons.
    pub(super) fn tick(&mut self, ops: &mut Operations<H>) -> TickResult {
        let mut result = self.eager_sender.tick(ops);
        result.overdue = result.overdue | self.lender.tick() | self.borrower.tick();
        if self.is_closing {
            self.closing_ticks = self.closing_ticks.saturating_add(1);
        }
        if self.closing_ticks > PEER_RESPONSE_TICKS {
            result.overdue = result.overdue | self.reads.in_flight();
        }
        result
    }

    /// Whether a loan or a transfer may need a timeout.
    pub(super) fn loans_need_ticks(&self) -> bool {
        self.lender.is_recalling()
            || self.borrower.has_any_transfer()
            || self.borrower.awaited_down().is_some()
    }
}
