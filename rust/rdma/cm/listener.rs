// SPDX-License-Identifier: GPL-2.0

//! Listening for connections.

use core::ptr::{self, NonNull};

use kernel::{
    error::to_result,
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex, UniqueArc},
};

use super::{
    on_event, Address, Binding, CmId, CmIdInner, CmIdState, PrivateData, RawId, IB_PREFIX,
};
use crate::{
    bindings,
    os::{net::Net, task::NoIo},
    rdma::{Transport, Waker},
};

/// A peer's connection request. Dropping the ID without an answer rejects the request.
pub(crate) struct CmRequest {
    /// The ID's events wake the listener's owner, until [`CmId::set_waker`] is called.
    pub(crate) id: CmId,
    pub(crate) data: PrivateData,
}

/// What a listener's handler shares with its owner.
struct ListenerState {
    waker: Waker,
    /// The requests that the owner has not yet taken. The capacity is the backlog, and is fixed.
    requests: KVec<CmRequest>,
    /// The private data with which to reject a request that cannot be kept.
    busy_data: KVec<u8>,
    is_lost: bool,
}

/// Listens on one address, or on all addresses of one family. Process context.
///
/// # Invariants
///
/// The ID's handler is [`on_listener_event`] and its context is `state`, which is dropped after the
/// ID.
pub(crate) struct CmListener {
    id: RawId,
    state: Pin<KBox<Mutex<ListenerState>>>,
}

impl CmListener {
    /// Starts to listen. While `backlog` requests wait for the owner, further ones are rejected
    /// with `busy_data`. With `excludes_iwarp`, a wildcard address leaves the iWARP devices out.
    pub(crate) fn new(
        net: &Net,
        address: &Address,
        excludes_iwarp: bool,
        backlog: u16,
        busy_data: &[u8],
        waker: Waker,
    ) -> Result<Self> {
        let mut state = ListenerState {
            waker,
            requests: KVec::with_capacity(backlog.into(), GFP_KERNEL)?,
            busy_data: KVec::new(),
            is_lost: false,
        };
        state.busy_data.extend_from_slice(busy_data, GFP_KERNEL)?;
        let state = KBox::pin_init(new_mutex!(state), GFP_KERNEL)?;
        let context = ptr::from_ref::<Mutex<ListenerState>>(&state).cast();
        // SAFETY: `Self` drops `state` after the ID. The handler returns an error only for the new
        // ID of a request, never for the listener's.
        let id = unsafe { RawId::new(net, address, Some(on_listener_event), context) }?;
        // INVARIANT: The ID was made with this handler and context.
        let this = Self { id, state };

        let id = this.id.as_ptr();
        // SAFETY: `this` owns the ID, which is valid by the invariant of `RawId`.
        to_result(unsafe { bindings::rdma_set_afonly(id, 1) })?;
        if excludes_iwarp && address.is_wildcard() {
            this.id.restrict(Transport::Roce)?;
        }
        // rdma_cm reports a clash with a wildcard listener as if the address did not exist. Binding
        // to any free port number tells the two cases apart.
        this.id.bind(*address).map_err(|error| {
            if error == EADDRNOTAVAIL && this.id.bind(address.with_port(0)).is_ok() {
                return EADDRINUSE;
            }
            error
        })?;
        // SAFETY: `this` owns the ID, which is valid by the invariant of `RawId`.
        to_result(unsafe { bindings::rdma_listen(id, backlog.into()) })
            .map_err(super::enfile_to_enomem)?;
        Ok(this)
    }

    /// Takes the oldest request.
    pub(crate) fn next_request(&self) -> Option<CmRequest> {
        self.state.lock().requests.remove(0).ok()
    }

    /// Whether the address has left its device, or the device is going away and waits for the
    /// listener to be dropped. Neither happens to a wildcard.
    pub(crate) fn is_lost(&self) -> bool {
        self.state.lock().is_lost
    }
}

