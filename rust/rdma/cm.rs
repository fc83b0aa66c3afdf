// SPDX-License-Identifier: GPL-2.0

//! Connection management by rdma_cm.
//!
//! The handlers only record an event and wake the ID's owner, which takes the event in its own
//! context. So the CM's shared workqueues never wait for the owner, and the owner may drop the ID
//! at any time. Everything here needs process context.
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
    sync::{
        atomic::{atomic_load, Relaxed},
        Arc, Mutex,
    },
};

use self::event::PendingEvents;
pub(crate) use self::{
    address::Address,
    binding::Binding,
    event::{CmEvent, PrivateData},
    listener::{CmListener, CmRequest},
};
use super::{caps, Device, PathRecord, Transport, Waker};
use crate::{
    bindings,
    os::{interface, net::Net},
};

/// The most private data that every transport carries in a connection request.
const PRIVATE_DATA_MAX: usize = 56;

/// The most bytes that Ferry appends to the private data on iWARP, whose limit is much higher.
const TRAILER_MAX: usize = 12;

/// Zeros before the private data of an `AF_IB` request. rdma_cm reads the start of every request
/// as its own header, and takes the request for `AF_IB` only if that names no IP version.
const IB_PREFIX: usize = 4;

/// Retransmissions after an ACK timeout. With the maximum of 7, rxe would retry for ever.
const RETRY_COUNT: u8 = 6;

/// Limits of the ACK timeout on RoCE, which is 4.096 us times two to this power. At 67 ms the
/// retries still outlast a burst of pause frames, and 537 ms is rdma_cm's own choice.
const ACK_TIMEOUT_MIN: u32 = 14;
const ACK_TIMEOUT_MAX: u32 = 17;

/// Retransmissions after an RNR NAK. Credits keep a receive posted for every send, but a responder
/// may send that NAK for other shortages: rxe does if it has no memory for the answer to a READ.
const RNR_RETRY_COUNT: u8 = 6;

/// RDMA READs in flight each way, if both devices allow as many.
const READ_DEPTH: u32 = 16;

/// Owns an `rdma_cm_id`. Dropping it waits for a running handler, so a handler must not drop it.
///
/// # Invariants
///
/// The pointer is to a valid ID of type `IB_QPT_RC`, which nothing else destroys.
struct RawId(NonNull<bindings::rdma_cm_id>);

// SAFETY: An `rdma_cm_id` is not tied to the thread that created it.
unsafe impl Send for RawId {}
// SAFETY: rdma_cm's functions check and change an ID's state under the ID's own locks.
unsafe impl Sync for RawId {}

impl RawId {
    /// Creates an ID in the port space of the address `family`.
    ///
    /// # Safety
    ///
    /// `handler` must be safe to call with `context` until the ID is dropped. It must return 0 for
    /// this ID's events, because any other result makes rdma_cm destroy the ID.
    unsafe fn new(
        net: &Net,
        family: &Address,
        handler: bindings::rdma_cm_event_handler,
        context: *const c_void,
    ) -> Result<Self> {
        // SAFETY: `net` holds a reference to the namespace, and the name is a static C string. The
        // caller guarantees that the handler can be called with `context`.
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
        // INVARIANT: The ID is new, and its handler never has rdma_cm destroy it.
        NonNull::new(id).map(Self).ok_or(ENOMEM)
    }

    fn as_ptr(&self) -> *mut bindings::rdma_cm_id {
        self.0.as_ptr()
    }

    /// The device to which the ID is bound, if any.
    fn device(&self) -> Option<Device> {
        // SAFETY: The ID is valid by the type invariant. rdma_cm's workqueue may be binding it, but
        // does so by one store of an aligned pointer, which the kernel treats as atomic.
        let device = unsafe { atomic_load(&raw mut (*self.as_ptr()).device, Relaxed) };
        // SAFETY: rdma_cm binds only to registered devices, and a device's removal waits for the
        // ID. Only a failed bind unbinds an ID, and no caller runs concurrently with a bind call.
        Some(unsafe { Device::from_raw(NonNull::new(device)?) })
    }

    /// Restricts an unbound ID to iWARP devices, or to all others. An interface may have both.
    fn restrict(&self, transport: Transport) -> Result {
        let node_type = match transport {
            Transport::InfiniBand | Transport::Roce => bindings::RDMA_NODE_IB_CA,
            Transport::Iwarp => bindings::RDMA_NODE_RNIC,
        };
        // SAFETY: The ID is valid by the type invariant.
        to_result(unsafe { bindings::rdma_restrict_node_type(self.as_ptr(), node_type as u8) })
    }

