// SPDX-License-Identifier: GPL-2.0

//! The regions that this end's client has exported.

use crate::proto::msg::device::Access;
use crate::proto::msg::{Error, Host, REGIONS_MAX};

/// Memory that the client has exported under `key`, and what the peer may do to it.
pub(crate) struct Region<M> {
    pub(crate) key: u64,
    pub(crate) memory: M,
    pub(crate) access: Access,
}

/// The regions that the peer may borrow. A region is registered with a device only while it is
/// lent.
pub(crate) struct Regions<H: Host>(H::Array<Option<Region<H::Memory>>>);

impl_default!(Regions<H>: 0);

impl<H: Host> Regions<H> {
    pub(super) fn new() -> Result<Self, Error> {
        H::alloc_array(REGIONS_MAX, || None).map(Self)
    }

    pub(super) fn is_allocated(&self) -> bool {
        !self.0.is_empty()
    }

    pub(crate) fn count(&self) -> usize {
        self.0.iter().flatten().count()
    }

    pub(crate) fn insert(&mut self, region: Region<H::Memory>) -> Result<(), Error> {
        let free = self.0.iter_mut().find(|element| element.is_none());
        *free.ok_or(Error::TooManyRegions)? = Some(region);
        Ok(())
    }

    pub(super) fn find(&self, key: u64) -> Option<(H::Memory, Access)> {
        let region = self.0.iter().flatten().find(|region| region.key == key)?;
        Some((region.memory.clone(), region.access))
    }

    /// Prevents new loans of a region. Existing loans have to be recalled from the lender.
    pub(crate) fn remove(&mut self, key: u64) -> Result<(), Error> {
        let mut regions = self.0.iter_mut();
        let removed = regions.find_map(|region| region.take_if(|region| region.key == key));
        removed.map(drop).ok_or(Error::NoKey)
    }

    pub(super) fn clear(&mut self) {
        self.0.fill_with(|| None);
    }
}
