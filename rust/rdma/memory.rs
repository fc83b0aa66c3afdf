// SPDX-License-Identifier: GPL-2.0

//! Other modules' memory, whichever kind of list describes it.
//!
//! C headers: [`include/linux/scatterlist.h`](srctree/include/linux/scatterlist.h),
//! [`include/linux/bvec.h`](srctree/include/linux/bvec.h)

use core::ptr;

use kernel::{page::PAGE_SIZE, prelude::*};

use crate::{bindings, proto::msg::Memory};

// Every page that a CPU may touch is in the direct map.
static_assert!(cfg!(not(CONFIG_HIGHMEM)));

/// An entry of a list, from which the rest can be reached.
#[derive(Clone, Copy)]
pub(crate) enum MemoryList {
    Sg(*mut bindings::scatterlist),
    Bvec(*const bindings::bio_vec),
    Kvec(*const bindings::kvec),
    /// One range from `kmalloc`, as long as it needs to be.
    Flat(*const u8),
}

impl MemoryList {
    fn is_null(self) -> bool {
        match self {
            Self::Sg(entry) => entry.is_null(),
            Self::Bvec(entry) => entry.is_null(),
            Self::Kvec(entry) => entry.is_null(),
            Self::Flat(start) => start.is_null(),
        }
    }

    /// # Safety
    ///
    /// The entry must be valid.
    unsafe fn len(self) -> usize {
        // SAFETY: The caller vouches for the entry.
        unsafe {
            match self {
                Self::Sg(entry) => (*entry).length as usize,
                Self::Bvec(entry) => (*entry).bv_len as usize,
                Self::Kvec(entry) => (*entry).iov_len,
                Self::Flat(_) => usize::MAX,
            }
        }
    }

    /// # Safety
    ///
    /// The entry must be valid, and not the last of its list.
    unsafe fn next(self) -> Self {
        match self {
            // SAFETY: The caller vouches for the entry.
            Self::Sg(entry) => Self::Sg(unsafe { bindings::sg_next(entry) }),
            Self::Bvec(entry) => Self::Bvec(entry.wrapping_add(1)),
            Self::Kvec(entry) => Self::Kvec(entry.wrapping_add(1)),
            Self::Flat(_) => self,
        }
    }

    /// Whether pages stand behind the entry, which is not so for a user's or an I/O address.
    ///
    /// # Safety
    ///
    /// The entry must be valid.
    unsafe fn has_pages(self) -> bool {
        // SAFETY: The caller vouches for the entry, and the helper takes any address.
        unsafe {
            match self {
                Self::Kvec(entry) if (*entry).iov_len > 0 => {
                    let first = (*entry).iov_base;
                    let last = first.wrapping_byte_add((*entry).iov_len - 1);
                    bindings::address_has_page(first) && bindings::address_has_page(last)
                }
                _ => true,
            }
        }
    }
}

/// A range of a list that belongs to someone else. The list is only read.
///
/// # Invariants
///
/// From `first` on, the list has at least `skip + len` bytes with pages behind them, and is valid
/// whenever this value is used.
#[derive(Clone, Copy)]
pub(crate) struct ClientMemory {
    first: MemoryList,
    skip: u32,
    len: u32,
}

// SAFETY: The list is only read, and belongs to no thread.
unsafe impl Send for ClientMemory {}
// SAFETY: The value never changes, and its owner has given the bytes to Ferry and its devices.
unsafe impl Sync for ClientMemory {}

impl ClientMemory {
    pub(crate) const EMPTY: Self = Self {
        first: MemoryList::Flat(ptr::null()),
        skip: 0,
        len: 0,
    };

