// SPDX-License-Identifier: GPL-2.0

//! A node: an identity, its ports, its peers and services, and the port number on which it listens.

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
    connection::{self, Connection, ConnectionEnds},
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

/// How often to look again for the device of an address.
const RESCAN_MS: u64 = 1000;
/// How long a stopping node waits for its sessions to finish their close handshakes.
const STOP_MS: u32 = 7000;

/// What a node is made from. See the fields of [`Node`].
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

#[pin_data]
pub(crate) struct Node {
    /// The default node has none.
    pub(crate) name: Option<Name>,
    pub(crate) net: Net,
    pub(super) credentials: Credentials,
    pub(super) context: Arc<ModuleContext>,
    /// These two are its namespace's.
    pub(super) account: Arc<Account>,
    budget: NodeBudget,
    /// Empty for all.
    pub(super) addrs: KVec<Dest>,
    /// 0 for the module's.
    port: u16,
    /// None for the module's.
    poll_mode: Option<PollMode>,
    /// The port number once it listens, and until then 0.
    listening: Atomic<u32>,
    #[pin]
    cm_listener: Mutex<Option<connection::ConnectionListener>>,
    stopping: Atomic<bool>,
    #[pin]
    pub(super) ports: Mutex<LocalPorts>,
    #[pin]
    accepts: Mutex<accepts::PendingAccepts>,
    pub(super) listeners: Arc<ListenerTable>,
    #[pin]
    pub(super) peers: Mutex<Peers>,
    /// The length of `peers`, for those who wait on this node.
    session_count: Atomic<usize>,
    /// Failed dials that their sessions have been told of, and whose CM IDs are not yet destroyed.
    pub(super) unfreed_dials: Atomic<u32>,
    #[pin]
    work: Work<Self>,
}

impl Node {
    pub(super) fn new(shared: &Arc<ModuleContext>, config: NodeConfig) -> Result<Arc<Self>> {
        let NodeConfig {
            name,
            net,
            addrs,
            port,
            poll_mode,
        } = config;
        let (credentials, listeners) = (Credentials::new(&net, name)?, ListenerTable::new()?);
        let account = shared.paths.account(&net)?;
        let budget = NodeBudget {
            devices: shared.budgets.clone(),
            account: account.clone(),
        };
        Arc::pin_init(
            pin_init!(Self {
                name,
                net,
                credentials,
                context: shared.clone(),
                account,
                budget,
                addrs,
                port,
                poll_mode,
                listening: Atomic::new(0),
                cm_listener <- new_mutex!(None),
                stopping: Atomic::new(false),
                ports <- new_mutex!(LocalPorts::default()),
                accepts <- new_mutex!(accepts::PendingAccepts::default()),
                listeners,
                peers <- new_mutex!(Peers::default()),
                session_count: Atomic::new(0),
                unfreed_dials: Atomic::new(0),
                work <- new_work!(&shared.control),
            }),
            GFP_KERNEL,
        )
    }

