// SPDX-License-Identifier: GPL-2.0

//! A node: an identity, its clients and services, and the port number on which it listens.

use super::{
    host::failure,
    link::{Link, Reserved},
    peers::Peers,
    snapshot,
    wire::{self, Request, FRAME_SIZE, RECV_FRAMES},
    Channel, Client, Listener, Name, Session, Shared, Target,
};
use crate::{
    os::{
        host,
        net::Net,
        random,
        task::NoIo,
        wait,
        work::{new_work, Kick, Task, Work},
    },
    path::Dest,
    proto::msg::{
        hello::{Class, Hello, Identity, Terms},
        Error as Failure,
    },
    settings, stats,
};
use core::ptr;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed},
        Arc, Mutex,
    },
};

/// How often to try listening again on an address whose device has gone.
const REPAIR_MS: u64 = 1000;
/// How long a stopping node waits for its sessions to finish their close handshakes.
const STOP_MS: u32 = 7000;

#[derive(Default)]
struct Users {
    clients: KVec<Arc<Client>>,
    listeners: KVec<Arc<Listener>>,
}

#[pin_data]
pub(crate) struct Node {
    /// The default node has none.
    pub(crate) name: Option<Name>,
    pub(crate) net: Net,
    pub(crate) identity: Identity,
    pub(super) shared: Arc<Shared>,
    /// Empty for all.
    pub(super) addrs: KVec<Dest>,
    /// 0 for the module's.
    port: u16,
    /// The port number once it listens, and until then 0.
    listening: Atomic<u32>,
    #[pin]
    door: Mutex<Option<wire::Listener>>,
    #[pin]
    users: Mutex<Users>,
    #[pin]
    pub(super) peers: Mutex<Peers>,
    /// The length of `peers`, for those who wait on this node.
    pub(super) session_count: Atomic<usize>,
    /// The channels that peers have opened.
    pub(super) accepted: Atomic<u32>,
    #[pin]
    work: Work<Self>,
}

