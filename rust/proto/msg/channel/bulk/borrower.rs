// SPDX-License-Identifier: GPL-2.0

//! Access to the peer's memory by loans: reads and writes of its regions, and reads of the bulk
//! data that has not arrived eagerly.
//!
//! On each queue, a transfer borrows a part of the memory, moves the bytes in that loan, and goes
//! on to the next part. Loans of regions are kept, so that later reads and writes do not involve
//! the peer's CPU. While the head's bulk data is read, that of the next record is borrowed, which
//! hides the round trip.

use super::borrower_slots::BorrowerSlots;
use super::loan::{LoanAddress, LoanKind};
use super::transfer::{queues_for_read, stripe_len, Transfer};
use crate::proto::msg::channel::{operations::PendingOp, Inbound};
use crate::proto::msg::channel::{ChunkWriter, Device, PostResult, QueueAssignment};
use crate::proto::msg::device::{DmaContext, WorkResult, LOAN_SLOTS};
use crate::proto::msg::frame::Lend;
use crate::proto::msg::set::{QueueSet, CHANNEL_QUEUES};
use crate::proto::msg::{require, Error, Host, Memory as _, Violation};
use core::ops::{BitOr, Range};

/// A record after the head whose bulk data is borrowed in advance.
#[derive(Clone, Copy)]
struct NextBulkRecord {
    offset: u64,
    bulk_len: u32,
}

/// A channel's borrowed memory, and at most one transfer of each [`LoanKind`].
///
/// [`Self::plan`] works out what each queue has to send or post next. Call it after any change that
/// can affect that.
pub(crate) struct Borrower<H: Host> {
    /// Indexed by queue. It is empty while the bulk tables are not allocated.
    slots: H::Array<BorrowerSlots>,
    /// Indexed by [`LoanKind`]. It is empty while the bulk tables are not allocated.
    transfers: H::Array<Option<Transfer<H::Memory>>>,
    /// Whether `transfers` holds any transfer, so that the data path need not look.
    has_transfer: bool,
    next_record: Option<NextBulkRecord>,
    route: QueueAssignment,
    /// The queues on which this end has borrowed.
    used: QueueSet,
    pending_chunks: QueueSet,
    pending_work: QueueSet,
    /// The name of a queue that died with a write in flight. No region is accessed until the peer's
    /// `Down` for that queue arrives, since the old write could otherwise land after a new one.
    awaited_down: Option<u64>,
}

impl_default!(Borrower<H>: slots, transfers, has_transfer, next_record, route, used, pending_chunks,
    pending_work, awaited_down);

