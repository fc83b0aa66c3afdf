// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use kernel::{error::from_err_ptr, prelude::*, sync::Arc};

use super::{
    budget::{NodeBudget, QpCharge, QpPriority},
    caps::DeviceCaps,
    cm::{Binding, CmId},
};
use crate::bindings;

/// The protection domain of one connection, so that its keys are valid on no other connection. It
/// has no global rkey.
///
/// The connection's CQ, queue pair, MRs and mappings each hold a reference. Dropping the last
/// reference sleeps.
///
/// # Invariants
///
/// - `pd` is a valid domain that this value owns, on the device to which `cm_id` is bound. The
///   device's removal waits for that ID, so the device and its driver can be used.
/// - Every object that is made in `pd` is destroyed before this value is dropped.
pub(super) struct ProtectionDomain {
    pd: *mut bindings::ib_pd,
    pub(super) caps: DeviceCaps,
    /// Dropped before `cm_id`, which holds the device.
    pub(super) charge: QpCharge,
    pub(super) cm_id: CmId,
}

// SAFETY: An `ib_pd` is not tied to a thread, and the other fields are `Send`.
unsafe impl Send for ProtectionDomain {}
// SAFETY: The methods read only constant members of the `ib_pd`, and the verbs that take a domain
// may run concurrently. The other fields are `Sync`.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    /// Allocates the domain of `cm_id`. Fails with `EBUSY` if the ID has had one. May sleep.
    pub(super) fn new(
        cm_id: &CmId,
        budget: &NodeBudget,
        priority: QpPriority,
    ) -> Result<(Arc<Self>, Binding)> {
        let binding = cm_id.claim()?;
        let device = binding.device.as_ptr();
        // SAFETY: The ID is bound to this registered device, whose removal waits for the ID. The
        // attributes are constant after registration.
        let (attr, caps) = unsafe { (&(*device).attrs, DeviceCaps::of(device)) };
        let charge = budget.charge_qp(binding.device.id(), attr, priority)?;
        // INVARIANT: The domain is new, and on the ID's device. Whatever makes an object in the
        // domain keeps a reference to this value.
        let this = Self {
            // SAFETY: The device's removal waits for the ID, so its driver can be called.
            pd: from_err_ptr(unsafe { bindings::ib_alloc_pd(device) })?,
            caps,
            charge,
            cm_id: cm_id.clone(),
        };
        Ok((Arc::new(this, GFP_KERNEL)?, binding))
    }

    pub(super) fn as_ptr(&self) -> *mut bindings::ib_pd {
        self.pd
    }

    /// The device, which can be used for as long as the domain exists.
    pub(super) fn device(&self) -> *mut bindings::ib_device {
        // SAFETY: `pd` is valid by the type invariant, and this member is constant.
        unsafe { (*self.pd).device }
    }

    pub(super) fn device_attr(&self) -> &bindings::ib_device_attr {
        // SAFETY: The device is valid by the type invariant, and its attributes are constant.
        unsafe { &(*self.device()).attrs }
    }

    /// The lkey for memory that is mapped for DMA but is in no MR.
    pub(super) fn local_key(&self) -> u32 {
        // SAFETY: `pd` is valid by the type invariant, and this member is constant.
        unsafe { (*self.pd).local_dma_lkey }
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, `self` owns `pd`, and no object is left in the domain.
        unsafe { bindings::ib_dealloc_pd(self.pd) };
    }
}
