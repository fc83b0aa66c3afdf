// SPDX-License-Identifier: GPL-2.0

//! Other modules' memory, and mapping pieces of it for a device.
//!
//! C header: [`include/linux/scatterlist.h`](srctree/include/linux/scatterlist.h)

use core::ptr;

use kernel::{error::to_result, page::PAGE_SIZE, prelude::*};

use super::{dma::Direction, pd::Domain};
use crate::bindings;

/// The least to which a loan is cut while mappings are short. What is left over then serves reads
/// and writes, without which two nodes that have lent each other all of theirs would both wait.
const LOAN_MIN: u32 = 128 << 10;

/// The first bytes of a scatterlist that belongs to someone else. The list is only read.
///
/// # Invariants
///
/// The list at `first` has at least `len` bytes, and is valid whenever this value is used.
#[derive(Clone, Copy)]
pub(crate) struct ClientMemory {
    first: *mut bindings::scatterlist,
    len: u32,
}

// SAFETY: The list is only read, and belongs to no thread.
unsafe impl Send for ClientMemory {}
// SAFETY: As above.
unsafe impl Sync for ClientMemory {}

impl ClientMemory {
    pub(crate) const EMPTY: Self = Self {
        first: ptr::null_mut(),
        len: 0,
    };

    /// Refers to the first `len` bytes of a list. Fails with `EINVAL` if it has fewer.
    ///
    /// # Safety
    ///
    /// `sgl` must be null or a list of `nents` entries with pages. The list must not change, and
    /// devices must be free to access its pages, for as long as any copy of the result is passed
    /// to a queue pair or any window holds it.
    pub(crate) unsafe fn new(
        sgl: *mut bindings::scatterlist,
        nents: u32,
        len: u32,
    ) -> Result<Self> {
        let (mut entry, mut entries_left, mut missing) = (sgl, nents, len);
        while missing > 0 {
            if entry.is_null() || entries_left == 0 {
                return Err(EINVAL);
            }
            // SAFETY: The entry is one of the list's.
            missing = missing.saturating_sub(unsafe { (*entry).length });
            entries_left -= 1;
            if entries_left > 0 {
                // SAFETY: The entry is one of the list's, and not its last.
                entry = unsafe { bindings::sg_next(entry) };
            }
        }
        // INVARIANT: The length was just checked, and the caller vouches for the rest.
        Ok(Self { first: sgl, len })
    }

    pub(crate) fn len(&self) -> u32 {
        self.len
    }
}

/// A range of a client's memory. It ends early where the memory does.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) memory: ClientMemory,
    pub(crate) offset: u32,
    pub(crate) len: u32,
}

/// The size of the pages in the device's memory regions: the least that it has, from 4 KiB on.
///
/// A device may take another size without an error, and then reach the wrong memory.
pub(super) fn page_size(domain: &Domain) -> u32 {
    let sizes = domain.limits().page_size_cap as u32 & !0xfff;
    1u32.checked_shl(sizes.trailing_zeros())
        .unwrap_or(PAGE_SIZE as u32)
}

/// What limits the part of a [`Span`] that is mapped at once.
#[derive(Clone, Copy)]
pub(super) enum Shape {
    /// For work requests that list their memory: at most this many entries.
    Entries(usize),
    /// For a memory region: a page for each entry of the table, and no gaps.
    Pages,
}

/// What a mapping is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// This end's own work requests. The CPU leaves the memory alone until it is unmapped.
    Transfer,
    /// The peer's. The CPU leaves the memory alone until it is unmapped.
    Loan,
    /// The peer's, while the CPU uses the memory too. That rules out bounce buffers, which are
    /// copied only at the start and the end, and caches that the device does not snoop.
    Shared,
}

/// A scatterlist of our own, through which a piece of a client's memory is mapped.
///
/// # Invariants
///
/// `entries` was set up by `sg_init_table`. If `mapped` is set, its first `used` entries are
/// mapped in that way for the device of `domain`, as `segments` DMA segments.
pub(super) struct Table {
    entries: KVec<bindings::scatterlist>,
    used: usize,
    segments: usize,
    mapped: Option<(Direction, Purpose)>,
    domain: Domain,
}

impl Table {
    pub(super) fn new(domain: &Domain, size: u32) -> Result<Self> {
        if size == 0 {
            return Err(EOPNOTSUPP);
        }
        let mut entries = KVec::from_elem(Default::default(), size as usize, GFP_KERNEL)?;
        // SAFETY: The array has this many entries, and at least one.
        unsafe { bindings::sg_init_table(entries.as_mut_ptr(), size) };
        // INVARIANT: The table was just set up, and nothing is mapped.
        Ok(Self {
            entries,
            used: 0,
            segments: 0,
            mapped: None,
            domain: domain.clone(),
        })
    }

