// SPDX-License-Identifier: GPL-2.0

//! Copies of rdma_cm's events, which outlive the handler.

use core::ops::Deref;

use kernel::prelude::*;

use crate::bindings;

/// The private data of a connection request, an accept or a reject. The IB CM pads it with zeros.
pub(crate) struct PrivateData {
    len: u8,
    bytes: [u8; u8::MAX as usize],
}

impl PrivateData {
    /// Copies an event's data, without its first `skip` bytes.
    ///
    /// # Safety
    ///
    /// The caller must be the running handler of `event`, for an ID of type RC.
    pub(super) unsafe fn of(event: &bindings::rdma_cm_event, skip: usize) -> Self {
        let mut copy = Self {
            len: 0,
            bytes: [0; u8::MAX as usize],
        };
        // SAFETY: The ID is of type RC, whose events use the `conn` member or leave it zeroed.
        let conn = unsafe { &event.param.conn };
        if !conn.private_data.is_null() {
            let len = usize::from(conn.private_data_len);
            // SAFETY: rdma_cm keeps `len` bytes valid there while the caller's handler runs.
            let data = unsafe { core::slice::from_raw_parts(conn.private_data.cast::<u8>(), len) };
            let data = data.get(skip..).unwrap_or_default();
            copy.bytes[..data.len()].copy_from_slice(data);
            copy.len = data.len() as u8;
        }
        copy
    }
}

impl Deref for PrivateData {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}

/// Something that happened to a [`CmId`](super::CmId).
pub(crate) enum CmEvent {
    AddressResolved,
    RouteResolved,
    /// A dialler gets the private data of the accept. An acceptor gets none.
    Established(PrivateData),
    /// The peer rejected the connection. With no data, or only zeros, its CM may have done that.
    Rejected(PrivateData),
    /// The address or route did not resolve, or the peer is unreachable. `ECONNREFUSED` means that
    /// nobody listens. `ESTALE` means that the peer's CM still had an earlier connection, which it
    /// ends on this occasion.
    Failed(Error),
    Disconnected,
    /// The local address has moved to another device.
    AddressChanged,
    /// The device's removal waits until the ID has been dropped.
    DeviceRemoved,
}

/// The events of one ID that its owner has not yet taken. They are returned in the fields' order.
///
/// An ID goes through each step once, and only the first event that ends it matters. So one field
/// for each step is enough, and the handler never has to allocate.
#[derive(Default)]
pub(super) struct PendingEvents {
    address: Option<()>,
    route: Option<()>,
    established: Option<PrivateData>,
    ending: Option<CmEvent>,
    removed: Option<()>,
}

impl PendingEvents {
    /// # Safety
    ///
    /// The caller must be the running handler of `event`, for an ID of type RC.
    pub(super) unsafe fn push(&mut self, event: &bindings::rdma_cm_event) {
        // SAFETY: The caller is the event's running handler, and the ID is of type RC.
        let data = || unsafe { PrivateData::of(event, 0) };
        match event.event {
            bindings::RDMA_CM_EVENT_ADDR_RESOLVED => self.address = Some(()),
            bindings::RDMA_CM_EVENT_ROUTE_RESOLVED => self.route = Some(()),
            bindings::RDMA_CM_EVENT_ESTABLISHED => self.established = Some(data()),
            bindings::RDMA_CM_EVENT_DEVICE_REMOVAL => self.removed = Some(()),
            _ if self.ending.is_some() => {}
            bindings::RDMA_CM_EVENT_REJECTED => {
                self.ending = Some(rejection(event.status, data()));
            }
            bindings::RDMA_CM_EVENT_ADDR_ERROR
            | bindings::RDMA_CM_EVENT_ROUTE_ERROR
            | bindings::RDMA_CM_EVENT_CONNECT_ERROR
            | bindings::RDMA_CM_EVENT_UNREACHABLE => {
                self.ending = Some(CmEvent::Failed(match event.status {
                    ..0 => Error::from_errno(event.status),
                    _ => EHOSTUNREACH,
                }));
            }
            bindings::RDMA_CM_EVENT_DISCONNECTED => self.ending = Some(CmEvent::Disconnected),
            bindings::RDMA_CM_EVENT_ADDR_CHANGE => self.ending = Some(CmEvent::AddressChanged),
            _ => {}
        }
    }

    pub(super) fn pop(&mut self) -> Option<CmEvent> {
        (self.address.take().map(|()| CmEvent::AddressResolved))
            .or_else(|| self.route.take().map(|()| CmEvent::RouteResolved))
            .or_else(|| self.established.take().map(CmEvent::Established))
            .or_else(|| self.ending.take())
            .or_else(|| self.removed.take().map(|()| CmEvent::DeviceRemoved))
    }
}

/// Interprets a reject. `status` is an errno on iWARP, and elsewhere the reason in the IB CM's REJ.
fn rejection(status: c_int, data: PrivateData) -> CmEvent {
    match u32::try_from(status) {
        // siw reports a refusal as a reset, but passes its data on.
        Err(_) if status == ECONNREFUSED.to_errno() || !data.is_empty() => CmEvent::Rejected(data),
        Err(_) => CmEvent::Failed(Error::from_errno(status)),
        Ok(bindings::IB_CM_REJ_CONSUMER_DEFINED) => CmEvent::Rejected(data),
        Ok(bindings::IB_CM_REJ_INVALID_SERVICE_ID) => CmEvent::Failed(ECONNREFUSED),
        Ok(bindings::IB_CM_REJ_STALE_CONN) => CmEvent::Failed(ESTALE),
        Ok(bindings::IB_CM_REJ_TIMEOUT) => CmEvent::Failed(ETIMEDOUT),
        Ok(_) => CmEvent::Failed(ECONNABORTED),
    }
}
