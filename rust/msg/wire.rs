// SPDX-License-Identifier: GPL-2.0

//! The connection under a lane, the same on InfiniBand, RoCE and iWARP.
//!
//! Each object here is polled by one work item, which it wakes when there is news.

mod dial;
mod ends;
mod listener;

use core::ops::{Deref, DerefMut};

use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

use self::dial::Route;
pub(crate) use self::{
    dial::{address_of, port_or_default, Dial, Target},
    ends::{medium_of, wire_of, Ends, Place},
    listener::{Listener, Request},
};
pub(crate) use crate::rdma::{
    cm::PrivateData,
    qp::{Access, Completion, DeadQueuePair, Fault, Frame, WindowId},
    Extent, Span, Waker,
};
use crate::{
    os::{cpu, task::NoIo},
    path::Dest,
    rdma::{
        cm::{CmEvent, CmId},
        qp::{QpConfig, QueuePair},
    },
};

/// Bytes in the largest frame.
pub(crate) const FRAME_SIZE: u32 = 4096;
/// Receives that each end posts before it connects.
pub(crate) const RECV_FRAMES: u16 = 16;
const SEND_FRAMES: u16 = 8;
/// Pages that one window covers, if the device allows as many.
const WINDOW_PAGES: u32 = 256;

/// News of the connection as a whole.
pub(crate) enum Event {
    /// With the peer's private data on the active side.
    Established(PrivateData),
    /// With no data, or only zeros, if the peer gave no reason.
    Rejected(PrivateData),
    /// It could not be made, or has ended. A device's removal may be waiting for the drop.
    Down(Error),
}

/// A connection. Frames and bulk data go through its [`QueuePair`].
///
/// Dropping it disconnects without waiting for the peer, but may wait for the CM and the device.
pub(crate) struct Wire {
    qp: QueuePair,
    pub(crate) ends: Ends,
    /// Where to poll. Connections take turns at CPUs and vectors, nearest to their device first.
    pub(crate) cpu: u32,
    turn: u32,
    /// Only the active side has asked for a path.
    route: Option<Route>,
}

impl Wire {
    fn new(id: &CmId, waker: Waker) -> Result<Self> {
        static NEXT_VECTOR: Atomic<u32> = Atomic::new(0);
        let config = QpConfig {
            frame_size: FRAME_SIZE,
            receive_frames: RECV_FRAMES,
            send_frames: SEND_FRAMES,
            vector: NEXT_VECTOR.fetch_add(1, Relaxed),
        };
        let qp = QueuePair::new(id, &config, waker)?;
        let (ends, route) = (Ends::of(id)?, None);
        let cpu = cpu::near(qp.numa_node(), config.vector);
        Ok(Self {
            qp,
            ends,
            cpu,
            turn: config.vector,
            route,
        })
    }

    #[cold]
    pub(crate) fn try_next_cpu(&mut self) {
        self.turn = self.turn.wrapping_add(1);
        self.cpu = cpu::near(self.qp.numa_node(), self.turn);
    }

    /// Prepares to accept `request`. Its events wake `herald`, and its completions `waker`.
    pub(crate) fn from_request(request: &Request, herald: Waker, waker: Waker) -> Result<Self> {
        request.0.id.set_waker(herald);
        let mut this = Self::new(&request.0.id, waker)?;
        this.meet(request.private_data());
        Ok(this)
    }

    /// On return no device touches a client's memory on behalf of this connection.
    pub(crate) fn kill(self) -> DeadQueuePair {
        self.qp.kill()
    }

    /// Takes the oldest event.
    pub(crate) fn event(&mut self) -> Option<Event> {
        while let Some(event) = self.id().next_event() {
            return Some(match event {
                CmEvent::AddressResolved | CmEvent::RouteResolved => continue,
                CmEvent::Established(data) => {
                    if !self.binding().passive {
                        self.meet(&data);
                    }
                    Event::Established(data)
                }
                CmEvent::Rejected(data) => Event::Rejected(data),
                ending => Event::Down(error_of(&ending)),
            });
        }
        self.route.as_ref()?.check().err().map(Event::Down)
    }

    /// Allocates a window for bulk data.
    pub(crate) fn add_window(&mut self) -> Result<WindowId> {
        let _no_io = NoIo::enter();
        self.qp.add_window(WINDOW_PAGES)
    }
}

impl Deref for Wire {
    type Target = QueuePair;

    fn deref(&self) -> &QueuePair {
        &self.qp
    }
}

impl DerefMut for Wire {
    fn deref_mut(&mut self) -> &mut QueuePair {
        &mut self.qp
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
