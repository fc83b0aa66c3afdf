// SPDX-License-Identifier: GPL-2.0

//! Mapping a range of a client's memory for a device.
//!
//! `rdma_rw_ctx` is not used. It allocates with `GFP_KERNEL` if a transfer needs an MR or several
//! SGEs, whereas Ferry starts transfers with interrupts off. It stores the DMA addresses in the
//! caller's scatterlist, which a client may share between operations and devices. And it only reads
//! and writes, so lending memory to the peer would need this code anyway.
//!
//! C header: [`include/linux/scatterlist.h`](srctree/include/linux/scatterlist.h)

use kernel::{
    alloc::flags::{GFP_KERNEL_ACCOUNT, GFP_NOWAIT, __GFP_NOWARN},
    error::to_result,
    page::PAGE_SIZE,
    prelude::*,
    sync::Arc,
};

use super::{
    dma::Direction,
    memory::{ClientMemory, MemoryList, PhysRange},
    pd::ProtectionDomain,
};
use crate::{bindings, proto::msg::Memory as _, stats};

/// While DMA mappings are short, a loan is cut to no less than this, and otherwise fails. The
/// mappings that are left then serve reads and writes. Without those, two nodes that had used all
/// their mappings for loans to each other would deadlock.
const LOAN_MIN: u32 = 128 << 10;
/// If one mapping covers fewer bytes than this, copying the memory is cheaper than moving it in
/// several steps.
const FRAGMENTED_BELOW: u32 = 32 << 10;
/// The size limit of a [`BounceBuffer`], which is filled and emptied with interrupts off.
const BOUNCE_MAX: u32 = 128 << 10;

/// A range that lies wholly within a client's memory.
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

    /// Whether the CPU can copy as much of the range as a [`BounceBuffer`] would hold.
    fn can_bounce(&self) -> bool {
        let mut pieces = self
            .memory
            .phys_ranges(self.offset, self.len.min(BOUNCE_MAX));
        pieces.all(|piece| piece.is_ram())
    }
}

/// What limits the part of a [`ClientRange`] that is mapped at once.
#[derive(Clone, Copy)]
pub(super) enum MapLimit {
    /// For work requests that list their memory in SGEs: at most this many entries.
    Entries(usize),
    /// For an MR: a page for each entry of the table, and no gaps.
    Pages,
}

/// What a mapping is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MappingKind {
    /// For this end's reads and writes. The CPU leaves the memory alone until it is unmapped.
    Transfer,
    /// For the peer's reads and writes. The CPU leaves the memory alone until it is unmapped.
    Loan,
    /// For the peer's reads and writes, while the CPU uses the memory too. That rules out bounce
    /// buffers, which are copied only at the start and the end, and a device that is not coherent.
    Shared,
}

/// A contiguous copy that stands in for memory that is fragmented, or that shares a cache line.
struct BounceBuffer {
    bytes: KVec<u8>,
    original: ClientRange,
}

