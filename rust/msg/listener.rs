// SPDX-License-Identifier: GPL-2.0

//! A service that a client offers.

use super::{
    channel::{Machine, Origin},
    Acceptor, Channel, Client, Config,
};
use crate::{os::wait, proto::msg::channel::Offer, settings};
use kernel::{
    new_spinlock,
    prelude::*,
    sync::{atomic::Relaxed, Arc, SpinLock},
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

/// Counts a channel that a peer has opened against its node's limit, until the memory is free.
pub(super) struct Admission(pub(super) Arc<Listener>);

impl Admission {
    fn new(listener: &Arc<Listener>) -> Result<Self> {
        let before = listener.client.node.accepted.fetch_add(1, Relaxed);
        let this = Self(listener.clone());
        (before < settings::NODE_MAX_ACCEPTED.get())
            .then_some(this)
            .ok_or(EMFILE)
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.client.node.accepted.fetch_sub(1, Relaxed);
    }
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
        let origin = Origin::Peer(Admission::new(self)?);
        let machine = Machine::offered(self.config, offer)?;
        let handler = self.acceptor.handler()?;
        let channel = Channel::new(&self.client, offer.service, machine, handler, origin);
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
