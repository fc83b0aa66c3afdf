// SPDX-License-Identifier: GPL-2.0

//! A node: one participant in the protocol, with its identity, ports, sessions and services.
//!
//! [`setup`] explains how a node makes a queue, and [`locate`] how it finds a new channel's
//! session.

mod accepts;
mod attachment;
mod connector;
mod locate;
mod proof_exchange;
mod session_worker;
mod setup;

use self::session_worker::SessionWorker;
use super::{
    channel::{self, HandlerFactory},
    connection::{port_or_default, Connection, ConnectionEnds, ConnectionListener},
    context::ModuleContext,
    credentials::Credentials,
    listener::{Listener, ListenerTable},
    members::{Member, PeerEvent},
    peers::{Peers, PeersOwner},
    poll_policy::PollMode,
    port_rules::LocalEnd,
    ports::{LocalPort, LocalPorts},
    session::Session,
};
use crate::{
    account::Account,
    events::{Event, EventKind, EventPeer},
    os::{
        net::Net,
        task::NoIo,
        wait,
        work::{new_work, Kick, Task, Work},
    },
    path::{Dest, PeerLocation},
    proto::msg::{
        channel::ChannelConfig,
        hello::{Class, Hello, Identity, Versions, FEATURES, FITS_MTU, INVALIDATES},
        ports::Endpoint,
        roles::PortRole,
        Name,
    },
    rdma::{Gid, NodeBudget},
    stats,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc, Mutex,
    },
};

/// How often to look for changes that no event reports, such as an address getting a device.
const RESCAN_MS: u64 = 1000;
/// How long a stopping node waits for its sessions to finish their close handshakes.
const STOP_MS: u32 = 7000;

/// The parameters of a new node. [`Node`] describes the fields.
pub(crate) struct NodeConfig {
    pub(crate) name: Option<Name>,
    pub(crate) net: Net,
    pub(crate) addrs: KVec<Dest>,
    pub(crate) port: u16,
    pub(crate) poll_mode: Option<PollMode>,
}

impl NodeConfig {
    pub(super) fn default_of(net: Net) -> Self {
        Self {
            name: None,
            net,
            addrs: KVec::new(),
            port: 0,
            poll_mode: None,
        }
    }
}

/// One participant in the protocol.
///
/// The message service owns the nodes: a default node for each namespace that has clients, and any
/// number of named nodes. The methods run in process context, and most take a mutex. The node's
/// work item runs on the control workqueue, where it takes connection requests and rescans the
/// ports.
#[pin_data]
pub(crate) struct Node {
    /// A namespace's default node has no name.
    pub(crate) name: Option<Name>,
    pub(crate) net: Net,
    pub(super) credentials: Credentials,
    pub(super) context: Arc<ModuleContext>,
    /// The account of the node's namespace.
    pub(super) account: Arc<Account>,
    budget: NodeBudget,
    /// The addresses that the node may use, or none for all those of its namespace.
    pub(super) addrs: KVec<Dest>,
    /// The port number to listen on, or 0 to use the `port` setting.
    port: u16,
    /// Overrides the module's polling mode.
    poll_mode: Option<PollMode>,
    /// The port number on which the node listens, or 0 until it has had a service.
    listening_port: Atomic<u32>,
    #[pin]
    cm_listener: Mutex<Option<ConnectionListener>>,
    stopping: Atomic<bool>,
    #[pin]
    pub(super) ports: Mutex<LocalPorts>,
    #[pin]
    accepts: Mutex<accepts::PendingAccepts>,
    pub(super) listeners: Arc<ListenerTable>,
    #[pin]
    pub(super) peers: Mutex<Peers>,
    /// The number of sessions in `peers`, which can be read here without the lock.
    session_count: Atomic<usize>,
    /// The number of failed dials whose CM IDs are still being destroyed, and for which no session
    /// waits. Destroying a CM ID can take long, so [`setup`] limits this number.
    unfreed_dials: Atomic<u32>,
    #[pin]
    work: Work<Self>,
}

