// SPDX-License-Identifier: GPL-2.0

//! The loans that the peer has asked this end for: of regions, and of the bulk data that it sends.
//!
//! The peer chooses what each slot holds. This end recalls a loan only when it needs the memory
//! back, and never to make room for another loan.

use super::loan::{LoanAddress, LoanKind};
use crate::proto::msg::device::{
    Access, DeviceRefusal, DmaContext, LocalRange, MrId, MrJob, QueueDevice, LOAN_SLOTS,
};
use crate::proto::msg::frame::{Borrow, FrameWriter, Lend, Recall};
use crate::proto::msg::set::{QueueSet, CHANNEL_QUEUES};
use crate::proto::msg::{require, Error, Host, Memory, Violation, PEER_RESPONSE_TICKS};

/// The state of the MR behind a slot.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum MrState {
    /// The slot has no MR.
    #[default]
    Free,
    /// The peer may use the MR.
    Lent(MrId),
    /// The peer has returned the loan, and the device has yet to be told to invalidate the MR.
    Returned(MrId),
    /// The device is invalidating the MR.
    Reclaiming,
}

/// The `Lend` chunk that refuses a `Borrow`.
fn failed_lend(slot: usize, error: Error) -> Lend {
    Lend {
        slot: slot as u8,
        status: error.code().into(),
        ..Lend::default()
    }
}

/// One slot, as the lender sees it.
#[derive(Clone, Copy, Default)]
struct LenderSlot {
    mr: MrState,
    /// The [`LoanAddress::key`] of the memory that the MR covers.
    key: u64,
    /// A `Borrow` that waits for the slot's old MR to be reclaimed, or for a new MR.
    pending_borrow: Option<LoanAddress>,
    /// The answer to a `Borrow`, until it has been sent.
    pending_lend: Option<Lend>,
    /// Ticks since the loan was recalled, if it has been.
    recall_ticks: Option<u8>,
    recall_due: bool,
}

impl LenderSlot {
    fn has_recall_chunk(&self) -> bool {
        self.recall_due && matches!(self.mr, MrState::Lent(_))
    }

    fn has_chunks(&self) -> bool {
        self.pending_lend.is_some() || self.has_recall_chunk()
    }

    fn has_work(&self) -> bool {
        match self.mr {
            MrState::Free => self.pending_borrow.is_some(),
            MrState::Returned(_) => true,
            MrState::Lent(_) | MrState::Reclaiming => false,
        }
    }

    /// Records that the peer no longer uses the loan. Returns false if nothing was lent.
    fn mark_returned(&mut self) -> bool {
        let MrState::Lent(mr) = self.mr else {
            return false;
        };
        self.mr = MrState::Returned(mr);
        true
    }

    fn recall(&mut self) {
        if self.mr != MrState::Free && self.recall_ticks.is_none() {
            self.recall_ticks = Some(0);
            self.recall_due = true;
        }
    }

    fn on_reclaimed(&mut self) {
        self.mr = MrState::Free;
        self.recall_ticks = None;
        self.recall_due = false;
    }

    /// Registers `memory` from `address` on for this free slot, whose number is `number`, and
    /// returns the answer for the peer. An error means that the device has to be asked again.
    fn lend<M: Memory, D: QueueDevice<M>>(
        &mut self,
        number: usize,
        address: LoanAddress,
        memory: &M,
        access: Access,
        dma: &mut DmaContext<'_, D>,
    ) -> Result<Lend, DeviceRefusal> {
        let left = memory.size().saturating_sub(address.offset);
        if left == 0 {
            return Ok(failed_lend(number, Error::Range));
        }
        let span = LocalRange {
            memory,
            offset: address.offset,
            len: left.min(M::LOAN_MAX),
        };
        // The client goes on using a region while it is lent, but does not touch bulk data.
        let is_shared = LoanKind::of_slot(number) == LoanKind::Region;
        let (mr, extent) = match dma.device.lend(span, access, is_shared, dma.priority) {
            Err(DeviceRefusal::Permanent) => return Ok(failed_lend(number, Error::Device)),
            result => result?,
        };
        self.mr = MrState::Lent(mr);
        self.key = address.key;
        Ok(Lend {
            addr: extent.addr.into(),
            rkey: extent.rkey.into(),
            len: extent.len.into(),
            size: memory.size().into(),
            slot: number as u8,
            access: access.0,
            status: 0.into(),
        })
    }
}

/// The lender's slots on one queue.
#[derive(Default)]
struct LenderSlots {
    slots: [LenderSlot; LOAN_SLOTS],
    /// No slot from this number on has ever been used, which shortens most searches.
    used: usize,
}

impl LenderSlots {
    fn used(&self) -> &[LenderSlot] {
        &self.slots[..self.used]
    }

    fn used_mut(&mut self) -> &mut [LenderSlot] {
        &mut self.slots[..self.used]
    }

