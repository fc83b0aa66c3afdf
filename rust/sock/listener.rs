// SPDX-License-Identifier: GPL-2.0

//! Listening sockets, and the service that gives them their connections.

use crate::{
    connection::{Connection, Events},
    fifo::{Fifo, Linked},
    namespace::Lease,
    os::{self, new_bh_lock, BhLock, ModuleRef, NetRef, Sock, Wake},
    socket::Kind,
    users::Payer,
    wire::{ConnectData, Refusal},
};
use core::{
    mem::take,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};
use ferry::{Dest, Incoming, Service};
use kernel::{prelude::*, sync::Arc};

/// A connection that waits for `accept()`.
pub(crate) struct Waiting {
    pub(crate) connection: Arc<Connection>,
    next: Option<KBox<Self>>,
}

impl Linked for Waiting {
    fn link(&mut self) -> &mut Option<KBox<Self>> {
        &mut self.next
    }
}

#[derive(Default)]
struct AcceptQueue {
    waiting: Fifo<Waiting>,
    len: usize,
    is_closed: bool,
}

/// The Ferry side of a listening socket. TCP has a queue of its own beside this one.
#[pin_data]
pub(crate) struct Listener {
    kind: Kind,
    sock: Sock,
    /// The listener's user and cgroup pay for its connections.
    payer: Payer,
    lease: Lease,
    #[pin]
    queue: BhLock<AcceptQueue>,
    /// An `accept` callback may have the last reference, and unloading must find the client unused.
    _module: ModuleRef,
}

impl Listener {
    pub(crate) fn new(kind: Kind, sock: Sock, payer: Payer, lease: Lease) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            kind,
            sock,
            payer,
            lease,
            queue <- new_bh_lock!(AcceptQueue::default()),
            _module: ModuleRef::new(),
        });
        Arc::pin_init(init, GFP_KERNEL_ACCOUNT)
    }

    pub(crate) fn waiting(&self) -> usize {
        self.queue.lock().len
    }

    pub(crate) fn pop(&self) -> Option<KBox<Waiting>> {
        let mut queue = self.queue.lock();
        let waiting = queue.waiting.pop()?;
        queue.len -= 1;
        Some(waiting)
    }

    /// Queues a connection, or resets it if the listener has closed meanwhile.
    fn push(&self, waiting: KBox<Waiting>) {
        let mut queue = self.queue.lock();
        if queue.is_closed {
            drop(queue);
            return waiting.connection.close_with_reset();
        }
        queue.waiting.push(waiting);
        queue.len += 1;
        drop(queue);
        self.sock.wake(Wake::Readers);
    }

    /// Resets the connections that were not accepted.
    pub(crate) fn close(&self) {
        let mut waiting = {
            let mut queue = self.queue.lock();
            queue.is_closed = true;
            queue.len = 0;
            take(&mut queue.waiting)
        };
        while let Some(waiting) = waiting.pop() {
            waiting.connection.close_with_reset();
        }
    }

    /// Makes the connection for a channel that is not accepted yet.
    fn prepare(&self, local: SocketAddr, peer: SocketAddr) -> Result<KBox<Waiting>, Refusal> {
        if self.sock.needs_tcp() {
            return Err(Refusal::Option);
        }
        // As in TCP, the queue takes one more than the backlog.
        if self.waiting() > self.sock.options().backlog as usize {
            return Err(Refusal::Busy);
        }
        let make = || -> Result<KBox<Waiting>> {
            let payer = self.payer.charge_socket()?;
            let connection = Connection::accepted(
                self.kind,
                local,
                peer,
                payer,
                self.lease.clone(),
                &self.sock,
            )?;
            Ok(KBox::new(
                Waiting {
                    connection,
                    next: None,
                },
                GFP_KERNEL_ACCOUNT,
            )?)
        };
        self.payer.cgroup.charging(make).map_err(|_| Refusal::Limit)
    }
}

/// The service `sockets` of a namespace.
pub(crate) struct Acceptor(pub(crate) Arc<NetRef>);

/// Whether TCP would take a packet from another machine with this address in it.
fn is_ordinary(ip: IpAddr) -> bool {
    !(ip.is_loopback() || ip.is_unspecified() || ip.is_multicast())
}

impl Acceptor {
    fn find(&self, data: &ConnectData, to: IpAddr) -> Option<Arc<Listener>> {
        let to = SocketAddr::new(to, data.to.port());
        let listener = os::find_listener(&self.0, data.from, to, data.kind)?.listener()?;
        (listener.kind == data.kind).then_some(listener)
    }

    /// Chooses the listener, and the address that the listener's program sees as its peer's.
    fn route(
        &self,
        incoming: &Incoming<'_, Events>,
        data: &ConnectData,
    ) -> Result<(Arc<Listener>, IpAddr), Refusal> {
        if data.to.ip().is_unspecified() {
            // The peer has named this machine and no address, which only a wildcard matches.
            let wildcards = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
            let listener = wildcards.into_iter().find_map(|to| self.find(data, to));
            let from = match incoming.peer().address {
                Some(Dest::Ip(ip)) => Some(ip.to_canonical()),
                Some(Dest::Gid(gid)) => Some(Ipv6Addr::from(gid).to_canonical()),
                _ => None,
            };
            // A peer can state any GID, and programs trust the loopback address.
            let from = from.filter(|&ip| is_ordinary(ip)).unwrap_or(data.to.ip());
            return Ok((listener.ok_or(Refusal::NoListener)?, from));
        }
        let (from, to) = (data.from.ip(), data.to.ip());
        if !is_ordinary(to) || !self.0.has_address(data.to) {
            return Err(Refusal::NoListener);
        }
        let listener = self.find(data, to).ok_or(Refusal::NoListener)?;
        // Programs grant access by address. TCP's handshake proves it, and here a lane must have.
        // A link-local address is the peer's only on one interface.
        let is_local = matches!(from, IpAddr::V6(from) if from.is_unicast_link_local());
        if !is_ordinary(from) || is_local || !incoming.peer_has(Dest::Ip(from)) {
            return Err(Refusal::Source);
        }
        // This end's policy may want IPsec, or forbid the replies, whatever the peer's says.
        listener
            .sock
            .route(data.to, data.from)
            .map_err(|_| Refusal::Option)?;
        listener.lease.namespace.peers.note_answer(from);
        Ok((listener, from))
    }

    fn admit(
        &self,
        incoming: &Incoming<'_, Events>,
    ) -> Result<(Arc<Listener>, KBox<Waiting>), Refusal> {
        let data = ConnectData::decode(incoming.data()).ok_or(Refusal::NoListener)?;
        let (listener, from) = self.route(incoming, &data)?;
        let waiting = listener.prepare(data.to, SocketAddr::new(from, data.from.port()))?;
        Ok((listener, waiting))
    }
}

impl Service for Acceptor {
    type Handler = Events;

    fn accept(&self, incoming: Incoming<'_, Events>) {
        match self.admit(&incoming) {
            Ok((listener, waiting)) => {
                let events = Events::new(waiting.connection.clone());
                if let Ok(channel) = listener.payer.cgroup.charging(|| incoming.accept(events)) {
                    waiting.connection.set_channel(channel);
                    listener.push(waiting);
                }
            }
            Err(refusal) => incoming.refuse(refusal as u32),
        }
    }
}
