// SPDX-License-Identifier: GPL-2.0

//! MAD agents that talk to the subnet administrator and to other ports. Everything here may sleep.
//!
//! A device's removal waits for its agents to be dropped.
//!
//! C header: [`include/rdma/ib_mad.h`](srctree/include/rdma/ib_mad.h)

mod reports;
mod requests;

pub(crate) use self::{
    reports::{ReportAgent, ReportHandler},
    requests::{Reply, RequestAgent},
};
use super::Registered;
use crate::{
    bindings,
    proto::path::sa::{Mad, HEADER_LEN, MAD_LEN},
};
use core::ptr::{self, NonNull};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
};

type Handlers = (bindings::ib_mad_send_handler, bindings::ib_mad_recv_handler);

/// # Invariants
///
/// The agent is registered.
struct RawAgent(NonNull<bindings::ib_mad_agent>);

// SAFETY: The MAD layer does its own locking.
unsafe impl Send for RawAgent {}
// SAFETY: As above.
unsafe impl Sync for RawAgent {}

impl RawAgent {
    /// With `methods`, it receives those requests. With `rmpp`, it reassembles long replies.
    ///
    /// # Safety
    ///
    /// The handlers must be safe to call with `context` until the result is dropped.
    unsafe fn new(
        device: &Registered<'_>,
        port: u32,
        methods: Option<&mut bindings::ib_mad_reg_req>,
        rmpp: bool,
        (sent, received): Handlers,
        context: *const c_void,
    ) -> Result<Self> {
        let rmpp = u8::from(rmpp) * bindings::IB_MGMT_RMPP_VERSION as u8;
        // SAFETY: The device is registered, the call checks the port and copies `methods`, and the
        // caller vouches for the rest.
        let agent = from_err_ptr(unsafe {
            bindings::ib_register_mad_agent(
                device.as_ptr(),
                port,
                bindings::IB_QPT_GSI,
                methods.map_or(ptr::null_mut(), ptr::from_mut),
                rmpp,
                sent,
                received,
                context.cast_mut(),
                0,
            )
        })?;
        // INVARIANT: It has just been registered.
        NonNull::new(agent).map(Self).ok_or(ENOMEM)
    }
}

impl Drop for RawAgent {
    fn drop(&mut self) {
        // SAFETY: By the invariant. It cancels the agent's sends, and waits for its handlers.
        unsafe { bindings::ib_unregister_mad_agent(self.0.as_ptr()) }
    }
}

/// Where a MAD goes.
struct Envelope {
    /// A new address handle, or an `ERR_PTR()`.
    handle: *mut bindings::ib_ah,
    qpn: u32,
    pkey_index: u16,
    /// How long to wait for a response; 0 for none.
    timeout_ms: u32,
    /// How often to send it again. A response to any of the tries counts.
    retries: u8,
    context: usize,
}

/// Sends a MAD, and destroys the address handle if that fails.
///
/// # Safety
///
/// `agent` must be registered, with a send handler that calls [`release`]. The address handle must
/// be for it, and is given away.
unsafe fn post(agent: *mut bindings::ib_mad_agent, envelope: Envelope, mad: &Mad) -> Result {
    let handle = from_err_ptr(envelope.handle)?;
    // SAFETY: By the contract. The buffer has room for a MAD, and is ours until it is posted.
    unsafe {
        let buffer = from_err_ptr(bindings::ib_create_send_mad(
            agent,
            envelope.qpn,
            envelope.pkey_index,
            0,
            HEADER_LEN as c_int,
            (MAD_LEN - HEADER_LEN) as c_int,
            bindings::GFP_KERNEL,
            bindings::IB_MGMT_BASE_VERSION as u8,
        ))
        .inspect_err(|_| bindings::rdma_destroy_ah(handle))?;
        (*buffer).mad.cast::<Mad>().write(*mad);
        (*buffer).ah = handle;
        (*buffer).timeout_ms = envelope.timeout_ms as c_int;
        (*buffer).retries = envelope.retries.into();
        (*buffer).context[0] = envelope.context as *mut c_void;
        to_result(bindings::ib_post_send_mad(buffer, ptr::null_mut()))
            .inspect_err(|_| release(buffer))
    }
}

/// # Safety
///
/// `buffer` must be from [`post`], and the MAD layer must have finished with it.
unsafe fn release(buffer: *mut bindings::ib_mad_send_buf) {
    // SAFETY: By the contract. The buffer keeps the agent, and so the handle's domain.
    unsafe {
        bindings::rdma_destroy_ah((*buffer).ah);
        bindings::ib_free_send_mad(buffer);
    }
}
