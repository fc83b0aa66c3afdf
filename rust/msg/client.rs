// SPDX-License-Identifier: GPL-2.0

//! A user of the message service, which owns listeners and channels.

use super::{
    channel::{deadline_in, Machine, Origin},
    Acceptor, Channel, Config, Handler, Listener, Name, Node, Target, Watch,
};
use crate::{
    os::{task::NoIo, wait},
    proto::msg::polling::Mode,
    stats,
};
use kernel::{
    new_spinlock,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, SpinLock},
};

struct Channels {
    /// By serial number, until their last callback has returned.
    all: RBTree<u64, Arc<Channel>>,
    stopping: bool,
}

#[pin_data]
pub(crate) struct Client {
    pub(crate) name: Name,
    pub(crate) node: Arc<Node>,
    pub(super) poll_hint: Mode,
    #[pin]
    channels: SpinLock<Channels>,
}

impl Client {
    pub(super) fn new(name: Name, node: Arc<Node>, poll_hint: Mode) -> Result<Arc<Self>> {
        let this = Arc::pin_init(
            pin_init!(Self {
                name,
                node,
                poll_hint,
                channels <- new_spinlock!(Channels { all: RBTree::new(), stopping: false }),
            }),
            GFP_KERNEL,
        )?;
        this.node.add_client(&this)?;
        Ok(this)
    }

    /// Offers the service that `config` names.
    pub(crate) fn listen(
        self: &Arc<Self>,
        config: Config,
        acceptor: KBox<dyn Acceptor>,
    ) -> Result<Arc<Listener>> {
        config.check()?;
        let listener = Listener::new(self.clone(), config, acceptor)?;
        Node::add_listener(&self.node, &listener)?;
        Ok(listener)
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
        let machine = Machine::open(config, deadline_in(timeout_ms))?;
        let target = target.clone().with_default_port();
        let origin = Origin::Client(&target);
        let channel = Channel::new(self, config.service, machine, handler, origin)?;
        self.node.attach(&channel, &target);
        Ok(channel)
    }

    /// The channel with the lowest serial number from `serial` on.
    pub(crate) fn channel_from(&self, serial: u64) -> Option<Arc<Channel>> {
        let channels = self.channels.lock();
        let cursor = channels.all.cursor_lower_bound(&serial)?;
        Some(cursor.current().1.clone())
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.channels.lock().stopping
    }

    pub(super) fn add_channel(&self, channel: &Arc<Channel>) -> Result {
        let node = RBTreeNode::new(channel.serial, channel.clone(), GFP_KERNEL)?;
        let mut channels = self.channels.lock();
        if channels.stopping {
            return Err(ESHUTDOWN);
        }
        channels.all.insert(node);
        stats::CHANNELS.inc();
        Ok(())
    }

    pub(super) fn remove_channel(&self, serial: u64) {
        let _node = self.channels.lock().all.remove_node(&serial);
        stats::CHANNELS.dec();
        wait::wake(self);
    }

    /// Ends its listeners, channels and watches, and waits for the last callback.
    pub(super) fn stop(&self) {
        self.channels.lock().stopping = true;
        while let Some(listener) = self.node.listener_of(self) {
            listener.withdraw();
        }
        let mut serial = 0;
        while let Some(channel) = self.channel_from(serial) {
            channel.as_arc_borrow().start_closing();
            serial = channel.serial + 1;
        }
        wait::until(self, || self.channels.lock().all.is_empty());
        // Only now, since a channel's callback may still use the handle of a watch.
        let is_own = |watch: &Watch| core::ptr::eq(&*watch.client, self);
        let next_watch = || self.node.peers.lock().find_watch(is_own);
        while let Some(watch) = next_watch() {
            watch.stop();
        }
    }
}
