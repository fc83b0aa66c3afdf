// SPDX-License-Identifier: GPL-2.0

//! A queue's device as the protocol uses it: a small pool of MRs, and a short send queue.

use std::cell::RefMut;
use std::collections::BTreeMap;

use ferry_proto::proto::msg::device::{
    Access, DeviceRefusal, LocalRange, MrId, MrPriority, QueueDevice, RemoteRange, WorkResult,
    WorkToken, RESERVED_MRS,
};

use crate::fabric::{Completion, Packet};
use crate::host::{Buffer, Mapping};
use crate::world::{Task, World};

struct Mr {
    memory: Mapping,
    /// The range and the access that the peer has. `None` once the rkey has been invalidated.
    loan: Option<(RemoteRange, Access)>,
    /// Set if the MR was ever lent.
    rkey: Option<u32>,
    /// The token for the completion of the MR's transfer or reclaim.
    token: Option<WorkToken>,
    is_transfer: bool,
    priority: MrPriority,
}

/// The MRs of one QP. A pool starts empty, and grows some time after it has run short.
#[derive(Default)]
pub struct MrPool {
    /// The MRs that are in use.
    mrs: BTreeMap<MrId, Mr>,
    last_id: u32,
    free: u32,
    /// How many of the free MRs are set aside.
    reserved: u32,
    is_growing: bool,
    /// The rkey that the frame being handled has invalidated.
    pub invalidated: Option<u32>,
}

impl MrPool {
    /// Calls `f` on lent memory, if the device allows the access.
    pub fn access<R>(
        &self,
        at: RemoteRange,
        wanted: Access,
        f: impl FnOnce(&mut [u8]) -> R,
    ) -> Option<R> {
        let mr = self.mrs.values().find(|mr| mr.rkey == Some(at.rkey))?;
        let (remote, access) = mr.loan?;
        let start = usize::try_from(at.addr.checked_sub(remote.addr)?).ok()?;
        let mut bytes = mr.memory.bytes();
        let range = bytes.get_mut(start..)?.get_mut(..at.len as usize)?;
        access.allows(wanted).then(|| f(range))
    }

    pub fn bytes(&self, mr: MrId) -> RefMut<'_, [u8]> {
        self.mrs[&mr].memory.bytes()
    }

    /// Returns whether the key was valid.
    pub fn invalidate(&mut self, rkey: u32) -> bool {
        let mr = self.mrs.values_mut().find(|mr| mr.rkey == Some(rkey));
        mr.is_some_and(|mr| mr.loan.take().is_some())
    }

    /// Unmaps an MR, and returns the token of its work.
    pub fn release(&mut self, mr: MrId) -> Option<WorkToken> {
        let mr = self.mrs.remove(&mr).expect("an MR in use");
        self.free += 1;
        self.reserved += u32::from(mr.priority == MrPriority::Reserved);
        mr.token
    }

    pub fn grow(&mut self, count: u32) {
        self.free += count;
        self.is_growing = false;
    }
}

/// The device, as the queue of one QP uses it.
pub struct QpDevice<'a> {
    pub world: &'a mut World,
    pub qp: usize,
}

