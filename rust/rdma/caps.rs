// SPDX-License-Identifier: GPL-2.0

//! A device's capabilities, including the quirks of drivers that its attributes do not show.

use kernel::page::PAGE_SIZE;

use crate::bindings;

/// The pages that one MR covers, if the device allows as many.
const MR_PAGES: u32 = 256;

/// Reads a limit of `ib_device_attr`, whose members may be signed.
pub(super) fn limit(member: impl TryInto<u32>) -> u32 {
    member.try_into().unwrap_or(0)
}

/// Each protection domain has a copy, which does not change.
#[derive(Clone, Copy)]
pub(super) struct DeviceCaps {
    /// The page size of MRs: the smallest that works on the device, from 4 KiB on. A device may
    /// accept an unsupported size without an error, and then access the wrong memory.
    pub(super) page_size: u32,
    /// The cache line less one if the device's DMA is not coherent, and otherwise 0. The device may
    /// write only whole lines then, since the CPU could write back a line over its data.
    pub(super) line_mask: u32,
    /// The longest scatterlist entry that can be mapped for the device.
    pub(super) segment_max: u32,
    /// The pages of an MR, or 0 if the device cannot register memory by a work request.
    pub(super) mr_pages: u32,
    /// The device supports `IB_WR_LOCAL_INV`. hns does not, and no capability bit says so.
    pub(super) invalidates_locally: bool,
    /// Once a SEND has invalidated a key, the peer cannot reach the memory. siw does not ensure
    /// that: it lets a read in progress go on, and does not check that the key is registered yet.
    pub(super) invalidates_remotely: bool,
    /// The most inline data to ask for. bnxt_re grants more than it then accepts.
    pub(super) inline_max: u32,
    /// The most SGEs of a work request that leave room for inline data.
    pub(super) sges_max: u32,
    /// The number of completion vectors, which is at least 1.
    pub(super) vectors: u32,
    /// The adapter's NUMA node, or a negative number.
    pub(super) numa_node: i32,
}

impl DeviceCaps {
    /// # Safety
    ///
    /// `device` must have been registered, and its removal must not complete during the call.
    pub(super) unsafe fn of(device: *mut bindings::ib_device) -> Self {
        // SAFETY: The caller keeps the device, and these members are constant after registration.
        let (attr, ops) = unsafe { (&(*device).attrs, &(*device).ops) };
        let page_sizes = attr.page_size_cap as u32 & !0xfff;
        let smallest_page = match ops.driver_id {
            // Both offer 4 KiB. But rxe copies on to the end of the CPU's page, and erdma programs
            // the CPU's size into every MR.
            bindings::RDMA_DRIVER_RXE | bindings::RDMA_DRIVER_ERDMA => None,
            _ => 1u32.checked_shl(page_sizes.trailing_zeros()),
        };
        let mut mr_pages = attr.max_fast_reg_page_list_len.min(MR_PAGES);
        if attr.device_cap_flags & bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64 == 0 {
            mr_pages = 0;
        }
        let (inline_max, sges_max) = match ops.driver_id {
            bindings::RDMA_DRIVER_BNXT_RE => (96, attr.max_send_sge.min(12)),
            _ => (u32::MAX, attr.max_send_sge),
        };
        Self {
            page_size: smallest_page.unwrap_or(PAGE_SIZE as u32),
            // SAFETY: The caller keeps the device, whose DMA device is valid until its removal.
            segment_max: unsafe { bindings::ib_dma_max_seg_size(device) },
            // SAFETY: The caller keeps the device, whose DMA device is valid until its removal.
            line_mask: unsafe { bindings::ib_dma_line_mask(device) },
            mr_pages,
            invalidates_remotely: mr_pages > 0 && ops.driver_id != bindings::RDMA_DRIVER_SIW,
            invalidates_locally: ops.driver_id != bindings::RDMA_DRIVER_HNS,
            inline_max,
            sges_max: limit(sges_max),
            // SAFETY: The caller keeps the device, and this member is constant after registration.
            vectors: unsafe { (*device).num_comp_vectors }.max(1) as u32,
            // SAFETY: The caller keeps the device, whose parent is valid until its removal.
            numa_node: unsafe { bindings::ibdev_to_node(device) },
        }
    }

    /// The entries of a pool slot's scatterlist: one for each page of the slot's MR, if it has one.
    pub(super) fn sg_table_size(&self) -> u32 {
        match self.mr_pages {
            0 => MR_PAGES,
            pages => pages,
        }
    }
}
