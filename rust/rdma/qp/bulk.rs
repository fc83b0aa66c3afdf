// SPDX-License-Identifier: GPL-2.0

//! Bulk data: lending memory to the peer, and reading and writing the peer's.
//!
//! Each use takes a slot of the pool and covers as much of the memory as fits. The caller goes on
//! from there. All of it leaves one entry of the send queue for the frame that is to follow.

use kernel::prelude::*;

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

/// The most entries in one work request.
pub(super) const SGE_MAX: usize = 16;
/// The most work requests that carry the data of one read or write.
const DATA_REQUESTS: usize = 8;
/// Room for a loan: an invalidation that was put off, a registration, and a frame.
const LOAN_ROOM: u16 = 3;
/// Room for a transfer: its data, the read that follows a write on iWARP, and a frame.
const TRANSFER_ROOM: u16 = DATA_REQUESTS as u16 + 2;

/// Bytes of fragmented memory that are copied in one spell with interrupts off.
const BOUNCED_MAX: u32 = 1 << 20;

/// The flags of an MR that a peer may access in this way.
pub(super) fn remote_flags(access: Access) -> u32 {
    let write = bindings::IB_ACCESS_REMOTE_WRITE | bindings::IB_ACCESS_LOCAL_WRITE;
    (u32::from(access.allows(Access::READ)) * bindings::IB_ACCESS_REMOTE_READ)
        | (u32::from(access.allows(Access::WRITE)) * write)
}

/// A queue pair's send queue and MRs, as the protocol uses them.
pub(crate) struct BulkDevice {
    pub(super) send_queue: SendQueue,
    pub(crate) pool: MrPool,
    /// Only on iWARP.
    pub(super) fence: Option<WriteFence>,
    /// The key that the frame in hand has invalidated.
    pub(crate) invalidated: Option<u32>,
    /// The most entries in a write and in a read.
    write_sges: usize,
    read_sges: usize,
    /// The entries beyond which the device reads faster into an MR.
    read_entries: usize,
    /// Bytes bounced since [`Self::take_bounce_limit_hit`].
    pub(super) bounced_bytes: u32,
    has_mrs: bool,
    invalidates_locally: bool,
}

/// Registers what a slot's table has chosen. The slot has just been taken from the pool.
fn register(
    send_queue: &mut SendQueue,
    (index, slot): (u32, &mut MrSlot),
    (direction, purpose): (Direction, MappingKind),
    access: u32,
) -> Result<(RemoteRange, bindings::ib_sge)> {
    let (mr, tag) = (
        slot.mr.as_mut().ok_or(EINVAL)?,
        WrTag::Slot { index, last: false },
    );
    let old_key = mr.remote_key();
    // SAFETY: By the slot's invariant, as it was free.
    let extent = unsafe { mr.map(&mut slot.sg_table, direction, purpose) }?;
    // Not before: a failure frees the slot, and no work request may name the MR of a free slot.
    if core::mem::take(&mut slot.is_registered) {
        send_queue.push(Verb::Invalidate(old_key), &[], tag, false);
    }
    let verb = Verb::Register {
        mr: mr.as_ptr(),
        key: extent.rkey,
        access,
    };
    send_queue.push(verb, &[], tag, false);
    let sge = bindings::ib_sge {
        addr: extent.addr,
        length: extent.len,
        lkey: mr.local_key(),
    };
    Ok((extent, sge))
}

/// Queues work requests of `width` entries for all that a slot has mapped.
fn push_listed(
    send_queue: &mut SendQueue,
    (index, slot): (u32, &MrSlot),
    (verb, mut remote): (fn(RemoteRange) -> Verb, RemoteRange),
    width: usize,
    ends_use: bool,
) {
    let (mut sges, mut rest) = (
        <[bindings::ib_sge; SGE_MAX]>::default(),
        slot.sg_table.sges(),
    );
    while rest.len() > 0 {
        let (count, mut len) = (rest.len().min(width).min(SGE_MAX), 0);
        for (to, from) in sges[..count].iter_mut().zip(&mut rest) {
            len += u64::from(from.length);
            *to = from;
        }
        let last = ends_use && rest.len() == 0;
        send_queue.push(
            verb(remote),
            &sges[..count],
            WrTag::Slot { index, last },
            last,
        );
        remote.addr = remote.addr.wrapping_add(len);
    }
}

