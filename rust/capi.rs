// SPDX-License-Identifier: GPL-2.0

//! What C calls: the exported functions, and the handlers of the netlink family.
//!
//! Each function checks and converts its arguments, and calls a service. The C headers state the
//! callers' obligations, which the `# Safety` sections here repeat as far as soundness needs them.

mod args;
mod dest;
mod fabric;
mod msg;
mod netlink;
mod path;
mod sa;

use crate::{
    bindings,
    control::{Control, Monitor},
    events::EventLog,
    os::{
        genetlink::{CloseWatch, Family},
        global::{Global, Installed},
    },
    rdma::Scratch,
};
use kernel::{prelude::*, sync::Arc};

/// Fails the build unless each function has the type that the C header gives it.
macro_rules! check_signatures {
    ($($function:ident),* $(,)?) => {
        const _: () = { $(let _ = [$crate::bindings::$function, $function];)* };
    };
}
use check_signatures;

/// All that the entry points use. There is one, in a static, because C passes them no context.
struct Services {
    control: Arc<Control>,
    msg: Arc<crate::msg::MessageService>,
    path: Arc<crate::path::Service>,
    path_callbacks: Arc<crate::path::Callbacks>,
    groups: Arc<crate::path::Groups>,
    /// Dropped after `control` and `msg`. Dropping the message service waits for its last queue
    /// pair, which may have this memory mapped.
    _scratch: [Arc<Scratch>; 2],
}

static SERVICES: Global<Services> = Global::new();

/// # Safety
///
/// The caller must be a module that depends on this one, or a handler of the netlink family.
unsafe fn services() -> &'static Services {
    // SAFETY: A dependent module is loaded after this module's init, and unloaded before its exit.
    // The family is registered only while the `EntryPoints` exist. So in both cases the services
    // are installed, and stay so while the caller runs.
    unsafe { SERVICES.get() }
}

/// Calls `make`, and returns its object as a C handle, or its error as an `ERR_PTR()`.
fn handle<T, H>(make: impl FnOnce() -> Result<*const T>) -> *mut H {
    make().map_or_else(Error::to_ptr, |object| object.cast_mut().cast())
}

/// Calls `call`, and returns 0 or a negative errno.
fn status(call: impl FnOnce() -> Result) -> c_int {
    call().map_or_else(Error::to_errno, |()| 0)
}

/// While this exists, C may call the entry points. The module owns the only one. The fields are
/// dropped in order, so the services outlive the netlink handlers.
pub(crate) struct EntryPoints {
    /// Owns the registration of the netlink family.
    _monitor: Monitor,
    _closes: CloseWatch,
    services: Installed<Services>,
}

impl EntryPoints {
    pub(crate) fn open(
        paths: &crate::path::Running,
        msg: Arc<crate::msg::MessageService>,
        events: &Arc<EventLog>,
    ) -> Result<Self> {
        // SAFETY: `ferry_nl_family` is the static that was generated from the family's spec.
        let family = unsafe { Family::new(&raw mut bindings::ferry_nl_family) };
        // SAFETY: Nothing asks for the memory until the services are installed. `Services` then
        // keeps both values until the message service, with its channels and queue pairs, is gone.
        let scratch = unsafe { [Scratch::new()?, Scratch::new()?] };
        let services = SERVICES.install(Services {
            control: Control::new(family, paths.service(), &msg, scratch.clone())?,
            msg,
            path: paths.service().clone(),
            path_callbacks: paths.callbacks.clone(),
            groups: paths.groups.clone(),
            _scratch: scratch,
        })?;
        services.control.start_echo_if_asked();
        let closes = CloseWatch::new(services.control.clone())?;
        // SAFETY: The handlers need the services, which are dropped after the registration. The
        // services can be installed only once, so nothing else has registered the family.
        let monitor = Monitor::start(events, || unsafe { family.register() })?;
        Ok(Self {
            _monitor: monitor,
            _closes: closes,
            services,
        })
    }
}

impl Drop for EntryPoints {
    fn drop(&mut self) {
        // Unregistering the family waits for its handlers, so those that wait are ended first.
        self.services.control.close();
    }
}
