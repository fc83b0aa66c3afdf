// SPDX-License-Identifier: GPL-2.0

//! Connections: the CM ID and the queue pair under a queue, alike on InfiniBand, RoCE and iWARP.
//!
//! The objects here, except for [`ConnectionWaker`], have no lock of their own. One work item polls
//! each object in process context, and is woken when the object has an event.

mod ends;
mod listener;
mod resolver;
mod target;
mod waker;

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
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// A lane's first queue is small, because it is most of an idle peer's memory. Busy channels move
/// to further queues.
const FIRST_QUEUE: QpSize = QpSize {
    frame_size: 4096,
    receive_frames: 6,
    send_frames: 2,
    send_depth: 16,
    sges: 4,
    inline: 128,
};
/// The size of a first queue whose peer opens no further queues.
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

/// What a connection is for, which decides the size and the priority of its queue pair.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum QueueRole {
    /// A lane's first queue.
    First {
        /// The session has a lane already, so this lane only adds redundancy.
        is_extra: bool,
        /// The peer opens no further queues.
        is_only: bool,
    },
    /// The further queue with this number.
    Further(u8),
}

/// An event of the CM or of the path, as opposed to a completion.
pub(crate) enum ConnectionEvent {
    /// The connection is up. The dialler gets the private data of the accept.
    Established(PrivateData),
    /// The request was rejected. The private data is empty or all zeros if no reason was given.
    Rejected(PrivateData),
    /// The connection could not be made, or has ended. Drop it soon, because a device's removal may
    /// be waiting for that.
    Down(Error),
}

/// The source of a connection's events: its CM ID and its path.
pub(crate) struct ConnectionControl {
    id: CmId,
    /// Only the dialler of a lane's first queue watches the path.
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
                event => ConnectionEvent::Down(error_of(&event)),
            });
        }
        self.path.as_ref()?.check().err().map(ConnectionEvent::Down)
    }
}

/// A CM ID and its queue pair. A queue's setup owns the connection, and then hands it to the queue.
///
/// Dropping it disconnects without waiting for the peer, but may wait for the CM and the device.
pub(crate) struct Connection {
    pub(crate) qp: QueuePair,
    pub(crate) control: ConnectionControl,
    pub(crate) ends: ConnectionEnds,
    /// Is notified of CM events, of changes of the path, and of the queue pair's events.
    pub(crate) waker: Arc<ConnectionWaker>,
    pub(crate) frame_size: u16,
    /// The completion vector that was asked for.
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
        let (size, priority) = match role {
            QueueRole::Further(_) => (FURTHER_QUEUE, QpPriority::Speed),
            QueueRole::First { is_extra, is_only } => {
                let size = if is_only { ONLY_QUEUE } else { FIRST_QUEUE };
                if is_extra {
                    (size, QpPriority::Redundancy)
                } else {
                    (size, QpPriority::Connectivity)
                }
            }
        };
        let vector = match role {
            QueueRole::Further(number) => vector_of(number),
            QueueRole::First { .. } => NEXT_VECTOR.fetch_add(1, Relaxed),
        };
        let mut qp = QueuePair::new(id, budget, priority, size, vector, waker.clone())?;
        if priority == QpPriority::Speed {
            // A further queue without MRs would serve channels worse than the first queue does.
            let pool = &mut qp.sender.bulk.pool;
            let mut job = pool.initial_refill(FURTHER_MRS);
            job.run()?;
            pool.finish_refill(&mut job);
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

    /// Creates the queue pair with which to accept `request`.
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

/// The error for a CM event that ends a connection or an attempt to connect.
fn error_of(event: &CmEvent) -> Error {
    match event {
        CmEvent::Failed(error) => *error,
        CmEvent::AddressChanged => ENETRESET,
        CmEvent::DeviceRemoved => ENODEV,
        _ => ECONNRESET,
    }
}
