// SPDX-License-Identifier: GPL-2.0

//! Memory for bulk data whose contents mean nothing.

use kernel::{
    new_mutex,
    page::{Page, PAGE_SIZE},
    prelude::*,
    sync::{Arc, Mutex},
};

use super::{ClientMemory, MemoryList};
use crate::bindings;

/// # Invariants
///
/// `list` has an entry for the whole of each page, and does not change.
struct Pages {
    list: KVec<bindings::scatterlist>,
    _pages: KVec<Page>,
}

// SAFETY: The list only points to the pages, which belong to no thread.
unsafe impl Send for Pages {}

impl Pages {
    fn new(count: usize) -> Result<Self> {
        let mut list = KVec::from_elem(Default::default(), count, GFP_KERNEL)?;
        let mut pages = KVec::with_capacity(count, GFP_KERNEL)?;
        // SAFETY: The array has this many entries.
        unsafe { bindings::sg_init_table(list.as_mut_ptr(), count as u32) };
        for entry in list.iter_mut() {
            let page = Page::alloc_page(GFP_KERNEL | __GFP_ZERO)?;
            // SAFETY: The entry has been set up, and the page is live.
            unsafe { bindings::sg_set_page(entry, page.as_ptr(), PAGE_SIZE as u32, 0) };
            pages.push(page, GFP_KERNEL)?;
        }
        // INVARIANT: The entries were just set.
        Ok(Self {
            list,
            _pages: pages,
        })
    }
}

/// Zeroed pages that any number of transfers may use at once. They are allocated on first use.
///
/// # Invariants
///
/// It outlives every queue pair.
#[pin_data]
pub(crate) struct Scratch {
    /// Set once.
    #[pin]
    pages: Mutex<Option<Pages>>,
}

impl Scratch {
    pub(crate) const LEN: u32 = 1 << 20;

    /// # Safety
    ///
    /// Once its memory has been asked for, it must not be dropped until the last queue pair is.
    pub(crate) unsafe fn new() -> Result<Arc<Self>> {
        // INVARIANT: The caller vouches for it.
        Arc::pin_init(pin_init!(Self { pages <- new_mutex!(None) }), GFP_KERNEL)
    }

    /// Its first `len` bytes. `EINVAL` beyond [`Self::LEN`].
    pub(crate) fn memory(&self, len: u32) -> Result<ClientMemory> {
        let mut pages = self.pages.lock();
        let Pages { list, .. } = match &mut *pages {
            Some(pages) => pages,
            none => none.insert(Pages::new(Self::LEN as usize / PAGE_SIZE)?),
        };
        // SAFETY: By the invariants the list is valid, unchanged and there for as long as any
        // queue pair. It is only read, and nothing depends on what its pages hold.
        unsafe { ClientMemory::new(MemoryList::Sg(list.as_mut_ptr()), list.len() as u32, 0, len) }
    }
}
