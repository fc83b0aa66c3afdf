// SPDX-License-Identifier: GPL-2.0

//! A client's memory for bulk data, whichever kind of list describes it.
//!
//! C headers: [`include/linux/scatterlist.h`](srctree/include/linux/scatterlist.h),
//! [`include/linux/bvec.h`](srctree/include/linux/bvec.h)

use core::ptr;

use kernel::{page::PAGE_SIZE, prelude::*};

use crate::{bindings, proto::msg::Memory};

// Copies use `phys_to_virt()`, so every page has to be in the direct map.
static_assert!(cfg!(not(CONFIG_HIGHMEM)));

/// A pointer to an entry of a list, from which the later entries can be reached.
#[derive(Clone, Copy)]
pub(crate) enum MemoryList {
    Sg(*mut bindings::scatterlist),
    Bvec(*const bindings::bio_vec),
    Kvec(*const bindings::kvec),
    /// A list of one entry: `kmalloc()` memory, whose length only the [`ClientMemory`] knows.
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
        // SAFETY: The caller guarantees that the entry is valid, and so readable.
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
            // SAFETY: The entry is valid and not the last, so another entry or a link follows it.
            Self::Sg(entry) => Self::Sg(unsafe { bindings::sg_next(entry) }),
            Self::Bvec(entry) => Self::Bvec(entry.wrapping_add(1)),
            Self::Kvec(entry) => Self::Kvec(entry.wrapping_add(1)),
            Self::Flat(_) => self,
        }
    }

    /// Whether the entry's memory has `struct page`s. A `kvec` with a user or I/O address has none.
    ///
    /// # Safety
    ///
    /// The entry must be valid.
    unsafe fn has_pages(self) -> bool {
        // SAFETY: The caller guarantees that the entry is readable. `address_has_page()` takes any
        // address, and does not dereference it.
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

/// A range of a client's memory. Ferry reads and writes the pages, but only reads the list.
///
/// # What the compiler does not check
///
/// This type is `Copy`, and holds a raw pointer with no lifetime. So `forbid(unsafe_code)` on `msg`
/// and `proto` does not prove that they stop using the memory in time, and a logic error there can
/// be a use after free, by the CPU or by a device. The client may free the memory as soon as Ferry
/// gives it back: by `done`, `recv` or `put_buffer`, by revoking a region, or by ending the
/// channel. The lender, borrower and operation logic in `proto/msg/channel/` must do those only
/// after every device has let go of the memory, and must not use a copy of this value afterwards.
///
/// Only tests check this. The simulator runs the same logic, and its audit fails if memory is given
/// back while it is mapped, or is mapped or copied afterwards. In the kernel, the `ferry_check`
/// module poisons memory that a failure, revocation or close has given back, and some of the tests
/// run under KASAN. KASAN sees accesses by the CPU, including those of rxe and siw, but not DMA.
///
/// # Invariants
///
/// From `first` on, the list has at least `skip + len` bytes, all of which have `struct page`s. The
/// list and its pages are valid whenever this value is used.
#[derive(Clone, Copy)]
pub(crate) struct ClientMemory {
    first: MemoryList,
    skip: u32,
    len: u32,
}

// SAFETY: The list and its pages are kernel memory, which is not tied to a thread.
unsafe impl Send for ClientMemory {}
// SAFETY: Neither the value nor the list changes. The pages are only copied to and from through raw
// pointers, as a device would access them.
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
    /// `list` must be null or have `nents` entries, each within one allocation. For as long as any
    /// copy of the result is used, or a queue pair has the memory mapped, the list must not change,
    /// and Ferry and its devices must be allowed to access the pages.
    #[inline(always)]
    pub(crate) unsafe fn new(list: MemoryList, nents: u32, offset: u32, len: u32) -> Result<Self> {
        let mut this = Self {
            first: list,
            skip: offset,
            len,
        };
        if len == 0 {
            return Ok(Self::EMPTY);
        }
        let mut entry = list;
        // The bytes from the start of `entry` to the end of the range.
        let mut missing = offset as usize + len as usize;
        for entries_left in (0..nents).rev() {
            // SAFETY: The entry is not null, and is one of the `nents` that the caller guarantees.
            if entry.is_null() || !unsafe { entry.has_pages() } {
                break;
            }
            // SAFETY: The entry is not null, and is one of the `nents` that the caller guarantees.
            let Some(rest @ 1..) = missing.checked_sub(unsafe { entry.len() }) else {
                // INVARIANT: The entries so far cover the range and have pages. The caller keeps
                // them valid.
                return Ok(this);
            };
            if entries_left == 0 {
                break;
            }
            // SAFETY: The entry is valid, and `entries_left` more follow it.
            entry = unsafe { entry.next() };
            missing = rest;
            // Entries that lie wholly before the range need not be walked again.
            if let Some(skip) = rest.checked_sub(len as usize) {
                this.first = entry;
                this.skip = skip as u32;
            }
        }
        Err(EINVAL)
    }

    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    /// Iterates over the physical ranges of up to `len` bytes from `offset` on.
    pub(super) fn phys_ranges(&self, offset: u32, len: u32) -> PhysRanges {
        // INVARIANT: `left` is cut so that the walk ends within this value's range.
        PhysRanges {
            entry: self.first,
            skip: self.skip as usize + offset as usize,
            left: len.min(self.len.saturating_sub(offset)),
        }
    }

    /// Calls `copy` for each contiguous piece of up to `len` bytes from `offset` on. The arguments
    /// are the address of the piece, the number of bytes before the piece, and its length.
    fn each_address(&self, offset: u32, len: usize, mut copy: impl FnMut(*mut u8, usize, usize)) {
        let mut done = 0;
        for piece in self.phys_ranges(offset, len.try_into().unwrap_or(u32::MAX)) {
            // SAFETY: `phys_to_virt()` only computes an address, and does not access it.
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
        // SAFETY: The piece is readable by the type invariant, and `at + len` is at most the length
        // of `to`. `to` is a buffer of Ferry's own, which a client's memory does not overlap.
        self.each_address(offset, to.len(), |from, at, len| unsafe {
            start.add(at).copy_from_nonoverlapping(from, len);
        });
    }

    fn write(&self, offset: u32, from: &[u8]) {
        // SAFETY: The piece is writable by the type invariant, and `at + len` is at most the length
        // of `from`. `from` is a buffer of Ferry's own, which a client's memory does not overlap.
        self.each_address(offset, from.len(), |to, at, len| unsafe {
            to.copy_from_nonoverlapping(from.as_ptr().add(at), len);
        });
    }
}

/// Physically contiguous bytes.
///
/// # Invariants
///
/// The `len` bytes at `start` have `struct page`s. [`PhysRanges`] yields no empty range.
#[derive(Clone, Copy)]
pub(super) struct PhysRange {
    pub(super) start: u64,
    pub(super) len: u32,
}

impl PhysRange {
    /// Whether the range, which is not empty, is system memory and not `ZONE_DEVICE` memory.
    pub(super) fn is_ram(&self) -> bool {
        // SAFETY: By the type invariant, the byte at `start` has a `struct page`.
        !unsafe { bindings::phys_is_device(self.start) }
    }
}

/// # Invariants
///
/// Unless `left` is 0, the list of a [`ClientMemory`] has at least `skip + left` bytes from `entry`
/// on.
pub(super) struct PhysRanges {
    entry: MemoryList,
    skip: usize,
    left: u32,
}

impl Iterator for PhysRanges {
    type Item = PhysRange;

    #[inline(always)]
    fn next(&mut self) -> Option<PhysRange> {
        if self.left == 0 {
            return None;
        }
        // SAFETY: By the type invariant, the list has a byte at `skip`. So each entry that the loop
        // passes is valid and not the last, and the loop ends at the entry with that byte. The byte
        // has a `struct page` by the invariant of `ClientMemory`.
        let (start, available) = unsafe {
            while self.skip >= self.entry.len() {
                self.skip -= self.entry.len();
                self.entry = self.entry.next();
            }
            let skip = self.skip;
            let available = self.entry.len() - skip;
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
        self.skip += len as usize;
        self.left -= len;
        Some(PhysRange { start, len })
    }
}