impl BulkDevice {
    pub(super) fn new(
        domain: &ProtectionDomain,
        mut send_queue: SendQueue,
        sges: usize,
        fence: Option<WriteFence>,
    ) -> Self {
        if let Some(fence) = &fence {
            send_queue.push(fence.register_verb(), &[], WrTag::Plain, false);
        }
        let (limits, caps) = (domain.device_attr(), domain.caps());
        let read_sges = (limits.max_sge_rd as usize).clamp(1, sges);
        let read_entries = match limits.max_sgl_rd as usize {
            0 => read_sges * DATA_REQUESTS,
            best => best.min(read_sges),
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
            has_mrs: caps.mr_pages > 0,
            invalidates_locally: caps.invalidates_locally,
        }
    }

    /// The queue pair has been destroyed.
    pub(super) fn shut_down(&mut self) {
        self.send_queue.shut_down();
        self.pool.unmap_all();
    }

    /// Invalidates the MRs that wait for that, as far as the send queue has room.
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
        self.bounced_bytes < BOUNCED_MAX && self.send_queue.has_room(requests)
    }

    /// Ends a spell with interrupts off. Returns whether work may have been refused for its length,
    /// which no completion will tell.
    pub(crate) fn take_bounce_limit_hit(&mut self) -> bool {
        core::mem::take(&mut self.bounced_bytes) >= BOUNCED_MAX
    }

    fn key_of(&mut self, index: u32) -> Option<u32> {
        Some(self.pool.slot(index)?.mr.as_ref()?.remote_key())
    }

    /// Starts a use of a slot that has been taken, or gives the slot back.
    fn settle<T>(
        &mut self,
        index: u32,
        started: Result<(T, MrSlotState)>,
    ) -> Result<T, DeviceRefusal> {
        match (started, self.pool.slot(index)) {
            (Ok((result, state)), Some(slot)) => {
                slot.state = state;
                self.bounced_bytes += slot.sg_table.bounced_bytes();
                Ok(result)
            }
            (started, _) => {
                self.pool.free(index);
                match started {
                    Err(error) if error == ENOMEM => Err(DeviceRefusal::NoResources),
                    _ => Err(DeviceRefusal::Permanent),
                }
            }
        }
    }

    /// On iWARP the answer to a read is a write by the peer, to one registered range.
    fn read_on_iwarp(
        &mut self,
        index: u32,
        range: ClientRange,
        remote: RemoteRange,
    ) -> Result<u32> {
        let slot = self.pool.slot(index).ok_or(EINVAL)?;
        slot.sg_table.select(range, MapLimit::Pages);
        let (mapping, flags) = (
            (Direction::FromDevice, MappingKind::Transfer),
            remote_flags(Access::WRITE),
        );
        let (sink, sge) = register(&mut self.send_queue, (index, slot), mapping, flags)?;
        let verb = Verb::ReadAndInvalidate(remote, sink.rkey);
        self.send_queue
            .push(verb, &[sge], WrTag::Slot { index, last: true }, true);
        Ok(sink.len)
    }

    /// Reads or writes by a list of entries, or by an MR if that covers more.
    fn read_or_write(
        &mut self,
        index: u32,
        range: ClientRange,
        remote: RemoteRange,
        is_read: bool,
    ) -> Result<u32> {
        let (verb, direction, width, entries): (fn(RemoteRange) -> Verb, _, _, _) = match is_read {
            true => (
                Verb::Read,
                Direction::FromDevice,
                self.read_sges,
                self.read_entries,
            ),
            false => (
                Verb::Write,
                Direction::ToDevice,
                self.write_sges,
                self.write_sges * DATA_REQUESTS,
            ),
        };
        let proof = self.fence.as_ref().map(WriteFence::read_verb).transpose()?;
        let (slot, last) = (self.pool.slot(index).ok_or(EINVAL)?, proof.is_none());
        let listed = slot.sg_table.select(range, MapLimit::Entries(entries));
        let may_register = listed < range.len && self.has_mrs && self.invalidates_locally;
        let len = if may_register && slot.sg_table.select(range, MapLimit::Pages) > listed {
            let flags = u32::from(is_read) * bindings::IB_ACCESS_LOCAL_WRITE;
            let mapping = (direction, MappingKind::Transfer);
            let (_, sge) = register(&mut self.send_queue, (index, slot), mapping, flags)?;
            // Invalidating it now would need a fence, which holds up all later work.
            slot.is_registered = true;
            let len = sge.length;
            self.send_queue
                .push(verb(remote), &[sge], WrTag::Slot { index, last }, last);
            len
        } else {
            if listed < range.len {
                slot.sg_table
                    .select(range, MapLimit::Entries(width * DATA_REQUESTS));
            }
            let len = slot.sg_table.map(direction, MappingKind::Transfer)?;
            push_listed(
                &mut self.send_queue,
                (index, slot),
                (verb, remote),
                width,
                last,
            );
            len
        };
        if let Some((read, sink)) = proof {
            self.send_queue
                .push(read, &[sink], WrTag::Slot { index, last: true }, true);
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
        span: LocalRange<'_, ClientMemory>,
        access: Access,
        is_shared: bool,
        claim: MrPriority,
    ) -> Result<(MrId, RemoteRange), DeviceRefusal> {
        if !self.has_mrs {
            return Err(DeviceRefusal::Permanent);
        }
        if !self.has_room(LOAN_ROOM) {
            return Err(DeviceRefusal::SendQueueFull);
        }
        let direction = match access {
            Access::READ => Direction::ToDevice,
            Access::WRITE => Direction::FromDevice,
            _ => Direction::Both,
        };
        let purpose = if is_shared {
            MappingKind::Shared
        } else {
            MappingKind::Loan
        };
        let (index, slot) = self.pool.take(claim)?;
        slot.sg_table.select(
            ClientRange::new(*span.memory, span.offset, span.len),
            MapLimit::Pages,
        );
        let lent = register(
            &mut self.send_queue,
            (index, slot),
            (direction, purpose),
            remote_flags(access),
        );
        self.settle(
            index,
            lent.map(|(extent, _)| ((MrId(index), extent), MrSlotState::Lent)),
        )
    }

    fn reclaim(&mut self, MrId(index): MrId, token: WorkToken) -> bool {
        let invalidated = self
            .invalidated
            .filter(|_| self.pool.domain.caps().invalidates_remotely);
        let is_invalid = invalidated.is_some() && self.key_of(index) == invalidated;
        let Some(slot) = self
            .pool
            .slot(index)
            .filter(|slot| slot.state == MrSlotState::Lent)
        else {
            return false;
        };
        if is_invalid {
            self.invalidated = None;
            self.pool.free(index);
        } else {
            slot.state = MrSlotState::Finishing(token, WorkResult::Reclaimed);
            self.pool.push_to_invalidate(index);
            self.invalidate_waiting();
        }
        is_invalid
    }

    fn transfer(
        &mut self,
        span: LocalRange<'_, ClientMemory>,
        remote: RemoteRange,
        access: Access,
        claim: MrPriority,
        token: WorkToken,
    ) -> Result<u32, DeviceRefusal> {
        if !self.has_room(TRANSFER_ROOM) {
            return Err(DeviceRefusal::SendQueueFull);
        }
        let range = ClientRange::new(*span.memory, span.offset, span.len.min(remote.len));
        let (index, _) = self.pool.take(claim)?;
        let moved = match access {
            Access::READ if self.fence.is_some() => self.read_on_iwarp(index, range, remote),
            _ => self.read_or_write(index, range, remote, access == Access::READ),
        };
        self.settle(
            index,
            moved.map(|len| {
                (
                    len,
                    MrSlotState::Finishing(token, WorkResult::Transferred(len)),
                )
            }),
        )
    }

    fn now_ns(&self) -> u64 {
        cpu::monotonic_ns()
    }
}
