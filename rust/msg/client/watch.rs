// SPDX-License-Identifier: GPL-2.0

//! Watches, which tell a client when peers join, leave, die, restart or return.

use super::{Client, Watch};
use crate::{
    msg::{
        connection::PeerTarget,
        members::{Member, WatchCursor},
        workqueues::WorkqueueSlot,
    },
    os::{
        serial::serial,
        task::NoIo,
        work::{new_work, Kick, Task, Work},
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The client's callback for a watch. Calls are made one at a time, and may sleep.
pub(crate) trait WatchHandler: Send + Sync {
    fn on_event(&self, member: &Member);
}

/// A watch on one peer or on all peers, with a work item on one of its client's workqueues. The
/// client keeps the watch alive until it is stopped.
#[pin_data]
pub(crate) struct PeerWatch {
    serial: u64,
    client: Arc<Client>,
    handler: KBox<dyn WatchHandler>,
    /// The events that have been reported. Only the work item takes this lock.
    #[pin]
    cursor: Mutex<WatchCursor>,
    #[pin]
    work: Work<Self>,
    _slot: WorkqueueSlot,
}

impl PeerWatch {
    /// Watches the peer at `target`, or with no target every peer of the client's node.
    pub(crate) fn start(
        client: &Arc<Client>,
        target: Option<PeerTarget>,
        handler: KBox<dyn WatchHandler>,
    ) -> Result<Arc<Self>> {
        let _no_io = NoIo::enter();
        let workqueue_slot = client.workqueues.take_slot()?;
        let init = pin_init!(Self {
            serial: serial(),
            client: client.clone(),
            handler,
            cursor <- new_mutex!(WatchCursor::default()),
            work <- new_work!(workqueue_slot.workqueue()),
            _slot: workqueue_slot,
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        let target = target.map(PeerTarget::with_default_port);
        let watch = Watch::Peer(this.clone());
        let added = client.add_watch(this.serial, watch, this.work.id(), target.as_ref());
        added.inspect_err(|_| this.finish())?;
        this.kick();
        Ok(this)
    }

    /// Ends the watch, and waits for its callback unless the caller is that callback.
    pub(crate) fn stop(self: &Arc<Self>) {
        self.work.stop();
        if !self.work.is_current() {
            self.finish();
        }
    }

    /// Removes the watch from its node and its client. Call after the last callback.
    fn finish(self: &Arc<Self>) {
        self.client.remove_watch(self.serial, self.work.id());
    }
}

impl Task for PeerWatch {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let peers = this.client.node.peers.lock();
        let event = peers.next_event_for(this.serial, &mut this.cursor.lock());
        drop(peers);
        let Some(member) = event else {
            return;
        };
        this.handler.on_event(&member);
        // A callback that has stopped its own watch has left the removal to this run.
        if this.work.is_stopped() {
            this.finish();
        } else {
            this.kick();
        }
    }
}
