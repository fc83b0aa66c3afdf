// SPDX-License-Identifier: GPL-2.0

//! The netlink family of `Documentation/netlink/specs/ferry.yaml`.

mod admission;
mod backlog;
mod bench;
mod echo;
mod fields;
mod lanes;
mod monitor;
mod nodes;
mod paths;
mod peers;
mod ping;
mod ports;
mod resolver;
mod values;

pub(crate) use self::monitor::Monitor;
use self::{backlog::Backlog, bench::Sink, echo::Echo, ping::Pinger};
use crate::{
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

/// The clients of the message service that requests have made.
#[derive(Default)]
struct Clients {
    echoes: KVec<Echo>,
    pingers: KVec<Arc<Pinger>>,
}

/// What the family's handlers work on.
#[pin_data]
pub(crate) struct Control {
    family: Family,
    paths: Arc<path::Service>,
    messages: Arc<msg::Service>,
    /// What `ferry bench` sends as bulk data, and where that of other nodes goes.
    zeros: Arc<Scratch>,
    sink: Sink,
    /// This and the next are `None` once the module is being unloaded.
    #[pin]
    clients: Mutex<Option<Clients>>,
    #[pin]
    backlog: Mutex<Option<Backlog>>,
}

impl Control {
    pub(crate) fn new(
        family: Family,
        paths: &Arc<path::Service>,
        messages: &Arc<msg::Service>,
        [zeros, sink]: [Arc<Scratch>; 2],
    ) -> Result<Arc<Self>> {
        let backlog = Backlog::new()?;
        let init = pin_init!(Self {
            family,
            paths: paths.clone(),
            messages: messages.clone(),
            zeros,
            sink: Sink(sink),
            clients <- new_mutex!(Some(Clients::default())),
            backlog <- new_mutex!(Some(backlog)),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Ends the requests that wait, and has later ones fail.
    pub(crate) fn close(&self) {
        let clients = self.clients.lock().take();
        clients
            .iter()
            .flat_map(|it| &it.pingers)
            .for_each(|pinger| pinger.interrupt());
        drop(clients);
        self.paths.close();
        // Not under the lock, which the requests take as they end.
        let backlog = self.backlog.lock().take();
        drop(backlog);
    }
}

impl CloseListener for Control {
    fn socket_closed(&self, net: NetId, port_id: u32) {
        self.paths.detach_resolver(net, port_id);
        self.end_pingers((net, port_id));
    }
}