    /// Restricts the ID to the interface `ifindex`, if that has the address `source`. Otherwise
    /// rdma_cm takes the first interface with the address, whatever the route says.
    ///
    /// # Safety
    ///
    /// No other thread may have the ID, and it must not have been given to a bind or resolve call.
    unsafe fn prefer_interface(&self, net: &Net, ifindex: u32, source: &Address) {
        let Address::Ip(source) = source else { return };
        if interface::has_address(net, ifindex, source.ip().into()) {
            // SAFETY: The ID is valid by the type invariant, and the caller is its only user.
            unsafe { (*self.as_ptr()).route.addr.dev_addr.bound_dev_if = ifindex as c_int };
        }
    }

    fn bind(&self, address: Address) -> Result {
        let mut address = address.to_sockaddr();
        // SAFETY: The ID is valid by the type invariant. The address is a whole `sockaddr` of its
        // family, which rdma_cm copies.
        to_result(unsafe { bindings::rdma_bind_addr(self.as_ptr(), address.as_mut_ptr()) })
    }
}

impl Drop for RawId {
    fn drop(&mut self) {
        // rdma_cm lets a device's removal go on before it puts the ID's GID entry. If this thread
        // is preempted between the two, ib_core later frees the entry into a table that is gone.
        // Holding the registration keeps the removal back until the entry has been put.
        let device = self.device();
        let _registered = device.as_ref().and_then(Device::registered);
        // SAFETY: By the type invariant, the ID is valid and only this call destroys it.
        unsafe { bindings::rdma_destroy_id(self.as_ptr()) };
    }
}

/// Finds the device and port that have the local address `source`, among the iWARP devices or among
/// the others, as `transport` says. `ifindex` is the interface to prefer, or 0.
pub(crate) fn local_port(
    net: &Net,
    ifindex: u32,
    source: &Address,
    transport: Transport,
) -> Result<(Device, u32)> {
    extern "C" fn ignore(_: *mut bindings::rdma_cm_id, _: *mut bindings::rdma_cm_event) -> c_int {
        0
    }
    // SAFETY: The handler uses no context, and returns 0.
    let id = unsafe { RawId::new(net, source, Some(ignore), ptr::null()) }?;
    id.restrict(transport)?;
    // SAFETY: The ID is a local, and is bound only afterwards.
    unsafe { id.prefer_interface(net, ifindex, source) };
    id.bind(*source)?;
    // SAFETY: The ID is valid. Only the bind, which has returned, writes this member.
    let port = unsafe { (*id.as_ptr()).port_num };
    Ok((id.device().ok_or(ENODEV)?, port))
}

/// What an ID's handler shares with its owner.
struct CmIdState {
    waker: Waker,
    events: PendingEvents,
    binding: Option<Binding>,
    /// rdma_cm has finished writing the ID's `route.path_rec`.
    is_routed: bool,
    /// The limits that a connection request has set on the READs in flight: those that this end
    /// issues, and those that it answers.
    initiator_depth_max: u8,
    responder_resources_max: u8,
    /// [`CmId::claim`] has reserved the ID for a queue pair.
    is_claimed: bool,
}

impl CmIdState {
    fn new(waker: Waker) -> Result<Pin<KBox<Mutex<Self>>>> {
        let state = Self {
            waker,
            events: PendingEvents::default(),
            binding: None,
            is_routed: false,
            initiator_depth_max: u8::MAX,
            responder_resources_max: u8::MAX,
            is_claimed: false,
        };
        KBox::pin_init(new_mutex!(state), GFP_KERNEL)
    }
}

/// # Invariants
///
/// The ID's handler is [`on_event`] and its context is `state`, which is dropped after the ID.
struct CmIdInner {
    id: RawId,
    state: Pin<KBox<Mutex<CmIdState>>>,
}

/// # Safety
///
/// Only rdma_cm may call this, for the ID of a [`CmIdInner`].
unsafe extern "C" fn on_event(
    id: *mut bindings::rdma_cm_id,
    event: *mut bindings::rdma_cm_event,
) -> c_int {
    // SAFETY: The invariant of `CmIdInner` makes the context its `state`, which outlives the ID.
    // rdma_cm keeps the ID and the event valid during the call.
    let (state, event) = unsafe { (&*(*id).context.cast::<Mutex<CmIdState>>(), &*event) };
    let mut state = state.lock();
    match event.event {
        bindings::RDMA_CM_EVENT_ADDR_RESOLVED => {
            // SAFETY: This is the running handler of `id`.
            state.binding = unsafe { Binding::of(id) };
        }
        bindings::RDMA_CM_EVENT_ROUTE_RESOLVED => state.is_routed = true,
        _ => {}
    }
    // SAFETY: This is the running handler of the event, and a `RawId` is of type RC.
    unsafe { state.events.push(event) };
    state.waker.as_arc_borrow().wake();
    0
}

