// SPDX-License-Identifier: GPL-2.0

//! The message service: runs the protocol of [`crate::proto::msg`] in the kernel, and gives it
//! locks, work items, memory and devices.
//!
//! # Modules and work items
//!
//! A module imports nothing from a higher row of this table, which `scripts/layers` checks. Calls
//! upwards go through traits. The workqueues' names start with `ferry_`.
//!
//! | module | work item | workqueue | what the work item does |
//! |---|---|---|---|
//! | [`client`] | [`PeerWatch`] | callbacks | runs a watch's callback |
//! | | [`ServiceWatch`] | callbacks | opens a watch's channels, and runs its callback |
//! | [`node`] | [`Node`] | control | takes connection requests, and rescans the ports |
//! | | `SessionWorker` | control | starts a session's dials, and makes the channels it accepts |
//! | | `Locator` | control | waits for the path that decides a new channel's session |
//! | | `Connector` | connecting | sets up one connection |
//! | | `Disposal` | teardown | frees a connection whose setup failed |
//! | [`context`], [`peers`], [`members`], [`ports`], [`listener`] | | | |
//! | [`session`] | [`Session`] | clock | serves its inbox, and runs timers between ticks |
//! | | `Ticker` | clock | gives all sessions their ticks |
//! | [`queue`] | `Queue` | queues | polls, calls the session, and destroys the queue pair |
//! | | `MrRefill` | refill | makes and frees a queue's MRs |
//! | | `Disposal` | teardown | frees what is left of a destroyed queue pair |
//! | [`channel`] | [`Channel`] | callbacks | runs the callbacks that may sleep, and the timeouts |
//! | [`connection`], [`workqueues`], [`policy`], [`credentials`], [`info`], [`error`] | | | |
//! | [`poll_policy`], [`port_rules`] | | | |
//!
//! # Lock order
//!
//! A thread that holds a lock may take only locks that are later in these lists. Locks in one entry
//! are never nested, and nor are two instances of one lock. The mutexes come first:
//!
//! 1. `MessageService::nodes`, `ServiceWatch::state`
//! 2. `MessageService::clients`, `Node::cm_listener`, `Client::closed_totals`,
//!    `ClientWorkqueues::shares`, `Locator::handle`
//! 3. `ListenerTable::list`, `Connector::setup`, `WorkqueuePool::workqueues`
//! 4. `Node::peers`, `Node::accepts`, `Queue::worker`
//! 5. `Node::ports`, `ModuleContext::policy`, `PeerWatch::cursor`
//! 6. `Session::state`
//!
//! The spinlocks follow:
//!
//! 7. `Queue::receiving`, with softirqs off
//! 8. `Queue::sending`, with interrupts off
//! 9. `Channel::state`, with interrupts off
//! 10. With interrupts off: `SessionInbox::stack`, `SessionInfo::peer`, `SessionInfo::reached`,
//!     `ConnectionWaker::owner`. In process context only: `Client::owned`, `AcceptQuota::state`,
//!     `WorkqueuePool::work_ids`, `Ticker::sessions`.
//!
//! `Documentation/internals.rst` says which of these a message takes. A client's callback runs with
//! no lock held, except that an atomic channel's callback may run under `Queue::worker` and
//! `Queue::receiving`.

mod channel;
mod client;
mod connection;
mod context;
mod credentials;
mod error;
mod info;
mod listener;
mod members;
mod node;
mod peers;
mod policy;
mod poll_policy;
mod port_rules;
mod ports;
mod queue;
mod session;
mod workqueues;

use self::context::{ModuleContext, WorkqueueOwners};
pub(crate) use self::{
    channel::{Buffer, Channel, ChannelHandler, HandlerFactory, Op},
    client::{Client, PeerWatch, ServiceHandler, ServiceWatch, WatchHandler},
    connection::{transport_of, PeerTarget},
    credentials::node_id,
    error::excluded_error,
    info::PeerInfo,
    listener::Listener,
    members::{Member, PeerEvent},
    node::{Node, NodeConfig},
    policy::Policy,
    poll_policy::PollMode,
    port_rules::PortRules,
    ports::LocalPort,
    session::Session,
};
pub(crate) use crate::proto::msg::{
    channel::{ChannelConfig, IncomingMessage, OpAction, OpResult},
    Name, Outcome,
};

use crate::{
    events::EventLog,
    os::{net::Net, task::NoIo},
    path,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex, MutexGuard, UniqueArc},
};

/// A session, with the node that it belongs to.
pub(crate) type NodeSession = (Arc<Node>, Arc<Session>);

/// The node that a client uses.
pub(crate) enum NodeChoice {
    /// The default node of a namespace, which runs while it has clients.
    DefaultOf(Net),
    /// A node from [`MessageService::create_node`].
    Node(Arc<Node>),
}

/// The message service. The module has one, whose methods are all for process context.
///
/// Dropping the service waits for the last lane to be destroyed.
#[pin_data]
pub(crate) struct MessageService {
    /// The running nodes of all namespaces. A node is started and stopped under this lock.
    #[pin]
    nodes: Mutex<KVec<Arc<Node>>>,
    /// The clients of all nodes. A change to the list also needs `nodes`.
    #[pin]
    clients: Mutex<KVec<Arc<Client>>>,
    context: Arc<ModuleContext>,
    /// Declared after `context`, since its drop waits for the workqueue handles in `context`.
    _workqueue_owners: WorkqueueOwners,
}

