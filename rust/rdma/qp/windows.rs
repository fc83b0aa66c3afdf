// SPDX-License-Identifier: GPL-2.0

//! Bulk data: lending memory to the peer, and reading and writing the peer's.
//!
//! A window holds all that one such use needs, so using it allocates nothing. Each use covers as
//! much of the memory as fits, and the caller goes on from there.

use kernel::prelude::*;

use super::{chain::Verb, fence::Fence, tag::Tag, QueuePair};
use crate::{
    bindings,
    rdma::{
        dma::Direction,
        mr::Region,
        sg::{Purpose, Shape, Span},
        Extent, Wire,
    },
};

/// The most entries in one work request.
pub(super) const SGE_MAX: usize = 16;
/// The most work requests that carry the data of one read or write.
const DATA_REQUESTS: usize = 8;
/// The most work requests of one step: a write on iWARP is followed by a read.
const STEP_REQUESTS: u16 = DATA_REQUESTS as u16 + 1;
/// The windows' share of the send queue.
pub(super) const WINDOW_DEPTH: u16 = 39;

/// What the peer may do to memory that is lent to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    ReadWrite,
}

impl Access {
    pub(super) fn flags(self) -> u32 {
        const READ: u32 = bindings::IB_ACCESS_REMOTE_READ;
        const WRITE: u32 = bindings::IB_ACCESS_REMOTE_WRITE | bindings::IB_ACCESS_LOCAL_WRITE;
        match self {
            Self::Read => READ,
            Self::Write => WRITE,
            Self::ReadWrite => READ | WRITE,
        }
    }

    fn direction(self) -> Direction {
        match self {
            Self::Read => Direction::ToDevice,
            Self::Write => Direction::FromDevice,
            Self::ReadWrite => Direction::Both,
        }
    }
}

/// Names a window of one queue pair.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct WindowId(u16);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Idle,
    Lent,
    /// Work requests are posted, after which the window is idle and the token is reported.
    Ending(u32),
}

/// # Invariants
///
/// While `state` is idle, the region is invalid and no work request names it or its memory.
pub(super) struct Window {
    region: Region,
    state: Use,
}

impl QueuePair {
    /// Allocates a window of up to `pages` pages. May sleep.
    pub(crate) fn add_window(&mut self, pages: u32) -> Result<WindowId> {
        let index = u16::try_from(self.windows.len()).map_err(|_| ENOSPC)?;
        // INVARIANT: A new region is invalid.
        let window = Window {
            region: Region::new(self.domain(), pages)?,
            state: Use::Idle,
        };
        self.windows.push(window, GFP_KERNEL)?;
        Ok(WindowId(index))
    }

    /// Whether the send queue can take a step on a window. If not, a completion will follow.
    pub(crate) fn has_room(&self) -> bool {
        self.window_requests + STEP_REQUESTS <= WINDOW_DEPTH
    }

    /// Lets the peer access the start of `span`. Any frame sent from now on may carry the extent.
    pub(crate) fn lend(
        &mut self,
        id: WindowId,
        span: Span,
        access: Access,
        purpose: Purpose,
    ) -> Result<Extent> {
        let (extent, register) = self.load(id, span, access, purpose, Use::Lent)?;
        self.queue_step(id, register, &[], Some(1), false)?;
        Ok(extent)
    }

    /// Takes lent memory back. When `token` is reported, the peer can no longer reach it, and the
    /// CPU sees what the peer wrote.
    pub(crate) fn reclaim(&mut self, id: WindowId, token: u32) -> Result {
        let window = self.window(id, Use::Lent)?;
        window.state = Use::Ending(token);
        let key = window.region.key();
        self.queue_step(id, Verb::Invalidate(key), &[], Some(1), true)
    }

    /// Reads from `remote` into the start of `span`, and returns how many bytes that covers.
    /// `token` is reported when they are in place.
    pub(crate) fn read(
        &mut self,
        id: WindowId,
        mut span: Span,
        remote: Extent,
        token: u32,
    ) -> Result<u32> {
        span.len = span.len.min(remote.len);
        if self.binding.wire != Wire::Iwarp {
            let width = self.read_sges;
            let len = self.map(id, span, width, Direction::FromDevice, token)?;
            self.queue_data(id, Verb::Read, remote, width, true)?;
            return Ok(len);
        }
        // On iWARP the answer to a read is a write by the peer, to one registered range.
        let state = Use::Ending(token);
        let (sink, register) = self.load(id, span, Access::Write, Purpose::Transfer, state)?;
        let sge = bindings::ib_sge {
            addr: sink.addr,
            length: sink.len,
            lkey: sink.rkey,
        };
        self.queue_step(id, register, &[], None, false)?;
        self.queue_step(
            id,
            Verb::ReadAndInvalidate(remote, sink.rkey),
            &[sge],
            Some(2),
            true,
        )?;
        Ok(sink.len)
    }

