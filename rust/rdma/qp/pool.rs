// SPDX-License-Identifier: GPL-2.0

//! A queue pair's pool of MRs.
//!
//! A slot holds all that one loan or transfer needs, so using a slot allocates no MR or
//! scatterlist. Allocating an MR sleeps, and may wait for the adapter's firmware. So the pool only
//! describes what it needs, as a [`RefillJob`], which a work item runs with no lock held.
//!
//! `ib_mr_pool` is not used. It is only a list of bare MRs, whereas a slot also has a scatterlist
//! and a state, and this pool keeps reserves and shrinks when idle. Its lock is also in the
//! `ib_qp`, so its MRs have to be freed before the queue pair. Ferry destroys the queue pair first,
//! to give the clients' memory back without waiting for the MRs to be freed.

use core::mem::{replace, swap, take};

use kernel::{prelude::*, sync::Arc};

use crate::{
    proto::msg::device::{DeviceRefusal, MrPriority, WorkResult, WorkToken, RESERVED_MRS},
    rdma::{mr::Mr, pd::ProtectionDomain, sg::SgTable},
};

/// The free slots that [`MrPriority::Optional`] work, an eager key, has to leave for other work.
const MARGIN: u32 = 2;
/// The pool grows by half, within these limits.
const GROWTH_MIN: usize = 4;
const GROWTH_MAX: usize = 48;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum MrSlotState {
    Free,
    Lent,
    /// The completion of the slot's last work request frees the slot, and reports this result.
    Finishing(WorkToken, WorkResult),
    /// The slot's MR was freed in order to invalidate it, and a new MR could not be allocated.
    AwaitingMr,
}

/// # Invariants
///
/// While a slot is free, the device has executed every work request that names the slot's MR or its
/// table's memory, and the peer cannot reach the MR. The MR and the table are of one domain.
pub(super) struct MrSlot {
    /// Absent if the device has no MRs. Dropped before the table.
    pub(super) mr: Option<Mr>,
    pub(super) sg_table: SgTable,
    pub(super) state: MrSlotState,
    /// The MR is still registered from its last use, for local access only. The next registration
    /// invalidates it first.
    pub(super) is_registered: bool,
    /// The slot was taken from the reserve, and goes back there.
    is_reserved: bool,
    /// The slot below this one, in one of the pool's stacks.
    below: Option<u32>,
}

