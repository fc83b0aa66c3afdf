// SPDX-License-Identifier: GPL-2.0

//! Bulk data: lending memory to the peer, and reading and writing the peer's.
//!
//! Each loan or transfer takes a slot of the pool, and covers as much of the memory as fits. The
//! protocol asks again for the rest. Bulk data always leaves one entry of the send queue free for
//! the frame that follows it.

use kernel::{prelude::*, sync::Arc};

use super::{
    fence::WriteFence,
    pool::{MrPool, MrSlot, MrSlotState},
    send_queue::{SendQueue, Verb},
    tag::WrTag,
};
use crate::{
    bindings,
    os::cpu,
    proto::msg::device::{
        Access, DeviceRefusal, LocalRange, MrId, MrPriority, QueueDevice, RemoteRange, WorkResult,
        WorkToken,
    },
    rdma::{
        dma::Direction,
        pd::ProtectionDomain,
        sg::{ClientRange, MapLimit, MappingKind},
        ClientMemory,
    },
};

/// The most SGEs in one work request.
pub(super) const SGE_MAX: usize = 16;
/// The most work requests that carry the data of one read or write.
const DATA_REQUESTS: usize = 8;
/// Entries of the send queue for a loan: a deferred invalidation, a registration, and a frame.
const LOAN_ROOM: u16 = 3;
/// Entries of the send queue for a transfer: its data, the read of the fence on iWARP, and a frame.
const TRANSFER_ROOM: u16 = DATA_REQUESTS as u16 + 2;

/// Once this many bytes have been bounced in one hold of the lock, further work is refused. That
/// bounds the time for which interrupts are off.
const BOUNCED_PER_HOLD_MAX: u32 = 1 << 20;

/// The `ib_access_flags` of an MR that the peer may access in this way.
pub(super) fn remote_flags(access: Access) -> u32 {
    let write = bindings::IB_ACCESS_REMOTE_WRITE | bindings::IB_ACCESS_LOCAL_WRITE;
    (u32::from(access.allows(Access::READ)) * bindings::IB_ACCESS_REMOTE_READ)
        | (u32::from(access.allows(Access::WRITE)) * write)
}

/// A queue pair's send queue and MRs, as the protocol's [`QueueDevice`].
///
/// It is part of the [`QpSender`](super::QpSender) and shares its lock, so no method sleeps.
pub(crate) struct BulkDevice {
    pub(super) send_queue: SendQueue,
    pub(crate) pool: MrPool,
    /// Only on iWARP.
    pub(super) fence: Option<WriteFence>,
    /// The rkey that the frame being handled has invalidated. The owner sets and clears this.
    pub(crate) invalidated: Option<u32>,
    /// The most SGEs in one work request of a write, and of a read.
    write_sges: usize,
    read_sges: usize,
    /// A read of more segments than this tries to use an MR instead.
    read_entries: usize,
    /// Bytes bounced since [`Self::take_bounce_limit_hit`].
    pub(super) bounced_bytes: u32,
    has_mrs: bool,
    invalidates_locally: bool,
}

impl MrSlot {
    /// Maps what the table has selected, and pushes the registration of the MR. Returns the range
    /// as the peer addresses it, and as this end's work requests do.
    ///
    /// # Safety
    ///
    /// The slot must be the one at `index`, and have had no work request since [`MrPool::get`].
    unsafe fn register(
        &mut self,
        queue: &mut SendQueue,
        index: u32,
        direction: Direction,
        kind: MappingKind,
        access: u32,
    ) -> Result<(RemoteRange, bindings::ib_sge)> {
        let mr = self.mr.as_mut().ok_or(EINVAL)?;
        let tag = WrTag::Slot { index, last: false };
        let old_key = mr.remote_key();
        // SAFETY: The caller has pushed nothing since the slot was free. So by the slot's
        // invariant, neither the device nor the peer uses the MR, which is of the table's domain.
        let range = unsafe { mr.map(&mut self.sg_table, direction, kind) }?;
        // The old key is invalidated only once nothing can fail. A failure frees the slot, and no
        // work request may be waiting with the MR of a free slot.
        if core::mem::take(&mut self.is_registered) {
            queue.push(Verb::Invalidate(old_key), &[], tag, false);
        }
        let verb = Verb::Register {
            mr: mr.as_ptr(),
            key: range.rkey,
            access,
        };
        queue.push(verb, &[], tag, false);
        let sge = bindings::ib_sge {
            addr: range.addr,
            length: range.len,
            lkey: mr.local_key(),
        };
        Ok((range, sge))
    }

