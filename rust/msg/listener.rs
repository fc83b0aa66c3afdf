// SPDX-License-Identifier: GPL-2.0

//! The services that clients offer.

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

/// A service. Its node's [`ListenerTable`] keep it alive until it is withdrawn.
pub(crate) struct Listener {
    table: Arc<ListenerTable>,
    client: Arc<dyn ChannelOwner>,
    config: ChannelConfig,
    factory: KBox<dyn HandlerFactory>,
    quota: Arc<AcceptQuota>,
}

impl Listener {
    /// Withdraws the service, and waits for any channel that is being accepted.
    pub(crate) fn withdraw(self: &Arc<Self>) {
        self.table
            .list
            .lock()
            .retain(|other| !Arc::ptr_eq(other, self));
        self.quota.close();
    }
}

/// The services of one node.
#[pin_data]
pub(super) struct ListenerTable {
    #[pin]
    list: Mutex<KVec<Arc<Listener>>>,
    /// What the channels that peers have opened weigh.
    accepted_weight: Arc<Atomic<u32>>,
}

impl ListenerTable {
    pub(super) fn new() -> Result<Arc<Self>> {
        let accepted = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        Arc::pin_init(
            pin_init!(Self { list <- new_mutex!(KVec::new()), accepted_weight: accepted }),
            GFP_KERNEL,
        )
    }

    /// Adds a service, if `listen` succeeds once nothing else can fail.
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
    pub(super) fn for_each_of(
        &self,
        client: &impl ChannelOwner,
        visit: impl FnMut(Name) -> Result,
    ) -> Result {
        let list = self.list.lock();
        list.iter()
            .filter(|it| core::ptr::addr_eq(&*it.client, client))
            .map(|it| it.config.service)
            .try_for_each(visit)
    }

    pub(super) fn withdraw_all_of(&self, client: &impl ChannelOwner) {
        while let Some(listener) = self.find(|it| core::ptr::addr_eq(&*it.client, client)) {
            listener.withdraw();
        }
    }

    /// Makes the channel that a peer asks for.
    pub(super) fn new_channel_for(&self, offer: &Offer) -> Result<Arc<Channel>> {
        let listener = self
            .find(|it| it.config.service == offer.service)
            .ok_or(ENOENT)?;
        let config = offer.negotiate(listener.config);
        let origin = Opener::Peer(offer, listener.quota.charge(config.elastic)?);
        let handler = listener.factory.new_handler()?;
        let channel = Channel::new(listener.client.clone(), config, handler, origin);
        channel.map_err(|error| if error == ESHUTDOWN { ENOENT } else { error })
    }
}