impl<H: Host> Borrower<H> {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            slots: H::alloc_array(CHANNEL_QUEUES, BorrowerSlots::default)?,
            transfers: H::alloc_array(LoanKind::ALL.len(), || None)?,
            ..Self::default()
        })
    }

    fn transfer(&self, kind: LoanKind) -> Option<&Transfer<H::Memory>> {
        self.transfers.get(kind as usize)?.as_ref()
    }

    fn transfer_mut(&mut self, kind: LoanKind) -> Option<&mut Transfer<H::Memory>> {
        self.transfers.get_mut(kind as usize)?.as_mut()
    }

    fn set_transfer(&mut self, kind: LoanKind, transfer: Option<Transfer<H::Memory>>) {
        if let Some(element) = self.transfers.get_mut(kind as usize) {
            *element = transfer;
        }
        self.has_transfer = self.transfers.iter().any(Option::is_some);
    }

    pub(crate) fn has_any_transfer(&self) -> bool {
        self.has_transfer
    }

    pub(crate) fn has_transfer(&self, kind: LoanKind) -> bool {
        self.transfer(kind).is_some()
    }

    /// The result of a transfer, if there is one that has ended and is quiescent.
    pub(crate) fn result(&self, kind: LoanKind) -> Option<Result<(), Error>> {
        let transfer = self.transfer(kind);
        transfer.filter(|transfer| transfer.is_quiescent())?.result
    }

    /// The index of the read or write operation that has the region transfer.
    pub(crate) fn region_op(&self) -> Option<u16> {
        self.transfer(LoanKind::Region)?.op_index
    }

    /// Whether any piece of this read or write operation has been posted.
    pub(crate) fn has_started(&self, op_index: u16) -> bool {
        self.transfer(LoanKind::Region)
            .is_some_and(|transfer| transfer.op_index == Some(op_index) && transfer.has_started)
    }

    pub(crate) fn is_writing(&self) -> bool {
        self.transfer(LoanKind::Region)
            .is_some_and(Transfer::is_write)
    }

    /// Whether a transfer uses the memory of this operation.
    pub(super) fn uses_op(&self, op_index: u16) -> bool {
        let mut transfers = self.transfers.iter().flatten();
        self.has_transfer && transfers.any(|transfer| transfer.op_index == Some(op_index))
    }

    /// Whether no device accesses any memory for a transfer.
    pub(super) fn is_quiescent(&self) -> bool {
        self.transfers.iter().flatten().all(Transfer::is_quiescent)
    }

    /// The queues on which a piece of a transfer is in flight.
    pub(super) fn busy_queues(&self) -> QueueSet {
        let transfers = self.transfers.iter().flatten();
        transfers.fold(QueueSet::NONE, |queues, transfer| {
            queues | transfer.in_flight
        })
    }

    /// Whether there is no transfer, no loan and no `Down` to wait for.
    pub(super) fn is_idle(&self) -> bool {
        let has_no_loans = |queue: usize| self.slots[queue].is_empty();
        !self.has_transfer && self.awaited_down.is_none() && self.used.into_iter().all(has_no_loans)
    }

    /// The queues on which the peer may have lent something.
    pub(super) fn used_queues(&self) -> QueueSet {
        self.used
    }

    pub(crate) fn set_route(&mut self, route: QueueAssignment) {
        self.route = route;
        self.plan();
    }

    /// Starts the transfer for a read or write operation.
    pub(crate) fn start_region_transfer(&mut self, op: &PendingOp<H>) {
        self.set_transfer(LoanKind::Region, Some(Transfer::of_region(op)));
        self.plan();
    }

    /// Starts to read `range` of the bulk data of the record at `record` into `memory`. If the
    /// record is a reply, `op_index` is its request.
    pub(crate) fn start_bulk_transfer(
        &mut self,
        op_index: Option<u16>,
        memory: H::Memory,
        record: u64,
        range: Range<u32>,
    ) {
        let transfer = Transfer::of_bulk(memory, record, range, op_index);
        self.set_transfer(LoanKind::Bulk, Some(transfer));
        self.next_record = None;
        self.plan();
    }

    /// While the head's bulk data is read by loan, borrows that of the next record that has some.
    /// `has_keys` says whether the peer sends eager keys, which make most such loans unnecessary.
    pub(super) fn borrow_ahead(&mut self, inbound: &Inbound<H>, has_keys: bool) {
        if self.next_record.is_some() || !self.has_transfer(LoanKind::Bulk) {
            return;
        }
        if let Some((offset, bulk_len)) = inbound.next_bulk_record() {
            if !has_keys || bulk_len > H::Memory::LOAN_MAX {
                self.next_record = Some(NextBulkRecord { offset, bulk_len });
                self.plan();
            }
        }
    }

    /// Ends the transfer and the loans for the record at `record`, which has been taken or skipped.
    pub(super) fn on_record_consumed(&mut self, record: u64) {
        if self.has_transfer || self.next_record.is_some() {
            self.next_record.take_if(|next| next.offset <= record);
            self.remove_transfer(LoanKind::Bulk);
        }
    }

    /// Forgets a transfer that has ended.
    pub(crate) fn remove_transfer(&mut self, kind: LoanKind) {
        self.set_transfer(kind, None);
        // Loans of bulk data can be returned now, whereas loans of regions are kept.
        if kind == LoanKind::Bulk {
            self.plan();
        }
    }

    /// Makes a transfer end with [`Error::Cancelled`] as soon as its pieces in flight have ended.
    fn cancel(&mut self, kind: LoanKind) {
        if let Some(transfer) = self.transfer_mut(kind) {
            transfer.result = Some(Err(Error::Cancelled));
            self.plan();
        }
    }

    /// Cancels the transfers that use the memory of this operation.
    pub(super) fn cancel_op(&mut self, op_index: u16) {
        for kind in LoanKind::ALL {
            if self.transfer(kind).and_then(|transfer| transfer.op_index) == Some(op_index) {
                self.cancel(kind);
            }
        }
    }

    /// Stops reading bulk data, and returns all loans.
    pub(super) fn close(&mut self) {
        self.next_record = None;
        self.plan();
        self.cancel(LoanKind::Bulk);
        self.return_all();
    }

    /// Marks every loan to be returned as soon as no piece uses it.
    pub(crate) fn return_all(&mut self) {
        for queue in self.used {
            self.slots[queue].mark_recalled(0..LOAN_SLOTS);
        }
        self.plan();
    }

    pub(crate) fn handle_lend(&mut self, queue: usize, lend: &Lend) -> Result<(), Violation> {
        let slots = self.slots.get_mut(queue);
        let slots = slots.ok_or(Violation("loan that was not asked for"))?;
        if let Some((refused, error)) = slots.handle_lend(lend)? {
            if let Some(transfer) = self.transfer_mut(LoanKind::of_slot(lend.slot.into())) {
                transfer.handle_refused_loan(queue, refused, error);
            }
        }
        self.plan();
        Ok(())
    }

    pub(crate) fn handle_recall(&mut self, queue: usize, slot: u32) -> Result<(), Violation> {
        let slot = slot as usize;
        require(slot < LOAN_SLOTS, "no such slot")?;
        if self.used.contains(queue) {
            self.slots[queue].mark_recalled(slot..slot + 1);
        }
        self.plan();
        Ok(())
    }

    /// Handles the end of a piece. `transfer` is the index that its `MrJob::Transfer` carries.
    pub(super) fn handle_completion(&mut self, queue: usize, transfer: u8, result: WorkResult) {
        if let Some(Some(transfer)) = self.transfers.get_mut(usize::from(transfer)) {
            transfer.handle_completion(queue, result);
            self.plan();
        }
    }

    /// Forgets the loans of a dead queue. `name` is the queue's name if the peer's end of the queue
    /// may still be alive, and so may still accept a write.
    pub(super) fn handle_queue_down(&mut self, queue: usize, name: Option<u64>) {
        if !self.used.contains(queue) {
            return;
        }
        self.slots[queue] = BorrowerSlots::default();
        for transfer in self.transfers.iter_mut().flatten() {
            let was_writing = transfer.handle_queue_down(queue);
            if was_writing && name.is_some() {
                transfer.has_stale_write = true;
                self.awaited_down = name;
            }
        }
        self.plan();
        self.used.set(queue, false);
    }

    pub(crate) fn awaited_down(&self) -> Option<u64> {
        self.awaited_down
    }

    /// Stops waiting for [`Self::awaited_down`], because it has arrived or the peer is lost.
    pub(crate) fn stop_awaiting_down(&mut self) {
        self.awaited_down = None;
        for transfer in self.transfers.iter_mut().flatten() {
            transfer.has_stale_write = false;
        }
        self.plan();
    }

    /// Counts a tick. Returns the queues on which a piece has stayed in flight for too long after
    /// its transfer failed or was cancelled.
    pub(super) fn tick(&mut self) -> QueueSet {
        let overdue = self.transfers.iter_mut().flatten().map(Transfer::tick);
        overdue.fold(QueueSet::NONE, BitOr::bitor)
    }

    /// Decides which pieces to post, which loans to ask for and which to return.
    fn plan(&mut self) {
        self.pending_work = QueueSet::NONE;
        for kind in LoanKind::ALL {
            self.plan_transfer(kind);
            self.plan_returns(kind);
        }
        self.plan_borrow_ahead();
        self.pending_chunks = self.used.filter(|queue| self.slots[queue].has_chunks());
    }

    fn plan_transfer(&mut self, kind: LoanKind) {
        let Some(Some(transfer)) = self.transfers.get_mut(kind as usize) else {
            return;
        };
        let may_proceed = kind == LoanKind::Bulk || self.awaited_down.is_none();
        if may_proceed {
            transfer.assign_stripes(&self.route);
        }
        self.used = self.used | (transfer.assigned & self.route.running);
        transfer.discard_ready_pieces(self.used);
        if may_proceed {
            transfer.prepare_pieces(self.route.running, &mut self.slots);
        }
        self.pending_work = self.pending_work | transfer.ready;
    }

    fn plan_returns(&mut self, kind: LoanKind) {
        let transfer = self.transfers.get(kind as usize).and_then(Option::as_ref);
        let finished = transfer.filter(|transfer| transfer.result == Some(Ok(())));
        let finished_record = finished.map(|transfer| transfer.remote.key);
        let next_record = self.next_record.map(|next| next.offset);
        for queue in self.used {
            // On the home queue, the loan of a finished read is kept until its record is taken, so
            // that the `Return` shares a frame with the record's `Ack`.
            let is_home = self.route.home.contains(queue);
            let kept = if is_home { finished_record } else { None };
            let piece = transfer.and_then(|transfer| transfer.stripes[queue].piece);
            self.slots[queue].return_unneeded(kind, piece, [kept, next_record]);
        }
    }

    /// Borrows the next record's bulk data on each queue, from where that queue's stripe is likely
    /// to start.
    fn plan_borrow_ahead(&mut self) {
        let Some(next) = self.next_record else {
            return;
        };
        let queues = queues_for_read::<H::Memory>(&self.route, next.bulk_len) & self.route.running;
        let stripe_len = stripe_len::<H::Memory>(next.bulk_len, queues.len());
        let starts = (0..next.bulk_len).step_by(stripe_len as usize);
        for (queue, offset) in queues.into_iter().zip(starts) {
            self.used.set(queue, true);
            let key = next.offset;
            self.slots[queue].borrow_ahead(LoanAddress { key, offset });
        }
    }

    /// The queues on which a `Borrow` or a `Return` has to be sent.
    pub(super) fn pending_chunks(&self) -> QueueSet {
        self.pending_chunks
    }

    pub(super) fn transmit(&mut self, out: &mut ChunkWriter<'_, '_>) -> Option<()> {
        if self.pending_chunks.contains(out.queue) {
            self.slots[out.queue].transmit(out)?;
            self.pending_chunks.set(out.queue, false);
        }
        Some(())
    }

    /// The queues on which a piece is ready to be posted.
    pub(super) fn pending_work(&self) -> QueueSet {
        self.pending_work
    }

    pub(super) fn post_work<D: Device<H>>(&mut self, dma: &mut DmaContext<'_, D>) -> PostResult {
        if !self.pending_work.contains(dma.queue) {
            return Ok(());
        }
        let mut result = Ok(());
        for transfer in self.transfers.iter_mut().flatten() {
            result = transfer.post(dma).and(result);
        }
        self.plan();
        result
    }
}