    fn handle_borrow(&mut self, borrow: &Borrow) -> Result<(), Violation> {
        let number = borrow.slot.get() as usize;
        let slot = self.slots.get_mut(number);
        let slot = slot.ok_or(Violation("no such slot"))?;
        let is_answered = slot.pending_borrow.is_none() && slot.pending_lend.is_none();
        require(is_answered, "second request for one slot")?;
        // A `Borrow` also returns the slot's previous loan.
        slot.mark_returned();
        slot.pending_borrow = Some(LoanAddress {
            key: borrow.key.get(),
            offset: borrow.offset.get(),
        });
        self.used = self.used.max(number + 1);
        Ok(())
    }

    /// Returns false unless the peer has been sent a loan in that slot.
    fn handle_return(&mut self, number: u32) -> bool {
        let slot = self.slots.get_mut(number as usize);
        slot.is_some_and(|slot| slot.pending_lend.is_none() && slot.mark_returned())
    }

    fn handle_reset(&mut self) {
        for slot in self.used_mut() {
            slot.pending_borrow = None;
            slot.pending_lend = None;
            slot.mark_returned();
        }
    }

    fn is_lent(&self, kind: LoanKind, key: u64) -> bool {
        self.used().iter().enumerate().any(|(number, slot)| {
            LoanKind::of_slot(number) == kind && slot.mr != MrState::Free && slot.key == key
        })
    }

    fn recall(&mut self, kind: LoanKind, key: u64) {
        for (number, slot) in self.used_mut().iter_mut().enumerate() {
            if LoanKind::of_slot(number) == kind && slot.key == key {
                slot.recall();
            }
        }
    }

    /// Counts a tick. Returns whether the peer has kept a recalled loan for too long.
    fn tick(&mut self) -> bool {
        let mut is_overdue = false;
        for ticks in self
            .slots
            .iter_mut()
            .flat_map(|slot| &mut slot.recall_ticks)
        {
            *ticks = ticks.saturating_add(1);
            is_overdue |= *ticks > PEER_RESPONSE_TICKS;
        }
        is_overdue
    }

    fn transmit(&mut self, remote_id: u32, frame: &mut FrameWriter<'_>) -> Option<()> {
        for (number, slot) in (0u32..).zip(self.used_mut()) {
            if let Some(lend) = slot.pending_lend {
                frame.put(remote_id, &lend)?;
                slot.pending_lend = None;
            }
            if slot.has_recall_chunk() {
                let recall = Recall {
                    slot: number.into(),
                    ..Recall::default()
                };
                frame.put(remote_id, &recall)?;
                slot.recall_due = false;
            }
        }
        Some(())
    }

    fn post_work<M: Memory, D: QueueDevice<M>>(
        &mut self,
        dma: &mut DmaContext<'_, D>,
        find: impl Fn(LoanKind, u64) -> Result<(M, Access), Error>,
    ) -> Result<(), DeviceRefusal> {
        let mut result = Ok(());
        for (number, slot) in self.used_mut().iter_mut().enumerate() {
            if let MrState::Returned(mr) = slot.mr {
                slot.mr = MrState::Reclaiming;
                if dma.device.reclaim(mr, dma.token(MrJob::Loan(number as u8))) {
                    slot.on_reclaimed();
                }
            }
            let (MrState::Free, Some(address)) = (slot.mr, slot.pending_borrow) else {
                continue;
            };
            let answer = match find(LoanKind::of_slot(number), address.key) {
                Ok((memory, access)) => slot.lend(number, address, &memory, access, dma),
                Err(error) => Ok(failed_lend(number, error)),
            };
            match answer {
                Ok(lend) => {
                    slot.pending_borrow = None;
                    slot.pending_lend = Some(lend);
                }
                Err(refusal) => result = Err(refusal),
            }
        }
        result
    }
}

/// The lender's slots on all of a channel's queues.
pub(crate) struct Lender<H: Host> {
    /// Indexed by queue. It is empty while the bulk tables are not allocated.
    queues: H::Array<LenderSlots>,
    /// The queues on which the peer has borrowed. Only these are searched, and usually none is.
    used: QueueSet,
    pending_chunks: QueueSet,
    pending_work: QueueSet,
}

impl<H: Host> Default for Lender<H> {
    fn default() -> Self {
        Self {
            queues: Default::default(),
            used: QueueSet::NONE,
            pending_chunks: QueueSet::NONE,
            pending_work: QueueSet::NONE,
        }
    }
}