/// The CM ID of one end of a connection. Dropping the last clone destroys the ID, and sleeps.
///
/// Once the ID is bound to a device, the device's removal waits until the ID is destroyed.
#[derive(Clone)]
pub(crate) struct CmId(Arc<CmIdInner>);

impl CmId {
    /// Starts to find the device that reaches `destination`, among iWARP devices or among the
    /// others. [`CmEvent::AddressResolved`] or [`CmEvent::Failed`] follows.
    ///
    /// `ifindex` is the interface to prefer, or 0.
    pub(crate) fn resolve(
        transport: Transport,
        net: &Net,
        ifindex: u32,
        source: &Address,
        destination: &Address,
        timeout_ms: u32,
        waker: Waker,
    ) -> Result<Self> {
        let state = CmIdState::new(waker)?;
        let context = ptr::from_ref::<Mutex<CmIdState>>(&state).cast();
        // SAFETY: `CmIdInner` drops `state` after the ID, and `on_event` returns 0.
        let id = unsafe { RawId::new(net, destination, Some(on_event), context) }?;
        // INVARIANT: The ID was made with this handler and context.
        let this = Self(Arc::new(CmIdInner { id, state }, GFP_KERNEL)?);
        this.0.id.restrict(transport)?;
        // SAFETY: The ID has no clone yet, and is resolved only afterwards.
        unsafe { this.0.id.prefer_interface(net, ifindex, source) };

        let (mut from, mut to) = (source.to_sockaddr(), destination.to_sockaddr());
        let (from, to) = (from.as_mut_ptr(), to.as_mut_ptr());
        // SAFETY: The ID is valid. Each address is a whole `sockaddr`, which rdma_cm copies.
        to_result(unsafe {
            bindings::rdma_resolve_addr(this.as_ptr(), from, to, timeout_ms as c_ulong)
        })?;
        Ok(this)
    }

    /// The ID, which by the invariant of `RawId` is valid for as long as `self` exists.
    pub(super) fn as_ptr(&self) -> *mut bindings::rdma_cm_id {
        self.0.id.as_ptr()
    }

    /// Takes the oldest event.
    pub(crate) fn next_event(&self) -> Option<CmEvent> {
        self.0.state.lock().events.pop()
    }

    /// Hands the ID to a new owner, and wakes that owner in case events are waiting.
    pub(crate) fn set_waker(&self, waker: Waker) {
        // The old waker is dropped outside the lock.
        let _previous = core::mem::replace(&mut self.0.state.lock().waker, waker.clone());
        waker.as_arc_borrow().wake();
    }

    /// The device and addresses. A dialler's ID has them once its address is resolved.
    pub(crate) fn binding(&self) -> Option<Binding> {
        self.0.state.lock().binding.clone()
    }

    /// Sets the traffic class of the route that is yet to be resolved.
    pub(crate) fn set_tos(&self, tos: u8) {
        // SAFETY: `self` keeps the ID valid.
        unsafe { bindings::rdma_set_service_type(self.as_ptr(), tos.into()) };
    }

    /// On RoCE, sets the ACK timeout to at most half of `ms`, within [`ACK_TIMEOUT_MIN`] and
    /// [`ACK_TIMEOUT_MAX`].
    ///
    /// The timeout is not negotiated, so each end calls this before it connects or accepts. On
    /// InfiniBand it is derived from the SA's packet lifetime, and iWARP leaves loss to TCP.
    pub(crate) fn set_ack_timeout(&self, ms: u32) {
        if self.binding().map(|binding| binding.transport) != Some(Transport::Roce) {
            return;
        }
        let units = u64::from(ms) * 1_000_000 / 2 / 4096;
        let units = units.clamp(1 << ACK_TIMEOUT_MIN, 1 << ACK_TIMEOUT_MAX);
        // The call fails only for a type other than RC.
        // SAFETY: `self` keeps the ID valid.
        unsafe { bindings::rdma_set_ack_timeout(self.as_ptr(), units.ilog2() as u8) };
    }

    /// Starts to resolve the route. [`CmEvent::RouteResolved`] or [`CmEvent::Failed`] follows.
    pub(crate) fn resolve_route(&self, timeout_ms: u32) -> Result {
        // SAFETY: `self` keeps the ID valid, and rdma_cm checks the ID's state.
        to_result(unsafe { bindings::rdma_resolve_route(self.as_ptr(), timeout_ms as c_ulong) })
    }

    /// Uses `path` as the route. No event follows.
    pub(crate) fn set_ib_path(&self, path: &PathRecord) -> Result {
        // SAFETY: `self` keeps the ID valid. rdma_cm checks the ID's state, and only copies the
        // record.
        to_result(unsafe { bindings::rdma_set_ib_path(self.as_ptr(), path.as_ptr().cast_mut()) })?;
        self.0.state.lock().is_routed = true;
        Ok(())
    }