impl MrSlot {
    fn new(domain: &Arc<ProtectionDomain>) -> Result<KBox<Self>> {
        let caps = &domain.caps;
        let mr = (caps.mr_pages > 0).then(|| Mr::new(domain, caps.mr_pages));
        // INVARIANT: No work request names a new MR, and it is not registered.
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

/// The slots of one queue pair. The pool is part of the [`QpSender`](super::QpSender) and shares
/// its lock, so no method sleeps.
pub(crate) struct MrPool {
    /// The index of a slot is its `MrId`. A slot that was removed leaves a hole.
    slots: SlotStorage,
    /// There is no hole before this index.
    first_hole: usize,
    /// The number of slots, without the holes.
    len: usize,
    /// The tops of three stacks: the slots that are free, those whose MRs wait to be invalidated,
    /// and those that lack an MR.
    free: Option<u32>,
    to_invalidate: Option<u32>,
    awaiting_mr: Option<u32>,
    free_count: u32,
    /// How many of the free slots are reserved. The other free slots are *spare*.
    reserved_count: u32,
    /// Work has been refused for lack of a slot since the last refill.
    is_short: bool,
    /// The lowest number of spare slots since the last [`Self::trim`].
    least_spare: u32,
    /// The spare slots that [`Self::trim`] always leaves.
    spare_min: u32,
    /// The slots that the next refills are to remove.
    surplus: u32,
    pub(super) domain: Arc<ProtectionDomain>,
}

fn slot_in(slots: &mut SlotStorage, index: u32) -> Option<&mut MrSlot> {
    slots.get_mut(index as usize)?.as_deref_mut()
}

impl MrPool {
    pub(super) fn new(domain: &Arc<ProtectionDomain>) -> Self {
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
            spare_min: 0,
            surplus: 0,
            domain: domain.clone(),
        }
    }

    pub(super) fn slot(&mut self, index: u32) -> Option<&mut MrSlot> {
        slot_in(&mut self.slots, index)
    }

    /// Fails unless `count` slots are spare, and then has the next refill grow the pool.
    fn check_spare(&mut self, count: u32) -> Result<(), DeviceRefusal> {
        if self.free_count < self.reserved_count.saturating_add(count) {
            self.is_short = true;
            return Err(DeviceRefusal::NoResources);
        }
        Ok(())
    }

    pub(super) fn reserve(&mut self) -> Result<(), DeviceRefusal> {
        self.check_spare(RESERVED_MRS)?;
        self.reserved_count += RESERVED_MRS;
        Ok(())
    }

    pub(super) fn unreserve(&mut self) {
        self.reserved_count = self.reserved_count.saturating_sub(RESERVED_MRS);
    }

    /// Takes a free slot, and returns it with its index. [`Self::put`] gives the slot back.
    pub(super) fn get(
        &mut self,
        priority: MrPriority,
    ) -> Result<(u32, &mut MrSlot), DeviceRefusal> {
        let is_reserved = priority == MrPriority::Reserved && self.reserved_count > 0;
        if !is_reserved {
            self.check_spare(1 + MARGIN * u32::from(priority == MrPriority::Optional))?;
        }
        let index = self.free.ok_or(DeviceRefusal::NoResources)?;
        let slot = slot_in(&mut self.slots, index).ok_or(DeviceRefusal::NoResources)?;
        self.free = slot.below;
        self.free_count -= 1;
        self.reserved_count -= u32::from(is_reserved);
        let spare = self.free_count.saturating_sub(self.reserved_count);
        self.least_spare = self.least_spare.min(spare);
        slot.is_reserved = is_reserved;
        Ok((index, slot))
    }

    /// Unmaps a slot and frees it. The caller has to establish the invariant of a free [`MrSlot`].
    pub(super) fn put(&mut self, index: u32) {
        let Some(slot) = slot_in(&mut self.slots, index) else {
            return;
        };
        slot.sg_table.release();
        self.reserved_count += u32::from(take(&mut slot.is_reserved));
        if slot.mr.is_none() && self.domain.caps.mr_pages > 0 {
            slot.state = MrSlotState::AwaitingMr;
            slot.below = self.awaiting_mr.replace(index);
            return;
        }
        slot.state = MrSlotState::Free;
        slot.below = self.free.replace(index);
        self.free_count += 1;
    }

    pub(super) fn token(&self, index: u32) -> Option<WorkToken> {
        match self.slots.get(index as usize)?.as_ref()?.state {
            MrSlotState::Finishing(token, _) => Some(token),
            _ => None,
        }
    }

    /// Frees a slot whose last work request has succeeded, and returns what to report.
    pub(super) fn finish(&mut self, index: u32) -> Option<(WorkToken, WorkResult)> {
        let MrSlotState::Finishing(token, result) = self.slot(index)?.state else {
            return None;
        };
        self.put(index);
        Some((token, result))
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
        for slot in self.slots.iter_mut().flatten() {
            slot.sg_table.release();
        }
    }

    fn spare(&self) -> u32 {
        self.free_count.saturating_sub(self.reserved_count)
    }

    /// Has the next refills remove the slots that have not been needed since the last call.
    pub(crate) fn trim(&mut self) {
        let spare = self.spare();
        self.surplus = replace(&mut self.least_spare, spare).saturating_sub(self.spare_min);
    }

    /// Whether a reclaim waits for a [`RefillJob`]. If the device cannot invalidate an MR, the job
    /// frees the MR instead, and allocates another.
    pub(crate) fn must_replace(&self) -> bool {
        self.has_to_invalidate() && !self.domain.caps.invalidates_locally
    }

    /// Whether [`Self::start_refill`] would return a job.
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

    /// Returns a job that fills a new pool with `count` slots. [`Self::trim`] leaves as many spare.
    pub(crate) fn initial_refill(&mut self, count: u32) -> RefillJob {
        self.spare_min = count;
        self.new_refill(count as usize)
    }

    /// Returns a job that grows or shrinks the pool, and replaces up to one MR. Run the job and
    /// pass it to [`Self::finish_refill`] before the next call.
    pub(crate) fn start_refill(&mut self) -> Option<RefillJob> {
        if !self.needs_refill() {
            return None;
        }
        let mut growth = 0;
        self.surplus = self.surplus.min(self.spare());
        if take(&mut self.is_short) {
            growth = (self.len / 2).clamp(GROWTH_MIN, GROWTH_MAX);
            self.surplus = 0;
        }
        let mut job = self.new_refill(growth);
        for removed in job.slots.iter_mut().take(self.surplus as usize) {
            *removed = self.remove_free();
        }
        // A reclaim goes first: it ends once its MR is freed, whether or not another can be made.
        let replaced = if self.must_replace() {
            self.pop_to_invalidate()
        } else {
            self.pop_awaiting_mr()
        };
        if let Some(index) = replaced {
            job.replacement = self.slot(index).map(|slot| (index, slot.mr.take()));
        }
        Some(job)
    }

    fn remove_free(&mut self) -> Option<KBox<MrSlot>> {
        let index = self.free? as usize;
        let slot = self.slots.get_mut(index)?.take()?;
        self.free = slot.below;
        self.first_hole = self.first_hole.min(index);
        self.len -= 1;
        self.free_count -= 1;
        self.surplus -= 1;
        self.least_spare = self.least_spare.min(self.spare());
        Some(slot)
    }

    /// Moves a new slot into the first hole or to the end, unless the storage is full.
    fn add(&mut self, new: &mut Option<KBox<MrSlot>>) {
        let mut rest = self.slots.iter().skip(self.first_hole);
        self.first_hole = match rest.position(Option::is_none) {
            Some(offset) => self.first_hole + offset,
            None if self.slots.push_within_capacity(None).is_ok() => self.slots.len() - 1,
            None => return,
        };
        if let Some(hole) = self.slots.get_mut(self.first_hole) {
            *hole = new.take();
            self.len += 1;
            self.put(self.first_hole as u32);
        }
    }

    /// Takes over what a job has allocated, and returns the result of a reclaim that waited for it.
    /// Call after [`RefillJob::run`]. What has to be freed stays in the job, so drop the job
    /// outside the lock.
    pub(crate) fn finish_refill(&mut self, job: &mut RefillJob) -> Option<(WorkToken, WorkResult)> {
        if job.storage.capacity() > self.slots.capacity() {
            swap(&mut self.slots, &mut job.storage);
            for slot in job.storage.drain_all() {
                // It cannot fail, as the new storage is the larger.
                let _ = self.slots.push_within_capacity(slot);
            }
        }
        for new in job.slots.iter_mut().filter(|slot| slot.is_some()) {
            self.add(new);
        }
        let (index, mr) = job.replacement.take()?;
        let slot = self.slot(index)?;
        slot.mr = mr;
        let state = replace(&mut slot.state, MrSlotState::AwaitingMr);
        self.put(index);
        match state {
            MrSlotState::Finishing(token, result) => Some((token, result)),
            _ => None,
        }
    }
}

/// The allocations and frees that a pool needs. Running or dropping a job may sleep.
pub(crate) struct RefillJob {
    /// The number of slots to allocate.
    count: usize,
    /// The capacity to give `storage`, if the pool has to move to a larger array.
    capacity: Option<usize>,
    /// Before the run, the slots to free. After it, the new slots.
    slots: [Option<KBox<MrSlot>>; GROWTH_MAX],
    storage: SlotStorage,
    /// The index of a slot, with its old MR before the run and its new MR after it.
    replacement: Option<(u32, Option<Mr>)>,
    domain: Arc<ProtectionDomain>,
}

impl RefillJob {
    /// Does as much of the job as it can. Call [`MrPool::finish_refill`] even after an error.
    pub(crate) fn run(&mut self) -> Result {
        self.slots.fill_with(|| None);
        if let Some((_, mr)) = &mut self.replacement {
            // The old MR is freed first, which ends the peer's access even if the next line fails.
            *mr = None;
            *mr = Some(Mr::new(&self.domain, self.domain.caps.mr_pages)?);
        }
        if let Some(capacity) = self.capacity {
            self.storage.reserve(capacity, GFP_KERNEL)?;
        }
        for new in self.slots.iter_mut().take(self.count) {
            *new = Some(MrSlot::new(&self.domain)?);
        }
        Ok(())
    }
}
