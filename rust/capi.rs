// SPDX-License-Identifier: GPL-2.0

//! What C calls: the exported functions, and the handlers of the netlink family.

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

struct Services {
    control: Arc<Control>,
    msg: Arc<crate::msg::MessageService>,
    path: Arc<crate::path::Service>,
    path_callbacks: Arc<crate::path::Callbacks>,
    groups: Arc<crate::path::Groups>,
    /// After `msg`, whose drop waits for the last queue pair.
    _scratch: [Arc<Scratch>; 2],
}

static SERVICES: Global<Services> = Global::new();

/// # Safety
///
/// The caller must be a module that depends on this one, or a handler of the netlink family.
unsafe fn services() -> &'static Services {
    // SAFETY: Those run only while the `EntryPoints` exist.
    unsafe { SERVICES.get() }
}

/// Returns the handle that `make` gives, or an `ERR_PTR()`.
fn handle<T, H>(make: impl FnOnce() -> Result<*const T>) -> *mut H {
    make().map_or_else(Error::to_ptr, |object| object.cast_mut().cast())
}

fn status(call: impl FnOnce() -> Result) -> c_int {
    call().map_or_else(Error::to_errno, |()| 0)
}

/// Lets C call in.
pub(crate) struct EntryPoints {
    /// It owns the family's registration.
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
        // SAFETY: It is the static that was generated from the family's spec.
        let family = unsafe { Family::new(&raw mut bindings::ferry_nl_family) };
        // SAFETY: Nothing can use them until the services are installed, which drop them last.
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
        // SAFETY: The handlers need the services, which are dropped after the registration. Those
        // can be installed only once, so nothing else has registered the family.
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
        // Unregistering the family waits for its handlers.
        self.services.control.close();
    }
}
