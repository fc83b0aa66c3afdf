// SPDX-License-Identifier: GPL-2.0

//! What a device can do, where its attributes alone do not say so or cost a call to ask.

use kernel::page::PAGE_SIZE;

use crate::bindings;

/// Pages that one MR covers, if the device allows as many.
const MR_PAGES: u32 = 256;

#[derive(Clone, Copy)]
pub(super) struct DeviceCaps {
    /// The size of the pages in its MRs: the least that it has, from 4 KiB on. A device may take
    /// another size without an error, and then reach the wrong memory.
    pub(super) page_size: u32,
    /// The longest entry that can be mapped for it.
    pub(super) segment_max: u32,
    /// Pages of an MR, or 0 if it cannot register memory by a work request.
    pub(super) mr_pages: u32,
    /// It takes `IB_WR_LOCAL_INV`. hns does not, and no capability bit says so.
    pub(super) invalidates_locally: bool,
    /// A key that a SEND has invalidated is dead. siw lets a read that is under way go on, and does
    /// not check that the key has been registered yet.
    pub(super) invalidates_remotely: bool,
    /// The most inline data that is worth asking for. bnxt_re grants more than it then takes.
    pub(super) inline_max: u32,
    /// The most entries of a work request that leave room for inline data.
    pub(super) sges_max: u32,
    pub(super) vectors: u32,
    /// The NUMA node of its adapter, or a negative number.
    pub(super) numa_node: i32,
}

impl DeviceCaps {
    /// # Safety
    ///
    /// `device` must be registered.
    pub(super) unsafe fn of(device: *mut bindings::ib_device) -> Self {
        // SAFETY: By the contract. These members are constant, and a registered device has its parent.
        let (limits, driver, vectors, segment_max, numa_node) = unsafe {
            (
                &(*device).attrs,
                (*device).ops.driver_id,
                (*device).num_comp_vectors,
                bindings::ib_dma_max_seg_size(device),
                bindings::ibdev_to_node(device),
            )
        };
        let sizes = limits.page_size_cap as u32 & !0xfff;
        let registers =
            limits.device_cap_flags & bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64 != 0;
        let mr_pages = limits
            .max_fast_reg_page_list_len
            .min(MR_PAGES * u32::from(registers));
        Self {
            page_size: 1u32
                .checked_shl(sizes.trailing_zeros())
                .unwrap_or(PAGE_SIZE as u32),
            segment_max,
            mr_pages,
            invalidates_remotely: mr_pages > 0 && driver != bindings::RDMA_DRIVER_SIW,
            invalidates_locally: driver != bindings::RDMA_DRIVER_HNS,
            inline_max: match driver {
                bindings::RDMA_DRIVER_BNXT_RE => 96,
                _ => u32::MAX,
            },
            sges_max: match driver {
                bindings::RDMA_DRIVER_BNXT_RE => limits.max_send_sge.min(12),
                _ => limits.max_send_sge,
            },
            vectors: vectors.max(1) as u32,
            numa_node,
        }
    }

    /// Entries of the table that goes with an MR, or that stands alone.
    pub(super) fn sg_table_size(&self) -> u32 {
        Some(self.mr_pages).filter(|&it| it > 0).unwrap_or(MR_PAGES)
    }
}
