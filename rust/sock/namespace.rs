// SPDX-License-Identifier: GPL-2.0

//! What the sockets of one network namespace share.

use crate::{
    connection::Connection, listener::Acceptor, os::NetRef, peers::Peers, socket::Socket,
    users::Users, wire,
};
use core::mem::take;
use ferry::{Channel, Client, Handler, Options, PollMode, Target};
use kernel::{
    new_mutex,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc, Mutex,
    },
};

/// For how many ticks an unused client stays. Its sessions end with it, and last as long anyway.
const IDLE_TICKS: u32 = 30;

/// The connections that were made, by how they are carried.
#[derive(Clone, Copy)]
pub(crate) enum Counter {
    FerryConnects,
    FerryAccepts,
    TcpConnects,
    TcpAccepts,
}

/// A namespace's client. It keeps the namespace alive, so it lasts only while sockets need it.
struct Attachment {
    client: Arc<Client>,
    service: Option<ferry::Listener>,
    net: Arc<NetRef>,
    idle_ticks: u32,
}

/// Each network namespace has one, which does not keep the namespace alive. Process context.
#[pin_data]
pub(crate) struct Namespace {
    pub(crate) users: Arc<Users>,
    #[pin]
    pub(crate) peers: Peers,
    #[pin]
    attachment: Mutex<Option<Attachment>>,
    /// The number of [`Lease`]s. It leaves 0 only under the lock of `attachment`.
    leases: Atomic<usize>,
    /// The open sockets, by ID.
    #[pin]
    sockets: Mutex<RBTree<u64, Arc<Socket>>>,
    next_id: Atomic<u64>,
    /// The connections that want the next tick.
    #[pin]
    timers: Mutex<KVVec<Arc<Connection>>>,
    counters: [Atomic<u64>; 4],
}

impl Namespace {
    pub(crate) fn new(users: Arc<Users>) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            users,
            peers <- Peers::new(),
            attachment <- new_mutex!(None),
            leases: Atomic::new(0),
            sockets <- new_mutex!(RBTree::new()),
            next_id: Atomic::new(1),
            timers <- new_mutex!(KVVec::new()),
            counters: [0; 4].map(Atomic::new),
        });
        Arc::pin_init(init, GFP_KERNEL_ACCOUNT)
    }

    pub(crate) fn count(&self, counter: Counter) {
        self.counters[counter as usize].add(1, Relaxed);
    }

    pub(crate) fn counter(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }

    pub(crate) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub(crate) fn add_socket(&self, socket: &Arc<Socket>) -> Result {
        let node = RBTreeNode::new(socket.id, socket.clone(), GFP_KERNEL_ACCOUNT)?;
        self.sockets.lock().insert(node);
        Ok(())
    }

    pub(crate) fn remove_socket(&self, socket: &Socket) {
        self.sockets.lock().remove(&socket.id);
    }

    /// The socket with the lowest ID from `id` on.
    pub(crate) fn socket_from(&self, id: u64) -> Option<Arc<Socket>> {
        let sockets = self.sockets.lock();
        Some(sockets.cursor_lower_bound(&id)?.current().1.clone())
    }

    /// Has [`Connection::tick`] called once, within a second.
    pub(crate) fn tick_later(&self, connection: Arc<Connection>) -> Result {
        Ok(self.timers.lock().push(connection, GFP_KERNEL)?)
    }

    /// Registers the namespace's client unless it has one. `net` is this namespace.
    pub(crate) fn lease(self: &Arc<Self>, net: NetRef) -> Result<Lease> {
        let mut slot = self.attachment.lock();
        let attachment = match &mut *slot {
            Some(attachment) => attachment,
            None => {
                let client = Client::new(c"ferry.sockets", net.borrow(), PollMode::Adaptive)?;
                net.start_ticks();
                slot.insert(Attachment {
                    client: Arc::new(client, GFP_KERNEL)?,
                    service: None,
                    net: Arc::new(net, GFP_KERNEL)?,
                    idle_ticks: 0,
                })
            }
        };
        attachment.idle_ticks = 0;
        Ok(Lease::new(self, &attachment.client))
    }

    /// As [`Self::lease`], and also offers the sockets' service.
    pub(crate) fn lease_with_service(self: &Arc<Self>, net: NetRef) -> Result<Lease> {
        let lease = self.lease(net)?;
        let mut slot = self.attachment.lock();
        let attachment = (*slot).as_mut().ok_or(ENODEV)?;
        if attachment.service.is_none() {
            let acceptor = Acceptor(attachment.net.clone());
            let options = wire::channel_options(0);
            attachment.service = Some(attachment.client.listen(
                wire::SERVICE,
                &options,
                acceptor,
            )?);
        }
        Ok(lease)
    }

    /// Runs once a second while there is a client, and returns whether there still is one.
    ///
    /// The kernel has no event for the deletion of a namespace that is kept alive, so this polls.
    pub(crate) fn tick(&self) -> bool {
        let timers = take(&mut *self.timers.lock());
        for connection in timers {
            connection.tick();
        }
        let mut slot = self.attachment.lock();
        // Pairs with the drop of a `Lease`, which has given up the client by then.
        let is_used = self.leases.load(Acquire) != 0;
        if let Some(attachment) = (*slot).as_mut().filter(|_| !is_used) {
            attachment.idle_ticks += 1;
            if attachment.idle_ticks > IDLE_TICKS || attachment.net.is_deleted() {
                *slot = None;
            }
        }
        slot.is_some()
    }

    /// The namespace is exiting, or the module is being unloaded. Either way there is no socket.
    pub(crate) fn stop(&self) {
        *self.attachment.lock() = None;
    }
}

/// Keeps a namespace's client registered.
///
/// A callback must not unregister the client, and may drop a lease. So the client's last reference
/// is always the attachment's, which only a tick drops.
pub(crate) struct Lease {
    pub(crate) namespace: Arc<Namespace>,
    /// `None` only while the lease is being dropped.
    client: Option<Arc<Client>>,
}

impl Lease {
    fn new(namespace: &Arc<Namespace>, client: &Arc<Client>) -> Self {
        namespace.leases.add(1, Relaxed);
        Self {
            namespace: namespace.clone(),
            client: Some(client.clone()),
        }
    }

    /// Opens a channel to the sockets' service of a peer.
    pub(crate) fn connect<H: Handler>(
        &self,
        target: &Target<'_>,
        data: &[u8],
        options: &Options,
        handler: H,
    ) -> Result<Channel<H>> {
        let client = self.client.as_ref().ok_or(ENODEV)?;
        client.connect(target, wire::SERVICE, data, options, handler)
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        self.namespace.leases.add(1, Relaxed);
        Self {
            namespace: self.namespace.clone(),
            client: self.client.clone(),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.client = None;
        self.namespace.leases.fetch_sub(1, Release);
    }
}