    /// Refers to `len` bytes of a list, after its first `offset`. Fails with `EINVAL` if the list
    /// has fewer.
    ///
    /// # Safety
    ///
    /// `list` must be null or have `nents` entries, each within one allocation. The list must not
    /// change, and Ferry and its
    /// devices must be free to access its pages, for as long as any copy of the result is used or
    /// any queue pair has it mapped.
    pub(crate) unsafe fn new(list: MemoryList, nents: u32, offset: u32, len: u32) -> Result<Self> {
        let mut this = Self {
            first: list,
            skip: offset,
            len,
        };
        if len == 0 {
            return Ok(Self::EMPTY);
        }
        let (mut entry, mut missing) = (list, offset as usize + len as usize);
        for left in (0..nents).rev() {
            // SAFETY: The entry is one of the list's.
            if entry.is_null() || !unsafe { entry.has_pages() } {
                break;
            }
            // SAFETY: The entry is one of the list's.
            let Some(rest @ 1..) = missing.checked_sub(unsafe { entry.len() }) else {
                // INVARIANT: The length has been checked, and the caller vouches for the rest.
                return Ok(this);
            };
            if left == 0 {
                break;
            }
            // SAFETY: The entry is one of the list's, and not its last.
            entry = unsafe { entry.next() };
            missing = rest;
            // Entries that lie wholly before the range need not be walked again.
            if let Some(skip) = rest.checked_sub(len as usize) {
                (this.first, this.skip) = (entry, skip as u32);
            }
        }
        Err(EINVAL)
    }

    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    /// Walks up to `len` bytes from `offset` on.
    pub(super) fn phys_ranges(&self, offset: u32, len: u32) -> PhysRanges {
        // INVARIANT: The range is cut to this value's.
        PhysRanges {
            entry: self.first,
            skip: self.skip as usize + offset as usize,
            left: len.min(self.len.saturating_sub(offset)),
        }
    }

    /// Calls `copy` with the address of each piece of a range, its position there, and its length.
    fn each_address(&self, offset: u32, len: usize, mut copy: impl FnMut(*mut u8, usize, usize)) {
        let mut done = 0;
        for piece in self.phys_ranges(offset, len.try_into().unwrap_or(u32::MAX)) {
            // SAFETY: The helper only computes.
            let address = unsafe { bindings::phys_to_virt(piece.start) };
            copy(address.cast(), done, piece.len as usize);
            done += piece.len as usize;
        }
    }
}

impl Memory for ClientMemory {
    fn size(&self) -> u32 {
        self.len
    }

    fn is_copyable(&self) -> bool {
        self.phys_ranges(0, self.len).all(|piece| piece.is_ram())
    }

    fn read(&self, offset: u32, to: &mut [u8]) {
        let start = to.as_mut_ptr();
        // SAFETY: The piece is valid by the invariant, and the walk covers no more than `to` has.
        // A slice of Ferry's own does not overlap a client's memory.
        self.each_address(offset, to.len(), |from, at, len| unsafe {
            start.add(at).copy_from_nonoverlapping(from, len);
        });
    }

    fn write(&self, offset: u32, from: &[u8]) {
        // SAFETY: The piece is valid by the invariant and no reference to it exists. The walk covers
        // no more than `from` has.
        self.each_address(offset, from.len(), |to, at, len| unsafe {
            to.copy_from_nonoverlapping(from.as_ptr().add(at), len);
        });
    }
}

/// Physically contiguous bytes, at least one, with pages behind them.
#[derive(Clone, Copy)]
pub(super) struct PhysRange {
    pub(super) start: u64,
    pub(super) len: u32,
}

impl PhysRange {
    /// Whether the piece is the system's memory, and not a device's.
    pub(super) fn is_ram(&self) -> bool {
        // SAFETY: A page stands behind the address.
        !unsafe { bindings::phys_is_device(self.start) }
    }
}

/// # Invariants
///
/// From `entry` on, a valid list has at least `skip + left` bytes, unless `left` is 0.
pub(super) struct PhysRanges {
    entry: MemoryList,
    skip: usize,
    left: u32,
}

impl Iterator for PhysRanges {
    type Item = PhysRange;

    fn next(&mut self) -> Option<PhysRange> {
        if self.left == 0 {
            return None;
        }
        // SAFETY: By the invariant, the list has an entry for the byte at `skip`, with a page.
        let (start, available) = unsafe {
            while self.skip >= self.entry.len() {
                (self.skip, self.entry) = (self.skip - self.entry.len(), self.entry.next());
            }
            let (skip, available) = (self.skip, self.entry.len() - self.skip);
            match self.entry {
                MemoryList::Sg(entry) => (bindings::sg_phys(entry) + skip as u64, available),
                MemoryList::Bvec(entry) => (bindings::bvec_phys(entry) + skip as u64, available),
                MemoryList::Flat(start) => {
                    (bindings::address_phys(start.add(skip).cast()), available)
                }
                // Memory from vmalloc is contiguous only within a page.
                MemoryList::Kvec(entry) => {
                    let address = (*entry).iov_base.byte_add(skip);
                    let in_page = PAGE_SIZE - address.addr() % PAGE_SIZE;
                    (bindings::address_phys(address), available.min(in_page))
                }
            }
        };
        let len = available.min(self.left as usize) as u32;
        (self.skip, self.left) = (self.skip + len as usize, self.left - len);
        Some(PhysRange { start, len })
    }
}
