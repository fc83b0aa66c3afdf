// SPDX-License-Identifier: GPL-2.0

//! The module's `ib_client`, by which it learns of devices and of the events of their ports.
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

/// The values of `enum ib_event_type` that concern a port.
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

/// A user of RDMA devices. Its method and those of its [`DeviceClient`]s run in process context.
pub(crate) trait IbClient: Send + Sync {
    /// A device has been registered in the namespace `net`. After an error, the client hears no
    /// more of the device.
    ///
    /// The RDMA core moves a device to another namespace by removing it and adding it again.
    fn add(self: Arc<Self>, device: &Device, net: NetId) -> Result<KBox<dyn DeviceClient>>;
}

/// A client's state for one device, from [`IbClient::add`] until [`Self::remove`].
pub(crate) trait DeviceClient: Send + Sync {
    /// Called once the event handler is registered, so that no later change of a port can be
    /// missed.
    fn start(&self);

    /// A port has had an event. The RDMA core's caches already show the change.
    fn port_event(&self, port: u32, event: PortEvent);

    /// The device has been renamed.
    fn renamed(&self);

    /// The device or the client is being unregistered. This is the last call. Before it returns,
    /// the client must destroy everything that it has made on the device, such as MAD agents.
    fn remove(&self);
}

/// What `ib_set_client_data()` holds for each device. `handler` comes first, so that a pointer to
/// `handler` is also a pointer to the whole.
#[repr(C)]
struct ClientData {
    handler: Opaque<bindings::ib_event_handler>,
    client: KBox<dyn DeviceClient>,
}

/// The `ib_client` and its Rust side. It is in a static, because `add` is passed no context.
struct RawClient {
    raw: Opaque<bindings::ib_client>,
    client: Arc<dyn IbClient>,
}

// SAFETY: Only the RDMA core accesses `raw`, under its own locks, and an `IbClient` is `Sync`.
unsafe impl Sync for RawClient {}
// SAFETY: An `ib_client` is not tied to a thread, and an `IbClient` is `Send`.
unsafe impl Send for RawClient {}

static CLIENT: Global<RawClient> = Global::new();

/// Keeps an [`IbClient`] registered. Only one can exist at a time. Dropping it calls
/// [`DeviceClient::remove`] for every device.
///
/// # Invariants
///
/// The `ib_client` is registered.
pub(crate) struct RegisteredClient(Installed<RawClient>);

impl RegisteredClient {
    pub(crate) fn new(name: &'static CStr, client: Arc<dyn IbClient>) -> Result<Self> {
        let raw = Opaque::new(bindings::ib_client {
            name: name.as_char_ptr(),
            add: Some(on_add),
            remove: Some(on_remove),
            rename: Some(on_rename),
            ..Default::default()
        });
        let state = CLIENT.install(RawClient { raw, client })?;
        // SAFETY: The `ib_client` is pinned in `state`, which the result keeps until its drop has
        // unregistered the client. The name is static.
        to_result(unsafe { bindings::ib_register_client(state.raw.get()) })?;
        Ok(Self(state))
    }
}

impl Drop for RegisteredClient {
    fn drop(&mut self) {
        // SAFETY: The client is registered by the type invariant, and only this call unregisters
        // it.
        unsafe { bindings::ib_unregister_client(self.0.raw.get()) }
    }
}

/// # Safety
///
/// Only the RDMA core may call this, as the `add` of the client in [`CLIENT`].
unsafe extern "C" fn on_add(raw: *mut bindings::ib_device) -> c_int {
    from_result(|| {
        // SAFETY: `RegisteredClient` keeps `CLIENT` installed for as long as the client is
        // registered.
        let state = unsafe { CLIENT.get() };
        // SAFETY: The RDMA core passes a registered device, and holds it during the call.
        let device = unsafe { Device::from_raw(NonNull::new(raw).ok_or(ENODEV)?) };
        // SAFETY: The device is valid. It leaves its namespace, even one that exits, only after its
        // clients have been removed.
        let net = unsafe { NetId::of(bindings::rdma_dev_net(raw)) };
        // Allocated first, because nothing may fail once `add` has succeeded.
        let room = KBox::<ClientData>::new_uninit(GFP_KERNEL)?;
        let handler = Opaque::new(bindings::ib_event_handler {
            device: raw,
            handler: Some(on_event),
            ..Default::default()
        });
        let client = state.client.clone().add(&device, net)?;
        let data = KBox::into_raw(KBox::write(room, ClientData { handler, client }));
        // SAFETY: The device and the client are valid. `data` starts with an initialised event
        // handler, and stays allocated until `on_remove`, which cannot run before this call
        // returns.
        unsafe {
            bindings::ib_set_client_data(raw, state.raw.get(), data.cast());
            bindings::ib_register_event_handler(data.cast());
            (*data).client.start();
        }
        Ok(0)
    })
}

/// # Safety
///
/// Only the RDMA core may call this, once, with the client data that [`on_add`] has set.
unsafe extern "C" fn on_remove(_device: *mut bindings::ib_device, data: *mut c_void) {
    // SAFETY: `data` is the box that `on_add` leaked, and starts with a registered event handler.
    // Unregistering the handler waits for `on_event`, and the core has already waited for
    // `on_rename`, so nothing else uses the box.
    let data = unsafe {
        bindings::ib_unregister_event_handler(data.cast());
        KBox::<ClientData>::from_raw(data.cast())
    };
    data.client.remove();
}

/// # Safety
///
/// Only the RDMA core may call this, with the registered handler of a [`ClientData`].
unsafe extern "C" fn on_event(
    handler: *mut bindings::ib_event_handler,
    event: *mut bindings::ib_event,
) {
    // SAFETY: The handler is the first field of a `ClientData`, which `on_remove` frees only after
    // unregistering the handler. The event is valid during the call.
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
    // SAFETY: For each of the events above, the member of the union that is set is `port_num`.
    let port = unsafe { *event.element.port_num };
    data.client.port_event(port, kind);
}

/// # Safety
///
/// Only the RDMA core may call this, with the client data that [`on_add`] has set.
unsafe extern "C" fn on_rename(_device: *mut bindings::ib_device, data: *mut c_void) {
    // SAFETY: `data` is the box that `on_add` leaked. The core holds `client_data_rwsem` for
    // reading, and a removal takes it for writing before it calls `on_remove`.
    unsafe { &*data.cast::<ClientData>() }.client.renamed();
}
