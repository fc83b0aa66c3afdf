// SPDX-License-Identifier: GPL-2.0

//! The work item that sets one connection up.
//!
//! It may wait for the CM or for memory, and so may freeing a connection. When memory is short a
//! workqueue has only its rescuer thread. So each of the two has a workqueue of its own, where it
//! cannot stop the queues that are to write that memory out.

use super::{
    setup::{DialRequest, QueueSetup},
    Node,
};
use crate::{
    msg::connection::{ConnectionRequest, ConnectionWaker},
    os::{
        task::NoIo,
        work::{new_work, Disposal, Kick, Task, Work},
    },
    proto::msg::{hello::Terms, Error as ProtoError},
    rdma::Waker,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// Until it is done, the session that dials or the node that accepts keeps it alive.
#[pin_data]
pub(super) struct Connector {
    /// Only the work item takes this, once it has started.
    #[pin]
    setup: Mutex<Option<KBox<QueueSetup>>>,
    teardown: Arc<Disposal<FailedSetup>>,
    #[pin]
    work: Work<Self>,
}

/// A connection that could not be made. Dropping it may wait for the CM.
struct FailedSetup {
    setup: KBox<QueueSetup>,
    connector: Waker,
    why: ProtoError,
}

impl Drop for FailedSetup {
    fn drop(&mut self) {
        self.setup.free(&self.connector, self.why);
    }
}

/// Start it without the lock of the node's peers, which a connector takes under its own.
#[must_use]
pub(super) struct PreparedConnector {
    connector: Arc<Connector>,
    setup: KBox<QueueSetup>,
}

impl Connector {
    pub(super) fn prepare(node: &Arc<Node>) -> Result<PreparedConnector> {
        let setup = KBox::new(
            QueueSetup::new(node.clone(), ConnectionWaker::new()?),
            GFP_KERNEL,
        )?;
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

    pub(super) fn dial(mut self, dial_request: DialRequest) {
        self.setup.dial(dial_request);
        self.start();
    }

    pub(super) fn accept(mut self, request: ConnectionRequest, terms: Terms) {
        self.setup.accept(request, terms);
        self.start();
    }

    fn start(self) {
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
        let (_no_io, connector): (_, Waker) = (NoIo::enter(), this.clone());
        let mut slot = this.setup.lock();
        let Some(mut setup) = slot.take() else {
            return;
        };
        let account = setup.account().clone();
        let _paying = account.pay();
        match setup.advance(&connector) {
            Ok(Some(wait_ms)) => {
                *slot = Some(setup);
                return this.kick_in(wait_ms);
            }
            Ok(None) => {}
            Err(why) => {
                let why = setup.fail(&connector, why);
                this.teardown.take(FailedSetup {
                    setup,
                    connector,
                    why,
                });
            }
        }
        this.work.stop();
    }
}