impl BounceBuffer {
    /// Makes a buffer for as much of `range` as can be allocated, if that is more than `covered`.
    /// The memory is copied in, unless the buffer `is_overwritten` by a read.
    fn new(mut range: ClientRange, covered: u32, is_overwritten: bool) -> Option<Self> {
        range.len = range.len.min(BOUNCE_MAX);
        if !range.can_bounce() {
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

/// A scatterlist of Ferry's own, through which a part of a client's memory is mapped. Each slot of
/// an MR pool has one. Only [`Self::new`] sleeps.
///
/// Call [`Self::select`], then [`Self::map`], and [`Self::release`] once the device has finished.
///
/// # Invariants
///
/// - The first `used` of `entries` describe the first `len` bytes of `range`.
/// - If there is a `bounce`, `range` refers to its bytes.
/// - If `mapped` is set, those entries are mapped in that way for the device of `domain`, as
///   `segments` DMA segments. Otherwise `segments` is 0.
pub(super) struct SgTable {
    entries: KVec<bindings::scatterlist>,
    used: usize,
    segments: usize,
    range: ClientRange,
    limit: MapLimit,
    /// Each entry has one page at most.
    is_split: bool,
    /// An entry begins or ends inside a cache line, and the device is not coherent.
    has_partial_line: bool,
    len: u32,
    mapped: Option<(Direction, MappingKind)>,
    bounce: Option<BounceBuffer>,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: The entries only point to pages, and neither pages nor mappings are tied to a thread.
unsafe impl Send for SgTable {}

impl SgTable {
    pub(super) fn new(domain: &Arc<ProtectionDomain>, size: u32) -> Result<Self> {
        let size = size.max(1);
        let mut entries = KVec::from_elem(Default::default(), size as usize, GFP_KERNEL_ACCOUNT)?;
        // SAFETY: `entries` has `size` elements, and `size` is not 0.
        unsafe { bindings::sg_init_table(entries.as_mut_ptr(), size) };
        // INVARIANT: No entry is used, and nothing is mapped.
        Ok(Self {
            entries,
            used: 0,
            segments: 0,
            range: ClientRange::new(ClientMemory::EMPTY, 0, 0),
            limit: MapLimit::Pages,
            is_split: false,
            has_partial_line: false,
            len: 0,
            mapped: None,
            bounce: None,
            domain: domain.clone(),
        })
    }

    /// Selects as much of the start of `range` as `limit` allows, and returns that length.
    pub(super) fn select(&mut self, range: ClientRange, limit: MapLimit) -> u32 {
        self.release();
        self.range = range;
        self.limit = limit;
        self.is_split = false;
        self.gather()
    }

    /// Maps the start of the selected range, and returns the length, which is not 0. That is more
    /// or less than was selected if the memory is bounced, and less if DMA mappings are short.
    ///
    /// Fails with `ENOMEM` if a later try may succeed, and otherwise with `EINVAL`.
    pub(super) fn map(&mut self, direction: Direction, kind: MappingKind) -> Result<u32> {
        let is_read = direction == Direction::DMA_FROM_DEVICE && kind == MappingKind::Transfer;
        if kind == MappingKind::Shared {
            // The CPU uses this memory meanwhile, so no copy can stand in.
        } else if self.has_partial_line
            && direction != Direction::DMA_TO_DEVICE
            && self.range.can_bounce()
        {
            self.start_bouncing(0, is_read);
            if self.bounce.is_none() {
                self.release();
                return Err(ENOMEM);
            }
        } else if self.len < self.range.len.min(FRAGMENTED_BELOW) {
            self.start_bouncing(self.len, is_read);
        }
        self.map_start(direction, kind)
    }

    /// Replaces the mapping by one of at most `len` bytes. Call before the device uses the mapping.
    pub(super) fn shorten(&mut self, len: u32) -> Result<u32> {
        let (direction, kind) = self.mapped.ok_or(EINVAL)?;
        self.unmap();
        self.range.len = self.range.len.min(len);
        self.gather();
        self.map_start(direction, kind)
    }

    #[cold]
    fn start_bouncing(&mut self, covered: u32, is_overwritten: bool) {
        let Some(bounce) = BounceBuffer::new(self.range, covered, is_overwritten) else {
            return;
        };
        let list = MemoryList::Flat(bounce.bytes.as_ptr());
        let len = bounce.original.len;
        // SAFETY: The `len` bytes are one `kmalloc()` allocation. They stay in `self.bounce` until
        // `release` has unmapped them and emptied `self.range`, the only copy of the result.
        if let Ok(memory) = unsafe { ClientMemory::new(list, 1, 0, len) } {
            self.range = ClientRange::new(memory, 0, len);
            self.bounce = Some(bounce);
            self.gather();
        }
    }

    /// Maps the gathered entries. While DMA mappings are short, it tries again with fewer bytes.
    fn map_start(&mut self, direction: Direction, kind: MappingKind) -> Result<u32> {
        let len_min = match kind {
            MappingKind::Transfer => PAGE_SIZE as u32,
            MappingKind::Loan | MappingKind::Shared => LOAN_MIN,
        };
        while let Err(error) = self.map_gathered(direction, kind) {
            // The DMA API returns `EIO` both if swiotlb is full, which is temporary, and if a
            // coherent mapping would need swiotlb, which is not.
            let is_temporary = error == ENOMEM || (error == EIO && kind != MappingKind::Shared);
            if !is_temporary || (self.len <= len_min && self.is_split) {
                self.release();
                return Err(if is_temporary { ENOMEM } else { EINVAL });
            }
            // Each entry needs contiguous room in swiotlb, which may be fragmented. So the last
            // attempt has one page in each entry.
            self.is_split = self.len <= len_min;
            let half = (self.len / 2) & !self.domain.caps.line_mask;
            self.range.len = self.range.len.min(half.max(len_min));
            self.gather();
        }
        Ok(self.len)
    }

    fn map_gathered(&mut self, direction: Direction, kind: MappingKind) -> Result {
        if self.used == 0 || self.mapped.is_some() {
            return Err(EINVAL);
        }
        let device = self.domain.device();
        let list = self.entries.as_mut_ptr();
        let is_shared = kind == MappingKind::Shared;
        // SAFETY: By the type invariant, the first `used` entries describe valid pages, and `used`
        // is not 0. The entries are not mapped yet, and the domain keeps the device valid.
        let segments = unsafe {
            bindings::sg_mark_end(list.add(self.used - 1));
            bindings::ib_dma_map_list(device, list, self.used as c_int, direction, is_shared)
        };
        to_result(segments)?;
        // INVARIANT: The mapping succeeded.
        self.segments = segments as usize;
        self.mapped = Some((direction, kind));
        Ok(())
    }

    /// Fills the table from the start of `range`, joining contiguous pieces into one entry, and
    /// returns the number of bytes that fit. The table must not be mapped.
    fn gather(&mut self) -> u32 {
        let caps = &self.domain.caps;
        // If the MR's pages are larger than the CPU's, only the DMA addresses show the gaps between
        // them. `Mr::map` deals with those.
        let shift = caps.page_size.min(PAGE_SIZE as u32).trailing_zeros();
        let mask = (1u64 << shift) - 1;
        let segment_max = if self.is_split { 0 } else { caps.segment_max };
        let segment_max = (u64::from(segment_max) & !mask).max(mask + 1);
        let (entries_max, mut pages_left) = match self.limit {
            MapLimit::Entries(count) => (count.min(self.entries.len()), u64::from(u32::MAX)),
            MapLimit::Pages => (self.entries.len(), self.entries.len() as u64),
        };
        // The entry that is being built. It is added once the next piece cannot join it.
        let mut open = PhysRange { start: 0, len: 0 };

        self.used = 0;
        self.len = 0;
        self.has_partial_line = false;
        let range = self.range;
        'pieces: for mut piece in range.memory.phys_ranges(range.offset, range.len) {
            while piece.len > 0 {
                let end = open.start + u64::from(open.len);
                let in_page = piece.start & mask;
                let open_bytes = (open.start & mask) + u64::from(open.len);
                let joins = open.len > 0 && end == piece.start && open_bytes < segment_max
                    // SAFETY: The byte at `end` is in `piece` and the byte before it is in `open`,
                    // so both have pages by the invariant of `PhysRange`.
                    && unsafe { bindings::phys_may_join(end) };
                // The page in which the open entry ends has been counted already.
                let pages = pages_left + u64::from(joins && in_page != 0);
                let has_gap = open.len > 0 && (end | in_page) & mask != 0;
                let fits = joins
                    || (self.used + usize::from(open.len > 0) < entries_max
                        && !(has_gap && matches!(self.limit, MapLimit::Pages)));
                if pages == 0 || !fits {
                    break 'pieces;
                }
                if !joins {
                    self.add(open);
                    open = PhysRange { len: 0, ..piece };
                }
                let segment_left = segment_max - if joins { open_bytes } else { in_page };
                let room = segment_left.min((pages << shift) - in_page);
                let len = u64::from(piece.len).min(room);
                pages_left = pages - ((in_page + len + mask) >> shift);
                piece.start += len;
                piece.len -= len as u32;
                open.len += len as u32;
            }
        }
        self.add(open);
        self.len
    }

    fn add(&mut self, piece: PhysRange) {
        if piece.len == 0 {
            return;
        }
        if let Some(entry) = self.entries.get_mut(self.used) {
            // The DMA API chooses how to unmap by flags that it sets and never clears. This also
            // clears the end marker of an earlier mapping.
            *entry = Default::default();
            // SAFETY: `entry` is initialised, and the piece has pages by its invariant.
            unsafe { bindings::sg_set_phys(entry, piece.start, piece.len) };
            self.used += 1;
            self.len += piece.len;
            self.has_partial_line |=
                (piece.start as u32 | piece.len) & self.domain.caps.line_mask != 0;
        }
    }

    /// The size of the [`BounceBuffer`], or 0.
    pub(super) fn bounced_bytes(&self) -> u32 {
        self.bounce.as_ref().map_or(0, |bounce| bounce.original.len)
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
            // SAFETY: The helper only reads a member of the entry, which is borrowed.
            length: unsafe { bindings::sg_dma_len(entry) },
            lkey,
        })
    }

    /// Returns the direction of the mapping, if there was one.
    fn unmap(&mut self) -> Option<Direction> {
        let (direction, kind) = self.mapped.take()?;
        self.segments = 0;
        let device = self.domain.device();
        let (list, count) = (self.entries.as_mut_ptr(), self.used as c_int);
        let is_shared = kind == MappingKind::Shared;
        // SAFETY: By the type invariant, these are the arguments with which the list was mapped.
        unsafe { bindings::ib_dma_unmap_list(device, list, count, direction, is_shared) };
        Some(direction)
    }

    /// Gives the memory back to the CPU. Call only after the device has finished with the memory.
    pub(super) fn release(&mut self) {
        let is_written = self
            .unmap()
            .is_some_and(|dir| dir != Direction::DMA_TO_DEVICE);
        if let Some(BounceBuffer { bytes, original }) = self.bounce.take() {
            if is_written {
                let written = bytes.get(..self.len as usize).unwrap_or_default();
                original.memory.write(original.offset, written);
            }
        }
        // INVARIANT: The table describes nothing, and `range` has no bytes of the bounce buffer.
        self.used = 0;
        self.len = 0;
        self.range.len = 0;
    }
}

impl Drop for SgTable {
    fn drop(&mut self) {
        self.release();
    }
}
