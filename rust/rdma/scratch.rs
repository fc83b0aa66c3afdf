// SPDX-License-Identifier: GPL-2.0

//! Memory for bulk data whose contents do not matter, which `ferry bench` sends and receives.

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
/// `list` has one entry for the whole of each of the pages, and does not change.
struct Pages {
    list: KVec<bindings::scatterlist>,
    _pages: KVec<Page>,
}

// SAFETY: The list only points to the pages, which are `Send` and move with the list.
unsafe impl Send for Pages {}

impl Pages {
    fn new(count: usize) -> Result<Self> {
        let mut list = KVec::from_elem(Default::default(), count, GFP_KERNEL)?;
        let mut pages = KVec::with_capacity(count, GFP_KERNEL)?;
        // SAFETY: `list` has `count` entries, and the only caller passes a constant that is not 0.
        unsafe { bindings::sg_init_table(list.as_mut_ptr(), count as u32) };
        for entry in list.iter_mut() {
            let page = Page::alloc_page(GFP_KERNEL | __GFP_ZERO)?;
            // SAFETY: `sg_init_table()` has initialised the entry, and `page` is allocated.
            unsafe { bindings::sg_set_page(entry, page.as_ptr(), PAGE_SIZE as u32, 0) };
            pages.push(page, GFP_KERNEL)?;
        }
        // INVARIANT: The loop has set each entry to its page.
        Ok(Self {
            list,
            _pages: pages,
        })
    }
}

/// Pages that any number of transfers may use at once. They are allocated, as zeros, on first use.
///
/// # Invariants
///
/// The value outlives every use and every mapping of what [`Self::memory`] has returned. Once
/// `pages` is set, it does not change.
#[pin_data]
pub(crate) struct Scratch {
    #[pin]
    pages: Mutex<Option<Pages>>,
}

impl Scratch {
    pub(crate) const LEN: u32 = 1 << 20;

    /// # Safety
    ///
    /// If [`Self::memory`] is called, the result must be kept until every channel and queue pair
    /// has ended.
    pub(crate) unsafe fn new() -> Result<Arc<Self>> {
        // INVARIANT: Only channels and queue pairs use the memory, and the caller outlasts them.
        Arc::pin_init(pin_init!(Self { pages <- new_mutex!(None) }), GFP_KERNEL)
    }

    /// Returns the first `len` bytes. Fails with `EINVAL` beyond [`Self::LEN`]. May sleep.
    pub(crate) fn memory(&self, len: u32) -> Result<ClientMemory> {
        let mut pages = self.pages.lock();
        let Pages { list, .. } = match &mut *pages {
            Some(pages) => pages,
            none => none.insert(Pages::new(Self::LEN as usize / PAGE_SIZE)?),
        };
        // SAFETY: The list is valid and does not change by the invariant of `Pages`, and outlives
        // every use of the result by that of `Scratch`. Nothing depends on the contents of the
        // pages, so Ferry and its devices may access them at any time.
        unsafe { ClientMemory::new(MemoryList::Sg(list.as_mut_ptr()), list.len() as u32, 0, len) }
    }
}
