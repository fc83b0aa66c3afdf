// SPDX-License-Identifier: GPL-2.0

//! The services that a node's clients offer. All of this is for process context.
//!
//! A [`Listener`] is one named service. The node's CM listener, which takes connection requests,
//! is in [`super::connection`].

use super::channel::{
    AcceptQuota, Buffer, Channel, ChannelHandler, ChannelOwner, HandlerFactory, Opener,
};
use crate::proto::msg::{
    channel::{ChannelConfig, IncomingMessage, Offer},
    Name,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{atomic::Atomic, Arc, ArcBorrow, Mutex},
};

/// Stands in for the service on a channel that a peer has opened only to watch the service.
struct WatchAcceptor;

impl ChannelHandler for WatchAcceptor {
    fn receive(
        &mut self,
        _channel: ArcBorrow<'_, Channel>,
        _message: &IncomingMessage,
        _data: &[u8],
        _buffer: Option<&Buffer>,
    ) -> Result {
        Err(EPROTO)
    }

    fn disconnected(&mut self, channel: ArcBorrow<'_, Channel>, _error: Error) {
        channel.start_closing();
    }
}

/// A service that a client offers. The node's [`ListenerTable`] keeps it until it is withdrawn.
pub(crate) struct Listener {
    table: Arc<ListenerTable>,
    client: Arc<dyn ChannelOwner>,
    config: ChannelConfig,
    factory: KBox<dyn HandlerFactory>,
    quota: Arc<AcceptQuota>,
}

impl Listener {
    /// Withdraws the service, waits for any `accept` callback that is running, and tells the peers
    /// that watch the service.
    pub(crate) fn withdraw(self: &Arc<Self>) {
        let mut list = self.table.list.lock();
        list.retain(|other| !Arc::ptr_eq(other, self));
        drop(list);
        self.quota.close();
        // The closed quota refuses any watch whose channel is added after this.
        self.client
            .for_each_channel(&|channel| channel.end_watch_of(&self.quota));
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
        let (config, handler): (_, KBox<dyn ChannelHandler>) = if offer.is_watch {
            (
                ChannelConfig::for_watch(offer.service),
                KBox::new(WatchAcceptor, GFP_KERNEL)?,
            )
        } else {
            (listener.config, listener.factory.new_handler()?)
        };
        let config = offer.negotiate(config);
        let opener = Opener::Peer(offer, listener.quota.charge(config.elastic)?);
        let channel = Channel::new(listener.client.clone(), config, handler, opener);
        // To the peer, the service of a client that is stopping is already gone.
        channel.map_err(|error| if error == ESHUTDOWN { ENOENT } else { error })
    }
}
