// SPDX-License-Identifier: GPL-2.0

//! MAD agents that talk to the subnet administrator (SA) and to other ports. Process context.
//!
//! ib_sa's `ib_sa_path_rec_get()` is not used, because it first offers each query to the RDMA_NL_LS
//! listener, which is this module. ib_sa also has no call for a table of paths, for the SA's
//! ClassPortInfo or for notices, retries at its own pace, and does not tell a busy SA from a
//! missing path.
//!
//! The MAD layer does not wait for agents when a device is removed. The owner of an agent must drop
//! the agent before its [`DeviceClient::remove`](super::client::DeviceClient::remove) returns.
//!
//! C header: [`include/rdma/ib_mad.h`](srctree/include/rdma/ib_mad.h)

mod reports;
mod requests;

pub(crate) use self::{
    reports::{ReportAgent, ReportHandler},
    requests::{MadReply, RequestAgent},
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

/// An agent on a port's QP1, which is unregistered when dropped.
///
/// # Invariants
///
/// The agent is registered.
struct RawAgent(NonNull<bindings::ib_mad_agent>);

// SAFETY: An `ib_mad_agent` is not tied to a thread, and any thread may unregister it.
unsafe impl Send for RawAgent {}
// SAFETY: The agent's public fields are constant, and the MAD layer locks the rest.
unsafe impl Sync for RawAgent {}

impl RawAgent {
    /// Registers an agent. It receives the replies to its own requests, and the unsolicited MADs
    /// that `methods` selects. With `rmpp`, the MAD layer reassembles replies of several segments.
    ///
    /// # Safety
    ///
    /// `on_sent` and `on_received` must be safe to call with `context` until the result is dropped.
    unsafe fn new(
        device: &Registered<'_>,
        port: u32,
        methods: Option<&mut bindings::ib_mad_reg_req>,
        rmpp: bool,
        on_sent: bindings::ib_mad_send_handler,
        on_received: bindings::ib_mad_recv_handler,
        context: *const c_void,
    ) -> Result<Self> {
        let rmpp = u8::from(rmpp) * bindings::IB_MGMT_RMPP_VERSION as u8;
        // SAFETY: The device is registered. The call checks the port, and copies `methods` unless
        // that is null. The caller guarantees that the handlers can be called with `context`.
        let agent = from_err_ptr(unsafe {
            bindings::ib_register_mad_agent(
                device.as_ptr(),
                port,
                bindings::IB_QPT_GSI,
                methods.map_or(ptr::null_mut(), ptr::from_mut),
                rmpp,
                on_sent,
                on_received,
                context.cast_mut(),
                0,
            )
        })?;
        // INVARIANT: The agent has just been registered.
        NonNull::new(agent).map(Self).ok_or(ENOMEM)
    }
}

impl Drop for RawAgent {
    fn drop(&mut self) {
        // SAFETY: The agent is registered by the type invariant, and only this call unregisters it.
        // The call cancels the agent's sends, and waits for its handlers.
        unsafe { bindings::ib_unregister_mad_agent(self.0.as_ptr()) }
    }
}

/// Where and how [`post`] sends a MAD.
struct SendParams {
    /// A new address handle, or an `ERR_PTR()`.
    handle: *mut bindings::ib_ah,
    qpn: u32,
    pkey_index: u16,
    /// How long to wait for a response; 0 for none.
    timeout_ms: u32,
    /// How many times to send the MAD again. A response to any of the tries completes the request.
    retries: u8,
    /// Stored in the send buffer's `context[0]`, for the handlers.
    context: usize,
}

/// Sends a MAD. The address handle is destroyed by the send handler, or here if sending fails.
///
/// # Safety
///
/// `agent` must be registered, with a send handler that calls [`release`]. `params.handle` must be
/// an `ERR_PTR()`, or an address handle in the agent's protection domain that the caller gives up.
unsafe fn post(agent: *mut bindings::ib_mad_agent, params: SendParams, mad: &Mad) -> Result {
    let handle = from_err_ptr(params.handle)?;
    // SAFETY: The caller guarantees that the agent is registered, and hands over the address
    // handle. The new buffer has `MAD_LEN` bytes, and belongs to this function until it has been
    // posted. After a failed post no handler runs, so the buffer is released here.
    unsafe {
        let buffer = from_err_ptr(bindings::ib_create_send_mad(
            agent,
            params.qpn,
            params.pkey_index,
            0,
            HEADER_LEN as c_int,
            (MAD_LEN - HEADER_LEN) as c_int,
            bindings::GFP_KERNEL,
            bindings::IB_MGMT_BASE_VERSION as u8,
        ))
        .inspect_err(|_| bindings::rdma_destroy_ah(handle))?;
        (*buffer).mad.cast::<Mad>().write(*mad);
        (*buffer).ah = handle;
        (*buffer).timeout_ms = params.timeout_ms as c_int;
        (*buffer).retries = params.retries.into();
        (*buffer).context[0] = params.context as *mut c_void;
        to_result(bindings::ib_post_send_mad(buffer, ptr::null_mut()))
            .inspect_err(|_| release(buffer))
    }
}

/// Frees a send buffer and its address handle.
///
/// # Safety
///
/// `buffer` must be from [`post`], the MAD layer must have finished with it, and the caller must
/// not use it again.
unsafe fn release(buffer: *mut bindings::ib_mad_send_buf) {
    // SAFETY: The caller gives up the buffer, which owns the address handle. The handle goes first,
    // while the buffer's reference to the agent still keeps the protection domain.
    unsafe {
        bindings::rdma_destroy_ah((*buffer).ah);
        bindings::ib_free_send_mad(buffer);
    }
}