    /// Pushes reads or writes of up to `width` SGEs each, for all that the table has mapped. With
    /// `ends_use`, the last of them is the slot's last work request.
    fn push_sges(
        &self,
        queue: &mut SendQueue,
        index: u32,
        verb: fn(RemoteRange) -> Verb,
        mut remote: RemoteRange,
        width: usize,
        ends_use: bool,
    ) {
        let mut sges = <[bindings::ib_sge; SGE_MAX]>::default();
        let mut rest = self.sg_table.sges();
        while rest.len() > 0 {
            let sges = &mut sges[..rest.len().min(width).min(SGE_MAX)];
            let mut len = 0;
            for (to, from) in sges.iter_mut().zip(&mut rest) {
                len += u64::from(from.length);
                *to = from;
            }
            let last = ends_use && rest.len() == 0;
            queue.push(verb(remote), sges, WrTag::Slot { index, last }, last);
            remote.addr = remote.addr.wrapping_add(len);
        }
    }
}

impl BulkDevice {
    pub(super) fn new(
        domain: &Arc<ProtectionDomain>,
        mut send_queue: SendQueue,
        sges: usize,
        fence: Option<WriteFence>,
    ) -> Self {
        if let Some(fence) = &fence {
            send_queue.push(fence.register_verb(), &[], WrTag::Plain, false);
        }
        let attr = domain.device_attr();
        let read_sges = (attr.max_sge_rd as usize).clamp(1, sges);
        // A device sets `max_sgl_rd` if it reads faster into an MR than into more segments.
        let read_entries = match attr.max_sgl_rd as usize {
            0 => read_sges * DATA_REQUESTS,
            optimal => optimal.min(read_sges),
        };
        Self {
            send_queue,
            pool: MrPool::new(domain),
            fence,
            invalidated: None,
            write_sges: sges,
            read_sges,
            read_entries,
            bounced_bytes: 0,
            has_mrs: domain.caps.mr_pages > 0,
            invalidates_locally: domain.caps.invalidates_locally,
        }
    }

    /// Refuses all further work, and unmaps the clients' memory. Call after the queue pair has been
    /// destroyed.
    pub(super) fn shut_down(&mut self) {
        self.send_queue.shut_down();
        self.pool.unmap_all();
    }

    /// Pushes the invalidations of reclaimed MRs, as far as that leaves room for a frame.
    pub(super) fn invalidate_waiting(&mut self) {
        while self.pool.has_to_invalidate()
            && self.invalidates_locally
            && self.send_queue.has_room(2)
        {
            let Some(index) = self.pool.pop_to_invalidate() else {
                return;
            };
            if let Some(key) = self.key_of(index) {
                let tag = WrTag::Slot { index, last: true };
                self.send_queue.push(Verb::Invalidate(key), &[], tag, true);
            }
        }
    }

    fn has_room(&self, requests: u16) -> bool {
        self.bounced_bytes < BOUNCED_PER_HOLD_MAX && self.send_queue.has_room(requests)
    }

    /// Restarts the count of bounced bytes; call before releasing the lock. Returns whether the
    /// count had reached its limit. The caller then has to retry refused work, because no
    /// completion need follow.
    pub(crate) fn take_bounce_limit_hit(&mut self) -> bool {
        core::mem::take(&mut self.bounced_bytes) >= BOUNCED_PER_HOLD_MAX
    }

    fn key_of(&mut self, index: u32) -> Option<u32> {
        Some(self.pool.slot(index)?.mr.as_ref()?.remote_key())
    }

    /// Records the state of a slot whose work requests have been pushed.
    fn commit(&mut self, index: u32, state: MrSlotState) {
        if let Some(slot) = self.pool.slot(index) {
            slot.state = state;
            self.bounced_bytes += slot.sg_table.bounced_bytes();
        }
    }

    /// Frees a slot for which no work request has been pushed, because of `error`.
    fn abandon(&mut self, index: u32, error: Error) -> DeviceRefusal {
        self.pool.put(index);
        if error == ENOMEM {
            DeviceRefusal::NoResources
        } else {
            DeviceRefusal::Permanent
        }
    }

