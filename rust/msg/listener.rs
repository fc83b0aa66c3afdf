// SPDX-License-Identifier: GPL-2.0

//! The services that clients offer.

use super::channel::{Acceptor, Channel, Gate, Origin, Owner};
use crate::proto::msg::{
    channel::{Config, Offer},
    Name,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{atomic::Atomic, Arc, Mutex},
};

/// A service. Its node's [`Listeners`] keep it alive until it is withdrawn.
pub(crate) struct Listener {
    all: Arc<Listeners>,
    client: Arc<dyn Owner>,
    config: Config,
    acceptor: KBox<dyn Acceptor>,
    gate: Arc<Gate>,
}

impl Listener {
    /// Withdraws the service, and waits for any channel that is being accepted.
    pub(crate) fn withdraw(self: &Arc<Self>) {
        self.all
            .list
            .lock()
            .retain(|other| !Arc::ptr_eq(other, self));
        self.gate.close();
    }
}

/// The services of one node.
#[pin_data]
pub(super) struct Listeners {
    #[pin]
    list: Mutex<KVec<Arc<Listener>>>,
    /// What the channels that peers have opened weigh.
    accepted: Arc<Atomic<u32>>,
}

impl Listeners {
    pub(super) fn new() -> Result<Arc<Self>> {
        let accepted = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        Arc::pin_init(
            pin_init!(Self { list <- new_mutex!(KVec::new()), accepted }),
            GFP_KERNEL,
        )
    }

    /// Adds a service, if `listen` succeeds once nothing else can fail.
    pub(super) fn add(
        self: &Arc<Self>,
        client: Arc<dyn Owner>,
        config: Config,
        acceptor: KBox<dyn Acceptor>,
        listen: impl FnOnce() -> Result,
    ) -> Result<Arc<Listener>> {
        let listener = Listener {
            all: self.clone(),
            client,
            config,
            acceptor,
            gate: Gate::new(self.accepted.clone())?,
        };
        let listener = Arc::new(listener, GFP_KERNEL)?;
        let mut list = self.list.lock();
        if listener.client.is_stopping() {
            return Err(ESHUTDOWN);
        }
        if list.iter().any(|it| it.config.service == config.service) {
            return Err(EEXIST);
        }
        list.reserve(1, GFP_KERNEL)?;
        listen()?;
        list.push(listener.clone(), GFP_KERNEL)?;
        Ok(listener)
    }

    fn find(&self, is_meant: impl Fn(&Listener) -> bool) -> Option<Arc<Listener>> {
        self.list.lock().iter().find(|it| is_meant(it)).cloned()
    }

    /// Calls `visit` with the name of each service that `client` offers.
    pub(super) fn each_of(&self, client: &impl Owner, visit: impl FnMut(Name) -> Result) -> Result {
        let list = self.list.lock();
        list.iter()
            .filter(|it| core::ptr::addr_eq(&*it.client, client))
            .map(|it| it.config.service)
            .try_for_each(visit)
    }

    pub(super) fn withdraw_all_of(&self, client: &impl Owner) {
        while let Some(listener) = self.find(|it| core::ptr::addr_eq(&*it.client, client)) {
            listener.withdraw();
        }
    }

    /// Makes the channel that a peer asks for.
    pub(super) fn channel_for(&self, offer: &Offer) -> Result<Arc<Channel>> {
        let listener = self
            .find(|it| it.config.service == offer.service)
            .ok_or(ENOENT)?;
        let config = offer.settle(listener.config);
        let origin = Origin::Peer(offer, listener.gate.admit(config.elastic)?);
        let handler = listener.acceptor.handler()?;
        let channel = Channel::new(listener.client.clone(), config, handler, origin);
        channel.map_err(|error| if error == ESHUTDOWN { ENOENT } else { error })
    }
}
