// SPDX-License-Identifier: GPL-2.0

//! Telling a client what becomes of peers.

use super::Client;
use crate::{
    msg::{
        connection::PeerTarget,
        members::{Member, WatchCursor},
        workqueues::WorkqueueSlot,
    },
    os::serial::serial,
    os::{
        task::NoIo,
        work::{new_work, Kick, Task, Work},
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The client's side of a watch. It is called one at a time, and may sleep.
pub(crate) trait WatchHandler: Send + Sync {
    fn on_event(&self, member: &Member);
}

/// A watch. Its client keeps it alive until it is stopped.
#[pin_data]
pub(crate) struct PeerWatch {
    serial: u64,
    client: Arc<Client>,
    handler: KBox<dyn WatchHandler>,
    #[pin]
    cursor: Mutex<WatchCursor>,
    #[pin]
    work: Work<Self>,
    _slot: WorkqueueSlot,
}

impl PeerWatch {
    /// Watches whoever is at `target`, or with none every peer of the client's node.
    pub(crate) fn start(
        client: &Arc<Client>,
        target: Option<PeerTarget>,
        observer: KBox<dyn WatchHandler>,
    ) -> Result<Arc<Self>> {
        let (_no_io, node) = (NoIo::enter(), &client.node);
        let worker = client.workqueues.take_slot()?;
        let queue = worker.workqueue().clone();
        let init = pin_init!(Self {
            serial: serial(),
            client: client.clone(),
            handler: observer,
            cursor <- new_mutex!(WatchCursor::default()),
            work <- new_work!(&queue),
            _slot: worker,
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        client.workqueues.work_items().add(this.work.id())?;
        let target = target.map(PeerTarget::with_default_port);
        let found = target.as_ref().and_then(|it| node.cached_location(it));
        // Under the lock, so that a client that stops meanwhile finds all of the watch or none.
        let mut peers = node.peers.lock();
        let added = client.add_watch(this.serial, &this).and_then(|()| {
            peers.add_watch(node, this.serial, this.clone(), target.as_ref(), found)
        });
        drop(peers);
        added.inspect_err(|_| this.finish())?;
        this.kick();
        Ok(this)
    }

    /// Ends the watch, and waits for its callback unless that is the caller.
    pub(crate) fn stop(self: &Arc<Self>) {
        self.work.stop();
        if !self.work.is_current() {
            self.finish();
        }
    }

    /// Follows the last callback.
    fn finish(self: &Arc<Self>) {
        let node = &self.client.node;
        self.client.workqueues.work_items().remove(self.work.id());
        node.peers.lock().remove_watch(self.serial);
        self.client.remove_watch(self.serial);
    }
}

impl Task for PeerWatch {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let peers = &this.client.node.peers;
        let Some(member) = peers
            .lock()
            .next_event_for(this.serial, &mut this.cursor.lock())
        else {
            return;
        };
        this.handler.on_event(&member);
        match this.work.is_stopped() {
            true => this.finish(),
            false => this.kick(),
        }
    }
}
