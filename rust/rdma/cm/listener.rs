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

/// A peer's request to connect. Dropping it refuses.
pub(crate) struct CmRequest {
    /// Wakes the listener's owner until it is given a waker of its own.
    pub(crate) id: CmId,
    pub(crate) data: PrivateData,
}

/// What a listener's handler shares with its owner.
struct ListenerState {
    waker: Waker,
    /// Never grows beyond its first capacity.
    requests: KVec<CmRequest>,
    /// The private data with which to refuse a request that cannot be kept.
    busy: KVec<u8>,
    lost: bool,
}

/// Listens on one address, or on all of one family.
///
/// # Invariants
///
/// The id's handler is [`on_listener_event`] and its context is `backlog`, which is dropped after
/// it.
pub(crate) struct CmListener {
    id: RawId,
    backlog: Pin<KBox<Mutex<ListenerState>>>,
}

impl CmListener {
    /// Starts to listen. Requests beyond `backlog` that the owner has not taken are refused, with
    /// `busy` as the private data. With `spares_iwarp`, a wildcard leaves iWARP devices out.
    pub(crate) fn new(
        net: &Net,
        address: &Address,
        spares_iwarp: bool,
        backlog: u16,
        busy: &[u8],
        waker: Waker,
    ) -> Result<Self> {
        let mut shared = ListenerState {
            waker,
            requests: KVec::with_capacity(backlog.into(), GFP_KERNEL)?,
            busy: KVec::new(),
            lost: false,
        };
        shared.busy.extend_from_slice(busy, GFP_KERNEL)?;
        let shared = KBox::pin_init(new_mutex!(shared), GFP_KERNEL)?;
        let context = ptr::from_ref::<Mutex<ListenerState>>(&shared).cast();
        // INVARIANT: The id is made with this handler and context.
        let this = Self {
            // SAFETY: `Self` drops the context after the id, and the handler gives up only the ids
            // of requests.
            id: unsafe { RawId::new(net, address, Some(on_listener_event), context) }?,
            backlog: shared,
        };

        let id = this.id.as_ptr();
        // SAFETY: The id is live.
        to_result(unsafe { bindings::rdma_set_afonly(id, 1) })?;
        if spares_iwarp && address.is_wildcard() {
            this.id.restrict(Transport::Roce)?;
        }
        // rdma_cm reports a clash with a wildcard as if the address did not exist.
        this.id.bind(*address).map_err(|error| {
            if error == EADDRNOTAVAIL && this.id.bind(address.with_port(0)).is_ok() {
                return EADDRINUSE;
            }
            error
        })?;
        // SAFETY: The id is live.
        to_result(unsafe { bindings::rdma_listen(id, backlog.into()) })
            .map_err(super::enfile_to_enomem)?;
        Ok(this)
    }

    /// Takes the oldest request.
    pub(crate) fn next_request(&self) -> Option<CmRequest> {
        self.backlog.lock().requests.remove(0).ok()
    }

    /// Whether the address has left its device, or the device is going away and waits for the
    /// listener to be dropped. Neither happens to a wildcard.
    pub(crate) fn is_lost(&self) -> bool {
        self.backlog.lock().lost
    }
}

/// # Safety
///
/// Only rdma_cm may call this, for the id of a [`CmListener`] or a new id that it has spawned.
unsafe extern "C" fn on_listener_event(
    id: *mut bindings::rdma_cm_id,
    event: *mut bindings::rdma_cm_event,
) -> c_int {
    // SAFETY: A new id inherits the listener's context, and the listener cannot be destroyed
    // during that id's first event. The event is valid during the call.
    let (backlog, event) = unsafe { (&*(*id).context.cast::<Mutex<ListenerState>>(), &*event) };
    let _no_io = NoIo::enter();
    let mut backlog = backlog.lock();
    match event.event {
        bindings::RDMA_CM_EVENT_CONNECT_REQUEST => {
            // SAFETY: This is the handler for that event, and it returns an error on failure.
            if unsafe { backlog.adopt(id, event) }.is_err() {
                // SAFETY: The id is the request's, and rdma_cm destroys it only after this call.
                unsafe { super::reject(id, &backlog.busy) };
                // Should that have failed, this errno alone keeps the IB CM from refusing with no
                // reason. The peer's CM then sends the request again.
                return ENOMEM.to_errno();
            }
        }
        bindings::RDMA_CM_EVENT_DEVICE_REMOVAL | bindings::RDMA_CM_EVENT_ADDR_CHANGE => {
            backlog.lost = true
        }
        _ => {}
    }
    backlog.waker.as_arc_borrow().wake();
    0
}

impl ListenerState {
    /// Takes ownership of a request's id, or on failure leaves it to rdma_cm to destroy.
    ///
    /// # Safety
    ///
    /// The caller must be the handler of a connect request, and must return 0 if and only if this
    /// succeeds.
    unsafe fn adopt(
        &mut self,
        id: *mut bindings::rdma_cm_id,
        event: &bindings::rdma_cm_event,
    ) -> Result {
        // Destroying an id from its handler deadlocks, so all that can fail comes first.
        let slot = self
            .requests
            .spare_capacity_mut()
            .first_mut()
            .ok_or(EBUSY)?;
        let raw = NonNull::new(id).ok_or(EINVAL)?;
        let inner = UniqueArc::new_uninit(GFP_KERNEL)?;
        let state = CmIdState::new(self.waker.clone())?;
        // SAFETY: This is the id's handler, and a request's id is bound to a device.
        let mut binding = unsafe { Binding::of(id) }.ok_or(EAFNOSUPPORT)?;
        binding.passive = true;

        // SAFETY: Events of an RC id use the `conn` member.
        let conn = unsafe { &event.param.conn };
        let mut locked = state.lock();
        locked.binding = Some(binding.clone());
        locked.routed = true;
        // iWARP drivers settle the depths between themselves, and may report none.
        if binding.transport != Transport::Iwarp {
            locked.peer_reads = (conn.initiator_depth, conn.responder_resources);
        }
        drop(locked);

        let skip = match binding.source {
            Address::Ib { .. } => IB_PREFIX,
            Address::Ip(_) => 0,
        };
        // SAFETY: The handler's lock is held, so rdma_cm does not read these members now.
        unsafe {
            (*id).context = ptr::from_ref::<Mutex<CmIdState>>(&state).cast_mut().cast();
            (*id).event_handler = Some(on_event);
        }
        // INVARIANT: The handler and context were just set, and the caller returns 0.
        let inner = inner.write(CmIdInner {
            id: RawId(raw),
            state,
        });
        slot.write(CmRequest {
            id: CmId(Arc::from(inner)),
            // SAFETY: This is the handler of an RC id.
            data: unsafe { PrivateData::of(event, skip) },
        });
        // SAFETY: The first spare element was just written.
        unsafe { self.requests.inc_len(1) };
        Ok(())
    }
}
