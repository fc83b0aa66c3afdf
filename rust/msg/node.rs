// SPDX-License-Identifier: GPL-2.0

//! A node: an identity, its ports, its peers and services, and the port number on which it listens.

mod accepts;
mod attachment;
mod chores;
mod connector;
mod greeting;
mod locate;
mod setup;

use self::chores::Chores;
use super::{
    channel::{self, Acceptor},
    credentials::Credentials,
    listener::{Listener, Listeners},
    members::{Change, Member},
    peers::{Owner, Peers},
    poll_policy::PollMode,
    ports::{Port, Ports},
    roles::LocalEnd,
    session::Session,
    shared::Shared,
    transport::{self, Connection, Ends},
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
        channel::Config,
        hello::{Class, Hello, Identity, Versions, FEATURES, FITS_MTU, INVALIDATES},
        ports::Endpoint,
        roles::Role,
        Name,
    },
    rdma::{Budget, Gid},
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
const REPAIR_MS: u64 = 1000;
/// How long a stopping node waits for its sessions to finish their close handshakes.
const STOP_MS: u32 = 7000;

/// What a node is made from. See the fields of [`Node`].
pub(crate) struct NodePlan {
    pub(crate) name: Option<Name>,
    pub(crate) net: Net,
    pub(crate) addrs: KVec<Dest>,
    pub(crate) port: u16,
    pub(crate) poll_mode: Option<PollMode>,
}

