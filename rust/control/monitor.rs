// SPDX-License-Identifier: GPL-2.0

//! Sends the events of the [`EventLog`] to the family's multicast group, for `ferry monitor`.

use crate::{
    bindings as c,
    events::{Audience, Event, EventLog, EventReader},
    os::{
        genetlink::{Message, RegisteredFamily},
        net::Net,
        work::{new_work, Kick, Task, Work, Workqueue, WorkqueueOwner},
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The work item that sends the events, one in each run. It runs on the workqueue `ferry_monitor`.
#[pin_data]
struct EventSender {
    /// `None` until the family is registered, and again once the [`Monitor`] is dropped.
    #[pin]
    state: Mutex<Option<(EventReader, RegisteredFamily)>>,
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
        message.put_errno(c::FERRY_A_EVENT_ERROR, peer.error)?;
    }
    message.put_some(c::FERRY_A_EVENT_GID, event.gid)?;
    message.put_some(c::FERRY_A_EVENT_TRAP, event.trap.map(u32::from))
}

fn send(family: &RegisteredFamily, event: &Event) -> Result {
    let net = match event.audience {
        Audience::All => None,
        Audience::Net(net) => Some(Net::find(net).ok_or(ENODEV)?),
    };
    let command = c::FERRY_CMD_EVENT_NTF as u8;
    family.multicast(net.as_ref(), c::FERRY_NLGRP_MONITOR, command, |message| {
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
            // An error is normal: the group may have no listener.
            let _ = send(family, &event);
            this.kick();
        }
    }
}

/// Owns the [`EventSender`] and, through it, the family's registration. There is one for the
/// module. Dropping it unregisters the family, which may sleep.
pub(crate) struct Monitor {
    sender: Arc<EventSender>,
    _workqueue: WorkqueueOwner,
}

impl Monitor {
    /// Calls `register` as the last step that can fail. So after an error, the family has served no
    /// request.
    pub(crate) fn start(
        events: &Arc<EventLog>,
        register: impl FnOnce() -> Result<RegisteredFamily>,
    ) -> Result<Self> {
        let (owner, workqueue) = Workqueue::unbound(c"ferry_monitor")?;
        let init =
            pin_init!(EventSender { state <- new_mutex!(None), work <- new_work!(&workqueue) });
        let this = Self {
            sender: Arc::pin_init(init, GFP_KERNEL)?,
            _workqueue: owner,
        };
        let reader = events.reader(this.sender.clone());
        let registration = register()?;
        *this.sender.state.lock() = Some((reader, registration));
        this.sender.kick();
        Ok(this)
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        // The binding keeps the state until the lock has been released.
        let _state = self.sender.state.lock().take();
    }
}
