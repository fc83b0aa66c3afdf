// SPDX-License-Identifier: GPL-2.0

//! The work item that sets one connection up.
//!
//! It may wait for the CM or for memory, and so may freeing a connection. When memory is short a
//! workqueue has only its rescuer thread. So each of the two has a workqueue of its own, where it
//! cannot stop the queues that are to write that memory out.

use super::{
    setup::{Purpose, Setup},
    Node,
};
use crate::{
    msg::transport::{Relay, Request},
    os::{
        task::NoIo,
        work::{new_work, Disposal, Kick, Task, Work},
    },
    proto::msg::{hello::Terms, Error as Failure},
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
    setup: Mutex<Option<KBox<Setup>>>,
    teardown: Arc<Disposal<Failed>>,
    #[pin]
    work: Work<Self>,
}

/// A connection that could not be made. Dropping it may wait for the CM.
struct Failed {
    setup: KBox<Setup>,
    connector: Waker,
    why: Failure,
}

impl Drop for Failed {
    fn drop(&mut self) {
        self.setup.free(&self.connector, self.why);
    }
}

/// Start it without the lock of the node's peers, which a connector takes under its own.
#[must_use]
pub(super) struct Prepared {
    connector: Arc<Connector>,
    setup: KBox<Setup>,
}

impl Connector {
    pub(super) fn prepare(node: &Arc<Node>) -> Result<Prepared> {
        let setup = KBox::new(Setup::new(node.clone(), Relay::new()?), GFP_KERNEL)?;
        let teardown = Disposal::new(&node.shared.queues.teardown)?;
        let init = pin_init!(Self {
            setup <- new_mutex!(None),
            teardown,
            work <- new_work!(&node.shared.connecting),
        });
        let connector = Arc::pin_init(init, GFP_KERNEL)?;
        Ok(Prepared { connector, setup })
    }
}

impl Prepared {
    pub(super) fn waker(&self) -> Waker {
        self.connector.clone()
    }

    pub(super) fn dial(mut self, purpose: Purpose) {
        self.setup.dial(purpose);
        self.start();
    }

    pub(super) fn accept(mut self, request: Request, terms: Terms) {
        self.setup.accept(request, terms);
        self.start();
    }

    fn start(self) {
        self.setup.relay.redirect(Some(self.waker()));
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
                this.teardown.take(Failed {
                    setup,
                    connector,
                    why,
                });
            }
        }
        this.work.stop();
    }
}