/// An ID that is the same at each start: FNV-1a of the host's name, the namespace and the name.
fn node_id(net: &Net, name: Option<Name>) -> u64 {
    let (host, net) = (host::name(), net.id().0.to_le_bytes());
    let name = name.as_ref().map_or(&[][..], Name::as_bytes);
    let bytes = [&host[..], &net, name].into_iter().flatten();
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

impl Node {
    pub(super) fn new(
        shared: &Arc<Shared>,
        name: Option<Name>,
        net: Net,
        addrs: KVec<Dest>,
        port: u16,
    ) -> Result<Arc<Self>> {
        let identity = Identity {
            node: node_id(&net, name),
            incarnation: random::u64(),
        };
        Arc::pin_init(
            pin_init!(Self {
                name,
                net,
                identity,
                shared: shared.clone(),
                addrs,
                port,
                listening: Atomic::new(0),
                door <- new_mutex!(None),
                users <- new_mutex!(Users::default()),
                peers <- new_mutex!(Peers::default()),
                session_count: Atomic::new(0),
                accepted: Atomic::new(0),
                work <- new_work!(&shared.control),
            }),
            GFP_KERNEL,
        )
    }

    pub(super) fn is(&self, name: Option<Name>, net: &Net) -> bool {
        self.name == name && self.net.id() == net.id()
    }

    /// What this node says as a lane is set up.
    pub(super) fn hello(&self, class: Class, epoch: u32) -> Hello {
        Hello {
            identity: self.identity,
            class,
            port: self.listening.load(Relaxed) as u16,
            frame_size: FRAME_SIZE as u16,
            credits: RECV_FRAMES,
            epoch,
        }
    }

    /// Its clients, oldest first.
    pub(crate) fn clients(&self) -> Result<KVec<Arc<Client>>> {
        snapshot(self.users.lock().clients.iter())
    }

    /// Its sessions, oldest first.
    pub(crate) fn sessions(&self) -> Result<KVec<Arc<Session>>> {
        snapshot(self.peers.lock().sessions())
    }

    pub(super) fn add_client(&self, client: &Arc<Client>) -> Result {
        Ok(self.users.lock().clients.push(client.clone(), GFP_KERNEL)?)
    }

    /// Returns whether it was the last.
    pub(super) fn remove_client(&self, client: &Arc<Client>) -> bool {
        let clients = &mut self.users.lock().clients;
        clients.retain(|other| !Arc::ptr_eq(other, client));
        clients.is_empty()
    }

    /// Adds a service, and starts to listen if it is the first.
    pub(super) fn add_listener(this: &Arc<Self>, listener: &Arc<Listener>) -> Result {
        let _no_io = NoIo::enter();
        let mut door = this.door.lock();
        let mut users = this.users.lock();
        if listener.client.is_stopping() {
            return Err(ESHUTDOWN);
        }
        let service = listener.config.service;
        if users
            .listeners
            .iter()
            .any(|it| it.config.service == service)
        {
            return Err(EEXIST);
        }
        users.listeners.reserve(1, GFP_KERNEL)?;
        if door.is_none() {
            let port = port_or_default(this.port);
            *door = Some(wire::Listener::new(
                &this.net,
                &this.addrs,
                port,
                this.clone(),
            )?);
            this.listening.store(port.into(), Relaxed);
        }
        Ok(users.listeners.push(listener.clone(), GFP_KERNEL)?)
    }

    pub(super) fn remove_listener(&self, listener: &Arc<Listener>) {
        let listeners = &mut self.users.lock().listeners;
        listeners.retain(|other| !Arc::ptr_eq(other, listener));
    }

    fn find_listener(&self, is_meant: impl Fn(&Listener) -> bool) -> Option<Arc<Listener>> {
        let users = self.users.lock();
        users.listeners.iter().find(|it| is_meant(it)).cloned()
    }

    pub(super) fn listener_of(&self, client: &Client) -> Option<Arc<Listener>> {
        self.find_listener(|listener| ptr::eq(&*listener.client, client))
    }

    pub(super) fn listener_for(&self, service: Name) -> Option<Arc<Listener>> {
        self.find_listener(|listener| listener.config.service == service)
    }

    /// Puts a new channel in the session for `target`, whose port number may be 0.
    pub(super) fn attach(
        self: &Arc<Self>,
        channel: &Arc<Channel>,
        target: &Target,
    ) -> Result<(), Failure> {
        let mut target = target.clone();
        target.port = port_or_default(target.port);
        let mut peers = self.peers.lock();
        let session = peers.for_target(self, target).map_err(failure)?;
        session.attach(channel)
    }

    /// Hands a request for a lane to its session, or refuses it.
    fn admit(self: &Arc<Self>, request: Request) {
        match self.link_for(&request) {
            Ok((link, terms)) => link.accept(request, terms),
            Err(why) => {
                stats::LANES_REFUSED.inc();
                request.reject(&Hello::refusal(why));
            }
        }
    }

    fn link_for(self: &Arc<Self>, request: &Request) -> Result<(Reserved, Terms), Failure> {
        let terms = Terms::settle(request.private_data())?;
        let mut peers = self.peers.lock();
        let session = peers.for_peer(self, &terms.peer, false).map_err(failure)?;
        Ok((Link::reserve(&session, false)?, terms))
    }

    /// Stops listening, and lets each session end as soon as it has no channel.
    pub(super) fn stop(&self) {
        self.work.stop();
        *self.door.lock() = None;
        self.peers.lock().sessions().for_each(Session::retire);
    }

    /// Follows [`Self::stop`]. A lane that takes longer to destroy holds up only the module.
    pub(super) fn wait_for_sessions(&self) {
        if !wait::at_most(self, STOP_MS, || self.session_count.load(Acquire) == 0) {
            self.peers.lock().sessions().for_each(Session::end);
        }
    }
}

fn port_or_default(port: u16) -> u16 {
    match port {
        0 => settings::PORT.get() as u16,
        port => port,
    }
}

impl Task for Node {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let mut door = this.door.lock();
        let Some(door) = &mut *door else {
            return;
        };
        // One at a time, so that a flood of requests cannot keep the lock from `stop`.
        if let Some(request) = door.next() {
            this.admit(request);
            this.kick();
        } else if !door.repair() {
            this.kick_in(REPAIR_MS);
        }
    }
}
