// SPDX-License-Identifier: GPL-2.0

//! Memory regions for fast registration.

use kernel::{error::from_err_ptr, prelude::*};

use super::{
    dma::Direction,
    pd::ProtectionDomain,
    sg::{MappingKind, SgTable},
};
use crate::{bindings, proto::msg::device::RemoteRange};

/// # Invariants
///
/// `mr` is a live MR in `domain`, and is counted in the domain's share of its device.
pub(super) struct Mr {
    mr: *mut bindings::ib_mr,
    domain: ProtectionDomain,
}

// SAFETY: Any thread may use or free an MR.
unsafe impl Send for Mr {}

impl Mr {
    /// Allocates an MR of `pages` pages. May sleep.
    pub(super) fn new(domain: &ProtectionDomain, pages: u32) -> Result<Self> {
        domain.charge().charge_mr()?;
        // SAFETY: The domain is live, and the clone keeps it so.
        let mr = from_err_ptr(unsafe {
            bindings::ib_alloc_mr(domain.as_ptr(), bindings::IB_MR_TYPE_MEM_REG, pages)
        });
        // INVARIANT: The MR is new, and has been counted.
        Ok(Self {
            mr: mr.inspect_err(|_| domain.charge().uncharge_mr())?,
            domain: domain.clone(),
        })
    }

    pub(super) fn as_ptr(&self) -> *mut bindings::ib_mr {
        self.mr
    }

    /// Maps as much of what `table` has chosen as the MR can hold, and gives the MR a new key.
    ///
    /// # Safety
    ///
    /// No work request that is outstanding may name the MR, and no peer may be able to reach it.
    pub(super) unsafe fn map(
        &mut self,
        table: &mut SgTable,
        direction: Direction,
        purpose: MappingKind,
    ) -> Result<RemoteRange> {
        let page_size = self.domain.caps().page_size;
        let mut len = table.map(direction, purpose)?;
        loop {
            let (list, segments) = table.as_raw();
            // SAFETY: The list is mapped, and by the contract the device does not use the MR.
            let (taken, addr, covered) = unsafe {
                let no_offset = core::ptr::null_mut();
                let taken = bindings::ib_map_mr_sg(self.mr, list, segments, no_offset, page_size);
                (taken, (*self.mr).iova, (*self.mr).length)
            };
            // Part of the first segment counts as none taken.
            if taken < 0 || covered == 0 || covered > u64::from(len) {
                table.release();
                return Err(EIO);
            }
            if covered == u64::from(len) {
                let next = (self.remote_key() as u8).wrapping_add(1);
                // SAFETY: By the contract the device does not use the MR.
                unsafe { bindings::ib_update_fast_reg_key(self.mr, next) };
                let rkey = self.remote_key();
                return Ok(RemoteRange { addr, rkey, len });
            }
            // Bounce buffers and large pages can leave gaps where the CPU's pages had none. No more
            // may stay mapped than is used, since unmapping would copy stale bytes over the rest.
            len = table.shorten(covered as u32)?;
        }
    }

    /// The keys of the latest [`Self::map`].
    pub(super) fn remote_key(&self) -> u32 {
        // SAFETY: The MR is live, and only `map` changes its keys.
        unsafe { (*self.mr).rkey }
    }

    pub(super) fn local_key(&self) -> u32 {
        // SAFETY: The MR is live, and only `map` changes its keys.
        unsafe { (*self.mr).lkey }
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the MR is live.
        unsafe { bindings::ib_dereg_mr(self.mr) };
        self.domain.charge().uncharge_mr();
    }
}
