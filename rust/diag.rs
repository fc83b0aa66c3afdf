// SPDX-License-Identifier: GPL-2.0

//! The built-in clients of the message service: those behind `ferry ping` and `ferry bench`, and
//! the services that answer them.
//!
//! They use the message service as any ULP does. [`crate::control`] turns the admin's requests
//! into calls of [`Diagnostics`].
//!
//! | module | holds |
//! |---|---|
//! | [`echo`] | the services `ferry.echo` and `ferry.bench` of each namespace that has `echo` on |
//! | [`bench`] | both ends of a benchmark |
//! | [`ping`] | a caller's channel to a peer's echo service |

mod bench;
mod echo;
mod ping;

pub(crate) use self::{
    bench::BenchTest,
    ping::{CallerId, PingOptions, Pinger},
};

use self::echo::EchoServer;
use crate::{
    bindings,
    msg::{self, ChannelConfig, Name, NodeChoice},
    os::{net::Net, work::Workqueue},
    rdma::Scratch,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// What [`Diagnostics::close`] ends. The fields are dropped in order.
struct DiagState {
    /// At most one for each namespace.
    echo_servers: KVec<EchoServer>,
    pingers: KVec<Arc<Pinger>>,
    /// Runs the work items that look for deleted namespaces.
    workqueue: Workqueue,
}

/// The pingers and echo servers of all namespaces. There is one for the module, and all of its
/// methods may sleep.
#[pin_data]
pub(crate) struct Diagnostics {
    messages: Arc<msg::MessageService>,
    /// The bulk data that a benchmark sends.
    zeros: Arc<Scratch>,
    /// Takes the bulk data of other nodes' benchmarks. It is separate from `zeros`, so that one
    /// peer's data is never sent to another.
    discard: Arc<Scratch>,
    /// `None` once the module is being unloaded. This mutex is taken before those of the message
    /// service.
    #[pin]
    state: Mutex<Option<DiagState>>,
}

impl Diagnostics {
    /// Keeps a handle of `workqueue`. Close or drop the result before dropping the workqueue's
    /// owner, which waits for all handles.
    pub(crate) fn new(
        messages: &Arc<msg::MessageService>,
        scratch: [Arc<Scratch>; 2],
        workqueue: &Workqueue,
    ) -> Result<Arc<Self>> {
        let [zeros, discard] = scratch;
        let state = DiagState {
            echo_servers: KVec::new(),
            pingers: KVec::new(),
            workqueue: workqueue.clone(),
        };
        let init = pin_init!(Self {
            messages: messages.clone(),
            zeros,
            discard,
            state <- new_mutex!(Some(state)),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Stops the echo servers, and makes running and later pings and benchmarks fail with `ENODEV`.
    pub(crate) fn close(&self) {
        let Some(state) = self.state.lock().take() else {
            return;
        };
        for pinger in &state.pingers {
            pinger.interrupt();
        }
    }
}

/// A client in the default node of a namespace. Dropping it unregisters the client, which waits for
/// the client's channels to close.
struct RegisteredClient {
    messages: Arc<msg::MessageService>,
    client: Arc<msg::Client>,
}

impl RegisteredClient {
    fn new(messages: &Arc<msg::MessageService>, name: &[u8], net: &Net) -> Result<Self> {
        let name = Name::new(name).ok_or(EINVAL)?;
        let node = NodeChoice::DefaultOf(net.clone());
        Ok(Self {
            client: messages.register(name, node, Default::default())?,
            messages: messages.clone(),
        })
    }
}

impl Drop for RegisteredClient {
    fn drop(&mut self) {
        self.messages.unregister(&self.client);
    }
}

/// The settings of both ends of a channel to the echo service.
fn echo_config() -> Result<ChannelConfig> {
    let service = Name::new(b"ferry.echo").ok_or(EINVAL)?;
    let window = bindings::FERRY_WINDOW_DEFAULT;
    Ok(ChannelConfig::new(service, window, 1))
}
