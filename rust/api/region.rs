// SPDX-License-Identifier: GPL-2.0

//! Memory that the other end of a channel may read or write.

use crate::{
    bindings::{self, bio_vec, ferry_vec},
    ChannelRef, Handler, BULK_MAX,
};
use core::ptr;
use kernel::{
    alloc::Flags,
    page::{Page, PAGE_SIZE},
    prelude::*,
    sync::{Arc, ArcBorrow, Mutex},
};

/// What the peer may do to a region.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Access {
    /// The peer may read.
    Read = bindings::FERRY_REGION_READ,
    /// The peer may write.
    Write = bindings::FERRY_REGION_WRITE,
    /// The peer may do both.
    ReadWrite = bindings::FERRY_REGION_READ | bindings::FERRY_REGION_WRITE,
}

/// Pages that a device may change at any time. There is therefore no slice of them, only copies.
///
/// # Invariants
///
/// `entries` describes `pages`, which hold at least `len` bytes.
#[pin_data]
pub struct SharedMemory {
    pages: KVVec<Page>,
    entries: KVVec<bio_vec>,
    len: usize,
    /// Keeps this machine's own copies from racing with each other.
    #[pin]
    copying: Mutex<()>,
}

// SAFETY: The pointers in `entries` are those of `pages`, which any thread may own.
unsafe impl Send for SharedMemory {}
// SAFETY: The fields never change, and copies are made under the mutex.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Allocates `len` bytes of zeros: 1 to [`BULK_MAX`].
    pub fn new(len: usize, flags: Flags) -> Result<Arc<Self>> {
        if !(1..=BULK_MAX).contains(&len) {
            return Err(EINVAL);
        }
        let count = len.div_ceil(PAGE_SIZE);
        let mut pages = KVVec::with_capacity(count, flags)?;
        let mut entries = KVVec::with_capacity(count, flags)?;
        for _ in 0..count {
            let page = Page::alloc_page(flags | __GFP_ZERO)?;
            let entry = bio_vec {
                bv_page: page.as_ptr(),
                bv_len: PAGE_SIZE as u32,
                bv_offset: 0,
            };
            entries.push(entry, flags)?;
            pages.push(page, flags)?;
        }
        let init = pin_init!(Self {
            pages,
            entries,
            len,
            copying <- kernel::new_mutex!(()),
        });
        Arc::pin_init(init, flags)
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// The pages, for example to map them into a process.
    pub fn pages(&self) -> &[Page] {
        &self.pages
    }

    /// Calls `copy` for each page of a range, with the offset in the page, the offset in the range
    /// and the length. Fails with `ERANGE` if the range is not within the memory.
    fn for_each_page(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(&Page, usize, usize, usize) -> Result,
    ) -> Result {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(ERANGE);
        }
        let _copying = self.copying.lock();
        let mut done = 0;
        while done < len {
            let page = self.pages.get((offset + done) / PAGE_SIZE).ok_or(ERANGE)?;
            let start = (offset + done) % PAGE_SIZE;
            let piece = (PAGE_SIZE - start).min(len - done);
            copy(page, start, done, piece)?;
            done += piece;
        }
        Ok(())
    }

    /// Copies out of the memory, from `offset` on.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result {
        self.for_each_page(offset, out.len(), |page, start, done, piece| {
            // SAFETY: `out` has `piece` bytes from `done` on, and the mutex excludes our writers.
            // As with any DMA buffer, a device's write meanwhile only changes the bytes copied.
            unsafe { page.read_raw(out.as_mut_ptr().add(done), start, piece) }
        })
    }

    /// Copies into the memory, from `offset` on.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result {
        self.for_each_page(offset, data.len(), |page, start, done, piece| {
            // SAFETY: `data` has `piece` bytes from `done` on, and the mutex excludes our other
            // copies. Nothing holds a reference into the page.
            unsafe { page.write_raw(data.as_ptr().add(done), start, piece) }
        })
    }
}

/// A channel with any handler.
trait Exporter: Send + Sync {
    /// On return the peer cannot touch the region's memory.
    fn revoke(&self, key: u64);
}

impl<H: Handler> Exporter for ChannelRef<H> {
    fn revoke(&self, key: u64) {
        // The gate will not do here. It closes before the client's channels do, and the memory must
        // not be freed in between.
        let is_closed = self.is_closed.lock();
        // No device touches the memory of a channel that has closed.
        if !*is_closed {
            // SAFETY: The `closed` callback has not returned, and cannot while the lock is held.
            unsafe { bindings::ferry_region_revoke(self.raw(), key) };
        }
    }
}

/// Memory that is exported on a channel. Dropping the region revokes it, which may take a few
/// seconds if the peer is dead. The region may outlive its channel.
pub struct Region {
    channel: Arc<dyn Exporter>,
    key: u64,
    memory: Arc<SharedMemory>,
}

impl Region {
    /// The key for the client to pass to its peer.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// The exported memory.
    pub fn memory(&self) -> &Arc<SharedMemory> {
        &self.memory
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.channel.revoke(self.key);
    }
}

impl<H: Handler> ChannelRef<H> {
    /// Lets the peer read or write `memory`. Any context.
    pub fn export(&self, memory: &Arc<SharedMemory>, access: Access) -> Result<Region> {
        let vec = ferry_vec {
            entries: memory.entries.as_ptr().cast(),
            type_: bindings::FERRY_VEC_BVEC,
            nents: memory.entries.len() as u32,
            offset: 0,
            len: memory.len as u32,
        };
        let mut key = 0;
        // SAFETY: The handle is valid. The region below keeps the list and the pages until it has
        // been revoked, or for ever if it is leaked.
        self.try_with_raw(|raw| unsafe {
            bindings::ferry_region_export_vec(raw, &vec, access as u32, &mut key)
        })?;
        // SAFETY: A `ChannelRef` is in an `Arc` by its invariant, which is alive while borrowed.
        let channel = Arc::from(unsafe { ArcBorrow::<Self>::from_raw(ptr::from_ref(self)) });
        Ok(Region {
            channel,
            key,
            memory: memory.clone(),
        })
    }
}
