// SPDX-License-Identifier: GPL-2.0

//! The netlink family of `Documentation/netlink/specs/ferry.yaml`.

mod admission;
mod backlog;
mod diag;
mod fields;
mod lanes;
mod monitor;
mod nodes;
mod paths;
mod peers;
mod ports;
mod resolver;
mod values;

use self::backlog::Backlog;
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

/// The longest that a request waits, even if its sender has gone.
const WAIT_MAX_MS: u32 = 120_000;

/// What the family's handlers work on.
#[pin_data]
pub(crate) struct Control {
    family: Family,
    paths: Arc<path::Service>,
    messages: Arc<msg::MessageService>,
    /// Declared before `backlog`, as it holds a handle of one of the backlog's workqueues.
    diag: Arc<Diagnostics>,
    /// `None` once the module is being unloaded.
    #[pin]
    backlog: Mutex<Option<Backlog>>,
}

impl Control {
    pub(crate) fn new(
        family: Family,
        paths: &Arc<path::Service>,
        messages: &Arc<msg::MessageService>,
        scratch: [Arc<Scratch>; 2],
    ) -> Result<Arc<Self>> {
        let backlog = Backlog::new()?;
        let diag = Diagnostics::new(messages, scratch, &backlog.host)?;
        let init = pin_init!(Self {
            family,
            paths: paths.clone(),
            messages: messages.clone(),
            diag,
            backlog <- new_mutex!(Some(backlog)),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Ends the requests that wait, and has later ones fail.
    pub(crate) fn close(&self) {
        self.diag.close();
        self.paths.close();
        // Not under the lock, which the requests take as they end.
        let backlog = self.backlog.lock().take();
        drop(backlog);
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
