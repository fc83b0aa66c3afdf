// SPDX-License-Identifier: GPL-2.0

//! The connection under a queue, the same on InfiniBand, RoCE and iWARP.
//!
//! Each object here is polled by one work item, which it wakes when there is news.

mod ends;
mod listener;
mod resolver;
mod target;
mod waker;

use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

use self::resolver::WatchedPath;
pub(crate) use self::{
    ends::{transport_code, transport_of, ConnectionEnds},
    listener::{ConnectionListener, ConnectionRequest},
    resolver::RouteResolver,
    target::{port_or_default, PeerTarget},
    waker::ConnectionWaker,
};
use crate::{
    proto::msg::lane::vector_of,
    rdma::{
        cm::{CmEvent, CmId, PrivateData},
        qp::{QpSize, QueuePair},
        NodeBudget, QpPriority,
    },
};

/// A lane's first queue is most of an idle peer's memory. Busy channels leave it.
const FIRST_QUEUE: QpSize = QpSize {
    frame_size: 4096,
    receive_frames: 6,
    send_frames: 2,
    send_depth: 16,
    sges: 4,
    inline: 128,
};
/// The same for a peer that opens no further queues.
const ONLY_QUEUE: QpSize = QpSize {
    receive_frames: 16,
    send_frames: 8,
    send_depth: 64,
    sges: 16,
    inline: 256,
    ..FIRST_QUEUE
};
/// A further queue has a quarter of a MiB of frames in flight: 20 us at 100 Gb/s.
const FURTHER_QUEUE: QpSize = QpSize {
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
pub(crate) enum QueueRole {
    /// To start a lane, in a session that has or has not another, with a peer that may or may not
    /// open further queues.
    First { is_extra: bool, is_only: bool },
    /// To be the further queue with this number.
    Further(u8),
}

/// News of the connection as a whole.
pub(crate) enum ConnectionEvent {
    /// With the peer's private data on the active side.
    Established(PrivateData),
    /// With no data, or only zeros, if the peer gave no reason.
    Rejected(PrivateData),
    /// It could not be made, or has ended. A device's removal may be waiting for the drop.
    Down(Error),
}

/// All of a connection but its queue pair.
pub(crate) struct ConnectionControl {
    id: CmId,
    /// Only the end that has dialled a lane's first queue follows the path.
    path: Option<WatchedPath>,
}

impl ConnectionControl {
    /// Takes the oldest event.
    pub(crate) fn poll_event(&mut self) -> Option<ConnectionEvent> {
        while let Some(event) = self.id.next_event() {
            return Some(match event {
                CmEvent::AddressResolved | CmEvent::RouteResolved => continue,
                CmEvent::Established(data) => ConnectionEvent::Established(data),
                CmEvent::Rejected(data) => ConnectionEvent::Rejected(data),
                ending => ConnectionEvent::Down(error_of(&ending)),
            });
        }
        self.path.as_ref()?.check().err().map(ConnectionEvent::Down)
    }
}

/// Dropping it disconnects without waiting for the peer, but may wait for the CM and the device.
pub(crate) struct Connection {
    pub(crate) qp: QueuePair,
    pub(crate) control: ConnectionControl,
    pub(crate) ends: ConnectionEnds,
    /// Tells of its events, its path and its errors.
    pub(crate) waker: Arc<ConnectionWaker>,
    pub(crate) frame_size: u16,
    pub(crate) vector: u32,
}

impl Connection {
    fn new(
        id: &CmId,
        budget: &NodeBudget,
        role: QueueRole,
        waker: &Arc<ConnectionWaker>,
    ) -> Result<Self> {
        static NEXT_VECTOR: Atomic<u32> = Atomic::new(0);
        let (size, need, vector) = match role {
            QueueRole::Further(number) => (FURTHER_QUEUE, QpPriority::Speed, vector_of(number)),
            QueueRole::First { is_extra, is_only } => (
                if is_only { ONLY_QUEUE } else { FIRST_QUEUE },
                if is_extra {
                    QpPriority::Redundancy
                } else {
                    QpPriority::Connectivity
                },
                NEXT_VECTOR.fetch_add(1, Relaxed),
            ),
        };
        let mut qp = QueuePair::new(id, budget, need, size, vector, waker.clone())?;
        if need == QpPriority::Speed {
            // Channels are better off on their lane's first queue than on one with no MRs.
            let pool = &mut qp.sender.bulk.pool;
            let mut order = pool.initial_refill(FURTHER_MRS);
            order.run()?;
            pool.finish_refill(&mut order);
        }
        Ok(Self {
            qp,
            control: ConnectionControl {
                id: id.clone(),
                path: None,
            },
            ends: ConnectionEnds::of(id)?,
            waker: waker.clone(),
            frame_size: size.frame_size,
            vector,
        })
    }

    /// Prepares to accept `request`.
    pub(crate) fn from_request(
        request: &ConnectionRequest,
        budget: &NodeBudget,
        role: QueueRole,
        waker: &Arc<ConnectionWaker>,
    ) -> Result<Self> {
        request.0.id.set_waker(waker.clone());
        let mut this = Self::new(&request.0.id, budget, role, waker)?;
        this.qp.handle_private_data(request.private_data());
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
