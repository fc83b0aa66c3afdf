// SPDX-License-Identifier: GPL-2.0

//! The generic netlink family that `Documentation/netlink/specs/ferry.yaml` specifies.
//!
//! Each command is a method of [`Control`], which `capi/netlink.rs` calls. The methods run in
//! process context and may sleep. They also run concurrently, as the family has `parallel_ops`.
//! A command that waits for the fabric or a peer continues in a work item; see [`deferred`].

mod admission;
mod attributes;
mod deferred;
mod diag;
mod lanes;
mod monitor;
mod nodes;
mod paths;
mod peers;
mod ports;
mod resolver;
mod values;

use self::deferred::RequestWorkqueues;
pub(crate) use self::monitor::Monitor;
use crate::{
    diag::{CallerId, Diagnostics},
    msg,
    os::{
        genetlink::{CloseListener, Family},
        net::NetId,
    },
    path,
    rdma::Scratch,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The longest timeout of a request. It also bounds the wait of a request whose sender has gone.
const WAIT_MAX_MS: u32 = 120_000;

/// The state of the family's handlers. There is one for the module, which
/// [`EntryPoints`](crate::capi::EntryPoints) owns.
#[pin_data]
pub(crate) struct Control {
    family: Family,
    paths: Arc<path::Service>,
    messages: Arc<msg::MessageService>,
    /// Holds a handle of one of `workqueues`, and so has to be dropped first.
    diag: Arc<Diagnostics>,
    /// `None` once the module is being unloaded.
    #[pin]
    workqueues: Mutex<Option<RequestWorkqueues>>,
}

impl Control {
    pub(crate) fn new(
        family: Family,
        paths: &Arc<path::Service>,
        messages: &Arc<msg::MessageService>,
        scratch: [Arc<Scratch>; 2],
    ) -> Result<Arc<Self>> {
        let workqueues = RequestWorkqueues::new()?;
        let diag = Diagnostics::new(messages, scratch, &workqueues.initial_net)?;
        let init = pin_init!(Self {
            family,
            paths: paths.clone(),
            messages: messages.clone(),
            diag,
            workqueues <- new_mutex!(Some(workqueues)),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Makes the deferred requests fail, and waits for them. Later requests cannot be deferred.
    pub(crate) fn close(&self) {
        self.diag.close();
        self.paths.close();
        // The drop waits for the deferred requests, so the lock is released first.
        let workqueues = self.workqueues.lock().take();
        drop(workqueues);
    }
}

impl CloseListener for Control {
    fn socket_closed(&self, net: NetId, port_id: u32) {
        self.paths.detach_resolver(net, port_id);
        self.diag.end_pingers(CallerId {
            net,
            number: port_id,
        });
    }
}