    /// Maps a start of `span` that has `shape`, and returns its length, which is not 0.
    ///
    /// Fails with `ENOMEM` if a later try may succeed, and otherwise with `EINVAL`.
    pub(super) fn map(
        &mut self,
        mut span: Span,
        shape: Shape,
        direction: Direction,
        purpose: Purpose,
    ) -> Result<u32> {
        self.unmap();
        let least = match purpose {
            Purpose::Transfer => PAGE_SIZE as u32,
            Purpose::Loan | Purpose::Shared => LOAN_MIN,
        };
        loop {
            let len = self.gather(span, shape);
            let Err(error) = self.map_gathered(direction, purpose) else {
                return Ok(len);
            };
            // EIO is how the DMA API says both that bounce buffers are short and that they are
            // needed but forbidden.
            if error != ENOMEM && (error != EIO || purpose == Purpose::Shared) {
                return Err(EINVAL);
            }
            if len <= least {
                return Err(ENOMEM);
            }
            span.len = (len / 2).max(least);
        }
    }

    fn map_gathered(&mut self, direction: Direction, purpose: Purpose) -> Result {
        let last = self.used.checked_sub(1).ok_or(EINVAL)?;
        let table = self.entries.as_mut_ptr();
        // SAFETY: `gather` has filled this many entries with valid pages, and the domain keeps the
        // device.
        let segments = unsafe {
            bindings::sg_mark_end(table.add(last));
            bindings::ib_dma_map_list(
                self.domain.device(),
                table,
                self.used as c_int,
                direction.raw(),
                purpose == Purpose::Shared,
            )
        };
        to_result(segments)?;
        // INVARIANT: The mapping succeeded.
        self.segments = segments as usize;
        self.mapped = Some((direction, purpose));
        Ok(())
    }

    /// Fills the table from `span`, and returns the number of bytes that it describes.
    fn gather(&mut self, span: Span, shape: Shape) -> u32 {
        let (room, mut pages_left) = match shape {
            Shape::Entries(most) => (most, u64::from(u32::MAX)),
            Shape::Pages => (usize::MAX, self.entries.len() as u64),
        };
        // SAFETY: The domain keeps the device.
        let segment_max = unsafe { bindings::ib_dma_max_seg_size(self.domain.device()) };
        // Gaps between larger pages than the CPU's show only in the DMA addresses.
        let page = u64::from(page_size(&self.domain)).min(PAGE_SIZE as u64);
        let segment_max = (u64::from(segment_max) / page).max(1) * page;
        let wanted = span.len.min(span.memory.len.saturating_sub(span.offset));
        let (mut from, mut skip, mut done) = (span.memory.first, span.offset, 0);
        let mut ended_in_page = false;

        self.used = 0;
        for to in self.entries.iter_mut().take(room) {
            if done == wanted || pages_left == 0 {
                break;
            }
            // SAFETY: By `ClientMemory`'s invariant the list is valid, and it has an entry for the
            // byte at `span.offset + done`, which is `skip` bytes from the start of `from`.
            let (start, available) = unsafe {
                while skip >= (*from).length {
                    skip -= (*from).length;
                    from = bindings::sg_next(from);
                }
                (
                    u64::from((*from).offset) + u64::from(skip),
                    (*from).length - skip,
                )
            };
            let in_page = start % page;
            if matches!(shape, Shape::Pages) && done > 0 && (ended_in_page || in_page != 0) {
                break;
            }
            let most = segment_max.min(pages_left * page) - in_page;
            let len = u64::from(available.min(wanted - done)).min(most) as u32;
            // The DMA API chooses how to unmap by flags that it sets and never clears.
            *to = Default::default();
            // SAFETY: `from` has `len` bytes after `skip`, and `to` is an entry of our table.
            unsafe { bindings::sg_set_part(to, from, skip, len) };
            let end = in_page + u64::from(len);
            ended_in_page = end % page != 0;
            pages_left -= end.div_ceil(page);
            skip += len;
            done += len;
            self.used += 1;
        }
        done
    }

    pub(super) fn domain(&self) -> &Domain {
        &self.domain
    }

    /// The mapped list and its number of DMA segments.
    pub(super) fn as_raw(&mut self) -> (*mut bindings::scatterlist, c_int) {
        (self.entries.as_mut_ptr(), self.segments as c_int)
    }

    /// The mapped segments, for a work request.
    pub(super) fn sges(&self) -> impl ExactSizeIterator<Item = bindings::ib_sge> + '_ {
        self.entries
            .iter()
            .take(self.segments)
            .map(|entry| bindings::ib_sge {
                // SAFETY: By the invariant, the entry is mapped.
                addr: unsafe { bindings::sg_dma_address(entry) },
                // SAFETY: As above.
                length: unsafe { bindings::sg_dma_len(entry) },
                lkey: self.domain.local_key(),
            })
    }

    /// Gives the memory back to the CPU. The device must have finished with it.
    pub(super) fn unmap(&mut self) {
        self.segments = 0;
        if let Some((direction, purpose)) = self.mapped.take() {
            // SAFETY: By the invariant.
            unsafe {
                bindings::ib_dma_unmap_list(
                    self.domain.device(),
                    self.entries.as_mut_ptr(),
                    self.used as c_int,
                    direction.raw(),
                    purpose == Purpose::Shared,
                );
            }
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.unmap();
    }
}
