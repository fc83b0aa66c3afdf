// SPDX-License-Identifier: GPL-2.0

//! Mapping a range of a client's memory for a device.
//!
//! `rdma_rw_ctx` does not serve here: it allocates for each transfer, and maps the caller's own list,
//! which one client may have given to several devices.
//!
//! C header: [`include/linux/scatterlist.h`](srctree/include/linux/scatterlist.h)

use kernel::{
    alloc::flags::{GFP_KERNEL_ACCOUNT, GFP_NOWAIT, __GFP_NOWARN},
    error::to_result,
    page::PAGE_SIZE,
    prelude::*,
};

use super::{
    dma::Direction,
    memory::{ClientMemory, MemoryList, PhysRange},
    pd::ProtectionDomain,
};
use crate::{bindings, proto::msg::Memory as _, stats};

/// The least to which a loan is cut while mappings are short. What is left over then serves reads
/// and writes, without which two nodes that have lent each other all of theirs would both wait.
const LOAN_MIN: u32 = 128 << 10;
/// Memory of which one mapping covers less than this is cheaper to copy than to move in steps.
const FRAGMENTED: u32 = 32 << 10;
/// The most that is copied at once, since interrupts are off meanwhile.
const BOUNCE_MAX: u32 = 128 << 10;

/// A range of a client's memory, which the memory has in full.
#[derive(Clone, Copy)]
pub(super) struct ClientRange {
    memory: ClientMemory,
    offset: u32,
    pub(super) len: u32,
}

impl ClientRange {
    /// Up to `len` bytes from `offset` on.
    pub(super) fn new(memory: ClientMemory, offset: u32, len: u32) -> Self {
        let len = len.min(memory.len().saturating_sub(offset));
        Self {
            memory,
            offset,
            len,
        }
    }
}

/// What limits the part of a [`ClientRange`] that is mapped at once.
#[derive(Clone, Copy)]
pub(super) enum MapLimit {
    /// For work requests that list their memory: at most this many entries.
    Entries(usize),
    /// For an MR: a page for each entry of the table, and no gaps.
    Pages,
}

/// What a mapping is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MappingKind {
    /// This end's own work requests. The CPU leaves the memory alone until it is unmapped.
    Transfer,
    /// The peer's. The CPU leaves the memory alone until it is unmapped.
    Loan,
    /// The peer's, while the CPU uses the memory too. That rules out bounce buffers, which are
    /// copied only at the start and the end, and caches that the device does not snoop.
    Shared,
}

/// A contiguous copy that stands in for fragmented memory.
struct BounceBuffer {
    bytes: KVec<u8>,
    original: ClientRange,
}

impl BounceBuffer {
    /// Copies as much of `range` as there is memory for, if that is more than `covered`.
    fn new(mut range: ClientRange, covered: u32, is_overwritten: bool) -> Option<Self> {
        range.len = range.len.min(BOUNCE_MAX);
        let mut pieces = range.memory.phys_ranges(range.offset, range.len);
        if !pieces.all(|piece| piece.is_ram()) {
            return None;
        }
        while range.len > covered {
            if let Ok(mut bytes) = KVec::zeroed(range.len as usize, GFP_NOWAIT | __GFP_NOWARN) {
                if !is_overwritten {
                    range.memory.read(range.offset, &mut bytes);
                }
                stats::BYTES_BOUNCED.add(range.len.into());
                return Some(Self {
                    bytes,
                    original: range,
                });
            }
            range.len /= 2;
        }
        None
    }
}

/// A scatterlist of our own, through which a part of a client's memory is mapped.
///
/// # Invariants
///
/// `entries` was set up by `sg_init_table`, and its first `used` describe the first `len` bytes of
/// `range`. If there is a `bounce`, `range` is its bytes. If `mapped` is set, those entries are
/// mapped in that way for the device of `domain`, as `segments` DMA segments.
pub(super) struct SgTable {
    entries: KVec<bindings::scatterlist>,
    used: usize,
    segments: usize,
    range: ClientRange,
    limit: MapLimit,
    /// Each entry has one page at most.
    is_split: bool,
    len: u32,
    mapped: Option<(Direction, MappingKind)>,
    bounce: Option<BounceBuffer>,
    domain: ProtectionDomain,
}

// SAFETY: The entries only point to pages, which belong to no thread.
unsafe impl Send for SgTable {}

