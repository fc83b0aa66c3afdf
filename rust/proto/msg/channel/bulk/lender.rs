// SPDX-License-Identifier: GPL-2.0

//! The loans that the peer has asked this end for: of regions, and of the bulk data that it sends.
//!
//! The peer chooses what each slot holds. This end recalls a loan only when it needs the memory
//! back, and never to make room for another loan.

use super::loan::{LoanAddress, LoanKind};
use crate::proto::msg::channel::{ChunkWriter, Device, PostResult};
use crate::proto::msg::device::{
    Access, DeviceRefusal, DmaContext, LocalRange, MrId, MrJob, QueueDevice, LOAN_SLOTS,
};
use crate::proto::msg::frame::{Borrow, Lend, Recall};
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
    fn has_mr(&self) -> bool {
        self.mr != MrState::Free
    }

    fn has_recall_chunk(&self) -> bool {
        self.recall_due && matches!(self.mr, MrState::Lent(_))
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
        if self.has_mr() && self.recall_ticks.is_none() {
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
        let local = LocalRange {
            memory,
            offset: address.offset,
            len: left.min(M::LOAN_MAX),
        };
        // The client goes on using a region while it is lent, but does not touch bulk data.
        let is_shared = LoanKind::of_slot(number) == LoanKind::Region;
        let (mr, range) = match dma.device.lend(local, access, is_shared, dma.priority) {
            Err(DeviceRefusal::Permanent) => return Ok(failed_lend(number, Error::Device)),
            result => result?,
        };
        self.mr = MrState::Lent(mr);
        self.key = address.key;
        Ok(Lend {
            addr: range.addr.into(),
            rkey: range.rkey.into(),
            len: range.len.into(),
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

/// The lender's slots on all of a channel's queues.
pub(crate) struct Lender<H: Host> {
    /// Indexed by queue. It is empty while the bulk tables are not allocated.
    queues: H::Array<LenderSlots>,
    /// The queues on which the peer has borrowed. Only these are searched, and usually none is.
    used: QueueSet,
    pending_chunks: QueueSet,
    pending_work: QueueSet,
}

impl_default!(Lender<H>: queues, used, pending_chunks, pending_work);

impl<H: Host> Lender<H> {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            queues: H::alloc_array(CHANNEL_QUEUES, LenderSlots::default)?,
            ..Self::default()
        })
    }

    /// The slots on a queue, up to the last that has been used.
    fn slots(&mut self, queue: usize) -> &mut [LenderSlot] {
        let slots = self.queues.get_mut(queue);
        slots.map_or(&mut [], |slots| &mut slots.slots[..slots.used])
    }

    /// Call after any change to a queue's slots.
    fn update_pending(&mut self, queue: usize) {
        let slots = self.slots(queue);
        let has_chunk = |slot: &LenderSlot| slot.pending_lend.is_some() || slot.has_recall_chunk();
        let has_chunks = slots.iter().any(has_chunk);
        let has_work = slots.iter().any(LenderSlot::has_work);
        self.pending_chunks.set(queue, has_chunks);
        self.pending_work.set(queue, has_work);
    }

    /// Calls `change` on the used slots of all queues.
    fn update_all(&mut self, change: impl Fn(LoanKind, &mut LenderSlot)) {
        for queue in self.used {
            for (number, slot) in self.slots(queue).iter_mut().enumerate() {
                change(LoanKind::of_slot(number), slot);
            }
            self.update_pending(queue);
        }
    }

    fn any_slot(&self, test: impl Fn(LoanKind, &LenderSlot) -> bool) -> bool {
        self.used.into_iter().any(|queue| {
            let LenderSlots { slots, used } = &self.queues[queue];
            let mut slots = slots[..*used].iter().enumerate();
            slots.any(|(number, slot)| test(LoanKind::of_slot(number), slot))
        })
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
        let Some(slots) = self.queues.get_mut(queue) else {
            return Ok(Some(failed_lend(number, Error::NoKey)));
        };
        self.used.set(queue, true);
        let slot = slots.slots.get_mut(number);
        let slot = slot.ok_or(Violation("no such slot"))?;
        let is_answered = slot.pending_borrow.is_none() && slot.pending_lend.is_none();
        require(is_answered, "second request for one slot")?;
        // A `Borrow` also returns the slot's previous loan.
        slot.mark_returned();
        slot.pending_borrow = Some(LoanAddress {
            key: borrow.key.get(),
            offset: borrow.offset.get(),
        });
        slots.used = slots.used.max(number + 1);
        self.update_pending(queue);
        Ok(None)
    }

    pub(crate) fn handle_return(&mut self, queue: usize, number: u32) -> Result<(), Violation> {
        let slot = self.slots(queue).get_mut(number as usize);
        // The peer cannot return a loan whose `Lend` has not been sent.
        let was_lent = slot.is_some_and(|slot| slot.pending_lend.is_none() && slot.mark_returned());
        self.update_pending(queue);
        require(was_lent, "return of what was not lent")
    }

    /// Takes all loans back, since a peer that has sent `Reset` uses none of them.
    pub(super) fn handle_reset(&mut self) {
        self.update_all(|_, slot| {
            slot.pending_borrow = None;
            slot.pending_lend = None;
            slot.mark_returned();
        });
    }

    pub(super) fn handle_reclaimed(&mut self, queue: usize, number: u8) {
        if let Some(slot) = self.slots(queue).get_mut(usize::from(number)) {
            slot.on_reclaimed();
        }
        self.update_pending(queue);
    }

    /// Forgets the loans of a queue, whose MRs have been destroyed with it.
    pub(super) fn handle_queue_down(&mut self, queue: usize) {
        if let Some(slots) = self.queues.get_mut(queue) {
            *slots = LenderSlots::default();
        }
        self.update_pending(queue);
        self.used.set(queue, false);
    }

    /// Whether the peer has borrowed on any queue that is still up.
    pub(super) fn is_used(&self) -> bool {
        !self.used.is_empty()
    }

    /// Whether an MR covers any of the region or bulk data that has this key.
    pub(crate) fn is_lent(&self, kind: LoanKind, key: u64) -> bool {
        self.any_slot(|slot_kind, slot| slot_kind == kind && slot.key == key && slot.has_mr())
    }

    /// Asks the peer to return all loans of the region or bulk data that has this key.
    pub(crate) fn recall(&mut self, kind: LoanKind, key: u64) {
        self.update_all(|slot_kind, slot| {
            if slot_kind == kind && slot.key == key {
                slot.recall();
            }
        });
    }

    pub(super) fn recall_all(&mut self) {
        self.update_all(|_, slot| slot.recall());
    }

    pub(super) fn is_recalling(&self) -> bool {
        self.any_slot(|_, slot| slot.recall_ticks.is_some())
    }

    /// Whether no slot has an MR.
    pub(super) fn is_quiescent(&self) -> bool {
        !self.any_slot(|_, slot| slot.has_mr())
    }

    /// The queues on which a slot has an MR.
    pub(super) fn busy_queues(&self) -> QueueSet {
        let has_mr = |queue: usize| self.queues[queue].slots.iter().any(LenderSlot::has_mr);
        self.used.filter(has_mr)
    }

    /// Whether nothing is lent, and no `Borrow` is unanswered.
    pub(super) fn is_idle(&self) -> bool {
        self.is_quiescent() && (self.pending_chunks | self.pending_work).is_empty()
    }

    /// Counts a tick. Returns the queues on which the peer has kept a recalled loan for too long.
    pub(super) fn tick(&mut self) -> QueueSet {
        let mut overdue = QueueSet::NONE;
        for queue in self.used {
            let slots = self.slots(queue).iter_mut();
            for ticks in slots.flat_map(|slot| &mut slot.recall_ticks) {
                *ticks = ticks.saturating_add(1);
                overdue = overdue | QueueSet::of(queue).only_if(*ticks > PEER_RESPONSE_TICKS);
            }
        }
        overdue
    }

    /// The queues on which a `Lend` or a `Recall` has to be sent.
    pub(super) fn pending_chunks(&self) -> QueueSet {
        self.pending_chunks
    }

    pub(super) fn transmit(&mut self, out: &mut ChunkWriter<'_, '_>) -> Option<()> {
        if !self.pending_chunks.contains(out.queue) {
            return Some(());
        }
        for (number, slot) in (0u32..).zip(self.slots(out.queue)) {
            if let Some(lend) = slot.pending_lend {
                out.put(&lend)?;
                slot.pending_lend = None;
            }
            if slot.has_recall_chunk() {
                out.put(&Recall {
                    slot: number.into(),
                    ..Recall::default()
                })?;
                slot.recall_due = false;
            }
        }
        self.update_pending(out.queue);
        Some(())
    }

    /// The queues on which an MR has to be registered or invalidated.
    pub(crate) fn pending_work(&self) -> QueueSet {
        self.pending_work
    }

    /// Reclaims the returned loans of a queue, and serves its `Borrow`s. `find` looks up the memory
    /// that a `Borrow` names.
    pub(super) fn post_work<D: Device<H>>(
        &mut self,
        dma: &mut DmaContext<'_, D>,
        find: impl Fn(LoanKind, u64) -> Result<(H::Memory, Access), Error>,
    ) -> PostResult {
        if !self.pending_work.contains(dma.queue) {
            return Ok(());
        }
        let mut result = Ok(());
        for (number, slot) in self.slots(dma.queue).iter_mut().enumerate() {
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
        self.update_pending(dma.queue);
        result
    }
}
