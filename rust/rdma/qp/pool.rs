// SPDX-License-Identifier: GPL-2.0

//! A queue pair's pool of MRs.
//!
//! A slot holds all that one loan or transfer needs, so using it allocates nothing. Making an MR is
//! a command to the adapter's firmware. So the pool only says what it wants, by an [`RefillJob`], which a
//! thread fills with no lock held while frames go on.

use core::mem::{replace, swap, take};

use kernel::prelude::*;

use crate::{
    proto::msg::device::{DeviceRefusal, MrPriority, WorkResult, WorkToken, RESERVED_MRS},
    rdma::{mr::Mr, pd::ProtectionDomain, sg::SgTable},
};

/// Slots that keys which nobody asked for leave to work that waits.
const MARGIN: u32 = 2;
/// The pool grows by half, within these limits.
const GROWTH_MIN: usize = 4;
const GROWTH_MAX: usize = 48;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum MrSlotState {
    Free,
    Lent,
    /// The slot is free again after its last work request, and then this is reported.
    Finishing(WorkToken, WorkResult),
    /// It has lost its MR, and waits for another.
    AwaitingMr,
}

/// # Invariants
///
/// While a slot is free, no outstanding work request names its MR or its table's memory, and no peer
/// can reach the MR.
pub(super) struct MrSlot {
    /// Absent if the device has no MRs. Dropped before the table.
    pub(super) mr: Option<Mr>,
    pub(super) sg_table: SgTable,
    pub(super) state: MrSlotState,
    /// The MR is still registered, for local access only.
    pub(super) is_registered: bool,
    is_reserved: bool,
    /// The slot below this one, in one of the pool's stacks.
    below: Option<u32>,
}

impl MrSlot {
    fn new(domain: &ProtectionDomain) -> Result<KBox<Self>> {
        let caps = domain.caps();
        let mr = (caps.mr_pages > 0).then(|| Mr::new(domain, caps.mr_pages));
        // INVARIANT: A new MR is invalid.
        let slot = Self {
            sg_table: SgTable::new(domain, caps.sg_table_size())?,
            mr: mr.transpose()?,
            state: MrSlotState::Free,
            is_registered: false,
            is_reserved: false,
            below: None,
        };
        Ok(KBox::new(slot, GFP_KERNEL)?)
    }
}

type SlotStorage = KVVec<Option<KBox<MrSlot>>>;

pub(crate) struct MrPool {
    /// A slot that has been given up leaves a hole. There is none before `first_hole`.
    slots: SlotStorage,
    first_hole: usize,
    len: usize,
    /// The tops of three stacks: the slots that are free, those whose MRs wait to be invalidated,
    /// and those that lack an MR.
    free: Option<u32>,
    to_invalidate: Option<u32>,
    awaiting_mr: Option<u32>,
    free_count: u32,
    /// Those of the free slots that are set aside.
    reserved_count: u32,
    is_short: bool,
    /// The fewest slots that have been to spare since [`Self::trim`], and how many it keeps anyway.
    least_spare: u32,
    kept: u32,
    /// Slots that are to be given up.
    surplus: u32,
    pub(super) domain: ProtectionDomain,
}

fn slot_in(slots: &mut SlotStorage, index: u32) -> Option<&mut MrSlot> {
    slots.get_mut(index as usize)?.as_deref_mut()
}

impl MrPool {
    pub(super) fn new(domain: &ProtectionDomain) -> Self {
        Self {
            slots: KVVec::new(),
            first_hole: 0,
            len: 0,
            free: None,
            to_invalidate: None,
            awaiting_mr: None,
            free_count: 0,
            reserved_count: 0,
            is_short: false,
            least_spare: 0,
            kept: 0,
            surplus: 0,
            domain: domain.clone(),
        }
    }

    pub(super) fn slot(&mut self, index: u32) -> Option<&mut MrSlot> {
        slot_in(&mut self.slots, index)
    }

    fn check_free(&mut self, count: u32) -> Result<(), DeviceRefusal> {
        let has_them = self.free_count >= self.reserved_count.saturating_add(count);
        self.is_short |= !has_them;
        has_them.then_some(()).ok_or(DeviceRefusal::NoResources)
    }

    pub(super) fn reserve(&mut self) -> Result<(), DeviceRefusal> {
        self.check_free(RESERVED_MRS)?;
        self.reserved_count += RESERVED_MRS;
        Ok(())
    }

