// SPDX-License-Identifier: GPL-2.0

//! Sending events to the family's listeners.

use crate::{
    bindings as c,
    events::{Audience, Event, EventLog, EventReader},
    os::{
        genetlink::{Message, Registration},
        net::Net,
        work::{new_work, Kick, Task, Work, Workqueue, WorkqueueOwner},
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

#[pin_data]
struct EventSender {
    #[pin]
    state: Mutex<Option<(EventReader, Registration)>>,
    #[pin]
    work: Work<Self>,
}

fn put_event(message: &mut Message, event: &Event) -> Result {
    message.put(c::FERRY_A_EVENT_EVENT, &(event.kind as u32))?;
    if let Some(port) = &event.port {
        message.put_name(c::FERRY_A_EVENT_DEVICE, port.device.as_bytes())?;
        message.put(c::FERRY_A_EVENT_PORT, &port.number)?;
    }
    if let Some(peer) = &event.peer {
        message.put(c::FERRY_A_EVENT_NODE_ID, &peer.identity.node)?;
        message.put(c::FERRY_A_EVENT_INCARNATION, &peer.identity.incarnation)?;
        if let Some(name) = peer.seen_by {
            message.put_name(c::FERRY_A_EVENT_NODE, name.as_bytes())?;
        }
        let errno = peer.error.map(|error| error.to_errno().unsigned_abs());
        message.put_some(c::FERRY_A_EVENT_ERROR, errno)?;
    }
    message.put_some(c::FERRY_A_EVENT_GID, event.gid)?;
    message.put_some(c::FERRY_A_EVENT_TRAP, event.trap.map(u32::from))
}

fn send(family: &Registration, event: &Event) -> Result {
    let net = match event.audience {
        Audience::All => None,
        Audience::Net(net) => Some(Net::find(net).ok_or(ENODEV)?),
    };
    let group = (net.as_ref(), c::FERRY_NLGRP_MONITOR);
    family.multicast(group, c::FERRY_CMD_EVENT_NTF as u8, |message| {
        put_event(message, event)
    })
}

impl Task for EventSender {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let Some((reader, family)) = &mut *this.state.lock() else {
            return;
        };
        if let Some(event) = reader.next() {
            // There may well be no listener.
            let _ = send(family, &event);
            this.kick();
        }
    }
}

/// Sends events, and keeps the family registered for that.
pub(crate) struct Monitor {
    sender: Arc<EventSender>,
    _queue: WorkqueueOwner,
}

impl Monitor {
    /// Nothing fails after `register`, so no request can have been served if this does.
    pub(crate) fn start(
        events: &Arc<EventLog>,
        register: impl FnOnce() -> Result<Registration>,
    ) -> Result<Self> {
        let (owner, queue) = Workqueue::unbound(c"ferry_monitor")?;
        let init = pin_init!(EventSender { state <- new_mutex!(None), work <- new_work!(&queue) });
        let this = Self {
            sender: Arc::pin_init(init, GFP_KERNEL)?,
            _queue: owner,
        };
        let state = (events.reader(this.sender.clone()), register()?);
        *this.sender.state.lock() = Some(state);
        this.sender.kick();
        Ok(this)
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _state = self.sender.state.lock().take();
    }
}
