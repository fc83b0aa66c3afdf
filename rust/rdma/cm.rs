// SPDX-License-Identifier: GPL-2.0

//! Connection management.
//!
//! The handlers here only record an event and wake the id's owner, who takes it from its own
//! context. So rdma_cm's shared workqueue never waits for the owner, and the owner may destroy the
//! id at any time. Everything here may sleep.
//!
//! C header: [`include/rdma/rdma_cm.h`](srctree/include/rdma/rdma_cm.h)

mod address;
mod binding;
mod event;
mod listener;

use core::ptr::{self, NonNull};

use kernel::{
    error::{from_err_ptr, to_result},
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

use self::event::PendingEvents;
pub(crate) use self::{
    address::Address,
    binding::Binding,
    event::{CmEvent, PrivateData},
    listener::{CmListener, CmRequest},
};
use super::{Device, PathRecord, Transport, Waker};
use crate::{
    bindings,
    os::{interface, net::Net},
};

/// The most private data that every transport carries in a request.
const PRIVATE_DATA_MAX: usize = 56;

/// The most that follows it on iWARP, which carries far more.
const TRAILER_MAX: usize = 12;

/// Zeros before the private data of an `AF_IB` request. rdma_cm reads the start of every request
/// as its own header, and takes the request for `AF_IB` only if that names no IP version.
const IB_PREFIX: usize = 4;

/// With 7, rxe would retry for ever.
const RETRY_COUNT: u8 = 6;

/// Limits of the ACK timeout on RoCE, which is 4.096 us times two to this power. At 67 ms the
/// retries still outlast a burst of pause frames, and 537 ms is rdma_cm's own choice.
const ACK_TIMEOUT_MIN: u32 = 14;
const ACK_TIMEOUT_MAX: u32 = 17;

/// Credits keep a receive posted for every send, but a responder also answers "not ready" when it is
/// short of something else: rxe does so if it has no memory for the answer to a READ.
const RNR_RETRY_COUNT: u8 = 6;

/// RDMA READs in flight each way, if both devices allow as many.
const READ_DEPTH: u32 = 16;

/// An id, destroyed on drop.
///
/// # Invariants
///
/// The pointer is that of a live id of type RC, which nobody else destroys.
struct RawId(NonNull<bindings::rdma_cm_id>);

// SAFETY: Any thread may call rdma_cm, which locks the id itself.
unsafe impl Send for RawId {}
// SAFETY: As above.
unsafe impl Sync for RawId {}

impl RawId {
    /// # Safety
    ///
    /// `handler` must be safe to call with `context` until the id is dropped, and must not ask
    /// rdma_cm to destroy this id.
    unsafe fn new(
        net: &Net,
        family: &Address,
        handler: bindings::rdma_cm_event_handler,
        context: *const c_void,
    ) -> Result<Self> {
        // SAFETY: `net` is live, and the caller vouches for the handler.
        let id = from_err_ptr(unsafe {
            bindings::__rdma_create_kernel_id(
                net.as_ptr(),
                handler,
                context.cast_mut(),
                family.port_space(),
                bindings::IB_QPT_RC,
                c"rdma_ferry".as_char_ptr(),
            )
        })?;
        // INVARIANT: The id is new.
        NonNull::new(id).map(Self).ok_or(ENOMEM)
    }

    fn as_ptr(&self) -> *mut bindings::rdma_cm_id {
        self.0.as_ptr()
    }

    /// The device to which the id is bound, if any.
    fn device(&self) -> Option<Device> {
        // SAFETY: The id is live. A bound id keeps its device until its owner destroys it, and
        // rdma_cm's workqueue, which may be binding it now, stores the pointer as one word.
        unsafe {
            let device = (&raw const (*self.as_ptr()).device).read_volatile();
            Some(Device::from_raw(NonNull::new(device)?))
        }
    }

    /// Keeps an unbound id to iWARP devices, or off them. One interface may have both kinds.
    fn restrict(&self, transport: Transport) -> Result {
        let node_type = match transport {
            Transport::InfiniBand | Transport::Roce => bindings::RDMA_NODE_IB_CA,
            Transport::Iwarp => bindings::RDMA_NODE_RNIC,
        };
        // SAFETY: The id is live.
        to_result(unsafe { bindings::rdma_restrict_node_type(self.as_ptr(), node_type as u8) })
    }

    /// Keeps an unbound id to the interface `ifindex`, if that has the address `source`. Otherwise
    /// rdma_cm takes the first interface that has it, whatever the route says.
    fn keep_to(&self, (net, ifindex): (&Net, u32), source: &Address) {
        if matches!(source, Address::Ip(ip) if interface::has_address(net, ifindex, ip.ip().into()))
        {
            // SAFETY: The id is live, and nothing else uses one that is not bound.
            unsafe { (*self.as_ptr()).route.addr.dev_addr.bound_dev_if = ifindex as c_int };
        }
    }

    fn bind(&self, address: Address) -> Result {
        // SAFETY: The id is live, and rdma_cm copies the address.
        to_result(unsafe {
            bindings::rdma_bind_addr(self.as_ptr(), address.to_sockaddr().as_mut_ptr())
        })
    }
}

impl Drop for RawId {
    fn drop(&mut self) {
        // rdma_cm lets a device's removal go on before it puts the id's GID entry. If this thread
        // is preempted between the two, ib_core later frees the entry into a table that is gone.
        // Holding the registration keeps the removal back until the entry has been put.
        let device = self.device();
        let _registered = device.as_ref().and_then(Device::registered);
        // SAFETY: By the invariant. On return no handler of the id runs or will run.
        unsafe { bindings::rdma_destroy_id(self.as_ptr()) };
    }
}

/// The device and port that have the local address `source`, among iWARP's or among the others.
///
/// `on` is the namespace, and the interface to prefer or 0.
pub(crate) fn local_port(
    on: (&Net, u32),
    source: &Address,
    transport: Transport,
) -> Result<(Device, u32)> {
    extern "C" fn ignore(_: *mut bindings::rdma_cm_id, _: *mut bindings::rdma_cm_event) -> c_int {
        0
    }
    // SAFETY: The handler uses no context, and returns 0.
    let id = unsafe { RawId::new(on.0, source, Some(ignore), ptr::null()) }?;
    id.restrict(transport)?;
    id.keep_to(on, source);
    id.bind(*source)?;
    // SAFETY: The id is live and bound, so this member is final.
    let port = unsafe { (*id.as_ptr()).port_num };
    Ok((id.device().ok_or(ENODEV)?, port))
}

/// What an id's handler shares with its owner.
struct CmIdState {
    waker: Waker,
    events: PendingEvents,
    binding: Option<Binding>,
    /// The id's `route.path_rec` is final.
    routed: bool,
    /// The most READs that the peer answers and issues at once, if it has said so.
    peer_reads: (u8, u8),
    /// A queue pair has been made on the id.
    claimed: bool,
}

impl CmIdState {
    fn new(waker: Waker) -> Result<Pin<KBox<Mutex<Self>>>> {
        let state = Self {
            waker,
            events: PendingEvents::default(),
            binding: None,
            routed: false,
            peer_reads: (u8::MAX, u8::MAX),
            claimed: false,
        };
        KBox::pin_init(new_mutex!(state), GFP_KERNEL)
    }
}

/// # Invariants
///
/// The id's handler is [`on_event`] and its context is `state`, which is dropped after it.
struct CmIdInner {
    id: RawId,
    state: Pin<KBox<Mutex<CmIdState>>>,
}

/// # Safety
///
/// Only rdma_cm may call this, for the id of an [`CmIdInner`].
unsafe extern "C" fn on_event(
    id: *mut bindings::rdma_cm_id,
    event: *mut bindings::rdma_cm_event,
) -> c_int {
    // SAFETY: By `CmIdInner`'s invariant, and the event is valid during the call.
    let (state, event) = unsafe { (&*(*id).context.cast::<Mutex<CmIdState>>(), &*event) };
    let mut state = state.lock();
    match event.event {
        bindings::RDMA_CM_EVENT_ADDR_RESOLVED => {
            // SAFETY: This is the id's handler, and the id has just been bound to a device.
            state.binding = unsafe { Binding::of(id) };
        }
        bindings::RDMA_CM_EVENT_ROUTE_RESOLVED => state.routed = true,
        _ => {}
    }
    // SAFETY: This is the handler of an RC id.
    unsafe { state.events.push(event) };
    state.waker.as_arc_borrow().wake();
    0
}

/// One end of a connection. The id is destroyed with the last clone.
///
/// Once it is bound, it keeps its device from going away.
#[derive(Clone)]
pub(crate) struct CmId(Arc<CmIdInner>);

impl CmId {
    /// Starts to find the device that reaches `destination`, among iWARP devices or among the
    /// others. [`CmEvent::AddressResolved`] or [`CmEvent::Failed`] follows.
    ///
    /// `on` is as for [`local_port`].
    pub(crate) fn resolve(
        transport: Transport,
        on: (&Net, u32),
        source: &Address,
        destination: &Address,
        timeout_ms: u32,
        waker: Waker,
    ) -> Result<Self> {
        let state = CmIdState::new(waker)?;
        let context = ptr::from_ref::<Mutex<CmIdState>>(&state).cast();
        // SAFETY: `CmIdInner` drops `state` after the id, and `on_event` returns 0.
        let id = unsafe { RawId::new(on.0, destination, Some(on_event), context) }?;
        // INVARIANT: The id was made with this handler and context.
        let this = Self(Arc::new(CmIdInner { id, state }, GFP_KERNEL)?);
        this.0.id.restrict(transport)?;
        this.0.id.keep_to(on, source);

        // SAFETY: The id is live, and rdma_cm copies the addresses.
        to_result(unsafe {
            bindings::rdma_resolve_addr(
                this.as_ptr(),
                source.to_sockaddr().as_mut_ptr(),
                destination.to_sockaddr().as_mut_ptr(),
                timeout_ms as c_ulong,
            )
        })?;
        Ok(this)
    }

    pub(super) fn as_ptr(&self) -> *mut bindings::rdma_cm_id {
        self.0.id.as_ptr()
    }

    /// Takes the oldest event.
    pub(crate) fn next_event(&self) -> Option<CmEvent> {
        self.0.state.lock().events.pop()
    }

    /// Hands the id to a new owner, and wakes it in case events are waiting.
    pub(crate) fn set_waker(&self, waker: Waker) {
        let _previous = core::mem::replace(&mut self.0.state.lock().waker, waker.clone());
        waker.as_arc_borrow().wake();
    }

    /// The device and addresses, once the address is resolved or if the id is a request's.
    pub(crate) fn binding(&self) -> Option<Binding> {
        self.0.state.lock().binding.clone()
    }

    /// Sets the traffic class of the route that is yet to be resolved.
    pub(crate) fn set_tos(&self, tos: u8) {
        // SAFETY: The id is live.
        unsafe { bindings::rdma_set_service_type(self.as_ptr(), tos.into()) };
    }

    /// On RoCE, has a lost packet sent again within half of `ms`, as far as the limits allow.
    ///
    /// The timeout is not negotiated, so each end calls this before it connects or accepts. On
    /// InfiniBand it follows from the SA's packet lifetime, and iWARP leaves loss to TCP.
    pub(crate) fn set_ack_timeout(&self, ms: u32) {
        if self
            .binding()
            .is_none_or(|it| it.transport != Transport::Roce)
        {
            return;
        }
        let units = u64::from(ms) * 1_000_000 / 2 / 4096;
        let power = units
            .clamp(1 << ACK_TIMEOUT_MIN, 1 << ACK_TIMEOUT_MAX)
            .ilog2();
        // SAFETY: The id is live. The call fails only for a type other than RC.
        unsafe { bindings::rdma_set_ack_timeout(self.as_ptr(), power as u8) };
    }

    /// Starts to resolve the route. [`CmEvent::RouteResolved`] or [`CmEvent::Failed`] follows.
    pub(crate) fn resolve_route(&self, timeout_ms: u32) -> Result {
        // SAFETY: The id is live, and rdma_cm checks its state.
        to_result(unsafe { bindings::rdma_resolve_route(self.as_ptr(), timeout_ms as c_ulong) })
    }

    /// Uses `path` as the route. No event follows.
    pub(crate) fn set_ib_path(&self, path: &PathRecord) -> Result {
        // SAFETY: The id is live, and rdma_cm checks its state and copies the record.
        to_result(unsafe { bindings::rdma_set_ib_path(self.as_ptr(), path.as_ptr().cast_mut()) })?;
        self.0.state.lock().routed = true;
        Ok(())
    }

    /// Has a RoCE connection that is yet to be requested use no larger MTU than this code.
    pub(crate) fn limit_mtu(&self, mtu: u8) {
        let state = self.0.state.lock();
        let is_active_roce = state
            .binding
            .as_ref()
            .is_some_and(|it| it.transport == Transport::Roce && !it.passive);
        if is_active_roce && state.routed && !state.claimed {
            // SAFETY: The route is resolved, and rdma_cm reads it next when it connects, which takes a
            // claimed id. The lock keeps `Self::path` away.
            if let Some(record) = unsafe { (*self.as_ptr()).route.path_rec.as_mut() } {
                record.mtu = record.mtu.min(mtu);
            }
        }
    }

    /// The route's record, once it is known. iWARP has none.
    pub(crate) fn path(&self) -> Option<PathRecord> {
        let state = self.0.state.lock();
        if !state.routed {
            return None;
        }
        // SAFETY: From then on the record changes only under the lock, and it is freed with the id.
        unsafe {
            let raw = NonNull::new((*self.as_ptr()).route.path_rec)?;
            Some(PathRecord::from_raw(raw.as_ptr()))
        }
    }

    /// Reserves the id for one queue pair.
    pub(super) fn claim(&self) -> Result<Binding> {
        let mut state = self.0.state.lock();
        let binding = state.binding.clone().ok_or(ENOTCONN)?;
        if core::mem::replace(&mut state.claimed, true) {
            return Err(EBUSY);
        }
        Ok(binding)
    }

    /// Sends a request to connect, or accepts the one from which the id came.
    ///
    /// # Safety
    ///
    /// The id must have a queue pair, which is not destroyed during the call.
    pub(super) unsafe fn establish(
        &self,
        binding: &Binding,
        data: &[u8],
        trailer: &[u8],
    ) -> Result {
        let start = match binding.destination {
            Address::Ib { .. } if !binding.passive => IB_PREFIX,
            _ => 0,
        };
        let mut bytes = [0; IB_PREFIX + PRIVATE_DATA_MAX + TRAILER_MAX];
        if data.len() > PRIVATE_DATA_MAX || trailer.len() > TRAILER_MAX {
            return Err(EMSGSIZE);
        }
        let end = start + data.len();
        bytes[start..end].copy_from_slice(data);
        bytes[end..][..trailer.len()].copy_from_slice(trailer);

        let id = self.as_ptr();
        // SAFETY: An id with a queue pair is bound to a device, whose attributes are constant.
        let limits = unsafe { &(*(*id).device).attrs };
        let (peer_answers, peer_issues) = self.0.state.lock().peer_reads;
        let depth = |own: u32, peer: u8| (own.min(READ_DEPTH) as u8).min(peer);
        let mut param = bindings::rdma_conn_param {
            private_data: bytes.as_ptr().cast(),
            private_data_len: (end + trailer.len()) as u8,
            responder_resources: depth(limits.max_qp_rd_atom, peer_issues),
            initiator_depth: depth(limits.max_qp_init_rd_atom, peer_answers),
            retry_count: RETRY_COUNT,
            rnr_retry_count: RNR_RETRY_COUNT,
            ..Default::default()
        };
        // The default is 655 ms, which is longer than a lane may be mute.
        // SAFETY: The id is live and of type RC.
        unsafe { bindings::rdma_set_min_rnr_timer(id, bindings::IB_RNR_TIMER_040_96 as u8) };
        // SAFETY: The id and its queue pair are live, and rdma_cm copies the parameters.
        // `rdma_accept` needs the handler's lock, and `rdma_connect` takes it itself.
        to_result(unsafe {
            if binding.passive {
                bindings::rdma_lock_handler(id);
                let status = bindings::rdma_accept(id, &mut param);
                bindings::rdma_unlock_handler(id);
                status
            } else {
                bindings::rdma_connect(id, &mut param)
            }
        })
        .map_err(enfile_to_enomem)
    }

    /// Refuses the request from which the id came. If that fails, the peer times out.
    pub(crate) fn reject(&self, data: &[u8]) {
        if !self.binding().is_some_and(|binding| binding.passive) {
            return;
        }
        // SAFETY: The id is live and came from a request.
        unsafe { reject(self.as_ptr(), data) };
    }
}

/// # Safety
///
/// `id` must be live, and have come from a request.
unsafe fn reject(id: *mut bindings::rdma_cm_id, data: &[u8]) {
    let (len, reason) = (
        data.len().min(PRIVATE_DATA_MAX),
        bindings::IB_CM_REJ_CONSUMER_DEFINED,
    );
    // SAFETY: By the contract, and rdma_cm copies the data.
    unsafe { bindings::rdma_reject(id, data.as_ptr().cast(), len as u8, reason as u8) };
}

/// siw passes on the `ENFILE` with which the kernel reports that it has no memory for a socket.
fn enfile_to_enomem(error: Error) -> Error {
    if error == ENFILE {
        ENOMEM
    } else {
        error
    }
}