    pub(super) fn unreserve(&mut self) {
        self.reserved_count = self.reserved_count.saturating_sub(RESERVED_MRS);
    }

    /// Takes a slot, which [`Self::free`] gives back.
    pub(super) fn take(&mut self, claim: MrPriority) -> Result<(u32, &mut MrSlot), DeviceRefusal> {
        let is_reserved = claim == MrPriority::Reserved && self.reserved_count > 0;
        if !is_reserved {
            self.check_free(1 + MARGIN * u32::from(claim == MrPriority::Optional))?;
        }
        let index = self.free.ok_or(DeviceRefusal::NoResources)?;
        let slot = slot_in(&mut self.slots, index).ok_or(DeviceRefusal::NoResources)?;
        (self.free, self.free_count) = (slot.below, self.free_count - 1);
        self.reserved_count -= u32::from(is_reserved);
        self.least_spare = self
            .least_spare
            .min(self.free_count.saturating_sub(self.reserved_count));
        slot.is_reserved = is_reserved;
        Ok((index, slot))
    }

    /// Unmaps a slot. Neither the device nor the peer may be able to reach its memory.
    pub(super) fn free(&mut self, index: u32) {
        let Some(slot) = slot_in(&mut self.slots, index) else {
            return;
        };
        slot.sg_table.release();
        self.reserved_count += u32::from(take(&mut slot.is_reserved));
        if slot.mr.is_none() && self.domain.caps().mr_pages > 0 {
            (slot.state, slot.below) = (MrSlotState::AwaitingMr, self.awaiting_mr.replace(index));
            return;
        }
        (slot.state, slot.below) = (MrSlotState::Free, self.free.replace(index));
        self.free_count += 1;
    }

    pub(super) fn token(&self, index: u32) -> Option<WorkToken> {
        match self.slots.get(index as usize)?.as_ref()?.state {
            MrSlotState::Finishing(token, _) => Some(token),
            _ => None,
        }
    }

    /// Ends a slot's use, after its last work request has succeeded.
    pub(super) fn finish(&mut self, index: u32) -> Option<(WorkToken, WorkResult)> {
        let MrSlotState::Finishing(token, done) = self.slot(index)?.state else {
            return None;
        };
        self.free(index);
        Some((token, done))
    }

    pub(super) fn push_to_invalidate(&mut self, index: u32) {
        if let Some(slot) = slot_in(&mut self.slots, index) {
            slot.below = self.to_invalidate.replace(index);
        }
    }

    pub(super) fn has_to_invalidate(&self) -> bool {
        self.to_invalidate.is_some()
    }

    pub(super) fn pop_to_invalidate(&mut self) -> Option<u32> {
        let index = self.to_invalidate?;
        self.to_invalidate = self.slot(index)?.below;
        Some(index)
    }

    fn pop_awaiting_mr(&mut self) -> Option<u32> {
        let index = self.awaiting_mr?;
        self.awaiting_mr = self.slot(index)?.below;
        Some(index)
    }

    /// Gives all memory back to the CPU. The queue pair must have been destroyed.
    pub(super) fn unmap_all(&mut self) {
        self.slots
            .iter_mut()
            .flatten()
            .for_each(|slot| slot.sg_table.release());
    }

    fn spare(&self) -> u32 {
        self.free_count.saturating_sub(self.reserved_count)
    }

    /// Has the pool give up the slots that it has not needed since the last call.
    pub(crate) fn trim(&mut self) {
        let spare = self.spare();
        self.surplus = replace(&mut self.least_spare, spare).saturating_sub(self.kept);
    }

    /// Whether a reclaim waits for an order. A device that cannot invalidate an MR has it freed and
    /// replaced.
    pub(crate) fn must_replace(&self) -> bool {
        self.has_to_invalidate() && !self.domain.caps().invalidates_locally
    }

    /// Whether [`Self::start_refill`] has anything.
    pub(crate) fn needs_refill(&self) -> bool {
        self.is_short || self.surplus != 0 || self.must_replace() || self.awaiting_mr.is_some()
    }

    fn new_refill(&self, count: usize) -> RefillJob {
        let needed = self.len + count;
        RefillJob {
            count,
            capacity: (needed > self.slots.capacity()).then(|| 2 * needed),
            slots: [const { None }; GROWTH_MAX],
            storage: KVVec::new(),
            replacement: None,
            domain: self.domain.clone(),
        }
    }