impl Node {
    pub(super) fn new(context: &Arc<ModuleContext>, config: NodeConfig) -> Result<Arc<Self>> {
        let credentials = Credentials::new(&config.net, config.name)?;
        let listeners = ListenerTable::new()?;
        let account = context.paths.account(&config.net)?;
        let budget = NodeBudget {
            devices: context.budgets.clone(),
            account: account.clone(),
        };
        let init = pin_init!(Self {
            name: config.name,
            net: config.net,
            credentials,
            context: context.clone(),
            account,
            budget,
            addrs: config.addrs,
            port: config.port,
            poll_mode: config.poll_mode,
            listening_port: Atomic::new(0),
            cm_listener <- new_mutex!(None),
            stopping: Atomic::new(false),
            ports <- new_mutex!(LocalPorts::default()),
            accepts <- new_mutex!(accepts::PendingAccepts::default()),
            listeners,
            peers <- new_mutex!(Peers::default()),
            session_count: Atomic::new(0),
            unfreed_dials: Atomic::new(0),
            work <- new_work!(&context.control),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Scans the ports and subscribes to their events. After success, call [`Self::stop`] later.
    pub(super) fn start(self: &Arc<Self>) -> Result {
        self.ports.lock().listener = Some(self.context.paths.listen_to_ports(self.clone())?);
        self.ports.lock().needs_rescan = true;
        self.update_ports();
        Ok(())
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Acquire)
    }

    /// Rescans the ports if they may have changed, and announces any change to the peers.
    fn update_ports(self: &Arc<Self>) {
        // Take the event before reading the rules, so that a later change of the rules leaves an
        // event for the next run.
        let has_event = self.ports.lock().take_changed();
        let rules = self.context.port_rules();
        let mut ports = self.ports.lock();
        if !has_event && !ports.needs_rescan {
            return;
        }
        let is_settled = self.context.paths.try_settle();
        let has_changed = ports.rescan(&self.context.paths.view(), &self.net, &self.addrs, &rules);
        ports.needs_rescan |= !is_settled;
        if ports.needs_rescan {
            self.kick_in(RESCAN_MS);
        }
        drop(ports);
        if has_changed {
            self.announce();
        }
        // A port may have got a name or an address that the rules exclude.
        if has_changed && !rules.is_empty() {
            for session in self.peers.lock().sessions() {
                session.recheck_lanes();
            }
        }
    }

    /// Whether the admin's port rules allow a lane with this local end.
    pub(super) fn may_use_port(&self, end: &LocalEnd) -> Result<bool> {
        let rules = self.context.port_rules();
        let role = rules.role_of(&self.net, &self.context.paths.view(), end)?;
        Ok(role != PortRole::Never)
    }

    pub(crate) fn identity(&self) -> Identity {
        self.credentials.identity
    }

    /// The port number on which the node listens or would listen, and whether it is listening.
    pub(crate) fn port_number(&self) -> (u16, bool) {
        let is_listening = self.listening_port.load(Relaxed) != 0;
        (port_or_default(self.port), is_listening)
    }

    pub(crate) fn session_count(&self) -> usize {
        self.session_count.load(Relaxed)
    }

    /// The destination by which a client last found a session.
    pub(crate) fn last_dest_of(&self, session: &Session) -> Option<Dest> {
        self.peers.lock().last_dest_of(session)
    }

    fn announce(&self) {
        for session in self.peers.lock().sessions() {
            self.announce_to(session);
        }
    }

    /// Chooses the addresses that `session` announces to its peer.
    pub(super) fn announce_to(&self, session: &Arc<Session>) {
        // The lock is held to the end, so that an older choice cannot overwrite a newer choice.
        let ports = self.ports.lock();
        let inputs = session.with(|proto| proto.announcement_inputs());
        let mut announcement = ports.announcement(session.class, &inputs);
        announcement.listens_on = self.listening_port.load(Relaxed) as u16;
        session.with(|proto| proto.set_own_ports(announcement));
    }

    pub(crate) fn find_port(&self, endpoint: &Endpoint) -> Option<LocalPort> {
        self.ports.lock().find(endpoint)
    }

    /// Tells the path service that the far end of a connection has stopped answering.
    pub(super) fn report_path_failure(&self, ends: &ConnectionEnds) {
        let paths = &self.context.paths;
        paths.report_failure(ends.device, ends.port, &ends.pair.peer.address);
    }

    /// Makes an event about a peer, for the admin's event log.
    pub(super) fn new_event(
        &self,
        kind: EventKind,
        peer: Identity,
        address: Gid,
        error: Option<Error>,
    ) -> Event {
        let mut event = Event::in_net(kind, self.net.id());
        event.gid = Some(address);
        event.peer = Some(EventPeer {
            identity: peer,
            seen_by: self.name,
            error,
        });
        event
    }

    pub(super) fn publish(&self, event: Event) {
        self.context.events.publish(event, &self.account);
    }

    pub(super) fn has_name_in(&self, name: Option<Name>, net: &Net) -> bool {
        self.name == name && self.net.id() == net.id()
    }

    /// This node's Hello for a new queue. [`Hello`] describes `epoch` and `queue`.
    fn hello(&self, connection: &Connection, class: Class, epoch: u32, queue: u8) -> Hello {
        let invalidates = u64::from(connection.qp.invalidates_remotely()) * INVALIDATES;
        Hello {
            identity: self.credentials.identity,
            versions: Versions::default(),
            features: FEATURES | FITS_MTU | invalidates,
            class,
            port: self.listening_port.load(Relaxed) as u16,
            frame_size: connection.frame_size,
            credits: connection.qp.receiver.capacity(),
            epoch,
            queue,
        }
    }

    /// The session with the lowest serial number from `serial` on.
    pub(crate) fn session_from(&self, serial: u64) -> Option<Arc<Session>> {
        self.peers.lock().session_from(serial)
    }

    /// The session that has exactly this serial number.
    pub(crate) fn find_session(&self, serial: u64) -> Option<Arc<Session>> {
        self.session_from(serial)
            .filter(|session| session.serial == serial)
    }

    /// Adds a service. The node starts to listen when it gets its first service.
    pub(super) fn add_listener(
        self: &Arc<Self>,
        client: Arc<dyn channel::ChannelOwner>,
        config: ChannelConfig,
        factory: KBox<dyn HandlerFactory>,
    ) -> Result<Arc<Listener>> {
        let _no_io = NoIo::enter();
        let mut cm_listener = self.cm_listener.lock();
        let listen = || match *cm_listener {
            Some(_) => Ok(()),
            None => self.listen(&mut cm_listener),
        };
        let listener = self.listeners.add(client, config, factory, listen)?;
        self.announce();
        Ok(listener)
    }

    /// Puts a new listener into `slot`, the locked `cm_listener`. A failure keeps the old listener.
    fn listen(self: &Arc<Self>, slot: &mut Option<ConnectionListener>) -> Result {
        let port = port_or_default(self.port);
        let listener = ConnectionListener::new(&self.net, &self.addrs, port, self.clone())?;
        *slot = Some(listener);
        self.listening_port.store(port.into(), Relaxed);
        // The work item retries any address that has no device yet.
        self.kick();
        Ok(())
    }

    /// Call after the `port` setting has changed. A node that listens moves to the new port number,
    /// and keeps its lanes. On failure it goes on listening on the old number.
    pub(super) fn update_port_number(self: &Arc<Self>) -> Result {
        let mut cm_listener = self.cm_listener.lock();
        let wanted = port_or_default(self.port);
        if cm_listener.is_some() && self.listening_port.load(Relaxed) != u32::from(wanted) {
            self.listen(&mut cm_listener)?;
            self.announce();
        }
        Ok(())
    }

    /// Stops listening, cancels the pending accepts, and has each session say goodbye as soon as
    /// the session has no channel.
    pub(super) fn stop(&self) {
        self.stopping.store(true, Release);
        self.work.stop();
        *self.cm_listener.lock() = None;
        self.ports.lock().listener = None;
        for connector in self.accepts.lock().connectors() {
            connector.as_arc_borrow().wake();
        }
        self.peers.lock().sessions().for_each(Session::leave);
    }

    /// Call after [`Self::stop`]. Waits up to [`STOP_MS`] for the sessions to end, and then
    /// terminates the rest without waiting for them. Only the module's removal waits for their
    /// lanes.
    pub(super) fn wait_for_sessions(&self) {
        if !wait::at_most(self, STOP_MS, || self.session_count.load(Acquire) == 0) {
            self.peers.lock().sessions().for_each(Session::terminate);
        }
    }
}

impl PeersOwner for Arc<Node> {
    fn identity(&self) -> Identity {
        self.credentials.identity
    }

    fn account(&self) -> &Account {
        &self.account
    }

    fn remember_ports(&self, node: u64, locations: &[PeerLocation]) {
        let paths = &self.context.paths;
        paths.remember_ports(self.net.id(), node, locations);
    }

    fn new_session(&self, class: Class) -> Result<Arc<Session>> {
        self.account.find_cgroup(&self.net);
        let _charging = self.account.charge_allocations();
        let session = Session::new(&self.context.ticker, &self.account, class, self.poll_mode)?;
        session.open(SessionWorker::new(self, &session)?)?;
        self.announce_to(&session);
        if self.is_stopping() {
            session.leave();
        }
        Ok(session)
    }

    fn set_session_count(&self, count: usize) {
        self.session_count.store(count, Release);
        if count == 0 {
            wait::wake(&**self);
        }
    }

    fn publish_event(&self, member: &Member) {
        let kind = match member.event {
            PeerEvent::Joined => EventKind::PeerJoined,
            PeerEvent::Left => EventKind::PeerLeft,
            PeerEvent::Died => EventKind::PeerDied,
            PeerEvent::Restarted => EventKind::PeerRestarted,
            PeerEvent::Returned => EventKind::PeerReturned,
        };
        if member.event == PeerEvent::Died {
            self.account.inc(stats::PEERS_DIED);
        }
        self.publish(self.new_event(kind, member.identity, member.address, None));
    }
}

impl Task for Node {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        if let Some(cm_listener) = &mut *this.cm_listener.lock() {
            // Each run takes one request, so that a flood cannot keep the lock from `stop`.
            if let Some(request) = cm_listener.next_request() {
                this.handle_connection_request(request);
                this.kick();
            } else if !cm_listener.retry_unbound() {
                this.kick_in(RESCAN_MS);
            }
        }
        this.update_ports();
    }
}