impl MessageService {
    pub(crate) fn new(
        paths: &Arc<path::Service>,
        events: &Arc<EventLog>,
        requires_key: bool,
        rules: PortRules,
    ) -> Result<Arc<Self>> {
        let uninit = UniqueArc::new_uninit(GFP_KERNEL)?;
        let policy = Policy::new(requires_key, rules)?;
        let (owners, context) = ModuleContext::new(paths, events, policy)?;
        let this = uninit.pin_init_with(pin_init!(Self {
            nodes <- new_mutex!(KVec::new()),
            clients <- new_mutex!(KVec::new()),
            context,
            _workqueue_owners: owners,
        }))?;
        Ok(this.into())
    }

    /// Starts a named node, which runs beside the default node of its namespace.
    pub(crate) fn create_node(&self, config: NodeConfig) -> Result<Arc<Node>> {
        let _no_io = NoIo::enter();
        let mut nodes = self.nodes.lock();
        let has_same_name = |node: &Arc<Node>| node.has_name_in(config.name, &config.net);
        if nodes.iter().any(has_same_name) {
            return Err(EEXIST);
        }
        nodes.reserve(1, GFP_KERNEL)?;
        let node = Node::new(&self.context, config)?;
        node.start()?;
        nodes.push(node.clone(), GFP_KERNEL)?;
        Ok(node)
    }

    /// Stops a node from [`Self::create_node`].
    pub(crate) fn destroy_node(&self, node: &Arc<Node>) {
        self.stop_if(node, || true);
    }

    /// Stops `node` and waits for its sessions, if `condition` holds under the `nodes` lock.
    fn stop_if(&self, node: &Arc<Node>, condition: impl FnOnce() -> bool) {
        let mut nodes = self.nodes.lock();
        if condition() {
            nodes.retain(|other| !Arc::ptr_eq(other, node));
            // Under the lock, so that the next node to start finds the port number free.
            node.stop();
            drop(nodes);
            node.wait_for_sessions();
        }
    }

    /// Registers a client, and starts its node if that is a default node which is not running.
    pub(crate) fn register(
        &self,
        name: Name,
        choice: NodeChoice,
        poll_hint: PollMode,
    ) -> Result<Arc<Client>> {
        let _no_io = NoIo::enter();
        let mut nodes = self.nodes.lock();
        let add_client = |node: Arc<Node>| -> Result<Arc<Client>> {
            let client = Client::new(name, node, poll_hint)?;
            self.clients.lock().push(client.clone(), GFP_KERNEL)?;
            Ok(client)
        };
        let net = match choice {
            NodeChoice::Node(node) => return add_client(node),
            NodeChoice::DefaultOf(net) => net,
        };
        if let Some(node) = nodes.iter().find(|node| node.has_name_in(None, &net)) {
            return add_client(node.clone());
        }
        nodes.reserve(1, GFP_KERNEL)?;
        let node = Node::new(&self.context, NodeConfig::default_of(net))?;
        node.start()?;
        let client = add_client(node.clone()).inspect_err(|_| node.stop())?;
        nodes.push(node, GFP_KERNEL)?;
        Ok(client)
    }

    /// Ends a client's listeners, channels and watches, and waits for their callbacks, so a
    /// callback must not call this. A default node stops with its last client.
    pub(crate) fn unregister(&self, client: &Arc<Client>) {
        client.stop();
        let node = &client.node;
        self.stop_if(node, || {
            let mut clients = self.clients.lock();
            clients.retain(|other| !Arc::ptr_eq(other, client));
            node.name.is_none() && !clients.iter().any(|other| Arc::ptr_eq(&other.node, node))
        });
    }

    /// The clients of all nodes, oldest first.
    pub(crate) fn clients(&self) -> Result<KVec<Arc<Client>>> {
        snapshot(&self.clients.lock())
    }

    pub(crate) fn policy(&self) -> MutexGuard<'_, Policy> {
        self.context.policy.lock()
    }

    /// Changes who is admitted or which ports are used, and ends the lanes that this forbids.
    pub(crate) fn change_policy(&self, change: impl FnOnce(&mut Policy) -> Result) -> Result {
        let _no_io = NoIo::enter();
        change(&mut self.policy())?;
        self.context.paths.notify_port_listeners();
        for node in self.nodes.lock().iter() {
            let peers = node.peers.lock();
            peers.sessions().for_each(|session| session.recheck_lanes());
        }
        Ok(())
    }

    /// Moves the listeners after the `port` setting has changed. If this fails, restore the setting
    /// and call it again.
    pub(crate) fn on_port_setting_changed(&self) -> Result {
        let _no_io = NoIo::enter();
        let nodes = self.nodes.lock();
        nodes.iter().try_for_each(Node::update_port_number)
    }

    /// The ports of `node`. With no node, the ports that the default node of `net` would have.
    pub(crate) fn ports_of(&self, net: &Net, node: Option<&Node>) -> Result<KVec<LocalPort>> {
        let rules = self.context.port_rules();
        let addrs = node.map_or(&[][..], |node| &node.addrs);
        ports::scan_ports(&self.context.paths.settled_view(), net, addrs, &rules)
    }

    /// The running nodes, oldest first.
    pub(crate) fn nodes(&self) -> Result<KVec<Arc<Node>>> {
        snapshot(&self.nodes.lock())
    }
}

/// Copies a list whose mutex the caller holds. The allocation starts no I/O, because that I/O might
/// wait for a client which needs the mutex to reconnect.
fn snapshot<T>(list: &[Arc<T>]) -> Result<KVec<Arc<T>>> {
    let _no_io = NoIo::enter();
    let mut copy = KVec::new();
    copy.extend_from_slice(list, GFP_KERNEL)?;
    Ok(copy)
}