    /// Starts to follow its ports. [`Self::stop`] must follow.
    pub(super) fn start(self: &Arc<Self>) -> Result {
        self.ports.lock().listener = Some(self.context.paths.listen_to_ports(self.clone())?);
        self.update_ports(true);
        Ok(())
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Acquire)
    }

    /// Looks at its ports if they may have changed, and tells its peers.
    fn update_ports(self: &Arc<Self>, is_first: bool) {
        // Rules that change after this bring another run, which has to find that they have.
        let has_event = self.ports.lock().take_changed();
        let rules = self.context.port_rules();
        let mut ports = self.ports.lock();
        if !(has_event || is_first || ports.is_incomplete) {
            return;
        }
        let is_settled = self.context.paths.try_settle();
        let has_changed = ports.rescan(&self.context.paths.view(), &self.net, &self.addrs, &rules);
        ports.is_incomplete |= !is_settled;
        if ports.is_incomplete {
            self.kick_in(RESCAN_MS);
        }
        drop(ports);
        if has_changed {
            self.announce();
        }
        // A port may have got a name or an address that the rules exclude.
        if has_changed && !rules.is_empty() {
            self.peers
                .lock()
                .sessions()
                .for_each(|it| it.recheck_lanes());
        }
    }

    /// Whether the rules let a lane have this end.
    pub(super) fn may_use_port(&self, end: &LocalEnd) -> Result<bool> {
        let role = self
            .context
            .port_rules()
            .role_of(&self.net, &self.context.paths.view(), end)?;
        Ok(role != PortRole::Never)
    }

    pub(crate) fn identity(&self) -> Identity {
        self.credentials.identity
    }

    /// The port number on which it listens or would, and whether it does.
    pub(crate) fn port_number(&self) -> (u16, bool) {
        (
            connection::port_or_default(self.port),
            self.listening.load(Relaxed) != 0,
        )
    }

    pub(crate) fn session_count(&self) -> usize {
        self.session_count.load(Relaxed)
    }

    /// The destination by which a client last found a session.
    pub(crate) fn last_dest_of(&self, session: &Session) -> Option<Dest> {
        self.peers.lock().last_dest_of(session)
    }

    fn announce(&self) {
        let peers = self.peers.lock();
        peers.sessions().for_each(|it| self.announce_to(it));
    }

    pub(super) fn announce_to(&self, session: &Arc<Session>) {
        // The lock also keeps an older choice from overtaking a newer one.
        let ports = self.ports.lock();
        let mut own =
            ports.announcement(session.class, &session.with(|it| it.announcement_inputs()));
        own.listens_on = self.listening.load(Relaxed) as u16;
        session.with(|proto| proto.set_own_ports(own));
    }

    pub(crate) fn find_port(&self, endpoint: &Endpoint) -> Option<LocalPort> {
        self.ports.lock().find(endpoint)
    }

    /// Tells the path service that the far end of a connection has stopped answering.
    pub(super) fn report_path_failure(&self, ends: &ConnectionEnds) {
        let paths = &self.context.paths;
        paths.report_failure(ends.device, ends.port, &ends.pair.peer.address);
    }

    /// An event about a peer, for the admin.
    pub(super) fn new_event(
        &self,
        kind: EventKind,
        peer: Identity,
        at: Gid,
        error: Option<Error>,
    ) -> Event {
        let mut event = Event::in_net(kind, self.net.id());
        event.gid = Some(at);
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

    /// What this node says as a queue is set up. See [`Hello`] for the epoch and the queue's number.
    fn hello(&self, connection: &Connection, class: Class, epoch: u32, queue: u8) -> Hello {
        Hello {
            identity: self.credentials.identity,
            versions: Versions::default(),
            features: FEATURES
                | FITS_MTU
                | (u64::from(connection.qp.invalidates_remotely()) * INVALIDATES),
            class,
            port: self.listening.load(Relaxed) as u16,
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

    /// Adds a service, and starts to listen if it is the first.
    pub(super) fn add_listener(
        self: &Arc<Self>,
        client: Arc<dyn channel::ChannelOwner>,
        config: ChannelConfig,
        factory: KBox<dyn HandlerFactory>,
    ) -> Result<Arc<Listener>> {
        let _no_io = NoIo::enter();
        let mut cm_listener = self.cm_listener.lock();
        let listener =
            self.listeners
                .add(client, config, factory, || match cm_listener.is_none() {
                    true => self.listen(&mut cm_listener),
                    false => Ok(()),
                })?;
        self.announce();
        Ok(listener)
    }

    fn listen(
        self: &Arc<Self>,
        cm_listener: &mut Option<connection::ConnectionListener>,
    ) -> Result {
        let port = connection::port_or_default(self.port);
        *cm_listener = Some(connection::ConnectionListener::new(
            &self.net,
            &self.addrs,
            port,
            self.clone(),
        )?);
        self.listening.store(port.into(), Relaxed);
        // An address may have no device yet.
        self.kick();
        Ok(())
    }

    /// Moves to the port number of the module's setting, if the node listens on another. Its lanes
    /// stay. On failure it goes on listening where it was.
    pub(super) fn update_port_number(self: &Arc<Self>) -> Result {
        let mut cm_listener = self.cm_listener.lock();
        let wanted = connection::port_or_default(self.port);
        if cm_listener.is_some() && self.listening.load(Relaxed) != u32::from(wanted) {
            self.listen(&mut cm_listener)?;
            self.announce();
        }
        Ok(())
    }

    /// Stops listening, and has each session say goodbye as soon as it has no channel.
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

    /// Follows [`Self::stop`]. A lane that takes longer to destroy holds up only the module.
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
        self.context
            .paths
            .remember_ports(self.net.id(), node, locations);
    }

    fn new_session(&self, class: Class) -> Result<Arc<Session>> {
        self.account.find_cgroup(&self.net);
        let _paying = self.account.pay();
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
        self.account
            .add(stats::PEERS_DIED, (member.event == PeerEvent::Died).into());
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
            // One at a time, so that a flood of requests cannot keep the lock from `stop`.
            if let Some(request) = cm_listener.next_request() {
                this.handle_connection_request(request);
                this.kick();
            } else if !cm_listener.retry_unbound() {
                this.kick_in(RESCAN_MS);
            }
        }
        this.update_ports(false);
    }
}
