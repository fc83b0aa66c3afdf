// SPDX-License-Identifier: GPL-2.0

//! The message service: it gives [`crate::proto::msg`] its locks, work items, memory and devices.
//!
//! Each module imports only those below it in this table, and knows the others by traits.
//!
//! | module | object | its work item | on workqueue |
//! |---|---|---|---|
//! | [`client`] | [`Client`], [`PeerWatch`] | runs a watch's callback | one of the client's [`workqueues`] |
//! | [`node`] | [`Node`] | takes connection requests, and rescans its ports | control |
//! | | `SessionWorker` | dials for a session, and makes the channels that its peer asks for | control |
//! | | `Connector` | sets one queue up | connecting |
//! | | `Locator` | waits for the path that decides a new channel's session | control |
//! | [`context`], [`peers`], [`members`], [`ports`], [`listener`] | a node's parts | | |
//! | [`session`] | [`Session`] | serves the channels in its inbox, and runs timers between ticks | clock |
//! | | `Ticker` | gives all sessions their ticks | clock |
//! | [`queue`] | `Queue` | polls, calls the session, and destroys the queue pair | queues |
//! | | `MrRefill`, `Disposal` | make its MRs, and free what is left of it | refill, teardown |
//! | [`channel`] | [`Channel`] | runs the callbacks that may sleep | one of the client's [`workqueues`] |
//! | [`connection`], [`workqueues`], [`policy`], [`credentials`], [`info`], [`error`] | | | |
//! | [`poll_policy`], [`port_rules`] | | | |
//!
//! Locks nest in this order. Mutexes: the service's, a node's CM listener, a connector's or a
//! queue's `worker`, a node's peers, its ports or the policy, a session's. Spinlocks: a queue's
//! `receiving`, its `sending`, a channel's, an inbox's. A message takes only the first three
//! spinlocks.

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
    client::{Client, PeerWatch, WatchHandler},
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

/// A session, and the node that has it.
pub(crate) type NodeSession = (Arc<Node>, Arc<Session>);

/// The node that a client uses.
pub(crate) enum NodeChoice {
    /// The default node of a namespace, which runs while it has clients.
    DefaultOf(Net),
    /// One from [`MessageService::create_node`].
    Node(Arc<Node>),
}

/// The message service. Dropping it waits for the last lane to be destroyed.
#[pin_data]
pub(crate) struct MessageService {
    #[pin]
    nodes: Mutex<KVec<Arc<Node>>>,
    /// Taken under `nodes`.
    #[pin]
    clients: Mutex<KVec<Arc<Client>>>,
    context: Arc<ModuleContext>,
    _workqueue_owners: WorkqueueOwners,
}

impl MessageService {
    pub(crate) fn new(
        paths: &Arc<path::Service>,
        events: &Arc<EventLog>,
        requires_key: bool,
        rules: PortRules,
    ) -> Result<Arc<Self>> {
        let room = UniqueArc::new_uninit(GFP_KERNEL)?;
        let (owners, shared) =
            ModuleContext::new(paths, events, Policy::new(requires_key, rules)?)?;
        let this = room.pin_init_with(pin_init!(Self {
            nodes <- new_mutex!(KVec::new()),
            clients <- new_mutex!(KVec::new()),
            context: shared,
            _workqueue_owners: owners,
        }))?;
        Ok(this.into())
    }

    /// Starts a node beside the default one of its namespace.
    pub(crate) fn create_node(&self, config: NodeConfig) -> Result<Arc<Node>> {
        let _no_io = NoIo::enter();
        let mut nodes = self.nodes.lock();
        if nodes
            .iter()
            .any(|node| node.has_name_in(config.name, &config.net))
        {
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

    fn stop_if(&self, node: &Arc<Node>, condition: impl FnOnce() -> bool) {
        let mut nodes = self.nodes.lock();
        if condition() {
            nodes.retain(|other| !Arc::ptr_eq(other, node));
            // Under the lock, so that its successor finds the port number free.
            node.stop();
            drop(nodes);
            node.wait_for_sessions();
        }
    }

    pub(crate) fn register(
        &self,
        name: Name,
        home: NodeChoice,
        poll_hint: PollMode,
    ) -> Result<Arc<Client>> {
        let _no_io = NoIo::enter();
        let mut nodes = self.nodes.lock();
        let add_client = |node: Arc<Node>| -> Result<Arc<Client>> {
            let client = Client::new(name, node, poll_hint)?;
            self.clients.lock().push(client.clone(), GFP_KERNEL)?;
            Ok(client)
        };
        let net = match home {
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

    /// Ends a client's listeners and channels, and waits for their callbacks. Not from a callback.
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
        snapshot(self.clients.lock().iter())
    }

    pub(crate) fn policy(&self) -> MutexGuard<'_, Policy> {
        self.context.policy.lock()
    }

    /// Changes who is admitted or which ports are used, and ends the lanes that no longer may be.
    pub(crate) fn change_policy(&self, change: impl FnOnce(&mut Policy) -> Result) -> Result {
        let _no_io = NoIo::enter();
        change(&mut self.policy())?;
        self.context.paths.notify_port_listeners();
        for node in self.nodes.lock().iter() {
            node.peers
                .lock()
                .sessions()
                .for_each(|it| it.recheck_lanes());
        }
        Ok(())
    }

    /// Follows a change of the `port` setting. After an error, restore that and call this again.
    pub(crate) fn on_port_setting_changed(&self) -> Result {
        let _no_io = NoIo::enter();
        self.nodes
            .lock()
            .iter()
            .try_for_each(Node::update_port_number)
    }

    /// The addresses that a node has, or with none that the default node of `net` would have.
    pub(crate) fn ports_of(&self, net: &Net, node: Option<&Node>) -> Result<KVec<LocalPort>> {
        let (rules, addrs) = (
            self.context.port_rules(),
            node.map_or(&[][..], |it| &it.addrs),
        );
        ports::scan_ports(&self.context.paths.settled_view(), net, addrs, &rules)
    }

    /// The nodes that run, oldest first.
    pub(crate) fn nodes(&self) -> Result<KVec<Arc<Node>>> {
        snapshot(self.nodes.lock().iter())
    }
}

/// Copies references from under a mutex that reconnecting may need.
fn snapshot<'a, T: 'a>(all: impl ExactSizeIterator<Item = &'a Arc<T>>) -> Result<KVec<Arc<T>>> {
    let _no_io = NoIo::enter();
    let mut copy = KVec::with_capacity(all.len(), GFP_KERNEL)?;
    for one in all {
        copy.push(one.clone(), GFP_KERNEL)?;
    }
    Ok(copy)
}
