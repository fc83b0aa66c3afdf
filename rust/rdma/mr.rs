// SPDX-License-Identifier: GPL-2.0

//! Fast-registration MRs, which are allocated once and registered by a work request for each use.

use kernel::{error::from_err_ptr, prelude::*, sync::Arc};

use super::{
    dma::Direction,
    pd::ProtectionDomain,
    sg::{MappingKind, SgTable},
};
use crate::{bindings, proto::msg::device::RemoteRange};

/// An MR of one connection. Creating or dropping an MR sleeps; the other methods do not.
///
/// # Invariants
///
/// `mr` is a valid MR in `domain` that this value owns, and is counted in the domain's charge.
pub(super) struct Mr {
    mr: *mut bindings::ib_mr,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: An `ib_mr` is not tied to the thread that allocated it.
unsafe impl Send for Mr {}

impl Mr {
    pub(super) fn new(domain: &Arc<ProtectionDomain>, pages: u32) -> Result<Self> {
        domain.charge.charge_mr()?;
        // SAFETY: The domain is valid by its invariant, and the MR keeps a reference to the domain.
        let mr = from_err_ptr(unsafe {
            bindings::ib_alloc_mr(domain.as_ptr(), bindings::IB_MR_TYPE_MEM_REG, pages)
        });
        // INVARIANT: The MR is new, and has been counted.
        Ok(Self {
            mr: mr.inspect_err(|_| domain.charge.uncharge_mr())?,
            domain: domain.clone(),
        })
    }

    pub(super) fn as_ptr(&self) -> *mut bindings::ib_mr {
        self.mr
    }

    /// Maps as much of what `table` has selected as the MR can hold, and gives the MR a new key.
    /// The caller then posts the registration.
    ///
    /// # Safety
    ///
    /// `table` must belong to the MR's domain. The device must have executed every work request
    /// that names the MR, and the peer must not be able to reach the MR.
    pub(super) unsafe fn map(
        &mut self,
        table: &mut SgTable,
        direction: Direction,
        kind: MappingKind,
    ) -> Result<RemoteRange> {
        let page_size = self.domain.caps.page_size;
        let mut len = table.map(direction, kind)?;
        loop {
            let (list, segments) = table.as_raw();
            // SAFETY: `table` has just mapped `segments` segments of the list. The caller
            // guarantees that it did so for the MR's device, and that the MR is not in use.
            let taken = unsafe {
                bindings::ib_map_mr_sg(self.mr, list, segments, core::ptr::null_mut(), page_size)
            };
            // SAFETY: `mr` is valid by the type invariant, and only the call above writes these.
            let (addr, covered) = unsafe { ((*self.mr).iova, (*self.mr).length) };
            // `taken` is 0 if the MR covers only a part of the first segment, which is no error.
            if taken < 0 || covered == 0 || covered > u64::from(len) {
                table.release();
                return Err(EIO);
            }
            if covered == u64::from(len) {
                let next = (self.remote_key() as u8).wrapping_add(1);
                // SAFETY: `mr` is valid by the type invariant, and the caller guarantees that its
                // old key is not in use.
                unsafe { bindings::ib_update_fast_reg_key(self.mr, next) };
                let rkey = self.remote_key();
                return Ok(RemoteRange { addr, rkey, len });
            }
            // Bounce buffers and large pages can leave gaps where the CPU's pages had none, and an
            // MR ends at a gap. The rest must not stay mapped, because unmapping a bounce buffer
            // later would copy stale bytes over the client's memory.
            len = table.shorten(covered as u32)?;
        }
    }

    /// The rkey that the latest [`Self::map`] has set.
    pub(super) fn remote_key(&self) -> u32 {
        // SAFETY: `mr` is valid by the type invariant, and only `map` changes its keys.
        unsafe { (*self.mr).rkey }
    }

    pub(super) fn local_key(&self) -> u32 {
        // SAFETY: `mr` is valid by the type invariant, and only `map` changes its keys.
        unsafe { (*self.mr).lkey }
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, `self` owns the MR, and `domain` is still valid.
        unsafe { bindings::ib_dereg_mr(self.mr) };
        self.domain.charge.uncharge_mr();
    }
}
