// SPDX-License-Identifier: GPL-2.0

//! Following devices and the events of their ports.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::Device;
use crate::{
    bindings,
    os::{
        global::{Global, Installed},
        net::NetId,
    },
};
use core::ptr::NonNull;
use kernel::{
    error::{from_result, to_result},
    prelude::*,
    sync::Arc,
    types::Opaque,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PortEvent {
    Active,
    Down,
    LidChanged,
    GidChanged,
    PkeyChanged,
    SmChanged,
    Reregister,
}

/// A user of devices. It and its [`DeviceClient`]s are called in process context.
pub(crate) trait Client: Send + Sync {
    /// A device has come, to the namespace `home`.
    fn add(self: Arc<Self>, device: &Device, home: NetId) -> Result<KBox<dyn DeviceClient>>;
}

/// A client's use of one device.
pub(crate) trait DeviceClient: Send + Sync {
    /// Events are being delivered from now on.
    fn start(&self);

    /// The RDMA core's caches already show the change.
    fn port_event(&self, port: u32, event: PortEvent);

    /// The device has another name.
    fn renamed(&self);

    /// The last call. On return, whatever was made on the device has to be gone.
    fn remove(&self);
}

/// A device's client data.
#[repr(C)]
struct ClientData {
    handler: Opaque<bindings::ib_event_handler>,
    client: KBox<dyn DeviceClient>,
}

struct Registry {
    raw: Opaque<bindings::ib_client>,
    client: Arc<dyn Client>,
}

// SAFETY: Only the RDMA core touches `raw`, under its own locks.
unsafe impl Sync for Registry {}
// SAFETY: As above.
unsafe impl Send for Registry {}

static REGISTRY: Global<Registry> = Global::new();

/// Keeps a client registered. There can be only one.
pub(crate) struct Registration(Installed<Registry>);

impl Registration {
    pub(crate) fn new(name: &'static CStr, client: Arc<dyn Client>) -> Result<Self> {
        let raw = Opaque::new(bindings::ib_client {
            name: name.as_char_ptr(),
            add: Some(on_add),
            remove: Some(on_remove),
            rename: Some(on_rename),
            ..Default::default()
        });
        let registry = REGISTRY.install(Registry { raw, client })?;
        // SAFETY: The structure stays where it is until it has been unregistered.
        to_result(unsafe { bindings::ib_register_client(registry.raw.get()) })?;
        Ok(Self(registry))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: It was registered when this was made.
        unsafe { bindings::ib_unregister_client(self.0.raw.get()) }
    }
}

/// # Safety
///
/// Only for the RDMA core to call, through the client in [`REGISTRY`].
unsafe extern "C" fn on_add(raw: *mut bindings::ib_device) -> c_int {
    from_result(|| {
        // SAFETY: The client is unregistered before it is uninstalled. The device is registered,
        // and does not change its namespace while it has clients.
        let (registry, device, home) = unsafe {
            let device = Device::from_raw(NonNull::new(raw).ok_or(ENODEV)?);
            (
                REGISTRY.get(),
                device,
                NetId::of(bindings::rdma_dev_net(raw)),
            )
        };
        let room = KBox::<ClientData>::new_uninit(GFP_KERNEL)?;
        let handler = Opaque::new(bindings::ib_event_handler {
            device: raw,
            handler: Some(on_event),
            ..Default::default()
        });
        let client = registry.client.clone().add(&device, home)?;
        let data = KBox::into_raw(KBox::write(room, ClientData { handler, client }));
        // SAFETY: The data stays where it is until `on_remove` has unregistered its handler.
        unsafe {
            bindings::ib_set_client_data(raw, registry.raw.get(), data.cast());
            bindings::ib_register_event_handler(data.cast());
            (*data).client.start();
        }
        Ok(0)
    })
}

/// # Safety
///
/// As for [`on_add`], which must have succeeded for the device.
unsafe extern "C" fn on_remove(_device: *mut bindings::ib_device, data: *mut c_void) {
    // SAFETY: The data is the box that `on_add` made, whose handler is first in it. Unregistering
    // that waits for its calls.
    let data = unsafe {
        bindings::ib_unregister_event_handler(data.cast());
        KBox::<ClientData>::from_raw(data.cast())
    };
    data.client.remove();
}

/// # Safety
///
/// Only for the RDMA core to call, with the handler of a [`ClientData`].
unsafe extern "C" fn on_event(
    handler: *mut bindings::ib_event_handler,
    event: *mut bindings::ib_event,
) {
    // SAFETY: The handler is first in its data, and the event is valid during the call.
    let (data, event) = unsafe { (&*handler.cast::<ClientData>(), &*event) };
    let kind = match event.event {
        bindings::IB_EVENT_PORT_ACTIVE => PortEvent::Active,
        bindings::IB_EVENT_PORT_ERR => PortEvent::Down,
        bindings::IB_EVENT_LID_CHANGE => PortEvent::LidChanged,
        bindings::IB_EVENT_GID_CHANGE => PortEvent::GidChanged,
        bindings::IB_EVENT_PKEY_CHANGE => PortEvent::PkeyChanged,
        bindings::IB_EVENT_SM_CHANGE => PortEvent::SmChanged,
        bindings::IB_EVENT_CLIENT_REREGISTER => PortEvent::Reregister,
        _ => return,
    };
    // SAFETY: These events name a port.
    let port = unsafe { *event.element.port_num };
    data.client.port_event(port, kind);
}

/// # Safety
///
/// As for [`on_remove`].
unsafe extern "C" fn on_rename(_device: *mut bindings::ib_device, data: *mut c_void) {
    // SAFETY: The data is the box that `on_add` made. The core holds the lock of the client data,
    // which a removal takes before it calls `on_remove`.
    unsafe { &*data.cast::<ClientData>() }.client.renamed();
}
