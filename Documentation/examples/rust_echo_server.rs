// SPDX-License-Identifier: GPL-2.0

//! Offers the service "example", which returns every message to its sender.

#![forbid(unsafe_code)]

use ferry::{
    ChannelRef, Client, Handler, Incoming, Listener, Message, Net, Options, PollMode, Service,
};
use kernel::{prelude::*, ModuleMetadata};

module! {
    type: EchoServer,
    name: "ferry_rust_echo_server",
    description: "Ferry example: an echo server in Rust",
    license: "GPL",
}

struct Echo;

impl Service for Echo {
    type Handler = Echo;

    fn accept(&self, incoming: Incoming<'_, Echo>) {
        // If there is no memory for the channel, the peer is refused.
        let _ = incoming.serve(Echo);
    }
}

#[vtable]
impl Handler for Echo {
    type OperationTag = ();
    type BufferTag = ();

    fn recv(&mut self, channel: &ChannelRef<Self>, message: &Message<'_>) -> Result {
        // If this returns EAGAIN, Ferry offers the message again when there is room to send.
        channel.send(message.data)
    }
}

/// Unloading the module drops this, which withdraws the service and closes its channels.
struct EchoServer {
    _listener: Listener,
    _client: Client,
}

impl kernel::Module for EchoServer {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let client = Net::with_current(|net| Client::new(Self::NAME, net, PollMode::Adaptive))?;
        Ok(Self {
            _listener: client.listen(c"example", &Options::default(), Echo)?,
            _client: client,
        })
    }
}
