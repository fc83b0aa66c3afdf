// SPDX-License-Identifier: GPL-2.0

//! RDMA devices.

use crate::bindings;
use core::{ops::RangeInclusive, ptr::NonNull};
use kernel::prelude::*;

/// What a port speaks. The values are those of the field `wire` in the C API and in netlink.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Transport {
    InfiniBand = bindings::FERRY_WIRE_INFINIBAND as u8,
    Roce = bindings::FERRY_WIRE_ROCE as u8,
    Iwarp = bindings::FERRY_WIRE_IWARP as u8,
}

/// Tells devices apart, for as long as a [`Device`] of one of the two exists.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DeviceId(usize);

impl DeviceId {
    /// The pointer need not be valid.
    pub(crate) fn of(device: *const bindings::ib_device) -> Self {
        Self(device as usize)
    }

    /// The pointer, for a C caller that has its own means of knowing that it is valid.
    pub(crate) fn as_ptr(self) -> *mut bindings::ib_device {
        self.0 as *mut bindings::ib_device
    }
}

/// A copy of a device's name, which can change at any time.
#[derive(Clone, Copy)]
pub(crate) struct Name([u8; bindings::IB_DEVICE_NAME_MAX as usize]);

impl Name {
    pub(crate) fn as_cstr(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or(c"")
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.as_cstr().to_bytes()
    }
}

/// A reference to the memory of a device, which does not keep it registered.
///
/// Dropping it may sleep.
///
/// # Invariants
///
/// It owns one count on the `struct device` of an `ib_device` that has been registered.
pub(crate) struct Device(NonNull<bindings::ib_device>);

// SAFETY: The count may be given up on any thread.
unsafe impl Send for Device {}
// SAFETY: The RDMA core does its own locking.
unsafe impl Sync for Device {}

impl Device {
    /// Takes a new reference.
    ///
    /// # Safety
    ///
    /// `device` must point to a device that has been registered and is not freed during the call.
    pub(crate) unsafe fn from_raw(device: NonNull<bindings::ib_device>) -> Self {
        // SAFETY: By the safety requirement.
        unsafe { bindings::get_device(bindings::ib_device_dev(device.as_ptr())) };
        // INVARIANT: The count was just taken.
        Self(device)
    }

    pub(crate) fn as_ptr(&self) -> *mut bindings::ib_device {
        self.0.as_ptr()
    }

    pub(crate) fn id(&self) -> DeviceId {
        DeviceId::of(self.as_ptr())
    }

    pub(crate) fn name(&self) -> Name {
        // SAFETY: The device is valid by the type invariant. A rename can only garble the copy.
        Name(unsafe { (&raw const (*self.as_ptr()).name).read_volatile() })
    }

    pub(crate) fn node_guid(&self) -> u64 {
        // SAFETY: The device is valid by the type invariant, and its GUID does not change.
        u64::from_be(unsafe { (*self.as_ptr()).node_guid })
    }

    /// Its ports, not counting port 0 of a switch.
    pub(crate) fn ports(&self) -> RangeInclusive<u32> {
        // SAFETY: The device is valid by the type invariant, and the number does not change.
        1..=unsafe { (*self.as_ptr()).phys_port_cnt }
    }

    /// `None` if there is no such port, or it speaks something else, such as Omni-Path.
    pub(crate) fn transport(&self, port: u32) -> Option<Transport> {
        // SAFETY: The device is valid by the type invariant, its port data lives as long as it
        // does, and the port is checked first.
        let caps = unsafe {
            bindings::rdma_is_port_valid(self.as_ptr(), port)
                .then(|| bindings::rdma_core_cap_flags(self.as_ptr(), port))?
        };
        let roce = bindings::RDMA_CORE_CAP_PROT_ROCE | bindings::RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP;
        if caps & roce != 0 {
            Some(Transport::Roce)
        } else if caps & bindings::RDMA_CORE_CAP_PROT_IWARP != 0 {
            Some(Transport::Iwarp)
        } else if caps & bindings::RDMA_CORE_CAP_OPA_MAD != 0 {
            None
        } else {
            (caps & bindings::RDMA_CORE_CAP_IB_SA != 0).then_some(Transport::InfiniBand)
        }
    }

    /// Whether the kernel's ULPs can have RC queue pairs. mana has them only for user space.
    pub(crate) fn has_kernel_rc(&self) -> bool {
        // SAFETY: The device is valid by the type invariant, and its operations do not change.
        unsafe { (*self.as_ptr()).ops.driver_id != bindings::RDMA_DRIVER_MANA }
    }

    /// Whether users in every namespace may use it, and not only those in its own. Any context.
    pub(crate) fn is_shared(&self) -> bool {
        // SAFETY: The device is valid by the type invariant. The namespace is only compared.
        unsafe { bindings::rdma_dev_access_netns(self.as_ptr(), core::ptr::null()) }
    }

    /// Holds the end of its unregistration off, unless that is under way. Any context.
    pub(crate) fn registered(&self) -> Option<Registered<'_>> {
        // SAFETY: The device is valid by the type invariant.
        // INVARIANT: The guard is made only if the count was taken.
        unsafe { bindings::ib_device_try_get(self.as_ptr()) }.then(|| Registered(self))
    }
}

impl Clone for Device {
    fn clone(&self) -> Self {
        // SAFETY: By the type invariant.
        unsafe { Self::from_raw(self.0) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: This gives up the count of the type invariant.
        unsafe { bindings::put_device(bindings::ib_device_dev(self.as_ptr())) }
    }
}

/// Proof that a device's driver is still there. Removal waits for it, so hold it briefly.
///
/// # Invariants
///
/// It owns one count from `ib_device_try_get`.
pub(crate) struct Registered<'a>(&'a Device);

impl core::ops::Deref for Registered<'_> {
    type Target = Device;

    fn deref(&self) -> &Device {
        self.0
    }
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        // SAFETY: This gives up the count of the type invariant.
        unsafe { bindings::ib_device_put(self.0.as_ptr()) }
    }
}
