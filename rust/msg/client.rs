// SPDX-License-Identifier: GPL-2.0

//! A user of the message service, which owns listeners, channels and watches.

mod services;
mod watch;

use self::services::ServiceTotals;
pub(crate) use self::watch::{PeerWatch, WatchHandler};
use super::{
    channel::{self, deadline_in, Channel, ChannelHandler, HandlerFactory, Opener},
    connection::PeerTarget,
    listener::Listener,
    node::Node,
    poll_policy::PollMode,
    workqueues::ClientWorkqueues,
};
use crate::{
    account::Account,
    os::{task::NoIo, wait},
    proto::msg::{channel::ChannelConfig, Name},
    stats,
};
use kernel::{
    new_mutex, new_spinlock,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, Mutex, SpinLock},
};

/// What a client owns, by serial number, until the last callback of each has returned.
#[derive(Default)]
struct OwnedObjects {
    channels: RBTree<u64, Arc<Channel>>,
    watches: RBTree<u64, Arc<PeerWatch>>,
    channel_count: u32,
    watch_count: u32,
    stopping: bool,
}

#[pin_data]
pub(crate) struct Client {
    pub(crate) name: Name,
    pub(crate) node: Arc<Node>,
    poll_hint: PollMode,
    workqueues: Pin<KBox<ClientWorkqueues>>,
    #[pin]
    owned: SpinLock<OwnedObjects>,
    /// What its closed channels have carried. Taken before `owned`.
    #[pin]
    closed_totals: Mutex<ServiceTotals>,
}

impl Client {
    pub(super) fn new(name: Name, node: Arc<Node>, poll_hint: PollMode) -> Result<Arc<Self>> {
        let workers = ClientWorkqueues::new(&node.context.callbacks)?;
        let init = pin_init!(Self {
            name,
            node,
            poll_hint,
            workqueues: workers,
            owned <- new_spinlock!(OwnedObjects::default()),
            closed_totals <- new_mutex!(ServiceTotals::default()),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Offers the service that `config` names.
    pub(crate) fn listen(
        self: &Arc<Self>,
        config: ChannelConfig,
        factory: KBox<dyn HandlerFactory>,
    ) -> Result<Arc<Listener>> {
        config.check()?;
        self.node.add_listener(self.clone(), config, factory)
    }

    /// Opens a channel. Whatever goes wrong after this has returned is told to `handler`.
    pub(crate) fn connect(
        self: &Arc<Self>,
        target: &PeerTarget,
        config: ChannelConfig,
        timeout_ms: u32,
        handler: KBox<dyn ChannelHandler>,
    ) -> Result<Arc<Channel>> {
        let _no_io = NoIo::enter();
        let target = target.clone().with_default_port();
        let origin = Opener::Local(&target, deadline_in(timeout_ms));
        let channel = Channel::new(self.clone(), config, handler, origin)?;
        self.node.attach(&channel, &target);
        Ok(channel)
    }

    /// The channel with the lowest serial number from `serial` on.
    pub(crate) fn channel_from(&self, serial: u64) -> Option<Arc<Channel>> {
        let owned = self.owned.lock();
        let cursor = owned.channels.cursor_lower_bound(&serial)?;
        Some(cursor.current().1.clone())
    }

    fn add_watch(&self, serial: u64, watch: &Arc<PeerWatch>) -> Result {
        let node = RBTreeNode::new(serial, watch.clone(), GFP_KERNEL)?;
        let mut owned = self.owned.lock();
        if owned.stopping {
            return Err(ESHUTDOWN);
        }
        owned.watches.insert(node);
        owned.watch_count += 1;
        Ok(())
    }

    fn remove_watch(&self, serial: u64) {
        let mut owned = self.owned.lock();
        let node = owned.watches.remove_node(&serial);
        owned.watch_count -= u32::from(node.is_some());
        drop(owned);
    }

    /// Ends its listeners, channels and watches, and waits for the last callback.
    pub(super) fn stop(&self) {
        self.owned.lock().stopping = true;
        self.node.listeners.withdraw_all_of(self);
        let mut serial = 0;
        while let Some(channel) = self.channel_from(serial) {
            channel.as_arc_borrow().start_closing();
            serial = channel.serial + 1;
        }
        wait::until(self, || self.owned.lock().channels.is_empty());
        // Only now, since a channel's callback may still use the handle of a watch.
        let next_watch = || self.owned.lock().watches.values().next().cloned();
        while let Some(watch) = next_watch() {
            watch.stop();
        }
    }
}

impl channel::ChannelOwner for Client {
    fn account(&self) -> &Arc<Account> {
        &self.node.account
    }

    fn workqueues(&self) -> &ClientWorkqueues {
        &self.workqueues
    }

    fn poll_hint(&self) -> PollMode {
        self.poll_hint
    }

    fn is_stopping(&self) -> bool {
        self.owned.lock().stopping
    }

    fn add_channel(&self, channel: &Arc<Channel>) -> Result {
        self.closed_totals.lock().prepare(channel.service)?;
        let node = RBTreeNode::new(channel.serial, channel.clone(), GFP_KERNEL)?;
        let mut owned = self.owned.lock();
        if owned.stopping {
            return Err(ESHUTDOWN);
        }
        owned.channels.insert(node);
        owned.channel_count += 1;
        self.node.account.inc(stats::CHANNELS);
        Ok(())
    }

    fn remove_channel(&self, channel: &Channel) {
        let mut closed = self.closed_totals.lock();
        closed.add(channel, false);
        let mut owned = self.owned.lock();
        let _node = owned.channels.remove_node(&channel.serial);
        owned.channel_count -= 1;
        drop(owned);
        drop(closed);
        self.node.account.dec(stats::CHANNELS);
        wait::wake(self);
    }
}
