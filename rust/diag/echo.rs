// SPDX-License-Identifier: GPL-2.0

//! The services that answer `ferry ping` and `ferry bench`, while a namespace has `echo` on.

use super::{
    bench::{self, BenchSink},
    echo_config, Diagnostics, RegisteredClient,
};
use crate::{
    msg::{Buffer, Channel, ChannelHandler, HandlerFactory, IncomingMessage},
    os::{
        net::{Net, NetId},
        work::{new_work, Kick, Task, Work, Workqueue},
    },
};
use kernel::{
    prelude::*,
    sync::{Arc, ArcBorrow},
};

/// How often to check whether a namespace that has an echo server has been deleted.
const EXIT_POLL_MS: u64 = 1000;

/// The work item that stops the echo server of a deleted namespace. It runs on `ferry_netlink`.
///
/// The server's listener holds a reference to the namespace, which would therefore never be freed.
/// The kernel has no event for the deletion, so this polls.
#[pin_data]
struct NetnsExitPoller {
    diag: Arc<Diagnostics>,
    net: Net,
    #[pin]
    work: Work<Self>,
}

impl Task for NetnsExitPoller {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        if this.net.is_deleted() {
            // This fails only once the module is being unloaded, which stops every echo server.
            let _ = this.diag.set_echo(&this.net, false);
        } else {
            this.kick_in(EXIT_POLL_MS);
        }
    }
}

/// The client that offers `ferry.echo` and `ferry.bench` in one namespace. [`Diagnostics`] owns it.
/// Dropping it withdraws the services.
pub(super) struct EchoServer {
    registered: RegisteredClient,
    /// `None` in the initial namespace, which is never deleted.
    exit_poller: Option<Arc<NetnsExitPoller>>,
}

impl EchoServer {
    fn is_in(&self, net: NetId) -> bool {
        self.registered.client.node.net.id() == net
    }
}

impl Drop for EchoServer {
    fn drop(&mut self) {
        if let Some(exit_poller) = &self.exit_poller {
            exit_poller.work.stop();
        }
    }
}

/// The serving end of a channel to `ferry.echo`, which sends each message back.
struct EchoHandler;

impl HandlerFactory for EchoHandler {
    fn new_handler(&self) -> Result<KBox<dyn ChannelHandler>> {
        Ok(KBox::new(Self, GFP_KERNEL)?)
    }
}

impl ChannelHandler for EchoHandler {
    fn receive(
        &mut self,
        channel: ArcBorrow<'_, Channel>,
        _: &IncomingMessage,
        data: &[u8],
        _: Option<&Buffer>,
    ) -> Result {
        // With a full window this returns `EAGAIN`, which stalls the channel until it is writable.
        channel.send(data)
    }

    fn disconnected(&mut self, channel: ArcBorrow<'_, Channel>, _: Error) {
        channel.close();
    }
}

impl Diagnostics {
    /// Whether a namespace has an echo server.
    pub(crate) fn has_echo(&self, net: NetId) -> bool {
        let state = self.state.lock();
        let mut servers = state.iter().flat_map(|state| &state.echo_servers);
        servers.any(|server| server.is_in(net))
    }

    /// Starts or stops the echo server of a namespace.
    pub(crate) fn set_echo(self: &Arc<Self>, net: &Net, on: bool) -> Result {
        let mut guard = self.state.lock();
        let state = (*guard).as_mut().ok_or(ENODEV)?;
        let servers = &mut state.echo_servers;
        match servers.iter().position(|server| server.is_in(net.id())) {
            Some(position) if !on => {
                // Dropping the server waits for its channels, so the lock is dropped first.
                let _server = servers.remove(position);
                drop(guard);
            }
            None if on => {
                let server = self.new_echo_server(net, &state.workqueue)?;
                let exit_poller = server.exit_poller.clone();
                servers.push(server, GFP_KERNEL)?;
                exit_poller.iter().for_each(Kick::kick);
            }
            _ => {}
        }
        Ok(())
    }

    fn new_echo_server(self: &Arc<Self>, net: &Net, workqueue: &Workqueue) -> Result<EchoServer> {
        let exit_poller = if net.is_initial() {
            None
        } else {
            let init = pin_init!(NetnsExitPoller {
                diag: self.clone(),
                net: net.clone(),
                work <- new_work!(workqueue),
            });
            Some(Arc::pin_init(init, GFP_KERNEL)?)
        };
        let registered = RegisteredClient::new(&self.messages, b"ferry.echo", net)?;
        let client = &registered.client;
        client.listen(echo_config()?, KBox::new(EchoHandler, GFP_KERNEL)?)?;
        let sink = KBox::new(BenchSink(self.discard.clone()), GFP_KERNEL)?;
        client.listen(bench::sink_config()?, sink)?;
        Ok(EchoServer {
            registered,
            exit_poller,
        })
    }
}
