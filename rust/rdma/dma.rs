// SPDX-License-Identifier: GPL-2.0

//! Buffers that stay mapped for one device.

use kernel::alloc::flags::GFP_KERNEL_ACCOUNT;
use kernel::prelude::*;

use super::pd::ProtectionDomain;
use crate::bindings;

/// Which way data moves.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    ToDevice,
    FromDevice,
    Both,
}

impl Direction {
    pub(super) fn raw(self) -> bindings::dma_data_direction {
        match self {
            Self::ToDevice => bindings::dma_data_direction::DMA_TO_DEVICE,
            Self::FromDevice => bindings::dma_data_direction::DMA_FROM_DEVICE,
            Self::Both => bindings::dma_data_direction::DMA_BIDIRECTIONAL,
        }
    }
}

/// A buffer with a streaming mapping.
///
/// Its user tracks whether the CPU or the device owns it, and must not touch its bytes or drop it
/// while a work request names it.
///
/// # Invariants
///
/// All of `bytes` is mapped at `address`, in `direction`, for the device of `domain`.
pub(super) struct DmaBuffer {
    bytes: KVec<u8>,
    address: u64,
    local_key: u32,
    needs_sync: bool,
    direction: Direction,
    domain: ProtectionDomain,
}

impl DmaBuffer {
    /// Allocates a zeroed buffer, which the device owns.
    fn new(domain: &ProtectionDomain, size: u16, direction: Direction) -> Result<Self> {
        let mut bytes = KVec::<u8>::zeroed(size.into(), GFP_KERNEL_ACCOUNT)?;
        let (device, data) = (domain.device(), bytes.as_mut_ptr().cast());
        // SAFETY: The domain keeps the device, and the memory is from `kmalloc`.
        let address =
            unsafe { bindings::ib_dma_map_single(device, data, bytes.len(), direction.raw()) };
        // SAFETY: The domain keeps the device.
        if unsafe { bindings::ib_dma_mapping_error(device, address) } != 0 {
            return Err(ENOMEM);
        }
        // INVARIANT: The mapping succeeded.
        Ok(Self {
            bytes,
            address,
            local_key: domain.local_key(),
            // SAFETY: The domain keeps the device, and the address is one of its mappings.
            needs_sync: unsafe { bindings::ib_dma_need_sync(device, address) },
            direction,
            domain: domain.clone(),
        })
    }

    pub(super) fn new_array(
        domain: &ProtectionDomain,
        count: usize,
        size: u16,
        direction: Direction,
    ) -> Result<KVec<Self>> {
        let mut buffers = KVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            buffers.push(Self::new(domain, size, direction)?, GFP_KERNEL)?;
        }
        Ok(buffers)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    /// Describes the first `len` bytes, or all if there are fewer, to the device.
    pub(super) fn sge(&self, len: usize) -> bindings::ib_sge {
        bindings::ib_sge {
            addr: self.address,
            length: len.min(self.bytes.len()) as u32,
            lkey: self.local_key,
        }
    }

    /// Whether the device could use memory at the same time as the CPU. Only a mapping can tell.
    pub(super) fn is_device_coherent(&self) -> bool {
        // An IOMMU bounces, if at all, only what is not aligned to its pages.
        let Some(part) = self.bytes.get(1..2) else {
            return false;
        };
        let (device, direction) = (self.domain.device(), Direction::ToDevice.raw());
        let mut list = bindings::scatterlist::default();
        // SAFETY: The domain keeps the device, and the memory is from `kmalloc`. A coherent mapping
        // neither copies nor flushes, and no work request names this one.
        let status = unsafe {
            bindings::sg_init_one(&mut list, part.as_ptr().cast(), 1);
            let status = bindings::ib_dma_map_list(device, &mut list, 1, direction, true);
            if status > 0 {
                bindings::ib_dma_unmap_list(device, &mut list, 1, direction, true);
            }
            status
        };
        // Only a mapping that needs no bounce buffer gets as far as to lack addresses.
        status > 0 || status == ENOMEM.to_errno()
    }

    /// Takes the first `len` bytes back from the device.
    pub(super) fn sync_for_cpu(&mut self, len: usize) {
        if !self.needs_sync {
            return;
        }
        // SAFETY: By the invariant, the range is mapped in this direction.
        unsafe {
            bindings::ib_dma_sync_single_for_cpu(
                self.domain.device(),
                self.address,
                len.min(self.bytes.len()),
                self.direction.raw(),
            );
        }
    }

    /// Gives the first `len` bytes to the device.
    pub(super) fn sync_for_device(&mut self, len: usize) {
        if !self.needs_sync {
            return;
        }
        // SAFETY: By the invariant, the range is mapped in this direction.
        unsafe {
            bindings::ib_dma_sync_single_for_device(
                self.domain.device(),
                self.address,
                len.min(self.bytes.len()),
                self.direction.raw(),
            );
        }
    }
}

impl Drop for DmaBuffer {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe {
            bindings::ib_dma_unmap_single(
                self.domain.device(),
                self.address,
                self.bytes.len(),
                self.direction.raw(),
            );
        }
    }
}