/// # Safety
///
/// Only rdma_cm may call this, for the ID of a [`CmListener`] or for the new ID of a request to it.
unsafe extern "C" fn on_listener_event(
    id: *mut bindings::rdma_cm_id,
    event: *mut bindings::rdma_cm_event,
) -> c_int {
    // SAFETY: The invariant of `CmListener` makes the context its `state`. A new ID inherits that
    // context, and rdma_cm holds the listener's handler lock during that ID's first event, which
    // keeps the listener from being destroyed. The ID and the event are valid during the call.
    let (state, event) = unsafe { (&*(*id).context.cast::<Mutex<ListenerState>>(), &*event) };
    let _no_io = NoIo::enter();
    let mut state = state.lock();
    match event.event {
        bindings::RDMA_CM_EVENT_CONNECT_REQUEST => {
            // SAFETY: This is the running handler of the request, and returns 0 only on success.
            if unsafe { state.adopt(id, event) }.is_err() {
                // SAFETY: The ID is the request's, and rdma_cm destroys it only after this handler.
                unsafe { super::reject(id, &state.busy_data) };
                // If that reject has failed, any errno but this one would make the IB CM reject
                // without private data. With `ENOMEM` it is silent, and the peer's CM retransmits.
                return ENOMEM.to_errno();
            }
        }
        bindings::RDMA_CM_EVENT_DEVICE_REMOVAL | bindings::RDMA_CM_EVENT_ADDR_CHANGE => {
            state.is_lost = true
        }
        _ => {}
    }
    state.waker.as_arc_borrow().wake();
    0
}

impl ListenerState {
    /// Takes ownership of a request's ID, or on failure leaves the ID for rdma_cm to destroy.
    ///
    /// # Safety
    ///
    /// The caller must be the running handler of `event`, a connection request with the new RC ID
    /// `id`. The handler must return 0 if and only if this call succeeds.
    unsafe fn adopt(
        &mut self,
        id: *mut bindings::rdma_cm_id,
        event: &bindings::rdma_cm_event,
    ) -> Result {
        // Destroying an ID from its handler deadlocks, so all that can fail comes first.
        let spare = self.requests.spare_capacity_mut();
        let slot = spare.first_mut().ok_or(EBUSY)?;
        let raw = NonNull::new(id).ok_or(EINVAL)?;
        let inner = UniqueArc::new_uninit(GFP_KERNEL)?;
        let state = CmIdState::new(self.waker.clone())?;
        // SAFETY: The caller is the running handler of `id`.
        let mut binding = unsafe { Binding::of(id) }.ok_or(EAFNOSUPPORT)?;
        binding.passive = true;

        // SAFETY: The connection request of an RC ID uses the `conn` member.
        let conn = unsafe { &event.param.conn };
        let mut locked = state.lock();
        locked.binding = Some(binding.clone());
        locked.is_routed = true;
        // iWARP drivers negotiate the READ depths themselves, and may report none.
        if binding.transport != Transport::Iwarp {
            locked.initiator_depth_max = conn.initiator_depth;
            locked.responder_resources_max = conn.responder_resources;
        }
        drop(locked);

        let skip = match binding.source {
            Address::Ib { .. } => IB_PREFIX,
            Address::Ip(_) => 0,
        };
        // SAFETY: The caller's handler is running, so the ID is valid. rdma_cm reads these members
        // only under the handler lock, which it holds for the caller.
        unsafe {
            (*id).context = ptr::from_ref::<Mutex<CmIdState>>(&state).cast_mut().cast();
            (*id).event_handler = Some(on_event);
        }
        // INVARIANT: The handler and context were just set. The caller returns 0, so rdma_cm does
        // not destroy the ID.
        let inner = inner.write(CmIdInner {
            id: RawId(raw),
            state,
        });
        slot.write(CmRequest {
            id: CmId(Arc::from(inner)),
            // SAFETY: The caller is the running handler of `event`, for an RC ID.
            data: unsafe { PrivateData::of(event, skip) },
        });
        // SAFETY: The first spare element was just written.
        unsafe { self.requests.inc_len(1) };
        Ok(())
    }
}
