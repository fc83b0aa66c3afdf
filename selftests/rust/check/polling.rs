// SPDX-License-Identifier: GPL-2.0

//! The case for a thread that polls its channel.

use crate::{
    channels::Echo,
    mailbox::Mailbox,
    nodes::{Nodes, SERVICE},
};
use ferry::{ChannelRef, Client, Flags, Handler, Message, Net, Options, PollMode};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// Enough for a slow guest to answer within one poll at least once.
const ROUNDS_MAX: u32 = 3000;

/// Notes which task makes the `recv` callback.
struct Witness {
    connected: Arc<Mailbox<()>>,
    receiver: Arc<Atomic<i32>>,
}

#[vtable]
impl Handler for Witness {
    type OperationTag = ();
    type BufferTag = ();

    fn connected(&mut self, _: &ChannelRef<Self>) {
        self.connected.put(());
    }

    fn recv(&mut self, _: &ChannelRef<Self>, _: &Message<'_>) -> Result {
        self.receiver.store(current!().pid(), Relaxed);
        Ok(())
    }
}

pub(crate) fn a_thread_that_polls_makes_the_callback(nodes: &Nodes) -> Result {
    let _listener = nodes.far.listen(SERVICE, &Options::default(), Echo)?;
    let (connected, receiver) = (Mailbox::new()?, Arc::new(Atomic::new(0), GFP_KERNEL)?);
    let connect = |client: &Client| {
        let options = Options {
            flags: Flags::ATOMIC,
            ..Options::default()
        };
        let witness = Witness {
            connected: connected.clone(),
            receiver: receiver.clone(),
        };
        let channel = client.connect(&nodes.far_address.into(), SERVICE, &[], &options, witness)?;
        connected.take(|()| true).map(|()| channel).ok_or(ETIMEDOUT)
    };
    // The cases' own clients ask for interrupts.
    ensure!(!connect(&nodes.near)?.poller().poll(1000, || true));

    let client = Client::new(c"polling", Net::INITIAL, PollMode::Adaptive)?;
    let channel = connect(&client)?;
    let poller = channel.poller();
    let is_ours = || receiver.load(Relaxed) == current!().pid();
    let mut rounds = 0..ROUNDS_MAX;
    ensure!(rounds.any(|_| channel.send(b"ping").is_ok() && poller.poll(u32::MAX, is_ours)));
    ensure!(!poller.poll(100, || false));
    channel.close();
    ensure!(!poller.poll(1000, || true));
    Ok(())
}