impl<H: Host> Lender<H> {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            queues: H::alloc_array(CHANNEL_QUEUES, LenderSlots::default)?,
            ..Self::default()
        })
    }

    /// Calls `change` on a queue's slots, and then updates what is pending on that queue. Returns
    /// `None` if the peer has not borrowed on the queue.
    fn update<R>(&mut self, queue: usize, change: impl FnOnce(&mut LenderSlots) -> R) -> Option<R> {
        let slots = self
            .queues
            .get_mut(queue)
            .filter(|_| self.used.contains(queue))?;
        let result = change(slots);
        let has_chunks = slots.used().iter().any(LenderSlot::has_chunks);
        let has_work = slots.used().iter().any(LenderSlot::has_work);
        self.pending_chunks.set(queue, has_chunks);
        self.pending_work.set(queue, has_work);
        Some(result)
    }

    fn update_all(&mut self, change: impl Fn(&mut LenderSlots)) {
        for queue in self.used {
            self.update(queue, &change);
        }
    }

    fn any_slot(&self, test: impl Fn(&LenderSlot) -> bool) -> bool {
        let mut queues = self.used.into_iter();
        queues.any(|queue| self.queues[queue].used().iter().any(&test))
    }

    /// Stores a `Borrow`, which [`Self::post_work`] will serve.
    ///
    /// A channel without bulk tables has nothing to lend, and no slot in which to keep its refusal.
    /// The refusal is then returned, for the queue to send.
    pub(crate) fn handle_borrow(
        &mut self,
        queue: usize,
        borrow: &Borrow,
    ) -> Result<Option<Lend>, Violation> {
        let number = borrow.slot.get() as usize;
        require(number < LOAN_SLOTS, "no such slot")?;
        self.used.set(queue, !self.queues.is_empty());
        match self.update(queue, |slots| slots.handle_borrow(borrow)) {
            Some(result) => result.map(|()| None),
            None => Ok(Some(failed_lend(number, Error::NoKey))),
        }
    }

    pub(crate) fn handle_return(&mut self, queue: usize, slot: u32) -> Result<(), Violation> {
        let was_lent = self.update(queue, |slots| slots.handle_return(slot));
        require(was_lent == Some(true), "return of what was not lent")
    }

    /// Takes all loans back, since a peer that has sent `Reset` uses none of them.
    pub(super) fn handle_reset(&mut self) {
        self.update_all(LenderSlots::handle_reset);
    }

    pub(super) fn handle_reclaimed(&mut self, queue: usize, slot: u8) {
        self.update(queue, |slots| {
            let slot = slots.slots.get_mut(usize::from(slot));
            slot.map(LenderSlot::on_reclaimed)
        });
    }

    /// Forgets the loans of a queue, whose MRs have been destroyed with it.
    pub(super) fn handle_queue_down(&mut self, queue: usize) {
        self.update(queue, core::mem::take);
        self.used.set(queue, false);
    }

    /// Whether the peer has borrowed on any queue that is still up.
    pub(super) fn is_used(&self) -> bool {
        !self.used.is_empty()
    }

    /// Whether an MR covers any of the region or bulk data that has this key.
    pub(crate) fn is_lent(&self, kind: LoanKind, key: u64) -> bool {
        let mut queues = self.used.into_iter();
        queues.any(|queue| self.queues[queue].is_lent(kind, key))
    }

    /// Asks the peer to return all loans of the region or bulk data that has this key.
    pub(crate) fn recall(&mut self, kind: LoanKind, key: u64) {
        self.update_all(|slots| slots.recall(kind, key));
    }

    pub(super) fn recall_all(&mut self) {
        self.update_all(|slots| slots.used_mut().iter_mut().for_each(LenderSlot::recall));
    }

    pub(super) fn is_recalling(&self) -> bool {
        self.any_slot(|slot| slot.recall_ticks.is_some())
    }

    /// Whether no slot has an MR.
    pub(super) fn is_quiescent(&self) -> bool {
        !self.any_slot(|slot| slot.mr != MrState::Free)
    }

    /// Whether nothing is lent, and no `Borrow` is unanswered.
    pub(super) fn is_idle(&self) -> bool {
        self.is_quiescent() && (self.pending_chunks | self.pending_work).is_empty()
    }

    /// Counts a tick. Returns the queues on which the peer has kept a recalled loan for too long.
    pub(super) fn tick(&mut self) -> QueueSet {
        let mut overdue = QueueSet::NONE;
        for queue in self.used {
            overdue.set(queue, self.queues[queue].tick());
        }
        overdue
    }

    /// The queues on which a `Lend` or a `Recall` has to be sent.
    pub(super) fn pending_chunks(&self) -> QueueSet {
        self.pending_chunks
    }

    pub(super) fn transmit(
        &mut self,
        queue: usize,
        remote_id: u32,
        frame: &mut FrameWriter<'_>,
    ) -> Option<()> {
        self.update(queue, |slots| slots.transmit(remote_id, frame))
            .unwrap_or(Some(()))
    }

    /// The queues on which an MR has to be registered or invalidated.
    pub(crate) fn pending_work(&self) -> QueueSet {
        self.pending_work
    }

    /// Reclaims the returned loans of a queue, and serves its `Borrow`s. `find` looks up the memory
    /// that a `Borrow` names.
    pub(super) fn post_work<D: QueueDevice<H::Memory>>(
        &mut self,
        dma: &mut DmaContext<'_, D>,
        find: impl Fn(LoanKind, u64) -> Result<(H::Memory, Access), Error>,
    ) -> Result<(), DeviceRefusal> {
        if !self.pending_work.contains(dma.queue) {
            return Ok(());
        }
        self.update(dma.queue, |slots| slots.post_work(dma, find))
            .unwrap_or(Ok(()))
    }
}