    /// Lowers the MTU of a dialler's route on RoCE to at most `mtu`, an `enum ib_mtu`. Call after
    /// the route is resolved, and before the queue pair is created.
    pub(crate) fn limit_mtu(&self, mtu: u8) {
        let state = self.0.state.lock();
        let Some(binding) = &state.binding else {
            return;
        };
        let is_roce_dialler = binding.transport == Transport::Roce && !binding.passive;
        if is_roce_dialler && state.is_routed && !state.is_claimed {
            // SAFETY: `self` keeps the ID and its record valid. The route is resolved, so rdma_cm
            // next uses the record for a queue pair, which needs a claimed ID. The lock excludes
            // `Self::claim` and `Self::path`.
            if let Some(record) = unsafe { (*self.as_ptr()).route.path_rec.as_mut() } {
                record.mtu = record.mtu.min(mtu);
            }
        }
    }

    /// The route's record, once it is known. iWARP has none.
    pub(crate) fn path(&self) -> Option<PathRecord> {
        let state = self.0.state.lock();
        if !state.is_routed {
            return None;
        }
        // SAFETY: `self` keeps the ID and its record valid. Once the route is resolved, only
        // `limit_mtu` writes to the record, under the lock that is held here.
        let record = unsafe { (*self.as_ptr()).route.path_rec.as_ref() }?;
        // SAFETY: `record` is a reference, and so is readable. rdma_cm has zeroed the record, or
        // has copied it whole from Ferry's or the CM's.
        Some(unsafe { PathRecord::from_raw(record) })
    }

    /// Reserves a bound ID for one queue pair. Fails with `EBUSY` if the ID was claimed before.
    pub(super) fn claim(&self) -> Result<Binding> {
        let mut state = self.0.state.lock();
        let binding = state.binding.clone().ok_or(ENOTCONN)?;
        if core::mem::replace(&mut state.is_claimed, true) {
            return Err(EBUSY);
        }
        Ok(binding)
    }

    /// Sends a connection request, or accepts the request from which the ID came. The private data
    /// is `data` followed by `trailer`.
    ///
    /// # Safety
    ///
    /// The ID must have a queue pair, which is not destroyed during the call.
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
        // SAFETY: The caller guarantees a queue pair, so the ID is bound to a device and holds that
        // device. The attributes are constant.
        let attr = unsafe { &(*(*id).device).attrs };
        let depth = |own: u32, peer: u8| (own.min(READ_DEPTH) as u8).min(peer);
        let state = self.0.state.lock();
        let mut param = bindings::rdma_conn_param {
            private_data: bytes.as_ptr().cast(),
            private_data_len: (end + trailer.len()) as u8,
            responder_resources: depth(
                caps::limit(attr.max_qp_rd_atom),
                state.responder_resources_max,
            ),
            initiator_depth: depth(
                caps::limit(attr.max_qp_init_rd_atom),
                state.initiator_depth_max,
            ),
            retry_count: RETRY_COUNT,
            rnr_retry_count: RNR_RETRY_COUNT,
            ..Default::default()
        };
        // The handler takes this lock under rdma_cm's handler lock.
        drop(state);
        // The default is 655 ms, which is longer than a lane may be silent.
        // SAFETY: `self` keeps the ID valid, and a `RawId` is of type RC, as the call requires.
        unsafe { bindings::rdma_set_min_rnr_timer(id, bindings::IB_RNR_TIMER_040_96 as u8) };
        // SAFETY: `self` keeps the ID valid, and the caller its queue pair. `bytes` has the private
        // data's length, and rdma_cm copies it. `rdma_accept()` needs the handler lock to be held,
        // whereas `rdma_connect()` takes that lock itself.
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

    /// Rejects the connection request from which the ID came. If that fails, the peer times out.
    pub(crate) fn reject(&self, data: &[u8]) {
        if self.binding().is_some_and(|binding| binding.passive) {
            // SAFETY: `self` keeps the ID valid, and a passive ID came from a connection request.
            unsafe { reject(self.as_ptr(), data) };
        }
    }
}

/// # Safety
///
/// `id` must be valid, and have come from a connection request.
unsafe fn reject(id: *mut bindings::rdma_cm_id, data: &[u8]) {
    let len = data.len().min(PRIVATE_DATA_MAX) as u8;
    let reason = bindings::IB_CM_REJ_CONSUMER_DEFINED as u8;
    // SAFETY: The caller passes the valid ID of a request. `data` has at least `len` bytes, which
    // rdma_cm copies.
    unsafe { bindings::rdma_reject(id, data.as_ptr().cast(), len, reason) };
}

/// siw passes on the `ENFILE` with which the kernel reports that it has no memory for a socket.
fn enfile_to_enomem(error: Error) -> Error {
    if error == ENFILE {
        ENOMEM
    } else {
        error
    }
}