    /// Writes the start of `span` to `remote`, and returns how many bytes that covers. `token` is
    /// reported when the peer's device has accepted them.
    pub(crate) fn write(
        &mut self,
        id: WindowId,
        mut span: Span,
        remote: Extent,
        token: u32,
    ) -> Result<u32> {
        span.len = span.len.min(remote.len);
        let proof = self.fence.as_ref().map(Fence::read).transpose()?;
        let width = self.write_sges;
        let len = self.map(id, span, width, Direction::ToDevice, token)?;
        let requests = self.queue_data(id, Verb::Write, remote, width, proof.is_none())?;
        if let Some((read, sink)) = proof {
            self.queue_step(id, read, &[sink], Some(requests + 1), true)?;
        }
        Ok(len)
    }

    /// The token of the use that a window's outstanding work requests end.
    pub(super) fn token(&self, index: u16) -> Option<u32> {
        match self.windows.get(usize::from(index))?.state {
            Use::Ending(token) => Some(token),
            Use::Idle | Use::Lent => None,
        }
    }

    /// Gives all memory back to the CPU. The queue pair must have been destroyed.
    pub(super) fn unmap_windows(&mut self) {
        for window in &mut self.windows {
            window.region.table.unmap();
        }
    }

    /// Ends a window's use, after its last work request has succeeded.
    pub(super) fn finish_window(&mut self, index: u16) -> Option<u32> {
        let token = self.token(index)?;
        let window = self.windows.get_mut(usize::from(index))?;
        window.region.table.unmap();
        // INVARIANT: Each use that registers the region ends by invalidating it.
        window.state = Use::Idle;
        Some(token)
    }

    /// The window for a new step, if it is in `state` and the send queue has room.
    fn window(&mut self, id: WindowId, state: Use) -> Result<&mut Window> {
        if !self.may_send || !self.has_room() {
            return Err(EAGAIN);
        }
        let slot = self.windows.get_mut(usize::from(id.0));
        slot.filter(|window| window.state == state).ok_or(EINVAL)
    }

    /// Starts a use that needs the region, and returns the request that registers it.
    fn load(
        &mut self,
        id: WindowId,
        span: Span,
        access: Access,
        purpose: Purpose,
        state: Use,
    ) -> Result<(Extent, Verb)> {
        let window = self.window(id, Use::Idle)?;
        // SAFETY: By the invariant, as the window is idle.
        let extent = unsafe { window.region.load(span, access.direction(), purpose) }?;
        window.state = state;
        let register = Verb::Register {
            mr: window.region.as_ptr(),
            key: extent.rkey,
            access: access.flags(),
        };
        Ok((extent, register))
    }

    /// Starts a use whose work requests list the memory themselves, `width` entries in each.
    fn map(
        &mut self,
        id: WindowId,
        span: Span,
        width: usize,
        direction: Direction,
        token: u32,
    ) -> Result<u32> {
        let window = self.window(id, Use::Idle)?;
        let (table, shape) = (
            &mut window.region.table,
            Shape::Entries(width * DATA_REQUESTS),
        );
        let len = table.map(span, shape, direction, Purpose::Transfer)?;
        window.state = Use::Ending(token);
        Ok(len)
    }

    /// Queues work requests for all that [`Self::map`] mapped, and returns their number.
    fn queue_data(
        &mut self,
        id: WindowId,
        verb: fn(Extent) -> Verb,
        mut remote: Extent,
        width: usize,
        ends_use: bool,
    ) -> Result<u16> {
        let mut sges: [bindings::ib_sge; SGE_MAX] = Default::default();
        let mut requests = 0;
        loop {
            let window = self.windows.get(usize::from(id.0));
            let rest = window
                .ok_or(EINVAL)?
                .region
                .table
                .sges()
                .skip(usize::from(requests) * width);
            let (count, is_final) = (rest.len().min(width), rest.len() <= width);
            sges.iter_mut().zip(rest).for_each(|(to, from)| *to = from);
            let sges = sges.get(..count).ok_or(EINVAL)?;

            requests += 1;
            let last = is_final && ends_use;
            self.queue_step(id, verb(remote), sges, last.then_some(requests), last)?;
            if is_final {
                return Ok(requests);
            }
            let len: u64 = sges.iter().map(|sge| u64::from(sge.length)).sum();
            remote.addr = remote.addr.wrapping_add(len);
        }
    }

    /// Queues one work request. It is signalled if it `completes` a number of them.
    fn queue_step(
        &mut self,
        id: WindowId,
        verb: Verb,
        sges: &[bindings::ib_sge],
        completes: Option<u16>,
        last: bool,
    ) -> Result {
        let tag = Tag::Window {
            index: id.0,
            requests: completes.unwrap_or(0),
            last,
        };
        self.window_requests += 1;
        self.queue(verb, sges, tag, completes.is_some())
    }
}
