// SPDX-License-Identifier: GPL-2.0

//! The services that a node's clients offer. All of this is for process context.
//!
//! A [`Listener`] is one named service. The node's CM listener, which takes connection requests,
//! is in [`super::connection`].

use super::channel::{AcceptQuota, Channel, ChannelOwner, HandlerFactory, Opener};
use crate::proto::msg::{
    channel::{ChannelConfig, Offer},
    Name,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{atomic::Atomic, Arc, Mutex},
};

/// A service that a client offers. The node's [`ListenerTable`] keeps it until it is withdrawn.
pub(crate) struct Listener {
    table: Arc<ListenerTable>,
    client: Arc<dyn ChannelOwner>,
    config: ChannelConfig,
    factory: KBox<dyn HandlerFactory>,
    quota: Arc<AcceptQuota>,
}

impl Listener {
    /// Withdraws the service, and waits for any `accept` callback that is running.
    pub(crate) fn withdraw(self: &Arc<Self>) {
        let mut list = self.table.list.lock();
        list.retain(|other| !Arc::ptr_eq(other, self));
        drop(list);
        self.quota.close();
    }

    fn belongs_to(&self, client: &impl ChannelOwner) -> bool {
        core::ptr::addr_eq(&*self.client, client)
    }
}

/// The services of one node.
#[pin_data]
pub(super) struct ListenerTable {
    #[pin]
    list: Mutex<KVec<Arc<Listener>>>,
    /// The total weight of the channels that peers have opened. See [`AcceptQuota`].
    accepted_weight: Arc<Atomic<u32>>,
}

impl ListenerTable {
    pub(super) fn new() -> Result<Arc<Self>> {
        let accepted_weight = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        let init = pin_init!(Self { list <- new_mutex!(KVec::new()), accepted_weight });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Adds a service. `listen` is called as the last step that can fail, so it never has to be
    /// undone.
    pub(super) fn add(
        self: &Arc<Self>,
        client: Arc<dyn ChannelOwner>,
        config: ChannelConfig,
        factory: KBox<dyn HandlerFactory>,
        listen: impl FnOnce() -> Result,
    ) -> Result<Arc<Listener>> {
        let listener = Listener {
            table: self.clone(),
            client,
            config,
            factory,
            quota: AcceptQuota::new(self.accepted_weight.clone())?,
        };
        let listener = Arc::new(listener, GFP_KERNEL)?;
        let mut list = self.list.lock();
        if listener.client.is_stopping() {
            return Err(ESHUTDOWN);
        }
        let service = config.service;
        if list.iter().any(|other| other.config.service == service) {
            return Err(EEXIST);
        }
        list.reserve(1, GFP_KERNEL)?;
        listen()?;
        list.push(listener.clone(), GFP_KERNEL)?;
        Ok(listener)
    }

    fn find(&self, matches: impl Fn(&Listener) -> bool) -> Option<Arc<Listener>> {
        let list = self.list.lock();
        list.iter().find(|listener| matches(listener)).cloned()
    }

    /// Calls `visit` with the name of each service that `client` offers.
    pub(super) fn for_each_of(
        &self,
        client: &impl ChannelOwner,
        visit: impl FnMut(Name) -> Result,
    ) -> Result {
        let list = self.list.lock();
        list.iter()
            .filter(|listener| listener.belongs_to(client))
            .map(|listener| listener.config.service)
            .try_for_each(visit)
    }

    pub(super) fn withdraw_all_of(&self, client: &impl ChannelOwner) {
        while let Some(listener) = self.find(|listener| listener.belongs_to(client)) {
            listener.withdraw();
        }
    }

    /// Makes the channel that a peer opens. Fails with `ENOENT` if no client offers the service.
    pub(super) fn new_channel_for(&self, offer: &Offer) -> Result<Arc<Channel>> {
        let listener = self.find(|listener| listener.config.service == offer.service);
        let listener = listener.ok_or(ENOENT)?;
        let config = offer.negotiate(listener.config);
        let opener = Opener::Peer(offer, listener.quota.charge(config.elastic)?);
        let handler = listener.factory.new_handler()?;
        let channel = Channel::new(listener.client.clone(), config, handler, opener);
        // To the peer, the service of a client that is stopping is already gone.
        channel.map_err(|error| if error == ESHUTDOWN { ENOENT } else { error })
    }
}
