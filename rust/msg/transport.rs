// SPDX-License-Identifier: GPL-2.0

//! The connection under a queue, the same on InfiniBand, RoCE and iWARP.
//!
//! Each object here is polled by one work item, which it wakes when there is news.

mod dial;
mod ends;
mod listener;
mod relay;
mod target;

use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

use self::dial::Route;
pub(crate) use self::{
    dial::Dial,
    ends::{code_of, transport_of, Ends},
    listener::{Listener, Request},
    relay::Relay,
    target::{port_or_default, Target},
};
use crate::{
    proto::msg::lane::vector_of,
    rdma::{
        cm::{CmEvent, CmId, PrivateData},
        qp::{QueuePair, Size},
        Budget, Need,
    },
};

/// A lane's first queue is most of an idle peer's memory. Busy channels leave it.
const FIRST: Size = Size {
    frame_size: 4096,
    receive_frames: 6,
    send_frames: 2,
    send_depth: 16,
    sges: 4,
    inline: 128,
};
/// The same for a peer that opens no further queues.
const ONLY: Size = Size {
    receive_frames: 16,
    send_frames: 8,
    send_depth: 64,
    sges: 16,
    inline: 256,
    ..FIRST
};
/// A further queue has a quarter of a MiB of frames in flight: 20 us at 100 Gb/s.
const FURTHER: Size = Size {
    frame_size: 8192,
    receive_frames: 48,
    send_frames: 32,
    send_depth: 256,
    sges: 16,
    inline: 256,
};
/// The MRs that a further queue starts with, and keeps.
const FURTHER_MRS: u32 = 20;

/// What a connection is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// To start a lane, in a session that has or has not another, with a peer that may or may not
    /// open further queues.
    First { is_extra: bool, is_only: bool },
    /// To be the further queue with this number.
    Further(u8),
}

/// News of the connection as a whole.
pub(crate) enum Event {
    /// With the peer's private data on the active side.
    Established(PrivateData),
    /// With no data, or only zeros, if the peer gave no reason.
    Rejected(PrivateData),
    /// It could not be made, or has ended. A device's removal may be waiting for the drop.
    Down(Error),
}

/// All of a connection but its queue pair.
pub(crate) struct Control {
    id: CmId,
    /// Only the end that has dialled a lane's first queue follows the path.
    route: Option<Route>,
}

impl Control {
    /// Takes the oldest event.
    pub(crate) fn event(&mut self) -> Option<Event> {
        while let Some(event) = self.id.next_event() {
            return Some(match event {
                CmEvent::AddressResolved | CmEvent::RouteResolved => continue,
                CmEvent::Established(data) => Event::Established(data),
                CmEvent::Rejected(data) => Event::Rejected(data),
                ending => Event::Down(error_of(&ending)),
            });
        }
        self.route.as_ref()?.check().err().map(Event::Down)
    }
}

/// Dropping it disconnects without waiting for the peer, but may wait for the CM and the device.
pub(crate) struct Connection {
    pub(crate) qp: QueuePair,
    pub(crate) control: Control,
    pub(crate) ends: Ends,
    /// Tells of its events, its path and its errors.
    pub(crate) relay: Arc<Relay>,
    pub(crate) frame_size: u16,
    pub(crate) vector: u32,
}

impl Connection {
    fn new(id: &CmId, budget: &Budget, role: Role, relay: &Arc<Relay>) -> Result<Self> {
        static NEXT_VECTOR: Atomic<u32> = Atomic::new(0);
        let (size, need, vector) = match role {
            Role::Further(number) => (FURTHER, Need::Speed, vector_of(number)),
            Role::First { is_extra, is_only } => (
                if is_only { ONLY } else { FIRST },
                if is_extra {
                    Need::Redundancy
                } else {
                    Need::Reach
                },
                NEXT_VECTOR.fetch_add(1, Relaxed),
            ),
        };
        let mut qp = QueuePair::new(id, budget, need, size, vector, relay.clone())?;
        if need == Need::Speed {
            // Channels are better off on their lane's first queue than on one with no MRs.
            let pool = &mut qp.sender.bulk.pool;
            let mut order = pool.order_to_keep(FURTHER_MRS);
            order.fill()?;
            pool.deliver(&mut order);
        }
        Ok(Self {
            qp,
            control: Control {
                id: id.clone(),
                route: None,
            },
            ends: Ends::of(id)?,
            relay: relay.clone(),
            frame_size: size.frame_size,
            vector,
        })
    }

    /// Prepares to accept `request`.
    pub(crate) fn from_request(
        request: &Request,
        budget: &Budget,
        role: Role,
        relay: &Arc<Relay>,
    ) -> Result<Self> {
        request.0.id.set_waker(relay.clone());
        let mut this = Self::new(&request.0.id, budget, role, relay)?;
        this.qp.meet(request.private_data());
        Ok(this)
    }
}

/// The error for an event that ends a connection, or an attempt at one.
fn error_of(ending: &CmEvent) -> Error {
    match ending {
        CmEvent::Failed(error) => *error,
        CmEvent::AddressChanged => ENETRESET,
        CmEvent::DeviceRemoved => ENODEV,
        _ => ECONNRESET,
    }
}
