// SPDX-License-Identifier: GPL-2.0

//! References to RDMA devices.
//!
//! A [`Device`] keeps only the device's memory. Calling the driver takes a [`Registered`] as well.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::bindings;
use core::{ops::RangeInclusive, ptr::NonNull};
use kernel::prelude::*;

/// A port's transport. The values are those of the field `wire` in the C API and in netlink.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Transport {
    InfiniBand = bindings::FERRY_WIRE_INFINIBAND as u8,
    Roce = bindings::FERRY_WIRE_ROCE as u8,
    Iwarp = bindings::FERRY_WIRE_IWARP as u8,
}

/// A device's address, for comparison only. It is unique while a [`Device`] for that device exists;
/// after that, a new device may get the same address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DeviceId(usize);

impl DeviceId {
    /// The pointer need not be valid.
    pub(crate) fn of(device: *const bindings::ib_device) -> Self {
        Self(device as usize)
    }

    /// The pointer, to hand to a ULP. The ULP's own `ib_client` tells it how long the pointer is
    /// valid.
    pub(crate) fn as_ptr(self) -> *mut bindings::ib_device {
        self.0 as *mut bindings::ib_device
    }
}

/// A copy of a device's name. The device may be renamed at any time.
#[derive(Clone, Copy)]
pub(crate) struct DeviceName([u8; bindings::IB_DEVICE_NAME_MAX as usize]);

impl DeviceName {
    pub(crate) fn as_cstr(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or(c"")
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.as_cstr().to_bytes()
    }
}

/// A reference to a device's memory. It does not keep the device registered, and dropping it may
/// sleep.
///
/// # Invariants
///
/// It owns one reference to the `struct device` of an `ib_device` that has been registered.
pub(crate) struct Device(NonNull<bindings::ib_device>);

// SAFETY: Any thread may call `put_device()`.
unsafe impl Send for Device {}
// SAFETY: The methods that take `&self` read fields that are constant after registration, or call C
// functions that may run concurrently.
unsafe impl Sync for Device {}

impl Device {
    /// Takes a new reference.
    ///
    /// # Safety
    ///
    /// `device` must point to a device that has been registered and is not freed during the call.
    pub(crate) unsafe fn from_raw(device: NonNull<bindings::ib_device>) -> Self {
        // SAFETY: The caller guarantees that the device is not freed, so its refcount is not 0.
        unsafe { bindings::get_device(bindings::ib_device_dev(device.as_ptr())) };
        // INVARIANT: `get_device()` has just taken the reference.
        Self(device)
    }

    pub(crate) fn as_ptr(&self) -> *mut bindings::ib_device {
        self.0.as_ptr()
    }

    pub(crate) fn id(&self) -> DeviceId {
        DeviceId::of(self.as_ptr())
    }

    pub(crate) fn name(&self) -> DeviceName {
        let mut name = [0; bindings::IB_DEVICE_NAME_MAX as usize];
        // SAFETY: The device is valid by the type invariant, and `name` has the
        // `IB_DEVICE_NAME_MAX` bytes that the helper writes.
        unsafe { bindings::ib_device_copy_name(self.as_ptr(), name.as_mut_ptr()) };
        DeviceName(name)
    }

    pub(crate) fn node_guid(&self) -> u64 {
        // SAFETY: The device is valid by the type invariant, and its GUID does not change.
        u64::from_be(unsafe { (*self.as_ptr()).node_guid })
    }

    /// The numbers of the device's ports, not counting port 0 of a switch.
    pub(crate) fn ports(&self) -> RangeInclusive<u32> {
        // SAFETY: The device is valid by the type invariant, and the number does not change.
        1..=unsafe { (*self.as_ptr()).phys_port_cnt }
    }

    /// The transport of a port. `None` if there is no such port, or if the module does not support
    /// its transport, as with Omni-Path.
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

    /// Whether kernel ULPs can create RC queue pairs. The mana driver has them only for user space.
    pub(crate) fn has_kernel_rc(&self) -> bool {
        // SAFETY: The device is valid by the type invariant, and its operations do not change.
        unsafe { (*self.as_ptr()).ops.driver_id != bindings::RDMA_DRIVER_MANA }
    }

    /// Whether every namespace may use the device, and not only the device's own. Any context.
    pub(crate) fn is_shared(&self) -> bool {
        // Null is no device's namespace, so the call succeeds only in the RDMA core's shared mode.
        // SAFETY: The device is valid by the type invariant, and the call only compares the
        // namespace.
        unsafe { bindings::rdma_dev_access_netns(self.as_ptr(), core::ptr::null()) }
    }

    /// Keeps the device's unregistration from completing, until the result is dropped. Returns
    /// `None` if it is too late for that. Any context.
    pub(crate) fn registered(&self) -> Option<Registered<'_>> {
        // SAFETY: The device is valid by the type invariant.
        // INVARIANT: `then` makes the guard only if `ib_device_try_get()` has taken a reference.
        unsafe { bindings::ib_device_try_get(self.as_ptr()) }.then(|| Registered(self))
    }
}

impl Clone for Device {
    fn clone(&self) -> Self {
        // SAFETY: By the type invariant, the device has been registered and `self` keeps its
        // memory.
        unsafe { Self::from_raw(self.0) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: This drops the reference that `self` owns by the type invariant.
        unsafe { bindings::put_device(bindings::ib_device_dev(self.as_ptr())) }
    }
}

/// Proof that a device's driver, and its GID and P_Key caches, can still be called. Unregistering
/// the device waits for this guard, so hold it briefly.
///
/// The guard does not delay the removal of the device's `ib_client`s, which comes first.
///
/// # Invariants
///
/// It owns one reference from `ib_device_try_get()`.
pub(crate) struct Registered<'a>(&'a Device);

impl core::ops::Deref for Registered<'_> {
    type Target = Device;

    fn deref(&self) -> &Device {
        self.0
    }
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        // SAFETY: This drops the reference from `ib_device_try_get()` that the guard owns.
        unsafe { bindings::ib_device_put(self.0.as_ptr()) }
    }
}
