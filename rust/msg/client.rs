// SPDX-License-Identifier: GPL-2.0

//! A user of the message service, which owns listeners, channels and watches.

mod watch;

pub(crate) use self::watch::{Observer, Watch};
use super::{
    channel::{self, deadline_in, Acceptor, Channel, Handler, Origin},
    listener::Listener,
    node::Node,
    transport::Target,
    workers::Workers,
};
use crate::{
    os::{task::NoIo, wait},
    proto::msg::{channel::Config, polling::Mode, Name},
    stats,
};
use kernel::{
    new_spinlock,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, SpinLock},
};

/// What a client owns, by serial number, until the last callback of each has returned.
#[derive(Default)]
struct Owned {
    channels: RBTree<u64, Arc<Channel>>,
    watches: RBTree<u64, Arc<Watch>>,
    stopping: bool,
}

#[pin_data]
pub(crate) struct Client {
    pub(crate) name: Name,
    pub(crate) node: Arc<Node>,
    poll_hint: Mode,
    workers: Pin<KBox<Workers>>,
    #[pin]
    owned: SpinLock<Owned>,
}

impl Client {
    pub(super) fn new(name: Name, node: Arc<Node>, poll_hint: Mode) -> Result<Arc<Self>> {
        let workers = Workers::new(&node.shared.callbacks)?;
        let init = pin_init!(Self {
            name,
            node,
            poll_hint,
            workers,
            owned <- new_spinlock!(Owned::default()),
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
        self.node.add_listener(self.clone(), (config, acceptor))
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
        Ok(())
    }

    fn remove_watch(&self, serial: u64) {
        let _node = self.owned.lock().watches.remove_node(&serial);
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
    fn workers(&self) -> &Workers {
        &self.workers
    }

    fn poll_hint(&self) -> Mode {
        self.poll_hint
    }

    fn is_stopping(&self) -> bool {
        self.owned.lock().stopping
    }

    fn add(&self, channel: &Arc<Channel>) -> Result {
        let node = RBTreeNode::new(channel.serial, channel.clone(), GFP_KERNEL)?;
        let mut owned = self.owned.lock();
        if owned.stopping {
            return Err(ESHUTDOWN);
        }
        owned.channels.insert(node);
        stats::CHANNELS.inc();
        Ok(())
    }

    fn remove(&self, serial: u64) {
        let _node = self.owned.lock().channels.remove_node(&serial);
        stats::CHANNELS.dec();
        wait::wake(self);
    }
}
