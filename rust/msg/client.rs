// SPDX-License-Identifier: GPL-2.0

//! A user of the message service, which owns listeners, channels and watches.

mod services;
mod watch;

use self::services::Services;
pub(crate) use self::watch::{Observer, Watch};
use super::{
    channel::{self, deadline_in, Acceptor, Channel, Handler, Origin},
    listener::Listener,
    node::Node,
    poll_policy::PollMode,
    transport::Target,
    workers::Workers,
};
use crate::{
    account::Account,
    os::{task::NoIo, wait},
    proto::msg::{channel::Config, Name},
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
struct Owned {
    channels: RBTree<u64, Arc<Channel>>,
    watches: RBTree<u64, Arc<Watch>>,
    channel_count: u32,
    watch_count: u32,
    stopping: bool,
}

#[pin_data]
pub(crate) struct Client {
    pub(crate) name: Name,
    pub(crate) node: Arc<Node>,
    poll_hint: PollMode,
    workers: Pin<KBox<Workers>>,
    #[pin]
    owned: SpinLock<Owned>,
    /// What its closed channels have carried. Taken before `owned`.
    #[pin]
    closed: Mutex<Services>,
}

impl Client {
    pub(super) fn new(name: Name, node: Arc<Node>, poll_hint: PollMode) -> Result<Arc<Self>> {
        let workers = Workers::new(&node.shared.callbacks)?;
        let init = pin_init!(Self {
            name,
            node,
            poll_hint,
            workers,
            owned <- new_spinlock!(Owned::default()),
            closed <- new_mutex!(Services::default()),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Offers the service that `config` names.
    pub(crate) fn listen(
        self: &Arc<Self>,
        config: Config,
        acceptor: KBox<dyn Acceptor>,
    ) -> Result<Arc<Listener>> {
        config.check()?;
        self.node.add_listener(self.clone(), config, acceptor)
    }

    /// Opens a channel. Whatever goes wrong after this has returned is told to `handler`.
    pub(crate) fn connect(
        self: &Arc<Self>,
        target: &Target,
        config: Config,
        timeout_ms: u32,
        handler: KBox<dyn Handler>,
    ) -> Result<Arc<Channel>> {
        let _no_io = NoIo::enter();
        let target = target.clone().with_default_port();
        let origin = Origin::Client(&target, deadline_in(timeout_ms));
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

    fn add_watch(&self, serial: u64, watch: &Arc<Watch>) -> Result {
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

impl channel::Owner for Client {
    fn account(&self) -> &Arc<Account> {
        &self.node.account
    }

    fn workers(&self) -> &Workers {
        &self.workers
    }

    fn poll_hint(&self) -> PollMode {
        self.poll_hint
    }

    fn is_stopping(&self) -> bool {
        self.owned.lock().stopping
    }

    fn add(&self, channel: &Arc<Channel>) -> Result {
        self.closed.lock().prepare(channel.service)?;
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

    fn remove(&self, channel: &Channel) {
        let mut closed = self.closed.lock();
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