impl QpDevice<'_> {
    fn pool(&mut self) -> &mut MrPool {
        &mut self.world.qps[self.qp].pool
    }

    /// Fails, and has the pool grow, unless `count` MRs are free and not set aside.
    fn check_free(&mut self, count: u32) -> Result<(), DeviceRefusal> {
        if self.pool().free >= self.pool().reserved + count {
            return Ok(());
        }
        if !std::mem::replace(&mut self.pool().is_growing, true) {
            self.world.soon(Task::GrowPool(self.qp));
        }
        Err(DeviceRefusal::NoResources)
    }

    /// Maps some or all of `range`.
    fn map(
        &mut self,
        range: &LocalRange<'_, Buffer>,
        priority: MrPriority,
    ) -> Result<(MrId, u32), DeviceRefusal> {
        if self.world.one_in(60) {
            self.world.tally.count("failed allocations");
            return Err(DeviceRefusal::NoResources);
        }
        match priority {
            MrPriority::Reserved => {
                let left = self.pool().reserved.checked_sub(1);
                self.pool().reserved = left.expect("no more MRs than were reserved");
            }
            _ => self.check_free(1)?,
        }
        let len = if self.world.one_in(3) {
            self.world.rng.u32(range.len.div_ceil(4)..=range.len)
        } else {
            range.len
        };
        let mr = Mr {
            memory: range.memory.map(range.offset, len),
            loan: None,
            rkey: None,
            token: None,
            is_transfer: false,
            priority,
        };
        let pool = self.pool();
        pool.free -= 1;
        pool.last_id += 1;
        pool.mrs.insert(MrId(pool.last_id), mr);
        Ok((MrId(pool.last_id), len))
    }

    fn mr(&mut self, id: MrId) -> &mut Mr {
        self.pool().mrs.get_mut(&id).expect("an MR in use")
    }
}

impl QueueDevice<Buffer> for QpDevice<'_> {
    fn reserve(&mut self) -> Result<(), DeviceRefusal> {
        self.check_free(RESERVED_MRS)?;
        self.pool().reserved += RESERVED_MRS;
        Ok(())
    }

    fn unreserve(&mut self) {
        self.pool().reserved -= RESERVED_MRS;
    }

    fn lend(
        &mut self,
        range: LocalRange<'_, Buffer>,
        access: Access,
        _is_shared: bool,
        priority: MrPriority,
    ) -> Result<(MrId, RemoteRange), DeviceRefusal> {
        let (id, len) = self.map(&range, priority)?;
        let addr = self.world.rng.u64(..1 << 60);
        let rkey = self.world.rng.u32(..);
        let remote = RemoteRange { addr, rkey, len };
        self.mr(id).loan = Some((remote, access));
        self.mr(id).rkey = Some(rkey);
        Ok((id, remote))
    }

    fn reclaim(&mut self, id: MrId, token: WorkToken) -> bool {
        let invalidated = self.pool().invalidated;
        let mr = self.mr(id);
        assert!(mr.rkey.is_some() && mr.token.is_none(), "a stray reclaim");
        mr.loan = None;
        mr.token = Some(token);
        if mr.rkey == invalidated {
            self.world.tally.count("keys invalidated by frames");
            self.pool().release(id);
            return true;
        }
        self.world
            .complete(self.qp, Completion::Done(id, WorkResult::Reclaimed));
        false
    }

    fn transfer(
        &mut self,
        range: LocalRange<'_, Buffer>,
        mut remote: RemoteRange,
        access: Access,
        priority: MrPriority,
        token: WorkToken,
    ) -> Result<u32, DeviceRefusal> {
        let in_flight = self.pool().mrs.values().filter(|mr| mr.is_transfer).count();
        if in_flight >= self.world.transfers_max {
            self.world.tally.count("full send queues");
            return Err(DeviceRefusal::SendQueueFull);
        }
        assert!(range.len <= remote.len, "a transfer beyond its loan");
        let (id, len) = self.map(&range, priority)?;
        self.mr(id).token = Some(token);
        self.mr(id).is_transfer = true;
        remote.len = len;
        let packet = if access == Access::READ {
            Packet::Read(id, remote)
        } else {
            self.world.maybe_strand_write(self.qp);
            let bytes = self.pool().bytes(id).to_vec();
            let end = (range.offset + len) as usize;
            Packet::Write(id, remote, bytes, range.memory.clone(), end)
        };
        let queue = self.world.qps[self.qp].queue.as_ref();
        if range.offset > 0 && queue.is_some_and(|(id, _)| id.lane > 0) {
            self.world.tally.count("later pieces on later lanes");
        }
        self.world.post_if_working(self.qp, packet);
        Ok(len)
    }

    fn now_ns(&self) -> u64 {
        (self.world.now + 1) * 1_000_000
    }
}
