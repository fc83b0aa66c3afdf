// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use kernel::{error::from_err_ptr, prelude::*, sync::Arc};

use super::{
    budget::{NodeBudget, QpCharge, QpPriority},
    caps::DeviceCaps,
    cm::{Binding, CmId},
};
use crate::bindings;

/// # Invariants
///
/// `pd` is a live domain on the device to which `cm_id` is bound.
struct PdInner {
    pd: *mut bindings::ib_pd,
    caps: DeviceCaps,
    /// Dropped while the id still keeps the device.
    charge: QpCharge,
    id: CmId,
}

// SAFETY: Any thread may use or free a domain.
unsafe impl Send for PdInner {}
// SAFETY: Only constant members are read through a shared reference.
unsafe impl Sync for PdInner {}

impl Drop for PdInner {
    fn drop(&mut self) {
        // SAFETY: By the invariant. Whatever was made in the domain held a `ProtectionDomain`.
        unsafe { bindings::ib_dealloc_pd(self.pd) };
    }
}

/// The protection domain of one connection, so that its keys are good on no other.
///
/// It has no global remote key. Each clone keeps the id, and with it the device.
#[derive(Clone)]
pub(super) struct ProtectionDomain(Arc<PdInner>);

impl ProtectionDomain {
    /// Makes the domain of `cm_id`, which can have only one.
    pub(super) fn new(id: &CmId, budget: &NodeBudget, need: QpPriority) -> Result<(Self, Binding)> {
        let binding = id.claim()?;
        let device = binding.device.as_ptr();
        // SAFETY: An id with a binding keeps its device registered, whose attributes are constant.
        let (limits, caps) = unsafe { (&(*device).attrs, DeviceCaps::of(device)) };
        let share = budget.charge_qp(binding.device.id(), limits, need)?;
        // SAFETY: The id keeps the device.
        let pd = from_err_ptr(unsafe { bindings::ib_alloc_pd(device) })?;
        // INVARIANT: The domain is new.
        let inner = PdInner {
            pd,
            caps,
            charge: share,
            id: id.clone(),
        };
        Ok((Self(Arc::new(inner, GFP_KERNEL)?), binding))
    }

    pub(super) fn caps(&self) -> &DeviceCaps {
        &self.0.caps
    }

    pub(super) fn charge(&self) -> &QpCharge {
        &self.0.charge
    }

    pub(super) fn as_ptr(&self) -> *mut bindings::ib_pd {
        self.0.pd
    }

    pub(super) fn cm_id(&self) -> &CmId {
        &self.0.id
    }

    pub(super) fn device(&self) -> *mut bindings::ib_device {
        // SAFETY: The domain is live, and this member is constant.
        unsafe { (*self.0.pd).device }
    }

    pub(super) fn device_attr(&self) -> &bindings::ib_device_attr {
        // SAFETY: The id keeps the device, whose attributes are constant.
        unsafe { &(*self.device()).attrs }
    }

    /// The key for local access to mapped memory.
    pub(super) fn local_key(&self) -> u32 {
        // SAFETY: The domain is live, and this member is constant.
        unsafe { (*self.0.pd).local_dma_lkey }
    }
}
