// SPDX-License-Identifier: GPL-2.0

//! A service that a client offers.

use super::{channel::Machine, Acceptor, Channel, Client, Config};
use crate::{os::wait, proto::msg::channel::Offer};
use kernel::{
    new_spinlock,
    prelude::*,
    sync::{Arc, SpinLock},
};

#[derive(Default)]
struct Gate {
    withdrawn: bool,
    /// Channels whose client is deciding whether to accept them.
    accepting: usize,
}

/// A service. Its node keeps it alive until it is withdrawn.
#[pin_data]
pub(crate) struct Listener {
    pub(super) client: Arc<Client>,
    pub(super) config: Config,
    acceptor: KBox<dyn Acceptor>,
    #[pin]
    gate: SpinLock<Gate>,
}

impl Listener {
    pub(super) fn new(
        client: Arc<Client>,
        config: Config,
        acceptor: KBox<dyn Acceptor>,
    ) -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self {
                client,
                config,
                acceptor,
                gate <- new_spinlock!(Gate::default()),
            }),
            GFP_KERNEL,
        )
    }

    /// Makes the channel that a peer asks for.
    pub(super) fn channel(self: &Arc<Self>, offer: &Offer) -> Result<Arc<Channel>> {
        let machine = Machine::offered(self.config, offer)?;
        let (handler, listener) = (self.acceptor.handler()?, Some(self.clone()));
        let channel = Channel::new(&self.client, offer.service, machine, handler, listener);
        channel.map_err(|error| if error == ESHUTDOWN { ENOENT } else { error })
    }

    /// Calls `accept`, unless the service has been withdrawn.
    pub(super) fn while_listening<R>(&self, accept: impl FnOnce() -> R) -> Option<R> {
        match &mut *self.gate.lock() {
            gate if gate.withdrawn => return None,
            gate => gate.accepting += 1,
        }
        let result = accept();
        self.gate.lock().accepting -= 1;
        wait::wake(self);
        Some(result)
    }

    /// Withdraws the service, and waits for any channel that is being accepted.
    pub(crate) fn withdraw(self: &Arc<Self>) {
        self.client.node.remove_listener(self);
        self.gate.lock().withdrawn = true;
        wait::until(&**self, || self.gate.lock().accepting == 0);
    }
}