impl NodePlan {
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
    pub(super) shared: Arc<Shared>,
    /// These two are its namespace's.
    pub(super) account: Arc<Account>,
    budget: Budget,
    /// Empty for all.
    pub(super) addrs: KVec<Dest>,
    /// 0 for the module's.
    port: u16,
    /// None for the module's.
    poll_mode: Option<PollMode>,
    /// The port number once it listens, and until then 0.
    listening: Atomic<u32>,
    #[pin]
    cm_listener: Mutex<Option<transport::Listener>>,
    stopping: Atomic<bool>,
    #[pin]
    pub(super) ports: Mutex<Ports>,
    #[pin]
    accepts: Mutex<accepts::PendingAccepts>,
    pub(super) listeners: Arc<Listeners>,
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
    pub(super) fn new(shared: &Arc<Shared>, plan: NodePlan) -> Result<Arc<Self>> {
        let NodePlan {
            name,
            net,
            addrs,
            port,
            poll_mode,
        } = plan;
        let (credentials, listeners) = (Credentials::new(&net, name)?, Listeners::new()?);
        let account = shared.paths.account(&net)?;
        let budget = Budget {
            all: shared.budgets.clone(),
            account: account.clone(),
        };
        Arc::pin_init(
            pin_init!(Self {
                name,
                net,
                credentials,
                shared: shared.clone(),
                account,
                budget,
                addrs,
                port,
                poll_mode,
                listening: Atomic::new(0),
                cm_listener <- new_mutex!(None),
                stopping: Atomic::new(false),
                ports <- new_mutex!(Ports::default()),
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
        self.ports.lock().changes = Some(self.shared.paths.listen_to_ports(self.clone())?);
        self.follow_ports(true);
        Ok(())
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Acquire)
    }

    /// Looks at its ports if they may have changed, and tells its peers.
    fn follow_ports(self: &Arc<Self>, is_first: bool) {
        // Rules that change after this bring another run, which has to find that they have.
        let has_news = self.ports.lock().have_changed();
        let rules = self.shared.port_rules();
        let mut ports = self.ports.lock();
        if !(has_news || is_first || ports.is_incomplete) {
            return;
        }
        let is_settled = self.shared.paths.try_settle();
        let has_changed = ports.renew(&self.shared.paths.view(), &self.net, &self.addrs, &rules);
        ports.is_incomplete |= !is_settled;
        if ports.is_incomplete {
            self.kick_in(REPAIR_MS);
        }
        drop(ports);
        if has_changed {
            self.announce();
        }
        // A port may have got a name or an address that the rules exclude.
        if has_changed && !rules.is_empty() {
            self.peers.lock().sessions().for_each(|it| it.alert_lanes());
        }
    }

    /// Whether the rules let a lane have this end.
    pub(super) fn may_use(&self, end: &LocalEnd) -> Result<bool> {
        let role = self
            .shared
            .port_rules()
            .role_of(&self.net, &self.shared.paths.view(), end)?;
        Ok(role != Role::Never)
    }

    pub(crate) fn identity(&self) -> Identity {
        self.credentials.identity
    }

    /// The port number on which it listens or would, and whether it does.
    pub(crate) fn port_number(&self) -> (u16, bool) {
        (
            transport::port_or_default(self.port),
            self.listening.load(Relaxed) != 0,
        )
    }

    pub(crate) fn session_count(&self) -> usize {
        self.session_count.load(Relaxed)
    }

    /// The destination by which a client last found a session.
    pub(crate) fn dialled(&self, session: &Session) -> Option<Dest> {
        self.peers.lock().dialled(session)
    }

    fn announce(&self) {
        let peers = self.peers.lock();
        peers.sessions().for_each(|it| self.announce_to(it));
    }

    pub(super) fn announce_to(&self, session: &Arc<Session>) {
        // The lock also keeps an older choice from overtaking a newer one.
        let ports = self.ports.lock();
        let mut own = ports.announcement(session.class, &session.with(|it| it.grounds()));
        own.listens_on = self.listening.load(Relaxed) as u16;
        session.with(|machine| machine.announce(own));
    }

    pub(crate) fn port(&self, endpoint: &Endpoint) -> Option<Port> {
        self.ports.lock().find(endpoint)
    }

    /// Tells the path service that the far end of a connection has stopped answering.
    pub(super) fn path_failed(&self, ends: &Ends) {
        let paths = &self.shared.paths;
        paths.report_failure(ends.device, ends.port, &ends.pair.peer.address);
    }

    /// An event about a peer, for the admin.
    pub(super) fn event(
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
        self.shared.events.publish(event, &self.account);
    }

    pub(super) fn is(&self, name: Option<Name>, net: &Net) -> bool {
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
        client: Arc<dyn channel::Owner>,
        config: Config,
        acceptor: KBox<dyn Acceptor>,
    ) -> Result<Arc<Listener>> {
        let _no_io = NoIo::enter();
        let mut cm_listener = self.cm_listener.lock();
        let listener =
            self.listeners
                .add(client, config, acceptor, || match cm_listener.is_none() {
                    true => self.listen(&mut cm_listener),
                    false => Ok(()),
                })?;
        self.announce();
        Ok(listener)
    }

    fn listen(self: &Arc<Self>, cm_listener: &mut Option<transport::Listener>) -> Result {
        let port = transport::port_or_default(self.port);
        *cm_listener = Some(transport::Listener::new(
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
    pub(super) fn follow_port_number(self: &Arc<Self>) -> Result {
        let mut cm_listener = self.cm_listener.lock();
        let wanted = transport::port_or_default(self.port);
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
        self.ports.lock().changes = None;
        for connector in self.accepts.lock().connectors() {
            connector.as_arc_borrow().wake();
        }
        self.peers.lock().sessions().for_each(Session::leave);
    }

    /// Follows [`Self::stop`]. A lane that takes longer to destroy holds up only the module.
    pub(super) fn wait_for_sessions(&self) {
        if !wait::at_most(self, STOP_MS, || self.session_count.load(Acquire) == 0) {
            self.peers.lock().sessions().for_each(Session::end);
        }
    }
}

impl Owner for Arc<Node> {
    fn identity(&self) -> Identity {
        self.credentials.identity
    }

    fn account(&self) -> &Account {
        &self.account
    }

    fn remember_ports(&self, node: u64, places: &[PeerLocation]) {
        self.shared
            .paths
            .remember_ports(self.net.id(), node, places);
    }

    fn new_session(&self, class: Class) -> Result<Arc<Session>> {
        self.account.find_cgroup(&self.net);
        let _paying = self.account.pay();
        let session = Session::new(&self.shared.clock, &self.account, class, self.poll_mode)?;
        session.open(Chores::new(self, &session)?)?;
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

    fn report(&self, member: &Member) {
        let kind = match member.change {
            Change::Joined => EventKind::PeerJoined,
            Change::Left => EventKind::PeerLeft,
            Change::Died => EventKind::PeerDied,
            Change::Restarted => EventKind::PeerRestarted,
            Change::Returned => EventKind::PeerReturned,
        };
        self.account
            .add(stats::PEERS_DIED, (member.change == Change::Died).into());
        self.publish(self.event(kind, member.identity, member.address, None));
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
            if let Some(request) = cm_listener.next() {
                this.admit(request);
                this.kick();
            } else if !cm_listener.repair() {
                this.kick_in(REPAIR_MS);
            }
        }
        this.follow_ports(false);
    }
}