impl SgTable {
    pub(super) fn new(domain: &ProtectionDomain, size: u32) -> Result<Self> {
        let size = size.max(1);
        let mut entries = KVec::from_elem(Default::default(), size as usize, GFP_KERNEL_ACCOUNT)?;
        // SAFETY: The array has this many entries, and at least one.
        unsafe { bindings::sg_init_table(entries.as_mut_ptr(), size) };
        // INVARIANT: The table was just set up, and nothing is mapped.
        Ok(Self {
            entries,
            used: 0,
            segments: 0,
            range: ClientRange::new(ClientMemory::EMPTY, 0, 0),
            limit: MapLimit::Pages,
            is_split: false,
            len: 0,
            mapped: None,
            bounce: None,
            domain: domain.clone(),
        })
    }

    /// Chooses the start of `range` that has `limit`, for [`Self::map`], and returns its length.
    pub(super) fn select(&mut self, range: ClientRange, shape: MapLimit) -> u32 {
        self.release();
        (self.range, self.limit, self.is_split) = (range, shape, false);
        self.gather()
    }

    /// Maps what was chosen, or another start of its range, and returns the length, which is not 0.
    ///
    /// Fails with `ENOMEM` if a later try may succeed, and otherwise with `EINVAL`.
    pub(super) fn map(&mut self, direction: Direction, purpose: MappingKind) -> Result<u32> {
        if self.len < self.range.len.min(FRAGMENTED) && purpose != MappingKind::Shared {
            self.start_bouncing(
                (direction, purpose) == (Direction::FromDevice, MappingKind::Transfer),
            );
        }
        self.map_start(direction, purpose)
    }

    /// Maps only the first `len` bytes of what is mapped, or fewer. No device has used the mapping.
    pub(super) fn shorten(&mut self, len: u32) -> Result<u32> {
        let (direction, purpose) = self.mapped.ok_or(EINVAL)?;
        self.unmap();
        self.range.len = self.range.len.min(len);
        self.gather();
        self.map_start(direction, purpose)
    }

    #[cold]
    fn start_bouncing(&mut self, is_overwritten: bool) {
        let Some(bounce) = BounceBuffer::new(self.range, self.len, is_overwritten) else {
            return;
        };
        let (list, len) = (MemoryList::Flat(bounce.bytes.as_ptr()), bounce.original.len);
        // SAFETY: The bytes are from `kmalloc`, and stay in `self.bounce` while `self.range` is used.
        if let Ok(memory) = unsafe { ClientMemory::new(list, 1, 0, len) } {
            (self.range, self.bounce) = (ClientRange::new(memory, 0, len), Some(bounce));
            self.gather();
        }
    }

    fn map_start(&mut self, direction: Direction, purpose: MappingKind) -> Result<u32> {
        let least = match purpose {
            MappingKind::Transfer => PAGE_SIZE as u32,
            MappingKind::Loan | MappingKind::Shared => LOAN_MIN,
        };
        while let Err(error) = self.map_gathered(direction, purpose) {
            // EIO is how the DMA API says both that bounce buffers are short and that they are
            // needed but forbidden.
            let may_pass = error == ENOMEM || (error == EIO && purpose != MappingKind::Shared);
            if !may_pass || (self.len <= least && self.is_split) {
                self.release();
                return Err(if may_pass { ENOMEM } else { EINVAL });
            }
            // Each entry needs a run of bounce buffers, and others' mappings may have left none long.
            self.is_split = self.len <= least;
            self.range.len = self.range.len.min((self.len / 2).max(least));
            self.gather();
        }
        Ok(self.len)
    }

    fn map_gathered(&mut self, direction: Direction, purpose: MappingKind) -> Result {
        let last = self.used.checked_sub(1).filter(|_| self.mapped.is_none());
        let (last, table) = (last.ok_or(EINVAL)?, self.entries.as_mut_ptr());
        // SAFETY: `gather` has filled this many entries with valid pages, and the domain keeps the
        // device.
        let segments = unsafe {
            bindings::sg_mark_end(table.add(last));
            bindings::ib_dma_map_list(
                self.domain.device(),
                table,
                self.used as c_int,
                direction.raw(),
                purpose == MappingKind::Shared,
            )
        };
        to_result(segments)?;
        // INVARIANT: The mapping succeeded.
        self.segments = segments as usize;
        self.mapped = Some((direction, purpose));
        Ok(())
    }

