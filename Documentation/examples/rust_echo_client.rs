// SPDX-License-Identifier: GPL-2.0

//! Sends a text to the echo server several times. Loading the module fails unless the server
//! returns the text each time.

#![forbid(unsafe_code)]

use ferry::{ChannelRef, Client, Dest, Handler, Message, Net, Options, PollMode};
use kernel::{
    new_condvar, new_mutex,
    prelude::*,
    sync::{Arc, CondVar, Mutex},
    ModuleMetadata,
};

module! {
    type: EchoClient,
    name: "ferry_rust_echo_client",
    description: "Ferry example: an echo client in Rust",
    license: "GPL",
    params: {
        count: u32 {
            default: 3,
            description: "How many times to send the text",
        },
    },
}

ferry::text_parameter!(DEST, "dest", c"", "The server's IP address, GID or name");
ferry::text_parameter!(TEXT, "text", c"hello", "What to send");

/// How the exchange has ended. The handler sets the result, and the module's `init` waits for it.
#[pin_data]
struct Ending {
    #[pin]
    result: Mutex<Option<Result>>,
    #[pin]
    is_set: CondVar,
}

impl Ending {
    fn set(&self, result: Result) {
        self.result.lock().get_or_insert(result);
        self.is_set.notify_one();
    }

    fn wait(&self) -> Result {
        let mut result = self.result.lock();
        while result.is_none() && !self.is_set.wait_interruptible(&mut result) {}
        result.unwrap_or(Err(EINTR))
    }
}

/// Callbacks run one at a time, so the handler's own fields need no lock.
struct Echo {
    replies: u32,
    ending: Arc<Ending>,
}

impl Echo {
    fn send_next(&self, channel: &ChannelRef<Self>) {
        let count: &u32 = &module_parameters::count.value();
        if self.replies >= *count {
            self.ending.set(Ok(()));
        } else if let Err(error) = channel.send(TEXT.value().to_bytes()) {
            self.ending.set(Err(error));
        }
    }
}

#[vtable]
impl Handler for Echo {
    type OperationTag = ();
    type BufferTag = ();

    fn connected(&mut self, channel: &ChannelRef<Self>) {
        self.send_next(channel);
    }

    fn recv(&mut self, channel: &ChannelRef<Self>, message: &Message<'_>) -> Result {
        if message.data != TEXT.value().to_bytes() {
            return Err(EBADMSG);
        }
        self.replies = self.replies.saturating_add(1);
        pr_info!("reply {}: {}\n", self.replies, TEXT.value());
        self.send_next(channel);
        Ok(())
    }

    fn disconnected(&mut self, _channel: &ChannelRef<Self>, error: Error) {
        self.ending.set(Err(error));
    }
}

struct EchoClient;

impl kernel::Module for EchoClient {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let server = Dest::parse(DEST.value())?.into();
        let ending = pin_init!(Ending { result <- new_mutex!(None), is_set <- new_condvar!() });
        let ending = Arc::pin_init(ending, GFP_KERNEL)?;
        let echo = Echo {
            replies: 0,
            ending: ending.clone(),
        };

        let client = Net::with_current(|net| Client::new(Self::NAME, net, PollMode::Adaptive))?;
        let _channel = client.connect(&server, c"example", &[], &Options::default(), echo)?;
        // Returning drops the channel, and then the client, which waits for the last callback.
        ending.wait().map(|()| Self)
    }
}
