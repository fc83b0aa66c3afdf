// SPDX-License-Identifier: GPL-2.0

//! A client: a ULP's registration with one node, which owns listeners, channels and watches.

mod service_watch;
mod services;
mod watch;

use self::services::ServiceTotals;
pub(crate) use self::{
    service_watch::{ServiceHandler, ServiceWatch},
    watch::{PeerWatch, WatchHandler},
};
use super::{
    channel::{deadline_in, Channel, ChannelHandler, ChannelOwner, HandlerFactory, Opener},
    connection::PeerTarget,
    info::SessionInfo,
    listener::Listener,
    node::Node,
    poll_policy::PollMode,
    workqueues::ClientWorkqueues,
};
use crate::{
    account::Account,
    os::{
        task::{cond_resched, NoIo},
        wait,
    },
    path::Dest,
    proto::msg::{channel::ChannelConfig, Name},
    rdma::Waker,
    stats,
};
use kernel::{
    new_mutex, new_spinlock,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, ArcBorrow, Mutex, SpinLock},
};

#[derive(Clone)]
enum Watch {
    Peer(Arc<PeerWatch>),
    Service(Arc<ServiceWatch>),
}

impl Watch {
    fn waker(&self) -> Waker {
        match self {
            Self::Peer(watch) => watch.clone(),
            Self::Service(watch) => watch.clone(),
        }
    }

    fn stop(&self) {
        match self {
            Self::Peer(watch) => watch.stop(),
            Self::Service(watch) => watch.stop(),
        }
    }
}

/// A client's channels and watches, by serial number. Each stays until its last callback has
/// returned.
#[derive(Default)]
struct OwnedObjects {
    channels: RBTree<u64, Arc<Channel>>,
    watches: RBTree<u64, Watch>,
    channel_count: u32,
    watch_count: u32,
    /// The client is being unregistered, and takes no new listener, channel or watch.
    is_stopping: bool,
}

/// A registered client, which [`MessageService`](super::MessageService) keeps until it is
/// unregistered. Its methods are for process context.
#[pin_data]
pub(crate) struct Client {
    pub(crate) name: Name,
    pub(crate) node: Arc<Node>,
    poll_hint: PollMode,
    workqueues: Pin<KBox<ClientWorkqueues>>,
    #[pin]
    owned: SpinLock<OwnedObjects>,
    /// The message counts of the closed channels. Taken before `owned`.
    #[pin]
    closed_totals: Mutex<ServiceTotals>,
}

impl Client {
    pub(super) fn new(name: Name, node: Arc<Node>, poll_hint: PollMode) -> Result<Arc<Self>> {
        let workqueues = ClientWorkqueues::new(&node.context.callbacks)?;
        let init = pin_init!(Self {
            name,
            node,
            poll_hint,
            workqueues,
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

    /// Opens a channel, and gives the service `data`. Any failure after this call has returned is
    /// reported to `handler`.
    pub(crate) fn connect(
        self: &Arc<Self>,
        target: &PeerTarget,
        config: ChannelConfig,
        data: &[u8],
        timeout_ms: u32,
        handler: KBox<dyn ChannelHandler>,
    ) -> Result<Arc<Channel>> {
        let _no_io = NoIo::enter();
        let target = target.clone().with_default_port();
        let opener = Opener::Local {
            target: &target,
            deadline: deadline_in(timeout_ms),
            data,
            is_watch: false,
        };
        let channel = Channel::new(self.clone(), config, handler, opener)?;
        self.node.attach(&channel, &target);
        Ok(channel)
    }

    /// The channel with the lowest serial number from `serial` on.
    pub(crate) fn channel_from(&self, serial: u64) -> Option<Arc<Channel>> {
        let owned = self.owned.lock();
        let cursor = owned.channels.cursor_lower_bound(&serial)?;
        Some(cursor.current().1.clone())
    }

    /// Keeps a watch, and has it woken by the events of the peer at `target`, or of every peer.
    /// `work_id` is that of its work item. Call [`Self::remove_watch`] later, even after a failure.
    fn add_watch(
        &self,
        serial: u64,
        watch: Watch,
        work_id: usize,
        target: Option<&PeerTarget>,
    ) -> Result {
        self.workqueues.add_work(work_id)?;
        let location = target.and_then(|target| self.node.cached_location(target));
        let waker = watch.waker();
        let node = RBTreeNode::new(serial, watch, GFP_KERNEL)?;
        // Both additions are under one lock, so that a client that is stopping cannot remove the
        // watch between them.
        let mut peers = self.node.peers.lock();
        let mut owned = self.owned.lock();
        if owned.is_stopping {
            return Err(ESHUTDOWN);
        }
        owned.watches.insert(node);
        owned.watch_count += 1;
        drop(owned);
        peers.add_watch(&self.node, serial, waker, target, location)
    }

    fn remove_watch(&self, serial: u64, work_id: usize) {
        self.workqueues.remove_work(work_id);
        self.node.peers.lock().remove_watch(serial);
        let mut owned = self.owned.lock();
        let node = owned.watches.remove_node(&serial);
        owned.watch_count -= u32::from(node.is_some());
        drop(owned);
    }

    /// Ends the client's listeners, channels and watches, and waits for the last callback.
    pub(super) fn stop(&self) {
        self.owned.lock().is_stopping = true;
        self.node.listeners.withdraw_all_of(self);
        self.for_each_channel(&|channel| channel.start_closing());
        wait::until(self, || self.owned.lock().channels.is_empty());
        // The watches stop last, since a channel's callback may use the handle of a watch.
        let next_watch = || self.owned.lock().watches.values().next().cloned();
        while let Some(watch) = next_watch() {
            watch.stop();
        }
    }
}

impl ChannelOwner for Client {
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
        self.owned.lock().is_stopping
    }

    fn peer_has(&self, session: &SessionInfo, dest: &Dest) -> bool {
        self.node.peer_has(session, dest)
    }

    fn for_each_channel(&self, visit: &dyn Fn(ArcBorrow<'_, Channel>)) {
        let mut serial = 0;
        while let Some(channel) = self.channel_from(serial) {
            visit(channel.as_arc_borrow());
            serial = channel.serial + 1;
            cond_resched();
        }
    }

    fn add_channel(&self, channel: &Arc<Channel>) -> Result {
        self.closed_totals.lock().reserve(channel.service)?;
        let node = RBTreeNode::new(channel.serial, channel.clone(), GFP_KERNEL)?;
        let mut owned = self.owned.lock();
        if owned.is_stopping {
            return Err(ESHUTDOWN);
        }
        owned.channels.insert(node);
        owned.channel_count += 1;
        self.node.account.inc(stats::CHANNELS);
        Ok(())
    }

    fn remove_channel(&self, channel: &Channel) {
        let mut closed = self.closed_totals.lock();
        closed.add_messages(channel.service, &channel.status());
        let mut owned = self.owned.lock();
        let _node = owned.channels.remove_node(&channel.serial);
        owned.channel_count -= 1;
        drop(owned);
        drop(closed);
        self.node.account.dec(stats::CHANNELS);
        wait::wake(self);
    }
}