    /// The first order of a pool that is always to have so many slots to spare.
    pub(crate) fn initial_refill(&mut self, count: u32) -> RefillJob {
        self.kept = count;
        self.new_refill(count as usize)
    }

    /// What the pool wants of a thread. [`Self::finish_refill`] must follow before the next call.
    pub(crate) fn start_refill(&mut self) -> Option<RefillJob> {
        if !self.needs_refill() {
            return None;
        }
        let is_short = take(&mut self.is_short);
        let growth = (self.len / 2).clamp(GROWTH_MIN, GROWTH_MAX);
        let mut order = self.new_refill(growth * usize::from(is_short));
        self.surplus = self.surplus.min(self.spare()) * u32::from(!is_short);
        for place in order.slots.iter_mut().take(self.surplus as usize) {
            *place = self.remove_free();
        }
        // A reclaim goes first: it ends once its MR is freed, whether or not another can be made.
        let replaced = match self.must_replace() {
            true => self.pop_to_invalidate(),
            false => self.pop_awaiting_mr(),
        };
        if let Some(index) = replaced {
            order.replacement = self.slot(index).map(|slot| (index, slot.mr.take()));
        }
        Some(order)
    }

    fn remove_free(&mut self) -> Option<KBox<MrSlot>> {
        let index = self.free? as usize;
        let slot = self.slots.get_mut(index)?.take()?;
        (self.free, self.first_hole) = (slot.below, self.first_hole.min(index));
        (self.len, self.free_count) = (self.len - 1, self.free_count - 1);
        self.surplus -= 1;
        self.least_spare = self.least_spare.min(self.spare());
        Some(slot)
    }

    /// Moves a new slot in, unless there is no room for it.
    fn add(&mut self, new: &mut Option<KBox<MrSlot>>) -> Option<()> {
        let mut rest = self.slots.iter().skip(self.first_hole);
        self.first_hole = match rest.position(Option::is_none) {
            Some(offset) => self.first_hole + offset,
            None => self
                .slots
                .push_within_capacity(None)
                .map(|()| self.slots.len() - 1)
                .ok()?,
        };
        *self.slots.get_mut(self.first_hole)? = new.take();
        self.len += 1;
        self.free(self.first_hole as u32);
        Some(())
    }

    /// Takes what an order has brought, and leaves in it what is to be freed. Returns the end of a
    /// reclaim that was waiting for it.
    pub(crate) fn finish_refill(
        &mut self,
        order: &mut RefillJob,
    ) -> Option<(WorkToken, WorkResult)> {
        if order.storage.capacity() > self.slots.capacity() {
            swap(&mut self.slots, &mut order.storage);
            for slot in order.storage.drain_all() {
                // It cannot fail, as the new storage is the larger.
                let _ = self.slots.push_within_capacity(slot);
            }
        }
        for new in order.slots.iter_mut().filter(|it| it.is_some()) {
            self.add(new);
        }
        let (index, mr) = order.replacement.take()?;
        let slot = self.slot(index)?;
        slot.mr = mr;
        let state = replace(&mut slot.state, MrSlotState::AwaitingMr);
        self.free(index);
        match state {
            MrSlotState::Finishing(token, done) => Some((token, done)),
            _ => None,
        }
    }
}

/// Work for a pool that may sleep, as does dropping it.
pub(crate) struct RefillJob {
    count: usize,
    /// That of new storage, if the pool needs any.
    capacity: Option<usize>,
    /// Those that the pool has given up, and then the new ones.
    slots: [Option<KBox<MrSlot>>; GROWTH_MAX],
    storage: SlotStorage,
    /// A slot with its old MR, and then with its new one.
    replacement: Option<(u32, Option<Mr>)>,
    domain: ProtectionDomain,
}

impl RefillJob {
    /// Does as much as it can. Even after an error, the order has to be delivered.
    pub(crate) fn run(&mut self) -> Result {
        self.slots.fill_with(|| None);
        if let Some((_, mr)) = &mut self.replacement {
            *mr = None;
            *mr = Some(Mr::new(&self.domain, self.domain.caps().mr_pages)?);
        }
        if let Some(capacity) = self.capacity {
            self.storage.reserve(capacity, GFP_KERNEL)?;
        }
        for place in self.slots.iter_mut().take(self.count) {
            *place = Some(MrSlot::new(&self.domain)?);
        }
        Ok(())
    }
}
