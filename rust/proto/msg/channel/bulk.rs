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

pub(super) use loan::LoanKind;

use self::borrower::Borrower;
use self::eager_receiver::EagerReceiver;
use self::eager_sender::{transmit_copy, write_reply, EagerSender};
use self::lender::Lender;
use self::peer_keys::KeyTransfers;
use self::reads::BulkReads;
use self::regions::Regions;
use super::config::ChannelConfig;
use super::events::IncomingMessage;
use super::operations::{KeyHandle, KeyRole, OpKind, OpStage, Operations, PendingOp};
use super::stream::Inbound;
use crate::proto::msg::device::{
    Access, DeviceRefusal, DmaContext, MrJob, QueueDevice, WorkResult,
};
use crate::proto::msg::frame::{Bulk as BulkChunk, FrameWriter, Key, Release};
use crate::proto::msg::set::QueueSet;
use crate::proto::msg::{Buffer as _, Error, Host, Memory, Operation as _};
use crate::proto::msg::{Violation, PEER_RESPONSE_TICKS};
use core::mem::swap;

/// The parts of [`BulkData`] that own allocated memory, on their way to or from a channel.
///
/// An elastic channel has them only while it uses bulk data or regions. At other times it has
/// [`Self::unallocated`], which has no room for anything and drops all eager data.
pub(super) struct BulkTables<H: Host> {
    regions: Regions<H>,
    lender: Lender<H>,
    borrower: Borrower<H>,
    eager_receiver: EagerReceiver<H>,
    reads: BulkReads<H>,
}

impl<H: Host> BulkTables<H> {
    pub(super) fn new(config: &ChannelConfig) -> Result<Self, Error> {
        let copy_capacity = config.takes_bulk.then_some(config.window);
        let buffer_limit = if config.pipeline { config.depth } else { 1 };
        Ok(Self {
            regions: Regions::new()?,
            lender: Lender::new()?,
            borrower: Borrower::new()?,
            eager_receiver: EagerReceiver::new(config.depth, copy_capacity)?,
            reads: BulkReads::new(buffer_limit as u16)?,
        })
    }

    pub(super) fn unallocated() -> Self {
        Self {
            regions: Regions::default(),
            lender: Lender::default(),
            borrower: Borrower::default(),
            eager_receiver: EagerReceiver::default(),
            reads: BulkReads::default(),
        }
    }
}

/// Why what precedes a record could not all be sent.
pub(super) enum EagerError {
    FrameFull,
    Device(DeviceRefusal),
}

/// The group of a channel's parts that handle bulk data and regions.
///
/// Its methods are those that involve several of the parts. The channel calls the first four parts
/// directly for the rest.
pub(super) struct BulkData<H: Host> {
    pub(super) regions: Regions<H>,
    pub(super) lender: Lender<H>,
    pub(super) borrower: Borrower<H>,
    pub(super) reads: BulkReads<H>,
    eager_sender: EagerSender,
    eager_receiver: EagerReceiver<H>,
    key_transfers: KeyTransfers,
    /// Both nodes have the feature `KEYS`.
    has_keys: bool,
    /// Ticks since the channel started to close, for the timeout of bulk reads.
    closing_ticks: u8,
}

impl<H: Host> BulkData<H> {
    /// Returns the group with its tables not allocated.
    pub(super) fn new() -> Self {
        Self {
            regions: Regions::default(),
            lender: Lender::default(),
            borrower: Borrower::default(),
            reads: BulkReads::default(),
            eager_sender: EagerSender::default(),
            eager_receiver: EagerReceiver::default(),
            key_transfers: KeyTransfers::default(),
            has_keys: false,
            closing_ticks: 0,
        }
    }

    pub(super) fn has_keys(&self) -> bool {
        self.has_keys
    }

