// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use kernel::{error::from_err_ptr, prelude::*, sync::Arc};

use super::{
    budget::{Budget, Need, Share},
    cm::{Binding, CmId},
    traits::Traits,
};
use crate::bindings;

/// # Invariants
///
/// `pd` is a live domain on the device to which `id` is bound.
struct Inner {
    pd: *mut bindings::ib_pd,
    traits: Traits,
    /// Dropped while the id still keeps the device.
    share: Share,
    id: CmId,
}

// SAFETY: Any thread may use or free a domain.
unsafe impl Send for Inner {}
// SAFETY: Only constant members are read through a shared reference.
unsafe impl Sync for Inner {}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: By the invariant. Whatever was made in the domain held a `Domain`.
        unsafe { bindings::ib_dealloc_pd(self.pd) };
    }
}

/// The protection domain of one connection, so that its keys are good on no other.
///
/// It has no global remote key. Each clone keeps the id, and with it the device.
#[derive(Clone)]
pub(super) struct Domain(Arc<Inner>);

impl Domain {
    /// Makes the domain of `id`, which can have only one.
    pub(super) fn new(id: &CmId, budget: &Budget, need: Need) -> Result<(Self, Binding)> {
        let binding = id.claim()?;
        let device = binding.device.as_ptr();
        // SAFETY: An id with a binding keeps its device registered, whose attributes are constant.
        let (limits, traits) = unsafe { (&(*device).attrs, Traits::of(device)) };
        let share = budget.share(binding.device.id(), limits, need)?;
        // SAFETY: The id keeps the device.
        let pd = from_err_ptr(unsafe { bindings::ib_alloc_pd(device) })?;
        // INVARIANT: The domain is new.
        let inner = Inner {
            pd,
            traits,
            share,
            id: id.clone(),
        };
        Ok((Self(Arc::new(inner, GFP_KERNEL)?), binding))
    }

    pub(super) fn traits(&self) -> &Traits {
        &self.0.traits
    }

    pub(super) fn share(&self) -> &Share {
        &self.0.share
    }

    pub(super) fn as_ptr(&self) -> *mut bindings::ib_pd {
        self.0.pd
    }

    pub(super) fn id(&self) -> &CmId {
        &self.0.id
    }

    pub(super) fn device(&self) -> *mut bindings::ib_device {
        // SAFETY: The domain is live, and this member is constant.
        unsafe { (*self.0.pd).device }
    }

    pub(super) fn limits(&self) -> &bindings::ib_device_attr {
        // SAFETY: The id keeps the device, whose attributes are constant.
        unsafe { &(*self.device()).attrs }
    }

    /// The key for local access to mapped memory.
    pub(super) fn local_key(&self) -> u32 {
        // SAFETY: The domain is live, and this member is constant.
        unsafe { (*self.0.pd).local_dma_lkey }
    }
}