    /// Fills the table, which is not mapped, and returns the number of bytes that it describes.
    fn gather(&mut self) -> u32 {
        let caps = self.domain.caps();
        // Gaps between larger pages than the CPU's show only in the DMA addresses.
        let shift = caps.page_size.min(PAGE_SIZE as u32).trailing_zeros();
        let mask = (1u64 << shift) - 1;
        let segment_max = if self.is_split { 0 } else { caps.segment_max };
        let segment_max = (u64::from(segment_max) & !mask).max(mask + 1);
        let (room, mut pages_left) = match self.limit {
            MapLimit::Entries(most) => (most.min(self.entries.len()), u64::from(u32::MAX)),
            MapLimit::Pages => (self.entries.len(), self.entries.len() as u64),
        };
        let mut open = PhysRange { start: 0, len: 0 };

        (self.used, self.len) = (0, 0);
        'pieces: for mut piece in self
            .range
            .memory
            .phys_ranges(self.range.offset, self.range.len)
        {
            while piece.len > 0 {
                let (end, in_page) = (open.start + u64::from(open.len), piece.start & mask);
                let open_bytes = (open.start & mask) + u64::from(open.len);
                let joins = open.len > 0 && end == piece.start && open_bytes < segment_max
                    // SAFETY: Pages stand behind this address and the one before it.
                    && unsafe { bindings::phys_may_join(end) };
                // A page that the open entry ends in has been counted.
                let pages = pages_left + u64::from(joins && in_page != 0);
                let has_gap = open.len > 0 && (end | in_page) & mask != 0;
                let fits = joins
                    || (self.used + usize::from(open.len > 0) < room
                        && !(has_gap && matches!(self.limit, MapLimit::Pages)));
                if pages == 0 || !fits {
                    break 'pieces;
                }
                if !joins {
                    self.add(open);
                    open = PhysRange { len: 0, ..piece };
                }
                let segment_left = segment_max - if joins { open_bytes } else { in_page };
                let most = segment_left.min((pages << shift) - in_page);
                let len = u64::from(piece.len).min(most);
                pages_left = pages - ((in_page + len + mask) >> shift);
                (piece.start, piece.len) = (piece.start + len, piece.len - len as u32);
                open.len += len as u32;
            }
        }
        self.add(open);
        self.len
    }

    fn add(&mut self, piece: PhysRange) {
        if let Some(entry) = self.entries.get_mut(self.used).filter(|_| piece.len > 0) {
            // The DMA API chooses how to unmap by flags that it sets and never clears.
            *entry = Default::default();
            // SAFETY: Pages stand behind the piece, and the entry is one of our table's.
            unsafe { bindings::sg_set_phys(entry, piece.start, piece.len) };
            (self.used, self.len) = (self.used + 1, self.len + piece.len);
        }
    }

    /// The bytes of the copy that stands in for the memory, if there is one.
    pub(super) fn bounced_bytes(&self) -> u32 {
        self.bounce.as_ref().map_or(0, |it| it.original.len)
    }

    /// The mapped list and its number of DMA segments.
    pub(super) fn as_raw(&mut self) -> (*mut bindings::scatterlist, c_int) {
        (self.entries.as_mut_ptr(), self.segments as c_int)
    }

    /// The mapped segments, for a work request.
    pub(super) fn sges(&self) -> impl ExactSizeIterator<Item = bindings::ib_sge> + '_ {
        let lkey = self.domain.local_key();
        let segments = self.entries.iter().take(self.segments);
        segments.map(move |entry| bindings::ib_sge {
            addr: entry.dma_address,
            // SAFETY: By the invariant, the entry is mapped.
            length: unsafe { bindings::sg_dma_len(entry) },
            lkey,
        })
    }

    fn unmap(&mut self) -> Option<Direction> {
        let (direction, purpose) = self.mapped.take()?;
        self.segments = 0;
        // SAFETY: By the invariant, these entries are mapped in this way.
        unsafe {
            bindings::ib_dma_unmap_list(
                self.domain.device(),
                self.entries.as_mut_ptr(),
                self.used as c_int,
                direction.raw(),
                purpose == MappingKind::Shared,
            );
        }
        Some(direction)
    }

    /// Gives the memory back to the CPU. The device must have finished with it.
    pub(super) fn release(&mut self) {
        let is_written = self.unmap().is_some_and(|it| it != Direction::ToDevice);
        if let Some(BounceBuffer { bytes, original }) = self.bounce.take() {
            if let Some(bytes) = bytes.get(..self.len as usize).filter(|_| is_written) {
                original.memory.write(original.offset, bytes);
            }
        }
        // INVARIANT: The table describes nothing.
        (self.used, self.len, self.range.len) = (0, 0, 0);
    }
}

impl Drop for SgTable {
    fn drop(&mut self) {
        self.release();
    }
}
