// SPDX-License-Identifier: GPL-2.0

//! The netlink family of `Documentation/netlink/specs/ferry.yaml`, and the RDMA_NL_LS responder.

mod echo;
mod fields;
mod monitor;
mod paths;
mod peers;
mod ping;
mod ports;
mod resolver;
mod responder;
mod values;

use self::{echo::Echo, ping::Pinger};
pub(crate) use self::{fields::wire_code, monitor::Monitor, responder::Responder};
use crate::{
    msg,
    os::{
        genetlink::{CloseListener, Family},
        net::NetId,
    },
    path,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The longest that a request waits. Meanwhile no generic netlink family can come or go.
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
    /// `None` once the module is being unloaded.
    #[pin]
    clients: Mutex<Option<Clients>>,
}

impl Control {
    pub(crate) fn new(
        family: Family,
        paths: &Arc<path::Service>,
        messages: &Arc<msg::Service>,
    ) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            family,
            paths: paths.clone(),
            messages: messages.clone(),
            clients <- new_mutex!(Some(Clients::default())),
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
    }
}

impl CloseListener for Control {
    fn socket_closed(&self, net: NetId, port_id: u32) {
        self.paths.detach(net, port_id);
        // Threads that have shared the socket may each have left one.
        while self.take_pinger((net, port_id)).is_some() {}
    }
}
