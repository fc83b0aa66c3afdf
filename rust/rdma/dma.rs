// SPDX-License-Identifier: GPL-2.0

//! Buffers for frames, which stay mapped for one device.

use kernel::{alloc::flags::GFP_KERNEL_ACCOUNT, prelude::*, sync::Arc};

use super::pd::ProtectionDomain;
use crate::bindings;

pub(super) type Direction = bindings::dma_data_direction;

/// A buffer with a streaming DMA mapping.
///
/// The sender or receiver that has the buffer tracks whether the CPU or the device owns it. While a
/// work request names the buffer, its bytes must not be touched and it must not be dropped.
///
/// # Invariants
///
/// All of `bytes` is mapped at `address`, in `direction`, for the device of `domain`. The domain
/// keeps that device valid.
pub(super) struct DmaBuffer {
    bytes: KVec<u8>,
    address: u64,
    local_key: u32,
    needs_sync: bool,
    direction: Direction,
    domain: Arc<ProtectionDomain>,
}

impl DmaBuffer {
    /// Allocates a zeroed buffer, which the device owns.
    fn new(domain: &Arc<ProtectionDomain>, size: u16, direction: Direction) -> Result<Self> {
        let mut bytes = KVec::<u8>::zeroed(size.into(), GFP_KERNEL_ACCOUNT)?;
        let device = domain.device();
        let (data, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: The domain keeps the device valid. The `len` bytes at `data` are from
        // `kmalloc()`, and so are suitable for DMA.
        let address = unsafe { bindings::ib_dma_map_single(device, data, len, direction) };
        // SAFETY: The domain keeps the device valid, and `address` is the result of a mapping.
        if unsafe { bindings::ib_dma_mapping_error(device, address) } != 0 {
            return Err(ENOMEM);
        }
        // INVARIANT: The mapping succeeded.
        Ok(Self {
            bytes,
            address,
            local_key: domain.local_key(),
            // SAFETY: The domain keeps the device valid, and `address` is mapped for the device.
            needs_sync: unsafe { bindings::ib_dma_need_sync(device, address) },
            direction,
            domain: domain.clone(),
        })
    }

    pub(super) fn new_array(
        domain: &Arc<ProtectionDomain>,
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

    /// Whether the device and the CPU can use the same memory at the same time. This finds out by
    /// asking for a coherent mapping of one byte.
    pub(super) fn is_device_coherent(&self) -> bool {
        // The byte is unaligned, because an IOMMU bounces only what is not aligned to its pages.
        let Some(part) = self.bytes.get(1..2) else {
            return false;
        };
        let device = self.domain.device();
        let direction = Direction::DMA_TO_DEVICE;
        let mut list = bindings::scatterlist::default();
        // SAFETY: The domain keeps the device valid, and the byte is from `kmalloc()`. A coherent
        // mapping neither copies nor flushes, so it does not disturb the buffer's own mapping. It
        // is undone with the same arguments, and no work request names it.
        let status = unsafe {
            bindings::sg_init_one(&mut list, part.as_ptr().cast(), 1);
            let status = bindings::ib_dma_map_list(device, &mut list, 1, direction, true);
            if status > 0 {
                bindings::ib_dma_unmap_list(device, &mut list, 1, direction, true);
            }
            status
        };
        // `ENOMEM` is a lack of DMA addresses, which is found only if no bounce buffer is needed.
        status > 0 || status == ENOMEM.to_errno()
    }

    /// Takes the first `len` bytes, or all if there are fewer, back from the device.
    pub(super) fn sync_for_cpu(&mut self, len: usize) {
        if self.needs_sync {
            let (device, dir) = (self.domain.device(), self.direction);
            let len = len.min(self.bytes.len());
            // SAFETY: By the type invariant, these bytes are mapped for this device and direction.
            unsafe { bindings::ib_dma_sync_single_for_cpu(device, self.address, len, dir) };
        }
    }

    /// Gives the first `len` bytes, or all if there are fewer, to the device.
    pub(super) fn sync_for_device(&mut self, len: usize) {
        if self.needs_sync {
            let (device, dir) = (self.domain.device(), self.direction);
            let len = len.min(self.bytes.len());
            // SAFETY: By the type invariant, these bytes are mapped for this device and direction.
            unsafe { bindings::ib_dma_sync_single_for_device(device, self.address, len, dir) };
        }
    }
}

impl Drop for DmaBuffer {
    fn drop(&mut self) {
        let (device, dir) = (self.domain.device(), self.direction);
        // SAFETY: By the type invariant, these are the arguments and the result of the mapping.
        unsafe { bindings::ib_dma_unmap_single(device, self.address, self.bytes.len(), dir) };
    }
}
