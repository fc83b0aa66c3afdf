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
    /// If the peer can reach it, where and for what.
    loan: Option<(RemoteRange, Access)>,
    rkey: Option<u32>,
    /// For the completion of its transfer or reclaim.
    token: Option<WorkToken>,
    is_transfer: bool,
    claim: MrPriority,
}

#[derive(Default)]
pub struct MrPool {
    /// Those in use.
    mrs: BTreeMap<MrId, Mr>,
    next: u32,
    free: u32,
    /// Those of `free` that are set aside.
    promised: u32,
    is_growing: bool,
    /// What the frame in hand has invalidated.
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
        let (extent, access) = mr.loan?;
        let start = usize::try_from(at.addr.checked_sub(extent.addr)?).ok()?;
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
        self.promised += u32::from(mr.claim == MrPriority::Reserved);
        mr.token
    }

    pub fn grow(&mut self, count: u32) {
        (self.free, self.is_growing) = (self.free + count, false);
    }
}

/// The device of one port.
pub struct PortDevice<'a> {
    pub world: &'a mut World,
    pub port: usize,
}

impl PortDevice<'_> {
    fn pool(&mut self) -> &mut MrPool {
        &mut self.world.ports[self.port].pool
    }

    fn check_free(&mut self, count: u32) -> Result<(), DeviceRefusal> {
        if self.pool().free >= self.pool().promised + count {
            return Ok(());
        }
        if !std::mem::replace(&mut self.pool().is_growing, true) {
            self.world.soon(Task::Grow(self.port));
        }
        Err(DeviceRefusal::NoResources)
    }

    /// Maps some or all of `span`.
    fn map(
        &mut self,
        span: &LocalRange<'_, Buffer>,
        claim: MrPriority,
    ) -> Result<(MrId, u32), DeviceRefusal> {
        if self.world.one_in(60) {
            self.world.tally.count("failed allocations");
            return Err(DeviceRefusal::NoResources);
        }
        match claim {
            MrPriority::Reserved => {
                let left = self.pool().promised.checked_sub(1);
                self.pool().promised = left.expect("no more MRs than were reserved");
            }
            _ => self.check_free(1)?,
        }
        let len = match self.world.one_in(3) {
            true => self.world.rng.u32(span.len.div_ceil(4)..=span.len),
            false => span.len,
        };
        let mr = Mr {
            memory: span.memory.map(span.offset, len),
            loan: None,
            rkey: None,
            token: None,
            is_transfer: false,
            claim,
        };
        let pool = self.pool();
        (pool.free, pool.next) = (pool.free - 1, pool.next + 1);
        pool.mrs.insert(MrId(pool.next), mr);
        Ok((MrId(pool.next), len))
    }

    fn mr(&mut self, id: MrId) -> &mut Mr {
        self.pool().mrs.get_mut(&id).expect("an MR in use")
    }
}

impl QueueDevice<Buffer> for PortDevice<'_> {
    fn reserve(&mut self) -> Result<(), DeviceRefusal> {
        self.check_free(RESERVED_MRS)?;
        self.pool().promised += RESERVED_MRS;
        Ok(())
    }

    fn unreserve(&mut self) {
        self.pool().promised -= RESERVED_MRS;
    }

    fn lend(
        &mut self,
        span: LocalRange<'_, Buffer>,
        access: Access,
        _is_shared: bool,
        claim: MrPriority,
    ) -> Result<(MrId, RemoteRange), DeviceRefusal> {
        let (id, len) = self.map(&span, claim)?;
        let (addr, rkey) = (self.world.rng.u64(..1 << 60), self.world.rng.u32(..));
        let extent = RemoteRange { addr, rkey, len };
        (self.mr(id).loan, self.mr(id).rkey) = (Some((extent, access)), Some(rkey));
        Ok((id, extent))
    }

    fn reclaim(&mut self, id: MrId, token: WorkToken) -> bool {
        let invalidated = self.pool().invalidated;
        let mr = self.mr(id);
        assert!(
            mr.rkey.is_some() && mr.token.is_none(),
            "reclaim of nothing"
        );
        (mr.loan, mr.token) = (None, Some(token));
        if mr.rkey == invalidated {
            self.world.tally.count("keys invalidated by frames");
            self.pool().release(id);
            return true;
        }
        self.world
            .complete(self.port, Completion::Done(id, WorkResult::Reclaimed));
        false
    }

    fn transfer(
        &mut self,
        span: LocalRange<'_, Buffer>,
        mut remote: RemoteRange,
        access: Access,
        claim: MrPriority,
        token: WorkToken,
    ) -> Result<u32, DeviceRefusal> {
        let in_flight = self.pool().mrs.values().filter(|mr| mr.is_transfer).count();
        if in_flight >= self.world.transfers_max {
            self.world.tally.count("full send queues");
            return Err(DeviceRefusal::SendQueueFull);
        }
        assert!(span.len <= remote.len, "a transfer beyond its extent");
        let (id, len) = self.map(&span, claim)?;
        (self.mr(id).token, self.mr(id).is_transfer, remote.len) = (Some(token), true, len);
        let packet = if access == Access::READ {
            Packet::Read(id, remote)
        } else {
            self.world.maybe_strand_write(self.port);
            let (bytes, end) = (self.pool().bytes(id).to_vec(), (span.offset + len) as usize);
            Packet::Write(id, remote, bytes, (span.memory.clone(), end))
        };
        let lane = self.world.ports[self.port]
            .queue
            .as_ref()
            .map_or(0, |it| it.0.lane);
        if span.offset > 0 && lane > 0 {
            self.world.tally.count("later pieces on later lanes");
        }
        self.world.post_if_working(self.port, packet);
        Ok(len)
    }

    fn now_ns(&self) -> u64 {
        (self.world.now + 1) * 1_000_000
    }
}
