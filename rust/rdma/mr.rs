// SPDX-License-Identifier: GPL-2.0

//! Memory regions for fast registration.

use kernel::{error::from_err_ptr, prelude::*};

use super::{
    dma::Direction,
    pd::Domain,
    sg::{page_size, Purpose, Shape, Span, Table},
};
use crate::bindings;

/// A range of registered memory, as a peer names it.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) addr: u64,
    pub(crate) rkey: u32,
    pub(crate) len: u32,
}

/// A memory region, and the table through which its memory is mapped.
///
/// # Invariants
///
/// `mr` is a live region in the table's domain, with room for a page for each entry of the table.
pub(super) struct Region {
    mr: *mut bindings::ib_mr,
    pub(super) table: Table,
}

// SAFETY: Any thread may use or free a region and its mapping.
unsafe impl Send for Region {}

impl Region {
    /// Allocates a region of `pages` pages, or as many as the device allows.
    pub(super) fn new(domain: &Domain, pages: u32) -> Result<Self> {
        let pages = pages.min(domain.limits().max_fast_reg_page_list_len);
        let table = Table::new(domain, pages)?;
        // SAFETY: The domain is live, and the table keeps it so.
        let mr = from_err_ptr(unsafe {
            bindings::ib_alloc_mr(domain.as_ptr(), bindings::IB_MR_TYPE_MEM_REG, pages)
        })?;
        // INVARIANT: The region is new.
        Ok(Self { mr, table })
    }

    pub(super) fn as_ptr(&self) -> *mut bindings::ib_mr {
        self.mr
    }

    /// Maps as much of `span` as the region can hold, and gives the region a new key.
    ///
    /// # Safety
    ///
    /// The region must be invalid, and no work request may name it.
    pub(super) unsafe fn load(
        &mut self,
        mut span: Span,
        direction: Direction,
        purpose: Purpose,
    ) -> Result<Extent> {
        let page_size = page_size(self.table.domain());
        loop {
            let len = self.table.map(span, Shape::Pages, direction, purpose)?;
            let (list, segments) = self.table.as_raw();
            // SAFETY: The list is mapped, and the device does not use the region.
            let (taken, addr, covered) = unsafe {
                let no_offset = core::ptr::null_mut();
                let taken = bindings::ib_map_mr_sg(self.mr, list, segments, no_offset, page_size);
                (taken, (*self.mr).iova, (*self.mr).length)
            };
            // Part of the first segment counts as none taken.
            if taken < 0 || covered == 0 || covered > u64::from(len) {
                self.table.unmap();
                return Err(EIO);
            }
            if covered == u64::from(len) {
                // SAFETY: The device does not use the region.
                let rkey = unsafe {
                    bindings::ib_update_fast_reg_key(
                        self.mr,
                        ((*self.mr).rkey as u8).wrapping_add(1),
                    );
                    (*self.mr).rkey
                };
                return Ok(Extent { addr, rkey, len });
            }
            // Bounce buffers and large pages can leave gaps where the CPU's pages had none. No more
            // may stay mapped than is used, since unmapping would copy stale bytes over the rest.
            span.len = covered as u32;
        }
    }

    /// The key of the latest [`Self::load`].
    pub(super) fn key(&self) -> u32 {
        // SAFETY: The region is live, and only `load` changes its key.
        unsafe { (*self.mr).rkey }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: By the invariant. The table is unmapped afterwards.
        unsafe { bindings::ib_dereg_mr(self.mr) };
    }
}
