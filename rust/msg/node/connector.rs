// SPDX-License-Identifier: GPL-2.0

//! The work item that drives a [`QueueSetup`].
//!
//! Setting a connection up may wait for the CM or for memory, and so may freeing it. When memory is
//! short, a workqueue has only its rescuer thread. So setup runs on the connecting workqueue and
//! freeing on the teardown workqueue, where neither can stall the queues that write memory out.

use super::{setup::QueueSetup, Node};
use crate::{
    msg::connection::ConnectionWaker,
    os::{
        task::NoIo,
        work::{new_work, Disposal, Kick, Task, Work},
    },
    proto::msg::Error as ProtoError,
    rdma::Waker,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// There is one for each connection that is being set up. The session that dials, or the node that
/// accepts, keeps the connector alive until the setup ends.
#[pin_data]
pub(super) struct Connector {
    /// After the start, only the work item takes this lock.
    #[pin]
    setup: Mutex<Option<KBox<QueueSetup>>>,
    /// Allocated in advance, so that a failure needs no memory.
    teardown: Arc<Disposal<FailedSetup>>,
    #[pin]
    work: Work<Self>,
}

/// A connection that could not be made. Dropping it may wait for the CM.
struct FailedSetup {
    setup: KBox<QueueSetup>,
    connector: Waker,
    error: ProtoError,
}

impl Drop for FailedSetup {
    fn drop(&mut self) {
        self.setup.free(&self.connector, self.error);
    }
}

/// A connector that has not started. Call [`QueueSetup::dial`] or [`QueueSetup::accept`] on its
/// `setup`, and then [`Self::start`].
#[must_use]
pub(super) struct PreparedConnector {
    connector: Arc<Connector>,
    pub(super) setup: KBox<QueueSetup>,
}

impl Connector {
    pub(super) fn prepare(node: &Arc<Node>) -> Result<PreparedConnector> {
        let waker = ConnectionWaker::new()?;
        let setup = KBox::new(QueueSetup::new(node.clone(), waker), GFP_KERNEL)?;
        let teardown = Disposal::new(&node.context.queues.teardown)?;
        let init = pin_init!(Self {
            setup <- new_mutex!(None),
            teardown,
            work <- new_work!(&node.context.connecting),
        });
        let connector = Arc::pin_init(init, GFP_KERNEL)?;
        Ok(PreparedConnector { connector, setup })
    }
}

impl PreparedConnector {
    pub(super) fn waker(&self) -> Waker {
        self.connector.clone()
    }

    /// Call without the node's `peers` lock, which nests inside the connector's lock.
    pub(super) fn start(self) {
        self.setup.waker.set_owner(Some(self.waker()));
        *self.connector.setup.lock() = Some(self.setup);
        self.connector.kick();
    }
}

impl Task for Connector {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let connector: Waker = this.clone();
        let mut slot = this.setup.lock();
        let Some(mut setup) = slot.take() else {
            return;
        };
        let account = setup.node.account.clone();
        let _charging = account.charge_allocations();
        match setup.advance(&connector) {
            Ok(Some(wait_ms)) => {
                *slot = Some(setup);
                return this.kick_in(wait_ms);
            }
            Ok(None) => {}
            Err(error) => {
                let error = setup.fail(&connector, error);
                this.teardown.take(FailedSetup {
                    setup,
                    connector,
                    error,
                });
            }
        }
        this.work.stop();
    }
}
