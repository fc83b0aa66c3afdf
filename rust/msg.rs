// SPDX-License-Identifier: GPL-2.0

//! The message service: it gives [`crate::proto::msg`] its locks, work items, memory and wires.
//!
//! | object | its work item | on queue |
//! |---|---|---|
//! | [`Node`] | takes requests for lanes, and follows its ports | control |
//! | [`Session`] | keeps time | clock |
//! | `Chores` | dials for a session, and makes the channels that its peer asks for | control |
//! | `Connector` | sets one lane up | connecting |
//! | `Link` | moves the lane's frames and bulk data, and destroys its queue pair | lanes |
//! | `Teardown` | frees the rest of the lane | teardown |
//! | [`Channel`], [`Watch`] | runs its client's callbacks | one of its client's [`workers`] |
//!
//! The queues of lanes and callbacks are per CPU, so a frame goes from its completion through a
//! callback to the answer in one thread, and a callback that sleeps makes way for the rest.
//!
//! Locks nest in this order: the service's, a node's CM listener, a connector's, a link's, a node's peers, its ports or
//! the policy, a session's, a channel's. The last two are spinlocks, under which no last reference
//! to anything is dropped.

mod channel;
mod client;
mod credentials;
mod handler;
mod host;
mod lane;
mod link;
mod listener;
mod members;
mod node;
mod peers;
mod policy;
mod ports;
mod session;
mod watch;
mod wire;
mod workers;

pub(crate) use self::{
    channel::Channel,
    client::Client,
    handler::{Acceptor, Handler},
    host::Op,
    listener::Listener,
    members::{Change, Member},
    node::{Node, NodePlan},
    policy::Policy,
    session::{Peer, Session},
    watch::{Observer, Watch},
    wire::{wire_of, Target},
};
pub(crate) use crate::proto::msg::{
    channel::{Action, Completion, Config, Incoming},
    Name, Outcome,
};

use crate::{
    os::{
        net::Net,
        task::NoIo,
        work::{self, Queue, QueueOwner},
    },
    path,
    proto::msg::polling::Mode,
};
use kernel::{
    new_mutex, new_spinlock,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex, MutexGuard, SpinLock,
    },
};

/// What every node needs of the module.
#[pin_data]
struct Shared {
    paths: Arc<path::Service>,
    control: Queue,
    clock: Queue,
    connecting: Queue,
    teardown: Queue,
    lanes: Queue,
    callbacks: Arc<workers::Pool>,
    #[pin]
    policy: Mutex<Policy>,
    /// The work items of all channels and watches, by which a callback is told from other callers.
    #[pin]
    callers: SpinLock<RBTree<usize, ()>>,
}

impl Shared {
    fn add_caller(&self, work: usize) -> Result {
        let caller = RBTreeNode::new(work, (), GFP_KERNEL)?;
        self.callers.lock().insert(caller);
        Ok(())
    }

    fn remove_caller(&self, work: usize) {
        self.callers.lock().remove(&work);
    }

    fn is_in_callback(&self) -> bool {
        self.callers.lock().get(&work::current_id()).is_some()
    }
}

/// The node that a client uses.
pub(crate) enum Home {
    /// The default node of a namespace, which runs while it has clients.
    Net(Net),
    /// One from [`Service::create_node`].
    Node(Arc<Node>),
}

/// The message service. Dropping it waits for the last lane to be destroyed.
#[pin_data]
pub(crate) struct Service {
    #[pin]
    nodes: Mutex<KVec<Arc<Node>>>,
    shared: Arc<Shared>,
    _queues: [QueueOwner; 5],
    _callbacks: workers::PoolOwner,
}

impl Service {
    pub(crate) fn new(paths: &Arc<path::Service>, requires_key: bool) -> Result<Arc<Self>> {
        let policy = Policy::new(requires_key)?;
        let (control_owner, control) = Queue::unbound(c"ferry_control")?;
        let (clock_owner, clock) = Queue::unbound(c"ferry_clock")?;
        let (connecting_owner, connecting) = Queue::unbound(c"ferry_connecting")?;
        let (teardown_owner, teardown) = Queue::unbound(c"ferry_teardown")?;
        let (lanes_owner, lanes) = Queue::urgent(c"ferry_lanes")?;
        let (callbacks_owner, callbacks) = workers::Pool::new()?;
        // On failure the handles must go before their owners, which wait for them.
        let owners = [
            control_owner,
            clock_owner,
            connecting_owner,
            teardown_owner,
            lanes_owner,
        ];
        let shared = pin_init!(Shared {
            paths: paths.clone(),
            control,
            clock,
            connecting,
            teardown,
            lanes,
            callbacks,
            policy <- new_mutex!(policy),
            callers <- new_spinlock!(RBTree::new()),
        });
        let shared = Arc::pin_init(shared, GFP_KERNEL)?;
        let room = kernel::sync::UniqueArc::new_uninit(GFP_KERNEL)?;
        let this = room.pin_init_with(pin_init!(Self {
            nodes <- new_mutex!(KVec::new()),
            shared,
            _queues: owners,
            _callbacks: callbacks_owner,
        }))?;
        Ok(this.into())
    }

    /// Starts a node beside the default one of its namespace.
    pub(crate) fn create_node(&self, plan: NodePlan) -> Result<Arc<Node>> {
        let _no_io = NoIo::enter();
        let mut nodes = self.nodes.lock();
        if nodes.iter().any(|node| node.is(plan.name, &plan.net)) {
            return Err(EEXIST);
        }
        nodes.reserve(1, GFP_KERNEL)?;
        let node = Node::new(&self.shared, plan)?;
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

    pub(crate) fn register(&self, name: Name, home: Home, poll_hint: Mode) -> Result<Arc<Client>> {
        let _no_io = NoIo::enter();
        let mut nodes = self.nodes.lock();
        let net = match home {
            Home::Node(node) => return Client::new(name, node, poll_hint),
            Home::Net(net) => net,
        };
        if let Some(node) = nodes.iter().find(|node| node.is(None, &net)) {
            return Client::new(name, node.clone(), poll_hint);
        }
        nodes.reserve(1, GFP_KERNEL)?;
        let node = Node::new(&self.shared, NodePlan::default_of(net))?;
        node.start()?;
        let client = Client::new(name, node.clone(), poll_hint).inspect_err(|_| node.stop())?;
        nodes.push(node, GFP_KERNEL)?;
        Ok(client)
    }

    /// Ends a client's listeners and channels, and waits for their callbacks. Not from a callback.
    pub(crate) fn unregister(&self, client: &Arc<Client>) {
        client.stop();
        let node = &client.node;
        self.stop_if(node, || node.remove_client(client) && node.name.is_none());
    }

    pub(crate) fn policy(&self) -> MutexGuard<'_, Policy> {
        self.shared.policy.lock()
    }

    /// Changes who is admitted, and ends the lanes of those who no longer are.
    pub(crate) fn change_policy(&self, change: impl FnOnce(&mut Policy) -> Result) -> Result {
        let _no_io = NoIo::enter();
        change(&mut self.policy())?;
        for node in self.nodes.lock().iter() {
            node.peers.lock().sessions().for_each(|it| it.alert_lanes());
        }
        Ok(())
    }

    /// Follows a change of the `port` setting. After an error, restore that and call this again.
    pub(crate) fn port_changed(&self) -> Result {
        let _no_io = NoIo::enter();
        self.nodes
            .lock()
            .iter()
            .try_for_each(Node::follow_port_number)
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

/// A number that is never 0 and never given twice: for a session, a channel or a region.
fn serial() -> u64 {
    static LAST: Atomic<u64> = Atomic::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}