    pub(super) fn set_has_keys(&mut self, has_keys: bool) {
        self.has_keys = has_keys;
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

    /// Swaps the tables for `tables`, and returns whether it has. Allocated tables are given up
    /// only for unallocated ones, and only while the channel has no use for them.
    pub(super) fn swap_tables(&mut self, tables: &mut BulkTables<H>, has_operations: bool) -> bool {
        if self.has_tables() && (tables.regions.is_allocated() || has_operations || !self.is_idle())
        {
            return false;
        }
        swap(&mut self.regions, &mut tables.regions);
        swap(&mut self.lender, &mut tables.lender);
        swap(&mut self.borrower, &mut tables.borrower);
        swap(&mut self.eager_receiver, &mut tables.eager_receiver);
        swap(&mut self.reads, &mut tables.reads);
        true
    }

    // Sending an operation's bulk data.

    /// Decides how the bulk data of a new record travels. Returns whether anything may have to be
    /// sent ahead of the record.
    pub(super) fn plan_eager(&mut self, op: &mut PendingOp<H::Op>, window: u32) -> bool {
        self.has_keys && self.eager_sender.plan(op, window)
    }

    /// Whether this operation is a reply that is to be written to the requester's key.
    pub(super) fn writes_by_key(&self, op: &PendingOp<H::Op>) -> bool {
        op.kind() == OpKind::Reply && self.eager_receiver.reply_key(op.request_id()).is_some()
    }

    /// Sends what precedes an operation's record. After an error, another call goes on from there.
    pub(super) fn transmit_eager<D: QueueDevice<H::Memory>>(
        &mut self,
        op_index: u16,
        op: &mut PendingOp<H::Op>,
        remote_id: u32,
        dma: &mut DmaContext<'_, D>,
        frame: &mut FrameWriter<'_>,
    ) -> Result<(), EagerError> {
        if op.eager.is_copied() {
            transmit_copy(op, remote_id, frame).ok_or(EagerError::FrameFull)?;
        }
        if op.kind() != OpKind::Reply {
            let sent = self
                .eager_sender
                .transmit_keys(op_index, op, remote_id, dma, frame);
            return sent.ok_or(EagerError::FrameFull);
        }
        let Some(key) = self.eager_receiver.reply_key(op.request_id()) else {
            return Ok(());
        };
        // A key that came on another queue cannot be used here. The peer will recall it.
        if key.queue() == dma.queue {
            write_reply(op_index, op, &key, &mut self.key_transfers, dma)
                .map_err(EagerError::Device)?;
            // A frame can invalidate only one key. Waiting for the next frame saves the peer a work
            // request and an interrupt for this key.
            if frame.invalidate.is_some() {
                return Err(EagerError::FrameFull);
            }
            let record = op.record_offset().unwrap_or(0);
            key.transmit_release(remote_id, record, op.eager.bytes_sent(), frame)
                .ok_or(EagerError::FrameFull)?;
        }
        self.eager_receiver.set_reply_key(op.request_id(), None);
        Ok(())
    }

    pub(super) fn on_request_acknowledged(&mut self, op: &mut PendingOp<H::Op>) {
        self.eager_sender.uncharge_copy(op);
    }

    /// Starts to get the memory of a completed operation back from the peer and the devices.
    /// Returns whether that may take time, in which case the channel needs ticks for the timeout.
    pub(super) fn on_op_completed(&mut self, op_index: u16, op: &mut PendingOp<H::Op>) -> bool {
        self.eager_sender.uncharge_copy(op);
        if op.eager.is_quiescent() && !self.lender.is_used() && !self.borrower.has_any_transfer() {
            return false;
        }
        self.eager_sender.recall_both(op);
        if let Some(record) = op.record_offset() {
            self.lender.recall(LoanKind::Bulk, record);
        }
        self.borrower.cancel_op(op_index);
        true
    }

    /// Whether a loan, a key or a transfer still covers any memory of an operation.
    pub(super) fn uses_op(&self, op_index: u16, op: &PendingOp<H::Op>) -> bool {
        let is_lent = |record| self.lender.is_lent(LoanKind::Bulk, record);
        op.record_offset().is_some_and(is_lent)
            || !op.eager.is_quiescent()
            || self.borrower.uses_op(op_index)
    }

    // Receiving a record's bulk data.

    /// Takes the client's buffer for the record at `record`, and moves any eager data into it
    /// unless the channel is no longer open.
    pub(super) fn add_buffer(
        &mut self,
        record: u64,
        message: IncomingMessage,
        buffer: H::Buffer,
        is_open: bool,
    ) {
        let (filled, key) = if is_open {
            self.eager_receiver
                .take(record, message.bulk_len, buffer.memory())
        } else {
            (0, None)
        };
        self.reads.push(record, message, buffer, filled, key);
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
        matches!(
            self.borrower.result(LoanKind::Bulk),
            None | Some(Err(Error::Ended))
        )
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
        if !self.borrower.can_borrow_ahead() {
            return;
        }
        if let Some((record, bulk_len)) = inbound.next_bulk_record() {
            let expects_key = self.has_keys && bulk_len <= H::Memory::LOAN_MAX;
            if !expects_key {
                self.borrower.borrow_ahead(record, bulk_len);
            }
        }
    }

    /// Recalls the key of a request's reply buffer, so that the reply can be read into the buffer.
    /// Returns false if the buffer has no key and so is ready.
    pub(super) fn recall_reply_key(&mut self, op: &PendingOp<H::Op>) -> bool {
        self.eager_sender.recall(op, KeyRole::Reply);
        op.eager.has_key(KeyRole::Reply)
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
    pub(super) fn handle_bulk(
        &mut self,
        chunk: &BulkChunk,
        bytes: &[u8],
        operations: &mut Operations<H>,
    ) {
        if chunk.request == 0 {
            return self.eager_receiver.store_bulk(chunk, bytes);
        }
        let index = operations
            .find_request(chunk.request.get())
            .map(|(index, _)| index);
        // The CPU must not write to a buffer that an RDMA READ is filling.
        let index = index.filter(|&index| !self.borrower.uses_op(index));
        if let Some(op) = index.and_then(|index| operations.get_mut(index)) {
            let buffer = op.payload.reply_bulk();
            op.eager
                .store_reply_bulk(buffer, chunk.record.get(), chunk.offset.get(), bytes);
        }
    }

    pub(super) fn handle_release<D: QueueDevice<H::Memory>>(
        &mut self,
        release: &Release,
        operations: &mut Operations<H>,
        dma: &mut DmaContext<'_, D>,
    ) -> Result<(), Violation> {
        let handle = KeyHandle(release.handle.get() as u16);
        let op = operations
            .get_mut(handle.op_index())
            .filter(|op| {
                op.eager
                    .is_lent(handle.role(), dma.queue, release.rkey.get())
            })
            .ok_or(Violation("release of what was not lent"))?;
        op.eager.reclaim(handle, dma);
        if handle.role() == KeyRole::Reply {
            let written = release.written.get().min(op.payload.reply_bulk().size());
            op.eager.on_reply_written(release.record.get(), written);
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

    pub(super) fn handle_return_keys(
        &mut self,
        queue: usize,
        operations: &mut Operations<H>,
    ) -> Result<(), Violation> {
        self.eager_sender.handle_return_keys(queue, operations)
    }

    /// Takes back all loans, and the keys of the `queues` that have brought the peer's `Reset`.
    pub(super) fn handle_reset(&mut self, queues: QueueSet, operations: &mut Operations<H>) {
        self.lender.handle_reset();
        for queue in queues {
            self.eager_sender.mark_returned(queue, operations);
        }
    }

    pub(super) fn handle_completion(
        &mut self,
        queue: usize,
        job: MrJob,
        done: WorkResult,
        operations: &mut Operations<H>,
    ) {
        match (job, done) {
            (MrJob::Transfer(index), _) => self.borrower.handle_completion(queue, index, done),
            // The queue is about to die, and `handle_queue_down` will clean up.
            (_, WorkResult::AccessError) => {}
            (MrJob::Loan(slot), _) => self.lender.handle_reclaimed(queue, slot),
            (MrJob::Key(handle), _) => {
                let handle = KeyHandle(handle);
                if let Some(op) = operations.get_mut(handle.op_index()) {
                    op.eager.on_key_reclaimed(handle.role());
                }
            }
            (MrJob::ReplyWrite(op_index), _) => {
                self.key_transfers.handle_completion(queue);
                if let Some(op) = operations.get_mut(op_index) {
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

    /// The queues for which [`Self::reclaim_keys`] or [`Self::post_work`] has something to do.
    pub(super) fn pending_work(&self) -> QueueSet {
        self.borrower.pending_work()
            | self.reads.pending_work()
            | self.lender.pending_work()
            | self.eager_sender.pending_work()
    }

    /// Tells a queue's device to invalidate the returned keys. Returns whether that was due.
    pub(super) fn reclaim_keys<D: QueueDevice<H::Memory>>(
        &mut self,
        operations: &mut Operations<H>,
        dma: &mut DmaContext<'_, D>,
    ) -> bool {
        self.eager_sender.reclaim_returned(operations, dma)
    }

    /// Posts the registrations, invalidations and transfers that are due on a queue. If the device
    /// refuses some, the other parts still try theirs.
    pub(super) fn post_work<D: QueueDevice<H::Memory>>(
        &mut self,
        operations: &Operations<H>,
        is_open: bool,
        dma: &mut DmaContext<'_, D>,
    ) -> Result<(), DeviceRefusal> {
        let find_memory = |kind, key| match kind {
            _ if !is_open => Err(Error::Ended),
            LoanKind::Region => self.regions.find(key).ok_or(Error::NoKey),
            LoanKind::Bulk => operations
                .in_stage(OpStage::AwaitingAck)
                .find(|(_, op)| op.record_offset() == Some(key))
                .map(|(_, op)| (op.payload.bulk().clone(), Access::READ))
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
    pub(super) fn transmit(
        &mut self,
        queue: usize,
        remote_id: u32,
        frame: &mut FrameWriter<'_>,
    ) -> Option<()> {
        self.borrower.transmit(queue, remote_id, frame)?;
        self.lender.transmit(queue, remote_id, frame)?;
        self.eager_receiver.transmit(queue, remote_id, frame)?;
        self.key_transfers.transmit(queue, remote_id, frame)?;
        self.eager_sender.transmit_recall(queue, remote_id, frame)
    }

    // Failure and closing.

    /// Ends the regions, recalls all that this end has lent, and returns all that it has borrowed.
    pub(super) fn close(&mut self, operations: &mut Operations<H>) {
        self.regions.clear();
        self.lender.recall_all();
        self.borrower.close();
        self.reads.forget_keys(|_| true);
        for (_, op) in operations.iter_mut() {
            self.eager_sender.recall_both(op);
        }
    }

    /// Whether no device can access any of the channel's memory. The answer is valid only once all
    /// operations have completed.
    pub(super) fn is_quiescent(&self, operations: &Operations<H>) -> bool {
        let mut completed = operations.in_stage(OpStage::Completed);
        self.key_transfers.is_quiescent()
            && completed.all(|(_, op)| op.eager.is_quiescent())
            && self.lender.is_quiescent()
            && self.borrower.is_quiescent()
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
        operations: &mut Operations<H>,
    ) {
        self.lender.handle_queue_down(queue);
        self.borrower.handle_queue_down(queue, name);
        self.eager_sender.handle_queue_down(queue, operations);
        self.eager_receiver.forget_keys(queue);
        self.reads.handle_queue_down(queue);
        self.key_transfers.handle_queue_down(queue);
    }

    /// Counts a tick. Returns whether an operation waits for a key or an eager write to end, and
    /// the queues that have held memory for too long and have to be destroyed to get it back.
    pub(super) fn tick(
        &mut self,
        operations: &mut Operations<H>,
        is_closing: bool,
    ) -> (bool, QueueSet) {
        let (awaits_keys, mut overdue) = self.eager_sender.tick(operations);
        overdue = overdue | self.lender.tick() | self.borrower.tick();
        if is_closing {
            self.closing_ticks = self.closing_ticks.saturating_add(1);
            overdue = overdue
                | self
                    .reads
                    .in_flight()
                    .only_if(self.closing_ticks > PEER_RESPONSE_TICKS);
        }
        (awaits_keys, overdue)
    }

    /// Whether a loan or a transfer may need a timeout.
    pub(super) fn loans_need_ticks(&self) -> bool {
        self.lender.is_recalling()
            || self.borrower.has_any_transfer()
            || self.borrower.awaited_down().is_some()
    }
}