    /// Pushes a read or a write of the start of `range`, and returns the length. It uses a list of
    /// SGEs, or the slot's MR if that covers more. Nothing is pushed on failure.
    ///
    /// # Safety
    ///
    /// The slot at `index` must have had no work request since [`MrPool::get`].
    unsafe fn push_transfer(
        &mut self,
        index: u32,
        range: ClientRange,
        remote: RemoteRange,
        access: Access,
    ) -> Result<u32> {
        let is_read = access == Access::READ;
        let verb = if is_read { Verb::Read } else { Verb::Write };
        let (direction, width, entries) = if is_read {
            (
                Direction::DMA_FROM_DEVICE,
                self.read_sges,
                self.read_entries,
            )
        } else {
            let entries = self.write_sges * DATA_REQUESTS;
            (Direction::DMA_TO_DEVICE, self.write_sges, entries)
        };
        let kind = MappingKind::Transfer;
        let queue = &mut self.send_queue;
        let slot = self.pool.slot(index).ok_or(EINVAL)?;
        let last_tag = WrTag::Slot { index, last: true };

        // On iWARP the response to a read is a write by the peer, so it needs an MR with remote
        // access. The read itself invalidates that MR.
        if is_read && self.fence.is_some() {
            slot.sg_table.select(range, MapLimit::Pages);
            let flags = remote_flags(Access::WRITE);
            // SAFETY: The caller guarantees that the slot has had no work request.
            let (sink, sge) = unsafe { slot.register(queue, index, direction, kind, flags) }?;
            let verb = Verb::ReadAndInvalidate(remote, sink.rkey);
            queue.push(verb, &[sge], last_tag, true);
            return Ok(sink.len);
        }

        let fence_read = self.fence.as_ref().map(WriteFence::read_verb).transpose()?;
        let last = fence_read.is_none();
        let listed = slot.sg_table.select(range, MapLimit::Entries(entries));
        let may_register = listed < range.len && self.has_mrs && self.invalidates_locally;
        let len;
        if may_register && slot.sg_table.select(range, MapLimit::Pages) > listed {
            let flags = u32::from(is_read) * bindings::IB_ACCESS_LOCAL_WRITE;
            // SAFETY: The caller guarantees that the slot has had no work request.
            let (_, sge) = unsafe { slot.register(queue, index, direction, kind, flags) }?;
            // Invalidating the MR right behind the transfer would need `IB_SEND_FENCE`, which holds
            // up all later work requests.
            slot.is_registered = true;
            len = sge.length;
            queue.push(verb(remote), &[sge], WrTag::Slot { index, last }, last);
        } else {
            if listed < range.len {
                let limit = MapLimit::Entries(width * DATA_REQUESTS);
                slot.sg_table.select(range, limit);
            }
            len = slot.sg_table.map(direction, kind)?;
            slot.push_sges(queue, index, verb, remote, width, last);
        }
        if let Some((read, sink)) = fence_read {
            queue.push(read, &[sink], last_tag, true);
        }
        Ok(len)
    }
}

impl QueueDevice<ClientMemory> for BulkDevice {
    fn reserve(&mut self) -> Result<(), DeviceRefusal> {
        self.pool.reserve()
    }

    fn unreserve(&mut self) {
        self.pool.unreserve();
    }

    fn lend(
        &mut self,
        local: LocalRange<'_, ClientMemory>,
        access: Access,
        is_shared: bool,
        priority: MrPriority,
    ) -> Result<(MrId, RemoteRange), DeviceRefusal> {
        if !self.has_mrs {
            return Err(DeviceRefusal::Permanent);
        }
        if !self.has_room(LOAN_ROOM) {
            return Err(DeviceRefusal::SendQueueFull);
        }
        let direction = match access {
            Access::READ => Direction::DMA_TO_DEVICE,
            Access::WRITE => Direction::DMA_FROM_DEVICE,
            _ => Direction::DMA_BIDIRECTIONAL,
        };
        let kind = if is_shared {
            MappingKind::Shared
        } else {
            MappingKind::Loan
        };
        let (index, slot) = self.pool.get(priority)?;
        let range = ClientRange::new(*local.memory, local.offset, local.len);
        slot.sg_table.select(range, MapLimit::Pages);
        let flags = remote_flags(access);
        // SAFETY: The slot has just been taken from the pool, with this index.
        let lent = unsafe { slot.register(&mut self.send_queue, index, direction, kind, flags) };
        let (remote, _) = lent.map_err(|error| self.abandon(index, error))?;
        self.commit(index, MrSlotState::Lent);
        Ok((MrId(index), remote))
    }

    fn reclaim(&mut self, MrId(index): MrId, token: WorkToken) -> bool {
        let is_invalidated = self.invalidated.is_some()
            && self.pool.domain.caps.invalidates_remotely
            && self.key_of(index) == self.invalidated;
        let slot = match self.pool.slot(index) {
            Some(slot) if slot.state == MrSlotState::Lent => slot,
            _ => return false,
        };
        if is_invalidated {
            self.invalidated = None;
            self.pool.put(index);
        } else {
            slot.state = MrSlotState::Finishing(token, WorkResult::Reclaimed);
            self.pool.push_to_invalidate(index);
            self.invalidate_waiting();
        }
        is_invalidated
    }

    fn transfer(
        &mut self,
        local: LocalRange<'_, ClientMemory>,
        remote: RemoteRange,
        access: Access,
        priority: MrPriority,
        token: WorkToken,
    ) -> Result<u32, DeviceRefusal> {
        if !self.has_room(TRANSFER_ROOM) {
            return Err(DeviceRefusal::SendQueueFull);
        }
        let range = ClientRange::new(*local.memory, local.offset, local.len.min(remote.len));
        let (index, _) = self.pool.get(priority)?;
        // SAFETY: The slot has just been taken from the pool.
        let pushed = unsafe { self.push_transfer(index, range, remote, access) };
        let len = pushed.map_err(|error| self.abandon(index, error))?;
        let result = WorkResult::Transferred(len);
        self.commit(index, MrSlotState::Finishing(token, result));
        Ok(len)
    }

    fn now_ns(&self) -> u64 {
        cpu::monotonic_ns()
    }
}
